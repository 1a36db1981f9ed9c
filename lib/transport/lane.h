/* A lane carries streams of chunks in one direction, through slots that each stream borrows from a depot.
 * Whatever a peer sends lands only there, so nothing that arrives late can touch a page. */
#ifndef KV_TRANSPORT_LANE_H
#define KV_TRANSPORT_LANE_H

#include "transport/chunk.h"
#include "transport/depot.h"
#include "wire/channel.h"

#include <kv/transport.h>
#include <sys/uio.h>

#define KV_LANE_NAME_BYTES 96
#define KV_MOST_CHUNK_PARTS (KV_SEGMENTS_IN_A_CHUNK + 1)

enum kv_lane_kind {
    KV_CHANNEL_LANE,
    KV_RING_LANE,
    KV_UCX_LANE,
    KV_CUSTOM_LANE,
    KV_SOCKET_LANE,
    KV_LANE_KINDS
};

struct kv_lane;

/* Takes a chunk from wherever the lane has it, and only during the call. */
struct kv_consumer {
    kv_status (*consume)(struct kv_consumer *consumer, char *chunk);
};

struct kv_lane_ops {
    /* Waits until the current slot is free. NULL if sending leaves it so. */
    kv_status (*await_slot)(struct kv_lane *lane, struct kv_deadline deadline);

    /* Sends a chunk whose parts lie in the current slot, or stay as they are until `finish`. */
    kv_status (*send)(struct kv_lane *lane, const struct iovec *parts, size_t count,
                      struct kv_deadline deadline);

    /* Waits for the next chunk, and hands it to the consumer. */
    kv_status (*receive)(struct kv_lane *lane, size_t bytes, struct kv_consumer *consumer,
                         struct kv_deadline deadline);

    /* Both ends call this after the last chunk, and the lane then touches its slots no more. May be NULL. */
    kv_status (*finish)(struct kv_lane *lane, struct kv_deadline deadline);

    void (*close)(struct kv_lane *lane);
};

struct kv_lane {
    const struct kv_lane_ops *ops;
    struct kv_channel *channel; /* to the same peer; it outlives the lane */
    char name[KV_LANE_NAME_BYTES];
    size_t most_parts; /* of a chunk; 1 if it can send only from its slots */
    uint32_t most_slots;
    uint32_t most_units; /* of a slot */
    bool needs_checksums;
    bool on_gpu; /* its slots are; otherwise they are in host memory, pinned if the device is a GPU */
    struct kv_staging senders; /* the sender's depot, where the receiver reads the sender's own slots */

    /* Of the current stream. */
    char *slots;
    uint32_t slot_count;
    uint32_t slot_units;
    uint64_t chunks;
    uint64_t passed; /* the chunks before the current one */
};

static inline char *kv_lane_slot(const struct kv_lane *lane, uint64_t chunk)
{
    return lane->slots + chunk % lane->slot_count * lane->slot_units * KV_STAGING_UNIT;
}

/* For a byte stream, whose own buffers do the pipelining, so that one small slot is enough. */
struct kv_lane kv_plain_lane(const struct kv_lane_ops *ops, struct kv_channel *channel, const char *name);

/* Lanes through the channel itself, and through its socket. They do nothing if *lane is set. */
kv_status kv_channel_lane_open(struct kv_channel *channel, struct kv_lane **lane);
kv_status kv_socket_lane_open(struct kv_channel *channel, bool receives, struct kv_lane **lane);

/* The receiving end of each of these sends a request, which the sending end handles. */

/* Through the sender's depot, whose file descriptor goes with the reply. */
kv_status kv_ring_lane_connect(struct kv_device *device, struct kv_channel *channel,
                               struct kv_deadline deadline, struct kv_lane **lane);
kv_status kv_ring_lane_accept(struct kv_depot *depot, struct kv_channel *channel, struct kv_message *reply,
                              struct kv_lane **lane);

kv_status kv_custom_lane_connect(const kv_custom_transport *transport, struct kv_channel *channel,
                                 struct kv_deadline deadline, struct kv_lane **lane);
kv_status kv_custom_lane_accept(const kv_custom_transport *transport, struct kv_channel *channel,
                                struct kv_message *request, struct kv_message *reply, struct kv_lane **lane);

/* Accepts none, and leaves none. */
void kv_lane_close(struct kv_lane **lane);
void kv_lanes_close(struct kv_lane *lanes[KV_LANE_KINDS]);

/* Ends the opening of a lane, and passes `status` through. */
kv_status kv_lane_keep_or_close(kv_status status, struct kv_lane *opened, struct kv_lane **lane);

#endif
