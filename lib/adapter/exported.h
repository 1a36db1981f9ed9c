/* The safetensors file to which a paged task is written back, and from which it can be loaded again. */
#ifndef KV_ADAPTER_EXPORTED_H
#define KV_ADAPTER_EXPORTED_H

#include "adapter/adapter.h"
#include "store/safetensors.h"

/* Fills in the header. Each row's A, B and any magnitudes then lie one after another, in the model's dtype.
 * Returns the bytes of the largest row. */
uint64_t kv_exported_lay_out(struct kv_safetensors *file, const kv_lora_model *model, const char *task,
                             const char *hash, const struct kv_lora_row *rows, size_t count);

/* Whether a safetensors file that begins so is one. */
bool kv_is_exported(const char *start, size_t bytes);

#endif
