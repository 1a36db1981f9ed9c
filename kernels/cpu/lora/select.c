#include "cpu/lora/kernels.h"

const struct kv_lora_kernels *kv_lora_kernels_beside(const struct kv_attention_kernels *attention)
{
#ifdef HAVE_AVX2
    if (attention == &kv_attention_avx512)
        return &kv_lora_avx512;
    if (attention == &kv_attention_avx2)
        return &kv_lora_avx2;
#endif
    (void)attention;
    return &kv_lora_portable;
}
