/* Reading a task back from its pages. */
#include "device/batch.h"
#include "lora/cache.h"

#include <stdlib.h>

struct kv_lora_hold {
    kv_lora_cache *cache;
    struct kv_content *content;
};

static kv_status try_to_hold(struct kv_lora_hold *hold, const char *id)
{
    struct kv_lora_task *task = kv_task_find(hold->cache, id);
    KV_TRY(kv_task_check_cached(task, id));
    if (!kv_task_is_loaded(task))
        return kv_fail(KV_NOT_YET, "timed out waiting for task '%s' to load", id);
    hold->content = task->content;
    hold->content->holds++;
    return KV_OK;
}

kv_status kv_lora_hold(kv_lora_cache *cache, const char *task, struct kv_lora_hold **hold,
                       struct kv_lora_manifest *manifest)
{
    if (!kv_lora_is_enabled(cache))
        return kv_fail(KV_DISABLED, "the pool has no adapter cache");
    struct kv_lora_hold *created = calloc(1, sizeof *created);
    if (!created)
        return kv_fail_memory();
    created->cache = cache;

    struct kv_deadline deadline = kv_lora_deadline(cache);
    kv_status status;
    kv_lora_lock(cache);
    do
        status = try_to_hold(created, task);
    while (status == KV_NOT_YET && kv_lora_await_progress(cache, deadline));
    if (kv_lora_unlock(cache, status)) {
        free(created);
        return status;
    }
    const struct kv_content *content = created->content;
    *manifest = (struct kv_lora_manifest){content->hash, content->rows, content->row_count};
    *hold = created;
    return KV_OK;
}

static kv_status copy_row(const struct kv_lora_hold *hold, size_t row, enum kv_tier_name tier, void *to)
{
    const kv_lora_cache *cache = hold->cache;
    const struct kv_spot *spot = &hold->content->spots[row];
    const char *from = kv_content_row_at(cache, hold->content, row, tier);
    uint64_t bytes =
        (spot->a_values + spot->b_values + spot->magnitudes) * kv_dtype_bytes(cache->model->dtype);
    if (!cache->tiers[tier].is_on_gpu) {
        memcpy(to, from, bytes);
        return KV_OK;
    }
    struct kv_batch batch;
    kv_status status = kv_batch_open(&batch, &cache->pool->device, 0, kv_lora_deadline(cache));
    return kv_batch_close(&batch, status ? status : kv_batch_download(&batch, to, (uintptr_t)from, bytes));
}

/* A hold does not keep a task on the device, where a batch may need the room. */
kv_status kv_lora_read_row(struct kv_lora_hold *hold, size_t row, void *to)
{
    struct kv_content *content = hold->content;
    if (row >= content->row_count)
        return kv_fail(KV_INVALID, "task '%s' has no row %zu", content->task->id, row);
    if (!content->spots[row].slots)
        return KV_OK;
    kv_lora_lock(hold->cache);
    enum kv_tier_name tier = content->stays[KV_DEVICE_TIER].has_arrived ? KV_DEVICE_TIER : KV_HOST_TIER;
    content->readers++;
    kv_lora_unlock(hold->cache, KV_OK);

    kv_status status = copy_row(hold, row, tier, to);

    kv_lora_lock(hold->cache);
    content->readers--;
    kv_lora_announce_progress(hold->cache);
    return kv_lora_unlock(hold->cache, status);
}

void kv_lora_let_go(struct kv_lora_hold *hold)
{
    if (!hold)
        return;
    kv_lora_lock(hold->cache);
    hold->content->holds--;
    kv_lora_unlock(hold->cache, KV_OK);
    free(hold);
}
