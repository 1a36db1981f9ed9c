// Stands in for kernels/cuda/ptx.cuh, by coming first in the include path.
#pragma once

#include "processor/instructions.hpp"

#include <kv/layout.h>

using fake_gpu::commit_copies;
using fake_gpu::dynamic_shared_memory;
using fake_gpu::widen_f16;

constexpr fake_gpu::Half half_of(kv_dtype type)
{
    return type == KV_F16 ? fake_gpu::Half::f16 : fake_gpu::Half::bf16;
}

// Here kernels never overlap.
inline void admit_next_kernel()
{
}

inline void await_earlier_kernels()
{
}

template <int BYTES> void copy_async(void *to, uint64_t from, bool is_read)
{
    fake_gpu::start_copy(to, reinterpret_cast<const void *>(from), BYTES, is_read);
}

template <int LATEST> void await_copies()
{
    fake_gpu::land_copies(LATEST);
}

template <bool TRANSPOSED> void load_matrices(uint32_t (&pairs)[4], const void *row)
{
    fake_gpu::load_matrices(pairs, row, TRANSPOSED);
}

template <kv_dtype TYPE>
void multiply_matrices(float2 &upper, float2 &lower, const uint32_t (&left)[4], uint32_t right_0,
                       uint32_t right_1)
{
    fake_gpu::multiply_matrices(half_of(TYPE), {{&upper, &lower}, left, {right_0, right_1}});
}

template <kv_dtype TYPE> uint32_t round_to_pair(float first, float second)
{
    return fake_gpu::round_to_pair(half_of(TYPE), first, second);
}

template <kv_dtype TYPE> uint32_t multiply_add_pairs(uint32_t left, uint32_t right, uint32_t added)
{
    return fake_gpu::multiply_add_pairs(half_of(TYPE), left, right, added);
}

inline float power_of_two(float exponent)
{
    return exponent < -126 ? 0 : __builtin_exp2f(exponent);
}
