#include "common/cli.h"
#include "common/output.h"
#include "common/progress.h"

#include <stdlib.h>

static kv_offer_options offer = {.size = sizeof offer};
static kv_export_options export_options = {.size = sizeof export_options};
static const char *output;
static bool move;

static const struct flag flags[] = {
    {"move", NULL, "remove the source once the receiver or the file has it", parse_bool, &move, 0},
    {"lease", "SECONDS", "how long a ticket is good for (60)", parse_seconds, &offer.lease, 0},
    {"output", "FILE", "write an exchange file (*.safetensors), or else an archive; - is standard output",
     parse_text, &output, 'o'},
    {"rank", "R", "write only what this rank holds, to an exchange file", parse_numbers, &export_options.rank,
     0},
    {0},
};

static const struct tool tool = {
    "kv-send",
    "Usage: kv-send POOL SEQ... [--move] [--lease SECONDS]\n"
    "       kv-send POOL SEQ -o FILE [--rank R] [--move]\n"
    "Offer sequences, and print a ticket for each that kv-recv redeems; or write one to a file.\n",
    {flags, client_flags},
};

/* All are offered before any is printed, so that a wrong id leaves nothing half done. */
static int offer_all(kv_client *client, char **ids, size_t count)
{
    kv_descriptor **tickets = allocate(count, sizeof(kv_descriptor *));
    int code = EXIT_SUCCESS;
    for (size_t i = 0; i < count && !code; i++)
        code = report(kv_client_offer(client, ids[i], &offer, &tickets[i]));

    for (size_t i = 0; i < count && tickets[i]; i++) {
        if (!code)
            code = print_descriptor(tickets[i]);
        if (code)
            kv_client_withdraw(client, tickets[i]);
        kv_descriptor_free(tickets[i]);
    }
    free(tickets);
    return code;
}

static int write_file(kv_client *client, const char *id)
{
    kv_descriptor *result;
    if (is_standard_output(output))
        return report(kv_client_export(client, id, output, &export_options, NULL));
    return print_result(kv_client_export(client, id, output, &export_options, &result), &result);
}

int main(int argc, char **argv)
{
    struct operands operands = parse_command_line(&tool, argc, argv);
    if (operands.count < 2)
        usage_error("give a pool and a sequence");
    if (output && operands.count > 2)
        usage_error("-o writes one sequence, and %zu are given; kv-ctl save writes all", operands.count - 1);
    if (output && offer.lease > 0)
        usage_error("--lease is for tickets; --timeout limits the writing of a file");
    if (!output && export_options.rank.count)
        usage_error("--rank needs -o FILE");
    if (output)
        refuse_terminal(output);
    offer.flags = export_options.flags = move ? KV_MOVE : 0;

    show_progress_on_a_terminal();
    kv_client *client = open_pool(operands.values[0]);
    int code = output ? write_file(client, operands.values[1])
                      : offer_all(client, operands.values + 1, operands.count - 1);
    kv_client_close(client);
    return code;
}
