/* The compiler's own vectors, of a size that every processor has. */
#ifndef KV_KERNELS_CPU_VECTOR_PORTABLE_H
#define KV_KERNELS_CPU_VECTOR_PORTABLE_H

#define LANES 4

#include "cpu/vector/vector.h"
#include "formats.h"

SPECIALIZED vector sum_each(const vector vectors[LANES])
{
    vector sums = splat(0);
    UNROLLED for (int lane = 0; lane < LANES; lane++) sums +=
        (vector){vectors[0][lane], vectors[1][lane], vectors[2][lane], vectors[3][lane]};
    return sums;
}

/* As kv_decode_small, from the low half of each word. */
SPECIALIZED vector decode_f16(words codes)
{
    const uint32_t gap = kv_bias_gap(KV_FORMAT_F16);
    const uint32_t smallest = kv_smallest_normal(KV_FORMAT_F16);
    integers magnitude = (integers)(codes & 0x7FFF);
    words bits = (words)magnitude << 13;
    vector subnormal = (vector)(bits + smallest) - kv_float_of(smallest);
    vector normal = (vector)((bits + gap) | ((words)(magnitude >= 0x7C00) & KV_F32_INFINITY));
    return (vector)((words)blend(magnitude < 0x400, subnormal, normal) | (codes & 0x8000) << 16);
}

SPECIALIZED struct pair load_pair(kv_dtype dtype, const char *from)
{
    if (dtype != KV_F16)
        return load_plain_pair(dtype, from);
    return (struct pair){{decode_f16(load_halves(from)), decode_f16(load_halves(from + sizeof(halves)))}};
}

#endif
