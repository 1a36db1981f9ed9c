#include "service/gathering.h"

#include "base/json_fields.h"
#include "layout/descriptor.h"

static json_t *with_device(json_t *about, const struct kv_gathering *gathering)
{
    const struct kv_node *node = &gathering->server->node;
    const struct kv_device *device = &node->pool->device;
    about = kv_json_with_label(about, "device", device->ops->name);
    if (!device->gpu)
        return kv_json_with_label(about, "device_fallback", device->fallback);
    json_t *gpus = json_array();
    for (uint32_t rank = 0; rank < node->rank_count; rank++)
        gpus = kv_json_pushed(gpus, json_string(gathering->gpus[rank]));
    return kv_json_with(about, "gpus", gpus);
}

static json_t *with_processes(json_t *about, const struct kv_gathering *gathering)
{
    json_t *pids = json_array();
    json_t *hosts = gathering->hosts ? json_array() : NULL;
    for (uint32_t rank = 0; rank < gathering->server->node.rank_count; rank++) {
        if (!gathering->hosts || gathering->hosts[rank] == 0)
            pids = kv_json_pushed(pids, json_integer(gathering->pids[rank]));
        if (gathering->hosts)
            hosts = kv_json_pushed(hosts, json_integer(gathering->hosts[rank]));
    }
    about = kv_json_with(about, "pids", pids);
    return gathering->hosts ? kv_json_with(about, "hosts", hosts) : about;
}

static json_t *with_addresses(json_t *root, const struct kv_gathering *gathering)
{
    const struct kv_server *server = gathering->server;
    json_t *sockets = kv_comm_of_sockets(gathering->endpoints, server->node.rank_count);
    if (!server->address)
        return kv_json_with(root, "comm", sockets);
    root = kv_json_with(
        root, "comm", kv_comm_to_json(server->agent ? "agent" : "mpi", 0, json_incref(gathering->addresses)));
    return kv_json_with(root, "sockets", sockets);
}

json_t *kv_gathering_describe(const struct kv_gathering *gathering, struct kv_nonce instance)
{
    const struct kv_server *server = gathering->server;
    const kv_pool *pool = server->node.pool;
    unsigned sends_by =
        server->node.transports & (server->tcp_fd >= 0 ? KV_ALL_TRANSPORTS : KV_LOCAL_TRANSPORTS);
    if (gathering->hosts)
        sends_by &= ~KV_LOCAL_TRANSPORTS;

    json_t *about = kv_json_with_label(json_object(), "name", server->name);
    about = kv_json_with_label(about, "instance", kv_nonce_text(instance).text);
    about = kv_json_with_label(about, "machine", kv_machine_id());
    about = kv_json_with_count(about, "protocol", KV_PROTOCOL_VERSION);
    about = with_processes(with_device(about, gathering), gathering);
    if (pool->adopted)
        about = kv_json_with(about, "adopted", json_true());
    about = kv_json_with(about, "transports", kv_transports_to_json(sends_by));
    about = kv_json_with_count(about, "tokens", pool->room.tokens);
    about = kv_json_with_count(about, "bytes", kv_room_bytes(&pool->layout, &pool->room));
    about = kv_json_with_nonzero(about, "encoder_tokens", pool->room.encoder_tokens);
    about = kv_json_with_nonzero(about, "states", pool->room.states);
    about = kv_json_with_nonzero(about, "history", pool->room.history);
    about = kv_json_with_count(about, "pages_total", kv_room_pages(&pool->layout, &pool->room));
    about = kv_json_with_count(about, "pages_used", 0);

    json_t *root = kv_json_with(kv_descriptor_root(), "cache", json_incref(gathering->cache));
    return kv_json_with(with_addresses(root, gathering), "pool", about);
}
