/* Copies from the host tier to the device tier. */
#include "device/batch.h"
#include "lora/cache.h"

/* Copying this much that is unused costs less than starting another copy. */
#define BRIDGED_BYTES (32 * KV_KIB)
#define PART_BYTES KV_MIB

struct extent {
    char *to;
    const char *from;
    uint64_t bytes;
};

/* From *page on, for as long as the pages are adjacent in both tiers, and about full. */
static struct extent next_extent(const kv_lora_cache *cache, const struct kv_content *content, uint32_t *page)
{
    const uint32_t *from = content->stays[KV_HOST_TIER].pages;
    const uint32_t *to = content->stays[KV_DEVICE_TIER].pages;
    uint64_t page_bytes = cache->paging.page_bytes;
    uint32_t first = *page;
    uint32_t last = first;
    while (last + 1 < content->page_count && from[last + 1] == from[last] + 1 &&
           to[last + 1] == to[last] + 1 && page_bytes - content->used_bytes[last] <= BRIDGED_BYTES)
        last++;
    *page = last + 1;
    return (struct extent){kv_tier_page(&cache->tiers[KV_DEVICE_TIER], to[first]),
                           kv_tier_page(&cache->tiers[KV_HOST_TIER], from[first]),
                           (last - first) * page_bytes + content->used_bytes[last]};
}

static kv_status copy_part(void *context, size_t index)
{
    const struct extent *extent = context;
    uint64_t offset = index * PART_BYTES;
    memcpy(extent->to + offset, extent->from + offset, kv_min(PART_BYTES, extent->bytes - offset));
    return KV_OK;
}

static kv_status copy_on_host(const kv_lora_cache *cache, const struct kv_content *content)
{
    for (uint32_t page = 0; page < content->page_count;) {
        struct extent extent = next_extent(cache, content, &page);
        KV_TRY(kv_workers_run(cache->pool->device.workers, copy_part, &extent,
                              kv_divide_up(extent.bytes, PART_BYTES)));
    }
    return KV_OK;
}

static kv_status send_to_gpu(const kv_lora_cache *cache, const struct kv_content *content,
                             struct kv_batch *batch)
{
    for (uint32_t page = 0; page < content->page_count;) {
        struct extent extent = next_extent(cache, content, &page);
        if (extent.bytes)
            KV_TRY(kv_batch_upload(batch, (uintptr_t)extent.to, extent.from, extent.bytes));
    }
    uint64_t bytes = kv_lora_table_bytes(cache);
    uint64_t offset = kv_content_seat(cache, content) * bytes;
    return bytes ? kv_batch_upload(batch, cache->tables.device + offset, cache->tables.host + offset, bytes)
                 : KV_OK;
}

/* Needs no lock. When it returns, nothing reads the host's pages any more. */
static kv_status copy(kv_lora_cache *cache, const struct kv_content *content, uint64_t moment,
                      struct kv_deadline deadline)
{
    struct kv_device *device = &cache->pool->device;
    KV_TRY(kv_timeline_await(cache->pool, moment, deadline));
    kv_content_write_table(cache, content);
    if (!device->gpu)
        return copy_on_host(cache, content);
    struct kv_batch batch;
    kv_status status = kv_batch_open(&batch, device, 0, deadline);
    return kv_batch_close(&batch, status ? status : send_to_gpu(cache, content, &batch));
}

kv_status kv_upload_run(kv_lora_cache *cache, struct kv_content *content, struct kv_deadline deadline)
{
    uint64_t moment = content->read_until;
    kv_list_remove(&content->in_uploads);
    kv_lora_unlock(cache, KV_OK);
    kv_status status = copy(cache, content, moment, deadline);
    kv_lora_lock(cache);
    if (status) {
        kv_content_leave(cache, content, KV_DEVICE_TIER);
        return kv_context(status, "copying task '%s' to the device", content->task->id);
    }
    kv_content_arrive(cache, content, KV_DEVICE_TIER);
    return KV_OK;
}

void kv_upload_queue(kv_lora_cache *cache, struct kv_content *content)
{
    kv_content_take_pages(cache, content, KV_DEVICE_TIER, content->page_count);
    kv_list_append(&cache->uploads, &content->in_uploads);
}

void kv_upload_prefetch(kv_lora_cache *cache, struct kv_lora_task *task)
{
    struct kv_need need = {.tier = KV_DEVICE_TIER, .pages = task->content->page_count};
    bool is_wanted = task->wants_prefetch && !task->content->stays[KV_DEVICE_TIER].taken;
    task->wants_prefetch = false;
    if (is_wanted && kv_room_survey(cache, need) == KV_IDLE) {
        kv_room_make(cache, need);
        kv_upload_queue(cache, task->content);
        pthread_cond_signal(&cache->upload_queued);
    }
}

/* After a failure here, a batch that needs the task tries for itself, and so learns of the cause. */
void *kv_lora_upload_thread(void *argument)
{
    kv_lora_cache *cache = argument;
    kv_lora_lock(cache);
    while (!cache->is_stopping) {
        if (kv_list_is_empty(&cache->uploads))
            pthread_cond_wait(&cache->upload_queued, &cache->lock);
        else
            kv_upload_run(cache, KV_CONTAINER(cache->uploads.next, struct kv_content, in_uploads),
                          kv_lora_deadline(cache));
    }
    kv_lora_unlock(cache, KV_OK);
    return NULL;
}
