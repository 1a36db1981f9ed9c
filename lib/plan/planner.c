/* The planner works out once what all pages have in common, as strands, and then places each strand at each
 * span of tokens. So its time follows the pages, and hardly the layers, heads or tokens. */
#include "plan/planner.h"

#include "base/list.h"

#include <string.h>

/* Boxes are the units that threads share out, so none may be much of the whole. */
#define BOX_BYTES (256 * KV_KIB)
#define MAX_STRANDS 32

/* One end of a copy, for one layer. */
struct side {
    const struct kv_planes *planes;
    kv_dtype dtype;
    uint64_t first_head;
    struct kv_deal deal;
    uint32_t block; /* 0 without pages */
    struct kv_table table;
    bool packed; /* holds only the common tokens, one after another */
};

struct strand {
    struct kv_box box;
    int64_t page_stride[KV_ENDS];
    kv_role role;
};

/* The strands of layers that share their block tables. */
struct bundle {
    struct side side[2];
    struct kv_overlap overlap;
    struct kv_range tokens;
    struct kv_sink *sink;
    kv_strand_visitor *visit; /* takes the strands unplaced, where there is no sink */
    void *context;
    unsigned count;
    struct strand strands[MAX_STRANDS];
};

static struct side side_of_view(const struct kv_view *view, const kv_layout *model, uint32_t layer)
{
    struct kv_table table = kv_view_table(view, model, layer);
    struct kv_paging paging = kv_share_paging(&view->share, &model->layers[layer]);
    return (struct side){
        .planes = &view->planes[layer - view->share.layers.first],
        .dtype = view->share.dtype,
        .first_head = kv_share_heads(&view->share, model, layer).first,
        .deal = paging.deal,
        .block = table.pages ? paging.block : 0,
        .table = table,
    };
}

static void set_end(struct strand *strand, enum kv_end_name name, const struct side *side, kv_role role,
                    uint64_t head)
{
    const struct kv_plane *plane = &side->planes->of[role];
    struct kv_end *end = &strand->box.end[name];
    end->at = plane->base + (uintptr_t)((int64_t)(head - side->first_head) * plane->head_stride);
    end->stride[KV_AXIS_HEAD] = plane->head_stride;
    end->stride[KV_AXIS_TOKEN] = plane->token_stride;
    strand->page_stride[name] = plane->page_stride;
}

/* Scales are copied like any other rows while the dtype stays; a conversion reads or makes them itself. */
static bool make_strand(const struct side side[2], const struct kv_layer *layer, kv_role role,
                        struct kv_range heads, struct strand *strand)
{
    struct kv_row from = kv_layer_row(layer, side[0].dtype, role);
    if (from.dim == 0)
        return false;
    kv_role data = role % KV_DATA_ROLES;
    bool keeps_scales = side[1].planes->has_fixed_scales && kv_layer_scales_follow_dtype(layer, data);
    bool converts = keeps_scales || kv_layer_row(layer, side[0].dtype, data).dtype !=
                                        kv_layer_row(layer, side[1].dtype, data).dtype;
    struct kv_row to = kv_layer_row(layer, side[1].dtype, role);
    if (converts && role != data)
        return false;

    *strand = (struct strand){
        .box = {.count = {1, 1, (uint32_t)kv_range_length(heads), 1, 1},
                .dim = from.dim,
                .from = from.dtype,
                .to = to.dtype,
                .keeps_scales = keeps_scales},
        .role = role,
    };
    set_end(strand, KV_SOURCE, &side[0], role, heads.first);
    set_end(strand, KV_TARGET, &side[1], role, heads.first);
    if (converts && kv_dtype_is_scaled(from.dtype))
        set_end(strand, KV_SOURCE_SCALE, &side[0], role + KV_DATA_ROLES, heads.first);
    if (converts && kv_dtype_is_scaled(to.dtype))
        set_end(strand, KV_TARGET_SCALE, &side[1], role + KV_DATA_ROLES, heads.first);
    return true;
}

/* Makes `next` one more step of `into` along an axis, if that describes it exactly. */
static bool fold(struct strand *into, const struct strand *next, enum kv_axis axis)
{
    uint32_t steps = into->box.count[axis];
    struct strand folded = *into;
    struct kv_box *box = &folded.box;
    bool alike = box->dim == next->box.dim && box->from == next->box.from && box->to == next->box.to &&
                 box->keeps_scales == next->box.keeps_scales &&
                 memcmp(folded.page_stride, next->page_stride, sizeof folded.page_stride) == 0;
    for (enum kv_axis other = 0; other < KV_AXES; other++)
        alike = alike && (other == axis || box->count[other] == next->box.count[other]);

    for (int name = 0; alike && name < KV_ENDS; name++) {
        struct kv_end *end = &box->end[name];
        struct kv_end wanted = next->box.end[name];
        int64_t distance = (int64_t)(wanted.at - end->at);
        if (steps == 1)
            end->stride[axis] = distance;
        wanted.stride[axis] = end->stride[axis];
        alike = distance == steps * end->stride[axis] &&
                memcmp(end->stride, wanted.stride, sizeof wanted.stride) == 0;
    }
    box->count[axis]++;
    if (alike)
        *into = folded;
    return alike;
}

static unsigned strands_of_layer(const struct side side[2], const struct kv_route *route, uint32_t layer,
                                 struct kv_range heads, struct strand strands[KV_ROLES])
{
    unsigned count = 0;
    for (kv_role role = 0; role < KV_ROLES; role++) {
        struct strand *strand = &strands[count];
        if (!(route->scope.roles & 1U << role) ||
            !make_strand(side, &route->model->layers[layer], role, heads, strand))
            continue;
        bool follows_its_keys =
            role % KV_DATA_ROLES == KV_VALUE && count > 0 && strands[count - 1].role + 1 == role;
        if (!follows_its_keys || !fold(&strands[count - 1], strand, KV_AXIS_PAIR))
            count++;
    }
    return count;
}

struct position {
    int64_t page;
    int64_t offset; /* tokens into the page */
    int64_t step;   /* tokens from one repeat to the next */
};

static struct position position_of(const struct side *side, const struct kv_overlap *overlap,
                                   const struct kv_span *span)
{
    if (side->packed)
        return (struct position){0, (int64_t)span->ordinal, (int64_t)overlap->per_period};

    uint64_t slot = kv_table_place(&side->table, kv_deal_slot(side->deal, span->first));
    int64_t step = (int64_t)(overlap->period / side->deal.hands);
    if (!side->block)
        return (struct position){0, (int64_t)slot, step};
    return (struct position){side->table.pages[slot / side->block], (int64_t)(slot % side->block), step};
}

static kv_status place_strands(void *context, const struct kv_span *span)
{
    const struct bundle *bundle = context;
    const struct position positions[2] = {position_of(&bundle->side[0], &bundle->overlap, span),
                                          position_of(&bundle->side[1], &bundle->overlap, span)};
    for (const struct strand *strand = bundle->strands; strand < bundle->strands + bundle->count; strand++) {
        struct kv_box box = strand->box;
        box.count[KV_AXIS_TOKEN] = (uint32_t)span->count;
        box.count[KV_AXIS_REPEAT] = (uint32_t)span->repeats;
        for (int name = 0; name < KV_ENDS; name++) {
            const struct position *position = &positions[name % 2];
            struct kv_end *end = &box.end[name];
            end->at += (uintptr_t)(position->page * strand->page_stride[name] +
                                   position->offset * end->stride[KV_AXIS_TOKEN]);
            end->stride[KV_AXIS_REPEAT] = position->step * end->stride[KV_AXIS_TOKEN];
        }
        KV_TRY(bundle->sink->take(bundle->sink, &box));
    }
    return KV_OK;
}

static uint64_t box_bytes(const struct bundle *bundle)
{
    return !bundle->sink ? UINT64_MAX : bundle->sink->box_bytes ? bundle->sink->box_bytes : BOX_BYTES;
}

static kv_status hand_over(struct bundle *bundle)
{
    for (const struct strand *strand = bundle->strands; strand < bundle->strands + bundle->count; strand++) {
        struct kv_strand plain = {.box = strand->box};
        memcpy(plain.page_stride, strand->page_stride, sizeof plain.page_stride);
        KV_TRY(bundle->visit(bundle->context, &plain));
    }
    bundle->count = 0;
    return KV_OK;
}

static kv_status emit(struct bundle *bundle)
{
    if (bundle->count == 0 || !bundle->sink)
        return hand_over(bundle);
    uint64_t token_bytes = 1;
    for (unsigned i = 0; i < bundle->count; i++)
        token_bytes = kv_max(token_bytes, kv_box_bytes(&bundle->strands[i].box));
    uint64_t hands = kv_max(bundle->overlap.deal[0].hands, bundle->overlap.deal[1].hands);
    uint64_t longest = hands * kv_max(1, box_bytes(bundle) / token_bytes);

    const uint32_t blocks[2] = {bundle->side[0].block, bundle->side[1].block};
    KV_TRY(kv_overlap_walk(&bundle->overlap, bundle->tokens, blocks, longest, place_strands, bundle));
    bundle->count = 0;
    return KV_OK;
}

/* Layers fold only while a page of them stays within a box, since cutting pages would shorten the runs. */
static kv_status add_strand(struct bundle *bundle, const struct strand *strand)
{
    uint64_t page_tokens = kv_min(kv_range_length(bundle->tokens), KV_MAX_BLOCK);
    for (int i = 0; i < 2; i++)
        if (bundle->side[i].block)
            page_tokens = kv_min(page_tokens, bundle->side[i].block);

    for (unsigned i = bundle->count; i-- > 0;) {
        struct strand *open = &bundle->strands[i];
        if (open->role != strand->role)
            continue;
        uint64_t bytes = (kv_box_bytes(&open->box) + kv_box_bytes(&strand->box)) * page_tokens;
        if (bytes <= box_bytes(bundle) && fold(open, strand, KV_AXIS_LAYER))
            return KV_OK;
        break;
    }
    if (bundle->count == MAX_STRANDS)
        KV_TRY(emit(bundle));
    bundle->strands[bundle->count++] = *strand;
    return KV_OK;
}

static kv_status plan_layers(struct bundle *bundle, const struct kv_route *route, uint32_t group,
                             const struct kv_view *const views[2])
{
    bundle->count = 0;
    struct kv_range layers = kv_route_layers(route);
    for (uint32_t layer = (uint32_t)layers.first; layer < layers.end; layer++) {
        struct kv_range heads = kv_route_heads(route, layer);
        if (route->model->group_of[layer] != group || !kv_range_length(heads))
            continue;
        const struct side sides[2] = {side_of_view(views[0], route->model, layer),
                                      side_of_view(views[1], route->model, layer)};
        if (bundle->count && (sides[0].table.pages != bundle->side[0].table.pages ||
                              sides[1].table.pages != bundle->side[1].table.pages))
            KV_TRY(emit(bundle));
        memcpy(bundle->side, sides, sizeof sides);

        struct strand strands[KV_ROLES];
        unsigned count = strands_of_layer(bundle->side, route, layer, heads, strands);
        for (unsigned i = 0; i < count; i++)
            KV_TRY(add_strand(bundle, &strands[i]));
    }
    return emit(bundle);
}

kv_status kv_plan_group(const struct kv_route *route, uint32_t group, const struct kv_view *source,
                        const struct kv_view *target, struct kv_sink *sink)
{
    struct kv_runs runs = kv_route_tokens(route, group);
    struct bundle bundle;
    bundle.sink = sink;
    for (int run = 0; run < KV_RUNS; run++) {
        bundle.tokens = runs.of[run];
        if (!kv_range_length(bundle.tokens))
            continue;
        bundle.overlap = kv_route_overlap(route, group, bundle.tokens);
        KV_TRY(plan_layers(&bundle, route, group, (const struct kv_view *const[]){source, target}));
    }
    return KV_OK;
}

kv_status kv_plan_direct(const struct kv_route *route, const struct kv_view *source,
                         const struct kv_view *target, struct kv_sink *sink)
{
    for (uint32_t group = 0; group < route->model->group_count; group++)
        KV_TRY(kv_plan_group(route, group, source, target, sink));
    return KV_OK;
}

kv_status kv_plan_strands(const struct kv_route *route, uint32_t group, const struct kv_view *source,
                          const struct kv_view *target, kv_strand_visitor *visit, void *context)
{
    struct bundle bundle;
    bundle.tokens = (struct kv_range){0, 1};
    bundle.sink = NULL;
    bundle.visit = visit;
    bundle.context = context;
    return plan_layers(&bundle, route, group, (const struct kv_view *const[]){source, target});
}

static kv_status plan_segment(const struct kv_segment *segment, void *buffer, const struct kv_view *view,
                              enum kv_end_name view_end, struct kv_sink *sink)
{
    struct kv_planes planes = kv_segment_planes(segment, buffer);
    struct bundle bundle;
    bundle.side[view_end] = side_of_view(view, segment->route->model, segment->layer);
    bundle.side[!view_end] = (struct side){
        .planes = &planes,
        .dtype = segment->dtype,
        .first_head = segment->heads.first,
        .packed = true,
    };

    /* The walk pairs each deal with the pages of the same side, so the view's deal goes to the view's side.
     */
    bundle.overlap = segment->overlap;
    const struct kv_deal *deals = segment->overlap.deal;
    if (memcmp(&deals[view_end], &bundle.side[view_end].deal, sizeof *deals) != 0) {
        bundle.overlap.deal[0] = deals[1];
        bundle.overlap.deal[1] = deals[0];
    }
    bundle.tokens = segment->tokens;
    bundle.sink = sink;
    bundle.count =
        strands_of_layer(bundle.side, segment->route, segment->layer, segment->heads, bundle.strands);
    return emit(&bundle);
}

kv_status kv_plan_gather(const struct kv_view *source, const struct kv_segment *segment, void *buffer,
                         struct kv_sink *sink)
{
    return plan_segment(segment, buffer, source, KV_SOURCE, sink);
}

kv_status kv_plan_scatter(const struct kv_segment *segment, void *buffer, const struct kv_view *target,
                          struct kv_sink *sink)
{
    return plan_segment(segment, buffer, target, KV_TARGET, sink);
}

struct probe {
    struct kv_sink sink;
    uintptr_t shift; /* from target to source, the same for every box so far */
};

static kv_status require_plain_shift(struct kv_sink *sink, const struct kv_box *box)
{
    struct probe *probe = KV_CONTAINER(sink, struct probe, sink);
    const struct kv_end *source = &box->end[KV_SOURCE];
    const struct kv_end *target = &box->end[KV_TARGET];
    bool plain = !kv_box_converts(box) && (!probe->shift || probe->shift == source->at - target->at);
    for (int axis = 0; axis < KV_AXES; axis++)
        plain = plain && (box->count[axis] == 1 || source->stride[axis] == target->stride[axis]);
    probe->shift = source->at - target->at;
    return plain ? KV_OK : KV_MISMATCH;
}

uintptr_t kv_plan_find_in_place(const struct kv_view *source, const struct kv_segment *segment)
{
    struct probe probe = {{.take = require_plain_shift}, 0};
    return kv_plan_gather(source, segment, NULL, &probe.sink) == KV_OK ? probe.shift : 0;
}
