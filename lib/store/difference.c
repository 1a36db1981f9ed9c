#include "store/difference.h"

#include "base/json_fields.h"
#include "cpu/kernels.h"
#include "store/exchange.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* One head's rows of a role from some token on, with their scales. */
struct strip {
    struct kv_row row;
    const char *values;
    uint32_t scales_per_row;
    const char *scales;
};

static const char *row_at(const kv_layout *model, const struct kv_part_in_memory *side, kv_role role,
                          const struct kv_spot *spot)
{
    const struct kv_part *part = &side->part;
    uint64_t row = spot->head * kv_range_length(part->tokens) + (spot->token - part->tokens.first);
    return side->buffer + part->offsets[role] + row * kv_row_bytes(kv_part_row(part, model, role));
}

static struct strip strip_at(const kv_layout *model, const struct kv_part_in_memory *side,
                             const struct kv_spot *spot)
{
    kv_role scale = spot->role + KV_DATA_ROLES;
    return (struct strip){kv_part_row(&side->part, model, spot->role), row_at(model, side, spot->role, spot),
                          kv_part_row(&side->part, model, scale).dim, row_at(model, side, scale, spot)};
}

static bool have_same_bytes(const struct strip *a, const struct strip *b, uint64_t rows)
{
    return a->row.dtype == b->row.dtype && a->scales_per_row == b->scales_per_row &&
           memcmp(a->values, b->values, rows * kv_row_bytes(a->row)) == 0 &&
           memcmp(a->scales, b->scales, rows * a->scales_per_row * sizeof(float)) == 0;
}

static void widen_row(const struct strip *strip, uint64_t index, float *to)
{
    uint32_t blocks = (uint32_t)kv_max(strip->scales_per_row, 1);
    uint32_t block = strip->row.dim / blocks;
    for (uint64_t i = 0; i < blocks; i++) {
        float scale = 1;
        if (strip->scales_per_row)
            memcpy(&scale, strip->scales + (index * blocks + i) * sizeof scale, sizeof scale);
        kv_cpu_kernels()->widen(strip->row.dtype,
                                strip->values +
                                    (index * strip->row.dim + i * block) * kv_dtype_bytes(strip->row.dtype),
                                to + i * block, block, scale);
    }
}

/* A conversion may change a NaN's bits. The two zeros differ, as they do in a digest. */
static bool are_same(float a, float b)
{
    return (isnan(a) && isnan(b)) || (a == b && !signbit(a) == !signbit(b));
}

/* Parts, and the roles in them, come in an order of their own. */
static bool comes_before(const struct kv_spot *spot, const struct kv_spot *other)
{
    if (!other->is_set || spot->layer != other->layer)
        return !other->is_set;
    if (spot->head != other->head)
        return spot->head < other->head;
    return spot->token != other->token ? spot->token < other->token : spot->role < other->role;
}

static void note(struct kv_difference *difference, const struct kv_spot *spot)
{
    double error = fabs((double)spot->values[0] - (double)spot->values[1]);
    difference->differing++;
    if (comes_before(spot, &difference->first))
        difference->first = *spot;
    if (!isfinite(error)) {
        difference->not_finite++;
    } else if (error > difference->largest_error ||
               (error == difference->largest_error && comes_before(spot, &difference->largest))) {
        difference->largest = *spot;
        difference->largest_error = error;
    }
}

static void compare_strips(struct kv_difference *difference, const struct strip strips[2],
                           struct kv_spot spot, uint64_t rows)
{
    float values[2][KV_MAX_DIM];
    for (uint64_t index = 0; index < rows; index++, spot.token++) {
        widen_row(&strips[0], index, values[0]);
        widen_row(&strips[1], index, values[1]);
        for (spot.dim = 0; spot.dim < strips->row.dim; spot.dim++) {
            spot.values[0] = values[0][spot.dim];
            spot.values[1] = values[1][spot.dim];
            if (!are_same(spot.values[0], spot.values[1]))
                note(difference, &spot);
        }
    }
}

void kv_difference_compare(struct kv_difference *difference, const struct kv_part_in_memory *a,
                           const struct kv_part_in_memory *b, struct kv_range tokens)
{
    const kv_layout *model = difference->model;
    struct kv_spot spot = {true, a->part.layer, .token = tokens.first};
    for (spot.head = 0; spot.head < model->layers[spot.layer].kv_heads; spot.head++)
        for (spot.role = 0; spot.role < KV_DATA_ROLES; spot.role++) {
            const struct strip strips[] = {strip_at(model, a, &spot), strip_at(model, b, &spot)};
            difference->compared += kv_range_length(tokens) * strips->row.dim;
            if (strips->row.dim && !have_same_bytes(&strips[0], &strips[1], kv_range_length(tokens)))
                compare_strips(difference, strips, spot, kv_range_length(tokens));
        }
}

void kv_difference_skip(struct kv_difference *difference, unsigned side, uint32_t layer,
                        struct kv_range tokens)
{
    const struct kv_layer *geometry = &difference->model->layers[layer];
    for (kv_role role = 0; role < KV_DATA_ROLES; role++)
        difference->unmatched +=
            kv_range_length(tokens) * geometry->kv_heads * kv_layer_row(geometry, KV_F32, role).dim;
    if (difference->first_unmatched.is_set)
        return;
    difference->first_unmatched = (struct kv_spot){true, layer, .token = tokens.first};
    difference->its_side = side;
}

/* JSON has no numbers for these. */
static json_t *value_to_json(float value)
{
    return isfinite(value) ? json_real(value)
                           : json_string(isnan(value) ? "nan"
                                         : value > 0  ? "inf"
                                                      : "-inf");
}

static json_t *place_to_json(const kv_layout *model, const struct kv_spot *spot)
{
    uint32_t layer = model->model_layer[spot->layer];
    json_t *place = kv_json_with_count(json_object(), "layer", layer);
    place = kv_json_with_count(kv_json_with_count(place, "head", spot->head), "token", spot->token);
    return kv_json_with_label(place, "tensor",
                              kv_exchange_name(&model->layers[spot->layer], layer, spot->role).text);
}

static json_t *spot_to_json(const kv_layout *model, const struct kv_spot *spot)
{
    json_t *place = kv_json_with_count(place_to_json(model, spot), "dim", spot->dim);
    place = kv_json_with(place, "a", value_to_json(spot->values[0]));
    return kv_json_with(place, "b", value_to_json(spot->values[1]));
}

json_t *kv_difference_to_json(const struct kv_difference *difference)
{
    const kv_layout *model = difference->model;
    json_t *diff =
        kv_json_with(json_object(), "equal", json_boolean(!difference->differing && !difference->unmatched));
    diff = kv_json_with_count(diff, "compared", difference->compared);
    diff = kv_json_with_count(diff, "differing", difference->differing);
    diff = kv_json_with_nonzero(diff, "not_finite", difference->not_finite);
    diff = kv_json_with_nonzero(diff, "unmatched", difference->unmatched);
    diff = kv_json_with(diff, "largest_error", json_real(difference->largest_error));
    if (difference->first.is_set)
        diff = kv_json_with(diff, "first", spot_to_json(model, &difference->first));
    else if (difference->unmatched)
        diff = kv_json_with(diff, "first",
                            kv_json_with_label(place_to_json(model, &difference->first_unmatched), "only_in",
                                               difference->its_side ? "b" : "a"));
    return difference->largest.is_set
               ? kv_json_with(diff, "largest", spot_to_json(model, &difference->largest))
               : diff;
}

/* Consumes the values. */
static json_t *with_field(json_t *fields, const char *name, json_t *a, json_t *b)
{
    return kv_json_pushed(
        fields, kv_json_with(kv_json_with(kv_json_with_label(json_object(), "field", name), "a", a), "b", b));
}

static json_t *with_first_differing_id(json_t *fields, const struct kv_ids *a, const struct kv_ids *b)
{
    char name[40];
    for (uint64_t token = 0; token < kv_min(a->count, b->count); token++)
        if (kv_ids_at(a, token) != kv_ids_at(b, token)) {
            snprintf(name, sizeof name, "token_ids[%" PRIu64 "]", token);
            return with_field(fields, name, json_integer(kv_ids_at(a, token)),
                              json_integer(kv_ids_at(b, token)));
        }
    return fields;
}

static json_t *key_to_json(const kv_extra_key *key)
{
    char text[100] = "";
    kv_append(text, sizeof text, "%" PRIu64 ":", key->token);
    for (size_t i = 0; i < sizeof key->digest; i++)
        kv_append(text, sizeof text, "%02x", key->digest[i]);
    return json_string(text);
}

static json_t *with_first_differing_key(json_t *fields, const struct kv_ids *a, const struct kv_ids *b)
{
    char name[40];
    for (uint32_t i = 0; i < kv_min(a->key_count, b->key_count); i++)
        if (memcmp(&a->keys[i], &b->keys[i], sizeof *a->keys) != 0) {
            snprintf(name, sizeof name, "extra_keys[%u]", i);
            return with_field(fields, name, key_to_json(&a->keys[i]), key_to_json(&b->keys[i]));
        }
    return fields;
}

json_t *kv_differing_fields(json_t *const seqs[2], const struct kv_ids *a, const struct kv_ids *b)
{
    static const char *const names[] = {
        "dtype",    "tokens", "encoder_tokens", "window", "sinks",     "evicted_tokens", "first_position",
        "model_id", "keys",   "adapter",        "salt",   "token_ids", "extra_keys"};
    json_t *fields = json_array();
    for (size_t i = 0; i < KV_COUNT(names); i++) {
        json_t *in_a = json_object_get(seqs[0], names[i]);
        json_t *in_b = json_object_get(seqs[1], names[i]);
        if (in_a != in_b && !json_equal(in_a, in_b))
            fields = with_field(fields, names[i], in_a ? json_incref(in_a) : json_null(),
                                in_b ? json_incref(in_b) : json_null());
    }
    return with_first_differing_key(with_first_differing_id(fields, a, b), a, b);
}
