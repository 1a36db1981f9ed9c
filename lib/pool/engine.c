/* The calls with which an engine manages its own rank's sequences, and that touch no values. */
#include "base/options.h"
#include "pool/landlord.h"
#include "pool/reuse.h"

#include <kv/sequence.h>
#include <string.h>

kv_status kv_seq_create(kv_pool *pool, const char *id, uint64_t tokens, const kv_seq_options *options)
{
    KV_REQUIRE(pool);
    kv_seq_options given;
    struct kv_shape shape;
    KV_READ_OPTIONS(given, options);
    KV_TRY(kv_shape_init(&shape, &pool->layout, tokens, options));
    return kv_sequence_reserve_for_engine(pool, id, &shape, (struct kv_nonce){{given.generation, 0}});
}

kv_status kv_seq_fork(kv_pool *pool, const char *parent, const char *child, uint64_t tokens,
                      uint64_t generation)
{
    struct kv_sequence *original;
    struct kv_sequence *copy = NULL;
    KV_TRY(kv_sequence_find_for_engine(pool, parent, &original));
    kv_status status =
        kv_sequence_fork(pool, original, child, tokens, (struct kv_nonce){{generation, 0}}, true, &copy);
    kv_sequence_release(pool, copy);
    kv_sequence_release(pool, original);
    return status;
}

/* A write leaves the revision alone, so the ranks' publications are matched by their numbers. One that fails
 * counts too, or this rank's next would be paired with what the others had before. */
static void count_publication(kv_pool *pool, struct kv_sequence *sequence)
{
    pthread_mutex_lock(&pool->lock);
    sequence->publications =
        sequence->published_revision == sequence->revision ? sequence->publications + 1 : 1;
    sequence->published_revision = sequence->revision;
    pthread_mutex_unlock(&pool->lock);
}

static kv_status publish_locked(struct kv_sequence *sequence, uint64_t moment)
{
    if (sequence->moves && !sequence->is_paused)
        return kv_sequence_check_resident_locked(sequence);
    if (sequence->is_open)
        KV_TRY_IN(kv_progress_check(sequence->arrived), "the receive into '%s' has failed", sequence->id);
    if (sequence->user == KV_A_RECEIVE)
        return kv_fail(KV_BUSY, "the receive into '%s' has not finished", sequence->id);
    sequence->written_at = sequence->used_until = kv_max(sequence->used_until, moment);
    return KV_OK;
}

/* No receive may begin while the marks are being made. */
static kv_status publish(kv_pool *pool, struct kv_sequence *sequence, void *stream)
{
    uint64_t moment;
    KV_TRY(kv_timeline_note(pool, stream, &moment));
    pthread_mutex_lock(&pool->lock);
    kv_status status = publish_locked(sequence, moment);
    bool marks = !status && sequence->is_open;
    sequence->user = marks ? KV_A_WRITE : sequence->user;
    KV_TRY(kv_pool_unlock(pool, status));

    status = marks ? kv_sequence_mark(pool, sequence, pool->share.layers, KV_MAX_TOKENS, stream) : KV_OK;
    pthread_mutex_lock(&pool->lock);
    sequence->user = marks ? KV_NO_USER : sequence->user;
    sequence->is_open = sequence->is_open && status;
    sequence->published = !status;
    if (!sequence->user)
        kv_sequence_index_locked(pool, sequence);
    return kv_pool_unlock(pool, status);
}

/* The landlord has no stream of the engine's to wait for, so it gets only pages that are written. */
static kv_status publish_to_landlord(kv_pool *pool, struct kv_sequence *sequence)
{
    struct kv_sequence *snapshot;
    if (sequence->shape.dp_rank != pool->share.dp_rank)
        return KV_OK;
    KV_TRY(kv_sequence_snapshot(pool, sequence, false, kv_deadline_in(KV_ENGINE_PATIENCE, -1), &snapshot));
    pthread_mutex_lock(&pool->lock);
    kv_status status = pool->landlord->propose(pool, sequence, snapshot);
    kv_sequence_release_locked(pool, snapshot);
    return kv_pool_unlock(pool, status);
}

kv_status kv_seq_publish(kv_pool *pool, const char *id, void *stream)
{
    struct kv_sequence *sequence;
    KV_TRY(kv_sequence_find_for_engine(pool, id, &sequence));
    if (pool->landlord)
        count_publication(pool, sequence);
    kv_status status = publish(pool, sequence, stream);
    if (!status && pool->landlord)
        status = publish_to_landlord(pool, sequence);
    kv_sequence_release(pool, sequence);
    return status;
}

/* The caller gives up the lock, unless this fails. */
static kv_status lock_and_find(kv_pool *pool, const char *id, void *stream, struct kv_sequence **sequence)
{
    KV_REQUIRE(pool);
    uint64_t moment;
    KV_TRY(kv_timeline_note(pool, stream, &moment));
    pthread_mutex_lock(&pool->lock);
    kv_status status = kv_sequence_look_up_locked(pool, id, sequence);
    if (status)
        return kv_pool_unlock(pool, status);
    (*sequence)->used_until = moment;
    return KV_OK;
}

/* An engine can still clean up when its landlord has gone. */
static kv_status remove_locked(kv_pool *pool, struct kv_sequence *sequence)
{
    kv_status status = sequence->is_landlords ? pool->landlord->propose(pool, sequence, NULL) : KV_OK;
    if (status && status != KV_PEER_LOST && status != KV_NOT_FOUND)
        return status;
    kv_sequence_unlist_locked(pool, sequence);
    if (pool->landlord)
        pool->landlord->give_back(pool);
    return KV_OK;
}

kv_status kv_seq_remove(kv_pool *pool, const char *id, void *stream)
{
    struct kv_sequence *sequence;
    KV_TRY(lock_and_find(pool, id, stream, &sequence));
    return kv_pool_unlock(pool, remove_locked(pool, sequence));
}

kv_status kv_pool_clear(kv_pool *pool, void *stream)
{
    KV_REQUIRE(pool);
    if (pool->landlord)
        return kv_fail(KV_UNSUPPORTED,
                       "an attached engine has only some of the pool's sequences; use kv_client_clear");
    uint64_t moment;
    KV_TRY(kv_timeline_note(pool, stream, &moment));
    pthread_mutex_lock(&pool->lock);
    KV_EACH (node, &pool->listed) {
        struct kv_sequence *sequence = KV_CONTAINER(node, struct kv_sequence, in_pool);
        if (!sequence->published && !sequence->by_engine)
            continue;
        sequence->used_until = moment;
        kv_sequence_unlist_locked(pool, sequence);
    }
    kv_pool_forget_all_locked(pool);
    return kv_pool_unlock(pool, KV_OK);
}

static kv_status narrow_and_unlock(kv_pool *pool, struct kv_sequence *sequence,
                                   const struct kv_extent *extent, kv_status status)
{
    if (!status) {
        kv_sequence_narrow_locked(pool, sequence, extent);
        sequence->is_engines = true;
    }
    return kv_pool_unlock(pool, status);
}

kv_status kv_seq_pop(kv_pool *pool, const char *id, uint64_t tokens, void *stream)
{
    struct kv_sequence *sequence;
    struct kv_extent extent;
    KV_TRY(lock_and_find(pool, id, stream, &sequence));
    kv_status status = kv_sequence_check_free_locked(pool, sequence, false);
    return narrow_and_unlock(pool, sequence, &extent,
                             status ? status : kv_sequence_popped_locked(pool, sequence, tokens, &extent));
}

kv_status kv_seq_set_window(kv_pool *pool, const char *id, uint64_t size, uint64_t sinks, void *stream)
{
    struct kv_sequence *sequence;
    struct kv_extent extent;
    KV_TRY(lock_and_find(pool, id, stream, &sequence));
    kv_status status = kv_sequence_check_free_locked(pool, sequence, false);
    return narrow_and_unlock(pool, sequence, &extent,
                             status ? status
                                    : kv_sequence_windowed_locked(pool, sequence, size, sinks, &extent));
}

kv_status kv_seq_get_info(kv_pool *pool, const char *id, kv_seq_info *info)
{
    KV_REQUIRE(pool);
    KV_REQUIRE(info);
    struct kv_sequence *sequence;
    pthread_mutex_lock(&pool->lock);
    kv_status status = kv_sequence_look_up_locked(pool, id, &sequence);
    if (status)
        return kv_pool_unlock(pool, status);
    const struct kv_extent *extent = &sequence->shape.extent;
    kv_seq_info found = {0,
                         extent->tokens,
                         extent->evicted,
                         extent->window,
                         extent->sinks,
                         extent->encoder_tokens,
                         sequence->tree.settled,
                         sequence->shape.ids.count,
                         sequence->is_paused};
    return kv_pool_unlock(pool, kv_options_write(info, &found, sizeof found));
}

static kv_pages_info copy_table(const kv_pool *pool, const struct kv_sequence *sequence, uint32_t layer,
                                uint32_t *pages, size_t capacity)
{
    uint32_t group = pool->layout.group_of[layer];
    const struct kv_extent *extent = &sequence->shape.extent;
    struct kv_share share = kv_sequence_share(pool, &sequence->shape);
    struct kv_blocks blocks = pool->layout.layers[layer].rows ? (struct kv_blocks){.end = 1}
                              : sequence->binding ? kv_extent_blocks(extent, &pool->layout, &share, group)
                                                  : sequence->lists[group].blocks;
    struct kv_view view;
    kv_sequence_view(pool, sequence, &view);
    if (!kv_range_length(share.layers))
        blocks = (struct kv_blocks){0};
    if (pages && kv_blocks_count(blocks))
        memcpy(pages, kv_view_table(&view, &pool->layout, layer).pages,
               kv_min(capacity, kv_blocks_count(blocks)) * sizeof *pages);
    return (kv_pages_info){0,
                           kv_extent_end(extent, &pool->layout.layers[layer]),
                           extent->first[group],
                           blocks.first,
                           kv_blocks_count(blocks),
                           blocks.sinks};
}

kv_status kv_seq_get_pages(kv_pool *pool, const char *id, uint32_t layer, uint32_t *pages, size_t capacity,
                           kv_pages_info *info)
{
    KV_REQUIRE(info);
    struct kv_sequence *sequence;
    KV_TRY(kv_pool_find_layer(pool, layer, &layer));
    pthread_mutex_lock(&pool->lock);
    kv_status status = kv_sequence_look_up_locked(pool, id, &sequence);
    if (!status)
        status = kv_sequence_check_resident_locked(sequence);
    kv_pages_info found = status ? (kv_pages_info){0} : copy_table(pool, sequence, layer, pages, capacity);
    return kv_pool_unlock(pool, status ? status : kv_options_write(info, &found, sizeof found));
}
