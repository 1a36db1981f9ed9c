/* A plan for people and scripts: who sends how much to whom. */
#include "base/json_fields.h"
#include "layout/descriptor.h"
#include "plan/route.h"

#include <kv/plan.h>
#include <stdlib.h>

/* Ranks that overlap are listed even where another replica is read, with 0 bytes. */
static json_t *add_routes_from(json_t *routes, struct kv_route route, uint32_t rank,
                               const kv_layout *destination, const struct kv_share *shares, uint64_t *total)
{
    for (uint32_t receiver = 0; receiver < kv_layout_ranks(destination); receiver++) {
        route.to = shares[receiver];
        struct kv_range layers = kv_route_layers(&route);
        if (route.to.dp_rank != destination->dp_rank || !kv_range_length(layers) ||
            !kv_route_overlaps(&route))
            continue;
        uint64_t bytes = kv_route_bytes(&route);
        *total = kv_add(*total, bytes);

        uint64_t first = route.model->model_layer[layers.first];
        json_t *entry = kv_json_with_count(json_object(), "from", rank);
        entry = kv_json_with_count(entry, "to", receiver);
        entry = kv_json_with_count(entry, "first_layer", first);
        entry = kv_json_with_count(entry, "layers", route.model->model_layer[layers.end - 1] + 1 - first);
        routes = kv_json_pushed(routes, kv_json_with_count(entry, "bytes", bytes));
    }
    return routes;
}

kv_status kv_plan_describe(const kv_layout *source, const kv_layout *destination, uint64_t tokens,
                           kv_descriptor **descriptor)
{
    KV_REQUIRE(descriptor);
    KV_TRY(kv_layout_check_transfer(source, destination, KV_ALLOW_LOSSY));
    struct kv_extent extent;
    KV_TRY(kv_extent_init(&extent, source, tokens));
    extent.encoder_tokens = kv_layout_has(source, KV_LAYER_CROSS) ? tokens : 0;
    struct kv_share *shares = calloc(kv_layout_ranks(destination), sizeof *shares);
    if (!shares)
        return kv_fail_memory();
    for (uint32_t rank = 0; rank < kv_layout_ranks(destination); rank++)
        shares[rank] = kv_share_of(destination, rank);

    json_t *routes = json_array();
    uint64_t total = 0;
    for (uint32_t rank = 0; rank < kv_layout_ranks(source); rank++) {
        struct kv_route route = {source, &extent, kv_share_of(source, rank), .scope = KV_WHOLE_SCOPE};
        if (route.from.dp_rank == source->dp_rank)
            routes = add_routes_from(routes, route, rank, destination, shares, &total);
    }
    free(shares);

    json_t *plan = kv_json_with_count(json_object(), "tokens", tokens);
    plan = kv_json_with_count(plan, "source_ranks", kv_layout_ranks(source));
    plan = kv_json_with_count(plan, "destination_ranks", kv_layout_ranks(destination));
    plan = kv_json_with_count(plan, "bytes", total);
    plan = kv_json_with(plan, "lossy",
                        json_boolean(kv_layout_check_dtype(destination, source->dtype, 0) != KV_OK));
    plan = kv_json_with(plan, "routes", routes);
    return kv_descriptor_wrap(kv_json_with(kv_descriptor_root(), "plan", plan), descriptor);
}
