#include "pool/pool.h"

#include "base/machine.h"
#include "base/options.h"
#include "layout/capacity.h"
#include "pool/adopted.h"
#include "pool/arena.h"
#include "pool/host_tier.h"
#include "pool/landlord.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static kv_status check_memory(const char *what, uint64_t bytes, const char *kind, uint64_t available)
{
    if (bytes > available)
        return kv_fail(
            KV_NO_MEMORY,
            "%s needs %s of %s memory, and %s are available; lower --tokens, --sequences or --size", what,
            kv_size_text(bytes).text, kind, kv_size_text(available).text);
    return KV_OK;
}

/* A transfer would leave such a layer's state behind, and no one would notice. */
static kv_status check_states_are_known(const kv_layout *layout)
{
    for (uint32_t layer = 0; layer < layout->depth; layer++) {
        enum kv_layer_kind kind = layout->layers[layout->first_of[layer]].kind;
        uint32_t index;
        if (kind == KV_LAYER_RECURRENT && !kv_layout_find(layout, KV_STATE(layer, 0), &index))
            return kv_fail(KV_UNSUPPORTED,
                           "layer %u is recurrent, and the shape of its state is not known; give --layout a "
                           "descriptor with its `states`, or with the kind none",
                           layer);
        if (kind == KV_LAYER_CROSS_ATTENTION && !kv_layout_find(layout, KV_CROSS(layer), &index))
            return kv_fail(KV_UNSUPPORTED,
                           "layer %u is of cross-attention, and its sizes are not known; give --layout a "
                           "descriptor with its `cross`, or with the kind none",
                           layer);
    }
    return KV_OK;
}

static kv_status parse_eviction(const char *name, enum kv_eviction *eviction)
{
    *eviction = name && strcmp(name, "lru") == 0 ? KV_EVICT_LRU : KV_EVICT_ADAPTIVELY;
    if (name && *eviction != KV_EVICT_LRU && strcmp(name, "adaptive") != 0)
        return kv_fail(KV_INVALID, "the eviction policy is '%.40s', and must be adaptive or lru", name);
    return KV_OK;
}

static kv_status check_options(const kv_layout *layout, const kv_pool_options *options)
{
    KV_TRY(check_states_are_known(layout));
    if (layout->group_count == 0)
        return kv_fail(KV_UNSUPPORTED,
                       "the model has no attention layers or states, so there is nothing to hold");
    if (options->rank >= kv_layout_ranks(layout))
        return kv_fail(KV_INVALID, "rank is %u, but the layout has %u ranks", options->rank,
                       kv_layout_ranks(layout));
    KV_TRY(parse_eviction(options->eviction, &(enum kv_eviction){0}));
    return kv_capacity_staging(layout, options->capacity, options->rank, &(uint32_t){0});
}

kv_status kv_pool_check(const kv_layout *layout, const kv_pool_options *options)
{
    KV_REQUIRE(layout);
    kv_pool_options given;
    KV_READ_OPTIONS(given, options);
    struct kv_room room;
    bool on_host;
    KV_TRY(check_options(layout, &given));
    KV_TRY(kv_capacity_room(layout, given.capacity, &room));
    KV_TRY(kv_device_foresee(given.device, &on_host));
    uint64_t bytes = on_host ? kv_room_bytes(layout, &room) : 0;
    KV_TRY(check_memory("the pool", bytes, "host", kv_available_memory()));
    KV_TRY(kv_capacity_host_room(layout, given.capacity, &room));
    return kv_host_tier_check_memory(kv_room_bytes(layout, &room), bytes);
}

static kv_status allocate_memory(kv_pool *pool)
{
    uint64_t bytes = kv_arena_lay_out(&pool->layout, &pool->share, pool->room.pages, pool->planes);
    KV_TRY(check_memory("this rank", bytes, pool->device.gpu ? "GPU" : "host",
                        pool->device.ops->available(&pool->device)));
    KV_TRY(pool->device.ops->allocate(&pool->device, bytes, &pool->memory));
    kv_arena_place(&pool->share, pool->memory.base, pool->planes);
    return KV_OK;
}

kv_status kv_pool_add_shelves(kv_pool *pool)
{
    struct kv_holding holding;
    kv_holding_of(&pool->layout, &pool->share, &holding);
    for (uint32_t group = 0; group < pool->layout.group_count; group++) {
        const struct kv_layer *layer = kv_group_layer(&pool->layout, group);
        pool->has_windows = pool->has_windows || layer->window;
        if (!holding.layers[group] || layer->kind == KV_LAYER_STATE)
            continue;
        pool->paged_groups |= (uint64_t)1 << group;
        KV_TRY(kv_pages_init(&pool->pages[group], pool->room.pages[group], pool->device.gpu));
    }
    pool->has_states = holding.has_states;
    return pool->has_states ? kv_pages_init(&pool->states, (uint32_t)pool->room.states, pool->device.gpu)
                            : KV_OK;
}

static kv_status add_indexes(kv_pool *pool)
{
    if (!pool->layout.block_reuse)
        return KV_OK;
    pool->grain = (uint32_t)kv_min(kv_reuse_grain(&pool->layout), KV_MAX_TOKENS);
    KV_EACH_SHELF (shelf, pool) {
        if (shelf != KV_STATE_SHELF && !kv_layer_is_self_attention(kv_group_layer(&pool->layout, shelf)))
            continue;
        KV_TRY(kv_pages_add_index(kv_pool_shelf(pool, false, shelf), pool->eviction,
                                  pool->tier ? &pool->tier->has_work : NULL));
        if (pool->tier)
            KV_TRY(kv_pages_add_index(kv_pool_shelf(pool, true, shelf), pool->eviction, NULL));
    }
    return KV_OK;
}

static kv_status open_device(kv_pool *pool, const kv_pool_options *options)
{
    const kv_layout *layout = &pool->layout;
    uint32_t ranks_at_work = kv_layout_ranks(layout) / layout->dp_size;
    unsigned threads = options->threads ? options->threads : kv_default_threads(ranks_at_work);
    struct kv_device_request request = {options->device, options->rank, threads, options->multiprocessors};
    KV_TRY(kv_device_open(&pool->device, &request));
    pool->staging_units = KV_DEFAULT_STAGING_UNITS * (pool->device.gpu ? 4 : 1);
    return kv_capacity_staging(layout, options->capacity, options->rank, &pool->staging_units);
}

kv_status kv_pool_open(const kv_layout *layout, const kv_pool_options *options, kv_pool **pool)
{
    *pool = NULL;
    KV_TRY(check_options(layout, options));
    kv_pool *made = *pool = calloc(1, sizeof *made);
    if (!made)
        return kv_fail_memory();
    made->memory.fd = -1;
    pthread_mutex_init(&made->lock, NULL);
    kv_list_init(&made->listed);
    kv_list_init(&made->tenants);
    kv_list_init(&made->proposals);
    kv_timeline_init(&made->timeline);

    made->layout = *layout;
    made->layout.fixed_scales = false;
    made->rank = options->rank;
    made->share = kv_share_of(&made->layout, options->rank);
    made->has_encoder = kv_layout_has(layout, KV_LAYER_CROSS);
    made->planes = calloc(kv_max(1, kv_range_length(made->share.layers)), sizeof *made->planes);
    if (!made->planes)
        return kv_fail_memory();
    KV_TRY(parse_eviction(options->eviction, &made->eviction));
    return open_device(made, options);
}

kv_status kv_pool_deliver(kv_pool *made, kv_status status, kv_pool **pool)
{
    struct kv_failure failure = {0};
    kv_failure_keep(&failure, status);
    if (status)
        kv_pool_destroy(made);
    else
        *pool = made;
    return kv_failure_raise(&failure);
}

static kv_status create(const kv_layout *layout, const kv_pool_options *options, kv_pool **pool)
{
    struct kv_room room;
    KV_TRY(check_options(layout, options));
    KV_TRY(kv_capacity_room(layout, options->capacity, &room));
    KV_TRY(kv_pool_open(layout, options, pool));
    (*pool)->room = room;
    KV_TRY(allocate_memory(*pool));
    KV_TRY(kv_pool_add_shelves(*pool));
    KV_TRY(kv_host_tier_create(*pool, options->capacity));
    KV_TRY(add_indexes(*pool));
    return kv_mover_start(*pool);
}

kv_status kv_pool_create(const kv_layout *layout, const kv_pool_options *options, kv_pool **pool)
{
    KV_REQUIRE(layout);
    KV_REQUIRE(pool);
    kv_pool_options given;
    KV_READ_OPTIONS(given, options);
    kv_pool *made = NULL;
    kv_status status = create(layout, &given, &made);
    return kv_pool_deliver(made, status, pool);
}

void kv_pool_destroy(kv_pool *pool)
{
    if (!pool)
        return;
    if (pool->landlord)
        pool->landlord->leave(pool);
    kv_mover_stop(pool);
    kv_pool_unlist_all(pool, true);
    kv_timeline_destroy(pool);
    kv_host_tier_destroy(pool);
    kv_adopted_destroy(pool);
    kv_pages_destroy(&pool->states);
    for (uint32_t group = 0; group < KV_MAX_GROUPS; group++)
        kv_pages_destroy(&pool->pages[group]);
    if (pool->device.ops)
        pool->device.ops->release(&pool->device, &pool->memory);
    kv_device_close(&pool->device);
    pthread_mutex_destroy(&pool->lock);
    free(pool->planes);
    free(pool);
}

const kv_layout *kv_pool_layout(const kv_pool *pool)
{
    return pool ? &pool->layout : NULL;
}

struct kv_pages *kv_pool_shelf(kv_pool *pool, bool on_host, uint32_t shelf)
{
    return on_host                   ? &pool->tier->shelves[shelf]
           : shelf == KV_STATE_SHELF ? &pool->states
                                     : &pool->pages[shelf];
}

kv_status kv_pool_check_free(kv_pool *pool, const struct kv_pages *pages, uint64_t needed, const char *id)
{
    if (needed <= kv_pages_available(pages))
        return KV_OK;
    if (pool->landlord)
        return pool->landlord->borrow(
            pool, pages == &pool->states ? KV_STATE_SHELF : (uint32_t)(pages - pool->pages),
            needed - pages->free_count, id);
    bool on_host =
        pool->tier && (uintptr_t)pages - (uintptr_t)pool->tier->shelves < sizeof pool->tier->shelves;
    bool of_states = pages == (on_host ? &pool->tier->shelves[KV_STATE_SHELF] : &pool->states);
    return kv_fail(KV_FULL, "the %s is full: '%s' needs %" PRIu64 " %s on rank %u, and %u of %u are free%s",
                   on_host ? "host tier" : "pool", id, needed, of_states ? "recurrent states" : "pages",
                   pool->rank, kv_pages_available(pages), pages->total - pages->absent_count,
                   pool->adopted ? "; it has only the blocks that its engine has lent it" : "");
}

kv_status kv_pool_find_layer(const kv_pool *pool, uint32_t name, uint32_t *layer)
{
    KV_REQUIRE(pool);
    if (kv_layout_find(&pool->layout, name, layer) &&
        kv_range_length(kv_share_heads(&pool->share, &pool->layout, *layer)))
        return KV_OK;
    uint32_t model_layer = name % KV_CROSS(0);
    return kv_fail(KV_NOT_FOUND, "rank %u holds no %s for layer %u", pool->rank,
                   name == model_layer             ? "cache"
                   : name == KV_CROSS(model_layer) ? "cross-attention cache"
                                                   : "such state",
                   model_layer);
}

kv_status kv_pool_find_state(const kv_pool *pool, uint32_t name, uint32_t *layer)
{
    if (name < KV_STATE(0, 0))
        return kv_fail(KV_INVALID, "that names no state; use KV_STATE(layer, index)");
    return kv_pool_find_layer(pool, name, layer);
}

kv_status kv_pool_get_memory(const kv_pool *pool, kv_memory_info *memory)
{
    KV_REQUIRE(pool);
    KV_REQUIRE(memory);
    kv_memory_info info = {.base = (void *)pool->memory.base,
                           .bytes = pool->memory.bytes,
                           .gpu = pool->device.gpu ? pool->device.ordinal : -1};
    return kv_options_write(memory, &info, sizeof info);
}

kv_status kv_pool_get_plane(const kv_pool *pool, uint32_t layer, kv_role role, kv_plane_info *plane)
{
    KV_REQUIRE(pool);
    KV_REQUIRE(plane);
    if (layer % KV_CROSS(0) >= pool->layout.depth || (unsigned)role >= KV_ROLES)
        return kv_fail(KV_INVALID, "the model has no layer %u with a role %u", layer % KV_CROSS(0), role);
    KV_TRY(kv_pool_find_layer(pool, layer, &layer));
    struct kv_range heads = kv_share_heads(&pool->share, &pool->layout, layer);
    struct kv_row row = kv_layer_row(&pool->layout.layers[layer], pool->share.dtype, role);
    if (!row.dim)
        return kv_fail(KV_NOT_FOUND, "rank %u holds nothing of role %u in %s", pool->rank, role,
                       kv_layer_text(&pool->layout, layer).text);

    const struct kv_plane *found = &pool->planes[layer - pool->share.layers.first].of[role];
    kv_plane_info info = {
        .base = (void *)found->base,
        .page_stride = found->page_stride,
        .head_stride = found->head_stride,
        .token_stride = found->token_stride,
        .first_head = (uint32_t)heads.first,
        .heads = (uint32_t)kv_range_length(heads),
        .dim = row.dim,
        .dtype = row.dtype,
        .page_tokens = kv_share_paging(&pool->share, &pool->layout.layers[layer]).block,
    };
    return kv_options_write(plane, &info, sizeof info);
}
