/* A pass's block tables and slot mapping. A row is rewritten only from where its sequence's list has changed,
 * so a decode step costs the same at any length of context. */
#include "step/step.h"

#include <string.h>

static kv_status describe_pool(kv_step *step, enum kv_side side, uint32_t group, uint32_t layer,
                               uint32_t layers)
{
    const kv_pool *pool = step->pool;
    const struct kv_layer *geometry = kv_group_layer(&pool->layout, group);
    if (pool->adopted)
        return kv_fail(KV_UNSUPPORTED, "an adopted pool has no block offsets");
    if (strncmp(pool->layout.order, "blk", strlen("blk")) != 0 ||
        (geometry->value_dim && geometry->value_dim != geometry->head_dim))
        return kv_fail(KV_UNSUPPORTED,
                       "block offsets need the order blkhn or blknh, not %s, and values of the keys' size",
                       pool->layout.order);
    step->planes_in_page[group] = layers * (geometry->value_dim ? 2 : 1);
    if ((uint64_t)step->planes_in_page[group] * pool->room.pages[group] > INT32_MAX)
        return kv_fail(KV_TOO_LARGE, "the pool has too many pages for block offsets of 31 bits");
    int64_t *pointer = kv_step_longs(step, KV_POOL_POINTERS + side) + 2 * (size_t)step->table_of[group];
    *pointer = (int64_t)pool->planes[layer - pool->share.layers.first].of[KV_KEY].base;
    kv_buffers_touch(&step->buffers, pointer, sizeof *pointer);
    return KV_OK;
}

static kv_status describe_group(kv_step *step, enum kv_side side, uint32_t group)
{
    const kv_layout *layout = &step->pool->layout;
    struct kv_range held = step->pool->share.layers;
    uint32_t first = 0;
    uint32_t count = 0;
    for (uint32_t layer = (uint32_t)held.first; layer < held.end; layer++) {
        size_t local = layout->model_layer[layer] - layout->model_layer[held.first];
        if (!kv_layer_has_cache(&layout->layers[layer]) || layout->group_of[layer] != group)
            continue;
        first = count ? first : layer;
        kv_step_ints(step, KV_LAYER_TABLES + side)[2 * local] = step->table_of[group];
        kv_step_ints(step, KV_LAYER_TABLES + side)[2 * local + 1] = (int32_t)count++;
        if (side == KV_SELF_SIDE)
            kv_step_ints(step, KV_LAYER_WINDOWS)[local] = (int32_t)kv_min(
                layout->layers[layer].window ? layout->layers[layer].window : step->buffers.most[KV_N_WINDOW],
                INT32_MAX);
    }
    return step->buffers.flags & KV_BLOCK_OFFSETS ? describe_pool(step, side, group, first, count) : KV_OK;
}

kv_status kv_step_describe_tables(kv_step *step)
{
    struct kv_buffers *buffers = &step->buffers;
    uint64_t layers = buffers->most[KV_N_LAYERS];
    kv_buffers_touch(buffers, buffers->host[KV_LAYER_WINDOWS], layers * sizeof(int32_t));
    for (enum kv_side side = 0; side < KV_SIDES && buffers->host[KV_LAYER_TABLES + side]; side++) {
        kv_buffers_fill_with_minus_one(buffers, buffers->host[KV_LAYER_TABLES + side],
                                       2 * layers * sizeof(int32_t));
        KV_EACH_GROUP (group, step->groups[side])
            KV_TRY(describe_group(step, side, group));
    }
    return KV_OK;
}

/* One group's part of the buffers. */
struct table {
    kv_step *step;
    enum kv_side side;
    uint32_t group;
    size_t first_row;
};

static void show_pages(struct kv_buffers *buffers, int32_t *row, const struct kv_page_list *list,
                       uint32_t first)
{
    size_t bytes = (kv_blocks_count(list->blocks) - first) * sizeof *row;
    kv_buffers_touch(buffers, memcpy(row + first, list->pages + first, bytes), bytes);
}

/* A cache of keys alone has their entry in both rows. */
static void show_offsets(const struct table *table, int32_t *row, const struct kv_page_list *list)
{
    struct kv_buffers *buffers = &table->step->buffers;
    uint32_t count = kv_blocks_count(list->blocks);
    uint32_t planes = table->step->planes_in_page[table->group];
    int32_t has_values = kv_group_layer(&table->step->pool->layout, table->group)->value_dim > 0;
    int32_t *values = row + buffers->most[KV_N_BLOCKS + table->side];
    for (uint32_t i = list->shown; i < count; i++) {
        row[i] = (int32_t)(list->pages[i] * planes);
        values[i] = row[i] + has_values;
    }
    kv_buffers_touch(buffers, row + list->shown, (count - list->shown) * sizeof *row);
    kv_buffers_touch(buffers, values + list->shown, (count - list->shown) * sizeof *row);
}

static void show_row(const struct table *table, size_t index, const struct kv_page_list *list)
{
    kv_step *step = table->step;
    size_t start = (table->first_row + index) * step->buffers.most[KV_N_BLOCKS + table->side];
    if (step->buffers.flags & KV_BLOCK_OFFSETS)
        show_offsets(table, kv_step_ints(step, KV_OFFSETS + table->side) + 2 * start, list);
    if (step->buffers.flags & KV_BLOCK_TABLE)
        show_pages(&step->buffers, kv_step_ints(step, KV_TABLE + table->side) + start, list, list->shown);
}

/* Rows follow each other without room between them, so one that grows moves all the later ones. */
static void fill_csr(const struct table *table)
{
    kv_step *step = table->step;
    struct kv_buffers *buffers = &step->buffers;
    size_t number = step->table_of[table->group];
    int32_t *bounds =
        kv_step_ints(step, KV_PAGE_INDPTR + table->side) + number * buffers->most[KV_N_ENTRY_BOUNDS];
    int32_t *indices = kv_step_ints(step, KV_PAGE_INDICES + table->side) +
                       number * buffers->most[KV_N_ALL_BLOCKS + table->side];
    int32_t start = 0;
    for (uint32_t i = 0; i < step->count; i++) {
        const struct kv_page_list *list = &step->entries[i].sequence->lists[table->group];
        show_pages(buffers, indices + start, list,
                   i < step->csr_rows && bounds[i] == start ? list->shown : 0);
        bounds[i] = start;
        start += (int32_t)kv_blocks_count(list->blocks);
    }
    bounds[step->count] = start;
    buffers->now[KV_N_ALL_BLOCKS + table->side] =
        kv_max(buffers->now[KV_N_ALL_BLOCKS + table->side], (uint64_t)start);
}

static void fill_gap(const struct table *table, size_t index, const struct kv_sequence *sequence,
                     uint64_t length)
{
    const kv_step *step = table->step;
    const struct kv_share *share = &step->pool->share;
    struct kv_blocks blocks = sequence->lists[table->group].blocks;
    uint64_t first = sequence->shape.extent.first[table->group];
    uint64_t start = 0;
    uint64_t end = 0;
    if (first) {
        uint64_t block = share->tokens_per_block;
        struct kv_table listed = {.skipped_slots = (blocks.first - blocks.sinks) * block,
                                  blocks.sinks * block};
        start = kv_deal_slot(share->deal, sequence->shape.extent.sinks);
        end = kv_min(length, kv_table_place(&listed, kv_deal_slot(share->deal, first)));
    }
    kv_step_ints(step, KV_GAP_STARTS)[table->first_row + index] = (int32_t)start;
    kv_step_ints(step, KV_GAP_ENDS)[table->first_row + index] = (int32_t)end;
}

static void fill_rows(const struct table *table)
{
    kv_step *step = table->step;
    uint64_t block = step->pool->share.tokens_per_block;
    int32_t *lengths = kv_step_ints(step, KV_LISTED_LENGTHS + table->side) + table->first_row;
    int32_t *last_lengths = kv_step_ints(step, KV_LAST_PAGE_LENGTHS + table->side);
    uint64_t widest = step->buffers.now[KV_N_BLOCKS + table->side];
    for (uint32_t i = 0; i < step->count; i++) {
        struct kv_sequence *sequence = step->entries[i].sequence;
        struct kv_page_list *list = &sequence->lists[table->group];
        uint32_t count = kv_blocks_count(list->blocks);
        uint64_t end_block = list->blocks.end > list->blocks.first ? list->blocks.end : list->blocks.sinks;
        uint64_t end = table->side == KV_SELF_SIDE
                           ? step->entries[i].end_slot
                           : kv_deal_slot(step->pool->share.deal, sequence->shape.extent.encoder_tokens);
        uint64_t last = count ? kv_min(block, end - (end_block - 1) * block) : 0;
        uint64_t length = count ? (count - 1) * block + last : 0;
        lengths[i] = (int32_t)length;
        if (last_lengths)
            last_lengths[table->first_row + i] = (int32_t)last;
        if (table->side == KV_SELF_SIDE)
            fill_gap(table, i, sequence, length);
        if (list->shown < count)
            show_row(table, i, list);
        list->shown = count;
        widest = kv_max(widest, count);
    }
    step->buffers.now[KV_N_BLOCKS + table->side] = widest;
}

static bool is_here(const kv_step *step, const struct kv_sequence *sequence, uint32_t token)
{
    return step->has_parents ? sequence->tree.nodes[sequence->tree.settled + token].slot != KV_ELSEWHERE
                             : kv_deal_has(step->pool->share.deal, sequence->shape.extent.tokens + token);
}

static void map_slots(kv_step *step, uint32_t group)
{
    struct kv_buffers *buffers = &step->buffers;
    uint32_t block = step->pool->share.tokens_per_block;
    int64_t *places =
        kv_step_longs(step, KV_SLOT_MAPPING) + step->table_of[group] * buffers->most[KV_N_TOKENS];
    for (const struct kv_entry *entry = step->entries; entry < step->entries + step->count; entry++) {
        const struct kv_page_list *list = &entry->sequence->lists[group];
        bool all_here = entry->end_slot - entry->first_slot == entry->length;
        for (uint32_t token = 0, slot = entry->first_slot; token < entry->length; token++)
            *places++ = all_here || is_here(step, entry->sequence, token)
                            ? (int64_t)kv_page_list_place(list, slot++, block)
                            : -1;
    }
}

void kv_step_fill_tables(kv_step *step)
{
    struct kv_buffers *buffers = &step->buffers;
    for (enum kv_side side = 0; side < KV_SIDES; side++) {
        buffers->now[KV_N_BLOCKS + side] = buffers->now[KV_N_ALL_BLOCKS + side] = 0;
        KV_EACH_GROUP (group, step->groups[side]) {
            struct table table = {step, side, group, step->table_of[group] * buffers->most[KV_N_ENTRIES]};
            if (buffers->flags & KV_CSR_TABLE)
                fill_csr(&table);
            fill_rows(&table);
            if (side == KV_SELF_SIDE)
                map_slots(step, group);
        }
    }
    step->csr_rows = step->count;
}
