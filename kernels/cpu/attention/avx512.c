#include "cpu/vector/avx512.h"

#define LOADS_ALL_DTYPES 1
#define PAIRS_AT_ONCE 2
#define BLOCK_HEIGHT 8
#define BLOCK_WIDTH 2

#include "cpu/attention/softmax.h"

SPECIALIZED vector larger(vector a, vector b)
{
    return _mm512_max_ps(a, b);
}

/* The product shifts a code to where f16 has it, with a copy of its sign in the exponent's top bit. Adding 1
 * to the code flips that bit only for NaN, which is the one code to need it set. */
SPECIALIZED void store_pair_as_f16(kv_dtype dtype, const char *from, char *to)
{
    __m256i codes = _mm256_loadu_si256((const void *)from);
    __m512i one = _mm512_set1_epi16(0x80);
    __m512i evens_then_odds = _mm512_mask_set1_epi16(one, 0xFFFF0000, INT16_MIN);
    __m512i shifted = _mm512_maddubs_epi16(evens_then_odds, _mm512_broadcast_i64x4(codes));
    if (dtype == KV_FP8_E5M2)
        _mm512_storeu_si512(to, _mm512_slli_epi16(_mm512_cvtepu8_epi16(codes), 8));
    else
        _mm512_storeu_si512(to, shifted ^ (_mm512_add_epi16(shifted, one) & _mm512_set1_epi16(0x4000)));
}

const struct kv_attention_kernels kv_attention_avx512 = {"avx512", begin,      set_query,
                                                         absorb,   get_output, rotate};
