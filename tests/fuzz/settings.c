/* The target for short inputs: the values of flags, addresses, keys, frames, and what launchers put in the
 * environment. That takes a line for each variable. */
#include "common/cli.h"
#include "fuzz/fuzz.h"
#include "group/envelope.h"
#include "group/launch.h"
#include "service/server.h"
#include "wire/key.h"
#include "wire/socket.h"

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

_Noreturn void __real_exit(int status);
_Noreturn void __wrap_exit(int status);

static const char *const variables[] = {
    "TORCHELASTIC_RUN_ID",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "PMIX_NAMESPACE",
    "PMI_RANK",
    "PMI_SIZE",
    "PMI_FD",
    "MPI_LOCALNRANKS",
    "SLURM_PROCID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_STEP_NUM_NODES",
    "SLURM_STEP_NODELIST",
};

static jmp_buf refusal;
static bool may_refuse;

/* A tool exits to refuse a flag. */
void __wrap_exit(int status)
{
    if (may_refuse && status == EXIT_USAGE)
        longjmp(refusal, 1);
    __real_exit(status);
}

static void parse_as_flag(flag_parser *parse, const char *text)
{
    static uint32_t values[1024];
    union {
        kv_numbers numbers;
        kv_tier_size tier;
    } value = {.numbers.values = values};
    may_refuse = true;
    if (!setjmp(refusal))
        parse("flag", text, &value);
    may_refuse = false;
}

static void parse_as_everything(const char *text)
{
    static flag_parser *const parsers[] = {parse_positive, parse_number,  parse_tokens, parse_bytes,
                                           parse_seconds,  parse_numbers, parse_tier};
    static struct kv_envelope envelope;
    for (size_t i = 0; i < COUNT(parsers); i++)
        parse_as_flag(parsers[i], text);

    kv_layout *layout = NULL;
    kv_layout_options options = {sizeof options, .model = "t5-small", .order = text, .model_id = text};
    succeeds(kv_layout_create(&options, &layout));
    kv_layout_free(layout);
    succeeds(kv_endpoint_parse(text, &(struct kv_endpoint){0}));
    succeeds(kv_transports_parse(text, KV_AUTO_TRANSPORTS, &(unsigned){0}));
    succeeds(kv_nonce_parse("nonce", text, &(struct kv_nonce){0}));
    succeeds(kv_name_check(text));
    REQUIRE(!kv_envelope_decode(text, &envelope) || kv_envelope_is_intact(&envelope));
}

static void parse_as_key(struct input input)
{
    write_file("key", input);
    succeeds(kv_key_load("key", false, (unsigned char[KV_KEY_BYTES]){0}));
}

/* The target for the wire edits messages only once their frames have passed. */
static void parse_as_frame(struct input input)
{
    int ends[2];
    struct kv_channel channel;
    struct kv_message message = {0};
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    REQUIRE(write(ends[1], input.at, input.count) >= 0 && close(ends[1]) == 0);
    kv_channel_init(&channel, ends[0]);
    channel.largest_message = KV_LARGEST_GREETING;
    succeeds(kv_channel_next_request(&channel, KV_NO_DEADLINE, &(enum kv_op){0}, &(int64_t){0}, &message));
    kv_channel_close(&channel);
    kv_message_free(&message);
}

/* Unlike setenv, putenv keeps no copy. */
static bool put_variable(char *line)
{
    for (size_t i = 0; i < COUNT(variables); i++)
        if (strncmp(line, variables[i], strlen(variables[i])) == 0 && line[strlen(variables[i])] == '=')
            return putenv(line) == 0;
    return false;
}

void fuzz_settings(struct input input)
{
    parse_as_key(input);
    parse_as_frame(input);
    char *lines = strndup(input.at, input.count);
    char *line = NULL;
    for (char *rest = lines; rest;)
        put_variable(line = strsep(&rest, "\n"));
    parse_as_everything(line ? line : "");

    kv_launch_info launch = {.size = sizeof launch};
    if (succeeds(kv_launch_describe(&launch)))
        succeeds(kv_launch_meeting(launch.rank, launch.ranks, &(struct kv_meeting){0}));
    for (size_t i = 0; i < COUNT(variables); i++)
        unsetenv(variables[i]);
    free(lines);
}
