/* Gives the tensors of one of PEFT's modules their place in an adapter. */
#ifndef KV_ADAPTER_PEFT_MODULE_H
#define KV_ADAPTER_PEFT_MODULE_H

#include "adapter/peft_config.h"
#include "store/safetensors.h"

struct kv_peft_tensor {
    const char *name;
    size_t path_length;
    enum kv_matrix matrix;
    uint32_t file; /* among the adapter's */
    struct kv_tensor stored;
    char *memory; /* its bytes, once they have been borrowed */
};

/* A and B must be there, and the magnitudes may be NULL. */
kv_status kv_peft_place_module(kv_adapter *adapter, const struct kv_peft_config *config,
                               struct kv_peft_tensor *const tensors[KV_MATRICES]);

#endif
