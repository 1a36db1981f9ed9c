#include "cpu/avx2.h"

#include <immintrin.h>

/* Compiled here, xxHash picks its AVX2 code. */
#define XXH_INLINE_ALL
#include <xxhash.h>

static void fence(void)
{
    _mm_sfence();
}

static uint64_t checksum(const void *bytes, size_t count, uint64_t seed)
{
    return XXH3_64bits_withSeed(bytes, count, seed);
}

static void long_checksum(const void *bytes, size_t count, unsigned char sum[16])
{
    XXH128_canonical_t canonical;
    XXH128_canonicalFromHash(&canonical, XXH3_128bits(bytes, count));
    memcpy(sum, canonical.digest, sizeof canonical.digest);
}

static void add_to_checksum(void *state, const void *bytes, size_t count)
{
    XXH3_128bits_update(state, bytes, count);
}

const struct kv_cpu_kernels kv_cpu_avx2 = {
    "avx2",   kv_avx2_copy,  fence,           kv_avx2_widen,   kv_avx2_narrow,  kv_avx2_peak,
    checksum, long_checksum, add_to_checksum, kv_avx2_largest, kv_avx2_rescale,
};
