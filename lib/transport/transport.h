/* A transport brings one rank's part of an offer within reach of the receiver's device. */
#ifndef KV_TRANSPORT_TRANSPORT_H
#define KV_TRANSPORT_TRANSPORT_H

#include "transport/peers.h"

/* In the order in which "auto" prefers them. */
enum kv_transport_id { KV_CUDA_IPC, KV_SHM, KV_CUSTOM, KV_UCX, KV_TCP, KV_TLS, KV_NCCL, KV_TRANSPORTS };

#define KV_ALL_TRANSPORTS ((1U << KV_TRANSPORTS) - 1)
#define KV_LOCAL_TRANSPORTS (1U << KV_CUDA_IPC | 1U << KV_SHM)
#define KV_GPU_TRANSPORTS (1U << KV_CUDA_IPC | 1U << KV_NCCL)

/* NCCL could deadlock with an engine's own collectives, so it is used only when it is asked for by name. */
#define KV_AUTO_TRANSPORTS (KV_ALL_TRANSPORTS & ~(1U << KV_NCCL))

/* A rank of the sending pool, and the pages that it has pinned. */
struct kv_source {
    struct kv_peer peer;
    struct kv_share share;
    const uint32_t *pages;
    size_t page_count;
};

struct kv_pull {
    struct kv_peers *peers;
    const struct kv_source *source;
    bool tcp; /* how the source is reached */
    bool from_gpu;
    struct kv_nonce offer;
    struct kv_route route;
    const struct kv_view *target;
    unsigned manner;
    struct kv_deadline deadline;
    bool needs_rdma;
    uint64_t asker;                /* tells this receiver from others */
    _Atomic uint64_t *bytes_done;  /* in the target's dtype; may be NULL */
    char lane[KV_LANE_NAME_BYTES]; /* the result: what carried the data */
};

struct kv_transport {
    const char *name;
    const char *needs; /* for a message */

    /* When this returns, with or without success, nothing will write to the target any more. */
    kv_status (*pull)(struct kv_pull *pull);
};

extern const struct kv_transport kv_transports[KV_TRANSPORTS];

static inline bool kv_transport_is_local(enum kv_transport_id id)
{
    return KV_LOCAL_TRANSPORTS & 1U << id;
}

/* Turns a comma-separated list into a set of 1 << id. NULL and "auto" stand for `automatic`. */
kv_status kv_transports_parse(const char *list, unsigned automatic, unsigned *set);

/* Fails, saying what the transports need. */
kv_status kv_transports_refuse(unsigned set, const char *pool, const char *verb);

json_t *kv_transports_to_json(unsigned set);
unsigned kv_transports_from_json(const json_t *names);

#endif
