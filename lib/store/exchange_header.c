#include "store/exchange_header.h"

#include "base/json_fields.h"
#include "layout/descriptor.h"
#include "layout/layout_json.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define UNSAID UINT64_MAX

/* Other programs put their own things into the metadata; it is ours only if it has our version. */
static const json_t *our_metadata(const struct kv_exchange *file)
{
    const json_t *metadata = json_object_get(file->container.header, KV_METADATA);
    return kv_json_field(metadata, "kv") ? metadata : NULL;
}

static kv_status read_number(const json_t *metadata, const char *key, uint64_t *number)
{
    const char *text = NULL;
    KV_TRY(kv_json_string(metadata, key, &text));
    if (!text)
        return KV_OK;
    *number = strtoull(text, NULL, 10);
    if (!*text || text[strspn(text, "0123456789")] || *number > KV_MAX_TOKENS)
        return kv_fail(KV_INVALID, "%s is '%.40s', and must be a whole number below 2^32", key, text);
    return KV_OK;
}

static kv_status read_metadata(struct kv_exchange *file, const json_t *metadata)
{
    uint64_t version = KV_FORMAT_VERSION;
    const char *features = NULL;
    KV_TRY(read_number(metadata, "kv", &version));
    KV_TRY(kv_json_string(metadata, "requires", &features));
    KV_TRY(kv_format_check(version, features));

    struct kv_identity *identity = &file->shape.identity;
    KV_TRY(kv_json_label(metadata, "id", file->id));
    KV_TRY(kv_json_label(metadata, "rank", file->rank));
    KV_TRY(kv_json_label(metadata, "model_id", identity->model_id));
    KV_TRY(kv_json_label(metadata, "adapter", identity->adapter));
    KV_TRY(kv_json_label(metadata, "salt", identity->salt));
    KV_TRY(kv_keys_from_json(metadata, &identity->keys));
    KV_TRY(read_number(metadata, "first_position", &identity->first_position));
    KV_TRY(read_number(metadata, "tokens", &file->shape.extent.tokens));
    KV_TRY(read_number(metadata, "window", &file->shape.extent.window));
    KV_TRY(read_number(metadata, "sinks", &file->shape.extent.sinks));
    KV_TRY(read_number(metadata, "evicted_tokens", &file->shape.extent.evicted));

    KV_TRY(kv_json_label(metadata, "digest", file->digest));
    if (*file->digest && strncmp(file->digest, "xxh64:", strlen("xxh64:")) != 0)
        return kv_fail(KV_UNSUPPORTED, "the digest '%s' is of an unknown algorithm", file->digest);
    return KV_OK;
}

/* Only a file that records its length can have fewer ids than tokens. */
static kv_status read_token_ids(struct kv_exchange *file)
{
    struct kv_shape *shape = &file->shape;
    KV_TRY(kv_id_tensors_find(&file->container, &file->ids, &shape->ids));
    if (shape->extent.tokens == UNSAID && shape->ids.values)
        shape->extent.tokens = shape->ids.count;
    if (shape->ids.count > shape->extent.tokens)
        return kv_fail(KV_INVALID, "the tensor tokens has %u ids, but the cache has %" PRIu64 " tokens",
                       shape->ids.count, shape->extent.tokens);
    for (const struct kv_id_array *array = file->ids.of; array < file->ids.of + KV_ID_ARRAYS; array++)
        KV_TRY(kv_read_at(file->input, array->at, array->bytes, array->offset));
    return kv_ids_check_keys(&shape->ids, 0);
}

kv_status kv_exchange_find_rows(const struct kv_exchange *file, const char *name, struct kv_tensor *tensor)
{
    kv_status status = kv_safetensors_find(&file->container, name, tensor);
    if (status)
        return status == KV_NOT_FOUND ? KV_INVALID : status;
    if (tensor->rank == 4 && tensor->shape[0] == 1)
        memmove(tensor->shape, tensor->shape + 1, --tensor->rank * sizeof *tensor->shape);
    if (tensor->rank != 3)
        return kv_fail(KV_INVALID,
                       "%s has the shape %s, not [heads, tokens, dim] with at most a batch axis of 1", name,
                       kv_tensor_shape_text(tensor).text);
    return KV_OK;
}

bool kv_exchange_has(const struct kv_exchange *file, const char *name)
{
    return json_object_get(file->container.header, name) != NULL;
}

kv_status kv_exchange_find_keys(const struct kv_exchange *file, uint32_t index, bool cross,
                                struct kv_layer *layer, struct kv_tensor *keys)
{
    for (layer->kind = cross ? KV_LAYER_CROSS : KV_LAYER_ATTENTION;
         layer->kind <= (cross ? KV_LAYER_CROSS : KV_LAYER_MLA); layer->kind++) {
        struct kv_tensor_name name = kv_exchange_name(layer, index, KV_KEY);
        if (kv_exchange_has(file, name.text))
            return kv_exchange_find_rows(file, name.text, keys);
    }
    layer->kind = KV_LAYER_NONE;
    return KV_OK;
}

/* The first keys give the dtype, and the longest the length. */
static kv_status survey_keys(struct kv_exchange *file, bool cross, uint64_t *longest)
{
    for (uint32_t index = 0; index < KV_MAX_LAYERS; index++) {
        struct kv_layer layer;
        struct kv_tensor keys;
        KV_TRY(kv_exchange_find_keys(file, index, cross, &layer, &keys));
        if (!kv_layer_has_cache(&layer))
            continue;
        *longest = kv_max(*longest, keys.shape[1]);
        if (!file->share.dtype)
            file->share.dtype = kv_safetensors_dtype(keys.dtype);
        if (!file->share.dtype)
            return kv_fail(KV_INVALID,
                           "%s is %.20s, which is none of F32, F16, BF16, F8_E4M3, F8_E5M2 and I8",
                           kv_exchange_name(&layer, index, KV_KEY).text, keys.dtype);
    }
    return KV_OK;
}

static bool has_states(const struct kv_exchange *file)
{
    for (void *at = json_object_iter(file->container.header); at;
         at = json_object_iter_next(file->container.header, at))
        if (strncmp(json_object_iter_key(at), "layers.", strlen("layers.")) == 0 &&
            strstr(json_object_iter_key(at), ".state."))
            return true;
    return false;
}

kv_status kv_exchange_read_sequence(struct kv_exchange *file)
{
    struct kv_extent *extent = &file->shape.extent;
    uint64_t longest = 0;
    extent->tokens = UNSAID;
    KV_TRY_IN(read_metadata(file, our_metadata(file)), "metadata");
    KV_TRY(survey_keys(file, false, &longest));
    bool has_keys = file->share.dtype;
    KV_TRY(survey_keys(file, true, &extent->encoder_tokens));
    if (!file->share.dtype && !has_states(file))
        return kv_fail(KV_INVALID, "no tensor is named like layers.0.key, layers.0.latent or "
                                   "layers.0.state.NAME; see kv-exchange(5)");
    if (!*file->rank)
        KV_TRY(read_token_ids(file));
    if (extent->tokens == UNSAID && !has_keys && !*file->rank)
        return kv_fail(KV_INVALID,
                       "without keys, it needs a tensor named tokens to tell its length; see kv-exchange(5)");
    if (extent->tokens == UNSAID)
        extent->tokens = longest + extent->evicted;
    return KV_OK;
}

static kv_status parse_recorded_model(const char *layers, kv_layout **model)
{
    if (strlen(layers) > KV_MIB)
        return kv_fail(KV_INVALID, "metadata: layers has %s, and the limit is 1 MiB",
                       kv_size_text(strlen(layers)).text);
    json_t *cache = kv_json_with(json_object(), "layers", json_loads(layers, 0, NULL));
    kv_status status = kv_layout_from_json(cache, model);
    json_decref(cache);
    return status ? kv_context(status, "metadata") : KV_OK;
}

static kv_status read_own_model(const struct kv_exchange *file, const char *layers, kv_layout **own)
{
    if (layers)
        return parse_recorded_model(layers, own);
    KV_TRY(kv_layout_draft(own));
    return kv_exchange_infer_model(file, *own);
}

bool kv_exchange_has_geometry(const struct kv_exchange *file)
{
    return kv_json_field(our_metadata(file), "layers") != NULL;
}

kv_status kv_exchange_read_model(struct kv_exchange *file, const kv_layout *model)
{
    const char *layers = NULL;
    kv_layout *own = NULL;
    KV_TRY(kv_json_string(our_metadata(file), "layers", &layers));
    kv_status status = layers || !model ? read_own_model(file, layers, &own) : KV_OK;
    if (!status && own && model)
        status = kv_layout_check_transfer(own, model, KV_ALLOW_LOSSY);

    const kv_layout *chosen = model ? model : own;
    if (chosen)
        file->model = *chosen;
    file->model.dtype = file->share.dtype = file->share.dtype ? file->share.dtype : file->model.dtype;
    kv_layout_free(own);
    return status;
}
