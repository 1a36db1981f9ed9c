/* Bringing a batch's tasks to the device. Each attempt starts from the request ids, since anything can have
 * changed during a wait, and changes nothing until it knows that the batch fits. */
#include "base/options.h"
#include "lora/batch.h"

#include <inttypes.h>

/* The caller copies fewer sooner than it could wake a thread and then wait for it. */
#define BYTES_WORTH_HELP KV_MIB

struct ensuring {
    kv_lora_batch *batch;
    kv_lora_cache *cache;
    const kv_lora_entry *entries;
    size_t count;
    uint64_t flags;
    uint64_t reset_moment;
    struct kv_need need;
    bool is_final; /* the failure is not one to wait out, whatever its status */
};

static kv_status check_entries(const kv_lora_batch *batch, const kv_lora_entry *entries, size_t count,
                               uint64_t *rows)
{
    if (count > batch->most.requests)
        return kv_fail(KV_TOO_LARGE, "there are %zu entries, and the batch was made for %" PRIu64 " requests",
                       count, batch->most.requests);
    for (size_t i = 0; i < count; i++)
        *rows = kv_add(*rows, entries[i].rows);
    if (*rows > batch->most.rows)
        return kv_fail(KV_TOO_LARGE, "the entries have %" PRIu64 " rows, and the batch was made for %" PRIu64,
                       *rows, batch->most.rows);
    return KV_OK;
}

static kv_status check_loaded(struct ensuring *ensuring, const struct kv_lora_request *request)
{
    const struct kv_lora_task *task = request->task;
    const struct kv_load *load = request->load;
    bool has_own_load = load && !request->only_follows;
    bool awaits_load = load && (has_own_load || load->task);
    if (!awaits_load && kv_task_is_loaded(task))
        return KV_OK;
    if (load && !load->task && (has_own_load || !kv_task_is_cached(task))) {
        ensuring->is_final = true;
        kv_status status = kv_failure_raise(&load->failure);
        return kv_context(status, "request %" PRIu64 " of task '%s'", request->id, task->id);
    }
    if (kv_task_is_cached(task) || task->change)
        return kv_fail(KV_NOT_YET, "timed out waiting for task '%s' to load", task->id);
    return kv_fail(KV_NOT_CACHED, "task '%s' of request %" PRIu64 " is not cached", task->id, request->id);
}

static uint32_t group_of(struct ensuring *ensuring, struct kv_content *content)
{
    kv_lora_batch *batch = ensuring->batch;
    if (content->stamp != ensuring->need.spared) {
        content->stamp = ensuring->need.spared;
        content->group = batch->group_count++;
        batch->groups[content->group] = (struct kv_lora_group){.content = content};
        if (!content->stays[ensuring->need.tier].taken)
            ensuring->need.pages += content->page_count;
    }
    return content->group;
}

static kv_status add_member(struct ensuring *ensuring, const kv_lora_entry *entry,
                            struct kv_lora_member *member)
{
    kv_lora_batch *batch = ensuring->batch;
    *member = (struct kv_lora_member){kv_request_find(ensuring->cache, entry->request), KV_NO_GROUP};
    if (!member->request && (entry->request == KV_NO_ADAPTER || ensuring->flags & KV_LORA_UNKNOWN_IS_BASE))
        return KV_OK;
    if (!member->request)
        return kv_fail(KV_NOT_FOUND,
                       "request %" PRIu64 " has not been added to the adapter cache, or is done",
                       entry->request);
    KV_TRY(check_loaded(ensuring, member->request));

    struct kv_content *content = member->request->task->content;
    member->group = group_of(ensuring, content);
    batch->groups[member->group].rows += (uint32_t)entry->rows;
    batch->modules |= entry->rows ? content->modules : 0;
    batch->with_magnitudes |= entry->rows ? content->with_magnitudes : 0;
    if (batch->with_magnitudes & batch->captured_plain)
        return kv_fail(KV_UNSUPPORTED,
                       "task '%s' has DoRA's magnitudes, and a graph has captured the batch's calls without "
                       "KV_LORA_LEAVE_MAGNITUDES",
                       content->task->id);
    return KV_OK;
}

static void empty(kv_lora_batch *batch)
{
    batch->group_count = batch->tile_count = 0;
    batch->modules = batch->with_magnitudes = 0;
}

static kv_status gather(struct ensuring *ensuring)
{
    kv_lora_cache *cache = ensuring->cache;
    ensuring->need =
        (struct kv_need){cache->last_tier, 0, ++cache->stamp, ensuring->flags & KV_LORA_RESET_DEVICE};
    empty(ensuring->batch);
    for (size_t i = 0; i < ensuring->count; i++)
        KV_TRY(add_member(ensuring, &ensuring->entries[i], &ensuring->batch->members[i]));
    return kv_room_check(cache, ensuring->need, NULL);
}

static void claim(struct ensuring *ensuring, bool counts_hits)
{
    kv_lora_cache *cache = ensuring->cache;
    kv_lora_batch *batch = ensuring->batch;
    if (ensuring->flags & KV_LORA_RESET_DEVICE)
        kv_lora_reset_now(cache, ensuring->reset_moment);
    ensuring->flags &= ~(uint64_t)KV_LORA_RESET_DEVICE;
    for (size_t i = 0; i < ensuring->count; i++)
        if (batch->members[i].request && batch->members[i].request->state != KV_REQUEST_ACTIVE)
            kv_request_set_state(cache, batch->members[i].request, KV_REQUEST_ACTIVE);

    kv_room_make(cache, ensuring->need);
    for (struct kv_lora_group *group = batch->groups; group < batch->groups + batch->group_count; group++) {
        if (!group->content->stays[cache->last_tier].taken)
            kv_upload_queue(cache, group->content);
        else if (counts_hits)
            cache->tiers[KV_DEVICE_TIER].hits++;
        kv_content_touch(cache, group->content);
        kv_content_make_recent(cache, group->content);
        group->seat = kv_content_seat(cache, group->content);
        group->tenancy = cache->seats[group->seat].tenancy;
    }
    if (ensuring->need.pages * cache->paging.page_bytes >= BYTES_WORTH_HELP)
        pthread_cond_broadcast(&cache->upload_queued);
}

/* One that is not there yet, or NULL; and if it can be, one that no thread is copying. */
static struct kv_content *find_late(const kv_lora_batch *batch)
{
    struct kv_content *late = NULL;
    for (uint32_t i = 0; i < batch->group_count; i++) {
        struct kv_content *content = batch->groups[i].content;
        if (content->stays[batch->cache->last_tier].has_arrived)
            continue;
        late = content;
        if (!kv_list_is_empty(&content->in_uploads))
            break;
    }
    return late;
}

/* The caller copies too, so that its tasks never wait behind prefetches. */
static kv_status bring_in(struct ensuring *ensuring)
{
    kv_lora_cache *cache = ensuring->cache;
    struct kv_deadline deadline = kv_lora_deadline(cache);
    for (bool has_claimed = false;;) {
        kv_status status = gather(ensuring);
        if (!status) {
            claim(ensuring, !has_claimed);
            has_claimed = true;
            struct kv_content *late = find_late(ensuring->batch);
            if (!late)
                return KV_OK;
            if (!kv_list_is_empty(&late->in_uploads)) {
                KV_TRY(kv_upload_run(cache, late, deadline));
                continue;
            }
            status =
                kv_fail(KV_NOT_YET, "timed out waiting for task '%s' to reach the device", late->task->id);
        }
        if (status != KV_NOT_YET || ensuring->is_final || !kv_lora_await_progress(cache, deadline))
            return status;
    }
}

static kv_status ensure(struct ensuring *ensuring, void *stream)
{
    kv_lora_cache *cache = ensuring->cache;
    bool resets = ensuring->flags & KV_LORA_RESET_DEVICE;
    uint64_t rows = 0;
    if (ensuring->count && !ensuring->entries)
        return kv_fail(KV_INVALID, "kv_lora_ensure: entries is NULL");
    KV_TRY(kv_flags_check(ensuring->flags, KV_LORA_RESET_DEVICE | KV_LORA_UNKNOWN_IS_BASE));
    KV_TRY(check_entries(ensuring->batch, ensuring->entries, ensuring->count, &rows));
    if (resets)
        KV_TRY(kv_lora_begin_letting_go(cache, stream, &ensuring->reset_moment));

    kv_lora_lock(cache);
    kv_status status = bring_in(ensuring);
    if (resets)
        kv_lora_end_letting_go(cache);
    KV_TRY(kv_lora_unlock(cache, status));
    ensuring->batch->row_count = (uint32_t)rows;
    return kv_lora_send_plan(ensuring->batch, ensuring->entries, ensuring->count, stream);
}

/* A graph would otherwise go on with the last plan, whose tasks may leave. */
static kv_status give_up(kv_lora_batch *batch, kv_status status, void *stream)
{
    struct kv_failure failure = {0};
    kv_failure_keep(&failure, status);
    empty(batch);
    batch->row_count = 0;
    kv_lora_send_plan(batch, NULL, 0, stream);
    return kv_failure_raise(&failure);
}

kv_status kv_lora_ensure(kv_lora_batch *batch, const kv_lora_entry *entries, size_t count, uint64_t flags,
                         const kv_lora_table **tables, void *stream)
{
    KV_REQUIRE(batch);
    kv_lora_cache *cache = batch->cache;
    if (cache->model) {
        bool is_capturing;
        KV_TRY(kv_device_is_capturing(&cache->pool->device, stream, &is_capturing));
        if (is_capturing)
            return kv_fail(KV_INVALID,
                           "kv_lora_ensure cannot be captured; call it before each launch of the graph");
        struct ensuring ensuring = {batch, cache, entries, count, .flags = flags};
        kv_status status = ensure(&ensuring, stream);
        if (status)
            return give_up(batch, status, stream);
    }
    for (size_t i = 0; tables && i < count; i++) {
        uint32_t group = cache->model ? batch->members[i].group : KV_NO_GROUP;
        tables[i] = group == KV_NO_GROUP ? NULL : &cache->seats[batch->groups[group].seat].table;
    }
    return KV_OK;
}
