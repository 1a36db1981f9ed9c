#ifndef KV_KERNELS_CPU_VECTOR_AVX2_H
#define KV_KERNELS_CPU_VECTOR_AVX2_H

#define LANES 8

#include "cpu/vector/vector.h"

#include <immintrin.h>

/* Within each 128 bits, lane i is the sum of that part of vectors[i]. */
SPECIALIZED vector sum_parts(const vector vectors[QUAD])
{
    vector low = _mm256_unpacklo_ps(vectors[0], vectors[1]) + _mm256_unpackhi_ps(vectors[0], vectors[1]);
    vector high = _mm256_unpacklo_ps(vectors[2], vectors[3]) + _mm256_unpackhi_ps(vectors[2], vectors[3]);
    return _mm256_shuffle_ps(low, high, 0x44) + _mm256_shuffle_ps(low, high, 0xEE);
}

SPECIALIZED vector sum_each(const vector vectors[LANES])
{
    vector low = sum_parts(vectors);
    vector high = sum_parts(vectors + QUAD);
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}

SPECIALIZED vector load_half_of_pair(kv_dtype dtype, const char *from)
{
    return dtype == KV_F16 ? _mm256_cvtph_ps(_mm_loadu_si128((const void *)from))
                           : _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)from)));
}

SPECIALIZED struct pair load_pair(kv_dtype dtype, const char *from)
{
    if (dtype == KV_F32 || dtype == KV_BF16)
        return load_plain_pair(dtype, from);
    return (struct pair){{load_half_of_pair(dtype, from),
                          load_half_of_pair(dtype, from + (size_t)LANES * kv_dtype_bytes(dtype))}};
}

#endif
