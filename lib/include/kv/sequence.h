/* Changing an engine's sequences between its steps. The rules of kv/pool.h hold here too. Calls on one
 * sequence must not overlap, and all ranks that hold it make the same ones. See kv-sequences(3).
 *
 * A call that changes a sequence fails with KV_BUSY while a step, a receive or a client's change has it, or
 * it is in the host tier; and with KV_INVALID while it has an uncommitted tree or tokens that are reserved
 * and not yet written. */
#ifndef KV_SEQUENCE_H
#define KV_SEQUENCE_H

#include <kv/layers.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KV_ALL_TOKENS UINT64_MAX

/* Gives the child the parent's first `tokens` tokens, its encoder's, its window and its recurrent state at
 * that point. Takes no page and copies nothing: whoever writes to a shared page first gets a copy. The parent
 * may be in a step or have a tree, of which the child gets nothing. `generation` is that of kv_seq_options.
 * KV_EXPIRED if a window or the pool's `history` has not kept what the child needs. */
kv_status kv_seq_fork(kv_pool *pool, const char *parent, const char *child, uint64_t tokens,
                      uint64_t generation);

/* Drops the last tokens, and rolls recurrent state back. Needs no page. KV_EXPIRED as for a fork. */
kv_status kv_seq_pop(kv_pool *pool, const char *id, uint64_t tokens, void *stream);

/* Reserves more tokens and encoder tokens, to be written as those of kv_seq_create are: by a receive with
 * KV_INTO, or through kv/layers.h. With more tokens, the recurrent state must be written anew too. A
 * published sequence is hidden until it is published again. On a GPU this waits for `stream` if it has a page
 * to copy. */
kv_status kv_seq_extend(kv_pool *pool, const char *id, uint64_t tokens, uint64_t encoder_tokens,
                        void *stream);

/* From now on the sequence retains its first `sinks` tokens and the newest `size` - `sinks`; a step sees
 * those and all of its own. A size of 0 stops the sliding. The sinks cannot change once a token has been
 * dropped. */
kv_status kv_seq_set_window(kv_pool *pool, const char *id, uint64_t size, uint64_t sinks, void *stream);

/* Copy rows->tokens tokens of a layer, from `first_token` on, between the pages and arrays in the pool's kind
 * of memory; for a state, the tokens are its rows. All of them must be retained. On a GPU these wait for
 * `stream` and for the copy. A write leaves forks and offers as they were, and to reserved tokens it is no
 * mark. */
kv_status kv_seq_read(kv_pool *pool, const char *id, uint32_t layer, uint64_t first_token,
                      const kv_layer_rows *rows, void *stream);
kv_status kv_seq_write(kv_pool *pool, const char *id, uint32_t layer, uint64_t first_token,
                       const kv_layer_rows *rows, void *stream);

/* Move a sequence to the pool's host tier, once the work now on `stream` is done, and back. Both take the
 * pages that it goes to, or fail with KV_FULL, and leave the copying to the background. A paused sequence can
 * only be resumed, offered or removed. Either does nothing the second time. KV_DISABLED without a host tier,
 * and KV_TOO_LARGE for a sequence that is larger than all of it. See kv-host-tier(7). */
kv_status kv_seq_pause(kv_pool *pool, const char *id, void *stream);
kv_status kv_seq_resume(kv_pool *pool, const char *id);

/* Waits until none of its pages is on its way between the tiers; any stream may then use them. A `timeout` of
 * 0 only looks. After any failure but KV_TIMEOUT, the sequence can only be removed. */
kv_status kv_seq_wait(kv_pool *pool, const char *id, double timeout);

typedef struct kv_seq_info {
    size_t size;      /* set by the caller */
    uint64_t tokens;  /* without those of an open step or an uncommitted tree */
    uint64_t evicted; /* of them, dropped by the sequence's window; they follow the sinks */
    uint64_t window;
    uint64_t sinks;
    uint64_t encoder_tokens;
    uint64_t tree_nodes; /* that await a commit */
    uint64_t token_ids;  /* that it knows */
    uint64_t is_paused;
} kv_seq_info;

kv_status kv_seq_get_info(kv_pool *pool, const char *id, kv_seq_info *info);

typedef struct kv_pool_info {
    size_t size; /* set by the caller */
    uint64_t sequences;
    uint64_t tokens;   /* summed over the sequences, shared ones too, but not the evicted */
    uint64_t is_empty; /* there is no sequence, and every page is free */
} kv_pool_info;

kv_status kv_pool_get_info(kv_pool *pool, kv_pool_info *info);

/* Of the pages that the layer shares with those like it. All recurrent states share theirs. */
kv_status kv_pool_get_free_pages(kv_pool *pool, uint32_t layer, uint64_t *free_pages, uint64_t *total);

/* Removes every sequence as kv_seq_remove does, but not those that transfers are still bringing in; and
 * empties the prefix cache. */
kv_status kv_pool_clear(kv_pool *pool, void *stream);

/* What a sequence without tokens has as the state KV_STATE(layer, index), in place of zeros: [heads, rows,
 * dim] for the rank's heads, in the pool's kind of memory. KV_BUSY unless the pool is without sequences. */
kv_status kv_pool_set_initial_state(kv_pool *pool, uint32_t state, const void *values, void *stream);

#ifdef __cplusplus
}
#endif

#endif
