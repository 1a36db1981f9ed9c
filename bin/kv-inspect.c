#include "common/process.h"
#include "common/sniff.h"
#include "inspect/inspect.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DEFAULT_INTERVAL 1
#define MONITOR_TIMEOUT 5 /* half of the time that Prometheus gives a scrape */

static bool plan;
static bool compare;
static bool diff;
static bool list;
static bool presets;
static bool trtllm;
static bool whole_system;
static bool prometheus;
static bool watch;
static double interval;

static const struct flag flags[] = {
    {"plan", NULL, "which rank sends how much to which (for --tokens, or 8192)", parse_bool, &plan, 0},
    {"compare", NULL, "every field in which two descriptors differ", parse_bool, &compare, 0},
    {"diff", NULL, "where the values of two sequences differ; exits with 1 if they do", parse_bool, &diff, 0},
    {"list", NULL, "describe all running pools", parse_bool, &list, 0},
    {"presets", NULL, "list the names that --model knows", parse_bool, &presets, 0},
    {"trtllm", NULL, "read TensorRT-LLM's opaque state: raw, base64 or HTTP", parse_bool, &trtllm, 0},
    {"system", NULL, "describe this host, and what keeps it from its fastest paths", parse_bool,
     &whole_system, 0},
    {"prometheus", NULL, "print metrics of the pools named, or of all", parse_bool, &prometheus, 0},
    {"watch", NULL, "describe a pool again and again, with rates", parse_bool, &watch, 0},
    {"interval", "SECONDS", "the time between two looks of --watch (1)", parse_seconds, &interval, 0},
    {0},
};

static const struct tool tool = {
    "kv-inspect",
    "Usage: kv-inspect LAYOUT [--tokens N | --size BYTES | --rank-size BYTES]\n"
    "       kv-inspect [POOL [SEQ...] | FILE]\n"
    "       kv-inspect --plan SRC DST | --compare A B     (each a descriptor file or a pool)\n"
    "       kv-inspect --diff A B                         (each FILE, POOL/SEQ or ARCHIVE/SEQ)\n"
    "       kv-inspect --trtllm [FILE | --plan SRC DST | --compare A B] [--model X | --kv-heads N]\n"
    "       kv-inspect --prometheus [POOL... | FILE]\n"
    "       kv-inspect --watch POOL [--interval SECONDS]\n"
    "       kv-inspect --system\n"
    "Describe a layout, a pool, a sequence, a file, a host, or the descriptors on standard input.\n",
    {flags, layout_flags, capacity_flags, client_flags},
};

static int describe_pool(kv_client *client)
{
    kv_descriptor *result = NULL;
    const char *problem = NULL;
    kv_status status = kv_client_describe(client, &result);
    if (!status && kv_descriptor_get_string(result, "pool.problem", &problem) == KV_OK)
        complain("%s", problem);
    int code = worse_exit_code(problem ? EXIT_TRY_AGAIN : EXIT_SUCCESS, print_result(status, &result));
    kv_client_close(client);
    return code;
}

static int describe_sequences(kv_client *client, char **ids, size_t count)
{
    kv_descriptor *result;
    int code = EXIT_SUCCESS;
    for (size_t i = 0; i < count; i++)
        code = worse_exit_code(code, print_result(kv_client_describe_seq(client, ids[i], &result), &result));
    kv_client_close(client);
    return code;
}

static int describe_all_pools(void)
{
    json_t *names = running_pools();
    if (json_array_size(names) == 0 && prints_tables())
        puts("No pool is running. Start one with kv-serve, or size one with kv-inspect --model.");

    int code = finish_output();
    for (size_t i = 0; i < json_array_size(names); i++) {
        kv_client *client;
        kv_status status =
            kv_client_open(json_string_value(json_array_get(names, i)), &client_options, &client);
        code = worse_exit_code(code, status ? report(status) : describe_pool(client));
    }
    json_decref(names);
    return code;
}

static int show(const kv_descriptor *descriptor, void *unused)
{
    (void)unused;
    return print_descriptor(descriptor);
}

static int describe_file(const char *path)
{
    int fd = strcmp(path, "-") == 0 ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC);
    kv_file_options options = {sizeof options, client_options.timeout};
    kv_descriptor *result;
    int code = fd < 0 || is_cache_file(fd, path)
                   ? print_result(kv_file_describe(path, &options, &result), &result)
                   : for_each_descriptor(fd, file_title(path), "descriptor", show, NULL);
    close_file(fd);
    return code;
}

static int describe_layout(void)
{
    kv_layout *layout = layout_from_flags();
    kv_descriptor *result;
    int code =
        print_result(kv_layout_describe(layout, capacity_given() ? &capacity : NULL, &result), &result);
    kv_layout_free(layout);
    return code;
}

static int describe_state(char *path)
{
    static json_t *state;
    read_states(&path, 1, &state);
    int code = print_tree(state);
    json_decref(state);
    return code;
}

static int describe_system(void)
{
    kv_descriptor *result;
    prepare_environment();
    return print_result(kv_system_describe(&result), &result);
}

static int list_presets(void)
{
    for (size_t i = 0; kv_preset_name(i); i++)
        printf(prints_tables() ? "%s\n" : "{\"kv\": 1, \"preset\": \"%s\"}\n", kv_preset_name(i));
    return finish_output();
}

/* A terminal or /dev/null. */
static bool has_no_input(void)
{
    struct stat about;
    return fstat(STDIN_FILENO, &about) != 0 || S_ISCHR(about.st_mode);
}

static void check_state_usage(struct operands operands)
{
    kv_layout_options others = layout_options;
    const kv_layout_options none = {.size = sizeof none};
    others.model = NULL;
    others.kv_heads = none.kv_heads;
    bool gives_heads =
        layout_options.model || (layout_options.kv_heads.count && !layout_flags_name_a_model());
    if (layout_flags_given() && (!gives_heads || memcmp(&others, &none, sizeof none) != 0))
        usage_error("the state gives the layout, so --trtllm takes only --model and --kv-heads");
    if (!plan && !compare && operands.count > 1)
        usage_error("'%s' is one argument too many", operands.values[1]);
    if (operands.count == 0 && !plan && !compare && isatty(STDIN_FILENO))
        usage_error("--trtllm needs a file, or a state on standard input");
}

static void check_usage(struct operands operands)
{
    bool layout = layout_flags_given() && !trtllm;
    bool one_state = trtllm && !plan && !compare;
    if (plan + compare + diff + list + presets + whole_system + prometheus + watch + one_state + layout > 1)
        usage_error(
            "give only one of --plan, --compare, --diff, --list, --presets, --system, --prometheus, --watch, "
            "--trtllm and a layout");
    if ((plan || compare) && operands.count != 2)
        usage_error("--%s takes two %s", plan ? "plan" : "compare",
                    trtllm ? "states" : "descriptor files or pools");
    if ((list || presets || whole_system || layout) && operands.count)
        usage_error("'%s' is one argument too many", operands.values[0]);
    if (capacity_given() && !layout && !(plan && capacity.tokens))
        usage_error("--tokens, --size and --rank-size need a layout, such as --model NAME");
    if (watch && operands.count != 1)
        usage_error("--watch takes one pool");
    if (interval > 0 && !watch)
        usage_error("--interval needs --watch");
    if (prometheus && output_format != OUTPUT_AUTOMATIC)
        usage_error("--prometheus is a format of its own, and takes neither --json nor --table");
    if (trtllm)
        check_state_usage(operands);
}

int main(int argc, char **argv)
{
    struct operands operands = parse_command_line(&tool, argc, argv);
    check_usage(operands);
    if ((prometheus || watch) && client_options.timeout == 0)
        client_options.timeout = MONITOR_TIMEOUT;
    if (prometheus)
        return print_metrics(operands);
    if (watch)
        return watch_pool(operands.values[0], interval > 0 ? interval : DEFAULT_INTERVAL);
    if (diff)
        return describe_difference(operands);
    if (plan || compare)
        return describe_pair(operands.values, plan, trtllm);
    if (trtllm)
        return describe_state(operands.count ? operands.values[0] : "-");
    if (whole_system)
        return describe_system();
    if (presets)
        return list_presets();
    if (layout_flags_given())
        return describe_layout();
    if (operands.count == 0)
        return list || has_no_input() ? describe_all_pools() : describe_file("-");
    if (operands.count > 1)
        return describe_sequences(open_pool(operands.values[0]), operands.values + 1, operands.count - 1);

    kv_client *client = pool_unless_file(operands.values[0]);
    return client ? describe_pool(client) : describe_file(operands.values[0]);
}
