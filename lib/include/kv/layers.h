/* A sequence layer by layer, so that a transfer can overlap prefill at one end and decode at the other. The
 * rules of kv/pool.h hold here too, and `id` is a sequence from kv_seq_create or kv_seq_extend that is not
 * yet published. A layer's cross-attention cache and its states are each written and awaited like a layer.
 *
 * The sender creates the sequence at its full length, offers it with KV_STREAM, and then appends or marks
 * each layer, in any number of chunks. The receiver creates it too, receives with KV_INTO, and waits for
 * layers. */
#ifndef KV_LAYERS_H
#define KV_LAYERS_H

#include <kv/pool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The row of the rank's h-th head for the n-th token is at base + h * head_stride + n * token_stride. */
typedef struct kv_array {
    void *base;
    int64_t head_stride;
    int64_t token_stride;
} kv_array;

typedef struct kv_layer_rows {
    size_t size;
    uint64_t tokens; /* of the sequence; under context parallelism the arrays have only the rank's */
    const kv_array
        *arrays; /* in the pool's kind of memory, indexed by kv_role; scales only for 8-bit dtypes */
    size_t count;
    uint64_t dtype; /* a kv_dtype, converted to the pool's; default: the pool's */
} kv_layer_rows;

/* Copies the layer's next tokens into its pages, and marks them. A windowed layer keeps only those that it
 * will retain. On a GPU this waits for `stream` and for the copy; kv_seq_mark waits for nothing. */
kv_status kv_seq_append(kv_pool *pool, const char *id, uint32_t layer, const kv_layer_rows *rows,
                        void *stream);

/* Says that the layer's first `tokens` tokens are written, once the work now on `stream` is done, and will
 * not change. Publishing marks everything. */
kv_status kv_seq_mark(kv_pool *pool, const char *id, uint32_t layer, uint64_t tokens, void *stream);

/* Waits until a receive has brought this rank's part of the layer up to `tokens`, or for 0 all of it. The
 * data is then known to be right, and any stream may read it. A `timeout` of 0 only looks. If the receive has
 * failed short of that, this gives its error. */
kv_status kv_seq_wait_layer(kv_pool *pool, const char *id, uint32_t layer, uint64_t tokens, double timeout);

/* Waits until the receive into the sequence has ended, and gives the whole pool's result as `outcome`, with
 * its sentence. A `timeout` of 0 only looks. */
kv_status kv_seq_wait_receive(kv_pool *pool, const char *id, double timeout, kv_status *outcome);

/* Adjacent places in the pool, where place p is position p % tokens_per_block of page p / tokens_per_block.
 */
typedef struct kv_slot_run {
    uint64_t first;
    uint64_t count;
} kv_slot_run;

/* Where the rank's retained tokens of a layer lie, from `first_token` on, in the fewest runs. Copies up to
 * `capacity` of them; *count says how many exist. It takes a published sequence too. */
kv_status kv_seq_get_runs(kv_pool *pool, const char *id, uint32_t layer, uint64_t first_token,
                          kv_slot_run *runs, size_t capacity, size_t *count);

#ifdef __cplusplus
}
#endif

#endif
