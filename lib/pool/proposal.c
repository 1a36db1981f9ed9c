/* One rank's part in what its tenants publish and remove. */
#include "pool/reuse.h"
#include "pool/tenant.h"

#include <stdlib.h>
#include <string.h>

static struct kv_proposal *proposal_at(struct kv_list *node)
{
    return KV_CONTAINER(node, struct kv_proposal, in_pool);
}

static void release_locked(kv_pool *pool, struct kv_proposal *proposal)
{
    if (--proposal->references)
        return;
    kv_sequence_release_locked(pool, proposal->draft);
    free(proposal->hold);
    free(proposal);
}

static void drop_locked(kv_pool *pool, struct kv_proposal *proposal)
{
    kv_list_remove(&proposal->in_pool);
    proposal->tenant = NULL;
    release_locked(pool, proposal);
}

void kv_proposals_drop_locked(kv_pool *pool, const struct kv_tenant *tenant, const struct kv_hold *hold)
{
    KV_EACH (node, &pool->proposals)
        if (proposal_at(node)->tenant == tenant && (!hold || proposal_at(node)->hold->tag == hold->tag))
            drop_locked(pool, proposal_at(node));
}

bool kv_proposal_is_pending(kv_pool *pool, const struct kv_tenant *tenant, const char *id)
{
    bool found = false;
    pthread_mutex_lock(&pool->lock);
    KV_EACH (node, &pool->proposals)
        found = found || (proposal_at(node)->tenant == tenant &&
                          (!id || strcmp(proposal_at(node)->hold->id, id) == 0));
    pthread_mutex_unlock(&pool->lock);
    return found;
}

static bool has_key(const struct kv_proposal *proposal, const char *id, const struct kv_proposal_key *key)
{
    return memcmp(&proposal->key, key, sizeof *key) == 0 && strcmp(proposal->hold->id, id) == 0;
}

static kv_status check_borrowed(kv_pool *pool, const struct kv_tenant *tenant,
                                const struct kv_sequence *draft)
{
    KV_EACH_SHELF (shelf, pool)
        for (uint32_t place = 0; place < kv_sequence_places(draft, shelf); place++) {
            uint32_t page = *kv_sequence_page(draft, shelf, place);
            if (page != kv_pool_shelf(pool, false, shelf)->total && !tenant->has[shelf][page])
                return kv_fail(KV_DAMAGED, "'%s' has a page that the engine has not borrowed", draft->id);
        }
    return KV_OK;
}

static kv_status check_timely(const struct kv_tenant *tenant, const char *id, uint64_t tag)
{
    KV_EACH (node, &tenant->ended)
        if (KV_CONTAINER(node, struct kv_hold, in_tenant)->tag == tag)
            return kv_fail(KV_NOT_FOUND, "'%s' has been removed from the pool", id);
    return KV_OK;
}

/* An engine that tries a removal again after a failure has still made only one. */
static void add_locked(kv_pool *pool, struct kv_proposal *proposal)
{
    KV_EACH (node, &pool->proposals)
        if (proposal_at(node)->tenant == proposal->tenant &&
            proposal_at(node)->hold->tag == proposal->hold->tag &&
            has_key(proposal_at(node), proposal->hold->id, &proposal->key))
            drop_locked(pool, proposal_at(node));
    KV_EACH_SHELF (shelf, pool)
        for (uint32_t place = 0; proposal->draft && place < kv_sequence_places(proposal->draft, shelf);
             place++)
            kv_pages_share(kv_pool_shelf(pool, false, shelf), kv_sequence_page(proposal->draft, shelf, place),
                           1);
    kv_list_append(&pool->proposals, &proposal->in_pool);
}

kv_status kv_proposal_make(kv_pool *pool, struct kv_tenant *tenant, const char *id, uint64_t tag,
                           const struct kv_proposal *terms)
{
    struct kv_proposal *proposal = malloc(sizeof *proposal);
    struct kv_hold *hold = kv_hold_create(tenant, id, tag);
    pthread_mutex_lock(&pool->lock);
    kv_status status = proposal && hold ? check_timely(tenant, id, tag) : kv_fail_memory();
    if (!status && terms->draft)
        status = check_borrowed(pool, tenant, terms->draft);
    if (!status) {
        *proposal = *terms;
        proposal->references = 1;
        proposal->tenant = tenant;
        proposal->hold = hold;
        add_locked(pool, proposal);
        return kv_pool_unlock(pool, KV_OK);
    }
    if (terms->draft)
        kv_sequence_discard(pool, terms->draft);
    free(proposal);
    free(hold);
    return kv_pool_unlock(pool, status);
}

/* A tenant replaces or removes only a sequence of which it has a copy. A new one takes its id, hidden. */
static kv_status stage_locked(kv_pool *pool, struct kv_proposal *proposal, struct kv_settlement *settlement)
{
    struct kv_sequence *old = kv_sequence_listed_as(pool, proposal->hold->id);
    if (old && kv_hold_find_locked(old, proposal->tenant)) {
        old->references++;
        settlement->old = old;
    } else if (proposal->draft) {
        KV_TRY(kv_sequence_list_locked(pool, proposal->draft));
    }
    proposal->references++;
    settlement->proposal = proposal;
    return KV_OK;
}

kv_status kv_settlement_begin(kv_pool *pool, const char *id, struct kv_proposal_key key,
                              struct kv_settlement *settlement)
{
    pthread_mutex_lock(&pool->lock);
    KV_EACH (node, &pool->proposals)
        if (has_key(proposal_at(node), id, &key))
            return kv_pool_unlock(pool, stage_locked(pool, proposal_at(node), settlement));
    return kv_pool_unlock(pool, kv_fail(KV_NOT_FOUND, "the engine of rank %u is not that far", pool->rank));
}

/* Earlier ones for the id have not been made on every rank, and now never will be. */
static void drop_with_earlier(kv_pool *pool, struct kv_proposal *last)
{
    for (struct kv_list *node = pool->proposals.next; node != &last->in_pool;) {
        struct kv_proposal *earlier = proposal_at(node);
        node = node->next;
        if (earlier->tenant == last->tenant && strcmp(earlier->hold->id, last->hold->id) == 0)
            drop_locked(pool, earlier);
    }
    kv_list_remove(&last->in_pool);
    last->references--;
}

static void publish_locked(kv_pool *pool, struct kv_proposal *proposal)
{
    struct kv_sequence *draft = proposal->draft;
    if (proposal->forgettings != pool->forgettings)
        draft->indexed_tokens = KV_NEVER_INDEXED;
    draft->published = true;
    draft->publications = proposal->key.publication;
    kv_sequence_index_locked(pool, draft);
    if (!proposal->tenant)
        return;
    kv_hold_place_locked(proposal->hold, draft);
    proposal->hold = NULL;
}

/* A client may have removed the old one since, which all ranks see in the same order. */
static void commit_locked(kv_pool *pool, struct kv_proposal *proposal, struct kv_sequence *old)
{
    if (proposal->tenant)
        drop_with_earlier(pool, proposal);
    if (old && !old->is_listed)
        return;
    if (old)
        kv_hold_destroy_locked(kv_hold_find_locked(old, proposal->tenant));
    if (old && proposal->draft)
        kv_sequence_replace_locked(pool, old, proposal->draft);
    else if (old)
        kv_sequence_unlist_locked(pool, old);
    if (proposal->draft)
        publish_locked(pool, proposal);
}

void kv_settlement_end(kv_pool *pool, struct kv_settlement *settlement, bool commits)
{
    struct kv_proposal *proposal = settlement->proposal;
    if (!proposal)
        return;
    pthread_mutex_lock(&pool->lock);
    if (commits)
        commit_locked(pool, proposal, settlement->old);
    else if (proposal->draft)
        kv_sequence_unlist_locked(pool, proposal->draft);
    kv_sequence_release_locked(pool, settlement->old);
    release_locked(pool, proposal);
    pthread_mutex_unlock(&pool->lock);
}
