/* Lets an import bring in many sequences, of which all appear or none. */
#include "pool/host_tier.h"
#include "pool/reuse.h"
#include "pool/sharing.h"
#include "transfer/node.h"

#include <stdlib.h>
#include <string.h>

static const struct kv_sequence *find_sealed(kv_pool *pool, const struct kv_change *change, const char *id)
{
    pthread_mutex_lock(&pool->lock);
    const struct kv_sequence *listed = kv_sequence_listed_as(pool, id);
    bool is_ours =
        listed && listed->sealed_as < change->sealed_count && change->sealed[listed->sealed_as] == listed;
    pthread_mutex_unlock(&pool->lock);
    return is_ours ? listed : NULL;
}

/* Engines may use one id in several attention DP groups, and so may a pool that was saved. */
kv_status kv_change_reserve(kv_pool *pool, struct kv_change *change, const char *id,
                            const struct kv_shape *shape, struct kv_nonce origin, bool reuses,
                            struct kv_deadline deadline)
{
    kv_status status = (reuses ? kv_sequence_reserve_reusing : kv_sequence_reserve)(pool, id, shape, origin,
                                                                                    deadline, &change->added);
    if (status != KV_BUSY || !find_sealed(pool, change, id))
        return status;
    if (shape->dp_rank == pool->share.dp_rank)
        return kv_fail(KV_EXISTS, "two sequences named '%s' would be in one attention DP group", id);
    KV_TRY(kv_sequence_stand_for(pool, id, shape, &change->added));
    change->added->origin = origin;
    return KV_OK;
}

kv_status kv_change_share_prefix(kv_pool *pool, struct kv_change *change, const char *kin,
                                 struct kv_deadline deadline)
{
    const struct kv_sequence *sealed = *kin ? find_sealed(pool, change, kin) : NULL;
    return sealed ? kv_sequence_share_prefix(pool, change->added, sealed, deadline) : KV_OK;
}

static void let_go(kv_pool *pool, struct kv_sequence *sequence, bool publishes)
{
    (publishes ? kv_sequence_publish : kv_sequence_unlist)(pool, sequence);
    kv_sequence_release(pool, sequence);
}

/* The list doubles whenever its length is a power of two. */
static kv_status append(kv_pool *pool, struct kv_change *change, struct kv_sequence *sequence)
{
    size_t count = change->sealed_count;
    if ((count & (count - 1)) == 0) {
        struct kv_sequence **longer =
            reallocarray(change->sealed, kv_max(2 * count, 1), sizeof(struct kv_sequence *));
        if (!longer)
            return kv_fail_memory();
        change->sealed = longer;
    }
    pthread_mutex_lock(&pool->lock);
    sequence->sealed_as = change->sealed_count;
    change->sealed[change->sealed_count++] = sequence;
    return kv_pool_unlock(pool, KV_OK);
}

/* The ranks of other DP groups have reserved a sequence only to see that its id is free. */
kv_status kv_change_seal(kv_pool *pool, struct kv_change *change, bool pauses, struct kv_deadline deadline)
{
    bool is_own = change->added->shape.dp_rank == pool->share.dp_rank;
    if (is_own && pauses && pool->tier)
        KV_TRY(kv_sequence_move_across(pool, change->added, deadline));
    if (is_own)
        KV_TRY(append(pool, change, change->added));
    else
        let_go(pool, change->added, false);
    change->added = NULL;
    return KV_OK;
}

void kv_change_end_sealed(kv_pool *pool, struct kv_change *change, bool commits)
{
    for (size_t i = 0; i < change->sealed_count; i++)
        let_go(pool, change->sealed[i], commits);
    free(change->sealed);
}
