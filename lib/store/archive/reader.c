#include "store/archive/reader.h"

#include "base/json_fields.h"
#include "base/json_reader.h"
#include "layout/descriptor.h"
#include "layout/layout_json.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MOST_ID_BYTES (1024 * KV_MIB) /* no pool takes more */

enum kind { MANIFEST = 1, ABOUT = 2, IDS = 4, PART = 8, TRAILER = 16 };

/* Folders do not count, so an archive may be unpacked and packed again. 0 for a member of no concern. */
static enum kind kind_of(const char *path)
{
    const char *name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    if (strncmp(name, KV_PART_PREFIX, strlen(KV_PART_PREFIX)) == 0 && kv_ends_with(name, KV_PART_SUFFIX))
        return PART;
    return strcmp(name, KV_MANIFEST_MEMBER) == 0  ? MANIFEST
           : strcmp(name, KV_ABOUT_MEMBER) == 0   ? ABOUT
           : strcmp(name, KV_IDS_MEMBER) == 0     ? IDS
           : strcmp(name, KV_TRAILER_MEMBER) == 0 ? TRAILER
                                                  : 0;
}

static kv_status refuse_end(const struct kv_archive_reader *reader)
{
    return reader->model ? kv_fail(KV_DAMAGED, "the archive is cut short after %s", reader->member)
                         : kv_fail(KV_INVALID, "it is no archive of a cache: it has no " KV_MANIFEST_MEMBER);
}

static kv_status refuse_order(const struct kv_archive_reader *reader)
{
    if (!reader->model)
        return kv_fail(KV_INVALID,
                       "%s comes before " KV_MANIFEST_MEMBER
                       "; the members must be in the order of their names",
                       reader->member);
    return kv_fail(KV_DAMAGED,
                   "the archive is damaged: a member is missing before %s, or that is out of order",
                   reader->member);
}

static kv_status next_member(struct kv_archive_reader *reader, unsigned kinds, struct kv_member *member)
{
    do {
        kv_status status = kv_untar_next(reader->unpacking, member);
        if (status)
            return *reader->member ? kv_context(status, "after %s", reader->member) : status;
        if (!member->path)
            return refuse_end(reader);
        kv_copy_text(reader->member, sizeof reader->member, member->path);
    } while (!kind_of(member->path));
    return kind_of(member->path) & kinds ? KV_OK : refuse_order(reader);
}

/* A size is judged by the header that declares it, so no bomb gets to go off. */
static kv_status check_size(const struct kv_member *member, uint64_t most)
{
    if (member->size > most)
        return kv_fail(KV_TOO_LARGE, "it has %s, but can need at most %s, as in a decompression bomb",
                       kv_size_text(member->size).text, kv_size_text(most).text);
    return KV_OK;
}

/* *bytes is to be freed even after a failure. */
static kv_status allocate_for(const struct kv_member *member, uint64_t most, char **bytes)
{
    KV_TRY(check_size(member, most));
    *bytes = malloc(member->size + 1);
    return *bytes ? KV_OK : kv_fail_memory();
}

/* What cannot even be parsed has no checksum to tell of its damage. */
static kv_status as_damage(kv_status status)
{
    return status == KV_INVALID ? kv_context(KV_DAMAGED, "it is damaged") : status;
}

/* A later version may have other checksums, so the version comes first. */
static kv_status read_text(struct kv_archive_reader *reader, struct kv_member *member, char *text,
                           json_t **root)
{
    KV_TRY(kv_untar_read(member, text, member->size));
    KV_TRY(as_damage(kv_json_parse(text, member->size, root)));
    if (!reader->model && !kv_json_field(*root, "kv") && !kv_json_field(*root, "holds"))
        return kv_fail(KV_INVALID, "it is no manifest of kv-archive(5)");
    if (!reader->model)
        KV_TRY(as_damage(kv_format_check_json(*root)));
    return kv_chain_read(&reader->chain, *root, member, text);
}

static kv_status read_json(struct kv_archive_reader *reader, struct kv_member *member,
                           kv_status (*take)(struct kv_archive_reader *, const json_t *))
{
    char *text = NULL;
    json_t *root = NULL;
    kv_status status = allocate_for(member, KV_MOST_JSON_BYTES, &text);
    if (!status)
        status = read_text(reader, member, text, &root);
    if (!status)
        status = take(reader, root);
    json_decref(root);
    free(text);
    return status ? kv_context(status, "%s", reader->member) : KV_OK;
}

static kv_status read_tensors(struct kv_archive_reader *reader, struct kv_member *member, char *bytes,
                              struct kv_safetensors *file)
{
    KV_TRY(kv_untar_read(member, bytes, KV_MOST_HEADER_BYTES));
    KV_TRY(
        as_damage(kv_safetensors_parse(bytes, member->size, KV_MOST_HEADER_BYTES - sizeof(uint64_t), file)));
    return kv_chain_read(&reader->chain, json_object_get(file->header, KV_METADATA), member, bytes);
}

static kv_status take_manifest(struct kv_archive_reader *reader, const json_t *root)
{
    const char *holds = "";
    json_t *cache = NULL;
    KV_TRY(kv_json_string(root, "holds", &holds));
    reader->holds_pool = strcmp(holds, "pool") == 0;
    if (!reader->holds_pool && strcmp(holds, "sequence") != 0)
        return kv_fail(KV_INVALID, "holds is %s, and must be sequence or pool",
                       kv_json_text(json_object_get(root, "holds")).text);
    KV_TRY(kv_json_require(root, "cache"));
    KV_TRY(kv_json_object(root, "cache", &cache));
    KV_TRY_IN(kv_json_require(cache, "dtype"), "cache");
    return kv_layout_from_json(cache, &reader->model);
}

static kv_status refuse_start(const struct kv_inflow *inflow)
{
    if (!kv_inflow_is_compressed(inflow))
        return kv_fail(KV_DAMAGED, "the archive is cut short or damaged in its first header");
    return kv_fail(KV_INVALID,
                   "its %s data holds no tar archive; if that is an exchange file, decompress it first",
                   kv_inflow_compression(inflow));
}

kv_status kv_archive_open(struct kv_archive_reader *reader, struct kv_inflow *inflow)
{
    struct kv_member member;
    reader->inflow = inflow;
    kv_status status = kv_untar_open(inflow, &reader->unpacking);
    if (status)
        return status == KV_INVALID ? refuse_start(inflow) : status;
    KV_TRY(next_member(reader, MANIFEST, &member));
    return read_json(reader, &member, take_manifest);
}

void kv_archive_reader_close(struct kv_archive_reader *reader)
{
    kv_untar_close(reader->unpacking);
    kv_id_tensors_free(&reader->ids);
    kv_layout_free(reader->model);
}

static kv_status take_ids(struct kv_archive_reader *reader, const char *bytes,
                          const struct kv_safetensors *file)
{
    struct kv_ids *ids = &reader->seq.shape.ids;
    struct kv_ids declared = *ids;
    KV_TRY(kv_id_tensors_find(file, &reader->ids, ids));
    if (ids->count != declared.count || ids->key_count != declared.key_count)
        return kv_fail(KV_INVALID,
                       "it has %u token ids and %u extra keys, but " KV_ABOUT_MEMBER " says %u and %u",
                       ids->count, ids->key_count, declared.count, declared.key_count);
    for (const struct kv_id_array *array = reader->ids.of; array < reader->ids.of + KV_ID_ARRAYS; array++)
        if (array->bytes)
            memcpy(array->at, bytes + array->offset, array->bytes);
    return kv_ids_check_keys(ids, 0);
}

static kv_status read_ids(struct kv_archive_reader *reader)
{
    const struct kv_ids *ids = &reader->seq.shape.ids;
    uint64_t most = ids->count * sizeof(int64_t) + ids->key_count * sizeof *ids->keys + KV_MOST_HEADER_BYTES;
    struct kv_safetensors file = {0};
    struct kv_member member;
    char *bytes = NULL;
    KV_TRY(next_member(reader, IDS, &member));
    kv_status status = allocate_for(&member, kv_min(most, MOST_ID_BYTES), &bytes);
    if (!status)
        status = read_tensors(reader, &member, bytes, &file);
    if (!status)
        status = take_ids(reader, bytes, &file);
    json_decref(file.header);
    free(bytes);
    return status ? kv_context(status, "%s", reader->member) : KV_OK;
}

static kv_status take_about(struct kv_archive_reader *reader, const json_t *root)
{
    json_t *about = NULL;
    if (reader->sequences++ && !reader->holds_pool)
        return kv_fail(KV_INVALID, "it is a second sequence, but the manifest tells of one");
    KV_TRY(kv_json_object(root, "seq", &about));
    KV_TRY_IN(kv_about_from_json(about, reader->model, &reader->seq), "seq");
    reader->walk =
        (struct kv_part_walk){reader->model, &reader->seq.shape.extent, .dtype = reader->model->dtype};
    return KV_OK;
}

static kv_status take_trailer(struct kv_archive_reader *reader, const json_t *root)
{
    uint64_t sequences;
    KV_TRY(kv_json_as_u64(json_object_get(root, "sequences"), "sequences", INT64_MAX, &sequences));
    if (sequences != reader->sequences)
        return kv_fail(KV_INVALID, "sequences is %" PRIu64 ", but the archive has %" PRIu64, sequences,
                       reader->sequences);
    return KV_OK;
}

kv_status kv_archive_next_sequence(struct kv_archive_reader *reader, bool *found)
{
    struct kv_member member;
    kv_id_tensors_free(&reader->ids);
    KV_TRY(next_member(reader, reader->sequences || reader->holds_pool ? ABOUT | TRAILER : ABOUT, &member));
    *found = kind_of(member.path) == ABOUT;
    KV_TRY(read_json(reader, &member, *found ? take_about : take_trailer));
    if (!*found)
        return kv_untar_expect_end(reader->unpacking);
    return reader->seq.shape.ids.count || reader->seq.shape.ids.key_count ? read_ids(reader) : KV_OK;
}

uint64_t kv_archive_room(const kv_layout *model)
{
    return KV_MOST_HEADER_BYTES + kv_slab_capacity(model, model->dtype, KV_MOST_PART_BYTES);
}

static kv_status read_part(struct kv_archive_reader *reader, struct kv_member *member, char *buffer,
                           struct kv_part *part)
{
    KV_TRY(check_size(member, KV_MOST_HEADER_BYTES + kv_part_bytes(part, reader->model)));
    kv_inflow_allow(reader->inflow, member->size);

    struct kv_safetensors file = {0};
    kv_status status = read_tensors(reader, member, buffer, &file);
    if (!status)
        status = kv_part_find_tensors(part, reader->model, &file);
    json_decref(file.header);
    return status;
}

kv_status kv_archive_next_part(struct kv_archive_reader *reader, char *buffer, struct kv_part *part)
{
    struct kv_member member;
    *part = kv_part_walk_peek(&reader->walk, KV_MOST_PART_BYTES);
    if (!kv_range_length(part->tokens))
        return KV_OK;
    KV_TRY(next_member(reader, PART, &member));
    member.is_streaming = reader->streams_parts;
    KV_TRY_IN(read_part(reader, &member, buffer, part), "%s", reader->member);
    kv_part_walk_pass(&reader->walk, part);
    return KV_OK;
}
