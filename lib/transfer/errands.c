/* What an attached engine asks of its rank. */
#include "pool/landlord.h"
#include "pool/reuse.h"
#include "transfer/copies.h"
#include "transfer/node.h"
#include "transport/floor_plan.h"

#include <stdlib.h>

typedef kv_status errand_handler(struct kv_session *session, struct kv_tenant *tenant);

static kv_status map_memory(struct kv_session *session, struct kv_tenant *tenant)
{
    (void)tenant;
    kv_put_floor_plan(&session->reply, session->node->pool);
    session->passed_fd = session->node->pool->memory.fd;
    return KV_OK;
}

static kv_status lend(struct kv_session *session, struct kv_tenant *tenant)
{
    kv_pool *pool = session->node->pool;
    uint32_t shelf = kv_get_at_most(&session->request, KV_STATE_SHELF);
    uint64_t least = kv_get(&session->request);
    uint64_t most = kv_max(least, kv_get(&session->request));
    const char *id = kv_get_text(&session->request);
    KV_TRY(kv_message_check(&session->request));
    if (kv_shelf_from(pool, shelf) != shelf)
        return kv_fail(KV_INVALID, "the rank has no such pages");
    uint32_t count = (uint32_t)kv_min(most, kv_pool_shelf(pool, false, shelf)->total);
    uint32_t *pages = malloc(((size_t)count + 1) * sizeof *pages);
    kv_status status =
        pages ? kv_tenant_lend(pool, tenant, shelf, least, id, pages, &count) : kv_fail_memory();
    if (!status)
        kv_put_bytes(&session->reply, pages, count * sizeof *pages);
    free(pages);
    return status;
}

static kv_status tell_news(struct kv_session *session, struct kv_tenant *tenant)
{
    kv_pool *pool = session->node->pool;
    pthread_mutex_lock(&pool->lock);
    kv_put(&session->reply, pool->forgettings);
    pthread_mutex_unlock(&pool->lock);
    for (struct kv_hold *hold; (hold = kv_tenant_next_ended(pool, tenant)); free(hold)) {
        kv_put_text(&session->reply, hold->id);
        kv_put(&session->reply, hold->tag);
    }
    return KV_OK;
}

/* An engine that has removed a sequence no longer sees it, though other ranks have yet to agree. */
static kv_status find_visible(kv_pool *pool, const struct kv_tenant *tenant, const char *id,
                              struct kv_sequence **sequence)
{
    if (kv_proposal_is_pending(pool, tenant, id))
        return kv_fail(KV_NOT_FOUND, "there is no sequence '%s'", id);
    return kv_sequence_find(pool, id, sequence);
}

static kv_status check_id(struct kv_session *session, struct kv_tenant *tenant)
{
    struct kv_sequence *sequence;
    const char *id = kv_get_text(&session->request);
    if (find_visible(session->node->pool, tenant, id, &sequence))
        return KV_OK;
    kv_sequence_release(session->node->pool, sequence);
    return kv_fail(KV_EXISTS, "the sequence '%s' exists already; remove it, or choose another id", id);
}

/* With a tag, the tenant will hear of the sequence's end. */
static kv_status hand_over(struct kv_session *session, struct kv_tenant *tenant, struct kv_sequence *sequence,
                           const uint64_t *tag)
{
    kv_pool *pool = session->node->pool;
    struct kv_sequence *snapshot;
    KV_TRY(kv_sequence_snapshot(pool, sequence, false, session->deadline, &snapshot));
    kv_status status = kv_sequence_check_resident_locked(snapshot);
    if (!status && tag)
        status = kv_tenant_hold(pool, tenant, sequence, snapshot, *tag);
    if (!status) {
        kv_tenant_share(pool, tenant, snapshot);
        kv_put_copy(&session->reply, pool, snapshot);
    }
    kv_sequence_release(pool, snapshot);
    return status;
}

static kv_status fetch(struct kv_session *session, struct kv_tenant *tenant)
{
    struct kv_sequence *sequence;
    const char *id = kv_get_text(&session->request);
    uint64_t tag = kv_get(&session->request);
    KV_TRY(find_visible(session->node->pool, tenant, id, &sequence));
    kv_status status = hand_over(session, tenant, sequence, &tag);
    kv_put(&session->reply, sequence->publications);
    kv_sequence_release(session->node->pool, sequence);
    return status;
}

static kv_status propose(struct kv_session *session, struct kv_tenant *tenant)
{
    kv_pool *pool = session->node->pool;
    const char *id = kv_get_text(&session->request);
    uint64_t tag = kv_get(&session->request);
    struct kv_proposal terms = {.key = kv_get_key(&session->request)};
    terms.forgettings = kv_get(&session->request);
    KV_TRY(kv_message_check(&session->request));
    KV_TRY(kv_label_check("sequence id", id));
    if (terms.key.publication)
        KV_TRY(kv_get_copy(&session->request, pool, id, NULL, &terms.draft));
    KV_TRY(kv_proposal_make(pool, tenant, id, tag, &terms));
    return kv_settle(session->node, id, terms.key, session->deadline);
}

/* The claim passes through a sequence of this pool's, whose id nobody else can have. */
static kv_status claim_for(struct kv_session *session, struct kv_tenant *tenant,
                           const kv_seq_options *options, uint64_t most_tokens)
{
    kv_pool *pool = session->node->pool;
    kv_prefix found = {.size = sizeof found};
    struct kv_nonce nonce;
    struct kv_sequence *sequence;
    KV_TRY(kv_nonce_create(&nonce));
    KV_TRY(kv_prefix_claim(pool, kv_nonce_text(nonce).text, options, most_tokens, &found, NULL));
    KV_TRY(kv_sequence_find_for_engine(pool, kv_nonce_text(nonce).text, &sequence));
    kv_put(&session->reply, found.tokens);
    kv_put(&session->reply, found.host_blocks);
    kv_status status = hand_over(session, tenant, sequence, NULL);
    kv_sequence_unlist(pool, sequence);
    kv_sequence_release(pool, sequence);
    return status;
}

static kv_status claim_prefix(struct kv_session *session, struct kv_tenant *tenant)
{
    kv_pool *pool = session->node->pool;
    struct kv_shape shape;
    bool claims = kv_get(&session->request);
    uint64_t most_tokens = kv_get(&session->request);
    kv_get_shape(&session->request, &shape, &pool->layout);
    struct kv_ids ids = kv_get_ids(&session->request, KV_MAX_TOKENS);
    KV_TRY(kv_message_check(&session->request));
    if (shape.dp_rank != pool->share.dp_rank)
        return kv_fail(KV_INVALID, "the sequence is of another attention DP group");

    kv_token_ids prompt = {sizeof prompt, ids.values, ids.count, ids.keys, ids.key_count};
    kv_seq_options options = {.size = sizeof options,
                              .salt = shape.identity.salt,
                              .adapter = shape.identity.adapter,
                              .first_position = shape.identity.first_position,
                              .dp_rank = {&shape.dp_rank, 1},
                              .window = shape.extent.window,
                              .sinks = shape.extent.sinks,
                              .token_ids = &prompt};
    if (claims)
        return claim_for(session, tenant, &options, most_tokens);
    kv_prefix found = {.size = sizeof found};
    KV_TRY(kv_prefix_match(pool, &options, most_tokens, &found));
    kv_put(&session->reply, found.tokens);
    kv_put(&session->reply, found.host_blocks);
    return KV_OK;
}

static kv_status forget_prefixes(struct kv_session *session, struct kv_tenant *tenant)
{
    (void)tenant;
    return kv_prefix_forget_all(session->node->pool);
}

static kv_status survey(struct kv_session *session, struct kv_tenant *tenant)
{
    (void)tenant;
    struct kv_occupancy occupancy;
    kv_pool_survey(session->node->pool, &occupancy);
    kv_put_bytes(&session->reply, &occupancy, sizeof occupancy);
    return KV_OK;
}

kv_status kv_errand_run(struct kv_session *session, struct kv_tenant *tenant, enum kv_errand errand)
{
    static errand_handler *const handlers[KV_ERRAND_END] = {
        [KV_MAP_MEMORY] = map_memory,
        [KV_BORROW] = lend,
        [KV_GET_NEWS] = tell_news,
        [KV_CHECK_ID] = check_id,
        [KV_FETCH] = fetch,
        [KV_PROPOSE] = propose,
        [KV_CLAIM_PREFIX] = claim_prefix,
        [KV_FORGET_PREFIXES] = forget_prefixes,
        [KV_SURVEY] = survey,
    };
    return handlers[errand] ? handlers[errand](session, tenant) : KV_OK;
}
