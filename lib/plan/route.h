/* A route: what one rank takes from another. Over all source ranks, a receiver gets each of its values once.
 */
#ifndef KV_PLAN_ROUTE_H
#define KV_PLAN_ROUTE_H

#include "layout/shape.h"
#include "plan/overlap.h"

/* Narrows a route to part of a sequence. */
struct kv_scope {
    struct kv_range layers;
    struct kv_range tokens;
    unsigned roles;
    uint32_t reused_tokens; /* the first ones, which self-attention layers leave out */
};

#define KV_WHOLE_SCOPE ((struct kv_scope){{0, KV_MAX_LAYERS}, {0, KV_MAX_TOKENS}, KV_ALL_ROLES, 0})

/* Both shares belong to the attention DP groups that hold the sequence. */
struct kv_route {
    const kv_layout *model;
    const struct kv_extent *extent;
    struct kv_share from;
    struct kv_share to;
    struct kv_scope scope;
};

struct kv_range kv_route_layers(const struct kv_route *route);

/* Empty where the receiver reads the layer from another replica. */
struct kv_range kv_route_heads(const struct kv_route *route, uint32_t layer);

/* The retained tokens in scope. Of these, the route carries the ones that both deals hold. */
struct kv_runs kv_route_tokens(const struct kv_route *route, uint32_t group);
struct kv_overlap kv_route_overlap(const struct kv_route *route, uint32_t group, struct kv_range tokens);

/* In the source's dtype. */
uint64_t kv_route_bytes(const struct kv_route *route);

/* Whether the two ranks hold any value in common, whichever replica the route then reads. */
bool kv_route_overlaps(const struct kv_route *route);

#endif
