/* Connecting to a pool, and the calls that describe and manage it. */
#include "service/client.h"

#include "base/json_fields.h"
#include "base/options.h"
#include "layout/descriptor.h"
#include "transfer/node.h"
#include "wire/socket.h"

#include <sys/socket.h>

#define CONNECT_PATIENCE (10 * KV_SECOND)

static bool is_usable(const struct kv_link *link)
{
    return link && link->roster && !link->channel.broken && !link->channel.unanswered && !link->holds_state &&
           !kv_has_hung_up(link->channel.fd);
}

static kv_status reconnect(kv_client *client, struct kv_deadline deadline)
{
    kv_link_close(client->link);
    client->link = NULL;
    struct kv_peer leader = {.endpoint = &client->endpoint};
    kv_status status = kv_link_borrow(&client->peers, leader, client->tcp, deadline, &client->link);
    if (status == KV_PEER_LOST && !client->tcp)
        return kv_fail(KV_NOT_FOUND, "no pool named '%s' is running; kv-inspect lists those that are",
                       client->pool);
    KV_TRY_IN(status ? status : kv_link_fetch_roster(client->link, deadline), "pool %s", client->pool);
    return KV_OK;
}

kv_status kv_client_begin(kv_client *client, int64_t default_timeout, struct kv_deadline *deadline)
{
    if (!client)
        return kv_fail(KV_INVALID, "the client is NULL");
    *deadline = kv_deadline_in(client->timeout ? client->timeout : default_timeout, client->cancel_fd);
    return kv_client_begin_by(client, *deadline);
}

kv_status kv_client_begin_by(kv_client *client, struct kv_deadline deadline)
{
    client->next_progress = kv_now() + KV_PROGRESS_PERIOD;
    if (!is_usable(client->link))
        KV_TRY(reconnect(client, kv_deadline_within(deadline, CONNECT_PATIENCE)));
    kv_link_request(client->link);
    return KV_OK;
}

/* Rank 0 may spend a grace period each on its ranks' replies, on their aborts and on the sender. */
kv_status kv_client_await(kv_client *client, struct kv_deadline deadline)
{
    struct kv_channel *channel = &client->link->channel;
    deadline = kv_deadline_extended(deadline, 4 * KV_GRACE);

    /* Half a hang-up cancels the request, and still lets the pool say whether that came in time. */
    bool cancels = deadline.stop_fd >= 0 && kv_wait(channel->fd, POLLIN, deadline) == KV_PEER_LOST;
    if (cancels) {
        shutdown(channel->fd, SHUT_WR);
        deadline = kv_deadline_in(4 * KV_GRACE, -1);
    }
    deadline.stop_fd = -1;
    kv_status status = kv_channel_await(channel, &client->link->message, deadline);

    /* Hanging up at once tells the pool not to commit what it may still be working on. */
    if (cancels || channel->broken || status == KV_CANCELLED)
        kv_channel_close(channel);
    return status ? kv_context(status, "pool %s", client->pool) : KV_OK;
}

kv_status kv_client_call(kv_client *client, enum kv_op op, struct kv_deadline deadline)
{
    KV_TRY_IN(kv_channel_ask(&client->link->channel, op, &client->link->message, deadline), "pool %s",
              client->pool);
    return kv_client_await(client, deadline);
}

kv_status kv_client_reach(kv_client *client, uint32_t rank, struct kv_deadline deadline,
                          struct kv_link **link)
{
    const struct kv_roster *roster = client->link->roster;
    return kv_link_borrow(&client->peers, kv_roster_peer(roster, rank),
                          client->tcp || !kv_roster_is_near(roster, rank),
                          kv_deadline_within(deadline, KV_DEFAULT_TIMEOUT), link);
}

void kv_client_show_progress(kv_client *client, uint64_t bytes_done, uint64_t bytes)
{
    if (!client->progress || kv_now() < client->next_progress)
        return;
    client->next_progress = kv_now() + KV_PROGRESS_PERIOD / 2;
    client->progress(client->context, kv_min(bytes_done, bytes), bytes);
}

json_t *kv_client_describe_cache(const kv_client *client)
{
    const struct kv_roster *roster = client->link->roster;
    json_t *root =
        kv_json_with(kv_descriptor_root(), "cache", json_incref(json_object_get(roster->root, "cache")));
    return kv_json_with(root, "pool", kv_json_with_label(json_object(), "name", roster->name));
}

json_t *kv_client_describe_shape(const kv_client *client, const char *id, const struct kv_shape *shape,
                                 const uint64_t *sum)
{
    return kv_json_with(kv_client_describe_cache(client), "seq",
                        kv_summed_seq_to_json(shape, id, sum, kv_client_layout(client)->dtype));
}

kv_status kv_client_describe(kv_client *client, kv_descriptor **descriptor)
{
    KV_REQUIRE(descriptor);
    struct kv_deadline deadline;
    json_t *root;
    KV_TRY(kv_client_begin(client, CONNECT_PATIENCE, &deadline));
    kv_put(&client->link->message, true);
    KV_TRY(kv_client_call(client, KV_OP_DESCRIBE, deadline));
    KV_TRY(kv_get_json(&client->link->message, &root));
    return kv_descriptor_wrap(root, descriptor);
}

static kv_status call_with_id(kv_client *client, enum kv_op op, const char *id)
{
    struct kv_deadline deadline;
    KV_TRY(kv_label_check("sequence id", id));
    KV_TRY(kv_client_begin(client, KV_DEFAULT_TIMEOUT, &deadline));
    kv_put_text(&client->link->message, id);
    return kv_client_call(client, op, deadline);
}

static kv_status wrap_with_tier(json_t *root, bool is_paused, kv_descriptor **descriptor)
{
    if (is_paused && json_object_set_new(json_object_get(root, "seq"), "paused", json_true()) != 0) {
        json_decref(root);
        return kv_fail_memory();
    }
    return kv_descriptor_wrap(root, descriptor);
}

kv_status kv_client_describe_seq(kv_client *client, const char *id, kv_descriptor **descriptor)
{
    KV_REQUIRE(descriptor);
    KV_TRY(call_with_id(client, KV_OP_DESCRIBE_SEQ, id));
    struct kv_shape shape;
    kv_get_shape(&client->link->message, &shape, kv_client_layout(client));
    uint64_t sum = kv_get(&client->link->message);
    bool is_paused = kv_get(&client->link->message);
    KV_TRY(kv_message_check(&client->link->message));
    return wrap_with_tier(kv_client_describe_shape(client, id, &shape, &sum), is_paused, descriptor);
}

kv_status kv_client_fill(kv_client *client, const char *id, uint64_t tokens, uint64_t seed,
                         const kv_seq_options *options, kv_descriptor **result)
{
    struct kv_deadline deadline;
    struct kv_shape shape;
    kv_seq_options given;
    KV_READ_OPTIONS(given, options);
    if (given.generation)
        return kv_fail(KV_INVALID, "only an engine's own sequences have a generation");
    KV_TRY(kv_label_check("sequence id", id));
    KV_TRY(kv_client_begin(client, KV_DEFAULT_TIMEOUT, &deadline));
    KV_TRY(kv_shape_init(&shape, kv_client_layout(client), tokens, options));
    kv_put_text(&client->link->message, id);
    kv_put_shape(&client->link->message, &shape, kv_client_layout(client));
    kv_put(&client->link->message, seed);
    KV_TRY(kv_client_call(client, KV_OP_FILL, deadline));
    return kv_descriptor_wrap(kv_client_describe_shape(client, id, &shape, NULL), result);
}

static kv_status call_for_shape(kv_client *client, enum kv_op op, const char *id, bool pauses,
                                struct kv_deadline deadline, kv_descriptor **result)
{
    struct kv_shape shape;
    KV_TRY(kv_client_call(client, op, deadline));
    kv_get_shape(&client->link->message, &shape, kv_client_layout(client));
    KV_TRY(kv_message_check(&client->link->message));
    return wrap_with_tier(kv_client_describe_shape(client, id, &shape, NULL), pauses, result);
}

kv_status kv_client_fork(kv_client *client, const char *parent, const char *child, uint64_t tokens,
                         kv_descriptor **result)
{
    struct kv_deadline deadline;
    KV_TRY(kv_label_check("sequence id", parent));
    KV_TRY(kv_label_check("sequence id", child));
    KV_TRY(kv_client_begin(client, KV_DEFAULT_TIMEOUT, &deadline));
    kv_put_text(&client->link->message, parent);
    kv_put_text(&client->link->message, child);
    kv_put(&client->link->message, tokens);
    return call_for_shape(client, KV_OP_FORK, child, false, deadline, result);
}

static kv_status revise(kv_client *client, const char *id, enum kv_revision revision, uint64_t tokens,
                        uint64_t sinks, kv_descriptor **result)
{
    struct kv_deadline deadline;
    KV_TRY(kv_label_check("sequence id", id));
    KV_TRY(kv_client_begin(client, KV_DEFAULT_TIMEOUT, &deadline));
    kv_put_text(&client->link->message, id);
    kv_put(&client->link->message, revision);
    kv_put(&client->link->message, tokens);
    kv_put(&client->link->message, sinks);
    return call_for_shape(client, KV_OP_REVISE, id, revision == KV_PAUSE, deadline, result);
}

kv_status kv_client_pop(kv_client *client, const char *id, uint64_t tokens, kv_descriptor **result)
{
    return revise(client, id, KV_POP, tokens, 0, result);
}

kv_status kv_client_set_window(kv_client *client, const char *id, uint64_t size, uint64_t sinks,
                               kv_descriptor **result)
{
    return revise(client, id, KV_SET_WINDOW, size, sinks, result);
}

kv_status kv_client_pause(kv_client *client, const char *id, kv_descriptor **result)
{
    return revise(client, id, KV_PAUSE, 0, 0, result);
}

kv_status kv_client_resume(kv_client *client, const char *id, kv_descriptor **result)
{
    return revise(client, id, KV_RESUME, 0, 0, result);
}

kv_status kv_client_remove(kv_client *client, const char *const *ids, size_t count)
{
    KV_REQUIRE(ids);
    struct kv_deadline deadline;
    KV_TRY(kv_client_begin(client, KV_DEFAULT_TIMEOUT, &deadline));
    kv_put(&client->link->message, count);
    for (size_t i = 0; i < count; i++) {
        KV_TRY(kv_label_check("sequence id", ids[i]));
        kv_put_text(&client->link->message, ids[i]);
    }
    return kv_client_call(client, KV_OP_REMOVE, deadline);
}

kv_status kv_client_cancel(kv_client *client, const char *id)
{
    return call_with_id(client, KV_OP_CANCEL, id);
}

static kv_status clear(kv_client *client, bool sequences_too)
{
    struct kv_deadline deadline;
    KV_TRY(kv_client_begin(client, KV_DEFAULT_TIMEOUT, &deadline));
    kv_put(&client->link->message, sequences_too);
    return kv_client_call(client, KV_OP_CLEAR, deadline);
}

kv_status kv_client_clear(kv_client *client)
{
    return clear(client, true);
}

kv_status kv_client_forget_prefixes(kv_client *client)
{
    return clear(client, false);
}

kv_status kv_client_stop(kv_client *client)
{
    struct kv_deadline deadline;
    KV_TRY(kv_client_begin(client, KV_DEFAULT_TIMEOUT, &deadline));
    KV_TRY(kv_client_call(client, KV_OP_STOP, deadline));
    KV_TRY_IN(kv_wait(client->link->channel.fd, POLLRDHUP, deadline), "waiting for pool %s to stop",
              client->pool);
    return KV_OK;
}
