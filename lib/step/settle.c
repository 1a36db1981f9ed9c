/* Keeping or undoing what a pass has reserved. */
#include "pool/reuse.h"
#include "step/step.h"

static void let_go(kv_pool *pool, struct kv_sequence *sequence)
{
    sequence->user = KV_NO_USER;
    sequence->streamed_tokens = 0;
    if (sequence->references > 1)
        sequence->references--;
    else
        kv_sequence_release_locked(pool, sequence);
}

static void undo_list(struct kv_page_list *list, struct kv_pages *pages, uint64_t used_until)
{
    kv_page_list_narrow(list, pages,
                        (struct kv_blocks){list->blocks.sinks, list->blocks.first, list->end_before},
                        used_until);
    if (list->original == KV_NO_PAGE)
        return;
    uint32_t index = kv_blocks_index(list->blocks, list->copied_block);
    kv_pages_release(pages, &list->pages[index], 1, used_until);
    list->pages[index] = list->original;
    list->original = KV_NO_PAGE;
    list->shown = (uint32_t)kv_min(list->shown, index);
}

/* Offers may have seen the revision that a streamed pass would have had, so that one is never used. */
static void undo_entry(kv_step *step, const struct kv_entry *entry)
{
    kv_pool *pool = step->pool;
    struct kv_sequence *sequence = entry->sequence;
    struct kv_tree *tree = &sequence->tree;
    KV_EACH_GROUP (group, step->groups[KV_SELF_SIDE])
        undo_list(&sequence->lists[group], &pool->pages[group], sequence->used_until);
    if (pool->has_states && !step->has_parents)
        kv_pages_release(&pool->states, &sequence->next_state, 1, sequence->used_until);
    for (; tree->count > tree->settled; tree->count--)
        if (pool->has_states)
            kv_pages_release(&pool->states, &tree->nodes[tree->count - 1].state, 1, sequence->used_until);
    tree->slots -= step->has_parents ? entry->end_slot - entry->first_slot : 0;
    if (sequence->streamed_tokens && step->is_open) {
        kv_progress_fail(sequence->written,
                         kv_fail(KV_CANCELLED, "the engine has aborted its step on '%s'", sequence->id));
        sequence->revision += 2;
    }
}

void kv_step_undo_locked(kv_step *step, uint64_t moment)
{
    while (step->count > 0) {
        const struct kv_entry *entry = &step->entries[--step->count];
        entry->sequence->used_until = kv_max(entry->sequence->used_until, moment);
        undo_entry(step, entry);
        let_go(step->pool, entry->sequence);
    }
    step->is_open = false;
}

static void release_originals(kv_step *step, struct kv_sequence *sequence)
{
    KV_EACH_GROUP (group, step->groups[KV_SELF_SIDE]) {
        struct kv_page_list *list = &sequence->lists[group];
        kv_pages_release(&step->pool->pages[group], &list->original, list->original != KV_NO_PAGE,
                         sequence->used_until);
        list->original = KV_NO_PAGE;
    }
}

void kv_step_keep_locked(kv_step *step, uint64_t moment)
{
    kv_pool *pool = step->pool;
    for (const struct kv_entry *entry = step->entries; entry < step->entries + step->count; entry++) {
        struct kv_sequence *sequence = entry->sequence;
        sequence->written_at = sequence->used_until = kv_max(sequence->used_until, moment);
        sequence->prompt_tokens = entry->prompt_tokens;
        sequence->is_engines = true;
        if (step->copies)
            release_originals(step, sequence);
        if (pool->has_states && !step->has_parents)
            kv_sequence_add_checkpoint_locked(pool, sequence, sequence->shape.extent.tokens + entry->length,
                                              sequence->next_state);
        if (step->has_parents)
            sequence->tree.settled = sequence->tree.count;
        else
            kv_sequence_lengthen_locked(pool, sequence, entry->length);
        let_go(pool, sequence);
    }
    step->count = 0;
    step->is_open = false;
}
