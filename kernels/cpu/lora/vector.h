/* What the LoRA kernels need of vectors. An instruction set's header from cpu/vector/ comes before this. */
#ifndef KV_KERNELS_CPU_LORA_VECTOR_H
#define KV_KERNELS_CPU_LORA_VECTOR_H

#include "cpu/lora/kernels.h"
#include "cpu/vector/vector.h"

/* Each instruction set has its own of the functions that are only declared here. */

/* Puts the even values before the odd ones. */
SPECIALIZED struct pair unzip(struct pair values);

/* Lane i of columns[j] is word j of row i. */
SPECIALIZED void load_columns(const char *rows, size_t stride, words columns[QUAD]);

/* The low halves of the words, and then the high ones. */
SPECIALIZED struct pair split_f16(words both);

SPECIALIZED void store_f16(vector values, char *to);

/* To nearest even, in the high half of each word. A NaN must be quiet, as the result of any sum is. */
SPECIALIZED words round_to_bf16(vector values)
{
    words bits = (words)values;
    integers is_number = values == values; // NOLINT(misc-redundant-expression)
    return bits + ((0x7FFF + (bits >> 16 & 1)) & (words)is_number);
}

/* The reverse of load_pair. */
SPECIALIZED void store_pair(kv_dtype dtype, struct pair values, char *to)
{
    if (dtype == KV_BF16) {
        words both = round_to_bf16(values.half[0]) >> 16 | (round_to_bf16(values.half[1]) & 0xFFFF0000U);
        memcpy(to, &both, sizeof both);
    } else if (dtype == KV_F16) {
        store_f16(values.half[0], to);
        store_f16(values.half[1], to + sizeof(halves));
    } else {
        memcpy(to, &values.half[0], sizeof(vector));
        memcpy(to + sizeof(vector), &values.half[1], sizeof(vector));
    }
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
