/* The changes to a sequence that need neither new pages nor copies, and so cannot fail once they are checked.
 */
#include "pool/adopted.h"
#include "pool/reuse.h"

#include <inttypes.h>
#include <kv/sequence.h>
#include <string.h>

static kv_status close_if_written(kv_pool *pool, struct kv_sequence *sequence)
{
    struct kv_range layers = kv_sequence_share(pool, &sequence->shape).layers;
    KV_TRY_IN(kv_progress_check(sequence->arrived), "the receive into '%s' has failed", sequence->id);
    for (uint32_t layer = (uint32_t)layers.first; layer < layers.end && sequence->inflow != KV_FLOWN; layer++)
        if (kv_layer_has_cache(&pool->layout.layers[layer]) &&
            kv_progress_promised(sequence->written, layer) <
                kv_extent_end(&sequence->shape.extent, &pool->layout.layers[layer]))
            return kv_fail(KV_INVALID,
                           "'%s' has reserved tokens, and %s is not written; append, mark or publish it",
                           sequence->id, kv_layer_text(&pool->layout, layer).text);
    sequence->is_open = false;
    sequence->written_at = sequence->used_until;
    kv_sequence_index_locked(pool, sequence);
    return KV_OK;
}

static kv_status refuse_in_use(const struct kv_sequence *sequence)
{
    static const char *const users[] = {[KV_A_STEP] = "a step that has not ended",
                                        [KV_A_WRITE] = "another call",
                                        [KV_A_RECEIVE] = "a receive that has not finished",
                                        [KV_A_CLIENT] = "a client's change"};
    return kv_fail(KV_BUSY, "'%s' is in %s", sequence->id, users[sequence->user]);
}

static kv_status check_unbound(const struct kv_sequence *sequence)
{
    if (sequence->binding)
        return kv_fail(KV_UNSUPPORTED,
                       "'%s' is in blocks that its engine manages, so libkv cannot change or fork it",
                       sequence->id);
    return KV_OK;
}

kv_status kv_sequence_check_resident_locked(const struct kv_sequence *sequence)
{
    if (sequence->move_failure)
        return kv_fail(sequence->move_failure,
                       "the device has failed to move '%s' between the tiers; remove it", sequence->id);
    if (sequence->is_paused)
        return kv_fail(KV_BUSY, "'%s' is paused; resume it first", sequence->id);
    return sequence->moves ? kv_fail(KV_BUSY, "'%s' is still on its way from the host tier", sequence->id)
                           : KV_OK;
}

kv_status kv_sequence_check_free_locked(kv_pool *pool, struct kv_sequence *sequence, bool may_have_tree)
{
    KV_TRY(check_unbound(sequence));
    if (sequence->user)
        return refuse_in_use(sequence);
    KV_TRY(kv_sequence_check_resident_locked(sequence));
    if (sequence->tree.count && !may_have_tree)
        return kv_fail(KV_INVALID, "'%s' has a tree of %u nodes; commit it first", sequence->id,
                       sequence->tree.count);
    return sequence->is_open ? close_if_written(pool, sequence) : KV_OK;
}

static kv_status check_has_state(const struct kv_sequence *sequence, uint64_t tokens)
{
    char kept[96] = "";
    for (uint32_t i = sequence->checkpoint_count; i-- > 0;) {
        if (sequence->checkpoints[i].tokens == tokens || tokens == 0)
            return KV_OK;
        kv_append(kept, sizeof kept, "%s%u", *kept ? ", " : "", sequence->checkpoints[i].tokens);
    }
    return sequence->checkpoint_count == 0
               ? KV_OK
               : kv_fail(KV_EXPIRED,
                         "it has no recurrent state for %" PRIu64
                         " tokens, only for %s; a pool with more --history keeps more",
                         tokens, kept);
}

static kv_status rewound_locked(const kv_pool *pool, const struct kv_sequence *sequence, uint64_t tokens,
                                struct kv_extent *extent)
{
    *extent = sequence->shape.extent;
    KV_TRY_IN(kv_extent_rewind(extent, &pool->layout, tokens), "'%s'", sequence->id);
    KV_TRY_IN(check_has_state(sequence, tokens), "'%s'", sequence->id);
    return kv_adopted_check_length(pool, tokens);
}

kv_status kv_sequence_popped_locked(const kv_pool *pool, const struct kv_sequence *sequence, uint64_t count,
                                    struct kv_extent *extent)
{
    uint64_t tokens = sequence->shape.extent.tokens;
    if (count > tokens)
        return kv_fail(KV_INVALID, "'%s' has only %" PRIu64 " tokens, so it cannot lose %" PRIu64,
                       sequence->id, tokens, count);
    return rewound_locked(pool, sequence, tokens - count, extent);
}

kv_status kv_sequence_windowed_locked(const kv_pool *pool, const struct kv_sequence *sequence, uint64_t size,
                                      uint64_t sinks, struct kv_extent *extent)
{
    *extent = sequence->shape.extent;
    KV_TRY_IN(kv_extent_set_window(extent, &pool->layout, size, sinks, pool->room.history), "'%s'",
              sequence->id);
    return KV_OK;
}

static void fit_lists(kv_pool *pool, struct kv_sequence *sequence)
{
    KV_EACH_GROUP (group, kv_sequence_groups(pool, sequence))
        kv_page_list_narrow(&sequence->lists[group], &pool->pages[group],
                            kv_extent_blocks(&sequence->shape.extent, &pool->layout, &pool->share, group),
                            sequence->used_until);
}

static void roll_state_back(kv_pool *pool, struct kv_sequence *sequence, uint64_t tokens)
{
    while (sequence->checkpoint_count &&
           sequence->checkpoints[sequence->checkpoint_count - 1].tokens > tokens)
        kv_pages_release(&pool->states, &sequence->checkpoints[--sequence->checkpoint_count].page, 1,
                         sequence->used_until);
    if (sequence->checkpoint_count)
        return;
    kv_pages_share(&pool->states, &pool->states.total, 1);
    kv_sequence_add_checkpoint_locked(pool, sequence, 0, pool->states.total);
}

void kv_sequence_narrow_locked(kv_pool *pool, struct kv_sequence *sequence, const struct kv_extent *extent)
{
    const struct kv_extent *before = &sequence->shape.extent;
    /* Windowed layers have seen the old sinks, and nothing would tell of that any more. */
    if (pool->has_windows && before->tokens && before->sinks && before->sinks != extent->sinks)
        kv_sequence_drop_ids_locked(pool, sequence, 0);
    else if (extent->tokens < before->tokens)
        kv_sequence_drop_ids_locked(pool, sequence, extent->tokens);
    sequence->shape.extent = *extent;
    sequence->prompt_tokens = (uint32_t)kv_min(sequence->prompt_tokens, extent->tokens);
    sequence->revision++;
    fit_lists(pool, sequence);
    if (kv_sequence_has_states(pool, sequence))
        roll_state_back(pool, sequence, extent->tokens);
}

void kv_sequence_lengthen_locked(kv_pool *pool, struct kv_sequence *sequence, uint64_t tokens)
{
    struct kv_extent *extent = &sequence->shape.extent;
    bool had_tree = sequence->tree.count;
    extent->tokens += tokens;
    sequence->revision++;
    sequence->tree.count = sequence->tree.settled = sequence->tree.slots = 0;
    kv_sequence_index_locked(pool, sequence);
    if (!pool->has_windows && !extent->window && !had_tree)
        return;
    kv_extent_slide(extent, &pool->layout, pool->room.history);
    fit_lists(pool, sequence);
}

void kv_sequence_add_checkpoint_locked(kv_pool *pool, struct kv_sequence *sequence, uint64_t tokens,
                                       uint32_t page)
{
    if (sequence->checkpoint_count > pool->room.history) {
        kv_pages_release(&pool->states, &sequence->checkpoints->page, 1, sequence->used_until);
        memmove(sequence->checkpoints, sequence->checkpoints + 1,
                --sequence->checkpoint_count * sizeof *sequence->checkpoints);
    }
    sequence->checkpoints[sequence->checkpoint_count++] = (struct kv_checkpoint){(uint32_t)tokens, page};
}

void kv_sequence_use_initial_state(kv_pool *pool, struct kv_sequence *sequence)
{
    if (!kv_sequence_has_states(pool, sequence))
        return;
    pthread_mutex_lock(&pool->lock);
    kv_pages_release(&pool->states, &sequence->checkpoints[--sequence->checkpoint_count].page, 1, 0);
    roll_state_back(pool, sequence, 0);
    pthread_mutex_unlock(&pool->lock);
}

static kv_status fork_locked(kv_pool *pool, struct kv_sequence *parent, const char *id, uint64_t tokens,
                             struct kv_sequence **child)
{
    struct kv_extent extent;
    KV_TRY(check_unbound(parent));
    if (parent->user == KV_A_WRITE || parent->user == KV_A_RECEIVE)
        return refuse_in_use(parent);
    KV_TRY(kv_sequence_check_resident_locked(parent));
    if (parent->is_open)
        KV_TRY(close_if_written(pool, parent));
    KV_TRY(rewound_locked(pool, parent, tokens == KV_ALL_TOKENS ? parent->shape.extent.tokens : tokens,
                          &extent));
    KV_TRY(kv_sequence_derive_locked(pool, parent, id, &extent, child));
    kv_status status = kv_sequence_list_locked(pool, *child);
    if (status) {
        kv_sequence_release_locked(pool, *child);
        *child = NULL;
    }
    return status;
}

kv_status kv_sequence_fork(kv_pool *pool, struct kv_sequence *parent, const char *id, uint64_t tokens,
                           struct kv_nonce origin, bool by_engine, struct kv_sequence **child)
{
    KV_TRY(kv_label_check("sequence id", id));
    pthread_mutex_lock(&pool->lock);
    kv_status status = fork_locked(pool, parent, id, tokens, child);
    if (!status) {
        (*child)->origin = origin;
        (*child)->by_engine = by_engine;
    }
    return kv_pool_unlock(pool, status);
}
