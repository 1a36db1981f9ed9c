/* Facts about the element types. */
#ifndef KV_LAYOUT_DTYPE_H
#define KV_LAYOUT_DTYPE_H

#include <kv/layout.h>

#define KV_LAST_DTYPE KV_INT8

static inline uint32_t kv_dtype_bytes(kv_dtype dtype)
{
    return dtype == KV_F32 ? 4 : dtype == KV_F16 || dtype == KV_BF16 ? 2 : 1;
}

/* Rows of an 8-bit type come with a float32 scale. */
static inline bool kv_dtype_is_scaled(kv_dtype dtype)
{
    return kv_dtype_bytes(dtype) == 1;
}

/* Between two types of one width, each has values that the other lacks. */
static inline bool kv_dtype_narrows(kv_dtype from, kv_dtype to)
{
    return from != to && kv_dtype_bytes(to) <= kv_dtype_bytes(from);
}

#endif
