/* Opens an exchange file: gives every tensor its place in the model, or refuses it by name. */
#include "store/exchange_header.h"

#include <inttypes.h>
#include <string.h>

#define UNSEEN UINT64_MAX

/* How many tokens the tensors of each group hold. */
struct lengths {
    uint64_t of[KV_MAX_GROUPS];
};

static kv_status check_dtype(const char *name, const struct kv_tensor *tensor, kv_dtype dtype)
{
    if (kv_safetensors_dtype(tensor->dtype) == dtype)
        return KV_OK;
    return kv_fail(KV_INVALID, "%s is %.20s, and must be %s to go with the file's other tensors", name,
                   tensor->dtype, kv_safetensors_dtype_name(dtype));
}

/* Transformers keeps one token less than the window, since the next query sees no more. */
static kv_status check_length(const char *name, uint64_t length, const struct kv_extent *extent,
                              const struct kv_layer *layer, uint64_t *seen)
{
    uint32_t window = layer->window;
    uint64_t evicted = kv_layer_is_self_attention(layer) ? extent->evicted : 0;
    uint64_t tokens = kv_extent_end(extent, layer) - evicted;
    uint64_t least = window ? kv_min(tokens, window - 1) : tokens;
    if (length < least || length > tokens)
        return kv_fail(KV_INVALID, "%s has %" PRIu64 " tokens, but the %s has %" PRIu64 "%s%s", name, length,
                       layer->kind == KV_LAYER_CROSS ? "encoder" : "sequence", tokens,
                       evicted ? " that are not evicted" : "",
                       window && length < least ? ", and the layer's window needs more of them" : "");
    if (*seen != UNSEEN && *seen != length)
        return kv_fail(KV_INVALID, "%s has %" PRIu64 " tokens, but the like tensors before it have %" PRIu64,
                       name, length, *seen);
    *seen = length;
    return KV_OK;
}

static kv_status place_rows(struct kv_exchange *file, uint32_t index, kv_role role, uint64_t *length)
{
    const struct kv_layer *layer = &file->model.layers[index];
    struct kv_row row = kv_layer_row(layer, file->share.dtype, role);
    struct kv_tensor_name name = kv_exchange_name(layer, file->model.model_layer[index], role);
    struct kv_tensor tensor;
    KV_TRY(kv_exchange_find_rows(file, name.text, &tensor));
    if (layer->rows &&
        (tensor.shape[0] != layer->kv_heads || tensor.shape[1] != layer->rows || tensor.shape[2] != row.dim))
        return kv_fail(KV_MISMATCH, "%s has the shape %s, but the state is [%u, %u, %u]", name.text,
                       kv_tensor_shape_text(&tensor).text, layer->kv_heads, layer->rows, row.dim);
    if (tensor.shape[0] != layer->kv_heads || tensor.shape[2] != row.dim)
        return kv_fail(
            KV_MISMATCH,
            "%s has the shape %s, but the layer needs [%u, tokens, %u] (kv_heads, tokens, head_dim)",
            name.text, kv_tensor_shape_text(&tensor).text, layer->kv_heads, row.dim);
    KV_TRY(check_dtype(name.text, &tensor, row.dtype));
    const struct kv_extent *extent = &file->shape.extent;
    uint64_t end = kv_extent_end(extent, layer);
    bool slides = kv_layer_is_self_attention(layer);
    KV_TRY(check_length(name.text, tensor.shape[1], extent, layer, length));

    file->stored[index][role] =
        (struct kv_stored){true,
                           tensor.offset,
                           {.skipped_slots = end - *length, slides ? extent->sinks : 0},
                           *length * kv_row_bytes(row),
                           kv_row_bytes(row)};
    return KV_OK;
}

/* A scale may be absent, or one for the layer or for each head, as vLLM's are. */
static kv_status place_scales(struct kv_exchange *file, uint32_t index, kv_role role, uint64_t *length)
{
    const struct kv_layer *layer = &file->model.layers[index];
    struct kv_tensor_name name = kv_exchange_name(layer, file->model.model_layer[index], role);
    struct kv_tensor tensor;
    if (role == KV_INDEXER_SCALE && layer->indexer_quant_block)
        return place_rows(file, index, role, length);
    if (kv_safetensors_find(&file->container, name.text, &tensor) == KV_NOT_FOUND)
        return KV_OK;

    bool per_head =
        tensor.elements == layer->kv_heads && tensor.rank > 0 && tensor.shape[0] == layer->kv_heads;
    if (tensor.elements != 1 && !per_head)
        return place_rows(file, index, role, length);
    file->stored[index][role] =
        (struct kv_stored){true, tensor.offset, .head_stride = per_head ? sizeof(float) : 0};
    return check_dtype(name.text, &tensor, KV_F32);
}

static kv_status place_layer(struct kv_exchange *file, uint32_t index, struct lengths *lengths,
                             json_t *unplaced)
{
    const struct kv_layer *layer = &file->model.layers[index];
    uint64_t *length = &lengths->of[file->model.group_of[index]];
    for (kv_role role = 0; role < KV_ROLES; role++) {
        if (!kv_layer_row(layer, file->share.dtype, role).dim)
            continue;
        KV_TRY(role < KV_DATA_ROLES ? place_rows(file, index, role, length)
                                    : place_scales(file, index, role, length));
        json_object_del(unplaced, kv_exchange_name(layer, file->model.model_layer[index], role).text);
    }
    return KV_OK;
}

static kv_status check_window(const struct kv_extent *extent)
{
    if (extent->window && extent->sinks >= extent->window)
        return kv_fail(KV_INVALID, "sinks is %" PRIu64 ", and must be less than the window of %" PRIu64,
                       extent->sinks, extent->window);
    if (extent->evicted && extent->sinks + extent->evicted > extent->tokens)
        return kv_fail(KV_INVALID,
                       "sinks is %" PRIu64 " and evicted_tokens is %" PRIu64
                       ", but the sequence has only %" PRIu64 " tokens",
                       extent->sinks, extent->evicted, extent->tokens);
    if (extent->window && extent->tokens - extent->evicted > extent->window)
        return kv_fail(KV_INVALID, "window is %" PRIu64 ", but %" PRIu64 " tokens are not evicted",
                       extent->window, extent->tokens - extent->evicted);
    return KV_OK;
}

static kv_status place_all(struct kv_exchange *file, json_t *unplaced)
{
    struct kv_extent *extent = &file->shape.extent;
    struct lengths lengths;
    memset(&lengths, 0xFF, sizeof lengths);
    for (uint32_t index = 0; index < file->model.layer_count; index++)
        KV_TRY(place_layer(file, index, &lengths, unplaced));
    for (uint32_t group = 0; group < file->model.group_count; group++)
        if (kv_layer_is_self_attention(kv_group_layer(&file->model, group)) &&
            lengths.of[group] < extent->tokens)
            extent->first[group] = (uint32_t)(extent->tokens - lengths.of[group] + extent->sinks);

    for (void *at = json_object_iter(unplaced); at; at = json_object_iter_next(unplaced, at))
        if (strncmp(json_object_iter_key(at), "layers.", strlen("layers.")) == 0)
            return kv_fail(KV_MISMATCH, "the tensor %.100s has no place in this model of %u layers",
                           json_object_iter_key(at), file->model.depth);
    if (!kv_extent_is_valid(extent, &file->model))
        return kv_fail(KV_INVALID, "the tensors' lengths do not fit the metadata's window, sinks and "
                                   "evicted_tokens, or pass the limit of 2^32 tokens");
    kv_extent_slide(extent, &file->model, 0);
    return KV_OK;
}

kv_status kv_exchange_open(struct kv_exchange *file, uint64_t size)
{
    KV_TRY(kv_safetensors_read(file->input, size, &file->container));
    KV_TRY(kv_exchange_read_sequence(file));
    KV_TRY_IN(check_window(&file->shape.extent), "metadata");
    return KV_OK;
}

kv_status kv_exchange_settle(struct kv_exchange *file, const kv_layout *model)
{
    if (model && *file->rank)
        return kv_fail(KV_MISMATCH, "it holds only rank %s's part of a sequence; write it without --rank",
                       file->rank);
    KV_TRY(kv_exchange_read_model(file, model));
    file->share = kv_share_whole(&file->model, file->share.dtype);

    json_t *unplaced = json_copy(file->container.header);
    kv_status status = unplaced ? place_all(file, unplaced) : kv_fail_memory();
    json_decref(unplaced);
    return status;
}
