/* Applies adapters, on the caller's own stream. */
#include "cuda/lora/launch.h"
#include "device/cuda/gpu.h"

/* A few rows fill the GPU only if their inputs are cut into parts; so many need no cutting. */
#define ENOUGH_ROWS 4096
#define MOST_PARTS 16

kv_status kv_cuda_load_lora(struct kv_device *device)
{
    static const char *const names[KV_LORA_DTYPES][2] = {{"kv_shrink_f32", "kv_expand_f32"},
                                                         {"kv_shrink_f16", "kv_expand_f16"},
                                                         {"kv_shrink_bf16", "kv_expand_bf16"}};
    struct kv_gpu *gpu = device->gpu;
    KV_TRY(KV_CUDA(device, cuModuleLoadData, &gpu->lora_module, kv_cuda_lora_image));
    for (int dtype = 0; dtype < KV_LORA_DTYPES; dtype++)
        for (int half = 0; half < 2; half++)
            KV_TRY(KV_CUDA(device, cuModuleGetFunction, &gpu->lora_kernels[dtype][half], gpu->lora_module,
                           names[dtype][half]));
    return KV_OK;
}

static uint32_t room_for(uint32_t max_rank)
{
    return (uint32_t)kv_divide_up(max_rank, KV_CUDA_RANK_STEP) * KV_CUDA_RANK_STEP;
}

uint64_t kv_cuda_adapt_scratch(struct kv_device *device, uint64_t rows, uint32_t max_rank)
{
    (void)device;
    return kv_max(rows, kv_min(rows * MOST_PARTS, ENOUGH_ROWS)) * room_for(max_rank) * sizeof(float);
}

static struct kv_cuda_lora plan(const struct kv_lora_job *job)
{
    uint64_t spans = kv_divide_up(job->in, KV_CUDA_INPUT_SPAN);
    uint64_t most_parts = kv_min(MOST_PARTS, kv_max(1, ENOUGH_ROWS / ((uint64_t)job->tokens * job->heads)));
    uint64_t spans_of_part = kv_divide_up(spans, most_parts);
    return (struct kv_cuda_lora){*job, (uint32_t)kv_divide_up(spans, spans_of_part),
                                 (uint32_t)spans_of_part * KV_CUDA_INPUT_SPAN, room_for(job->max_rank)};
}

static bool suits_tensor_cores(const struct kv_lora_job *job, const struct kv_rows_at *rows, kv_dtype dtype,
                               uint32_t dim)
{
    uint64_t strides = (uint64_t)(rows->token_stride | rows->head_stride);
    return dtype == job->dtype &&
           ((uintptr_t)rows->base | strides | dim * kv_dtype_bytes(dtype)) % KV_CUDA_CHUNK == 0;
}

static kv_status adapt(struct kv_device *device, CUstream stream, const struct kv_lora_job *job)
{
    struct kv_cuda_lora launch = plan(job);
    bool is_quick = suits_tensor_cores(job, &job->x, job->x_dtype, job->in) &&
                    suits_tensor_cores(job, &job->y, job->y_dtype, job->out);
    const CUfunction *kernels = device->gpu->lora_kernels[is_quick ? job->dtype - KV_F32 : 0];
    struct kv_cuda_grid grid = {
        {job->most_tiles * job->heads, launch.parts}, KV_CUDA_LORA_THREADS, .is_early = true};
    KV_TRY(kv_cuda_launch_for_caller(device, stream, kernels[0], grid, &launch));

    grid.blocks[1] = (uint32_t)kv_divide_up(job->out, KV_CUDA_OUTPUT_SPAN);
    grid.shared_bytes = launch.room * (uint32_t)sizeof(float);
    return kv_cuda_launch_for_caller(device, stream, kernels[1], grid, &launch);
}

kv_status kv_cuda_adapt(struct kv_device *device, void *stream, const struct kv_lora_job *job)
{
    if (!job->most_tiles || !job->tokens)
        return KV_OK;
    KV_RETURN_ENTERED(device, adapt(device, stream, job));
}
