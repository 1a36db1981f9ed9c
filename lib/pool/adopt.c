/* Making a pool of an engine's own memory. */
#include "base/options.h"
#include "device/batch.h"
#include "pool/adopted.h"
#include "pool/arena.h"

#include <stdlib.h>
#include <string.h>

static const float unit_scale = 1;

static kv_status check_options(const kv_layout *layout, const kv_adoption *adoption,
                               const kv_pool_options *options)
{
    kv_capacity capacity;
    KV_READ_OPTIONS(capacity, options->capacity);
    KV_TRY(kv_flags_check(adoption->flags, KV_FIXED_SCALES | KV_LEGACY_IPC));
    if (!options->device || strcmp(options->device, "auto") == 0)
        return kv_fail(KV_INVALID, "the device must say where the arrays are, as \"cpu\" or \"cuda:0\" does");
    if (capacity.tokens || capacity.bytes || capacity.rank_bytes || capacity.encoder_tokens ||
        capacity.sequences || capacity.step_tokens)
        return kv_fail(KV_INVALID, "the arrays decide an adopted pool's size, so its capacity must not");
    if (layout->block_reuse || capacity.host_tokens || capacity.host_bytes)
        return kv_fail(KV_UNSUPPORTED, "an adopted pool has neither block reuse nor a host tier");
    return KV_OK;
}

static kv_status place_unit_scale(kv_pool *pool)
{
    struct kv_device *device = &pool->device;
    uintptr_t *address = &pool->adopted->unit_scale;
    struct kv_batch batch;
    if (!device->gpu) {
        *address = (uintptr_t)&unit_scale;
        return KV_OK;
    }
    KV_TRY(device->ops->allocate_buffer(device, sizeof unit_scale, address));
    kv_status status = kv_batch_open(&batch, device, 0, kv_deadline_in(KV_ENGINE_PATIENCE, -1));
    return kv_batch_close(&batch, status ? status
                                         : kv_batch_upload(&batch, *address, &unit_scale, sizeof unit_scale));
}

const struct kv_allocation *kv_adopted_allocation(const struct kv_adopted *adopted, uintptr_t address)
{
    for (size_t i = adopted->allocation_count; i-- > 0;)
        if (address - adopted->allocations[i].base < adopted->allocations[i].bytes)
            return &adopted->allocations[i];
    return NULL;
}

static kv_status share_plane(kv_pool *pool, uint32_t layer, kv_role role)
{
    struct kv_adopted *adopted = pool->adopted;
    const struct kv_plane *plane = &pool->planes[layer - pool->share.layers.first].of[role];
    uint64_t pages = pool->room.pages[pool->layout.group_of[layer]];
    uint64_t bytes = kv_plane_bytes(&pool->layout, &pool->share, layer, role, pages, plane);
    if (!bytes)
        return KV_OK;
    const struct kv_allocation *allocation = kv_adopted_allocation(adopted, plane->base);
    if (!allocation) {
        struct kv_allocation *next = &adopted->allocations[adopted->allocation_count];
        KV_TRY(pool->device.ops->share_allocation(&pool->device, plane->base, next));
        adopted->allocation_count++;
        allocation = next;
    }
    return plane->base + bytes <= allocation->base + allocation->bytes
               ? KV_OK
               : kv_fail(KV_UNSUPPORTED, "its array reaches beyond one allocation");
}

static kv_status share_allocations(kv_pool *pool)
{
    struct kv_range layers = pool->share.layers;
    pool->adopted->allocations = calloc(kv_range_length(layers) * KV_ROLES + 1, sizeof(struct kv_allocation));
    if (!pool->adopted->allocations)
        return kv_fail_memory();
    for (uint32_t layer = (uint32_t)layers.first; layer < layers.end; layer++)
        for (kv_role role = 0; role < KV_ROLES; role++)
            KV_TRY_IN(share_plane(pool, layer, role),
                      "legacy IPC needs memory from cudaMalloc, and cannot share %s",
                      kv_layer_text(&pool->layout, layer).text);
    return KV_OK;
}

static kv_status take_over(kv_pool *pool, const kv_adoption *adoption, const kv_pool_options *options)
{
    struct kv_room room;
    pool->adopted = calloc(1, sizeof *pool->adopted);
    if (!pool->adopted)
        return kv_fail_memory();
    kv_cond_init(&pool->adopted->released);
    pool->layout.fixed_scales = adoption->flags & KV_FIXED_SCALES && kv_dtype_is_scaled(pool->layout.dtype);
    pool->share = kv_share_of(&pool->layout, pool->rank);
    if (pool->layout.fixed_scales)
        KV_TRY(place_unit_scale(pool));

    KV_TRY(kv_capacity_room(&pool->layout, options->capacity, &room));
    pool->room.history = room.history;
    KV_TRY(kv_adopt_arrays(pool, adoption));
    KV_TRY(kv_pool_add_shelves(pool));
    KV_EACH_SHELF (shelf, pool)
        KV_TRY(kv_pages_make_absent(kv_pool_shelf(pool, false, shelf), false));
    return adoption->flags & KV_LEGACY_IPC && pool->device.gpu ? share_allocations(pool) : KV_OK;
}

kv_status kv_pool_adopt(const kv_layout *layout, const kv_adoption *adoption, const kv_pool_options *options,
                        kv_pool **pool)
{
    KV_REQUIRE(layout);
    KV_REQUIRE(adoption);
    KV_REQUIRE(pool);
    kv_adoption memory;
    kv_pool_options given;
    KV_READ_OPTIONS(memory, adoption);
    KV_READ_OPTIONS(given, options);
    KV_TRY(check_options(layout, &memory, &given));
    kv_pool *made;
    kv_status status = kv_pool_open(layout, &given, &made);
    return kv_pool_deliver(made, status ? status : take_over(made, &memory, &given), pool);
}

void kv_adopted_destroy(kv_pool *pool)
{
    struct kv_adopted *adopted = pool->adopted;
    if (!adopted)
        return;
    if (adopted->unit_scale && pool->device.gpu)
        pool->device.ops->release_buffer(&pool->device, adopted->unit_scale);
    pthread_cond_destroy(&adopted->released);
    free(adopted->allocations);
    free(adopted);
}

kv_status kv_adopted_check_length(const kv_pool *pool, uint64_t tokens)
{
    if (pool->adopted && pool->has_states && !tokens)
        return kv_fail(KV_UNSUPPORTED, "an adopted pool has no initial state, so its sequences need a token");
    return KV_OK;
}

kv_status kv_pool_check_adopted(const kv_pool *pool)
{
    KV_REQUIRE(pool);
    return pool->adopted ? KV_OK
                         : kv_fail(KV_UNSUPPORTED, "the pool is not adopted, and chooses its own pages");
}
