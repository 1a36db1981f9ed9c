/* All of a sequence but its values and its token ids. */
#include "base/json_fields.h"
#include "layout/layout_json.h"
#include "store/archive/format.h"

/* Groups are no part of the format, so this has an entry for each of the model's layers. */
static json_t *with_retention(json_t *seq, const kv_layout *model, const struct kv_extent *extent)
{
    json_t *firsts = json_array();
    bool has_dropped = false;
    for (uint32_t index = 0; index < model->depth; index++) {
        uint32_t layer = model->first_of[index];
        uint32_t first =
            kv_layer_is_self_attention(&model->layers[layer]) ? extent->first[model->group_of[layer]] : 0;
        has_dropped = has_dropped || first;
        firsts = kv_json_pushed(firsts, json_integer(first));
    }
    if (has_dropped)
        return kv_json_with(seq, "retained_from", firsts);
    json_decref(firsts);
    return seq;
}

json_t *kv_about_to_json(const kv_layout *model, const struct kv_filed_seq *seq)
{
    json_t *about = kv_shape_to_json(&seq->shape, seq->id);
    if (seq->has_dp_rank)
        about = kv_json_with_count(about, "dp_rank", seq->shape.dp_rank);
    if (seq->is_paused)
        about = kv_json_with(about, "paused", json_true());
    about = kv_json_with_label(about, "shares_prefix_with", seq->kin);
    return with_retention(about, model, &seq->shape.extent);
}

static kv_status read_retention(const json_t *about, const kv_layout *model, struct kv_extent *extent)
{
    json_t *firsts = NULL;
    KV_TRY(kv_json_array(about, "retained_from", &firsts));
    if (firsts && json_array_size(firsts) != model->depth)
        return kv_fail(KV_INVALID, "retained_from has %zu entries, but the model has %u layers",
                       json_array_size(firsts), model->depth);
    for (uint32_t index = 0; firsts && index < model->depth; index++) {
        uint32_t layer = model->first_of[index];
        uint32_t group = model->group_of[layer];
        uint32_t first;
        KV_TRY(kv_json_as_u32(json_array_get(firsts, index), "an entry of retained_from", &first));
        if (!kv_layer_is_self_attention(&model->layers[layer]))
            continue;
        if (layer > model->group_example[group] && first != extent->first[group])
            return kv_fail(KV_INVALID,
                           "retained_from is %u for layer %u, and %u for the like layers before it", first,
                           index, extent->first[group]);
        extent->first[group] = first;
    }
    return KV_OK;
}

static kv_status read_count(const json_t *about, const char *key, uint64_t *count)
{
    const json_t *field = kv_json_field(about, key);
    return field ? kv_json_as_u64(field, key, KV_MAX_TOKENS, count) : KV_OK;
}

static kv_status read_extent(const json_t *about, const kv_layout *model, struct kv_extent *extent)
{
    KV_TRY(kv_json_require(about, "tokens"));
    KV_TRY(read_count(about, "tokens", &extent->tokens));
    KV_TRY(read_count(about, "encoder_tokens", &extent->encoder_tokens));
    KV_TRY(read_count(about, "window", &extent->window));
    KV_TRY(read_count(about, "sinks", &extent->sinks));
    KV_TRY(read_count(about, "evicted_tokens", &extent->evicted));
    KV_TRY(read_retention(about, model, extent));
    if (!kv_extent_is_valid(extent, model))
        return kv_fail(KV_INVALID, "tokens, encoder_tokens, window, sinks, evicted_tokens and retained_from "
                                   "do not fit each other and the model");
    return KV_OK;
}

static kv_status read_identity(const json_t *about, struct kv_identity *identity)
{
    KV_TRY(kv_json_label(about, "model_id", identity->model_id));
    KV_TRY(kv_json_label(about, "adapter", identity->adapter));
    KV_TRY(kv_json_label(about, "salt", identity->salt));
    KV_TRY(kv_keys_from_json(about, &identity->keys));
    return read_count(about, "first_position", &identity->first_position);
}

kv_status kv_about_from_json(const json_t *about, const kv_layout *model, struct kv_filed_seq *seq)
{
    *seq = (struct kv_filed_seq){.has_dp_rank = kv_json_field(about, "dp_rank") != NULL};
    struct kv_shape *shape = &seq->shape;
    KV_TRY(kv_json_label(about, "id", seq->id));
    if (!*seq->id)
        return kv_fail(KV_INVALID, "id is missing");
    KV_TRY(kv_json_u32(about, "dp_rank", &shape->dp_rank));
    KV_TRY(kv_json_bool(about, "paused", &seq->is_paused));
    KV_TRY(kv_json_label(about, "shares_prefix_with", seq->kin));
    KV_TRY(kv_json_u32(about, "token_ids", &shape->ids.count));
    KV_TRY(kv_json_u32(about, "extra_keys", &shape->ids.key_count));
    KV_TRY(read_identity(about, &shape->identity));
    KV_TRY(read_extent(about, model, &shape->extent));
    if (shape->ids.count > shape->extent.tokens)
        return kv_fail(KV_INVALID, "token_ids is %u, which is more than its tokens", shape->ids.count);
    return KV_OK;
}
