#include "cpu/vector/portable.h"

#define EXPAND_HEIGHT 2

#include "cpu/lora/expand.h"
#include "cpu/lora/shrink.h"

SPECIALIZED struct pair unzip(struct pair values)
{
    vector low = values.half[0];
    vector high = values.half[1];
    return (struct pair){{{low[0], low[2], high[0], high[2]}, {low[1], low[3], high[1], high[3]}}};
}

SPECIALIZED void load_columns(const char *rows, size_t stride, words columns[QUAD])
{
    struct pair upper = unzip((struct pair){{load(rows), load(rows + stride)}});
    struct pair lower = unzip((struct pair){{load(rows + 2 * stride), load(rows + 3 * stride)}});
    UNROLLED for (size_t j = 0; j < 2; j++)
    {
        struct pair both = unzip((struct pair){{upper.half[j], lower.half[j]}});
        columns[j] = (words)both.half[0];
        columns[j + 2] = (words)both.half[1];
    }
}

SPECIALIZED struct pair split_f16(words both)
{
    return (struct pair){{decode_f16(both), decode_f16(both >> 16)}};
}

/* In the high half of each word. */
SPECIALIZED words round_to_bf16(vector values)
{
    words bits = (words)values;
    integers is_number = values == values; // NOLINT(misc-redundant-expression)
    return bits + ((0x7FFF + (bits >> 16 & 1)) & (words)is_number);
}

SPECIALIZED words join_bf16(struct pair values)
{
    return round_to_bf16(values.half[0]) >> 16 | (round_to_bf16(values.half[1]) & 0xFFFF0000U);
}

SPECIALIZED void store_f16(vector values, char *to)
{
    for (size_t lane = 0; lane < LANES; lane++) {
        uint16_t code = (uint16_t)kv_encode_small(KV_FORMAT_F16, values[lane]);
        memcpy(to + lane * sizeof code, &code, sizeof code);
    }
}

const struct kv_lora_kernels kv_lora_portable = {shrink, expand};
