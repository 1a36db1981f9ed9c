/* Finds a GPU, joins its primary context, which is the one that PyTorch and the CUDA runtime use, and loads
 * the kernels. */
#include "device/cuda/open.h"

#include "device/cuda/gpu.h"

#include <stdlib.h>
#include <strings.h>

#define OLDEST_CAPABILITY 8
#define OVERLAPPING_CAPABILITY 9
#define DEFAULT_SHARE 4 /* of the multiprocessors; enough to fill NVLink */

kv_status kv_cuda_find_driver(void)
{
    const char *problem = kv_cuda_load();
    return problem ? kv_fail(KV_UNSUPPORTED, "there is no usable CUDA driver: %s", problem) : KV_OK;
}

/* Within a major version, older drivers run what newer compilers make. */
static kv_status start_driver(struct kv_device *device, int *count)
{
    int version;
    KV_TRY(kv_cuda_find_driver());
    if (KV_CUDA(device, cuInit, 0))
        return kv_context(KV_UNSUPPORTED, "the CUDA driver does not start");
    KV_TRY(KV_CUDA(device, cuDriverGetVersion, &version));
    if (version / 1000 < CUDA_VERSION / 1000)
        return kv_fail(KV_UNSUPPORTED, "the driver is for CUDA %d, and this build needs one for CUDA %d",
                       version / 1000, CUDA_VERSION / 1000);
    KV_TRY(KV_CUDA(device, cuDeviceGetCount, count));
    return *count ? KV_OK : kv_fail(KV_UNSUPPORTED, "the CUDA driver sees no GPU");
}

/* As nvidia-smi writes it. */
static kv_status get_uuid(struct kv_device *device, int ordinal, char text[KV_GPU_ID_BYTES])
{
    CUdevice handle;
    CUuuid uuid;
    KV_TRY(KV_CUDA(device, cuDeviceGet, &handle, ordinal));
    KV_TRY(KV_CUDA(device, cuDeviceGetUuid, &uuid, handle));
    kv_copy_text(text, KV_GPU_ID_BYTES, "GPU");
    for (size_t i = 0; i < sizeof uuid.bytes; i++)
        kv_append(text, KV_GPU_ID_BYTES, "%s%02x", i != 2 && i <= 10 && i % 2 == 0 ? "-" : "",
                  (unsigned char)uuid.bytes[i]);
    return KV_OK;
}

kv_status kv_cuda_find_by_uuid(struct kv_device *device, const char *uuid, int *ordinal)
{
    int count;
    KV_TRY(KV_CUDA(device, cuDeviceGetCount, &count));
    for (*ordinal = 0; *ordinal < count; ++*ordinal) {
        char text[KV_GPU_ID_BYTES];
        KV_TRY(get_uuid(device, *ordinal, text));
        if (strcasecmp(text, uuid) == 0)
            return KV_OK;
    }
    return kv_fail(KV_UNSUPPORTED,
                   "%s is not among the GPUs that this process sees; check CUDA_VISIBLE_DEVICES", uuid);
}

static kv_status identify(struct kv_device *device, const char *gpu, uint32_t rank)
{
    int count;
    KV_TRY(start_driver(device, &count));
    if (*gpu == 'G')
        KV_TRY(kv_cuda_find_by_uuid(device, gpu, &device->ordinal));
    else
        device->ordinal = *gpu ? (int)strtol(gpu, NULL, 10) : (int)(rank % (uint32_t)count);
    if (device->ordinal >= count)
        return kv_fail(KV_UNSUPPORTED, "there is no cuda:%d, since this process sees %d GPU%s",
                       device->ordinal, count, count == 1 ? "" : "s");

    KV_TRY(KV_CUDA(device, cuDeviceGet, &device->gpu->device, device->ordinal));
    KV_TRY(KV_CUDA(device, cuDeviceGetPCIBusId, device->bus_id, sizeof device->bus_id, device->gpu->device));
    return get_uuid(device, device->ordinal, device->uuid);
}

static kv_status get_attribute(struct kv_device *device, CUdevice_attribute attribute, int *value)
{
    return KV_CUDA(device, cuDeviceGetAttribute, value, attribute, device->gpu->device);
}

static kv_status check_abilities(struct kv_device *device)
{
    int capability;
    int maps;
    int shares;
    KV_TRY(get_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &capability));
    KV_TRY(get_attribute(device, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, &maps));
    KV_TRY(get_attribute(device, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, &shares));
    if (capability < OLDEST_CAPABILITY)
        return kv_fail(KV_UNSUPPORTED,
                       "GPU %d has compute capability %d, and the CUDA kernels need %d or more",
                       device->ordinal, capability, OLDEST_CAPABILITY);
    if (!maps || !shares)
        return kv_fail(KV_UNSUPPORTED, "GPU %d cannot share CUDA memory as file descriptors",
                       device->ordinal);
    device->gpu->overlaps_kernels = capability >= OVERLAPPING_CAPABILITY;
    return KV_OK;
}

static kv_status load_kernels(struct kv_device *device, uint64_t budget)
{
    static const char *const names[KV_KERNELS] = {"kv_copy", "kv_convert", "kv_hash"};
    struct kv_gpu *gpu = device->gpu;
    KV_TRY(KV_CUDA(device, cuModuleLoadData, &gpu->module, kv_cuda_kernels_image));
    for (int kernel = 0; kernel < KV_KERNELS; kernel++)
        KV_TRY(KV_CUDA(device, cuModuleGetFunction, &gpu->kernels[kernel], gpu->module, names[kernel]));
    KV_TRY(KV_CUDA(device, cuModuleGetFunction, &gpu->placing_kernels[0], gpu->module, "kv_place_copy"));
    KV_TRY(KV_CUDA(device, cuModuleGetFunction, &gpu->placing_kernels[1], gpu->module, "kv_place_convert"));
    KV_TRY(kv_cuda_load_attention(device));
    KV_TRY(kv_cuda_load_lora(device));

    int all;
    KV_TRY(get_attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &all));
    gpu->multiprocessors = (uint32_t)all;
    uint64_t wanted = budget ? kv_min(budget, all) : kv_divide_up(all, DEFAULT_SHARE);
    gpu->blocks = (uint32_t)kv_min(wanted, KV_CUDA_MOST_BLOCKS);
    if (wanted < (uint64_t)all)
        KV_TRY(KV_CUDA(device, cuEventCreate, &gpu->last_kernel, CU_EVENT_DISABLE_TIMING));
    return kv_queues_open(device);
}

static kv_status set_up(struct kv_device *device, const char *gpu, const struct kv_device_request *request)
{
    KV_TRY(identify(device, gpu, request->rank));
    KV_TRY(check_abilities(device));
    KV_TRY(KV_CUDA(device, cuDevicePrimaryCtxRetain, &device->gpu->context, device->gpu->device));
    KV_RETURN_ENTERED(device, load_kernels(device, request->multiprocessors));
}

static void leave_context(struct kv_device *device)
{
    struct kv_gpu *gpu = device->gpu;
    struct kv_visit visit;
    kv_device_enter_to_release(device, &visit);
    kv_queues_close(device);
    if (gpu->last_kernel)
        kv_cuda.cuEventDestroy(gpu->last_kernel);
    if (gpu->module)
        kv_cuda.cuModuleUnload(gpu->module);
    if (gpu->attention_module)
        kv_cuda.cuModuleUnload(gpu->attention_module);
    if (gpu->lora_module)
        kv_cuda.cuModuleUnload(gpu->lora_module);
    kv_cuda_leave(device, &visit);
    kv_cuda.cuDevicePrimaryCtxRelease(gpu->device);
}

static void close_gpu(struct kv_device *device)
{
    if (device->gpu->context)
        leave_context(device);
    pthread_mutex_destroy(&device->gpu->lock);
    free(device->gpu);
    device->gpu = NULL;
    device->ops = &kv_host_ops;
    *device->uuid = *device->bus_id = '\0';
}

static const struct kv_device_ops cuda_ops = {
    .name = "cuda",
    .close = close_gpu,
    .available = kv_cuda_available,
    .allocate = kv_cuda_allocate,
    .import = kv_cuda_import,
    .release = kv_cuda_release,
    .check_address = kv_cuda_check_address,
    .share_allocation = kv_cuda_share_allocation,
    .open_allocation = kv_cuda_open_allocation,
    .close_allocation = kv_cuda_close_allocation,
    .pin = kv_cuda_pin,
    .unpin = kv_cuda_unpin,
    .begin = kv_cuda_begin,
    .execute = kv_cuda_execute,
    .clear = kv_cuda_clear,
    .hash = kv_cuda_hash,
    .read_word = kv_cuda_read_word,
    .wait = kv_cuda_wait,
    .end = kv_cuda_end,
    .place = kv_cuda_place,
    .attend = kv_cuda_attend,
    .merge = kv_cuda_merge,
    .rotate = kv_cuda_rotate,
    .attention_scratch = kv_cuda_attention_scratch,
    .adapt = kv_cuda_adapt,
    .adapt_scratch = kv_cuda_adapt_scratch,
    .is_capturing = kv_cuda_is_capturing,
    .upload = kv_cuda_upload,
    .download = kv_cuda_download,
    .allocate_buffer = kv_cuda_allocate_buffer,
    .release_buffer = kv_cuda_release_buffer,
    .enter = kv_cuda_enter,
    .leave = kv_cuda_leave,
    .raise_fence = kv_cuda_raise_fence,
    .test_fence = kv_cuda_test_fence,
    .follow_fence = kv_cuda_follow_fence,
    .drop_fence = kv_cuda_drop_fence,
};

kv_status kv_cuda_open(struct kv_device *device, const char *gpu, const struct kv_device_request *request)
{
    device->gpu = malloc(sizeof *device->gpu);
    if (!device->gpu)
        return kv_fail_memory();
    *device->gpu = (struct kv_gpu){.lock = PTHREAD_MUTEX_INITIALIZER, .idle_fd = -1};
    device->ops = &cuda_ops;
    kv_status status = set_up(device, gpu, request);
    if (status)
        close_gpu(device);
    return status;
}

static kv_status survey_peers(struct kv_device *device, int count, uint64_t *peers)
{
    for (int ordinal = 0; ordinal < count; ordinal++) {
        CUdevice peer;
        int reaches = 0;
        KV_TRY(KV_CUDA(device, cuDeviceGet, &peer, ordinal));
        if (ordinal != device->ordinal)
            KV_TRY(KV_CUDA(device, cuDeviceCanAccessPeer, &reaches, device->gpu->device, peer));
        *peers |= (uint64_t)(reaches != 0) << ordinal;
    }
    return KV_OK;
}

static kv_status survey_gpu(struct kv_device *device, int count, struct kv_gpu_facts *facts)
{
    CUdevice *handle = &device->gpu->device;
    size_t bytes;
    int has_dma_buf;
    KV_TRY(KV_CUDA(device, cuDeviceGet, handle, device->ordinal));
    KV_TRY(KV_CUDA(device, cuDeviceGetName, facts->name, sizeof facts->name, *handle));
    KV_TRY(KV_CUDA(device, cuDeviceGetPCIBusId, facts->bus_id, sizeof facts->bus_id, *handle));
    KV_TRY(get_uuid(device, device->ordinal, facts->uuid));
    KV_TRY(KV_CUDA(device, cuDeviceTotalMem, &bytes, *handle));
    facts->memory_bytes = bytes;
    KV_TRY(get_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &facts->major));
    KV_TRY(get_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &facts->minor));
    KV_TRY(get_attribute(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, &has_dma_buf));
    facts->has_dma_buf = has_dma_buf;
    KV_TRY(survey_peers(device, count, &facts->peers));
    return check_abilities(device);
}

kv_status kv_cuda_survey(struct kv_gpu_survey *survey)
{
    struct kv_gpu gpu = {0};
    struct kv_device device = {.gpu = &gpu};
    int count;
    survey->built_version = CUDA_VERSION;
    KV_TRY(kv_cuda_find_driver());
    KV_TRY(KV_CUDA(&device, cuDriverGetVersion, &survey->driver_version));
    KV_TRY(start_driver(&device, &count));

    survey->count = (int)kv_min(count, KV_MOST_SURVEYED_GPUS);
    for (; device.ordinal < survey->count; device.ordinal++) {
        struct kv_gpu_facts *facts = &survey->gpus[device.ordinal];
        if (survey_gpu(&device, survey->count, facts))
            kv_copy_text(facts->problem, sizeof facts->problem, kv_last_error());
    }
    return KV_OK;
}
