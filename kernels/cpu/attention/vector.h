/* What attention needs of vectors. An instruction set's header from cpu/vector/ comes before this. */
#ifndef KV_KERNELS_CPU_ATTENTION_VECTOR_H
#define KV_KERNELS_CPU_ATTENTION_VECTOR_H

#include "cpu/attention/kernels.h"
#include "cpu/vector/vector.h"

#include <math.h>

/* Smaller weights count as 0. They change no result, and their products would be slow subnormals. */
#define LEAST_EXPONENT (-80.0F)

SPECIALIZED bool is_any(integers condition)
{
    uint64_t parts[LANES / 2];
    uint64_t any = 0;
    memcpy(parts, &condition, sizeof parts);
    UNROLLED for (size_t i = 0; i < KV_COUNT(parts); i++) any |= parts[i];
    return any;
}

/* Each instruction set has its own of the functions that are only declared here. */

/* `b` if either is NaN. */
SPECIALIZED vector larger(vector a, vector b);

#if LOADS_ALL_DTYPES
/* In the order of load_pair. Those of e4m3 come out 256 times too small. */
SPECIALIZED void store_pair_as_f16(kv_dtype dtype, const char *from, char *to);
#endif

/* For x up to 127. Adding `rounder` leaves the nearest integer, plus the exponent's bias, in the low bits;
 * Taylor's series for the rest is good to 2 parts in 10^7. */
SPECIALIZED vector power_of_two(vector x)
{
    const float rounder = 0x1.8p23F + 127;
    vector whole = x + rounder;
    vector rest = x - (whole - rounder);
    vector series = 1.5403530e-4F * rest + 1.3333558e-3F;
    series = series * rest + 9.6181291e-3F;
    series = series * rest + 5.5504109e-2F;
    series = series * rest + 2.4022651e-1F;
    series = series * rest + 6.9314718e-1F;
    series = series * rest + 1;
    return blend(x < LEAST_EXPONENT, splat(0), series * (vector)((words)whole << 23));
}

/* cap * tanh(score / cap) */
static void cap_scores(vector *scores, size_t count, float cap)
{
    for (size_t i = 0; i < count; i++) {
        words sign = (words)scores[i] & 0x80000000U;
        vector decay = power_of_two((vector)((words)scores[i] ^ sign) * (-2 * KV_LOG2_E / cap));
        scores[i] = (vector)((words)(cap * (1 - decay) / (1 + decay)) | sign);
    }
}

/* `scores` are those of one row, for `count` keys. */
SPECIALIZED void hide_scores(float *scores, size_t stride, uint32_t count, uint64_t visible)
{
    for (uint64_t hidden = ~visible & (UINT64_MAX >> (KV_TILE_KEYS - count)); hidden; hidden &= hidden - 1)
        scores[(size_t)__builtin_ctzll(hidden) * stride] = -INFINITY;
}

#endif
