/* What each number format means, one value at a time. The portable and the CUDA kernels are built from these,
 * and vector kernels must match them bit for bit. */
#ifndef KV_KERNELS_FORMATS_H
#define KV_KERNELS_FORMATS_H

#include "scalar.h"

#include <float.h>
#include <kv/layout.h>
#include <math.h>
#include <string.h>

#define KV_F32_SIGN 0x80000000U
#define KV_F32_INFINITY 0x7F800000U
#define KV_F32_QUIET 0x00400000U

/* A float format narrower than float32, with a sign bit above `exponent_bits` and `mantissa_bits`. */
struct kv_small_float {
    int exponent_bits;
    int mantissa_bits;
    uint32_t overflow; /* the magnitude that stands for too large: infinity, or NaN where there is none */
};

#define KV_FORMAT_F16 ((struct kv_small_float){5, 10, 0x7C00})
#define KV_FORMAT_E5M2 ((struct kv_small_float){5, 2, 0x7C})
#define KV_FORMAT_E4M3 ((struct kv_small_float){4, 3, 0x7F})

KV_SCALAR uint32_t kv_bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

KV_SCALAR float kv_float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The result of multiplying or dividing `value` by `scale`. Processors differ in which NaN they give, so it
 * is settled here as x86 has it: an operand's, made quiet, or else the negative one. */
KV_SCALAR float kv_settle_nan(float result, float value, float scale)
{
    if (!isnan(result))
        return result;
    uint32_t bits = isnan(value) ? kv_bits_of(value) : isnan(scale) ? kv_bits_of(scale) : KV_F32_SIGN;
    return kv_float_of(bits | KV_F32_INFINITY | KV_F32_QUIET);
}

/* float32's exponent bias less the format's, as float32 bits. */
KV_SCALAR uint32_t kv_bias_gap(struct kv_small_float format)
{
    return (uint32_t)(128 - (1 << (format.exponent_bits - 1))) << 23;
}

KV_SCALAR uint32_t kv_smallest_normal(struct kv_small_float format)
{
    return kv_bias_gap(format) + (1U << 23);
}

/* A float whose last place is worth one subnormal step of the format. Adding it to a tiny value makes the
 * processor round that value, to nearest even, into the low bits. */
KV_SCALAR float kv_subnormal_rounder(struct kv_small_float format)
{
    return kv_float_of(kv_smallest_normal(format) + ((uint32_t)(23 - format.mantissa_bits) << 23));
}

KV_SCALAR uint32_t kv_shift_to_nearest_even(uint32_t bits, int dropped)
{
    return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

/* A NaN keeps its sign and the top of its payload, and becomes quiet. */
KV_SCALAR uint32_t kv_encode_small(struct kv_small_float format, float value)
{
    int dropped = 23 - format.mantissa_bits;
    uint32_t magnitude = kv_bits_of(value) & ~KV_F32_SIGN;
    uint32_t code;
    if (magnitude > KV_F32_INFINITY) {
        code = format.overflow | ((magnitude | KV_F32_QUIET) & ~KV_F32_INFINITY) >> dropped;
    } else if (magnitude < kv_smallest_normal(format)) {
        float rounder = kv_subnormal_rounder(format);
        code = kv_bits_of(kv_float_of(magnitude) + rounder) - kv_bits_of(rounder);
    } else {
        code = kv_shift_to_nearest_even(magnitude - kv_bias_gap(format), dropped);
        code = code < format.overflow ? code : format.overflow;
    }
    return kv_bits_of(value) >> 31 << (format.exponent_bits + format.mantissa_bits) | code;
}

KV_SCALAR float kv_decode_small(struct kv_small_float format, uint32_t code)
{
    int width = format.exponent_bits + format.mantissa_bits;
    int dropped = 23 - format.mantissa_bits;
    uint32_t magnitude = code & ((1U << width) - 1);
    uint32_t mantissa = (code & ((1U << format.mantissa_bits) - 1)) << dropped;
    uint32_t bits;
    if (magnitude >= format.overflow) {
        bits = KV_F32_INFINITY | (mantissa ? KV_F32_QUIET | mantissa : 0);
    } else if (magnitude >> format.mantissa_bits == 0) {
        float rounder = kv_subnormal_rounder(format);
        bits = kv_bits_of(kv_float_of(kv_bits_of(rounder) + magnitude) - rounder);
    } else {
        bits = (magnitude << dropped) + kv_bias_gap(format);
    }
    return kv_float_of(code >> width << 31 | bits);
}

KV_SCALAR uint16_t kv_encode_bf16(float value)
{
    uint32_t bits = kv_bits_of(value);
    return (uint16_t)(isnan(value) ? (bits | KV_F32_QUIET) >> 16 : kv_shift_to_nearest_even(bits, 16));
}

KV_SCALAR int8_t kv_encode_int8(float value)
{
    return (int8_t)(isnan(value) ? 0 : nearbyintf(fmaxf(-127, fminf(127, value))));
}

/* The largest finite code of an 8-bit type. */
KV_SCALAR float kv_largest_code(kv_dtype dtype)
{
    return dtype == KV_INT8 ? 127.0F : dtype == KV_FP8_E4M3 ? 448.0F : 57344.0F;
}

/* A NaN stays one. */
KV_SCALAR float kv_saturate(float value, float limit)
{
    return value > limit ? limit : value < -limit ? -limit : value;
}

/* The scale for a row whose largest finite magnitude is `peak`. int8 spans the row exactly. fp8 keeps the
 * scale 1 that engines assume, and doubles it only as often as the row needs to stay finite. */
KV_SCALAR float kv_scale_for(kv_dtype dtype, float peak)
{
    if (dtype == KV_INT8)
        return peak > 0 ? fmaxf(peak / 127, FLT_MIN) : 1;

    float largest = kv_largest_code(dtype);
    float scale = 1;
    while (peak > largest * scale)
        scale *= 2;
    return scale;
}

#endif
