/* The size of a rank's pages, and where an adapter's rows lie in them. */
#include "adapter/model.h"

#include <kv/lora.h>

/* So that vector loads of a row's A are aligned. */
#define SLOT_ALIGNMENT 16

/* What a rank keeps of a site: these values for each unit of an adapter's rank, and the magnitudes. */
struct extent {
    uint64_t a;
    uint64_t b;
    uint64_t magnitudes;
};

static bool extent_of(const kv_lora_model *model, uint32_t rank, uint32_t layer, uint32_t module,
                      struct extent *extent)
{
    struct kv_lora_cut cut;
    if (!kv_site_cut(model, rank, layer, module, &cut))
        return false;
    uint64_t experts = cut.experts;
    *extent = (struct extent){experts * cut.in.length, experts * cut.out.length, experts * cut.out.length};
    return true;
}

struct census {
    uint64_t narrowest; /* of the sites that count, at rank 1 */
    uint64_t widest;
    uint64_t slots;
    uint64_t largest_row; /* of any site */
};

static struct census take_census(const kv_lora_model *model, uint32_t rank, bool rare_count,
                                 uint64_t slot_values)
{
    struct kv_range layers = kv_lora_layers_of(model, rank);
    struct census census = {.narrowest = UINT64_MAX};
    for (uint32_t layer = (uint32_t)layers.first; layer < layers.end; layer++)
        for (uint32_t column = 0; column < model->columns; column++) {
            struct extent extent;
            if (!extent_of(model, rank, layer, model->module_of[column], &extent))
                continue;
            uint64_t values = extent.a + extent.b;
            census.largest_row = kv_max(census.largest_row, values * model->max_rank + extent.magnitudes);
            if (model->sites[(size_t)layer * model->columns + column].is_rare && !rare_count)
                continue;
            census.narrowest = kv_min(census.narrowest, values);
            census.widest = kv_max(census.widest, values);
            census.slots += kv_divide_up(values, slot_values);
        }
    return census;
}

/* The limits on sites, layers and ranks keep every product here below 2^61. */
struct kv_lora_paging kv_lora_paging_of(const kv_lora_model *model, uint32_t rank)
{
    struct census census = take_census(model, rank, false, 1);
    bool all_are_rare = !census.widest;
    if (all_are_rare)
        census = take_census(model, rank, true, 1);

    uint32_t value_bytes = kv_dtype_bytes(model->dtype);
    uint64_t slot_values = kv_round_up(census.widest ? census.narrowest : 1, SLOT_ALIGNMENT / value_bytes);
    uint64_t optimal = model->optimal_rank * take_census(model, rank, all_are_rare, slot_values).slots;
    uint64_t slots = kv_max(1, kv_max(optimal, kv_divide_up(census.largest_row, slot_values)));
    return (struct kv_lora_paging){
        .layers = kv_lora_layers_of(model, rank),
        .slot_values = slot_values,
        .slots_per_page = slots,
        .page_bytes = slots * slot_values * value_bytes,
        .widest = kv_max(census.widest, 1),
    };
}

static kv_status check_row(const kv_lora_model *model, const struct kv_lora_row *row)
{
    if (row->layer >= model->layout.depth)
        return kv_fail(KV_MISMATCH, "the model has only %u layers", model->layout.depth);
    if (!kv_site_find(model, row->layer, row->module))
        return kv_fail(KV_MISMATCH, "the model has no such module, or `modules` does not allow it");
    if (!row->rank)
        return kv_fail(KV_INVALID, "its rank is 0");
    if (row->rank > model->max_rank)
        return kv_fail(KV_MISMATCH, "its rank is %u, and max_rank is %u", row->rank, model->max_rank);
    if (row->flags & ~(KV_LORA_NORMALISED | KV_ROW_HAS_MAGNITUDES))
        return kv_fail(KV_INVALID, "its flags 0x%x are unknown", row->flags);
    return KV_OK;
}

kv_status kv_lora_rows_check(const kv_lora_model *model, const struct kv_lora_row *rows, size_t count)
{
    kv_module_set seen[KV_MAX_LAYERS] = {0};
    for (size_t i = 0; i < count; i++) {
        const struct kv_lora_row *row = &rows[i];
        const char *name = kv_module_name((kv_module)row->module);
        if (!name)
            return kv_fail(KV_INVALID, "%u is the number of no module", row->module);
        KV_TRY_IN(check_row(model, row), "%s of layer %u", name, row->layer);
        if (seen[row->layer] & KV_MODULE_BIT(row->module))
            return kv_fail(KV_INVALID, "%s of layer %u is given twice", name, row->layer);
        seen[row->layer] |= KV_MODULE_BIT(row->module);
    }
    return KV_OK;
}

uint32_t kv_lora_rows_place_in(const kv_lora_model *model, uint32_t rank, const struct kv_lora_paging *paging,
                               const struct kv_lora_row *rows, size_t count, struct kv_spot *spots)
{
    uint32_t page = 0;
    uint64_t used = 0;
    for (size_t i = 0; i < count; i++) {
        struct kv_spot spot = {0};
        struct extent extent;
        if (extent_of(model, rank, rows[i].layer, rows[i].module, &extent)) {
            spot.a_values = extent.a * rows[i].rank;
            spot.b_values = extent.b * rows[i].rank;
            spot.magnitudes = rows[i].flags & KV_ROW_HAS_MAGNITUDES ? extent.magnitudes : 0;
            spot.slots =
                (uint32_t)kv_divide_up(spot.a_values + spot.b_values + spot.magnitudes, paging->slot_values);
            if (used + spot.slots > paging->slots_per_page) {
                page++;
                used = 0;
            }
            spot.page = page;
            spot.slot = (uint32_t)used;
            used += spot.slots;
        }
        if (spots)
            spots[i] = spot;
    }
    return page + 1;
}

uint32_t kv_lora_rows_place(const kv_lora_model *model, uint32_t rank, const struct kv_lora_row *rows,
                            size_t count, struct kv_spot *spots)
{
    struct kv_lora_paging paging = kv_lora_paging_of(model, rank);
    return kv_lora_rows_place_in(model, rank, &paging, rows, count, spots);
}
