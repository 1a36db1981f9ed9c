/* A tier's size, its memory, and which of its pages are free. */
#ifndef KV_LORA_TIER_H
#define KV_LORA_TIER_H

#include "adapter/model.h"
#include "base/list.h"
#include "device/device.h"

#include <kv/lora.h>

enum kv_tier_name { KV_HOST_TIER, KV_DEVICE_TIER, KV_TIERS };

static inline const char *kv_tier_text(enum kv_tier_name name)
{
    return name == KV_HOST_TIER ? "host" : "device";
}

struct kv_tier {
    struct kv_memory memory;
    bool is_on_gpu;
    bool is_pinned;
    uint64_t page_bytes;

    uint32_t pages;
    uint32_t free_count;
    uint32_t *free;       /* a stack */
    uint64_t *read_until; /* for each free page, the moment until which a stream may read it */

    struct kv_list by_use; /* the stays that have pages, least recently used first */
    uint64_t hits;
    uint64_t loads;
    uint64_t evictions;
};

static inline bool kv_tier_size_is_set(kv_tier_size size)
{
    return size.bytes || size.module_layers || size.share != 0;
}

kv_status kv_tier_size_check(kv_tier_size size, enum kv_tier_name name);

/* `available` is the memory that a share is of. */
uint64_t kv_tier_count_slots(kv_tier_size size, const struct kv_lora_paging *paging, uint64_t available);
uint64_t kv_tier_count_pages(kv_tier_size size, const struct kv_lora_paging *paging, uint64_t available);

/* As many, or more if the size is that of one adapter which needs more. A whole number of pages stays so. */
kv_status kv_tier_settle_pages(kv_tier_size size, const kv_lora_model *model, uint32_t rank,
                               uint64_t available, uint64_t *pages);

/* `tier` starts as all zeros, and is to be destroyed even after a failure. */
kv_status kv_tier_create(struct kv_tier *tier, enum kv_tier_name name, struct kv_device *device,
                         uint64_t pages, uint64_t page_bytes);
void kv_tier_destroy(struct kv_tier *tier, struct kv_device *device);

/* That many must be free. Returns the moment that must pass before they are written. */
uint64_t kv_tier_take(struct kv_tier *tier, uint32_t *pages, uint32_t count);
void kv_tier_give_back(struct kv_tier *tier, const uint32_t *pages, uint32_t count, uint64_t read_until);

static inline char *kv_tier_page(const struct kv_tier *tier, uint32_t page)
{
    return (char *)(tier->memory.base + page * tier->page_bytes);
}

#endif
