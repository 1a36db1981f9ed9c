/* A caller's arrays. */
#ifndef KV_ATTENTION_OPERANDS_H
#define KV_ATTENTION_OPERANDS_H

#include "attention.h"

/* Checks one that must have at least `tokens`, and gives its strides their defaults. `name` is a plural. */
kv_status kv_operand_read_up_to(const kv_operand *operand, const char *name, uint64_t tokens,
                                uint32_t most_dim, struct kv_rows_at *rows);

static inline kv_status kv_operand_read(const kv_operand *operand, const char *name, uint64_t tokens,
                                        struct kv_rows_at *rows)
{
    return kv_operand_read_up_to(operand, name, tokens, KV_MOST_HEAD_DIM, rows);
}

/* `source` says where the wanted number comes from. */
kv_status kv_operand_check_shape(const kv_operand *operand, const char *name, uint64_t heads, uint64_t dim,
                                 const char *source);

/* NULL passes. */
kv_status kv_floats_check(const float *floats, const char *name);

static inline float kv_lse_unit(uint64_t flags)
{
    return flags & KV_LSE_BASE_2 ? 1 : 1 / KV_LOG2_E;
}

#endif
