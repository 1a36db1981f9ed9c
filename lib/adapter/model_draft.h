/* A model in the making, from a config, a caller's shapes or a descriptor. */
#ifndef KV_ADAPTER_MODEL_DRAFT_H
#define KV_ADAPTER_MODEL_DRAFT_H

#include "adapter/model.h"

struct kv_model_draft {
    const kv_layout *layout;
    uint64_t dtype; /* these three are 0 for their defaults */
    uint64_t max_rank;
    uint64_t optimal_rank;
    kv_dtype weights_dtype; /* the base model's, if known */
    kv_module_set named;    /* 0: all are allowed */
    bool is_gated;
    bool interleaves_experts;
    struct kv_site sites[][KV_MODULE_END];
};

/* To be given to free. */
kv_status kv_model_draft_create(const kv_layout *layout, struct kv_model_draft **draft);

/* Checks a shape, and gives it to its layers. */
kv_status kv_model_draft_add(struct kv_model_draft *draft, const kv_module_shape *shape, bool is_rare);

/* Adds the shapes of a config.json, its folder or a preset. */
kv_status kv_model_draft_read_config(struct kv_model_draft *draft, const char *model);

kv_status kv_model_draft_finish(struct kv_model_draft *draft, kv_lora_model **model);

#endif
