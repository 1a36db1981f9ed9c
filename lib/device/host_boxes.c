#include "device/host_boxes.h"

#include "device/nest.h"
#include "formats.h"
#include "layout/layout.h"

#define QUEUED_RUNS 512
#define CONVERTED_PIECES 32
#define CONVERTED_AT_ONCE 2048 /* values; few enough to stay in the first-level cache */
#define CACHE_LINE 64

/* A place in a nest. */
struct cursor {
    uintptr_t at[KV_ENDS];
    uint64_t index[KV_AXES];
};

/* Runs wait here so that the kernel can prefetch across the ends of boxes. */
struct queue {
    const struct kv_cpu_kernels *kernels;
    bool streaming;
    size_t count;
    struct kv_run runs[QUEUED_RUNS];
};

static struct cursor start_of(const struct kv_box *box)
{
    struct cursor cursor = {0};
    for (int end = 0; end < KV_ENDS; end++)
        cursor.at[end] = box->end[end].at;
    return cursor;
}

/* Steps the loops from `level` outward. False once they have all finished. */
static inline bool advance(const struct kv_nest *nest, unsigned level, struct cursor *cursor)
{
    for (; level < nest->depth; level++) {
        const struct kv_loop *loop = &nest->loops[level];
        bool wraps = ++cursor->index[level] == loop->count;
        int64_t steps = wraps ? 1 - (int64_t)loop->count : 1;
        for (int end = 0; end < KV_ENDS; end++)
            cursor->at[end] += (uintptr_t)(steps * loop->stride[end]);
        if (!wraps)
            return true;
        cursor->index[level] = 0;
    }
    return false;
}

static void drain(struct queue *queue)
{
    queue->kernels->copy(queue->runs, queue->count, queue->streaming);
    queue->count = 0;
}

static void copy_box(struct queue *queue, const struct kv_box *box, const struct kv_nest *nest)
{
    const struct kv_loop inner = nest->loops[0];
    size_t bytes = nest->run * kv_dtype_bytes(box->from);
    struct cursor cursor = start_of(box);
    do {
        uintptr_t from = cursor.at[KV_SOURCE];
        uintptr_t to = cursor.at[KV_TARGET];
        for (uint64_t i = 0; i < inner.count; i++) {
            queue->runs[queue->count++] = (struct kv_run){(const char *)from, (char *)to, bytes};
            if (queue->count == QUEUED_RUNS)
                drain(queue);
            from += (uintptr_t)inner.stride[KV_SOURCE];
            to += (uintptr_t)inner.stride[KV_TARGET];
        }
    } while (advance(nest, 1, &cursor));
}

/* Values on their way from one dtype to another. */
struct conversion {
    _Alignas(CACHE_LINE) float wide[KV_MAX_DIM];
    _Alignas(CACHE_LINE) char narrow[KV_MAX_DIM * sizeof(float)];
    uintptr_t at[CONVERTED_PIECES][KV_ENDS];
    size_t values[CONVERTED_PIECES];
    size_t pieces;
    size_t total;
};

static float scale_at(uintptr_t address)
{
    float scale = 1;
    if (address)
        memcpy(&scale, (const void *)address, sizeof scale);
    return scale;
}

/* Chooses a row's scale, or else fits the row to the one that it has. */
static void settle_scale(const struct kv_cpu_kernels *kernels, const struct kv_box *box, float *row,
                         size_t count, uintptr_t scale_address)
{
    if (!box->keeps_scales) {
        float scale = kv_scale_for(box->to, kernels->peak(row, count));
        memcpy((void *)scale_address, &scale, sizeof scale);
        return;
    }
    float limit = kv_largest_code(box->to) * fabsf(scale_at(scale_address));
    bool fits = kernels->largest(KV_F32, (const char *)row, count) <= limit;
    for (size_t i = 0; !fits && i < count; i++)
        row[i] = kv_saturate(row[i], limit);
}

/* Each step goes over all the pieces before the next begins. Their work is independent, so the processor
 * overlaps it, where one row's steps would each wait for the last. */
static void convert_pieces(const struct queue *queue, const struct kv_box *box, struct conversion *work)
{
    const struct kv_cpu_kernels *kernels = queue->kernels;
    size_t width = kv_dtype_bytes(box->to);
    float *wide = work->wide;
    for (size_t i = 0; i < work->pieces; wide += work->values[i++])
        kernels->widen(box->from, (const char *)work->at[i][KV_SOURCE], wide, work->values[i],
                       scale_at(work->at[i][KV_SOURCE_SCALE]));

    wide = work->wide;
    for (size_t i = 0; i < work->pieces && box->end[KV_TARGET_SCALE].at; wide += work->values[i++])
        settle_scale(kernels, box, wide, work->values[i], work->at[i][KV_TARGET_SCALE]);

    struct kv_run results[CONVERTED_PIECES];
    char *result = box->to == KV_F32 ? (char *)work->wide : work->narrow;
    wide = work->wide;
    for (size_t i = 0; i < work->pieces; result += results[i].bytes, wide += work->values[i++]) {
        if (box->to != KV_F32)
            kernels->narrow(box->to, wide, result, work->values[i], scale_at(work->at[i][KV_TARGET_SCALE]));
        results[i] = (struct kv_run){result, (char *)work->at[i][KV_TARGET], work->values[i] * width};
    }
    kernels->copy(results, work->pieces, queue->streaming);
    work->pieces = work->total = 0;
}

/* A run that needs scales is one row, and stays one piece. */
static void convert_run(const struct queue *queue, const struct kv_box *box, struct cursor cursor,
                        uint64_t run, struct conversion *work)
{
    size_t step = run > box->dim ? CONVERTED_AT_ONCE : run;
    for (uint64_t done = 0; done < run; done += step) {
        size_t values = kv_min(step, run - done);
        if (work->pieces == CONVERTED_PIECES || (work->pieces && work->total + values > CONVERTED_AT_ONCE))
            convert_pieces(queue, box, work);
        memcpy(work->at[work->pieces], cursor.at, sizeof cursor.at);
        work->values[work->pieces++] = values;
        work->total += values;
        cursor.at[KV_SOURCE] += step * kv_dtype_bytes(box->from);
        cursor.at[KV_TARGET] += step * kv_dtype_bytes(box->to);
    }
}

static void copy_row(struct queue *queue, const struct cursor *cursor, size_t bytes)
{
    struct kv_run row = {(const char *)cursor->at[KV_SOURCE], (char *)cursor->at[KV_TARGET], bytes};
    struct kv_run *last = queue->count ? &queue->runs[queue->count - 1] : NULL;
    if (last && last->from + last->bytes == row.from && last->to + last->bytes == row.to)
        last->bytes += bytes;
    else
        queue->runs[queue->count++] = row;
    if (queue->count == QUEUED_RUNS)
        drain(queue);
}

/* A row that has the target's dtype and scale already keeps its bits. */
static void convert_box(struct queue *queue, const struct kv_box *box, const struct kv_nest *nest)
{
    struct conversion work;
    work.pieces = work.total = 0;
    struct cursor cursor = start_of(box);
    do
        if (box->from == box->to &&
            scale_at(cursor.at[KV_SOURCE_SCALE]) == scale_at(cursor.at[KV_TARGET_SCALE]))
            copy_row(queue, &cursor, nest->run);
        else
            convert_run(queue, box, cursor, nest->run, &work);
    while (advance(nest, 0, &cursor));
    convert_pieces(queue, box, &work);
}

void kv_host_execute(const struct kv_cpu_kernels *kernels, const struct kv_box *boxes, size_t count,
                     bool streaming)
{
    struct queue queue;
    queue.kernels = kernels;
    queue.streaming = streaming;
    queue.count = 0;

    for (const struct kv_box *box = boxes; box < boxes + count; box++) {
        struct kv_nest nest;
        kv_nest_of(box, false, &nest);
        if (kv_box_converts(box))
            convert_box(&queue, box, &nest);
        else
            copy_box(&queue, box, &nest);
    }
    drain(&queue);
    if (streaming)
        kernels->fence();
}
