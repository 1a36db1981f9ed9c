/* Finds the longest prefix that is cached, and starts sequences from it: an engine's, which must be able to
 * go on from there, and a receiver's, which needs only what it will retain, since the rest is sent. */
#include "base/options.h"
#include "pool/furnish.h"
#include "pool/host_tier.h"
#include "pool/landlord.h"
#include "pool/reuse.h"

struct search {
    kv_pool *pool;
    const struct kv_transcript *transcript;
    const struct kv_shape *shape;
    bool is_engines;
    uint64_t tokens; /* that are still possible; a multiple of the grain */
    struct kv_sequence *sequence;
};

/* A receiver waits for no stream of the engine's. */
static struct kv_origin look_up(const struct search *search, uint32_t shelf, struct kv_block_key key)
{
    kv_pool *pool = search->pool;
    const struct kv_pages *pages = kv_pool_shelf(pool, false, shelf);
    struct kv_origin origin = {kv_index_find(pages->index, &key), KV_NO_PAGE, {0}};
    if (origin.shared != KV_NO_PAGE && !search->is_engines &&
        pages->cached[origin.shared].written_at > pool->timeline.passed)
        origin.shared = KV_NO_PAGE;
    if (origin.shared == KV_NO_PAGE && pool->tier)
        origin.copied = kv_index_find(kv_pool_shelf(pool, true, shelf)->index, &key);
    return origin;
}

static struct kv_origin look_up_block(const struct search *search, uint32_t group, uint32_t block)
{
    return look_up(search, group, kv_key_of_block(search->pool, search->transcript, block));
}

static struct kv_origin look_up_state(const struct search *search)
{
    return look_up(search, KV_STATE_SHELF, kv_key_of_state(search->transcript, search->tokens));
}

static bool is_found(struct kv_origin origin)
{
    return origin.shared != KV_NO_PAGE || origin.copied != KV_NO_PAGE;
}

/* The first block that the sequence will retain. */
static uint32_t first_block(const struct search *search, uint32_t group)
{
    uint64_t window = kv_group_layer(&search->pool->layout, group)->window;
    if (!search->is_engines)
        return kv_pool_whole_blocks(search->pool, search->shape->extent.first[group]);
    return window && search->tokens > window ? kv_pool_whole_blocks(search->pool, search->tokens - window)
                                             : 0;
}

static void end_before(struct search *search, uint32_t block)
{
    const kv_pool *pool = search->pool;
    uint64_t token = kv_deal_token(pool->share.deal, (uint64_t)block * pool->share.tokens_per_block);
    search->tokens = kv_min(search->tokens, token / pool->grain * pool->grain);
}

/* For a group whose first block does not depend on the length. */
static void match_forward(struct search *search, uint32_t group)
{
    uint32_t end = kv_pool_whole_blocks(search->pool, search->tokens);
    uint32_t block = first_block(search, group);
    while (block < end && is_found(look_up_block(search, group, block)))
        block++;
    end_before(search, block);
}

/* A gap rules out only the lengths whose windows reach it. */
static void match_window(struct search *search, uint32_t group)
{
    for (uint32_t block = kv_pool_whole_blocks(search->pool, search->tokens);
         block > first_block(search, group);)
        if (!is_found(look_up_block(search, group, --block))) {
            end_before(search, block);
            block = kv_pool_whole_blocks(search->pool, search->tokens);
        }
}

static bool slides_with_length(const struct search *search, uint32_t group)
{
    return search->is_engines && kv_group_layer(&search->pool->layout, group)->window;
}

static void match(struct search *search, uint64_t most_tokens)
{
    kv_pool *pool = search->pool;
    search->tokens = 0;
    if (!kv_shape_is_reusable(pool, search->shape))
        return;
    search->tokens = kv_min(most_tokens, search->shape->ids.count) / pool->grain * pool->grain;
    KV_EACH_GROUP (group, pool->paged_groups)
        if (pool->pages[group].index && !slides_with_length(search, group))
            match_forward(search, group);

    for (uint64_t tried = 0; search->is_engines && tried != search->tokens && search->tokens;) {
        while (pool->has_states && search->tokens && !is_found(look_up_state(search)))
            search->tokens -= pool->grain;
        tried = search->tokens;
        KV_EACH_GROUP (group, pool->paged_groups)
            if (pool->pages[group].index && slides_with_length(search, group))
                match_window(search, group);
    }
}

static struct kv_origin find_state(const struct search *search)
{
    const kv_pool *pool = search->pool;
    if (!search->is_engines)
        return KV_UNWRITTEN;
    if (!search->tokens)
        return (struct kv_origin){pool->states.total, KV_NO_PAGE, {0}};
    struct kv_origin origin = look_up_state(search);
    origin.use.depth = (uint32_t)(search->tokens / pool->grain - 1);
    origin.use.length = search->shape->ids.count / pool->grain;
    return origin;
}

static struct kv_origin find_origin(const void *context, uint32_t shelf, uint32_t place)
{
    const struct search *search = context;
    if (shelf == KV_STATE_SHELF)
        return find_state(search);
    uint32_t block = kv_blocks_at(search->sequence->lists[shelf].blocks, place);
    if (!search->pool->pages[shelf].index || block >= kv_pool_whole_blocks(search->pool, search->tokens))
        return KV_UNWRITTEN;
    struct kv_origin origin = look_up_block(search, shelf, block);
    origin.use.depth = block;
    origin.use.length = kv_pool_whole_blocks(search->pool, search->shape->ids.count);
    return origin;
}

/* Leaves the sequence unlisted and without pages if it fails. */
static kv_status list_with_prefix(struct search *search, struct kv_sequence *sequence, uint32_t *host_blocks)
{
    kv_pool *pool = search->pool;
    struct kv_furnishing furnishing = {sequence, find_origin, .context = search};
    search->sequence = sequence;
    sequence->checkpoint_count = kv_sequence_has_states(pool, sequence);
    if (sequence->checkpoint_count)
        sequence->checkpoints->tokens = (uint32_t)sequence->shape.extent.tokens;
    KV_TRY(kv_sequence_list_locked(pool, sequence));
    kv_status status = kv_furnish_locked(pool, &furnishing);
    if (status) {
        kv_sequence_unlist_locked(pool, sequence);
        return status;
    }

    *host_blocks = furnishing.move ? furnishing.move->count : 0;
    if (furnishing.move)
        kv_move_submit_locked(pool, furnishing.move, sequence);
    sequence->indexed_tokens = sequence->reused_tokens = (uint32_t)search->tokens;
    sequence->reused_blocks = furnishing.found;
    if (!search->is_engines && pool->has_states && search->tokens) /* its state is yet to come */
        sequence->indexed_tokens -= pool->grain;
    return KV_OK;
}

static kv_status reserve_for_receive(void *context)
{
    struct search *search = context;
    match(search, search->shape->extent.tokens);
    return list_with_prefix(search, search->sequence, &(uint32_t){0});
}

kv_status kv_sequence_reserve_reusing(kv_pool *pool, const char *id, const struct kv_shape *shape,
                                      struct kv_nonce origin, struct kv_deadline deadline,
                                      struct kv_sequence **sequence)
{
    struct kv_sequence *made;
    if (!kv_shape_is_reusable(pool, shape))
        return kv_sequence_reserve(pool, id, shape, origin, deadline, sequence);
    KV_TRY(kv_label_check("sequence id", id));
    KV_TRY(kv_sequence_allocate(pool, id, shape, &made));
    made->origin = origin;
    struct search search = {pool, made->transcript, &made->shape, .sequence = made};
    kv_status status = kv_pool_attempt(pool, reserve_for_receive, &search, deadline);
    if (status)
        kv_sequence_discard(pool, made);
    else
        *sequence = made;
    return status;
}

/* An engine's request. The hashing is done before the lock is taken. */
struct prompt {
    struct search search;
    struct kv_shape shape; /* without tokens */
    struct kv_transcript *transcript;
    uint64_t most_tokens;
    const char *id;
    uint64_t generation;
    void *stream;
    uint32_t host_blocks;
};

/* The transcript is to be released even after a failure. */
static kv_status read_prompt(kv_pool *pool, const kv_seq_options *options, uint64_t most_tokens,
                             struct prompt *prompt)
{
    kv_seq_options given;
    KV_READ_OPTIONS(given, options);
    if (given.encoder_tokens)
        return kv_fail(KV_INVALID, "a prefix has no encoder tokens; add them with kv_seq_extend");
    KV_TRY(kv_shape_init(&prompt->shape, &pool->layout, 0, options));
    struct kv_ids ids = prompt->shape.ids;
    prompt->shape.ids = (struct kv_ids){0};
    KV_TRY(kv_transcript_extend(&prompt->transcript, &prompt->shape, pool->grain, &ids));
    prompt->search = (struct search){pool, prompt->transcript, &prompt->shape, .is_engines = true};
    prompt->most_tokens = given.window ? kv_min(most_tokens, given.window) : most_tokens;
    prompt->generation = given.generation;
    return KV_OK;
}

static uint32_t count_host_blocks(const struct search *search)
{
    const kv_pool *pool = search->pool;
    if (!pool->tier || !search->tokens)
        return 0;
    uint32_t count = pool->has_states && look_up_state(search).copied != KV_NO_PAGE;
    uint32_t end = kv_pool_whole_blocks(pool, search->tokens);
    KV_EACH_GROUP (group, pool->paged_groups)
        for (uint32_t block = first_block(search, group); pool->pages[group].index && block < end; block++)
            count += look_up_block(search, group, block).copied != KV_NO_PAGE;
    return count;
}

static kv_status report(const struct prompt *prompt, kv_prefix *found)
{
    kv_prefix ours = {0, prompt->search.tokens, prompt->host_blocks};
    return kv_options_write(found, &ours, sizeof ours);
}

/* Without an id, it only looks. */
static kv_status ask_landlord(kv_pool *pool, struct prompt *prompt)
{
    kv_prefix found = {0};
    struct kv_claim_request request = {prompt->id, &prompt->shape, prompt->most_tokens, prompt->generation};
    pthread_mutex_lock(&pool->lock);
    KV_TRY(kv_pool_unlock(pool, pool->landlord->claim(pool, &request, &found)));
    prompt->search.tokens = found.tokens;
    prompt->host_blocks = (uint32_t)found.host_blocks;
    return KV_OK;
}

kv_status kv_prefix_match(kv_pool *pool, const kv_seq_options *options, uint64_t most_tokens,
                          kv_prefix *found)
{
    KV_REQUIRE(pool);
    KV_REQUIRE(found);
    struct prompt prompt = {0};
    kv_status status = read_prompt(pool, options, most_tokens, &prompt);
    if (!status && pool->landlord) {
        status = ask_landlord(pool, &prompt);
    } else if (!status) {
        pthread_mutex_lock(&pool->lock);
        match(&prompt.search, prompt.most_tokens);
        prompt.host_blocks = count_host_blocks(&prompt.search);
        pthread_mutex_unlock(&pool->lock);
    }
    kv_transcript_release(prompt.transcript);
    return status ? status : report(&prompt, found);
}

static kv_status claim_for_engine(void *context)
{
    struct prompt *prompt = context;
    kv_pool *pool = prompt->search.pool;
    struct kv_sequence *made;
    struct kv_shape shape = prompt->shape;
    shape.ids = (struct kv_ids){0};
    match(&prompt->search, prompt->most_tokens);
    KV_TRY(kv_extent_grow(&shape.extent, &pool->layout, prompt->search.tokens, 0));
    KV_TRY(kv_sequence_allocate(pool, prompt->id, &shape, &made));
    made->origin = (struct kv_nonce){{prompt->generation, 0}};
    made->by_engine = made->is_engines = true;
    kv_status status = list_with_prefix(&prompt->search, made, &prompt->host_blocks);
    if (status) {
        kv_sequence_discard(pool, made);
        return status;
    }

    KV_SWAP(made->transcript, prompt->transcript);
    made->shape.ids = prompt->shape.ids;
    made->used_until = made->written_at;
    if ((status = kv_timeline_follow_locked(pool, prompt->stream, made->written_at)))
        kv_sequence_unlist_locked(pool, made);
    kv_sequence_release_locked(pool, made);
    return status;
}

kv_status kv_prefix_claim_uncounted(kv_pool *pool, const char *id, const kv_seq_options *options,
                                    uint64_t most_tokens, kv_prefix *found, void *stream)
{
    KV_REQUIRE(pool);
    KV_REQUIRE(found);
    struct prompt prompt = {.id = id, .stream = stream};
    KV_TRY(kv_label_check("sequence id", id));
    KV_TRY(report(&prompt, found));
    kv_status status = read_prompt(pool, options, most_tokens, &prompt);
    if (!status)
        status = pool->landlord ? ask_landlord(pool, &prompt)
                                : kv_pool_attempt(pool, claim_for_engine, &prompt,
                                                  kv_deadline_in(KV_ENGINE_PATIENCE, -1));
    kv_transcript_release(prompt.transcript);
    return status ? status : report(&prompt, found);
}

static void count_locked(kv_pool *pool, const struct kv_shape *shape, uint64_t reused_tokens)
{
    pool->sought_tokens += pool->grain ? shape->ids.count : 0;
    pool->reused_tokens += reused_tokens;
}

void kv_pool_count_claim(kv_pool *pool, const char *id)
{
    struct kv_sequence *sequence;
    pthread_mutex_lock(&pool->lock);
    if (!kv_sequence_look_up_locked(pool, id, &sequence))
        count_locked(pool, &sequence->shape, sequence->reused_tokens);
    pthread_mutex_unlock(&pool->lock);
}

void kv_pool_count_receive(kv_pool *pool, const struct kv_shape *shape, uint64_t reused_tokens)
{
    pthread_mutex_lock(&pool->lock);
    count_locked(pool, shape, reused_tokens);
    pthread_mutex_unlock(&pool->lock);
}

kv_status kv_prefix_claim(kv_pool *pool, const char *id, const kv_seq_options *options, uint64_t most_tokens,
                          kv_prefix *found, void *stream)
{
    KV_TRY(kv_prefix_claim_uncounted(pool, id, options, most_tokens, found, stream));
    kv_pool_count_claim(pool, id);
    return KV_OK;
}
