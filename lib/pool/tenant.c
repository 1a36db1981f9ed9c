/* A tenant's pages, and its holds on sequences. */
#include "pool/tenant.h"

#include <stdlib.h>

kv_status kv_tenant_begin(kv_pool *pool, struct kv_tenant *tenant, _Atomic uint64_t *news)
{
    *tenant = (struct kv_tenant){.news = news};
    kv_list_init(&tenant->in_pool);
    kv_list_init(&tenant->holds);
    kv_list_init(&tenant->ended);
    KV_EACH_SHELF (shelf, pool)
        if (!(tenant->has[shelf] =
                  calloc((size_t)kv_pool_shelf(pool, false, shelf)->total + 1, sizeof(bool))))
            return kv_fail_memory();
    pthread_mutex_lock(&pool->lock);
    kv_list_append(&pool->tenants, &tenant->in_pool);
    ++*news; /* the first is how often the cache has been emptied */
    return kv_pool_unlock(pool, KV_OK);
}

static struct kv_hold *hold_at(struct kv_list *node)
{
    return KV_CONTAINER(node, struct kv_hold, in_tenant);
}

void kv_tenant_end(kv_pool *pool, struct kv_tenant *tenant, bool may_be_writing)
{
    pthread_mutex_lock(&pool->lock);
    kv_list_remove(&tenant->in_pool);
    kv_proposals_drop_locked(pool, tenant, NULL);
    KV_EACH (node, &tenant->holds)
        kv_hold_destroy_locked(hold_at(node));
    KV_EACH (node, &tenant->ended)
        kv_hold_destroy_locked(hold_at(node));
    KV_EACH_SHELF (shelf, pool) {
        struct kv_pages *pages = kv_pool_shelf(pool, false, shelf);
        for (uint32_t page = pages->total; tenant->has[shelf] && !may_be_writing && page-- > 0;)
            kv_pages_release(pages, &page, tenant->has[shelf][page], 0);
        free(tenant->has[shelf]);
    }
    pthread_mutex_unlock(&pool->lock);
}

struct loan {
    kv_pool *pool;
    struct kv_tenant *tenant;
    uint32_t shelf;
    uint64_t least;
    const char *id;
    uint32_t *pages;
    uint32_t count;
};

/* No cached block is evicted for pages that are only in reserve. */
static kv_status lend_locked(void *context)
{
    struct loan *loan = context;
    struct kv_pages *pages = kv_pool_shelf(loan->pool, false, loan->shelf);
    KV_TRY(kv_pool_check_free(loan->pool, pages, loan->least, loan->id));
    loan->count = (uint32_t)kv_max(loan->least, kv_min(loan->count, pages->free_count));
    kv_pages_take(pages, loan->pages, loan->count);
    for (uint32_t i = 0; i < loan->count; i++)
        loan->tenant->has[loan->shelf][loan->pages[i]] = true;
    return KV_OK;
}

kv_status kv_tenant_lend(kv_pool *pool, struct kv_tenant *tenant, uint32_t shelf, uint64_t least,
                         const char *id, uint32_t *pages, uint32_t *count)
{
    struct loan loan = {pool, tenant, shelf, least, id, .count = *count};
    loan.pages = pages;
    KV_TRY(kv_pool_attempt(pool, lend_locked, &loan, kv_deadline_in(KV_ENGINE_PATIENCE, -1)));
    *count = loan.count;
    return KV_OK;
}

kv_status kv_tenant_take_back(kv_pool *pool, struct kv_tenant *tenant, uint32_t shelf, const uint32_t *pages,
                              size_t count)
{
    struct kv_pages *ours = kv_pool_shelf(pool, false, shelf);
    pthread_mutex_lock(&pool->lock);
    for (size_t i = 0; i < count; i++) {
        if (pages[i] >= ours->total || !tenant->has[shelf][pages[i]])
            return kv_pool_unlock(pool,
                                  kv_fail(KV_DAMAGED, "the engine returns a page that it has not borrowed"));
        tenant->has[shelf][pages[i]] = false;
        kv_pages_release(ours, &pages[i], 1, 0);
    }
    return kv_pool_unlock(pool, KV_OK);
}

/* The initial state is nobody's. */
void kv_tenant_share(kv_pool *pool, struct kv_tenant *tenant, const struct kv_sequence *snapshot)
{
    pthread_mutex_lock(&pool->lock);
    KV_EACH_SHELF (shelf, pool) {
        struct kv_pages *pages = kv_pool_shelf(pool, false, shelf);
        for (uint32_t place = 0; place < kv_sequence_places(snapshot, shelf); place++) {
            const uint32_t *page = kv_sequence_page(snapshot, shelf, place);
            if (*page == pages->total || tenant->has[shelf][*page])
                continue;
            tenant->has[shelf][*page] = true;
            kv_pages_share(pages, page, 1);
        }
    }
    pthread_mutex_unlock(&pool->lock);
}

struct kv_hold *kv_hold_create(struct kv_tenant *tenant, const char *id, uint64_t tag)
{
    struct kv_hold *hold = malloc(sizeof *hold);
    if (!hold)
        return NULL;
    *hold = (struct kv_hold){.tenant = tenant, .tag = tag};
    kv_list_init(&hold->in_tenant);
    kv_list_init(&hold->in_sequence);
    kv_copy_text(hold->id, sizeof hold->id, id);
    return hold;
}

void kv_hold_place_locked(struct kv_hold *hold, struct kv_sequence *sequence)
{
    kv_list_append(&hold->tenant->holds, &hold->in_tenant);
    kv_list_append(&sequence->holds, &hold->in_sequence);
}

struct kv_hold *kv_hold_find_locked(const struct kv_sequence *sequence, const struct kv_tenant *tenant)
{
    KV_EACH (node, &sequence->holds)
        if (KV_CONTAINER(node, struct kv_hold, in_sequence)->tenant == tenant)
            return KV_CONTAINER(node, struct kv_hold, in_sequence);
    return NULL;
}

void kv_hold_destroy_locked(struct kv_hold *hold)
{
    if (!hold)
        return;
    kv_list_remove(&hold->in_tenant);
    kv_list_remove(&hold->in_sequence);
    free(hold);
}

kv_status kv_tenant_hold(kv_pool *pool, struct kv_tenant *tenant, struct kv_sequence *sequence,
                         const struct kv_sequence *snapshot, uint64_t tag)
{
    pthread_mutex_lock(&pool->lock);
    if (!sequence->is_listed || sequence->user == KV_A_CLIENT || sequence->revision != snapshot->revision)
        return kv_pool_unlock(pool, kv_fail(KV_BUSY, "a client is changing '%s'", sequence->id));
    struct kv_hold *hold = kv_hold_create(tenant, sequence->id, tag);
    if (!hold)
        return kv_pool_unlock(pool, kv_fail_memory());
    kv_hold_destroy_locked(kv_hold_find_locked(sequence, tenant));
    kv_hold_place_locked(hold, sequence);
    return kv_pool_unlock(pool, KV_OK);
}

void kv_holds_end_locked(kv_pool *pool, struct kv_sequence *sequence)
{
    KV_EACH (node, &sequence->holds) {
        struct kv_hold *hold = KV_CONTAINER(node, struct kv_hold, in_sequence);
        kv_list_remove(&hold->in_sequence);
        kv_list_remove(&hold->in_tenant);
        kv_list_append(&hold->tenant->ended, &hold->in_tenant);
        kv_proposals_drop_locked(pool, hold->tenant, hold);
        ++*hold->tenant->news;
    }
}

struct kv_hold *kv_tenant_next_ended(kv_pool *pool, struct kv_tenant *tenant)
{
    pthread_mutex_lock(&pool->lock);
    struct kv_hold *hold = kv_list_is_empty(&tenant->ended) ? NULL : hold_at(tenant->ended.next);
    if (hold)
        kv_list_remove(&hold->in_tenant);
    pthread_mutex_unlock(&pool->lock);
    return hold;
}

void kv_tenants_tell_locked(kv_pool *pool)
{
    KV_EACH (node, &pool->tenants)
        ++*KV_CONTAINER(node, struct kv_tenant, in_pool)->news;
}

uint64_t kv_tenants_count(kv_pool *pool)
{
    uint64_t count = 0;
    pthread_mutex_lock(&pool->lock);
    KV_EACH (node, &pool->tenants)
        count++;
    pthread_mutex_unlock(&pool->lock);
    return count;
}
