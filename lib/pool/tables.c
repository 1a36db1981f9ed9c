/* A sequence's block tables, and the views that they make. */
#include "pool/adopted.h"
#include "pool/host_tier.h"

#include <string.h>

static struct kv_table table_of(const uint32_t *pages, struct kv_blocks blocks, uint64_t block)
{
    return (struct kv_table){pages, (blocks.first - blocks.sinks) * block, blocks.sinks * block,
                             .length = kv_blocks_count(blocks)};
}

uint64_t kv_tables_lay_out(const kv_layout *model, const struct kv_share *share,
                           const struct kv_variants *variants, const struct kv_extent *extent,
                           uint32_t start[KV_MAX_GROUPS + 1])
{
    uint64_t held_groups = 0;
    for (uint64_t layer = share->layers.first; layer < share->layers.end; layer++)
        held_groups |= (uint64_t)kv_layer_has_cache(&model->layers[layer]) << model->group_of[layer];

    uint64_t pages = 0;
    start[0] = 0;
    for (uint32_t group = 0; group < model->group_count; group++) {
        if (held_groups >> group & 1)
            pages += kv_blocks_count(kv_extent_blocks(extent, model, share, group)) *
                     (uint64_t)(variants ? variants->count[group] : 1);
        start[group + 1] = (uint32_t)kv_min(pages, UINT32_MAX);
    }
    return pages;
}

void kv_tables_attach(const kv_layout *model, const struct kv_variants *variants,
                      const struct kv_extent *extent, const uint32_t *pages, struct kv_view *view)
{
    uint32_t start[KV_MAX_GROUPS + 1];
    kv_tables_lay_out(model, &view->share, variants, extent, start);
    for (uint32_t group = 0; group < model->group_count; group++) {
        view->tables[group] =
            table_of(pages + start[group], kv_extent_blocks(extent, model, &view->share, group),
                     view->share.tokens_per_block);
        view->tables[group].variants = variants;
    }
}

/* A pool with several variants of a table has pages only in bound sequences. */
uint64_t kv_tables_copy(const kv_pool *pool, const struct kv_sequence *snapshot, uint32_t *pages)
{
    uint32_t start[KV_MAX_GROUPS + 1];
    struct kv_view view;
    kv_sequence_view(pool, snapshot, &view);
    uint64_t count =
        kv_tables_lay_out(&pool->layout, &view.share, kv_pool_variants(pool), &snapshot->shape.extent, start);
    for (uint32_t group = 0; pages && group < pool->layout.group_count; group++)
        if (view.tables[group].pages && start[group + 1] > start[group])
            memcpy(pages + start[group], view.tables[group].pages,
                   (start[group + 1] - start[group]) * sizeof *pages);
    return count;
}

static bool are_on_shelves(kv_pool *pool, const struct kv_sequence *sequence)
{
    KV_EACH_SHELF (shelf, pool) {
        bool may_be_initial = shelf == KV_STATE_SHELF;
        for (uint32_t place = 0; place < kv_sequence_places(sequence, shelf); place++)
            if (*kv_sequence_page(sequence, shelf, place) >=
                kv_pool_shelf(pool, false, shelf)->total + may_be_initial)
                return false;
    }
    return true;
}

kv_status kv_sequence_from_tables(kv_pool *pool, const char *id, const struct kv_shape *shape,
                                  const uint32_t *pages, size_t count, struct kv_sequence **sequence)
{
    uint32_t start[KV_MAX_GROUPS + 1] = {0};
    struct kv_sequence *made;
    if (shape->dp_rank != pool->share.dp_rank ||
        count != kv_tables_lay_out(&pool->layout, &pool->share, NULL, &shape->extent, start))
        return kv_fail(KV_DAMAGED, "the block tables of '%s' do not fit its length", id);
    KV_TRY(kv_sequence_allocate(pool, id, shape, &made));
    for (uint32_t group = 0; group < pool->layout.group_count; group++) {
        uint32_t length = start[group + 1] - start[group];
        if (length && kv_shelf_of_group(pool, group) == KV_STATE_SHELF) {
            *made->checkpoints = (struct kv_checkpoint){(uint32_t)shape->extent.tokens, pages[start[group]]};
            made->checkpoint_count = 1;
        } else if (length) {
            memcpy(made->lists[group].pages, pages + start[group], length * sizeof *pages);
        }
    }
    if (!are_on_shelves(pool, made)) {
        kv_sequence_discard(pool, made);
        return kv_fail(KV_DAMAGED, "the block tables of '%s' do not fit the pool", id);
    }
    *sequence = made;
    return KV_OK;
}

void kv_sequence_swap_pages(const kv_pool *pool, struct kv_sequence *a, struct kv_sequence *b)
{
    for (uint32_t group = 0; group < pool->layout.group_count; group++)
        KV_SWAP(a->lists[group], b->lists[group]);
    for (uint64_t i = 0; i < kv_max(a->checkpoint_count, b->checkpoint_count); i++)
        KV_SWAP(a->checkpoints[i], b->checkpoints[i]);
    KV_SWAP(a->checkpoint_count, b->checkpoint_count);
    KV_SWAP(a->is_paused, b->is_paused);
}

void kv_page_list_narrow(struct kv_page_list *list, struct kv_pages *pages, struct kv_blocks blocks,
                         uint64_t used_until)
{
    uint32_t count = kv_blocks_count(list->blocks);
    uint32_t kept = blocks.end - blocks.first;
    uint32_t from = kept ? kv_blocks_index(list->blocks, blocks.first) : count;
    list->blocks = blocks;
    if (kv_blocks_count(blocks) == count)
        return;
    kv_pages_release(pages, list->pages + from + kept, count - from - kept, used_until);
    kv_pages_release(pages, list->pages + blocks.sinks, from - blocks.sinks, used_until);
    if (from != blocks.sinks)
        memmove(list->pages + blocks.sinks, list->pages + from, kept * sizeof *list->pages);
    list->shown = (uint32_t)kv_min(list->shown, from == blocks.sinks ? from + kept : blocks.sinks);
}

uint64_t kv_sequence_groups(const kv_pool *pool, const struct kv_sequence *sequence)
{
    return sequence->shape.dp_rank == pool->share.dp_rank && !sequence->binding ? pool->paged_groups : 0;
}

bool kv_sequence_has_states(const kv_pool *pool, const struct kv_sequence *sequence)
{
    return sequence->shape.dp_rank == pool->share.dp_rank && !sequence->binding && pool->has_states;
}

struct kv_share kv_sequence_share(const kv_pool *pool, const struct kv_shape *shape)
{
    struct kv_share share = pool->share;
    if (share.dp_rank != shape->dp_rank)
        share.layers.end = share.layers.first;
    return share;
}

void kv_sequence_view(const kv_pool *pool, const struct kv_sequence *sequence, struct kv_view *view)
{
    view->share = kv_sequence_share(pool, &sequence->shape);
    view->planes = sequence->is_paused ? pool->tier->planes : pool->planes;
    if (sequence->binding) {
        kv_tables_attach(&pool->layout, kv_pool_variants(pool), &sequence->shape.extent,
                         sequence->binding->blocks, view);
        return;
    }
    const uint32_t *state =
        sequence->checkpoint_count ? &sequence->checkpoints[sequence->checkpoint_count - 1].page : NULL;
    for (uint32_t group = 0; group < pool->layout.group_count; group++) {
        const struct kv_page_list *list = &sequence->lists[group];
        view->tables[group] = table_of(kv_group_layer(&pool->layout, group)->rows ? state : list->pages,
                                       list->blocks, pool->share.tokens_per_block);
    }
}

struct kv_route kv_sequence_route(const kv_pool *pool, const struct kv_sequence *sequence)
{
    struct kv_share share = kv_sequence_share(pool, &sequence->shape);
    return (struct kv_route){&pool->layout, &sequence->shape.extent, share, share, KV_WHOLE_SCOPE};
}
