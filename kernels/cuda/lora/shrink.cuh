// A * x over one part of the inputs, on tensor cores. Each warp has its own inputs of every span.
#ifndef KV_KERNELS_CUDA_LORA_SHRINK_CUH
#define KV_KERNELS_CUDA_LORA_SHRINK_CUH

#include "cuda/lora/fragments.cuh"

constexpr uint32_t INPUT_PAIRS = 4;
constexpr uint32_t INPUTS_IN_A_LOAD = 4 * 2 * INPUT_PAIRS;
constexpr uint32_t INPUT_LOADS = KV_CUDA_INPUT_SPAN / LORA_WARPS / INPUTS_IN_A_LOAD;

// A lane's values of a span, for each half of 16 lines.
struct inputs {
    fragment<INPUT_PAIRS> of[2][INPUT_LOADS];
};

// For each half of the crew's rows, and of a step of ranks.
struct shrunk {
    float2 of[2][2];
};

INLINE inputs load_inputs(const char *const (&lines)[2], uint32_t span, uint32_t length)
{
    uint32_t first = span + threadIdx.x / KV_CUDA_WARP * (KV_CUDA_INPUT_SPAN / LORA_WARPS) +
                     lane_column() * 2 * INPUT_PAIRS;
    inputs loaded;
#pragma unroll
    for (uint32_t i = 0; i < 2 * INPUT_LOADS; i++)
        loaded.of[i / INPUT_LOADS][i % INPUT_LOADS] = load_fragment<INPUT_PAIRS>(
            lines[i / INPUT_LOADS], first + i % INPUT_LOADS * INPUTS_IN_A_LOAD, length);
    return loaded;
}

template <kv_dtype TYPE> INLINE void add_products(shrunk &sums, const inputs &x, const inputs &a)
{
#pragma unroll
    for (uint32_t i = 0; i < 2 * INPUT_LOADS; i++) {
        const uint32_t *upper = x.of[0][i / 2].pair + i % 2 * 2, *lower = x.of[1][i / 2].pair + i % 2 * 2;
        uint32_t left[] = {upper[0], lower[0], upper[1], lower[1]};
#pragma unroll
        for (uint32_t half = 0; half < 2; half++) {
            const uint32_t *right = a.of[half][i / 2].pair + i % 2 * 2;
            multiply_matrices<TYPE>(sums.of[0][half], sums.of[1][half], left, right[0], right[1]);
        }
    }
}

// Adds up the warps' sums, with a thread for each rank of each row.
INLINE void store_shrunk(const kv_cuda_lora &launch, const crew &crew, uint32_t own_token,
                         uint32_t first_rank, const shrunk &sums)
{
    static_assert(KV_CUDA_LORA_THREADS == KV_LORA_TILE_ROWS * KV_CUDA_RANK_STEP);
    __shared__ float2 of_warp[LORA_WARPS][KV_LORA_TILE_ROWS][KV_CUDA_RANK_STEP / 2];
#pragma unroll
    for (uint32_t i = 0; i < 4; i++)
        of_warp[threadIdx.x / KV_CUDA_WARP][i / 2 * 8 + lane_row()][i % 2 * 4 + lane_column()] =
            sums.of[i / 2][i % 2];
    __syncthreads();

    float sum = 0;
#pragma unroll
    for (uint32_t warp = 0; warp < LORA_WARPS; warp++)
        sum += reinterpret_cast<const float *>(of_warp[warp])[threadIdx.x];
    if (own_token != NO_TOKEN)
        shrunk_part(launch, crew, own_token, blockIdx.y)[first_rank + threadIdx.x % KV_CUDA_RANK_STEP] = sum;
    __syncthreads();
}

template <kv_dtype TYPE> INLINE void shrink_on_tensor_cores(const kv_cuda_lora &launch, const crew &crew)
{
    const kv_lora_job &job = launch.job;
    const char *x[] = {row_in(job.x, crew, token_of(job, crew, lane_row())),
                       row_in(job.x, crew, token_of(job, crew, lane_row() + 8))};
    uint32_t own_token = token_of(job, crew, threadIdx.x / KV_CUDA_RANK_STEP);
    uint32_t first = blockIdx.y * launch.part_inputs, end = min(first + launch.part_inputs, job.in);
    auto line_of = [&](uint32_t rank) {
        return rank < crew.rank ? crew.a + uint64_t{rank} * job.in * 2 : nullptr;
    };

#pragma unroll 1
    for (uint32_t step = 0; step < crew.rank; step += KV_CUDA_RANK_STEP) {
        const char *lines[] = {line_of(step + lane_row()), line_of(step + lane_row() + 8)};
        shrunk sums = {};
#pragma unroll 1
        for (uint32_t span = first; span < end; span += KV_CUDA_INPUT_SPAN) {
            inputs a = load_inputs(lines, span, end);
            await_earlier_kernels();
            add_products<TYPE>(sums, load_inputs(x, span, end), a);
        }
        store_shrunk(launch, crew, own_token, step, sums);
    }
}

#endif
