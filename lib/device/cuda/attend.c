/* Attention, on the caller's own stream. It is the engine's work, so it may take the whole GPU. */
#include "device/cuda/gpu.h"

#define ROWS_IN_BLOCK (KV_CUDA_ATTENTION_THREADS / KV_CUDA_WARP)
#define BLOCKS_ON_A_MULTIPROCESSOR 8
#define MOST_BLOCKS_OF_A_CUT 4

kv_status kv_cuda_load_attention(struct kv_device *device)
{
    static const char *const names[KV_ATTENTION_KERNELS] = {
        "kv_attend_f32",       "kv_attend_narrow_f16", "kv_attend_narrow_bf16", "kv_attend_wide_f16",
        "kv_attend_wide_bf16", "kv_blend_parts",       "kv_rotate_keys",        "kv_merge_outputs"};
    struct kv_gpu *gpu = device->gpu;
    KV_TRY(KV_CUDA(device, cuDeviceGetAttribute, &gpu->shared_bytes,
                   CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, gpu->device));
    KV_TRY(KV_CUDA(device, cuModuleLoadData, &gpu->attention_module, kv_cuda_attention_image));
    for (int kernel = 0; kernel < KV_ATTENTION_KERNELS; kernel++) {
        CUfunction *function = &gpu->attention_kernels[kernel];
        KV_TRY(KV_CUDA(device, cuModuleGetFunction, function, gpu->attention_module, names[kernel]));
        if (kernel < KV_BLEND_PARTS)
            KV_TRY(KV_CUDA(device, cuFuncSetAttribute, *function,
                           CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, gpu->shared_bytes));
    }
    return KV_OK;
}

static bool plan(const struct kv_gpu *gpu, const struct kv_attention_job *job,
                 struct kv_cuda_attention_plan plans[KV_PACES])
{
    return kv_cuda_plan_attention(job, gpu->multiprocessors, (uint32_t)gpu->shared_bytes, plans);
}

/* The second launch starts when the first has ended, so they use the same bytes. */
uint64_t kv_cuda_attention_scratch(struct kv_device *device, const struct kv_attention_job *job)
{
    struct kv_cuda_attention_plan plans[KV_PACES];
    return plan(device->gpu, job, plans)
               ? kv_max(plans[KV_FEW_ROWS].scratch_bytes, plans[KV_MANY_ROWS].scratch_bytes)
               : 0;
}

static kv_status launch_planned(struct kv_device *device, CUstream stream, const struct kv_attention_job *job,
                                const struct kv_cuda_attention_plan *planned)
{
    const CUfunction *kernels = device->gpu->attention_kernels;
    struct kv_cuda_attention described = {*job, planned->tiling};
    uint64_t blocks = kv_cuda_attention_blocks(job, &planned->tiling);
    if (!blocks)
        return KV_OK;
    struct kv_cuda_grid attending = {
        {(uint32_t)blocks, 1}, planned->threads, .shared_bytes = planned->shared_bytes};
    KV_TRY(kv_cuda_launch_for_caller(device, stream, kernels[planned->kernel], attending, &described));

    /* A thread blends four columns of a row. */
    uint64_t rows = kv_min(planned->tiling.rows, (uint64_t)job->longest * job->group);
    uint64_t of_cut = kv_divide_up(rows * kv_divide_up(job->dims[KV_VALUE], 4), KV_CUDA_ATTENTION_THREADS);
    struct kv_cuda_grid blending = {{planned->tiling.shares, (uint32_t)kv_min(of_cut, MOST_BLOCKS_OF_A_CUT)},
                                    .threads = KV_CUDA_ATTENTION_THREADS};
    return kv_cuda_launch_for_caller(device, stream, kernels[KV_BLEND_PARTS], blending, &described);
}

static kv_status attend(struct kv_device *device, CUstream stream, const struct kv_attention_job *job)
{
    struct kv_cuda_attention_plan plans[KV_PACES];
    if (!plan(device->gpu, job, plans))
        return kv_fail(KV_UNSUPPORTED, "GPU %d has %d bytes of shared memory, too few for heads of this size",
                       device->ordinal, device->gpu->shared_bytes);
    for (enum kv_cuda_pace pace = 0; pace < KV_PACES; pace++)
        KV_TRY(launch_planned(device, stream, job, &plans[pace]));
    return KV_OK;
}

kv_status kv_cuda_attend(struct kv_device *device, void *stream, const struct kv_attention_job *job)
{
    KV_RETURN_ENTERED(device, attend(device, stream, job));
}

static kv_status launch_over_rows(struct kv_device *device, CUstream stream, enum kv_attention_kernel kernel,
                                  const void *job, uint64_t rows)
{
    uint64_t blocks = kv_min(kv_divide_up(rows, ROWS_IN_BLOCK),
                             (uint64_t)BLOCKS_ON_A_MULTIPROCESSOR * device->gpu->multiprocessors);
    struct kv_cuda_grid grid = {{(uint32_t)blocks, 1}, .threads = KV_CUDA_ATTENTION_THREADS};
    return rows ? kv_cuda_launch_for_caller(device, stream, device->gpu->attention_kernels[kernel], grid, job)
                : KV_OK;
}

kv_status kv_cuda_rotate(struct kv_device *device, void *stream, const struct kv_attention_job *job)
{
    uint64_t rows = (uint64_t)job->most_tokens * job->key_heads;
    KV_RETURN_ENTERED(device, launch_over_rows(device, stream, KV_ROTATE_KEYS, job, rows));
}

kv_status kv_cuda_merge(struct kv_device *device, void *stream, const struct kv_merge_job *job)
{
    KV_RETURN_ENTERED(device,
                      launch_over_rows(device, stream, KV_MERGE_OUTPUTS, job, job->tokens * job->heads));
}
