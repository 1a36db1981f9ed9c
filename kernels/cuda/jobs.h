/* What the host tells the CUDA kernels. A launch works through an array of jobs. Each job is cut into tiles,
 * a tile is one step of one warp, and each block takes an equal stretch of all the tiles. */
#ifndef KV_KERNELS_CUDA_JOBS_H
#define KV_KERNELS_CUDA_JOBS_H

#include <stdint.h>

/* One block keeps a multiprocessor's memory pipeline full, so the grid is also the budget of them. */
#define KV_CUDA_THREADS 1024
#define KV_CUDA_WARP 32
#define KV_CUDA_MOST_BLOCKS 256

#define KV_CUDA_LOOPS 6 /* the five axes of a box, and the run of adjacent bytes */

#define KV_CUDA_COPIES_IN_FLIGHT 4 /* loads that each thread issues before it uses the first */
#define KV_CUDA_ROWS_IN_FLIGHT 2
#define KV_CUDA_PACK 8 /* values that a thread converts at once */

/* The job's place among all the tiles of the launch. Every job begins with this. */
struct kv_cuda_tiles {
    uint32_t first;
    uint32_t end;
};

/* For an index below 2^31, index / count is (index + (index * magic >> 32)) >> shift. */
struct kv_cuda_loop {
    int64_t stride[2]; /* in the source, and in the target */
    uint32_t count;
    uint32_t magic;
};

/* kv_copy: nested loops, innermost first, over items of `item_bytes`, to which every address is aligned. */
struct kv_cuda_copy {
    struct kv_cuda_tiles tiles;
    uint64_t at[2];
    uint32_t items;
    uint16_t item_bytes; /* 1, 2, 4, 8 or 16 */
    uint16_t depth;
    uint8_t shift[8];
    struct kv_cuda_loop loops[KV_CUDA_LOOPS];
};

/* kv_convert: the items are rows, each of which 2^lanes_shift neighbouring threads share. */
struct kv_cuda_conversion {
    struct kv_cuda_copy rows;
    uint64_t scale_at[2]; /* 0 on a side without scales */
    int64_t scale_stride[KV_CUDA_LOOPS][2];
    uint16_t dim;
    uint16_t keeps_scales; /* as in a box */
    uint8_t dtype[2];
    uint8_t lanes_shift;
    uint8_t aligned; /* rows are whole packs, and packs and scales lie at multiples of their sizes */
};

/* kv_hash: adjacent rows, each hashed by one thread with a seed that is one more than the last row's. */
struct kv_cuda_hash {
    struct kv_cuda_tiles tiles;
    uint64_t at;
    uint64_t seed;
    uint32_t rows;
    uint32_t row_bytes;
};

struct kv_cuda_launch {
    uint64_t jobs;
    uint64_t total; /* the 64-bit number to which kv_hash adds */
    uint32_t tiles;

    /* The job that holds each block's first tile; and after the last block's, the last job. */
    uint16_t first_job[KV_CUDA_MOST_BLOCKS + 1];
};

/* kv_place_copy and kv_place_convert, as in struct kv_placing. The strides are those of the source's rows,
 * the target's, and the scales of each. */
#define KV_CUDA_PLACING_THREADS 256

struct kv_cuda_placing {
    struct kv_cuda_conversion job; /* of which a copy has only `rows` */
    int64_t page_stride[4];
    int64_t token_stride[4];
    uint64_t places[2];
    uint64_t count_at;
    uint32_t block[2];
    uint32_t count;
};

#define KV_CUDA_FIRST_TILE(tiles, block, blocks) ((uint32_t)((uint64_t)(tiles) * (block) / (blocks)))

#endif
