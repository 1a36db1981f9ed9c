// The instructions that CUDA C++ has no plain words for. A TYPE is KV_F16 or KV_BF16, and a pair is
// two values of it in a word, the first in the low half.
#ifndef KV_KERNELS_CUDA_PTX_CUH
#define KV_KERNELS_CUDA_PTX_CUH

#include <kv/layout.h>

static __device__ __forceinline__ char *dynamic_shared_memory()
{
    extern __shared__ uint4 all_of_it[];
    return reinterpret_cast<char *>(all_of_it);
}

static __device__ __forceinline__ uint32_t shared_address(const void *pointer)
{
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// From sm_90 on, a kernel that is launched early starts once all blocks before it on its stream have admitted
// it or ended. It must then await them before it touches what they use, and in at least one block in any
// case.
static __device__ __forceinline__ void admit_next_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

static __device__ __forceinline__ void await_earlier_kernels()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// From global to shared memory, with both ends aligned to BYTES. Unless `is_read`, the source is not touched
// and the target gets zeros. Only the larger size can go around L1.
#define KV_COPY_ASYNC(caching) \
    asm volatile("{ .reg .pred ignored; setp.eq.u32 ignored, %3, 0;" \
                 "cp.async." caching " [%0], [%1], %2, ignored; }" ::"r"(shared_address(to)), \
                 "l"(from), "n"(BYTES), "r"(uint32_t{is_read}) \
                 : "memory")

template <int BYTES> static __device__ __forceinline__ void copy_async(void *to, uint64_t from, bool is_read)
{
    if constexpr (BYTES == 16)
        KV_COPY_ASYNC("cg.shared.global.L2::128B");
    else
        KV_COPY_ASYNC("ca.shared.global");
}

// Makes a group of the thread's copies since the last one, even if there are none.
static __device__ __forceinline__ void commit_copies()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but the thread's latest groups.
template <int LATEST> static __device__ __forceinline__ void await_copies()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory");
}

// Four matrices of 8 by 8 from shared memory. Lane 8m + r names row r of matrix m; lane 4r + p gets pair p of
// row r of each, or if TRANSPOSED, of column r.
template <bool TRANSPOSED>
static __device__ __forceinline__ void load_matrices(uint32_t (&pairs)[4], const void *row)
{
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(shared_address(row))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                     : "r"(shared_address(row))
                     : "memory");
}

#define KV_MMA(type) \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 " \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(upper.x), "+f"(upper.y), "+f"(lower.x), "+f"(lower.y) \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_0), "r"(right_1))

// Adds the product of 16 by 16 and 16 by 8. Lane 4r + p has pair p of row r of the sum's upper and lower
// half; the same of the left's quarters, going down first; and pair p of column r of the right's two halves.
template <kv_dtype TYPE>
static __device__ __forceinline__ void
multiply_matrices(float2 &upper, float2 &lower, const uint32_t (&left)[4], uint32_t right_0, uint32_t right_1)
{
    if constexpr (TYPE == KV_F16)
        KV_MMA("f16");
    else
        KV_MMA("bf16");
}

template <kv_dtype TYPE> static __device__ __forceinline__ uint32_t round_to_pair(float first, float second)
{
    uint32_t pair;
    if constexpr (TYPE == KV_F16)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

template <kv_dtype TYPE>
static __device__ __forceinline__ uint32_t multiply_add_pairs(uint32_t left, uint32_t right, uint32_t added)
{
    uint32_t pair;
    if constexpr (TYPE == KV_F16)
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(left), "r"(right), "r"(added));
    else
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(left), "r"(right), "r"(added));
    return pair;
}

static __device__ __forceinline__ float widen_f16(uint16_t code)
{
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
    return value;
}

// As exact as exp2f, but a result that would be subnormal is zero.
static __device__ __forceinline__ float power_of_two(float exponent)
{
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

#endif
