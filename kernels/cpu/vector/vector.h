/* Vectors of LANES floats, which the header for an instruction set defines before it includes this. */
#ifndef KV_KERNELS_CPU_VECTOR_VECTOR_H
#define KV_KERNELS_CPU_VECTOR_VECTOR_H

#include "layout/dtype.h"

#include <string.h>

#define SPECIALIZED static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

#define QUAD 4
#define PAIR (2 * (size_t)LANES)

typedef float vector __attribute__((vector_size(LANES * sizeof(float)), may_alias));
typedef int32_t integers __attribute__((vector_size(LANES * sizeof(float))));
typedef uint32_t words __attribute__((vector_size(LANES * sizeof(float))));
typedef uint16_t halves __attribute__((vector_size(LANES * sizeof(uint16_t))));

struct pair {
    vector half[2];
};

SPECIALIZED vector splat(float value)
{
    return value - (vector){0};
}

SPECIALIZED vector load(const void *from)
{
    vector values;
    memcpy(&values, from, sizeof values);
    return values;
}

/* 16 bits into each word. */
SPECIALIZED words load_halves(const void *from)
{
    halves codes;
    memcpy(&codes, from, sizeof codes);
    return __builtin_convertvector(codes, words);
}

SPECIALIZED vector blend(integers condition, vector yes, vector no)
{
    return (vector)((condition & (integers)yes) | (~condition & (integers)no));
}

/* Each instruction set has its own of the functions that are only declared here. */

/* Lane i is the sum of vectors[i]. */
SPECIALIZED vector sum_each(const vector vectors[LANES]);

/* PAIR values, of any dtype but fp8. */
SPECIALIZED struct pair load_pair(kv_dtype dtype, const char *from);

/* Whether a pair has the even values before the odd ones, which saves a shuffle. */
SPECIALIZED bool loads_evens_first(kv_dtype dtype)
{
    return dtype == KV_BF16 || dtype == KV_FP8_E4M3;
}

SPECIALIZED struct pair split_bf16(words both)
{
    return (struct pair){{(vector)(both << 16), (vector)(both & 0xFFFF0000U)}};
}

SPECIALIZED struct pair load_plain_pair(kv_dtype dtype, const char *from)
{
    return dtype == KV_BF16 ? split_bf16((words)load(from))
                            : (struct pair){{load(from), load(from + sizeof(vector))}};
}

/* Into the second level, since rows that lie a power of two apart would evict each other from the first. */
SPECIALIZED void prefetch(const char *at)
{
    __builtin_prefetch(at, 0, 2);
}

#endif
