/* Writing where pages may be shared. A rewrite builds a draft of the sequence, which has pages of its own
 * where it will be written, and which takes the sequence's place only once nothing can fail. */
#ifndef KV_POOL_REWRITE_H
#define KV_POOL_REWRITE_H

#include "pool/pool.h"

struct kv_rewrite {
    kv_pool *pool;
    struct kv_sequence *sequence;
    struct kv_sequence *draft;
    struct kv_range tokens[KV_MAX_GROUPS]; /* that will be written */
    uint64_t first_edited; /* from this token on, a write leaves the values other than their ids say */
    bool writes_state;
    bool has_pages;
};

/* Makes the rewrite, of which only `pool` is set, the sequence's user. */
kv_status kv_rewrite_begin(struct kv_rewrite *rewrite, const char *id, bool may_be_open);

/* Once `tokens` and `writes_state` are set. Waits for `stream` if there is a page to copy. */
kv_status kv_rewrite_make_draft(struct kv_rewrite *rewrite, const struct kv_extent *extent, void *stream);

/* Adopts any draft if `status` is KV_OK, and passes that through. */
kv_status kv_rewrite_end(struct kv_rewrite *rewrite, kv_status status);

#endif
