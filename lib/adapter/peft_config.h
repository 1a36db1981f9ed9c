/* PEFT's adapter_config.json. */
#ifndef KV_ADAPTER_PEFT_CONFIG_H
#define KV_ADAPTER_PEFT_CONFIG_H

#include "adapter/files.h"
#include "adapter/patterns.h"

struct kv_peft_config {
    json_t *root;
    uint32_t rank;
    double alpha;
    bool is_rslora;
    bool is_dora;
    struct kv_patterns *ranks;
    struct kv_patterns *alphas;
};

/* Refuses whatever is not plain LoRA or DoRA. The config is to be freed even after a failure. */
kv_status kv_peft_config_read(const struct kv_adapter_file *file, kv_adapter *adapter,
                              struct kv_peft_config *config);
void kv_peft_config_free(struct kv_peft_config *config);

/* The scale of a module whose matrices have this rank. */
kv_status kv_peft_scale(const struct kv_peft_config *config, const char *module, uint64_t rank, float *scale);

bool kv_peft_targets_parameter(const struct kv_peft_config *config, const char *name);

#define KV_PEFT_RELEASE(major, minor, patch) (((major)*1000UL + (minor)) * 1000 + (patch))

/* The one that saved the adapter; 0 if the config does not say. */
unsigned long kv_peft_release(const struct kv_peft_config *config);

#endif
