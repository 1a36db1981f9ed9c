#include "layout/capacity.h"

#include "base/json_fields.h"
#include "base/options.h"
#include "layout/descriptor.h"
#include "layout/layout_json.h"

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

static uint64_t rank_token_bytes(const kv_layout *layout, uint32_t rank)
{
    struct kv_holding holding = holding_of_rank(layout, rank);
    uint64_t bytes = 0;
    for (uint32_t group = 0; group < layout->group_count; group++)
        bytes += kv_layer_is_self_attention(kv_group_layer(layout, group)) ? holding.token_bytes[group] : 0;
    return bytes;
}

static uint64_t rank_bytes(const kv_layout *layout, uint32_t rank, const struct kv_room *room)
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
        bytes = kv_add(bytes, kv_multiply(rank_bytes(layout, stage * per_stage, room), per_stage));
    return bytes;
}

static uint64_t largest_rank_bytes(const kv_layout *layout, const struct kv_room *room)
{
    uint64_t bytes = 0;
    for (uint32_t stage = 0; stage < layout->pp; stage++)
        bytes = kv_max(bytes, rank_bytes(layout, stage * layout->tp * layout->cp, room));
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

static kv_status add_staging(json_t **sizes, const kv_layout *layout, const kv_capacity *capacity)
{
    *sizes = kv_json_with(*sizes, "rank_staging_bytes", json_array());
    for (uint32_t rank = 0; rank < kv_layout_ranks(layout); rank++) {
        uint64_t bytes = 0;
        KV_TRY(kv_layout_staging_bytes(layout, capacity, rank, &bytes));
        if (json_array_append_new(json_object_get(*sizes, "rank_staging_bytes"),
                                  json_integer((json_int_t)bytes)))
            return kv_fail_memory();
    }
    return KV_OK;
}

struct footprint {
    uint64_t pages;
    uint64_t bytes;
};

static struct footprint footprint_of(const struct kv_extent *extent, const kv_layout *layout)
{
    /* The ranks that split a layer's heads all take the same room, so one of each stands for them. */
    uint32_t alike = layout->tp / layout->dp_size;
    struct footprint total = {0, 0};
    for (uint32_t rank = 0; rank < kv_layout_ranks(layout); rank += layout->tp) {
        struct kv_share share = kv_share_of(layout, rank);
        struct kv_holding holding;
        kv_holding_of(layout, &share, &holding);
        total.pages += holding.has_states ? alike : 0;
        for (uint32_t group = 0; group < layout->group_count; group++) {
            uint64_t pages =
                holding.layers[group]
                    ? (uint64_t)alike * kv_blocks_count(kv_extent_blocks(extent, layout, &share, group))
                    : 0;
            total.pages += kv_group_layer(layout, group)->kind == KV_LAYER_STATE ? 0 : pages;
            total.bytes = kv_add(total.bytes, kv_multiply(pages, holding.page_bytes[group]));
        }
    }
    return total;
}

uint64_t kv_shape_pages(const struct kv_shape *shape, const kv_layout *layout)
{
    return footprint_of(&shape->extent, layout).pages;
}

/* Without a room, the bytes of one token. */
static json_t *per_rank(const kv_layout *layout, const struct kv_room *room)
{
    json_t *bytes = json_array();
    for (uint32_t rank = 0; rank < kv_layout_ranks(layout); rank++)
        bytes = kv_json_pushed(bytes, json_integer((json_int_t)(room ? rank_bytes(layout, rank, room)
                                                                     : rank_token_bytes(layout, rank))));
    return bytes;
}

static kv_status add_capacity(json_t **sizes, const kv_layout *layout, const kv_capacity *capacity)
{
    struct kv_room room;
    kv_capacity given;
    KV_READ_OPTIONS(given, capacity);
    KV_TRY(kv_capacity_room(layout, capacity, &room));
    uint64_t tokens = given.tokens ? given.tokens : kv_min(room.tokens, KV_MAX_TOKENS);
    struct kv_extent extent;
    KV_TRY(kv_extent_init(&extent, layout, tokens));

    *sizes = kv_json_with_count(*sizes, "tokens", tokens);
    *sizes = kv_json_with_count(*sizes, "bytes", kv_room_bytes(layout, &room));
    *sizes = kv_json_with_nonzero(*sizes, "encoder_tokens", room.encoder_tokens);
    *sizes = kv_json_with_nonzero(*sizes, "states", room.states);
    *sizes = kv_json_with(*sizes, "rank_bytes", per_rank(layout, &room));
    *sizes = kv_json_with_count(*sizes, "sequence_bytes", footprint_of(&extent, layout).bytes);
    KV_TRY(kv_capacity_host_room(layout, capacity, &room));
    *sizes = kv_json_with_nonzero(*sizes, "host_tokens", room.tokens);
    *sizes = kv_json_with_nonzero(*sizes, "host_bytes", kv_room_bytes(layout, &room));
    return add_staging(sizes, layout, capacity);
}

kv_status kv_layout_describe(const kv_layout *layout, const kv_capacity *capacity, kv_descriptor **descriptor)
{
    KV_REQUIRE(layout);
    KV_REQUIRE(descriptor);
    json_t *sizes = kv_json_with_count(json_object(), "ranks", kv_layout_ranks(layout));
    sizes = kv_json_with(sizes, "rank_bytes_per_token", per_rank(layout, NULL));
    kv_status status = capacity ? add_capacity(&sizes, layout, capacity) : KV_OK;
    if (status) {
        json_decref(sizes);
        return status;
    }
    json_t *root = kv_json_with(kv_descriptor_root(), "cache", kv_layout_to_json(layout));
    return kv_descriptor_wrap(kv_json_with(root, "sizes", sizes), descriptor);
}
