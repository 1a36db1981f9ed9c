/* y += B * shrunk for a few rows, where reading B is the limit. A strip is PAIR outputs, whose weights and
 * sums never leave the registers. */
#ifndef KV_KERNELS_CPU_LORA_STRIP_H
#define KV_KERNELS_CPU_LORA_STRIP_H

#include "cpu/lora/vector.h"

#define STRIP_RANKS 256 /* at most */

/* Memory gives a core more from several places at once than from one. So a range is cut into streams, which
 * take turns at a strip each, while the next strips of all of them are prefetched side by side. */
#define STREAMS 4
#define STREAM_STEP (PAIR * COLUMN_BYTES / STREAMS) /* bytes of each, for a column of a strip */

/* A copy of what the strips need, so that the compiler knows that a store to y leaves it as it is. */
struct strips {
    const char *b;
    size_t ranks;
    size_t stream_length; /* in outputs */
    kv_dtype y_dtype;
    char *y[EXPAND_HEIGHT];
    float shrunk[STRIP_RANKS * EXPAND_HEIGHT]; /* the rows side by side, for each rank */
};

static bool suits_strips(const struct kv_lora_job *job, const struct kv_lora_group *group)
{
    return group->count <= EXPAND_HEIGHT && group->rank <= STRIP_RANKS &&
           group->rank * kv_dtype_bytes(job->dtype) % COLUMN_BYTES == 0;
}

SPECIALIZED void prefetch_streams(const char *first, size_t gap)
{
    UNROLLED for (size_t line = 0; line < STREAM_STEP; line += KV_CACHE_LINE)
        UNROLLED for (size_t i = 0; i < STREAMS; i++) prefetch_near(first, i * gap + line);
}

/* A sum must wait for the product before it, so the strip's two halves take turns. */
SPECIALIZED void multiply_column(size_t height, kv_dtype dtype, const char *b, size_t stride,
                                 size_t next_half, const float *shrunk, vector *sums)
{
    words columns[2][QUAD];
    size_t ranks_of_word = sizeof(uint32_t) / kv_dtype_bytes(dtype);
    load_columns(b, stride, columns[0]);
    load_columns(b + next_half, stride, columns[1]);
    UNROLLED for (size_t j = 0; j < QUAD * ranks_of_word; j++, shrunk += EXPAND_HEIGHT)
    {
        vector weights[] = {weights_in(dtype, columns[0], j), weights_in(dtype, columns[1], j)};
        UNROLLED for (size_t i = 0; i < 2 * height; i++) sums[i] += weights[i % 2] * splat(shrunk[i / 2]);
    }
}

/* Each row has a pair of sums. `ahead` is where the first stream's prefetches go on. */
SPECIALIZED void multiply_strip(size_t height, kv_dtype dtype, const struct strips *strips, size_t output,
                                const char *ahead, vector *sums)
{
    size_t width = kv_dtype_bytes(dtype);
    size_t stride = strips->ranks * width;
    bool evens_first = loads_evens_first(strips->y_dtype);
    size_t next_lane = evens_first ? 2 * stride : stride;
    size_t next_half = evens_first ? stride : LANES * stride;
    const char *b = strips->b + output * stride;
    const float *shrunk = strips->shrunk;
    for (const char *end = b + stride; b != end; b += COLUMN_BYTES, ahead += STREAM_STEP) {
        prefetch_streams(ahead, strips->stream_length * stride);
        multiply_column(height, dtype, b, next_lane, next_half, shrunk, sums);
        shrunk += COLUMN_BYTES / width * EXPAND_HEIGHT;
    }
}

SPECIALIZED void add_strip(kv_dtype y_dtype, size_t height, const struct strips *strips, size_t output,
                           const vector *sums)
{
    size_t width = kv_dtype_bytes(y_dtype);
    UNROLLED for (size_t i = 0; i < height; i++)
    {
        char *y = strips->y[i] + output * width;
        UNROLLED for (size_t line = 0; line < PAIR * width; line += KV_CACHE_LINE)
            prefetch_near(y, 2 * PAIR * width + line);
        add_to_pair(y_dtype, &sums[2 * i], y);
    }
}

SPECIALIZED void walk_streams(size_t height, kv_dtype dtype, const struct strips *strips,
                              struct kv_range outputs)
{
    size_t stride = strips->ranks * kv_dtype_bytes(dtype);
    for (size_t first = outputs.first; first < outputs.first + strips->stream_length; first += PAIR) {
        const char *ahead = strips->b + (first + PAIR) * stride;
        for (size_t output = first; output < outputs.end; output += strips->stream_length) {
            vector sums[2 * EXPAND_HEIGHT];
            UNROLLED for (size_t i = 0; i < 2 * height; i++) sums[i] = splat(0);
            multiply_strip(height, dtype, strips, output, ahead, sums);
            FOR_DTYPE(add_strip, strips->y_dtype, height, strips, output, sums);
            ahead += PAIR * stride / STREAMS;
        }
    }
}

SPECIALIZED void walk_streams_of(kv_dtype dtype, size_t height, const struct strips *strips,
                                 struct kv_range outputs)
{
    // NOLINTNEXTLINE(bugprone-branch-clone): the branches for heights beyond the most are dead
    FOR_HEIGHT(walk_streams, height, EXPAND_HEIGHT, dtype, strips, outputs);
}

/* The range is made of whole strips. */
static void expand_in_strips(const struct kv_lora_job *job, const struct kv_lora_group *group,
                             struct kv_range outputs)
{
    struct strips strips;
    strips.b = group->b;
    strips.ranks = group->rank;
    strips.stream_length = kv_round_up(kv_range_length(outputs), STREAMS * PAIR) / STREAMS;
    strips.y_dtype = job->y_dtype;
    for (size_t i = 0; i < EXPAND_HEIGHT; i++) {
        size_t row = kv_min(i, group->count - 1);
        strips.y[i] = group->rows[row].y;
        for (size_t rank = 0; rank < group->rank; rank++)
            strips.shrunk[rank * EXPAND_HEIGHT + i] =
                group->shrunk[row * kv_shrunk_stride(group->rank) + rank];
    }
    FOR_DTYPE(walk_streams_of, job->dtype, group->count, &strips, outputs);
}

#endif
