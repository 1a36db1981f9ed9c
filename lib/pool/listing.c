/* What a pool says of its sequences as a whole. */
#include "base/json_fields.h"
#include "base/options.h"
#include "pool/adopted.h"
#include "pool/host_tier.h"
#include "pool/landlord.h"

#include <kv/prefix.h>
#include <stdlib.h>

#define MOST_NAMED_SHARERS 8

/* For each page of one group. */
struct holders {
    const struct kv_sequence *oldest;
    uint32_t count;
};

static struct kv_sequence *sequence_at(struct kv_list *node)
{
    return KV_CONTAINER(node, struct kv_sequence, in_pool);
}

static bool is_shown(const kv_pool *pool, const struct kv_sequence *sequence)
{
    return sequence->published && sequence->shape.dp_rank == pool->share.dp_rank;
}

static void count_holders(kv_pool *pool, uint32_t group, struct holders *holders)
{
    KV_EACH (node, &pool->listed) {
        const struct kv_page_list *list = &sequence_at(node)->lists[group];
        bool counts = is_shown(pool, sequence_at(node)) && !sequence_at(node)->is_paused;
        for (uint32_t i = 0; counts && i < kv_blocks_count(list->blocks); i++)
            if (pool->pages[group].references[list->pages[i]] > 1 && holders[list->pages[i]].count++ == 0)
                holders[list->pages[i]].oldest = sequence_at(node);
    }
}

static json_t *with_sharing(json_t *seq, const struct kv_sequence *sequence, uint32_t group,
                            const struct holders *holders)
{
    const struct kv_page_list *list = &sequence->lists[group];
    const struct kv_sequence *named = sequence;
    json_t *sharers = json_array();
    uint64_t shared = 0;
    for (uint32_t i = 0; i < kv_blocks_count(list->blocks); i++) {
        const struct holders *of_page = &holders[list->pages[i]];
        shared += of_page->count > 1;
        if (of_page->count > 1 && of_page->oldest != sequence && of_page->oldest != named) {
            named = of_page->oldest;
            json_array_remove(sharers, MOST_NAMED_SHARERS - 1); /* so the last shares the longest prefix */
            sharers = kv_json_pushed(sharers, json_string(named->id));
        }
    }
    seq = kv_json_with_count(seq, "blocks", kv_blocks_count(list->blocks));
    seq = kv_json_with_count(seq, "shared_blocks", shared);
    if (named != sequence)
        return kv_json_with(seq, "shares_with", sharers);
    json_decref(sharers);
    return seq;
}

static uint64_t reach_of(const kv_pool *pool, uint32_t group)
{
    uint32_t window = kv_group_layer(&pool->layout, group)->window;
    return window ? window : UINT64_MAX;
}

/* The one that keeps the most of a sequence. */
static uint32_t telling_group(const kv_pool *pool)
{
    uint32_t best = KV_MAX_GROUPS;
    KV_EACH_GROUP (group, pool->paged_groups) {
        const struct kv_layer *layer = kv_group_layer(&pool->layout, group);
        if (kv_layer_is_self_attention(layer) &&
            (best == KV_MAX_GROUPS || reach_of(pool, group) > reach_of(pool, best)))
            best = group;
    }
    return best;
}

json_t *kv_pool_list(kv_pool *pool)
{
    uint32_t group = telling_group(pool);
    struct holders *holders =
        group < KV_MAX_GROUPS ? calloc(pool->pages[group].total, sizeof *holders) : NULL;
    json_t *list = json_array();
    pthread_mutex_lock(&pool->lock);
    if (holders)
        count_holders(pool, group, holders);
    KV_EACH (node, &pool->listed) {
        const struct kv_sequence *sequence = sequence_at(node);
        if (!is_shown(pool, sequence))
            continue;
        json_t *seq = kv_shape_to_json(&sequence->shape, sequence->id);
        if (sequence->is_paused)
            seq = kv_json_with(seq, "paused", json_true());
        else if (sequence->binding)
            seq = kv_json_with_count(seq, "blocks", sequence->binding->pages);
        else if (holders)
            seq = with_sharing(seq, sequence, group, holders);
        list = kv_json_pushed(list, seq);
    }
    pthread_mutex_unlock(&pool->lock);
    free(holders);
    return list;
}

struct tally {
    uint64_t total;
    uint64_t used;
    uint64_t cached;
    uint64_t evicted;
};

static struct tally count_pages(kv_pool *pool, bool on_host)
{
    struct tally tally = {0};
    kv_timeline_advance(pool);
    KV_EACH_SHELF (shelf, pool) {
        const struct kv_pages *pages = kv_pool_shelf(pool, on_host, shelf);
        uint32_t spare = kv_pages_spare(pages);
        tally.total += pages->total;
        tally.used += pages->total - pages->absent_count - pages->free_count - spare;
        tally.cached += spare;
        tally.evicted += pages->evictions;
    }
    if (pool->adopted) /* bound sequences may have blocks in common */
        tally.used = kv_min(tally.total, tally.used + pool->adopted->bound_pages);
    return tally;
}

/* The landlord counts the free pages that it has lent as used. */
static kv_status ask_landlord(kv_pool *pool, struct kv_occupancy *occupancy)
{
    pthread_mutex_lock(&pool->lock);
    kv_timeline_advance(pool);
    kv_status status = pool->landlord->survey(pool, occupancy);
    KV_EACH_SHELF (shelf, pool) {
        uint32_t unused = status ? 0 : kv_pool_shelf(pool, false, shelf)->free_count;
        occupancy->free[shelf] += unused;
        occupancy->used -= unused;
    }
    return kv_pool_unlock(pool, status);
}

kv_status kv_pool_get_reuse_info(kv_pool *pool, kv_reuse_info *info)
{
    KV_REQUIRE(pool);
    KV_REQUIRE(info);
    struct kv_occupancy occupancy = {0};
    if (pool->landlord) {
        KV_TRY(ask_landlord(pool, &occupancy));
        return kv_options_write(info, &occupancy.reuse, sizeof occupancy.reuse);
    }
    pthread_mutex_lock(&pool->lock);
    struct tally own = count_pages(pool, false);
    struct tally host = pool->tier ? count_pages(pool, true) : (struct tally){0};
    kv_reuse_info found = {
        .grain = pool->grain,
        .cached_pages = own.cached,
        .host_pages = host.total,
        .host_pages_used = host.used,
        .host_cached_pages = host.cached,
        .sought_tokens = pool->sought_tokens,
        .reused_tokens = pool->reused_tokens,
        .evicted_pages = own.evicted,
        .pages_to_host = pool->tier ? pool->tier->pages_moved[true] : 0,
        .pages_from_host = pool->tier ? pool->tier->pages_moved[false] : 0,
    };
    return kv_pool_unlock(pool, kv_options_write(info, &found, sizeof found));
}

kv_status kv_pool_get_usage(kv_pool *pool, uint64_t *pages_total, uint64_t *pages_used)
{
    KV_REQUIRE(pool);
    KV_REQUIRE(pages_total);
    KV_REQUIRE(pages_used);
    struct kv_occupancy occupancy = {0};
    if (pool->landlord)
        KV_TRY(ask_landlord(pool, &occupancy));
    pthread_mutex_lock(&pool->lock);
    struct tally tally = count_pages(pool, false);
    pthread_mutex_unlock(&pool->lock);
    *pages_total = tally.total;
    *pages_used = pool->landlord ? occupancy.used : tally.used;
    return KV_OK;
}

kv_status kv_pool_get_info(kv_pool *pool, kv_pool_info *info)
{
    KV_REQUIRE(pool);
    KV_REQUIRE(info);
    kv_pool_info found = {0};
    pthread_mutex_lock(&pool->lock);
    KV_EACH (node, &pool->listed) {
        const struct kv_sequence *sequence = sequence_at(node);
        if (!sequence->published && !sequence->by_engine)
            continue;
        found.sequences++;
        found.tokens += sequence->shape.extent.tokens - sequence->shape.extent.evicted;
    }
    found.is_empty = kv_list_is_empty(&pool->listed) && count_pages(pool, false).used == 0;
    pthread_mutex_unlock(&pool->lock);
    return kv_options_write(info, &found, sizeof found);
}

static uint64_t count_free(kv_pool *pool, uint32_t shelf)
{
    const struct kv_pages *pages = kv_pool_shelf(pool, false, shelf);
    pthread_mutex_lock(&pool->lock);
    kv_timeline_advance(pool);
    uint64_t count = pages->free_count + kv_pages_spare(pages);
    pthread_mutex_unlock(&pool->lock);
    return count;
}

void kv_pool_survey(kv_pool *pool, struct kv_occupancy *occupancy)
{
    *occupancy = (struct kv_occupancy){.reuse.size = sizeof occupancy->reuse};
    kv_pool_get_reuse_info(pool, &occupancy->reuse);
    kv_pool_get_usage(pool, &(uint64_t){0}, &occupancy->used);
    KV_EACH_SHELF (shelf, pool)
        occupancy->free[shelf] = count_free(pool, shelf);
}

kv_status kv_pool_get_free_pages(kv_pool *pool, uint32_t layer, uint64_t *free_pages, uint64_t *total)
{
    KV_REQUIRE(free_pages);
    KV_TRY(kv_pool_find_layer(pool, layer, &layer));
    uint32_t shelf = kv_shelf_of_group(pool, pool->layout.group_of[layer]);
    struct kv_occupancy occupancy = {0};
    if (pool->landlord)
        KV_TRY(ask_landlord(pool, &occupancy));
    *free_pages = pool->landlord ? occupancy.free[shelf] : count_free(pool, shelf);
    if (total)
        *total = kv_pool_shelf(pool, false, shelf)->total;
    return KV_OK;
}
