/* The thread that copies pages between the tiers. Sequences' moves go first, in order. Between them it saves
 * the cached pages that have become idle, so that evicting one later loses nothing and waits for nothing. */
#include "device/batch.h"
#include "plan/planner.h"
#include "pool/host_tier.h"

#include <stdlib.h>

/* A move that comes up waits for no more than this. */
#define BYTES_SAVED_AT_ONCE (32 * KV_MIB)
#define MOST_PAGES_SAVED_AT_ONCE 1024

#define STREAM_LOOK (KV_MILLISECOND / 10)

struct kv_move *kv_move_allocate(uint32_t capacity)
{
    struct kv_move *move = malloc(sizeof *move + 3 * sizeof(uint32_t) * capacity);
    if (!move)
        return NULL;
    uint32_t *arrays = (void *)(move + 1);
    *move = (struct kv_move){.shelves = arrays, arrays + capacity, arrays + 2 * (size_t)capacity};
    return move;
}

void kv_move_submit_locked(kv_pool *pool, struct kv_move *move, struct kv_sequence *sequence)
{
    move->sequence = sequence;
    sequence->mentions++;
    sequence->moves++;
    kv_list_append(&pool->tier->moves, &move->in_tier);
    pthread_cond_signal(&pool->tier->has_work);
}

/* To the planner, a list of pages is a sequence of whole blocks that this rank has all of. */
static kv_status plan_pages(kv_pool *pool, const struct kv_move *move, uint32_t group, struct kv_range pages,
                            struct kv_sink *sink)
{
    uint64_t tokens = kv_range_length(pages) * pool->share.tokens_per_block;
    struct kv_extent extent = {.tokens = tokens, tokens};
    struct kv_share share = pool->share;
    share.deal = (struct kv_deal){1, 0, 1};
    struct kv_route route = {&pool->layout, &extent, share, share, KV_WHOLE_SCOPE};
    struct kv_view from = {share, .planes = move->to_host ? pool->planes : pool->tier->planes};
    struct kv_view to = {share, .planes = move->to_host ? pool->tier->planes : pool->planes};
    from.tables[group].pages = move->from + pages.first;
    to.tables[group].pages = move->to + pages.first;
    return kv_plan_group(&route, group, &from, &to, sink);
}

static kv_status plan_move(kv_pool *pool, const struct kv_move *move, struct kv_sink *sink)
{
    for (uint32_t first = 0, end; first < move->count; first = end) {
        uint32_t shelf = move->shelves[first];
        for (end = first + 1; shelf != KV_STATE_SHELF && end < move->count && move->shelves[end] == shelf;)
            end++;
        for (uint32_t group = 0; group < pool->layout.group_count; group++)
            if (shelf == KV_STATE_SHELF ? kv_group_layer(&pool->layout, group)->kind == KV_LAYER_STATE
                                        : group == shelf)
                KV_TRY(plan_pages(pool, move, group, (struct kv_range){first, end}, sink));
    }
    return KV_OK;
}

/* Lets go of the lock meanwhile. */
static kv_status carry_out(kv_pool *pool, const struct kv_move *move)
{
    struct kv_batch batch;
    pthread_mutex_unlock(&pool->lock);
    kv_status status = kv_batch_open(&batch, &pool->device, KV_PARALLEL | KV_STREAMING, KV_NO_DEADLINE);
    status = kv_batch_close(&batch, status ? status : plan_move(pool, move, &batch.sink));
    pthread_mutex_lock(&pool->lock);
    pool->tier->pages_moved[move->to_host] += status ? 0 : move->count;
    return status;
}

/* The latest use of a page, as the other tier would have seen it. */
static struct kv_block_use use_across(const struct kv_pages *from, uint32_t id, const struct kv_pages *to)
{
    struct kv_block_use use = kv_index_last_use(from->index, id);
    const struct kv_block_key *parent = use.parent == KV_NO_BLOCK ? NULL : kv_pages_key(from, use.parent);
    use.parent = parent ? kv_index_find(to->index, parent) : KV_NO_BLOCK;
    return use;
}

static void cache_copy(kv_pool *pool, const struct kv_move *move, uint32_t i)
{
    const struct kv_pages *from = kv_pool_shelf(pool, !move->to_host, move->shelves[i]);
    struct kv_pages *to = kv_pool_shelf(pool, move->to_host, move->shelves[i]);
    const struct kv_block_key *key = kv_pages_key(from, move->from[i]);
    if (key && kv_index_find(to->index, key) == KV_NO_PAGE)
        kv_pages_cache(to, move->to[i], key, use_across(from, move->from[i], to),
                       (struct kv_cached_page){from->cached[move->from[i]].edition, 0});
}

static void end_move(kv_pool *pool, struct kv_move *move, kv_status status)
{
    for (uint32_t i = 0; !status && i < move->count; i++)
        cache_copy(pool, move, i);
    for (uint32_t i = move->count; i-- > 0;) {
        struct kv_pages *from = kv_pool_shelf(pool, !move->to_host, move->shelves[i]);
        kv_pages_release(kv_pool_shelf(pool, move->to_host, move->shelves[i]), &move->to[i], 1, 0);
        if (move->sequence)
            kv_pages_release(from, &move->from[i], 1, 0);
        else
            kv_pages_end_saving(from, move->from[i]);
    }
    if (!move->sequence)
        return;
    move->sequence->moves -= !status;
    move->sequence->move_failure = status ? status : move->sequence->move_failure;
    kv_sequence_unmention_locked(move->sequence);
    kv_list_remove(&move->in_tier);
    free(move);
}

/* Returns whether the page is to be copied. If the host has the block already, that counts as a use of it. */
static bool lacks_copy(struct kv_pages *pages, uint32_t id, struct kv_pages *host)
{
    uint32_t twin = kv_index_find(host->index, kv_pages_key(pages, id));
    if (twin == KV_NO_PAGE)
        return kv_pages_available(host);
    kv_pages_claim(host, twin);
    kv_index_use(host->index, twin, use_across(pages, id, host));
    kv_pages_release(host, &twin, 1, 0);
    return false;
}

/* Pages become idle from a sequence's last to its first, and a move has them the other way round. */
static void gather_unsaved(kv_pool *pool, uint32_t shelf, struct kv_move *move)
{
    struct kv_pages *pages = kv_pool_shelf(pool, false, shelf);
    struct kv_pages *host = kv_pool_shelf(pool, true, shelf);
    move->count = 0;
    for (uint32_t id;
         move->count < pool->tier->most_saved && (id = kv_pages_begin_saving(pages)) != KV_NO_PAGE;) {
        if (!lacks_copy(pages, id, host)) {
            kv_pages_end_saving(pages, id);
            continue;
        }
        move->shelves[move->count] = shelf;
        move->from[move->count] = id;
        kv_pages_take(host, &move->to[move->count++], 1);
    }
    for (uint32_t i = 0; i < move->count / 2; i++) {
        KV_SWAP(move->from[i], move->from[move->count - 1 - i]);
        KV_SWAP(move->to[i], move->to[move->count - 1 - i]);
    }
}

/* Returns whether there was anything to copy. */
static bool save_some(kv_pool *pool)
{
    struct kv_move *move = pool->tier->saving;
    bool any = false;
    KV_EACH_SHELF (shelf, pool) {
        gather_unsaved(pool, shelf, move);
        any = any || move->count;
        if (move->count)
            end_move(pool, move, carry_out(pool, move));
    }
    return any;
}

static struct kv_move *oldest_move(const struct kv_host_tier *tier)
{
    return kv_list_is_empty(&tier->moves) ? NULL : KV_CONTAINER(tier->moves.next, struct kv_move, in_tier);
}

static void *run(void *argument)
{
    kv_pool *pool = argument;
    struct kv_host_tier *tier = pool->tier;
    pthread_mutex_lock(&pool->lock);
    while (!tier->is_stopping) {
        struct kv_move *move = oldest_move(tier);
        if (move && move->moment > pool->timeline.passed)
            kv_timeline_advance(pool);
        if (move && move->moment <= pool->timeline.passed)
            end_move(pool, move,
                     move->sequence->move_failure ? move->sequence->move_failure : carry_out(pool, move));
        else if (!save_some(pool))
            kv_cond_wait_until(&tier->has_work, &pool->lock, move ? kv_now() + STREAM_LOOK : KV_NEVER);
    }
    for (struct kv_move *move; (move = oldest_move(tier));)
        end_move(pool, move, KV_CANCELLED);
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

kv_status kv_mover_start(kv_pool *pool)
{
    struct kv_host_tier *tier = pool->tier;
    if (!tier)
        return KV_OK;
    uint64_t pages = 0;
    KV_EACH_SHELF (shelf, pool)
        pages += tier->shelves[shelf].total;
    tier->most_saved =
        (uint32_t)kv_min(MOST_PAGES_SAVED_AT_ONCE, 1 + pages * BYTES_SAVED_AT_ONCE / tier->memory.bytes);
    if (!(tier->saving = kv_move_allocate(tier->most_saved)))
        return kv_fail_memory();
    tier->saving->to_host = true;
    KV_TRY(kv_thread_start(&tier->mover, "kv-mover", run, pool));
    tier->has_mover = true;
    return KV_OK;
}

void kv_mover_stop(kv_pool *pool)
{
    struct kv_host_tier *tier = pool->tier;
    if (!tier)
        return;
    pthread_mutex_lock(&pool->lock);
    tier->is_stopping = true;
    pthread_cond_signal(&tier->has_work);
    pthread_mutex_unlock(&pool->lock);
    if (tier->has_mover)
        pthread_join(tier->mover, NULL);
    free(tier->saving);
}
