/* Prefix reuse, in a pool whose layout has `block_reuse`. The whole blocks of a sequence that has token ids
 * are indexed once they are written, and stay cached after it has gone, until their pages are needed. In any
 * other pool these calls work too, and find nothing. The rules of kv/sequence.h hold here; see kv-reuse(7).
 */
#ifndef KV_PREFIX_H
#define KV_PREFIX_H

#include <kv/group.h>
#include <kv/sequence.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kv_prefix {
    size_t size;          /* set by the caller */
    uint64_t tokens;      /* after which the model can go on from what is cached */
    uint64_t host_blocks; /* of those that it takes, the ones that only the host tier has */
} kv_prefix;

/* The longest prefix of options->token_ids that this rank has, up to `most_tokens`, which may be
 * KV_ALL_TOKENS. Changes nothing. */
kv_status kv_prefix_match(kv_pool *pool, const kv_seq_options *options, uint64_t most_tokens,
                          kv_prefix *found);

/* Creates a sequence that has that prefix, which may be empty, and knows all of the ids. Work that follows on
 * `stream` may use it; but with `host_blocks`, only after kv_seq_wait. */
kv_status kv_prefix_claim(kv_pool *pool, const char *id, const kv_seq_options *options, uint64_t most_tokens,
                          kv_prefix *found, void *stream);

/* The ranks' caches may differ, so all that hold a sequence claim it together: this gives each the longest
 * prefix that all have, or fails on all. */
kv_status kv_prefix_claim_together(kv_group *group, kv_pool *pool, const char *id,
                                   const kv_seq_options *options, uint64_t most_tokens, kv_prefix *found,
                                   void *stream);

/* Gives the ids from `first_token` on, which follow those that the sequence knows. They may come before,
 * during or after the step that writes their tokens; until that has ended, new ids take the place of all from
 * their first on. A pop, a fork or kv_seq_write drops the ids from that token on. */
kv_status kv_seq_add_token_ids(kv_pool *pool, const char *id, uint64_t first_token, const kv_token_ids *ids);

/* For when the weights have changed. Empties the cache, and indexes no more of the sequences that exist. */
kv_status kv_prefix_forget_all(kv_pool *pool);

typedef struct kv_reuse_info {
    size_t size;           /* set by the caller */
    uint64_t grain;        /* prefixes are multiples of so many tokens; 0 without `block_reuse` */
    uint64_t cached_pages; /* kept only for reuse; elsewhere they count as free */
    uint64_t host_pages;
    uint64_t host_pages_used; /* by paused sequences */
    uint64_t host_cached_pages;

    /* Since the pool was created. The tokens are those of this rank's claims, and on rank 0 also of the
     * pool's receives. */
    uint64_t sought_tokens;
    uint64_t reused_tokens;
    uint64_t evicted_pages;
    uint64_t pages_to_host;
    uint64_t pages_from_host;
} kv_reuse_info;

kv_status kv_pool_get_reuse_info(kv_pool *pool, kv_reuse_info *info);

#ifdef __cplusplus
}
#endif

#endif
