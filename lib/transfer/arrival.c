#include "transfer/arrival.h"

#include "base/json_fields.h"
#include "layout/capacity.h"
#include "pool/reuse.h"

#include <string.h>
#include <sys/socket.h>

static uint64_t bytes_in_all_ranks(const kv_layout *layout, const struct kv_shape *shape,
                                   uint64_t first_token)
{
    uint64_t bytes = 0;
    for (uint32_t rank = 0; rank < kv_layout_ranks(layout); rank += layout->tp) {
        struct kv_share share = kv_share_of(layout, rank);
        struct kv_route own = {layout, &shape->extent, share, share, KV_WHOLE_SCOPE};
        for (uint64_t layer = share.layers.first; layer < share.layers.end; layer++) {
            own.scope.layers = (struct kv_range){layer, layer + 1};
            own.scope.tokens.first = kv_layer_is_self_attention(&layout->layers[layer]) ? first_token : 0;
            bytes += kv_route_bytes(&own) * share.head_split;
        }
    }
    return bytes;
}

static kv_status take_up(struct kv_arrival *arrival, const char *id, const struct kv_shape *shape,
                         uint64_t first_token, bool into)
{
    struct kv_node *node = arrival->round.node;
    struct kv_change *change = &arrival->round.own.change;
    KV_TRY(kv_nonce_create(&arrival->origin));
    if (!into)
        KV_TRY(kv_change_reserve(node->pool, change, id, shape, arrival->origin, arrival->reuses,
                                 arrival->round.deadline));

    arrival->shape = into ? shape : &change->added->shape;
    uint64_t bytes =
        bytes_in_all_ranks(&node->pool->layout, shape, into ? first_token : change->added->reused_tokens);
    pthread_mutex_lock(&node->arrivals_lock);
    arrival->bytes = bytes;
    kv_copy_text(arrival->id, sizeof arrival->id, id);
    arrival->pages += kv_shape_pages(shape, &node->pool->layout);
    pthread_mutex_unlock(&node->arrivals_lock);
    return KV_OK;
}

kv_status kv_arrival_begin(struct kv_arrival *arrival, struct kv_session *client, const char *id,
                           const struct kv_shape *shape, uint64_t first_token, bool into, const char *phase)
{
    struct kv_node *node = client->node;
    KV_TRY(kv_node_check_serving(node));
    KV_TRY(kv_round_open(&arrival->round, node, client->deadline));
    KV_TRY(take_up(arrival, id, shape, first_token, into));

    arrival->client = client;
    arrival->started = kv_now();
    arrival->phase = phase;
    pthread_mutex_lock(&node->arrivals_lock);
    kv_list_append(&node->arrivals, &arrival->in_node);
    pthread_mutex_unlock(&node->arrivals_lock);
    return KV_OK;
}

kv_status kv_arrival_continue(struct kv_arrival *arrival, const char *id, const struct kv_shape *shape)
{
    return take_up(arrival, id, shape, 0, false);
}

struct kv_message *kv_arrival_request(struct kv_arrival *arrival, uint32_t rank)
{
    struct kv_message *request = kv_round_request(&arrival->round, rank);
    kv_put_text(request, arrival->id);
    kv_put_nonce(request, arrival->origin);
    kv_put_shape(request, arrival->shape, &arrival->round.node->pool->layout);
    kv_put(request, arrival->reuses);
    return request;
}

kv_status kv_arrival_reserve(struct kv_arrival *arrival)
{
    kv_arrival_request(arrival, 0);
    kv_round_share_request(&arrival->round);
    return kv_round_run(&arrival->round, KV_OP_STAGE_IMPORT);
}

/* A client that timed out was told to try again, and must not find the sequence there when it does. */
static kv_status check_still_wanted(void *context)
{
    const struct kv_arrival *arrival = context;
    if (kv_has_hung_up(arrival->client->channel->fd))
        return kv_fail(KV_CANCELLED, "the transfer of '%s' was cancelled", arrival->id);
    return KV_OK;
}

kv_status kv_arrival_commit(struct kv_arrival *arrival)
{
    arrival->phase = "committing";
    return kv_round_commit(&arrival->round, check_still_wanted, arrival);
}

kv_status kv_arrival_end(struct kv_arrival *arrival, kv_status status)
{
    status = kv_round_close(&arrival->round, status);
    if (arrival->client) {
        pthread_mutex_lock(&arrival->client->node->arrivals_lock);
        kv_list_remove(&arrival->in_node);
        pthread_mutex_unlock(&arrival->client->node->arrivals_lock);
    }
    return status;
}

/* Hanging up on the client's behalf ends whatever its request waits for, and still lets the reply through. */
static size_t interrupt_arrivals(struct kv_node *node, const char *id, int64_t begun_by)
{
    size_t count = 0;
    pthread_mutex_lock(&node->arrivals_lock);
    KV_EACH (entry, &node->arrivals) {
        const struct kv_arrival *arrival = KV_CONTAINER(entry, struct kv_arrival, in_node);
        if (arrival->started <= begun_by && (!id || strcmp(id, arrival->id) == 0)) {
            shutdown(arrival->client->channel->fd, SHUT_RD);
            count++;
        }
    }
    pthread_mutex_unlock(&node->arrivals_lock);
    return count;
}

kv_status kv_arrivals_cancel(struct kv_node *node, const char *id, struct kv_deadline deadline, size_t *count)
{
    int64_t now = kv_now();
    *count = interrupt_arrivals(node, id, now);
    while (interrupt_arrivals(node, id, now))
        KV_TRY(kv_pause(KV_MILLISECOND, deadline));
    return KV_OK;
}

json_t *kv_arrivals_list(struct kv_node *node)
{
    json_t *list = json_array();
    pthread_mutex_lock(&node->arrivals_lock);
    KV_EACH (entry, &node->arrivals) {
        const struct kv_arrival *arrival = KV_CONTAINER(entry, struct kv_arrival, in_node);
        json_t *about =
            kv_transfer_entry(arrival->id, "in", arrival->phase, arrival->started, arrival->pages);
        list = kv_json_pushed(list, kv_json_with_count(about, "bytes", arrival->bytes));
    }
    pthread_mutex_unlock(&node->arrivals_lock);
    return list;
}

bool kv_arrivals_are_none(struct kv_node *node)
{
    pthread_mutex_lock(&node->arrivals_lock);
    bool none = kv_list_is_empty(&node->arrivals);
    pthread_mutex_unlock(&node->arrivals_lock);
    return none;
}
