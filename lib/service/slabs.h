/* Buffers that a client shares with the ranks on its host. Ranks copy parts between them and their pages, all
 * at once, while the client reads or writes its file in another. So each value is copied once, and the client
 * maps no pool. */
#ifndef KV_SERVICE_SLABS_H
#define KV_SERVICE_SLABS_H

#include "service/client.h"

#define KV_SLABS 3
#define KV_SLAB_LANE "staging"

struct kv_slab_user;

/* All zeros is none. */
struct kv_slabs {
    kv_client *client;
    struct kv_deadline deadline;
    uint64_t bytes; /* of each */
    int fd;
    struct kv_staging memory;
    char *at;                   /* that memory, or private memory where there can be none */
    struct kv_slab_user *users; /* one for each rank */
    uint32_t user_count;
};

/* They are to be closed even after a failure. That gives the ranks a moment to finish what they were asked,
 * and passes `status` through. `bytes` is a multiple of 4 KiB. */
kv_status kv_slabs_open(struct kv_slabs *slabs, kv_client *client, uint64_t bytes,
                        struct kv_deadline deadline);
kv_status kv_slabs_close(struct kv_slabs *slabs, kv_status status);

/* Turns count up for ever, and go round the slabs. */
static inline char *kv_slab_of_turn(const struct kv_slabs *slabs, uint64_t turn)
{
    return slabs->at + turn % KV_SLABS * slabs->bytes;
}

/* For one request to a rank. */
static inline struct kv_deadline kv_slabs_next_deadline(const struct kv_slabs *slabs)
{
    return kv_deadline_within(slabs->deadline, KV_DEFAULT_TIMEOUT);
}

/* An empty request to write into; or NULL if the rank cannot reach the slabs, and needs a stream. */
kv_status kv_slabs_reach(struct kv_slabs *slabs, uint32_t rank, struct kv_message **request);

/* Adds the part, which lies in the turn's slab, and sends the request. */
kv_status kv_slabs_ask(struct kv_slabs *slabs, uint32_t rank, enum kv_op op, uint64_t turn,
                       struct kv_part part);

/* Waits for the ranks that have been asked about the turn's slab. Turns must be awaited in their order. */
kv_status kv_slabs_await(struct kv_slabs *slabs, uint64_t turn);

#endif
