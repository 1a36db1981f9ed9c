/* A device holds memory and executes boxes: the host, or one GPU. Everything here is thread-safe. */
#ifndef KV_DEVICE_DEVICE_H
#define KV_DEVICE_DEVICE_H

#include "base/deadline.h"
#include "base/numbers.h"
#include "base/text.h"
#include "base/workers.h"
#include "plan/box.h"

#define KV_GPU_ID_BYTES 48
#define KV_IPC_HANDLE_BYTES 64

struct kv_memory {
    uintptr_t base;
    uint64_t bytes;
    int fd; /* lets another process import the memory; -1 if there is none */
};

/* One of an engine's own allocations on a GPU, as legacy IPC shares it. */
struct kv_allocation {
    uintptr_t base;
    uint64_t bytes;
    char handle[KV_IPC_HANDLE_BYTES];
};

/* Adjacent rows in the device's memory. Each is hashed with a seed that is one more than the last one's. */
struct kv_hashed_rows {
    uintptr_t at;
    uint64_t seed;
    uint32_t count;
    uint32_t bytes; /* of each */
};

/* A strand at `count` pairs of places. A place is a page times `block` plus a token; where `block` is 0, a
 * token. A pair with a negative place is left out, and no target may be another pair's source. */
struct kv_placing {
    struct kv_strand strand;
    uintptr_t places[2]; /* arrays of int64_t that the device can read; 0 for 0, 1, 2 and so on */
    uint32_t block[2];
    uintptr_t count_at; /* on a GPU: a uint32_t that lowers the count when the work runs, or 0 */
    uint32_t count;
};

/* What a thread had before it made a device its current one. */
struct kv_visit {
    bool has_context;
    bool has_mode;
    int mode;
};

struct kv_device;
struct kv_batch;
struct kv_fence;
struct kv_attention_job;
struct kv_attention_kernels;
struct kv_merge_job;
struct kv_lora_job;

struct kv_device_ops {
    const char *name;
    void (*close)(struct kv_device *device);
    uint64_t (*available)(struct kv_device *device);

    /* Zeroed, and already faulted in. */
    kv_status (*allocate)(struct kv_device *device, uint64_t bytes, struct kv_memory *memory);

    /* Maps what another process has allocated on the same kind of device, on the GPU `owner` if on
     * any. KV_UNSUPPORTED if this device cannot reach it. The file descriptor stays the caller's. */
    kv_status (*import)(struct kv_device *device, int fd, uint64_t bytes, const char *owner, bool writable,
                        struct kv_memory *memory);
    void (*release)(struct kv_device *device, struct kv_memory *memory);

    /* KV_INVALID unless a caller's address is in this device's memory. */
    kv_status (*check_address)(struct kv_device *device, uintptr_t address);

    /* Lets the device reach whole pages of host memory, at *address. */
    kv_status (*pin)(struct kv_device *device, void *host, uint64_t bytes, bool writable, uintptr_t *address);
    void (*unpin)(struct kv_device *device, void *host);

    /* batch.h wraps these. */
    kv_status (*begin)(struct kv_batch *batch);
    kv_status (*execute)(struct kv_batch *batch, const struct kv_box *boxes, size_t count);
    kv_status (*clear)(struct kv_batch *batch, uintptr_t at, uint64_t bytes);
    kv_status (*hash)(struct kv_batch *batch, struct kv_hashed_rows rows, uintptr_t total);
    kv_status (*read_word)(struct kv_batch *batch, uintptr_t at, uint64_t *word);
    kv_status (*wait)(struct kv_batch *batch);
    void (*end)(struct kv_batch *batch);

    /* On the caller's stream, without a wait. */
    kv_status (*place)(struct kv_device *device, void *stream, const struct kv_placing *placing);
    kv_status (*attend)(struct kv_device *device, void *stream, const struct kv_attention_job *job);
    kv_status (*merge)(struct kv_device *device, void *stream, const struct kv_merge_job *job);

    /* Likewise. Only rotates the job's queries, of which there is one for each key head, into its output. */
    kv_status (*rotate)(struct kv_device *device, void *stream, const struct kv_attention_job *job);

    /* The bytes that `attend` needs. They do not depend on the pass, so a graph needs no more than its trial.
     */
    uint64_t (*attention_scratch)(struct kv_device *device, const struct kv_attention_job *job);

    /* Applies adapters, on the caller's stream too; and the bytes that this needs for so many rows, each head
     * of y counting as one. */
    kv_status (*adapt)(struct kv_device *device, void *stream, const struct kv_lora_job *job);
    uint64_t (*adapt_scratch)(struct kv_device *device, uint64_t rows, uint32_t max_rank);

    /* The rest is NULL for the host. */

    kv_status (*is_capturing)(struct kv_device *device, void *stream, bool *is_capturing);

    kv_status (*upload)(struct kv_batch *batch, uintptr_t to, const void *from, uint64_t bytes);
    kv_status (*download)(struct kv_batch *batch, void *to, uintptr_t from, uint64_t bytes);

    /* Device memory of the kind that other libraries recognise, and that no other process maps. */
    kv_status (*allocate_buffer)(struct kv_device *device, uint64_t bytes, uintptr_t *buffer);
    void (*release_buffer)(struct kv_device *device, uintptr_t buffer);

    /* Describes the allocation around an address; and maps one that another process has described, at a base
     * of its own. The second gives KV_UNSUPPORTED as `import` does. */
    kv_status (*share_allocation)(struct kv_device *device, uintptr_t address,
                                  struct kv_allocation *allocation);
    kv_status (*open_allocation)(struct kv_device *device, const char *owner,
                                 struct kv_allocation *allocation);
    void (*close_allocation)(struct kv_device *device, const struct kv_allocation *allocation);

    /* For calls into other libraries that use the thread's current GPU. Leave even after a failure. */
    kv_status (*enter)(struct kv_device *device, struct kv_visit *visit);
    void (*leave)(struct kv_device *device, struct kv_visit *visit);

    /* A fence is passed once the work that a caller had put on its stream has been done. *fence is NULL, or
     * one that has been passed and is to be used again. */
    kv_status (*raise_fence)(struct kv_device *device, void *stream, struct kv_fence **fence);
    kv_status (*test_fence)(struct kv_device *device, struct kv_fence *fence, bool *passed);
    kv_status (*follow_fence)(struct kv_device *device, void *stream, struct kv_fence *fence);
    void (*drop_fence)(struct kv_device *device, struct kv_fence *fence);
};

struct kv_device {
    const struct kv_device_ops *ops;
    struct kv_workers *workers;
    const struct kv_attention_kernels *attention; /* the host's */
    char fallback[KV_LABEL_BYTES];                /* why "auto" is not a GPU, or "" */

    struct kv_gpu *gpu; /* NULL for the host, as the rest is empty */
    int ordinal;
    char uuid[KV_GPU_ID_BYTES];
    char bus_id[KV_GPU_ID_BYTES];
    _Atomic bool lost; /* nothing will work on it again in this process */
};

extern const struct kv_device_ops kv_host_ops;

struct kv_device_request {
    const char *name; /* as in kv_pool_options */
    uint32_t rank;
    uint32_t threads;
    uint64_t multiprocessors;
};

/* Checks a name without any call to a driver, so that the process can still fork. */
kv_status kv_device_foresee(const char *name, bool *surely_host);

/* `device` starts as all zeros, and is to be closed even after a failure. */
kv_status kv_device_open(struct kv_device *device, const struct kv_device_request *request);
void kv_device_close(struct kv_device *device);

static inline kv_status kv_device_place(struct kv_device *device, void *stream,
                                        const struct kv_placing *placing)
{
    return placing->count ? device->ops->place(device, stream, placing) : KV_OK;
}

static inline kv_status kv_device_is_capturing(struct kv_device *device, void *stream, bool *is_capturing)
{
    *is_capturing = false;
    return device->gpu ? device->ops->is_capturing(device, stream, is_capturing) : KV_OK;
}

/* These do nothing on the host. */
kv_status kv_device_enter(struct kv_device *device, struct kv_visit *visit);
void kv_device_leave(struct kv_device *device, struct kv_visit *visit);

/* For letting go of something, which is worth trying even if entering fails. Keeps the thread's sentence. */
void kv_device_enter_to_release(struct kv_device *device, struct kv_visit *visit);

/* Enters, evaluates `call` unless that failed, leaves, and sets `status`. */
#define KV_ENTERED(device, status, call) \
    do { \
        struct kv_visit visit_; \
        (status) = kv_device_enter(device, &visit_); \
        if (!(status)) \
            (status) = (call); \
        kv_device_leave(device, &visit_); \
    } while (0)

#define KV_RETURN_ENTERED(device, call) \
    do { \
        kv_status status_; \
        KV_ENTERED(device, status_, call); \
        return status_; \
    } while (0)

/* A sensible number of threads for one of `sharers` processes. */
unsigned kv_default_threads(uint32_t sharers);

#endif
