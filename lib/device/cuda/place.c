/* Work on the caller's own stream. */
#include "device/cuda/gpu.h"

#include <string.h>

#define BLOCKS_ON_A_MULTIPROCESSOR 8

static kv_status explain(struct kv_device *device, CUresult result, const char *call)
{
    if (result == CUDA_ERROR_INVALID_HANDLE)
        return kv_fail(KV_INVALID, "the stream is not one of GPU %d, which holds the pool", device->ordinal);
    return kv_cuda_check(device, result, call);
}

static kv_status ask_whether_capturing(struct kv_device *device, CUstream stream, bool *is_capturing)
{
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    KV_TRY(explain(device, kv_cuda.cuStreamIsCapturing(stream, &capture), "cuStreamIsCapturing"));
    *is_capturing = capture != CU_STREAM_CAPTURE_STATUS_NONE;
    return KV_OK;
}

kv_status kv_cuda_is_capturing(struct kv_device *device, void *stream, bool *is_capturing)
{
    KV_RETURN_ENTERED(device, ask_whether_capturing(device, stream, is_capturing));
}

kv_status kv_cuda_launch_for_caller(struct kv_device *device, CUstream stream, CUfunction kernel,
                                    struct kv_cuda_grid grid, const void *parameter)
{
    void *parameters[] = {(void *)parameter};
    CUlaunchAttribute early = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                               .value.programmaticStreamSerializationAllowed = 1};
    CUlaunchConfig config = {grid.blocks[0],
                             grid.blocks[1],
                             1,
                             grid.threads,
                             1,
                             1,
                             grid.shared_bytes,
                             stream,
                             &early,
                             grid.is_early && device->gpu->overlaps_kernels};
    return explain(device, kv_cuda.cuLaunchKernelEx(&config, kernel, parameters, NULL), "cuLaunchKernelEx");
}

static kv_status describe(const struct kv_placing *placing, struct kv_cuda_placing *launch)
{
    const struct kv_box *box = &placing->strand.box;
    uint64_t shifts[KV_ENDS];
    for (enum kv_end_name end = 0; end < KV_ENDS; end++) {
        launch->page_stride[end] = placing->strand.page_stride[end];
        launch->token_stride[end] = box->end[end].stride[KV_AXIS_TOKEN];
        shifts[end] = (uint64_t)(launch->page_stride[end] | launch->token_stride[end]);
    }
    memcpy(launch->places, placing->places, sizeof launch->places);
    memcpy(launch->block, placing->block, sizeof launch->block);
    launch->count_at = placing->count_at;
    launch->count = placing->count;
    return !kv_box_converts(box) ? kv_cuda_copy_job(box, shifts, &launch->job.rows)
                                 : kv_cuda_conversion_job(box, shifts, &launch->job);
}

/* It is the engine's own work, so the budget of multiprocessors does not apply. */
static kv_status launch(struct kv_device *device, CUstream stream, const struct kv_placing *placing)
{
    struct kv_cuda_placing described = {0};
    KV_TRY(describe(placing, &described));
    uint64_t warps = (uint64_t)placing->count * described.job.rows.tiles.end;
    uint64_t blocks = kv_min(kv_divide_up(warps, KV_CUDA_PLACING_THREADS / KV_CUDA_WARP),
                             (uint64_t)BLOCKS_ON_A_MULTIPROCESSOR * device->gpu->multiprocessors);
    CUfunction kernel = device->gpu->placing_kernels[kv_box_converts(&placing->strand.box)];
    struct kv_cuda_grid grid = {{(uint32_t)blocks, 1}, .threads = KV_CUDA_PLACING_THREADS};
    return kv_cuda_launch_for_caller(device, stream, kernel, grid, &described);
}

kv_status kv_cuda_place(struct kv_device *device, void *stream, const struct kv_placing *placing)
{
    KV_RETURN_ENTERED(device, launch(device, stream, placing));
}
