/* Memory on both sides, and copies that go on the engine's stream. */
#include "device/batch.h"
#include "step/buffers.h"

#include <string.h>
#include <sys/mman.h>

#define LARGEST_COPY (256 * KV_MIB)

/* For the outbox, and for an engine that is several passes ahead of its stream. */
#define SPARE_MOMENTS 32

static kv_status create_on_gpu(struct kv_arena *arena, struct kv_device *device)
{
    struct kv_batch batch;
    KV_TRY(device->ops->allocate_buffer(device, arena->bytes, &arena->device));
    kv_status status = kv_batch_open(&batch, device, 0, kv_deadline_in(KV_ENGINE_PATIENCE, -1));
    return kv_batch_close(&batch, status ? status : kv_batch_clear(&batch, arena->device, arena->bytes));
}

kv_status kv_arena_create(struct kv_arena *arena, struct kv_device *device, unsigned sides)
{
    if (arena->bytes == 0)
        return KV_OK;
    arena->bytes = kv_round_up(arena->bytes, 64 * KV_KIB);
    if (sides & KV_ON_HOST || !device->gpu) {
        void *host = mmap(NULL, arena->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (host == MAP_FAILED)
            return kv_fail_errno("cannot allocate %s for buffers", kv_size_text(arena->bytes).text);
        arena->host = host;
    }
    if (sides & KV_PINNED)
        KV_TRY(device->ops->pin(device, arena->host, arena->bytes, true, &arena->host_on_device));
    if (!device->gpu)
        arena->device = (uintptr_t)arena->host;
    return device->gpu && sides & KV_ON_DEVICE ? create_on_gpu(arena, device) : KV_OK;
}

void kv_arena_destroy(struct kv_arena *arena, struct kv_device *device)
{
    if (device->gpu && arena->device)
        device->ops->release_buffer(device, arena->device);
    if (arena->host_on_device)
        device->ops->unpin(device, arena->host);
    if (arena->host)
        munmap(arena->host, arena->bytes);
}

static kv_status reserve(struct kv_buffers *buffers, uint64_t bytes, void *stream, uint64_t *offset)
{
    struct kv_outbox *outbox = &buffers->outbox;
    unsigned next = (outbox->part + 1) % KV_OUTBOX_PARTS;
    if (!buffers->pool->device.gpu) {
        outbox->used = 0;
    } else if (outbox->used == 0) {
        KV_TRY(kv_timeline_stock(buffers->pool, stream, SPARE_MOMENTS));
    } else if (outbox->used + bytes > outbox->part_bytes) {
        KV_TRY(kv_timeline_note(buffers->pool, stream, &outbox->read_by[outbox->part]));
        KV_TRY(
            kv_timeline_await(buffers->pool, outbox->read_by[next], kv_deadline_in(KV_ENGINE_PATIENCE, -1)));
        outbox->part = next;
        outbox->used = 0;
    }
    *offset = outbox->part * outbox->part_bytes + outbox->used;
    outbox->used += kv_round_up(bytes, KV_LINE_BYTES);
    return KV_OK;
}

kv_status kv_moves_begin(struct kv_buffers *buffers, uint64_t most, void *stream, struct kv_moves *moves)
{
    const struct kv_arena *memory = &buffers->outbox.memory;
    uint64_t offset;
    KV_TRY(reserve(buffers, 2 * most * sizeof(int64_t), stream, &offset));
    moves->count = 0;
    for (int side = 0; side < 2; side++, offset += most * sizeof(int64_t)) {
        moves->places[side] = (int64_t *)(void *)(memory->host + offset);
        moves->on_device[side] = memory->host_on_device + offset;
    }
    return KV_OK;
}

static struct kv_placing of_rows(uintptr_t from, uintptr_t to, uint64_t dim, kv_dtype dtype, uint64_t count)
{
    struct kv_placing placing = {.strand.box = {.count = {1, 1, 1, 1, 1}, (uint32_t)dim, dtype, dtype},
                                 .count = (uint32_t)count};
    for (int side = 0; side < 2; side++) {
        placing.strand.box.end[side].at = side ? to : from;
        placing.strand.box.end[side].stride[KV_AXIS_TOKEN] = (int64_t)(dim * kv_dtype_bytes(dtype));
    }
    return placing;
}

kv_status kv_moves_of_rows(struct kv_buffers *buffers, const struct kv_moves *moves, uintptr_t from,
                           uintptr_t to, uint64_t dim, kv_dtype dtype, void *stream)
{
    struct kv_placing placing = of_rows(from, to, dim, dtype, moves->count);
    memcpy(placing.places, moves->on_device, sizeof placing.places);
    return kv_device_place(&buffers->pool->device, stream, &placing);
}

kv_status kv_stream_copy(struct kv_device *device, uintptr_t from, uintptr_t to, uint64_t bytes, void *stream)
{
    for (uint64_t done = 0; done < bytes; done += LARGEST_COPY) {
        struct kv_placing placing =
            of_rows(from + done, to + done, kv_min(bytes - done, LARGEST_COPY) / 2, KV_F16, 1);
        KV_TRY(kv_device_place(device, stream, &placing));
    }
    return KV_OK;
}

/* The lines from a word of the bitmap on, as many as an outbox's part holds. Returns the word after them. */
static uint64_t count_stale(const struct kv_buffers *buffers, uint64_t word, uint64_t words, uint64_t *lines)
{
    uint64_t most = buffers->outbox.part_bytes / (KV_LINE_BYTES + sizeof(int64_t));
    for (*lines = 0; word < words && *lines + 64 <= most; word++)
        *lines += buffers->stale[word] ? (uint64_t)__builtin_popcountll(buffers->stale[word]) : 0;
    return word;
}

static kv_status upload_lines(struct kv_buffers *buffers, struct kv_range words, uint64_t lines, void *stream)
{
    const struct kv_arena *memory = &buffers->outbox.memory;
    uint64_t offset;
    KV_TRY(reserve(buffers, lines * (KV_LINE_BYTES + sizeof(int64_t)), stream, &offset));
    char *copy = memory->host + offset;
    int64_t *place = (int64_t *)(void *)(copy + lines * KV_LINE_BYTES);
    for (uint64_t word = words.first; word < words.end; word++)
        for (uint64_t bits = buffers->stale[word]; bits; bits &= bits - 1, place++, copy += KV_LINE_BYTES) {
            *place = (int64_t)(64 * word) + __builtin_ctzll(bits);
            memcpy(copy, buffers->inputs.host + *place * KV_LINE_BYTES, KV_LINE_BYTES);
        }

    struct kv_placing placing =
        of_rows(memory->host_on_device + offset, buffers->inputs.device, KV_LINE_BYTES / 4, KV_F32, lines);
    placing.places[1] = memory->host_on_device + offset + lines * KV_LINE_BYTES;
    KV_TRY(kv_device_place(&buffers->pool->device, stream, &placing));
    memset(buffers->stale + words.first, 0, kv_range_length(words) * sizeof *buffers->stale);
    return KV_OK;
}

kv_status kv_buffers_upload(struct kv_buffers *buffers, void *stream)
{
    uint64_t words = buffers->stale ? kv_divide_up(buffers->inputs.bytes / KV_LINE_BYTES, 64) : 0;
    for (uint64_t word = 0, end, lines; word < words; word = end) {
        end = count_stale(buffers, word, words, &lines);
        if (lines)
            KV_TRY(upload_lines(buffers, (struct kv_range){word, end}, lines, stream));
    }
    return KV_OK;
}
