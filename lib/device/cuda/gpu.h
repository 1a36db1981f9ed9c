/* The inside of the CUDA back end. Unless it says otherwise, a function needs the device to be entered. */
#ifndef KV_DEVICE_CUDA_GPU_H
#define KV_DEVICE_CUDA_GPU_H

#include "cuda/jobs.h"
#include "device/batch.h"
#include "device/cuda/api.h"
#include "device/cuda/tiling.h"

enum kv_kernel { KV_COPY_KERNEL, KV_CONVERT_KERNEL, KV_HASH_KERNEL, KV_KERNELS };

/* Enough to keep a kernel and both copy engines busy at once. */
#define KV_MOST_QUEUES 4

#define KV_LORA_DTYPES 3 /* from KV_F32 on */

struct kv_gpu {
    CUdevice device;
    CUcontext context;
    CUmodule module;
    CUfunction kernels[KV_KERNELS];
    CUfunction placing_kernels[2]; /* to copy, and to convert */
    CUmodule attention_module;
    CUfunction attention_kernels[KV_ATTENTION_KERNELS];
    CUmodule lora_module;
    CUfunction lora_kernels[KV_LORA_DTYPES][2]; /* to shrink, and to expand */
    bool overlaps_kernels;
    int shared_bytes; /* the most that a block may have */
    uint32_t multiprocessors;
    uint32_t blocks; /* the budget of them */

    pthread_mutex_t lock;
    CUevent last_kernel; /* where the budget is not the whole GPU, each kernel waits for this */
    _Atomic size_t queues_tried;
    int idle_fd; /* a semaphore that counts the idle queues */
    size_t idle_count;
    struct kv_queue *idle[KV_MOST_QUEUES];
};

/* The fat binaries of kernels/cuda/. */
extern const unsigned char kv_cuda_kernels_image[];
extern const unsigned char kv_cuda_attention_image[];
extern const unsigned char kv_cuda_lora_image[];

/* context.c. Turns a result into a status and a sentence, and notes a lost device. */
kv_status kv_cuda_check(struct kv_device *device, CUresult result, const char *call);

#define KV_CUDA(device, call, ...) kv_cuda_check(device, kv_cuda.call(__VA_ARGS__), #call)

/* A stream that neither waits for the legacy default stream nor holds it up. */
kv_status kv_cuda_create_stream(struct kv_device *device, CUstream *stream);

/* Waits, whatever anyone's deadline, for work that is sure to end; if it does not, the device is lost. */
kv_status kv_cuda_drain(struct kv_device *device, CUstream stream);

/* Among the GPUs that this process sees; KV_UNSUPPORTED if it is none of them. Need not be entered. */
kv_status kv_cuda_find_by_uuid(struct kv_device *device, const char *uuid, int *ordinal);

/* memory.c. KV_UNSUPPORTED unless this GPU can read the memory of the one with that UUID. */
kv_status kv_cuda_check_peer_access(struct kv_device *device, const char *owner);

/* The entries of the operations table, which enter the device themselves. */
#define KV_CUDA_OP(name) __typeof__(*kv_host_ops.name) kv_cuda_##name
KV_CUDA_OP(available);
KV_CUDA_OP(allocate);
KV_CUDA_OP(import);
KV_CUDA_OP(release);
KV_CUDA_OP(check_address);
KV_CUDA_OP(share_allocation);
KV_CUDA_OP(open_allocation);
KV_CUDA_OP(close_allocation);
KV_CUDA_OP(pin);
KV_CUDA_OP(unpin);
KV_CUDA_OP(allocate_buffer);
KV_CUDA_OP(release_buffer);
KV_CUDA_OP(begin);
KV_CUDA_OP(execute);
KV_CUDA_OP(clear);
KV_CUDA_OP(hash);
KV_CUDA_OP(read_word);
KV_CUDA_OP(wait);
KV_CUDA_OP(end);
KV_CUDA_OP(place);
KV_CUDA_OP(attend);
KV_CUDA_OP(merge);
KV_CUDA_OP(rotate);
KV_CUDA_OP(attention_scratch);
KV_CUDA_OP(adapt);
KV_CUDA_OP(adapt_scratch);
KV_CUDA_OP(is_capturing);
KV_CUDA_OP(upload);
KV_CUDA_OP(download);
KV_CUDA_OP(enter);
KV_CUDA_OP(leave);
KV_CUDA_OP(raise_fence);
KV_CUDA_OP(test_fence);
KV_CUDA_OP(follow_fence);
KV_CUDA_OP(drop_fence);

struct kv_cuda_grid {
    uint32_t blocks[2];
    uint32_t threads;
    uint32_t shared_bytes;
    bool is_early; /* the kernel itself awaits those before it */
};

/* place.c. For a kernel with one parameter, on a stream that may turn out to be another GPU's. */
kv_status kv_cuda_launch_for_caller(struct kv_device *device, CUstream stream, CUfunction kernel,
                                    struct kv_cuda_grid grid, const void *parameter);

/* attend.c */
kv_status kv_cuda_load_attention(struct kv_device *device);

/* adapt.c */
kv_status kv_cuda_load_lora(struct kv_device *device);

/* queues.c. The first queue is made at once, so that a full GPU cannot stop transfers later. */
kv_status kv_queues_open(struct kv_device *device);
void kv_queues_close(struct kv_device *device);

/* jobs.c: pure arithmetic. Each gives the job's number of tiles in `tiles.end`. The job may later be moved by
 * any multiple of the lowest bit of each end's `shifts`. */
kv_status kv_cuda_copy_job(const struct kv_box *box, const uint64_t shifts[KV_ENDS],
                           struct kv_cuda_copy *job);
kv_status kv_cuda_conversion_job(const struct kv_box *box, const uint64_t shifts[KV_ENDS],
                                 struct kv_cuda_conversion *job);

#endif
