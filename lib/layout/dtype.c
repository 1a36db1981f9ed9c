#include "layout/dtype.h"

#include "base/error.h"

#include <strings.h>

/* Ours first, then the spellings of PyTorch and vLLM. */
static const char *const names[KV_LAST_DTYPE + 1][4] = {
    [KV_F32] = {"f32", "float32", "fp32", "float"},
    [KV_F16] = {"f16", "float16", "fp16", "half"},
    [KV_BF16] = {"bf16", "bfloat16"},
    [KV_FP8_E4M3] = {"fp8_e4m3", "float8_e4m3fn", "fp8"},
    [KV_FP8_E5M2] = {"fp8_e5m2", "float8_e5m2"},
    [KV_INT8] = {"int8"},
};

const char *kv_dtype_name(kv_dtype dtype)
{
    return (unsigned)dtype <= KV_LAST_DTYPE ? names[dtype][0] : NULL;
}

kv_status kv_dtype_parse(const char *name, kv_dtype *dtype)
{
    KV_REQUIRE(name);
    KV_REQUIRE(dtype);
    for (kv_dtype candidate = KV_F32; candidate <= KV_LAST_DTYPE; candidate++)
        for (size_t i = 0; i < 4 && names[candidate][i]; i++)
            if (strcasecmp(name, names[candidate][i]) == 0) {
                *dtype = candidate;
                return KV_OK;
            }
    return kv_fail(KV_INVALID, "dtype '%.40s' is none of f32, f16, bf16, fp8_e4m3, fp8_e5m2 and int8", name);
}
