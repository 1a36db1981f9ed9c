#include "transfer/round.h"

#include <stdlib.h>
#include <time.h>

static kv_status from_rank(const struct kv_round *round, uint32_t rank, kv_status status)
{
    bool about_the_rank = rank > 0 && (!round->links[rank] || round->links[rank]->channel.broken);
    return status && about_the_rank
               ? kv_context(status, "rank %u of pool %s", rank, round->node->roster->name)
               : status;
}

kv_status kv_round_open(struct kv_round *round, struct kv_node *node, struct kv_deadline deadline)
{
    uint32_t size = kv_layout_ranks(&node->pool->layout);
    *round = (struct kv_round){node, deadline, 0, calloc(size, sizeof(struct kv_link *)), {.node = node}};
    if (!round->links)
        return kv_fail_memory();
    round->size = size;
    for (uint32_t rank = 1; rank < size; rank++)
        KV_TRY(
            from_rank(round, rank,
                      kv_link_borrow(&node->peers, kv_roster_peer(node->roster, rank),
                                     !kv_roster_is_near(node->roster, rank), deadline, &round->links[rank])));
    return KV_OK;
}

struct kv_message *kv_round_request(struct kv_round *round, uint32_t rank)
{
    return rank ? kv_link_request(round->links[rank]) : kv_message_reset(&round->own.request);
}

struct kv_message *kv_round_reply(struct kv_round *round, uint32_t rank)
{
    return rank ? &round->links[rank]->message : &round->own.reply;
}

void kv_round_share_request(struct kv_round *round)
{
    for (uint32_t rank = 1; rank < round->size; rank++)
        kv_put_all(kv_round_request(round, rank), &round->own.request);
}

kv_status kv_round_run_here(struct kv_round *round, enum kv_op op)
{
    if (round->own.request.spoiled)
        return kv_fail_memory();
    round->own.deadline = round->deadline;
    kv_message_reset(&round->own.reply);
    return kv_member_handler(op)(&round->own);
}

static bool stages(enum kv_op op)
{
    return op >= KV_OP_STAGE_FILL && op <= KV_OP_STAGE_CLEAR;
}

static void post(struct kv_round *round, enum kv_op op, struct kv_deadline deadline,
                 struct kv_failure *failure)
{

    for (uint32_t rank = 1; rank < round->size; rank++) {
        struct kv_link *link = round->links[rank];
        if (!link || (op == KV_OP_ABORT && !link->holds_state))
            continue;
        link->holds_state = link->holds_state || stages(op);
        kv_failure_keep(failure,
                        from_rank(round, rank, kv_channel_ask(&link->channel, op, &link->message, deadline)));
    }
}

static void collect(struct kv_round *round, enum kv_op op, struct kv_deadline deadline,
                    struct kv_failure *failure)
{
    for (uint32_t rank = 1; rank < round->size; rank++) {
        struct kv_link *link = round->links[rank];
        if (!link || link->channel.broken || !link->channel.unanswered)
            continue;
        kv_status status = kv_channel_await(&link->channel, &link->message, deadline);
        kv_failure_keep(failure, from_rank(round, rank, status));
        if (!status && op == KV_OP_ABORT)
            link->holds_state = false;
    }
}

kv_status kv_round_run(struct kv_round *round, enum kv_op op)
{
    struct kv_failure failure = {0};
    post(round, op, round->deadline, &failure);
    if (!failure.status)
        kv_failure_keep(&failure, kv_round_run_here(round, op));
    collect(round, op, kv_deadline_extended(round->deadline, KV_GRACE), &failure);
    return kv_failure_raise(&failure);
}

static kv_status ask_others(struct kv_round *round, enum kv_op op, struct kv_deadline deadline)
{
    struct kv_failure failure = {0};
    post(round, op, deadline, &failure);
    collect(round, op, deadline, &failure);
    return kv_failure_raise(&failure);
}

kv_status kv_round_run_elsewhere(struct kv_round *round, enum kv_op op)
{
    return ask_others(round, op, round->deadline);
}

kv_status kv_round_lead(struct kv_round *round, enum kv_op op)
{
    KV_TRY(kv_round_run_here(round, op));
    return kv_round_run_elsewhere(round, op);
}

kv_status kv_round_lock(const struct kv_round *round, pthread_mutex_t *lock)
{
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    int64_t nanoseconds = until.tv_nsec + kv_deadline_left(round->deadline);
    until = (struct timespec){until.tv_sec + nanoseconds / KV_SECOND, nanoseconds % KV_SECOND};
    if (pthread_mutex_timedlock(lock, &until) != 0)
        return kv_fail(KV_TIMEOUT, "timed out behind another change");
    return KV_OK;
}

/* Takes the acknowledgements of the latest commit. A link whose rank has not answered in time stays listed.
 */
static kv_status catch_up(struct kv_node *node, struct kv_deadline deadline)
{
    KV_EACH (entry, &node->lagging) {
        struct kv_link *link = KV_CONTAINER(entry, struct kv_link, in_idle);
        KV_TRY_IN(kv_wait(link->channel.fd, POLLIN, deadline), "rank %u of pool %s", link->rank,
                  node->roster->name);
        link->holds_state =
            kv_channel_await(&link->channel, &link->message, kv_deadline_in(KV_GRACE, -1)) != KV_OK;
        if (link->holds_state)
            kv_node_lose_rank(node, link->rank);
        kv_list_remove(entry);
        kv_link_return(&node->peers, link);
    }
    return KV_OK;
}

/* A rank that has been sent a commit will apply it, so one that stalls now holds up only the next commit,
 * which can still fail cleanly. Rank 0 answers clients, so it comes last. */
static kv_status commit_everywhere(struct kv_round *round)
{
    struct kv_node *node = round->node;
    struct kv_deadline soon = kv_deadline_in(KV_GRACE, node->stop_fd);
    for (uint32_t rank = 1; rank < round->size; rank++) {
        struct kv_link *link = round->links[rank];
        if (kv_channel_ask(&link->channel, KV_OP_COMMIT, NULL, soon)) {
            kv_node_lose_rank(node, rank);
            continue;
        }
        kv_list_append(&node->lagging, &link->in_idle);
        round->links[rank] = NULL;
    }
    catch_up(node, soon);
    if (node->lost_rank)
        return kv_fail(KV_PEER_LOST, "the pool has lost its rank %u", node->lost_rank - 1);
    return kv_round_run_here(round, KV_OP_COMMIT);
}

kv_status kv_round_commit(struct kv_round *round, kv_status (*veto)(void *context), void *context)
{
    KV_TRY(kv_round_lock(round, &round->node->commit_lock));
    kv_status status = catch_up(round->node, round->deadline);
    if (!status && veto)
        status = veto(context);
    if (!status)
        status = commit_everywhere(round);
    pthread_mutex_unlock(&round->node->commit_lock);
    return status;
}

/* Waiting for the aborts means that the pages are back by the time the caller hears of the failure. */
kv_status kv_round_close(struct kv_round *round, kv_status status)
{
    if (!round->node)
        return status;
    struct kv_failure failure = {0};
    kv_failure_keep(&failure, status);
    kv_change_abort(round->node->pool, &round->own.change, status);
    for (uint32_t rank = 1; rank < round->size; rank++)
        if (round->links[rank]) {
            kv_put(kv_link_request(round->links[rank]), status);
            kv_put_text(&round->links[rank]->message, failure.sentence);
        }
    ask_others(round, KV_OP_ABORT, kv_deadline_in(KV_GRACE, round->deadline.stop_fd));

    for (uint32_t rank = 1; rank < round->size; rank++)
        kv_link_return(&round->node->peers, round->links[rank]);
    free(round->links);
    kv_message_free(&round->own.request);
    kv_message_free(&round->own.reply);
    round->node = NULL;
    return kv_failure_raise(&failure);
}
