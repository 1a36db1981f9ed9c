/* A tile's keys or values, made ready for the narrow kernels' loads. */
#ifndef KV_KERNELS_CPU_ATTENTION_SOURCE_H
#define KV_KERNELS_CPU_ATTENTION_SOURCE_H

#include "cpu/attention/rows.h"

#define KEYS_IN_A_LAP 8

/* Heads of this size get loops of their own. */
#define USUAL_PAIRS (128 / PAIR)

typedef float quad __attribute__((vector_size(QUAD * sizeof(float)), may_alias));

/* A number for each key and each of a quad of rows. */
union scores {
    vector vectors[KV_TILE_KEYS * QUAD / LANES];
    quad quads[KV_TILE_KEYS];
    float of[KV_TILE_KEYS][QUAD];
};

struct source {
    union scores scales;
    kv_dtype dtype;
    uint32_t count; /* made up to whole laps with rows of zeros */
    size_t pairs;
    bool is_usual;
    const char *const *rows;
    const char *const *ahead;
    char *as_f16; /* for fp8, the rows one after another */
    const char *widened[KV_TILE_KEYS];
};

SPECIALIZED bool is_direct(const struct kv_softmax *softmax, kv_role role)
{
    return (LOADS_ALL_DTYPES || softmax->dtype == KV_F32 || softmax->dtype == KV_BF16) &&
           softmax->dims[role] % PAIR == 0 && !(role == KV_KEY && softmax->rotation);
}

/* What the loaded values are to be multiplied by, beside their scales. */
SPECIALIZED float unit_of_loads(const struct kv_softmax *softmax, kv_role role)
{
    return softmax->dtype == KV_FP8_E4M3 && is_direct(softmax, role) ? 256 : 1;
}

SPECIALIZED struct pair load_from(kv_dtype dtype, bool is_usual, const struct source *source, size_t key,
                                  size_t pair)
{
    if (dtype != KV_FP8_E4M3 && dtype != KV_FP8_E5M2)
        return load_pair(dtype, source->rows[key] + pair * PAIR * kv_dtype_bytes(dtype));
    return load_pair(KV_F16,
                     source->as_f16 + (key * (is_usual ? USUAL_PAIRS : source->pairs) + pair) * 2 * PAIR);
}

#if LOADS_ALL_DTYPES
/* Widening f16 takes half the work from memory that it takes from a register, so fp8 goes that way. */
SPECIALIZED void open_scaled_as(kv_dtype dtype, size_t pairs, struct source *source,
                                const char *const *scales)
{
    const char *const *rows = source->rows;
    char *to = source->as_f16;
    for (size_t first = 0, count = source->count; first < count; first += QUAD) {
        UNROLLED for (size_t i = 0; i < QUAD; i++)
        {
            const char *row = rows[first + i];
            source->scales.quads[first + i] = scale_at(scales[first + i]) - (quad){0};
            _Pragma("GCC unroll 8") for (size_t pair = 0; pair < pairs; pair++, to += 2 * PAIR)
                store_pair_as_f16(dtype, row + pair * PAIR, to);
        }
    }
}

static void open_scaled(struct source *source, const char *const *scales, const char *const *ahead)
{
    for (size_t key = 0; key < KV_TILE_KEYS; key += KEYS_IN_A_LAP)
        prefetch(ahead[key]);
    if (source->dtype == KV_INT8)
        open_scaled_as(KV_INT8, 0, source, scales);
    else if (source->dtype == KV_FP8_E5M2)
        open_scaled_as(KV_FP8_E5M2, source->pairs, source, scales);
    else if (source->is_usual)
        open_scaled_as(KV_FP8_E4M3, USUAL_PAIRS, source, scales);
    else
        open_scaled_as(KV_FP8_E4M3, source->pairs, source, scales);
}
#endif

static void open_widened(struct source *source, struct kv_softmax *softmax, kv_role role,
                         const struct kv_key_tile *tile)
{
    size_t stride = kv_widened_stride(softmax->dims[role]);
    widen_tile(softmax, role, tile, source->ahead);
    for (size_t key = 0; key < KV_TILE_KEYS; key++)
        source->widened[key] =
            (const char *)(key < tile->count ? softmax->widened[role] + key * stride : kv_row_of_zeros);
    source->dtype = KV_F32;
    source->rows = source->ahead = source->widened;
}

static void open_source(struct source *source, struct kv_softmax *softmax, kv_role role,
                        const struct kv_key_tile *tile, const struct kv_key_tile *next)
{
    source->dtype = softmax->dtype;
    source->count = (uint32_t)kv_round_up(tile->count, KEYS_IN_A_LAP);
    source->pairs = kv_divide_up(softmax->dims[role], PAIR);
    source->is_usual = source->pairs == USUAL_PAIRS;
    source->rows = tile->rows[role];
    source->ahead = next->rows[role];
    source->as_f16 = (char *)softmax->widened[KV_KEY];
    if (!is_direct(softmax, role))
        open_widened(source, softmax, role, tile);
#if LOADS_ALL_DTYPES
    else if (kv_dtype_is_scaled(source->dtype))
        open_scaled(source, tile->scales[role], next->scales[role]);
#endif
}

#endif
