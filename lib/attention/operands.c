#include "attention/operands.h"

#include "base/error.h"
#include "layout/layout.h"

#include <inttypes.h>
#include <stdlib.h>

#define MOST_TOKENS (1 << 24) /* that a step uses; any more could overflow a span */
#define MOST_HEADS 65536
#define MOST_STRIDE ((int64_t)1 << 38)

static kv_status check_strides(const struct kv_rows_at *rows, const char *name, uint64_t width)
{
    if (((uintptr_t)rows->base | (uint64_t)rows->head_stride | (uint64_t)rows->token_stride) % width)
        return kv_fail(KV_INVALID,
                       "the address and strides of the %s count bytes, and must be multiples of %" PRIu64,
                       name, width);
    if (rows->head_stride < -MOST_STRIDE || rows->head_stride > MOST_STRIDE ||
        rows->token_stride < -MOST_STRIDE || rows->token_stride > MOST_STRIDE)
        return kv_fail(KV_INVALID, "the %s have a stride of more than 2^38 bytes", name);
    return KV_OK;
}

/* The bytes that `count` pieces span, or UINT64_MAX if they overlap. */
static uint64_t span_of(uint64_t count, int64_t stride, uint64_t piece)
{
    uint64_t distance = (uint64_t)llabs(stride);
    return count > 1 && distance < piece ? UINT64_MAX : kv_add(kv_multiply(count - 1, distance), piece);
}

/* One axis must lie within a step of the other. This catches strides that were given in elements. */
static kv_status check_apart(const kv_operand *operand, const struct kv_rows_at *rows, const char *name,
                             uint64_t bytes)
{
    uint64_t tokens = kv_min(operand->tokens, MOST_TOKENS);
    uint64_t of_token = span_of(operand->heads, rows->head_stride, bytes);
    uint64_t of_head = span_of(tokens, rows->token_stride, bytes);
    if (tokens == 0 || span_of(tokens, rows->token_stride, of_token) < UINT64_MAX ||
        span_of(operand->heads, rows->head_stride, of_head) < UINT64_MAX)
        return KV_OK;
    return kv_fail(KV_INVALID, "the %s have rows of %" PRIu64 " bytes that overlap; strides count bytes",
                   name, bytes);
}

kv_status kv_operand_read_up_to(const kv_operand *operand, const char *name, uint64_t tokens,
                                uint32_t most_dim, struct kv_rows_at *rows)
{
    if (!operand->base)
        return kv_fail(KV_INVALID, "the %s are missing", name);
    if (operand->dtype < KV_F32 || operand->dtype > KV_BF16)
        return kv_fail(KV_INVALID, "the dtype of the %s must be KV_F32, KV_F16 or KV_BF16", name);
    if (operand->heads == 0 || operand->heads > MOST_HEADS)
        return kv_fail(KV_INVALID, "the %s have %" PRIu64 " heads, and need from 1 to %d", name,
                       operand->heads, MOST_HEADS);
    if (operand->dim == 0 || operand->dim > most_dim)
        return kv_fail(KV_INVALID, "the %s have a dim of %" PRIu64 ", and need one from 1 to %u", name,
                       operand->dim, most_dim);
    if (operand->tokens < tokens)
        return kv_fail(KV_INVALID, "the %s have %" PRIu64 " tokens, and need %" PRIu64, name, operand->tokens,
                       tokens);

    uint64_t width = kv_dtype_bytes((kv_dtype)operand->dtype);
    rows->base = operand->base;
    rows->page_stride = 0;
    rows->head_stride = operand->head_stride ? operand->head_stride : (int64_t)(operand->dim * width);
    rows->token_stride = operand->token_stride ? operand->token_stride
                                               : (int64_t)(operand->heads * (uint64_t)rows->head_stride);
    KV_TRY(check_strides(rows, name, width));
    return check_apart(operand, rows, name, operand->dim * width);
}

kv_status kv_operand_check_shape(const kv_operand *operand, const char *name, uint64_t heads, uint64_t dim,
                                 const char *source)
{
    if (operand->heads == heads && operand->dim == dim)
        return KV_OK;
    return kv_fail(KV_INVALID,
                   "the %s have %" PRIu64 " heads of dim %" PRIu64 ", and to fit %s they need %" PRIu64
                   " of dim %" PRIu64,
                   name, operand->heads, operand->dim, source, heads, dim);
}

kv_status kv_floats_check(const float *floats, const char *name)
{
    return (uintptr_t)floats % sizeof *floats ? kv_fail(KV_INVALID, "%s is not aligned to a float", name)
                                              : KV_OK;
}
