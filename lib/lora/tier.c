#include "lora/tier.h"

#include "base/machine.h"

#include <inttypes.h>
#include <stdlib.h>

#define MOST_PAGES (1U << 24)

static kv_status allocate(struct kv_tier *tier, enum kv_tier_name name, struct kv_device *device,
                          uint64_t bytes)
{
    uint64_t available = tier->is_on_gpu ? device->ops->available(device) : kv_available_memory();
    if (bytes > available)
        return kv_fail(KV_NO_MEMORY, "it needs %s of %s memory, and %s are available",
                       kv_size_text(bytes).text, tier->is_on_gpu ? "GPU" : "host",
                       kv_size_text(available).text);
    if (tier->is_on_gpu)
        return device->ops->allocate_buffer(device, bytes, &tier->memory.base);
    KV_TRY(kv_host_ops.allocate(device, bytes, &tier->memory));
    if (name == KV_HOST_TIER && device->gpu) {
        KV_TRY(device->ops->pin(device, kv_tier_page(tier, 0), tier->memory.bytes, true, &(uintptr_t){0}));
        tier->is_pinned = true;
    }
    return KV_OK;
}

kv_status kv_tier_create(struct kv_tier *tier, enum kv_tier_name name, struct kv_device *device,
                         uint64_t pages, uint64_t page_bytes)
{
    kv_list_init(&tier->by_use);
    tier->is_on_gpu = name == KV_DEVICE_TIER && device->gpu;
    tier->page_bytes = page_bytes;
    if (pages > MOST_PAGES)
        return kv_fail(KV_TOO_LARGE, "the %s tier would have %" PRIu64 " pages of %s, and the limit is %u",
                       kv_tier_text(name), pages, kv_size_text(page_bytes).text, MOST_PAGES);
    KV_TRY_IN(allocate(tier, name, device, kv_multiply(pages, page_bytes)), "the adapter cache's %s tier",
              kv_tier_text(name));

    tier->free = calloc(pages, sizeof *tier->free);
    tier->read_until = calloc(pages, sizeof *tier->read_until);
    if (!tier->free || !tier->read_until)
        return kv_fail_memory();
    tier->pages = tier->free_count = (uint32_t)pages;
    for (uint32_t i = 0; i < tier->pages; i++)
        tier->free[i] = tier->pages - 1 - i;
    return KV_OK;
}

void kv_tier_destroy(struct kv_tier *tier, struct kv_device *device)
{
    if (tier->is_pinned)
        device->ops->unpin(device, kv_tier_page(tier, 0));
    if (tier->memory.base && tier->is_on_gpu)
        device->ops->release_buffer(device, tier->memory.base);
    else if (tier->memory.base)
        kv_host_ops.release(device, &tier->memory);
    free(tier->read_until);
    free(tier->free);
}

uint64_t kv_tier_take(struct kv_tier *tier, uint32_t *pages, uint32_t count)
{
    uint64_t moment = 0;
    for (uint32_t i = 0; i < count; i++) {
        pages[i] = tier->free[--tier->free_count];
        moment = kv_max(moment, tier->read_until[pages[i]]);
    }
    return moment;
}

/* Last page first, so that the next taker finds adjacent pages in their order. */
void kv_tier_give_back(struct kv_tier *tier, const uint32_t *pages, uint32_t count, uint64_t read_until)
{
    while (count--) {
        tier->read_until[pages[count]] = read_until;
        tier->free[tier->free_count++] = pages[count];
    }
}
