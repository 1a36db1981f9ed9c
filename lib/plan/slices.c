#include "plan/slices.h"

static uint64_t bytes_in_layers(struct kv_route route, struct kv_range layers)
{
    route.scope.layers = kv_range_intersect(route.scope.layers, layers);
    return kv_route_bytes(&route);
}

/* For a layer that is more than one slice. Its sinks go with the first. */
static void take_tokens(const struct kv_route *route, uint64_t bytes, uint64_t first, struct kv_scope *slice)
{
    struct kv_range all = kv_route_tokens(route, route->model->group_of[slice->layers.first]).of[KV_MAIN_RUN];
    uint64_t parts = kv_divide_up(bytes_in_layers(*route, slice->layers), bytes);
    slice->tokens.first = kv_max(first, route->scope.tokens.first);
    slice->tokens.end = kv_max(first, all.first) + kv_divide_up(kv_range_length(all), parts);
    if (slice->tokens.end >= all.end)
        slice->tokens.end = route->scope.tokens.end;
}

bool kv_route_next_slice(const struct kv_route *route, uint64_t bytes, struct kv_scope *slice)
{
    if (slice->roles && slice->tokens.end < route->scope.tokens.end) {
        take_tokens(route, bytes, slice->tokens.end, slice);
        return true;
    }
    struct kv_range rest = kv_route_layers(route);
    rest.first = kv_max(rest.first, slice->layers.end);
    if (!kv_range_length(rest))
        return false;

    *slice = route->scope;
    slice->layers = (struct kv_range){rest.first, rest.first + 1};
    uint64_t taken = bytes_in_layers(*route, slice->layers);
    if (taken > bytes)
        take_tokens(route, bytes, 0, slice);
    for (; slice->layers.end < rest.end; slice->layers.end++) {
        taken = kv_add(taken,
                       bytes_in_layers(*route, (struct kv_range){slice->layers.end, slice->layers.end + 1}));
        if (taken > bytes)
            break;
    }
    return true;
}
