/* Finds the fields in which two layouts or descriptors differ. */
#include "base/json_fields.h"
#include "base/options.h"
#include "layout/comm.h"
#include "layout/descriptor.h"
#include "layout/layout_json.h"

#include <stdio.h>
#include <string.h>

#define FIELD_BYTES 96
#define MOST_IN_A_SENTENCE 12

struct layer_field {
    const char *name;
    size_t offset;
};

#define LAYER_FIELD(name) \
    { \
#name, offsetof(struct kv_layer, name) \
    }
static const struct layer_field layer_fields[] = {
    LAYER_FIELD(kind),
    LAYER_FIELD(kv_heads),
    LAYER_FIELD(head_dim),
    LAYER_FIELD(value_dim),
    LAYER_FIELD(window),
    LAYER_FIELD(indexer_dim),
    LAYER_FIELD(indexer_quant_block),
};

/* Consumes both values; NULL stands for an absent one. */
static json_t *difference(const char *field, json_t *first, json_t *second, bool prevents_transfer)
{
    return json_pack("{sssososb}", "field", field, "first", first ? first : json_null(), "second",
                     second ? second : json_null(), "prevents_transfer", prevents_transfer);
}

static const struct kv_layer *main_layer(const kv_layout *layout, uint32_t layer)
{
    return &layout->layers[layout->first_of[layer]];
}

static uint32_t field_of(const kv_layout *layout, uint32_t layer, const struct layer_field *field)
{
    uint32_t value;
    memcpy(&value, (const char *)main_layer(layout, layer) + field->offset, sizeof value);
    return value;
}

static json_t *field_to_json(const struct layer_field *field, uint32_t value)
{
    return field == layer_fields ? json_string(kv_layer_kind_name(value)) : json_integer(value);
}

/* A value size that merely follows the head size is no second difference. */
static bool layer_differs(const kv_layout *a, const kv_layout *b, uint32_t layer,
                          const struct layer_field *field)
{
    bool values_follow_keys = main_layer(a, layer)->value_dim == main_layer(a, layer)->head_dim &&
                              main_layer(b, layer)->value_dim == main_layer(b, layer)->head_dim;
    if (field->offset == offsetof(struct kv_layer, value_dim) && values_follow_keys)
        return false;
    return field_of(a, layer, field) != field_of(b, layer, field);
}

/* Gives one entry for each pair of values, with the layers that have it. */
static json_t *compare_layer_field(json_t *found, const kv_layout *a, const kv_layout *b,
                                   const struct layer_field *field)
{
    bool listed[KV_MAX_LAYERS] = {false};
    uint32_t count = (uint32_t)kv_min(a->depth, b->depth);
    for (uint32_t first = 0; first < count; first++) {
        if (listed[first] || !layer_differs(a, b, first, field))
            continue;
        uint32_t in_a = field_of(a, first, field);
        uint32_t in_b = field_of(b, first, field);
        json_t *layers = json_array();
        for (uint32_t layer = first; layer < count; layer++)
            if (field_of(a, layer, field) == in_a && field_of(b, layer, field) == in_b) {
                listed[layer] = true;
                layers = kv_json_pushed(layers, json_integer(layer));
            }
        json_t *entry = difference(field->name, field_to_json(field, in_a), field_to_json(field, in_b), true);
        found = kv_json_pushed(found, kv_json_with(entry, "layers", layers));
    }
    return found;
}

/* Only the first layer that differs so, since each entry is long. */
static json_t *compare_extras(json_t *found, const kv_layout *a, const kv_layout *b, const char *field)
{
    bool differs = false;
    for (uint32_t layer = 0; layer < kv_min(a->depth, b->depth) && !differs; layer++) {
        json_t *in_a = kv_json_with_extras(json_object(), a, layer);
        json_t *in_b = kv_json_with_extras(json_object(), b, layer);
        json_t *first = json_object_get(in_a, field);
        json_t *second = json_object_get(in_b, field);
        differs = first != second && !json_equal(first, second);
        if (differs)
            found = kv_json_pushed(
                found, kv_json_with(difference(field, json_incref(first), json_incref(second), true),
                                    "layers", json_pack("[i]", layer)));
        json_decref(in_a);
        json_decref(in_b);
    }
    return found;
}

static bool known_and_different(const char *a, const char *b)
{
    return *a && *b && strcmp(a, b) != 0;
}

static json_t *compare_label(json_t *found, const char *field, const char *a, const char *b, bool only_fatal)
{
    bool fatal = known_and_different(a, b);
    if (strcmp(a, b) == 0 || (only_fatal && !fatal))
        return found;
    return kv_json_pushed(found,
                          difference(field, *a ? json_string(a) : NULL, *b ? json_string(b) : NULL, fatal));
}

static json_t *compare_models(const kv_layout *a, const kv_layout *b, bool only_fatal)
{
    json_t *found = compare_label(json_array(), "model_id", a->model_id, b->model_id, only_fatal);
    found = compare_label(found, "keys", kv_keys_name(a->keys), kv_keys_name(b->keys), only_fatal);
    if (a->depth != b->depth)
        found =
            kv_json_pushed(found, difference("layers", json_integer(a->depth), json_integer(b->depth), true));
    for (size_t i = 0; i < KV_COUNT(layer_fields); i++)
        found = compare_layer_field(found, a, b, &layer_fields[i]);
    return compare_extras(compare_extras(found, a, b, "cross"), a, b, "states");
}

static void append_difference(char *sentence, size_t size, const json_t *entry, uint32_t layer_count)
{
    const json_t *layers = json_object_get(entry, "layers");
    size_t count = json_array_size(layers);
    kv_append(sentence, size, "%s%s", *sentence ? "; " : "",
              json_string_value(json_object_get(entry, "field")));
    if (count && count < layer_count)
        kv_append(sentence, size, " of layer %s", kv_json_text(json_array_get(layers, 0)).text);
    if (count > 1 && count < layer_count)
        kv_append(sentence, size, " and %zu more", count - 1);
    kv_append(sentence, size, " is %s at the source and %s at the destination",
              kv_json_text(json_object_get(entry, "first")).text,
              kv_json_text(json_object_get(entry, "second")).text);
}

static kv_status explain_mismatch(const kv_layout *source, const kv_layout *destination)
{
    json_t *found = compare_models(source, destination, true);
    if (!found)
        return kv_fail_memory();

    char sentence[KV_ERROR_BYTES] = "";
    size_t count = json_array_size(found);
    uint32_t layers = (uint32_t)kv_min(source->depth, destination->depth);
    for (size_t i = 0; i < kv_min(count, MOST_IN_A_SENTENCE); i++)
        append_difference(sentence, sizeof sentence, json_array_get(found, i), layers);
    if (count > MOST_IN_A_SENTENCE)
        kv_append(sentence, sizeof sentence, "; kv-inspect --compare lists %zu more",
                  count - MOST_IN_A_SENTENCE);
    json_decref(found);
    return kv_fail(KV_MISMATCH, "the layouts are of different models: %s", sentence);
}

kv_status kv_layout_check_dtype(const kv_layout *layout, kv_dtype from, uint64_t flags)
{
    if (flags & KV_ALLOW_LOSSY)
        return KV_OK;
    if (kv_dtype_narrows(from, layout->dtype))
        return kv_fail(KV_LOSSY,
                       "dtype is %s at the source and %s here, which loses precision; "
                       "pass --lossy to allow that",
                       kv_dtype_name(from), kv_dtype_name(layout->dtype));
    if (layout->fixed_scales)
        return kv_fail(KV_LOSSY, "the scales here are fixed, which loses precision unless the source has the "
                                 "same; pass --lossy to allow that");
    return KV_OK;
}

kv_status kv_layout_check_transfer(const kv_layout *source, const kv_layout *destination, uint32_t flags)
{
    KV_REQUIRE(source);
    KV_REQUIRE(destination);
    KV_TRY(kv_flags_check(flags, KV_ALLOW_LOSSY));
    if (source->layer_count != destination->layer_count ||
        memcmp(source->layers, destination->layers, source->layer_count * sizeof *source->layers) != 0 ||
        known_and_different(source->model_id, destination->model_id) ||
        known_and_different(kv_keys_name(source->keys), kv_keys_name(destination->keys)))
        return explain_mismatch(source, destination);
    return kv_layout_check_dtype(destination, source->dtype, flags);
}

static json_t *compare_values(json_t *found, const char *field, json_t *a, json_t *b)
{
    if (a == b || json_equal(a, b))
        return found;
    return kv_json_pushed(found, difference(field, json_incref(a), json_incref(b), false));
}

static json_t *compare_keys(json_t *found, const char *prefix, const char *const *keys, json_t *a, json_t *b)
{
    for (; *keys; keys++) {
        char field[FIELD_BYTES];
        snprintf(field, sizeof field, "%s%s", prefix, *keys);
        found = compare_values(found, field, json_object_get(a, *keys), json_object_get(b, *keys));
    }
    return found;
}

static json_t *compare_layouts(const kv_layout *a, const kv_layout *b)
{
    static const char *const storage[] = {"dtype", "tokens_per_block", "order", "block_reuse", NULL};
    static const char *const split[] = {
        "tp", "pp", "cp", "cp_interleave", "layers_per_pp", "attention_dp", "dp_size", "dp_rank", NULL};
    json_t *in_a = kv_layout_to_json(a);
    json_t *in_b = kv_layout_to_json(b);
    json_t *found = in_a && in_b ? compare_models(a, b, false) : NULL;
    found = compare_keys(found, "", storage, in_a, in_b);
    found = compare_keys(found, "parallel.", split, json_object_get(in_a, "parallel"),
                         json_object_get(in_b, "parallel"));
    json_decref(in_a);
    json_decref(in_b);
    return found;
}

struct parts {
    kv_layout *layout;
    json_t *comm;
};

static kv_status read_parts(const kv_descriptor *descriptor, struct parts *parts)
{
    if (kv_json_field(descriptor->root, "cache"))
        KV_TRY(kv_layout_from_descriptor(descriptor, &parts->layout));
    const json_t *comm = kv_json_field(descriptor->root, "comm");
    return comm ? kv_comm_normalize(comm, &parts->comm) : KV_OK;
}

static json_t *compare_parts(const struct parts *a, const struct parts *b)
{
    static const char *const addresses[] = {"kind", "self", "peers", NULL};
    json_t *found = a->layout && b->layout ? compare_layouts(a->layout, b->layout)
                                           : compare_values(json_array(), "cache", json_boolean(a->layout),
                                                            json_boolean(b->layout));
    return compare_keys(found, "comm.", addresses, a->comm, b->comm);
}

kv_status kv_descriptor_compare(const kv_descriptor *first, const kv_descriptor *second,
                                kv_descriptor **report)
{
    KV_REQUIRE(first);
    KV_REQUIRE(second);
    KV_REQUIRE(report);
    struct parts a = {0};
    struct parts b = {0};
    kv_status status = read_parts(first, &a);
    if (!status)
        status = read_parts(second, &b);
    if (!status)
        status = kv_descriptor_wrap(kv_json_with(kv_descriptor_root(), "differences", compare_parts(&a, &b)),
                                    report);

    kv_layout_free(a.layout);
    kv_layout_free(b.layout);
    json_decref(a.comm);
    json_decref(b.comm);
    return status;
}
