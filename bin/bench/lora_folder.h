/* A rig's adapter as PEFT saves it. */
#ifndef KV_BIN_BENCH_LORA_FOLDER_H
#define KV_BIN_BENCH_LORA_FOLDER_H

#include "bench/lora_rig.h"

#include <limits.h>

struct peft_folder {
    char path[PATH_MAX];
    char weights_path[PATH_MAX + 32];
    char *weights; /* what that file holds */
    size_t bytes;
};

/* Within `parent`, in bf16 or f32. */
void peft_folder_write(const struct rig *rig, uint32_t adapter, kv_dtype dtype, const char *parent,
                       struct peft_folder *folder);
void peft_folder_free(struct peft_folder *folder);

#endif
