/* The host's inner loops, in one table for each instruction set. All tables produce the same bits. */
#ifndef KV_KERNELS_CPU_KERNELS_H
#define KV_KERNELS_CPU_KERNELS_H

#include <kv/layout.h>

/* Adjacent bytes to copy. */
struct kv_run {
    const char *from;
    char *to;
    size_t bytes;
};

/* No pointer needs any alignment. */
struct kv_cpu_kernels {
    const char *name;

    /* With `streaming`, the targets bypass the cache; call `fence` before another thread may read them. */
    void (*copy)(const struct kv_run *runs, size_t count, bool streaming);
    void (*fence)(void);

    /* For 8-bit types, `widen` multiplies by the scale and `narrow` divides by it; others ignore it. */
    void (*widen)(kv_dtype dtype, const char *from, float *to, size_t count, float scale);
    void (*narrow)(kv_dtype dtype, const float *from, char *to, size_t count, float scale);

    /* The largest finite magnitude. */
    float (*peak)(const float *values, size_t count);

    /* XXH3, 64 bits. */
    uint64_t (*checksum)(const void *bytes, size_t count, uint64_t seed);

    /* XXH3, 128 bits, with the most significant byte first. */
    void (*long_checksum)(const void *bytes, size_t count, unsigned char sum[16]);

    /* XXH3 of either length, in steps. `state` is an XXH3_state_t. */
    void (*add_to_checksum)(void *state, const void *bytes, size_t count);

    /* The last two are for types of 16 or 32 bits. The largest magnitude is not finite if any value is not.
     */
    float (*largest)(kv_dtype dtype, const char *values, size_t count);

    /* Multiplies finite values by the scale in float32, and converts them. `streaming` is as for `copy`. */
    void (*rescale)(kv_dtype from_dtype, const char *from, kv_dtype to_dtype, char *to, size_t count,
                    float scale, bool streaming);
};

extern const struct kv_cpu_kernels kv_cpu_portable;
extern const struct kv_cpu_kernels kv_cpu_avx2; /* only where HAVE_AVX2 is defined */

/* The fastest table that this processor runs. */
const struct kv_cpu_kernels *kv_cpu_kernels(void);

#endif
