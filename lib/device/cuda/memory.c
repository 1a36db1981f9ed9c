/* A GPU's memory. Pools come from cuMemCreate and are shared as file descriptors, so an importer's mapping
 * stays good whatever happens to the exporter. */
#include "base/files.h"
#include "device/cuda/gpu.h"

#include <fcntl.h>

static kv_status get_free_memory(struct kv_device *device, size_t *bytes)
{
    size_t total;
    KV_RETURN_ENTERED(device, KV_CUDA(device, cuMemGetInfo, bytes, &total));
}

uint64_t kv_cuda_available(struct kv_device *device)
{
    size_t bytes = 0;
    return get_free_memory(device, &bytes) ? UINT64_MAX : bytes;
}

static CUmemLocation location_of(const struct kv_device *device)
{
    return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device->ordinal};
}

/* The mapping keeps the allocation alive, so the caller lets go of the handle either way. */
static kv_status map(struct kv_device *device, CUmemGenericAllocationHandle handle, CUmemAccess_flags access,
                     struct kv_memory *memory)
{
    CUdeviceptr base;
    KV_TRY(KV_CUDA(device, cuMemAddressReserve, &base, memory->bytes, 0, 0, 0));
    kv_status status = KV_CUDA(device, cuMemMap, base, memory->bytes, 0, handle, 0);
    if (status) {
        kv_cuda.cuMemAddressFree(base, memory->bytes);
        return status;
    }
    memory->base = base;
    CUmemAccessDesc rule = {location_of(device), access};
    return KV_CUDA(device, cuMemSetAccess, base, memory->bytes, &rule, 1);
}

static kv_status export(struct kv_device *device, CUmemGenericAllocationHandle handle, int *fd)
{
    int exported;
    KV_TRY(KV_CUDA(device, cuMemExportToShareableHandle, &exported, handle,
                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
    *fd = exported;

    /* Or every program that the engine starts would keep the pool's memory allocated. */
    return fcntl(exported, F_SETFD, FD_CLOEXEC) == 0 ? KV_OK : kv_fail_errno("fcntl");
}

static kv_status create(struct kv_device *device, uint64_t bytes, struct kv_memory *memory)
{
    CUmemAllocationProp kind = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                .location = location_of(device)};
    size_t unit;
    KV_TRY(
        KV_CUDA(device, cuMemGetAllocationGranularity, &unit, &kind, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
    memory->bytes = kv_round_up(kv_max(bytes, 1), unit);

    CUmemGenericAllocationHandle handle;
    KV_TRY_IN(KV_CUDA(device, cuMemCreate, &handle, memory->bytes, &kind, 0), "cannot allocate a pool of %s",
              kv_size_text(memory->bytes).text);
    kv_status status = map(device, handle, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, memory);
    if (!status)
        status = export(device, handle, &memory->fd);
    kv_cuda.cuMemRelease(handle);
    return status;
}

kv_status kv_cuda_allocate(struct kv_device *device, uint64_t bytes, struct kv_memory *memory)
{
    struct kv_batch batch;
    *memory = (struct kv_memory){.fd = -1};
    kv_status status = kv_batch_open(&batch, device, 0, KV_NO_DEADLINE);
    if (!status)
        status = create(device, bytes, memory);
    if (!status)
        status = kv_batch_clear(&batch, memory->base, memory->bytes);
    status = kv_batch_close(&batch, status);
    if (status)
        kv_cuda_release(device, memory);
    return status;
}

kv_status kv_cuda_check_peer_access(struct kv_device *device, const char *owner)
{
    int ordinal;
    CUdevice peer;
    int can_access;
    if (strcmp(owner, device->uuid) == 0)
        return KV_OK;
    KV_TRY(kv_cuda_find_by_uuid(device, owner, &ordinal));
    KV_TRY(KV_CUDA(device, cuDeviceGet, &peer, ordinal));
    KV_TRY(KV_CUDA(device, cuDeviceCanAccessPeer, &can_access, device->gpu->device, peer));
    return can_access
               ? KV_OK
               : kv_fail(KV_UNSUPPORTED, "GPU %d has no peer access to GPU %d", device->ordinal, ordinal);
}

static kv_status map_foreign(struct kv_device *device, int fd, const char *owner, bool writable,
                             struct kv_memory *memory)
{
    CUmemGenericAllocationHandle handle;
    KV_TRY(kv_cuda_check_peer_access(device, owner));
    KV_TRY(KV_CUDA(device, cuMemImportFromShareableHandle, &handle, (void *)(intptr_t)fd,
                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    kv_status status =
        map(device, handle, writable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ,
            memory);
    kv_cuda.cuMemRelease(handle);
    if (status)
        kv_cuda_release(device, memory);
    return status;
}

/* Containers, MIG and virtual machines forbid sharing in ways that the driver has no one error for. */
kv_status kv_cuda_import(struct kv_device *device, int fd, uint64_t bytes, const char *owner, bool writable,
                         struct kv_memory *memory)
{
    kv_status status;
    *memory = (struct kv_memory){.bytes = bytes, .fd = -1};
    KV_ENTERED(device, status, map_foreign(device, fd, owner, writable, memory));
    return status == KV_SYSTEM || status == KV_DENIED ? KV_UNSUPPORTED : status;
}

void kv_cuda_release(struct kv_device *device, struct kv_memory *memory)
{
    struct kv_visit visit;
    kv_device_enter_to_release(device, &visit);
    if (memory->base) {
        kv_cuda.cuMemUnmap(memory->base, memory->bytes);
        kv_cuda.cuMemAddressFree(memory->base, memory->bytes);
    }
    kv_cuda_leave(device, &visit);
    memory->base = 0;
    kv_close(&memory->fd);
}

static kv_status register_host(struct kv_device *device, void *host, uint64_t bytes, bool writable,
                               uintptr_t *address)
{
    CUdeviceptr mapped;
    unsigned flags = CU_MEMHOSTREGISTER_DEVICEMAP | (writable ? 0 : CU_MEMHOSTREGISTER_READ_ONLY);
    KV_TRY_IN(KV_CUDA(device, cuMemHostRegister, host, bytes, flags), "cannot pin %s of host memory",
              kv_size_text(bytes).text);
    kv_status status = KV_CUDA(device, cuMemHostGetDevicePointer, &mapped, host, 0);
    if (status)
        kv_cuda.cuMemHostUnregister(host);
    else
        *address = mapped;
    return status;
}

kv_status kv_cuda_pin(struct kv_device *device, void *host, uint64_t bytes, bool writable, uintptr_t *address)
{
    KV_RETURN_ENTERED(device, register_host(device, host, bytes, writable, address));
}

void kv_cuda_unpin(struct kv_device *device, void *host)
{
    struct kv_visit visit;
    kv_device_enter_to_release(device, &visit);
    kv_cuda.cuMemHostUnregister(host);
    kv_cuda_leave(device, &visit);
}

static kv_status allocate_plainly(struct kv_device *device, uint64_t bytes, uintptr_t *buffer)
{
    CUdeviceptr allocated;
    KV_TRY_IN(KV_CUDA(device, cuMemAlloc, &allocated, bytes), "cannot allocate %s of staging",
              kv_size_text(bytes).text);
    *buffer = allocated;
    return KV_OK;
}

kv_status kv_cuda_allocate_buffer(struct kv_device *device, uint64_t bytes, uintptr_t *buffer)
{
    KV_RETURN_ENTERED(device, allocate_plainly(device, bytes, buffer));
}

void kv_cuda_release_buffer(struct kv_device *device, uintptr_t buffer)
{
    struct kv_visit visit;
    kv_device_enter_to_release(device, &visit);
    kv_cuda.cuMemFree(buffer);
    kv_cuda_leave(device, &visit);
}
