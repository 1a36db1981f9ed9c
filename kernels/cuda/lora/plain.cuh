// Both halves in float32 throughout, for any dtypes, sizes and alignment.
#ifndef KV_KERNELS_CUDA_LORA_PLAIN_CUH
#define KV_KERNELS_CUDA_LORA_PLAIN_CUH

#include "cuda/lora/crew.cuh"

// A warp takes one rank of one row at a time.
INLINE void shrink_plainly(const kv_cuda_lora &launch, const crew &crew)
{
    const kv_lora_job &job = launch.job;
    uint32_t first = blockIdx.y * launch.part_inputs, end = min(first + launch.part_inputs, job.in);
    await_earlier_kernels();
    for (uint32_t item = threadIdx.x / KV_CUDA_WARP; item < crew.count * crew.rank; item += LORA_WARPS) {
        uint32_t rank = item / crew.count, token = token_of(job, crew, item % crew.count);
        if (token == NO_TOKEN)
            continue;
        const char *x = row_in(job.x, crew, token),
                   *a = crew.a + uint64_t{rank} * job.in * width_of(job.dtype);
        float sum = 0;
#pragma unroll 8
        for (uint32_t input = first + lane(); input < end; input += KV_CUDA_WARP)
            sum += load_operand(job.dtype, a, input) * load_operand(job.x_dtype, x, input);
        for (int distance = 1; distance < KV_CUDA_WARP; distance *= 2)
            sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
        if (lane() == 0)
            shrunk_part(launch, crew, token, blockIdx.y)[rank] = sum;
    }
}

INLINE void expand_row_plainly(const kv_lora_job &job, const crew &crew, const float *sums, char *y)
{
    uint32_t first = blockIdx.y * KV_CUDA_OUTPUT_SPAN, end = min(first + KV_CUDA_OUTPUT_SPAN, job.out);
    for (uint32_t output = first + threadIdx.x; output < end; output += KV_CUDA_LORA_THREADS) {
        const char *b = crew.b + uint64_t{output} * crew.rank * width_of(job.dtype);
        float sum = 0;
#pragma unroll 8
        for (uint32_t rank = 0; rank < crew.rank; rank++)
            sum += load_operand(job.dtype, b, rank) * sums[rank];
        store_operand(job.y_dtype, y, output, load_operand(job.y_dtype, y, output) + sum);
    }
}

INLINE void expand_plainly(const kv_cuda_lora &launch, const crew &crew)
{
    float *sums = reinterpret_cast<float *>(dynamic_shared_memory());
    await_earlier_kernels();
    for (uint32_t row = 0; row < crew.count; row++) {
        uint32_t token = token_of(launch.job, crew, row);
        if (token == NO_TOKEN)
            continue;
        for (uint32_t rank = threadIdx.x; rank < crew.rank; rank += KV_CUDA_LORA_THREADS) {
            sums[rank] = 0;
            for (uint32_t part = 0; part < launch.parts; part++)
                sums[rank] += shrunk_part(launch, crew, token, part)[rank];
        }
        __syncthreads();
        expand_row_plainly(launch.job, crew, sums, row_in(launch.job.y, crew, token));
        __syncthreads();
    }
}

#endif
