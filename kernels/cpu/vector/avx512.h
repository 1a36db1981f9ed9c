#ifndef KV_KERNELS_CPU_VECTOR_AVX512_H
#define KV_KERNELS_CPU_VECTOR_AVX512_H

#define LANES 16

#include "cpu/vector/vector.h"

#include <immintrin.h>

/* Within each 128 bits, lane i is the sum of that part of the key's i-th vector. */
SPECIALIZED vector sum_parts(const vector *all, size_t key)
{
    const vector *vectors = all + key * QUAD;
    vector low = _mm512_unpacklo_ps(vectors[0], vectors[1]) + _mm512_unpackhi_ps(vectors[0], vectors[1]);
    vector high = _mm512_unpacklo_ps(vectors[2], vectors[3]) + _mm512_unpackhi_ps(vectors[2], vectors[3]);
    return _mm512_shuffle_ps(low, high, 0x44) + _mm512_shuffle_ps(low, high, 0xEE);
}

SPECIALIZED vector add_adjacent_parts(vector low, vector high)
{
    return _mm512_shuffle_f32x4(low, high, 0x88) + _mm512_shuffle_f32x4(low, high, 0xDD);
}

SPECIALIZED vector sum_each(const vector vectors[LANES])
{
    return add_adjacent_parts(add_adjacent_parts(sum_parts(vectors, 0), sum_parts(vectors, 1)),
                              add_adjacent_parts(sum_parts(vectors, 2), sum_parts(vectors, 3)));
}

SPECIALIZED vector load_half_of_pair(kv_dtype dtype, const char *from)
{
    return dtype == KV_F16 ? _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from))
                           : _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from)));
}

SPECIALIZED struct pair load_pair(kv_dtype dtype, const char *from)
{
    if (dtype == KV_F32 || dtype == KV_BF16)
        return load_plain_pair(dtype, from);
    return (struct pair){{load_half_of_pair(dtype, from),
                          load_half_of_pair(dtype, from + (size_t)LANES * kv_dtype_bytes(dtype))}};
}

#endif
