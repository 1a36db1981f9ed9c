/* Sequences that share another's pages. */
#include "pool/adopted.h"
#include "pool/reuse.h"

#include <string.h>

/* An open step's copy of a shared page may not have been made yet, so only what follows the step gets that.
 */
static void share_list(struct kv_page_list *copy, const struct kv_page_list *list, struct kv_pages *pages,
                       bool follows_step)
{
    struct kv_blocks blocks = copy->blocks;
    memcpy(copy->pages, list->pages, blocks.sinks * sizeof *copy->pages);
    if (blocks.end > blocks.first)
        memcpy(copy->pages + blocks.sinks, list->pages + kv_blocks_index(list->blocks, blocks.first),
               (blocks.end - blocks.first) * sizeof *copy->pages);
    if (list->original != KV_NO_PAGE && !follows_step && kv_blocks_have(blocks, list->copied_block))
        copy->pages[kv_blocks_index(blocks, list->copied_block)] = list->original;
    kv_pages_share(pages, copy->pages, kv_blocks_count(blocks));
}

static void share_state(kv_pool *pool, struct kv_sequence *copy, uint64_t tokens, uint32_t page)
{
    kv_pages_share(kv_pool_shelf(pool, copy->is_paused, KV_STATE_SHELF), &page, 1);
    kv_sequence_add_checkpoint_locked(pool, copy, tokens, page);
}

static void share_states(kv_pool *pool, const struct kv_sequence *original, struct kv_sequence *copy,
                         bool follows_step)
{
    uint64_t tokens = copy->shape.extent.tokens;
    for (uint32_t i = 0; i < original->checkpoint_count && original->checkpoints[i].tokens <= tokens; i++)
        share_state(pool, copy, original->checkpoints[i].tokens, original->checkpoints[i].page);
    if (follows_step)
        share_state(pool, copy, tokens, original->next_state);
    else if (!copy->checkpoint_count)
        share_state(pool, copy, 0, pool->states.total);
}

kv_status kv_sequence_derive_locked(kv_pool *pool, const struct kv_sequence *original, const char *id,
                                    const struct kv_extent *extent, struct kv_sequence **derived)
{
    bool follows_step = extent->tokens > original->shape.extent.tokens;
    struct kv_shape shape = original->shape;
    shape.extent = *extent;
    shape.ids = (struct kv_ids){0};
    struct kv_sequence *copy;
    KV_TRY(kv_sequence_allocate_bound(pool, id, &shape, original->binding, &copy));
    if (copy->binding)
        copy->binding->references++;

    copy->transcript = kv_transcript_retain(original->transcript);
    copy->shape.ids = original->shape.ids;
    copy->indexed_tokens = original->indexed_tokens;
    kv_sequence_drop_ids_locked(pool, copy, extent->tokens);
    copy->is_paused = original->is_paused;
    copy->written_at = original->written_at;
    copy->prompt_tokens = (uint32_t)kv_min(original->prompt_tokens, extent->tokens);
    KV_EACH_GROUP (group, kv_sequence_groups(pool, copy))
        share_list(&copy->lists[group], &original->lists[group], kv_pool_shelf(pool, copy->is_paused, group),
                   follows_step);
    if (kv_sequence_has_states(pool, copy))
        share_states(pool, original, copy, follows_step);
    *derived = copy;
    return KV_OK;
}

/* A streamed step has the revision that the sequence will have after it, so ranks that are further agree. */
void kv_sequence_outline_locked(const kv_pool *pool, const struct kv_sequence *sequence, bool streaming,
                                struct kv_shape *shape, uint64_t *revision)
{
    uint64_t more = streaming ? sequence->streamed_tokens : 0;
    *shape = sequence->shape;
    *revision = sequence->revision + (more > 0);
    shape->extent.tokens += more;
    kv_extent_slide(&shape->extent, &pool->layout, 0);
}

void kv_sequence_outline(kv_pool *pool, const struct kv_sequence *sequence, bool streaming,
                         struct kv_shape *shape, uint64_t *revision)
{
    pthread_mutex_lock(&pool->lock);
    kv_sequence_outline_locked(pool, sequence, streaming, shape, revision);
    pthread_mutex_unlock(&pool->lock);
}

static kv_status snapshot_locked(kv_pool *pool, const struct kv_sequence *original, bool streaming,
                                 struct kv_sequence **snapshot)
{
    struct kv_shape shape;
    uint64_t revision;
    if (original->move_failure)
        return kv_sequence_check_resident_locked(original);
    if (original->is_open && !streaming)
        return kv_fail(KV_BUSY, "the engine is extending '%s'", original->id);
    kv_sequence_outline_locked(pool, original, streaming, &shape, &revision);
    KV_TRY(kv_sequence_derive_locked(pool, original, original->id, &shape.extent, snapshot));

    struct kv_sequence *copy = *snapshot;
    for (; copy->checkpoint_count > 1; copy->checkpoint_count--) {
        kv_pages_release(kv_pool_shelf(pool, copy->is_paused, KV_STATE_SHELF), &copy->checkpoints->page, 1,
                         0);
        copy->checkpoints++;
    }
    copy->origin = original->origin;
    copy->serial = original->serial;
    copy->revision = revision;
    if (original->is_open || revision != original->revision)
        copy->written = kv_progress_retain(original->written);
    return KV_OK;
}

static kv_status await_written(kv_pool *pool, const struct kv_sequence *snapshot, struct kv_deadline deadline)
{
    KV_TRY_IN(kv_timeline_await(pool, snapshot->written_at, deadline), "the engine has not written '%s'",
              snapshot->id);
    return KV_OK;
}

kv_status kv_sequence_snapshot(kv_pool *pool, struct kv_sequence *original, bool streaming,
                               struct kv_deadline deadline, struct kv_sequence **snapshot)
{
    struct kv_sequence *copy = NULL;
    for (int64_t began = kv_now(); !copy;) {
        pthread_mutex_lock(&pool->lock);
        bool is_changing = original->user == KV_A_WRITE || (original->moves && !original->move_failure);
        KV_TRY(kv_pool_unlock(pool, is_changing ? KV_OK : snapshot_locked(pool, original, streaming, &copy)));
        if (!copy)
            KV_TRY_IN(kv_back_off(began, deadline), "waiting for the engine to write '%s'", original->id);
    }
    kv_status status = await_written(pool, copy, deadline);
    if (status)
        kv_sequence_release(pool, copy);
    else
        *snapshot = copy;
    return status;
}
