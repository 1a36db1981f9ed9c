#include "pool/furnish.h"

#include "pool/host_tier.h"

/* An idle page that is shared is no longer there to be taken. */
static kv_status check_room(kv_pool *pool, const struct kv_furnishing *furnishing, uint32_t shelf,
                            uint32_t *copies)
{
    const struct kv_sequence *sequence = furnishing->sequence;
    const struct kv_pages *pages = kv_pool_shelf(pool, sequence->is_paused, shelf);
    uint64_t needed = 0;
    if (sequence->is_paused && kv_sequence_places(sequence, shelf) > pages->total)
        return kv_fail(KV_TOO_LARGE,
                       "'%s' has %u pages on rank %u, and the whole host tier %u; raise --host-size or "
                       "--host-tokens",
                       sequence->id, kv_sequence_places(sequence, shelf), pool->rank, pages->total);
    for (uint32_t place = 0; place < kv_sequence_places(sequence, shelf); place++) {
        struct kv_origin origin = furnishing->find(furnishing->context, shelf, place);
        needed += origin.shared == KV_NO_PAGE || kv_pages_is_idle(pages, origin.shared);
        *copies += origin.copied != KV_NO_PAGE;
    }
    return kv_pool_check_free(pool, pages, needed, sequence->id);
}

static void claim(struct kv_pages *pages, uint32_t id, struct kv_block_use use, struct kv_sequence *sequence)
{
    kv_pages_claim(pages, id);
    if (use.length)
        kv_index_use(pages->index, id, use);
    if (kv_pages_key(pages, id))
        sequence->written_at = kv_max(sequence->written_at, pages->cached[id].written_at);
}

/* Until its page is taken, a copy's target is its place. */
static void claim_origins(kv_pool *pool, struct kv_furnishing *furnishing, uint32_t shelf)
{
    struct kv_sequence *sequence = furnishing->sequence;
    struct kv_move *move = furnishing->move;
    struct kv_pages *pages = kv_pool_shelf(pool, sequence->is_paused, shelf);
    uint32_t parent = KV_NO_PAGE;
    for (uint32_t place = 0; place < kv_sequence_places(sequence, shelf); place++) {
        struct kv_origin origin = furnishing->find(furnishing->context, shelf, place);
        origin.use.parent = parent;
        *kv_sequence_page(sequence, shelf, place) = origin.shared;
        if (origin.shared != KV_NO_PAGE) {
            claim(pages, origin.shared, origin.use, sequence);
            furnishing->found += origin.shared != pages->total;
        } else if (origin.copied != KV_NO_PAGE && move) {
            /* The host tier counts the use when the block is saved again. */
            claim(kv_pool_shelf(pool, !sequence->is_paused, shelf), origin.copied, (struct kv_block_use){0},
                  sequence);
            furnishing->found++;
            move->shelves[move->count] = shelf;
            move->from[move->count] = origin.copied;
            move->to[move->count++] = place;
        }
        parent = origin.shared;
    }
}

static void take_the_rest(kv_pool *pool, struct kv_sequence *sequence, uint32_t shelf)
{
    struct kv_pages *pages = kv_pool_shelf(pool, sequence->is_paused, shelf);
    for (uint32_t place = 0; place < kv_sequence_places(sequence, shelf); place++)
        if (*kv_sequence_page(sequence, shelf, place) == KV_NO_PAGE)
            kv_pages_take(pages, kv_sequence_page(sequence, shelf, place), 1);
}

kv_status kv_furnish_locked(kv_pool *pool, struct kv_furnishing *furnishing)
{
    struct kv_sequence *sequence = furnishing->sequence;
    uint32_t copies = 0;
    KV_EACH_SHELF (shelf, pool)
        KV_TRY(check_room(pool, furnishing, shelf, &copies));
    struct kv_move *move = furnishing->move = copies ? kv_move_allocate(copies) : NULL;
    if (copies && !move)
        return kv_fail_memory();

    KV_EACH_SHELF (shelf, pool) {
        claim_origins(pool, furnishing, shelf);
        take_the_rest(pool, sequence, shelf);
    }
    for (uint32_t i = 0; move && i < move->count; i++) {
        move->to_host = sequence->is_paused;
        move->to[i] = *kv_sequence_page(sequence, move->shelves[i], move->to[i]);
        kv_pages_share(kv_pool_shelf(pool, move->to_host, move->shelves[i]), &move->to[i], 1);
    }
    return KV_OK;
}
