/* Gathers a route into a lane's chunks, and scatters them at the other end. */
#include "transport/stream.h"

#include "cpu/kernels.h"
#include "plan/planner.h"

#include <string.h>

/* Between two hosts, a chunk's checksum follows its segments and is chained through them, each hashed while
 * it is in the core's own cache. The chain starts from the chunk's index, and so also catches one that is
 * lost, repeated or out of order. */
static uint64_t chain(uint64_t checksum, const struct kv_segment *segment, const char *bytes)
{
    return kv_cpu_kernels()->checksum(bytes, segment->bytes, checksum);
}

static bool is_between_hosts(const struct kv_stream *stream)
{
    return !stream->depot->device->gpu && !stream->peer_on_gpu && (*stream->lane)->needs_checksums;
}

static bool passes_through_scratch(const struct kv_stream *stream)
{
    return stream->depot->device->gpu && !(*stream->lane)->on_gpu;
}

struct outgoing {
    char *free_space; /* in the lane's slot */
    size_t count;
    struct iovec parts[KV_MOST_CHUNK_PARTS];
};

static void add_part(struct outgoing *outgoing, char *at, size_t bytes)
{
    struct iovec *last = outgoing->count ? &outgoing->parts[outgoing->count - 1] : NULL;
    if (last && (char *)last->iov_base + last->iov_len == at)
        last->iov_len += bytes;
    else
        outgoing->parts[outgoing->count++] = (struct iovec){at, bytes};
}

/* A large segment that lies in the pool in one piece leaves from there. The last part is kept for the slot,
 * where the checksum will be. */
static kv_status locate(const struct kv_stream *stream, const struct kv_segment *segment,
                        struct outgoing *outgoing, struct kv_batch *batch, char **at)
{
    bool may_stay = segment->bytes >= KV_LARGE_RUN && outgoing->count + 2 <= (*stream->lane)->most_parts;
    *at = may_stay ? (char *)kv_plan_find_in_place(stream->view, segment) : NULL;
    if (*at)
        return KV_OK;
    *at = outgoing->free_space;
    outgoing->free_space += segment->bytes;
    KV_TRY(kv_plan_gather(stream->view, segment, *at, &batch->sink));
    return kv_batch_flush(batch);
}

static kv_status gather_chained(const struct kv_stream *stream, const struct kv_chunk *chunk,
                                struct kv_batch *batch, struct outgoing *outgoing)
{
    uint64_t checksum = chunk->index;
    for (const struct kv_segment *segment = chunk->segments; segment < chunk->segments + chunk->count;
         segment++) {
        char *at;
        KV_TRY(locate(stream, segment, outgoing, batch, &at));
        checksum = chain(checksum, segment, at);
        add_part(outgoing, at, segment->bytes);
    }
    add_part(outgoing, memcpy(outgoing->free_space, &checksum, sizeof checksum), sizeof checksum);
    return KV_OK;
}

static kv_status gather_packed(const struct kv_stream *stream, const struct kv_chunk *chunk,
                               struct kv_batch *batch, struct outgoing *outgoing)
{
    char *slot = outgoing->free_space;
    bool checked = (*stream->lane)->needs_checksums;
    add_part(outgoing, slot, kv_chunk_packed_bytes(chunk, checked));
    if (!passes_through_scratch(stream))
        return kv_chunk_pack(batch, stream->view, chunk, (uintptr_t)slot, checked);
    KV_TRY(kv_chunk_pack(batch, stream->view, chunk, batch->scratch, checked));
    return kv_batch_download(batch, slot, batch->scratch, outgoing->parts->iov_len);
}

/* A large chunk is worth waking more threads for. */
static kv_status open_batch(const struct kv_stream *stream, struct kv_batch *batch)
{
    unsigned parallel = (*stream->lane)->slot_units > 1 ? KV_PARALLEL : 0;
    return kv_batch_open(batch, stream->depot->device, stream->manner | parallel, stream->deadline);
}

static kv_status send_chunk(const struct kv_stream *stream, const struct kv_chunk *chunk)
{
    struct kv_lane *lane = *stream->lane;
    struct outgoing outgoing = {.free_space = kv_lane_slot(lane, lane->passed)};
    if (lane->ops->await_slot)
        KV_TRY(lane->ops->await_slot(lane, stream->deadline));

    struct kv_batch batch;
    kv_status status = open_batch(stream, &batch);
    if (!status)
        status =
            (is_between_hosts(stream) ? gather_chained : gather_packed)(stream, chunk, &batch, &outgoing);
    KV_TRY(kv_batch_close(&batch, status));
    return lane->ops->send(lane, outgoing.parts, outgoing.count, stream->deadline);
}

static kv_status scatter_chained(const struct kv_stream *stream, const struct kv_chunk *chunk,
                                 struct kv_batch *batch, char *at)
{
    uint64_t checksum = chunk->index;
    for (size_t i = 0; i < chunk->count; at += chunk->segments[i++].bytes) {
        checksum = chain(checksum, &chunk->segments[i], at);
        KV_TRY(kv_plan_scatter(&chunk->segments[i], at, stream->view, &batch->sink));
        KV_TRY(kv_batch_flush(batch));
    }
    uint64_t carried;
    memcpy(&carried, at, sizeof carried);
    return kv_chunk_check(chunk, checksum, carried);
}

static kv_status scatter_packed(const struct kv_stream *stream, const struct kv_chunk *chunk,
                                struct kv_batch *batch, char *at)
{
    bool checked = (*stream->lane)->needs_checksums;
    if (!passes_through_scratch(stream))
        return kv_chunk_unpack(batch, stream->view, chunk, (uintptr_t)at, checked);
    KV_TRY(kv_batch_upload(batch, batch->scratch, at, kv_chunk_packed_bytes(chunk, checked)));
    return kv_chunk_unpack(batch, stream->view, chunk, batch->scratch, checked);
}

struct scattering {
    struct kv_consumer consumer;
    const struct kv_stream *stream;
    const struct kv_chunk *chunk;
};

static kv_status scatter(struct kv_consumer *consumer, char *at)
{
    const struct scattering *scattering = KV_CONTAINER(consumer, struct scattering, consumer);
    const struct kv_stream *stream = scattering->stream;
    struct kv_batch batch;
    kv_status status = open_batch(stream, &batch);
    if (!status)
        status = (is_between_hosts(stream) ? scatter_chained : scatter_packed)(stream, scattering->chunk,
                                                                               &batch, at);
    return kv_batch_close(&batch, status);
}

static kv_status receive_chunk(const struct kv_stream *stream, const struct kv_chunk *chunk)
{
    struct scattering scattering = {{scatter}, stream, chunk};
    size_t bytes = is_between_hosts(stream) ? chunk->bytes + sizeof(uint64_t)
                                            : kv_chunk_packed_bytes(chunk, (*stream->lane)->needs_checksums);
    return (*stream->lane)->ops->receive(*stream->lane, bytes, &scattering.consumer, stream->deadline);
}

static void cut_into_chunks(const struct kv_stream *stream, struct kv_chunker *chunker)
{
    kv_chunker_init(chunker, stream->route, (*stream->lane)->slot_units * KV_SMALL_CHUNK,
                    is_between_hosts(stream));
}

/* A lane that posts its receives ahead must post none that would outlast its slots. */
static uint64_t count_chunks(const struct kv_stream *stream)
{
    struct kv_chunker chunker;
    struct kv_chunk chunk;
    cut_into_chunks(stream, &chunker);
    while (kv_chunker_next(&chunker, &chunk))
        continue;
    return chunk.index;
}

static kv_status pass_chunks(const struct kv_stream *stream,
                             kv_status (*step)(const struct kv_stream *, const struct kv_chunk *))
{
    struct kv_lane *lane = *stream->lane;
    struct kv_chunker chunker;
    struct kv_chunk chunk;
    cut_into_chunks(stream, &chunker);
    for (lane->passed = 0; kv_chunker_next(&chunker, &chunk); lane->passed++) {
        KV_TRY(kv_deadline_poll(stream->deadline));
        KV_TRY(step(stream, &chunk));
    }
    return lane->ops->finish ? lane->ops->finish(lane, stream->deadline) : KV_OK;
}

/* Only once the lane is closed can nothing more touch the slots. */
kv_status kv_stream_abandon(struct kv_stream *stream, kv_status status)
{
    (*stream->lane)->channel->broken = true;
    kv_lane_close(stream->lane);
    kv_loan_return(&stream->loan);
    return status;
}

static kv_status run(struct kv_stream *stream,
                     kv_status (*step)(const struct kv_stream *, const struct kv_chunk *))
{
    kv_status status;
    KV_ENTERED(stream->depot->device, status, pass_chunks(stream, step));
    if (status)
        return kv_stream_abandon(stream, status);
    kv_loan_return(&stream->loan);
    return KV_OK;
}

kv_status kv_stream_send(struct kv_stream *stream)
{
    return run(stream, send_chunk);
}

kv_status kv_stream_receive(struct kv_stream *stream)
{
    struct kv_lane *lane = *stream->lane;
    lane->chunks = lane->slot_count > 1 ? count_chunks(stream) : UINT64_MAX;
    return run(stream, receive_chunk);
}

static kv_status borrow_slots(struct kv_stream *stream, uint32_t units)
{
    struct kv_lane *lane = *stream->lane;
    struct kv_depot *depot = stream->depot;
    lane->slot_units = units;
    lane->slot_count = (uint32_t)kv_min(lane->most_slots, depot->units / units);
    stream->loan.units = lane->slot_count * units;
    KV_TRY(kv_depot_prepare(depot, lane->on_gpu));
    KV_TRY(kv_depot_lend(depot, &stream->loan, stream->deadline));
    lane->slots = depot->memory[lane->on_gpu].at + stream->loan.first * KV_STAGING_UNIT;
    return KV_OK;
}

kv_status kv_stream_equip(struct kv_stream *stream, uint32_t most_units)
{
    uint64_t units = kv_min(kv_min(most_units, (*stream->lane)->most_units), stream->depot->units);
    return borrow_slots(stream, (uint32_t)kv_max(units, 1));
}

void kv_stream_put_slots(const struct kv_stream *stream, struct kv_message *message)
{
    kv_put(message, (*stream->lane)->slot_units);
    kv_put(message, (*stream->lane)->slot_count);
    kv_put(message, stream->loan.first);
}

static kv_status match_slots(struct kv_stream *stream, struct kv_message *message)
{
    struct kv_lane *lane = *stream->lane;
    lane->slot_units = kv_get_at_most(message, (uint32_t)kv_min(lane->most_units, stream->depot->units));
    lane->slot_count = kv_get_at_most(message, UINT16_MAX);
    uint64_t first = kv_get_at_most(message, UINT32_MAX);
    uint64_t units = (uint64_t)lane->slot_units * lane->slot_count;
    if (!units || (lane->senders.at && (first + units) * KV_STAGING_UNIT > lane->senders.bytes))
        return kv_fail(KV_DAMAGED, "the sender's slots do not fit");
    if (!lane->senders.at)
        return borrow_slots(stream, lane->slot_units);
    lane->slots = lane->senders.at + first * KV_STAGING_UNIT;
    return KV_OK;
}

kv_status kv_stream_match_slots(struct kv_stream *stream, struct kv_message *message)
{
    kv_status status = match_slots(stream, message);
    return status ? kv_stream_abandon(stream, status) : KV_OK;
}
