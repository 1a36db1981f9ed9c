/* Lets a sequence that came with its own copy of a prefix share another's pages instead. */
#ifndef KV_POOL_SHARING_H
#define KV_POOL_SHARING_H

#include "pool/pool.h"

/* Both are hidden and written, and only the caller has them. Pages are shared as far as their values have the
 * same sums, so a `kin` that has nothing in common does no harm. */
kv_status kv_sequence_share_prefix(kv_pool *pool, struct kv_sequence *sequence, const struct kv_sequence *kin,
                                   struct kv_deadline deadline);

#endif
