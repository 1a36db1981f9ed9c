/* A * x. A block is a few rows of x, which are widened a chunk at a time, times QUAD rows of A, which are
 * taken as they lie. */
#ifndef KV_KERNELS_CPU_LORA_SHRINK_H
#define KV_KERNELS_CPU_LORA_SHRINK_H

#include "cpu/lora/vector.h"

#define CHUNK 1024 /* values of a row, so that a block's stay in the first level of the cache */
#define SHRINK_HEIGHT (LANES / QUAD)

_Static_assert(KV_LORA_RANK_STEP == QUAD, "a range of ranks is made of whole blocks");

/* Some columns of some rows. It has whole pairs, or else less than one. */
struct chunk {
    size_t column;
    size_t length;
    size_t row;
    size_t height;
};

struct block {
    struct pair x[CHUNK / PAIR][SHRINK_HEIGHT]; /* in the order in which the weights load */
    const char *a[QUAD];
    const char *next_a[QUAD]; /* these two are only prefetched */
    const char *next_x;
    size_t next_x_step;
    size_t pairs;
};

SPECIALIZED struct pair load_in_order(kv_dtype dtype, const char *from, bool evens_first)
{
    if (dtype == KV_BF16 && !evens_first)
        return (struct pair){
            {(vector)(load_halves(from) << 16), (vector)(load_halves(from + sizeof(halves)) << 16)}};
    struct pair values = load_pair(dtype, from);
    return dtype != KV_BF16 && evens_first ? unzip(values) : values;
}

SPECIALIZED void widen_row(kv_dtype dtype, const char *from, bool evens_first, struct block *block,
                           size_t row)
{
    for (size_t pair = 0, pairs = block->pairs; pair < pairs; pair++) {
        struct pair values = load_in_order(dtype, from + pair * PAIR * kv_dtype_bytes(dtype), evens_first);
        block->x[pair][row].half[0] = values.half[0];
        block->x[pair][row].half[1] = values.half[1];
    }
}

/* Where the chunk's values of a row can be read as whole pairs. */
SPECIALIZED const char *padded(kv_dtype dtype, const char *row, const struct chunk *chunk, struct pair *spare)
{
    const char *values = row + chunk->column * kv_dtype_bytes(dtype);
    if (chunk->length >= PAIR)
        return values;
    return memcpy(memset(spare, 0, sizeof *spare), values, chunk->length * kv_dtype_bytes(dtype));
}

static void widen_chunk(const struct kv_lora_job *job, const struct kv_lora_group *group,
                        const struct chunk *chunk, struct block *block)
{
    struct pair spare;
    block->pairs = kv_divide_up(chunk->length, PAIR);
    for (size_t row = 0; row < chunk->height; row++) {
        const char *x = padded(job->x_dtype, group->rows[chunk->row + row].x, chunk, &spare);
        FOR_DTYPE(widen_row, job->x_dtype, x, loads_evens_first(job->dtype), block, row);
    }
}

/* The product of row i of x and row j of A is in lane i * QUAD + j. */
SPECIALIZED vector dot_rows(size_t height, kv_dtype dtype, const struct block *block)
{
    vector sums[LANES];
    UNROLLED for (size_t i = 0; i < LANES; i++) sums[i] = splat(0);
    for (size_t pair = 0; pair < block->pairs; pair++) {
        size_t at = pair * PAIR * kv_dtype_bytes(dtype);
        prefetch(block->next_x + pair * block->next_x_step);
        UNROLLED for (size_t j = 0; j < QUAD; j++)
        {
            UNROLLED for (size_t line = 0; line < PAIR * kv_dtype_bytes(dtype); line += KV_CACHE_LINE)
                prefetch(block->next_a[j] + at + line);
            struct pair a = load_pair(dtype, block->a[j] + at);
            UNROLLED for (size_t i = 0; i < 2 * height; i++) sums[i / 2 * QUAD + j] +=
                a.half[i % 2] * block->x[pair][i / 2].half[i % 2];
        }
    }
    return sum_each(sums);
}

SPECIALIZED vector dot_block(kv_dtype dtype, size_t height, const struct block *block)
{
    return FOR_HEIGHT(dot_rows, height, SHRINK_HEIGHT, dtype, block);
}

/* The last row stands in for those beyond it. */
SPECIALIZED const char *row_of_a(const struct kv_lora_job *job, const struct kv_lora_group *group,
                                 size_t rank)
{
    return group->a + kv_min(rank, group->rank - 1) * job->in * kv_dtype_bytes(job->dtype);
}

static void shrink_chunk(const struct kv_lora_job *job, const struct kv_lora_group *group,
                         struct kv_range ranks, const struct chunk *chunk, const struct chunk *next)
{
    struct block block;
    struct pair spares[QUAD];
    widen_chunk(job, group, chunk, &block);
    block.next_x_step = PAIR * kv_dtype_bytes(job->x_dtype);

    for (size_t rank = ranks.first; rank < ranks.end; rank += QUAD) {
        bool is_last = rank + QUAD >= ranks.end;
        for (size_t j = 0; j < QUAD; j++) {
            block.a[j] = padded(job->dtype, row_of_a(job, group, rank + j), chunk, &spares[j]);
            block.next_a[j] = row_of_a(job, group, (is_last ? ranks.first : rank + QUAD) + j) +
                              (is_last ? next : chunk)->column * kv_dtype_bytes(job->dtype);
        }
        block.next_x = group->rows[next->row + kv_min((rank - ranks.first) / QUAD, next->height - 1)].x +
                       next->column * kv_dtype_bytes(job->x_dtype);

        vector sums = FOR_DTYPE(dot_block, job->dtype, chunk->height, &block);
        for (size_t i = 0; i < chunk->height; i++) {
            float *shrunk = group->shrunk + (chunk->row + i) * kv_shrunk_stride(group->rank) + rank;
            for (size_t j = 0; j < QUAD; j++)
                shrunk[j] = (chunk->column ? shrunk[j] : 0) + sums[i * QUAD + j];
        }
    }
}

static struct chunk chunk_at(const struct kv_lora_job *job, const struct kv_lora_group *group, size_t column,
                             size_t row)
{
    size_t left = job->in - column;
    return (struct chunk){column, left < PAIR ? left : kv_min(CHUNK, left - left % PAIR), row,
                          kv_min(SHRINK_HEIGHT, group->count - row)};
}

/* All rows take their turn at some columns while the cache has those of A. */
static void shrink(const struct kv_lora_job *job, const struct kv_lora_group *group, struct kv_range ranks)
{
    for (struct chunk chunk = chunk_at(job, group, 0, 0), next; chunk.length; chunk = next) {
        next = chunk.row + chunk.height < group->count
                   ? chunk_at(job, group, chunk.column, chunk.row + chunk.height)
                   : chunk_at(job, group, chunk.column + chunk.length, 0);
        shrink_chunk(job, group, ranks, &chunk, next.length ? &next : &chunk);
    }
}

#endif
