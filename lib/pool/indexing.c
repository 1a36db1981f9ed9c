/* Tells the prefix index of the blocks that sequences have written. */
#include "pool/host_tier.h"
#include "pool/landlord.h"
#include "pool/reuse.h"
#include "pool/tenant.h"

#include <inttypes.h>

#define FETCHED_AHEAD 8

/* A sequence's own window changes what its tokens see, and sinks do that for a layer's window. Behind an
 * encoder, the values depend on its input, for which only an extra key can stand. */
bool kv_shape_is_reusable(const kv_pool *pool, const struct kv_shape *shape)
{
    return pool->grain && shape->ids.count >= pool->grain && shape->dp_rank == pool->share.dp_rank &&
           !shape->extent.evicted && !(shape->extent.sinks && pool->has_windows) &&
           (!pool->has_encoder || shape->ids.key_count);
}

/* Under context parallelism, a grain may have several of a rank's blocks. */
struct kv_block_key kv_key_of_block(const kv_pool *pool, const struct kv_transcript *transcript,
                                    uint32_t block)
{
    uint64_t last_token = kv_deal_token(pool->share.deal, (block + 1ULL) * pool->share.tokens_per_block - 1);
    struct kv_block_key key =
        transcript->chain[pool->share.deal.hands == 1 ? block + 1 : last_token / pool->grain + 1];
    key.words[0] += block;
    return key;
}

struct kv_block_key kv_key_of_state(const struct kv_transcript *transcript, uint64_t tokens)
{
    return transcript->chain[tokens / transcript->grain];
}

static struct kv_cached_page new_edition(kv_pool *pool, const struct kv_sequence *sequence)
{
    return (struct kv_cached_page){++pool->next_edition, sequence->written_at};
}

/* A window's first block may lack the tokens before the window. */
static void index_blocks(kv_pool *pool, const struct kv_sequence *sequence, uint32_t group, uint64_t tokens)
{
    struct kv_pages *pages = &pool->pages[group];
    const struct kv_page_list *list = &sequence->lists[group];
    uint64_t first_slot = kv_deal_slot(pool->share.deal, sequence->shape.extent.first[group]);
    uint32_t first = (uint32_t)kv_max(kv_pool_whole_blocks(pool, sequence->indexed_tokens),
                                      kv_divide_up(first_slot, pool->share.tokens_per_block));
    uint32_t end = kv_pool_whole_blocks(pool, tokens);
    uint32_t length = kv_pool_whole_blocks(pool, sequence->shape.ids.count);
    uint32_t parent = KV_NO_BLOCK;
    if (first > 0 && first < end) {
        struct kv_block_key key = kv_key_of_block(pool, sequence->transcript, first - 1);
        parent = kv_index_find(pages->index, &key);
    }
    for (uint32_t block = first, fetched = first; block < end; block++) {
        for (; fetched < kv_min(end, block + (uint64_t)FETCHED_AHEAD); fetched++) {
            struct kv_block_key key = kv_key_of_block(pool, sequence->transcript, fetched);
            kv_index_prefetch(pages->index, &key);
        }
        uint32_t page = list->pages[kv_blocks_index(list->blocks, block)];
        struct kv_block_key key = kv_key_of_block(pool, sequence->transcript, block);
        struct kv_block_use use = {parent, block, length};
        parent = kv_pages_key(pages, page)
                     ? page
                     : kv_pages_cache(pages, page, &key, use, new_edition(pool, sequence));
    }
}

static void index_states(kv_pool *pool, const struct kv_sequence *sequence, uint64_t tokens)
{
    for (uint32_t i = 0; i < sequence->checkpoint_count; i++) {
        struct kv_checkpoint state = sequence->checkpoints[i];
        if (state.tokens <= sequence->indexed_tokens || state.tokens > tokens || state.tokens % pool->grain ||
            kv_pages_key(&pool->states, state.page))
            continue;
        struct kv_block_key key = kv_key_of_state(sequence->transcript, state.tokens);
        struct kv_block_use use = {KV_NO_BLOCK, state.tokens / pool->grain - 1,
                                   sequence->shape.ids.count / pool->grain};
        kv_pages_cache(&pool->states, state.page, &key, use, new_edition(pool, sequence));
    }
}

/* One that was removed during its step may have missed the emptying of the cache. */
void kv_sequence_index_more_locked(kv_pool *pool, struct kv_sequence *sequence)
{
    if (!sequence->is_listed || sequence->is_open || sequence->is_paused || sequence->moves ||
        !kv_shape_is_reusable(pool, &sequence->shape))
        return;
    uint64_t tokens =
        kv_min(sequence->shape.extent.tokens, sequence->shape.ids.count) / pool->grain * pool->grain;
    KV_EACH_GROUP (group, pool->paged_groups)
        if (pool->pages[group].index)
            index_blocks(pool, sequence, group, tokens);
    index_states(pool, sequence, tokens);
    sequence->indexed_tokens = (uint32_t)tokens;
}

void kv_sequence_drop_ids_locked(const kv_pool *pool, struct kv_sequence *sequence, uint64_t tokens)
{
    sequence->shape.ids = kv_ids_within(sequence->shape.ids, tokens);
    if (pool->grain && sequence->indexed_tokens != KV_NEVER_INDEXED)
        sequence->indexed_tokens =
            (uint32_t)kv_min(sequence->indexed_tokens, tokens / pool->grain * pool->grain);
}

static kv_status check_first_token(const struct kv_sequence *sequence, uint64_t first_token)
{
    const struct kv_shape *shape = &sequence->shape;
    if (first_token > shape->ids.count)
        return kv_fail(KV_INVALID, "the ids begin at token %" PRIu64 ", and '%s' knows only %u", first_token,
                       sequence->id, shape->ids.count);
    if (first_token < kv_min(shape->ids.count, shape->extent.tokens))
        return kv_fail(KV_INVALID, "'%s' has token %" PRIu64 " and its id already; pop it first",
                       sequence->id, first_token);
    return KV_OK;
}

static kv_status add_ids_locked(kv_pool *pool, const char *id, uint64_t first_token, const struct kv_ids *ids)
{
    struct kv_sequence *sequence;
    KV_TRY(kv_sequence_look_up_locked(pool, id, &sequence));
    if (sequence->user && sequence->user != KV_A_STEP)
        return kv_sequence_check_free_locked(pool, sequence, true);
    KV_TRY(check_first_token(sequence, first_token));
    struct kv_ids known = sequence->shape.ids;
    sequence->shape.ids = kv_ids_within(known, first_token);
    kv_status status = kv_transcript_extend(&sequence->transcript, &sequence->shape, pool->grain, ids);
    if (status)
        sequence->shape.ids = known;
    else if (!sequence->user) /* or else the step's end will */
        kv_sequence_index_locked(pool, sequence);
    return status;
}

kv_status kv_seq_add_token_ids(kv_pool *pool, const char *id, uint64_t first_token, const kv_token_ids *ids)
{
    KV_REQUIRE(pool);
    KV_REQUIRE(ids);
    struct kv_ids given;
    KV_TRY(kv_ids_read(&given, ids, first_token));
    pthread_mutex_lock(&pool->lock);
    return kv_pool_unlock(pool, add_ids_locked(pool, id, first_token, &given));
}

void kv_pool_forget_all_locked(kv_pool *pool)
{
    pool->forgettings++;
    kv_tenants_tell_locked(pool);
    KV_EACH (node, &pool->listed)
        KV_CONTAINER(node, struct kv_sequence, in_pool)->indexed_tokens = KV_NEVER_INDEXED;
    KV_EACH_SHELF (shelf, pool) {
        kv_pages_forget_all(kv_pool_shelf(pool, false, shelf));
        if (pool->tier)
            kv_pages_forget_all(kv_pool_shelf(pool, true, shelf));
    }
}

kv_status kv_prefix_forget_all(kv_pool *pool)
{
    KV_REQUIRE(pool);
    pthread_mutex_lock(&pool->lock);
    if (pool->landlord)
        return kv_pool_unlock(pool, pool->landlord->forget(pool));
    kv_pool_forget_all_locked(pool);
    return kv_pool_unlock(pool, KV_OK);
}
