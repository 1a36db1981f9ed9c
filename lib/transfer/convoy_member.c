/* Each rank's part in a convoy. */
#include "transfer/node.h"

#include <stdatomic.h>
#include <stdlib.h>

kv_status kv_handle_nccl_prepare(struct kv_session *session)
{
    const struct kv_roster *roster = session->node->roster;
    if (!(roster->transports & 1U << KV_NCCL))
        return kv_fail(KV_UNSUPPORTED, "pool %s does not use nccl", roster->name);
    if (session->nccl)
        return kv_fail(KV_INVALID, "this connection has a communicator already");
    return kv_nccl_load();
}

kv_status kv_handle_nccl_join(struct kv_session *session)
{
    KV_TRY(kv_handle_nccl_prepare(session));
    return kv_nccl_join(&session->node->pool->device, &session->request, session->deadline, &session->nccl);
}

kv_status kv_handle_nccl_take_turn(struct kv_session *session)
{
    for (int64_t began = kv_now(); !session->has_nccl_turn;) {
        session->has_nccl_turn = !atomic_exchange(&session->node->nccl_in_use, true);
        if (!session->has_nccl_turn)
            KV_TRY_IN(kv_back_off(began, session->deadline), "waiting behind another nccl transfer");
    }
    return KV_OK;
}

kv_status kv_handle_nccl_end_turn(struct kv_session *session)
{
    if (session->has_nccl_turn)
        session->node->nccl_in_use = false;
    session->has_nccl_turn = false;
    return KV_OK;
}

void kv_convoy_leave(struct kv_session *session)
{
    kv_nccl_close(session->nccl);
    session->nccl = NULL;
    kv_handle_nccl_end_turn(session);
}

static kv_status read_legs(struct kv_session *session, const struct kv_sequence *sequence,
                           struct kv_legs *legs)
{
    const kv_pool *pool = session->node->pool;
    struct kv_message *request = &session->request;
    legs->chunk_bytes = kv_get_at_most(request, KV_LARGE_CHUNK);
    legs->count = kv_get_at_most(request, KV_MAX_RANKS);
    request->spoiled =
        request->spoiled || !legs->count || !legs->chunk_bytes || legs->chunk_bytes % KV_SMALL_CHUNK;
    KV_TRY(kv_message_check(request));
    legs->of = calloc(legs->count + 1, sizeof *legs->of);
    if (!legs->of)
        return kv_fail_memory();

    for (struct kv_leg *leg = legs->of; leg < legs->of + legs->count; leg++) {
        leg->peer = kv_get_at_most(request, INT32_MAX);
        leg->route = kv_sequence_route(pool, sequence);
        *(legs->sends ? &leg->route.to : &leg->route.from) = kv_get_share(request, &pool->layout);
        leg->route.scope.reused_tokens = kv_get_at_most(request, KV_MAX_TOKENS);
    }
    return kv_message_check(request);
}

static kv_status carry(struct kv_session *session, struct kv_sequence *sequence, bool sends,
                       struct kv_deadline deadline)
{
    struct kv_view view;
    struct kv_legs legs = {sends, .view = &view};
    kv_sequence_view(session->node->pool, sequence, &view);
    kv_status status = session->nccl ? read_legs(session, sequence, &legs)
                                     : kv_fail(KV_INVALID, "this connection has no communicator");
    if (!status)
        status = kv_nccl_carry(session->nccl, &legs, deadline);
    free(legs.of);
    if (status)
        kv_convoy_leave(session);
    return status;
}

kv_status kv_handle_nccl_send(struct kv_session *session)
{
    struct kv_offers *offers = &session->node->offers;
    struct kv_reading reading;
    struct kv_deadline deadline = session->deadline;
    KV_TRY(kv_reading_begin(offers, kv_get_nonce(&session->request), &reading, &deadline));
    return kv_reading_end(offers, &reading, carry(session, reading.snapshot, true, deadline));
}

kv_status kv_handle_nccl_receive(struct kv_session *session)
{
    const char *id = kv_get_text(&session->request);
    struct kv_sequence *sequence;
    KV_TRY(kv_sequence_find_reserved(session->node->pool, id, kv_get_nonce(&session->request), &sequence));
    kv_status status = carry(session, sequence, false, session->deadline);
    kv_sequence_release(session->node->pool, sequence);
    return status;
}
