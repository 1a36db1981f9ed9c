/* One rank's paged memory, held in the calling process. Calls are local to the rank and send no messages.
 * Any thread may call at any time, except that kv_pool_destroy comes last.
 *
 * A pool on a GPU lives in that GPU's primary context, and its addresses are device pointers. A `stream` is a
 * CUstream or cudaStream_t of that GPU, or NULL for its legacy default stream; a host pool ignores it. No
 * call leaves the thread with another current context. */
#ifndef KV_POOL_H
#define KV_POOL_H

#include <kv/layout.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kv_pool kv_pool;

typedef struct kv_pool_options {
    size_t size;
    const kv_capacity *capacity; /* default: 8,192 tokens */
    /* "cpu"; "cuda", where rank r takes GPU r modulo their number; "cuda:" and a list of ordinals or UUIDs,
     * which the ranks take in turn; or "auto", the default, which is "cuda" if a GPU can be used and else
     * "cpu". */
    const char *device;
    uint32_t rank;
    uint32_t threads;         /* that copy; default: the rank's share of the usable cores, up to 16 */
    uint64_t multiprocessors; /* of a GPU, that libkv's kernels occupy at most; default: a quarter of them */
    const char *eviction;     /* of cached blocks: "adaptive", the default, or "lru" */
} kv_pool_options;

/* The one piece of memory that holds all of a rank's planes. An adopted pool has none, and gives only `gpu`.
 */
typedef struct kv_memory_info {
    size_t size; /* set by the caller */
    void *base;
    uint64_t bytes;
    int64_t gpu; /* the CUDA ordinal, or -1 for host memory */
} kv_memory_info;

/* The arrays of a layer. A stored 8-bit value stands for itself times its scale. */
typedef enum kv_role {
    KV_KEY = 0, /* in an MLA layer, the latent */
    KV_VALUE = 1,
    KV_INDEXER = 2,
    KV_KEY_SCALE = 3,
    KV_VALUE_SCALE = 4,
    KV_INDEXER_SCALE = 5,
} kv_role;

/* The row of model head `first_head + h`, at position n of page p, is `dim` adjacent values at
 * base + p * page_stride + h * head_stride + n * token_stride. Strides count bytes. */
typedef struct kv_plane_info {
    size_t size; /* set by the caller */
    void *base;
    int64_t page_stride;
    int64_t head_stride;
    int64_t token_stride;
    uint32_t first_head;
    uint32_t heads;
    uint32_t dim;
    kv_dtype dtype;
    uint64_t page_tokens; /* the block size, or a state's rows */
} kv_plane_info;

/* A rank numbers the tokens that context parallelism deals to it from 0; without that, a token's slot is
 * its index. Slot s lies at position s % tokens_per_block of the page that is listed at index
 * s / tokens_per_block - first_block + sink_blocks; but the first `sink_blocks` are listed where they are. */
typedef struct kv_pages_info {
    size_t size;          /* set by the caller */
    uint64_t tokens;      /* of the whole sequence */
    uint64_t first_token; /* the oldest one that the windows retain, but for the sinks */
    uint64_t first_block;
    uint64_t count;
    uint64_t sink_blocks;
} kv_pages_info;

/* What else the values depend on from one token on, such as a hash of the image that begins there. */
typedef struct kv_extra_key {
    uint64_t token;
    uint8_t digest[32];
} kv_extra_key;

/* What a sequence's tokens are. They go wherever it goes, and let pools reuse its blocks; see kv/prefix.h. */
typedef struct kv_token_ids {
    size_t size;
    const int32_t *ids;
    size_t count;
    const kv_extra_key *keys; /* in the order of their tokens, which are among these */
    size_t key_count;
} kv_token_ids;

typedef struct kv_seq_options {
    size_t size;
    const char *salt;    /* sequences with different salts share nothing */
    const char *adapter; /* the content hash of the adapter that produced the cache */
    uint64_t first_position;
    uint64_t generation; /* the same on all ranks, and new whenever an engine uses an id again; no transfer
                          * mixes the ranks' parts of different generations */
    kv_numbers dp_rank;  /* one value: the attention DP group; default: the layout's */
    uint64_t encoder_tokens; /* of the cross-attention caches */
    uint64_t window;         /* these two as for kv_seq_set_window */
    uint64_t sinks;
    const kv_token_ids *token_ids; /* from the first on; they may go beyond the tokens, as a prompt's do */
} kv_seq_options;

/* Allocates the rank's memory and faults it in. */
kv_status kv_pool_create(const kv_layout *layout, const kv_pool_options *options, kv_pool **pool);

/* Whether this host can hold all ranks of such a pool, as far as that shows without a call to the CUDA
 * driver. Allocates nothing and starts no thread, so a program may call it before it forks its ranks. */
kv_status kv_pool_check(const kv_layout *layout, const kv_pool_options *options);

/* The caller's streams must have finished with the sequences that it has not removed. */
void kv_pool_destroy(kv_pool *pool);

kv_status kv_pool_get_usage(kv_pool *pool, uint64_t *pages_total, uint64_t *pages_used);

/* Lives as long as the pool. */
const kv_layout *kv_pool_layout(const kv_pool *pool);

kv_status kv_pool_get_memory(const kv_pool *pool, kv_memory_info *memory);

/* KV_NOT_FOUND if the rank does not hold that layer, or the layer has no such array. */
kv_status kv_pool_get_plane(const kv_pool *pool, uint32_t layer, kv_role role, kv_plane_info *plane);

/* Gives a new sequence pages for `tokens` tokens, whose contents the caller then writes, with those of its
 * encoder tokens and its recurrent state. With no tokens, it has the initial state. Every rank of the pool
 * makes the same call, or under attention DP every rank of the sequence's group. Clients do not see the
 * sequence until it is published. Any stream may use the pages at once. If the only room is in removed pages
 * that a stream is still using, this waits for them, 10 s at most. */
kv_status kv_seq_create(kv_pool *pool, const char *id, uint64_t tokens, const kv_seq_options *options);

/* Says that this rank's pages are written, once the work now on `stream` is done; it does not wait for that,
 * but offers do. An offer shares the pages, so from now on they may change only through libkv's calls and
 * steps. A client can now remove or move the sequence, which waits for the steps that have begun but for no
 * other work. Clients see later steps at once, but in an attached pool only after another call. */
kv_status kv_seq_publish(kv_pool *pool, const char *id, void *stream);

/* The id is free at once. The pages stay in use until the work now on `stream` is done, and any offer has
 * ended. */
kv_status kv_seq_remove(kv_pool *pool, const char *id, void *stream);

/* Copies up to `capacity` entries of the layer's block table to `pages`; info->count says how many exist. */
kv_status kv_seq_get_pages(kv_pool *pool, const char *id, uint32_t layer, uint32_t *pages, size_t capacity,
                           kv_pages_info *info);

#ifdef __cplusplus
}
#endif

#endif
