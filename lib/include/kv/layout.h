/* Layouts: a model's cache geometry, its split over ranks and its order in memory. A layout never changes,
 * so threads may share one. */
#ifndef KV_LAYOUT_H
#define KV_LAYOUT_H

#include <kv/descriptor.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kv_layout kv_layout;

typedef enum kv_dtype {
    KV_DTYPE_DEFAULT = 0,
    KV_F32 = 1,
    KV_F16 = 2,
    KV_BF16 = 3,
    KV_FP8_E4M3 = 4,
    KV_FP8_E5M2 = 5,
    KV_INT8 = 6,
} kv_dtype;

/* Whether the cached keys already carry their rotary position embedding. */
typedef enum kv_keys { KV_KEYS_UNKNOWN = 0, KV_KEYS_ROTATED = 1, KV_KEYS_RAW = 2 } kv_keys;

typedef enum kv_switch { KV_UNSET = 0, KV_ON = 1, KV_OFF = 2 } kv_switch;

/* Where a call takes a layer, these name its cross-attention cache, and its recurrent states in the order of
 * the layout's `states`. A state has the role KV_KEY alone, and its rows stand where tokens do. */
#define KV_CROSS(layer) ((uint32_t)(layer) | 1U << 16)
#define KV_STATE(layer, index) ((uint32_t)(layer) | (2U + (index)) << 16)

/* A per-layer list has one value for all layers, or one for each. An empty list leaves the field alone. */
typedef struct kv_numbers {
    const uint32_t *values;
    size_t count;
} kv_numbers;

/* The fields are the LAYOUT flags of kv-layout(7). They override `model`, which overrides `base`. */
typedef struct kv_layout_options {
    size_t size;
    const kv_layout *base;
    const char *model; /* a config.json, its folder, or a preset's name */
    const char *model_id;
    const char *order; /* a permutation of "blkhn", or an alias such as "vllm" */

    kv_numbers kv_heads;            /* per layer; 0 for a layer without a cache */
    kv_numbers head_dim;            /* per layer */
    kv_numbers value_dim;           /* per layer; 0 for keys only */
    kv_numbers window;              /* per layer; 0 for none */
    kv_numbers indexer_dim;         /* per layer; 0 for none */
    kv_numbers indexer_quant_block; /* per layer; 0 keeps indexer rows in the cache's dtype */
    kv_numbers layers_per_pp;       /* per pipeline stage */
    kv_numbers dp_rank;             /* one value */

    uint32_t layers;
    uint32_t tokens_per_block;
    uint32_t tp;
    uint32_t pp;
    uint32_t cp;
    uint32_t cp_interleave;
    uint32_t dp_size;
    kv_dtype dtype;
    kv_keys keys;
    kv_switch mla;
    kv_switch attention_dp;
    kv_switch block_reuse;
    uint64_t state_dtype; /* a kv_dtype, for all recurrent states */
} kv_layout_options;

/* The size of a pool. At most one of the first three fields is set, and one of the next two. */
typedef struct kv_capacity {
    size_t size;
    uint64_t tokens;
    uint64_t bytes;      /* over all ranks */
    uint64_t rank_bytes; /* on each rank */

    /* Each rank's staging, half for sending and half for receiving. Sequences of any length stream through
     * it. Default: 32 MiB, or 128 MiB beside a GPU. */
    uint64_t staging_bytes;
    uint64_t staging_tokens; /* as many as each half holds, of each layer no more than its window */

    uint64_t encoder_tokens; /* default: as many as tokens */

    /* At once. Given this, a windowed layer gets pages only for that many windows and one step. Recurrent
     * state gets room for this many, by default 8, to be in a step. */
    uint64_t sequences;
    uint64_t step_tokens; /* the most in one step; default 8,192 */

    /* How far a pop or a fork can go back: each window keeps this many more tokens, and each sequence this
     * many earlier states. */
    uint64_t history;

    /* A second tier in pinned host memory, for cached blocks and paused sequences; at most one is set. */
    uint64_t host_tokens;
    uint64_t host_bytes; /* over all ranks */
} kv_capacity;

/* Lets a transfer or an import narrow the dtype. */
#define KV_ALLOW_LOSSY 1U

kv_status kv_layout_create(const kv_layout_options *options, kv_layout **layout);
kv_status kv_layout_from_descriptor(const kv_descriptor *descriptor, kv_layout **layout);
void kv_layout_free(kv_layout *layout);

uint32_t kv_layout_ranks(const kv_layout *layout);
uint32_t kv_layout_layers(const kv_layout *layout);
uint64_t kv_layout_bytes_per_token(const kv_layout *layout);

/* A descriptor with `cache` and `sizes`; given a capacity, `sizes` also says what such a pool takes. */
kv_status kv_layout_describe(const kv_layout *layout, const kv_capacity *capacity,
                             kv_descriptor **descriptor);

/* The staging that one rank of such a pool will have, to the byte; for the default, on the host. */
kv_status kv_layout_staging_bytes(const kv_layout *layout, const kv_capacity *capacity, uint32_t rank,
                                  uint64_t *bytes);

/* Whether a cache can move from one layout to the other. KV_MISMATCH names each differing field with both
 * values; KV_LOSSY asks for KV_ALLOW_LOSSY in `flags`. */
kv_status kv_layout_check_transfer(const kv_layout *source, const kv_layout *destination, uint32_t flags);

/* The name of a model preset, or NULL past the last one. */
const char *kv_preset_name(size_t index);

/* "f32", "bf16" and so on; NULL for any other value. */
const char *kv_dtype_name(kv_dtype dtype);
kv_status kv_dtype_parse(const char *name, kv_dtype *dtype);

#ifdef __cplusplus
}
#endif

#endif
