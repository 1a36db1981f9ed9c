#include "cpu/vector/avx2.h"

#define EXPAND_HEIGHT 3

#include "cpu/lora/expand.h"
#include "cpu/lora/shrink.h"

SPECIALIZED vector swap_middle_quarters(vector values)
{
    return (vector)_mm256_permute4x64_pd((__m256d)values, _MM_SHUFFLE(3, 1, 2, 0));
}

SPECIALIZED struct pair unzip(struct pair values)
{
    return (struct pair){{swap_middle_quarters(_mm256_shuffle_ps(values.half[0], values.half[1], 0x88)),
                          swap_middle_quarters(_mm256_shuffle_ps(values.half[0], values.half[1], 0xDD))}};
}

SPECIALIZED void load_columns(const char *rows, size_t stride, words columns[QUAD])
{
    __m256i parts[QUAD];
    UNROLLED for (size_t i = 0; i < QUAD; i++) parts[i] =
        _mm256_loadu2_m128i((const void *)(rows + (QUAD + i) * stride), (const void *)(rows + i * stride));
    __m256i low[] = {_mm256_unpacklo_epi32(parts[0], parts[1]), _mm256_unpacklo_epi32(parts[2], parts[3])};
    __m256i high[] = {_mm256_unpackhi_epi32(parts[0], parts[1]), _mm256_unpackhi_epi32(parts[2], parts[3])};
    columns[0] = (words)_mm256_unpacklo_epi64(low[0], low[1]);
    columns[1] = (words)_mm256_unpackhi_epi64(low[0], low[1]);
    columns[2] = (words)_mm256_unpacklo_epi64(high[0], high[1]);
    columns[3] = (words)_mm256_unpackhi_epi64(high[0], high[1]);
}

SPECIALIZED struct pair split_f16(words both)
{
    __m256i codes = (__m256i)swap_middle_quarters(
        (vector)_mm256_packus_epi32((__m256i)(both & 0xFFFF), (__m256i)(both >> 16)));
    return (struct pair){{_mm256_cvtph_ps(_mm256_castsi256_si128(codes)),
                          _mm256_cvtph_ps(_mm256_extracti128_si256(codes, 1))}};
}

/* Only a NaN can overflow when it goes up: saturation stops a positive one, and the maximum a negative. */
SPECIALIZED words join_bf16(struct pair values)
{
    const __m256i one = _mm256_set1_epi16(1);
    const __m256i tie = _mm256_set1_epi16(INT16_MIN);
    __m256i evens = (__m256i)values.half[0];
    __m256i odds = (__m256i)values.half[1];
    __m256i kept = _mm256_blend_epi16(_mm256_srli_epi32(evens, 16), odds, 0xAA);
    __m256i dropped = _mm256_blend_epi16(evens, _mm256_slli_epi32(odds, 16), 0xAA);
    __m256i carry = _mm256_min_epu16(_mm256_subs_epu16(dropped | (kept & one), tie), one);
    return (words)_mm256_max_epu16(kept, _mm256_adds_epi16(kept, carry));
}

SPECIALIZED void store_f16(vector values, char *to)
{
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

const struct kv_lora_kernels kv_lora_avx2 = {shrink, expand};
