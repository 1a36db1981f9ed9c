#include "plan/segment.h"

void kv_cutter_init(struct kv_cutter *cutter, const struct kv_route *route, kv_dtype dtype, uint64_t capacity)
{
    *cutter = (struct kv_cutter){
        .capacity = capacity,
        .rest = {.route = route, .dtype = dtype},
        .next_layer = (uint32_t)kv_route_layers(route).first,
    };
}

static uint64_t head_bytes(const struct kv_segment *segment)
{
    const struct kv_route *route = segment->route;
    return kv_layer_row_bytes(&route->model->layers[segment->layer], segment->dtype, route->scope.roles);
}

/* Moves on to the next heads: normally all of the next layer's, but fewer if one token of them is too large.
 */
static bool start_next_heads(struct kv_cutter *cutter)
{
    struct kv_segment *rest = &cutter->rest;
    const struct kv_route *route = rest->route;
    uint64_t first_head = rest->heads.end;
    while (first_head >= cutter->end_head) {
        if (cutter->next_layer >= kv_route_layers(route).end)
            return false;
        rest->layer = cutter->next_layer++;
        struct kv_range heads = kv_route_heads(route, rest->layer);
        first_head = heads.first;
        cutter->end_head = head_bytes(rest) && kv_range_length(heads) ? heads.end : 0;
    }
    rest->heads = (struct kv_range){
        first_head, kv_min(cutter->end_head, first_head + cutter->capacity / head_bytes(rest))};
    struct kv_runs runs = kv_route_tokens(route, route->model->group_of[rest->layer]);
    rest->tokens = runs.of[KV_SINK_RUN];
    cutter->later = runs.of[KV_MAIN_RUN];
    return true;
}

static bool start_next_tokens(struct kv_cutter *cutter)
{
    struct kv_segment *rest = &cutter->rest;
    if (kv_range_length(cutter->later)) {
        rest->tokens = cutter->later;
        cutter->later = (struct kv_range){0, 0};
    } else if (!start_next_heads(cutter)) {
        return false;
    }
    rest->overlap = kv_route_overlap(rest->route, rest->route->model->group_of[rest->layer], rest->tokens);
    return true;
}

bool kv_cutter_next(struct kv_cutter *cutter, uint64_t room, struct kv_segment *segment)
{
    struct kv_segment *rest = &cutter->rest;
    while ((rest->tokens.first = kv_overlap_next(&rest->overlap, rest->tokens).first) >= rest->tokens.end)
        if (!start_next_tokens(cutter))
            return false;

    struct kv_paging source = kv_share_paging(&rest->route->from, &rest->route->model->layers[rest->layer]);
    uint64_t token_bytes = kv_range_length(rest->heads) * head_bytes(rest);
    uint64_t page_bytes = token_bytes * source.block;
    bool by_page = cutter->at_source_pages && page_bytes >= KV_LARGE_RUN && page_bytes <= cutter->capacity;
    if (token_bytes == 0 || (by_page ? page_bytes : token_bytes) > room)
        return false;

    *segment = *rest;
    if (by_page)
        segment->tokens.end =
            kv_min(rest->tokens.end, kv_end_of_page(source.deal, source.block, rest->tokens.first));
    segment->token_count =
        kv_overlap_count(&rest->overlap, segment->tokens, room / token_bytes, &segment->tokens.end);
    segment->bytes = segment->token_count * token_bytes;
    rest->tokens.first = segment->tokens.end;
    return true;
}

struct kv_row kv_segment_row(const struct kv_segment *segment, kv_role role)
{
    struct kv_row row = kv_layer_row(&segment->route->model->layers[segment->layer], segment->dtype, role);
    if (!(segment->route->scope.roles & 1U << role))
        row.dim = 0;
    return row;
}

struct kv_planes kv_segment_planes(const struct kv_segment *segment, void *buffer)
{
    struct kv_planes planes = {0};
    uintptr_t at = (uintptr_t)buffer;
    for (kv_role role = 0; role < KV_ROLES; role++) {
        uint64_t row = kv_row_bytes(kv_segment_row(segment, role));
        planes.of[role] = (struct kv_plane){
            .base = at,
            .head_stride = (int64_t)(row * segment->token_count),
            .token_stride = (int64_t)row,
        };
        at += row * segment->token_count * kv_range_length(segment->heads);
    }
    return planes;
}

void kv_slab_init(struct kv_slab *slab, const struct kv_segment *segment, void *buffer)
{
    const struct kv_route *route = segment->route;
    slab->planes = kv_segment_planes(segment, buffer);
    slab->scope =
        (struct kv_scope){{segment->layer, segment->layer + 1}, segment->tokens, route->scope.roles, 0};
    slab->view = (struct kv_view){.share = route->to, .planes = &slab->planes};
    slab->view.share.layers = slab->scope.layers;
    slab->view.tables[route->model->group_of[segment->layer]].skipped_slots = kv_deal_slot(
        kv_share_paging(&route->to, &route->model->layers[segment->layer]).deal, segment->tokens.first);
}

uint64_t kv_slab_capacity(const kv_layout *model, kv_dtype dtype, uint64_t preferred)
{
    for (const struct kv_layer *layer = model->layers; layer < model->layers + model->layer_count; layer++)
        preferred =
            kv_max(preferred, (uint64_t)layer->kv_heads * kv_layer_row_bytes(layer, dtype, KV_ALL_ROLES));
    return preferred;
}
