/* Adapters in files, for the tests of reading them. Each test program works in a folder of its own. */
#ifndef KV_TESTS_ADAPTER_SAVED_H
#define KV_TESTS_ADAPTER_SAVED_H

#include "adapter/adapter.h"
#include "adapter/base_model.h"

#define CONFIG "adapter_config.json"
#define WEIGHTS "adapter_model.safetensors"
#define LAYER "base_model.model.model.layers.1."

/* Two layers of width 16, whose keys and values are 8 wide and whose MLP is 24. */
#define SIZES \
    "'num_hidden_layers': 2, 'hidden_size': 16, 'intermediate_size': 24, 'num_attention_heads': 4, " \
    "'num_key_value_heads': 2"
#define LLAMA "'model_type': 'llama', " SIZES

int enter_folder(void **state);
int leave_folder(void **state);

/* In all texts here, ' stands for ". */
void save_text(const char *path, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* The model, with f32 pages, against which the functions below read. `modules` may be NULL. */
void use_model(const char *fields, const char *modules);
const kv_lora_model *model_in_use(void);

/* Exact in every dtype, and different for neighbouring tensors and indices. */
float value_of(unsigned tensor, uint64_t index);

/* Tensors are numbered in the order in which they are added. The sizes end at the first 0. */
void add_tensor(const char *name, const char *dtype, uint64_t first, uint64_t second, uint64_t third);
void add_pair(const char *path, uint64_t rank, uint64_t in, uint64_t out);

/* Writes and forgets the added tensors, with a config of rank 2 and scale 3 unless `fields` overrule that. */
void save_adapter(const char *fields);

kv_status try_open(const char *skip);
kv_adapter *open_saved(void);

struct paged {
    struct kv_lora_row row;
    const struct kv_site *site;
    float *a; /* to be given to free */
    const float *b;
    const float *magnitudes;
};

/* The adapter must have the module. */
struct paged paged_of(kv_adapter *adapter, uint32_t layer, uint32_t module);

/* The module must hold tensor `first` as A, and the next one, scaled, as B. */
void assert_pair(kv_adapter *adapter, uint32_t layer, uint32_t module, unsigned first, float scale);

size_t rows_in(const kv_adapter *adapter);

#endif
