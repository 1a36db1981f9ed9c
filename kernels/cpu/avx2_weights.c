/* Checks and converts weights, which unlike a cache's values must be finite, in one pass each. */
#include "cpu/avx2.h"
#include "layout/dtype.h"

#include <immintrin.h>
#include <string.h>

#define VECTOR 32
#define LOOKAHEAD 2048
#define STEP 16 /* values */
#define SPECIALIZED static inline __attribute__((always_inline))

SPECIALIZED __m256i load(const char *from)
{
    return _mm256_loadu_si256((const void *)from);
}

SPECIALIZED __m256i larger(__m256i a, __m256i b, bool wide)
{
    return wide ? _mm256_max_epi32(a, b) : _mm256_max_epi16(a, b);
}

SPECIALIZED float largest_as(kv_dtype dtype, const char *values, size_t bytes, bool wide)
{
    __m256i magnitude = _mm256_set1_epi32(wide ? 0x7FFFFFFF : 0x7FFF7FFF);
    __m256i most = _mm256_setzero_si256();
    size_t done = 0;
    for (; done + 2 * VECTOR <= bytes; done += 2 * VECTOR)
        most = larger(most,
                      larger(load(values + done) & magnitude, load(values + done + VECTOR) & magnitude, wide),
                      wide);

    char left[3 * VECTOR];
    _mm256_storeu_si256((void *)left, most);
    memcpy(left + VECTOR, values + done, bytes - done);
    return kv_cpu_portable.largest(dtype, left, (VECTOR + bytes - done) / kv_dtype_bytes(dtype));
}

float kv_avx2_largest(kv_dtype dtype, const char *values, size_t count)
{
    if (dtype == KV_F32)
        return largest_as(dtype, values, 4 * count, true);
    return largest_as(dtype, values, 2 * count, false);
}

SPECIALIZED __m256 decode(kv_dtype dtype, const char *from)
{
    if (dtype == KV_F32)
        return _mm256_castsi256_ps(load(from));
    __m128i codes = _mm_loadu_si128((const void *)from);
    if (dtype == KV_F16)
        return _mm256_cvtph_ps(codes);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(codes), 16));
}

/* Leaves the nearest bfloat16 in the upper half of each lane. */
SPECIALIZED __m256i round_to_bf16(__m256 values)
{
    __m256i bits = _mm256_castps_si256(values);
    __m256i odd = _mm256_srli_epi32(bits, 16) & _mm256_set1_epi32(1);
    return _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF)));
}

/* Even and odd values stay in their lanes, so nothing is shuffled. */
SPECIALIZED __m256i rescale_bf16(__m256i pairs, __m256 scale)
{
    __m256 even = _mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16));
    __m256 odd = _mm256_castsi256_ps(pairs & _mm256_set1_epi32(~0xFFFF));
    return _mm256_blend_epi16(_mm256_srli_epi32(round_to_bf16(even * scale), 16), round_to_bf16(odd * scale),
                              0xAA);
}

SPECIALIZED __m256i encode_halves(kv_dtype dtype, __m256 low, __m256 high)
{
    if (dtype == KV_F16)
        return _mm256_set_m128i(_mm256_cvtps_ph(high, _MM_FROUND_TO_NEAREST_INT),
                                _mm256_cvtps_ph(low, _MM_FROUND_TO_NEAREST_INT));
    __m256i packed = _mm256_packus_epi32(_mm256_srli_epi32(round_to_bf16(low), 16),
                                         _mm256_srli_epi32(round_to_bf16(high), 16));
    return _mm256_permute4x64_epi64(packed, _MM_SHUFFLE(3, 1, 2, 0));
}

SPECIALIZED void store(char *to, __m256i values, bool streaming)
{
    if (streaming)
        _mm256_stream_si256((void *)to, values);
    else
        _mm256_storeu_si256((void *)to, values);
}

SPECIALIZED void rescale_step(kv_dtype from_dtype, const char *from, kv_dtype to_dtype, char *to,
                              __m256 scale, bool streaming)
{
    if (from_dtype == KV_BF16 && to_dtype == KV_BF16) {
        store(to, rescale_bf16(load(from), scale), streaming);
        return;
    }
    __m256 low = decode(from_dtype, from) * scale;
    __m256 high = decode(from_dtype, from + (size_t)STEP / 2 * kv_dtype_bytes(from_dtype)) * scale;
    if (to_dtype == KV_F32) {
        store(to, _mm256_castps_si256(low), streaming);
        store(to + VECTOR, _mm256_castps_si256(high), streaming);
    } else {
        store(to, encode_halves(to_dtype, low, high), streaming);
    }
}

SPECIALIZED void rescale_as(kv_dtype from_dtype, const char *from, kv_dtype to_dtype, char *to, size_t count,
                            float scale, bool streaming)
{
    size_t from_width = kv_dtype_bytes(from_dtype);
    size_t to_width = kv_dtype_bytes(to_dtype);
    size_t i = 0;
    for (; i + STEP <= count; i += STEP) {
        _mm_prefetch(from + i * from_width + LOOKAHEAD, _MM_HINT_T0);
        rescale_step(from_dtype, from + i * from_width, to_dtype, to + i * to_width, _mm256_set1_ps(scale),
                     streaming);
    }
    if (i < count)
        kv_cpu_portable.rescale(from_dtype, from + i * from_width, to_dtype, to + i * to_width, count - i,
                                scale, false);
}

SPECIALIZED void rescale_from(kv_dtype from_dtype, const char *from, kv_dtype to_dtype, char *to,
                              size_t count, float scale, bool streaming)
{
    if (to_dtype == KV_BF16)
        rescale_as(from_dtype, from, KV_BF16, to, count, scale, streaming);
    else if (to_dtype == KV_F16)
        rescale_as(from_dtype, from, KV_F16, to, count, scale, streaming);
    else
        rescale_as(from_dtype, from, KV_F32, to, count, scale, streaming);
}

void kv_avx2_rescale(kv_dtype from_dtype, const char *from, kv_dtype to_dtype, char *to, size_t count,
                     float scale, bool streaming)
{
    if (from_dtype == to_dtype && scale == 1) {
        kv_avx2_copy(&(struct kv_run){from, to, count * kv_dtype_bytes(to_dtype)}, 1, streaming);
        return;
    }
    size_t head_bytes = -(uintptr_t)to % VECTOR;
    size_t head = head_bytes / kv_dtype_bytes(to_dtype);
    streaming = streaming && head < count && head_bytes % kv_dtype_bytes(to_dtype) == 0;
    if (streaming && head) {
        kv_cpu_portable.rescale(from_dtype, from, to_dtype, to, head, scale, false);
        from += head * kv_dtype_bytes(from_dtype);
        to += head_bytes;
        count -= head;
    }

    if (from_dtype == KV_BF16)
        rescale_from(KV_BF16, from, to_dtype, to, count, scale, streaming);
    else if (from_dtype == KV_F16)
        rescale_from(KV_F16, from, to_dtype, to, count, scale, streaming);
    else
        rescale_from(KV_F32, from, to_dtype, to, count, scale, streaming);
}
