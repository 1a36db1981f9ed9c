/* What the LoRA kernels need of vectors. An instruction set's header from cpu/vector/ comes before this. */
#ifndef KV_KERNELS_CPU_LORA_VECTOR_H
#define KV_KERNELS_CPU_LORA_VECTOR_H

#include "cpu/lora/kernels.h"
#include "cpu/vector/vector.h"

#define COLUMN_BYTES (QUAD * sizeof(uint32_t)) /* that load_columns takes from a row */

/* Each instruction set has its own of the functions that are only declared here. */

/* Puts the even values before the odd ones. */
SPECIALIZED struct pair unzip(struct pair values);

/* Lane i of columns[j] is word j of row i. */
SPECIALIZED void load_columns(const char *rows, size_t stride, words columns[QUAD]);

/* The low halves of the words, and then the high ones. */
SPECIALIZED struct pair split_f16(words both);

SPECIALIZED void store_f16(vector values, char *to);

/* The reverse of split_bf16, to nearest even. A NaN must be quiet, as the result of any sum is. */
SPECIALIZED words join_bf16(struct pair values);

/* Lane i is that value of row i. */
SPECIALIZED vector weights_in(kv_dtype dtype, const words columns[QUAD], size_t value)
{
    if (dtype == KV_F32)
        return (vector)columns[value];
    words both = columns[value / 2];
    return (dtype == KV_BF16 ? split_bf16(both) : split_f16(both)).half[value % 2];
}

/* The sums are in the order of load_pair. */
SPECIALIZED void add_to_pair(kv_dtype dtype, const vector sums[2], char *to)
{
    struct pair values = load_pair(dtype, to);
    values.half[0] += sums[0];
    values.half[1] += sums[1];
    if (dtype == KV_BF16) {
        words both = join_bf16(values);
        memcpy(to, &both, sizeof both);
    } else if (dtype == KV_F16) {
        store_f16(values.half[0], to);
        store_f16(values.half[1], to + sizeof(halves));
    } else {
        memcpy(to, &values.half[0], sizeof(vector));
        memcpy(to + sizeof(vector), &values.half[1], sizeof(vector));
    }
}

/* Into the first level. The address may lie beyond any array. */
SPECIALIZED void prefetch_near(const char *base, size_t offset)
{
    __builtin_prefetch((const char *)((uintptr_t)base + offset));
}

/* These make the first argument of `loop` a constant, so that each value gets code without branches. */

#define FOR_DTYPE(loop, dtype, ...) \
    ((dtype) == KV_BF16  ? loop(KV_BF16, __VA_ARGS__) \
     : (dtype) == KV_F16 ? loop(KV_F16, __VA_ARGS__) \
                         : loop(KV_F32, __VA_ARGS__))

#define FOR_HEIGHT(loop, height, most, ...) \
    ((height) == 1                 ? loop(1, __VA_ARGS__) \
     : (most) > 2 && (height) == 2 ? loop(2, __VA_ARGS__) \
     : (most) > 3 && (height) == 3 ? loop(3, __VA_ARGS__) \
                                   : loop(most, __VA_ARGS__))

#endif
