/* Fills one receiver's view from all the ranks of a claimed offer. Ranks and file writers both use this. */
#ifndef KV_TRANSFER_FETCH_H
#define KV_TRANSFER_FETCH_H

#include "device/digest.h"
#include "pool/progress.h"
#include "transport/transport.h"

/* Where an offer's data is, and how to get it. */
struct kv_supply {
    struct kv_nonce offer;
    enum kv_transport_id transport;
    bool tcp;
    bool on_gpu;
    bool verify;
    bool needs_rdma;
    bool streaming;
    uint64_t first_token;
    size_t count;
    struct kv_source *sources;
    struct kv_endpoint *endpoints; /* those of the sources, if they came in a message */
};

struct kv_fetch {
    struct kv_peers *peers;
    struct kv_supply supply;
    struct kv_route route; /* `from` is filled in for each source */
    const struct kv_view *target;
    unsigned manner;
    struct kv_deadline deadline;
    uint64_t asker; /* these two as in kv_pull */
    _Atomic uint64_t *bytes_done;
    bool only_compares; /* what the target has already */
};

struct kv_outcome {
    uint64_t bytes;
    uint64_t sum;        /* the receiver's part of the digest, if it verified */
    int64_t nanoseconds; /* that the slowest receiver took */
    char lane[KV_LANE_NAME_BYTES];
    bool has_sought;        /* some receiver has looked for blocks of a prefix */
    bool has_found;         /* and some has found any */
    uint64_t reused_tokens; /* before which none of them has needed a block */
};

void kv_outcome_count(struct kv_outcome *total, uint64_t bytes, uint64_t sum, const char *lane);

/* Adds to the outcome. */
kv_status kv_fetch(const struct kv_fetch *fetch, struct kv_outcome *outcome);

/* follow.c: for an offer that may still be being written. `arrived` may be NULL. */
kv_status kv_fetch_in_steps(const struct kv_fetch *fetch, struct kv_progress *arrived,
                            struct kv_outcome *outcome);

/* Leaves out the sources from which the route's receiver takes nothing. */
void kv_put_supply(struct kv_message *message, const struct kv_supply *supply, struct kv_route route);

/* The supply is to be freed even after a failure. */
kv_status kv_get_supply(struct kv_message *message, const kv_layout *model, struct kv_supply *supply);
void kv_supply_free(struct kv_supply *supply);

void kv_put_outcome(struct kv_message *message, const struct kv_outcome *outcome);
void kv_add_outcome(struct kv_message *message, struct kv_outcome *total);

#endif
