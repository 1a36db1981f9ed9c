/* An attached pool is a whole pool of its own, over the memory of another process, its landlord. It borrows
 * free pages a batch at a time, and shares the pages of the sequences that both have. So its steps are those
 * of any pool, and nothing that it leaves half done can harm the landlord. tenant.h has the other side. */
#ifndef KV_POOL_LANDLORD_H
#define KV_POOL_LANDLORD_H

#include "pool/pool.h"

#include <kv/prefix.h>

struct kv_occupancy {
    uint64_t used;
    uint64_t free[KV_SHELVES];
    kv_reuse_info reuse;
};

struct kv_claim_request {
    const char *id;               /* NULL only to look */
    const struct kv_shape *shape; /* with all of the prompt's ids, and no tokens */
    uint64_t most_tokens;
    uint64_t generation;
};

/* lib/attach/ fills this in. All but the last need the pool's lock, and keep it. */
struct kv_landlord {
    /* Adds at least that many free pages to the shelf, or none. */
    kv_status (*borrow)(kv_pool *pool, uint32_t shelf, uint64_t count, const char *id);

    /* Returns the pages that have left, and the free ones that the engine can do without. */
    void (*give_back)(kv_pool *pool);

    /* Unlists the sequences that the landlord has lost. It costs one load unless there are any. */
    void (*catch_up)(kv_pool *pool);

    /* Both catch up first. The second lists the landlord's sequence, unless the pool has one of that id. */
    kv_status (*check_id)(kv_pool *pool, const char *id);
    kv_status (*fetch)(kv_pool *pool, const char *id);

    /* Asks that the landlord's copy become the snapshot, or without one that it go. */
    kv_status (*propose)(kv_pool *pool, struct kv_sequence *sequence, const struct kv_sequence *snapshot);

    kv_status (*claim)(kv_pool *pool, const struct kv_claim_request *request, kv_prefix *found);
    kv_status (*forget)(kv_pool *pool);
    kv_status (*survey)(kv_pool *pool, struct kv_occupancy *occupancy);

    /* Gives up everything, and unsets pool->landlord. */
    void (*leave)(kv_pool *pool);
};

/* listing.c: the landlord's answer. */
void kv_pool_survey(kv_pool *pool, struct kv_occupancy *occupancy);

#endif
