/* A pool's second tier: the same shelves in pinned host memory, and a thread that moves pages between the
 * two. The pool's lock guards all that changes. */
#ifndef KV_POOL_HOST_TIER_H
#define KV_POOL_HOST_TIER_H

#include "pool/pool.h"

/* Copies of whole pages, in the order of their shelves. It has a reference to both ends of each. */
struct kv_move {
    struct kv_list in_tier;
    struct kv_sequence *sequence; /* that waits for it, and that it mentions; NULL for saving idle pages */
    uint64_t moment;              /* for which it waits */
    bool to_host;
    uint32_t count;
    uint32_t *shelves;
    uint32_t *from;
    uint32_t *to;
};

struct kv_host_tier {
    struct kv_device host;
    struct kv_memory memory;
    uintptr_t address;        /* at which the pool's device reaches it, once it is pinned */
    struct kv_planes *planes; /* likewise */
    struct kv_pages shelves[KV_SHELVES];

    pthread_t mover;
    pthread_cond_t has_work;
    bool has_mover;
    bool is_stopping;
    struct kv_list moves;
    struct kv_move *saving;
    uint32_t most_saved;     /* at once */
    uint64_t pages_moved[2]; /* from it, and to it */
};

/* Whether this host can hold a tier beside `other_bytes`. */
kv_status kv_host_tier_check_memory(uint64_t bytes, uint64_t other_bytes);

/* These do nothing for a pool without a tier. It is to be destroyed even after a failure. */
kv_status kv_host_tier_create(kv_pool *pool, const kv_capacity *capacity);
void kv_host_tier_destroy(kv_pool *pool);

/* move_copy.c: needs no lock, and returns when the device is done. */
kv_status kv_move_copy(kv_pool *pool, const struct kv_move *move);

/* mover.c */
kv_status kv_mover_start(kv_pool *pool);
void kv_mover_stop(kv_pool *pool);

/* Empty, with room for that many pages; NULL when memory runs out. free() frees it. */
struct kv_move *kv_move_allocate(uint32_t capacity);

/* Takes the move over. */
void kv_move_submit_locked(kv_pool *pool, struct kv_move *move, struct kv_sequence *sequence);

/* pause.c */

/* Takes a sequence that only the caller has to the other tier, and waits for that. */
kv_status kv_sequence_move_across(kv_pool *pool, struct kv_sequence *sequence, struct kv_deadline deadline);

kv_status kv_sequence_await_moves(kv_pool *pool, const struct kv_sequence *sequence,
                                  struct kv_deadline deadline);
kv_status kv_pool_check_has_tier(const kv_pool *pool);

#endif
