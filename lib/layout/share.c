#include "layout/share.h"

#include <string.h>

struct kv_share kv_share_of(const kv_layout *layout, uint32_t rank)
{
    uint32_t stage = rank / (layout->tp * layout->cp);
    uint64_t first = 0;
    for (uint32_t earlier = 0; earlier < stage; earlier++)
        first += layout->layers_per_pp[earlier];

    uint32_t head_split = layout->tp / layout->dp_size;
    uint32_t run = layout->cp_interleave ? layout->cp_interleave : layout->tokens_per_block;
    return (struct kv_share){
        .layers = {layout->first_of[first], layout->first_of[first + layout->layers_per_pp[stage]]},
        .head_split = head_split,
        .head_index = rank % layout->tp % head_split,
        .dp_rank = rank % layout->tp / head_split,
        .deal = {.hands = layout->cp, .hand = rank / layout->tp % layout->cp, .run = run},
        .tokens_per_block = layout->tokens_per_block,
        .dtype = layout->dtype,
        .has_fixed_scales = layout->fixed_scales,
    };
}

struct kv_share kv_share_whole(const kv_layout *layout, kv_dtype dtype)
{
    return (struct kv_share){
        .layers = {0, layout->layer_count},
        .head_split = 1,
        .deal = {.hands = 1, .run = 1},
        .tokens_per_block = KV_MAX_BLOCK,
        .dtype = dtype,
    };
}

bool kv_share_equal(const struct kv_share *a, const struct kv_share *b)
{
    _Static_assert(sizeof *a == sizeof a->layers + 10 * sizeof(uint32_t), "a share has no padding");
    return memcmp(a, b, sizeof *a) == 0;
}

static bool is_between(uint64_t value, uint64_t least, uint64_t most)
{
    return value >= least && value <= most;
}

bool kv_share_is_valid(const struct kv_share *share, const kv_layout *model)
{
    bool valid = is_between(share->layers.end, share->layers.first, model->layer_count) &&
                 is_between(share->head_split, share->head_index + 1ULL, KV_MAX_RANKS) &&
                 is_between(share->deal.hands, share->deal.hand + 1ULL, KV_MAX_RANKS) &&
                 is_between(share->deal.run, 1, KV_MAX_BLOCK) &&
                 is_between(share->tokens_per_block, 1, KV_MAX_BLOCK) &&
                 is_between(share->dtype, KV_F32, KV_LAST_DTYPE) && share->dp_rank < KV_MAX_RANKS;

    for (uint32_t group = 0; valid && group < model->group_count; group++) {
        uint32_t heads = model->layers[model->group_example[group]].kv_heads;
        valid = heads % share->head_split == 0 || share->head_split % heads == 0;
    }
    return valid;
}

struct kv_range kv_share_heads(const struct kv_share *share, const kv_layout *model, uint32_t layer)
{
    uint32_t heads = model->layers[layer].kv_heads;
    if (layer < share->layers.first || layer >= share->layers.end || heads == 0)
        return (struct kv_range){0, 0};
    uint64_t first = share->head_index * heads / share->head_split;
    return (struct kv_range){first, first + kv_max(1, heads / share->head_split)};
}
