/* What the host and the LoRA kernels agree on. One kernel shrinks rows of x to A * x, in parts of the inputs,
 * and the next adds the parts up in a fixed order and expands them into y. */
#ifndef KV_KERNELS_CUDA_LORA_LAUNCH_H
#define KV_KERNELS_CUDA_LORA_LAUNCH_H

#include "lora.h"

#define KV_CUDA_LORA_THREADS 256
#define KV_CUDA_INPUT_SPAN 1024 /* what a block takes at once */
#define KV_CUDA_OUTPUT_SPAN 512
#define KV_CUDA_RANK_STEP 16

/* Blocks are [tiles * heads, parts] to shrink, and [tiles * heads, spans of the outputs] to expand. The
 * scratch memory is [tokens, heads, parts, room]. */
struct kv_cuda_lora {
    struct kv_lora_job job;
    uint32_t parts;
    uint32_t part_inputs; /* whole spans */
    uint32_t room;        /* the highest rank, in whole steps */
};

#endif
