/* Files hold a sequence as parts, which know nothing of ranks, pages or orders. */
#ifndef KV_PLAN_PART_H
#define KV_PLAN_PART_H

#include "plan/segment.h"

/* Adjacent tokens of all heads of one layer. Each role is a dense [head][token][dim], anywhere in a buffer.
 */
struct kv_part {
    uint32_t layer;
    kv_dtype dtype;
    struct kv_range tokens; /* none once the sequence has ended */
    uint64_t offsets[KV_ROLES];
};

static inline struct kv_row kv_part_row(const struct kv_part *part, const kv_layout *model, kv_role role)
{
    return kv_layer_row(&model->layers[part->layer], part->dtype, role);
}

uint64_t kv_part_role_bytes(const struct kv_part *part, const kv_layout *model, kv_role role);
uint64_t kv_part_bytes(const struct kv_part *part, const kv_layout *model);

/* Puts the roles one after another, widest dtype first, so that all are aligned. */
void kv_part_lay_out(struct kv_part *part, const kv_layout *model, uint64_t offset);

/* Presents the part as a view of a rank that holds everything. */
void kv_part_slab(const struct kv_part *part, const kv_layout *model, void *buffer, struct kv_slab *slab);

/* The route of a rank that holds everything to itself. */
struct kv_route kv_whole_route(const kv_layout *model, const struct kv_extent *extent, kv_dtype dtype);

/* The part's values that are in the scope of such a route. */
struct kv_segment kv_part_segment(const struct kv_part *part, const struct kv_route *whole);

/* Goes through all that a sequence retains: layer by layer, and in each from its first token. */
struct kv_part_walk {
    const kv_layout *model;
    const struct kv_extent *extent;
    kv_dtype dtype;
    uint32_t layer;
    uint64_t token;
};

/* The longest part that can come next and has at most so many bytes, or else one token. */
struct kv_part kv_part_walk_peek(const struct kv_part_walk *walk, uint64_t most_bytes);

static inline void kv_part_walk_pass(struct kv_part_walk *walk, const struct kv_part *part)
{
    walk->layer = part->layer;
    walk->token = part->tokens.end;
}

#endif
