/* What reading and writing an exchange file have in common: its names, and moving segments. */
#include "store/exchange.h"

#include "base/json_fields.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct kv_tensor_name kv_exchange_name(const struct kv_layer *layer, uint32_t index, kv_role role)
{
    const char *const parts[] = {layer->kind == KV_LAYER_MLA ? "latent" : "key", "value", "indexer"};
    struct kv_tensor_name name;
    if (layer->kind == KV_LAYER_STATE)
        snprintf(name.text, sizeof name.text, "layers.%u.state.%s", index, layer->name);
    else
        snprintf(name.text, sizeof name.text, "layers.%u.%s%s%s", index,
                 layer->kind == KV_LAYER_CROSS ? "cross_" : "", parts[role % KV_DATA_ROLES],
                 role >= KV_DATA_ROLES ? "_scale" : "");
    return name;
}

kv_status kv_exchange_allocate(struct kv_exchange **file)
{
    *file = calloc(1, sizeof **file);
    if (!*file)
        return kv_fail_memory();
    (*file)->input = (*file)->output.fd = -1;
    return KV_OK;
}

void kv_exchange_close(struct kv_exchange *file)
{
    if (!file)
        return;
    kv_close(&file->input);
    kv_draft_close(&file->output);
    json_decref(file->container.header);
    kv_id_tensors_free(&file->ids);
    free(file);
}

json_t *kv_exchange_to_json(const struct kv_exchange *file)
{
    json_t *about = kv_json_with_label(json_object(), "format", "exchange");
    about = kv_json_with_count(about, "bytes", file->container.data_offset + file->container.data_bytes);
    return *file->rank ? kv_json_with_count(about, "rank", strtoull(file->rank, NULL, 10)) : about;
}

struct kv_route kv_exchange_route(const struct kv_exchange *file)
{
    return (struct kv_route){&file->model, &file->shape.extent, file->share, file->share, KV_WHOLE_SCOPE};
}

kv_status kv_for_each_slab(const struct kv_route *route, kv_slab_task *task, void *context)
{
    uint64_t capacity = kv_round_up(kv_slab_capacity(route->model, route->to.dtype, KV_SLAB_BYTES), 64);
    void *buffer = aligned_alloc(64, capacity);
    if (!buffer)
        return kv_fail_memory();

    struct kv_cutter cutter;
    kv_cutter_init(&cutter, route, route->to.dtype, capacity);
    kv_status status = KV_OK;
    for (struct kv_segment segment; !status && kv_cutter_next(&cutter, capacity, &segment);)
        status = task(context, &segment, buffer);
    free(buffer);
    return status;
}

/* One head's rows of a segment: adjacent in the buffer, and in the file too unless they are broadcast. */
struct strip {
    const struct kv_stored *stored;
    char *at;
    uint64_t bytes;
    uint64_t offset;
};

static kv_status for_each_strip(const struct kv_exchange *file, const struct kv_segment *segment,
                                void *buffer,
                                kv_status (*move)(const struct kv_exchange *, const struct strip *))
{
    struct kv_planes planes = kv_segment_planes(segment, buffer);
    uint64_t slot = kv_deal_slot(kv_share_paging(&file->share, &file->model.layers[segment->layer]).deal,
                                 segment->tokens.first);
    for (kv_role role = 0; role < KV_ROLES; role++) {
        const struct kv_stored *stored = &file->stored[segment->layer][role];
        struct strip strip = {stored, (char *)planes.of[role].base, (uint64_t)planes.of[role].head_stride,
                              stored->offset + kv_table_place(&stored->slots, slot) * stored->token_stride};
        for (uint64_t head = 0; strip.bytes && head < kv_range_length(segment->heads); head++) {
            KV_TRY(move(file, &strip));
            strip.at += strip.bytes;
            strip.offset += stored->head_stride;
        }
    }
    return KV_OK;
}

static kv_status read_strip(const struct kv_exchange *file, const struct strip *strip)
{
    if (strip->stored->token_stride)
        return kv_read_at(file->input, strip->at, strip->bytes, strip->offset);

    float scale = 1;
    if (strip->stored->present)
        KV_TRY(kv_read_at(file->input, &scale, sizeof scale, strip->offset));
    for (uint64_t at = 0; at < strip->bytes; at += sizeof scale)
        memcpy(strip->at + at, &scale, sizeof scale);
    return KV_OK;
}

static kv_status write_strip(const struct kv_exchange *file, const struct strip *strip)
{
    if (!strip->stored->present)
        return KV_OK;
    return kv_write_at(file->output.fd, strip->at, strip->bytes, file->container.data_offset + strip->offset);
}

kv_status kv_exchange_read(const struct kv_exchange *file, const struct kv_segment *segment, void *buffer)
{
    return for_each_strip(file, segment, buffer, read_strip);
}

kv_status kv_exchange_write(const struct kv_exchange *file, const struct kv_segment *segment, void *buffer)
{
    return for_each_strip(file, segment, buffer, write_strip);
}

kv_status kv_exchange_check_digest(const struct kv_exchange *file, uint64_t sum)
{
    struct kv_digest_text found = kv_digest_text(sum, file->shape.extent.tokens, file->share.dtype);
    if (*file->digest && strcmp(file->digest, found.text) != 0)
        return kv_fail(KV_DAMAGED,
                       "the contents have the digest %s, but the file records %s; it is damaged, or "
                       "was edited and kept its old metadata",
                       found.text, file->digest);
    return KV_OK;
}
