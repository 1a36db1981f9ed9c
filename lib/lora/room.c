/* Which tasks give way, and whether that would be enough. */
#include "lora/cache.h"

#include <inttypes.h>

static struct kv_content *content_at(struct kv_list *node)
{
    return KV_CONTAINER(node, struct kv_stay, in_tier)->content;
}

/* A replacement may itself be waiting for room, so no other load waits for it. */
static bool is_wanted_on_host(const struct kv_content *content)
{
    const struct kv_lora_task *task = content->task;
    return task->active || task->paused || task->is_pinned || task->change || content->holds ||
           (task->content && kv_task_find_replacement(task));
}

enum kv_use kv_content_use(const struct kv_content *content, struct kv_need need)
{
    const struct kv_stay *on_device = &content->stays[KV_DEVICE_TIER];
    bool is_busy = content->readers || (on_device->taken && !on_device->has_arrived);
    if (need.spared && content->stamp == need.spared)
        return KV_IN_USE;
    if (need.tier == KV_DEVICE_TIER && !need.after_reset && !kv_content_is_done_on_device(content))
        return KV_IN_USE;
    if (need.tier == KV_HOST_TIER && is_wanted_on_host(content))
        return KV_IN_USE;
    if (need.tier == KV_HOST_TIER && !kv_list_is_empty(&content->task->loads))
        return KV_SOON_IDLE;
    return is_busy ? KV_SOON_IDLE : KV_IDLE;
}

/* Stops early once enough are idle. */
static enum kv_use tally(const kv_lora_cache *cache, struct kv_need need, uint64_t *obtainable)
{
    const struct kv_tier *tier = &cache->tiers[need.tier];
    uint64_t pages[KV_IN_USE + 1] = {[KV_IDLE] = tier->free_count};
    for (struct kv_list *node = tier->by_use.next; node != &tier->by_use && pages[KV_IDLE] < need.pages;
         node = node->next)
        pages[kv_content_use(content_at(node), need)] += content_at(node)->stays[need.tier].taken;
    *obtainable = pages[KV_IDLE] + pages[KV_SOON_IDLE];
    return pages[KV_IDLE] >= need.pages ? KV_IDLE : *obtainable >= need.pages ? KV_SOON_IDLE : KV_IN_USE;
}

enum kv_use kv_room_survey(const kv_lora_cache *cache, struct kv_need need)
{
    return tally(cache, need, &(uint64_t){0});
}

kv_status kv_room_check(const kv_lora_cache *cache, struct kv_need need, const char *task)
{
    uint64_t obtainable;
    enum kv_use use = tally(cache, need, &obtainable);
    if (use == KV_IDLE)
        return KV_OK;
    if (use == KV_SOON_IDLE)
        return kv_fail(KV_NOT_YET, "timed out waiting for copies to finish with pages of the %s tier",
                       kv_tier_text(need.tier));
    return kv_fail(KV_FULL,
                   "the adapter cache is full: %s%s%s needs %" PRIu64
                   " more pages of the %s tier on rank %u, "
                   "and %" PRIu64 " of %u are free or idle",
                   task ? "task '" : "the batch", task ? task : "", task ? "'" : "", need.pages,
                   kv_tier_text(need.tier), cache->pool->rank, obtainable, cache->tiers[need.tier].pages);
}

struct kv_content *kv_room_next_victim(const kv_lora_cache *cache, struct kv_need need)
{
    struct kv_list *node = cache->tiers[need.tier].by_use.next;
    while (kv_content_use(content_at(node), need) != KV_IDLE)
        node = node->next;
    return content_at(node);
}

void kv_room_make(kv_lora_cache *cache, struct kv_need need)
{
    struct kv_tier *tier = &cache->tiers[need.tier];
    while (tier->free_count < need.pages) {
        struct kv_content *victim = kv_room_next_victim(cache, need);
        if (need.tier == KV_HOST_TIER) {
            kv_task_evict(cache, victim->task);
        } else {
            kv_content_leave(cache, victim, KV_DEVICE_TIER);
            tier->evictions++;
        }
    }
}
