#include "pool/sharing.h"

#include "device/digest.h"

#include <string.h>

struct comparison {
    kv_pool *pool;
    struct kv_sequence *sequence;
    const struct kv_sequence *kin;
    struct kv_deadline deadline;
    uint32_t group;
};

/* Under context parallelism, other ranks' tokens lie between them. */
static struct kv_range tokens_of(const kv_pool *pool, struct kv_range blocks)
{
    const struct kv_share *share = &pool->share;
    return (struct kv_range){kv_deal_token(share->deal, blocks.first * share->tokens_per_block),
                             kv_deal_token(share->deal, blocks.end * share->tokens_per_block - 1) + 1};
}

static uint64_t count_within(struct kv_runs runs, struct kv_range tokens)
{
    return kv_range_length(kv_range_intersect(runs.of[KV_SINK_RUN], tokens)) +
           kv_range_length(kv_range_intersect(runs.of[KV_MAIN_RUN], tokens));
}

/* Whether the kin retains every token that the sequence has in that block. */
static bool is_covered(const struct comparison *comparison, uint32_t block)
{
    const kv_layout *layout = &comparison->pool->layout;
    uint32_t group = comparison->group;
    struct kv_runs own = kv_extent_retained(&comparison->sequence->shape.extent, layout, group);
    struct kv_runs theirs = kv_extent_retained(&comparison->kin->shape.extent, layout, group);
    struct kv_range tokens = tokens_of(comparison->pool, (struct kv_range){block, block + 1ULL});
    for (unsigned run = 0; run < KV_RUNS; run++) {
        struct kv_range needed = kv_range_intersect(own.of[run], tokens);
        if (count_within(theirs, needed) != kv_range_length(needed))
            return false;
    }
    return kv_blocks_have(comparison->kin->lists[group].blocks, block);
}

static kv_status are_equal(const struct comparison *comparison, uint32_t layer, struct kv_range blocks,
                           bool *equal)
{
    kv_pool *pool = comparison->pool;
    const struct kv_sequence *sides[] = {comparison->sequence, comparison->kin};
    struct kv_sums sums[2];
    struct kv_route route = kv_sequence_route(pool, comparison->sequence);
    route.scope.layers = (struct kv_range){layer, layer + 1ULL};
    route.scope.tokens = tokens_of(pool, blocks);
    for (size_t side = 0; side < KV_COUNT(sides); side++) {
        struct kv_view view;
        kv_sequence_view(pool, sides[side], &view);
        KV_TRY(kv_sum_route(&pool->device, &route, &view, comparison->deadline, &sums[side]));
    }
    *equal = sums[0].all == sums[1].all;
    return KV_OK;
}

/* Once one layer has found where the two part, the others mostly agree, so all is tried before a half. */
static kv_status end_at_difference(const struct comparison *comparison, uint32_t layer,
                                   struct kv_range *blocks)
{
    for (struct kv_range tried = *blocks; kv_range_length(tried);) {
        bool equal;
        KV_TRY(are_equal(comparison, layer, tried, &equal));
        if (equal)
            tried.first = tried.end;
        else
            blocks->end = tried.end - 1;
        tried.end = tried.first + kv_divide_up(blocks->end - tried.first, 2);
    }
    return KV_OK;
}

static void take_pages(const struct comparison *comparison, struct kv_range blocks)
{
    kv_pool *pool = comparison->pool;
    struct kv_page_list *list = &comparison->sequence->lists[comparison->group];
    const struct kv_page_list *kins = &comparison->kin->lists[comparison->group];
    pthread_mutex_lock(&pool->lock);
    for (uint32_t block = (uint32_t)blocks.first; block < blocks.end; block++) {
        uint32_t *page = &list->pages[kv_blocks_index(list->blocks, block)];
        kv_pages_release(&pool->pages[comparison->group], page, 1, 0);
        *page = kins->pages[kv_blocks_index(kins->blocks, block)];
        kv_pages_share(&pool->pages[comparison->group], page, 1);
    }
    pthread_mutex_unlock(&pool->lock);
}

/* The kin's window may have passed the first of these blocks. */
static kv_status share_among(const struct comparison *comparison, uint32_t first, uint32_t end)
{
    const kv_pool *pool = comparison->pool;
    while (first < end && !is_covered(comparison, first))
        first++;
    struct kv_range blocks = {first, first};
    while (blocks.end < end && is_covered(comparison, (uint32_t)blocks.end))
        blocks.end++;

    for (uint32_t layer = (uint32_t)pool->share.layers.first; layer < pool->share.layers.end; layer++)
        if (kv_layer_has_cache(&pool->layout.layers[layer]) &&
            pool->layout.group_of[layer] == comparison->group)
            KV_TRY(end_at_difference(comparison, layer, &blocks));
    take_pages(comparison, blocks);
    return KV_OK;
}

kv_status kv_sequence_share_prefix(kv_pool *pool, struct kv_sequence *sequence, const struct kv_sequence *kin,
                                   struct kv_deadline deadline)
{
    if (kin->is_paused || strcmp(sequence->shape.identity.salt, kin->shape.identity.salt) != 0)
        return KV_OK;
    KV_EACH_GROUP (group, kv_sequence_groups(pool, sequence) & kv_sequence_groups(pool, kin)) {
        struct comparison comparison = {pool, sequence, kin, deadline, group};
        struct kv_blocks blocks = sequence->lists[group].blocks;
        KV_TRY(share_among(&comparison, 0, blocks.sinks));
        KV_TRY(share_among(&comparison, blocks.first, blocks.end));
    }
    return KV_OK;
}
