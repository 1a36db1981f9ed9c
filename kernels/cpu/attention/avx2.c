#include "cpu/vector/avx2.h"

#define LOADS_ALL_DTYPES 1
#define PAIRS_AT_ONCE 1
#define BLOCK_HEIGHT 4
#define BLOCK_WIDTH 3

#include "cpu/attention/softmax.h"

SPECIALIZED vector larger(vector a, vector b)
{
    return _mm256_max_ps(a, b);
}

/* As in avx512.c. */
SPECIALIZED void store_pair_as_f16(kv_dtype dtype, const char *from, char *to)
{
    __m128i codes = _mm_loadu_si128((const void *)from);
    __m256i one = _mm256_set1_epi16(0x80);
    __m256i evens_then_odds = _mm256_blend_epi32(one, _mm256_set1_epi16(INT16_MIN), 0xF0);
    __m256i shifted = _mm256_maddubs_epi16(evens_then_odds, _mm256_broadcastsi128_si256(codes));
    if (dtype == KV_FP8_E5M2)
        _mm256_storeu_si256((void *)to, _mm256_slli_epi16(_mm256_cvtepu8_epi16(codes), 8));
    else
        _mm256_storeu_si256((void *)to,
                            shifted ^ (_mm256_add_epi16(shifted, one) & _mm256_set1_epi16(0x4000)));
}

const struct kv_attention_kernels kv_attention_avx2 = {"avx2", begin, set_query, absorb, get_output, rotate};
