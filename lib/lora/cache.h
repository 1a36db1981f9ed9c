/* The inside of an adapter cache. A task is an id with its requests and loads, and its content is the
 * weights.
 *
 * One lock guards everything, and the functions here expect it to be held unless they say otherwise. It is
 * never held during I/O, a copy or a call to the pool. An attempt that may succeed once other threads have
 * finished their copies fails with KV_NOT_YET, which is what its caller reports if it stops waiting. */
#ifndef KV_LORA_CACHE_H
#define KV_LORA_CACHE_H

#include "lora/index.h"
#include "lora/staged.h"
#include "lora/tier.h"
#include "step/buffers.h"

#include <stdatomic.h>

#define KV_NOT_YET KV_TIMEOUT
#define KV_SOURCE_FLAGS (KV_LORA_PREFETCH | KV_LORA_REPLACE | KV_LORA_PIN)

/* A content's time in one tier. */
struct kv_stay {
    struct kv_list in_tier;
    struct kv_content *content;
    uint32_t *pages;
    uint32_t taken;   /* of the content's pages; all, or none, once it is a task's */
    bool has_arrived; /* until then, its pages are being written */
};

struct kv_content {
    struct kv_lora_task *task;
    char hash[KV_HASH_BYTES];
    uint32_t page_count;
    uint32_t highest_rank;
    uint64_t all_modules;     /* a bit for each kv_module */
    uint64_t modules;         /* likewise, in this rank's share */
    uint64_t with_magnitudes; /* likewise */

    size_t row_count;
    struct kv_lora_row *rows;
    struct kv_spot *spots;
    char **targets;       /* where each row is to be written */
    uint64_t *used_bytes; /* of each page */

    struct kv_stay stays[KV_TIERS];
    struct kv_list in_uploads; /* while it waits for a thread */
    uint64_t read_until;       /* the moment until which a stream may read its device pages */
    struct kv_list in_recent;  /* otherwise it is done on the device, whatever its requests */
    unsigned holds;            /* keep it in the host tier, for as long as their owners like */
    unsigned readers;          /* keep it in both tiers, for the length of a call */

    uint64_t stamp; /* of the last call that asked for it */
    uint32_t group; /* in that call's batch */
};

struct kv_lora_task {
    struct kv_lookup_node by_id;
    struct kv_list in_cache;
    struct kv_content *content; /* or NULL */
    struct kv_list requests;
    uint64_t active;
    uint64_t paused;
    struct kv_list loads;          /* only the first may run */
    struct kv_lora_change *change; /* that will give it a content, or evict it */
    struct kv_list in_victims;
    bool is_pinned;
    bool wants_prefetch;
    char id[];
};

struct kv_lora_request {
    struct kv_lookup_node by_id;
    struct kv_list in_task;
    uint64_t id;
    struct kv_lora_task *task;
    kv_request_state state;
    struct kv_load *load; /* that it waits for, or that has failed */
    bool only_follows;    /* it brought no weights, so any that reach the task will do */
    bool has_weights;     /* from before `load`, so the engine may be reading them */
};

struct kv_load {
    struct kv_list in_task;
    struct kv_list in_queue;
    struct kv_lora_task *task; /* NULL before it begins, and once it is over */
    unsigned users;            /* its requests, and one more until it is over */
    uint64_t flags;
    const char *path;
    kv_adapter_options options;
    kv_adapter *adapter;
    struct kv_content *content;
    bool is_placed; /* the content is the task's */
    bool is_filled;
    struct kv_failure failure;
    char texts[];
};

/* What goes with a task's first device page. */
struct kv_seat {
    uint64_t tenancy; /* changes when the task leaves */
    kv_lora_table table;
};

struct kv_lora_cache {
    kv_pool *pool;
    kv_lora_model *model; /* NULL if the cache is disabled */
    struct kv_lora_paging paging;
    int64_t timeout;
    enum kv_tier_name last_tier; /* that kernels read: the host's, where one tier is both */
    struct kv_arena tables;      /* one for each seat */
    uint64_t table_entries;
    pthread_t *threads;
    size_t thread_count;
    atomic_uint letting_go; /* calls that may have noted their moment, and have yet to take effect */

    pthread_mutex_t lock;
    pthread_cond_t progress;
    pthread_cond_t load_queued;
    pthread_cond_t upload_queued;
    bool is_stopping;
    struct kv_tier tiers[KV_TIERS];
    struct kv_seat *seats;
    struct kv_list tasks;
    struct kv_lookup task_index;
    struct kv_lookup request_index;
    struct kv_list loads; /* that wait for a thread, and have no pages yet */
    struct kv_list fills; /* likewise, but placed */
    struct kv_list uploads;
    struct kv_list
        recent; /* the contents that have come to the device, or been ensured, since the last reset */
    uint64_t stamp;
};

static inline void kv_lora_lock(kv_lora_cache *cache)
{
    pthread_mutex_lock(&cache->lock);
}

/* Passes `status` through. */
static inline kv_status kv_lora_unlock(kv_lora_cache *cache, kv_status status)
{
    pthread_mutex_unlock(&cache->lock);
    return status;
}

static inline struct kv_deadline kv_lora_deadline(const kv_lora_cache *cache)
{
    return kv_deadline_in(cache->timeout, -1);
}

static inline void kv_lora_announce_progress(kv_lora_cache *cache)
{
    pthread_cond_broadcast(&cache->progress);
}

/* content.c */

/* Needs no lock. KV_TOO_LARGE if a tier could never hold it. */
kv_status kv_content_create(const kv_lora_cache *cache, struct kv_lora_task *task,
                            const struct kv_lora_row *rows, size_t count, struct kv_content **content);

/* Gives back its pages too. Accepts NULL. */
void kv_content_free(kv_lora_cache *cache, struct kv_content *content);

/* Until it has `count` in the tier. */
void kv_content_take_pages(kv_lora_cache *cache, struct kv_content *content, enum kv_tier_name tier,
                           uint32_t count);
void kv_content_leave(kv_lora_cache *cache, struct kv_content *content, enum kv_tier_name tier);
void kv_content_touch(kv_lora_cache *cache, struct kv_content *content);

/* These need no lock while the pages are sure to stay. */
char *kv_content_row_at(const kv_lora_cache *cache, const struct kv_content *content, size_t row,
                        enum kv_tier_name tier);
void kv_content_aim_at_pages(const kv_lora_cache *cache, struct kv_content *content);
void kv_content_write_table(kv_lora_cache *cache, const struct kv_content *content);

/* Its pages in the tier have been written. */
void kv_content_arrive(kv_lora_cache *cache, struct kv_content *content, enum kv_tier_name tier);

static inline uint32_t kv_content_seat(const kv_lora_cache *cache, const struct kv_content *content)
{
    return content->stays[cache->last_tier].pages[0];
}

static inline void kv_content_make_recent(kv_lora_cache *cache, struct kv_content *content)
{
    if (kv_list_is_empty(&content->in_recent))
        kv_list_append(&cache->recent, &content->in_recent);
}

static inline bool kv_content_is_done_on_device(const struct kv_content *content)
{
    return kv_list_is_empty(&content->in_recent) || !content->task->active;
}

static inline uint64_t kv_lora_slot_bytes(const kv_lora_cache *cache)
{
    return cache->paging.slot_values * kv_dtype_bytes(cache->model->dtype);
}

static inline uint64_t kv_lora_table_bytes(const kv_lora_cache *cache)
{
    return cache->table_entries * sizeof(kv_lora_weights);
}

/* room.c */

enum kv_use { KV_IDLE, KV_SOON_IDLE, KV_IN_USE };

struct kv_need {
    enum kv_tier_name tier;
    uint64_t pages;
    uint64_t spared; /* the stamp of the contents that must not give way, or 0 */
    bool after_reset;
};

enum kv_use kv_content_use(const struct kv_content *content, struct kv_need need);

/* The least that is true of enough pages. */
enum kv_use kv_room_survey(const kv_lora_cache *cache, struct kv_need need);

/* KV_FULL or KV_NOT_YET, unless enough are free or idle. A NULL task stands for a batch. */
kv_status kv_room_check(const kv_lora_cache *cache, struct kv_need need, const char *task);

/* These are for after a check. */
struct kv_content *kv_room_next_victim(const kv_lora_cache *cache, struct kv_need need);
void kv_room_make(kv_lora_cache *cache, struct kv_need need);

/* tasks.c */

struct kv_lora_task *kv_task_find(const kv_lora_cache *cache, const char *id);

/* A new one is to be tidied, unless it gets some state. */
kv_status kv_task_obtain(kv_lora_cache *cache, const char *id, struct kv_lora_task **task);

/* Forgets the task, if nothing is left to know of it. */
void kv_task_tidy(kv_lora_cache *cache, struct kv_lora_task *task);

/* KV_BUSY while a staged change has it. Accepts NULL. */
kv_status kv_task_check_unclaimed(const struct kv_lora_task *task);

/* Also KV_NOT_CACHED, unless the task, which may be NULL, has weights or will have. */
kv_status kv_task_check_cached(const struct kv_lora_task *task, const char *id);
kv_status kv_task_check_evictable(const struct kv_lora_task *task, const char *id);

/* The last of its loads that may yet give it other weights, or NULL. */
struct kv_load *kv_task_find_replacement(const struct kv_lora_task *task);

/* Whether weights with this hash may be the task's. *is_there says that they already are. */
kv_status kv_task_admit(const struct kv_lora_task *task, const char *hash, uint64_t flags, bool *is_there);

/* The host pages that the task's next content needs, beyond its own and those of the one that it replaces. */
struct kv_need kv_task_need(kv_lora_cache *cache, const struct kv_content *content);

/* After room has been made. Its pages are then to be filled. */
void kv_task_install(kv_lora_cache *cache, struct kv_content *content, const char *hash);

/* Counts as a use, and does as a source's flags say. */
void kv_task_use(kv_lora_cache *cache, struct kv_lora_task *task, uint64_t flags);
void kv_task_evict(kv_lora_cache *cache, struct kv_lora_task *task);

static inline bool kv_task_is_cached(const struct kv_lora_task *task)
{
    return task && (task->content || !kv_list_is_empty(&task->loads));
}

static inline bool kv_task_is_loaded(const struct kv_lora_task *task)
{
    return task->content && task->content->stays[KV_HOST_TIER].has_arrived;
}

/* requests.c */

/* One to one, so that the hash alone identifies a request. */
static inline uint64_t kv_request_hash(uint64_t id)
{
    id = (id ^ id >> 32) * 0x9E3779B97F4A7C15;
    return id ^ id >> 32;
}

static inline struct kv_lora_request *kv_request_find(const kv_lora_cache *cache, uint64_t id)
{
    uint64_t hash = kv_request_hash(id);
    struct kv_lookup_node *node = *kv_lookup_chain(&cache->request_index, hash);
    while (node && node->hash != hash)
        node = node->next;
    return node ? KV_CONTAINER(node, struct kv_lora_request, by_id) : NULL;
}

/* Whether it has been given its task's weights, which may still be on their way into the pages. */
static inline bool kv_request_has_weights(const struct kv_lora_request *request)
{
    const struct kv_load *load = request->load;
    return request->has_weights || !load || load->is_placed || (request->only_follows && !load->task);
}

/* Frees one that is done, and leaves its task to be tidied. */
void kv_request_set_state(kv_lora_cache *cache, struct kv_lora_request *request, kv_request_state state);
void kv_lora_reset_now(kv_lora_cache *cache, uint64_t moment);

/* These need no lock. A call that may let tasks go begins with the first, and if that succeeds, calls the
 * second once it has taken effect. */
kv_status kv_lora_begin_letting_go(kv_lora_cache *cache, void *stream, uint64_t *moment);
void kv_lora_end_letting_go(kv_lora_cache *cache);

/* load.c */

/* Needs no lock. The load is NULL for a source without weights. */
kv_status kv_load_create(const kv_lora_cache *cache, const kv_lora_source *source, uint64_t *flags,
                         struct kv_load **load);

/* Accepts NULL, and needs no lock for one that has not begun. */
void kv_load_release(struct kv_load *load);

/* Does what can be done at once. *awaited is the load that will do the rest, with one more user, or NULL. */
kv_status kv_load_begin(kv_lora_cache *cache, struct kv_lora_task *task, struct kv_load *load,
                        struct kv_load **awaited);

/* For a request that waits no longer. A load that nobody wants is dropped, unless it has begun to work. */
void kv_load_abandon(kv_lora_cache *cache, struct kv_load *load);

/* Comes between two attempts, and gives up the lock meanwhile. False once the deadline has passed. */
bool kv_lora_await_progress(kv_lora_cache *cache, struct kv_deadline deadline);
void *kv_lora_load_thread(void *argument);

/* upload.c */

/* After room has been made. Wakes no thread. */
void kv_upload_queue(kv_lora_cache *cache, struct kv_content *content);
void kv_upload_prefetch(kv_lora_cache *cache, struct kv_lora_task *task);

/* Of a content that is queued. Gives up the lock meanwhile. */
kv_status kv_upload_run(kv_lora_cache *cache, struct kv_content *content, struct kv_deadline deadline);
void *kv_lora_upload_thread(void *argument);

#endif
