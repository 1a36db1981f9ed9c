/* Each rank's part in the changes to the adapter cache that rank 0 leads. */
#include "base/options.h"
#include "transfer/tasks.h"

#include <stdlib.h>
#include <string.h>

/* Takes the place of whatever the session had staged. */
static kv_status begin_change(struct kv_session *session, size_t rows)
{
    kv_change_abort(session->node->pool, &session->change, KV_CANCELLED);
    struct kv_task_change *change = calloc(1, sizeof *change + rows * sizeof *change->rows);
    if (!change)
        return kv_fail_memory();
    change->node = session->node;
    kv_list_init(&change->in_node);
    session->change.tasks = change;
    return KV_OK;
}

void kv_task_change_end(struct kv_task_change *change, bool commits)
{
    if (!change)
        return;
    pthread_mutex_lock(&change->node->shares_lock);
    kv_list_remove(&change->in_node);
    pthread_mutex_unlock(&change->node->shares_lock);
    (commits ? kv_lora_commit : kv_lora_abort)(change->staged);
    free(change);
}

static kv_status put_standing(struct kv_session *session, const char *task)
{
    kv_task_info info = {.size = sizeof info};
    KV_TRY(kv_lora_get_task(session->node->lora, task, &info));
    kv_put(&session->reply, info.state & KV_TASK_CACHED);
    kv_put(&session->reply, info.pages);
    kv_put_text(&session->reply, info.hash);
    return KV_OK;
}

void kv_standing_add(struct kv_standing *standing, uint32_t rank, struct kv_message *reply)
{
    bool is_cached = kv_get(reply);
    uint64_t pages = kv_get(reply);
    const char *hash = kv_get_text(reply);
    if (!is_cached) {
        standing->lacking_rank = rank;
        return;
    }
    standing->ranks++;
    standing->pages += pages;
    if (!*standing->hash)
        kv_copy_text(standing->hash, sizeof standing->hash, hash);
    standing->has_other_weights = standing->has_other_weights || strcmp(hash, standing->hash) != 0;
}

static void await_share(struct kv_task_change *change, const struct kv_lora_manifest *manifest)
{
    struct kv_node *node = change->node;
    char *const *targets = kv_lora_change_targets(change->staged);
    struct kv_awaited_row *row = change->rows;
    for (size_t i = 0; targets && i < manifest->row_count; i++) {
        if (!targets[i])
            continue;
        row->next = targets[i];
        row->bytes =
            kv_share_of_row_bytes(kv_lora_cache_model(node->lora), node->pool->rank, &manifest->rows[i]);
        change->bytes += row++->bytes;
    }
    pthread_mutex_lock(&node->shares_lock);
    kv_list_append(&node->awaited_shares, &change->in_node);
    pthread_mutex_unlock(&node->shares_lock);
}

static void put_victims(struct kv_message *reply, const struct kv_lora_change *staged)
{
    size_t count = 0;
    while (kv_lora_change_victim(staged, count))
        count++;
    kv_put(reply, count);
    for (size_t i = 0; i < count; i++)
        kv_put_text(reply, kv_lora_change_victim(staged, i));
}

static kv_status stage_load(struct kv_session *session, struct kv_nonce load)
{
    kv_lora_cache *cache = session->node->lora;
    struct kv_lora_manifest manifest;
    const char *task = kv_get_text(&session->request);
    uint64_t flags = kv_get(&session->request);
    KV_TRY(kv_get_manifest(&session->request, kv_lora_cache_model(cache), &manifest));
    KV_TRY(kv_flags_check(flags, KV_LOAD_FLAGS));
    KV_TRY(begin_change(session, manifest.row_count));
    KV_TRY(put_standing(session, task));

    struct kv_task_change *change = session->change.tasks;
    KV_TRY(kv_lora_stage_load(cache, task, &manifest, flags, &change->staged));
    change->load = load;
    await_share(change, &manifest);
    kv_put(&session->reply, change->bytes);
    put_victims(&session->reply, change->staged);
    return KV_OK;
}

/* The cache passes over the tasks that are held while it chooses its victims. */
kv_status kv_handle_stage_load(struct kv_session *session)
{
    struct kv_nonce load = kv_get_nonce(&session->request);
    size_t spared = kv_get_count(&session->request);
    KV_TRY(kv_node_check_lora(session->node));
    kv_change_abort(session->node->pool, &session->change, KV_CANCELLED);
    struct kv_lora_hold **holds = calloc(spared + 1, sizeof(struct kv_lora_hold *));
    if (!holds)
        return kv_fail_memory();

    size_t held = 0;
    for (struct kv_lora_manifest unused; spared > 0; spared--)
        held +=
            kv_lora_hold(session->node->lora, kv_get_text(&session->request), &holds[held], &unused) == KV_OK;
    kv_status status = stage_load(session, load);
    while (held > 0)
        kv_lora_let_go(holds[--held]);
    free(holds);
    return status;
}

static bool is_victim(const struct kv_lora_change *staged, const char *task)
{
    const char *victim;
    for (size_t i = 0; (victim = kv_lora_change_victim(staged, i)); i++)
        if (strcmp(victim, task) == 0)
            return true;
    return false;
}

/* KV_BUSY if the rank's engine has pinned the task, or is using it. */
static kv_status add_victim(const struct kv_task_change *change, const char *task)
{
    kv_task_info info = {.size = sizeof info};
    if (is_victim(change->staged, task))
        return KV_OK;
    KV_TRY(kv_lora_get_task(change->node->lora, task, &info));
    kv_status status = info.state & KV_TASK_PINNED ? KV_BUSY : kv_lora_stage_evict(change->staged, task);
    return status == KV_NOT_CACHED ? KV_OK : status;
}

static kv_status check_staged(const struct kv_session *session)
{
    const struct kv_task_change *change = session->change.tasks;
    return change && change->staged ? KV_OK : kv_fail(KV_INVALID, "no load is staged");
}

/* Answers for each task in turn whether it must stay. */
kv_status kv_handle_stage_victims(struct kv_session *session)
{
    KV_TRY(check_staged(session));
    for (size_t count = kv_get_count(&session->request); count > 0; count--) {
        kv_status status = add_victim(session->change.tasks, kv_get_text(&session->request));
        if (status != KV_BUSY)
            KV_TRY(status);
        kv_put(&session->reply, status == KV_BUSY);
    }
    return kv_message_check(&session->request);
}

kv_status kv_handle_check_load(struct kv_session *session)
{
    KV_TRY(check_staged(session));
    const struct kv_task_change *change = session->change.tasks;
    pthread_mutex_lock(&session->node->shares_lock);
    bool is_whole = change->bytes_written == change->bytes;
    pthread_mutex_unlock(&session->node->shares_lock);
    return is_whole ? KV_OK
                    : kv_fail(KV_DAMAGED, "the load did not write all of rank %u's share",
                              session->node->pool->rank);
}

/* Rank 0 judges what it means that a rank lacks the task. */
kv_status kv_handle_stage_task(struct kv_session *session)
{
    const char *task = kv_get_text(&session->request);
    enum kv_task_verb verb = kv_get_at_most(&session->request, KV_EVICT_TASK);
    KV_TRY(kv_message_check(&session->request));
    KV_TRY(kv_node_check_lora(session->node));
    KV_TRY(begin_change(session, 0));
    KV_TRY(put_standing(session, task));

    struct kv_lora_change **staged = &session->change.tasks->staged;
    KV_TRY(kv_lora_stage(session->node->lora, staged));
    kv_status status = verb == KV_EVICT_TASK ? kv_lora_stage_evict(*staged, task)
                                             : kv_lora_stage_pin(*staged, task, verb == KV_PIN_TASK);
    if (status != KV_NOT_CACHED)
        return status;
    kv_message_reset(&session->reply);
    return put_standing(session, task);
}

kv_status kv_handle_lora_usage(struct kv_session *session)
{
    KV_TRY(kv_node_check_lora(session->node));
    json_t *lora = kv_lora_to_json(session->node->lora, kv_get(&session->request));
    if (session->node->pool->rank)
        json_object_del(lora, "model");
    kv_put_json(&session->reply, lora);
    json_decref(lora);
    return KV_OK;
}
