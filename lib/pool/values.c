/* The calls that read and write values between steps. */
#include "pool/arrays.h"
#include "pool/reuse.h"
#include "pool/rewrite.h"

#include <inttypes.h>
#include <kv/sequence.h>

static kv_status check_retained(const kv_pool *pool, const struct kv_sequence *sequence, uint32_t layer,
                                struct kv_range tokens)
{
    struct kv_runs runs =
        kv_extent_retained(&sequence->shape.extent, &pool->layout, pool->layout.group_of[layer]);
    const struct kv_range *run = &runs.of[tokens.end > runs.of[KV_SINK_RUN].end ? KV_MAIN_RUN : KV_SINK_RUN];
    if (tokens.end > runs.of[KV_MAIN_RUN].end)
        return kv_fail(KV_INVALID, "that would be %" PRIu64 " tokens, and '%s' has %" PRIu64, tokens.end,
                       sequence->id, runs.of[KV_MAIN_RUN].end);
    if (tokens.first < run->first && kv_range_length(tokens))
        return kv_fail(KV_EXPIRED, "%s of '%s' has dropped the tokens from %" PRIu64 " to %" PRIu64,
                       kv_layer_text(&pool->layout, layer).text, sequence->id, runs.of[KV_SINK_RUN].end,
                       run->first);
    return KV_OK;
}

/* Reserved tokens have pages of their own, which only a streaming offer shares, and that is to see the
 * writes. */
static kv_status check_reserved(const kv_pool *pool, const struct kv_sequence *sequence, uint32_t layer,
                                uint64_t first_token)
{
    if (first_token < kv_progress_promised(sequence->written, layer))
        return kv_fail(
            KV_INVALID,
            "'%s' has reserved tokens, and until they are written nothing that is marked in %s can change",
            sequence->id, kv_layer_text(&pool->layout, layer).text);
    return KV_OK;
}

static kv_status write_rows(struct kv_rewrite *rewrite, uint32_t layer, uint64_t first_token,
                            const struct kv_arrays *arrays, void *stream)
{
    kv_pool *pool = rewrite->pool;
    struct kv_sequence *sequence = rewrite->sequence;
    struct kv_range tokens = {first_token, kv_add(first_token, arrays->tokens)};
    KV_TRY(check_retained(pool, sequence, layer, tokens));
    if (sequence->is_open) {
        KV_TRY(check_reserved(pool, sequence, layer, first_token));
        return kv_arrays_copy(pool, sequence, arrays, first_token, true, stream);
    }
    rewrite->first_edited = kv_layer_is_self_attention(&pool->layout.layers[layer])
                                ? first_token
                                : kv_max(sequence->shape.extent.tokens, 1) - 1;
    rewrite->writes_state = pool->layout.layers[layer].kind == KV_LAYER_STATE;
    rewrite->tokens[pool->layout.group_of[layer]] = tokens;
    KV_TRY(kv_rewrite_make_draft(rewrite, &sequence->shape.extent, stream));
    return kv_arrays_copy(pool, rewrite->draft, arrays, first_token, true, stream);
}

kv_status kv_seq_write(kv_pool *pool, const char *id, uint32_t layer, uint64_t first_token,
                       const kv_layer_rows *rows, void *stream)
{
    struct kv_rewrite rewrite = {.pool = pool};
    struct kv_arrays arrays;
    KV_TRY(kv_pool_find_layer(pool, layer, &layer));
    KV_TRY(kv_arrays_init(&arrays, pool, layer, kv_min(first_token, KV_MAX_TOKENS), rows));
    KV_TRY(kv_rewrite_begin(&rewrite, id, true));
    return kv_rewrite_end(&rewrite, write_rows(&rewrite, layer, first_token, &arrays, stream));
}

/* A client may cut the sequence short meanwhile, so this reads from a copy of its tables. */
kv_status kv_seq_read(kv_pool *pool, const char *id, uint32_t layer, uint64_t first_token,
                      const kv_layer_rows *rows, void *stream)
{
    struct kv_arrays arrays;
    struct kv_sequence *sequence;
    struct kv_sequence *copy = NULL;
    KV_TRY(kv_pool_find_layer(pool, layer, &layer));
    KV_TRY(kv_arrays_init(&arrays, pool, layer, kv_min(first_token, KV_MAX_TOKENS), rows));
    pthread_mutex_lock(&pool->lock);
    kv_status status = kv_sequence_look_up_locked(pool, id, &sequence);
    if (!status)
        status = kv_sequence_check_resident_locked(sequence);
    if (!status)
        status = check_retained(pool, sequence, layer,
                                (struct kv_range){first_token, kv_add(first_token, arrays.tokens)});
    KV_TRY(kv_pool_unlock(
        pool,
        status ? status : kv_sequence_derive_locked(pool, sequence, id, &sequence->shape.extent, &copy)));

    status = kv_arrays_copy(pool, copy, &arrays, first_token, false, stream);
    kv_sequence_release(pool, copy);
    return status;
}

kv_status kv_pool_set_initial_state(kv_pool *pool, uint32_t state, const void *values, void *stream)
{
    KV_REQUIRE(values);
    struct kv_arrays arrays;
    struct kv_sequence *holder = NULL;
    KV_TRY(kv_pool_find_state(pool, state, &state));
    if (pool->landlord)
        return kv_fail(KV_UNSUPPORTED, "only the process that holds a pool can set its initial state");
    kv_arrays_of_state(&arrays, pool, state, values);
    KV_TRY(kv_sequence_allocate(pool, "", &(struct kv_shape){.dp_rank = pool->share.dp_rank}, &holder));

    pthread_mutex_lock(&pool->lock);
    bool is_unused = kv_list_is_empty(&pool->listed) && pool->states.references[pool->states.total] == 1;
    if (is_unused)
        kv_pool_forget_all_locked(pool);
    kv_pages_share(&pool->states, &pool->states.total, 1);
    kv_sequence_add_checkpoint_locked(pool, holder, 0, pool->states.total);
    pthread_mutex_unlock(&pool->lock);
    kv_status status =
        is_unused ? kv_arrays_copy(pool, holder, &arrays, 0, true, stream)
                  : kv_fail(KV_BUSY, "the initial state can be set only while the pool has no sequences");
    kv_sequence_release(pool, holder);
    return status;
}
