/* Opening a client, by a pool's name, its address or its descriptor. */
#include "base/json_fields.h"
#include "base/options.h"
#include "layout/descriptor.h"
#include "service/client.h"
#include "wire/names.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* `socket` is NULL unless it takes the place of the one in the runtime folder. */
static kv_status set_up(kv_client *client, const char *pool, const char *socket,
                        const kv_client_options *options)
{
    KV_TRY(kv_peers_init(&client->peers, &client->device, KV_DEFAULT_STAGING_UNITS, options->key_file));
    client->progress = options->progress;
    client->context = options->context;
    KV_TRY(kv_device_open(&client->device, &(struct kv_device_request){"cpu", .threads = 1}));
    KV_TRY(kv_duration("timeout", options->timeout, 0, &client->timeout));
    kv_copy_text(client->pool, sizeof client->pool, pool);
    client->tcp = !socket && strchr(pool, ':');
    if (socket)
        kv_copy_text(client->endpoint.path, sizeof client->endpoint.path, socket);
    else
        KV_TRY(client->tcp ? kv_endpoint_parse(pool, &client->endpoint)
                           : kv_socket_path(pool, 0, client->endpoint.path));

    struct kv_deadline deadline;
    return client->cancel_fd < 0 ? kv_client_begin(client, KV_DEFAULT_TIMEOUT, &deadline) : KV_OK;
}

static kv_status open_client(const char *pool, const char *socket, const kv_client_options *options,
                             int cancel_fd, kv_client **client)
{
    KV_REQUIRE(pool);
    KV_REQUIRE(client);
    kv_client_options given;
    KV_READ_OPTIONS(given, options);
    kv_client *opened = calloc(1, sizeof *opened);
    if (!opened)
        return kv_fail_memory();
    opened->cancel_fd = cancel_fd;
    kv_status status = set_up(opened, pool, socket, &given);
    if (status)
        kv_client_close(opened);
    else
        *client = opened;
    return status;
}

kv_status kv_client_open(const char *pool, const kv_client_options *options, kv_client **client)
{
    return open_client(pool, NULL, options, -1, client);
}

kv_status kv_client_open_cancellable(const char *pool, const kv_client_options *options, int cancel_fd,
                                     kv_client **client)
{
    return open_client(pool, NULL, options, cancel_fd, client);
}

static kv_status open_described(const json_t *root, const kv_client_options *options, kv_client **client)
{
    const json_t *pool = kv_json_field(root, "pool");
    const json_t *comm = kv_json_field(root, "comm");
    const char *name = NULL;
    const char *machine = "";
    KV_TRY_IN(kv_json_string(pool, "name", &name), "pool");
    KV_TRY_IN(kv_json_string(pool, "machine", &machine), "pool");
    if (!name)
        return kv_fail(KV_INVALID, "this is not a pool's descriptor: it lacks pool.name");
    KV_TRY_IN(kv_name_check(name), "pool.name");

    struct kv_endpoint leader = {0};
    kv_status status = comm ? kv_comm_endpoint(comm, 0, &leader) : KV_OK;
    if (status != KV_UNSUPPORTED)
        KV_TRY_IN(status, "comm");
    bool is_near = strcmp(machine, kv_machine_id()) == 0 && access(leader.path, F_OK) == 0;
    if (is_near || !*leader.host)
        return open_client(name, is_near ? leader.path : NULL, options, -1, client);

    char address[KV_HOST_BYTES + 8] = "";
    kv_append(address, sizeof address, strchr(leader.host, ':') ? "[%s]:%u" : "%s:%u", leader.host,
              leader.port);
    return open_client(address, NULL, options, -1, client);
}

kv_status kv_client_open_descriptor(const kv_descriptor *pool, const kv_client_options *options,
                                    kv_client **client)
{
    KV_REQUIRE(pool);
    KV_REQUIRE(client);
    const char *instance = NULL;
    kv_client *opened;
    KV_TRY_IN(kv_json_string(kv_json_field(pool->root, "pool"), "instance", &instance), "pool");
    KV_TRY(open_described(pool->root, options, &opened));
    if (!instance || strcmp(instance, kv_nonce_text(opened->link->roster->instance).text) == 0) {
        *client = opened;
        return KV_OK;
    }
    struct kv_failure failure = {0};
    kv_failure_keep(&failure,
                    kv_fail(KV_EXPIRED, "pool %s is not the one that the descriptor tells of", opened->pool));
    kv_client_close(opened);
    return kv_failure_raise(&failure);
}

void kv_client_close(kv_client *client)
{
    if (!client)
        return;
    kv_lora_model_free(client->lora_model);
    kv_link_close(client->link);
    kv_peers_destroy(&client->peers);
    kv_device_close(&client->device);
    free(client);
}
