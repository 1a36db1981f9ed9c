/* The thread that copies pages between the tiers. Sequences' moves go first. Between them it saves
 * the cached pages that have become idle, so that evicting one later loses nothing and waits for nothing. */
#include "pool/host_tier.h"

#include <stdlib.h>

/* A move that comes up waits for no more than this. */
#define BYTES_SAVED_AT_ONCE (32 * KV_MIB)
#define MOST_PAGES_SAVED_AT_ONCE 1024

/* How often it looks at the engine's streams: for a move that waits, and for pages that are retiring. */
#define EAGER_LOOK (KV_MILLISECOND / 10)
#define CASUAL_LOOK (2 * KV_MILLISECOND)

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

/* The latest use of a page, as the other tier would have seen it. */
static struct kv_block_use use_across(const struct kv_pages *from, uint32_t id, const struct kv_pages *to)
{
    struct kv_block_use use = kv_index_last_use(from->index, id);
    const struct kv_block_key *parent = use.parent == KV_NO_BLOCK ? NULL : kv_pages_key(from, use.parent);
    use.parent = parent ? kv_index_find(to->index, parent) : KV_NO_BLOCK;
    return use;
}

/* A page that another sequence is still filling may become a cached block while it is being copied. So only
 * the blocks that were `settled` before are known to be whole in the copy. */
static void cache_copy(kv_pool *pool, const struct kv_move *move, uint32_t i, struct kv_cached_page settled)
{
    const struct kv_pages *from = kv_pool_shelf(pool, !move->to_host, move->shelves[i]);
    struct kv_pages *to = kv_pool_shelf(pool, move->to_host, move->shelves[i]);
    const struct kv_block_key *key = kv_pages_key(from, move->from[i]);
    if (!key || kv_index_find(to->index, key) != KV_NO_PAGE)
        return;
    struct kv_cached_page about = from->cached[move->from[i]];
    if (about.edition <= settled.edition && about.written_at <= settled.written_at)
        kv_pages_cache(to, move->to[i], key, use_across(from, move->from[i], to),
                       (struct kv_cached_page){about.edition, 0});
}

/* Lets go of the lock meanwhile. */
static kv_status carry_out(kv_pool *pool, const struct kv_move *move)
{
    struct kv_cached_page settled = {pool->next_edition, pool->timeline.passed};
    pthread_mutex_unlock(&pool->lock);
    kv_status status = kv_move_copy(pool, move);
    pthread_mutex_lock(&pool->lock);
    KV_TRY(status);
    pool->tier->pages_moved[move->to_host] += move->count;
    for (uint32_t i = 0; i < move->count; i++)
        cache_copy(pool, move, i, settled);
    return KV_OK;
}

static void end_move(kv_pool *pool, struct kv_move *move, kv_status status)
{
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
    if (!move->sequence->move_failure)
        move->sequence->move_failure = status;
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

static bool next_has_copy(const struct kv_pages *pages, const struct kv_pages *host)
{
    uint32_t id = kv_pages_next_unsaved(pages);
    const struct kv_block_key *key = id == KV_NO_PAGE ? NULL : kv_pages_key(pages, id);
    return key && kv_index_find(host->index, key) != KV_NO_PAGE;
}

/* Pages become idle from a sequence's last to its first, and a move has them the other way round. Eviction
 * relies on that order, so a page that needs no copy must not overtake those that are gathered. And
 * once these fill the tier, the rest must wait to evict them, or it would keep ends without beginnings. */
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
        if (!kv_pages_available(host) || next_has_copy(pages, host))
            break;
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

static bool is_futile(const struct kv_move *move)
{
    return move->sequence->move_failure || !move->sequence->references;
}

/* One that waits for a stream holds up no other. A sequence's own stay in order, since their moments do. */
static struct kv_move *next_move(kv_pool *pool)
{
    KV_EACH (node, &pool->tier->moves) {
        struct kv_move *move = KV_CONTAINER(node, struct kv_move, in_tier);
        if (move->moment <= pool->timeline.passed || is_futile(move))
            return move;
    }
    return NULL;
}

/* Nothing else may call on the pool for a while, and cached pages are saved only once they have retired. */
static int64_t time_to_next_look(kv_pool *pool)
{
    if (!kv_list_is_empty(&pool->tier->moves))
        return EAGER_LOOK;
    KV_EACH_SHELF (shelf, pool)
        if (kv_pool_shelf(pool, false, shelf)->has_cached_retiring)
            return CASUAL_LOOK;
    return 0;
}

static void work_or_wait(kv_pool *pool)
{
    if (time_to_next_look(pool))
        kv_timeline_advance(pool);
    struct kv_move *move = next_move(pool);
    if (move) {
        end_move(pool, move, is_futile(move) ? KV_CANCELLED : carry_out(pool, move));
    } else if (!save_some(pool)) {
        int64_t time = time_to_next_look(pool);
        kv_cond_wait_until(&pool->tier->has_work, &pool->lock, time ? kv_now() + time : KV_NEVER);
    }
}

static void *run(void *argument)
{
    kv_pool *pool = argument;
    struct kv_host_tier *tier = pool->tier;
    pthread_mutex_lock(&pool->lock);
    while (!tier->is_stopping)
        work_or_wait(pool);
    KV_EACH (node, &tier->moves)
        end_move(pool, KV_CONTAINER(node, struct kv_move, in_tier), KV_CANCELLED);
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
