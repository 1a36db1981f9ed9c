// Adjacent 16-bit values, straight from memory into the registers of a tensor core's product. A product does
// not care in which order it sums, so a lane takes neighbours where the instruction has values far apart.
#ifndef KV_KERNELS_CUDA_LORA_FRAGMENTS_CUH
#define KV_KERNELS_CUDA_LORA_FRAGMENTS_CUH

#include "cuda/lora/crew.cuh"

template <uint32_t PAIRS> struct alignas(4 * PAIRS) fragment {
    uint32_t pair[PAIRS];
};

// A lane's place in a product: one of eight rows, and one of four columns.
INLINE uint32_t lane_row()
{
    return lane() / 4;
}

INLINE uint32_t lane_column()
{
    return lane() % 4;
}

// Zeros where there is no line, and from `length` on.
template <uint32_t PAIRS>
INLINE fragment<PAIRS> load_fragment(const char *line, uint32_t first, uint32_t length)
{
    fragment<PAIRS> loaded = {};
    if (line && first < length)
        loaded = *reinterpret_cast<const fragment<PAIRS> *>(line + 2 * first);
    return loaded;
}

// Whether the crew's lines start and end between fragments, as the host has seen that those of x and y do.
INLINE bool has_whole_fragments(const crew &crew)
{
    return reinterpret_cast<uint64_t>(crew.a) % sizeof(fragment<4>) == 0 &&
           (reinterpret_cast<uint64_t>(crew.b) | 2 * crew.rank) % sizeof(fragment<2>) == 0;
}

#endif
