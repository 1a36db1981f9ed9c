#include "pool/rewrite.h"

#include "device/batch.h"
#include "plan/planner.h"
#include "pool/reuse.h"

static struct kv_range blocks_written(const struct kv_rewrite *rewrite, uint32_t group)
{
    struct kv_range slots = kv_deal_slots(rewrite->pool->share.deal, rewrite->tokens[group]);
    uint32_t block = rewrite->pool->share.tokens_per_block;
    return kv_range_length(slots) ? (struct kv_range){slots.first / block, kv_divide_up(slots.end, block)}
                                  : (struct kv_range){0, 0};
}

/* Lists the pages that the draft can share, and KV_NO_PAGE for the others, which it counts. */
static uint64_t choose_pages(const struct kv_rewrite *rewrite, uint32_t group)
{
    const struct kv_page_list *old = &rewrite->sequence->lists[group];
    struct kv_page_list *list = &rewrite->draft->lists[group];
    struct kv_range written = blocks_written(rewrite, group);
    uint64_t fresh = 0;
    for (uint32_t i = 0; i < list->capacity; i++) {
        uint32_t block = kv_blocks_at(list->blocks, i);
        uint32_t page =
            kv_blocks_have(old->blocks, block) ? old->pages[kv_blocks_index(old->blocks, block)] : KV_NO_PAGE;
        bool must_copy = page != KV_NO_PAGE && block >= written.first && block < written.end &&
                         kv_page_is_shared(&rewrite->pool->pages[group], page);
        list->pages[i] = must_copy ? KV_NO_PAGE : page;
        fresh += list->pages[i] == KV_NO_PAGE;
    }
    return fresh;
}

static bool needs_state(const struct kv_rewrite *rewrite)
{
    const struct kv_sequence *sequence = rewrite->sequence;
    if (!rewrite->writes_state || !sequence->checkpoint_count)
        return false;
    return rewrite->draft->shape.extent.tokens > sequence->shape.extent.tokens ||
           kv_page_is_shared(&rewrite->pool->states,
                             sequence->checkpoints[sequence->checkpoint_count - 1].page);
}

static void give_states(struct kv_rewrite *rewrite, bool fresh)
{
    const struct kv_sequence *sequence = rewrite->sequence;
    uint64_t tokens = rewrite->draft->shape.extent.tokens;
    uint32_t page;
    for (uint32_t i = 0;
         i < sequence->checkpoint_count && !(fresh && sequence->checkpoints[i].tokens == tokens); i++) {
        kv_pages_share(&rewrite->pool->states, &sequence->checkpoints[i].page, 1);
        kv_sequence_add_checkpoint_locked(rewrite->pool, rewrite->draft, sequence->checkpoints[i].tokens,
                                          sequence->checkpoints[i].page);
    }
    if (!fresh && rewrite->writes_state && sequence->checkpoint_count)
        kv_pages_forget(&rewrite->pool->states, sequence->checkpoints[sequence->checkpoint_count - 1].page);
    if (!fresh)
        return;
    kv_pages_take(&rewrite->pool->states, &page, 1);
    kv_sequence_add_checkpoint_locked(rewrite->pool, rewrite->draft, tokens, page);
}

static void give_blocks(const struct kv_rewrite *rewrite, uint32_t group)
{
    struct kv_pages *pages = &rewrite->pool->pages[group];
    struct kv_page_list *list = &rewrite->draft->lists[group];
    struct kv_range written = blocks_written(rewrite, group);
    for (uint32_t i = 0; i < list->capacity; i++) {
        uint32_t block = kv_blocks_at(list->blocks, i);
        if (list->pages[i] == KV_NO_PAGE) {
            kv_pages_take(pages, &list->pages[i], 1);
            continue;
        }
        kv_pages_share(pages, &list->pages[i], 1);
        if (block >= written.first && block < written.end)
            kv_pages_forget(pages, list->pages[i]);
    }
}

static kv_status give_pages(void *context)
{
    struct kv_rewrite *rewrite = context;
    kv_pool *pool = rewrite->pool;
    struct kv_sequence *draft = rewrite->draft;
    bool fresh_state = needs_state(rewrite);
    KV_TRY(kv_pool_check_free(pool, &pool->states, fresh_state, draft->id));
    KV_EACH_GROUP (group, kv_sequence_groups(pool, draft))
        KV_TRY(kv_pool_check_free(pool, &pool->pages[group], choose_pages(rewrite, group), draft->id));

    KV_EACH_GROUP (group, kv_sequence_groups(pool, draft))
        give_blocks(rewrite, group);
    give_states(rewrite, fresh_state);
    rewrite->has_pages = true;
    return KV_OK;
}

/* Calls `copy` for each stretch of tokens that the draft has in another page than the sequence. */
typedef kv_status copier(struct kv_rewrite *rewrite, uint32_t group, struct kv_range tokens, void *context);

static kv_status for_each_copy(struct kv_rewrite *rewrite, copier *copy, void *context)
{
    const kv_pool *pool = rewrite->pool;
    struct kv_view views[2];
    kv_sequence_view(pool, rewrite->sequence, &views[0]);
    kv_sequence_view(pool, rewrite->draft, &views[1]);
    uint64_t size = pool->share.tokens_per_block;
    for (uint32_t group = 0; group < pool->layout.group_count && kv_range_length(views[0].share.layers);
         group++) {
        const struct kv_page_list *old = &rewrite->sequence->lists[group];
        const struct kv_page_list *list = &rewrite->draft->lists[group];
        struct kv_range written = blocks_written(rewrite, group);
        bool is_state = pool->has_states && kv_group_layer(&pool->layout, group)->rows;
        if (is_state && *views[0].tables[group].pages != *views[1].tables[group].pages &&
            rewrite->draft->shape.extent.tokens == rewrite->sequence->shape.extent.tokens)
            KV_TRY(copy(rewrite, group, (struct kv_range){0, KV_MAX_TOKENS}, context));
        for (uint32_t i = 0; !is_state && i < list->capacity; i++) {
            uint32_t block = kv_blocks_at(list->blocks, i);
            if (block >= written.first && kv_blocks_have(old->blocks, block) &&
                old->pages[kv_blocks_index(old->blocks, block)] != list->pages[i])
                KV_TRY(copy(rewrite, group,
                            (struct kv_range){kv_deal_token(pool->share.deal, block * size),
                                              kv_deal_token(pool->share.deal, (block + 1) * size)},
                            context));
        }
    }
    return KV_OK;
}

static kv_status note_copy(struct kv_rewrite *rewrite, uint32_t group, struct kv_range tokens, void *any)
{
    (void)rewrite, (void)group, (void)tokens;
    *(bool *)any = true;
    return KV_OK;
}

static kv_status plan_copy(struct kv_rewrite *rewrite, uint32_t group, struct kv_range tokens, void *batch)
{
    struct kv_route route = kv_sequence_route(rewrite->pool, rewrite->sequence);
    struct kv_view views[2];
    route.scope.tokens = tokens;
    kv_sequence_view(rewrite->pool, rewrite->sequence, &views[0]);
    kv_sequence_view(rewrite->pool, rewrite->draft, &views[1]);
    return kv_plan_group(&route, group, &views[0], &views[1], &((struct kv_batch *)batch)->sink);
}

kv_status kv_rewrite_make_draft(struct kv_rewrite *rewrite, const struct kv_extent *extent, void *stream)
{
    kv_pool *pool = rewrite->pool;
    struct kv_deadline deadline = kv_deadline_in(KV_ENGINE_PATIENCE, -1);
    struct kv_shape shape = {*extent, .dp_rank = rewrite->sequence->shape.dp_rank};
    bool copies = false;
    KV_TRY(kv_sequence_allocate(pool, rewrite->sequence->id, &shape, &rewrite->draft));
    KV_TRY(kv_pool_attempt(pool, give_pages, rewrite, deadline));
    for_each_copy(rewrite, note_copy, &copies);
    if (!copies)
        return KV_OK;

    KV_TRY(kv_stream_await(pool, stream));
    struct kv_batch batch;
    kv_status status =
        kv_batch_open(&batch, &pool->device, KV_PARALLEL, kv_deadline_in(KV_ENGINE_PATIENCE, -1));
    return kv_batch_close(&batch, status ? status : for_each_copy(rewrite, plan_copy, &batch));
}

/* Leaves the sequence's old pages to the draft. */
static void adopt_draft(const struct kv_rewrite *rewrite)
{
    struct kv_sequence *sequence = rewrite->sequence;
    struct kv_sequence *draft = rewrite->draft;
    kv_sequence_swap_pages(rewrite->pool, sequence, draft);
    draft->used_until = sequence->used_until;
    sequence->is_engines = true;
    if (!draft->is_open) {
        kv_sequence_drop_ids_locked(rewrite->pool, sequence, rewrite->first_edited);
        return;
    }

    KV_SWAP(sequence->written, draft->written);
    KV_SWAP(sequence->arrived, draft->arrived);
    sequence->shape.extent = draft->shape.extent;
    sequence->prompt_tokens = draft->prompt_tokens;
    sequence->inflow = KV_NO_INFLOW;
    sequence->is_open = sequence->by_engine = true;
    sequence->published = false;
    sequence->revision++;
}

kv_status kv_rewrite_begin(struct kv_rewrite *rewrite, const char *id, bool may_be_open)
{
    kv_pool *pool = rewrite->pool;
    struct kv_sequence *sequence;
    pthread_mutex_lock(&pool->lock);
    kv_status status = kv_sequence_look_up_locked(pool, id, &sequence);
    if (!status && (status = kv_sequence_check_free_locked(pool, sequence, false)) == KV_INVALID &&
        may_be_open && sequence->is_open)
        status = KV_OK;
    if (!status) {
        sequence->user = KV_A_WRITE;
        sequence->references++;
        rewrite->sequence = sequence;
    }
    return kv_pool_unlock(pool, status);
}

kv_status kv_rewrite_end(struct kv_rewrite *rewrite, kv_status status)
{
    kv_pool *pool = rewrite->pool;
    pthread_mutex_lock(&pool->lock);
    if (!status && rewrite->has_pages)
        adopt_draft(rewrite);
    if (rewrite->has_pages)
        kv_sequence_release_locked(pool, rewrite->draft);
    else if (rewrite->draft)
        kv_sequence_discard(pool, rewrite->draft);
    rewrite->sequence->user = KV_NO_USER;
    kv_sequence_release_locked(pool, rewrite->sequence);
    return kv_pool_unlock(pool, status);
}
