/* Plain C, for any processor, and the reference that the vector kernels are tested against. */
#include "cpu/checksums.h"
#include "cpu/kernels.h"
#include "formats.h"

static void copy(const struct kv_run *runs, size_t count, bool streaming)
{
    (void)streaming;
    for (size_t i = 0; i < count; i++) {
        if (i + 1 < count)
            __builtin_prefetch(runs[i + 1].from);
        memcpy(runs[i].to, runs[i].from, runs[i].bytes);
    }
}

static void fence(void)
{
}

static uint32_t load_16(const char *values, size_t index)
{
    uint16_t code;
    memcpy(&code, values + 2 * index, sizeof code);
    return code;
}

static uint32_t load_32(const char *values, size_t index)
{
    uint32_t code;
    memcpy(&code, values + 4 * index, sizeof code);
    return code;
}

static void store_16(char *values, size_t index, uint32_t code)
{
    uint16_t narrow = (uint16_t)code;
    memcpy(values + 2 * index, &narrow, sizeof narrow);
}

static float times(float value, float scale)
{
    return kv_settle_nan(value * scale, value, scale);
}

static float over(float value, float scale)
{
    return kv_settle_nan(value / scale, value, scale);
}

static float decode(kv_dtype dtype, const char *from, size_t i, float scale)
{
    switch (dtype) {
    case KV_BF16:
        return kv_float_of(load_16(from, i) << 16);
    case KV_F16:
        return kv_decode_small(KV_FORMAT_F16, load_16(from, i));
    case KV_FP8_E4M3:
        return times(kv_decode_small(KV_FORMAT_E4M3, (uint8_t)from[i]), scale);
    case KV_FP8_E5M2:
        return times(kv_decode_small(KV_FORMAT_E5M2, (uint8_t)from[i]), scale);
    default:
        return times((float)(int8_t)from[i], scale);
    }
}

static void encode(kv_dtype dtype, float value, char *to, size_t i, float scale)
{
    switch (dtype) {
    case KV_BF16:
        store_16(to, i, kv_encode_bf16(value));
        break;
    case KV_F16:
        store_16(to, i, kv_encode_small(KV_FORMAT_F16, value));
        break;
    case KV_FP8_E4M3:
        to[i] = (char)kv_encode_small(KV_FORMAT_E4M3, over(value, scale));
        break;
    case KV_FP8_E5M2:
        to[i] = (char)kv_encode_small(KV_FORMAT_E5M2, over(value, scale));
        break;
    default:
        to[i] = (char)kv_encode_int8(over(value, scale));
    }
}

static void widen(kv_dtype dtype, const char *from, float *to, size_t count, float scale)
{
    if (dtype == KV_F32)
        memcpy(to, from, count * sizeof *to);
    else
        for (size_t i = 0; i < count; i++)
            to[i] = decode(dtype, from, i, scale);
}

static void narrow(kv_dtype dtype, const float *from, char *to, size_t count, float scale)
{
    if (dtype == KV_F32)
        memcpy(to, from, count * sizeof *from);
    else
        for (size_t i = 0; i < count; i++)
            encode(dtype, from[i], to, i, scale);
}

static float peak(const float *values, size_t count)
{
    float most = 0;
    for (size_t i = 0; i < count; i++)
        if (isfinite(values[i]) && fabsf(values[i]) > most)
            most = fabsf(values[i]);
    return most;
}

/* Magnitudes order like their bits, with infinity and NaN above the rest. */
static float largest(kv_dtype dtype, const char *values, size_t count)
{
    uint32_t most = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = dtype == KV_F32 ? load_32(values, i) & ~KV_F32_SIGN : load_16(values, i) & 0x7FFF;
        most = bits > most ? bits : most;
    }
    return dtype == KV_F32 ? kv_float_of(most) : decode(dtype, (const char *)&most, 0, 1);
}

static void rescale(kv_dtype from_dtype, const char *from, kv_dtype to_dtype, char *to, size_t count,
                    float scale, bool streaming)
{
    (void)streaming;
    for (size_t i = 0; i < count; i++) {
        float value = from_dtype == KV_F32 ? kv_float_of(load_32(from, i)) : decode(from_dtype, from, i, 1);
        value *= scale;
        if (to_dtype == KV_F32)
            memcpy(to + i * sizeof value, &value, sizeof value);
        else
            encode(to_dtype, value, to, i, 1);
    }
}

const struct kv_cpu_kernels kv_cpu_portable = {
    "portable", copy, fence, widen, narrow, peak, checksum, long_checksum, add_to_checksum, largest, rescale,
};
