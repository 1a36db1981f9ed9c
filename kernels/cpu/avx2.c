#include "cpu/avx2.h"

#include "cpu/checksums.h"

#include <immintrin.h>

static void fence(void)
{
    _mm_sfence();
}

const struct kv_cpu_kernels kv_cpu_avx2 = {
    "avx2",   kv_avx2_copy,  fence,           kv_avx2_widen,   kv_avx2_narrow,  kv_avx2_peak,
    checksum, long_checksum, add_to_checksum, kv_avx2_largest, kv_avx2_rescale,
};
