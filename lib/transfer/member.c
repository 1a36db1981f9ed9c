/* Each rank's part in the operations that rank 0 leads. */
#include "base/json_fields.h"
#include "device/digest.h"
#include "device/fill.h"
#include "pool/adopted.h"
#include "pool/host_tier.h"
#include "pool/reuse.h"
#include "transfer/copies.h"
#include "transfer/locate.h"
#include "transfer/tasks.h"

#include <kv/prefix.h>
#include <stdlib.h>
#include <string.h>

/* Rank 0's lease began earlier; this covers the drift between two hosts' clocks as well. */
static int64_t outlasting(int64_t lease)
{
    return lease + lease / 1000 + 10 * KV_MILLISECOND;
}

/* Of the ranks outside the sequence's DP group, only rank 0 has a part in an offer. */
static kv_status take_snapshot(struct kv_session *session, struct kv_sequence **snapshot)
{
    kv_pool *pool = session->node->pool;
    KV_TRY(kv_snapshot_named(session, kv_get(&session->request), snapshot));
    if (*snapshot || pool->rank)
        return KV_OK;

    struct kv_shape shape;
    const char *id = kv_get_text(&session->request);
    kv_get_shape(&session->request, &shape, &pool->layout);
    KV_TRY(kv_message_check(&session->request));
    return kv_sequence_stand_for(pool, id, &shape, snapshot);
}

static kv_status bind_blocks(struct kv_session *session, struct kv_sequence **snapshot)
{
    kv_block_table tables[KV_MOST_TABLES];
    kv_pool *pool = session->node->pool;
    struct kv_shape shape;
    const char *id = kv_get_text(&session->request);
    kv_get_shape(&session->request, &shape, &pool->layout);
    size_t count = kv_get_at_most(&session->request, KV_MOST_TABLES);
    for (size_t i = 0; i < count; i++)
        tables[i].blocks = kv_get_pages(&session->request, &tables[i].count);
    KV_TRY(kv_message_check(&session->request));
    if (shape.dp_rank == pool->share.dp_rank)
        return kv_sequence_bind(pool, id, &shape, tables, count, snapshot);
    return pool->rank ? KV_OK : kv_sequence_stand_for(pool, id, &shape, snapshot);
}

static kv_status pin(struct kv_session *session)
{
    kv_pool *pool = session->node->pool;
    struct kv_nonce offer = kv_get_nonce(&session->request);
    int64_t lease = (int64_t)kv_min(kv_get(&session->request), KV_LONGEST_WAIT);
    bool in_place = kv_get(&session->request);
    struct kv_sequence *snapshot = NULL;
    KV_TRY((kv_get(&session->request) ? bind_blocks : take_snapshot)(session, &snapshot));
    if (!snapshot) {
        kv_put_bytes(&session->reply, "", 0);
        return KV_OK;
    }

    /* Peers map the pool proper, so that gets a copy of a paused sequence for as long as the offer lasts. */
    kv_status status =
        snapshot->is_paused && !in_place ? kv_sequence_move_across(pool, snapshot, session->deadline) : KV_OK;
    if (!status) {
        kv_put_tables(&session->reply, pool, snapshot);
        status =
            kv_offers_pin(&session->node->offers, offer, snapshot, pool->rank ? outlasting(lease) : lease);
    }
    kv_sequence_release(pool, snapshot);

    /* If rank 0 has given up waiting, its word that the offer has ended may have come before the pin. */
    if (!status && session->channel && kv_session_answer(session, KV_OK))
        kv_offers_drop(&session->node->offers, offer);
    return status;
}

/* A rank that finds no offer has no part in it, or else rank 0's lease has run out too. */
static kv_status extend(struct kv_session *session)
{
    struct kv_nonce offer = kv_get_nonce(&session->request);
    int64_t lease = (int64_t)kv_min(kv_get(&session->request), KV_LONGEST_WAIT);
    kv_offers_renew(&session->node->offers, offer, kv_now() + outlasting(lease));
    return kv_message_check(&session->request);
}

/* Whoever hears that a move or a cancellation is done may count on the pages. */
static kv_status unpin(struct kv_session *session)
{
    int64_t patient_until = kv_deadline_within(session->deadline, KV_GRACE).at;
    for (size_t count = kv_get_count(&session->request); count > 0; count--) {
        struct kv_nonce offer = kv_get_nonce(&session->request);
        kv_offers_drop(&session->node->offers, offer);
        kv_offers_await_readings(&session->node->offers, offer, patient_until);
    }
    return kv_message_check(&session->request);
}

/* Rank 0 has reserved its part before it asks anyone, and so settles a race for one id or the last pages. */
kv_status kv_handle_stage_sequence(struct kv_session *session)
{
    kv_pool *pool = session->node->pool;
    struct kv_shape shape;
    const char *id = kv_get_text(&session->request);
    struct kv_nonce origin = kv_get_nonce(&session->request);
    kv_get_shape(&session->request, &shape, &pool->layout);
    bool reuses = kv_get(&session->request);
    KV_TRY(kv_message_check(&session->request));
    if (!session->change.added)
        return kv_change_reserve(pool, &session->change, id, &shape, origin, reuses, session->deadline);
    return kv_nonce_equal(session->change.added->origin, origin)
               ? KV_OK
               : kv_fail(KV_BUSY, "another sequence is staged");
}

static kv_status stage_for_later(struct kv_session *session)
{
    KV_TRY(kv_handle_stage_sequence(session));
    kv_put(&session->reply, session->change.added->reused_tokens);
    return KV_OK;
}

static kv_status stage_fill(struct kv_session *session)
{
    kv_pool *pool = session->node->pool;
    KV_TRY(kv_handle_stage_sequence(session));
    uint64_t seed = kv_get(&session->request);

    struct kv_view view;
    struct kv_route route = kv_sequence_route(pool, session->change.added);
    kv_sequence_view(pool, session->change.added, &view);
    KV_TRY(kv_fill_route(&pool->device, &route, &view, seed, session->deadline));
    if (route.extent->tokens == 0)
        kv_sequence_use_initial_state(pool, session->change.added);
    return KV_OK;
}

static kv_status sum_sequence(struct kv_session *session, struct kv_sequence *sequence, struct kv_sums *sums)
{
    kv_pool *pool = session->node->pool;
    struct kv_view view;
    struct kv_route route = kv_sequence_route(pool, sequence);
    kv_sequence_view(pool, sequence, &view);

    return kv_sum_route(&pool->device, &route, &view, session->deadline, sums);
}

static kv_status check_import(struct kv_session *session)
{
    kv_pool *pool = session->node->pool;
    struct kv_sequence *added = session->change.added;
    bool verifies = kv_get(&session->request);
    const char *kin = kv_get_text(&session->request);
    bool pauses = kv_get(&session->request);
    KV_TRY(kv_message_check(&session->request));
    if (!added)
        return kv_fail(KV_INVALID, "no import is staged");
    struct kv_route route = kv_sequence_route(pool, added);
    if (added->bytes_written != kv_route_bytes(&route))
        return kv_fail(KV_DAMAGED, "the import did not write all of the sequence");

    struct kv_sums sums = {0};
    KV_TRY(kv_change_share_prefix(pool, &session->change, kin, session->deadline));
    if (verifies)
        KV_TRY(sum_sequence(session, added, &sums));
    kv_put(&session->reply, sums.all);
    kv_put(&session->reply, sums.unique);
    return kv_change_seal(pool, &session->change, pauses, session->deadline);
}

static kv_status stage_remove(struct kv_session *session)
{
    struct kv_change *change = &session->change;
    size_t count = kv_get_count(&session->request);
    kv_change_abort(session->node->pool, change, KV_CANCELLED);
    change->removed = calloc(count + 1, sizeof(struct kv_sequence *));
    if (!change->removed)
        return kv_fail_memory();
    for (; count > 0; count--) {
        KV_TRY(kv_find_named(session, NULL, &change->removed[change->removed_count]));
        change->removed_count += change->removed[change->removed_count] != NULL;
    }
    return KV_OK;
}

static kv_status stage_clear(struct kv_session *session)
{
    session->change.clears = kv_get(&session->request);
    session->change.forgets = true;
    return kv_message_check(&session->request);
}

static void forget_change(kv_pool *pool, struct kv_change *change, kv_status why)
{
    if (change->filled)
        kv_sequence_end_inflow(pool, change->filled, true, why);
    kv_change_end_sealed(pool, change, why == KV_OK);
    kv_revision_end(pool, change, why == KV_OK);
    kv_settlement_end(pool, &change->settlement, why == KV_OK);
    kv_task_change_end(change->tasks, why == KV_OK);
    kv_sequence_release(pool, change->filled);
    kv_sequence_release(pool, change->added);
    for (size_t i = 0; i < change->removed_count; i++)
        kv_sequence_release(pool, change->removed[i]);
    free(change->removed);
    *change = (struct kv_change){0};
}

void kv_change_abort(kv_pool *pool, struct kv_change *change, kv_status why)
{

    if (change->added)
        kv_sequence_unlist(pool, change->added);
    forget_change(pool, change, kv_never_ok(why));
}

/* The ranks of other DP groups have reserved a sequence only to see that its id is free. */
static kv_status commit(struct kv_session *session)
{
    kv_pool *pool = session->node->pool;
    struct kv_change *change = &session->change;
    if (change->clears)
        kv_pool_unlist_all(pool, false);
    if (change->forgets)
        kv_prefix_forget_all(pool);
    for (size_t i = 0; i < change->removed_count; i++)
        kv_sequence_unlist_latest(pool, change->removed[i]);
    if (change->added)
        (change->added->shape.dp_rank == pool->share.dp_rank ? kv_sequence_publish
                                                             : kv_sequence_unlist)(pool, change->added);
    forget_change(pool, change, KV_OK);
    return KV_OK;
}

static kv_status abort_change(struct kv_session *session)
{
    kv_status why = kv_get_at_most(&session->request, INT32_MAX);
    kv_change_abort(session->node->pool, &session->change,
                    kv_fail(why, "%s", kv_get_text(&session->request)));
    return KV_OK;
}

static kv_status sum(struct kv_session *session)
{
    struct kv_sequence *sequence;
    struct kv_sums sums = {0};
    KV_TRY(kv_snapshot_named(session, false, &sequence));
    kv_status status = sequence ? sum_sequence(session, sequence, &sums) : KV_OK;
    kv_sequence_release(session->node->pool, sequence);
    kv_put(&session->reply, sums.unique);
    return status;
}

static json_t *with_reuse(json_t *entry, kv_pool *pool)
{
    kv_reuse_info info = {.size = sizeof info};
    if ((!pool->grain && !pool->tier) || kv_pool_get_reuse_info(pool, &info))
        return entry;
    const struct {
        const char *name;
        uint64_t count;
    } counts[] = {{"cached_pages", info.cached_pages},       {"host_pages", info.host_pages},
                  {"host_pages_used", info.host_pages_used}, {"host_cached_pages", info.host_cached_pages},
                  {"sought_tokens", info.sought_tokens},     {"reused_tokens", info.reused_tokens},
                  {"evicted_pages", info.evicted_pages},     {"pages_to_host", info.pages_to_host},
                  {"pages_from_host", info.pages_from_host}};
    json_t *reuse = json_object();
    for (size_t i = 0; i < KV_COUNT(counts); i++)
        reuse = kv_json_with_count(reuse, counts[i].name, counts[i].count);
    return kv_json_with(entry, "reuse", reuse);
}

static kv_status usage(struct kv_session *session)
{
    kv_pool *pool = session->node->pool;
    uint64_t total;
    uint64_t used;
    kv_pool_get_usage(pool, &total, &used);
    json_t *entry =
        kv_json_with_count(kv_json_with_count(json_object(), "pages_total", total), "pages_used", used);
    entry = kv_json_with_nonzero(entry, "attached", kv_tenants_count(pool));
    entry = kv_json_with(with_reuse(entry, pool), "staging", kv_depots_to_json(session->node->peers.depots));
    if (kv_get(&session->request) && pool->rank && kv_pool_speaks_for_group(pool))
        entry = kv_json_with(entry, "sequences", kv_pool_list(pool));
    kv_put_json(&session->reply, entry);
    json_decref(entry);
    for (size_t count = kv_get_count(&session->request); count > 0; count--)
        kv_put(&session->reply, kv_sequence_bytes_written(pool, kv_get_text(&session->request)));
    return KV_OK;
}

kv_handler *kv_member_handler(enum kv_op op)
{
    static kv_handler *const handlers[KV_OP_END + 1] = {
        [KV_OP_LOCATE] = kv_handle_locate,
        [KV_OP_PIN] = pin,
        [KV_OP_EXTEND] = extend,
        [KV_OP_UNPIN] = unpin,

        [KV_OP_STAGE_FILL] = stage_fill,
        [KV_OP_STAGE_PULL] = kv_handle_stage_pull,
        [KV_OP_STAGE_PULL_INTO] = kv_handle_stage_pull_into,
        [KV_OP_STAGE_IMPORT] = stage_for_later,
        [KV_OP_CHECK_IMPORT] = check_import,
        [KV_OP_STAGE_REMOVE] = stage_remove,
        [KV_OP_STAGE_FORK] = kv_handle_stage_fork,
        [KV_OP_STAGE_REVISE] = kv_handle_stage_revise,
        [KV_OP_STAGE_LOAD] = kv_handle_stage_load,
        [KV_OP_STAGE_VICTIMS] = kv_handle_stage_victims,
        [KV_OP_CHECK_LOAD] = kv_handle_check_load,
        [KV_OP_STAGE_TASK] = kv_handle_stage_task,
        [KV_OP_STAGE_SETTLE] = kv_handle_stage_settle,
        [KV_OP_STAGE_CLEAR] = stage_clear,
        [KV_OP_COMMIT] = commit,
        [KV_OP_ABORT] = abort_change,
        [KV_OP_SUM] = sum,
        [KV_OP_SPOIL] = kv_handle_spoil,
        [KV_OP_USAGE] = usage,
        [KV_OP_LORA_USAGE] = kv_handle_lora_usage,
    };
    return handlers[op];
}
