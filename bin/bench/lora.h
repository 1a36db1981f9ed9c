/* The cases of kv-bench lora. Each prints its line. */
#ifndef KV_BIN_BENCH_LORA_H
#define KV_BIN_BENCH_LORA_H

#include "bench/lora_rig.h"
#include "bench/measure.h"

#define LORA_RANK 16

typedef void lora_case(const struct bench_settings *settings, const char *name);

lora_case bench_lora_load;
lora_case bench_lora_load_f32;
lora_case bench_lora_load_evicting;
lora_case bench_lora_upload;
lora_case bench_lora_ensure;
lora_case bench_lora_apply;
lora_case bench_lora_apply_prefill;
lora_case bench_lora_churn;

/* A case takes turns with its baseline, so that a noisy machine affects both alike. */
struct turns {
    size_t count;
    double *ours;
    double *theirs;
    uint64_t wrong;
};

struct turns turns_create(const struct bench_settings *settings, size_t in_a_round);

/* Compares the medians, and frees the turns. `bytes` is 0 where none move. */
json_t *turns_line(struct turns turns, const char *name, double bytes, const char *baseline);

#endif
