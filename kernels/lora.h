/* What the LoRA kernels of the host and of a GPU are told. Every pointer leads to the pool's kind of memory.
 */
#ifndef KV_KERNELS_LORA_H
#define KV_KERNELS_LORA_H

#include "attention.h"

#include <kv/lora.h>

#define KV_LORA_TILE_ROWS 16

/* Up to KV_LORA_TILE_ROWS rows of the batch that have the same task. A task's tiles are adjacent. */
struct kv_lora_tile {
    const kv_lora_weights *table;
    uint32_t first; /* among the job's `rows` */
    uint32_t count;
};

/* Weights are aligned only to their dtype, though those of common models are aligned to 16 bytes. */
struct kv_lora_job {
    const uint32_t *tile_count; /* read when the work runs, as the next two are */
    const struct kv_lora_tile *tiles;
    const uint32_t *rows; /* tokens of x and y; any from `tokens` on is left out */
    uint32_t most_tiles;  /* that any batch within `tokens` can have */
    uint32_t tokens;

    uint32_t entry; /* of the tables */
    kv_dtype dtype; /* of the weights */
    uint32_t in;
    uint32_t out;
    uint32_t max_rank;

    uint32_t experts;      /* of the module */
    uint32_t heads;        /* of y */
    const int32_t *chosen; /* [tokens, heads]; NULL for a module without experts */

    struct kv_rows_at x; /* with one head for all of y's, its head_stride is 0 */
    struct kv_rows_at y;
    kv_dtype x_dtype;
    kv_dtype y_dtype;

    float *scratch; /* the device's `adapt_scratch` bytes, all zeros at first */
};

#endif
