/* From the size that a caller gives a tier to its pages. */
#include "lora/tier.h"

#include <stdlib.h>

kv_status kv_tier_size_check(kv_tier_size size, enum kv_tier_name name)
{
    if ((size.bytes != 0) + (size.module_layers != 0) + (size.share != 0) > 1)
        return kv_fail(KV_INVALID, "give the %s tier only one of bytes, module_layers and share",
                       kv_tier_text(name));
    if (!(size.share >= 0 && size.share < 1))
        return kv_fail(KV_INVALID, "the %s tier's share is %g, and must lie between 0 and 1",
                       kv_tier_text(name), size.share);
    return KV_OK;
}

uint64_t kv_tier_count_slots(kv_tier_size size, const struct kv_lora_paging *paging, uint64_t available)
{
    if (size.module_layers)
        return kv_multiply(size.module_layers, kv_divide_up(paging->widest, paging->slot_values));
    uint64_t bytes = size.bytes ? size.bytes : (uint64_t)(size.share * (double)available);
    return bytes / (paging->page_bytes / paging->slots_per_page);
}

uint64_t kv_tier_count_pages(kv_tier_size size, const struct kv_lora_paging *paging, uint64_t available)
{
    return kv_max(1, kv_divide_up(kv_tier_count_slots(size, paging, available), paging->slots_per_page));
}

/* A row of rank 1 for each of the rank's sites that is not rare. `rows` has room for all sites. */
static size_t list_usual_rows(const kv_lora_model *model, struct kv_range layers, struct kv_lora_row *rows)
{
    size_t count = 0;
    for (uint32_t layer = (uint32_t)layers.first; layer < layers.end; layer++)
        for (uint32_t column = 0; column < model->columns; column++) {
            const struct kv_site *site = kv_site_find(model, layer, model->module_of[column]);
            if (site && !site->is_rare)
                rows[count++] = (struct kv_lora_row){layer, model->module_of[column], 1, 0};
        }
    return count;
}

static uint64_t count_bytes(const kv_lora_model *model, uint32_t rank, const struct kv_lora_row *rows,
                            size_t count)
{
    uint64_t values = 0;
    for (size_t i = 0; i < count; i++) {
        struct kv_lora_cut cut;
        if (kv_site_cut(model, rank, rows[i].layer, rows[i].module, &cut))
            values += (uint64_t)cut.experts * (cut.in.length + cut.out.length);
    }
    return values * kv_dtype_bytes(model->dtype);
}

/* Rows do not cross pages, so an adapter can need more pages than its own size comes to. */
static kv_status make_room_for_one(kv_tier_size size, const kv_lora_model *model, uint32_t rank,
                                   const struct kv_lora_paging *paging, uint64_t *pages)
{
    struct kv_lora_row *rows = calloc(kv_range_length(paging->layers) * model->columns + 1, sizeof *rows);
    if (!rows)
        return kv_fail_memory();
    size_t count = list_usual_rows(model, paging->layers, rows);
    uint64_t at_rank_1 = size.bytes ? count_bytes(model, rank, rows, count) : count;
    uint64_t highest = kv_min(model->max_rank, (size.bytes + size.module_layers) / kv_max(1, at_rank_1));
    for (size_t i = 0; i < count; i++)
        rows[i].rank = (uint32_t)highest;
    *pages = kv_max(*pages, kv_lora_rows_place_in(model, rank, paging, rows, count, NULL));
    free(rows);
    return KV_OK;
}

kv_status kv_tier_settle_pages(kv_tier_size size, const kv_lora_model *model, uint32_t rank,
                               uint64_t available, uint64_t *pages)
{
    struct kv_lora_paging paging = kv_lora_paging_of(model, rank);
    *pages = kv_tier_count_pages(size, &paging, available);
    bool may_be_an_adapters = size.module_layers || size.bytes % paging.page_bytes;
    return may_be_an_adapters ? make_room_for_one(size, model, rank, &paging, pages) : KV_OK;
}
