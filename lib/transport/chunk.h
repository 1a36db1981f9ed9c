/* A route cut into chunks: the segments that travel together. The number of chunks follows the bytes,
 * whatever the pages. */
#ifndef KV_TRANSPORT_CHUNK_H
#define KV_TRANSPORT_CHUNK_H

#include "device/batch.h"
#include "layout/capacity.h"
#include "plan/segment.h"

/* Large enough that system calls cost little, and small enough to stay in cache from the gather to the send.
 */
#define KV_SMALL_CHUNK KV_STAGING_DATA

/* Large enough that a GPU's launches cost little beside a fast link. */
#define KV_LARGE_CHUNK (4 * KV_MIB)

#define KV_CHUNK_HEADER 64 /* room for a checksum */
#define KV_SEGMENTS_IN_A_CHUNK 64

struct kv_chunk {
    uint64_t index;
    uint64_t bytes;
    size_t count;
    struct kv_segment segments[KV_SEGMENTS_IN_A_CHUNK];
};

/* It cuts in the narrower of the route's dtypes, so that a conversion happens at the end where it saves the
 * most; but values for fixed scales must not be rounded twice. */
struct kv_chunker {
    struct kv_cutter cutter;
    uint64_t chunk_bytes;
    uint64_t next_index;
};

/* `for_a_core` cuts segments that stay in one core's cache, or can leave from the pool as they are. */
void kv_chunker_init(struct kv_chunker *chunker, const struct kv_route *route, uint64_t chunk_bytes,
                     bool for_a_core);

/* False once the route has ended. */
bool kv_chunker_next(struct kv_chunker *chunker, struct kv_chunk *chunk);

/* The form in which a chunk travels when either end is a GPU: a header if it is `checked`, and then its
 * segments. The checksum is a sum over small pieces, so that many threads can work on it. `at` is in the
 * device's memory. */
uint64_t kv_chunk_packed_bytes(const struct kv_chunk *chunk, bool checked);
kv_status kv_chunk_pack(struct kv_batch *batch, const struct kv_view *view, const struct kv_chunk *chunk,
                        uintptr_t at, bool checked);
kv_status kv_chunk_unpack(struct kv_batch *batch, const struct kv_view *view, const struct kv_chunk *chunk,
                          uintptr_t at, bool checked);

kv_status kv_chunk_check(const struct kv_chunk *chunk, uint64_t computed, uint64_t carried);

#endif
