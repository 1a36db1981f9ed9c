/* xxHash picks its code by the instruction set of the file that includes this. */
#ifndef KV_KERNELS_CPU_CHECKSUMS_H
#define KV_KERNELS_CPU_CHECKSUMS_H

#define XXH_INLINE_ALL
#include <xxhash.h>

static inline uint64_t checksum(const void *bytes, size_t count, uint64_t seed)
{
    return XXH3_64bits_withSeed(bytes, count, seed);
}

static inline void long_checksum(const void *bytes, size_t count, unsigned char sum[16])
{
    XXH128_canonical_t canonical;
    XXH128_canonicalFromHash(&canonical, XXH3_128bits(bytes, count));
    memcpy(sum, canonical.digest, sizeof canonical.digest);
}

static inline void add_to_checksum(void *state, const void *bytes, size_t count)
{
    XXH3_128bits_update(state, bytes, count);
}

#endif
