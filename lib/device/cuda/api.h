/* The CUDA driver, loaded at first use. kv-bench and the tests build this in too, for calls of their own. */
#ifndef KV_DEVICE_CUDA_API_H
#define KV_DEVICE_CUDA_API_H

#include "base/library.h"

#include <cuda.h>

/* clang-format off */
#define KV_CUDA_FUNCTIONS(X) \
    X(cuInit) X(cuDriverGetVersion) X(cuGetErrorName) X(cuGetErrorString) \
    X(cuDeviceCanAccessPeer) X(cuDeviceGet) X(cuDeviceGetAttribute) X(cuDeviceGetCount) \
    X(cuDeviceGetName) X(cuDeviceGetPCIBusId) X(cuDeviceGetUuid) X(cuDeviceTotalMem) \
    X(cuDevicePrimaryCtxRelease) X(cuDevicePrimaryCtxRetain) \
    X(cuCtxGetStreamPriorityRange) X(cuCtxPopCurrent) X(cuCtxPushCurrent) \
    X(cuThreadExchangeStreamCaptureMode) \
    X(cuMemAddressFree) X(cuMemAddressReserve) X(cuMemCreate) X(cuMemExportToShareableHandle) \
    X(cuMemGetAllocationGranularity) X(cuMemImportFromShareableHandle) X(cuMemMap) X(cuMemRelease) \
    X(cuMemSetAccess) X(cuMemUnmap) \
    X(cuMemAlloc) X(cuMemFree) X(cuMemFreeHost) X(cuMemGetInfo) X(cuMemHostAlloc) \
    X(cuMemHostGetDevicePointer) X(cuMemHostRegister) X(cuMemHostUnregister) \
    X(cuIpcCloseMemHandle) X(cuIpcGetMemHandle) X(cuIpcOpenMemHandle) \
    X(cuMemGetAddressRange) X(cuPointerGetAttribute) \
    X(cuMemcpyDtoDAsync) X(cuMemcpyDtoHAsync) X(cuMemcpyHtoDAsync) X(cuMemsetD8Async) \
    X(cuStreamCreateWithPriority) X(cuStreamDestroy) X(cuStreamIsCapturing) X(cuStreamQuery) \
    X(cuStreamSynchronize) X(cuStreamWaitEvent) \
    X(cuEventCreate) X(cuEventDestroy) X(cuEventQuery) X(cuEventRecord) \
    X(cuFuncSetAttribute) X(cuLaunchKernel) X(cuLaunchKernelEx) \
    X(cuModuleGetFunction) X(cuModuleLoadData) X(cuModuleUnload)
/* clang-format on */

struct kv_cuda_api {
    KV_CUDA_FUNCTIONS(KV_LIBRARY_MEMBER)
};

/* Filled in once kv_cuda_load has succeeded. */
extern struct kv_cuda_api kv_cuda;

/* NULL, or why the driver cannot be loaded. Makes no call to it. Thread-safe. */
const char *kv_cuda_load(void);

#endif
