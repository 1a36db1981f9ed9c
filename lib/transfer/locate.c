#include "transfer/locate.h"

#include <inttypes.h>

static kv_status find(kv_pool *pool, const char *id, bool unpublished, struct kv_sequence **sequence)
{
    return (unpublished ? kv_sequence_find_for_engine : kv_sequence_find)(pool, id, sequence);
}

kv_status kv_handle_locate(struct kv_session *session)
{
    kv_pool *pool = session->node->pool;
    struct kv_sequence *sequence = NULL;
    const char *id = kv_get_text(&session->request);
    bool unpublished = kv_get(&session->request);
    if (kv_pool_speaks_for_group(pool))
        find(pool, id, unpublished, &sequence);
    if (sequence && sequence->shape.dp_rank == pool->share.dp_rank) {
        struct kv_shape shape;
        uint64_t revision;
        pthread_mutex_lock(&pool->lock);
        kv_sequence_outline_locked(pool, sequence, unpublished, &shape, &revision);
        kv_put_nonce(&session->reply, sequence->origin);
        kv_put(&session->reply, sequence->serial);
        kv_put(&session->reply, revision);
        kv_put(&session->reply, sequence->is_paused);
        kv_put_shape(&session->reply, &shape, &pool->layout);
        pthread_mutex_unlock(&pool->lock);
    }
    kv_sequence_release(pool, sequence);
    return KV_OK;
}

static kv_status read_located(struct kv_round *round, uint32_t rank, struct kv_located *located)
{
    struct kv_message *reply = kv_round_reply(round, rank);
    located->origin = kv_get_nonce(reply);
    located->serial = kv_get(reply);
    located->revision = kv_get(reply);
    located->is_paused = kv_get(reply);
    kv_get_shape(reply, &located->shape, &round->node->pool->layout);
    return kv_message_check(reply);
}

kv_status kv_generation_check(const char *id, struct kv_nonce origin, uint64_t generation)
{
    if (generation && !kv_nonce_equal(origin, (struct kv_nonce){{generation, 0}}))
        return kv_fail(KV_NOT_FOUND, "the sequence '%s' is not of generation %" PRIu64, id, generation);
    return KV_OK;
}

/* The first rank of each group answers for it. */
static kv_status find_holder(struct kv_round *round, struct kv_wanted wanted, uint32_t *holder)
{
    const kv_layout *layout = &round->node->pool->layout;
    uint32_t holders = 0;
    for (uint32_t group = 0; group < layout->dp_size; group++) {
        uint32_t rank = group * (layout->tp / layout->dp_size);
        if ((wanted.dp_rank == KV_ANY_DP_RANK || wanted.dp_rank == group) &&
            kv_round_reply(round, rank)->size) {
            *holder = rank;
            holders++;
        }
    }
    if (holders > 1)
        return kv_fail(KV_INVALID, "%u attention DP groups have a sequence '%s'; name the dp_rank", holders,
                       wanted.id);
    return holders ? KV_OK : kv_fail(KV_NOT_FOUND, "there is no sequence '%s'", wanted.id);
}

kv_status kv_locate(struct kv_round *round, struct kv_wanted wanted, struct kv_located *located)
{
    uint32_t holder = 0;
    struct kv_message *request = kv_round_request(round, 0);
    kv_put_text(request, wanted.id);
    kv_put(request, wanted.unpublished);
    KV_TRY(kv_round_run_here(round, KV_OP_LOCATE));
    if (round->node->pool->layout.dp_size > 1 && wanted.dp_rank != 0) {
        kv_round_share_request(round);
        KV_TRY(kv_round_run_elsewhere(round, KV_OP_LOCATE));
    }
    KV_TRY(find_holder(round, wanted, &holder));
    KV_TRY(read_located(round, holder, located));
    return kv_generation_check(wanted.id, located->origin, wanted.generation);
}

void kv_put_name(struct kv_message *request, const char *id, const struct kv_located *located)
{
    kv_put_text(request, id);
    kv_put_nonce(request, located->origin);
    kv_put(request, located->shape.extent.tokens);
    kv_put(request, located->revision);
    kv_put(request, located->shape.dp_rank);
}

struct name {
    const char *id;
    struct kv_nonce origin;
    uint64_t tokens;
    uint64_t revision;
    uint64_t dp_rank;
};

static kv_status refuse_other(const struct name *name)
{
    return kv_fail(KV_BUSY,
                   "the ranks hold different sequences under the id '%s', or are at different steps of it",
                   name->id);
}

static kv_status find_by_name(struct kv_session *session, bool unpublished, struct name *name,
                              struct kv_sequence **sequence)
{
    kv_pool *pool = session->node->pool;
    name->id = kv_get_text(&session->request);
    name->origin = kv_get_nonce(&session->request);
    name->tokens = kv_get(&session->request);
    name->revision = kv_get(&session->request);
    name->dp_rank = kv_get(&session->request);
    *sequence = NULL;
    KV_TRY(kv_message_check(&session->request));

    kv_status status = find(pool, name->id, unpublished, sequence);
    if (*sequence && kv_nonce_equal((*sequence)->origin, name->origin) &&
        (*sequence)->shape.dp_rank == name->dp_rank)
        return KV_OK;
    kv_sequence_release(pool, *sequence);
    *sequence = NULL;
    return name->dp_rank != pool->share.dp_rank ? KV_OK : status ? status : refuse_other(name);
}

static kv_status keep_if(bool is_it, kv_pool *pool, const struct name *name, struct kv_sequence **sequence)
{
    if (is_it)
        return KV_OK;
    kv_sequence_release(pool, *sequence);
    *sequence = NULL;
    return name->dp_rank != pool->share.dp_rank ? KV_OK : refuse_other(name);
}

/* Without generations, the length is all that tells apart two sequences that have never changed. */
kv_status kv_find_named(struct kv_session *session, uint64_t *revision, struct kv_sequence **sequence)
{
    kv_pool *pool = session->node->pool;
    struct name name;
    struct kv_shape shape;
    uint64_t found;
    KV_TRY(find_by_name(session, false, &name, sequence));
    if (!*sequence)
        return KV_OK;
    kv_sequence_outline(pool, *sequence, false, &shape, &found);
    if (revision)
        *revision = found;
    return keep_if(found == name.revision ? shape.extent.tokens == name.tokens : !revision, pool, &name,
                   sequence);
}

kv_status kv_snapshot_named(struct kv_session *session, bool streaming, struct kv_sequence **snapshot)
{
    kv_pool *pool = session->node->pool;
    struct name name;
    struct kv_sequence *original;
    *snapshot = NULL;
    KV_TRY(find_by_name(session, streaming, &name, &original));
    kv_status status = original && name.dp_rank == pool->share.dp_rank
                           ? kv_sequence_snapshot(pool, original, streaming, session->deadline, snapshot)
                           : KV_OK;
    kv_sequence_release(pool, original);
    if (!*snapshot)
        return status;
    return keep_if((*snapshot)->revision == name.revision && (*snapshot)->shape.extent.tokens == name.tokens,
                   pool, &name, snapshot);
}
