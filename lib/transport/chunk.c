#include "transport/chunk.h"

#include "plan/planner.h"

#include <inttypes.h>

#define PIECE_BYTES 1024

_Static_assert(KV_CHUNK_HEADER + KV_LARGE_CHUNK <= KV_SCRATCH_BYTES,
               "a GPU packs a chunk in its scratch memory");

void kv_chunker_init(struct kv_chunker *chunker, const struct kv_route *route, uint64_t chunk_bytes,
                     bool for_a_core)
{
    bool narrows =
        kv_dtype_bytes(route->to.dtype) < kv_dtype_bytes(route->from.dtype) && !route->to.has_fixed_scales;
    kv_cutter_init(&chunker->cutter, route, narrows ? route->to.dtype : route->from.dtype,
                   for_a_core ? KV_SMALLEST_SEGMENT_BUFFER : chunk_bytes);
    chunker->cutter.at_source_pages = for_a_core;
    chunker->chunk_bytes = chunk_bytes;
    chunker->next_index = 0;
}

bool kv_chunker_next(struct kv_chunker *chunker, struct kv_chunk *chunk)
{
    struct kv_cutter *cutter = &chunker->cutter;
    chunk->index = chunker->next_index++;
    chunk->bytes = chunk->count = 0;
    while (chunk->count < KV_SEGMENTS_IN_A_CHUNK &&
           kv_cutter_next(cutter, kv_min(cutter->capacity, chunker->chunk_bytes - chunk->bytes),
                          &chunk->segments[chunk->count]))
        chunk->bytes += chunk->segments[chunk->count++].bytes;
    return chunk->count > 0;
}

static uint64_t header_bytes(bool checked)
{
    return checked ? KV_CHUNK_HEADER : 0;
}

uint64_t kv_chunk_packed_bytes(const struct kv_chunk *chunk, bool checked)
{
    return header_bytes(checked) + chunk->bytes;
}

/* A piece's seed says which piece of which chunk it is, and so also catches one that is lost or out of place.
 */
static kv_status add_checksum(struct kv_batch *batch, const struct kv_chunk *chunk, uintptr_t at,
                              uintptr_t total)
{
    struct kv_hashed_rows pieces = {at + KV_CHUNK_HEADER, chunk->index << 32,
                                    (uint32_t)(chunk->bytes / PIECE_BYTES), PIECE_BYTES};
    struct kv_hashed_rows rest = {pieces.at + pieces.count * (uint64_t)PIECE_BYTES,
                                  pieces.seed + pieces.count, 1, chunk->bytes % PIECE_BYTES};
    KV_TRY(kv_batch_hash(batch, pieces, total));
    return kv_batch_hash(batch, rest, total);
}

kv_status kv_chunk_pack(struct kv_batch *batch, const struct kv_view *view, const struct kv_chunk *chunk,
                        uintptr_t at, bool checked)
{
    if (checked)
        KV_TRY(kv_batch_clear(batch, at, KV_CHUNK_HEADER));
    uintptr_t next = at + header_bytes(checked);
    for (size_t i = 0; i < chunk->count; next += chunk->segments[i++].bytes)
        KV_TRY(kv_plan_gather(view, &chunk->segments[i], (void *)next, &batch->sink));
    return checked ? add_checksum(batch, chunk, at, at) : KV_OK;
}

/* Damaged data may reach the pages, but they are hidden, and the failure takes them back. */
kv_status kv_chunk_unpack(struct kv_batch *batch, const struct kv_view *view, const struct kv_chunk *chunk,
                          uintptr_t at, bool checked)
{
    uintptr_t next = at + header_bytes(checked);
    for (size_t i = 0; i < chunk->count; next += chunk->segments[i++].bytes)
        KV_TRY(kv_plan_scatter(&chunk->segments[i], (void *)next, view, &batch->sink));
    if (!checked)
        return KV_OK;

    uint64_t computed;
    uint64_t carried;
    KV_TRY(kv_batch_clear(batch, batch->tally, sizeof computed));
    KV_TRY(add_checksum(batch, chunk, at, batch->tally));
    KV_TRY(kv_batch_read_word(batch, batch->tally, &computed));
    KV_TRY(kv_batch_read_word(batch, at, &carried));
    return kv_chunk_check(chunk, computed, carried);
}

kv_status kv_chunk_check(const struct kv_chunk *chunk, uint64_t computed, uint64_t carried)
{
    if (computed != carried)
        return kv_fail(KV_DAMAGED, "data was damaged on its way: chunk %" PRIu64 " failed its checksum",
                       chunk->index);
    return KV_OK;
}
