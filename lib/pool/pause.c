/* Whole sequences on their way to the host tier and back. */
#include "pool/furnish.h"
#include "pool/host_tier.h"

#include <kv/sequence.h>
#include <string.h>

struct relocation {
    kv_pool *pool;
    struct kv_sequence *sequence;
    uint64_t moment;
};

/* An exact copy that the other tier has cached is as good as a new one, and may be shared with others. */
static struct kv_origin find_counterpart(const void *context, uint32_t shelf, uint32_t place)
{
    const struct relocation *relocation = context;
    const struct kv_sequence *sequence = relocation->sequence;
    const struct kv_pages *from = kv_pool_shelf(relocation->pool, sequence->is_paused, shelf);
    const struct kv_pages *to = kv_pool_shelf(relocation->pool, !sequence->is_paused, shelf);
    uint32_t page = *kv_sequence_page(sequence, shelf, place);
    if (page == from->total)
        return (struct kv_origin){to->total, KV_NO_PAGE, {0}};

    const struct kv_block_key *key = kv_pages_key(from, page);
    uint32_t twin = key ? kv_index_find(to->index, key) : KV_NO_PAGE;
    bool is_exact = twin != KV_NO_PAGE && to->cached[twin].edition == from->cached[page].edition;
    return is_exact ? (struct kv_origin){twin, KV_NO_PAGE, {0}} : (struct kv_origin){KV_NO_PAGE, page, {0}};
}

/* Gives the sequence pages in the other tier, to which its values will move after the moment. */
static kv_status relocate(void *context)
{
    const struct relocation *relocation = context;
    kv_pool *pool = relocation->pool;
    struct kv_sequence *sequence = relocation->sequence;
    struct kv_shape shape = {sequence->shape.extent, .dp_rank = sequence->shape.dp_rank};
    struct kv_furnishing furnishing = {.find = find_counterpart, relocation};
    KV_TRY(kv_sequence_allocate(pool, sequence->id, &shape, &furnishing.sequence));
    struct kv_sequence *draft = furnishing.sequence;
    draft->is_paused = !sequence->is_paused;
    draft->checkpoint_count = sequence->checkpoint_count;
    memcpy(draft->checkpoints, sequence->checkpoints, draft->checkpoint_count * sizeof *draft->checkpoints);
    kv_status status = kv_furnish_locked(pool, &furnishing);
    if (status) {
        kv_sequence_discard(pool, draft);
        return status;
    }

    kv_sequence_swap_pages(pool, sequence, draft);
    draft->used_until = kv_max(sequence->used_until, relocation->moment);
    if (furnishing.move) {
        sequence->written_at = kv_max(sequence->written_at, relocation->moment);
        furnishing.move->moment = sequence->written_at;
        kv_move_submit_locked(pool, furnishing.move, sequence);
    }
    kv_sequence_release_locked(pool, draft);
    return KV_OK;
}

kv_status kv_sequence_await_moves(kv_pool *pool, const struct kv_sequence *sequence,
                                  struct kv_deadline deadline)
{
    for (int64_t began = kv_now();;) {
        pthread_mutex_lock(&pool->lock);
        uint32_t moves = sequence->moves;
        KV_TRY(kv_pool_unlock(pool,
                              sequence->move_failure ? kv_sequence_check_resident_locked(sequence) : KV_OK));
        if (!moves)
            return KV_OK;
        KV_TRY_IN(kv_back_off(began, deadline), "waiting for '%s' to move between the tiers", sequence->id);
    }
}

kv_status kv_sequence_move_across(kv_pool *pool, struct kv_sequence *sequence, struct kv_deadline deadline)
{
    KV_TRY(kv_pool_attempt(pool, relocate, &(struct relocation){pool, sequence, 0}, deadline));
    return kv_sequence_await_moves(pool, sequence, deadline);
}

kv_status kv_pool_check_has_tier(const kv_pool *pool)
{
    return pool->tier ? KV_OK
                      : kv_fail(KV_DISABLED,
                                "the pool has no host tier; start it with --host-size or --host-tokens");
}

struct request {
    kv_pool *pool;
    const char *id;
    bool pauses;
    uint64_t moment;
};

static kv_status grant(void *context)
{
    const struct request *request = context;
    struct kv_sequence *sequence;
    KV_TRY(kv_sequence_look_up_locked(request->pool, request->id, &sequence));
    if (sequence->is_paused == request->pauses && !sequence->move_failure)
        return KV_OK;
    if (request->pauses || sequence->user || sequence->move_failure)
        KV_TRY(kv_sequence_check_free_locked(request->pool, sequence, false));
    KV_TRY(relocate(&(struct relocation){request->pool, sequence, request->moment}));
    sequence->is_engines = true;
    return KV_OK;
}

kv_status kv_seq_pause(kv_pool *pool, const char *id, void *stream)
{
    KV_REQUIRE(pool);
    struct request request = {pool, id, true, 0};
    KV_TRY(kv_pool_check_has_tier(pool));
    KV_TRY(kv_timeline_note(pool, stream, &request.moment));
    return kv_pool_attempt(pool, grant, &request, kv_deadline_in(KV_ENGINE_PATIENCE, -1));
}

kv_status kv_seq_resume(kv_pool *pool, const char *id)
{
    KV_REQUIRE(pool);
    KV_TRY(kv_pool_check_has_tier(pool));
    return kv_pool_attempt(pool, grant, &(struct request){pool, id, false, 0},
                           kv_deadline_in(KV_ENGINE_PATIENCE, -1));
}

kv_status kv_seq_wait(kv_pool *pool, const char *id, double timeout)
{
    int64_t patience;
    struct kv_sequence *sequence;
    KV_TRY(kv_duration("timeout", timeout, 0, &patience));
    KV_TRY(kv_sequence_find_for_engine(pool, id, &sequence));
    kv_status status = kv_sequence_await_moves(pool, sequence, kv_deadline_in(patience, -1));
    kv_sequence_release(pool, sequence);
    return status;
}
