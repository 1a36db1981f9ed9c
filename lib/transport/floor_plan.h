/* Where a rank's planes lie in its memory, for another process of the host to map it. */
#ifndef KV_TRANSPORT_FLOOR_PLAN_H
#define KV_TRANSPORT_FLOOR_PLAN_H

#include "pool/pool.h"
#include "wire/message.h"

/* A created pool is one segment, whose file descriptor comes with the message. An adopted one is the
 * allocations that its engine shares, which may be none. */
struct kv_floor_plan {
    char owner[KV_GPU_ID_BYTES]; /* "" for host memory */
    uint64_t process;
    bool is_adopted;
    size_t piece_count;
    struct kv_allocation *pieces; /* their bases are for the reader to fill in */

    uint32_t pages[KV_MAX_GROUPS];
    struct kv_share share;
    struct kv_variants variants;
    struct kv_planes *planes; /* with bases counted from those of their pieces */
    uint32_t (*piece_of)[KV_ROLES];
};

void kv_put_floor_plan(struct kv_message *message, const kv_pool *pool);

/* Checks that every plane keeps within its piece. The plan starts as all zeros, and is to be freed even after
 * a failure. */
kv_status kv_get_floor_plan(struct kv_message *message, const kv_layout *model, struct kv_floor_plan *plan);

/* Adds its piece's base to that of each plane. */
void kv_floor_plan_place(struct kv_floor_plan *plan);

void kv_floor_plan_free(struct kv_floor_plan *plan);

#endif
