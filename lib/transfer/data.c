/* Serves a rank's bytes to receivers, and takes them from an importing client. */
#include "device/digest.h"
#include "transfer/node.h"
#include "transport/floor_plan.h"
#include "transport/stream.h"
#include "transport/trouble.h"

#define BRIEF_WAIT (2 * KV_MILLISECOND)

static kv_status check_allowed(const struct kv_session *session, enum kv_transport_id id)
{
    const struct kv_roster *roster = session->node->roster;
    if (!(roster->transports & 1U << id) || kv_transport_is_local(id) == (session->channel->tls != NULL))
        return kv_fail(KV_UNSUPPORTED, "pool %s does not send by %s on this connection", roster->name,
                       kv_transports[id].name);
    return KV_OK;
}

kv_status kv_handle_map(struct kv_session *session)
{
    KV_TRY(check_allowed(session, session->node->pool->device.gpu ? KV_CUDA_IPC : KV_SHM));
    kv_put_floor_plan(&session->reply, session->node->pool);
    session->passed_fd = session->node->pool->memory.fd;
    return KV_OK;
}

kv_status kv_handle_open_ring(struct kv_session *session)
{
    struct kv_depot *depot = &session->node->peers.depots[KV_SENDING];
    KV_TRY(check_allowed(session, KV_SHM));
    KV_TRY(kv_ring_lane_accept(depot, session->channel, &session->reply, &session->lanes[KV_RING_LANE]));
    session->passed_fd = depot->fd;
    return KV_OK;
}

kv_status kv_handle_open_custom(struct kv_session *session)
{
    KV_TRY(check_allowed(session, KV_CUSTOM));
    return kv_custom_lane_accept(&session->node->peers.custom, session->channel, &session->request,
                                 &session->reply, &session->lanes[KV_CUSTOM_LANE]);
}

kv_status kv_handle_open_ucx(struct kv_session *session)
{
    KV_TRY(check_allowed(session, KV_UCX));
    return kv_ucx_lane_accept(&session->node->peers.ucx, session->channel, &session->request, &session->reply,
                              &session->lanes[KV_UCX_LANE]);
}

kv_status kv_handle_trouble(struct kv_session *session)
{
    kv_trouble_describe(&session->node->peers, &session->reply);
    return KV_OK;
}

/* An offer's pages, on their way to the share that the request names. */
struct sending {
    struct kv_reading reading;
    struct kv_route route;
    struct kv_view view;
    struct kv_deadline deadline;
};

/* A receiver that stalls keeps the pages no longer than the offer lasts. */
static kv_status serve_offer(struct kv_session *session,
                             kv_status (*serve)(struct kv_session *, struct sending *))
{
    kv_pool *pool = session->node->pool;
    struct kv_offers *offers = &session->node->offers;
    struct sending sending = {.deadline = session->deadline};
    KV_TRY(kv_reading_begin(offers, kv_get_nonce(&session->request), &sending.reading, &sending.deadline));
    sending.route = kv_sequence_route(pool, sending.reading.snapshot);
    kv_sequence_view(pool, sending.reading.snapshot, &sending.view);
    return kv_reading_end(offers, &sending.reading, serve(session, &sending));
}

static void read_destination(struct kv_session *session, struct kv_route *route)
{
    route->to = kv_get_share(&session->request, route->model);
    route->scope = kv_get_scope(&session->request);
}

static kv_status answer_and_run(struct kv_session *session, struct kv_stream *stream,
                                kv_status (*run)(struct kv_stream *))
{
    kv_status status = kv_session_answer(session, KV_OK);
    return status ? kv_stream_abandon(stream, status) : kv_trouble_note(&session->node->peers, run(stream));
}

static kv_status send_route(struct kv_session *session, struct sending *sending)
{
    struct kv_message *request = &session->request;
    read_destination(session, &sending->route);
    enum kv_lane_kind kind = kv_get_at_most(request, KV_LANE_KINDS - 1);
    struct kv_stream stream = {&session->lanes[kind], &session->node->peers.depots[KV_SENDING],
                               &sending->route,       &sending->view,
                               sending->deadline,     .peer_on_gpu = kv_get(request)};
    uint32_t most_units = kv_get_at_most(request, UINT32_MAX);
    stream.loan.peer = kv_get(request);
    KV_TRY(kv_message_check(request));
    if (kind == KV_CHANNEL_LANE)
        KV_TRY(kv_channel_lane_open(session->channel, stream.lane));
    if (kind == KV_SOCKET_LANE) {
        KV_TRY(check_allowed(session, KV_TCP));
        KV_TRY(kv_socket_lane_open(session->channel, false, stream.lane));
    }
    if (!*stream.lane)
        return kv_fail(KV_INVALID, "no such lane is open on this connection");

    KV_TRY(kv_stream_equip(&stream, most_units));
    kv_stream_put_slots(&stream, &session->reply);
    return answer_and_run(session, &stream, kv_stream_send);
}

kv_status kv_handle_read(struct kv_session *session)
{
    return serve_offer(session, send_route);
}

static kv_status sum_route(struct kv_session *session, struct sending *sending)
{
    struct kv_sums sums;
    read_destination(session, &sending->route);
    KV_TRY(kv_message_check(&session->request));
    KV_TRY(kv_sum_route(&session->node->pool->device, &sending->route, &sending->view, sending->deadline,
                        &sums));
    kv_put(&session->reply, sums.all);
    return KV_OK;
}

kv_status kv_handle_sum_offer(struct kv_session *session)
{
    return serve_offer(session, sum_route);
}

/* Keeps those of the layers that the rank holds. */
static size_t get_goals(struct kv_message *request, const kv_pool *pool,
                        struct kv_goal goals[KV_MOST_AWAITED])
{
    size_t count = 0;
    for (size_t asked = kv_get_at_most(request, KV_MOST_AWAITED); asked > 0; asked--) {
        goals[count].layer = kv_get_at_most(request, pool->layout.layer_count - 1);
        goals[count].tokens = kv_get(request);
        count +=
            goals[count].layer >= pool->share.layers.first && goals[count].layer < pool->share.layers.end;
    }
    return count;
}

/* A rank that holds none of the layers answers at once. */
static kv_status await_marks(struct kv_session *session, struct sending *sending)
{
    const kv_pool *pool = session->node->pool;
    struct kv_progress *progress = sending->reading.snapshot->written;
    struct kv_goal goals[KV_MOST_AWAITED] = {{0}};
    uint64_t written[KV_MAX_LAYERS];
    bool briefly = kv_get(&session->request);
    size_t count = get_goals(&session->request, pool, goals);
    KV_TRY(kv_message_check(&session->request));

    struct kv_deadline deadline =
        briefly ? kv_deadline_within(sending->deadline, BRIEF_WAIT) : sending->deadline;
    kv_status status = progress ? kv_progress_await(progress, goals, count, deadline, written) : KV_OK;
    if (status == KV_TIMEOUT && briefly)
        status = kv_deadline_check(sending->deadline);
    KV_TRY_IN(status, "waiting for %s", kv_layer_text(&pool->layout, goals->layer).text);
    for (uint64_t layer = pool->share.layers.first; layer < pool->share.layers.end; layer++)
        kv_put(&session->reply, progress ? written[layer] : KV_MAX_TOKENS);
    return KV_OK;
}

kv_status kv_handle_await(struct kv_session *session)
{
    return serve_offer(session, await_marks);
}

static kv_status receive_route(struct kv_session *session, struct kv_sequence *sequence)
{
    kv_pool *pool = session->node->pool;
    struct kv_route own = kv_sequence_route(pool, sequence);
    struct kv_route route = own;
    route.from = kv_get_share(&session->request, &pool->layout);
    route.scope = own.scope = kv_get_scope(&session->request);
    KV_TRY(kv_message_check(&session->request));
    KV_TRY(kv_channel_lane_open(session->channel, &session->lanes[KV_CHANNEL_LANE]));

    struct kv_view view;
    kv_sequence_view(pool, sequence, &view);
    struct kv_stream stream = {&session->lanes[KV_CHANNEL_LANE],
                               &session->node->peers.depots[KV_RECEIVING],
                               &route,
                               &view,
                               session->deadline,
                               .manner = KV_STREAMING};
    KV_TRY(kv_stream_equip(&stream, 1));
    KV_TRY(answer_and_run(session, &stream, kv_stream_receive));

    sequence->bytes_written += kv_route_bytes(&own);
    session->answered = false; /* a second reply is due, once the pages are let go */
    return KV_OK;
}

/* The reference keeps the pages from a new owner for as long as this writes, even if the import is aborted.
 */
kv_status kv_write_reserved(struct kv_session *session,
                            kv_status (*put)(struct kv_session *, struct kv_sequence *))
{
    kv_pool *pool = session->node->pool;
    const char *id = kv_get_text(&session->request);
    struct kv_nonce origin = kv_get_nonce(&session->request);
    struct kv_sequence *sequence;
    KV_TRY(kv_sequence_find_reserved(pool, id, origin, &sequence));
    kv_status status = put(session, sequence);
    kv_sequence_release(pool, sequence);
    return status;
}

kv_status kv_handle_write(struct kv_session *session)
{
    return kv_write_reserved(session, receive_route);
}
