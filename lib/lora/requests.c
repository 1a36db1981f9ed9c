/* Requests and their states. */
#include "base/options.h"
#include "lora/cache.h"

#include <inttypes.h>
#include <stdlib.h>

static void count(struct kv_lora_request *request, uint64_t change)
{
    if (request->state == KV_REQUEST_ACTIVE)
        request->task->active += change;
    else if (request->state == KV_REQUEST_PAUSED)
        request->task->paused += change;
}

void kv_request_set_state(kv_lora_cache *cache, struct kv_lora_request *request, kv_request_state state)
{
    count(request, UINT64_MAX);
    request->state = state;
    count(request, 1);
    if (state != KV_REQUEST_DONE)
        return;
    kv_load_abandon(cache, request->load);
    kv_lookup_remove(&cache->request_index, &request->by_id);
    kv_list_remove(&request->in_task);
    free(request);
}

static void enlist(kv_lora_cache *cache, struct kv_lora_request *request, uint64_t id,
                   struct kv_lora_task *task)
{
    *request = (struct kv_lora_request){.id = id, .task = task, .state = KV_REQUEST_DONE};
    kv_list_append(&task->requests, &request->in_task);
    kv_lookup_add(&cache->request_index, &request->by_id, kv_request_hash(id));
}

static kv_status check_names(uint64_t request, const char *task)
{
    if (request == KV_NO_ADAPTER)
        return kv_fail(KV_INVALID, "a request of task '%s' cannot have the id KV_NO_ADAPTER", task);
    return kv_label_check("the task id", task);
}

/* Both accept NULL. */
static kv_status check_owner(const struct kv_lora_request *request, const char *task)
{
    if (request && task && strcmp(request->task->id, task) != 0)
        return kv_fail(KV_EXISTS, "request %" PRIu64 " is one of task '%s', not of '%s', until it is done",
                       request->id, request->task->id, task);
    return KV_OK;
}

/* A request without weights waits for a replacement that came before it, or else for the task's first ones.
 */
static kv_status follow(kv_lora_cache *cache, struct kv_lora_task *task, uint64_t flags,
                        struct kv_load **awaited)
{
    if (!kv_task_is_cached(task))
        return kv_fail(KV_NOT_CACHED, "task '%s' is not cached, and no weights came with the request",
                       task->id);
    cache->tiers[KV_HOST_TIER].hits++;
    kv_task_use(cache, task, flags);
    *awaited = kv_task_find_replacement(task);
    if (!*awaited && !task->content)
        *awaited = KV_CONTAINER(task->loads.next, struct kv_load, in_task);
    if (*awaited)
        (*awaited)->users++;
    return KV_OK;
}

static kv_status add(kv_lora_cache *cache, uint64_t id, struct kv_lora_task *task, uint64_t flags,
                     struct kv_load *load)
{
    struct kv_lora_request *known = kv_request_find(cache, id);
    KV_TRY(check_owner(known, task->id));
    KV_TRY(kv_task_check_unclaimed(task));
    struct kv_lora_request *request = known ? known : malloc(sizeof *request);
    if (!request)
        return kv_fail_memory();

    struct kv_load *awaited = NULL;
    bool has_weights = known && task->content && kv_request_has_weights(known);
    kv_status status =
        load ? kv_load_begin(cache, task, load, &awaited) : follow(cache, task, flags, &awaited);
    if (status) {
        free(known ? NULL : request);
        return status;
    }
    if (!known)
        enlist(cache, request, id, task);
    kv_request_set_state(cache, request, KV_REQUEST_ACTIVE);

    /* Saying less the second time does not take back the weights that it came with. */
    if (!load && request->load && !request->only_follows) {
        kv_load_abandon(cache, awaited);
        return KV_OK;
    }
    kv_load_abandon(cache, request->load);
    request->load = awaited;
    request->only_follows = !load;
    request->has_weights = has_weights;
    return KV_OK;
}

/* If the id were still another request's, this one would get that one's adapter. */
static kv_status add_without_task(kv_lora_cache *cache, uint64_t id, const kv_lora_source *source)
{
    kv_lora_source given;
    KV_READ_OPTIONS(given, source);
    if (given.adapter || given.path)
        return kv_fail(KV_INVALID, "request %" PRIu64 " has weights, and no task id for them", id);
    kv_lora_lock(cache);
    const struct kv_lora_request *known = kv_request_find(cache, id);
    return kv_lora_unlock(cache, known ? kv_fail(KV_EXISTS,
                                                 "request %" PRIu64 " is one of task '%s' until it is done",
                                                 id, known->task->id)
                                       : KV_OK);
}

kv_status kv_lora_add_request(kv_lora_cache *cache, uint64_t request, const char *task,
                              const kv_lora_source *source)
{
    KV_REQUIRE(cache);
    if (!cache->model)
        return KV_OK;
    if (!task)
        return add_without_task(cache, request, source);
    uint64_t flags;
    struct kv_load *load;
    KV_TRY(check_names(request, task));
    KV_TRY(kv_load_create(cache, source, &flags, &load));

    struct kv_lora_task *found;
    kv_lora_lock(cache);
    kv_status status = kv_task_obtain(cache, task, &found);
    if (!status) {
        status = add(cache, request, found, flags, load);
        kv_task_tidy(cache, found);
    }
    bool has_begun = load && load->task;
    kv_lora_unlock(cache, status);
    if (!has_begun)
        kv_load_release(load);
    return status;
}

static kv_status introduce(kv_lora_cache *cache, uint64_t id, const char *task,
                           struct kv_lora_request **request)
{
    KV_TRY(check_names(id, task));
    KV_TRY(kv_task_check_unclaimed(kv_task_find(cache, task)));
    struct kv_lora_request *created = malloc(sizeof *created);
    struct kv_lora_task *found;
    kv_status status = created ? kv_task_obtain(cache, task, &found) : kv_fail_memory();
    if (status) {
        free(created);
        return status;
    }
    enlist(cache, created, id, found);
    *request = created;
    return KV_OK;
}

/* Accepts NULL. */
static bool is_in_device_tier(const struct kv_lora_request *request)
{
    return request && request->task->content && request->task->content->stays[KV_DEVICE_TIER].has_arrived;
}

static kv_status mark(kv_lora_cache *cache, uint64_t id, const char *name, kv_request_state state,
                      uint64_t moment)
{
    struct kv_lora_request *request = kv_request_find(cache, id);
    KV_TRY(check_owner(request, name));
    if (!request && (!name || state == KV_REQUEST_DONE))
        return KV_OK;
    if (!request)
        KV_TRY(introduce(cache, id, name, &request));

    /* Even if the task stays: its last request may be on another stream. */
    struct kv_lora_task *task = request->task;
    if (is_in_device_tier(request))
        task->content->read_until = kv_max(task->content->read_until, moment);
    if (task->content)
        kv_content_touch(cache, task->content);
    kv_request_set_state(cache, request, state);
    kv_task_tidy(cache, task);
    kv_lora_announce_progress(cache);
    return KV_OK;
}

kv_status kv_lora_begin_letting_go(kv_lora_cache *cache, void *stream, uint64_t *moment)
{
    cache->letting_go++;
    kv_status status = kv_timeline_note(cache->pool, stream, moment);
    if (status)
        kv_lora_end_letting_go(cache);
    return status;
}

void kv_lora_end_letting_go(kv_lora_cache *cache)
{
    cache->letting_go--;
}

kv_status kv_lora_mark(kv_lora_cache *cache, uint64_t request, const char *task, kv_request_state state,
                       void *stream)
{
    KV_REQUIRE(cache);
    if (!cache->model)
        return KV_OK;
    if (state < KV_REQUEST_ACTIVE || state > KV_REQUEST_DONE)
        return kv_fail(KV_INVALID, "%d is no state of a request", (int)state);

    /* Only pages that a stream may be reading are worth a call to the driver. */
    kv_lora_lock(cache);
    if (state == KV_REQUEST_ACTIVE || !is_in_device_tier(kv_request_find(cache, request)))
        return kv_lora_unlock(cache, mark(cache, request, task, state, 0));
    kv_lora_unlock(cache, KV_OK);

    uint64_t moment;
    KV_TRY(kv_lora_begin_letting_go(cache, stream, &moment));
    kv_lora_lock(cache);
    kv_status status = mark(cache, request, task, state, moment);
    kv_lora_end_letting_go(cache);
    return kv_lora_unlock(cache, status);
}

void kv_lora_reset_now(kv_lora_cache *cache, uint64_t moment)
{
    KV_EACH (node, &cache->recent) {
        struct kv_content *content = KV_CONTAINER(node, struct kv_content, in_recent);
        if (content->stays[cache->last_tier].has_arrived && !kv_content_is_done_on_device(content))
            content->read_until = kv_max(content->read_until, moment);
        kv_list_remove(node);
    }
}

kv_status kv_lora_reset_device(kv_lora_cache *cache, void *stream)
{
    KV_REQUIRE(cache);
    if (!cache->model)
        return KV_OK;
    uint64_t moment;
    KV_TRY(kv_lora_begin_letting_go(cache, stream, &moment));
    kv_lora_lock(cache);
    kv_lora_reset_now(cache, moment);
    kv_lora_end_letting_go(cache);
    return kv_lora_unlock(cache, KV_OK);
}
