/* Making, finding and freeing sequences. */
#include "pool/adopted.h"
#include "pool/landlord.h"
#include "pool/reuse.h"
#include "pool/tenant.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

static int compare_ids(const void *a, const void *b)
{
    return strcmp(a, b);
}

struct kv_sequence *kv_sequence_listed_as(kv_pool *pool, const char *id)
{
    void *const *node = tfind(id, &pool->by_id, compare_ids);
    return node ? *node : NULL;
}

static void free_parts(const kv_pool *pool, struct kv_sequence *sequence)
{
    for (uint32_t group = 0; group < pool->layout.group_count; group++)
        free(sequence->lists[group].pages);
    free(sequence->tree.nodes);
    kv_transcript_release(sequence->transcript);
    kv_progress_release(sequence->written);
    kv_progress_release(sequence->arrived);
}

void kv_sequence_discard(const kv_pool *pool, struct kv_sequence *sequence)
{
    free_parts(pool, sequence);
    free(sequence);
}

static kv_status refuse_length(const kv_pool *pool, const struct kv_extent *extent, uint32_t group)
{
    const struct kv_layer *layer = kv_group_layer(&pool->layout, group);
    if (layer->kind == KV_LAYER_CROSS)
        return kv_fail(KV_TOO_LARGE,
                       "%" PRIu64 " encoder tokens do not fit in a pool of %" PRIu64
                       "; start it with more --encoder-tokens",
                       extent->encoder_tokens, pool->room.encoder_tokens);
    return kv_fail(KV_TOO_LARGE,
                   "%" PRIu64 " tokens do not fit in a pool of %" PRIu64 "; start it with more --tokens%s",
                   extent->tokens, pool->room.tokens, layer->window ? " or --sequences" : "");
}

static kv_status allocate_lists(const kv_pool *pool, struct kv_sequence *sequence)
{
    KV_EACH_GROUP (group, kv_sequence_groups(pool, sequence)) {
        struct kv_page_list *list = &sequence->lists[group];
        list->blocks = kv_extent_blocks(&sequence->shape.extent, &pool->layout, &pool->share, group);
        list->capacity = kv_blocks_count(list->blocks);
        list->original = KV_NO_PAGE;
        if (list->capacity > pool->room.pages[group])
            return refuse_length(pool, &sequence->shape.extent, group);
        list->pages = malloc(kv_max(1, list->capacity) * sizeof *list->pages);
        if (!list->pages)
            return kv_fail_memory();
    }
    return KV_OK;
}

/* The lists and the checkpoints follow the struct in the same allocation. */
kv_status kv_sequence_allocate_bound(kv_pool *pool, const char *id, const struct kv_shape *shape,
                                     struct kv_binding *binding, struct kv_sequence **sequence)
{
    size_t list_bytes = pool->layout.group_count * sizeof(struct kv_page_list);
    size_t checkpoints = pool->has_states ? pool->room.history + 1 : 0;
    struct kv_sequence *made = malloc(sizeof *made + list_bytes + checkpoints * sizeof *made->checkpoints);
    if (!made)
        return kv_fail_memory();
    *made = (struct kv_sequence){.references = 1,
                                 .prompt_tokens = (uint32_t)shape->extent.tokens,
                                 .shape = *shape,
                                 .binding = binding};
    memset(made->lists, 0, list_bytes);
    kv_copy_text(made->id, sizeof made->id, id);
    kv_list_init(&made->in_pool);
    kv_list_init(&made->holds);
    made->checkpoints = (struct kv_checkpoint *)(void *)(made->lists + pool->layout.group_count);
    made->shape.ids = (struct kv_ids){0};

    kv_status status = allocate_lists(pool, made);
    if (!status)
        status = kv_transcript_extend(&made->transcript, &made->shape, pool->grain, &shape->ids);
    if (status)
        kv_sequence_discard(pool, made);
    else
        *sequence = made;
    return status;
}

kv_status kv_sequence_allocate(kv_pool *pool, const char *id, const struct kv_shape *shape,
                               struct kv_sequence **sequence)
{
    if (shape->dp_rank == pool->share.dp_rank)
        KV_TRY(kv_adopted_check_length(pool, shape->extent.tokens));
    return kv_sequence_allocate_bound(pool, id, shape, NULL, sequence);
}

static kv_status check_id_is_free(kv_pool *pool, const char *id)
{
    const struct kv_sequence *namesake = kv_sequence_listed_as(pool, id);
    if (namesake && (namesake->published || namesake->by_engine))
        return kv_fail(KV_EXISTS, "the sequence '%s' exists already; remove it, or choose another id", id);
    return namesake ? kv_fail(KV_BUSY, "another transfer is bringing in a sequence '%s'", id) : KV_OK;
}

static void enter(kv_pool *pool, struct kv_sequence *sequence)
{
    kv_list_append(&pool->listed, &sequence->in_pool);
    sequence->is_listed = true;
    sequence->references++;
    sequence->serial = pool->next_serial++;
}

kv_status kv_sequence_insert_locked(kv_pool *pool, struct kv_sequence *sequence)
{
    KV_TRY(check_id_is_free(pool, sequence->id));
    if (!tsearch(sequence, &pool->by_id, compare_ids))
        return kv_fail_memory();
    enter(pool, sequence);
    return KV_OK;
}

kv_status kv_sequence_list_locked(kv_pool *pool, struct kv_sequence *sequence)
{
    if (pool->landlord)
        KV_TRY(pool->landlord->check_id(pool, sequence->id));
    return kv_sequence_insert_locked(pool, sequence);
}

struct reserving {
    kv_pool *pool;
    struct kv_sequence *sequence;
};

static kv_status list_with_pages(void *context)
{
    kv_pool *pool = ((struct reserving *)context)->pool;
    struct kv_sequence *sequence = ((struct reserving *)context)->sequence;
    bool has_states = kv_sequence_has_states(pool, sequence);
    bool needs_state = has_states && (sequence->shape.extent.tokens || !sequence->by_engine);
    KV_TRY(check_id_is_free(pool, sequence->id));
    KV_TRY(kv_pool_check_free(pool, &pool->states, needs_state, sequence->id));
    KV_EACH_GROUP (group, kv_sequence_groups(pool, sequence))
        KV_TRY(kv_pool_check_free(pool, &pool->pages[group], sequence->lists[group].capacity, sequence->id));
    KV_TRY(kv_sequence_list_locked(pool, sequence));

    KV_EACH_GROUP (group, kv_sequence_groups(pool, sequence))
        kv_pages_take(&pool->pages[group], sequence->lists[group].pages, sequence->lists[group].capacity);
    uint32_t state = pool->states.total;
    if (needs_state)
        kv_pages_take(&pool->states, &state, 1);
    else if (has_states)
        kv_pages_share(&pool->states, &state, 1);
    if (has_states)
        kv_sequence_add_checkpoint_locked(pool, sequence, sequence->shape.extent.tokens, state);
    return KV_OK;
}

static kv_status reserve(kv_pool *pool, const char *id, const struct kv_shape *shape, struct kv_nonce origin,
                         bool by_engine, struct kv_deadline deadline, struct kv_sequence **sequence)
{
    struct kv_sequence *made;
    KV_TRY(kv_label_check("sequence id", id));
    KV_TRY(kv_sequence_allocate(pool, id, shape, &made));
    made->origin = origin;
    made->by_engine = by_engine;

    kv_status status = by_engine ? kv_sequence_open(pool, made, 0, 0, shape->extent.tokens == 0) : KV_OK;
    if (!status)
        status = kv_pool_attempt(pool, list_with_pages, &(struct reserving){pool, made}, deadline);
    if (status)
        kv_sequence_discard(pool, made);
    else
        *sequence = made;
    return status;
}

kv_status kv_sequence_reserve(kv_pool *pool, const char *id, const struct kv_shape *shape,
                              struct kv_nonce origin, struct kv_deadline deadline,
                              struct kv_sequence **sequence)
{
    return reserve(pool, id, shape, origin, false, deadline, sequence);
}

kv_status kv_sequence_reserve_for_engine(kv_pool *pool, const char *id, const struct kv_shape *shape,
                                         struct kv_nonce origin)
{
    struct kv_sequence *sequence;
    KV_TRY(reserve(pool, id, shape, origin, true, kv_deadline_in(KV_ENGINE_PATIENCE, -1), &sequence));
    kv_sequence_release(pool, sequence);
    return KV_OK;
}

kv_status kv_sequence_look_up_locked(kv_pool *pool, const char *id, struct kv_sequence **sequence)
{
    *sequence = NULL;
    if (pool->landlord && id)
        KV_TRY(pool->landlord->fetch(pool, id));
    *sequence = id ? kv_sequence_listed_as(pool, id) : NULL;
    if (*sequence && ((*sequence)->published || (*sequence)->by_engine))
        return KV_OK;
    return kv_never_ok(id ? kv_fail(KV_NOT_FOUND, "there is no sequence '%.300s'", id)
                          : kv_fail(KV_INVALID, "a sequence id is NULL"));
}

/* With `reserved`, finds that hidden sequence, and without it a published one. */
static kv_status find(kv_pool *pool, const char *id, const struct kv_nonce *reserved,
                      struct kv_sequence **sequence)
{
    pthread_mutex_lock(&pool->lock);
    struct kv_sequence *found = kv_sequence_listed_as(pool, id);
    bool wanted = found && (reserved ? !found->published && !found->by_engine &&
                                           kv_nonce_equal(found->origin, *reserved)
                                     : found->published);
    if (wanted)
        found->references++;
    pthread_mutex_unlock(&pool->lock);

    if (!wanted)
        return reserved ? kv_fail(KV_CANCELLED, "the pages for '%s' are no longer reserved", id)
                        : kv_fail(KV_NOT_FOUND, "there is no sequence '%s'", id);
    *sequence = found;
    return KV_OK;
}

kv_status kv_sequence_find(kv_pool *pool, const char *id, struct kv_sequence **sequence)
{
    return find(pool, id, NULL, sequence);
}

kv_status kv_sequence_find_for_engine(kv_pool *pool, const char *id, struct kv_sequence **sequence)
{
    KV_REQUIRE(pool);
    KV_REQUIRE(id);
    struct kv_sequence *found;
    pthread_mutex_lock(&pool->lock);
    kv_status status = kv_sequence_look_up_locked(pool, id, &found);
    if (!status) {
        found->references++;
        *sequence = found;
    }
    return kv_pool_unlock(pool, status);
}

kv_status kv_sequence_find_reserved(kv_pool *pool, const char *id, struct kv_nonce origin,
                                    struct kv_sequence **sequence)
{
    return find(pool, id, &origin, sequence);
}

kv_status kv_sequence_stand_for(kv_pool *pool, const char *id, const struct kv_shape *shape,
                                struct kv_sequence **sequence)
{
    return shape->dp_rank == pool->share.dp_rank ? kv_fail(KV_INVALID, "that sequence is this group's own")
                                                 : kv_sequence_allocate(pool, id, shape, sequence);
}

void kv_sequence_retain(kv_pool *pool, struct kv_sequence *sequence)
{
    pthread_mutex_lock(&pool->lock);
    sequence->references++;
    pthread_mutex_unlock(&pool->lock);
}

void kv_sequence_release_locked(kv_pool *pool, struct kv_sequence *sequence)
{
    if (!sequence || --sequence->references)
        return;
    KV_EACH_GROUP (group, kv_sequence_groups(pool, sequence))
        kv_page_list_narrow(&sequence->lists[group], kv_pool_shelf(pool, sequence->is_paused, group),
                            (struct kv_blocks){0}, sequence->used_until);
    for (uint32_t i = 0; i < sequence->checkpoint_count; i++)
        kv_pages_release(kv_pool_shelf(pool, sequence->is_paused, KV_STATE_SHELF),
                         &sequence->checkpoints[i].page, 1, sequence->used_until);
    for (uint32_t i = 0; pool->has_states && i < sequence->tree.count; i++)
        kv_pages_release(&pool->states, &sequence->tree.nodes[i].state, 1, sequence->used_until);
    kv_binding_release_locked(pool, sequence->binding);
    free_parts(pool, sequence);
    if (!sequence->mentions)
        free(sequence);
}

void kv_sequence_release(kv_pool *pool, struct kv_sequence *sequence)
{
    if (!sequence)
        return;
    pthread_mutex_lock(&pool->lock);
    kv_sequence_release_locked(pool, sequence);
    pthread_mutex_unlock(&pool->lock);
}

void kv_sequence_unmention_locked(struct kv_sequence *sequence)
{
    if (sequence && --sequence->mentions == 0 && sequence->references == 0)
        free(sequence);
}

void kv_sequence_publish(kv_pool *pool, struct kv_sequence *sequence)
{
    pthread_mutex_lock(&pool->lock);
    sequence->published = true;
    kv_sequence_index_locked(pool, sequence);
    pthread_mutex_unlock(&pool->lock);
}

static void leave(kv_pool *pool, struct kv_sequence *sequence)
{
    if (sequence->is_open) {
        kv_progress_fail(sequence->written,
                         kv_fail(KV_CANCELLED, "the engine has removed '%s'", sequence->id));
        kv_progress_fail(sequence->arrived, KV_CANCELLED);
    }
    kv_list_remove(&sequence->in_pool);
    sequence->is_listed = false;
    kv_holds_end_locked(pool, sequence);
    kv_sequence_release_locked(pool, sequence);
}

void kv_sequence_unlist_locked(kv_pool *pool, struct kv_sequence *sequence)
{
    if (!sequence->is_listed)
        return;
    tdelete(sequence, &pool->by_id, compare_ids);
    leave(pool, sequence);
}

void kv_sequence_replace_locked(kv_pool *pool, struct kv_sequence *old, struct kv_sequence *sequence)
{
    *(void **)tfind(old, &pool->by_id, compare_ids) = sequence;
    enter(pool, sequence);
    sequence->serial = old->serial;
    leave(pool, old);
}

void kv_sequence_unlist_latest(kv_pool *pool, const struct kv_sequence *sequence)
{
    pthread_mutex_lock(&pool->lock);
    struct kv_sequence *listed = kv_sequence_listed_as(pool, sequence->id);
    if (listed && listed->serial == sequence->serial)
        kv_sequence_unlist_locked(pool, listed);
    pthread_mutex_unlock(&pool->lock);
}

void kv_sequence_unlist(kv_pool *pool, struct kv_sequence *sequence)
{
    pthread_mutex_lock(&pool->lock);
    kv_sequence_unlist_locked(pool, sequence);
    pthread_mutex_unlock(&pool->lock);
}

void kv_pool_unlist_all(kv_pool *pool, bool hidden_too)
{
    pthread_mutex_lock(&pool->lock);
    KV_EACH (node, &pool->listed) {
        struct kv_sequence *sequence = KV_CONTAINER(node, struct kv_sequence, in_pool);
        if (sequence->published || hidden_too)
            kv_sequence_unlist_locked(pool, sequence);
    }
    pthread_mutex_unlock(&pool->lock);
}

uint64_t kv_sequence_bytes_written(kv_pool *pool, const char *id)
{
    pthread_mutex_lock(&pool->lock);
    const struct kv_sequence *found = kv_sequence_listed_as(pool, id);
    uint64_t bytes = found ? found->bytes_written : 0;
    pthread_mutex_unlock(&pool->lock);
    return bytes;
}
