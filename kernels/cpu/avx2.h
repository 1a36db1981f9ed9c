/* The pieces of the AVX2 table, which are compiled with AVX2 switched on. */
#ifndef KV_KERNELS_CPU_AVX2_H
#define KV_KERNELS_CPU_AVX2_H

#include "cpu/kernels.h"

void kv_avx2_copy(const struct kv_run *runs, size_t count, bool streaming);
void kv_avx2_widen(kv_dtype dtype, const char *from, float *to, size_t count, float scale);
void kv_avx2_narrow(kv_dtype dtype, const float *from, char *to, size_t count, float scale);
float kv_avx2_peak(const float *values, size_t count);
float kv_avx2_largest(kv_dtype dtype, const char *values, size_t count);
void kv_avx2_rescale(kv_dtype from_dtype, const char *from, kv_dtype to_dtype, char *to, size_t count,
                     float scale, bool streaming);

#endif
