/* Rank 0's side of describing, removing and cancelling. */
#include "base/json_fields.h"
#include "transfer/arrival.h"
#include "transfer/locate.h"
#include "transfer/tasks.h"

#include <string.h>

static void add_to_count(json_t *object, const char *key, uint64_t count)
{
    json_object_set_new(object, key,
                        json_integer(json_integer_value(json_object_get(object, key)) + (json_int_t)count));
}

/* The ranks of a DP group all see the same tokens, so its first counts them. */
static void add_reuse(json_t *pool, json_t *of_rank, bool counts_tokens)
{
    const char *name;
    json_t *count;
    if (of_rank && !json_object_get(pool, "reuse"))
        json_object_set_new(pool, "reuse", json_object());
    json_object_foreach (of_rank, name, count)
        if (counts_tokens || !strstr(name, "tokens"))
            add_to_count(json_object_get(pool, "reuse"), name, (uint64_t)json_integer_value(count));
}

static kv_status add_rank(struct kv_message *reply, bool leads_group, json_t *pool, json_t *arrivals)
{
    json_t *entry;
    KV_TRY(kv_get_json(reply, &entry));
    add_to_count(pool, "pages_total", (uint64_t)json_integer_value(json_object_get(entry, "pages_total")));
    add_to_count(pool, "pages_used", (uint64_t)json_integer_value(json_object_get(entry, "pages_used")));
    add_reuse(pool, json_object_get(entry, "reuse"), leads_group);
    json_object_del(entry, "reuse");
    json_array_extend(json_object_get(pool, "sequences"), json_object_get(entry, "sequences"));
    json_object_del(entry, "sequences");
    for (size_t i = 0; i < json_array_size(arrivals); i++)
        add_to_count(json_array_get(arrivals, i), "bytes_done", kv_get(reply));
    return json_array_append_new(json_object_get(pool, "ranks"), entry) == 0 ? KV_OK : kv_fail_memory();
}

static kv_status add_usage(struct kv_round *round, json_t *pool, json_t *arrivals)
{
    struct kv_message *request = kv_round_request(round, 0);
    kv_put(request, json_object_get(pool, "sequences") != NULL);
    kv_put(request, json_array_size(arrivals));
    for (size_t i = 0; i < json_array_size(arrivals); i++)
        kv_put_text(request, json_string_value(json_object_get(json_array_get(arrivals, i), "seq")));
    kv_round_share_request(round);
    KV_TRY(kv_round_run(round, KV_OP_USAGE));
    json_object_set_new(pool, "ranks", json_array());
    json_object_set_new(pool, "pages_total",
                        json_integer(0)); /* of an adopted pool, rank 0 has only guessed it */
    const kv_layout *layout = &round->node->pool->layout;
    for (uint32_t rank = 0; rank < round->size; rank++) {
        bool leads_group = rank < layout->tp && rank % (layout->tp / layout->dp_size) == 0;
        KV_TRY(add_rank(kv_round_reply(round, rank), leads_group, pool, arrivals));
    }
    if (round->node->pool->grain)
        add_to_count(json_object_get(pool, "reuse"), "grain", round->node->pool->grain);
    return KV_OK;
}

/* An operator needs the rest most of all when a rank does not answer. */
kv_status kv_handle_describe(struct kv_session *session)
{
    struct kv_node *node = session->node;
    json_t *pool = json_copy(json_object_get(node->roster->root, "pool"));
    json_t *transfers = kv_arrivals_list(node);
    json_t *lora = NULL;
    bool in_full = kv_get(&session->request);
    if (in_full)
        pool = kv_json_with(pool, "sequences", kv_pool_list(node->pool));
    struct kv_round round;
    kv_status status = kv_round_open(&round, node, session->deadline);
    if (!status)
        status = add_usage(&round, pool, transfers);
    if (!status && node->lora)
        status = kv_lora_ask_ranks(&round, in_full, &lora);
    if (kv_round_close(&round, status)) {
        json_object_del(pool, "pages_used");
        json_object_del(pool, "reuse");
        pool = kv_json_with_label(pool, "problem", kv_last_error());
    }

    pool = kv_json_with_label(pool, "state", node->draining ? "draining" : "serving");
    pool = kv_json_with(pool, "counters", kv_tally_to_json(&node->tally));
    pool = kv_json_with(pool, "transfers", kv_offers_list(&node->offers, transfers));
    json_t *root = kv_json_with(kv_roster_describe(node->roster), "pool", pool);
    if (lora)
        root = kv_json_with(root, "lora", lora);
    kv_put_json(&session->reply, root);
    json_decref(root);
    return KV_OK;
}

static kv_status sum_everywhere(struct kv_session *session, struct kv_round *round)
{
    const char *id = kv_get_text(&session->request);
    struct kv_located located;
    KV_TRY(kv_round_open(round, session->node, session->deadline));
    KV_TRY(kv_locate(round, KV_PUBLISHED(id), &located));
    kv_put_shape(&session->reply, &located.shape, &session->node->pool->layout);
    kv_put_name(kv_round_request(round, 0), id, &located);
    kv_round_share_request(round);
    KV_TRY(kv_round_run(round, KV_OP_SUM));

    uint64_t sum = 0;
    for (uint32_t rank = 0; rank < round->size; rank++)
        sum += kv_get(kv_round_reply(round, rank));
    kv_put(&session->reply, sum);
    kv_put(&session->reply, located.is_paused);
    return KV_OK;
}

kv_status kv_handle_describe_seq(struct kv_session *session)
{
    struct kv_round round = {0};
    return kv_round_close(&round, sum_everywhere(session, &round));
}

static kv_status stage_and_commit(struct kv_round *round, enum kv_op op)
{
    kv_round_share_request(round);
    KV_TRY(kv_round_lead(round, op));
    return kv_round_commit(round, NULL, NULL);
}

static kv_status remove_requested(struct kv_session *session, struct kv_round *round,
                                  struct kv_message *names)
{
    size_t count = kv_get_count(&session->request);
    KV_TRY(kv_round_open(round, session->node, session->deadline));
    kv_put(names, count);
    for (size_t i = 0; i < count; i++) {
        struct kv_located located;
        const char *id = kv_get_text(&session->request);
        KV_TRY(kv_locate(round, KV_PUBLISHED(id), &located));
        kv_put_name(names, id, &located);
    }
    kv_put_all(kv_round_request(round, 0), names);
    return stage_and_commit(round, KV_OP_STAGE_REMOVE);
}

kv_status kv_handle_remove(struct kv_session *session)
{
    struct kv_round round = {0};
    struct kv_message names = {0};
    kv_status status = kv_round_close(&round, remove_requested(session, &round, &names));
    kv_message_free(&names);
    return status;
}

static kv_status remove_one(struct kv_round *round, const char *id, uint32_t dp_rank, uint64_t serial)
{
    struct kv_located located;
    kv_status status = kv_locate(round, (struct kv_wanted){.id = id, dp_rank}, &located);
    if (status || located.serial != serial)
        return status == KV_NOT_FOUND ? KV_OK : status;
    struct kv_message *request = kv_round_request(round, 0);
    kv_put(request, 1);
    kv_put_name(request, id, &located);
    return stage_and_commit(round, KV_OP_STAGE_REMOVE);
}

kv_status kv_remove_if_same(struct kv_node *node, const char *id, uint32_t dp_rank, uint64_t serial,
                            struct kv_deadline deadline)
{
    struct kv_round round;
    kv_status status = kv_round_open(&round, node, deadline);
    return kv_round_close(&round, status ? status : remove_one(&round, id, dp_rank, serial));
}

/* The ranks are told which offers to end, not which sequence's: one that is being made right now must not
 * lose its pages on some ranks and stay valid on rank 0. */
static kv_status cancel(struct kv_session *session, const char *id, size_t *count)
{
    KV_TRY(kv_arrivals_cancel(session->node, id, session->deadline, count));
    struct kv_message nonces = {0};
    size_t offers = id ? kv_offers_collect_of_sequence(&session->node->offers, id, &nonces)
                       : kv_offers_collect(&session->node->offers, NULL, &nonces);
    *count += offers;
    kv_status status = offers ? kv_unpin_and_wait(session->node, &nonces, offers, session->deadline) : KV_OK;
    kv_message_free(&nonces);
    return status;
}

kv_status kv_handle_cancel(struct kv_session *session)
{
    const char *id = kv_get_text(&session->request);
    size_t count;
    KV_TRY(cancel(session, id, &count));

    if (count)
        return KV_OK;

    struct kv_located located;
    struct kv_round round;
    kv_status status = kv_round_open(&round, session->node, session->deadline);
    return kv_round_close(
        &round,
        status ? status
               : kv_locate(&round, (struct kv_wanted){id, KV_ANY_DP_RANK, .unpublished = true}, &located));
}

static kv_status clear(struct kv_session *session, struct kv_round *round)
{
    size_t count;
    bool sequences_too = kv_get(&session->request);
    KV_TRY(kv_message_check(&session->request));
    if (sequences_too)
        KV_TRY(cancel(session, NULL, &count));
    KV_TRY(kv_round_open(round, session->node, session->deadline));
    kv_put(kv_round_request(round, 0), sequences_too);
    return stage_and_commit(round, KV_OP_STAGE_CLEAR);
}

kv_status kv_handle_clear(struct kv_session *session)
{
    struct kv_round round = {0};
    return kv_round_close(&round, clear(session, &round));
}
