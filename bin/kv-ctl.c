#include "common/cli.h"
#include "common/output.h"
#include "common/progress.h"

#include <stdlib.h>
#include <string.h>

#define MOST_TOKEN_IDS (1 << 24)
#define UNSET UINT64_MAX

static kv_seq_options sequence = {.size = sizeof sequence};
static uint64_t tokens = UNSET;
static uint64_t at = KV_ALL_TOKENS;
static uint64_t size = UNSET;
static uint64_t seed;
static bool with_ids;

/* In the order of the flags. */
enum {
    TOKENS = 1,
    SEED = 2,
    ENCODER_TOKENS = 4,
    DP_RANK = 8,
    AT = 16,
    SIZE = 32,
    SINKS = 64,
    TOKEN_IDS = 128
};

static const struct flag flags[] = {
    {"tokens", "N", "fill: the sequence's length", parse_number, &tokens, 0},
    {"seed", "S", "fill: decides the values (0)", parse_number, &seed, 0},
    {"encoder-tokens", "N", "fill: the length of its cross-attention caches (0)", parse_number,
     &sequence.encoder_tokens, 0},
    {"dp-rank", "N", "add, fill: the attention DP group to store it in", parse_numbers, &sequence.dp_rank, 0},
    {"at", "N", "fork: how many tokens the child gets (all)", parse_number, &at, 0},
    {"size", "N", "window: the tokens to retain, sinks included; 0 stops the sliding", parse_number, &size,
     0},
    {"sinks", "N", "window: how many of those are the first ones (0)", parse_number, &sequence.sinks, 0},
    {"token-ids", NULL, "fill: with token ids, so that fills of one seed share a prefix", parse_bool,
     &with_ids, 0},
    {0},
};

static const struct tool tool = {
    "kv-ctl",
    "Usage: kv-ctl POOL add SEQ                          create an empty sequence\n"
    "       kv-ctl POOL fill SEQ --tokens N [--seed S]   create one of pseudo-random values\n"
    "       kv-ctl POOL fork PARENT CHILD [--at N]       share a sequence's start with a new one\n"
    "       kv-ctl POOL pop SEQ N                        drop its last N tokens\n"
    "       kv-ctl POOL window SEQ --size N [--sinks N]  keep only its first and its newest tokens\n"
    "       kv-ctl POOL pause SEQ                        move it to the host tier\n"
    "       kv-ctl POOL resume SEQ                       move it back\n"
    "       kv-ctl POOL rm SEQ...                        remove all of these sequences, or none\n"
    "       kv-ctl POOL cancel SEQ                       end its offers and transfers\n"
    "       kv-ctl POOL forget                           empty the prefix cache\n"
    "       kv-ctl POOL clear                            remove and cancel everything\n"
    "       kv-ctl POOL save FILE                        write all sequences to an archive, for kv-recv -i\n"
    "       kv-ctl POOL stop                             stop the pool, and wait until it has gone\n",
    {flags, client_flags},
};

/* They count up from 0, and an extra key stands for the seed. */
static int fill_with_ids(kv_client *client, const char *id)
{
    if (tokens > MOST_TOKEN_IDS)
        usage_error("--token-ids is for up to %d tokens", MOST_TOKEN_IDS);
    kv_extra_key key = {0};
    int32_t *ids = allocate(tokens + 1, sizeof *ids);
    for (int32_t token = 0; token < (int32_t)tokens; token++)
        ids[token] = token;
    memcpy(key.digest, &seed, sizeof seed);
    kv_token_ids given = {sizeof given, ids, tokens, &key, tokens > 0};
    kv_seq_options options = sequence;
    options.token_ids = &given;
    kv_descriptor *result;
    int code = print_result(kv_client_fill(client, id, tokens, seed, &options, &result), &result);
    free(ids);
    return code;
}

static int fill(kv_client *client, struct operands ids)
{
    if (with_ids)
        return fill_with_ids(client, ids.values[0]);
    kv_descriptor *result;
    return print_result(
        kv_client_fill(client, ids.values[0], tokens == UNSET ? 0 : tokens, seed, &sequence, &result),
        &result);
}

static int fork_sequence(kv_client *client, struct operands ids)
{
    kv_descriptor *result;
    return print_result(kv_client_fork(client, ids.values[0], ids.values[1], at, &result), &result);
}

static int pop(kv_client *client, struct operands ids)
{
    kv_descriptor *result;
    return print_result(kv_client_pop(client, ids.values[0], tokens, &result), &result);
}

static int set_window(kv_client *client, struct operands ids)
{
    kv_descriptor *result;
    return print_result(kv_client_set_window(client, ids.values[0], size, sequence.sinks, &result), &result);
}

static int pause_sequence(kv_client *client, struct operands ids)
{
    kv_descriptor *result;
    return print_result(kv_client_pause(client, ids.values[0], &result), &result);
}

static int resume(kv_client *client, struct operands ids)
{
    kv_descriptor *result;
    return print_result(kv_client_resume(client, ids.values[0], &result), &result);
}

static int forget(kv_client *client, struct operands ids)
{
    (void)ids;
    return report(kv_client_forget_prefixes(client));
}

static int remove_all(kv_client *client, struct operands ids)
{
    return report(kv_client_remove(client, (const char *const *)ids.values, ids.count));
}

static int cancel(kv_client *client, struct operands ids)
{
    return report(kv_client_cancel(client, ids.values[0]));
}

static int clear(kv_client *client, struct operands ids)
{
    (void)ids;
    return report(kv_client_clear(client));
}

static int save(kv_client *client, struct operands paths)
{
    kv_descriptor *result;
    if (is_standard_output(paths.values[0]))
        return report(kv_client_save(client, paths.values[0], NULL, NULL));
    return print_result(kv_client_save(client, paths.values[0], NULL, &result), &result);
}

static int stop(kv_client *client, struct operands ids)
{
    (void)ids;
    return report(kv_client_stop(client));
}

static const struct verb {
    const char *name;
    const char *operands;
    size_t fewest;
    size_t most;
    unsigned needs; /* flags */
    unsigned takes;
    int (*run)(kv_client *client, struct operands ids);
} verbs[] = {
    {"add", "a sequence", 1, 1, 0, DP_RANK, fill},
    {"fill", "a sequence", 1, 1, TOKENS, SEED | ENCODER_TOKENS | DP_RANK | TOKEN_IDS, fill},
    {"fork", "a parent and a child", 2, 2, 0, AT, fork_sequence},
    {"pop", "a sequence and a number of tokens", 2, 2, 0, 0, pop},
    {"window", "a sequence", 1, 1, SIZE, SINKS, set_window},
    {"pause", "a sequence", 1, 1, 0, 0, pause_sequence},
    {"resume", "a sequence", 1, 1, 0, 0, resume},
    {"rm", "a sequence", 1, SIZE_MAX, 0, 0, remove_all},
    {"cancel", "a sequence", 1, 1, 0, 0, cancel},
    {"forget", "", 0, 0, 0, 0, forget},
    {"clear", "", 0, 0, 0, 0, clear},
    {"save", "a file", 1, 1, 0, 0, save},
    {"stop", "", 0, 0, 0, 0, stop},
};

static void check_flags(const struct verb *verb)
{
    const bool given[] = {tokens != UNSET,     seed,          sequence.encoder_tokens, sequence.dp_rank.count,
                          at != KV_ALL_TOKENS, size != UNSET, sequence.sinks,          with_ids};
    for (unsigned i = 0; i < sizeof given / sizeof *given; i++) {
        if (!given[i] && verb->needs >> i & 1)
            usage_error("%s needs --%s", verb->name, flags[i].name);
        if (given[i] && !((verb->needs | verb->takes) >> i & 1))
            usage_error("--%s is not for %s", flags[i].name, verb->name);
    }
}

static const struct verb *find_verb(const char *name)
{
    for (size_t i = 0; i < sizeof verbs / sizeof *verbs; i++)
        if (strcmp(name, verbs[i].name) == 0)
            return &verbs[i];
    usage_error("'%s' is none of the verbs add, fill, fork, pop, window, pause, resume, rm, cancel, forget, "
                "clear, save and stop",
                name);
}

int main(int argc, char **argv)
{
    struct operands operands = parse_command_line(&tool, argc, argv);
    if (operands.count < 2)
        usage_error("give a pool and a verb");
    const struct verb *verb = find_verb(operands.values[1]);
    struct operands ids = {operands.values + 2, operands.count - 2};
    if (ids.count < verb->fewest)
        usage_error("%s needs %s", verb->name, verb->operands);
    if (ids.count > verb->most)
        usage_error("'%s' is one argument too many for %s", ids.values[verb->most], verb->name);
    check_flags(verb);
    if (verb->run == pop)
        tokens = whole_operand("the number of tokens", ids.values[1]);
    if (verb->run == save) {
        refuse_terminal(ids.values[0]);
        show_progress_on_a_terminal();
    }

    kv_client *client = open_pool(operands.values[0]);
    int code = verb->run(client, ids);
    kv_client_close(client);
    return code;
}
