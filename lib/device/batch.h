/* A batch is one thread's work on a device. It is also a sink that passes boxes on whenever it has enough of
 * them, so that a plan of any length takes fixed memory. Steps take effect in order, but perhaps only later;
 * boxes with no other step between them may run in any order.
 *
 * A GPU has few queues, and an open batch holds one. So its owner waits for nothing else until it is closed.
 */
#ifndef KV_DEVICE_BATCH_H
#define KV_DEVICE_BATCH_H

#include "device/device.h"
#include "plan/planner.h"

#define KV_BATCH_BOXES 256
#define KV_SCRATCH_BYTES (4 * KV_MIB + 64)

/* How boxes are to be executed on the host. */
enum {
    KV_STREAMING = 1, /* nothing will read the target soon, so it should not fill the cache */
    KV_PARALLEL = 2,  /* on all of the device's threads, not only the caller's */
};

struct kv_batch {
    struct kv_sink sink;
    struct kv_device *device;
    unsigned manner;
    struct kv_deadline deadline;

    struct kv_queue *queue;
    struct kv_visit visit;
    uintptr_t scratch; /* KV_SCRATCH_BYTES of a GPU's memory; 0 on the host */
    uintptr_t tally;   /* room for one word in the device's memory */
    uint64_t host_tally;

    size_t count;
    struct kv_box boxes[KV_BATCH_BOXES];
};

/* The batch is to be closed even after a failure. */
kv_status kv_batch_open(struct kv_batch *batch, struct kv_device *device, unsigned manner,
                        struct kv_deadline deadline);

/* Flushes, unless `status` is a failure, which it passes through. Either way, the device then touches nothing
 * more on the batch's behalf. */
kv_status kv_batch_close(struct kv_batch *batch, kv_status status);

/* Returns once other threads, processes and devices can see the results of all steps so far. */
kv_status kv_batch_flush(struct kv_batch *batch);

kv_status kv_batch_clear(struct kv_batch *batch, uintptr_t at, uint64_t bytes);

/* Adds each row's XXH64 to the word at `total`. */
kv_status kv_batch_hash(struct kv_batch *batch, struct kv_hashed_rows rows, uintptr_t total);

/* Flushes too. */
kv_status kv_batch_read_word(struct kv_batch *batch, uintptr_t at, uint64_t *word);

/* Only for a GPU. The host's side must stay as it is until a flush, and should be pinned. */
kv_status kv_batch_upload(struct kv_batch *batch, uintptr_t to, const void *from, uint64_t bytes);
kv_status kv_batch_download(struct kv_batch *batch, void *to, uintptr_t from, uint64_t bytes);

/* Takes the route's values from one view to the other in a batch of their own. The device reaches both. */
kv_status kv_copy_route(struct kv_device *device, const struct kv_route *route, const struct kv_view *source,
                        const struct kv_view *target, unsigned manner, struct kv_deadline deadline);

#endif
