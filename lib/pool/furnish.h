/* Giving a new sequence its pages where some of their contents exist already, in its own tier or the other.
 */
#ifndef KV_POOL_FURNISH_H
#define KV_POOL_FURNISH_H

#include "pool/pool.h"

/* With neither page, it gets an unwritten one. */
struct kv_origin {
    uint32_t shared;         /* a page of its own tier, or KV_NO_PAGE */
    uint32_t copied;         /* or else one of the other tier, or KV_NO_PAGE */
    struct kv_block_use use; /* with a length of 0 if this is no use of a cached block */
};

#define KV_UNWRITTEN ((struct kv_origin){KV_NO_PAGE, KV_NO_PAGE, {0}})

typedef struct kv_origin kv_origin_finder(const void *context, uint32_t shelf, uint32_t place);

struct kv_furnishing {
    struct kv_sequence *sequence; /* its tables and checkpoints lack only their pages */
    kv_origin_finder *find;
    const void *context;

    struct kv_move *move; /* for the caller to submit; NULL if nothing is to be copied */
    uint32_t found;       /* pages that are shared or copied, but for the initial state's */
};

/* KV_FULL, and nothing has changed, unless there are pages for all. */
kv_status kv_furnish_locked(kv_pool *pool, struct kv_furnishing *furnishing);

#endif
