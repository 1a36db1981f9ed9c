#include "layout/capacity.h"

#include "base/options.h"

#include <inttypes.h>
#include <math.h>

#define MOST_STAGING_UNITS (1U << 20)
#define DEFAULT_SEQUENCES 8
#define MOST_EARLIER_STATES 1024

void kv_holding_of(const kv_layout *model, const struct kv_share *share, struct kv_holding *holding)
{
    *holding = (struct kv_holding){0};
    for (uint32_t layer = (uint32_t)share->layers.first; layer < share->layers.end; layer++)
        holding->layers[model->group_of[layer]] += kv_layer_has_cache(&model->layers[layer]);

    for (uint32_t group = 0; group < model->group_count; group++) {
        if (!holding->layers[group])
            continue;
        const struct kv_layer *layer = &model->layers[model->group_example[group]];
        holding->heads[group] = (uint32_t)kv_max(1, layer->kv_heads / share->head_split);
        holding->token_bytes[group] = (uint64_t)holding->layers[group] * holding->heads[group] *
                                      kv_layer_row_bytes(layer, share->dtype, KV_ALL_ROLES);
        holding->page_bytes[group] =
            kv_multiply(holding->token_bytes[group], kv_share_paging(share, layer).block);
        holding->has_states = holding->has_states || layer->kind == KV_LAYER_STATE;
    }
}

static struct kv_holding holding_of_rank(const kv_layout *layout, uint32_t rank)
{
    struct kv_share share = kv_share_of(layout, rank);
    struct kv_holding holding;
    kv_holding_of(layout, &share, &holding);
    return holding;
}

uint64_t kv_rank_token_bytes(const kv_layout *layout, uint32_t rank)
{
    struct kv_holding holding = holding_of_rank(layout, rank);
    uint64_t bytes = 0;
    for (uint32_t group = 0; group < layout->group_count; group++)
        bytes += kv_layer_is_self_attention(kv_group_layer(layout, group)) ? holding.token_bytes[group] : 0;
    return bytes;
}

uint64_t kv_room_rank_bytes(const kv_layout *layout, uint32_t rank, const struct kv_room *room)
{
    struct kv_holding holding = holding_of_rank(layout, rank);
    uint64_t bytes = 0;
    for (uint32_t group = 0; group < layout->group_count; group++)
        bytes = kv_add(bytes, kv_multiply(holding.page_bytes[group], room->pages[group]));
    return bytes;
}

uint64_t kv_room_bytes(const kv_layout *layout, const struct kv_room *room)
{
    uint32_t per_stage = layout->tp * layout->cp;
    uint64_t bytes = 0;
    for (uint32_t stage = 0; stage < layout->pp; stage++)
        bytes = kv_add(bytes, kv_multiply(kv_room_rank_bytes(layout, stage * per_stage, room), per_stage));
    return bytes;
}

static uint64_t largest_rank_bytes(const kv_layout *layout, const struct kv_room *room)
{
    uint64_t bytes = 0;
    for (uint32_t stage = 0; stage < layout->pp; stage++)
        bytes = kv_max(bytes, kv_room_rank_bytes(layout, stage * layout->tp * layout->cp, room));
    return bytes;
}

uint64_t kv_room_pages(const kv_layout *layout, const struct kv_room *room)
{
    uint64_t pages = 0;
    for (uint32_t stage = 0; stage < layout->pp; stage++) {
        struct kv_holding holding = holding_of_rank(layout, stage * layout->tp * layout->cp);
        pages += holding.has_states ? room->states : 0;
        for (uint32_t group = 0; group < layout->group_count; group++)
            if (holding.layers[group] && kv_group_layer(layout, group)->kind != KV_LAYER_STATE)
                pages += room->pages[group];
    }
    return pages * layout->tp * layout->cp;
}

/* The first hand of a deal is never the smaller one, so it decides both of these. */
static uint64_t pages_for_tokens(const kv_layout *layout, uint64_t tokens)
{
    return kv_divide_up(kv_deal_slot(kv_share_of(layout, 0).deal, tokens), layout->tokens_per_block);
}

static uint64_t tokens_in_pages(const kv_layout *layout, uint64_t pages)
{
    return kv_deal_token(kv_share_of(layout, 0).deal, pages * layout->tokens_per_block);
}

static uint64_t most_pages(const kv_layout *layout)
{
    return kv_min(INT32_MAX, KV_MAX_TOKENS / layout->tokens_per_block);
}

/* A window may begin in the middle of one page, and a step may begin in the middle of another. */
static uint64_t pages_for_windows(const kv_layout *layout, const kv_capacity *given, uint32_t window)
{
    uint64_t each = pages_for_tokens(layout, window + given->history) + 2;
    uint64_t step =
        pages_for_tokens(layout, given->step_tokens ? given->step_tokens : KV_DEFAULT_STEP_TOKENS);
    return window && given->sequences ? kv_add(kv_multiply(given->sequences, each), step) : UINT64_MAX;
}

/* A step writes a sequence's next state beside its present one. */
static struct kv_room room_with(const kv_layout *layout, const kv_capacity *given, uint64_t pages)
{
    uint64_t encoder_pages = given->encoder_tokens ? pages_for_tokens(layout, given->encoder_tokens) : pages;
    struct kv_room room = {tokens_in_pages(layout, pages), .history = given->history};
    for (uint32_t group = 0; group < layout->group_count; group++) {
        const struct kv_layer *layer = kv_group_layer(layout, group);
        uint64_t count = kv_min(pages, pages_for_windows(layout, given, layer->window));
        if (layer->kind == KV_LAYER_CROSS) {
            count = encoder_pages;
            room.encoder_tokens = tokens_in_pages(layout, count);
        } else if (layer->kind == KV_LAYER_STATE) {
            room.states =
                kv_multiply(given->sequences ? given->sequences : DEFAULT_SEQUENCES, given->history + 2);
            count = kv_add(room.states, 1);
        }
        room.pages[group] = (uint32_t)kv_min(count, UINT32_MAX);
    }
    return room;
}

/* A size buys pages; or sequences, for a model that has nothing but recurrent state. */
static struct kv_room room_of_units(const kv_layout *layout, kv_capacity given, uint64_t units)
{
    if (kv_layout_bytes_per_token(layout) || kv_layout_has(layout, KV_LAYER_CROSS))
        return room_with(layout, &given, units);
    given.sequences = given.sequences ? given.sequences : units;
    return room_with(layout, &given, pages_for_tokens(layout, KV_DEFAULT_POOL_TOKENS));
}

static kv_status fit_in_bytes(const kv_layout *layout, const kv_capacity *given, struct kv_room *room)
{
    uint64_t (*bytes_of)(const kv_layout *, const struct kv_room *) =
        given->bytes ? kv_room_bytes : largest_rank_bytes;
    uint64_t size = given->bytes ? given->bytes : given->rank_bytes;
    *room = room_of_units(layout, *given, 1);
    if (layout->group_count == 0)
        return kv_fail(KV_INVALID,
                       "the model has no attention layers or states, so no size limits its tokens");
    if (size < bytes_of(layout, room))
        return kv_fail(KV_INVALID, "a size of %s holds nothing: one block of %u tokens%s takes %s",
                       kv_size_text(size).text, layout->tokens_per_block,
                       room->states ? ", with the states of --sequences," : "",
                       kv_size_text(bytes_of(layout, room)).text);

    for (uint64_t fits = 1, too_many = most_pages(layout) + 1; fits + 1 < too_many;) {
        uint64_t units = (fits + too_many) / 2;
        struct kv_room tried = room_of_units(layout, *given, units);
        *(bytes_of(layout, &tried) <= size ? &fits : &too_many) = units;
        *room = fits == units ? tried : *room;
    }
    struct kv_room beyond = room_of_units(layout, *given, most_pages(layout) + 1);
    if (bytes_of(layout, &beyond) <= size && bytes_of(layout, &beyond) > bytes_of(layout, room))
        return kv_fail(KV_INVALID, "a size of %s passes a rank's limits of 2^31 blocks and 2^32 tokens",
                       kv_size_text(size).text);
    return KV_OK;
}

static kv_status check_blocks(const kv_layout *layout, const char *flag, uint64_t blocks)
{
    if (blocks > most_pages(layout))
        return kv_fail(KV_INVALID,
                       "%s: %" PRIu64
                       " blocks of %u tokens pass a rank's limits of 2^31 blocks and 2^32 tokens",
                       flag, blocks, layout->tokens_per_block);
    return KV_OK;
}

static kv_status check_room(const kv_layout *layout, const struct kv_room *room, uint64_t pages)
{
    KV_TRY(check_blocks(layout, "--tokens", pages));
    if (room->states >= INT32_MAX)
        return kv_fail(KV_INVALID,
                       "--sequences and --history ask for %" PRIu64 " states, and the limit is 2^31",
                       room->states);
    for (uint32_t group = 0; group < layout->group_count; group++)
        if (kv_group_layer(layout, group)->kind == KV_LAYER_CROSS)
            KV_TRY(check_blocks(layout, "--encoder-tokens", room->pages[group]));
    if (kv_room_bytes(layout, room) > INT64_MAX)
        return kv_fail(KV_INVALID, "that capacity passes a pool's limit of 2^63 bytes");
    return KV_OK;
}

kv_status kv_capacity_room(const kv_layout *layout, const kv_capacity *capacity, struct kv_room *room)
{
    kv_capacity given;
    KV_READ_OPTIONS(given, capacity);
    if ((given.tokens != 0) + (given.bytes != 0) + (given.rank_bytes != 0) > 1)
        return kv_fail(KV_INVALID, "give only one of --tokens, --size and --rank-size");
    uint64_t most_history = kv_layout_has(layout, KV_LAYER_STATE) ? MOST_EARLIER_STATES : KV_MAX_TOKENS;
    if (given.history > most_history)
        return kv_fail(KV_INVALID, "--history is %" PRIu64 ", and this model's limit is %" PRIu64,
                       given.history, most_history);

    uint64_t pages = pages_for_tokens(layout, given.tokens ? given.tokens : KV_DEFAULT_POOL_TOKENS);
    *room = room_with(layout, &given, pages);
    if (given.bytes || given.rank_bytes)
        KV_TRY(fit_in_bytes(layout, &given, room));
    return check_room(layout, room, pages);
}

static uint64_t scaled(uint64_t count, double factor)
{
    return (uint64_t)ceil(fmin((double)count * factor, KV_MAX_TOKENS));
}

/* Windows, states and the encoder get the share that they have in the pool. */
kv_status kv_capacity_host_room(const kv_layout *layout, const kv_capacity *capacity, struct kv_room *room)
{
    kv_capacity given;
    struct kv_room pool;
    KV_READ_OPTIONS(given, capacity);
    *room = (struct kv_room){0};
    if (given.host_tokens && given.host_bytes)
        return kv_fail(KV_INVALID, "give only one of --host-tokens and --host-size");
    if (!given.host_tokens && !given.host_bytes)
        return KV_OK;
    KV_TRY(kv_capacity_room(layout, capacity, &pool));

    double factor = given.host_tokens ? (double)given.host_tokens / (double)pool.tokens
                                      : (double)given.host_bytes / (double)kv_room_bytes(layout, &pool);
    uint64_t sequences = pool.states ? pool.states / (given.history + 2) : given.sequences;
    kv_capacity host = {sizeof host,
                        given.host_tokens,
                        given.host_bytes,
                        .encoder_tokens = scaled(given.encoder_tokens, factor),
                        .sequences =
                            sequences ? kv_max(1, (uint64_t)fmin((double)sequences * factor, INT32_MAX)) : 0,
                        .step_tokens = given.step_tokens,
                        .history = given.history};
    KV_TRY_IN(kv_capacity_room(layout, &host, room), "the host tier");
    return KV_OK;
}

static uint64_t bytes_of_tokens(const kv_layout *layout, uint32_t rank, uint64_t tokens)
{
    struct kv_holding holding = holding_of_rank(layout, rank);
    uint64_t bytes = 0;
    for (uint32_t group = 0; group < layout->group_count; group++) {
        const struct kv_layer *layer = kv_group_layer(layout, group);
        uint64_t held = kv_divide_up(layer->window ? kv_min(layer->window, tokens) : tokens, layout->cp);
        bytes = kv_add(bytes, kv_multiply(layer->rows ? layer->rows : held, holding.token_bytes[group]));
    }
    return bytes;
}

kv_status kv_capacity_staging(const kv_layout *layout, const kv_capacity *capacity, uint32_t rank,
                              uint32_t *units)
{
    kv_capacity given;
    KV_READ_OPTIONS(given, capacity);
    if (given.staging_bytes && given.staging_tokens)
        return kv_fail(KV_INVALID, "give only one of --staging and --staging-tokens");
    if (given.staging_bytes && given.staging_bytes < 2 * KV_STAGING_UNIT)
        return kv_fail(KV_INVALID, "--staging is %s, and must be at least %" PRIu64 " KiB",
                       kv_size_text(given.staging_bytes).text, 2 * KV_STAGING_UNIT / KV_KIB);

    uint64_t count = given.staging_bytes / 2 / KV_STAGING_UNIT;
    if (given.staging_tokens)
        count = kv_max(1, kv_divide_up(bytes_of_tokens(layout, rank, given.staging_tokens), KV_STAGING_DATA));
    if (count > MOST_STAGING_UNITS)
        return kv_fail(KV_INVALID, "the staging of rank %u would pass the limit of 1 TiB", rank);
    *units = count ? (uint32_t)count : *units;
    return KV_OK;
}

kv_status kv_layout_staging_bytes(const kv_layout *layout, const kv_capacity *capacity, uint32_t rank,
                                  uint64_t *bytes)
{
    KV_REQUIRE(layout);
    KV_REQUIRE(bytes);
    uint32_t units = KV_DEFAULT_STAGING_UNITS;
    if (rank >= kv_layout_ranks(layout))
        return kv_fail(KV_INVALID, "rank is %u, but the layout has %u ranks", rank, kv_layout_ranks(layout));
    KV_TRY(kv_capacity_staging(layout, capacity, rank, &units));
    *bytes = 2 * KV_STAGING_UNIT * units;
    return KV_OK;
}
