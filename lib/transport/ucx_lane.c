/* A ring of registered slots, each with one tagged message in flight. A chunk's tag is its number in the
 * stream, since no two streams of a lane overlap.
 *
 * Over RDMA, several slots let the adapter work while the processor gathers or scatters. Over TCP the
 * socket's buffers do that, so there is one slot, which stays in cache; nothing needs registering, so large
 * runs leave straight from the pool; and a chunk is scattered straight out of UCX's receive buffer, which a
 * generic datatype lets us see.
 *
 * A GPU's slots are in its own memory where UCX can take that, and in pinned host memory otherwise. UCX finds
 * the GPU through the thread's current context, so the device is entered for every call. */
#include "base/list.h"
#include "transport/ucx.h"
#include "transport/ucx_api.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_SLOTS 4
#define LARGE_SLOTS 2
#define MOST_GATHERED 16 /* by UCX in one operation */
#define PATIENCE_AT_CLOSE (200 * KV_MILLISECOND)

struct ucx_lane {
    struct kv_lane lane;
    struct kv_ucx *ucx;
    const struct kv_ucx_api *api;
    ucp_worker_h worker;
    ucp_ep_h endpoint;
    ucp_mem_h registration;
    int event_fd;
    ucs_status_t peer_error;

    bool receives;
    struct kv_depot *depot;
    void *requests[MOST_SLOTS];
    ucp_dt_iov_t parts[MOST_GATHERED]; /* of the send in flight, where there is one slot */
    uint64_t posted;                   /* sends or receives of the current stream */

    ucp_datatype_t in_place;      /* 0 unless chunks are consumed where UCX has them */
    struct kv_consumer *consumer; /* until it has had its chunk */
    size_t expected;
    kv_status consumer_status;
};

static struct ucx_lane *self_of(struct kv_lane *lane)
{
    return KV_CONTAINER(lane, struct ucx_lane, lane);
}

static kv_status check(const struct ucx_lane *self, ucs_status_t status, kv_status meaning, const char *what)
{
    return status == UCS_OK
               ? KV_OK
               : kv_fail(meaning, "UCX cannot %s: %s", what, self->api->ucs_status_string(status));
}

/* Sleeps until UCX has work, or the channel has one of `events`, which sets *heard. */
static kv_status sleep_on_events(struct ucx_lane *self, short events, struct kv_deadline deadline,
                                 bool *heard)
{
    ucs_status_t armed = self->api->ucp_worker_arm(self->worker);
    if (armed == UCS_ERR_BUSY)
        return kv_deadline_check(deadline);
    KV_TRY(check(self, armed, KV_SYSTEM, "wait"));

    struct pollfd waited[] = {{.fd = self->event_fd, .events = POLLIN},
                              {.fd = self->lane.channel->fd, .events = events}};
    KV_TRY(kv_wait_any(waited, KV_COUNT(waited), deadline));
    *heard = waited[1].revents != 0;
    return kv_deadline_check(deadline);
}

static kv_status complete(struct ucx_lane *self, void **request, struct kv_deadline deadline)
{
    ucs_status_t status = UCS_OK;
    while (*request && (status = self->api->ucp_request_check_status(*request)) == UCS_INPROGRESS) {
        bool hung_up = false;
        KV_TRY(check(self, self->peer_error, KV_PEER_LOST, "reach the peer"));
        if (!self->api->ucp_worker_progress(self->worker))
            KV_TRY(sleep_on_events(self, POLLRDHUP, deadline, &hung_up));
        if (hung_up)
            return kv_fail(KV_PEER_LOST, "the connection was closed");
    }
    if (*request)
        self->api->ucp_request_free(*request);
    *request = NULL;
    return check(self, status, KV_PEER_LOST, "move a chunk");
}

static size_t slot_bytes(const struct ucx_lane *self)
{
    return self->lane.slot_units * KV_STAGING_UNIT;
}

static kv_status keep_request(struct ucx_lane *self, void *request)
{
    if (UCS_PTR_IS_ERR(request))
        return check(self, UCS_PTR_STATUS(request), KV_PEER_LOST, "post a chunk");
    self->requests[self->posted++ % self->lane.slot_count] = request;
    return KV_OK;
}

static ucs_memory_type_t memory_type(const struct ucx_lane *self)
{
    return self->lane.on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
}

static ucp_request_param_t in_the_ring(const struct ucx_lane *self)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                 .memory_type = memory_type(self),
                                 .memh = self->registration};
}

static ucp_request_param_t of_datatype(ucp_datatype_t datatype)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = datatype};
}

static kv_status post_receive(struct ucx_lane *self)
{
    ucp_request_param_t param = self->in_place ? of_datatype(self->in_place) : in_the_ring(self);
    void *buffer = self->in_place ? (void *)self : kv_lane_slot(&self->lane, self->posted);
    return keep_request(self, self->api->ucp_tag_recv_nbx(self->worker, buffer, slot_bytes(self),
                                                          self->posted, UINT64_MAX, &param));
}

static void *start_unpacking(void *context, void *self, size_t count)
{
    (void)context, (void)count;
    return self;
}

static size_t largest_chunk(void *self)
{
    return slot_bytes(self);
}

/* A chunk that comes in pieces is put together in the slot. */
static ucs_status_t unpack(void *state, size_t offset, const void *piece, size_t length)
{
    struct ucx_lane *self = state;
    if (self->consumer && offset == 0 && length == self->expected) {
        self->consumer_status = self->consumer->consume(self->consumer, (char *)piece);
        self->consumer = NULL;
    } else if (kv_add(offset, length) <= slot_bytes(self)) {
        memcpy(self->lane.slots + offset, piece, length);
    }
    return UCS_OK;
}

static void finish_unpacking(void *self)
{
    (void)self;
}

static kv_status await_slot(struct kv_lane *lane, struct kv_deadline deadline)
{
    struct ucx_lane *self = self_of(lane);
    return complete(self, &self->requests[self->posted % lane->slot_count], deadline);
}

static kv_status send_parts(struct kv_lane *lane, const struct iovec *parts, size_t count,
                            struct kv_deadline deadline)
{
    (void)deadline;
    struct ucx_lane *self = self_of(lane);
    for (size_t i = 0; i < count; i++)
        self->parts[i] = (ucp_dt_iov_t){parts[i].iov_base, parts[i].iov_len};

    ucp_request_param_t param = count > 1 ? of_datatype(ucp_dt_make_iov()) : in_the_ring(self);
    void *buffer = count > 1 ? self->parts : parts->iov_base;
    KV_TRY(keep_request(self, self->api->ucp_tag_send_nbx(self->endpoint, buffer,
                                                          count > 1 ? count : parts->iov_len, self->posted,
                                                          &param)));
    if (self->lane.slot_count > 1)
        self->api->ucp_worker_progress(self->worker);
    return KV_OK;
}

static kv_status await_chunk(struct ucx_lane *self, struct kv_deadline deadline)
{
    const struct kv_lane *lane = &self->lane;
    while (self->posted < kv_min(lane->passed + lane->slot_count, lane->chunks))
        KV_TRY(post_receive(self));
    return complete(self, &self->requests[lane->passed % lane->slot_count], deadline);
}

/* A chunk of the wrong size fails its checksum. */
static kv_status receive_slot(struct kv_lane *lane, size_t bytes, struct kv_consumer *consumer,
                              struct kv_deadline deadline)
{
    struct ucx_lane *self = self_of(lane);
    self->consumer = consumer;
    self->expected = bytes;
    kv_status status = await_chunk(self, deadline);
    bool consumed = !self->consumer;
    self->consumer = NULL;
    KV_TRY(status);
    return consumed ? self->consumer_status : consumer->consume(consumer, kv_lane_slot(lane, lane->passed));
}

/* A connected endpoint lists its lanes, such as "lane[0]:  1:tcp/lo.0 md[1] -> md[1]/tcp/sysdev[255]
 * rma_bw#0". */
static void add_lane_name(char name[KV_LANE_NAME_BYTES], const char *line)
{
    char found[48];
    if (sscanf(line, "lane[%*[0-9]]: %*[0-9]:%47s", found) != 1)
        return;
    char *path_index = strrchr(found, '.');
    if (path_index)
        *path_index = '\0';
    if (!strstr(name, found))
        kv_append(name, KV_LANE_NAME_BYTES, "%s%s", *name ? "," : "", found);
}

static void learn_name(struct ucx_lane *self)
{
    char *text = NULL;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    if (stream) {
        self->api->ucp_ep_print_info(self->endpoint, stream);
        fclose(stream);
    }
    for (const char *line = text; line && (line = strstr(line, "lane[")); line++)
        add_lane_name(self->lane.name, line);
    free(text);
    if (self->lane.on_gpu)
        kv_append(self->lane.name, sizeof self->lane.name, ",gpu-buffers");
}

/* UCX moves nothing unless it is called, and a finished request may leave bytes or an acknowledgement queued.
 * So each end says over the channel that it is done, and keeps UCX going until the other has said so too. The
 * sender has the last word, so that nothing can fail it once the receiver goes on to use the connection
 * again. */
static kv_status finish(struct kv_lane *lane, struct kv_deadline deadline)
{
    struct ucx_lane *self = self_of(lane);
    for (size_t slot = 0; slot < MOST_SLOTS; slot++)
        KV_TRY(complete(self, &self->requests[slot], deadline));
    self->posted = 0;

    char done = 0;
    if (self->receives)
        KV_TRY(kv_channel_write(lane->channel, &done, sizeof done, deadline));
    for (bool heard = kv_channel_has_pending(lane->channel); !heard;)
        if (!self->api->ucp_worker_progress(self->worker))
            KV_TRY(sleep_on_events(self, POLLIN, deadline, &heard));
    if (!*lane->name)
        learn_name(self);
    KV_TRY(kv_channel_read(lane->channel, &done, sizeof done, deadline));
    return self->receives ? KV_OK : kv_channel_write(lane->channel, &done, sizeof done, deadline);
}

static void abandon(struct ucx_lane *self, void *request, int64_t until)
{
    if (!UCS_PTR_IS_PTR(request))
        return;
    while (self->api->ucp_request_check_status(request) == UCS_INPROGRESS && kv_now() < until)
        self->api->ucp_worker_progress(self->worker);
    self->api->ucp_request_free(request);
}

static void close_lane(struct kv_lane *lane)
{
    struct ucx_lane *self = self_of(lane);
    struct kv_visit visit;
    kv_device_enter_to_release(self->ucx->device, &visit);
    int64_t until = kv_now() + PATIENCE_AT_CLOSE;
    if (self->endpoint) {
        ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                     .flags = UCP_EP_CLOSE_FLAG_FORCE};
        abandon(self, self->api->ucp_ep_close_nbx(self->endpoint, &param), until);
    }
    for (size_t slot = 0; slot < MOST_SLOTS; slot++) {
        if (self->requests[slot] && self->receives)
            self->api->ucp_request_cancel(self->worker, self->requests[slot]);
        abandon(self, self->requests[slot], until);
    }

    /* Only now is it certain that nothing can write to the slots. */
    if (self->worker)
        self->api->ucp_worker_destroy(self->worker);
    if (self->in_place)
        self->api->ucp_dt_destroy(self->in_place);
    kv_device_leave(self->ucx->device, &visit);
    free(self);
}

static kv_status register_ring(struct ucx_lane *self, bool on_gpu)
{
    self->lane.on_gpu = on_gpu;
    KV_TRY(kv_ucx_register(self->ucx, self->depot, on_gpu));
    self->registration = self->depot->registration[on_gpu];
    return KV_OK;
}

/* Chunks are large where a GPU meets RDMA. A GPU that is full, or that the adapter cannot reach, is staged.
 */
static kv_status make_ring(struct ucx_lane *self, bool peer_on_gpu, bool peer_tcp_only)
{
    const struct kv_ucx *ucx = self->ucx;
    bool large = (ucx->device->gpu || peer_on_gpu) && !ucx->tcp_only && !peer_tcp_only;
    self->lane.most_units = large ? KV_LARGE_CHUNK / KV_SMALL_CHUNK : 1;
    self->lane.most_slots = ucx->tcp_only ? 1 : large ? LARGE_SLOTS : MOST_SLOTS;
    if (large && ucx->takes_gpu_memory && register_ring(self, true) == KV_OK)
        return KV_OK;
    return register_ring(self, false);
}

static kv_status start_worker(struct ucx_lane *self, struct kv_message *introduction)
{
    const struct kv_ucx_api *api = self->api;
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    KV_TRY(check(self, api->ucp_worker_create(self->ucx->context, &params, &self->worker), KV_UNSUPPORTED,
                 "create a worker"));
    KV_TRY(check(self, api->ucp_worker_get_efd(self->worker, &self->event_fd), KV_UNSUPPORTED,
                 "wait for events"));

    ucp_address_t *address;
    size_t length;
    KV_TRY(check(self, api->ucp_worker_get_address(self->worker, &address, &length), KV_UNSUPPORTED,
                 "get its address"));
    kv_put(introduction, self->ucx->device->gpu != NULL);
    kv_put(introduction, self->ucx->tcp_only);
    kv_put_bytes(introduction, address, length);
    api->ucp_worker_release_address(self->worker, address);
    return KV_OK;
}

static void note_peer_error(void *context, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)endpoint;
    ((struct ucx_lane *)context)->peer_error = status;
}

static kv_status connect_to_peer(struct ucx_lane *self, struct kv_message *introduction)
{
    bool peer_on_gpu = kv_get(introduction);
    bool peer_tcp_only = kv_get(introduction);
    size_t length;
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = kv_get_bytes(introduction, &length),
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {note_peer_error, self},
    };
    introduction->spoiled = introduction->spoiled || length == 0;
    KV_TRY(kv_message_check(introduction));
    KV_TRY(make_ring(self, peer_on_gpu, peer_tcp_only));
    return check(self, self->api->ucp_ep_create(self->worker, &params, &self->endpoint), KV_UNSUPPORTED,
                 "reach the peer");
}

/* A GPU's chunks must land in pinned memory, and so not in UCX's own buffer. */
static kv_status introduce_first(struct ucx_lane *self, struct kv_message *message,
                                 struct kv_deadline deadline)
{
    static const ucp_generic_dt_ops_t in_place = {.start_unpack = start_unpacking,
                                                  .packed_size = largest_chunk,
                                                  .unpack = unpack,
                                                  .finish = finish_unpacking};
    if (self->ucx->tcp_only && !self->ucx->device->gpu)
        KV_TRY(check(self, self->api->ucp_dt_create_generic(&in_place, NULL, &self->in_place), KV_UNSUPPORTED,
                     "create a datatype"));
    KV_TRY(start_worker(self, message));
    KV_TRY(kv_channel_ask(self->lane.channel, KV_OP_OPEN_UCX, message, deadline));
    KV_TRY(kv_channel_await(self->lane.channel, message, deadline));
    return connect_to_peer(self, message);
}

static kv_status introduce_in_return(struct ucx_lane *self, struct kv_message *request,
                                     struct kv_message *reply)
{
    KV_TRY(start_worker(self, reply));
    return connect_to_peer(self, request);
}

/* The receiving end has no `request` to answer. */
static kv_status open_entered(struct kv_ucx *ucx, struct kv_channel *channel, struct kv_message *request,
                              struct kv_message *ours, struct kv_deadline deadline, struct kv_lane **lane)
{
    static const struct kv_lane_ops ops = {await_slot, send_parts, receive_slot, finish, close_lane};
    KV_TRY(kv_ucx_open(ucx));
    struct ucx_lane *self = malloc(sizeof *self);
    if (!self)
        return kv_fail_memory();
    *self = (struct ucx_lane){
        .lane = {&ops, channel, "", ucx->tcp_only ? MOST_GATHERED : 1, .needs_checksums = true},
        .ucx = ucx,
        .api = ucx->api,
        .receives = !request,
        .depot = &ucx->depots[request ? KV_SENDING : KV_RECEIVING]};
    kv_status status =
        request ? introduce_in_return(self, request, ours) : introduce_first(self, ours, deadline);
    return kv_lane_keep_or_close(status, &self->lane, lane);
}

kv_status kv_ucx_lane_connect(struct kv_ucx *ucx, struct kv_channel *channel, struct kv_deadline deadline,
                              struct kv_lane **lane)
{
    struct kv_message message = {0};
    kv_status status;
    KV_ENTERED(ucx->device, status, open_entered(ucx, channel, NULL, &message, deadline, lane));
    kv_message_free(&message);
    return status;
}

kv_status kv_ucx_lane_accept(struct kv_ucx *ucx, struct kv_channel *channel, struct kv_message *request,
                             struct kv_message *reply, struct kv_lane **lane)
{
    kv_status status;
    KV_ENTERED(ucx->device, status, open_entered(ucx, channel, request, reply, KV_NO_DEADLINE, lane));
    return status;
}
