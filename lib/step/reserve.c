/* Giving a pass's tokens their pages. An entry is first checked, along with
 * whatever memory it needs, and then takes its pages, which cannot fail. */
#include "pool/reuse.h"
#include "step/step.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define ANY_TABLE (KV_BLOCK_OFFSETS | KV_BLOCK_TABLE | KV_CSR_TABLE)

void kv_entry_forget_locked(struct kv_entry *entry)
{
    if (entry->sequence && entry->sequence->shown_in == entry)
        entry->sequence->shown_in = NULL;
    kv_sequence_unmention_locked(entry->sequence);
    entry->sequence = NULL;
}

static kv_status find_sequence(kv_step *step, struct kv_entry *entry, const char *id)
{
    struct kv_sequence *sequence = entry->sequence;
    if (sequence && sequence->is_listed && id && strcmp(sequence->id, id) == 0)
        return KV_OK;
    KV_TRY(kv_sequence_look_up_locked(step->pool, id, &sequence));
    if (sequence->shape.dp_rank != step->pool->share.dp_rank)
        return kv_fail(KV_INVALID, "'%s' is of another attention DP group", id);
    kv_entry_forget_locked(entry);
    entry->sequence = sequence;
    sequence->mentions++;
    return KV_OK;
}

static kv_status check_free(kv_step *step, struct kv_entry *entry)
{
    struct kv_sequence *sequence = entry->sequence;
    if (!sequence->user && !sequence->is_open && !sequence->tree.count && !sequence->is_paused &&
        !sequence->moves && !sequence->binding)
        return KV_OK;
    for (const struct kv_entry *earlier = step->entries; sequence->user && earlier < entry; earlier++)
        if (earlier->sequence == sequence)
            return kv_fail(KV_INVALID, "'%s' is in the batch twice", sequence->id);
    return kv_sequence_check_free_locked(step->pool, sequence, step->has_parents);
}

/* Writes the nodes beyond the tree's count, and sets the entry's slots. */
static kv_status draft_nodes(kv_step *step, struct kv_entry *entry, const int32_t *parents)
{
    struct kv_sequence *sequence = entry->sequence;
    struct kv_tree *tree = &sequence->tree;
    uint32_t slots = tree->slots;
    step->nodes += tree->count + entry->length;
    if (step->buffers.flags & KV_ATTENTION && step->nodes > step->buffers.most[KV_N_TOKENS])
        return kv_fail(KV_TOO_LARGE,
                       "with that of '%s', the pass's trees have more than the step's %" PRIu64
                       " nodes; raise its tokens",
                       sequence->id, step->buffers.most[KV_N_TOKENS]);
    KV_TRY(kv_tree_make_room(tree, entry->length));
    for (uint32_t index = tree->count; index < tree->count + entry->length; index++, parents++) {
        if (*parents < -1 || *parents >= (int64_t)index)
            return kv_fail(KV_INVALID,
                           "node %u of '%s' has the parent %d, which must be an earlier node or -1", index,
                           sequence->id, *parents);
        uint32_t depth = *parents < 0 ? 0 : tree->nodes[*parents].depth + 1;
        bool is_here = kv_deal_has(step->pool->share.deal, sequence->shape.extent.tokens + depth);
        tree->nodes[index] =
            (struct kv_node_of_tree){*parents, -1, depth, is_here ? slots++ : KV_ELSEWHERE, KV_NO_PAGE};
    }
    entry->end_slot = entry->first_slot + slots;
    entry->first_slot += tree->slots;
    return KV_OK;
}

static kv_status find_slots(kv_step *step, struct kv_entry *entry, const int32_t *parents)
{
    const struct kv_sequence *sequence = entry->sequence;
    uint64_t tokens = sequence->shape.extent.tokens;
    if (tokens + sequence->shape.identity.first_position + sequence->tree.count + entry->length > INT32_MAX)
        return kv_fail(KV_TOO_LARGE, "the positions of '%s' would pass the limit of 2^31", sequence->id);
    entry->first_slot = (uint32_t)kv_deal_slot(step->pool->share.deal, tokens);
    entry->end_slot = (uint32_t)kv_deal_slot(step->pool->share.deal, tokens + entry->length);
    return parents ? draft_nodes(step, entry, parents) : KV_OK;
}

/* The blocks that an entry writes. The first may have earlier tokens. */
struct reach {
    uint32_t first;
    uint32_t end;
    bool is_partial;
};

static struct reach reach_of(const struct kv_entry *entry, uint32_t block)
{
    uint32_t first = entry->first_slot / block;
    uint32_t into = entry->first_slot % block;
    uint32_t slots = entry->end_slot - entry->first_slot;
    if (slots == 0)
        return (struct reach){0, 0, false};
    return (struct reach){first, into + slots <= block ? first + 1 : (entry->end_slot - 1) / block + 1,
                          into > 0};
}

/* NULL if the entry begins a new block. */
static uint32_t *begun_page(const struct kv_page_list *list, struct reach reach)
{
    return reach.is_partial && kv_blocks_have(list->blocks, reach.first)
               ? &list->pages[kv_blocks_index(list->blocks, reach.first)]
               : NULL;
}

static bool is_shared(const struct kv_pages *pages, const uint32_t *page)
{
    return page && kv_page_is_shared(pages, *page);
}

static uint32_t blocks_added(const struct kv_page_list *list, struct reach reach)
{
    return reach.end > list->blocks.end ? reach.end - list->blocks.end : 0;
}

static kv_status check_table_fits(const kv_step *step, const struct kv_sequence *sequence, enum kv_side side,
                                  uint64_t blocks)
{
    if (!(step->buffers.flags & ANY_TABLE) || blocks <= step->buffers.most[KV_N_BLOCKS + side])
        return KV_OK;
    return kv_fail(KV_TOO_LARGE,
                   "'%s' would hold %" PRIu64 " blocks, and the step's tables have %" PRIu64 "; raise its %s",
                   sequence->id, blocks, step->buffers.most[KV_N_BLOCKS + side],
                   side == KV_SELF_SIDE ? "window" : "encoder_tokens");
}

/* A sequence's first pass makes room for all that its tables can show, so that later ones allocate nothing.
 */
static kv_status make_room(const kv_step *step, struct kv_page_list *list, uint64_t blocks)
{
    uint64_t capacity = kv_max(step->buffers.most[KV_N_BLOCKS], blocks > list->capacity ? 2 * blocks : 0);
    uint32_t *pages = realloc(list->pages, capacity * sizeof *pages);
    if (!pages)
        return kv_fail_memory();
    list->pages = pages;
    list->capacity = (uint32_t)capacity;
    return KV_OK;
}

static kv_status check_pages(kv_step *step, struct kv_entry *entry, struct reach reach)
{
    kv_pool *pool = step->pool;
    struct kv_sequence *sequence = entry->sequence;
    KV_EACH_GROUP (group, step->groups[KV_SELF_SIDE]) {
        struct kv_page_list *list = &sequence->lists[group];
        uint32_t added = blocks_added(list, reach);
        uint64_t blocks = (uint64_t)kv_blocks_count(list->blocks) + added;
        uint64_t needed = added + is_shared(&pool->pages[group], begun_page(list, reach));
        KV_TRY(check_table_fits(step, sequence, KV_SELF_SIDE, blocks));
        if (needed > kv_pages_available(&pool->pages[group]))
            KV_TRY(kv_pool_check_free(pool, &pool->pages[group], needed, sequence->id));
        if (list->capacity < kv_max(blocks, step->buffers.most[KV_N_BLOCKS]))
            KV_TRY(make_room(step, list, blocks));
    }
    KV_EACH_GROUP (group, step->groups[KV_CROSS_SIDE])
        KV_TRY(
            check_table_fits(step, sequence, KV_CROSS_SIDE, kv_blocks_count(sequence->lists[group].blocks)));
    return pool->has_states
               ? kv_pool_check_free(pool, &pool->states, step->has_parents ? entry->length : 1, sequence->id)
               : KV_OK;
}

static kv_status check_within(const struct kv_entry *entry, uint64_t count, const struct kv_pages *shelf,
                              const char *what)
{
    if (count > shelf->total)
        return kv_fail(KV_TOO_LARGE, "'%s' would have %" PRIu64 " %s on this rank, whose pool has only %u",
                       entry->sequence->id, count, what, shelf->total);
    return KV_OK;
}

/* An engine would try again for ever after a KV_FULL that no room can end. */
static kv_status explain_full(const kv_step *step, const struct kv_entry *entry, struct reach reach)
{
    const kv_pool *pool = step->pool;
    const struct kv_sequence *sequence = entry->sequence;
    KV_EACH_GROUP (group, step->groups[KV_SELF_SIDE]) {
        const struct kv_page_list *list = &sequence->lists[group];
        uint64_t blocks = (uint64_t)kv_blocks_count(list->blocks) + blocks_added(list, reach);
        KV_TRY(check_within(entry, blocks, &pool->pages[group], "pages"));
    }
    uint64_t states = sequence->tree.count + (step->has_parents ? entry->length : 1);
    for (uint32_t i = 0; i < sequence->checkpoint_count; i++)
        states += sequence->checkpoints[i].page != pool->states.total;
    KV_TRY(check_within(entry, pool->has_states ? states : 0, &pool->states, "recurrent states"));
    return KV_FULL;
}

static kv_status begin_streaming(kv_step *step, struct kv_entry *entry)
{
    struct kv_sequence *sequence = entry->sequence;
    struct kv_progress *written;
    KV_TRY(kv_progress_create_from(step->pool, sequence->shape.extent.tokens,
                                   sequence->shape.extent.encoder_tokens, false, &written));
    kv_progress_release(sequence->written);
    sequence->written = written;
    sequence->streamed_tokens = entry->length;
    step->streamed++;
    return KV_OK;
}

static void take_pages(kv_step *step, struct kv_entry *entry, struct reach reach)
{
    struct kv_sequence *sequence = entry->sequence;
    KV_EACH_GROUP (group, step->groups[KV_SELF_SIDE]) {
        struct kv_page_list *list = &sequence->lists[group];
        struct kv_pages *pages = &step->pool->pages[group];
        uint32_t *begun = begun_page(list, reach);
        uint32_t added = blocks_added(list, reach);
        list->end_before = list->blocks.end;
        if (is_shared(pages, begun)) {
            list->copied_block = reach.first;
            list->original = *begun;
            list->shown = (uint32_t)kv_min(list->shown, (uint64_t)(begun - list->pages));
            kv_pages_take(pages, begun, 1);
            step->copies++;
        } else if (begun && pages->index) {
            kv_pages_forget(pages, *begun); /* a pop has cut into it */
        }
        if (added)
            kv_pages_take(pages, list->pages + kv_blocks_count(list->blocks), added);
        list->blocks.end += added;
    }
}

static void take_states_and_nodes(kv_step *step, struct kv_entry *entry)
{
    kv_pool *pool = step->pool;
    struct kv_tree *tree = &entry->sequence->tree;
    if (pool->has_states && !step->has_parents)
        kv_pages_take(&pool->states, &entry->sequence->next_state, 1);
    if (!step->has_parents)
        return;
    for (uint32_t i = 0; pool->has_states && i < entry->length; i++)
        kv_pages_take(&pool->states, &tree->nodes[tree->count + i].state, 1);
    tree->count += entry->length;
    tree->slots += entry->end_slot - entry->first_slot;
}

static kv_status reserve_entry(kv_step *step, const kv_step_plan *plan, size_t index, const int32_t *parents)
{
    struct kv_entry *entry = &step->entries[index];
    entry->length = plan->lengths[index];
    KV_TRY(find_sequence(step, entry, plan->ids[index]));
    KV_TRY(check_free(step, entry));
    KV_TRY(find_slots(step, entry, parents));
    struct reach reach = reach_of(entry, step->pool->share.tokens_per_block);
    kv_status status = check_pages(step, entry, reach);
    KV_TRY(status == KV_FULL ? explain_full(step, entry, reach) : status);
    if (plan->streams && plan->streams[index])
        KV_TRY(begin_streaming(step, entry));

    struct kv_sequence *sequence = entry->sequence;
    for (uint32_t group = 0; sequence->shown_in != entry && group < step->pool->layout.group_count; group++)
        sequence->lists[group].shown = 0;
    sequence->shown_in = entry;
    sequence->user = KV_A_STEP;
    sequence->references++;
    take_pages(step, entry, reach);
    take_states_and_nodes(step, entry);
    return KV_OK;
}

kv_status kv_step_reserve_locked(kv_step *step, const kv_step_plan *plan)
{
    const int32_t *parents = plan->parents;
    step->has_parents = parents;
    step->nodes = step->copies = step->streamed = 0;
    for (; step->count < plan->entries; step->count++) {
        kv_status status = reserve_entry(step, plan, step->count, parents);
        if (status) {
            kv_step_undo_locked(step, 0);
            return status;
        }
        parents = parents ? parents + plan->lengths[step->count] : NULL;
    }
    return KV_OK;
}
