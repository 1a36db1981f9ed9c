/* Arithmetic helpers. Sizes that come from outside go through the saturating ones: a result that overflowed
 * is UINT64_MAX, stays so through further steps, and fails whichever limit it is compared with. */
#ifndef KV_BASE_NUMBERS_H
#define KV_BASE_NUMBERS_H

#include <stdint.h>

#define KV_SWAP(a, b) \
    do { \
        __typeof__(a) held_ = (a); \
        (a) = (b); \
        (b) = held_; \
    } while (0)

#define KV_COUNT(array) (sizeof(array) / sizeof(array)[0])
#define KV_KIB ((uint64_t)1 << 10)
#define KV_MIB ((uint64_t)1 << 20)

static inline uint64_t kv_add(uint64_t a, uint64_t b)
{
    uint64_t sum;
    return __builtin_add_overflow(a, b, &sum) ? UINT64_MAX : sum;
}

static inline uint64_t kv_multiply(uint64_t a, uint64_t b)
{
    uint64_t product;
    return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

static inline uint64_t kv_divide_up(uint64_t a, uint64_t b)
{
    return a / b + (a % b != 0);
}

static inline uint64_t kv_round_up(uint64_t a, uint64_t unit)
{
    return kv_multiply(kv_divide_up(a, unit), unit);
}

static inline uint64_t kv_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t kv_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

/* The half-open interval [first, end). */
struct kv_range {
    uint64_t first;
    uint64_t end;
};

static inline uint64_t kv_range_length(struct kv_range range)
{
    return range.end > range.first ? range.end - range.first : 0;
}

static inline struct kv_range kv_range_intersect(struct kv_range a, struct kv_range b)
{
    return (struct kv_range){kv_max(a.first, b.first), kv_min(a.end, b.end)};
}

#endif
