/* The client's calls for offering a sequence. */
#include "base/json_fields.h"
#include "base/options.h"
#include "layout/descriptor.h"
#include "pool/adopted.h"
#include "service/client.h"
#include "transfer/node.h"
#include "transfer/ticket.h"
#include "transport/mapped.h"

#include <time.h>

kv_status kv_offering_init(struct kv_offering *offering, const kv_offer_options *options)
{
    kv_offer_options given;
    KV_READ_OPTIONS(given, options);
    KV_TRY(kv_flags_check(given.flags, KV_MOVE | KV_STREAM));
    if (given.flags & KV_MOVE && (given.flags & KV_STREAM || given.first_token))
        return kv_fail(KV_INVALID, "only a whole, published sequence can be moved");
    *offering =
        (struct kv_offering){.flags = given.flags, given.first_token, given.generation, KV_ANY_DP_RANK};
    KV_TRY(kv_numbers_one(given.dp_rank, "dp_rank", &offering->dp_rank));
    return kv_duration("lease", given.lease, KV_DEFAULT_LEASE, &offering->lease);
}

kv_status kv_client_pin(kv_client *client, const char *id, const struct kv_offering *offering,
                        struct kv_deadline deadline, struct kv_nonce *offer)
{
    struct kv_message *message = kv_link_request(client->link);
    KV_TRY(kv_label_check("sequence id", id));
    kv_put_text(message, id);
    kv_put(message, offering->generation);
    kv_put(message, offering->dp_rank);
    kv_put(message, (uint64_t)offering->lease);
    kv_put(message, offering->flags);
    kv_put(message, offering->tied);
    kv_put(message, offering->first_token);
    kv_put_nonce(message, offering->watcher.id);
    kv_put(message, offering->watcher.tag);
    if (offering->flags & KV_OF_BLOCKS)
        kv_put_all(message, offering->blocks);
    KV_TRY(kv_client_call(client, KV_OP_OFFER, deadline));
    *offer = kv_get_nonce(message);
    return kv_message_check(message);
}

kv_status kv_client_claim(kv_client *client, const char *id, uint32_t dp_rank, uint64_t flags,
                          struct kv_deadline deadline, struct kv_claim *claim)
{
    const struct kv_roster *roster = client->link->roster;
    struct kv_deadline soon = kv_deadline_within(deadline, KV_DEFAULT_TIMEOUT);

    /* The lease outlasts the call, so that a timeout is not taken for its end. */
    struct kv_offering offering = {kv_deadline_left(deadline) + 4 * KV_GRACE, flags, .dp_rank = dp_rank,
                                   .tied = true};
    struct kv_nonce offer;
    KV_TRY(kv_client_pin(client, id, &offering, soon, &offer));
    client->link->holds_state = true;
    KV_TRY(kv_claim_make(claim, client->link, offer, offer, soon));
    claim->supply.transport = !client->tcp && roster->transports & 1U << KV_SHM ? KV_SHM : KV_TLS;
    claim->supply.tcp = client->tcp || roster->hosts;
    return KV_OK;
}

kv_status kv_client_let_go(kv_client *client, struct kv_claim *claim, kv_status status)
{
    if (status && claim->link)
        status = kv_claim_give_up(client->link, claim->supply.offer, status);
    kv_claim_free(claim);

    /* Nothing watches a client's peers while it is idle, so it must not keep their memory. */
    kv_mapped_forget(&client->peers, true);
    return status;
}

static json_t *ticket_to_json(const kv_client *client, struct kv_nonce offer,
                              const struct kv_offering *offering)
{
    json_t *ticket = kv_json_with_label(json_object(), "id", kv_nonce_text(offer).text);
    ticket = kv_json_with_label(ticket, "instance", kv_nonce_text(client->link->instance).text);
    ticket = kv_json_with_label(ticket, "machine", client->link->roster->machine);
    ticket = kv_json_with(ticket, "lease_seconds", json_real(kv_seconds(offering->lease)));
    ticket = kv_json_with_count(ticket, "expires_at", (uint64_t)(time(NULL) + offering->lease / KV_SECOND));
    if (offering->flags & KV_STREAM)
        ticket = kv_json_with(ticket, "streaming", json_true());
    if (offering->first_token)
        ticket = kv_json_with_count(ticket, "first_token", offering->first_token);
    return kv_json_with(ticket, "move", json_boolean(offering->flags & KV_MOVE));
}

kv_status kv_client_describe_offer(kv_client *client, const char *id, const struct kv_offering *offering,
                                   struct kv_nonce offer, kv_descriptor **ticket)
{
    struct kv_shape shape;
    kv_get_shape(&client->link->message, &shape, kv_client_layout(client));
    KV_TRY(kv_message_check(&client->link->message));
    json_t *root = kv_client_describe_shape(client, id, &shape, NULL);
    root = kv_json_with(root, "comm", json_incref(json_object_get(client->link->roster->root, "comm")));
    return kv_descriptor_wrap(kv_json_with(root, "ticket", ticket_to_json(client, offer, offering)), ticket);
}

kv_status kv_client_offer(kv_client *client, const char *id, const kv_offer_options *options,
                          kv_descriptor **ticket)
{
    KV_REQUIRE(ticket);
    struct kv_offering offering;
    struct kv_deadline deadline;
    struct kv_nonce offer;
    KV_TRY(kv_offering_init(&offering, options));
    KV_TRY(kv_client_begin(client, KV_DEFAULT_TIMEOUT, &deadline));
    KV_TRY(kv_client_pin(client, id, &offering, deadline, &offer));
    return kv_client_describe_offer(client, id, &offering, offer, ticket);
}

static kv_status put_blocks(struct kv_message *message, const kv_layout *layout, const kv_seq_blocks *blocks,
                            const kv_seq_options *options)
{
    kv_seq_blocks given;
    struct kv_shape shape;
    KV_TRY(kv_seq_blocks_read(&given, blocks));
    KV_TRY(kv_shape_init(&shape, layout, given.tokens, options));
    kv_put_shape(message, &shape, layout);
    kv_put(message, given.count);
    for (size_t i = 0; i < given.count; i++)
        kv_put_bytes(message, given.tables[i].blocks, given.tables[i].count * sizeof(uint32_t));
    return message->spoiled ? kv_fail_memory() : KV_OK;
}

kv_status kv_client_offer_blocks(kv_client *client, const char *id, const kv_seq_blocks *blocks,
                                 const kv_seq_options *sequence, const kv_offer_options *options,
                                 kv_descriptor **ticket)
{
    KV_REQUIRE(ticket);
    struct kv_offering offering;
    struct kv_deadline deadline;
    struct kv_nonce offer;
    struct kv_message tables = {0};
    KV_TRY(kv_offering_init(&offering, options));
    if (offering.flags || offering.generation || offering.dp_rank != KV_ANY_DP_RANK)
        return kv_fail(KV_INVALID, "an offer of blocks takes only a lease and a first token as its options");
    KV_TRY(kv_client_begin(client, KV_DEFAULT_TIMEOUT, &deadline));
    offering.flags = KV_OF_BLOCKS;
    offering.blocks = &tables;
    kv_status status = put_blocks(&tables, kv_client_layout(client), blocks, sequence);
    if (!status)
        status = kv_client_pin(client, id, &offering, deadline, &offer);
    kv_message_free(&tables);
    return status ? status : kv_client_describe_offer(client, id, &offering, offer, ticket);
}

kv_status kv_client_amend(kv_client *client, struct kv_nonce offer, int64_t lease)
{
    struct kv_deadline deadline;
    KV_TRY(kv_client_begin(client, KV_DEFAULT_TIMEOUT, &deadline));
    kv_put_nonce(&client->link->message, offer);
    kv_put(&client->link->message, (uint64_t)lease);
    return kv_client_call(client, lease ? KV_OP_RENEW : KV_OP_WITHDRAW, deadline);
}

static kv_status amend_by_ticket(kv_client *client, const kv_descriptor *ticket, int64_t lease)
{
    KV_REQUIRE(ticket);
    struct kv_ticket parsed;
    struct kv_deadline deadline;
    KV_TRY(kv_ticket_from_json(ticket->root, &parsed));
    KV_TRY(kv_client_begin(client, KV_DEFAULT_TIMEOUT, &deadline));
    if (!kv_nonce_equal(parsed.instance, client->link->instance))
        return kv_fail(KV_NOT_FOUND, "the ticket is not one of pool %s", client->pool);
    return kv_client_amend(client, parsed.offer, lease);
}

kv_status kv_client_withdraw(kv_client *client, const kv_descriptor *ticket)
{
    return amend_by_ticket(client, ticket, 0);
}

kv_status kv_client_renew(kv_client *client, const kv_descriptor *ticket, double lease)
{
    int64_t nanoseconds;
    KV_TRY(kv_duration("lease", lease, KV_DEFAULT_LEASE, &nanoseconds));
    return amend_by_ticket(client, ticket, nanoseconds ? nanoseconds : 1);
}
