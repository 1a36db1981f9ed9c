#include "service/server.h"

#include "base/files.h"
#include "base/json_fields.h"
#include "base/options.h"
#include "layout/descriptor.h"
#include "lora/staged.h"
#include "service/collectives.h"
#include "transfer/convoy.h"
#include "transport/adapters.h"

#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#define DEFAULT_DRAIN_PATIENCE (30 * KV_SECOND)
#define DEFAULT_JOIN_PATIENCE (300 * KV_SECOND)

/* After this, the server can be freed whatever else fails. */
static kv_status initialize(kv_server *server, kv_pool *pool, const kv_server_options *options)
{
    struct kv_node *node = &server->node;
    node->pool = pool;
    server->name_lock.fd = server->unix_fd = server->tcp_fd = server->keeper_fd = -1;
    pthread_mutex_init(&server->lock, NULL);
    pthread_mutex_init(&node->commit_lock, NULL);
    pthread_mutex_init(&node->arrivals_lock, NULL);
    pthread_mutex_init(&node->convoys_lock, NULL);
    pthread_mutex_init(&node->agents_lock, NULL);
    pthread_mutex_init(&node->shares_lock, NULL);
    pthread_mutex_init(&node->staging_lock, NULL);
    pthread_mutex_init(&node->settling_lock, NULL);
    kv_list_init(&node->awaited_shares);
    kv_list_init(&node->convoys);
    kv_list_init(&server->connections);
    kv_list_init(&node->arrivals);
    kv_list_init(&node->lagging);

    node->rank_count = kv_layout_ranks(&pool->layout);
    node->tally.log = (struct kv_log){
        options->log, options->log_context,
        options->log_level ? (kv_log_level)kv_min(options->log_level, KV_LOG_DEBUG) : KV_LOG_WARNING};

    struct kv_failure failure = {0};
    kv_failure_keep(&failure,
                    kv_peers_init(&node->peers, &pool->device, pool->staging_units, options->key_file));
    kv_failure_keep(&failure, kv_offers_init(&node->offers, pool, &node->tally));
    kv_failure_keep(&failure, kv_lifelines_init(&node->lifelines, node->rank_count));
    node->stop_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    server->finished_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    server->drain_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    KV_TRY(kv_failure_raise(&failure));
    return node->stop_fd < 0 || server->finished_fd < 0 || server->drain_fd < 0 ? kv_fail_errno("eventfd")
                                                                                : KV_OK;
}

/* A bare IPv6 address has colons of its own. */
static kv_status read_advertised(const char *text, struct kv_endpoint *advertised)
{
    char with_port[KV_HOST_BYTES + 16] = "";
    const char *colon = strrchr(text, ':');
    bool is_bare_ipv6 = *text != '[' && colon != strchr(text, ':');
    bool has_port = colon && !is_bare_ipv6 && !strchr(colon, ']');
    kv_append(with_port, sizeof with_port, is_bare_ipv6 ? "[%s]%s" : "%s%s", text, has_port ? "" : ":0");
    KV_TRY_IN(kv_endpoint_parse(with_port, advertised), "--advertise");
    return KV_OK;
}

/* Only rank 0 takes the given port, unless the others' must be known in advance too. */
static kv_status listen_on_tcp(kv_server *server, const kv_server_options *options)
{
    struct kv_peers *peers = &server->node.peers;
    struct kv_endpoint *endpoint = &server->endpoint;
    struct kv_endpoint advertised = {0};
    uint32_t rank = server->node.pool->rank;
    KV_TRY_IN(kv_endpoint_parse(options->listen, endpoint), "--listen");
    if (options->advertise)
        KV_TRY(read_advertised(options->advertise, &advertised));
    if (advertised.port &&
        (!endpoint->port ||
         kv_max(endpoint->port, advertised.port) + server->node.rank_count > UINT16_MAX + 1))
        return kv_fail(KV_INVALID,
                       "a port in --advertise needs one in --listen, and after both a port for each rank");
    endpoint->port = advertised.port || rank == 0 ? (uint16_t)(endpoint->port + rank) : 0;

    KV_TRY(kv_tls_prepare(&peers->tls, true));
    KV_TRY(kv_listen_tcp(endpoint, peers->ucx.interface, &server->tcp_fd));
    server->node.prefers_ucx = kv_ucx_has_more_than(peers->ucx.interface);
    if (*advertised.host)
        kv_copy_text(endpoint->host, sizeof endpoint->host, advertised.host);
    endpoint->port = advertised.port ? (uint16_t)(advertised.port + rank) : endpoint->port;
    return KV_OK;
}

static kv_status plug_in(kv_custom_transport *ours, const kv_custom_transport *given)
{
    KV_READ_OPTIONS(*ours, given);
    if (given && !(ours->open && ours->connect && ours->send && ours->receive && ours->close))
        return kv_fail(KV_INVALID, "a custom transport needs all five of its functions");
    return given ? kv_label_check("transport's name", ours->name) : KV_OK;
}

/* A pool that does not listen must neither have the ports of UCX and NCCL, nor take data in the clear. */
static kv_status choose_transports(kv_server *server, const kv_server_options *options)
{
    unsigned wanted;
    KV_TRY(kv_transports_parse(options->transports, KV_ALL_TRANSPORTS, &wanted));
    unsigned listened = options->listen ? wanted : wanted & ~(1U << KV_UCX | 1U << KV_TCP | 1U << KV_NCCL);
    if (!listened)
        return kv_fail(KV_INVALID, "--transports %s needs --listen", options->transports);
    server->node.transports = server->node.pool->device.gpu ? listened : listened & ~KV_GPU_TRANSPORTS;
    KV_TRY(plug_in(&server->node.peers.custom, options->transport));
    if (!options->transport)
        server->node.transports &= ~(1U << KV_CUSTOM);
    return server->node.transports ? KV_OK : kv_transports_refuse(wanted, server->name, "work");
}

static kv_status take_lora_cache(kv_server *server, kv_lora_cache *cache)
{
    if (!cache || !kv_lora_is_enabled(cache))
        return KV_OK;
    if (kv_lora_cache_pool(cache) != server->node.pool)
        return kv_fail(KV_INVALID, "the adapter cache is another pool's");
    server->node.lora = cache;
    server->lora = kv_lora_to_json(cache, false);
    return server->lora ? KV_OK : kv_fail_memory();
}

static kv_status get_ready(kv_server *server, const kv_server_options *options)
{
    struct kv_node *node = &server->node;
    if (options->group && (kv_group_rank(options->group) != node->pool->rank ||
                           kv_group_size(options->group) != node->rank_count))
        return kv_fail(KV_INVALID, "this is rank %u of a layout of %u, but rank %u of a group of %u",
                       node->pool->rank, node->rank_count, kv_group_rank(options->group),
                       kv_group_size(options->group));
    if (options->advertise && !options->listen)
        return kv_fail(KV_INVALID, "--advertise needs --listen");
    KV_TRY(kv_duration("drain timeout", options->drain_timeout, DEFAULT_DRAIN_PATIENCE,
                       &server->drain_patience));
    KV_TRY(choose_transports(server, options));
    KV_TRY(take_lora_cache(server, options->lora));
    KV_TRY(kv_name_acquire(&server->name_lock, server->name, node->pool->rank));
    if (options->listen)
        KV_TRY(listen_on_tcp(server, options));
    else if (options->key_file)
        KV_TRY(kv_tls_prepare(&node->peers.tls, false));
    kv_copy_text(server->endpoint.path, sizeof server->endpoint.path, server->name_lock.socket);
    KV_TRY(kv_listen_unix(server->endpoint.path, &server->unix_fd));
    return kv_server_choose_address(server, options);
}

static kv_status start(kv_server *server, kv_pool *pool, const kv_server_options *options)
{
    int64_t patience;
    KV_TRY(initialize(server, pool, options));
    KV_TRY(kv_duration("timeout", options->timeout, DEFAULT_JOIN_PATIENCE, &patience));
    KV_TRY(kv_name_check(options->name));
    kv_copy_text(server->name, sizeof server->name, options->name);
    kv_status joined =
        kv_server_join(server, options->group, get_ready(server, options), kv_deadline_in(patience, -1));
    KV_TRY(options->job ? kv_group_share_failure(options->job, joined) : joined);
    if (options->job)
        KV_TRY(kv_server_learn_job(server, options->job));
    if (server->node.roster->hosts)
        server->node.transports &= ~KV_LOCAL_TRANSPORTS;
    return kv_keeper_start(server);
}

kv_status kv_server_start(kv_pool *pool, const kv_server_options *options, kv_server **server)
{
    KV_REQUIRE(pool);
    KV_REQUIRE(server);
    if (pool->landlord)
        return kv_fail(KV_UNSUPPORTED, "the pool is attached, and is served by the process that holds it");
    kv_server_options given;
    KV_READ_OPTIONS(given, options);
    kv_server *started = calloc(1, sizeof *started);
    if (!started)
        return kv_fail_memory();

    struct kv_failure failure = {0};
    kv_failure_keep(&failure, start(started, pool, &given));
    if (failure.status)
        kv_server_free(started);
    else
        *server = started;
    return kv_failure_raise(&failure);
}

kv_status kv_server_describe(const kv_server *server, kv_descriptor **descriptor)
{
    KV_REQUIRE(server);
    KV_REQUIRE(descriptor);
    json_t *root = json_deep_copy(server->node.roster->root);
    json_object_del(root, "sockets");
    json_object_set_new(json_object_get(root, "comm"), "self", json_integer(server->node.pool->rank));
    if (server->lora)
        root = kv_json_with(root, "lora", json_deep_copy(server->lora));
    return kv_descriptor_wrap(root, descriptor);
}

int kv_server_stop_fd(const kv_server *server)
{
    return server->node.stop_fd;
}

void kv_server_request_stop(kv_server *server)
{
    kv_signal_event(server->node.stop_fd);
}

void kv_server_request_drain(kv_server *server)
{
    kv_signal_event(server->drain_fd);
}

/* No rank may let pinned pages go while rank 0 still confirms offers. Rank 0 hangs up once it does not.
 * A rank whose GPU has failed says no farewell, and so counts as lost. */
static void take_leave(struct kv_node *node)
{
    int leader_fd = node->pool->rank ? kv_lifeline_fd(&node->lifelines, 0) : -1;
    if (leader_fd >= 0 && node->pool->device.lost)
        shutdown(leader_fd, SHUT_WR);
    else
        kv_lifelines_announce(&node->lifelines, (struct kv_notice){.kind = KV_FAREWELL});
    if (leader_fd >= 0)
        kv_wait(leader_fd, POLLRDHUP, kv_deadline_in(KV_GREETING_PATIENCE, -1));
    kv_lifelines_close(&node->lifelines);
}

static void shut_down(kv_server *server)
{
    struct kv_node *node = &server->node;
    kv_server_request_stop(server);
    if (server->keeper_runs)
        pthread_join(server->keeper, NULL);
    if (server->unix_fd >= 0)
        unlink(server->endpoint.path);
    kv_close(&server->unix_fd);
    kv_close(&server->tcp_fd);

    kv_connections_reap(server, true);
    take_leave(node);
    kv_offers_destroy(&node->offers);
    KV_EACH (link, &node->lagging)
        kv_link_close(KV_CONTAINER(link, struct kv_link, in_idle));
    if (server->sweeper_runs)
        pthread_join(server->sweeper, NULL);
    kv_convoys_sweep(node, true);
    kv_agent_stop(server->agent);
    kv_peers_destroy(&node->peers);
    kv_nccl_await_aborts();
}

kv_status kv_server_stop(kv_server *server)
{
    KV_REQUIRE(server);
    if (!server->stopped)
        shut_down(server);
    server->stopped = true;
    const struct kv_device *device = &server->node.pool->device;
    if (device->lost)
        return kv_fail(KV_DEVICE_LOST, "pool %s has lost GPU %d, and has stopped", server->name,
                       device->ordinal);
    uint32_t lost = server->node.lost_rank;
    return lost ? kv_fail(KV_PEER_LOST, "pool %s has lost its rank %u, and has stopped", server->name,
                          lost - 1)
                : KV_OK;
}

void kv_server_free(kv_server *server)
{
    if (!server)
        return;
    if (!server->stopped)
        shut_down(server);
    kv_name_release(&server->name_lock);
    kv_roster_free(server->node.roster);
    kv_close(&server->keeper_fd);
    kv_close(&server->finished_fd);
    kv_close(&server->node.stop_fd);
    for (size_t i = 0; i < server->stopper_count; i++)
        kv_close(&server->stoppers[i]);
    kv_close(&server->drain_fd);
    json_decref(server->address);
    json_decref(server->lora);
    free(server->node.job);
    free(server);
}
