#include "common/layout_flags.h"
#include "common/output.h"
#include "common/progress.h"
#include "common/table.h"
#include "common/trees.h"
#include "lora/sources.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static kv_adapter_options reading = {.size = sizeof reading};
static const char *task;
static const char *output;
static bool pin;
static bool unpin;
static bool evict;
static bool list;
static bool check;
static bool replace;
static bool no_prefetch;
static struct sources sources;

/* Taking the last of several would leave the others undone, without a word. */
static void parse_once(const char *name, const char *text, void *target)
{
    if (*(const char **)target)
        usage_error("--%s is given twice", name);
    parse_text(name, text, target);
}

static void parse_hash(const char *name, const char *text, void *target)
{
    if (strcmp(text, "xxh3-128") != 0 && strcmp(text, "sha256") != 0)
        usage_error("--%s is '%s', and must be xxh3-128 or sha256", name, text);
    parse_text(name, text, target);
}

static const struct flag flags[] = {
    {"task", "ID", "the task's id (an adapter's name)", parse_once, &task, 0},
    {"replace", NULL, "take the place of other weights under the id", parse_bool, &replace, 0},
    {"no-prefetch", NULL, "leave the device tier alone", parse_bool, &no_prefetch, 0},
    {"skip", "PATTERNS", "leave out the tensors whose names match, such as '*lm_head*'", parse_once,
     &reading.skip, 0},
    {"hash", "NAME", "xxh3-128 or sha256 (xxh3-128)", parse_hash, &reading.hash, 0},
    {"pin", NULL, "keep the task, or those loaded, in the host tier", parse_bool, &pin, 0},
    {"unpin", NULL, "let the task be evicted again", parse_bool, &unpin, 0},
    {"evict", NULL, "remove the task from both tiers", parse_bool, &evict, 0},
    {"list", NULL, "describe both tiers and the tasks", parse_bool, &list, 0},
    {"output", "FILE", "write the task to a safetensors file, or to -", parse_text, &output, 'o'},
    {"check", NULL, "only read the adapters: for the pool, or for the flags below", parse_bool, &check, 0},
    {0},
};

static const struct tool tool = {
    "lora-load",
    "Usage: lora-load [POOL] ADAPTER --task ID [--pin] [--replace]\n"
    "       lora-load [POOL] ADAPTER... | FOLDER [--pin] [--replace]\n"
    "       lora-load [POOL] --task ID --pin | --unpin | --evict | -o FILE\n"
    "       lora-load [POOL] --list\n"
    "       lora-load [POOL] ADAPTER... --check\n"
    "       lora-load --check ADAPTER... --model X [LAYOUT]\n"
    "Page LoRA adapters into a pool that was started with --model and --lora-size, and manage them there.\n"
    "Without POOL, its descriptor comes from standard input. An ADAPTER is a folder, a file, or -.\n",
    {flags, client_flags, lora_model_flags, layout_flags},
};

/* Many adapters get a line each. Consumes the descriptor. */
static int show(kv_descriptor *result, const struct source *source, bool briefly)
{
    json_t *tree = take_tree(result);
    json_t *adapter = json_object_get(tree, "adapter");
    const json_t *warnings = json_object_get(adapter, "warnings");
    for (size_t i = 0; i < json_array_size(warnings); i++)
        complain("%s: warning: %s", source->path, json_string_value(json_array_get(warnings, i)));
    json_object_set_new(adapter, "path", json_string(source->path));

    erase_progress();
    if (briefly)
        print_task(json_object_get(tree, "task"));
    int code = briefly ? finish_output() : print_tree(tree);
    json_decref(tree);
    return code;
}

/* `paths` has those of the ids that were loaded before, and *undone counts the ones that gave way. */
static kv_status load_one(kv_client *client, const struct source *source, json_t *paths, size_t *undone,
                          kv_descriptor **result)
{
    kv_lora_source weights = {.size = sizeof weights, .path = source->path, .options = &reading};
    weights.flags =
        (no_prefetch ? 0 : KV_LORA_PREFETCH) | (replace ? KV_LORA_REPLACE : 0) | (pin ? KV_LORA_PIN : 0);
    kv_status status = kv_client_lora_load(client, source->task, &weights, result);
    if (status)
        return status;

    json_t *tree = tree_of(*result);
    const json_t *evicted = json_object_get(json_object_get(tree, "task"), "evicted");
    for (size_t i = 0; i < json_array_size(evicted); i++)
        *undone += json_object_get(paths, json_string_value(json_array_get(evicted, i))) != NULL;
    json_decref(tree);
    json_object_set_new(paths, source->task, json_string_nocheck(source->path));
    return KV_OK;
}

/* The library names the file only in what it has against the file. */
static int report_load(kv_status status, const struct source *source)
{
    if (sources.count == 1 || strncmp(kv_last_error(), source->path, strlen(source->path)) == 0)
        return report(status);
    complain("%s: %s", source->path, kv_last_error());
    return exit_code_of(status);
}

static int load_all(kv_client *client)
{
    json_t *paths = json_object();
    size_t undone = 0;
    int code = sources.code;
    bool pool_answers = true;
    for (size_t i = 0; i < sources.count && pool_answers; i++) {
        const struct source *source = &sources.all[i];
        kv_descriptor *result;
        if (sources.count > 1)
            show_count_on_a_terminal(i, sources.count, " adapters");
        if (json_object_get(paths, source->task)) {
            complain("%s: task '%s' has just come from %s", source->path, source->task,
                     text_at(paths, source->task));
            code = worse_exit_code(code, EXIT_CANNOT);
            continue;
        }
        kv_status status = load_one(client, source, paths, &undone, &result);
        code = worse_exit_code(code, status ? report_load(status, source)
                                            : show(result, source, sources.count > 1 && prints_tables()));
        pool_answers = status != KV_TIMEOUT && status != KV_PEER_LOST && status != KV_DISABLED;
    }
    if (undone)
        complain(
            "warning: %zu of these adapters were evicted for later ones; --lora-size is too small for all",
            undone);
    if (sources.count > 1 && json_object_size(paths) < sources.count)
        complain("%zu of %zu adapters were not loaded", sources.count - json_object_size(paths),
                 sources.count);
    json_decref(paths);
    return code;
}

/* Frees the model. */
static int check_all(kv_lora_model *model)
{
    int code = sources.code;
    for (size_t i = 0; i < sources.count && !ferror(stdout); i++) {
        kv_adapter *adapter = NULL;
        kv_descriptor *result = NULL;
        if (sources.count > 1)
            show_count_on_a_terminal(i, sources.count, " adapters");
        kv_status status = kv_adapter_open(model, sources.all[i].path, &reading, &adapter);
        if (!status)
            status = kv_adapter_describe(adapter, &result);
        code = worse_exit_code(code, status ? report_load(status, &sources.all[i])
                                            : show(result, &sources.all[i], false));
        kv_adapter_free(adapter);
    }
    kv_lora_model_free(model);
    return code;
}

static int check_for_flags(void)
{
    kv_layout *layout = layout_from_flags();
    kv_lora_model *model = lora_model_from_flags(layout);
    kv_layout_free(layout);
    return check_all(model);
}

static int check_for_pool(kv_client *client)
{
    kv_lora_model *model;
    kv_status status = kv_client_lora_get_model(client, &model);
    return status ? report(status) : check_all(model);
}

static int manage(kv_client *client)
{
    kv_descriptor *result;
    if (output && strcmp(output, "-") == 0)
        return report(kv_client_lora_export(client, task, output, NULL));
    return print_result(list     ? kv_client_lora_describe(client, &result)
                        : output ? kv_client_lora_export(client, task, output, &result)
                        : evict  ? kv_client_lora_evict(client, task, &result)
                                 : kv_client_lora_pin(client, task, pin, &result),
                        &result);
}

static int act_on(kv_client *client)
{
    int code = check ? check_for_pool(client) : sources.count ? load_all(client) : manage(client);
    kv_client_close(client);
    return code;
}

static int act_on_described(const kv_descriptor *pool, void *unused)
{
    (void)unused;

    /* A pool's own descriptor has the model, and so serves a check when the pool is down or far away. */
    kv_lora_model *model;
    kv_status status = check ? kv_lora_model_from_descriptor(pool, &model) : KV_DISABLED;
    if (status != KV_DISABLED)
        return status ? report(status) : check_all(model);

    kv_client *client;
    status = kv_client_open_descriptor(pool, &client_options, &client);
    return status ? report(status) : act_on(client);
}

static size_t count_dashes(struct operands operands)
{
    size_t count = 0;
    for (size_t i = 0; i < operands.count; i++)
        count += strcmp(operands.values[i], "-") == 0;
    return count;
}

static void check_usage(struct operands operands)
{
    if (pin + unpin + evict + list + check + (output != NULL) > 1)
        usage_error("give only one of --pin, --unpin, --evict, --list, --check and -o");
    if (!(check && layout_options.model) && (layout_flags_given() || lora_model_flags_given()))
        usage_error("a pool has its own model and layout; those flags go with --check and --model");
    if (check && operands.count == 0)
        usage_error("--check needs an adapter");
    if (check && (task || replace || no_prefetch))
        usage_error("--task, --replace and --no-prefetch do not apply to --check");
    if (list && task)
        usage_error("--list shows every task, and takes no --task");
    if ((unpin || evict || output) && !task)
        usage_error("--unpin, --evict and -o need --task");
    if ((unpin || evict || output || list) && operands.count > 1)
        usage_error("'%s' is one argument too many", operands.values[1]);
    if (count_dashes(operands) > 1)
        usage_error("standard input can be read only once");
    if (output && strcmp(output, "-") == 0 && isatty(STDOUT_FILENO))
        usage_error("-o - writes a safetensors file, which is not for a terminal");
}

static void check_adapters(struct operands adapters, bool has_pool)
{
    if (adapters.count == 0 && !list && !(task && (pin || unpin || evict || output)))
        usage_error("give an adapter, or --list, or --task with one of --pin, --unpin, --evict and -o");
    if (adapters.count == 0 && (replace || no_prefetch || reading.skip || reading.hash))
        usage_error("--replace, --no-prefetch, --skip and --hash need an adapter");
    if (adapters.count > 1 && task)
        usage_error("--task names one adapter, and %zu are given; without it, each has its name",
                    adapters.count);
    if (count_dashes(adapters) && !has_pool)
        usage_error("an adapter on standard input needs a running pool before it");
    for (size_t i = 0; i < adapters.count && !task && !check; i++)
        if (is_nameless(adapters.values[i]))
            usage_error("'%s' has no name that could be its id; give --task", adapters.values[i]);
    if ((!has_pool || count_dashes(adapters)) && isatty(STDIN_FILENO))
        usage_error(has_pool ? "pipe the adapter into this"
                    : check  ? "give --model, name a running pool, or pipe its descriptor into this"
                             : "name a running pool, or pipe its descriptor into this");
}

/* Takes the first operand if it stands for the pool. NULL if that is to come from standard input. */
static kv_client *take_pool(struct operands *operands)
{
    if (operands->count == 0)
        return NULL;
    const char *first = operands->values[0];
    bool is_dash = strcmp(first, "-") == 0;
    kv_client *client = is_dash                            ? NULL
                        : unpin || evict || output || list ? open_pool(first)
                                                           : pool_unless_file(first);
    if (client || is_dash)
        *operands = (struct operands){operands->values + 1, operands->count - 1};
    return client;
}

int main(int argc, char **argv)
{
    struct operands operands = parse_command_line(&tool, argc, argv);
    check_usage(operands);
    reading.timeout = client_options.timeout;
    show_progress_on_a_terminal();

    static kv_client *client;
    if (!layout_options.model) {
        client = take_pool(&operands);
        check_adapters(operands, client != NULL);
    }
    sources = list_sources(operands, task);
    int code = layout_options.model ? check_for_flags()
               : client             ? act_on(client)
                                    : for_each_descriptor(STDIN_FILENO, "standard input", "pool's descriptor",
                                                          act_on_described, NULL);
    erase_progress();
    free_sources(&sources);
    return code;
}
