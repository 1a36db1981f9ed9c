#include "service/drawing.h"

#include "store/archive/writer.h"

/* This decides the bytes of an archive, so it must depend on nothing else. */
#define PART_BYTES (2 * KV_MIB)

kv_status kv_drawing_open(struct kv_drawing *drawing, kv_client *client, struct kv_deadline deadline)
{
    const kv_layout *layout = kv_client_layout(client);
    uint64_t room = KV_PART_HEADROOM + kv_slab_capacity(layout, layout->dtype, PART_BYTES);
    return kv_slabs_open(&drawing->slabs, client, kv_round_up(room, 4 * KV_KIB), deadline);
}

kv_status kv_drawing_close(struct kv_drawing *drawing, kv_status status)
{
    kv_client *client = drawing->slabs.client;
    status = kv_slabs_close(&drawing->slabs, status);
    return client ? kv_client_let_go(client, &drawing->claim, status) : status;
}

/* A limit on the size of files that rules out shared slabs may rule out a stream's staging too, and mapping
 * the ranks is then the only way. */
static bool may_map_ranks(const struct kv_drawing *drawing)
{
    return drawing->slabs.at != drawing->slabs.memory.at;
}

kv_status kv_drawing_begin(struct kv_drawing *drawing, const char *id, uint32_t dp_rank, uint64_t flags)
{
    const kv_layout *layout = kv_client_layout(drawing->slabs.client);
    drawing->walk = (struct kv_part_walk){layout, &drawing->claim.shape.extent, .dtype = layout->dtype};
    drawing->bytes = 0;
    return kv_client_claim(drawing->slabs.client, id, dp_rank,
                           may_map_ranks(drawing) ? flags : flags | KV_IN_PLACE, drawing->slabs.deadline,
                           &drawing->claim);
}

static kv_status fetch_by_stream(struct kv_drawing *drawing, struct kv_source *source,
                                 const struct kv_route *route, const struct kv_view *target)
{
    struct kv_fetch fetch = {&drawing->slabs.client->peers, drawing->claim.supply, *route, target,
                             .deadline = kv_slabs_next_deadline(&drawing->slabs)};
    fetch.supply.sources = source;
    fetch.supply.count = 1;
    if (fetch.supply.tcp || !may_map_ranks(drawing))
        fetch.supply.transport = KV_TLS; /* which on one host is a plain Unix socket */
    return kv_fetch(&fetch, &drawing->outcome);
}

static kv_status ask_source(struct kv_drawing *drawing, struct kv_source *source, const struct kv_part *part)
{
    struct kv_route route = kv_whole_route(drawing->walk.model, drawing->walk.extent, part->dtype);
    struct kv_slab slab;
    kv_part_slab(part, route.model, kv_slab_of_turn(&drawing->slabs, drawing->asked), &slab);
    route.from = source->share;
    route.scope = slab.scope;
    uint64_t bytes = kv_route_bytes(&route);
    if (bytes == 0)
        return KV_OK;

    struct kv_message *request;
    KV_TRY(kv_slabs_reach(&drawing->slabs, source->peer.rank, &request));
    if (!request)
        return fetch_by_stream(drawing, source, &route, &slab.view);
    kv_outcome_count(&drawing->outcome, bytes, 0, KV_SLAB_LANE);
    kv_put_nonce(request, drawing->claim.supply.offer);
    return kv_slabs_ask(&drawing->slabs, source->peer.rank, KV_OP_FILL_SLAB, drawing->asked, *part);
}

static kv_status ask_ahead(struct kv_drawing *drawing)
{
    for (; drawing->asked < drawing->given + KV_SLABS; drawing->asked++) {
        struct kv_part *part = &drawing->parts[drawing->asked % KV_SLABS];
        *part = kv_part_walk_peek(&drawing->walk, PART_BYTES);
        if (!kv_range_length(part->tokens))
            break;
        kv_part_walk_pass(&drawing->walk, part);
        kv_part_lay_out(part, drawing->walk.model, KV_PART_HEADROOM);
        for (size_t i = 0; i < drawing->claim.supply.count; i++)
            KV_TRY(ask_source(drawing, &drawing->claim.supply.sources[i], part));
    }
    return KV_OK;
}

kv_status kv_drawing_next(struct kv_drawing *drawing, struct kv_part *part, char **buffer)
{
    KV_TRY(ask_ahead(drawing));
    *part = drawing->parts[drawing->given % KV_SLABS];
    *buffer = kv_slab_of_turn(&drawing->slabs, drawing->given);
    if (drawing->given == drawing->asked)
        return kv_claim_confirm(&drawing->claim, kv_slabs_next_deadline(&drawing->slabs));
    drawing->bytes += kv_part_bytes(part, drawing->walk.model);
    return kv_slabs_await(&drawing->slabs, drawing->given++);
}

kv_status kv_drawing_finish(struct kv_drawing *drawing)
{
    kv_status status =
        kv_claim_finish(&drawing->claim, drawing->bytes, true, kv_deadline_in(KV_DEFAULT_TIMEOUT, -1));
    kv_claim_free(&drawing->claim);
    return status;
}
