/* What a layout's pools and sequences take: the `sizes` of a descriptor. */
#include "base/json_fields.h"
#include "base/options.h"
#include "layout/capacity.h"
#include "layout/descriptor.h"
#include "layout/layout_json.h"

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
        bytes = kv_json_pushed(bytes, json_integer((json_int_t)(room ? kv_room_rank_bytes(layout, rank, room)
                                                                     : kv_rank_token_bytes(layout, rank))));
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
