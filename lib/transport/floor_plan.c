#include "transport/floor_plan.h"

#include "pool/adopted.h"
#include "pool/arena.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void put_plane(struct kv_message *message, const kv_pool *pool, const struct kv_plane *plane)
{
    const struct kv_allocation *piece =
        pool->adopted ? kv_adopted_allocation(pool->adopted, plane->base) : NULL;
    kv_put(message, piece ? (uint64_t)(piece - pool->adopted->allocations) : 0);
    kv_put(message, plane->base - (piece ? piece->base : pool->memory.base));
    kv_put(message, (uint64_t)plane->page_stride);
    kv_put(message, (uint64_t)plane->head_stride);
    kv_put(message, (uint64_t)plane->token_stride);
}

void kv_put_floor_plan(struct kv_message *message, const kv_pool *pool)
{
    const struct kv_adopted *adopted = pool->adopted;
    const struct kv_allocation segment = {.bytes = pool->memory.bytes};
    const struct kv_allocation *pieces = adopted ? adopted->allocations : &segment;
    size_t count = adopted ? adopted->allocation_count : 1;
    kv_put_text(message, pool->device.uuid);
    kv_put(message, (uint64_t)getpid());
    kv_put(message, adopted != NULL);
    kv_put(message, count);
    for (size_t i = 0; i < count; i++) {
        kv_put(message, pieces[i].bytes);
        kv_put_bytes(message, pieces[i].handle, sizeof pieces[i].handle);
    }
    if (count == 0)
        return;

    for (uint32_t group = 0; group < pool->layout.group_count; group++)
        kv_put(message, pool->room.pages[group]);
    kv_put_share(message, &pool->share);
    for (uint64_t i = 0; i < kv_range_length(pool->share.layers); i++) {
        kv_put(message, adopted ? adopted->variants.of_layer[pool->share.layers.first + i] : 0);
        for (kv_role role = 0; role < KV_ROLES; role++)
            put_plane(message, pool, &pool->planes[i].of[role]);
    }
}

static kv_status get_pieces(struct kv_message *message, struct kv_floor_plan *plan)
{
    size_t count = kv_get_at_most(message, plan->is_adopted ? KV_MAX_LAYERS * KV_ROLES : 1);
    plan->pieces = calloc(count + 1, sizeof *plan->pieces);
    if (!plan->pieces)
        return kv_fail_memory();
    for (; plan->piece_count < count; plan->piece_count++) {
        struct kv_allocation *piece = &plan->pieces[plan->piece_count];
        size_t length;
        piece->bytes = kv_get(message);
        const void *handle = kv_get_bytes(message, &length);
        if (length == sizeof piece->handle)
            memcpy(piece->handle, handle, length);
    }
    return kv_message_check(message);
}

static void get_layer(struct kv_message *message, const kv_layout *model, uint32_t layer,
                      struct kv_floor_plan *plan)
{
    uint32_t group = model->group_of[layer];
    uint64_t index = layer - plan->share.layers.first;
    uint16_t variant = plan->variants.of_layer[layer] = (uint16_t)kv_get_at_most(message, KV_MOST_TABLES - 1);
    if (kv_layer_has_cache(&model->layers[layer]))
        plan->variants.count[group] = (uint16_t)kv_max(plan->variants.count[group], variant + 1U);
    for (kv_role role = 0; role < KV_ROLES; role++) {
        struct kv_plane *plane = &plan->planes[index].of[role];
        uint32_t piece = plan->piece_of[index][role] =
            kv_get_at_most(message, (uint32_t)plan->piece_count - 1);
        plane->base = kv_get(message);
        plane->page_stride = (int64_t)kv_get(message);
        plane->head_stride = (int64_t)kv_get(message);
        plane->token_stride = (int64_t)kv_get(message);
        uint64_t bytes = kv_plane_bytes(model, &plan->share, layer, role, plan->pages[group], plane);
        if (bytes && kv_add(plane->base, bytes) > plan->pieces[piece].bytes)
            message->spoiled = true;
    }
}

kv_status kv_get_floor_plan(struct kv_message *message, const kv_layout *model, struct kv_floor_plan *plan)
{
    kv_copy_text(plan->owner, sizeof plan->owner, kv_get_text(message));
    plan->process = kv_get(message);
    plan->is_adopted = kv_get(message);
    KV_TRY(get_pieces(message, plan));
    if (plan->piece_count == 0)
        return KV_OK;

    for (uint32_t group = 0; group < model->group_count; group++)
        plan->pages[group] = kv_get_at_most(message, INT32_MAX);
    plan->share = kv_get_share(message, model);
    KV_TRY(kv_message_check(message));
    uint64_t layers = kv_max(1, kv_range_length(plan->share.layers));
    plan->planes = calloc(layers, sizeof *plan->planes);
    plan->piece_of = calloc(layers, sizeof *plan->piece_of);
    if (!plan->planes || !plan->piece_of)
        return kv_fail_memory();
    for (uint32_t layer = (uint32_t)plan->share.layers.first; layer < plan->share.layers.end; layer++)
        get_layer(message, model, layer, plan);
    return kv_message_check(message);
}

void kv_floor_plan_place(struct kv_floor_plan *plan)
{
    for (uint64_t i = 0; i < kv_range_length(plan->share.layers); i++)
        for (kv_role role = 0; role < KV_ROLES; role++)
            plan->planes[i].of[role].base += plan->pieces[plan->piece_of[i][role]].base;
}

void kv_floor_plan_free(struct kv_floor_plan *plan)
{
    free(plan->pieces);
    free(plan->planes);
    free(plan->piece_of);
}
