/* Questions about a cache, and its descriptor. */
#include "base/json_fields.h"
#include "base/options.h"
#include "layout/descriptor.h"
#include "lora/cache.h"

#include <stdlib.h>

static uint64_t state_of(const kv_lora_cache *cache, const struct kv_lora_task *task)
{
    if (!kv_task_is_cached(task))
        return 0;
    bool is_loading = !kv_task_is_loaded(task) || !kv_list_is_empty(&task->loads);
    bool is_on_device = task->content && task->content->stays[cache->last_tier].has_arrived;
    return KV_TASK_CACHED | (is_loading ? KV_TASK_LOADING : 0) | (is_on_device ? KV_TASK_ON_DEVICE : 0) |
           (task->active || task->paused ? 0 : KV_TASK_DONE) | (task->is_pinned ? KV_TASK_PINNED : 0) |
           (is_on_device && kv_content_is_done_on_device(task->content) ? KV_TASK_DEVICE_DONE : 0);
}

static kv_task_info info_of_task(const kv_lora_cache *cache, const struct kv_lora_task *task)
{
    kv_task_info info = {
        .state = state_of(cache, task), .active_requests = task->active, .paused_requests = task->paused};
    if (task->content) {
        info.pages = task->content->page_count;
        memcpy(info.hash, task->content->hash, sizeof info.hash);
    }
    return info;
}

kv_status kv_lora_get_task(kv_lora_cache *cache, const char *task, kv_task_info *info)
{
    KV_REQUIRE(cache);
    KV_REQUIRE(info);
    kv_lora_lock(cache);
    const struct kv_lora_task *found = cache->model && task ? kv_task_find(cache, task) : NULL;
    kv_task_info ours = found ? info_of_task(cache, found) : (kv_task_info){0};
    kv_lora_unlock(cache, KV_OK);
    return kv_options_write(info, &ours, sizeof ours);
}

static void visit_requests(const struct kv_lora_task *task, kv_request_state state, kv_request_visitor *visit,
                           void *context)
{
    KV_EACH (node, &task->requests) {
        const struct kv_lora_request *request = KV_CONTAINER(node, struct kv_lora_request, in_task);
        if (request->state == state)
            visit(context, task->id, request->id);
    }
}

kv_status kv_lora_list_requests(kv_lora_cache *cache, kv_request_state state, kv_request_visitor *visit,
                                void *context)
{
    KV_REQUIRE(cache);
    KV_REQUIRE(visit);
    if (state != KV_REQUEST_ACTIVE && state != KV_REQUEST_PAUSED)
        return kv_fail(KV_INVALID, "only active and paused requests can be listed");
    kv_lora_lock(cache);
    KV_EACH (node, &cache->tasks)
        visit_requests(KV_CONTAINER(node, struct kv_lora_task, in_cache), state, visit, context);
    return kv_lora_unlock(cache, KV_OK);
}

static kv_tier_info info_of_tier(const kv_lora_cache *cache, enum kv_tier_name name)
{
    const struct kv_tier *tier = &cache->tiers[name];
    if (!cache->model)
        return (kv_tier_info){.pages = UINT64_MAX, .free_pages = UINT64_MAX};
    kv_tier_info info = {.pages = tier->pages,
                         .free_pages = tier->free_count,
                         .hits = tier->hits,
                         .loads = tier->loads,
                         .evictions = tier->evictions};
    KV_EACH (node, &tier->by_use) {
        const struct kv_stay *stay = KV_CONTAINER(node, struct kv_stay, in_tier);
        info.tasks += stay->content == stay->content->task->content;
        if (kv_content_use(stay->content, (struct kv_need){.tier = name}) != KV_IN_USE)
            info.idle_pages += stay->taken;
    }
    return info;
}

static kv_lora_info info_of_cache(const kv_lora_cache *cache)
{
    return (kv_lora_info){.host = info_of_tier(cache, KV_HOST_TIER),
                          .device = info_of_tier(cache, cache->last_tier)};
}

kv_status kv_lora_get_info(kv_lora_cache *cache, kv_lora_info *info)
{
    KV_REQUIRE(cache);
    KV_REQUIRE(info);
    kv_lora_lock(cache);
    kv_lora_info ours = info_of_cache(cache);
    kv_lora_unlock(cache, KV_OK);
    return kv_options_write(info, &ours, sizeof ours);
}

/* Building JSON for thousands of tasks would keep the lock from batches for too long. */
struct summary {
    char id[KV_LABEL_BYTES];
    kv_task_info info;
    uint32_t rank;
    uint64_t modules;
};

static size_t summarise(const kv_lora_cache *cache, struct summary *summaries)
{
    struct summary *next = summaries;
    KV_EACH (node, &cache->tasks) {
        const struct kv_lora_task *task = KV_CONTAINER(node, struct kv_lora_task, in_cache);
        if (!kv_task_is_cached(task))
            continue;
        kv_copy_text(next->id, sizeof next->id, task->id);
        next->info = info_of_task(cache, task);
        next->rank = task->content ? task->content->highest_rank : 0;
        next->modules = task->content ? task->content->all_modules : 0;
        next++;
    }
    return (size_t)(next - summaries);
}

static json_t *task_to_json(const kv_lora_cache *cache, const struct summary *summary)
{
    const kv_task_info *info = &summary->info;
    json_t *modules = json_array();
    for (uint32_t module = 0; module < KV_MODULE_END; module++)
        if (summary->modules >> module & 1)
            modules = kv_json_pushed(modules, json_string(kv_module_name((kv_module)module)));

    json_t *task = kv_json_with_label(json_object(), "id", summary->id);
    task = kv_json_with_label(task, "hash", info->hash);
    task = kv_json_with_count(task, "pages", info->pages);
    task = kv_json_with_count(task, "bytes", info->pages * cache->paging.page_bytes);
    task = kv_json_with_count(task, "rank", summary->rank);
    task = kv_json_with(task, "modules", modules);
    task = kv_json_with(task, "pinned", json_boolean(info->state & KV_TASK_PINNED));
    task = kv_json_with(task, "loading", json_boolean(info->state & KV_TASK_LOADING));
    task = kv_json_with(task, "on_device", json_boolean(info->state & KV_TASK_ON_DEVICE));
    task = kv_json_with_count(task, "active_requests", info->active_requests);
    return kv_json_with_count(task, "paused_requests", info->paused_requests);
}

static json_t *tier_to_json(const kv_lora_cache *cache, const kv_tier_info *info)
{
    json_t *tier = kv_json_with_count(json_object(), "bytes", info->pages * cache->paging.page_bytes);
    tier = kv_json_with_count(tier, "pages", info->pages);
    tier = kv_json_with_count(tier, "free_pages", info->free_pages);
    tier = kv_json_with_count(tier, "idle_pages", info->idle_pages);
    tier = kv_json_with_count(tier, "tasks", info->tasks);
    tier = kv_json_with_count(tier, "hits", info->hits);
    tier = kv_json_with_count(tier, "loads", info->loads);
    return kv_json_with_count(tier, "evictions", info->evictions);
}

json_t *kv_lora_to_json(kv_lora_cache *cache, bool with_tasks)
{
    if (!kv_lora_is_enabled(cache))
        return json_null();
    kv_lora_lock(cache);
    kv_lora_info info = info_of_cache(cache);
    struct summary *summaries = with_tasks ? malloc((cache->task_index.count + 1) * sizeof *summaries) : NULL;
    size_t count = summaries ? summarise(cache, summaries) : 0;
    kv_lora_unlock(cache, KV_OK);

    json_t *lora = kv_json_with(json_object(), "model", kv_lora_model_to_json(cache->model));
    lora = kv_json_with(lora, "host", tier_to_json(cache, &info.host));
    if (cache->last_tier == KV_DEVICE_TIER)
        lora = kv_json_with(lora, "device", tier_to_json(cache, &info.device));
    json_t *tasks = summaries ? json_array() : NULL;
    for (size_t i = 0; i < count; i++)
        tasks = kv_json_pushed(tasks, task_to_json(cache, &summaries[i]));
    free(summaries);
    return with_tasks ? kv_json_with(lora, "tasks", tasks) : lora;
}

kv_status kv_lora_describe(kv_lora_cache *cache, kv_descriptor **descriptor)
{
    KV_REQUIRE(cache);
    KV_REQUIRE(descriptor);
    json_t *root = kv_descriptor_root();
    return kv_descriptor_wrap(cache->model ? kv_json_with(root, "lora", kv_lora_to_json(cache, true)) : root,
                              descriptor);
}
