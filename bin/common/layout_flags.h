/* The LAYOUT flags of kv-layout(7). */
#ifndef KV_BIN_LAYOUT_FLAGS_H
#define KV_BIN_LAYOUT_FLAGS_H

#include "common/cli.h"

extern const struct flag layout_flags[];
extern kv_layout_options layout_options;

/* --tokens, --size and --rank-size. */
extern const struct flag capacity_flags[];
extern kv_capacity capacity;

/* What adapters may be like. The model needs --model. */
extern const struct flag lora_model_flags[];
bool lora_model_flags_given(void);
kv_lora_model *lora_model_from_flags(const kv_layout *layout);

bool layout_flags_given(void);
bool layout_flags_name_a_model(void);
bool capacity_given(void);
kv_layout *layout_from_flags(void);
kv_layout *layout_from_file(const char *path);

#endif
