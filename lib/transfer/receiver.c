/* Rank 0's side of a receive: reach the sender, claim, reserve, pull, confirm, commit, finish. */
#include "pool/reuse.h"
#include "transfer/arrival.h"
#include "transfer/convoy.h"
#include "transfer/locate.h"
#include "transfer/ticket.h"
#include "wire/names.h"

#include <inttypes.h>
#include <kv/client.h>
#include <string.h>

/* The sequence is here by then; only the sender's tidying up is waited for. */
#define FINISH_PATIENCE (2 * KV_GRACE)

struct receive {
    struct kv_session *session;
    struct kv_ticket ticket;
    const char *as; /* unless it is renamed, the ticket's word until the sender has given its own */
    bool is_renamed;
    unsigned transports; /* those still possible */
    uint32_t dp_rank;
    uint32_t flags;
    uint64_t first_token;
    uint64_t generation;

    struct kv_link *link;
    struct kv_claim claim;
    struct kv_arrival arrival;
    struct kv_outcome outcome;
};

static kv_status read_request(struct receive *receive)
{
    struct kv_message *request = &receive->session->request;
    kv_get_ticket(request, &receive->ticket);
    receive->as = kv_get_text(request);
    receive->is_renamed = kv_get(request);
    receive->transports = kv_get_at_most(request, KV_ALL_TRANSPORTS);

    receive->dp_rank = kv_get_at_most(request, UINT32_MAX);
    receive->flags = kv_get_at_most(request, UINT32_MAX);
    receive->first_token = kv_get(request);
    receive->generation = kv_get(request);
    return kv_message_check(request);
}

static kv_status keep_only(struct receive *receive, unsigned allowed, const char *pool, const char *verb)
{
    unsigned wanted = receive->transports;
    receive->transports &= allowed;
    return receive->transports ? KV_OK : kv_transports_refuse(wanted, pool, verb);
}

static kv_status connect_to_sender(struct receive *receive, bool tcp)
{
    struct kv_peers *peers = &receive->session->node->peers;
    struct kv_peer leader = {receive->ticket.instance, 0, &receive->ticket.leader};
    kv_link_return(peers, receive->link);
    receive->link = NULL;
    KV_TRY(kv_link_borrow(peers, leader, tcp, receive->session->deadline, &receive->link));
    return kv_link_fetch_roster(receive->link, receive->session->deadline);
}

static bool is_near(const struct kv_ticket *ticket)
{
    return *ticket->leader.path && strcmp(ticket->machine, kv_machine_id()) == 0;
}

static kv_status reach_sender(struct receive *receive)
{
    const struct kv_ticket *ticket = &receive->ticket;
    const struct kv_node *node = receive->session->node;
    KV_TRY_IN(kv_ticket_resolve(&receive->ticket, receive->session->node, receive->session->deadline),
              "the sending pool %s", ticket->pool);
    unsigned local = is_near(ticket) ? KV_LOCAL_TRANSPORTS : 0;
    unsigned remote = *ticket->leader.host ? KV_ALL_TRANSPORTS & ~KV_LOCAL_TRANSPORTS : 0;
    KV_TRY(keep_only(receive, node->transports, node->roster->name, "receive"));
    KV_TRY(keep_only(receive, local | remote, ticket->pool, "send here"));

    if (receive->transports & local) {
        kv_status status = connect_to_sender(receive, false);
        if (!status && receive->transports & local & receive->link->roster->transports)
            return keep_only(receive, local & receive->link->roster->transports, ticket->pool, "send");
        /* Containers on one host may not share their runtime folders. */
        if (status == KV_TIMEOUT || (status && !(receive->transports & remote)))
            return kv_context(status, "the sending pool %s", ticket->pool);
        KV_TRY(keep_only(receive, remote, ticket->pool, "send"));
    }
    KV_TRY_IN(connect_to_sender(receive, true), "the sending pool %s at %s:%u", ticket->pool,
              ticket->leader.host, ticket->leader.port);
    return keep_only(receive, receive->link->roster->transports, ticket->pool, "send");
}

/* The engine has chosen the DP group already. */
static kv_status find_engines_group(struct receive *receive)
{
    struct kv_round round;
    struct kv_located located = {0};
    struct kv_wanted wanted = {receive->as, KV_ANY_DP_RANK, true, receive->generation};
    kv_status status = kv_round_open(&round, receive->session->node, receive->session->deadline);
    for (int64_t began = kv_now(); !status &&
                                   (status = kv_locate(&round, wanted, &located)) == KV_NOT_FOUND &&
                                   receive->flags & KV_AWAIT_RANKS;)
        status = kv_back_off(began, round.deadline);
    KV_TRY(kv_round_close(&round, status));
    receive->dp_rank = located.shape.dp_rank;
    return KV_OK;
}

static kv_status settle_first_token(struct receive *receive)
{
    struct kv_claim *claim = &receive->claim;
    if (claim->supply.first_token > receive->first_token)
        return kv_fail(KV_INVALID,
                       "the offer begins at token %" PRIu64 ", and the receiver has only %" PRIu64,
                       claim->supply.first_token, receive->first_token);
    if (receive->first_token > claim->shape.extent.tokens)
        return kv_fail(KV_INVALID, "the first token is %" PRIu64 ", and the sequence has %" PRIu64,
                       receive->first_token, claim->shape.extent.tokens);
    claim->supply.first_token = receive->first_token;
    return KV_OK;
}

static kv_status make_claim(struct receive *receive)
{
    struct kv_session *session = receive->session;
    const kv_layout *layout = &session->node->pool->layout;
    struct kv_claim *claim = &receive->claim;
    bool into = receive->flags & KV_INTO;
    KV_TRY(kv_layout_check_transfer(receive->link->roster->layout, layout, receive->flags & KV_ALLOW_LOSSY));
    KV_TRY_IN(kv_claim_make(claim, receive->link, receive->ticket.offer, session->node->roster->instance,
                            session->deadline),
              "the sending pool %s", receive->ticket.pool);
    KV_TRY(settle_first_token(receive));
    if (into || claim->supply.streaming)
        KV_TRY(keep_only(receive, ~(1U << KV_NCCL), session->node->roster->name, "receive layer by layer"));

    receive->as = receive->is_renamed ? receive->as : claim->id;
    if (into && receive->dp_rank == KV_ANY_DP_RANK && layout->dp_size > 1)
        KV_TRY(find_engines_group(receive));
    return kv_shape_settle(&claim->shape, layout,
                           (kv_numbers){&receive->dp_rank, receive->dp_rank != KV_ANY_DP_RANK});
}

static kv_status carry_by_convoy(struct receive *receive)
{
    struct kv_arrival *arrival = &receive->arrival;
    KV_TRY(kv_arrival_reserve(arrival));
    uint32_t reused[KV_MAX_RANKS];
    for (uint32_t rank = 0; rank < arrival->round.size; rank++)
        reused[rank] = kv_get_at_most(kv_round_reply(&arrival->round, rank), KV_MAX_TOKENS);
    return kv_convoy_carry(arrival->round.node, &receive->claim, arrival->round.own.change.added, reused,
                           arrival->round.deadline);
}

static enum kv_op pull_op(const struct receive *receive)
{
    return receive->flags & KV_INTO ? KV_OP_STAGE_PULL_INTO : KV_OP_STAGE_PULL;
}

static struct kv_message *pull_request(struct receive *receive, uint32_t rank)
{
    struct kv_message *request = kv_arrival_request(&receive->arrival, rank);
    if (receive->flags & KV_INTO) {
        kv_put(request, receive->generation);
        kv_put(request, (receive->flags & KV_AWAIT_RANKS) != 0);
    }
    return request;
}

/* Or the other ranks would follow a whole prefill before one that has no room was heard. */
static kv_status stage_first(struct receive *receive)
{
    pull_request(receive, 0);
    kv_round_share_request(&receive->arrival.round);
    return kv_round_lead(&receive->arrival.round, pull_op(receive));
}

static kv_status pull_by(struct receive *receive, enum kv_transport_id transport)
{
    struct kv_round *round = &receive->arrival.round;
    const kv_layout *layout = &round->node->pool->layout;
    struct kv_claim *claim = &receive->claim;
    claim->supply.transport = transport;
    claim->supply.verify = receive->flags & KV_VERIFY;
    claim->supply.needs_rdma = receive->flags & KV_REQUIRE_RDMA;
    int64_t began = kv_now();
    if (transport == KV_NCCL)
        KV_TRY(carry_by_convoy(receive));
    int64_t carrying = kv_now() - began;

    for (uint32_t rank = 0; rank < round->size; rank++) {
        struct kv_route route = {layout, &claim->shape.extent, .to = kv_share_of(layout, rank),
                                 KV_WHOLE_SCOPE};
        if (route.to.dp_rank != claim->shape.dp_rank)
            route.scope.layers.end = 0;
        kv_put_supply(pull_request(receive, rank), &claim->supply, route);
    }
    KV_TRY(kv_round_run(round, pull_op(receive)));
    for (uint32_t rank = 0; rank < round->size; rank++)
        kv_add_outcome(kv_round_reply(round, rank), &receive->outcome);
    receive->outcome.nanoseconds += carrying;
    if (!receive->outcome.has_found) /* what windows and states do not retain is no prefix */
        receive->outcome.reused_tokens = 0;
    return KV_OK;
}

/* A transport that turns out not to work here, such as UCX without its library, gives way to the next. */
static kv_status pull(struct receive *receive)
{
    if (receive->transports & 1U << KV_TCP && !receive->session->node->prefers_ucx)
        receive->transports &= ~(1U << KV_UCX);
    kv_status status = KV_UNSUPPORTED;
    for (enum kv_transport_id id = 0; id < KV_TRANSPORTS && status == KV_UNSUPPORTED; id++)
        if (receive->transports & 1U << id)
            status = pull_by(receive, id);
    return status;
}

static void write_reply(struct receive *receive, bool moved)
{
    struct kv_message *reply = &receive->session->reply;
    kv_put_text(reply, receive->arrival.id);
    kv_put_shape(reply, &receive->claim.shape, &receive->session->node->pool->layout);
    kv_put(reply, receive->claim.supply.first_token);
    kv_put(reply, receive->claim.supply.transport);
    kv_put(reply, receive->claim.move);
    kv_put(reply, moved);
    kv_put_outcome(reply, &receive->outcome);
}

/* Only a move has anything to report of the sender's part, so only a move waits for it. */
static void finish(struct receive *receive)
{
    struct kv_deadline deadline = kv_deadline_in(FINISH_PATIENCE, receive->session->deadline.stop_fd);
    write_reply(receive, kv_claim_finish(&receive->claim, receive->outcome.bytes, receive->claim.move,
                                         deadline) == KV_OK);
}

static kv_status reserve_and_pull(struct receive *receive, bool reuses)
{
    struct kv_claim *claim = &receive->claim;
    receive->arrival = (struct kv_arrival){.reuses = reuses};
    receive->outcome = (struct kv_outcome){0};
    KV_TRY(kv_arrival_begin(&receive->arrival, receive->session, receive->as, &claim->shape,
                            claim->supply.first_token, receive->flags & KV_INTO, "receiving"));
    if (claim->supply.streaming)
        KV_TRY(stage_first(receive));
    return pull(receive);
}

/* The same tokens can give slightly other values, and one who verifies wants the sender's very bytes. */
static kv_status bring_in(struct receive *receive)
{
    bool reuses = receive->session->node->pool->grain && receive->claim.shape.ids.count &&
                  !(receive->flags & (KV_INTO | KV_NO_REUSE));
    kv_status status = reserve_and_pull(receive, reuses);
    if (status != KV_DAMAGED || !reuses || !(receive->flags & KV_VERIFY))
        return status;
    kv_arrival_end(&receive->arrival, status);
    return reserve_and_pull(receive, false);
}

static kv_status run(struct receive *receive)
{
    KV_TRY(kv_node_check_serving(receive->session->node));
    KV_TRY(reach_sender(receive));
    KV_TRY(make_claim(receive));
    KV_TRY(bring_in(receive));

    receive->arrival.phase = "confirming";
    KV_TRY_IN(kv_claim_confirm(&receive->claim, receive->session->deadline), "the sending pool %s",
              receive->ticket.pool);
    return kv_arrival_commit(&receive->arrival);
}

/* Keeps the thread's sentence. */
static kv_status tell_engines(struct receive *receive, kv_status failure)
{
    struct kv_node *node = receive->session->node;
    struct kv_failure own = {0};
    struct kv_round round;
    kv_failure_keep(&own, failure);
    receive->session->deadline = kv_deadline_in(KV_GRACE, node->stop_fd);
    receive->flags &= ~KV_AWAIT_RANKS;
    bool knows_group =
        receive->dp_rank != KV_ANY_DP_RANK || node->pool->layout.dp_size == 1 || !find_engines_group(receive);
    if (!kv_round_open(&round, node, receive->session->deadline) && knows_group) {
        kv_put_text(kv_round_request(&round, 0), receive->as);
        kv_put(&round.own.request, receive->generation);
        kv_put(&round.own.request, receive->dp_rank);
        kv_put(&round.own.request, failure);
        kv_put_text(&round.own.request, own.sentence);
        kv_round_share_request(&round);
        kv_round_lead(&round, KV_OP_SPOIL);
    }
    kv_round_close(&round, KV_OK);
    return kv_failure_raise(&own);
}

static void tally(const struct receive *receive, kv_status status)
{
    char how[KV_LABEL_BYTES + KV_LANE_NAME_BYTES] = "";
    kv_append(how, sizeof how, "from %s by %s (%s)", receive->ticket.pool,
              kv_transports[receive->claim.supply.transport].name, receive->outcome.lane);
    kv_tally_count(&receive->session->node->tally, false, status, receive->outcome.bytes);
    if (!status && !(receive->flags & KV_INTO))
        kv_pool_count_receive(receive->session->node->pool, &receive->claim.shape,
                              receive->outcome.reused_tokens);
    kv_tally_log(&receive->session->node->tally, false, receive->as, status, receive->outcome.bytes,
                 status ? kv_last_error() : how);
}

/* An engine is waiting for its send to end, so a failure is worth a connection of its own. */
static kv_status tell_sender(struct receive *receive, kv_status failure)
{
    struct kv_session *session = receive->session;
    const struct kv_link *link = receive->link;
    bool is_in_touch = link && !link->channel.broken && !link->channel.unanswered;
    if (!is_in_touch && !kv_status_is_temporary(failure) && failure != KV_EXPIRED && failure != KV_DENIED) {
        struct kv_failure own = {0};
        kv_failure_keep(&own, failure);
        session->deadline = kv_deadline_in(KV_GRACE, session->node->stop_fd);
        if (!kv_ticket_resolve(&receive->ticket, session->node, session->deadline) &&
            (is_near(&receive->ticket) || session->node->transports & ~KV_LOCAL_TRANSPORTS))
            connect_to_sender(receive, !is_near(&receive->ticket));
        kv_failure_raise(&own);
    }
    return kv_claim_give_up(receive->link, receive->ticket.offer, failure);
}

static kv_status conclude(struct receive *receive, kv_status status)
{
    if (status)
        status = tell_sender(receive, status);
    else
        finish(receive);
    if (status && receive->flags & KV_INTO)
        tell_engines(receive, status);
    tally(receive, status);
    kv_claim_free(&receive->claim);
    kv_link_return(&receive->session->node->peers, receive->link);
    return status;
}

kv_status kv_handle_receive(struct kv_session *session)
{
    struct receive receive = {.session = session};
    KV_TRY(read_request(&receive));
    return conclude(&receive, kv_arrival_end(&receive.arrival, run(&receive)));
}

kv_status kv_handle_decline(struct kv_session *session)
{
    struct receive receive = {.session = session};
    KV_TRY(read_request(&receive));
    kv_status why = kv_never_ok(kv_get_at_most(&session->request, INT32_MAX));
    return conclude(&receive, kv_fail(why, "%s", kv_get_text(&session->request)));
}
