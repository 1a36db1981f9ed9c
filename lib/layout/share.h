/* A rank's share of the model: which layers, heads and tokens it holds. */
#ifndef KV_LAYOUT_SHARE_H
#define KV_LAYOUT_SHARE_H

#include "deal.h"
#include "layout/layout.h"

/* Together with the model's geometry, this is all that routing needs to know of a rank. */
struct kv_share {
    struct kv_range layers;
    uint32_t head_split; /* how many ranks divide the heads of a layer among them */
    uint32_t head_index; /* this rank's place among those */
    uint32_t dp_rank;    /* its attention DP group */
    struct kv_deal deal;
    uint32_t tokens_per_block;
    kv_dtype dtype;
    uint64_t has_fixed_scales; /* so only the rank itself can narrow values for its pages */
};

/* How a rank keeps one layer's tokens. A state is one page, of which every context-parallel rank has all. */
struct kv_paging {
    struct kv_deal deal;
    uint32_t block;
};

static inline struct kv_paging kv_share_paging(const struct kv_share *share, const struct kv_layer *layer)
{
    return layer->kind == KV_LAYER_STATE ? (struct kv_paging){{1, 0, 1}, layer->rows}
                                         : (struct kv_paging){share->deal, share->tokens_per_block};
}

struct kv_share kv_share_of(const kv_layout *layout, uint32_t rank);

/* The share of a single rank that holds everything, as a file does. */
struct kv_share kv_share_whole(const kv_layout *layout, kv_dtype dtype);

bool kv_share_equal(const struct kv_share *a, const struct kv_share *b);

/* Whether a share that came from outside is one that the model can have. */
bool kv_share_is_valid(const struct kv_share *share, const kv_layout *model);

/* Empty if the rank does not hold the layer, or the layer has no cache. */
struct kv_range kv_share_heads(const struct kv_share *share, const kv_layout *model, uint32_t layer);

/* How many ranks hold each head of the layer. */
static inline uint32_t kv_share_replicas(const struct kv_share *share, const struct kv_layer *layer)
{
    return share->head_split > layer->kv_heads ? share->head_split / layer->kv_heads : 1;
}

/* Whether no rank before this one holds the same part of the layer. */
static inline bool kv_share_is_first_replica(const struct kv_share *share, const struct kv_layer *layer)
{
    return share->head_index % kv_share_replicas(share, layer) == 0 &&
           (layer->kind != KV_LAYER_STATE || share->deal.hand == 0);
}

static inline struct kv_range kv_deal_slots(struct kv_deal deal, struct kv_range tokens)
{
    return (struct kv_range){kv_deal_slot(deal, tokens.first), kv_deal_slot(deal, tokens.end)};
}

#endif
