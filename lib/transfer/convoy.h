/* A convoy is an NCCL communicator over all ranks of a sending pool and of ours. Our rank 0 leads it, through
 * a connection to each of them that lasts as long as the convoy does; a rank aborts its end when that closes.
 * One transfer uses a convoy at a time, which is how all ranks come to agree on an order. Thread-safe. */
#ifndef KV_TRANSFER_CONVOY_H
#define KV_TRANSFER_CONVOY_H

#include "transfer/claim.h"
#include "transfer/node.h"

/* Fills a sequence that every rank has reserved. After a failure, the next transfer makes a new convoy. */
kv_status kv_convoy_carry(struct kv_node *node, const struct kv_claim *claim,
                          const struct kv_sequence *reserved, const uint32_t *reused_tokens,
                          struct kv_deadline deadline);

/* Ends all idle convoys, or only those that have lost a rank. */
void kv_convoys_sweep(struct kv_node *node, bool all);

#endif
