/* A client putting sequences into its pool, part by part. All of them appear at the end, or none. */
#ifndef KV_SERVICE_STOCKING_H
#define KV_SERVICE_STOCKING_H

#include "service/slabs.h"
#include "store/archive/format.h"

/* All zeros is none. */
struct kv_stocking {
    struct kv_slabs slabs;
    bool verifies;
    bool has_reserved;
    uint64_t turn;
    struct kv_outcome outcome;

    const struct kv_filed_seq *seq; /* the present one; borrowed */
    struct kv_nonce origin;
    uint64_t expected_sum; /* over all ranks, in the pool's dtype */
};

/* Within a call. `room` is for the largest part. The stocking is to be closed even after a failure. */
kv_status kv_stocking_open(struct kv_stocking *stocking, kv_client *client, uint64_t room, bool verifies,
                           struct kv_deadline deadline);

/* Commits, unless `status` is a failure: then the pages are back by the time that it is passed through. */
kv_status kv_stocking_close(struct kv_stocking *stocking, kv_status status);

/* Reserves hidden pages. */
kv_status kv_stocking_begin(struct kv_stocking *stocking, const struct kv_filed_seq *seq);

/* Gives a buffer for the next part, which the second call then sends on its way. */
kv_status kv_stocking_buffer(struct kv_stocking *stocking, char **buffer);
kv_status kv_stocking_put(struct kv_stocking *stocking, const struct kv_part *part);

/* Ends the sequence. *sum is that of its digest in the pool, if the stocking verifies. */
kv_status kv_stocking_seal(struct kv_stocking *stocking, uint64_t *sum);

#endif
