/* The client's call for having its pool pull a sequence. */
#include "base/json_fields.h"
#include "base/options.h"
#include "layout/descriptor.h"
#include "service/client.h"
#include "transfer/ticket.h"

#include <string.h>

json_t *kv_transfer_to_json(const char *transport, const struct kv_outcome *outcome, int64_t started,
                            bool verified)
{
    json_t *transfer = kv_json_with_label(json_object(), "transport", transport);
    transfer = kv_json_with_label(transfer, "lane", outcome->lane);
    transfer = kv_json_with_count(transfer, "bytes", outcome->bytes);
    transfer = kv_json_with(transfer, "seconds", json_real(kv_seconds(kv_now() - started)));
    transfer = kv_json_with_count(transfer, "reused_tokens", outcome->reused_tokens);
    return kv_json_with(transfer, "verified", json_boolean(verified));
}

static kv_status choose_transports(const kv_receive_options *options, unsigned *transports)
{
    KV_TRY(kv_transports_parse(options->transport, KV_AUTO_TRANSPORTS, transports));
    if (options->flags & KV_REQUIRE_RDMA && !(*transports &= 1U << KV_UCX))
        return kv_fail(KV_INVALID, "RDMA is required, and only the transport ucx has it");
    return KV_OK;
}

kv_status kv_receiving_init(struct kv_receiving *receiving, const kv_descriptor *ticket,
                            const kv_receive_options *options, int64_t timeout, bool ranks_may_lag)
{
    KV_REQUIRE(ticket);
    kv_receive_options given;
    struct kv_ticket parsed;
    unsigned transports;
    uint32_t dp_rank = KV_ANY_DP_RANK;
    KV_READ_OPTIONS(given, options);
    KV_TRY(kv_flags_check(given.flags, KV_ALLOW_LOSSY | KV_VERIFY | KV_INTO | KV_REQUIRE_RDMA | KV_NO_REUSE |
                                           KV_AWAIT_RANKS));
    KV_TRY(choose_transports(&given, &transports));
    KV_TRY(kv_numbers_one(given.dp_rank, "dp_rank", &dp_rank));
    KV_TRY(kv_duration("timeout", given.timeout, timeout ? timeout : KV_DEFAULT_TIMEOUT, &timeout));
    if ((given.first_token || given.generation || given.flags & KV_AWAIT_RANKS) && !(given.flags & KV_INTO))
        return kv_fail(KV_INVALID, "KV_AWAIT_RANKS, first_token and generation need KV_INTO");
    KV_TRY(kv_ticket_from_json(ticket->root, &parsed));
    KV_TRY(given.as ? kv_label_check("sequence id", given.as)
                    : kv_json_label(kv_json_field(ticket->root, "seq"), "id", receiving->id));
    KV_TRY(kv_label_set(receiving->id, "sequence id", given.as));

    struct kv_message *request = &receiving->request;
    receiving->until = kv_now() + timeout;
    receiving->streams = json_is_true(json_object_get(json_object_get(ticket->root, "ticket"), "streaming"));
    receiving->flags = given.flags;
    kv_put_ticket(request, &parsed);
    kv_put_text(request, receiving->id);
    kv_put(request, given.as != NULL);
    kv_put(request, transports);
    kv_put(request, dp_rank);
    kv_put(request, given.flags | (ranks_may_lag ? KV_AWAIT_RANKS : 0));
    kv_put(request, given.first_token);
    kv_put(request, given.generation);
    return request->spoiled ? kv_fail_memory() : KV_OK;
}

/* A digest is of a whole sequence, and an engine's may have had a part already. */
static kv_status describe_receipt(kv_client *client, int64_t started, const struct kv_receiving *receiving,
                                  kv_descriptor **result)
{
    bool verified = receiving->flags & KV_VERIFY;
    struct kv_message *reply = &client->link->message;
    struct kv_shape shape;
    struct kv_outcome outcome = {0};
    const char *id = kv_get_text(reply);
    kv_get_shape(reply, &shape, kv_client_layout(client));
    uint64_t first_token = kv_get(reply);
    const char *transport = kv_transports[kv_get_at_most(reply, KV_TRANSPORTS - 1)].name;
    bool move = kv_get(reply);
    bool moved = kv_get(reply);
    kv_add_outcome(reply, &outcome);
    KV_TRY(kv_message_check(reply));

    json_t *transfer = kv_transfer_to_json(transport, &outcome, started, verified);
    transfer = kv_json_with(transfer, "copy_seconds", json_real(kv_seconds(outcome.nanoseconds)));
    if (first_token)
        transfer = kv_json_with_count(transfer, "first_token", first_token);
    if (move)
        transfer = kv_json_with(transfer, "source_removed", json_boolean(moved));
    json_t *root = kv_client_describe_shape(client, id, &shape,
                                            verified && !(receiving->flags & KV_INTO) ? &outcome.sum : NULL);
    return kv_descriptor_wrap(kv_json_with(root, "transfer", transfer), result);
}

static void show_arrival(kv_client *client, const json_t *transfers, const char *id)
{
    for (size_t i = 0; i < json_array_size(transfers); i++) {
        const json_t *entry = json_array_get(transfers, i);
        const json_t *done = json_object_get(entry, "bytes_done");
        const char *seq = json_string_value(json_object_get(entry, "seq"));
        if (done && seq && strcmp(seq, id) == 0)
            kv_client_show_progress(client, (uint64_t)json_integer_value(done),
                                    (uint64_t)json_integer_value(json_object_get(entry, "bytes")));
    }
}

/* On a second connection, since the first is waiting for its reply. */
static void ask_for_progress(kv_client *client, const char *id)
{
    struct kv_deadline soon = kv_deadline_in(KV_PROGRESS_PERIOD, client->cancel_fd);
    struct kv_peer leader = {client->link->instance, 0, &client->endpoint};
    struct kv_link *link = NULL;
    json_t *root = NULL;
    if (kv_link_borrow(&client->peers, leader, client->tcp, soon, &link))
        return;
    kv_put(kv_link_request(link), false);
    if (!kv_link_call(link, KV_OP_DESCRIBE, soon) && !kv_get_json(&link->message, &root))
        show_arrival(client, json_object_get(json_object_get(root, "pool"), "transfers"), id);
    json_decref(root);
    kv_link_return(&client->peers, link);
}

kv_status kv_receiving_run(kv_client *client, struct kv_receiving *receiving, kv_descriptor **result)
{
    struct kv_deadline deadline = {receiving->until, client->cancel_fd, -1};
    KV_TRY(kv_client_begin_by(client, deadline));
    int64_t started = kv_now();

    struct kv_channel *channel = &client->link->channel;
    KV_TRY_IN(kv_channel_ask(channel, KV_OP_RECEIVE, &receiving->request, deadline), "pool %s", client->pool);
    receiving->was_asked = true;
    while (client->progress &&
           kv_wait(channel->fd, POLLIN, kv_deadline_within(deadline, KV_PROGRESS_PERIOD)) == KV_TIMEOUT &&
           kv_now() < deadline.at)
        ask_for_progress(client, receiving->id);
    KV_TRY(kv_client_await(client, deadline));
    return result ? describe_receipt(client, started, receiving, result) : KV_OK;
}

void kv_receiving_decline(kv_client *client, struct kv_receiving *receiving, const struct kv_failure *why)
{
    struct kv_deadline soon = kv_deadline_in(KV_SECOND, client->cancel_fd);
    if (kv_client_begin_by(client, soon))
        return;
    kv_put_all(&client->link->message, &receiving->request);
    kv_put(&client->link->message, why->status);
    kv_put_text(&client->link->message, why->sentence);
    kv_client_call(client, KV_OP_DECLINE, soon);
}

kv_status kv_client_receive(kv_client *client, const kv_descriptor *ticket, const kv_receive_options *options,
                            kv_descriptor **result)
{
    KV_REQUIRE(client);
    struct kv_receiving receiving = {0};
    kv_status status = kv_receiving_init(&receiving, ticket, options, client->timeout, false);
    if (!status)
        status = kv_receiving_run(client, &receiving, result);
    kv_message_free(&receiving.request);
    return status;
}
