// The part of CUDA C++ that the kernels use, for g++. It is included before each .cu file.
#pragma once

#include "processor/kernel.hpp"

#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector_functions.h>
#include <vector_types.h>

#undef __global__
#undef __device__
#undef __host__
#undef __shared__
#undef __constant__
#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__

// Everything is inlined, since a struct that a call reads or writes in place would escape the checks.
#define __global__ __attribute__((flatten))
#define __device__
#define __host__
#define __shared__ static
#define __constant__ const
#define __forceinline__ inline
#define __grid_constant__

// The bound, in warps, rides on an attribute that only pads the code and that can be asked for later.
#define WARP_BOUND(warps) patchable_function_entry(warps, warps)
#define THREAD_BOUND(threads, ...) WARP_BOUND(((threads) + 31) / 32)
#define __launch_bounds__(...) __attribute__((THREAD_BOUND(__VA_ARGS__, 0)))

extern const uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = fake_gpu::warp_size;

namespace fake_gpu
{

template <typename To, typename From> To same_bits(From from)
{
    To to{};
    __builtin_memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}

template <typename Value> Value shuffle(unsigned mask, Value value, unsigned source_lane)
{
    static_assert(sizeof(Value) == 4 || sizeof(Value) == 8);
    return same_bits<Value>(meet_warp(mask, same_bits<uint64_t>(value), source_lane));
}

inline float with_canonical_nan(float result)
{
    return __builtin_isnan(result) ? same_bits<float>(0x7FFFFFFFU) : result;
}

// The compiler turns the smallest copies into plain accesses, which it checks itself.
inline void *checked_memcpy(void *to, const void *from, size_t bytes)
{
    if (!__builtin_constant_p(bytes) || bytes > 8 || (bytes & (bytes - 1)) != 0) {
        check_read(from, bytes);
        check_write(to, bytes);
    }
    return __builtin_memcpy(to, from, bytes);
}

inline void *checked_memset(void *to, int value, size_t bytes)
{
    check_write(to, bytes);
    return __builtin_memset(to, value, bytes);
}

template <auto Function> struct Entry;

template <typename... Parameters, void (*Function)(Parameters...)> struct Entry<Function> {
    // Unchecked, because the parameters are in the driver's own memory.
    template <size_t... Index>
    __attribute__((no_sanitize("thread"))) static void run_thread(const void *const *parameters)
    {
        void (*volatile not_inlined)(Parameters...) = Function;
        not_inlined(*static_cast<const Parameters *>(parameters[Index])...);
    }

    template <size_t... Index>
    static void enlist(const char *name, unsigned warps, std::index_sequence<Index...> /*indices*/)
    {
        static constexpr size_t sizes[] = {sizeof(Parameters)..., 0};
        register_kernel(name, run_thread<Index...>, sizes, sizeof...(Index),
                        warps ? warps * warp_size : most_block_threads);
    }

    static void enlist(const char *name, unsigned warps)
    {
        enlist(name, warps, std::index_sequence_for<Parameters...>());
    }
};

} // namespace fake_gpu

#define memcpy fake_gpu::checked_memcpy
#define memset fake_gpu::checked_memset

#if __has_builtin(__builtin_has_attribute)
#define BOUND_IF(kernel, warps) (__builtin_has_attribute(kernel, WARP_BOUND(warps)) ? (warps) : 0)
#else
#define BOUND_IF(kernel, warps) 0 // for the linter, which only parses
#endif
#define BOUND_AMONG_2(kernel, first) (BOUND_IF(kernel, first) + BOUND_IF(kernel, (first) + 1))
#define BOUND_AMONG_4(kernel, first) (BOUND_AMONG_2(kernel, first) + BOUND_AMONG_2(kernel, (first) + 2))
#define BOUND_AMONG_8(kernel, first) (BOUND_AMONG_4(kernel, first) + BOUND_AMONG_4(kernel, (first) + 4))
#define BOUND_AMONG_16(kernel, first) (BOUND_AMONG_8(kernel, first) + BOUND_AMONG_8(kernel, (first) + 8))

// Makes a kernel known to cuModuleGetFunction.
#define FAKE_GPU_KERNEL(kernel) \
    __attribute__((constructor)) static void enlist_##kernel() \
    { \
        fake_gpu::Entry<kernel>::enlist(#kernel, BOUND_AMONG_16(kernel, 1) + BOUND_AMONG_16(kernel, 17)); \
    }

inline void __syncthreads(int source_line = __builtin_LINE())
{
    fake_gpu::meet_block(source_line);
}

inline void __threadfence()
{
}

inline void __syncwarp(unsigned mask = ~0U)
{
    fake_gpu::meet_warp(mask, 0, 0);
}

template <typename Value> Value __shfl_sync(unsigned mask, Value value, int lane, int width = warpSize)
{
    return fake_gpu::shuffle(mask, value, (fake_gpu::own_lane() & ~(width - 1)) | (lane & (width - 1)));
}

// A lane may read from an earlier group of `width` lanes, but gets its own value in place of a later one's.
template <typename Value> Value __shfl_xor_sync(unsigned mask, Value value, int flipped, int width = warpSize)
{
    const unsigned own = fake_gpu::own_lane(), source = own ^ (flipped & (warpSize - 1));
    return fake_gpu::shuffle(mask, value, source > (own | (width - 1)) ? own : source);
}

template <typename Value>
Value __shfl_down_sync(unsigned mask, Value value, unsigned distance, int width = warpSize)
{
    const unsigned own = fake_gpu::own_lane();
    return fake_gpu::shuffle(mask, value, own % width + distance < unsigned(width) ? own + distance : own);
}

template <typename Value>
Value __shfl_up_sync(unsigned mask, Value value, unsigned distance, int width = warpSize)
{
    const unsigned own = fake_gpu::own_lane();
    return fake_gpu::shuffle(mask, value, own % width >= distance ? own - distance : own);
}

template <typename Value> Value __ldg(const Value *pointer)
{
    return *pointer;
}

template <typename Value> Value __ldcs(const Value *pointer)
{
    return *pointer;
}

template <typename Value> void __stcs(Value *pointer, std::common_type_t<Value> value)
{
    *pointer = value;
}

inline unsigned long long atomicAdd(unsigned long long *pointer, unsigned long long amount)
{
    return fake_gpu::add_atomically(pointer, sizeof amount, amount);
}

inline unsigned atomicAdd(unsigned *pointer, unsigned amount)
{
    return static_cast<unsigned>(fake_gpu::add_atomically(pointer, sizeof amount, amount));
}

inline unsigned __umulhi(unsigned left, unsigned right)
{
    return static_cast<unsigned>(uint64_t{left} * right >> 32);
}

inline unsigned long long __umul64hi(unsigned long long left, unsigned long long right)
{
    return static_cast<unsigned long long>(static_cast<unsigned __int128>(left) * right >> 64);
}

template <typename Left, typename Right> std::common_type_t<Left, Right> min(Left left, Right right)
{
    using Common = std::common_type_t<Left, Right>;
    if constexpr (std::is_floating_point_v<Common>)
        return std::fmin(left, right);
    return Common(left) < Common(right) ? left : right;
}

template <typename Left, typename Right> std::common_type_t<Left, Right> max(Left left, Right right)
{
    using Common = std::common_type_t<Left, Right>;
    if constexpr (std::is_floating_point_v<Common>)
        return std::fmax(left, right);
    return Common(left) > Common(right) ? left : right;
}

inline float __fmul_rn(float left, float right)
{
    return fake_gpu::with_canonical_nan(left * right);
}

inline float __fdiv_rn(float dividend, float divisor)
{
    return fake_gpu::with_canonical_nan(dividend / divisor);
}

inline float __frcp_rn(float divisor)
{
    return __fdiv_rn(1, divisor);
}

// As on a GPU, a divisor above 2^126 gives zero.
inline float __fdividef(float dividend, float divisor)
{
    return std::fabs(divisor) > 0x1p126F ? dividend * 0 : dividend / divisor;
}

inline void sincospif(float half_turns, float *sine, float *cosine)
{
    *sine = static_cast<float>(std::sin(half_turns * M_PI));
    *cosine = static_cast<float>(std::cos(half_turns * M_PI));
}

// The C library declares this name, but does not export it.
#define __sincosf sincosf

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector)
{
    unsigned picked = 0;
    for (int byte = 0; byte < 4; byte++)
        picked |= ((uint64_t{high} << 32 | low) >> 8 * (selector >> 4 * byte & 7) & 0xFF) << 8 * byte;
    return picked;
}

inline unsigned __float_as_uint(float value)
{
    return fake_gpu::same_bits<unsigned>(value);
}

inline float __uint_as_float(unsigned bits)
{
    return fake_gpu::same_bits<float>(bits);
}
