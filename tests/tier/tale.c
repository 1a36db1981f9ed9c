#include "tier/tale.h"

#include "pool/pool.h"

#define SCRATCH_BYTES (2 * KV_MIB)
#define PATIENCE 20

struct tale tale_of(const char *id, uint64_t theme)
{
    struct tale tale = {0};
    kv_copy_text(tale.id, sizeof tale.id, id);
    tale_turn(&tale, 0, theme);
    return tale;
}

void tale_turn(struct tale *tale, uint32_t first_token, uint64_t theme)
{
    for (uint32_t token = first_token; token < TALE_TOKENS; token++)
        tale->ids[token] = (int32_t)(scramble(theme * TALE_TOKENS + token + 1) % INT32_MAX);
}

static bool find_plane(const struct teller *teller, uint32_t cache, kv_role role, kv_plane_info *plane)
{
    plane->size = sizeof *plane;
    return kv_pool_get_plane(teller->pool, cache, role, plane) == KV_OK;
}

void teller_open(struct teller *teller, kv_pool *pool, void *stream)
{
    kv_step_options limits = {sizeof limits, .requests = 1, .tokens = TALE_TOKENS};
    *teller = (struct teller){pool, stream, .scratch = borrow_memory(pool, SCRATCH_BYTES)};
    assert_ok(kv_step_create(pool, &limits, &teller->step));
    for (uint32_t layer = 0; layer < pool->layout.depth; layer++) {
        const uint32_t names[] = {layer, KV_CROSS(layer), KV_STATE(layer, 0), KV_STATE(layer, 1)};
        for (size_t i = 0; i < COUNT(names); i++)
            if (find_plane(teller, names[i], KV_KEY, &(kv_plane_info){0}))
                teller->caches[teller->cache_count++] = names[i];
    }
    assert_in_range(teller->cache_count, 1, COUNT(teller->caches));
}

void teller_close(struct teller *teller)
{
    kv_stream_await(teller->pool, teller->stream);
    kv_step_destroy(teller->step);
    return_memory(teller->pool, teller->scratch);
}

static bool is_state(uint32_t cache)
{
    return cache >= KV_STATE(0, 0);
}

static bool is_cross(uint32_t cache)
{
    return cache >= KV_CROSS(0) && !is_state(cache);
}

static uint64_t word_at(const struct tale *tale, uint32_t cache, uint64_t position)
{
    uint64_t known = is_state(cache) ? tale->tokens : is_cross(cache) ? 0 : position + 1;
    uint64_t word = scramble(tale->weights + 1) + scramble((uint64_t)cache << 32 | position);
    for (uint64_t token = 0; token < known; token++)
        word = word * 0x9E3779B97F4A7C15U + (uint64_t)tale->ids[token];
    return word;
}

/* The right bytes for some positions of a cache, as [role][head][position], and a place for them. */
struct slab {
    char *bytes;
    size_t size;
    char *place;
    kv_array arrays[KV_ROLES];
    kv_layer_rows rows;
};

static void add_row(struct slab *slab, uint64_t word, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += sizeof word) {
        word = scramble(word + 1);
        memcpy(slab->bytes + slab->size + at, &word, kv_min(sizeof word, bytes - at));
    }
    slab->size += bytes;
}

/* A pass takes the rows of all tokens, and the other calls only those that are dealt to the rank. */
static void make_slab(struct slab *slab, struct teller *teller, const struct tale *tale, uint32_t cache,
                      struct kv_range positions, bool only_own)
{
    if (teller->used > SCRATCH_BYTES / 2) {
        kv_stream_await(teller->pool, teller->stream);
        teller->used = 0;
    }
    *slab = (struct slab){malloc(SCRATCH_BYTES / 2), .place = teller->scratch + teller->used};
    slab->rows = (kv_layer_rows){sizeof slab->rows, kv_range_length(positions), slab->arrays, KV_ROLES, 0};
    for (kv_role role = 0; role < KV_ROLES; role++) {
        kv_plane_info plane;
        if (!find_plane(teller, cache, role, &plane) || !plane.heads)
            continue;
        size_t start = slab->size;
        size_t row = (size_t)plane.dim * kv_dtype_bytes(plane.dtype);
        for (uint64_t head = 0; head < plane.heads; head++)
            for (uint64_t at = positions.first; at < positions.end; at++)
                if (!only_own || is_state(cache) || kv_deal_has(teller->pool->share.deal, at))
                    add_row(slab, word_at(tale, cache, at) + scramble(head * KV_ROLES + role), row);
        slab->arrays[role] =
            (kv_array){slab->place + start, (int64_t)((slab->size - start) / plane.heads), (int64_t)row};
    }
    teller->used += kv_round_up(slab->size, 256);
}

static void upload(const struct teller *teller, struct slab *slab)
{
    if (slab->size)
        write_memory(teller->pool, slab->place, slab->bytes, slab->size);
    free(slab->bytes);
}

static struct kv_range rows_of_state(const struct teller *teller, uint32_t cache)
{
    kv_plane_info plane;
    find_plane(teller, cache, KV_KEY, &plane);
    return (struct kv_range){0, plane.page_tokens};
}

/* Without a key that stands for its encoder's input, a sequence behind one is not cached. */
kv_status tale_claim(struct teller *teller, struct tale *tale, uint32_t tokens, kv_prefix *found)
{
    kv_extra_key input = {0};
    kv_token_ids ids = {sizeof ids, tale->ids, tokens, &input, teller->pool->has_encoder};
    kv_seq_options options = {sizeof options, .token_ids = &ids};
    found->size = sizeof *found;
    KV_TRY(kv_prefix_claim(teller->pool, tale->id, &options, tokens, found, teller->stream));
    tale->tokens = (uint32_t)found->tokens;
    return KV_OK;
}

kv_status tale_open(struct teller *teller, const struct tale *tale)
{
    KV_TRY(kv_seq_wait(teller->pool, tale->id, PATIENCE));
    if (teller->pool->has_encoder)
        KV_TRY(kv_seq_extend(teller->pool, tale->id, 0, TALE_ENCODER_TOKENS, teller->stream));
    for (const uint32_t *cache = teller->caches; cache < teller->caches + teller->cache_count; cache++) {
        struct slab slab;
        if (!is_cross(*cache))
            continue;
        make_slab(&slab, teller, tale, *cache, (struct kv_range){0, TALE_ENCODER_TOKENS}, true);
        upload(teller, &slab);
        KV_TRY(kv_seq_append(teller->pool, tale->id, *cache, &slab.rows, teller->stream));
    }
    return kv_seq_publish(teller->pool, tale->id, teller->stream);
}

kv_status tale_begin_pass(struct teller *teller, const struct tale *tale, uint32_t tokens)
{
    const char *id = tale->id;
    return kv_step_begin(teller->step, &(kv_step_plan){.size = sizeof(kv_step_plan), 1, &id, &tokens},
                         teller->stream);
}

static kv_status tell_ids(const struct teller *teller, const struct tale *tale)
{
    kv_seq_info info = {.size = sizeof info};
    KV_TRY(kv_seq_get_info(teller->pool, tale->id, &info));
    if (info.token_ids >= tale->tokens)
        return KV_OK;
    kv_extra_key input = {0};
    kv_token_ids ids = {sizeof ids, tale->ids + info.token_ids, tale->tokens - info.token_ids, &input,
                        teller->pool->has_encoder && !info.token_ids};
    return kv_seq_add_token_ids(teller->pool, tale->id, info.token_ids, &ids);
}

kv_status tale_end_pass(struct teller *teller, struct tale *tale, uint32_t tokens)
{
    struct kv_range added = {tale->tokens, tale->tokens + tokens};
    tale->tokens += tokens;
    for (const uint32_t *cache = teller->caches; cache < teller->caches + teller->cache_count; cache++) {
        struct slab slab;
        if (is_cross(*cache))
            continue;
        make_slab(&slab, teller, tale, *cache, is_state(*cache) ? rows_of_state(teller, *cache) : added,
                  false);
        upload(teller, &slab);
        KV_TRY(is_state(*cache) ? kv_step_set_state(teller->step, *cache, slab.place, 0, teller->stream)
                                : kv_step_append(teller->step, *cache, &slab.rows, teller->stream));
    }
    KV_TRY(tell_ids(teller, tale));
    return kv_step_end(teller->step, teller->stream);
}

kv_status tale_grow(struct teller *teller, struct tale *tale, uint32_t tokens)
{
    KV_TRY(tale_begin_pass(teller, tale, tokens));
    return tale_end_pass(teller, tale, tokens);
}

static kv_status check_cache(struct teller *teller, const struct tale *tale, uint32_t cache)
{
    kv_pages_info retained = {.size = sizeof retained};
    if (!is_state(cache))
        KV_TRY(kv_seq_get_pages(teller->pool, tale->id, cache, NULL, 0, &retained));
    struct kv_range positions = is_state(cache)   ? rows_of_state(teller, cache)
                                : is_cross(cache) ? (struct kv_range){0, TALE_ENCODER_TOKENS}
                                                  : (struct kv_range){retained.first_token, tale->tokens};
    struct slab slab;
    make_slab(&slab, teller, tale, cache, positions, true);
    char *found = zeroed(slab.size + 1);
    kv_status status =
        kv_seq_read(teller->pool, tale->id, cache, positions.first, &slab.rows, teller->stream);
    if (!status && slab.size)
        read_memory(teller->pool, found, slab.place, slab.size);
    if (!status && memcmp(found, slab.bytes, slab.size) != 0)
        status = kv_fail(KV_DAMAGED, "cache %#x of '%s' has wrong bytes", cache, tale->id);
    free(found);
    free(slab.bytes);
    return status;
}

kv_status tale_check(struct teller *teller, const struct tale *tale)
{
    kv_seq_info info = {.size = sizeof info};
    KV_TRY(kv_seq_wait(teller->pool, tale->id, PATIENCE));
    KV_TRY(kv_seq_get_info(teller->pool, tale->id, &info));
    if (info.tokens != tale->tokens)
        return kv_fail(KV_DAMAGED, "'%s' has %u tokens, not %u", tale->id, (unsigned)info.tokens,
                       tale->tokens);
    for (const uint32_t *cache = teller->caches; cache < teller->caches + teller->cache_count; cache++)
        if (tale->tokens || !is_state(*cache))
            KV_TRY(check_cache(teller, tale, *cache));
    return KV_OK;
}
