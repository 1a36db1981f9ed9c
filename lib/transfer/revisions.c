/* A client's forks, pops, windows and pauses. Only the last take pages, so staging the others is checking
 * them. */
#include "pool/host_tier.h"
#include "transfer/locate.h"

#include <string.h>

static kv_status reply_with_shape(struct kv_session *session, struct kv_shape shape)
{
    const kv_layout *layout = &session->node->pool->layout;
    kv_extent_slide(&shape.extent, layout, 0);
    kv_put_shape(&session->reply, &shape, layout);
    return KV_OK;
}

/* An engine may end a step just before the fork, and this rank's child would then differ from the others'. */
static kv_status check_unchanged(kv_pool *pool, const struct kv_sequence *parent, uint64_t revision)
{
    struct kv_shape shape;
    uint64_t now;
    kv_sequence_outline(pool, parent, false, &shape, &now);
    return now == revision ? KV_OK : kv_fail(KV_BUSY, "'%s' has changed during the fork", parent->id);
}

/* The ranks of other DP groups reserve the id, to see that it is free. */
kv_status kv_handle_stage_fork(struct kv_session *session)
{
    kv_pool *pool = session->node->pool;
    struct kv_sequence **child = &session->change.added;
    struct kv_sequence *parent;
    uint64_t revision = 0;
    kv_change_abort(pool, &session->change, KV_CANCELLED);
    KV_TRY(kv_find_named(session, &revision, &parent));
    const char *id = kv_get_text(&session->request);
    uint64_t tokens = kv_get(&session->request);
    struct kv_nonce origin = kv_get_nonce(&session->request);
    struct kv_shape foreign = {.dp_rank = kv_get_at_most(&session->request, pool->layout.dp_size - 1)};
    kv_status status = kv_message_check(&session->request);
    if (!status)
        status = parent ? kv_sequence_fork(pool, parent, id, tokens, origin, false, child)
                        : kv_sequence_reserve(pool, id, &foreign, origin, session->deadline, child);
    if (!status && parent)
        status = check_unchanged(pool, parent, revision);
    kv_sequence_release(pool, parent);
    return status || !parent ? status : reply_with_shape(session, (*child)->shape);
}

static kv_status begin_relocation_locked(kv_pool *pool, struct kv_sequence *sequence, bool pauses,
                                         struct kv_change *change)
{
    KV_TRY(kv_pool_check_has_tier(pool));
    if (!sequence->is_paused || sequence->user)
        KV_TRY(kv_sequence_check_free_locked(pool, sequence, false));
    return sequence->is_paused == pauses
               ? KV_OK
               : kv_sequence_derive_locked(pool, sequence, sequence->id, &change->extent, &change->relocated);
}

static kv_status check_revision_locked(kv_pool *pool, struct kv_sequence *sequence,
                                       struct kv_message *request, struct kv_change *change)
{
    enum kv_revision revision = kv_get_at_most(request, KV_RESUME);
    uint64_t count = kv_get(request);
    uint64_t sinks = kv_get(request);
    KV_TRY(kv_message_check(request));
    if (sequence->is_engines || !kv_list_is_empty(&sequence->holds))
        return kv_fail(KV_DENIED, "an engine is working on '%s'; fork it, and change the fork", sequence->id);
    change->extent = sequence->shape.extent;
    if (revision == KV_PAUSE || revision == KV_RESUME)
        return begin_relocation_locked(pool, sequence, revision == KV_PAUSE, change);
    KV_TRY(kv_sequence_check_free_locked(pool, sequence, false));
    return revision == KV_POP ? kv_sequence_popped_locked(pool, sequence, count, &change->extent)
                              : kv_sequence_windowed_locked(pool, sequence, count, sinks, &change->extent);
}

kv_status kv_handle_stage_revise(struct kv_session *session)
{
    kv_pool *pool = session->node->pool;
    struct kv_change *change = &session->change;
    struct kv_sequence *sequence;
    kv_change_abort(pool, change, KV_CANCELLED);
    KV_TRY(kv_find_named(session, &(uint64_t){0}, &sequence));
    if (!sequence)
        return KV_OK;
    pthread_mutex_lock(&pool->lock);
    kv_status status = check_revision_locked(pool, sequence, &session->request, change);
    sequence->user = status ? sequence->user : KV_A_CLIENT;
    if (kv_pool_unlock(pool, status)) {
        kv_sequence_release(pool, sequence);
        return status;
    }
    change->revised = sequence;
    if (change->relocated)
        KV_TRY(kv_sequence_move_across(pool, change->relocated, session->deadline));
    struct kv_shape shape = sequence->shape;
    shape.extent = change->extent;
    return reply_with_shape(session, shape);
}

void kv_revision_end(kv_pool *pool, struct kv_change *change, bool commits)
{
    struct kv_sequence *sequence = change->revised;
    if (!sequence)
        return;
    pthread_mutex_lock(&pool->lock);
    if (commits && change->relocated) {
        kv_sequence_swap_pages(pool, sequence, change->relocated);
        change->relocated->used_until = sequence->used_until;
    } else if (commits && memcmp(&change->extent, &sequence->shape.extent, sizeof change->extent) != 0) {
        kv_sequence_narrow_locked(pool, sequence, &change->extent);
    }
    sequence->user = KV_NO_USER;
    kv_sequence_release_locked(pool, change->relocated);
    kv_sequence_release_locked(pool, sequence);
    pthread_mutex_unlock(&pool->lock);
}

/* Passes the rest of the client's request on to the ranks, and the new shape from its holder back. */
static kv_status lead(struct kv_session *session, struct kv_round *round, enum kv_op op)
{
    const kv_layout *layout = &session->node->pool->layout;
    struct kv_message *asked = &session->request;
    const char *id = kv_get_text(asked);
    struct kv_located located;
    struct kv_nonce origin;
    KV_TRY(kv_message_check(asked));
    KV_TRY(kv_nonce_create(&origin));
    KV_TRY(kv_round_open(round, session->node, session->deadline));
    KV_TRY(kv_locate(round, KV_PUBLISHED(id), &located));

    struct kv_message *request = kv_round_request(round, 0);
    kv_put_name(request, id, &located);
    kv_put_all(request, &(struct kv_message){.data = asked->data + asked->cursor,
                                             .size = asked->size - asked->cursor});
    kv_put_nonce(request, origin);
    kv_put(request, located.shape.dp_rank);
    kv_round_share_request(round);
    KV_TRY(kv_round_lead(round, op));
    kv_put_all(&session->reply,
               kv_round_reply(round, located.shape.dp_rank * (layout->tp / layout->dp_size)));
    return kv_round_commit(round, NULL, NULL);
}

kv_status kv_handle_fork(struct kv_session *session)
{
    struct kv_round round = {0};
    return kv_round_close(&round, lead(session, &round, KV_OP_STAGE_FORK));
}

kv_status kv_handle_revise(struct kv_session *session)
{
    struct kv_round round = {0};
    return kv_round_close(&round, lead(session, &round, KV_OP_STAGE_REVISE));
}
