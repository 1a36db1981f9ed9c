#include "pool/arena.h"

#include "layout/capacity.h"

#define ARRAY_ALIGNMENT 4096

/* One or two roles whose rows share an array; the k axis picks between them. */
struct array {
    uint64_t offset;
    kv_role first_role;
    uint64_t row_bytes[2];
    uint64_t pages;
    uint64_t layers;
    uint64_t heads;
    uint64_t tokens;
};

struct placement {
    struct kv_plane plane; /* of the group's first layer */
    int64_t layer_stride;
};

/* Keys and values may differ in size. Inside the k axis each has strides of its own; outside, they share. */
static struct placement place_role(const struct array *array, const char *order, int half)
{
    struct placement placement = {.plane.base = array->offset};
    uint64_t rows = 1;
    uint64_t row_bytes = array->row_bytes[half];
    for (int i = KV_ORDER_AXES - 1; i >= 0; i--) {
        int64_t stride = (int64_t)(rows * row_bytes);
        switch (order[i]) {
        case 'b':
            placement.plane.page_stride = stride;
            rows *= array->pages;
            break;
        case 'l':
            placement.layer_stride = stride;
            rows *= array->layers;
            break;
        case 'h':
            placement.plane.head_stride = stride;
            rows *= array->heads;
            break;
        case 'n':
            placement.plane.token_stride = stride;
            rows *= array->tokens;
            break;
        default:
            placement.plane.base += half ? rows * array->row_bytes[0] : 0;
            row_bytes = array->row_bytes[0] + array->row_bytes[1];
        }
    }
    return placement;
}

static void place_array(const kv_layout *layout, const struct kv_share *share, uint32_t group,
                        const struct array *array, struct kv_planes *planes)
{
    for (int half = 0; half < 2 && array->row_bytes[half]; half++) {
        struct placement placement = place_role(
            array, kv_group_layer(layout, group)->kind == KV_LAYER_STATE ? "lbkhn" : layout->order, half);
        for (uint64_t layer = share->layers.first; layer < share->layers.end; layer++) {
            if (!kv_layer_has_cache(&layout->layers[layer]) || layout->group_of[layer] != group)
                continue;
            planes[layer - share->layers.first].of[array->first_role + (unsigned)half] = placement.plane;
            placement.plane.base += (uintptr_t)placement.layer_stride;
        }
    }
}

uint64_t kv_arena_lay_out(const kv_layout *layout, const struct kv_share *share,
                          const uint32_t pages[KV_MAX_GROUPS], struct kv_planes *planes)
{
    static const kv_role first_roles[] = {KV_KEY, KV_KEY_SCALE, KV_INDEXER, KV_INDEXER_SCALE};
    struct kv_holding holding;
    kv_holding_of(layout, share, &holding);

    uint64_t bytes = 0;
    for (uint32_t group = 0; group < layout->group_count; group++)
        for (size_t i = 0; i < KV_COUNT(first_roles); i++) {
            const struct kv_layer *layer = &layout->layers[layout->group_example[group]];
            kv_role role = first_roles[i];
            struct array array = {bytes,
                                  role,
                                  {0, 0},
                                  pages[group],
                                  holding.layers[group],
                                  holding.heads[group],
                                  kv_share_paging(share, layer).block};
            array.row_bytes[0] = kv_row_bytes(kv_layer_row(layer, share->dtype, role));
            if (role % KV_DATA_ROLES == KV_KEY)
                array.row_bytes[1] = kv_row_bytes(kv_layer_row(layer, share->dtype, role + 1));

            place_array(layout, share, group, &array, planes);
            uint64_t rows = array.pages * array.tokens * array.layers * array.heads;
            bytes += kv_round_up(rows * (array.row_bytes[0] + array.row_bytes[1]), ARRAY_ALIGNMENT);
        }
    return bytes;
}

void kv_arena_place(const struct kv_share *share, uintptr_t base, struct kv_planes *planes)
{
    for (uint64_t i = 0; i < kv_range_length(share->layers); i++)
        for (kv_role role = 0; role < KV_ROLES; role++)
            planes[i].of[role].base += base;
}

/* A negative stride reads as a huge one, and fails. */
static uint64_t reach(uint64_t count, int64_t stride)
{
    return kv_multiply(count - 1, (uint64_t)stride);
}

uint64_t kv_plane_bytes(const kv_layout *model, const struct kv_share *share, uint32_t layer, kv_role role,
                        uint64_t pages, const struct kv_plane *plane)
{
    uint64_t bytes = kv_row_bytes(kv_layer_row(&model->layers[layer], share->dtype, role));
    if (!bytes)
        return 0;
    bytes = kv_add(bytes, reach(pages, plane->page_stride));
    bytes = kv_add(bytes, reach(kv_range_length(kv_share_heads(share, model, layer)), plane->head_stride));
    return kv_add(bytes, reach(kv_share_paging(share, &model->layers[layer]).block, plane->token_stride));
}
