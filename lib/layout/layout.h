/* The inside of a layout: per-layer geometry, the parallel split and the order in memory.
 *
 * Inside the library a layer is one cache. A model's layer that has cross-attention or recurrent state is
 * followed by an extra layer for each of those, so that all of them are routed, copied and hashed alike. */
#ifndef KV_LAYOUT_LAYOUT_H
#define KV_LAYOUT_LAYOUT_H

#include "base/numbers.h"
#include "base/text.h"
#include "layout/dtype.h"

#include <kv/pool.h>

/* With these limits, the bytes of one page fit in 63 bits, and those of one row on a thread's stack. */
#define KV_MAX_LAYERS 1024
#define KV_MAX_HEADS 1024
#define KV_MAX_DIM 8192
#define KV_MAX_GROUPS 64
#define KV_MAX_STATES 8 /* of one layer */
#define KV_STATE_NAME_BYTES 24
#define KV_MAX_RANKS 4096
#define KV_MAX_BLOCK (1U << 24)
#define KV_MAX_TOKENS UINT32_MAX

#define KV_DATA_ROLES 3 /* the scales of data role r have the role r + KV_DATA_ROLES */
#define KV_ROLES 6
#define KV_ORDER_AXES 5

enum kv_layer_kind {
    KV_LAYER_ATTENTION,
    KV_LAYER_MLA,
    /* The extra ones. */
    KV_LAYER_CROSS,
    KV_LAYER_STATE,
    /* The others keep nothing themselves, and all their sizes are zero. */
    KV_LAYER_RECURRENT,
    KV_LAYER_CROSS_ATTENTION,
    KV_LAYER_NONE,
};

/* Has no padding, so memcmp compares two. */
struct kv_layer {
    enum kv_layer_kind kind;
    uint32_t kv_heads;
    uint32_t head_dim;
    uint32_t value_dim; /* 0: keys only */
    uint32_t window;
    uint32_t indexer_dim;
    uint32_t indexer_quant_block;

    /* A state is [kv_heads, rows, head_dim] in a dtype of its own. */
    uint32_t rows;
    kv_dtype dtype;
    char name[KV_STATE_NAME_BYTES];
};

/* Holds no pointers, so assignment copies one. */
struct kv_layout {
    char model_id[KV_LABEL_BYTES];
    kv_keys keys;
    kv_dtype dtype;
    uint32_t tokens_per_block;
    char order[KV_ORDER_AXES + 1];
    bool block_reuse;
    bool fixed_scales; /* only an adopted pool sets this */

    uint32_t tp;
    uint32_t pp;
    uint32_t cp;
    uint32_t cp_interleave; /* 0: a block */
    bool attention_dp;
    uint32_t dp_size;
    uint32_t dp_rank;
    uint32_t layers_per_pp[KV_MAX_LAYERS];

    uint32_t layer_count;
    struct kv_layer layers[KV_MAX_LAYERS];
    uint32_t depth;                       /* the model's layers */
    uint16_t first_of[KV_MAX_LAYERS + 1]; /* each of those, and then layer_count */
    uint16_t model_layer[KV_MAX_LAYERS];  /* to which each layer belongs */

    /* Alike layers with a cache form a group, which has its own pages and block table. Groups are numbered
     * in model order, so two layouts of one model agree on the numbers. */
    uint32_t group_count;
    uint32_t group_example[KV_MAX_GROUPS]; /* a layer of the group */
    uint8_t group_of[KV_MAX_LAYERS];
};

/* What one token of one head keeps in a role. `dim` is 0 where the layer lacks the role. */
struct kv_row {
    kv_dtype dtype;
    uint32_t dim;
};

static inline bool kv_layer_has_cache(const struct kv_layer *layer)
{
    return layer->kind <= KV_LAYER_STATE;
}

static inline bool kv_layer_is_self_attention(const struct kv_layer *layer)
{
    return layer->kind <= KV_LAYER_MLA;
}

static inline bool kv_layer_is_extra(const struct kv_layer *layer)
{
    return layer->kind == KV_LAYER_CROSS || layer->kind == KV_LAYER_STATE;
}

static inline const struct kv_layer *kv_group_layer(const kv_layout *layout, uint32_t group)
{
    return &layout->layers[layout->group_example[group]];
}

static inline uint32_t kv_row_bytes(struct kv_row row)
{
    return row.dim * kv_dtype_bytes(row.dtype);
}

/* Whether a data role has a scale for each row just where the cache's dtype has 8 bits. */
static inline bool kv_layer_scales_follow_dtype(const struct kv_layer *layer, kv_role role)
{
    return layer->kind != KV_LAYER_STATE && !(role == KV_INDEXER && layer->indexer_quant_block);
}

struct kv_row kv_layer_row(const struct kv_layer *layer, kv_dtype dtype, kv_role role);

#define KV_ALL_ROLES ((1U << KV_ROLES) - 1)
#define KV_VALUE_ROLES (1U << KV_KEY | 1U << KV_VALUE)
#define KV_SCALE_ROLES (1U << KV_KEY_SCALE | 1U << KV_VALUE_SCALE)
#define KV_INDEXER_ROLES (1U << KV_INDEXER | 1U << KV_INDEXER_SCALE)

/* Bytes of one token of one head, over a set of roles. */
uint32_t kv_layer_row_bytes(const struct kv_layer *layer, kv_dtype dtype, unsigned roles);

/* Of the whole model: the bytes of one token's self-attention cache over a set of roles; and those of one
 * encoder token, or of the recurrent state. */
uint64_t kv_layout_token_bytes(const kv_layout *layout, unsigned roles);
uint64_t kv_layout_extra_bytes(const kv_layout *layout, enum kv_layer_kind kind);

bool kv_layout_has(const kv_layout *layout, enum kv_layer_kind kind);

/* From a caller's name for a layer, such as KV_CROSS(3), to its index. False if the model has none such. */
bool kv_layout_find(const kv_layout *layout, uint32_t name, uint32_t *index);

/* Such as "layer 3" or "the state ssm of layer 3". */
struct kv_layer_text {
    char text[64];
};

struct kv_layer_text kv_layer_text(const kv_layout *layout, uint32_t index);

/* A layout with every default and no layers, to be filled in and then finished. */
kv_status kv_layout_draft(kv_layout **layout);
kv_status kv_layout_set_order(kv_layout *layout, const char *order);
kv_status kv_layout_check_depth(uint64_t depth);

/* An extra layer goes with the one before it: cross-attention first, and then the states. */
kv_status kv_layout_append(kv_layout *layout, const struct kv_layer *layer);

/* Appends a model layer that is like the last one. */
kv_status kv_layout_repeat(kv_layout *layout);
void kv_layout_truncate(kv_layout *layout, uint32_t depth);

/* With their extra layers. */
bool kv_model_layers_equal(const kv_layout *a, uint32_t in_a, const kv_layout *b, uint32_t in_b);

/* A state's dtype is the layout's unless it is set. */
kv_status kv_layout_append_state(kv_layout *layout, const char *name, kv_dtype dtype, uint32_t heads,
                                 uint32_t rows, uint32_t dim);
kv_status kv_layout_split_evenly(kv_layout *layout);

/* KV_LOSSY unless the layout keeps every value of that dtype, or the flags allow for less. */
kv_status kv_layout_check_dtype(const kv_layout *layout, kv_dtype from, uint64_t flags);

/* Checks every field, and forms the groups. */
kv_status kv_layout_finish(kv_layout *layout);

/* Reads an option that holds at most one number; leaves *value alone if it holds none. */
kv_status kv_numbers_one(kv_numbers numbers, const char *name, uint32_t *value);

#endif
