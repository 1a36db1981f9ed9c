/* Adopted pools: libkv sends from and receives into memory that the engine has allocated, and whose blocks
 * the engine hands out. The rules of kv/pool.h hold here too; see kv-adopt(3). */
#ifndef KV_ADOPT_H
#define KV_ADOPT_H

#include <kv/client.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The row of the rank's h-th head, at position n of block b, is at base + b * block_stride + h * head_stride
 * + n * token_stride. Strides count bytes, and the values of a row are adjacent. */
typedef struct kv_adopted_array {
    size_t size;
    uint32_t layer; /* or KV_CROSS(layer), or KV_STATE(layer, index) */
    uint32_t role;  /* a kv_role */
    void *base;
    int64_t block_stride;
    int64_t head_stride;
    int64_t token_stride;
    uint64_t blocks;
    uint64_t table; /* which of a sequence's block tables the layer follows */
} kv_adopted_array;

/* An 8-bit layer has one scale, or one for each head, which libkv reads and never writes. Its arrays of
 * scales have no block or token stride, and one that is absent is 1. */
#define KV_FIXED_SCALES 1U

/* Lets GPU pools on this host map the memory, which must come from cuMemAlloc or cudaMalloc. If this process
 * dies or frees it while one of them is reading, that pool's GPU faults. */
#define KV_LEGACY_IPC 2U

typedef struct kv_adoption {
    size_t size;
    uint64_t flags;
    const kv_adopted_array
        *arrays; /* one for each role of each layer of the rank; all have the same `size` */
    size_t count;
} kv_adoption;

/* options->device must say where the memory is, and its capacity may give only the staging and the history.
 * The layout's order is ignored. The memory must last until the pool has been destroyed. */
kv_status kv_pool_adopt(const kv_layout *layout, const kv_adoption *adoption, const kv_pool_options *options,
                        kv_pool **pool);

/* A rank's blocks of one sequence, from its first on; those that a window has passed may be any number. A
 * state has one block. */
typedef struct kv_block_table {
    const uint32_t *blocks;
    size_t count;
} kv_block_table;

typedef struct kv_seq_blocks {
    size_t size;
    uint64_t tokens;
    const kv_block_table *tables;
    size_t count;
} kv_seq_blocks;

/* As kv_seq_create, but in the engine's blocks, which other sequences may name too. A receive writes to them
 * only after the work now on `stream`. The sequence cannot be changed, forked or stepped. KV_BUSY while an
 * earlier sequence of this id is not released. */
kv_status kv_seq_bind(kv_pool *pool, const char *id, const kv_seq_blocks *blocks,
                      const kv_seq_options *options, void *stream);

/* Offers written blocks, which have the same numbers on all ranks of an adopted pool, under an id that no
 * sequence need have. Each rank releases them when the offer ends. It suits an engine's scheduler. */
kv_status kv_client_offer_blocks(kv_client *client, const char *id, const kv_seq_blocks *blocks,
                                 const kv_seq_options *sequence, const kv_offer_options *options,
                                 kv_descriptor **ticket);

/* Waits until no sequence, offer or transfer of this rank has blocks that were bound or offered under the id.
 * Only then may the engine reuse them. A `timeout` of 0 only looks. */
kv_status kv_seq_wait_released(kv_pool *pool, const char *id, double timeout);

/* Makes these blocks of a table the pool's free pages, for sequences that are not bound, such as those that
 * kv-recv brings. KV_UNSUPPORTED if alike layers, or two states, follow different tables. */
kv_status kv_pool_lend_blocks(kv_pool *pool, uint32_t table, const uint32_t *blocks, size_t count);

/* No new sequence gets them from now on. KV_BUSY while any is in use, and they are the engine's once a call
 * succeeds. Their contents stay, so this also takes over those of a sequence, which the engine then removes.
 */
kv_status kv_pool_recall_blocks(kv_pool *pool, uint32_t table, const uint32_t *blocks, size_t count);

#ifdef __cplusplus
}
#endif

#endif
