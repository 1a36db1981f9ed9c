/* Sequences that come from a client and not from another pool: fills and imports. */
#include "transfer/arrival.h"

#include <stdlib.h>

static kv_status begin_as_requested(struct kv_session *session, struct kv_arrival *arrival, const char *phase)
{
    struct kv_shape shape;
    const char *id = kv_get_text(&session->request);
    kv_get_shape(&session->request, &shape, &session->node->pool->layout);
    KV_TRY(kv_message_check(&session->request));
    return arrival->client ? kv_arrival_continue(arrival, id, &shape)
                           : kv_arrival_begin(arrival, session, id, &shape, 0, false, phase);
}

static kv_status fill(struct kv_session *session, struct kv_arrival *arrival)
{
    KV_TRY(begin_as_requested(session, arrival, "filling"));
    kv_put(kv_arrival_request(arrival, 0), kv_get(&session->request));
    kv_round_share_request(&arrival->round);
    KV_TRY(kv_round_run(&arrival->round, KV_OP_STAGE_FILL));
    return kv_arrival_commit(arrival);
}

kv_status kv_handle_fill(struct kv_session *session)
{
    struct kv_arrival arrival = {0};
    return kv_arrival_end(&arrival, fill(session, &arrival));
}

kv_status kv_import_end(struct kv_session *session, kv_status status)
{
    if (session->import)
        status = kv_arrival_end(session->import, status);
    free(session->import);
    session->import = NULL;
    return status;
}

static kv_status reserve_for_import(struct kv_session *session, struct kv_arrival *arrival)
{
    KV_TRY(begin_as_requested(session, arrival, "importing"));
    kv_put_nonce(&session->reply, arrival->origin);
    return kv_arrival_reserve(arrival);
}

static bool is_sealed(const struct kv_arrival *import)
{
    return import && !import->round.own.change.added;
}

kv_status kv_handle_begin_import(struct kv_session *session)
{
    if (!is_sealed(session->import)) {
        kv_import_end(session, KV_OK);
        session->import = calloc(1, sizeof *session->import);
    }
    if (!session->import)
        return kv_fail_memory();
    kv_status status = reserve_for_import(session, session->import);
    return status ? kv_import_end(session, status) : KV_OK;
}

static kv_status check_begun(const struct kv_session *session)
{
    return session->import ? KV_OK : kv_fail(KV_INVALID, "this connection has begun no import");
}

static kv_status seal(struct kv_session *session, struct kv_round *round)
{
    uint64_t expected = kv_get(&session->request);
    bool verify = kv_get(&session->request);
    struct kv_message *request = kv_round_request(round, 0);
    kv_put(request, verify);
    kv_put_text(request, kv_get_text(&session->request));
    kv_put(request, kv_get(&session->request));
    KV_TRY(kv_message_check(&session->request));

    round->deadline = session->deadline;
    kv_round_share_request(round);
    KV_TRY(kv_round_run(round, KV_OP_CHECK_IMPORT));

    uint64_t all = 0;
    uint64_t unique = 0;
    for (uint32_t rank = 0; rank < round->size; rank++) {
        all += kv_get(kv_round_reply(round, rank));
        unique += kv_get(kv_round_reply(round, rank));
    }
    if (verify && all != expected && round->node->pool->layout.fixed_scales)
        return kv_fail(
            KV_MISMATCH,
            "verification failed, as it must unless the file's scales are those that are fixed here");
    if (verify && all != expected)
        return kv_fail(KV_DAMAGED, "verification failed: the pool's pages differ from the file");
    kv_put(&session->reply, unique);
    return KV_OK;
}

kv_status kv_handle_seal_import(struct kv_session *session)
{
    KV_TRY(check_begun(session));
    kv_status status = seal(session, &session->import->round);
    return status ? kv_import_end(session, status) : KV_OK;
}

static kv_status commit_if_complete(struct kv_session *session, struct kv_arrival *import)
{
    if (!kv_get(&session->request))
        return KV_OK;
    return is_sealed(import) ? kv_arrival_commit(import)
                             : kv_fail(KV_INVALID, "the sequence '%s' has not been sealed", import->id);
}

kv_status kv_handle_end_import(struct kv_session *session)
{
    KV_TRY(check_begun(session));
    return kv_import_end(session, commit_if_complete(session, session->import));
}
