/* Host memory: sealed memfd segments, on huge pages where the kernel has them. */
#include "device/attention/host.h"
#include "base/error.h"
#include "base/files.h"
#include "base/machine.h"
#include "base/numbers.h"
#include "base/shared.h"
#include "device/batch.h"
#include "device/digest.h"
#include "device/host_boxes.h"
#include "device/lora/host.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Linux 5.14 and 6.1 have these; the C library's headers may be older. */
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define HUGE_PAGE (2 * KV_MIB)
#define FAULTED_AT_ONCE (32 * HUGE_PAGE)
#define TASK_BYTES (256 * KV_KIB)

/* A huge page can be mapped whole only at an aligned address. */
static kv_status map_aligned(int fd, uint64_t bytes, int protection, struct kv_memory *memory)
{
    char *area = mmap(NULL, bytes + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (area == MAP_FAILED)
        return kv_fail_errno("cannot map %s", kv_size_text(bytes).text);

    size_t before = -(uintptr_t)area % HUGE_PAGE;
    if (mmap(area + before, bytes, protection, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
        kv_status status = kv_fail_errno("cannot map %s", kv_size_text(bytes).text);
        munmap(area, bytes + HUGE_PAGE);
        return status;
    }
    if (before)
        munmap(area, before);
    munmap(area + before + bytes, HUGE_PAGE - before);

    memory->base = (uintptr_t)(area + before);
    memory->bytes = bytes;
    madvise(area + before, bytes, MADV_HUGEPAGE);
    madvise(area + before, bytes, MADV_DONTDUMP);
    return KV_OK;
}

/* Most systems give shared memory no huge pages unless it is collapsed into them, which needs one small page
 * to be there first. They spare every reader a million page-table entries for each 4 GiB. */
static kv_status fault_in_part(void *context, size_t index)
{
    const struct kv_memory *memory = context;
    uint64_t offset = index * FAULTED_AT_ONCE;
    uint64_t bytes = kv_min(FAULTED_AT_ONCE, memory->bytes - offset);
    char *part = (char *)memory->base + offset;

    for (uint64_t at = 0; at < bytes; at += HUGE_PAGE)
        if (fallocate(memory->fd, 0, (off_t)(offset + at), 1) == 0)
            part[at] = 0;
    madvise(part, bytes, MADV_COLLAPSE);

    if (madvise(part, bytes, MADV_POPULATE_WRITE) == 0)
        return KV_OK;
    if (fallocate(memory->fd, 0, (off_t)offset, (off_t)bytes) != 0)
        return kv_fail(KV_NO_MEMORY, "the host has no memory for a pool of %s",
                       kv_size_text(memory->bytes).text);
    for (uint64_t at = 0; at < bytes; at += 4 * KV_KIB)
        part[at] = 0;
    return KV_OK;
}

static void release(struct kv_device *device, struct kv_memory *memory)
{
    (void)device;
    if (memory->base)
        munmap((void *)memory->base, memory->bytes);
    memory->base = 0;
    kv_close(&memory->fd);
}

static kv_status create_segment(struct kv_device *device, uint64_t bytes, struct kv_memory *memory)
{
    KV_TRY(kv_shared_create("kv-pool", bytes, &memory->fd));
    KV_TRY(map_aligned(memory->fd, bytes, PROT_READ | PROT_WRITE, memory));
    return kv_workers_run(device->workers, fault_in_part, memory, kv_divide_up(bytes, FAULTED_AT_ONCE));
}

static kv_status allocate(struct kv_device *device, uint64_t bytes, struct kv_memory *memory)
{
    *memory = (struct kv_memory){.fd = -1};
    uint64_t unit = bytes >= HUGE_PAGE ? HUGE_PAGE : (uint64_t)sysconf(_SC_PAGESIZE);
    kv_status status = create_segment(device, kv_round_up(kv_max(bytes, 1), unit), memory);
    if (status)
        release(device, memory);
    return status;
}

static kv_status import(struct kv_device *device, int fd, uint64_t bytes, const char *owner, bool writable,
                        struct kv_memory *memory)
{
    (void)device, (void)owner;
    *memory = (struct kv_memory){.fd = -1};
    KV_TRY(kv_shared_check(fd, bytes));
    KV_TRY(map_aligned(fd, bytes, writable ? PROT_READ | PROT_WRITE : PROT_READ, memory));
    if (writable) /* or an engine's steps would take the faults */
        madvise((void *)memory->base, bytes, MADV_POPULATE_WRITE);
    return KV_OK;
}

/* The kernel reports a byte that it cannot read, where this process would die of it. */
static kv_status check_address(struct kv_device *device, uintptr_t address)
{
    (void)device;
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return kv_fail_errno("pipe");
    bool is_readable = write(ends[1], (const void *)address, 1) == 1;
    kv_close(&ends[0]);
    kv_close(&ends[1]);
    return is_readable ? KV_OK : kv_fail(KV_INVALID, "%p is not in host memory", (void *)address);
}

static uint64_t available(struct kv_device *device)
{
    (void)device;
    return kv_available_memory();
}

static kv_status pin(struct kv_device *device, void *host, uint64_t bytes, bool writable, uintptr_t *address)
{
    (void)device, (void)bytes, (void)writable;
    *address = (uintptr_t)host;
    return KV_OK;
}

static void unpin(struct kv_device *device, void *host)
{
    (void)device, (void)host;
}

static kv_status begin(struct kv_batch *batch)
{
    batch->tally = (uintptr_t)&batch->host_tally;
    return KV_OK;
}

struct tasks {
    const struct kv_box *boxes;
    bool streaming;
    size_t first[KV_BATCH_BOXES + 1];
};

static kv_status execute_task(void *context, size_t index)
{
    const struct tasks *tasks = context;
    size_t first = tasks->first[index];
    kv_host_execute(kv_cpu_kernels(), tasks->boxes + first, tasks->first[index + 1] - first,
                    tasks->streaming);
    return KV_OK;
}

static kv_status execute(struct kv_batch *batch, const struct kv_box *boxes, size_t count)
{
    struct tasks tasks = {boxes, batch->manner & KV_STREAMING, {0}};
    size_t task_count = 0;
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        bytes += kv_box_bytes(&boxes[i]);
        if (i + 1 == count || (batch->manner & KV_PARALLEL && bytes >= TASK_BYTES)) {
            tasks.first[++task_count] = i + 1;
            bytes = 0;
        }
    }
    return kv_workers_run(batch->device->workers, execute_task, &tasks, task_count);
}

static kv_status clear(struct kv_batch *batch, uintptr_t at, uint64_t bytes)
{
    (void)batch;
    memset((void *)at, 0, bytes);
    return KV_OK;
}

static kv_status read_word(struct kv_batch *batch, uintptr_t at, uint64_t *word)
{
    (void)batch;
    memcpy(word, (const void *)at, sizeof *word);
    return KV_OK;
}

static kv_status hash(struct kv_batch *batch, struct kv_hashed_rows rows, uintptr_t total)
{
    uint64_t sum;
    read_word(batch, total, &sum);
    sum += kv_hash_on_host(rows);
    memcpy((void *)total, &sum, sizeof sum);
    return KV_OK;
}

/* Every step is done by the time it returns. */
static kv_status wait(struct kv_batch *batch)
{
    (void)batch;
    return KV_OK;
}

static void end(struct kv_batch *batch)
{
    (void)batch;
}

const struct kv_device_ops kv_host_ops = {
    .name = "cpu",
    .available = available,
    .allocate = allocate,
    .import = import,
    .release = release,
    .check_address = check_address,
    .pin = pin,
    .unpin = unpin,
    .begin = begin,
    .execute = execute,
    .clear = clear,
    .hash = hash,
    .read_word = read_word,
    .wait = wait,
    .end = end,
    .place = kv_host_place,
    .attend = kv_host_attend,
    .merge = kv_host_merge,
    .rotate = kv_host_rotate,
    .attention_scratch = kv_host_attention_scratch,
    .adapt = kv_host_adapt,
    .adapt_scratch = kv_host_adapt_scratch,
};
