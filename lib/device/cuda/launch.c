/* The steps of a batch on a GPU. Jobs collect in pinned memory, where the kernel reads them, and go in one
 * launch.
 */
#include "device/cuda/queue.h"

#include <stddef.h>

#define MOST_TILES (1U << 30)
#define FEWEST_TILES_IN_A_BLOCK 4 /* a warp for each of a multiprocessor's schedulers */
#define MOST_WAITING_BOXES 512

struct job_array {
    size_t offset;
    size_t job_bytes;
    uint32_t capacity;
};

#define JOB_ARRAY(member) \
    { \
        offsetof(struct kv_job_memory, member), sizeof(((struct kv_job_memory *)0)->member[0]), \
            KV_COUNT(((struct kv_job_memory *)0)->member) \
    }

static const struct job_array arrays[KV_KERNELS] = {JOB_ARRAY(copies), JOB_ARRAY(conversions),
                                                    JOB_ARRAY(hashes)};

static size_t offset_of_job(enum kv_kernel kernel, uint32_t index)
{
    return arrays[kernel].offset + index * arrays[kernel].job_bytes;
}

static struct kv_cuda_tiles *job_at(const struct kv_queue *queue, enum kv_kernel kernel, uint32_t index)
{
    return (struct kv_cuda_tiles *)(void *)((char *)queue->jobs + offset_of_job(kernel, index));
}

static void deal_jobs(const struct kv_queue *queue, enum kv_kernel kernel, uint32_t blocks,
                      struct kv_cuda_launch *launch)
{
    const struct kv_job_list *list = &queue->lists[kernel];
    uint32_t job = list->launched;
    for (uint32_t block = 0; block <= blocks; block++) {
        uint32_t tile = KV_CUDA_FIRST_TILE(list->tiles, block, blocks);
        while (job + 1 < list->count && job_at(queue, kernel, job)->end <= tile)
            job++;
        launch->first_job[block] = (uint16_t)(job - list->launched);
    }
}

static kv_status start_kernel(struct kv_batch *batch, enum kv_kernel kernel, uint32_t blocks,
                              struct kv_cuda_launch *launch)
{
    void *parameters[] = {launch};
    return KV_CUDA(batch->device, cuLaunchKernel, batch->device->gpu->kernels[kernel], blocks, 1, 1,
                   KV_CUDA_THREADS, 1, 1, 0, batch->queue->stream, parameters, NULL);
}

/* One kernel at a time, whichever its queue, keeps all transfers together within the budget. */
static kv_status start_kernel_in_turn(struct kv_batch *batch, enum kv_kernel kernel, uint32_t blocks,
                                      struct kv_cuda_launch *launch)
{
    struct kv_device *device = batch->device;
    pthread_mutex_lock(&device->gpu->lock);
    kv_status status = KV_CUDA(device, cuStreamWaitEvent, batch->queue->stream, device->gpu->last_kernel, 0);
    if (!status)
        status = start_kernel(batch, kernel, blocks, launch);
    if (!status)
        status = KV_CUDA(device, cuEventRecord, device->gpu->last_kernel, batch->queue->stream);
    pthread_mutex_unlock(&device->gpu->lock);
    return status;
}

static kv_status launch_waiting(struct kv_batch *batch, enum kv_kernel kernel)
{
    struct kv_queue *queue = batch->queue;
    struct kv_job_list *list = &queue->lists[kernel];
    const struct kv_gpu *gpu = batch->device->gpu;
    if (list->tiles == 0)
        return KV_OK;

    struct kv_cuda_launch launch = {queue->jobs_on_gpu + offset_of_job(kernel, list->launched), queue->total,
                                    .tiles = list->tiles};
    uint32_t blocks = (uint32_t)kv_min(gpu->blocks, kv_divide_up(list->tiles, FEWEST_TILES_IN_A_BLOCK));
    deal_jobs(queue, kernel, blocks, &launch);
    list->launched = list->count;
    list->tiles = 0;
    queue->busy = true;
    return (gpu->last_kernel ? start_kernel_in_turn : start_kernel)(batch, kernel, blocks, &launch);
}

static kv_status launch_boxes(struct kv_batch *batch)
{
    KV_TRY(launch_waiting(batch, KV_COPY_KERNEL));
    return launch_waiting(batch, KV_CONVERT_KERNEL);
}

/* Boxes and hashes never wait at the same time, so the order here is of no matter. */
static kv_status launch_all(struct kv_batch *batch)
{
    KV_TRY(launch_boxes(batch));
    return launch_waiting(batch, KV_HASH_KERNEL);
}

kv_status kv_cuda_wait(struct kv_batch *batch)
{
    struct kv_queue *queue = batch->queue;
    KV_TRY(launch_all(batch));
    kv_status status = queue->busy ? kv_cuda_drain(batch->device, queue->stream) : KV_OK;
    queue->busy = false;
    memset(queue->lists, 0, sizeof queue->lists);
    return status;
}

/* Gives the place for the next job, which `add_job` then counts. */
static kv_status make_room(struct kv_batch *batch, enum kv_kernel kernel, void **job)
{
    const struct kv_job_list *list = &batch->queue->lists[kernel];
    if (list->count == arrays[kernel].capacity || list->tiles >= MOST_TILES)
        KV_TRY(kv_cuda_wait(batch));
    *job = job_at(batch->queue, kernel, list->count);
    return KV_OK;
}

static void add_job(struct kv_queue *queue, enum kv_kernel kernel)
{
    struct kv_job_list *list = &queue->lists[kernel];
    struct kv_cuda_tiles *tiles = job_at(queue, kernel, list->count++);
    tiles->first = list->tiles;
    list->tiles = tiles->end += tiles->first;
}

static kv_status add_box(struct kv_batch *batch, const struct kv_box *box)
{
    static const uint64_t unmoved[KV_ENDS];
    enum kv_kernel kernel = kv_box_converts(box) ? KV_CONVERT_KERNEL : KV_COPY_KERNEL;
    void *job;
    KV_TRY(make_room(batch, kernel, &job));
    KV_TRY(kernel == KV_COPY_KERNEL ? kv_cuda_copy_job(box, unmoved, job)
                                    : kv_cuda_conversion_job(box, unmoved, job));
    add_job(batch->queue, kernel);
    return KV_OK;
}

/* Launches start small and grow. So the GPU starts early, and has work while the next is planned.
 */
kv_status kv_cuda_execute(struct kv_batch *batch, const struct kv_box *boxes, size_t count)
{
    KV_TRY(launch_waiting(batch, KV_HASH_KERNEL));
    for (size_t i = 0; i < count; i++)
        KV_TRY(add_box(batch, &boxes[i]));
    for (enum kv_kernel kernel = KV_COPY_KERNEL; kernel <= KV_CONVERT_KERNEL; kernel++) {
        const struct kv_job_list *list = &batch->queue->lists[kernel];
        if (list->count - list->launched >= kv_min(list->launched, MOST_WAITING_BOXES))
            KV_TRY(launch_waiting(batch, kernel));
    }
    return KV_OK;
}

kv_status kv_cuda_hash(struct kv_batch *batch, struct kv_hashed_rows rows, uintptr_t total)
{
    void *job;
    KV_TRY(total == batch->queue->total ? launch_boxes(batch) : launch_all(batch));
    KV_TRY(make_room(batch, KV_HASH_KERNEL, &job));
    struct kv_cuda_tiles tiles = {0, (uint32_t)kv_divide_up(rows.count, KV_CUDA_WARP)};
    *(struct kv_cuda_hash *)job = (struct kv_cuda_hash){tiles, rows.at, rows.seed, rows.count, rows.bytes};
    batch->queue->total = total;
    add_job(batch->queue, KV_HASH_KERNEL);
    return KV_OK;
}

/* For a step that is not a kernel. */
static kv_status catch_up(struct kv_batch *batch)
{
    KV_TRY(launch_all(batch));
    batch->queue->busy = true;
    return KV_OK;
}

kv_status kv_cuda_clear(struct kv_batch *batch, uintptr_t at, uint64_t bytes)
{
    KV_TRY(catch_up(batch));
    return KV_CUDA(batch->device, cuMemsetD8Async, at, 0, bytes, batch->queue->stream);
}

kv_status kv_cuda_upload(struct kv_batch *batch, uintptr_t to, const void *from, uint64_t bytes)
{
    KV_TRY(catch_up(batch));
    return KV_CUDA(batch->device, cuMemcpyHtoDAsync, to, from, bytes, batch->queue->stream);
}

kv_status kv_cuda_download(struct kv_batch *batch, void *to, uintptr_t from, uint64_t bytes)
{
    KV_TRY(catch_up(batch));
    return KV_CUDA(batch->device, cuMemcpyDtoHAsync, to, from, bytes, batch->queue->stream);
}

kv_status kv_cuda_read_word(struct kv_batch *batch, uintptr_t at, uint64_t *word)
{
    KV_TRY(kv_cuda_download(batch, &batch->queue->jobs->word, at, sizeof *word));
    KV_TRY(kv_cuda_wait(batch));
    *word = batch->queue->jobs->word;
    return KV_OK;
}
