#include "service/server.h"
#include "transfer/arrival.h"
#include "transfer/convoy.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#define DRAIN_LOOK_MS 10

/* A lifeline's event is FIRST_LIFELINE plus its rank. */
enum event { STOP, DRAIN, UNIX_CALLER, TCP_CALLER, LEASE_OVER, THREAD_FINISHED, FIRST_LIFELINE };

static void accept_caller(struct kv_server *server, bool tcp)
{
    int fd;
    kv_status status = kv_accept(tcp ? server->tcp_fd : server->unix_fd, tcp, &fd);
    if (!status)
        kv_connection_start(server, fd, tcp);
    else if (status != KV_BUSY) /* out of file descriptors; the caller stays queued, so do not spin on it */
        kv_pause(20 * KV_MILLISECOND, (struct kv_deadline){KV_NEVER, server->node.stop_fd, -1});
}

/* False if the pool is ending. */
static bool hear_lifeline(struct kv_server *server, uint32_t rank)
{
    struct kv_node *node = &server->node;
    struct kv_notice notice;
    for (bool more = true; more;) {
        if (kv_lifeline_hear(&node->lifelines, rank, &notice, &more)) {
            kv_node_lose_rank(node, rank);
            return false;
        }
        if (notice.kind == KV_FAREWELL) {
            kv_server_request_stop(server);
            return false;
        }
        if (notice.kind == KV_PLEASE_DRAIN)
            kv_server_request_drain(server);
        else
            kv_offers_drop(&node->offers, notice.offer);
    }
    return true;
}

static void begin_drain(struct kv_server *server)
{
    struct kv_node *node = &server->node;
    eventfd_read(server->drain_fd, &(eventfd_t){0});
    if (node->pool->rank) {
        kv_lifelines_announce(&node->lifelines, (struct kv_notice){.kind = KV_PLEASE_DRAIN});
    } else if (!node->draining) {
        node->draining = true;
        server->drain_until = kv_now() + server->drain_patience;
        kv_log(&node->tally.log, KV_LOG_INFO, "draining, for %g seconds at most",
               kv_seconds(server->drain_patience));
    }
}

static void stop_if_drained(struct kv_server *server)
{
    bool is_idle = server->requests_to_finish == 0 && kv_offers_are_none(&server->node.offers) &&
                   kv_arrivals_are_none(&server->node) && server->node.open_loads == 0;
    if (!is_idle && kv_now() < server->drain_until)
        return;
    if (!is_idle)
        kv_log(&server->node.tally.log, KV_LOG_WARNING,
               "the time to drain is over, with transfers unfinished");
    kv_server_request_stop(server);
}

/* False when it is time to stop. */
static bool handle(struct kv_server *server, uint32_t event)
{
    eventfd_t finished;
    switch (event) {
    case STOP:
        return false;
    case DRAIN:
        begin_drain(server);
        return true;
    case UNIX_CALLER:
    case TCP_CALLER:
        accept_caller(server, event == TCP_CALLER);
        return true;
    case LEASE_OVER:
        kv_offers_expire(&server->node.offers);
        return true;
    case THREAD_FINISHED:
        eventfd_read(server->finished_fd, &finished);
        kv_connections_reap(server, false);
        return true;
    default:
        return hear_lifeline(server, event - FIRST_LIFELINE);
    }
}

static void *keep(void *argument)
{
    struct kv_server *server = argument;
    struct kv_node *node = &server->node;
    struct epoll_event event;
    bool goes_on = true;

    /* What came right behind the descriptor may have been read with it. */
    if (node->pool->rank && kv_channel_has_pending(node->lifelines.to[0]))
        goes_on = hear_lifeline(server, 0);
    while (goes_on) {
        goes_on = epoll_wait(server->keeper_fd, &event, 1, node->draining ? DRAIN_LOOK_MS : -1) < 1 ||
                  handle(server, event.data.u32);
        if (goes_on && node->draining)
            stop_if_drained(server);
    }

    /* An engine may free its server much later, and callers are not to queue until then. */
    shutdown(server->unix_fd, SHUT_RDWR);
    if (server->tcp_fd >= 0)
        shutdown(server->tcp_fd, SHUT_RDWR);

    /* Rank 0 serves no request from now on, so the others need not wait for its owner to stop it. */
    kv_offers_close(&node->offers);
    if (node->pool->rank == 0) {
        kv_lifelines_announce(&node->lifelines, (struct kv_notice){.kind = KV_FAREWELL});
        for (uint32_t rank = 1; rank < node->rank_count; rank++)
            shutdown(kv_lifeline_fd(&node->lifelines, rank), SHUT_WR);
    }
    return NULL;
}

/* Letting go of a GPU's memory can wait for all of the engine's work, which the keeper must not. */
static void *sweep(void *argument)
{
    struct kv_node *node = argument;
    while (!kv_wait(node->peers.sweep_fd, POLLIN, (struct kv_deadline){KV_NEVER, node->stop_fd, -1})) {
        kv_peers_sweep(&node->peers);
        kv_convoys_sweep(node, false);
    }
    return NULL;
}

static kv_status watch(struct kv_server *server, int fd, uint32_t event)
{
    struct epoll_event interest = {.events = EPOLLIN, .data.u32 = event};
    return fd < 0 || epoll_ctl(server->keeper_fd, EPOLL_CTL_ADD, fd, &interest) == 0
               ? KV_OK
               : kv_fail_errno("epoll_ctl");
}

kv_status kv_keeper_start(struct kv_server *server)
{
    server->keeper_fd = epoll_create1(EPOLL_CLOEXEC);
    if (server->keeper_fd < 0)
        return kv_fail_errno("epoll_create");

    const int fds[FIRST_LIFELINE] = {
        [STOP] = server->node.stop_fd,
        [DRAIN] = server->drain_fd,
        [UNIX_CALLER] = server->unix_fd,
        [TCP_CALLER] = server->tcp_fd,
        [LEASE_OVER] = server->node.offers.timer_fd,
        [THREAD_FINISHED] = server->finished_fd,
    };
    for (uint32_t event = 0; event < FIRST_LIFELINE; event++)
        KV_TRY(watch(server, fds[event], event));
    for (uint32_t rank = 0; rank < server->node.rank_count; rank++)
        KV_TRY(watch(server, kv_lifeline_fd(&server->node.lifelines, rank), FIRST_LIFELINE + rank));

    KV_TRY(kv_thread_start(&server->keeper, "kv-keeper", keep, server));
    server->keeper_runs = true;
    KV_TRY(kv_thread_start(&server->sweeper, "kv-sweeper", sweep, &server->node));
    server->sweeper_runs = true;
    return KV_OK;
}
