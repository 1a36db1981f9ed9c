/* One rank's cache of LoRA adapters, in two tiers of pages, and applying them from there. A task is an
 * adapter under an id. kv-lora(3) has the rules. Calls are local to the rank and send no messages.
 *
 * Any thread may call at any time, except that a batch belongs to one thread at a time. Batches are destroyed
 * before their cache, and that before its pool. A `stream` is as in kv/pool.h. */
#ifndef KV_LORA_H
#define KV_LORA_H

#include <kv/adapter.h>
#include <kv/attention.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kv_lora_cache kv_lora_cache;
typedef struct kv_lora_batch kv_lora_batch;

/* On this rank, and rounded up to whole pages. At most one field is set. */
typedef struct kv_tier_size {
    uint64_t bytes;
    uint64_t module_layers; /* this many of the largest module, at rank 1 */
    double share;           /* of the tier's memory that is free now, between 0 and 1 */
} kv_tier_size;

typedef struct kv_lora_options {
    size_t size;
    kv_tier_size host; /* default: 1 GiB */

    /* Default: 2% of a GPU's free memory, but no more than the host tier. A host pool by default has one tier
     * that is both.
     */
    kv_tier_size device;

    uint64_t load_threads;   /* that fill the host tier in the background; default 1 */
    uint64_t upload_threads; /* that fill the device tier; default 1 */
    double timeout;          /* seconds that a call waits for them; default 60 */
} kv_lora_options;

/* The cache keeps its own copy of the model, which must be of the pool's layout. With no model it is
 * disabled: it holds no memory, accepts every call, has UINT64_MAX pages and gives every request no table. */
kv_status kv_lora_cache_create(kv_pool *pool, const kv_lora_model *model, const kv_lora_options *options,
                               kv_lora_cache **cache);
void kv_lora_cache_destroy(kv_lora_cache *cache);
bool kv_lora_is_enabled(const kv_lora_cache *cache);

/* Whether this host has the memory for such a cache on every rank of the model's layout. It touches no GPU,
 * and so may come before the ranks are forked. */
kv_status kv_lora_cache_check(const kv_lora_model *model, const kv_lora_options *options, bool on_gpus);

#define KV_LORA_PREFETCH 1U /* goes on to the device tier, if that has pages free or idle */
#define KV_LORA_REPLACE 2U  /* takes the place of other weights under the id, unless a request has those */
#define KV_LORA_PIN 4U      /* as kv_lora_pin */

/* The weights are `adapter`, or those at `path`; with neither, the task must be cached. */
typedef struct kv_lora_source {
    size_t size;
    uint64_t flags;
    kv_adapter *adapter;
    const char *path;
    const kv_adapter_options *options; /* for `path`; the default of its timeout is the cache's */
} kv_lora_source;

/* Returns once the task is in the host tier. KV_EXISTS if the id has other weights, and KV_BUSY if those are
 * to be replaced and are in use. KV_FULL if too few pages are free or idle; nothing has then been evicted. */
kv_status kv_lora_load(kv_lora_cache *cache, const char *task, const kv_lora_source *source);

/* Makes the request an active one of the task, and leaves the loading to the background. It fails at once
 * for what it can see, such as KV_NOT_CACHED or KV_FULL; kv_lora_ensure reports the rest. A NULL task is a
 * request without an adapter, of which the cache keeps no record. */
kv_status kv_lora_add_request(kv_lora_cache *cache, uint64_t request, const char *task,
                              const kv_lora_source *source);

/* A task stays on the device while it has an active request, and on the host while it has a paused one too.
 */
typedef enum kv_request_state {
    KV_REQUEST_ACTIVE = 1,
    KV_REQUEST_PAUSED = 2,
    KV_REQUEST_DONE = 3,
} kv_request_state;

/* The task need not be cached, nor the request known. Pages that this lets go stay as they are until the
 * work now on `stream` is done. */
kv_status kv_lora_mark(kv_lora_cache *cache, uint64_t request, const char *task, kv_request_state state,
                       void *stream);

/* Makes every task done on the device, until it is next ensured. */
kv_status kv_lora_reset_device(kv_lora_cache *cache, void *stream);

/* A pinned task stays in the host tier. */
kv_status kv_lora_pin(kv_lora_cache *cache, const char *task, bool pinned);

/* From both tiers, even if pinned. KV_BUSY while it has a request. */
kv_status kv_lora_evict(kv_lora_cache *cache, const char *task);

#define KV_HASH_BYTES 80

#define KV_TASK_CACHED 1U /* in the host tier, or on its way there */
#define KV_TASK_LOADING 2U
#define KV_TASK_ON_DEVICE 4U
#define KV_TASK_DONE 8U         /* cached, and without an active or a paused request */
#define KV_TASK_DEVICE_DONE 16U /* on the device, and free to be evicted from there */
#define KV_TASK_PINNED 32U

typedef struct kv_task_info {
    size_t size; /* set by the caller */
    uint64_t state;
    uint64_t pages; /* that it takes in either tier */
    uint64_t active_requests;
    uint64_t paused_requests;
    char hash[KV_HASH_BYTES]; /* "" until it is known */
} kv_task_info;

/* All zeros for a task that the cache knows nothing of. */
kv_status kv_lora_get_task(kv_lora_cache *cache, const char *task, kv_task_info *info);

/* Calls `visit`, which must not call libkv, for each request that is active, or each that is paused. */
typedef void kv_request_visitor(void *context, const char *task, uint64_t request);
kv_status kv_lora_list_requests(kv_lora_cache *cache, kv_request_state state, kv_request_visitor *visit,
                                void *context);

typedef struct kv_tier_info {
    uint64_t pages;
    uint64_t free_pages;
    uint64_t idle_pages; /* of tasks that can be evicted */
    uint64_t tasks;
    uint64_t hits;
    uint64_t loads;
    uint64_t evictions;
} kv_tier_info;

typedef struct kv_lora_info {
    size_t size; /* set by the caller */
    kv_tier_info host;
    kv_tier_info device;
} kv_lora_info;

kv_status kv_lora_get_info(kv_lora_cache *cache, kv_lora_info *info);

/* A descriptor whose `lora` has the model, both tiers and the tasks. */
kv_status kv_lora_describe(kv_lora_cache *cache, kv_descriptor **descriptor);

/* The magnitudes have been divided by the norms of the adapted weight's rows, as TensorRT-LLM stores them. */
#define KV_LORA_NORMALISED 1U

/* The rank's share of one module in the device tier, in the pages' dtype. */
typedef struct kv_lora_weights {
    const void *a;          /* [experts, rank, in] */
    const void *b;          /* [experts, out, rank], with the scale folded in */
    const void *magnitudes; /* [experts, out], or NULL */
    uint32_t rank;          /* 0 where the adapter leaves the module alone */
    uint32_t flags;
    uint32_t page;
    uint32_t slot;
} kv_lora_weights;

/* In host memory. A module of a layer is weights[(layer - first_layer) * columns + column]. */
typedef struct kv_lora_table {
    const kv_lora_weights *weights;
    const uint32_t *modules; /* the kv_module of each column, in ascending order */
    uint32_t first_layer;
    uint32_t layers;
    uint32_t columns;
} kv_lora_table;

/* NULL if there is no table, or the adapter leaves the module alone. */
const kv_lora_weights *kv_lora_lookup(const kv_lora_table *table, uint32_t layer, kv_module module);

typedef struct kv_lora_batch_options {
    size_t size;
    uint64_t requests;          /* the most at once; default 256 */
    uint64_t rows;              /* likewise; default 8,192 */
    uint64_t experts_per_token; /* likewise; default 1 */
} kv_lora_batch_options;

/* Allocates all that its calls will need. */
kv_status kv_lora_batch_create(kv_lora_cache *cache, const kv_lora_batch_options *options,
                               kv_lora_batch **batch);

/* The caller's streams must have finished with what kv_lora_apply gave them. */
void kv_lora_batch_destroy(kv_lora_batch *batch);

/* The next `rows` rows of the pass, which are its tokens. A request that the cache does not know has no
 * adapter if KV_LORA_UNKNOWN_IS_BASE is given, and is refused otherwise. */
typedef struct kv_lora_entry {
    uint64_t request; /* or KV_NO_ADAPTER */
    uint64_t rows;
} kv_lora_entry;

#define KV_NO_ADAPTER UINT64_MAX

#define KV_LORA_RESET_DEVICE 1U /* first do as kv_lora_reset_device */
#define KV_LORA_UNKNOWN_IS_BASE 2U

/* Makes the requests active, waits until their tasks are on the device, and makes them the batch's for the
 * work that follows on `stream`. Unless `tables` is NULL, each entry gets one, or NULL, which is good until
 * its task is done on the device. KV_FULL, with nothing evicted, if they do not fit beside the tasks in use.
 * After a failure, the batch has no entries. */
kv_status kv_lora_ensure(kv_lora_batch *batch, const kv_lora_entry *entries, size_t count, uint64_t flags,
                         const kv_lora_table **tables, void *stream);

/* DoRA also rescales the base model's output by its weights' norms, which libkv does not have. So a module
 * with magnitudes is refused, unless this flag says that the engine sees to them. */
#define KV_LORA_LEAVE_MAGNITUDES 1U

/* Each operand has at least the batch's rows as its tokens, and any more are ignored. It has one head; but
 * for a module with experts, y has one for each of a token's experts, and x as many or one. */
typedef struct kv_lora_call {
    size_t size;
    uint64_t flags;
    kv_operand x;
    kv_operand y;
    const int32_t
        *experts; /* [tokens, y.heads] in the pool's kind of memory; one out of range adds nothing */
} kv_lora_call;

/* y += B * A * x for each row that has an adapter, summed in float32. A batch's calls share its scratch
 * memory, so they go on one stream. They neither allocate nor wait, and a CUDA graph that has captured them
 * serves any later batch that its operands have room for. KV_EXPIRED if a task has left the device. */
kv_status kv_lora_apply(kv_lora_batch *batch, uint32_t layer, kv_module module, const kv_lora_call *call,
                        void *stream);

#ifdef __cplusplus
}
#endif

#endif
