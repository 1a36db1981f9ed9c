/* What an adapter tells of itself. */
#include "adapter/contents.h"

#include "base/json_fields.h"
#include "base/numbers.h"
#include "layout/descriptor.h"
#include "layout/dtype.h"

kv_status kv_adapter_count_pages(const kv_adapter *adapter, uint32_t rank, uint64_t *pages)
{
    KV_REQUIRE(adapter);
    KV_REQUIRE(pages);
    uint32_t ranks = kv_layout_ranks(&adapter->model->layout);
    if (rank >= ranks)
        return kv_fail(KV_INVALID, "there is no rank %u in a layout of %u", rank, ranks);
    *pages = kv_lora_rows_place(adapter->model, rank, adapter->rows, adapter->row_count, NULL);
    return KV_OK;
}

/* The rank of the matrices at a site, or 0. A site without a row has the index of another's. */
static uint32_t rank_at(const kv_adapter *adapter, uint32_t layer, uint32_t module)
{
    const struct kv_site_contents *site = kv_adapter_site(adapter, layer, module);
    const struct kv_lora_row *row = site ? &adapter->rows[site->row] : NULL;
    return row && row->layer == layer && row->module == module ? row->rank : 0;
}

/* One entry for each rank that the module has, from the lowest. */
static json_t *push_module(json_t *modules, const kv_adapter *adapter, uint32_t module)
{
    for (uint32_t rank = 0, next = UINT32_MAX; rank != UINT32_MAX; rank = next, next = UINT32_MAX) {
        json_t *layers = json_array();
        for (uint32_t layer = 0; layer < adapter->model->layout.depth; layer++) {
            uint32_t own = rank_at(adapter, layer, module);
            if (own == rank)
                layers = kv_json_pushed(layers, json_integer(layer));
            else if (own > rank && own < next)
                next = own;
        }
        if (rank)
            modules = kv_json_pushed(modules, json_pack("{sssosi}", "module", kv_module_name(module),
                                                        "layers", layers, "rank", (int)rank));
        else
            json_decref(layers);
    }
    return modules;
}

static json_t *with_values(json_t *about, const kv_adapter *adapter)
{
    kv_dtype widest = adapter->leaves[0].dtype;
    uint64_t rank = 0;
    uint64_t values = 0;
    bool is_dora = false;
    for (const struct kv_leaf *leaf = adapter->leaves; leaf < adapter->leaves + adapter->leaf_count; leaf++) {
        if (leaf->matrix != KV_MATRIX_MAGNITUDES && kv_dtype_bytes(leaf->dtype) > kv_dtype_bytes(widest))
            widest = leaf->dtype;
        rank = kv_max(rank, leaf->row.rank);
        values += (uint64_t)leaf->lines * leaf->line_values;
        is_dora |= leaf->matrix == KV_MATRIX_MAGNITUDES;
    }
    json_t *modules = json_array();
    for (uint32_t column = 0; column < adapter->model->columns; column++)
        modules = push_module(modules, adapter, adapter->model->module_of[column]);

    about = kv_json_with(about, "dtype", json_string(kv_dtype_name(widest)));
    about = kv_json_with_count(about, "rank", rank);
    about = kv_json_with(about, "dora", json_boolean(is_dora));
    about = kv_json_with(about, "modules", modules);
    return kv_json_with_count(about, "values", values);
}

static json_t *with_pages(json_t *about, const kv_adapter *adapter)
{
    const kv_lora_model *model = adapter->model;
    uint32_t ranks = kv_layout_ranks(&model->layout);
    json_t *pages = json_array();
    uint64_t most_bytes = 0;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        uint32_t count = kv_lora_rows_place(model, rank, adapter->rows, adapter->row_count, NULL);
        pages = kv_json_pushed(pages, json_integer(count));
        most_bytes = kv_max(most_bytes, kv_multiply(count, kv_lora_paging_of(model, rank).page_bytes));
    }
    return kv_json_with_count(kv_json_with(about, "pages", pages), "lora_size",
                              kv_multiply(ranks, most_bytes));
}

static json_t *warnings_of(const kv_adapter *adapter)
{
    json_t *warnings = json_deep_copy(adapter->warnings);
    if (*adapter->hash && !atomic_load(&adapter->has_effect))
        warnings = kv_json_pushed(warnings, json_sprintf("every B is zero in %s, as before any training",
                                                         kv_dtype_name(adapter->model->dtype)));
    return warnings;
}

kv_status kv_adapter_describe(const kv_adapter *adapter, kv_descriptor **descriptor)
{
    KV_REQUIRE(adapter);
    KV_REQUIRE(descriptor);
    json_t *about = kv_json_with_label(json_object(), "hash", adapter->hash);
    about = kv_json_with_label(about, "format", adapter->format);
    about = with_pages(with_values(about, adapter), adapter);
    about = kv_json_with(about, "skipped", json_deep_copy(adapter->skipped));
    about = kv_json_with(about, "warnings", warnings_of(adapter));
    return kv_descriptor_wrap(kv_json_with(kv_descriptor_root(), "adapter", about), descriptor);
}
