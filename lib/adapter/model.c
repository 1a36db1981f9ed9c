#include "adapter/model_draft.h"
#include "base/options.h"

#include <stdlib.h>
#include <string.h>

static kv_status add_shapes(struct kv_model_draft *draft, const kv_module_shape *shapes, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const kv_module_shape *given = (const void *)((const char *)shapes + i * shapes->size);
        if (given->size != shapes->size)
            return kv_fail(KV_INVALID, "shape %zu has another size field than the first", i);
        kv_module_shape shape;
        KV_READ_OPTIONS(shape, given);
        KV_TRY(kv_model_draft_add(draft, &shape, false));
    }
    return KV_OK;
}

static kv_status fill_draft(struct kv_model_draft *draft, const kv_lora_model_options *options)
{
    draft->dtype = options->dtype;
    draft->max_rank = options->max_rank;
    draft->optimal_rank = options->optimal_rank;
    if (options->modules)
        KV_TRY_IN(kv_modules_parse(options->modules, &draft->named), "modules");

    if (options->shape_count && !options->shapes)
        return kv_fail(KV_INVALID, "shape_count is %zu, but shapes is NULL", options->shape_count);
    if (options->model && options->shape_count)
        return kv_fail(KV_INVALID, "give either a model or shapes, not both");
    if (!options->model && !options->shape_count)
        return kv_fail(KV_INVALID, "adapters need the sizes of the base model's modules; give its config");
    return options->model ? kv_model_draft_read_config(draft, options->model)
                          : add_shapes(draft, options->shapes, options->shape_count);
}

kv_status kv_lora_model_create(const kv_layout *layout, const kv_lora_model_options *options,
                               kv_lora_model **model)
{
    KV_REQUIRE(layout);
    KV_REQUIRE(model);
    kv_lora_model_options ours;
    KV_READ_OPTIONS(ours, options);

    struct kv_model_draft *draft;
    KV_TRY(kv_model_draft_create(layout, &draft));
    kv_status status = fill_draft(draft, &ours);
    if (!status)
        status = kv_model_draft_finish(draft, model);
    free(draft);
    return status;
}

void kv_lora_model_free(kv_lora_model *model)
{
    free(model);
}

kv_status kv_lora_model_copy(const kv_lora_model *model, kv_lora_model **copy)
{
    *copy = malloc(model->bytes);
    if (!*copy)
        return kv_fail_memory();
    memcpy(*copy, model, model->bytes);
    return KV_OK;
}

bool kv_sites_equal(const struct kv_site *a, const struct kv_site *b, size_t count)
{
    for (; count > 0; count--, a++, b++)
        if (a->in != b->in || a->out != b->out || a->experts != b->experts || a->split != b->split ||
            a->groups != b->groups || a->is_rare != b->is_rare ||
            memcmp(a->parts, b->parts, sizeof a->parts) != 0)
            return false;
    return true;
}

static bool splits_equal(const kv_layout *a, const kv_layout *b)
{
    return a->depth == b->depth && a->tp == b->tp && a->pp == b->pp && a->cp == b->cp &&
           a->dp_size == b->dp_size &&
           memcmp(a->layers_per_pp, b->layers_per_pp, a->pp * sizeof *a->layers_per_pp) == 0;
}

bool kv_lora_model_equal(const kv_lora_model *a, const kv_lora_model *b)
{
    return splits_equal(&a->layout, &b->layout) && a->dtype == b->dtype && a->max_rank == b->max_rank &&
           a->optimal_rank == b->optimal_rank && a->is_gated == b->is_gated &&
           a->interleaves_experts == b->interleaves_experts &&
           memcmp(a->column_of, b->column_of, sizeof a->column_of) == 0 &&
           kv_sites_equal(a->sites, b->sites, (size_t)a->layout.depth * a->columns);
}

const struct kv_site *kv_site_find(const kv_lora_model *model, uint32_t layer, uint32_t module)
{
    if (layer >= model->layout.depth || module >= KV_MODULE_END || model->column_of[module] == KV_NO_COLUMN)
        return NULL;
    const struct kv_site *site = &model->sites[(size_t)layer * model->columns + model->column_of[module]];
    return site->in ? site : NULL;
}

static kv_status check_rank(const kv_lora_model *model, uint32_t rank)
{
    uint32_t ranks = kv_layout_ranks(&model->layout);
    return rank < ranks ? KV_OK
                        : kv_fail(KV_INVALID, "there is no rank %u among the layout's %u", rank, ranks);
}

kv_status kv_lora_model_get_module(const kv_lora_model *model, uint32_t rank, uint32_t layer,
                                   kv_module module, kv_module_info *info)
{
    KV_REQUIRE(model);
    KV_REQUIRE(info);
    KV_TRY(check_rank(model, rank));
    const char *name = kv_module_name(module);
    if (!name)
        return kv_fail(KV_INVALID, "%u is the number of no module", (unsigned)module);
    const struct kv_site *site = kv_site_find(model, layer, module);
    if (!site)
        return kv_fail(KV_NOT_FOUND, "the model has no %s in layer %u", name, layer);
    struct kv_lora_cut cut;
    if (!kv_site_cut(model, rank, layer, module, &cut))
        return kv_fail(KV_NOT_FOUND, "rank %u does not hold layer %u", rank, layer);

    kv_module_info ours = {
        .in = cut.in.length, .out = cut.out.length, .experts = cut.experts, .split = site->split};
    return kv_options_write(info, &ours, sizeof ours);
}

kv_status kv_lora_model_get_geometry(const kv_lora_model *model, uint32_t rank, kv_lora_geometry *geometry)
{
    KV_REQUIRE(model);
    KV_REQUIRE(geometry);
    KV_TRY(check_rank(model, rank));
    struct kv_lora_paging paging = kv_lora_paging_of(model, rank);
    kv_lora_geometry ours = {
        .dtype = model->dtype,
        .slot_values = paging.slot_values,
        .slots_per_page = paging.slots_per_page,
        .page_bytes = paging.page_bytes,
    };
    return kv_options_write(geometry, &ours, sizeof ours);
}
