/* The inside of a pool. */
#ifndef KV_POOL_POOL_H
#define KV_POOL_POOL_H

#include "layout/capacity.h"
#include "pool/sequence.h"
#include "pool/timeline.h"

struct kv_adopted;
struct kv_host_tier;
struct kv_landlord;

struct kv_pool {
    kv_layout layout;
    uint32_t rank;
    struct kv_share share;
    struct kv_room room;
    struct kv_device device;
    struct kv_memory memory;
    struct kv_planes *planes;
    uint32_t staging_units;
    uint64_t paged_groups; /* a bit for each of which the rank holds a layer, but for those of states */
    bool has_states;
    bool has_windows;
    bool has_encoder;
    uint32_t grain; /* of reuse, in tokens; 0 in a pool without it */
    enum kv_eviction eviction;
    struct kv_host_tier *tier; /* each of these three may be NULL */
    struct kv_adopted *adopted;
    struct kv_landlord *landlord; /* of an attached pool */

    pthread_mutex_t lock; /* guards what follows, and the sequences */
    struct kv_pages pages[KV_MAX_GROUPS];
    struct kv_pages states; /* a page holds all of the rank's; the one that is never free, the initial ones */
    struct kv_timeline timeline;
    void *by_id; /* a tsearch tree of the listed sequences */
    struct kv_list listed;
    uint64_t next_serial;
    uint64_t next_edition;
    uint64_t sought_tokens;
    uint64_t reused_tokens;
    uint64_t forgettings;     /* of the prefix cache */
    struct kv_list tenants;   /* engines that have attached to this pool */
    struct kv_list proposals; /* theirs, oldest first */
};

static inline uint32_t kv_group_from(uint64_t bits, uint32_t first)
{
    uint64_t rest = first < KV_MAX_GROUPS ? bits >> first : 0;
    return rest ? first + (uint32_t)__builtin_ctzll(rest) : KV_MAX_GROUPS;
}

/* NOLINTBEGIN(bugprone-macro-parentheses): the first name is declared */
#define KV_EACH_GROUP(group, bits) \
    for (uint32_t group = kv_group_from(bits, 0); group < KV_MAX_GROUPS; \
         group = kv_group_from(bits, group + 1))

#define KV_EACH_SHELF(shelf, pool) \
    for (uint32_t shelf = kv_shelf_from(pool, 0); shelf < KV_SHELVES; shelf = kv_shelf_from(pool, shelf + 1))
/* NOLINTEND(bugprone-macro-parentheses) */

static inline uint32_t kv_shelf_of_group(const kv_pool *pool, uint32_t group)
{
    return kv_group_layer(&pool->layout, group)->kind == KV_LAYER_STATE ? KV_STATE_SHELF : group;
}

static inline uint32_t kv_shelf_from(const kv_pool *pool, uint32_t first)
{
    uint32_t shelf = kv_group_from(pool->paged_groups, first);
    return shelf < KV_STATE_SHELF || (pool->has_states && first <= KV_STATE_SHELF) ? shelf : KV_SHELVES;
}

/* How each kind of pool is made. The first leaves it without memory, and to be destroyed even after a
 * failure. The second needs its `room`. */
kv_status kv_pool_open(const kv_layout *layout, const kv_pool_options *options, kv_pool **pool);
kv_status kv_pool_add_shelves(kv_pool *pool);

/* Gives the caller a pool whose making has succeeded, and destroys any other. */
kv_status kv_pool_deliver(kv_pool *made, kv_status status, kv_pool **pool);

struct kv_pages *kv_pool_shelf(kv_pool *pool, bool on_host, uint32_t shelf);

/* Gives up the lock, and passes `status` through. */
static inline kv_status kv_pool_unlock(kv_pool *pool, kv_status status)
{
    pthread_mutex_unlock(&pool->lock);
    return status;
}

/* The index of a layer that a caller has named, if the rank has a cache for it. */
kv_status kv_pool_find_layer(const kv_pool *pool, uint32_t name, uint32_t *layer);
kv_status kv_pool_find_state(const kv_pool *pool, uint32_t name, uint32_t *layer);

/* The caller holds the lock. KV_FULL unless that many are available, or an attached pool can borrow them. */
kv_status kv_pool_check_free(kv_pool *pool, const struct kv_pages *pages, uint64_t needed, const char *id);

/* Whether this is the first rank of its attention DP group. */
static inline bool kv_pool_speaks_for_group(const kv_pool *pool)
{
    return pool->rank < pool->layout.tp && pool->share.head_index == 0;
}

/* listing.c: the `seq` parts of the group's published sequences, oldest first; NULL when memory runs out. */
json_t *kv_pool_list(kv_pool *pool);

#endif
