/* Tasks by id, and when their weights may change. */
#include "lora/cache.h"

#include <inttypes.h>
#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

static uint64_t hash_of(const char *id)
{
    return XXH64(id, strlen(id), 0);
}

struct kv_lora_task *kv_task_find(const kv_lora_cache *cache, const char *id)
{
    uint64_t hash = hash_of(id);
    for (struct kv_lookup_node *node = *kv_lookup_chain(&cache->task_index, hash); node; node = node->next) {
        struct kv_lora_task *task = KV_CONTAINER(node, struct kv_lora_task, by_id);
        if (node->hash == hash && strcmp(task->id, id) == 0)
            return task;
    }
    return NULL;
}

kv_status kv_task_obtain(kv_lora_cache *cache, const char *id, struct kv_lora_task **task)
{
    *task = kv_task_find(cache, id);
    if (*task)
        return KV_OK;
    struct kv_lora_task *created = calloc(1, sizeof *created + strlen(id) + 1);
    if (!created)
        return kv_fail_memory();
    memcpy(created->id, id, strlen(id) + 1);
    kv_list_init(&created->requests);
    kv_list_init(&created->loads);
    kv_list_init(&created->in_victims);
    kv_list_append(&cache->tasks, &created->in_cache);
    kv_lookup_add(&cache->task_index, &created->by_id, hash_of(id));
    *task = created;
    return KV_OK;
}

void kv_task_tidy(kv_lora_cache *cache, struct kv_lora_task *task)
{
    if (kv_task_is_cached(task))
        return;
    task->is_pinned = task->wants_prefetch = false;
    if (task->change || !kv_list_is_empty(&task->requests))
        return;
    kv_lookup_remove(&cache->task_index, &task->by_id);
    kv_list_remove(&task->in_cache);
    free(task);
}

kv_status kv_task_check_unclaimed(const struct kv_lora_task *task)
{
    if (task && task->change)
        return kv_fail(KV_BUSY, "task '%s' is being loaded or evicted by another call", task->id);
    return KV_OK;
}

kv_status kv_task_check_cached(const struct kv_lora_task *task, const char *id)
{
    KV_TRY(kv_task_check_unclaimed(task));
    return kv_task_is_cached(task) ? KV_OK : kv_fail(KV_NOT_CACHED, "task '%s' is not cached", id);
}

/* Whether its content can go, as far as anything but requests is concerned. */
static kv_status check_unread(const struct kv_lora_task *task, const char *fate)
{
    const struct kv_content *content = task->content;
    if (content->holds)
        return kv_fail(KV_BUSY, "task '%s' cannot be %s while another call uses it", task->id, fate);
    if (kv_content_use(content, (struct kv_need){KV_DEVICE_TIER, .after_reset = true}) != KV_IDLE)
        return kv_fail(KV_NOT_YET, "timed out waiting for a copy of task '%s'", task->id);
    return KV_OK;
}

kv_status kv_task_check_evictable(const struct kv_lora_task *task, const char *id)
{
    KV_TRY(kv_task_check_cached(task, id));
    if (task->active || task->paused)
        return kv_fail(
            KV_BUSY, "task '%s' cannot be evicted: it has %" PRIu64 " active and %" PRIu64 " paused requests",
            id, task->active, task->paused);
    if (!kv_list_is_empty(&task->loads))
        return kv_fail(KV_NOT_YET, "timed out waiting for task '%s' to load", id);
    return check_unread(task, "evicted");
}

struct kv_load *kv_task_find_replacement(const struct kv_lora_task *task)
{
    struct kv_load *last = NULL;
    KV_EACH (node, &task->loads) {
        struct kv_load *load = KV_CONTAINER(node, struct kv_load, in_task);
        if (load->flags & KV_LORA_REPLACE && !load->is_placed)
            last = load;
    }
    return last;
}

static kv_status check_replaceable(const struct kv_lora_task *task)
{
    KV_EACH (node, &task->requests) {
        const struct kv_lora_request *request = KV_CONTAINER(node, struct kv_lora_request, in_task);
        if (kv_request_has_weights(request))
            return kv_fail(KV_BUSY, "task '%s' cannot be replaced while request %" PRIu64 " uses it",
                           task->id, request->id);
    }
    return check_unread(task, "replaced");
}

kv_status kv_task_admit(const struct kv_lora_task *task, const char *hash, uint64_t flags, bool *is_there)
{
    *is_there = task->content && strcmp(task->content->hash, hash) == 0;
    if (!task->content || *is_there)
        return KV_OK;
    if (flags & KV_LORA_REPLACE)
        return check_replaceable(task);
    return kv_fail(KV_EXISTS, "task '%s' has other weights (%s, not %s); replace it, or use another id",
                   task->id, task->content->hash, hash);
}

struct kv_need kv_task_need(kv_lora_cache *cache, const struct kv_content *content)
{
    struct kv_content *old = content->task->content;
    struct kv_need need = {KV_HOST_TIER, content->page_count - content->stays[KV_HOST_TIER].taken, 0, false};
    if (old) {
        need.pages -= kv_min(need.pages, old->page_count);
        need.spared = old->stamp = ++cache->stamp;
    }
    return need;
}

void kv_task_install(kv_lora_cache *cache, struct kv_content *content, const char *hash)
{
    kv_content_free(cache, content->task->content);
    content->task->content = content;
    kv_copy_text(content->hash, sizeof content->hash, hash);
    kv_content_take_pages(cache, content, KV_HOST_TIER, content->page_count);
}

void kv_task_use(kv_lora_cache *cache, struct kv_lora_task *task, uint64_t flags)
{
    task->is_pinned |= (flags & KV_LORA_PIN) != 0;
    task->wants_prefetch |= (flags & KV_LORA_PREFETCH) && cache->last_tier == KV_DEVICE_TIER;
    if (task->content)
        kv_content_touch(cache, task->content);
    if (kv_task_is_loaded(task))
        kv_upload_prefetch(cache, task);
}

void kv_task_evict(kv_lora_cache *cache, struct kv_lora_task *task)
{
    for (enum kv_tier_name tier = 0; tier < KV_TIERS; tier++)
        cache->tiers[tier].evictions += task->content->stays[tier].taken > 0;
    kv_content_free(cache, task->content);
    task->content = NULL;
    kv_task_tidy(cache, task);
}

kv_status kv_lora_pin(kv_lora_cache *cache, const char *task, bool pinned)
{
    KV_REQUIRE(cache);
    if (!cache->model)
        return KV_OK;
    KV_REQUIRE(task);
    kv_lora_lock(cache);
    struct kv_lora_task *found = kv_task_find(cache, task);
    kv_status status = kv_task_check_cached(found, task);
    if (!status)
        found->is_pinned = pinned;
    return kv_lora_unlock(cache, status);
}

kv_status kv_lora_evict(kv_lora_cache *cache, const char *task)
{
    KV_REQUIRE(cache);
    if (!cache->model)
        return KV_OK;
    KV_REQUIRE(task);
    struct kv_deadline deadline = kv_lora_deadline(cache);
    kv_status status;
    kv_lora_lock(cache);
    do
        status = kv_task_check_evictable(kv_task_find(cache, task), task);
    while (status == KV_NOT_YET && kv_lora_await_progress(cache, deadline));
    if (!status)
        kv_task_evict(cache, kv_task_find(cache, task));
    return kv_lora_unlock(cache, status);
}
