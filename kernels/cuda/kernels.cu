// The kernels that libkv launches, by these names.
#include "cuda/convert.cuh"
#include "cuda/copy.cuh"
#include "cuda/hash.cuh"
#include "cuda/place.cuh"

#define KERNEL extern "C" __global__ void __launch_bounds__(KV_CUDA_THREADS, 1)
#define PLACING_KERNEL extern "C" __global__ void __launch_bounds__(KV_CUDA_PLACING_THREADS, 1)

KERNEL kv_copy(const __grid_constant__ kv_cuda_launch launch)
{
    for_each_tile<kv_cuda_copy>(launch, [](const kv_cuda_copy &job, uint32_t tile) { copy_tile(job, tile); });
}

KERNEL kv_convert(const __grid_constant__ kv_cuda_launch launch)
{
    for_each_tile<kv_cuda_conversion>(
        launch, [](const kv_cuda_conversion &job, uint32_t tile) { convert_tile(job, tile); });
}

KERNEL kv_hash(const __grid_constant__ kv_cuda_launch launch)
{
    unsigned long long sum = 0;
    for_each_tile<kv_cuda_hash>(launch,
                                [&](const kv_cuda_hash &job, uint32_t tile) { sum += hash_tile(job, tile); });
    for (int distance = 1; distance < KV_CUDA_WARP; distance *= 2)
        sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
    if (lane() == 0 && sum)
        atomicAdd(reinterpret_cast<unsigned long long *>(launch.total), sum);
}

PLACING_KERNEL kv_place_copy(const __grid_constant__ kv_cuda_placing placing)
{
    for_each_placed_tile(placing,
                         [&](uint32_t tile, const shifts &by) { copy_tile(placing.job.rows, tile, by); });
    __threadfence(); // a kernel that starts early reads its plan without awaiting this one
}

PLACING_KERNEL kv_place_convert(const __grid_constant__ kv_cuda_placing placing)
{
    for_each_placed_tile(placing,
                         [&](uint32_t tile, const shifts &by) { convert_tile(placing.job, tile, by); });
}
