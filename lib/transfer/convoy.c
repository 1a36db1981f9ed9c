#include "transfer/convoy.h"

#include "base/files.h"

#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#define STAGING_BUDGET (32 * KV_MIB) /* of a rank, unless it has very many peers */

/* The sender's ranks have the first places, and ours the rest. */
struct convoy {
    struct kv_list in_node;
    struct kv_nonce sender;
    bool busy;
    bool formed;
    uint32_t size;
    struct kv_link *links[];
};

struct trip {
    struct kv_node *node;
    const struct kv_claim *claim;
    const struct kv_roster *sender;
    uint32_t senders;
    struct convoy *convoy;
    struct kv_deadline deadline;
    const uint32_t *reused_tokens; /* by each of our ranks */
};

static const struct kv_roster *roster_at(const struct trip *trip, uint32_t place)
{
    return place < trip->senders ? trip->sender : trip->node->roster;
}

static uint32_t rank_at(const struct trip *trip, uint32_t place)
{
    return place < trip->senders ? place : place - trip->senders;
}

static kv_status from_place(const struct trip *trip, uint32_t place, kv_status status)
{
    return status
               ? kv_context(status, "rank %u of pool %s", rank_at(trip, place), roster_at(trip, place)->name)
               : KV_OK;
}

static bool has_lost_a_rank(const struct convoy *convoy)
{
    for (uint32_t place = 0; place < convoy->size; place++)
        if (!convoy->links[place] || kv_has_hung_up(convoy->links[place]->channel.fd))
            return true;
    return false;
}

static void disband(struct convoy *convoy)
{
    for (uint32_t place = 0; place < convoy->size; place++)
        kv_link_close(convoy->links[place]);
    free(convoy);
}

void kv_convoys_sweep(struct kv_node *node, bool all)
{
    pthread_mutex_lock(&node->convoys_lock);
    KV_EACH (entry, &node->convoys) {
        struct convoy *convoy = KV_CONTAINER(entry, struct convoy, in_node);
        if (!convoy->busy && (all || !convoy->formed || has_lost_a_rank(convoy))) {
            kv_list_remove(entry);
            disband(convoy);
        }
    }
    pthread_mutex_unlock(&node->convoys_lock);
}

/* Leaves trip->convoy unset if another transfer has it. */
static kv_status take_locked(struct trip *trip)
{
    KV_EACH (entry, &trip->node->convoys) {
        struct convoy *convoy = KV_CONTAINER(entry, struct convoy, in_node);
        if (kv_nonce_equal(convoy->sender, trip->sender->instance)) {
            trip->convoy = convoy->busy ? NULL : convoy;
            convoy->busy = true;
            return KV_OK;
        }
    }
    uint32_t size = trip->senders + trip->node->rank_count;
    trip->convoy = calloc(1, sizeof *trip->convoy + size * sizeof(struct kv_link *));
    if (!trip->convoy)
        return kv_fail_memory();
    *trip->convoy = (struct convoy){.sender = trip->sender->instance, .busy = true, .size = size};
    kv_list_append(&trip->node->convoys, &trip->convoy->in_node);
    return KV_OK;
}

static kv_status take(struct trip *trip)
{
    for (int64_t began = kv_now();;) {
        kv_convoys_sweep(trip->node, false);
        pthread_mutex_lock(&trip->node->convoys_lock);
        kv_status status = take_locked(trip);
        pthread_mutex_unlock(&trip->node->convoys_lock);
        if (status || trip->convoy)
            return status;
        KV_TRY_IN(kv_back_off(began, trip->deadline), "waiting behind another nccl transfer");
    }
}

static kv_status ask(const struct trip *trip, uint32_t place, enum kv_op op)
{
    struct kv_link *link = trip->convoy->links[place];
    return from_place(trip, place, kv_channel_ask(&link->channel, op, &link->message, trip->deadline));
}

static kv_status hear_in_order_of_arrival(const struct trip *trip, int epoll_fd)
{
    struct kv_deadline deadline = kv_deadline_extended(trip->deadline, KV_GRACE);
    uint32_t awaited = 0;
    for (uint32_t place = 0; place < trip->convoy->size; place++) {
        const struct kv_channel *channel = &trip->convoy->links[place]->channel;
        struct epoll_event interest = {.events = EPOLLIN | EPOLLONESHOT, .data.u32 = place};
        if (channel->unanswered && epoll_ctl(epoll_fd, EPOLL_CTL_ADD, channel->fd, &interest) != 0)
            return kv_fail_errno("epoll_ctl");
        awaited += channel->unanswered;
    }
    while (awaited) {
        struct epoll_event event;
        KV_TRY(kv_wait(epoll_fd, POLLIN, deadline));
        if (epoll_wait(epoll_fd, &event, 1, 0) < 1)
            continue;
        struct kv_link *link = trip->convoy->links[event.data.u32];
        KV_TRY(from_place(trip, event.data.u32, kv_channel_await(&link->channel, &link->message, deadline)));
        awaited--;
    }
    return KV_OK;
}

/* When one rank fails, its peers would wait for it until the deadline; so the first failure must be heard at
 * once. */
static kv_status hear_all(const struct trip *trip)
{
    int epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    kv_status status =
        epoll_fd >= 0 ? hear_in_order_of_arrival(trip, epoll_fd) : kv_fail_errno("epoll_create");
    kv_close(&epoll_fd);
    return status;
}

static kv_status check_gpus_differ(const struct trip *trip)
{
    for (uint32_t place = 0; place < trip->convoy->size; place++)
        for (uint32_t other = 0; other < place; other++)
            if (strcmp(kv_roster_gpu(roster_at(trip, place), rank_at(trip, place)),
                       kv_roster_gpu(roster_at(trip, other), rank_at(trip, other))) == 0)
                return kv_fail(
                    KV_UNSUPPORTED,
                    "nccl needs a GPU for each rank of both pools, but rank %u of %s and rank %u of %s "
                    "share one; give kv-serve a list of them with --device",
                    rank_at(trip, other), roster_at(trip, other)->name, rank_at(trip, place),
                    roster_at(trip, place)->name);
    return KV_OK;
}

static uint64_t chunk_bytes_for(uint64_t legs)
{
    return KV_SMALL_CHUNK * kv_max(1, kv_min(KV_LARGE_CHUNK, STAGING_BUDGET / legs) / KV_SMALL_CHUNK);
}

/* Enough for any number of legs that the place can have. */
static uint64_t staging_bytes_at(const struct trip *trip, uint32_t place)
{
    uint64_t others = place < trip->senders ? trip->convoy->size - trip->senders : trip->senders;
    return kv_min(others * KV_LARGE_CHUNK, kv_max(STAGING_BUDGET, others * KV_SMALL_CHUNK)) +
           others * KV_CHUNK_HEADER;
}

/* An id that not all ranks join leaves a thread of NCCL's behind, so it is made only once all are ready. */
static kv_status invite_all(const struct trip *trip, struct kv_message *id)
{
    for (uint32_t place = 0; place < trip->convoy->size; place++) {
        kv_link_request(trip->convoy->links[place]);
        KV_TRY(ask(trip, place, KV_OP_NCCL_PREPARE));
    }
    KV_TRY(hear_all(trip));
    KV_TRY(kv_nccl_put_new_id(&trip->node->pool->device, id));
    for (uint32_t place = 0; place < trip->convoy->size; place++) {
        struct kv_message *request = kv_link_request(trip->convoy->links[place]);
        kv_put_all(request, id);
        kv_put(request, trip->convoy->size);
        kv_put(request, place);
        kv_put(request, staging_bytes_at(trip, place));
        KV_TRY(ask(trip, place, KV_OP_NCCL_JOIN));
    }
    return hear_all(trip);
}

static kv_status connect_all(const struct trip *trip)
{
    KV_TRY(check_gpus_differ(trip));
    for (uint32_t place = 0; place < trip->convoy->size; place++) {
        struct kv_peer peer = kv_roster_peer(roster_at(trip, place), rank_at(trip, place));
        KV_TRY(from_place(
            trip, place,
            kv_link_borrow(&trip->node->peers, peer,
                           place < trip->senders || !kv_roster_is_near(trip->node->roster, peer.rank),
                           trip->deadline, &trip->convoy->links[place])));
    }
    return KV_OK;
}

static kv_status form(const struct trip *trip)
{
    struct kv_message id = {0};
    kv_status status = invite_all(trip, &id);
    kv_message_free(&id);
    return status;
}

/* Two communicators that use a GPU at once can deadlock, so a pool has one trip at a time. All leaders ask
 * the two pools in the same order, and so cannot wait for each other. */
static kv_status ask_both_pools(const struct trip *trip, enum kv_op op)
{
    bool ours_first =
        memcmp(&trip->node->roster->instance, &trip->sender->instance, sizeof(struct kv_nonce)) < 0;
    for (int second = 0; second < 2; second++) {
        uint32_t place = ours_first != second ? trip->senders : 0;
        kv_link_request(trip->convoy->links[place]);
        KV_TRY(ask(trip, place, op));
        KV_TRY(hear_all(trip));
    }
    return KV_OK;
}

static struct kv_share share_at(const struct trip *trip, uint32_t place)
{
    return kv_share_of(roster_at(trip, place)->layout, rank_at(trip, place));
}

static bool carries_bytes(const struct trip *trip, uint32_t sender, uint32_t receiver)
{
    const struct kv_supply *supply = &trip->claim->supply;
    struct kv_route route = {&trip->node->pool->layout, &trip->claim->shape.extent, share_at(trip, sender),
                             share_at(trip, receiver), KV_WHOLE_SCOPE};
    route.scope.reused_tokens = trip->reused_tokens[rank_at(trip, receiver)];
    return route.from.dp_rank == supply->sources[0].share.dp_rank &&
           route.to.dp_rank == trip->claim->shape.dp_rank && kv_route_bytes(&route) != 0;
}

/* Counts the places with which this one exchanges anything, and lists them in `request` if that is given. */
static uint32_t list_legs(const struct trip *trip, uint32_t place, struct kv_message *request)
{
    bool sends = place < trip->senders;
    uint32_t count = 0;
    for (uint32_t peer = sends ? trip->senders : 0; peer < (sends ? trip->convoy->size : trip->senders);
         peer++) {
        if (!carries_bytes(trip, sends ? place : peer, sends ? peer : place))
            continue;
        count++;
        if (request) {
            struct kv_share share = share_at(trip, peer);
            kv_put(request, peer);
            kv_put_share(request, &share);
            kv_put(request, trip->reused_tokens[rank_at(trip, sends ? peer : place)]);
        }
    }
    return count;
}

static uint64_t choose_chunk_bytes(const struct trip *trip)
{
    uint64_t most_legs = 1;
    for (uint32_t place = 0; place < trip->convoy->size; place++)
        most_legs = kv_max(most_legs, list_legs(trip, place, NULL));
    return chunk_bytes_for(most_legs);
}

static kv_status set_out(const struct trip *trip, const struct kv_sequence *reserved)
{
    uint64_t chunk_bytes = choose_chunk_bytes(trip);
    for (uint32_t place = 0; place < trip->convoy->size; place++) {
        bool sends = place < trip->senders;
        uint32_t legs = list_legs(trip, place, NULL);
        if (legs == 0)
            continue;
        struct kv_message *request = kv_link_request(trip->convoy->links[place]);
        if (!sends)
            kv_put_text(request, reserved->id);
        kv_put_nonce(request, sends ? trip->claim->supply.offer : reserved->origin);
        kv_put(request, chunk_bytes);
        kv_put(request, legs);
        list_legs(trip, place, request);
        KV_TRY(ask(trip, place, sends ? KV_OP_NCCL_SEND : KV_OP_NCCL_RECEIVE));
    }
    return hear_all(trip);
}

static kv_status travel(const struct trip *trip, const struct kv_sequence *reserved)
{
    if (!trip->convoy->formed)
        KV_TRY(connect_all(trip));
    KV_TRY(ask_both_pools(trip, KV_OP_NCCL_TAKE_TURN));
    if (!trip->convoy->formed)
        KV_TRY(form(trip));
    KV_TRY(set_out(trip, reserved));
    return ask_both_pools(trip, KV_OP_NCCL_END_TURN);
}

/* Hanging up makes every rank abort. Waiting for ours means that the pages are free by the time the caller
 * hears. */
static void call_off(const struct trip *trip)
{
    struct kv_failure earlier = {0};
    kv_failure_keep(&earlier, KV_SYSTEM);
    struct kv_link **links = trip->convoy->links;
    for (uint32_t place = 0; place < trip->convoy->size && links[place]; place++)
        shutdown(links[place]->channel.fd, SHUT_WR);

    struct kv_deadline soon = kv_deadline_in(KV_GRACE, trip->deadline.stop_fd);
    for (uint32_t place = trip->senders; place < trip->convoy->size && links[place]; place++)
        kv_wait(links[place]->channel.fd, POLLRDHUP, soon);
    kv_failure_raise(&earlier);
}

kv_status kv_convoy_carry(struct kv_node *node, const struct kv_claim *claim,
                          const struct kv_sequence *reserved, const uint32_t *reused_tokens,
                          struct kv_deadline deadline)
{
    const struct kv_roster *sender = claim->link->roster;
    struct trip trip = {node, claim, sender, kv_layout_ranks(sender->layout), NULL, deadline, reused_tokens};
    KV_TRY(take(&trip));
    kv_status status = travel(&trip, reserved);
    if (status)
        call_off(&trip);

    pthread_mutex_lock(&node->convoys_lock);
    trip.convoy->formed = !status;
    trip.convoy->busy = false;
    pthread_mutex_unlock(&node->convoys_lock);
    kv_convoys_sweep(node, false);
    return status;
}
