/* Lays out a new exchange file. */
#include "base/json_fields.h"
#include "layout/descriptor.h"
#include "layout/layout_json.h"
#include "store/exchange.h"

#include <inttypes.h>
#include <stdlib.h>

/* safetensors allows only strings as metadata. */
static json_t *with_number(json_t *metadata, const char *key, uint64_t number)
{
    return kv_json_with(metadata, key, json_sprintf("%" PRIu64, number));
}

static json_t *with_layers(json_t *metadata, const kv_layout *model)
{
    json_t *runs = kv_layers_to_json(model);
    char *text = runs ? json_dumps(runs, JSON_COMPACT) : NULL;
    metadata = kv_json_with(metadata, "layers", text ? json_string(text) : NULL);
    free(text);
    json_decref(runs);
    return metadata;
}

static json_t *metadata_of(const struct kv_exchange *file, uint64_t sum)
{
    const struct kv_identity *identity = &file->shape.identity;
    json_t *metadata = with_number(json_object(), "kv", KV_FORMAT_VERSION);
    metadata = kv_json_with_label(metadata, "id", file->id);
    metadata = kv_json_with_label(metadata, "model_id", identity->model_id);
    metadata = kv_json_with_label(metadata, "keys", kv_keys_name(identity->keys));
    metadata = kv_json_with_label(metadata, "adapter", identity->adapter);
    metadata = kv_json_with_label(metadata, "salt", identity->salt);
    metadata = with_number(metadata, "first_position", identity->first_position);
    if (*file->rank)
        return kv_json_with_label(metadata, "rank", file->rank);

    metadata = with_number(metadata, "tokens", file->shape.extent.tokens);
    if (file->shape.extent.window || file->shape.extent.sinks || file->shape.extent.evicted) {
        metadata = with_number(metadata, "window", file->shape.extent.window);
        metadata = with_number(metadata, "sinks", file->shape.extent.sinks);
        metadata = with_number(metadata, "evicted_tokens", file->shape.extent.evicted);
    }
    metadata = with_layers(metadata, &file->model);
    return kv_json_with_label(metadata, "digest",
                              kv_digest_text(sum, file->shape.extent.tokens, file->share.dtype).text);
}

static void add_tensors_of_layer(struct kv_exchange *file, uint32_t layer, unsigned roles, unsigned width)
{
    const struct kv_layer *geometry = &file->model.layers[layer];
    struct kv_deal deal = kv_share_paging(&file->share, geometry).deal;
    struct kv_runs runs = kv_extent_retained(&file->shape.extent, &file->model, file->model.group_of[layer]);
    struct kv_range slots = kv_deal_slots(deal, runs.of[KV_MAIN_RUN]);
    uint64_t sinks = kv_deal_slot(deal, runs.of[KV_SINK_RUN].end);
    for (kv_role role = 0; role < KV_ROLES; role++) {
        struct kv_row row = kv_layer_row(geometry, file->share.dtype, role);
        if (!row.dim || kv_dtype_bytes(row.dtype) != width || !(roles & 1U << role))
            continue;
        const uint64_t shape[] = {kv_range_length(kv_share_heads(&file->share, &file->model, layer)),
                                  sinks + kv_range_length(slots), row.dim};
        file->stored[layer][role] = (struct kv_stored){
            .present = true,
            .offset = kv_safetensors_add(
                &file->container, kv_exchange_name(geometry, file->model.model_layer[layer], role).text,
                kv_safetensors_dtype_name(row.dtype), KV_COUNT(shape), shape),
            .slots = {NULL, slots.first - sinks, sinks},
            .head_stride = shape[1] * kv_row_bytes(row),
            .token_stride = kv_row_bytes(row),
        };
    }
}

static kv_status write_header(struct kv_exchange *file, uint64_t sum)
{
    file->container.header = kv_json_with(file->container.header, KV_METADATA, metadata_of(file, sum));
    return kv_safetensors_write_header(file->output.fd, &file->container);
}

kv_status kv_exchange_create(struct kv_exchange *file, const char *path, unsigned roles)
{
    KV_TRY(kv_draft_open(&file->output, path, 0666));
    const struct kv_ids *ids = &file->shape.ids;
    uint64_t id_bytes = (uint64_t)ids->count * ids->width;
    file->container.header = json_object();
    kv_id_tensors_add(&file->container, ids);

    /* Widest first, so that every tensor is aligned: the format allows no padding. */
    for (unsigned width = 4; width > 0; width /= 2)
        for (uint32_t layer = (uint32_t)file->share.layers.first; layer < file->share.layers.end; layer++)
            add_tensors_of_layer(file, layer, roles, width);

    /* A digest's length is fixed, so this header takes the room that the final one needs. */
    KV_TRY(write_header(file, 0));
    KV_TRY(kv_write_at(file->output.fd, ids->values, id_bytes, file->container.data_offset));
    return kv_write_at(file->output.fd, ids->keys, ids->key_count * sizeof *ids->keys,
                       file->container.data_offset + id_bytes);
}

kv_status kv_exchange_publish(struct kv_exchange *file, uint64_t sum)
{
    KV_TRY(write_header(file, sum));
    return kv_draft_publish(&file->output, true);
}
