#include "layout/layout_json.h"

#include "base/json_fields.h"

#include <string.h>

static const char *const kind_names[] = {
    [KV_LAYER_ATTENTION] = "attention", [KV_LAYER_MLA] = "mla",
    [KV_LAYER_RECURRENT] = "recurrent", [KV_LAYER_CROSS_ATTENTION] = "cross_attention",
    [KV_LAYER_NONE] = "none",
};

const char *kv_layer_kind_name(enum kv_layer_kind kind)
{
    return kind_names[kind];
}

const char *kv_keys_name(kv_keys keys)
{
    return keys == KV_KEYS_ROTATED ? "rotated" : keys == KV_KEYS_RAW ? "raw" : "";
}

kv_status kv_keys_from_json(const json_t *object, kv_keys *keys)
{
    const char *name = "";
    KV_TRY(kv_json_string(object, "keys", &name));
    for (*keys = KV_KEYS_UNKNOWN; *keys <= KV_KEYS_RAW; (*keys)++)
        if (strcmp(name, kv_keys_name(*keys)) == 0)
            return KV_OK;
    return kv_fail(KV_INVALID, "keys is '%.40s', and must be rotated or raw", name);
}

static uint32_t default_value_dim(const struct kv_layer *layer)
{
    return layer->kind == KV_LAYER_ATTENTION || layer->kind == KV_LAYER_CROSS ? layer->head_dim : 0;
}

static kv_status read_kind(const json_t *run, enum kv_layer_kind *kind)
{
    const char *name = kind_names[KV_LAYER_ATTENTION];
    KV_TRY(kv_json_string(run, "kind", &name));
    for (*kind = 0; *kind < KV_COUNT(kind_names); (*kind)++)
        if (kind_names[*kind] && strcmp(name, kind_names[*kind]) == 0)
            return KV_OK;
    return kv_fail(KV_INVALID, "kind '%.40s' is none of attention, mla, recurrent, cross_attention and none",
                   name);
}

static kv_status read_sizes(const json_t *run, struct kv_layer *layer)
{
    if (layer->kind == KV_LAYER_MLA)
        layer->kv_heads = 1;
    else
        KV_TRY(kv_json_require(run, "kv_heads"));
    KV_TRY(kv_json_u32(run, "kv_heads", &layer->kv_heads));
    KV_TRY(kv_json_require(run, "head_dim"));
    KV_TRY(kv_json_u32(run, "head_dim", &layer->head_dim));
    layer->value_dim = default_value_dim(layer);
    return kv_json_u32(run, "value_dim", &layer->value_dim);
}

static kv_status read_layer(const json_t *run, struct kv_layer *layer)
{
    KV_TRY(read_kind(run, &layer->kind));
    if (!kv_layer_has_cache(layer))
        return KV_OK;
    KV_TRY(read_sizes(run, layer));
    KV_TRY(kv_json_u32(run, "window", &layer->window));
    KV_TRY(kv_json_u32(run, "indexer_dim", &layer->indexer_dim));
    return kv_json_u32(run, "indexer_quant_block", &layer->indexer_quant_block);
}

static kv_status read_state(const json_t *state, kv_layout *layout)
{
    const char *name = "";
    const char *dtype_name = NULL;
    kv_dtype dtype = KV_DTYPE_DEFAULT;
    uint32_t heads = 1;
    uint32_t rows = 1;
    uint32_t dim = 0;
    if (!json_is_object(state))
        return kv_fail(KV_INVALID, "%s is not an object", kv_json_text(state).text);
    KV_TRY(kv_json_string(state, "name", &name));
    KV_TRY(kv_json_string(state, "dtype", &dtype_name));
    if (dtype_name)
        KV_TRY(kv_dtype_parse(dtype_name, &dtype));
    KV_TRY(kv_json_u32(state, "heads", &heads));
    KV_TRY(kv_json_u32(state, "rows", &rows));
    KV_TRY(kv_json_require(state, "dim"));
    KV_TRY(kv_json_u32(state, "dim", &dim));
    return kv_layout_append_state(layout, name, dtype, heads, rows, dim);
}

static kv_status read_extras(const json_t *run, kv_layout *layout)
{
    json_t *cross = NULL;
    json_t *states = NULL;
    KV_TRY(kv_json_object(run, "cross", &cross));
    KV_TRY(kv_json_array(run, "states", &states));
    if (cross) {
        struct kv_layer layer = {.kind = KV_LAYER_CROSS};
        KV_TRY_IN(read_sizes(cross, &layer), "cross");
        KV_TRY(kv_layout_append(layout, &layer));
    }
    for (size_t i = 0; i < json_array_size(states); i++)
        KV_TRY_IN(read_state(json_array_get(states, i), layout), "states[%zu]", i);
    return KV_OK;
}

static kv_status read_run(const json_t *run, kv_layout *layout)
{
    if (!json_is_object(run))
        return kv_fail(KV_INVALID, "%s is not an object", kv_json_text(run).text);
    uint32_t count = 1;
    struct kv_layer layer = {0};
    KV_TRY(kv_json_u32(run, "count", &count));
    if (count == 0)
        return kv_fail(KV_INVALID, "count is 0");
    KV_TRY(read_layer(run, &layer));

    KV_TRY(kv_layout_check_depth((uint64_t)layout->depth + count));
    KV_TRY(kv_layout_append(layout, &layer));
    KV_TRY(read_extras(run, layout));
    while (--count > 0)
        KV_TRY(kv_layout_repeat(layout));
    return KV_OK;
}

static kv_status read_layers(const json_t *cache, kv_layout *layout)
{
    json_t *runs = NULL;
    KV_TRY(kv_json_array(cache, "layers", &runs));
    if (json_array_size(runs) == 0)
        return kv_fail(KV_INVALID, "layers is missing or empty");
    for (size_t i = 0; i < json_array_size(runs); i++)
        KV_TRY_IN(read_run(json_array_get(runs, i), layout), "layers[%zu]", i);
    return KV_OK;
}

static kv_status read_stages(const json_t *parallel, kv_layout *layout)
{
    json_t *stages = NULL;
    KV_TRY(kv_json_array(parallel, "layers_per_pp", &stages));
    size_t count = json_array_size(stages);
    if (stages)
        layout->pp = (uint32_t)kv_min(count, KV_MAX_LAYERS);
    KV_TRY(kv_json_u32(parallel, "pp", &layout->pp));
    if (!stages)
        return kv_layout_split_evenly(layout);

    if (count != layout->pp || count > KV_MAX_LAYERS)
        return kv_fail(KV_INVALID, "layers_per_pp lists %zu stages, but pp is %u", count, layout->pp);
    for (size_t i = 0; i < count; i++)
        KV_TRY(kv_json_as_u32(json_array_get(stages, i), "an entry of layers_per_pp",
                              &layout->layers_per_pp[i]));
    return KV_OK;
}

static kv_status read_parallel(const json_t *parallel, kv_layout *layout)
{
    KV_TRY(kv_json_u32(parallel, "tp", &layout->tp));
    KV_TRY(kv_json_u32(parallel, "cp", &layout->cp));
    KV_TRY(kv_json_u32(parallel, "cp_interleave", &layout->cp_interleave));
    KV_TRY(kv_json_bool(parallel, "attention_dp", &layout->attention_dp));
    layout->dp_size = layout->tp;
    KV_TRY(kv_json_u32(parallel, "dp_size", &layout->dp_size));
    KV_TRY(kv_json_u32(parallel, "dp_rank", &layout->dp_rank));
    return read_stages(parallel, layout);
}

static kv_status read_cache(const json_t *cache, kv_layout *layout)
{
    const char *dtype = kv_dtype_name(layout->dtype);
    KV_TRY(kv_json_string(cache, "dtype", &dtype));
    KV_TRY(kv_dtype_parse(dtype, &layout->dtype));
    const char *order = layout->order;
    KV_TRY(kv_json_string(cache, "order", &order));
    KV_TRY(kv_layout_set_order(layout, order));
    KV_TRY(kv_json_u32(cache, "tokens_per_block", &layout->tokens_per_block));
    KV_TRY(kv_json_bool(cache, "block_reuse", &layout->block_reuse));
    KV_TRY(kv_json_bool(cache, "fixed_scales", &layout->fixed_scales));
    KV_TRY(kv_json_label(cache, "model_id", layout->model_id));
    KV_TRY(kv_keys_from_json(cache, &layout->keys));
    KV_TRY(read_layers(cache, layout));

    json_t *parallel = NULL;
    KV_TRY(kv_json_object(cache, "parallel", &parallel));
    KV_TRY_IN(read_parallel(parallel, layout), "parallel");
    return kv_layout_finish(layout);
}

kv_status kv_layout_from_json(const json_t *cache, kv_layout **layout)
{
    kv_layout *draft;
    KV_TRY(kv_layout_draft(&draft));
    kv_status status = read_cache(cache, draft);
    if (status) {
        kv_layout_free(draft);
        return kv_context(status, "cache");
    }
    *layout = draft;
    return KV_OK;
}

static json_t *with_sizes(json_t *object, const struct kv_layer *layer)
{
    object = kv_json_with_count(object, "kv_heads", layer->kv_heads);
    object = kv_json_with_count(object, "head_dim", layer->head_dim);
    return layer->value_dim == default_value_dim(layer)
               ? object
               : kv_json_with_count(object, "value_dim", layer->value_dim);
}

static json_t *state_to_json(const struct kv_layer *layer)
{
    json_t *state = kv_json_with_label(json_object(), "name", layer->name);
    state = kv_json_with_label(state, "dtype", kv_dtype_name(layer->dtype));
    state = kv_json_with_count(state, "heads", layer->kv_heads);
    state = kv_json_with_count(state, "rows", layer->rows);
    return kv_json_with_count(state, "dim", layer->head_dim);
}

json_t *kv_json_with_extras(json_t *run, const kv_layout *layout, uint32_t model_layer)
{
    const struct kv_layer *extra = &layout->layers[layout->first_of[model_layer] + 1];
    const struct kv_layer *end = &layout->layers[layout->first_of[model_layer + 1]];
    if (extra < end && extra->kind == KV_LAYER_CROSS)
        run = kv_json_with(run, "cross", with_sizes(json_object(), extra++));
    if (extra == end)
        return run;
    json_t *states = json_array();
    for (; extra < end; extra++)
        states = kv_json_pushed(states, state_to_json(extra));
    return kv_json_with(run, "states", states);
}

static json_t *run_to_json(const kv_layout *layout, uint32_t first, uint32_t count)
{
    const struct kv_layer *layer = &layout->layers[layout->first_of[first]];
    json_t *run = kv_json_with_count(json_object(), "count", count);
    run = with_sizes(kv_json_with_label(run, "kind", kind_names[layer->kind]), layer);
    run = kv_json_with_count(run, "window", layer->window);
    run = kv_json_with_nonzero(run, "indexer_dim", layer->indexer_dim);
    run = kv_json_with_nonzero(run, "indexer_quant_block", layer->indexer_quant_block);
    return kv_json_with_extras(run, layout, first);
}

json_t *kv_layers_to_json(const kv_layout *layout)
{
    json_t *runs = json_array();
    for (uint32_t first = 0, end = 0; first < layout->depth; first = end) {
        while (end < layout->depth && kv_model_layers_equal(layout, end, layout, first))
            end++;
        runs = kv_json_pushed(runs, run_to_json(layout, first, end - first));
    }
    return runs;
}

static json_t *parallel_to_json(const kv_layout *layout)
{
    json_t *stages = json_array();
    for (uint32_t stage = 0; stage < layout->pp; stage++)
        stages = kv_json_pushed(stages, json_integer(layout->layers_per_pp[stage]));

    json_t *parallel = kv_json_with_count(json_object(), "tp", layout->tp);
    parallel = kv_json_with_count(parallel, "pp", layout->pp);
    parallel = kv_json_with_count(parallel, "cp", layout->cp);
    parallel = kv_json_with_nonzero(parallel, "cp_interleave", layout->cp_interleave);
    parallel = kv_json_with(parallel, "layers_per_pp", stages);
    parallel = kv_json_with(parallel, "attention_dp", json_boolean(layout->attention_dp));
    parallel = kv_json_with_count(parallel, "dp_size", layout->dp_size);
    return kv_json_with_count(parallel, "dp_rank", layout->dp_rank);
}

json_t *kv_layout_to_json(const kv_layout *layout)
{
    json_t *cache = kv_json_with_label(json_object(), "model_id", layout->model_id);
    cache = kv_json_with_label(cache, "keys", kv_keys_name(layout->keys));
    cache = kv_json_with_label(cache, "dtype", kv_dtype_name(layout->dtype));
    cache = kv_json_with_count(cache, "tokens_per_block", layout->tokens_per_block);
    cache = kv_json_with_label(cache, "order", layout->order);
    cache = kv_json_with(cache, "block_reuse", json_boolean(layout->block_reuse));
    if (layout->fixed_scales)
        cache = kv_json_with(cache, "fixed_scales", json_true());
    cache = kv_json_with(cache, "layers", kv_layers_to_json(layout));
    cache = kv_json_with(cache, "parallel", parallel_to_json(layout));
    cache = kv_json_with_count(cache, "bytes_per_token", kv_layout_bytes_per_token(layout));
    cache =
        kv_json_with_nonzero(cache, "scale_bytes_per_token", kv_layout_token_bytes(layout, KV_SCALE_ROLES));
    cache =
        kv_json_with_nonzero(cache, "cross_bytes_per_token", kv_layout_extra_bytes(layout, KV_LAYER_CROSS));
    cache = kv_json_with_nonzero(cache, "state_bytes", kv_layout_extra_bytes(layout, KV_LAYER_STATE));
    return kv_json_with_nonzero(cache, "indexer_bytes_per_token",
                                kv_layout_token_bytes(layout, KV_INDEXER_ROLES));
}
