/* What the tests of base models share. */
#ifndef KV_TESTS_ADAPTER_BASE_MODEL_H
#define KV_TESTS_ADAPTER_BASE_MODEL_H

#include "adapter/model.h"
#include "c/support.h"

/* The layers and the split, as the options of a layout. */
#define SPLIT(...) ((kv_layout_options){.size = sizeof(kv_layout_options), __VA_ARGS__})
#define OPTIONS(...) ((kv_lora_model_options){.size = sizeof(kv_lora_model_options), __VA_ARGS__})
#define SHAPE(...) ((kv_module_shape){.size = sizeof(kv_module_shape), __VA_ARGS__})

/* The layout is of the options' model, or else has one KV head in each layer. */
kv_status try_model(kv_layout_options split, kv_lora_model_options options, kv_lora_model **model);
kv_lora_model *make_model(kv_layout_options split, kv_lora_model_options options);

/* The number at [adapter's rank index, input] of A, or [output, rank index] of B, is its index in the whole
 * matrix, experts included; B's begin at FIRST_OF_B, and the magnitudes at FIRST_MAGNITUDE. */
#define FIRST_OF_B (1 << 21)
#define FIRST_MAGNITUDE (1 << 22)

/* What a rank's f32 pages get of such an adapter for one module. To be given to free. */
float *numbered_share(const kv_lora_model *model, uint32_t rank, struct kv_lora_row row);

#endif
