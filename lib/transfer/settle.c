/* Commits what the tenants of all ranks have proposed. */
#include "transfer/copies.h"
#include "transfer/round.h"

kv_status kv_handle_stage_settle(struct kv_session *session)
{
    kv_pool *pool = session->node->pool;
    const char *id = kv_get_text(&session->request);
    uint64_t dp_rank = kv_get(&session->request);
    struct kv_proposal_key key = kv_get_key(&session->request);
    KV_TRY(kv_message_check(&session->request));
    kv_change_abort(pool, &session->change, KV_CANCELLED);
    return dp_rank == pool->share.dp_rank ? kv_settlement_begin(pool, id, key, &session->change.settlement)
                                          : KV_OK;
}

static kv_status stage_and_commit(struct kv_round *round, const struct kv_message *request)
{
    kv_put_all(kv_round_request(round, 0), request);
    kv_round_share_request(round);
    KV_TRY(kv_round_lead(round, KV_OP_STAGE_SETTLE));
    return kv_round_commit(round, NULL, NULL);
}

/* The lock lasts until the aborts are in, or the next round would find the id taken. */
static kv_status lead(struct kv_node *node, const struct kv_message *request, struct kv_deadline deadline)
{
    struct kv_round round;
    kv_status status = kv_round_open(&round, node, deadline);
    if (status || (status = kv_round_lock(&round, &node->settling_lock)))
        return kv_round_close(&round, status);
    status = kv_round_close(&round, stage_and_commit(&round, request));
    pthread_mutex_unlock(&node->settling_lock);
    return status == KV_NOT_FOUND ? KV_OK : status;
}

kv_status kv_handle_settle(struct kv_session *session)
{
    return lead(session->node, &session->request, session->deadline);
}

static kv_status ask_leader(struct kv_node *node, const struct kv_message *request,
                            struct kv_deadline deadline)
{
    struct kv_link *link;
    KV_TRY(kv_link_borrow(&node->peers, kv_roster_peer(node->roster, 0),
                          !kv_roster_is_near(node->roster, node->pool->rank), deadline, &link));
    kv_status status = kv_channel_ask(&link->channel, KV_OP_SETTLE, request, deadline);
    if (!status)
        status =
            kv_channel_await(&link->channel, &link->message, kv_deadline_extended(deadline, 3 * KV_GRACE));
    kv_link_return(&node->peers, link);
    return status;
}

kv_status kv_settle(struct kv_node *node, const char *id, struct kv_proposal_key key,
                    struct kv_deadline deadline)
{
    struct kv_message request = {0};
    kv_put_text(&request, id);
    kv_put(&request, node->pool->share.dp_rank);
    kv_put_key(&request, key);
    kv_status status =
        request.spoiled ? kv_fail_memory() : (node->pool->rank ? ask_leader : lead)(node, &request, deadline);
    kv_message_free(&request);
    return status;
}
