/* A sequence on its way into the pool, from a sender, a file or a fill: reserved on every rank, and then
 * committed on every rank or on none. */
#ifndef KV_TRANSFER_ARRIVAL_H
#define KV_TRANSFER_ARRIVAL_H

#include "transfer/round.h"

struct kv_arrival {
    struct kv_round round;
    struct kv_session *client;
    bool reuses; /* each rank starts from the prefix that it has cached; set before it begins */
    struct kv_nonce origin;
    const struct kv_shape *shape; /* valid until the commit or the seal */

    struct kv_list in_node;
    char id[KV_LABEL_BYTES];
    int64_t started;
    uint64_t pages;
    uint64_t bytes; /* that the ranks will have written */
    const char *_Atomic phase;
};

/* Reserves on rank 0, unless it is to go `into` the engine's sequence. The arrival, which starts as
 * zeros, is to be ended even after a failure. */
kv_status kv_arrival_begin(struct kv_arrival *arrival, struct kv_session *client, const char *id,
                           const struct kv_shape *shape, uint64_t first_token, bool into, const char *phase);

/* Goes on to one more sequence, after the last has been sealed. */
kv_status kv_arrival_continue(struct kv_arrival *arrival, const char *id, const struct kv_shape *shape);

/* Starts one rank's staging request with the fields that all such requests share. */
struct kv_message *kv_arrival_request(struct kv_arrival *arrival, uint32_t rank);

/* Reserves on the other ranks too, for data that comes later. Each replies with its reused tokens. */
kv_status kv_arrival_reserve(struct kv_arrival *arrival);

/* Fails if the arrival was cancelled, or its client has given up. */
kv_status kv_arrival_commit(struct kv_arrival *arrival);

/* Passes `status` through. */
kv_status kv_arrival_end(struct kv_arrival *arrival, kv_status status);

/* Ends the session's import, if it has one. */
kv_status kv_import_end(struct kv_session *session, kv_status status);

/* Cancels the arrivals of an id, or all if it is NULL, and waits for them to end. */
kv_status kv_arrivals_cancel(struct kv_node *node, const char *id, struct kv_deadline deadline,
                             size_t *count);

/* Entries for `pool.transfers`; NULL when memory runs out. */
json_t *kv_arrivals_list(struct kv_node *node);
bool kv_arrivals_are_none(struct kv_node *node);

#endif
