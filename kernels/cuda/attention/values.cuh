// Single values of any dtype, and their rotation.
#ifndef KV_KERNELS_CUDA_ATTENTION_VALUES_CUH
#define KV_KERNELS_CUDA_ATTENTION_VALUES_CUH

#include "cuda/attention/tiling.h"
#include "cuda/operands.cuh"

#include <kv/pool.h>

template <class Type> INLINE Type *in_shared(uint32_t offset)
{
    return reinterpret_cast<Type *>(dynamic_shared_memory() + offset);
}

INLINE kv_cuda_task &own_task()
{
    return *in_shared<kv_cuda_task>(0);
}

INLINE uint32_t round_up(uint32_t count, uint32_t power_of_2)
{
    return (count + power_of_2 - 1) & ~(power_of_2 - 1);
}

// Without the row's scale.
INLINE float load_value(uint32_t dtype, const char *row, uint32_t column)
{
    if (width_of(dtype) > 1)
        return load_operand(dtype, row, column);
    uint8_t code = static_cast<uint8_t>(row[column]);
    if (dtype == KV_INT8)
        return static_cast<int8_t>(code);
    return dtype == KV_FP8_E5M2 ? widen_f16(static_cast<uint16_t>(code << 8))
                                : kv_decode_small(KV_FORMAT_E4M3, code);
}

// `to` may be `from`. The quick sine is good to 2^-21, which only float32 would notice.
INLINE void rotate_pair(const kv_rotation &rotation, int32_t position, uint32_t pair, uint32_t dtype,
                        const char *from, char *to)
{
    uint64_t angle = static_cast<uint64_t>(int64_t{position}) * __ldg(&rotation.steps[pair]);
    float half_turns = static_cast<float>(static_cast<int32_t>(angle >> 32)) * 0x1p-31F;
    float sine, cosine;
    if (dtype == KV_F32)
        sincospif(half_turns, &sine, &cosine);
    else
        __sincosf(half_turns * static_cast<float>(M_PI), &sine, &cosine);

    uint32_t first = rotation.first + (rotation.is_interleaved ? 2 * pair : pair);
    uint32_t second = first + (rotation.is_interleaved ? 1 : rotation.pairs);
    float x = load_operand(dtype, from, first) * rotation.magnitude;
    float y = load_operand(dtype, from, second) * rotation.magnitude;
    store_operand(dtype, to, first, x * cosine - y * sine);
    store_operand(dtype, to, second, y * cosine + x * sine);
}

// Where a row's query and output lie.
struct row_name {
    uint32_t query; // among the entry's
    uint32_t token; // among the pass's
    uint32_t head;
};

INLINE row_name name_of(const kv_attention_job &job, const kv_cuda_unit &unit, uint32_t row)
{
    uint32_t query = (unit.first_row + row) / job.group;
    return {query, job.sights[unit.entry].first_token + query,
            unit.head * job.group + (unit.first_row + row - query * job.group)};
}

// Calls visit(row, lane), with 2^lanes_shift neighbouring threads of the block to each row.
template <class Visit> INLINE void for_each_row(uint32_t rows, uint32_t lanes_shift, Visit visit)
{
#pragma unroll 1
    for (uint32_t row = threadIdx.x >> lanes_shift; row < rows; row += blockDim.x >> lanes_shift)
        visit(row, threadIdx.x & ((1U << lanes_shift) - 1));
}

// So many threads cover a cache line with a chunk each.
constexpr uint32_t LINE_SHIFT = 3;
constexpr uint32_t LINE_LANES = 1U << LINE_SHIFT;

#endif
