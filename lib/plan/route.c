#include "plan/route.h"

struct kv_range kv_route_layers(const struct kv_route *route)
{
    return kv_range_intersect(kv_range_intersect(route->from.layers, route->to.layers), route->scope.layers);
}

/* The receivers that want a head divide its replicas among them, and one that gets several reads a layer
 * from each in turn. Attention DP groups start at different replicas. So every replica carries about the
 * same load, and between equal layouts each rank reads its twin. */
static uint32_t replica_to_read(const struct kv_route *route, uint32_t layer)
{
    uint32_t offered = kv_share_replicas(&route->from, &route->model->layers[layer]);
    uint32_t readers = kv_share_replicas(&route->to, &route->model->layers[layer]);
    uint32_t reader = route->to.head_index % readers;

    uint32_t first = reader * offered / readers;
    uint32_t count = (uint32_t)kv_max(1, (reader + 1) * offered / readers - first);
    uint32_t rotation = route->to.dp_rank + offered - route->from.dp_rank % offered;
    return (first + layer % count + rotation) % offered;
}

static struct kv_range common_heads(const struct kv_route *route, uint32_t layer)
{
    return kv_range_intersect(kv_share_heads(&route->from, route->model, layer),
                              kv_share_heads(&route->to, route->model, layer));
}

struct kv_range kv_route_heads(const struct kv_route *route, uint32_t layer)
{
    struct kv_range heads = common_heads(route, layer);
    bool is_another_hands = route->model->layers[layer].kind == KV_LAYER_STATE &&
                            route->from.deal.hand != route->to.deal.hand % route->from.deal.hands;
    if (!kv_range_length(heads) || is_another_hands)
        return (struct kv_range){0, 0};
    uint32_t replica = route->from.head_index % kv_share_replicas(&route->from, &route->model->layers[layer]);
    return replica == replica_to_read(route, layer) ? heads : (struct kv_range){0, 0};
}

struct kv_runs kv_route_tokens(const struct kv_route *route, uint32_t group)
{
    struct kv_runs runs = kv_extent_retained(route->extent, route->model, group);
    struct kv_range wanted = route->scope.tokens;
    if (route->scope.reused_tokens && kv_layer_is_self_attention(kv_group_layer(route->model, group)))
        wanted = kv_range_intersect(wanted, (struct kv_range){route->scope.reused_tokens, KV_MAX_TOKENS});
    for (int run = 0; run < KV_RUNS; run++)
        runs.of[run] = kv_range_intersect(runs.of[run], wanted);
    return runs;
}

struct kv_overlap kv_route_overlap(const struct kv_route *route, uint32_t group, struct kv_range tokens)
{
    const struct kv_layer *layer = kv_group_layer(route->model, group);
    return kv_overlap_of(kv_share_paging(&route->from, layer).deal, kv_share_paging(&route->to, layer).deal,
                         tokens);
}

static uint64_t count_tokens(const struct kv_route *route, uint32_t group)
{
    struct kv_runs runs = kv_route_tokens(route, group);
    uint64_t count = 0;
    for (const struct kv_range *tokens = runs.of; tokens < runs.of + KV_RUNS; tokens++) {
        if (!kv_range_length(*tokens))
            continue;
        struct kv_overlap overlap = kv_route_overlap(route, group, *tokens);
        count += kv_overlap_count(&overlap, *tokens, UINT64_MAX, NULL);
    }
    return count;
}

/* Most pairs of ranks have no head in common, which one layer of each group shows. */
static uint64_t bytes_of_heads(const struct kv_route *route,
                               struct kv_range (*heads_of)(const struct kv_route *, uint32_t))
{
    const kv_layout *model = route->model;
    uint64_t heads[KV_MAX_GROUPS] = {0};
    uint64_t apart = 0;
    struct kv_range layers = kv_route_layers(route);
    for (uint32_t layer = (uint32_t)layers.first; layer < layers.end; layer++) {
        uint32_t group = model->group_of[layer];
        if (apart >> group & 1 || !model->layers[layer].kv_heads)
            continue;
        uint64_t count = kv_range_length(heads_of(route, layer));
        heads[group] += count;
        apart |= (uint64_t)(!count && !kv_range_length(common_heads(route, layer))) << group;
    }

    uint64_t bytes = 0;
    for (uint32_t group = 0; group < model->group_count; group++) {
        if (!heads[group])
            continue;
        uint64_t rows = heads[group] * count_tokens(route, group);
        uint32_t row_bytes = kv_layer_row_bytes(&model->layers[model->group_example[group]],
                                                route->from.dtype, route->scope.roles);
        bytes = kv_add(bytes, kv_multiply(rows, row_bytes));
    }
    return bytes;
}

uint64_t kv_route_bytes(const struct kv_route *route)
{
    return bytes_of_heads(route, kv_route_heads);
}

bool kv_route_overlaps(const struct kv_route *route)
{
    return bytes_of_heads(route, common_heads) != 0;
}
