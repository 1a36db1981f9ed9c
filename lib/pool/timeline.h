/* Orders a pool against the engine's streams. Each call that takes a stream notes a moment in it; moments are
 * numbered from 1 and pass in that order. A host pool has only the moment 0, which has passed. */
#ifndef KV_POOL_TIMELINE_H
#define KV_POOL_TIMELINE_H

#include "base/list.h"
#include "device/device.h"

#include <kv/pool.h>

#define KV_ENGINE_PATIENCE (10 * KV_SECOND) /* for its stream, in a call that has no deadline of its own */

/* Under the pool's lock. */
struct kv_timeline {
    uint64_t latest;
    uint64_t passed;
    struct kv_list pending;
    struct kv_list spare;
};

void kv_timeline_init(struct kv_timeline *timeline);

/* Waits a while for what is pending. */
void kv_timeline_destroy(kv_pool *pool);

/* The caller holds the pool's lock. Frees the pages whose moment has passed. */
kv_status kv_timeline_advance(kv_pool *pool);

/* Likewise. Makes the work that is put on the stream from now on wait for that moment. */
kv_status kv_timeline_follow_locked(kv_pool *pool, void *stream, uint64_t moment);

/* These take the lock themselves. */
kv_status kv_timeline_note(kv_pool *pool, void *stream, uint64_t *moment);
kv_status kv_timeline_await(kv_pool *pool, uint64_t moment, struct kv_deadline deadline);

/* On a GPU: from now on, this many more moments can be pending before a note has to allocate. */
kv_status kv_timeline_stock(kv_pool *pool, void *stream, size_t spares);

/* Waits for the work that is now on the stream. */
kv_status kv_stream_await(kv_pool *pool, void *stream);

/* Makes the attempt with the lock held, and again after KV_FULL while pages are retiring or moving. */
kv_status kv_pool_attempt(kv_pool *pool, kv_status (*attempt)(void *context), void *context,
                          struct kv_deadline deadline);

#endif
