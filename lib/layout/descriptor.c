#include "layout/descriptor.h"

#include "base/json_fields.h"
#include "base/json_reader.h"
#include "layout/comm.h"
#include "layout/layout_json.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct kv_reader {
    struct kv_json_reader *json;
    char name[KV_PATH_BYTES];
};

json_t *kv_descriptor_root(void)
{
    return kv_json_with_count(json_object(), "kv", KV_FORMAT_VERSION);
}

kv_status kv_descriptor_wrap(json_t *root, kv_descriptor **descriptor)
{
    kv_descriptor *wrapper = root && descriptor ? malloc(sizeof *wrapper) : NULL;
    if (!wrapper) {
        json_decref(root);
        return descriptor ? kv_fail_memory() : KV_OK;
    }
    wrapper->root = root;
    *descriptor = wrapper;
    return KV_OK;
}

void kv_descriptor_free(kv_descriptor *descriptor)
{
    if (descriptor)
        json_decref(descriptor->root);
    free(descriptor);
}

kv_status kv_format_check(uint64_t version, const char *required_feature)
{
    if (version == 0)
        return kv_fail(KV_INVALID, "kv is 0, which is no format version");
    if (version > KV_FORMAT_VERSION)
        return kv_fail(KV_UNSUPPORTED,
                       "kv is %" PRIu64 ", but this version reads formats up to %d; upgrade "
                       "kv-tools",
                       version, KV_FORMAT_VERSION);
    /* Version 1 has no optional features, so any that is named is unknown. */
    if (required_feature && *required_feature)
        return kv_fail(KV_UNSUPPORTED,
                       "it requires the feature '%.80s', which this version lacks; upgrade "
                       "kv-tools",
                       required_feature);
    return KV_OK;
}

kv_status kv_format_check_json(const json_t *root)
{
    if (!kv_json_field(root, "kv"))
        return kv_fail(KV_INVALID, "this is not a descriptor: the field kv is missing");
    uint32_t version = 0;
    json_t *features = NULL;
    KV_TRY(kv_json_u32(root, "kv", &version));
    KV_TRY(kv_json_array(root, "requires", &features));
    const json_t *feature = json_array_get(features, 0);
    return kv_format_check(version, feature ? kv_json_text(feature).text : NULL);
}

static kv_status check_parts(const json_t *root)
{
    static const char *const parts[] = {"cache", "comm", "pool", "seq", "ticket", "transfer"};
    for (size_t i = 0; i < KV_COUNT(parts); i++) {
        json_t *part;
        KV_TRY(kv_json_object(root, parts[i], &part));
    }

    const json_t *cache = kv_json_field(root, "cache");
    kv_layout *layout = NULL;
    if (cache)
        KV_TRY(kv_layout_from_json(cache, &layout));
    kv_layout_free(layout);

    const json_t *comm = kv_json_field(root, "comm");
    json_t *normal = NULL;
    if (comm)
        KV_TRY_IN(kv_comm_normalize(comm, &normal), "comm");
    json_decref(normal);

    const char *id;
    KV_TRY_IN(kv_json_string(kv_json_field(root, "seq"), "id", &id), "seq");
    return KV_OK;
}

static kv_status adopt(json_t *root, kv_descriptor **descriptor)
{
    kv_status status = kv_format_check_json(root);
    if (!status)
        status = check_parts(root);
    if (!status)
        return kv_descriptor_wrap(root, descriptor);
    json_decref(root);
    return status;
}

kv_status kv_descriptor_parse(const char *text, size_t length, kv_descriptor **descriptor)
{
    KV_REQUIRE(text);
    KV_REQUIRE(descriptor);
    json_t *root;
    KV_TRY(kv_json_parse(text, length, &root));
    return adopt(root, descriptor);
}

kv_status kv_descriptor_load(const char *path, kv_descriptor **descriptor)
{
    KV_REQUIRE(path);
    KV_REQUIRE(descriptor);
    json_t *root;
    KV_TRY(kv_json_load(path, &root));
    KV_TRY_IN(adopt(root, descriptor), "%s", path);
    return KV_OK;
}

kv_status kv_descriptor_format(const kv_descriptor *descriptor, char **text)
{
    KV_REQUIRE(descriptor);
    KV_REQUIRE(text);
    *text = json_dumps(descriptor->root, JSON_REAL_PRECISION(15));
    return *text ? KV_OK : kv_fail_memory();
}

kv_status kv_layout_from_descriptor(const kv_descriptor *descriptor, kv_layout **layout)
{
    KV_REQUIRE(descriptor);
    KV_REQUIRE(layout);
    const json_t *cache = kv_json_field(descriptor->root, "cache");
    return cache ? kv_layout_from_json(cache, layout)
                 : kv_fail(KV_INVALID, "the descriptor has no cache part");
}

kv_status kv_reader_open(int fd, const char *name, kv_reader **reader)
{
    KV_REQUIRE(name);
    KV_REQUIRE(reader);
    struct kv_json_reader *json;
    KV_TRY(kv_json_reader_open(fd, &json));
    *reader = malloc(sizeof **reader);
    if (!*reader) {
        kv_json_reader_close(json);
        return kv_fail_memory();
    }
    (*reader)->json = json;
    kv_copy_text((*reader)->name, sizeof(*reader)->name, name);
    return KV_OK;
}

kv_status kv_reader_next(kv_reader *reader, kv_descriptor **descriptor)
{
    KV_REQUIRE(reader);
    KV_REQUIRE(descriptor);
    *descriptor = NULL;
    json_t *root;
    KV_TRY_IN(kv_json_reader_next(reader->json, &root), "%s", reader->name);
    if (root)
        KV_TRY_IN(adopt(root, descriptor), "%s", reader->name);
    return KV_OK;
}

void kv_reader_close(kv_reader *reader)
{
    if (reader)
        kv_json_reader_close(reader->json);
    free(reader);
}
