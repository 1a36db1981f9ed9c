/* Checks an engine's description of its arrays, since a wrong stride would be a wrong byte somewhere. */
#include "base/options.h"
#include "pool/adopted.h"
#include "pool/arena.h"

#include <inttypes.h>
#include <stdlib.h>

static const char *const role_names[KV_ROLES] = {"keys",       "values",       "indexer rows",
                                                 "key scales", "value scales", "indexer scales"};

struct axis {
    const char *name;
    uint64_t count;
    int64_t stride;
};

static int compare_strides(const void *a, const void *b)
{
    const struct axis *first = a;
    const struct axis *second = b;
    return (first->stride > second->stride) - (first->stride < second->stride);
}

/* Taken from the smallest stride up, each axis must step over all that lies within it. */
static kv_status check_strides(struct axis *axes, size_t count, struct kv_row row)
{
    uint64_t span = kv_row_bytes(row);
    qsort(axes, count, sizeof *axes, compare_strides);
    for (const struct axis *axis = axes; axis < axes + count; axis++) {
        if (axis->count == 1)
            continue;
        if (axis->stride < 0 || axis->stride % kv_dtype_bytes(row.dtype))
            return kv_fail(KV_INVALID,
                           "%s is %" PRId64 ", and must be a positive multiple of the %u bytes of %s",
                           axis->name, axis->stride, kv_dtype_bytes(row.dtype), kv_dtype_name(row.dtype));
        if ((uint64_t)axis->stride < span)
            return kv_fail(KV_INVALID,
                           "%s is %" PRId64 ", and rows overlap unless it is at least %" PRIu64 " bytes",
                           axis->name, axis->stride, span);
        span = kv_add(span, kv_multiply(axis->count - 1, (uint64_t)axis->stride));
    }
    return KV_OK;
}

static bool is_fixed_scale(const kv_pool *pool, uint32_t layer, kv_role role)
{
    return pool->layout.fixed_scales && role >= KV_DATA_ROLES &&
           kv_layer_scales_follow_dtype(&pool->layout.layers[layer], role - KV_DATA_ROLES);
}

static kv_status check_geometry(const kv_pool *pool, uint32_t layer, const kv_adopted_array *array)
{
    const struct kv_layer *geometry = &pool->layout.layers[layer];
    struct kv_row row = kv_layer_row(geometry, pool->share.dtype, array->role);
    struct axis axes[] = {
        {"head_stride", kv_range_length(kv_share_heads(&pool->share, &pool->layout, layer)),
         array->head_stride},
        {"token_stride", kv_share_paging(&pool->share, geometry).block, array->token_stride},
        {"block_stride", array->blocks, array->block_stride}};
    if (!row.dim)
        return kv_fail(KV_INVALID, "the layout has no such array");
    if (!array->base || (uintptr_t)array->base % kv_dtype_bytes(row.dtype))
        return kv_fail(KV_INVALID, "base is %p, which is no address of %s", array->base,
                       kv_dtype_name(row.dtype));
    if (is_fixed_scale(pool, layer, array->role) && (array->block_stride || array->token_stride))
        return kv_fail(KV_INVALID, "fixed scales have no block_stride or token_stride");
    if (is_fixed_scale(pool, layer, array->role))
        return check_strides(axes, array->head_stride != 0, row);
    if (array->blocks == 0 || array->blocks > INT32_MAX)
        return kv_fail(KV_INVALID, "blocks is %" PRIu64 ", and must be from 1 to %d", array->blocks,
                       INT32_MAX);
    return check_strides(axes, KV_COUNT(axes), row);
}

static struct kv_planes *planes_of(const kv_pool *pool, uint32_t layer)
{
    return &pool->planes[layer - pool->share.layers.first];
}

/* An axis of one element may have come with any stride. */
static struct kv_plane plane_of(const kv_pool *pool, uint32_t layer, const kv_adopted_array *array)
{
    bool has_heads = kv_range_length(kv_share_heads(&pool->share, &pool->layout, layer)) > 1;
    bool has_tokens = kv_share_paging(&pool->share, &pool->layout.layers[layer]).block > 1;
    return (struct kv_plane){(uintptr_t)array->base, array->blocks > 1 ? array->block_stride : 0,
                             has_heads ? array->head_stride : 0, has_tokens ? array->token_stride : 0};
}

static kv_status note_blocks(kv_pool *pool, uint32_t layer, const kv_adopted_array *array)
{
    uint32_t *pages = &pool->room.pages[pool->layout.group_of[layer]];
    uint16_t *table = &pool->adopted->table_of[layer];
    if (array->table >= KV_MOST_TABLES)
        return kv_fail(KV_INVALID, "table is %" PRIu64 ", and the limit is %d", array->table,
                       KV_MOST_TABLES - 1);
    if (*table != KV_MOST_TABLES && *table != array->table)
        return kv_fail(KV_INVALID, "table is %" PRIu64 ", and %u for another array of the layer",
                       array->table, *table);
    *table = (uint16_t)array->table;
    *pages = (uint32_t)(*pages ? kv_min(*pages, array->blocks) : array->blocks);
    return KV_OK;
}

static kv_status take_array(kv_pool *pool, uint32_t layer, const kv_adopted_array *array)
{
    struct kv_device *device = &pool->device;
    struct kv_plane *plane = &planes_of(pool, layer)->of[array->role];
    if (plane->base)
        return kv_fail(KV_INVALID, "they are given twice");
    KV_TRY(check_geometry(pool, layer, array));
    *plane = plane_of(pool, layer, array);
    uint64_t bytes = kv_plane_bytes(&pool->layout, &pool->share, layer, array->role, array->blocks, plane);
    if (kv_add(plane->base, bytes) > INT64_MAX)
        return kv_fail(KV_INVALID, "the strides reach beyond all memory");
    KV_TRY(device->ops->check_address(device, plane->base));
    KV_TRY_IN(device->ops->check_address(device, plane->base + bytes - 1), "the end of the last block");
    return is_fixed_scale(pool, layer, array->role) ? KV_OK : note_blocks(pool, layer, array);
}

static kv_status take_arrays(kv_pool *pool, const kv_adoption *adoption)
{
    if (adoption->count && !adoption->arrays)
        return kv_fail(KV_INVALID, "the arrays are NULL");
    for (size_t i = 0; i < adoption->count; i++) {
        kv_adopted_array array;
        uint32_t layer;
        KV_READ_OPTIONS(array, (const char *)adoption->arrays + i * adoption->arrays->size);
        if (array.role >= KV_ROLES)
            return kv_fail(KV_INVALID, "array %zu has the role %u, which is no kv_role", i, array.role);
        if (kv_pool_find_layer(pool, array.layer, &layer))
            return kv_context(KV_INVALID, "array %zu", i);
        KV_TRY_IN(take_array(pool, layer, &array), "the %s of %s", role_names[array.role],
                  kv_layer_text(&pool->layout, layer).text);
    }
    return KV_OK;
}

static kv_status complete_layer(kv_pool *pool, uint32_t layer)
{
    struct kv_planes *planes = planes_of(pool, layer);
    planes->has_fixed_scales = pool->layout.fixed_scales;
    for (kv_role role = 0; role < KV_ROLES; role++) {
        if (planes->of[role].base || !kv_layer_row(&pool->layout.layers[layer], pool->share.dtype, role).dim)
            continue;
        if (!is_fixed_scale(pool, layer, role))
            return kv_fail(KV_INVALID, "no array has the %s of %s%s", role_names[role],
                           kv_layer_text(&pool->layout, layer).text,
                           role >= KV_DATA_ROLES ? "; see KV_FIXED_SCALES" : "");
        planes->of[role].base = pool->adopted->unit_scale;
    }
    return KV_OK;
}

/* Since each axis steps over all the smaller ones, the largest goes first. */
static bool has_byte(const kv_pool *pool, uint32_t layer, kv_role role, uintptr_t address)
{
    const struct kv_layer *geometry = &pool->layout.layers[layer];
    const struct kv_plane *plane = &planes_of(pool, layer)->of[role];
    struct axis axes[] = {
        {.count = kv_range_length(kv_share_heads(&pool->share, &pool->layout, layer)), plane->head_stride},
        {.count = kv_share_paging(&pool->share, geometry).block, plane->token_stride},
        {.count = pool->room.pages[pool->layout.group_of[layer]], plane->page_stride}};
    if (address < plane->base)
        return false;
    uint64_t offset = address - plane->base;
    qsort(axes, KV_COUNT(axes), sizeof *axes, compare_strides);
    for (size_t i = KV_COUNT(axes); i-- > 0 && axes[i].stride;)
        offset -= kv_min(offset / (uint64_t)axes[i].stride, axes[i].count - 1) * (uint64_t)axes[i].stride;
    return offset < kv_row_bytes(kv_layer_row(geometry, pool->share.dtype, role));
}

/* Layers may share fixed scales, which nothing writes. */
static bool is_written(const kv_pool *pool, uint32_t layer, kv_role role)
{
    return planes_of(pool, layer)->of[role].base && !is_fixed_scale(pool, layer, role);
}

static bool begins_within(const kv_pool *pool, uint32_t layer, kv_role role, uint32_t other,
                          kv_role their_role)
{
    uintptr_t first = planes_of(pool, layer)->of[role].base;
    uintptr_t last =
        first + kv_row_bytes(kv_layer_row(&pool->layout.layers[layer], pool->share.dtype, role)) - 1;
    return has_byte(pool, other, their_role, first) || has_byte(pool, other, their_role, last);
}

/* Engines lay layers over each other only where those never have the same block. Looking at the first rows
 * finds an offset in the wrong unit, and an array that runs on into the next. */
static kv_status check_apart(const kv_pool *pool, uint32_t layer, uint32_t other)
{
    for (kv_role role = 0; role < KV_ROLES; role++)
        for (kv_role their_role = 0; their_role < (other == layer ? role : KV_ROLES); their_role++)
            if (is_written(pool, layer, role) && is_written(pool, other, their_role) &&
                (begins_within(pool, layer, role, other, their_role) ||
                 begins_within(pool, other, their_role, layer, role)))
                return kv_fail(KV_INVALID, "the %s of %s overlap the %s of %s, and follow the same table",
                               role_names[role], kv_layer_text(&pool->layout, layer).text,
                               role_names[their_role], kv_layer_text(&pool->layout, other).text);
    return KV_OK;
}

static kv_status number_variant(kv_pool *pool, uint32_t layer)
{
    struct kv_adopted *adopted = pool->adopted;
    uint32_t group = pool->layout.group_of[layer];
    uint16_t variant = adopted->variants.count[group];
    for (uint32_t other = (uint32_t)pool->share.layers.first; other <= layer; other++) {
        if (adopted->table_of[other] != adopted->table_of[layer])
            continue;
        KV_TRY(check_apart(pool, layer, other));
        if (other < layer && pool->layout.group_of[other] == group)
            variant = adopted->variants.of_layer[other];
    }
    adopted->variants.of_layer[layer] = variant;
    if (variant == adopted->variants.count[group])
        adopted->variants.count[group]++;
    return KV_OK;
}

/* Of the groups that it does not hold, a rank can only suppose that they are like its own. */
static void complete_room(kv_pool *pool)
{
    const kv_layout *layout = &pool->layout;
    struct kv_room *room = &pool->room;
    uint32_t most = 1;
    for (uint32_t group = 0; group < layout->group_count; group++)
        most = (uint32_t)kv_max(most, room->pages[group]);
    for (uint32_t group = 0; group < layout->group_count; group++) {
        const struct kv_layer *layer = kv_group_layer(layout, group);
        uint32_t pages = room->pages[group] = room->pages[group] ? room->pages[group] : most;
        uint64_t tokens = kv_min((uint64_t)pages * layout->tokens_per_block * layout->cp, KV_MAX_TOKENS);
        if (layer->kind == KV_LAYER_STATE)
            room->states = room->states ? kv_min(room->states, pages) : pages;
        else if (layer->kind == KV_LAYER_CROSS)
            room->encoder_tokens = kv_max(room->encoder_tokens, tokens);
        else
            room->tokens = kv_max(room->tokens, tokens);
    }
    room->tokens = room->tokens ? room->tokens : KV_MAX_TOKENS;
}

kv_status kv_adopt_arrays(kv_pool *pool, const kv_adoption *adoption)
{
    struct kv_range layers = pool->share.layers;
    for (uint32_t layer = 0; layer < KV_MAX_LAYERS; layer++)
        pool->adopted->table_of[layer] = KV_MOST_TABLES;
    KV_TRY(take_arrays(pool, adoption));
    for (uint32_t layer = (uint32_t)layers.first; layer < layers.end; layer++) {
        if (!kv_layer_has_cache(&pool->layout.layers[layer]))
            continue;
        KV_TRY(complete_layer(pool, layer));
        KV_TRY(number_variant(pool, layer));
    }
    complete_room(pool);
    return KV_OK;
}
