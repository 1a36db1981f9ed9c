/* Each rank's part in a receive. */
#include "pool/adopted.h"
#include "pool/host_tier.h"
#include "transfer/fetch.h"
#include "transfer/locate.h"

static kv_status find_generation(kv_pool *pool, const char *id, uint64_t generation,
                                 struct kv_sequence **sequence)
{
    KV_TRY(kv_sequence_find_for_engine(pool, id, sequence));
    kv_status status = kv_generation_check(id, (*sequence)->origin, generation);
    if (status)
        kv_sequence_release(pool, *sequence);
    return status;
}

/* A transport that does not work gives way to the next, which finds the sequence staged. */
static kv_status stage_engines(struct kv_session *session)
{
    kv_pool *pool = session->node->pool;
    struct kv_shape shape;
    struct kv_sequence *sequence;
    const char *id = kv_get_text(&session->request);
    kv_get_nonce(&session->request);
    kv_get_shape(&session->request, &shape, &pool->layout);
    kv_get(&session->request); /* an engine claims its prefix itself */
    uint64_t generation = kv_get(&session->request);
    bool may_lag = kv_get(&session->request);
    KV_TRY(kv_message_check(&session->request));
    if (session->change.filled || shape.dp_rank != pool->share.dp_rank)
        return KV_OK;
    kv_status status;
    for (int64_t began = kv_now(); (status = find_generation(pool, id, generation, &sequence)) && may_lag;)
        KV_TRY_IN(kv_back_off(began, session->deadline), "waiting for rank %u to create '%s'", pool->rank,
                  id);
    KV_TRY_IN(status, "rank %u", pool->rank);
    /* A request that has lain here since rank 0 gave up on it may have meant an earlier sequence. */
    status = kv_deadline_poll(session->deadline);
    if (!status)
        status = kv_sequence_begin_inflow(pool, sequence, &shape);
    if (status)
        kv_sequence_release(pool, sequence);
    else
        session->change.filled = sequence;
    return status;
}

static kv_status fetch_all(const struct kv_fetch *fetch, const struct kv_sequence *sequence,
                           struct kv_outcome *outcome)
{
    return fetch->supply.streaming || sequence->arrived ? kv_fetch_in_steps(fetch, sequence->arrived, outcome)
                                                        : kv_fetch(fetch, outcome);
}

/* Blocks from the host tier arrive meanwhile. Verifying covers the reused blocks too, so it comes last. */
static kv_status fetch_the_rest(kv_pool *pool, const struct kv_fetch *whole,
                                const struct kv_sequence *sequence, struct kv_outcome *outcome)
{
    struct kv_fetch fetch = *whole;
    fetch.route.scope.reused_tokens = sequence->reused_tokens;
    fetch.supply.verify = false;
    KV_TRY(fetch_all(&fetch, sequence, outcome));
    KV_TRY(kv_sequence_await_moves(pool, sequence, fetch.deadline));
    fetch = *whole;
    fetch.only_compares = true;
    return fetch.supply.verify ? kv_fetch(&fetch, outcome) : KV_OK;
}

static kv_status pull_into(struct kv_session *session, struct kv_sequence *sequence,
                           struct kv_outcome *outcome)
{
    kv_pool *pool = session->node->pool;
    struct kv_view view;
    kv_sequence_view(pool, sequence, &view);
    struct kv_fetch fetch = {
        .peers = &session->node->peers,
        .route = kv_sequence_route(pool, sequence),
        .target = &view,
        .manner = KV_STREAMING,
        .deadline = session->deadline,
        .asker = session->node->roster->instance.words[0],
        .bytes_done = &sequence->bytes_written,
    };
    if (sequence->binding)
        KV_TRY(kv_timeline_await(pool, sequence->binding->moment, session->deadline));
    sequence->bytes_written = 0;
    kv_status status = kv_get_supply(&session->request, &pool->layout, &fetch.supply);

    if (!status)
        status = sequence->reused_blocks && !sequence->by_engine
                     ? fetch_the_rest(pool, &fetch, sequence, outcome)
                     : fetch_all(&fetch, sequence, outcome);
    kv_supply_free(&fetch.supply);
    return status;
}

static kv_status stage_pull(struct kv_session *session, bool into)
{
    struct kv_outcome outcome = {0};
    KV_TRY(into ? stage_engines(session) : kv_handle_stage_sequence(session));
    struct kv_sequence *sequence = into ? session->change.filled : session->change.added;
    bool only_stages = session->request.cursor == session->request.size;
    kv_status status = sequence && !only_stages ? pull_into(session, sequence, &outcome) : KV_OK;
    if (sequence && !into && only_stages) /* blocks from the host tier must be there by the commit */
        status = kv_sequence_await_moves(session->node->pool, sequence, session->deadline);
    if (sequence && !into) {
        outcome.has_sought = sequence->shape.dp_rank == session->node->pool->share.dp_rank;
        outcome.has_found = sequence->reused_blocks;
        outcome.reused_tokens = sequence->reused_tokens;
    }
    kv_put_outcome(&session->reply, &outcome);
    return status;
}

kv_status kv_handle_stage_pull(struct kv_session *session)
{
    return stage_pull(session, false);
}

kv_status kv_handle_stage_pull_into(struct kv_session *session)
{
    return stage_pull(session, true);
}

/* Tells an engine that the receive for which it waits has failed before it came to this rank. */
kv_status kv_handle_spoil(struct kv_session *session)
{
    kv_pool *pool = session->node->pool;
    struct kv_sequence *sequence;

    const char *id = kv_get_text(&session->request);
    uint64_t generation = kv_get(&session->request);
    uint64_t dp_rank = kv_get(&session->request);
    kv_status why = kv_never_ok(kv_get_at_most(&session->request, INT32_MAX));
    KV_TRY(kv_deadline_poll(session->deadline));
    if ((dp_rank != KV_ANY_DP_RANK && dp_rank != pool->share.dp_rank) ||
        find_generation(pool, id, generation, &sequence))
        return KV_OK;
    kv_sequence_end_inflow(pool, sequence, false, kv_fail(why, "%s", kv_get_text(&session->request)));
    kv_sequence_release(pool, sequence);
    return KV_OK;
}
