/* How the ranks of a pool find each other: each connects to rank 0 and introduces itself, and rank
 * 0 answers them all with the pool's descriptor. A group serves only to tell the ranks where rank 0 is. */
#include "base/json_fields.h"
#include "group/place.h"
#include "layout/capacity.h"
#include "layout/layout_json.h"
#include "service/collectives.h"
#include "service/gathering.h"
#include "transfer/tasks.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

kv_status kv_check_protocol(struct kv_message *greeting)
{
    uint32_t version = kv_get_at_most(greeting, UINT32_MAX);
    if (version != KV_PROTOCOL_VERSION)
        return kv_fail(KV_UNSUPPORTED, "the pool speaks protocol version %d, not %u", KV_PROTOCOL_VERSION,
                       version);
    return KV_OK;
}

/* A rank of an adopted pool knows only its own arrays, which need not be like the others'. */
static size_t compared_room_bytes(const kv_pool *pool)
{
    return pool->adopted ? 0 : sizeof pool->room;
}

static kv_status check_same_pool(struct kv_gathering *gathering, uint32_t rank)
{
    json_t *cache;
    size_t bytes;
    const void *room = kv_get_bytes(&gathering->message, &bytes);
    const kv_pool *pool = gathering->server->node.pool;
    KV_TRY(kv_get_json(&gathering->message, &cache));
    bool same = json_equal(cache, gathering->cache) && bytes == compared_room_bytes(pool) &&
                (!bytes || memcmp(room, &pool->room, bytes) == 0);
    json_decref(cache);
    return same ? KV_OK : kv_fail(KV_MISMATCH, "rank %u has another layout or size than rank 0", rank);
}

static kv_status take_address(struct kv_gathering *gathering, uint32_t rank)
{
    json_t *part;
    KV_TRY(kv_get_json(&gathering->message, &part));
    json_t *address = json_object_get(part, "address");
    const json_t *ours = gathering->server->address;
    bool alike = address && ours ? json_typeof(address) == json_typeof(ours) : address == ours;
    json_array_set(gathering->addresses, rank, address);
    json_decref(part);
    return alike ? KV_OK : kv_fail(KV_MISMATCH, "ranks 0 and %u have different kinds of address", rank);
}

/* A part that may be absent travels inside an object. */
static void put_lora(struct kv_message *message, json_t *lora)
{
    json_t *part = json_pack("{sO*}", "lora", lora);
    kv_put_json(message, part);
    json_decref(part);
}

static kv_status get_lora(struct kv_message *message, json_t **lora)
{
    json_t *part;
    KV_TRY(kv_get_json(message, &part));
    json_decref(*lora);
    *lora = json_incref(json_object_get(part, "lora"));
    json_decref(part);
    return KV_OK;
}

static kv_status take_lora(struct kv_gathering *gathering, uint32_t rank)
{
    const json_t *ours = gathering->server->lora;
    json_t *lora = NULL;
    KV_TRY(get_lora(&gathering->message, &lora));
    kv_status status = KV_OK;
    if (!lora != !ours)
        status = kv_fail(KV_MISMATCH, "only one of ranks 0 and %u has an adapter cache", rank);
    else if (lora && !json_equal(json_object_get(lora, "model"), json_object_get(ours, "model")))
        status = kv_fail(KV_MISMATCH,
                         "rank %u has other modules, ranks or another dtype for adapters than rank 0", rank);
    json_array_set_new(gathering->loras, rank, lora);
    return status;
}

static kv_status admit(struct kv_gathering *gathering, struct kv_channel *channel)
{
    struct kv_server *server = gathering->server;
    struct kv_message *message = &gathering->message;
    KV_TRY(kv_check_protocol(message));
    uint32_t rank = kv_get_at_most(message, KV_MAX_RANKS);
    kv_status readiness = kv_get_at_most(message, KV_DEVICE_LOST);
    if (readiness)
        return kv_fail(readiness, "rank %u: %s", rank, kv_get_text(message));
    KV_TRY(check_same_pool(gathering, rank));
    if (rank == 0 || rank >= server->node.rank_count || server->node.lifelines.to[rank])
        return kv_fail(KV_INVALID, "two processes claim to be rank %u", rank);

    kv_copy_text(gathering->gpus[rank], KV_GPU_ID_BYTES, kv_get_text(message));
    if (!*gathering->gpus[rank] != !*gathering->gpus[0])
        return kv_fail(KV_MISMATCH, "only one of ranks 0 and %u is on a GPU; name the device, to see why",
                       rank);
    gathering->pids[rank] = kv_get_at_most(message, INT32_MAX);
    kv_get_endpoint(message, &gathering->endpoints[rank]);
    KV_TRY(take_address(gathering, rank));
    KV_TRY(take_lora(gathering, rank));
    return kv_lifelines_adopt(&server->node.lifelines, rank, channel);
}

/* A client that comes too early is told to try again, and does not disturb the gathering. */
static kv_status hear_caller(struct kv_gathering *gathering, int fd, bool tcp, struct kv_deadline deadline)
{
    struct kv_channel channel;
    enum kv_op op = KV_OP_END;
    int64_t allowed;
    kv_channel_init(&channel, fd);
    channel.largest_message = KV_LARGEST_GREETING;
    struct kv_deadline greeting = kv_deadline_within(deadline, KV_GREETING_PATIENCE);
    if (tcp && kv_channel_accept_tls(&channel, &gathering->server->node.peers.tls, greeting))
        channel.broken = true;
    else
        kv_channel_next_request(&channel, greeting, &op, &allowed, &gathering->message);

    struct kv_failure failure = {0};
    kv_failure_keep(&failure, op == KV_OP_JOIN ? admit(gathering, &channel)
                                               : kv_fail(KV_BUSY, "the pool is still starting"));
    if (failure.status)
        kv_channel_answer(&channel, failure.status, &gathering->message, -1, deadline);
    kv_channel_close(&channel);
    return op == KV_OP_JOIN ? kv_failure_raise(&failure) : KV_OK;
}

static kv_status gather(struct kv_gathering *gathering, struct kv_deadline deadline)
{
    const struct kv_server *server = gathering->server;
    for (uint32_t rank = 1; rank < server->node.rank_count; rank++)
        while (!server->node.lifelines.to[rank]) {
            struct pollfd listeners[] = {{server->unix_fd, POLLIN, 0},
                                         {gathering->hosts ? server->tcp_fd : -1, POLLIN, 0}};
            KV_TRY_IN(kv_wait_any(listeners, KV_COUNT(listeners), deadline), "waiting for rank %u", rank);
            int fd;
            bool tcp = !listeners[0].revents;
            kv_status status = kv_accept(listeners[tcp].fd, tcp, &fd);
            if (status != KV_BUSY)
                KV_TRY(status ? status : hear_caller(gathering, fd, tcp, deadline));
        }
    return KV_OK;
}

static kv_status form_pool(struct kv_gathering *gathering, struct kv_deadline deadline)
{
    struct kv_server *server = gathering->server;
    struct kv_nonce instance;
    if (!gathering->cache || !gathering->endpoints || !gathering->pids || !gathering->gpus)
        return kv_fail_memory();
    for (uint32_t rank = 0; server->address && rank < server->node.rank_count; rank++)
        if (json_array_append(gathering->addresses, server->address) != 0)
            return kv_fail_memory();
    for (uint32_t rank = 0; server->lora && rank < server->node.rank_count; rank++)
        if (json_array_append(gathering->loras, server->lora) != 0)
            return kv_fail_memory();
    gathering->endpoints[0] = server->endpoint;
    gathering->pids[0] = (uint32_t)getpid();
    kv_copy_text(gathering->gpus[0], KV_GPU_ID_BYTES, server->node.pool->device.uuid);
    KV_TRY(gather(gathering, deadline));
    if (server->lora) {
        json_decref(server->lora);
        server->lora = kv_lora_sum(gathering->loras);
        if (!server->lora)
            return kv_fail_memory();
    }
    KV_TRY(kv_nonce_create(&instance));
    return kv_roster_create(kv_gathering_describe(gathering, instance), &server->node.roster);
}

/* Tells every rank that has joined how it went. */
static kv_status announce(struct kv_gathering *gathering, kv_status status)
{
    const struct kv_server *server = gathering->server;
    struct kv_failure failure = {0};
    kv_failure_keep(&failure, status);
    if (!status) {
        kv_put_json(kv_message_reset(&gathering->message), server->node.roster->root);
        put_lora(&gathering->message, server->lora);
    }

    for (uint32_t rank = 1; rank < server->node.rank_count; rank++) {
        struct kv_channel *channel = server->node.lifelines.to[rank];
        kv_status told = !channel
                             ? KV_OK
                             : kv_channel_answer(channel, kv_failure_raise(&failure), &gathering->message, -1,
                                                 kv_deadline_in(KV_GREETING_PATIENCE, -1));
        if (told)
            kv_failure_keep(&failure, kv_context(told, "rank %u", rank));
    }
    return kv_failure_raise(&failure);
}

static kv_status lead(struct kv_server *server, const uint32_t *hosts, struct kv_deadline deadline)
{
    struct kv_gathering gathering = {
        .server = server,
        .cache = kv_layout_to_json(&server->node.pool->layout),
        .endpoints = calloc(server->node.rank_count, sizeof *gathering.endpoints),
        .pids = calloc(server->node.rank_count, sizeof *gathering.pids),
        .gpus = calloc(server->node.rank_count, sizeof *gathering.gpus),
        .addresses = server->address ? json_array() : NULL,
        .loras = server->lora ? json_array() : NULL,
        .hosts = hosts,
    };
    kv_status status = announce(&gathering, form_pool(&gathering, deadline));
    json_decref(gathering.cache);
    json_decref(gathering.addresses);
    json_decref(gathering.loras);
    free(gathering.endpoints);
    free(gathering.pids);
    free(gathering.gpus);
    kv_message_free(&gathering.message);
    return status;
}

static void introduce(const struct kv_server *server, kv_status readiness, struct kv_message *message)
{
    const kv_pool *pool = server->node.pool;
    kv_put(message, KV_PROTOCOL_VERSION);
    kv_put(message, pool->rank);
    kv_put(message, readiness);
    if (readiness) {
        kv_put_text(message, kv_last_error());
        return;
    }
    json_t *cache = kv_layout_to_json(&pool->layout);
    kv_put_bytes(message, &pool->room, compared_room_bytes(pool));
    kv_put_json(message, cache);
    kv_put_text(message, pool->device.uuid);
    kv_put(message, (uint64_t)getpid());
    kv_put_endpoint(message, &server->endpoint);
    json_t *part = json_pack("{sO*}", "address", server->address);
    kv_put_json(message, part);
    put_lora(message, server->lora);
    json_decref(part);
    json_decref(cache);
}

/* `far_leader` is NULL if rank 0 is on this host, where it may not have started yet. */
static kv_status connect_to_leader(struct kv_server *server, const struct kv_endpoint *far_leader,
                                   struct kv_channel *channel, struct kv_deadline deadline)
{
    struct kv_endpoint leader;
    kv_status status;
    if (far_leader) {
        KV_TRY_IN(kv_channel_connect(channel, far_leader, &server->node.peers.tls, deadline),
                  "rank 0 at %s:%u", far_leader->host, far_leader->port);
        return KV_OK;
    }
    KV_TRY(kv_socket_path(server->name, 0, leader.path));
    while ((status = kv_channel_connect(channel, &leader, NULL, deadline)) == KV_PEER_LOST)
        KV_TRY_IN(kv_pause(2 * KV_MILLISECOND, deadline), "waiting for rank 0");
    return status;
}

static kv_status ask_to_join(struct kv_server *server, struct kv_channel *channel, struct kv_message *message,
                             struct kv_deadline deadline)
{
    json_t *root;
    KV_TRY(kv_channel_ask(channel, KV_OP_JOIN, message, deadline));
    KV_TRY(kv_channel_await(channel, message, deadline));
    KV_TRY(kv_get_json(message, &root));
    KV_TRY(kv_roster_create(root, &server->node.roster));
    KV_TRY(get_lora(message, &server->lora));
    return kv_lifelines_adopt(&server->node.lifelines, 0, channel);
}

static kv_status follow(struct kv_server *server, const struct kv_endpoint *far_leader, kv_status readiness,
                        struct kv_deadline deadline)
{
    struct kv_failure failure = {0};
    struct kv_message message = {0};
    struct kv_channel channel;
    kv_channel_init(&channel, -1);
    kv_failure_keep(&failure, readiness);
    introduce(server, readiness, &message);

    /* Rank 0 has often failed for the same reason, and will then never listen. */
    if (readiness)
        deadline = kv_deadline_within(deadline, KV_GREETING_PATIENCE);
    kv_status status = connect_to_leader(server, far_leader, &channel, deadline);
    kv_failure_keep(&failure, status ? status : ask_to_join(server, &channel, &message, deadline));
    kv_channel_close(&channel);
    kv_message_free(&message);
    return kv_failure_raise(&failure);
}

struct whereabouts {
    struct kv_place place;
    struct kv_endpoint endpoint;
};

/* Hosts are numbered in the order of their first ranks. Returns how many there are. */
static uint32_t number_hosts(const struct whereabouts *all, uint32_t ranks, uint32_t *hosts)
{
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        uint32_t first = 0;
        while (first < rank && !kv_place_equal(&all[first].place, &all[rank].place))
            first++;
        hosts[rank] = first < rank ? hosts[first] : count++;
    }
    return count;
}

static kv_status join_by_group(struct kv_server *server, kv_group *group, struct whereabouts *all,
                               uint32_t *hosts, struct kv_deadline deadline)
{
    const struct kv_node *node = &server->node;
    struct whereabouts own = {.endpoint = server->endpoint};
    KV_TRY(kv_place_here(&own.place));
    KV_TRY(kv_group_allgather(group, &own, sizeof own, all));
    bool is_spread = number_hosts(all, node->rank_count, hosts) > 1;
    for (uint32_t rank = 0; is_spread && rank < node->rank_count; rank++)
        if (!*all[rank].endpoint.host)
            return kv_fail(KV_INVALID,
                           "the ranks are on several hosts or runtime folders, so rank %u needs --listen",
                           rank);
    if (node->pool->rank)
        return follow(server, hosts[node->pool->rank] ? &all[0].endpoint : NULL, KV_OK, deadline);
    return lead(server, is_spread ? hosts : NULL, deadline);
}

kv_status kv_server_join(struct kv_server *server, kv_group *group, kv_status readiness,
                         struct kv_deadline deadline)
{
    if (!group && server->node.pool->rank)
        return follow(server, NULL, readiness, deadline);
    if (!group)
        return readiness ? readiness : lead(server, NULL, deadline);

    struct whereabouts *all = calloc(server->node.rank_count, sizeof *all);
    uint32_t *hosts = calloc(server->node.rank_count, sizeof *hosts);
    kv_status status =
        kv_group_share_failure(group, readiness || (all && hosts) ? readiness : kv_fail_memory());
    if (!status && all && hosts)
        status = join_by_group(server, group, all, hosts, deadline);
    free(all);
    free(hosts);
    return status;
}
