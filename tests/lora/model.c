#include "model.h"

struct model model;

static uint64_t count_requests(int task, kv_request_state state)
{
    uint64_t count = 0;
    for (size_t i = 0; i < REQUESTS; i++)
        count += model.requests[i].task == task && model.requests[i].state == state;
    return count;
}

static bool has_requests(int task)
{
    return count_requests(task, KV_REQUEST_ACTIVE) || count_requests(task, KV_REQUEST_PAUSED);
}

static uint64_t pages_in(enum kv_tier_name tier, int task)
{
    return model.tasks[task].used[tier] ? model.tasks[task].weights->count : 0;
}

static bool is_idle(enum kv_tier_name tier, int task)
{
    if (tier == KV_HOST_TIER)
        return !has_requests(task) && !model.tasks[task].is_pinned;
    return model.tasks[task].is_reset || !count_requests(task, KV_REQUEST_ACTIVE);
}

kv_tier_info model_tier_info(enum kv_tier_name tier)
{
    tier = model.has_two_tiers ? tier : KV_HOST_TIER;
    kv_tier_info info = model.tiers[tier];
    info.free_pages = info.pages;
    for (int task = 0; task < TASKS; task++) {
        info.free_pages -= pages_in(tier, task);
        info.idle_pages += is_idle(tier, task) ? pages_in(tier, task) : 0;
        info.tasks += pages_in(tier, task) > 0;
    }
    return info;
}

static void evict(enum kv_tier_name first, int task)
{
    for (enum kv_tier_name tier = first; tier < KV_TIERS; tier++) {
        model.tiers[tier].evictions += pages_in(tier, task) > 0;
        model.tasks[task].used[tier] = 0;
    }
    if (first == KV_HOST_TIER)
        model.tasks[task] = (struct model_task){0};
}

/* `spared` has a bit for each task. Changes nothing if it fails. */
static bool make_room(enum kv_tier_name tier, uint64_t pages, uint32_t spared)
{
    struct model before = model;
    while (model_tier_info(tier).free_pages < pages) {
        int oldest = NO_TASK;
        for (int task = 0; task < TASKS; task++)
            if (pages_in(tier, task) && is_idle(tier, task) && !(spared >> task & 1) &&
                (oldest == NO_TASK || model.tasks[task].used[tier] < model.tasks[oldest].used[tier]))
                oldest = task;
        if (oldest == NO_TASK) {
            model = before;
            return false;
        }
        evict(tier, oldest);
    }
    return true;
}

static void enter(enum kv_tier_name tier, int task)
{
    model.tasks[task].used[tier] = ++model.clock;
    model.tasks[task].is_reset = false;
    model.tiers[tier].loads++;
}

static void touch(int task)
{
    for (enum kv_tier_name tier = 0; tier < KV_TIERS; tier++)
        model.tasks[task].used[tier] = pages_in(tier, task) ? ++model.clock : 0;
}

static bool lacks_device(int task)
{
    return model.has_two_tiers && !pages_in(KV_DEVICE_TIER, task);
}

static kv_status take_weights(int task, const struct weights *weights, uint64_t flags)
{
    uint64_t old_pages = pages_in(KV_HOST_TIER, task);
    if (old_pages && !(flags & KV_LORA_REPLACE))
        return KV_EXISTS;
    if (old_pages && has_requests(task))
        return KV_BUSY;
    if (weights->count > old_pages && !make_room(KV_HOST_TIER, weights->count - old_pages, 1U << task))
        return KV_FULL;
    model.tasks[task] = (struct model_task){weights, .is_pinned = model.tasks[task].is_pinned};
    enter(KV_HOST_TIER, task);
    return KV_OK;
}

kv_status model_load(int task, const struct weights *weights, uint64_t flags)
{
    struct model_task *known = &model.tasks[task];
    if (weights && weights != known->weights)
        KV_TRY(take_weights(task, weights, flags));
    if (!known->weights)
        return KV_NOT_CACHED;
    known->is_pinned |= (flags & KV_LORA_PIN) != 0;
    touch(task);
    if (flags & KV_LORA_PREFETCH && lacks_device(task) && make_room(KV_DEVICE_TIER, known->weights->count, 0))
        enter(KV_DEVICE_TIER, task);
    return KV_OK;
}

kv_status model_add(uint64_t request, int task, const struct weights *weights, uint64_t flags)
{
    if (model.requests[request].state && model.requests[request].task != task)
        return KV_EXISTS;
    KV_TRY(model_load(task, weights, flags));
    model.requests[request] = (struct model_request){task, KV_REQUEST_ACTIVE};
    return KV_OK;
}

kv_status model_mark(uint64_t request, int task, kv_request_state state)
{
    struct model_request *known = &model.requests[request];
    if (known->state && task != NO_TASK && task != known->task)
        return KV_EXISTS;
    if (!known->state && (task == NO_TASK || state == KV_REQUEST_DONE))
        return KV_OK;
    *known = (struct model_request){known->state ? known->task : task, state == KV_REQUEST_DONE ? 0 : state};
    touch(known->task);
    return KV_OK;
}

void model_reset(void)
{
    for (int task = 0; task < TASKS; task++)
        model.tasks[task].is_reset = true;
}

static int task_of(uint64_t request)
{
    return request < REQUESTS && model.requests[request].state ? model.requests[request].task : NO_TASK;
}

const struct weights *model_weights_of(uint64_t request)
{
    return task_of(request) == NO_TASK ? NULL : model.tasks[task_of(request)].weights;
}

static kv_status make_room_for_batch(const kv_lora_entry *entries, size_t count, uint64_t flags)
{
    uint32_t wanted = 0;
    uint64_t pages = 0;
    for (const kv_lora_entry *entry = entries; entry < entries + count; entry++) {
        int task = task_of(entry->request);
        if (task == NO_TASK && entry->request != KV_NO_ADAPTER && !(flags & KV_LORA_UNKNOWN_IS_BASE))
            return KV_NOT_FOUND;
        if (task == NO_TASK || wanted >> task & 1)
            continue;
        if (!model.tasks[task].weights)
            return KV_NOT_CACHED;
        wanted |= 1U << task;
        pages += lacks_device(task) ? model.tasks[task].weights->count : 0;
    }
    struct model before = model;
    if (flags & KV_LORA_RESET_DEVICE)
        model_reset();
    if (make_room(KV_DEVICE_TIER, pages, wanted))
        return KV_OK;
    model = before;
    return KV_FULL;
}

kv_status model_ensure(const kv_lora_entry *entries, size_t count, uint64_t flags)
{
    KV_TRY(make_room_for_batch(entries, count, flags));
    uint32_t seen = 0;
    for (const kv_lora_entry *entry = entries; entry < entries + count; entry++) {
        int task = task_of(entry->request);
        if (task == NO_TASK)
            continue;
        model.requests[entry->request].state = KV_REQUEST_ACTIVE;
        model.tasks[task].is_reset = false;
        if (lacks_device(task))
            enter(KV_DEVICE_TIER, task);
        if (!(seen >> task & 1))
            touch(task);
        seen |= 1U << task;
    }
    return KV_OK;
}

kv_status model_pin(int task, bool pinned)
{
    if (!model.tasks[task].weights)
        return KV_NOT_CACHED;
    model.tasks[task].is_pinned = pinned;
    return KV_OK;
}

kv_status model_evict(int task)
{
    if (!model.tasks[task].weights)
        return KV_NOT_CACHED;
    if (has_requests(task))
        return KV_BUSY;
    evict(KV_HOST_TIER, task);
    return KV_OK;
}

kv_task_info model_task_info(int task)
{
    const struct model_task *known = &model.tasks[task];
    kv_task_info info = {sizeof info, .active_requests = count_requests(task, KV_REQUEST_ACTIVE),
                         count_requests(task, KV_REQUEST_PAUSED)};
    if (!known->weights)
        return info;
    info.pages = known->weights->count;
    info.state =
        KV_TASK_CACHED | (has_requests(task) ? 0 : KV_TASK_DONE) | (known->is_pinned ? KV_TASK_PINNED : 0);
    if (!lacks_device(task))
        info.state |= KV_TASK_ON_DEVICE | (is_idle(KV_DEVICE_TIER, task) ? KV_TASK_DEVICE_DONE : 0);
    kv_copy_text(info.hash, sizeof info.hash, kv_adapter_hash(known->weights->adapter));
    return info;
}
