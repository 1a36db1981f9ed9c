#include "common/cli.h"
#include "common/output.h"
#include "common/progress.h"
#include "common/sniff.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static kv_receive_options receive = {.size = sizeof receive};
static const char *from;
static const char *input;
static const char *salt;
static bool lossy;
static bool verify;
static bool no_reuse;
static bool move;

static void parse_requirement(const char *name, const char *text, void *target)
{
    if (strcmp(text, "rdma") != 0)
        usage_error("--%s is '%s', and can only be rdma", name, text);
    *(uint64_t *)target |= KV_REQUIRE_RDMA;
}

static const struct flag flags[] = {
    {"as", "SEQ", "the id to store the sequence under", parse_text, &receive.as, 0},
    {"transport", "T", "auto, cuda-ipc, shm, ucx, tcp, tls or nccl; a named one is used or the call fails",
     parse_text, &receive.transport, 0},
    {"require", "rdma", "fail unless RDMA carries the data", parse_requirement, &receive.flags, 0},
    {"lossy", NULL, "allow a narrower dtype", parse_bool, &lossy, 0},
    {"verify", NULL, "compare the pages of both ends, and print the digest", parse_bool, &verify, 0},
    {"no-reuse", NULL, "pull even the blocks that the pool has cached", parse_bool, &no_reuse, 0},
    {"dp-rank", "N", "the attention DP group to store it in", parse_numbers, &receive.dp_rank, 0},
    {"from", "POOL", "take the sequences from this pool, without kv-send", parse_text, &from, 0},
    {"move", NULL, "with --from, remove each source afterwards", parse_bool, &move, 0},
    {"input", "FILE", "read an exchange file or an archive; - is standard input", parse_text, &input, 'i'},
    {"salt", "TEXT", "with -i, the sequence's salt", parse_text, &salt, 0},
    {0},
};

static const struct tool tool = {
    "kv-recv",
    "Usage: kv-recv POOL [FLAGS] < TICKETS\n"
    "       kv-recv POOL --from POOL SEQ... [FLAGS]\n"
    "       kv-recv POOL -i FILE [FLAGS]\n"
    "Bring sequences into a pool, from another pool or from a file, and print a descriptor for each.\n",
    {flags, client_flags},
};

static int print_receipt(kv_status status, kv_descriptor *const *result)
{
    bool removed = true;
    if (!status && kv_descriptor_get_bool(*result, "transfer.source_removed", &removed) == KV_OK && !removed)
        complain("the sequence has arrived, but the sender has not said that it removed its own");
    return print_result(status, result);
}

static int redeem(const kv_descriptor *ticket, void *client)
{
    kv_descriptor *result;
    return print_receipt(kv_client_receive(client, ticket, &receive, &result), &result);
}

static int redeem_all(kv_client *client)
{
    if (!is_cache_file(STDIN_FILENO, "-"))
        return for_each_descriptor(STDIN_FILENO, "standard input", "ticket", redeem, client);
    complain("standard input holds an archive or an exchange file, not tickets; add -i -");
    return EXIT_USAGE;
}

static int fetch_one(kv_client *client, kv_client *sender, const char *id)
{
    kv_offer_options offer = {.size = sizeof offer, .flags = move ? KV_MOVE : 0};
    offer.lease = client_options.timeout > 60 ? client_options.timeout : 0;
    kv_descriptor *ticket;
    kv_descriptor *result;
    kv_status status = kv_client_offer(sender, id, &offer, &ticket);
    if (status)
        return report(status);

    status = kv_client_receive(client, ticket, &receive, &result);
    int code = print_receipt(status, &result);
    if (status)
        kv_client_withdraw(sender, ticket);
    kv_descriptor_free(ticket);
    return code;
}

static int fetch_all(kv_client *client, char **ids, size_t count)
{
    kv_client *sender = NULL;
    int code = report(kv_client_open(from, &client_options, &sender));
    for (size_t i = 0; sender && i < count; i++)
        code = worse_exit_code(code, fetch_one(client, sender, ids[i]));
    kv_client_close(sender);
    return code;
}

static int import_file(kv_client *client)
{
    kv_import_options options = {sizeof options, receive.as, salt, receive.dp_rank, receive.flags};
    kv_descriptor *result;
    return print_result(kv_client_import(client, input, &options, &result), &result);
}

static void check_usage(struct operands operands)
{
    if (operands.count == 0)
        usage_error("give a pool");
    if (from && input)
        usage_error("give only one of --from and -i");
    if (from && operands.count < 2)
        usage_error("--from needs at least one sequence");
    if (!from && operands.count > 1)
        usage_error("'%s' is one argument too many; sequences are named only with --from",
                    operands.values[1]);
    if (receive.as && operands.count > 2)
        usage_error("--as names one sequence, and %zu are given", operands.count - 1);
    if (move && !from)
        usage_error("--move needs --from; with tickets, give it to kv-send");
    if (salt && !input)
        usage_error("--salt needs -i FILE; a ticket's sequence keeps its own salt");
    if (input && (receive.transport || receive.flags & KV_REQUIRE_RDMA))
        usage_error("--transport and --require do not apply to a file");
    if (input && strcmp(input, "-") == 0 && isatty(STDIN_FILENO))
        usage_error("-i - reads a file from standard input, which is a terminal");
    if (!from && !input && isatty(STDIN_FILENO))
        usage_error("pipe tickets from kv-send into this, or give --from or -i");
}

int main(int argc, char **argv)
{
    struct operands operands = parse_command_line(&tool, argc, argv);
    check_usage(operands);
    receive.flags |= (lossy ? KV_ALLOW_LOSSY : 0) | (verify ? KV_VERIFY : 0) | (no_reuse ? KV_NO_REUSE : 0);

    show_progress_on_a_terminal();
    kv_client *client = open_pool(operands.values[0]);
    int code = input  ? import_file(client)
               : from ? fetch_all(client, operands.values + 1, operands.count - 1)
                      : redeem_all(client);
    kv_client_close(client);
    return code;
}
