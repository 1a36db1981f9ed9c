#include "service/stocking.h"

#include "transport/stream.h"
#include "transport/trouble.h"

kv_status kv_stocking_open(struct kv_stocking *stocking, kv_client *client, uint64_t room, bool verifies,
                           struct kv_deadline deadline)
{
    stocking->verifies = verifies;
    return kv_slabs_open(&stocking->slabs, client, room, deadline);
}

kv_status kv_stocking_close(struct kv_stocking *stocking, kv_status status)
{
    kv_client *client = stocking->slabs.client;
    struct kv_deadline deadline = status ? kv_deadline_in(0, -1) : stocking->slabs.deadline;
    status = kv_slabs_close(&stocking->slabs, status);
    if (!stocking->has_reserved)
        return status;

    struct kv_failure failure = {0};
    kv_failure_keep(&failure, status);
    kv_put(kv_link_request(client->link), !status);
    kv_failure_keep(&failure, kv_client_call(client, KV_OP_END_IMPORT, deadline));
    return kv_failure_raise(&failure);
}

kv_status kv_stocking_begin(struct kv_stocking *stocking, const struct kv_filed_seq *seq)
{
    kv_client *client = stocking->slabs.client;
    struct kv_message *message = kv_link_request(client->link);
    kv_put_text(message, seq->id);
    kv_put_shape(message, &seq->shape, kv_client_layout(client));
    stocking->has_reserved = false; /* the pool ends the import itself if this fails */
    KV_TRY(kv_client_call(client, KV_OP_BEGIN_IMPORT, stocking->slabs.deadline));
    stocking->has_reserved = true;
    stocking->seq = seq;
    stocking->origin = kv_get_nonce(message);
    stocking->expected_sum = 0;
    return KV_OK;
}

kv_status kv_stocking_buffer(struct kv_stocking *stocking, char **buffer)
{
    *buffer = kv_slab_of_turn(&stocking->slabs, stocking->turn);
    return kv_slabs_await(&stocking->slabs, stocking->turn);
}

static void name_sequence(const struct kv_stocking *stocking, struct kv_message *request)
{
    kv_put_text(request, stocking->seq->id);
    kv_put_nonce(request, stocking->origin);
}

static kv_status stream_over(struct kv_stocking *stocking, struct kv_link *link, const struct kv_route *route,
                             const struct kv_view *view)
{
    kv_client *client = stocking->slabs.client;
    struct kv_deadline deadline = kv_slabs_next_deadline(&stocking->slabs);
    struct kv_message *request = kv_link_request(link);
    name_sequence(stocking, request);
    kv_put_share(request, &route->from);
    kv_put_scope(request, &route->scope);
    KV_TRY(kv_channel_lane_open(&link->channel, &link->lanes[KV_CHANNEL_LANE]));

    struct kv_stream stream = {&link->lanes[KV_CHANNEL_LANE],
                               &client->peers.depots[KV_SENDING],
                               route,
                               view,
                               deadline,
                               .peer_on_gpu = client->link->roster->gpus != NULL};
    KV_TRY(kv_stream_equip(&stream, 1));
    kv_status status = kv_link_call(link, KV_OP_WRITE, deadline);
    if (status)
        return kv_stream_abandon(&stream, status);
    KV_TRY(kv_stream_send(&stream));
    kv_outcome_count(&stocking->outcome, kv_route_bytes(route), 0, (*stream.lane)->name);
    link->channel.unanswered++;
    return kv_channel_await(&link->channel, &link->message, deadline);
}

static kv_status stream_to(struct kv_stocking *stocking, uint32_t rank, const struct kv_route *route,
                           const struct kv_view *view)
{
    kv_client *client = stocking->slabs.client;
    struct kv_link *link;
    KV_TRY(kv_client_reach(client, rank, stocking->slabs.deadline, &link));
    bool tcp = link->tcp;
    kv_status status = stream_over(stocking, link, route, view);
    kv_link_return(&client->peers, link);
    return kv_trouble_explain(&client->peers, kv_roster_peer(client->link->roster, rank), tcp, status,
                              stocking->slabs.deadline);
}

static kv_status put_in_rank(struct kv_stocking *stocking, uint32_t rank, const struct kv_part *part,
                             const struct kv_slab *slab)
{
    kv_client *client = stocking->slabs.client;
    struct kv_route route =
        kv_whole_route(kv_client_layout(client), &stocking->seq->shape.extent, part->dtype);
    route.to = kv_share_of(route.model, rank);
    route.scope = slab->scope;
    uint64_t bytes = route.to.dp_rank == stocking->seq->shape.dp_rank ? kv_route_bytes(&route) : 0;
    if (bytes == 0)
        return KV_OK;

    struct kv_sums sums = {0};
    if (stocking->verifies)
        KV_TRY(kv_sum_route(&client->device, &route, &slab->view, stocking->slabs.deadline, &sums));
    stocking->expected_sum += sums.all;

    struct kv_message *request;
    KV_TRY(kv_slabs_reach(&stocking->slabs, rank, &request));
    if (!request) {
        KV_TRY_IN(stream_to(stocking, rank, &route, &slab->view), "rank %u of pool %s", rank, client->pool);
        return KV_OK;
    }
    kv_outcome_count(&stocking->outcome, bytes, 0, KV_SLAB_LANE);
    name_sequence(stocking, request);
    return kv_slabs_ask(&stocking->slabs, rank, KV_OP_TAKE_SLAB, stocking->turn, *part);
}

kv_status kv_stocking_put(struct kv_stocking *stocking, const struct kv_part *part)
{
    const kv_layout *layout = kv_client_layout(stocking->slabs.client);
    struct kv_slab slab;
    kv_part_slab(part, layout, kv_slab_of_turn(&stocking->slabs, stocking->turn), &slab);
    for (uint32_t rank = 0; rank < kv_layout_ranks(layout); rank++)
        KV_TRY(put_in_rank(stocking, rank, part, &slab));
    stocking->turn++;
    return KV_OK;
}

kv_status kv_stocking_seal(struct kv_stocking *stocking, uint64_t *sum)
{
    kv_client *client = stocking->slabs.client;
    for (uint64_t turn = stocking->turn; turn < stocking->turn + KV_SLABS; turn++)
        KV_TRY(kv_slabs_await(&stocking->slabs, turn));
    struct kv_message *message = kv_link_request(client->link);
    kv_put(message, stocking->expected_sum);
    kv_put(message, stocking->verifies);
    kv_put_text(message, stocking->seq->kin);
    kv_put(message, stocking->seq->is_paused);
    KV_TRY(kv_client_call(client, KV_OP_SEAL_IMPORT, stocking->slabs.deadline));
    *sum = kv_get(message);
    return KV_OK;
}
