// The LoRA kernels that libkv launches, by these names.
#include "cuda/lora/expand.cuh"
#include "cuda/lora/plain.cuh"
#include "cuda/lora/shrink.cuh"

#define KERNEL(name) \
    extern "C" __global__ void __launch_bounds__(KV_CUDA_LORA_THREADS, 2) \
        name(const __grid_constant__ kv_cuda_lora launch)

template <kv_dtype TYPE> INLINE void shrink(const kv_cuda_lora &launch)
{
    for_each_crew(launch.job, [&](const crew &crew) {
        if (has_whole_fragments(crew))
            shrink_on_tensor_cores<TYPE>(launch, crew);
        else
            shrink_plainly(launch, crew);
    });
}

template <kv_dtype TYPE> INLINE void expand(const kv_cuda_lora &launch)
{
    for_each_crew(launch.job, [&](const crew &crew) {
        if (has_whole_fragments(crew))
            expand_on_tensor_cores<TYPE>(launch, crew);
        else
            expand_plainly(launch, crew);
    });
}

KERNEL(kv_shrink_f32)
{
    for_each_crew(launch.job, [&](const crew &crew) { shrink_plainly(launch, crew); });
}

KERNEL(kv_expand_f32)
{
    for_each_crew(launch.job, [&](const crew &crew) { expand_plainly(launch, crew); });
}

KERNEL(kv_shrink_f16)
{
    shrink<KV_F16>(launch);
}

KERNEL(kv_expand_f16)
{
    expand<KV_F16>(launch);
}

KERNEL(kv_shrink_bf16)
{
    shrink<KV_BF16>(launch);
}

KERNEL(kv_expand_bf16)
{
    expand<KV_BF16>(launch);
}
