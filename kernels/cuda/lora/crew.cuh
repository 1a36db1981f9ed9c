// A crew is the rows that a block multiplies by one pair of matrices: a tile, or one row and its expert.
#ifndef KV_KERNELS_CUDA_LORA_CREW_CUH
#define KV_KERNELS_CUDA_LORA_CREW_CUH

#include "cuda/lora/launch.h"
#include "cuda/operands.cuh"

constexpr uint32_t LORA_WARPS = KV_CUDA_LORA_THREADS / KV_CUDA_WARP;
constexpr uint32_t NO_TOKEN = UINT32_MAX;

struct crew {
    const char *a;
    const char *b;
    const uint32_t *rows;
    uint32_t count;
    uint32_t rank;
    uint32_t head;
};

INLINE uint32_t token_of(const kv_lora_job &job, const crew &crew, uint32_t row)
{
    uint32_t token = row < crew.count ? crew.rows[row] : NO_TOKEN;
    return token < job.tokens ? token : NO_TOKEN;
}

// NULL for no token.
INLINE char *row_in(const kv_rows_at &operand, const crew &crew, uint32_t token)
{
    return token == NO_TOKEN ? nullptr
                             : operand.base + token * operand.token_stride + crew.head * operand.head_stride;
}

INLINE float *shrunk_part(const kv_cuda_lora &launch, const crew &crew, uint32_t token, uint32_t part)
{
    uint64_t row = uint64_t{token} * launch.job.heads + crew.head;
    return launch.job.scratch + (row * launch.parts + part) * launch.room;
}

INLINE crew crew_of_expert(const kv_lora_job &job, const crew &tile, uint32_t row)
{
    uint32_t token = token_of(job, tile, row);
    uint32_t expert = token == NO_TOKEN ? job.experts : job.chosen[uint64_t{token} * job.heads + tile.head];
    uint64_t skipped = uint64_t{expert} * tile.rank * width_of(job.dtype);
    return {tile.a + skipped * job.in,
            tile.b + skipped * job.out,
            tile.rows + row,
            expert < job.experts,
            tile.rank,
            tile.head};
}

INLINE crew crew_of_tile(const kv_lora_job &job)
{
    uint32_t index = blockIdx.x / job.heads;
    if (index >= *job.tile_count)
        return {};
    kv_lora_tile tile = job.tiles[index];
    const kv_lora_weights &weights = tile.table[job.entry];
    return {static_cast<const char *>(weights.a),
            static_cast<const char *>(weights.b),
            job.rows + tile.first,
            tile.count,
            weights.rank,
            blockIdx.x - index * job.heads};
}

// The plan and the weights are in place before this starts, so they are fetched while the earlier kernels
// still run. `work` must await those before it touches x, y or the scratch memory.
template <class Work> INLINE void for_each_crew(const kv_lora_job &job, Work work)
{
    admit_next_kernel();
    crew tile = crew_of_tile(job);
    if (job.chosen || (blockIdx.x == 0 && blockIdx.y == 0 && !tile.rank))
        await_earlier_kernels();
    uint32_t crews = !tile.rank ? 0 : job.chosen ? tile.count : 1;
#pragma unroll 1
    for (uint32_t row = 0; row < crews; row++) {
        crew next = job.chosen ? crew_of_expert(job, tile, row) : tile;
        if (next.count)
            work(next);
    }
}

#endif
