/* Rank 0's side of an offer. */
#include "pool/adopted.h"
#include "transfer/locate.h"

#include <inttypes.h>
#include <kv/client.h>

/* How long the source of a move waits for a stalled rank before it is left in place. */
#define REMOVAL_PATIENCE (3600 * KV_SECOND)

/* Rank 0 goes first: once another rank may reuse the pages, no confirmation may succeed. */
static void end_offer(struct kv_node *node, struct kv_nonce offer)
{
    kv_offers_drop(&node->offers, offer);
    kv_lifelines_announce(&node->lifelines, (struct kv_notice){KV_OFFER_ENDED, offer});
}

static kv_status unpin_in(struct kv_round *round, const struct kv_message *nonces, size_t count)
{
    struct kv_message *request = kv_round_request(round, 0);
    kv_put(request, count);
    kv_put_all(request, nonces);
    kv_round_share_request(round);
    return kv_round_lead(round, KV_OP_UNPIN);
}

kv_status kv_unpin_and_wait(struct kv_node *node, struct kv_message *nonces, size_t count,
                            struct kv_deadline deadline)
{
    for (size_t i = 0; i < count; i++)
        end_offer(node, kv_get_nonce(nonces));
    struct kv_round round;
    kv_status status = kv_round_open(&round, node, deadline);
    return kv_round_close(&round, status ? status : unpin_in(&round, nonces, count));
}

static kv_status withdraw(struct kv_node *node, struct kv_nonce offer, struct kv_deadline deadline)
{
    struct kv_message nonces = {0};
    kv_put_nonce(&nonces, offer);
    kv_status status = kv_unpin_and_wait(node, &nonces, 1, deadline);
    kv_message_free(&nonces);
    return status;
}

static kv_status open_offer(struct kv_round *round, struct kv_nonce offer, struct kv_terms terms,
                            struct kv_message *reply)
{
    struct kv_message pages = {0};
    for (uint32_t rank = 0; rank < round->size; rank++)
        kv_put_all(&pages, kv_round_reply(round, rank));
    kv_put_nonce(reply, offer);
    kv_status status =
        pages.spoiled ? kv_fail_memory() : kv_offers_open(&round->node->offers, offer, terms, &pages, reply);
    kv_message_free(&pages);
    return status;
}

static kv_status check_first_token(const struct kv_terms *terms, const char *id, const struct kv_shape *shape)
{
    if (terms->first_token > shape->extent.tokens)
        return kv_fail(KV_INVALID, "the first token is %" PRIu64 ", and '%s' has %" PRIu64,
                       terms->first_token, id, shape->extent.tokens);
    return KV_OK;
}

/* Rank 0 keeps the lease even if the sequence is another DP group's, and then needs its shape. */
static kv_status pin_everywhere(struct kv_round *round, struct kv_nonce offer, struct kv_wanted wanted,
                                uint64_t lease, struct kv_terms *terms)
{
    const char *id = wanted.id;
    struct kv_located located;
    wanted.unpublished = terms->streaming;
    KV_TRY(kv_locate(round, wanted, &located));
    KV_TRY(check_first_token(terms, id, &located.shape));
    terms->serial = located.serial;
    terms->dp_rank = located.shape.dp_rank;

    struct kv_message *request = kv_round_request(round, 0);
    struct kv_message shape = {0};
    if (located.shape.dp_rank != 0)
        kv_put_shape(&shape, &located.shape, &round->node->pool->layout);
    kv_put_nonce(request, offer);
    kv_put(request, lease);
    kv_put(request, terms->in_place);
    kv_put(request, false);
    kv_put(request, terms->streaming);
    kv_put_name(request, id, &located);
    kv_round_share_request(round);
    kv_put_text(request, id);
    kv_put_all(request, &shape);
    kv_message_free(&shape);
    return kv_round_lead(round, KV_OP_PIN);
}

/* The ranks get the rest of the client's request as it is. */
static kv_status pin_blocks(struct kv_round *round, struct kv_nonce offer, const char *id, uint64_t lease,
                            struct kv_message *asked, struct kv_terms *terms)
{
    struct kv_message rest = {.data = asked->data + asked->cursor, .size = asked->size - asked->cursor};
    struct kv_shape shape;
    KV_TRY(kv_pool_check_adopted(round->node->pool));
    kv_get_shape(asked, &shape, &round->node->pool->layout);
    KV_TRY(kv_message_check(asked));
    KV_TRY(check_first_token(terms, id, &shape));
    *terms = (struct kv_terms){.first_token = terms->first_token, shape.dp_rank, .watcher = terms->watcher};

    struct kv_message *request = kv_round_request(round, 0);
    kv_put_nonce(request, offer);
    kv_put(request, lease);
    kv_put(request, false);
    kv_put(request, true);
    kv_put_text(request, id);
    kv_put_all(request, &rest);
    kv_round_share_request(round);
    return kv_round_lead(round, KV_OP_PIN);
}

static kv_status make_offer(struct kv_session *session, struct kv_round *round, struct kv_nonce offer)
{
    struct kv_message *request = &session->request;
    struct kv_wanted wanted = {.id = kv_get_text(request)};
    wanted.generation = kv_get(request);
    wanted.dp_rank = kv_get_at_most(request, UINT32_MAX);
    uint64_t lease = kv_get(request);
    uint64_t flags = kv_get(request);
    bool tied = kv_get(request);
    struct kv_terms terms = {flags & KV_MOVE, flags & KV_STREAM, flags & KV_IN_PLACE,
                             .first_token = kv_get(request)};
    terms.watcher.id = kv_get_nonce(request);
    terms.watcher.tag = kv_get(request);
    KV_TRY(kv_message_check(request));

    KV_TRY(kv_round_open(round, session->node, session->deadline));
    KV_TRY(flags & KV_OF_BLOCKS ? pin_blocks(round, offer, wanted.id, lease, request, &terms)
                                : pin_everywhere(round, offer, wanted, lease, &terms));
    KV_TRY(open_offer(round, offer, terms, &session->reply));
    if (tied)
        session->tied_offer = offer;
    return KV_OK;
}

/* An offer that its asker never hears of would hold its pages for the whole lease. */
kv_status kv_handle_offer(struct kv_session *session)
{
    struct kv_nonce offer;
    struct kv_round round = {0};
    KV_TRY(kv_node_check_serving(session->node));
    KV_TRY(kv_nonce_create(&offer));
    kv_status status = kv_round_close(&round, make_offer(session, &round, offer));
    if (!status && !(status = kv_session_answer(session, KV_OK)))
        return KV_OK;

    struct kv_failure failure = {0};
    kv_failure_keep(&failure, status);
    withdraw(session->node, offer, kv_deadline_in(KV_GRACE, session->deadline.stop_fd));
    return kv_failure_raise(&failure);
}

/* The others go first, from a later moment, so that rank 0's lease is still the first to end. */
static kv_status renew(struct kv_round *round, struct kv_nonce offer, int64_t lease)
{
    int64_t until = kv_now() + lease;
    KV_TRY(kv_offers_renew(&round->node->offers, offer, 0));
    kv_put_nonce(kv_round_request(round, 0), offer);
    kv_put(&round->own.request, (uint64_t)lease);
    kv_round_share_request(round);
    KV_TRY(kv_round_run_elsewhere(round, KV_OP_EXTEND));
    return kv_offers_renew(&round->node->offers, offer, until);
}

kv_status kv_handle_renew(struct kv_session *session)
{
    struct kv_nonce offer = kv_get_nonce(&session->request);
    int64_t lease = (int64_t)kv_min(kv_get(&session->request), KV_LONGEST_WAIT);
    struct kv_round round;
    KV_TRY(kv_message_check(&session->request));
    kv_status status = kv_round_open(&round, session->node, session->deadline);
    return kv_round_close(&round, status ? status : renew(&round, offer, lease));
}

kv_status kv_handle_withdraw(struct kv_session *session)
{
    struct kv_nonce offer = kv_get_nonce(&session->request);
    KV_TRY(kv_message_check(&session->request));
    return withdraw(session->node, offer, session->deadline);
}

kv_status kv_handle_claim(struct kv_session *session)
{
    struct kv_nonce offer = kv_get_nonce(&session->request);
    struct kv_nonce claimant = kv_get_nonce(&session->request);
    KV_TRY(kv_message_check(&session->request));
    if (kv_nonce_is_set(session->claimed.offer))
        return kv_fail(KV_INVALID, "this connection holds a claim already");
    session->confirmed = false;
    return kv_offers_claim(&session->node->offers, offer, claimant, &session->reply, &session->claimed);
}

kv_status kv_handle_confirm(struct kv_session *session)
{
    KV_TRY(kv_offers_confirm(&session->node->offers, session->claimed.offer));
    session->confirmed = true;
    return KV_OK;
}

/* The offer ends last, so that an engine which hears of that finds the id free. */
kv_status kv_handle_finish(struct kv_session *session)
{
    if (!session->confirmed)
        return kv_fail(KV_INVALID, "this connection has confirmed no claim");
    struct kv_claimed claimed = session->claimed;
    session->claimed.offer = session->tied_offer = (struct kv_nonce){0};
    session->confirmed = false;
    /* Whoever has been told that the offer failed counts on the source of a move to be there. */
    if (!kv_offers_note_delivery(&session->node->offers, claimed.offer, kv_get(&session->request)))
        return session->answered ? KV_OK : kv_fail(KV_EXPIRED, "the offer has ended meanwhile");
    if (session->answered) {
        end_offer(session->node, claimed.offer);
        return KV_OK;
    }

    /* The receiver has the sequence, so this is worth finishing even if it has stopped waiting. */
    struct kv_deadline deadline = kv_deadline_in(REMOVAL_PATIENCE, session->node->stop_fd);
    struct kv_failure failure = {0};
    if (claimed.terms.move)
        kv_failure_keep(&failure, kv_remove_if_same(session->node, claimed.id, claimed.terms.dp_rank,
                                                    claimed.terms.serial, deadline));
    kv_failure_keep(&failure, withdraw(session->node, claimed.offer, deadline));
    return kv_failure_raise(&failure);
}

kv_status kv_handle_finish_quietly(struct kv_session *session)
{
    session->answered = true;
    return kv_handle_finish(session);
}

/* The thread's sentence is the receiver's. */
static kv_status give_up(struct kv_session *session, struct kv_nonce offer, kv_status failure)
{
    bool claimed = kv_nonce_equal(offer, session->claimed.offer);
    bool fatal;
    kv_status status = kv_offers_note_failure(&session->node->offers, offer, claimed, failure, &fatal);
    if (fatal)
        end_offer(session->node, offer);
    if (kv_nonce_is_set(session->tied_offer))
        withdraw(session->node, session->tied_offer, kv_deadline_in(10 * KV_SECOND, session->node->stop_fd));
    if (claimed) {
        session->claimed.offer = (struct kv_nonce){0};
        session->confirmed = false;
    }
    session->tied_offer = (struct kv_nonce){0};
    return status;
}

void kv_sender_disconnect(struct kv_session *session)
{
    give_up(session, session->claimed.offer, kv_fail(KV_PEER_LOST, "its connection was closed"));
}

kv_status kv_handle_give_up(struct kv_session *session)
{
    struct kv_nonce offer = kv_get_nonce(&session->request);
    kv_status failure = kv_get_at_most(&session->request, INT32_MAX);
    const char *sentence = kv_get_text(&session->request);
    KV_TRY(kv_message_check(&session->request));
    return give_up(session, offer, kv_fail(kv_never_ok(failure), "%s", sentence));
}

static kv_status pass_on_news(struct kv_session *session, struct kv_watch *watch)
{
    struct kv_deadline unbounded = {KV_NEVER, session->deadline.stop_fd, session->deadline.asker_fd};
    KV_TRY(kv_session_answer(session, KV_OK));
    for (;;) {
        KV_TRY(kv_watch_await(&session->node->offers.watches, watch, &session->reply, unbounded));
        KV_TRY(kv_channel_answer(session->channel, KV_OK, &session->reply, -1, unbounded));
    }
}

/* No one is left to wait for the offers of a transceiver that has gone. */
kv_status kv_handle_watch(struct kv_session *session)
{
    struct kv_offers *offers = &session->node->offers;
    struct kv_watch watch = {.id = kv_get_nonce(&session->request)};
    if (!kv_nonce_is_set(watch.id))
        return kv_fail(KV_INVALID, "that is no watch");
    kv_status status = kv_watch_begin(&offers->watches, &watch);
    if (!status)
        status = pass_on_news(session, &watch);
    kv_watch_end(&offers->watches, &watch);

    struct kv_message nonces = {0};
    for (size_t count = kv_offers_collect(offers, &watch.id, &nonces); count > 0; count--)
        end_offer(session->node, kv_get_nonce(&nonces));
    kv_message_free(&nonces);
    return status;
}
