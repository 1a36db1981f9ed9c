/* Reads every pool before any metric is written, since Prometheus wants all samples of a metric together. */
#include "inspect/inspect.h"

#include <stdlib.h>

/* A later descriptor of a pool takes the place of an earlier one, since a series may appear only once. */
static int collect_descriptor(const kv_descriptor *descriptor, void *pools)
{
    json_t *root = tree_of(descriptor);
    const json_t *pool = json_object_get(root, "pool");
    bool of_a_pool =
        *text_at(pool, "name") && (json_object_get(pool, "pages_total") || json_object_get(pool, "problem"));
    if (of_a_pool)
        json_object_set(pools, text_at(pool, "name"), root);
    else
        complain("this is not a pool's descriptor: it lacks pool.name or pool.pages_total");
    json_decref(root);
    return of_a_pool ? EXIT_SUCCESS : EXIT_USAGE;
}

/* A pool that is down is a result to be published, and no failure. It is labelled with the name by which it
 * was asked, which is all that is known of it then. */
static int collect_pool(json_t *pools, const char *name, kv_client *client, kv_status status)
{
    kv_descriptor *descriptor = NULL;
    if (!status)
        status = kv_client_describe(client, &descriptor);
    int code = report(status);
    kv_client_close(client);
    if (code == EXIT_USAGE)
        return code;
    json_object_set_new(pools, name, status ? json_null() : take_tree(descriptor));
    return EXIT_SUCCESS;
}

static int collect_source(json_t *pools, const char *name)
{
    kv_client *client;
    kv_status status = open_unless_file(name, &client);
    if (status || client)
        return collect_pool(pools, name, client, status);
    int fd = open_file(name);
    int code = for_each_descriptor(fd, file_title(name), "descriptor", collect_descriptor, pools);
    close_file(fd);
    return code;
}

static int collect_running(json_t *pools)
{
    json_t *names = running_pools();
    int code = EXIT_SUCCESS;
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        kv_client *client = NULL;
        kv_status status = kv_client_open(name, &client_options, &client);
        code = worse_exit_code(code, collect_pool(pools, name, client, status));
    }
    json_decref(names);
    return code;
}

int print_metrics(struct operands sources)
{
    json_t *pools = json_object();
    int code = sources.count ? EXIT_SUCCESS : collect_running(pools);
    for (size_t i = 0; i < sources.count; i++)
        code = worse_exit_code(code, collect_source(pools, sources.values[i]));
    write_metrics(pools);
    json_decref(pools);
    return worse_exit_code(code, finish_output());
}
