#include "cpu/vector/avx512.h"

#define EXPAND_HEIGHT 4

#include "cpu/lora/expand.h"
#include "cpu/lora/shrink.h"

SPECIALIZED struct pair unzip(struct pair values)
{
    const integers evens = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    return (struct pair){{_mm512_permutex2var_ps(values.half[0], (__m512i)evens, values.half[1]),
                          _mm512_permutex2var_ps(values.half[0], (__m512i)(evens + 1), values.half[1])}};
}

/* From every fourth row. Unlike an insertion from a register, a masked load needs no shuffle. */
SPECIALIZED __m512i load_parts(const char *rows, size_t stride)
{
    __m512i parts = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)rows));
    UNROLLED for (size_t i = QUAD; i < LANES; i += QUAD) parts = _mm512_mask_broadcast_i32x4(
        parts, (__mmask16)(0xF << i), _mm_loadu_si128((const void *)(rows + i * stride)));
    return parts;
}

SPECIALIZED void load_columns(const char *rows, size_t stride, words columns[QUAD])
{
    __m512i parts[QUAD];
    UNROLLED for (size_t i = 0; i < QUAD; i++) parts[i] = load_parts(rows + i * stride, stride);
    __m512i low[] = {_mm512_unpacklo_epi32(parts[0], parts[1]), _mm512_unpacklo_epi32(parts[2], parts[3])};
    __m512i high[] = {_mm512_unpackhi_epi32(parts[0], parts[1]), _mm512_unpackhi_epi32(parts[2], parts[3])};
    columns[0] = (words)_mm512_unpacklo_epi64(low[0], low[1]);
    columns[1] = (words)_mm512_unpackhi_epi64(low[0], low[1]);
    columns[2] = (words)_mm512_unpacklo_epi64(high[0], high[1]);
    columns[3] = (words)_mm512_unpackhi_epi64(high[0], high[1]);
}

SPECIALIZED struct pair split_f16(words both)
{
    return (struct pair){{_mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)both)),
                          _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)(both >> 16)))}};
}

/* Only a NaN can overflow when it goes up: saturation stops a positive one, and the maximum a negative. */
SPECIALIZED words join_bf16(struct pair values)
{
    const __m512i swap_halves = _mm512_set4_epi32(0x0D0C0F0E, 0x09080B0A, 0x05040706, 0x01000302);
    const __mmask64 low_halves = 0x3333333333333333;
    const __m512i one = _mm512_set1_epi16(1);
    const __m512i tie = _mm512_set1_epi16(INT16_MIN);
    __m512i evens = (__m512i)values.half[0];
    __m512i odds = (__m512i)values.half[1];
    __m512i kept = _mm512_mask_shuffle_epi8(odds, low_halves, evens, swap_halves);
    __m512i dropped = _mm512_mask_shuffle_epi8(evens, ~low_halves, odds, swap_halves);
    __mmask32 goes_up = _mm512_cmpgt_epu16_mask(dropped | (kept & one), tie);
    return (words)_mm512_max_epu16(kept, _mm512_mask_adds_epi16(kept, goes_up, kept, one));
}

SPECIALIZED void store_f16(vector values, char *to)
{
    _mm256_storeu_si256((void *)to, _mm512_maskz_cvtps_ph(UINT16_MAX, values, _MM_FROUND_TO_NEAREST_INT));
}

const struct kv_lora_kernels kv_lora_avx512 = {shrink, expand};
