/* Rank 0's side of loading an adapter. Each rank chooses its own victims, since it may need more pages than
 * the others; all of those are then evicted on all. One that an engine keeps on some rank is spared on every
 * rank, and they choose again. */
#include "base/json_fields.h"
#include "transfer/tasks.h"

#include <stdlib.h>

/* How long a load waits for others to give up its id, or the pages that they have reserved. */
#define CONTENTION_PATIENCE (5 * KV_SECOND)
#define CONTENTION_PAUSE (2 * KV_MILLISECOND)

/* NOLINTNEXTLINE(bugprone-macro-parentheses): `at` is a name that this declares */
#define EACH_ID(at, set) for (void *at = json_object_iter(set); at; at = json_object_iter_next(set, at))

static kv_status add_id(json_t *set, const char *id)
{
    return json_object_set_new(set, id, json_true()) == 0 ? KV_OK : kv_fail_memory();
}

static void put_ids(struct kv_message *message, json_t *set)
{
    kv_put(message, json_object_size(set));
    EACH_ID (at, set)
        kv_put_text(message, json_object_iter_key(at));
}

static kv_status reserve(struct kv_session *session, struct kv_task_load *load)
{
    struct kv_round *round = &load->round;
    struct kv_message *request = kv_round_request(round, 0);
    kv_put_nonce(request, load->nonce);
    put_ids(request, load->spared);
    kv_put_all(request, &session->request);
    kv_round_share_request(round);
    KV_TRY(kv_round_lead(round, KV_OP_STAGE_LOAD));

    load->before.ranks = 0;
    load->before.has_other_weights = false;
    json_object_clear(load->victims);
    kv_put_nonce(kv_message_reset(&session->reply), load->nonce);
    for (uint32_t rank = 0; rank < round->size; rank++) {
        struct kv_message *reply = kv_round_reply(round, rank);
        kv_standing_add(&load->before, rank, reply);
        kv_put(&session->reply, kv_get(reply));
        for (size_t count = kv_get_count(reply); count > 0; count--)
            KV_TRY(add_id(load->victims, kv_get_text(reply)));
        KV_TRY(kv_message_check(reply));
    }
    return KV_OK;
}

static kv_status spare(struct kv_task_load *load, const char *task)
{
    return json_object_get(load->spared, task)
               ? kv_fail(KV_BUSY, "task '%s' must give way on one rank, and is in use on another", task)
               : add_id(load->spared, task);
}

static kv_status share_victims(struct kv_task_load *load)
{
    struct kv_round *round = &load->round;
    if (round->size == 1 || json_object_size(load->victims) == 0)
        return KV_OK;
    put_ids(kv_round_request(round, 0), load->victims);
    kv_round_share_request(round);
    KV_TRY(kv_round_run(round, KV_OP_STAGE_VICTIMS));
    EACH_ID (at, load->victims) {
        uint64_t keepers = 0;
        for (uint32_t rank = 0; rank < round->size; rank++)
            keepers += kv_get(kv_round_reply(round, rank));
        if (keepers)
            KV_TRY(spare(load, json_object_iter_key(at)));
    }
    return KV_OK;
}

static kv_status agree_on_victims(struct kv_session *session, struct kv_task_load *load)
{
    size_t spared;
    json_object_clear(load->spared);
    do {
        spared = json_object_size(load->spared);
        KV_TRY(reserve(session, load));
        KV_TRY(share_victims(load));
    } while (json_object_size(load->spared) > spared);
    return KV_OK;
}

static kv_status try_to_stage(struct kv_session *session, struct kv_task_load *load, bool *is_contended)
{
    struct kv_node *node = session->node;
    KV_TRY(kv_round_open(&load->round, node, session->deadline));
    KV_TRY(kv_round_lock(&load->round, &node->staging_lock));
    *is_contended = node->open_loads > 0;
    kv_status status = agree_on_victims(session, load);
    if (status)
        status = kv_round_close(&load->round, status);
    load->is_open = !status;
    node->open_loads += load->is_open;
    pthread_mutex_unlock(&node->staging_lock);
    return status;
}

static kv_status read_request(struct kv_session *session, struct kv_task_load *load)
{
    const kv_lora_model *model = kv_lora_cache_model(session->node->lora);
    struct kv_lora_manifest manifest;
    const char *task = kv_get_text(&session->request);
    kv_get(&session->request);
    KV_TRY(kv_get_manifest(&session->request, model, &manifest));
    KV_TRY(kv_label_check("task id", task));
    kv_copy_text(load->task, sizeof load->task, task);
    kv_copy_text(load->before.hash, sizeof load->before.hash, manifest.hash);
    for (uint32_t rank = 0; rank < session->node->rank_count; rank++)
        load->pages += kv_lora_rows_place(model, rank, manifest.rows, manifest.row_count, NULL);
    return KV_OK;
}

static kv_status begin(struct kv_session *session, struct kv_task_load *load)
{
    load->victims = json_object();
    load->spared = json_object();
    if (!load->victims || !load->spared)
        return kv_fail_memory();
    KV_TRY(read_request(session, load));
    KV_TRY(kv_nonce_create(&load->nonce));

    struct kv_deadline patience = kv_deadline_within(session->deadline, CONTENTION_PATIENCE);
    for (;;) {
        bool is_contended = false;
        kv_status status = try_to_stage(session, load, &is_contended);
        bool may_pass = is_contended && (status == KV_BUSY || status == KV_FULL);
        if (!may_pass || kv_deadline_left(patience) <= 2 * CONTENTION_PAUSE)
            return status;
        KV_TRY(kv_pause(CONTENTION_PAUSE, session->deadline));
    }
}

kv_status kv_task_load_end(struct kv_session *session, kv_status status)
{
    struct kv_task_load *load = session->load;
    if (!load)
        return status;
    status = kv_round_close(&load->round, status);
    if (status && load->is_open)
        kv_log(&session->node->tally.log, KV_LOG_WARNING, "task %s was not loaded: %s", load->task,
               kv_last_error());
    session->node->open_loads -= load->is_open;
    json_decref(load->victims);
    json_decref(load->spared);
    free(load);
    session->load = NULL;
    return status;
}

kv_status kv_handle_begin_load(struct kv_session *session)
{
    kv_task_load_end(session, kv_fail(KV_CANCELLED, "the client has begun another load"));
    KV_TRY(kv_node_check_lora(session->node));
    KV_TRY(kv_node_check_serving(session->node));
    session->load = calloc(1, sizeof *session->load);
    if (!session->load)
        return kv_fail_memory();
    kv_status status = begin(session, session->load);
    return status ? kv_task_load_end(session, status) : KV_OK;
}

static const char *outcome_of(const struct kv_task_load *load)
{
    const struct kv_standing *before = &load->before;
    if (before->has_other_weights)
        return "replaced";
    return before->ranks == 0 ? "loaded" : before->ranks < load->round.size ? "repaired" : "unchanged";
}

static void report(struct kv_session *session, const struct kv_task_load *load)
{
    kv_task_info info = {.size = sizeof info};
    kv_lora_get_task(session->node->lora, load->task, &info);
    json_t *evicted = json_array();
    EACH_ID (at, load->victims)
        evicted = kv_json_pushed(evicted, json_string(json_object_iter_key(at)));
    json_t *task = kv_task_to_json(load->task, outcome_of(load), load->before.hash, load->pages);
    task = kv_json_with(task, "pinned", json_boolean(info.state & KV_TASK_PINNED));
    task = kv_json_with(task, "evicted", evicted);
    kv_put_json(&session->reply, task);
    json_decref(task);
    kv_log(&session->node->tally.log, KV_LOG_INFO, "task %s %s: %s; %zu evicted", load->task,
           outcome_of(load), load->before.hash, json_object_size(load->victims));
}

static kv_status check_and_commit(struct kv_session *session, struct kv_task_load *load)
{
    struct kv_round *round = &load->round;
    if (!kv_get(&session->request))
        return kv_fail(KV_CANCELLED, "the client could not send it");
    round->deadline = session->deadline;
    kv_round_request(round, 0);
    kv_round_share_request(round);
    KV_TRY(kv_round_run(round, KV_OP_CHECK_LOAD));
    KV_TRY(kv_commit_for(session, round));
    report(session, load);
    return KV_OK;
}

kv_status kv_handle_end_load(struct kv_session *session)
{
    if (!session->load)
        return kv_fail(KV_INVALID, "this connection has begun no load");
    return kv_task_load_end(session, check_and_commit(session, session->load));
}
