#include "pool/host_tier.h"

#include "base/machine.h"
#include "pool/arena.h"

#include <stdlib.h>

kv_status kv_host_tier_check_memory(uint64_t bytes, uint64_t other_bytes)
{
    uint64_t available = kv_available_memory();
    available -= kv_min(available, other_bytes);
    if (bytes > available)
        return kv_fail(KV_NO_MEMORY,
                       "the host tier needs %s, and %s are available; lower --host-tokens or --host-size",
                       kv_size_text(bytes).text, kv_size_text(available).text);
    return KV_OK;
}

static kv_status allocate(kv_pool *pool, struct kv_host_tier *tier, const struct kv_room *room)
{
    tier->planes = calloc(kv_max(1, kv_range_length(pool->share.layers)), sizeof *tier->planes);
    if (!tier->planes)
        return kv_fail_memory();
    uint64_t bytes = kv_arena_lay_out(&pool->layout, &pool->share, room->pages, tier->planes);
    KV_TRY(kv_host_tier_check_memory(bytes, 0));

    struct kv_device_request request = {"cpu", pool->rank, kv_workers_count(pool->device.workers), 0};
    KV_TRY(kv_device_open(&tier->host, &request));
    KV_TRY(tier->host.ops->allocate(&tier->host, bytes, &tier->memory));
    kv_device_close(&tier->host);

    uintptr_t address;
    KV_TRY_IN(
        pool->device.ops->pin(&pool->device, (void *)tier->memory.base, tier->memory.bytes, true, &address),
        "the host tier");
    tier->address = address;
    kv_arena_place(&pool->share, address, tier->planes);
    return KV_OK;
}

kv_status kv_host_tier_create(kv_pool *pool, const kv_capacity *capacity)
{
    struct kv_room room;
    KV_TRY(kv_capacity_host_room(&pool->layout, capacity, &room));
    if (!room.tokens)
        return KV_OK;
    struct kv_host_tier *tier = pool->tier = calloc(1, sizeof *tier);
    if (!tier)
        return kv_fail_memory();
    tier->memory.fd = -1;
    kv_cond_init(&tier->has_work);
    kv_list_init(&tier->moves);
    KV_TRY(allocate(pool, tier, &room));
    KV_EACH_SHELF (shelf, pool)
        KV_TRY(kv_pages_init(&tier->shelves[shelf],
                             shelf == KV_STATE_SHELF ? (uint32_t)room.states : room.pages[shelf], false));
    return KV_OK;
}

void kv_host_tier_destroy(kv_pool *pool)
{
    struct kv_host_tier *tier = pool->tier;
    if (!tier)
        return;
    KV_EACH_SHELF (shelf, pool)
        kv_pages_destroy(&tier->shelves[shelf]);
    if (tier->address)
        pool->device.ops->unpin(&pool->device, (void *)tier->memory.base);
    kv_host_ops.release(&tier->host, &tier->memory);
    kv_device_close(&tier->host);
    pthread_cond_destroy(&tier->has_work);
    free(tier->planes);
    free(tier);
}
