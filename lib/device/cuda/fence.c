/* Fences are events on the caller's streams. The host waits for them, and libkv's own streams never do: those
 * then hold only work that is sure to end, and a wait for an engine that has stalled can have a deadline. */
#include "device/cuda/gpu.h"

static kv_status record(struct kv_device *device, CUstream stream, struct kv_fence **fence)
{
    CUstreamCaptureStatus capture;
    KV_TRY(KV_CUDA(device, cuStreamIsCapturing, stream, &capture));
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
        return kv_fail(KV_INVALID,
                       "the stream is being captured into a graph, which this call cannot be part of");

    CUevent event = (CUevent)*fence;
    if (!event)
        KV_TRY(KV_CUDA(device, cuEventCreate, &event, CU_EVENT_DISABLE_TIMING));
    CUresult result = kv_cuda.cuEventRecord(event, stream);
    if (result == CUDA_SUCCESS) {
        *fence = (struct kv_fence *)event;
        return KV_OK;
    }
    if (!*fence)
        kv_cuda.cuEventDestroy(event);
    if (result == CUDA_ERROR_INVALID_HANDLE)
        return kv_fail(KV_INVALID, "the stream is not one of GPU %d, which holds the pool", device->ordinal);
    return kv_cuda_check(device, result, "cuEventRecord");
}

kv_status kv_cuda_raise_fence(struct kv_device *device, void *stream, struct kv_fence **fence)
{
    KV_RETURN_ENTERED(device, record(device, stream, fence));
}

static kv_status query(struct kv_device *device, CUevent event, bool *passed)
{
    CUresult result = kv_cuda.cuEventQuery(event);
    *passed = result == CUDA_SUCCESS;
    return result == CUDA_ERROR_NOT_READY ? KV_OK : kv_cuda_check(device, result, "cuEventQuery");
}

kv_status kv_cuda_test_fence(struct kv_device *device, struct kv_fence *fence, bool *passed)
{
    *passed = false;
    KV_RETURN_ENTERED(device, query(device, (CUevent)fence, passed));
}

kv_status kv_cuda_follow_fence(struct kv_device *device, void *stream, struct kv_fence *fence)
{
    KV_RETURN_ENTERED(device, KV_CUDA(device, cuStreamWaitEvent, stream, (CUevent)fence, 0));
}

void kv_cuda_drop_fence(struct kv_device *device, struct kv_fence *fence)
{
    struct kv_visit visit;
    kv_device_enter_to_release(device, &visit);
    kv_cuda.cuEventDestroy((CUevent)fence);
    kv_cuda_leave(device, &visit);
}
