/* Sequences and the prefix index: telling it of their blocks, and starting them from its own. */
#ifndef KV_POOL_REUSE_H
#define KV_POOL_REUSE_H

#include "pool/pool.h"

#include <kv/prefix.h>

/* Whether a holder must copy the page before it writes there. A cached one may come from a stranger who has
 * gone, and whose stream is still reading it. */
static inline bool kv_page_is_shared(const struct kv_pages *pages, uint32_t id)
{
    return pages->references[id] > 1 || pages->flags[id].is_leaving ||
           (pages->used_until && pages->used_until[id] > pages->passed && kv_pages_key(pages, id));
}

/* indexing.c */

/* Whether the values of such a sequence follow from its ids and its identity alone. */
bool kv_shape_is_reusable(const kv_pool *pool, const struct kv_shape *shape);

/* For a block of this rank whose tokens the transcript has, and for the state after a multiple of the grain.
 */
struct kv_block_key kv_key_of_block(const kv_pool *pool, const struct kv_transcript *transcript,
                                    uint32_t block);
struct kv_block_key kv_key_of_state(const struct kv_transcript *transcript, uint64_t tokens);

/* How many of this rank's blocks lie wholly within the first tokens. */
static inline uint32_t kv_pool_whole_blocks(const kv_pool *pool, uint64_t tokens)
{
    return (uint32_t)(kv_deal_slot(pool->share.deal, tokens) / pool->share.tokens_per_block);
}

void kv_sequence_index_more_locked(kv_pool *pool, struct kv_sequence *sequence);

/* Whenever it may have got more whole blocks that are written and have ids. */
static inline void kv_sequence_index_locked(kv_pool *pool, struct kv_sequence *sequence)
{
    if (pool->grain && kv_min(sequence->shape.extent.tokens, sequence->shape.ids.count) >=
                           (uint64_t)sequence->indexed_tokens + pool->grain)
        kv_sequence_index_more_locked(pool, sequence);
}

/* Keeps only those of the first tokens. */
void kv_sequence_drop_ids_locked(const kv_pool *pool, struct kv_sequence *sequence, uint64_t tokens);

void kv_pool_forget_all_locked(kv_pool *pool);

/* claiming.c */

/* As kv_sequence_reserve, but with the cached blocks for its `reused_tokens`, which may still be moving. */
kv_status kv_sequence_reserve_reusing(kv_pool *pool, const char *id, const struct kv_shape *shape,
                                      struct kv_nonce origin, struct kv_deadline deadline,
                                      struct kv_sequence **sequence);

/* The two halves of kv_prefix_claim, for ranks that may have to try again. */
kv_status kv_prefix_claim_uncounted(kv_pool *pool, const char *id, const kv_seq_options *options,
                                    uint64_t most_tokens, kv_prefix *found, void *stream);
void kv_pool_count_claim(kv_pool *pool, const char *id);

void kv_pool_count_receive(kv_pool *pool, const struct kv_shape *shape, uint64_t reused_tokens);

#endif
