/* Rank 0 finding a sequence by its id. Under attention DP, only the ranks of one group know of it. */
#ifndef KV_TRANSFER_LOCATE_H
#define KV_TRANSFER_LOCATE_H

#include "transfer/round.h"

/* As the first rank of its group has it. The token ids last until the round's next request. */
struct kv_located {
    struct kv_nonce origin;
    uint64_t serial;
    uint64_t revision;
    bool is_paused;
    struct kv_shape shape;
};

struct kv_wanted {
    const char *id;
    uint32_t dp_rank;    /* or KV_ANY_DP_RANK, if only one group has the id */
    bool unpublished;    /* also finds one that an engine is still writing */
    uint64_t generation; /* 0 for any */
};

#define KV_PUBLISHED(id) ((struct kv_wanted){id, KV_ANY_DP_RANK, false, 0})

kv_status kv_locate(struct kv_round *round, struct kv_wanted wanted, struct kv_located *located);

/* KV_NOT_FOUND unless a sequence of that origin has the generation, or that is 0. */
kv_status kv_generation_check(const char *id, struct kv_nonce origin, uint64_t generation);

/* What tells the ranks exactly which sequence is meant, and not a later one of the same id. */
void kv_put_name(struct kv_message *request, const char *id, const struct kv_located *located);

/* Both leave their result NULL on a rank of another group that does not know of it. The first takes the
 * sequence as it is now; but given a place for its `revision`, like the second only as rank 0 has seen it. */
kv_status kv_find_named(struct kv_session *session, uint64_t *revision, struct kv_sequence **sequence);
kv_status kv_snapshot_named(struct kv_session *session, bool streaming, struct kv_sequence **snapshot);

kv_handler kv_handle_locate;

#endif
