#include "pool/arrays.h"

#include "base/options.h"
#include "device/batch.h"
#include "plan/planner.h"

#include <inttypes.h>

static void attach_view(struct kv_arrays *arrays, const kv_pool *pool, uint32_t layer, kv_dtype dtype,
                        uint64_t first_token)
{
    struct kv_deal deal = kv_share_paging(&pool->share, &pool->layout.layers[layer]).deal;
    arrays->view.share = pool->share;
    arrays->view.share.layers = (struct kv_range){layer, layer + 1};
    arrays->view.share.dtype = dtype;
    arrays->view.planes = &arrays->planes;
    arrays->view.tables[pool->layout.group_of[layer]] =
        (struct kv_table){.skipped_slots = kv_deal_slot(deal, first_token)};
}

kv_status kv_arrays_init(struct kv_arrays *arrays, const kv_pool *pool, uint32_t layer, uint64_t first_token,
                         const kv_layer_rows *rows)
{
    KV_REQUIRE(rows);
    const struct kv_layer *geometry = &pool->layout.layers[layer];
    kv_layer_rows given;
    KV_READ_OPTIONS(given, rows);
    if (given.dtype > KV_LAST_DTYPE)
        return kv_fail(KV_INVALID, "%" PRIu64 " is no dtype", given.dtype);
    if (given.dtype && geometry->dtype && given.dtype != geometry->dtype)
        return kv_fail(KV_INVALID, "%s is %s, and is not converted", kv_layer_text(&pool->layout, layer).text,
                       kv_dtype_name(geometry->dtype));

    kv_dtype dtype = given.dtype ? (kv_dtype)given.dtype : pool->share.dtype;
    arrays->tokens = given.tokens;
    arrays->planes.has_fixed_scales = false;
    attach_view(arrays, pool, layer, dtype, first_token);
    for (kv_role role = 0; role < KV_ROLES; role++) {
        kv_array array = role < given.count && given.arrays ? given.arrays[role] : (kv_array){0};
        if (!array.base && kv_layer_row(geometry, dtype, role).dim)
            return kv_fail(KV_INVALID, "the layer needs an array for role %u", role);
        arrays->planes.of[role] =
            (struct kv_plane){(uintptr_t)array.base, 0, array.head_stride, array.token_stride};
    }
    return KV_OK;
}

uint64_t kv_arrays_of_state(struct kv_arrays *arrays, const kv_pool *pool, uint32_t layer, const void *values)
{
    const struct kv_layer *state = &pool->layout.layers[layer];
    int64_t row_bytes = kv_row_bytes(kv_layer_row(state, state->dtype, KV_KEY));
    arrays->tokens = state->rows;
    arrays->planes =
        (struct kv_planes){.of = {[KV_KEY] = {(uintptr_t)values, 0, row_bytes * state->rows, row_bytes}}};
    attach_view(arrays, pool, layer, pool->share.dtype, 0);
    return kv_range_length(kv_share_heads(&pool->share, &pool->layout, layer)) * state->rows *
           (uint64_t)row_bytes;
}

kv_status kv_arrays_copy(kv_pool *pool, const struct kv_sequence *sequence, const struct kv_arrays *arrays,
                         uint64_t first_token, bool into_pages, void *stream)
{
    struct kv_route route = kv_sequence_route(pool, sequence);
    struct kv_view pages;
    route.scope = (struct kv_scope){
        arrays->view.share.layers, {first_token, first_token + arrays->tokens}, KV_ALL_ROLES, 0};
    (into_pages ? &route.from : &route.to)->dtype = arrays->view.share.dtype;
    kv_sequence_view(pool, sequence, &pages);
    KV_TRY(kv_stream_await(pool, stream));
    return kv_copy_route(&pool->device, &route, into_pages ? &arrays->view : &pages,
                         into_pages ? &pages : &arrays->view, KV_PARALLEL,
                         kv_deadline_in(KV_ENGINE_PATIENCE, -1));
}
