/* GPU memory that an engine has allocated itself. */
#include "device/cuda/gpu.h"

_Static_assert(sizeof(CUipcMemHandle) == KV_IPC_HANDLE_BYTES, "a handle travels whole");

static kv_status check_address(struct kv_device *device, uintptr_t address)
{
    unsigned kind = 0;
    int ordinal;
    CUresult result = kv_cuda.cuPointerGetAttribute(&kind, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address);
    if (result != CUDA_ERROR_INVALID_VALUE)
        KV_TRY(kv_cuda_check(device, result, "cuPointerGetAttribute"));
    if (kind != CU_MEMORYTYPE_DEVICE)
        return kv_fail(KV_INVALID, "%p is not in a GPU's memory", (void *)address);
    KV_TRY(KV_CUDA(device, cuPointerGetAttribute, &ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address));
    if (ordinal != device->ordinal)
        return kv_fail(KV_INVALID, "%p is on cuda:%d, and the pool on cuda:%d", (void *)address, ordinal,
                       device->ordinal);
    return KV_OK;
}

kv_status kv_cuda_check_address(struct kv_device *device, uintptr_t address)
{
    KV_RETURN_ENTERED(device, check_address(device, address));
}

static kv_status share(struct kv_device *device, uintptr_t address, struct kv_allocation *allocation)
{
    CUdeviceptr base;
    size_t bytes;
    CUipcMemHandle handle;
    KV_TRY(KV_CUDA(device, cuMemGetAddressRange, &base, &bytes, address));
    KV_TRY(KV_CUDA(device, cuIpcGetMemHandle, &handle, base));
    allocation->base = base;
    allocation->bytes = bytes;
    memcpy(allocation->handle, &handle, sizeof handle);
    return KV_OK;
}

kv_status kv_cuda_share_allocation(struct kv_device *device, uintptr_t address,
                                   struct kv_allocation *allocation)
{
    KV_RETURN_ENTERED(device, share(device, address, allocation));
}

static kv_status open_handle(struct kv_device *device, const char *owner, struct kv_allocation *allocation)
{
    CUdeviceptr base;
    CUipcMemHandle handle;
    memcpy(&handle, allocation->handle, sizeof handle);
    KV_TRY(kv_cuda_check_peer_access(device, owner));
    KV_TRY(KV_CUDA(device, cuIpcOpenMemHandle, &base, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    allocation->base = base;
    return KV_OK;
}

kv_status kv_cuda_open_allocation(struct kv_device *device, const char *owner,
                                  struct kv_allocation *allocation)
{
    kv_status status;
    KV_ENTERED(device, status, open_handle(device, owner, allocation));
    return status && status != KV_DEVICE_LOST ? KV_UNSUPPORTED : status;
}

void kv_cuda_close_allocation(struct kv_device *device, const struct kv_allocation *allocation)
{
    struct kv_visit visit;
    kv_device_enter_to_release(device, &visit);
    kv_cuda.cuIpcCloseMemHandle(allocation->base);
    kv_cuda_leave(device, &visit);
}
