/* Rank 0 putting requests to all ranks of its pool. A round has a connection to each rank to itself, and a
 * rank aborts what it has staged when that connection closes; so no failure can leave pages reserved. */
#ifndef KV_TRANSFER_ROUND_H
#define KV_TRANSFER_ROUND_H

#include "transfer/node.h"

struct kv_round {
    struct kv_node *node;
    struct kv_deadline deadline;
    uint32_t size;
    struct kv_link **links; /* NULL for rank 0 */
    struct kv_session own;
};

/* The round is to be closed even after a failure. */
kv_status kv_round_open(struct kv_round *round, struct kv_node *node, struct kv_deadline deadline);

/* Aborts what is staged and not committed. Keeps the thread's sentence, and passes `status` through. */
kv_status kv_round_close(struct kv_round *round, kv_status status);

/* Empties the request for one rank, for the caller to write. */
struct kv_message *kv_round_request(struct kv_round *round, uint32_t rank);

/* Gives every rank the request that was written for rank 0. */
void kv_round_share_request(struct kv_round *round);

/* All ranks work at once. Waits for all of them, and returns the first failure. */
kv_status kv_round_run(struct kv_round *round, enum kv_op op);

kv_status kv_round_run_here(struct kv_round *round, enum kv_op op);
kv_status kv_round_run_elsewhere(struct kv_round *round, enum kv_op op);

/* The others are asked only after rank 0 has succeeded. */
kv_status kv_round_lead(struct kv_round *round, enum kv_op op);

struct kv_message *kv_round_reply(struct kv_round *round, uint32_t rank);

/* Waits no longer than the round may last. */
kv_status kv_round_lock(const struct kv_round *round, pthread_mutex_t *lock);

/* Commits on every rank, unless `veto`, which is asked in the order of commits and may be NULL, fails. */
kv_status kv_round_commit(struct kv_round *round, kv_status (*veto)(void *context), void *context);

#endif
