// The LoRA kernels of libkv, compiled for the host. Each needs one line here.
#include "cuda/lora.cu"

FAKE_GPU_KERNEL(kv_shrink_f32)
FAKE_GPU_KERNEL(kv_expand_f32)
FAKE_GPU_KERNEL(kv_shrink_f16)
FAKE_GPU_KERNEL(kv_expand_f16)
FAKE_GPU_KERNEL(kv_shrink_bf16)
FAKE_GPU_KERNEL(kv_expand_bf16)
