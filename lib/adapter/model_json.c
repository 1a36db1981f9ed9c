/* The `lora.model` of a descriptor. */
#include "adapter/model_draft.h"
#include "base/json_fields.h"
#include "layout/descriptor.h"

#include <stdlib.h>
#include <string.h>

static const char *const split_names[] = {
    [KV_SPLIT_NONE] = "none", [KV_SPLIT_OUT] = "out", [KV_SPLIT_IN] = "in"};

static json_t *with_parts(json_t *shape, const struct kv_site *site)
{
    if (site->part_count < 2 && site->groups == 1)
        return kv_json_with_nonzero(shape, "heads", site->parts[0].heads);
    json_t *parts = json_array();
    for (uint32_t i = 0; i < site->part_count; i++) {
        json_t *part = kv_json_with_count(json_object(), "length", site->parts[i].length);
        parts = kv_json_pushed(parts, kv_json_with_nonzero(part, "heads", site->parts[i].heads));
    }
    shape = kv_json_with_nonzero(shape, "groups", site->groups > 1 ? site->groups : 0);
    return kv_json_with(shape, "parts", parts);
}

static json_t *site_to_json(const struct kv_site *site)
{
    json_t *shape = kv_json_with_count(json_object(), "in", site->in);
    shape = kv_json_with_count(shape, "out", site->out);
    shape = kv_json_with_nonzero(shape, "experts", site->experts > 1 ? site->experts : 0);
    shape = with_parts(kv_json_with_label(shape, "split", split_names[site->split]), site);
    return site->is_rare ? kv_json_with(shape, "rare", json_true()) : shape;
}

static json_t *run_to_json(const kv_lora_model *model, const struct kv_site *sites, uint32_t count)
{
    json_t *shapes = json_object();
    for (uint32_t column = 0; column < model->columns; column++)
        if (sites[column].in)
            shapes = kv_json_with(shapes, kv_module_name((kv_module)model->module_of[column]),
                                  site_to_json(&sites[column]));
    return kv_json_with(kv_json_with_count(json_object(), "count", count), "shapes", shapes);
}

json_t *kv_lora_model_to_json(const kv_lora_model *model)
{
    json_t *runs = json_array();
    size_t columns = model->columns;
    for (uint32_t first = 0, end = 1; first < model->layout.depth; first = end++) {
        const struct kv_site *sites = &model->sites[first * columns];
        while (end < model->layout.depth && kv_sites_equal(sites, &model->sites[end * columns], columns))
            end++;
        runs = kv_json_pushed(runs, run_to_json(model, sites, end - first));
    }
    json_t *object = kv_json_with_label(json_object(), "dtype", kv_dtype_name(model->dtype));
    object = kv_json_with_count(object, "max_rank", model->max_rank);
    object = kv_json_with_count(object, "optimal_rank", model->optimal_rank);
    if (model->is_gated)
        object = kv_json_with(object, "gated", json_true());
    if (model->interleaves_experts)
        object = kv_json_with(object, "interleaved_experts", json_true());
    return kv_json_with(object, "modules", runs);
}

static kv_status require_object(const json_t *value)
{
    return json_is_object(value) ? KV_OK : kv_fail(KV_INVALID, "%s is no object", kv_json_text(value).text);
}

static kv_status read_positive(const json_t *object, const char *key, uint32_t *number)
{
    KV_TRY(kv_json_u32(object, key, number));
    return *number ? KV_OK : kv_fail(KV_INVALID, "%s is missing or 0", key);
}

static kv_status read_split(const json_t *object, uint64_t *split)
{
    const char *name = split_names[KV_SPLIT_NONE];
    KV_TRY(kv_json_string(object, "split", &name));
    for (*split = 0; *split < KV_COUNT(split_names); ++*split)
        if (strcmp(name, split_names[*split]) == 0)
            return KV_OK;
    return kv_fail(KV_INVALID, "split is '%.40s', and must be none, out or in", name);
}

static kv_status read_part(const json_t *object, kv_module_part *part)
{
    KV_TRY(require_object(object));
    KV_TRY(read_positive(object, "length", &part->length));
    return kv_json_u32(object, "heads", &part->heads);
}

static kv_status read_parts(const json_t *object, kv_module_shape *shape)
{
    json_t *parts = NULL;
    uint32_t heads = 0;
    uint32_t groups = 1;
    KV_TRY(read_positive(object, "groups", &groups));
    shape->groups = groups;
    KV_TRY(kv_json_array(object, "parts", &parts));
    KV_TRY(kv_json_u32(object, "heads", &heads));
    if (heads && parts)
        return kv_fail(KV_INVALID, "it has both heads and parts");
    if (heads)
        shape->parts[0] = (kv_module_part){shape->split == KV_SPLIT_IN ? shape->in : shape->out, heads};
    if (json_array_size(parts) > KV_MOST_PARTS)
        return kv_fail(KV_INVALID, "parts has more than %d entries", KV_MOST_PARTS);
    for (size_t i = 0; i < json_array_size(parts); i++)
        KV_TRY_IN(read_part(json_array_get(parts, i), &shape->parts[i]), "parts[%zu]", i);
    return KV_OK;
}

static kv_status read_shape(const json_t *object, kv_module_shape *shape, bool *is_rare)
{
    KV_TRY(require_object(object));
    KV_TRY(read_positive(object, "in", &shape->in));
    KV_TRY(read_positive(object, "out", &shape->out));
    KV_TRY(read_positive(object, "experts", &shape->experts));
    KV_TRY(read_split(object, &shape->split));
    KV_TRY(read_parts(object, shape));
    return kv_json_bool(object, "rare", is_rare);
}

static kv_status read_run(const json_t *run, struct kv_model_draft *draft, uint32_t *layers_read)
{
    uint32_t count = 1;
    json_t *shapes = NULL;
    KV_TRY(require_object(run));
    KV_TRY(read_positive(run, "count", &count));
    if (count > draft->layout->depth - *layers_read)
        return kv_fail(KV_INVALID, "count is %u, which passes the cache's %u layers", count,
                       draft->layout->depth);
    KV_TRY(kv_json_require(run, "shapes"));
    KV_TRY(kv_json_object(run, "shapes", &shapes));

    for (void *entry = json_object_iter(shapes); entry; entry = json_object_iter_next(shapes, entry)) {
        const char *name = json_object_iter_key(entry);
        kv_module module;
        KV_TRY(kv_module_parse(name, &module));
        kv_module_shape shape = {
            .module = module, .first_layer = *layers_read, .layers = count, .experts = 1};
        bool is_rare = false;
        KV_TRY_IN(read_shape(json_object_iter_value(entry), &shape, &is_rare), "%s", name);
        KV_TRY(kv_model_draft_add(draft, &shape, is_rare));
    }
    *layers_read += count;
    return KV_OK;
}

static kv_status read_options(const json_t *object, struct kv_model_draft *draft)
{
    const char *name = NULL;
    kv_dtype dtype;
    uint32_t max_rank = 0;
    uint32_t optimal_rank = 0;
    KV_TRY(kv_json_require(object, "dtype"));
    KV_TRY(kv_json_string(object, "dtype", &name));
    KV_TRY(kv_dtype_parse(name, &dtype));
    KV_TRY(read_positive(object, "max_rank", &max_rank));
    KV_TRY(read_positive(object, "optimal_rank", &optimal_rank));
    draft->dtype = dtype;
    draft->max_rank = max_rank;
    draft->optimal_rank = optimal_rank;
    KV_TRY(kv_json_bool(object, "gated", &draft->is_gated));
    return kv_json_bool(object, "interleaved_experts", &draft->interleaves_experts);
}

static kv_status read_model(const json_t *object, struct kv_model_draft *draft, kv_lora_model **model)
{
    json_t *runs = NULL;
    uint32_t layers_read = 0;
    KV_TRY(read_options(object, draft));
    KV_TRY(kv_json_require(object, "modules"));
    KV_TRY(kv_json_array(object, "modules", &runs));
    for (size_t i = 0; i < json_array_size(runs); i++)
        KV_TRY_IN(read_run(json_array_get(runs, i), draft, &layers_read), "modules[%zu]", i);
    if (layers_read != draft->layout->depth)
        return kv_fail(KV_INVALID, "modules has %u layers, but the cache has %u", layers_read,
                       draft->layout->depth);
    return kv_model_draft_finish(draft, model);
}

static kv_status from_json(const json_t *object, const kv_layout *layout, kv_lora_model **model)
{
    struct kv_model_draft *draft;
    KV_TRY(kv_model_draft_create(layout, &draft));
    kv_status status = read_model(object, draft, model);
    free(draft);
    return status ? kv_context(status, "lora.model") : KV_OK;
}

kv_status kv_lora_model_from_descriptor(const kv_descriptor *descriptor, kv_lora_model **model)
{
    KV_REQUIRE(descriptor);
    KV_REQUIRE(model);
    json_t *lora = NULL;
    json_t *object = NULL;
    KV_TRY(kv_json_object(descriptor->root, "lora", &lora));
    KV_TRY_IN(kv_json_object(lora, "model", &object), "lora");
    if (!object)
        return kv_fail(KV_DISABLED, "the descriptor is not of a pool that has an adapter cache");

    kv_layout *layout;
    KV_TRY(kv_layout_from_descriptor(descriptor, &layout));
    kv_status status = from_json(object, layout, model);
    kv_layout_free(layout);
    return status;
}
