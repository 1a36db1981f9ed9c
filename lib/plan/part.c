#include "plan/part.h"

uint64_t kv_part_role_bytes(const struct kv_part *part, const kv_layout *model, kv_role role)
{
    return kv_range_length(part->tokens) * model->layers[part->layer].kv_heads *
           kv_row_bytes(kv_part_row(part, model, role));
}

uint64_t kv_part_bytes(const struct kv_part *part, const kv_layout *model)
{
    uint64_t bytes = 0;
    for (kv_role role = 0; role < KV_ROLES; role++)
        bytes += kv_part_role_bytes(part, model, role);
    return bytes;
}

void kv_part_lay_out(struct kv_part *part, const kv_layout *model, uint64_t offset)
{
    for (unsigned width = sizeof(float); width > 0; width /= 2)
        for (kv_role role = 0; role < KV_ROLES; role++)
            if (kv_dtype_bytes(kv_part_row(part, model, role).dtype) == width) {
                part->offsets[role] = offset;
                offset += kv_part_role_bytes(part, model, role);
            }
}

void kv_part_slab(const struct kv_part *part, const kv_layout *model, void *buffer, struct kv_slab *slab)
{
    slab->planes.has_fixed_scales = false;
    for (kv_role role = 0; role < KV_ROLES; role++) {
        uint64_t row = kv_row_bytes(kv_part_row(part, model, role));
        slab->planes.of[role] = (struct kv_plane){
            .base = (uintptr_t)buffer + part->offsets[role],
            .head_stride = (int64_t)(row * kv_range_length(part->tokens)),
            .token_stride = (int64_t)row,
        };
    }
    slab->scope = (struct kv_scope){{part->layer, part->layer + 1}, part->tokens, .roles = KV_ALL_ROLES};
    slab->view = (struct kv_view){.share = kv_share_whole(model, part->dtype), .planes = &slab->planes};
    slab->view.share.layers = slab->scope.layers;
    slab->view.tables[model->group_of[part->layer]].skipped_slots = part->tokens.first;
}

struct kv_route kv_whole_route(const kv_layout *model, const struct kv_extent *extent, kv_dtype dtype)
{
    struct kv_share whole = kv_share_whole(model, dtype);
    return (struct kv_route){model, extent, whole, whole, KV_WHOLE_SCOPE};
}

struct kv_segment kv_part_segment(const struct kv_part *part, const struct kv_route *whole)
{
    const struct kv_layer *layer = &whole->model->layers[part->layer];
    uint64_t tokens = kv_range_length(part->tokens);
    return (struct kv_segment){
        .route = whole,
        .dtype = part->dtype,
        .layer = part->layer,
        .heads = {0, layer->kv_heads},
        .tokens = part->tokens,
        .overlap = kv_route_overlap(whole, whole->model->group_of[part->layer], part->tokens),
        .token_count = tokens,
        .bytes = tokens * layer->kv_heads * kv_layer_row_bytes(layer, part->dtype, whole->scope.roles),
    };
}

static struct kv_range next_run(const struct kv_part_walk *walk, uint32_t layer)
{
    struct kv_range ahead = {layer == walk->layer ? walk->token : 0, KV_MAX_TOKENS};
    struct kv_runs runs = kv_extent_retained(walk->extent, walk->model, walk->model->group_of[layer]);
    struct kv_range sinks = kv_range_intersect(runs.of[KV_SINK_RUN], ahead);
    return kv_range_length(sinks) ? sinks : kv_range_intersect(runs.of[KV_MAIN_RUN], ahead);
}

struct kv_part kv_part_walk_peek(const struct kv_part_walk *walk, uint64_t most_bytes)
{
    const kv_layout *model = walk->model;
    for (uint32_t layer = walk->layer; layer < model->layer_count; layer++) {
        if (!kv_layer_has_cache(&model->layers[layer]))
            continue;
        struct kv_range run = next_run(walk, layer);
        if (!kv_range_length(run))
            continue;
        struct kv_part part = {layer, walk->dtype, .tokens = {run.first, run.first + 1}};
        uint64_t token_bytes = kv_max(kv_part_bytes(&part, model), 1);
        part.tokens.end = run.first + kv_min(kv_range_length(run), kv_max(most_bytes / token_bytes, 1));
        return part;
    }
    return (struct kv_part){.dtype = walk->dtype};
}
