/* Which tokens of a sequence each group of layers retains. It is the same on every rank. */
#ifndef KV_LAYOUT_EXTENT_H
#define KV_LAYOUT_EXTENT_H

#include "layout/share.h"

/* A self-attention group g retains the tokens from first[g] on; and if that is not 0, the sinks too. */
struct kv_extent {
    uint64_t tokens;
    uint64_t encoder_tokens;
    uint64_t window; /* the sequence's own, with its sinks; 0 for none */
    uint64_t sinks;
    uint64_t evicted; /* by that window, right after the sinks */
    uint32_t first[KV_MAX_GROUPS];
};

/* Any sinks that a gap sets apart, and the rest. */
enum { KV_SINK_RUN, KV_MAIN_RUN, KV_RUNS };

struct kv_runs {
    struct kv_range of[KV_RUNS];
};

/* A rank's block table lists the blocks before `sinks`, and then those from `first` to `end`. */
struct kv_blocks {
    uint32_t sinks;
    uint32_t first;
    uint32_t end;
};

static inline uint32_t kv_blocks_count(struct kv_blocks blocks)
{
    return blocks.sinks + (blocks.end - blocks.first);
}

static inline bool kv_blocks_have(struct kv_blocks blocks, uint32_t block)
{
    return block < blocks.sinks || (block >= blocks.first && block < blocks.end);
}

/* Where the table lists a block that it has. */
static inline uint32_t kv_blocks_index(struct kv_blocks blocks, uint32_t block)
{
    return block < blocks.sinks ? block : block - blocks.first + blocks.sinks;
}

/* The block that the table lists there. */
static inline uint32_t kv_blocks_at(struct kv_blocks blocks, uint32_t index)
{
    return index < blocks.sinks ? index : index - blocks.sinks + blocks.first;
}

/* How many tokens, encoder tokens or rows the layer has had. */
static inline uint64_t kv_extent_end(const struct kv_extent *extent, const struct kv_layer *layer)
{
    return layer->kind == KV_LAYER_STATE   ? layer->rows
           : layer->kind == KV_LAYER_CROSS ? extent->encoder_tokens
                                           : extent->tokens;
}

struct kv_runs kv_extent_retained(const struct kv_extent *extent, const kv_layout *model, uint32_t group);
struct kv_blocks kv_extent_blocks(const struct kv_extent *extent, const kv_layout *model,
                                  const struct kv_share *share, uint32_t group);

/* A sequence whose windowed layers each retain a full window. */
kv_status kv_extent_init(struct kv_extent *extent, const kv_layout *model, uint64_t tokens);

/* Drops what the windows have passed, but for `history` more tokens in each windowed layer. */
void kv_extent_slide(struct kv_extent *extent, const kv_layout *model, uint64_t history);

/* Each of these leaves the extent alone if it fails. The first slides without any history. */
kv_status kv_extent_grow(struct kv_extent *extent, const kv_layout *model, uint64_t tokens,
                         uint64_t encoder_tokens);
kv_status kv_extent_rewind(struct kv_extent *extent, const kv_layout *model, uint64_t tokens);
kv_status kv_extent_set_window(struct kv_extent *extent, const kv_layout *model, uint64_t size,
                               uint64_t sinks, uint64_t history);

/* Whether one that came from outside could have come about through the calls above. */
bool kv_extent_is_valid(const struct kv_extent *extent, const kv_layout *model);

#endif
