// Single values of a caller's operands: float32, or either 16-bit dtype.
#ifndef KV_KERNELS_CUDA_OPERANDS_CUH
#define KV_KERNELS_CUDA_OPERANDS_CUH

#include "cuda/packs.cuh"
#include "cuda/ptx.cuh"

#define INLINE static __device__ __forceinline__

INLINE float widen_half(uint32_t dtype, uint16_t code)
{
    return dtype == KV_F16 ? widen_f16(code) : kv_float_of(uint32_t{code} << 16);
}

INLINE float2 widen_pair(uint32_t dtype, uint32_t pair)
{
    return {widen_half(dtype, static_cast<uint16_t>(pair)),
            widen_half(dtype, static_cast<uint16_t>(pair >> 16))};
}

INLINE float load_operand(uint32_t dtype, const char *row, uint32_t column)
{
    if (dtype == KV_F32)
        return reinterpret_cast<const float *>(row)[column];
    return widen_half(dtype, reinterpret_cast<const uint16_t *>(row)[column]);
}

INLINE uint32_t pair_of(uint32_t dtype, float first, float second)
{
    return dtype == KV_F16 ? round_to_pair<KV_F16>(first, second) : round_to_pair<KV_BF16>(first, second);
}

INLINE void store_operand(uint32_t dtype, char *row, uint32_t column, float value)
{
    if (dtype == KV_F32)
        reinterpret_cast<float *>(row)[column] = value;
    else
        reinterpret_cast<uint16_t *>(row)[column] = static_cast<uint16_t>(pair_of(dtype, value, 0));
}

#endif
