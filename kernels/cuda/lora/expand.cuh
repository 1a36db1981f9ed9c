// y += B * (A * x) over one span of the outputs, on tensor cores. Four products make a bundle, whose lines of
// B are dealt out so that each lane ends up with eight adjacent outputs.
#ifndef KV_KERNELS_CUDA_LORA_EXPAND_CUH
#define KV_KERNELS_CUDA_LORA_EXPAND_CUH

#include "cuda/lora/fragments.cuh"

constexpr uint32_t PRODUCTS = 4;
constexpr uint32_t BUNDLE_OUTPUTS = 8 * PRODUCTS;
constexpr uint32_t BUNDLES = KV_CUDA_OUTPUT_SPAN / LORA_WARPS / BUNDLE_OUTPUTS;

// A step of ranks of A * x, as a rounded part and what that leaves, so that next to nothing is lost.
struct split_sums {
    uint32_t rounded[4];
    uint32_t rest[4];
};

// For each half of the crew's rows.
struct outputs {
    float2 of[2][BUNDLES][PRODUCTS];
};

INLINE uint32_t first_output(uint32_t bundle)
{
    return blockIdx.y * KV_CUDA_OUTPUT_SPAN +
           (threadIdx.x / KV_CUDA_WARP * BUNDLES + bundle) * BUNDLE_OUTPUTS;
}

INLINE float4 add_parts(const kv_cuda_lora &launch, const crew &crew, uint32_t token, uint32_t first_rank)
{
    float4 sum = {};
    if (token == NO_TOKEN)
        return sum;
    const float *first = shrunk_part(launch, crew, token, 0) + first_rank;
#pragma unroll 4
    for (uint32_t part = 0; part < launch.parts; part++) {
        float4 next = *reinterpret_cast<const float4 *>(first + part * launch.room);
        sum = {sum.x + next.x, sum.y + next.y, sum.z + next.z, sum.w + next.w};
    }
    return sum;
}

template <kv_dtype TYPE> INLINE split_sums split(float4 upper, float4 lower)
{
    float2 pairs[] = {{upper.x, upper.y}, {lower.x, lower.y}, {upper.z, upper.w}, {lower.z, lower.w}};
    split_sums sums;
#pragma unroll
    for (uint32_t i = 0; i < 4; i++) {
        sums.rounded[i] = round_to_pair<TYPE>(pairs[i].x, pairs[i].y);
        float2 taken = widen_pair(TYPE, sums.rounded[i]);
        sums.rest[i] = round_to_pair<TYPE>(pairs[i].x - taken.x, pairs[i].y - taken.y);
    }
    return sums;
}

template <kv_dtype TYPE>
INLINE void add_step(const kv_cuda_lora &launch, const crew &crew, const uint32_t (&tokens)[2], uint32_t step,
                     outputs &sums)
{
    uint32_t first_rank = step + 4 * lane_column();
    uint32_t own_output = first_output(0) + lane_row() / 2 * 8 + lane_row() % 2;
    uint32_t values = first_rank < crew.rank ? launch.job.out * crew.rank : 0;
    fragment<2> b[BUNDLES * PRODUCTS];
#pragma unroll
    for (uint32_t i = 0; i < BUNDLES * PRODUCTS; i++) {
        uint32_t output = own_output + i / PRODUCTS * BUNDLE_OUTPUTS + i % PRODUCTS * 2;
        b[i] = load_fragment<2>(crew.b, output * crew.rank + first_rank, values);
    }
    await_earlier_kernels();

    split_sums left = split<TYPE>(add_parts(launch, crew, tokens[0], first_rank),
                                  add_parts(launch, crew, tokens[1], first_rank));
#pragma unroll
    for (uint32_t i = 0; i < BUNDLES * PRODUCTS; i++) {
        float2 &upper = sums.of[0][i / PRODUCTS][i % PRODUCTS],
               &lower = sums.of[1][i / PRODUCTS][i % PRODUCTS];
        multiply_matrices<TYPE>(upper, lower, left.rest, b[i].pair[0], b[i].pair[1]);
        multiply_matrices<TYPE>(upper, lower, left.rounded, b[i].pair[0], b[i].pair[1]);
    }
}

template <kv_dtype TYPE>
INLINE void add_to_row(char *y, uint32_t length, const float2 (&sums)[BUNDLES][PRODUCTS])
{
    fragment<PRODUCTS> values[BUNDLES];
#pragma unroll
    for (uint32_t bundle = 0; bundle < BUNDLES; bundle++)
        values[bundle] = load_fragment<PRODUCTS>(y, first_output(bundle) + 8 * lane_column(), length);
#pragma unroll
    for (uint32_t bundle = 0; bundle < BUNDLES; bundle++) {
#pragma unroll
        for (uint32_t i = 0; i < PRODUCTS; i++) {
            float2 old = widen_pair(TYPE, values[bundle].pair[i]);
            values[bundle].pair[i] =
                round_to_pair<TYPE>(old.x + sums[bundle][i].x, old.y + sums[bundle][i].y);
        }
        uint32_t first = first_output(bundle) + 8 * lane_column();
        if (first < length)
            *reinterpret_cast<fragment<PRODUCTS> *>(y + first * 2) = values[bundle];
    }
}

template <kv_dtype TYPE> INLINE void expand_on_tensor_cores(const kv_cuda_lora &launch, const crew &crew)
{
    const kv_lora_job &job = launch.job;
    if (first_output(0) >= job.out)
        return;
    uint32_t tokens[] = {token_of(job, crew, lane_row()), token_of(job, crew, lane_row() + 8)};
    outputs sums = {};
#pragma unroll 1
    for (uint32_t step = 0; step < crew.rank; step += KV_CUDA_RANK_STEP)
        add_step<TYPE>(launch, crew, tokens, step, sums);
#pragma unroll
    for (uint32_t half = 0; half < 2; half++)
        if (tokens[half] != NO_TOKEN)
            add_to_row<TYPE>(row_in(job.y, crew, tokens[half]), job.out, sums.of[half]);
}

#endif
