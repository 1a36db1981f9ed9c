/* Rank 0's side of describing, pinning and evicting tasks. */
#include "base/json_fields.h"
#include "transfer/tasks.h"
#include "wire/socket.h"

kv_status kv_handle_lora_model(struct kv_session *session)
{
    KV_TRY(kv_node_check_lora(session->node));
    json_t *model = kv_lora_model_to_json(kv_lora_cache_model(session->node->lora));
    kv_put_json(&session->reply, model);
    json_decref(model);
    return KV_OK;
}

static kv_status collect(struct kv_round *round, json_t *ranks)
{
    for (uint32_t rank = 0; rank < round->size; rank++) {
        json_t *part;
        KV_TRY(kv_get_json(kv_round_reply(round, rank), &part));
        if (json_array_append_new(ranks, part) != 0)
            return kv_fail_memory();
    }
    return KV_OK;
}

kv_status kv_lora_ask_ranks(struct kv_round *round, bool with_tasks, json_t **lora)
{
    kv_put(kv_round_request(round, 0), with_tasks);
    kv_round_share_request(round);
    KV_TRY(kv_round_run(round, KV_OP_LORA_USAGE));
    json_t *ranks = json_array();
    kv_status status = collect(round, ranks);
    *lora = status ? NULL : kv_lora_sum(ranks);
    json_decref(ranks);
    return status || *lora ? status : kv_fail_memory();
}

kv_status kv_handle_describe_lora(struct kv_session *session)
{
    struct kv_round round;
    json_t *lora = NULL;
    KV_TRY(kv_node_check_lora(session->node));
    kv_status status = kv_round_open(&round, session->node, session->deadline);
    KV_TRY(kv_round_close(&round, status ? status : kv_lora_ask_ranks(&round, true, &lora)));
    kv_put_json(&session->reply, lora);
    json_decref(lora);
    return KV_OK;
}

/* A client that timed out was told to try again, and must not find the change made. */
static kv_status check_still_wanted(void *client)
{
    return kv_has_hung_up(((struct kv_session *)client)->channel->fd)
               ? kv_fail(KV_CANCELLED, "the client has gone")
               : KV_OK;
}

kv_status kv_commit_for(struct kv_session *client, struct kv_round *round)
{
    return kv_round_commit(round, check_still_wanted, client);
}

json_t *kv_task_to_json(const char *id, const char *outcome, const char *hash, uint64_t pages)
{
    json_t *task = kv_json_with_label(kv_json_with_label(json_object(), "id", id), "outcome", outcome);
    return kv_json_with_count(kv_json_with_label(task, "hash", hash), "pages", pages);
}

static kv_status check_standing(const struct kv_standing *standing, uint32_t ranks, const char *task,
                                enum kv_task_verb verb)
{
    if (standing->ranks == 0)
        return kv_fail(KV_NOT_CACHED, "task '%s' is not in the cache", task);
    if (verb == KV_PIN_TASK && standing->ranks < ranks)
        return kv_fail(KV_NOT_CACHED, "task '%s' is not in the cache of rank %u; load it again", task,
                       standing->lacking_rank);
    return KV_OK;
}

static kv_status change_task(struct kv_session *session, struct kv_round *round)
{
    static const char *const outcomes[] = {"pinned", "unpinned", "evicted"};
    const char *task = kv_get_text(&session->request);
    enum kv_task_verb verb = kv_get_at_most(&session->request, KV_EVICT_TASK);
    KV_TRY(kv_message_check(&session->request));
    KV_TRY(kv_node_check_lora(session->node));
    KV_TRY(kv_round_open(round, session->node, session->deadline));
    kv_put_all(kv_round_request(round, 0), &session->request);
    kv_round_share_request(round);
    KV_TRY(kv_round_lock(round, &session->node->staging_lock));
    kv_status status = kv_round_lead(round, KV_OP_STAGE_TASK);
    pthread_mutex_unlock(&session->node->staging_lock);
    KV_TRY(status);

    struct kv_standing standing = {0};
    for (uint32_t rank = 0; rank < round->size; rank++)
        kv_standing_add(&standing, rank, kv_round_reply(round, rank));
    KV_TRY(check_standing(&standing, round->size, task, verb));
    json_t *about = kv_task_to_json(task, outcomes[verb], standing.hash, standing.pages);
    about = kv_json_with(about, "pinned", json_boolean(verb == KV_PIN_TASK));
    kv_put_json(&session->reply, about);
    json_decref(about);
    KV_TRY(kv_commit_for(session, round));
    kv_log(&session->node->tally.log, KV_LOG_INFO, "task %s %s", task, outcomes[verb]);
    return KV_OK;
}

kv_status kv_handle_change_task(struct kv_session *session)
{
    struct kv_round round = {0};
    return kv_round_close(&round, change_task(session, &round));
}
