/* The inner loops of y += B * A * x, in one table for each instruction set. Within a table, a row's result
 * depends neither on the other rows of its group nor on how the work is cut into ranges. */
#ifndef KV_KERNELS_CPU_LORA_KERNELS_H
#define KV_KERNELS_CPU_LORA_KERNELS_H

#include "cpu/attention/kernels.h"
#include "lora.h"

#define KV_LORA_GROUP_ROWS 32

/* A range starts at a multiple of these. */
#define KV_LORA_RANK_STEP 4
#define KV_LORA_OUTPUT_STEP 64

/* One head of a token. */
struct kv_lora_row {
    const char *x;
    char *y;
    uint32_t expert;
};

/* Rows that have the same weights. */
struct kv_lora_group {
    const char *a;
    const char *b;
    const struct kv_lora_row *rows;
    float *shrunk; /* A * x, with kv_shrunk_stride floats for each row */
    uint32_t count;
    uint32_t rank;
};

static inline size_t kv_shrunk_stride(uint32_t rank)
{
    return kv_round_up(rank, KV_LORA_RANK_STEP);
}

typedef void kv_lora_kernel(const struct kv_lora_job *job, const struct kv_lora_group *group,
                            struct kv_range range);

struct kv_lora_kernels {
    kv_lora_kernel *shrink; /* sets a range of the ranks in `shrunk` */
    kv_lora_kernel *expand; /* adds to a range of y's values */
};

extern const struct kv_lora_kernels kv_lora_portable;
extern const struct kv_lora_kernels kv_lora_avx2; /* these two only where HAVE_AVX2 is defined */
extern const struct kv_lora_kernels kv_lora_avx512;

/* The table for the same instruction set. */
const struct kv_lora_kernels *kv_lora_kernels_beside(const struct kv_attention_kernels *attention);

#endif
