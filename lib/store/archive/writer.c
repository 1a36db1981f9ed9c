#include "store/archive/writer.h"

#include "base/json_fields.h"
#include "layout/descriptor.h"
#include "layout/layout_json.h"
#include "store/id_tensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct member_name {
    char text[100];
};

/* The zeros in front make the names sort in the order of the members. */
static struct member_name in_sequence(const struct kv_archive_writer *writer, const char *name)
{
    struct member_name path = {""};
    kv_append(path.text, sizeof path.text, "seq-%08" PRIu64 "/%s", writer->sequences - 1, name);
    return path;
}

static kv_status add_member(struct kv_archive_writer *writer, const char *name, char *bytes, size_t count)
{
    kv_chain_seal(&writer->chain, bytes, count);
    return kv_pack_add(writer->packing, name, bytes, count);
}

/* Consumes `root`. */
static kv_status add_json(struct kv_archive_writer *writer, const char *name, json_t *root)
{
    char *text = root ? json_dumps(root, JSON_INDENT(1)) : NULL;
    json_decref(root);
    if (!text)
        return kv_fail_memory();
    size_t length = strlen(text);
    text[length] = '\n';
    kv_status status = add_member(writer, name, text, length + 1);
    free(text);
    return status;
}

static json_t *manifest_of(const struct kv_archive_writer *writer, bool holds_pool)
{
    json_t *cache = kv_json_with_label(json_object(), "dtype", kv_dtype_name(writer->model->dtype));
    cache = kv_json_with(cache, "layers", kv_layers_to_json(writer->model));
    json_t *root = kv_json_with_count(kv_chain_fields(&writer->chain), "kv", KV_FORMAT_VERSION);
    root = kv_json_with(root, "requires", json_array());
    root = kv_json_with_label(root, "holds", holds_pool ? "pool" : "sequence");
    return kv_json_with(root, "cache", cache);
}

kv_status kv_archive_create(struct kv_archive_writer *writer, const char *path, const kv_layout *model,
                            bool holds_pool, struct kv_deadline deadline)
{
    writer->model = model;
    KV_TRY(kv_pack_open(path, deadline, &writer->packing));
    return add_json(writer, KV_MANIFEST_MEMBER, manifest_of(writer, holds_pool));
}

void kv_archive_writer_close(struct kv_archive_writer *writer)
{
    kv_pack_close(writer->packing);
}

static kv_status add_ids(struct kv_archive_writer *writer, const struct kv_ids *ids,
                         struct kv_safetensors *file)
{
    kv_id_tensors_add(file, ids);
    KV_TRY(kv_safetensors_measure_header(file));
    char *member = malloc(file->data_offset + file->data_bytes);
    if (!member)
        return kv_fail_memory();
    kv_safetensors_put_header(file, member);
    char *keys = mempcpy(member + file->data_offset, ids->values, (size_t)ids->count * ids->width);
    if (ids->key_count)
        memcpy(keys, ids->keys, ids->key_count * sizeof *ids->keys);
    kv_status status = add_member(writer, in_sequence(writer, KV_IDS_MEMBER).text, member,
                                  file->data_offset + file->data_bytes);
    free(member);
    return status;
}

kv_status kv_archive_add_sequence(struct kv_archive_writer *writer, const struct kv_filed_seq *seq)
{
    writer->sequences++;
    writer->layer_parts = 0;
    KV_TRY(
        add_json(writer, in_sequence(writer, KV_ABOUT_MEMBER).text,
                 kv_json_with(kv_chain_fields(&writer->chain), "seq", kv_about_to_json(writer->model, seq))));
    if (!seq->shape.ids.count)
        return KV_OK;

    struct kv_safetensors file = {
        .header = kv_json_with(json_object(), KV_METADATA, kv_chain_fields(&writer->chain))};
    kv_status status = add_ids(writer, &seq->shape.ids, &file);
    json_decref(file.header);
    return status;
}

static struct member_name next_part_name(struct kv_archive_writer *writer, const struct kv_part *part)
{
    char name[64];
    if (writer->model_layer != writer->model->model_layer[part->layer])
        writer->layer_parts = 0;
    writer->model_layer = writer->model->model_layer[part->layer];
    snprintf(name, sizeof name, KV_PART_PREFIX "%04u.%06" PRIu64 KV_PART_SUFFIX, writer->model_layer,
             writer->layer_parts++);
    return in_sequence(writer, name);
}

kv_status kv_archive_add_part(struct kv_archive_writer *writer, const struct kv_part *part, char *buffer)
{
    json_t *metadata = kv_json_with(kv_chain_fields(&writer->chain), "first_token",
                                    json_sprintf("%" PRIu64, part->tokens.first));
    struct kv_safetensors file = {.header = kv_json_with(json_object(), KV_METADATA, metadata)};
    kv_part_add_tensors(part, writer->model, &file);
    kv_status status = kv_safetensors_measure_header(&file);
    char *member = buffer + KV_PART_HEADROOM - file.data_offset;
    if (!status)
        kv_safetensors_put_header(&file, member);
    json_decref(file.header);
    return status ? status
                  : add_member(writer, next_part_name(writer, part).text, member,
                               file.data_offset + file.data_bytes);
}

kv_status kv_archive_finish(struct kv_archive_writer *writer, bool awaits_reader)
{
    KV_TRY(add_json(writer, KV_TRAILER_MEMBER,
                    kv_json_with_count(kv_chain_fields(&writer->chain), "sequences", writer->sequences)));
    return kv_pack_finish(writer->packing, awaits_reader);
}
