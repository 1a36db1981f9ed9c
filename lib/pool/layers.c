/* The calls with which an engine writes a sequence, and waits for one, layer by layer. */
#include "pool/arrays.h"

#include <inttypes.h>

/* Only the engine opens and closes a sequence, and its calls on one do not overlap. */
static kv_status find_unwritten(kv_pool *pool, const char *id, bool may_be_streamed,
                                struct kv_sequence **sequence)
{
    KV_TRY(kv_sequence_find_for_engine(pool, id, sequence));
    if ((*sequence)->is_open || (may_be_streamed && (*sequence)->streamed_tokens))
        return KV_OK;
    bool published = (*sequence)->published;
    kv_sequence_release(pool, *sequence);
    return kv_never_ok(kv_fail(KV_EXISTS, "the sequence '%s' %s", id,
                               published ? "is published already" : "has no reserved tokens"));
}

static uint64_t end_of(const kv_pool *pool, const struct kv_sequence *sequence, uint32_t layer)
{
    const struct kv_layer *geometry = &pool->layout.layers[layer];
    return kv_extent_end(&sequence->shape.extent, geometry) +
           (kv_layer_is_self_attention(geometry) ? sequence->streamed_tokens : 0);
}

static kv_status check_length(const kv_pool *pool, const struct kv_sequence *sequence, uint32_t layer,
                              uint64_t tokens)
{
    if (tokens > end_of(pool, sequence, layer))
        return kv_fail(KV_INVALID, "that would be %" PRIu64 " tokens, and '%s' has %" PRIu64, tokens,
                       sequence->id, end_of(pool, sequence, layer));
    return KV_OK;
}

kv_status kv_seq_mark(kv_pool *pool, const char *id, uint32_t layer, uint64_t tokens, void *stream)
{
    struct kv_sequence *sequence;
    KV_TRY(kv_pool_find_layer(pool, layer, &layer));
    KV_TRY(find_unwritten(pool, id, true, &sequence));
    kv_status status = check_length(pool, sequence, layer, tokens);
    if (!status)
        status = kv_sequence_mark(pool, sequence, (struct kv_range){layer, layer + 1}, tokens, stream);
    kv_sequence_release(pool, sequence);
    return status;
}

static kv_status append(kv_pool *pool, struct kv_sequence *sequence, uint32_t layer,
                        const kv_layer_rows *rows, void *stream)
{
    struct kv_arrays arrays;
    uint64_t first = kv_progress_promised(sequence->written, layer);
    KV_TRY(kv_arrays_init(&arrays, pool, layer, first, rows));
    KV_TRY(check_length(pool, sequence, layer, kv_add(first, arrays.tokens)));
    KV_TRY(kv_arrays_copy(pool, sequence, &arrays, first, true, stream));
    return kv_sequence_mark(pool, sequence, (struct kv_range){layer, layer + 1}, first + arrays.tokens,
                            stream);
}

kv_status kv_seq_append(kv_pool *pool, const char *id, uint32_t layer, const kv_layer_rows *rows,
                        void *stream)
{
    struct kv_sequence *sequence;
    KV_TRY(kv_pool_find_layer(pool, layer, &layer));
    KV_TRY(find_unwritten(pool, id, false, &sequence));
    kv_status status = append(pool, sequence, layer, rows, stream);
    kv_sequence_release(pool, sequence);
    return status;
}

kv_status kv_seq_wait_layer(kv_pool *pool, const char *id, uint32_t layer, uint64_t tokens, double timeout)
{
    int64_t patience;
    struct kv_sequence *sequence;
    KV_TRY(kv_duration("timeout", timeout, 0, &patience));
    KV_TRY(kv_pool_find_layer(pool, layer, &layer));
    KV_TRY(find_unwritten(pool, id, false, &sequence));
    kv_status status = check_length(pool, sequence, layer, tokens);
    struct kv_goal goal = {layer, tokens ? tokens : end_of(pool, sequence, layer)};
    if (!status &&
        (status = kv_progress_await(sequence->arrived, &goal, 1, kv_deadline_in(patience, -1), NULL)))
        status = kv_context(status, "waiting for %s", kv_layer_text(&pool->layout, layer).text);
    kv_sequence_release(pool, sequence);
    return status;
}

/* No receive comes to a sequence that has been removed, and this wait would keep its pages. */
static kv_status await_inflow(kv_pool *pool, const struct kv_sequence *sequence, struct kv_deadline deadline,
                              kv_status *outcome)
{
    for (int64_t began = kv_now();;) {
        pthread_mutex_lock(&pool->lock);
        bool has_ended = sequence->inflow == KV_FLOWN;
        bool is_forsaken = sequence->inflow == KV_NO_INFLOW && !sequence->is_listed;
        pthread_mutex_unlock(&pool->lock);
        if (has_ended || is_forsaken) {
            *outcome = has_ended ? kv_progress_check(sequence->arrived)
                                 : kv_fail(KV_CANCELLED, "'%s' was removed before any receive", sequence->id);
            return KV_OK;
        }
        KV_TRY_IN(kv_deadline_check(deadline), "waiting for the receive into '%s'", sequence->id);
        kv_back_off(began, deadline);
    }
}

kv_status kv_seq_wait_receive(kv_pool *pool, const char *id, double timeout, kv_status *outcome)
{
    KV_REQUIRE(outcome);
    int64_t patience;
    struct kv_sequence *sequence;
    KV_TRY(kv_duration("timeout", timeout, 0, &patience));
    KV_TRY(find_unwritten(pool, id, false, &sequence));
    kv_status status = await_inflow(pool, sequence, kv_deadline_in(patience, -1), outcome);
    kv_sequence_release(pool, sequence);
    return status;
}

struct listing {
    kv_slot_run *runs;
    size_t capacity;
    size_t count;
    kv_slot_run last;
};

static void list_runs(struct listing *listing, const struct kv_table *table, struct kv_range slots,
                      uint64_t block)
{
    for (uint64_t slot = slots.first, length; slot < slots.end; slot += length) {
        uint64_t place = table->pages[kv_table_place(table, slot) / block] * block + slot % block;
        length = kv_min(block - slot % block, slots.end - slot);
        if (listing->count == 0 || place != listing->last.first + listing->last.count) {
            listing->last = (kv_slot_run){place, 0};
            listing->count++;
        }
        listing->last.count += length;
        if (listing->count <= listing->capacity)
            listing->runs[listing->count - 1] = listing->last;
    }
}

static void list_layer(struct listing *listing, const kv_pool *pool, const struct kv_sequence *sequence,
                       uint32_t layer, uint64_t first_token)
{
    uint32_t group = pool->layout.group_of[layer];
    struct kv_paging paging = kv_share_paging(&pool->share, &pool->layout.layers[layer]);
    struct kv_route route = kv_sequence_route(pool, sequence);
    struct kv_view view;
    route.scope.tokens.first = kv_min(first_token, KV_MAX_TOKENS);
    kv_sequence_view(pool, sequence, &view);
    struct kv_table table = kv_view_table(&view, &pool->layout, layer);
    struct kv_runs runs = kv_route_tokens(&route, group);
    for (int run = 0; run < KV_RUNS && kv_range_length(view.share.layers); run++)
        list_runs(listing, &table, kv_deal_slots(paging.deal, runs.of[run]), paging.block);
}

kv_status kv_seq_get_runs(kv_pool *pool, const char *id, uint32_t layer, uint64_t first_token,
                          kv_slot_run *runs, size_t capacity, size_t *count)
{
    KV_REQUIRE(count);
    struct kv_sequence *sequence;
    struct listing listing = {.runs = runs, runs ? capacity : 0};
    KV_TRY(kv_pool_find_layer(pool, layer, &layer));
    pthread_mutex_lock(&pool->lock);
    kv_status status = kv_sequence_look_up_locked(pool, id, &sequence);
    if (!status && !(status = kv_sequence_check_resident_locked(sequence)))
        list_layer(&listing, pool, sequence, layer, first_token);
    *count = listing.count;
    return kv_pool_unlock(pool, status);
}
