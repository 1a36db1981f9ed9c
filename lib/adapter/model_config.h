/* The shapes of a layer's modules, from a Hugging Face config. */
#ifndef KV_ADAPTER_MODEL_CONFIG_H
#define KV_ADAPTER_MODEL_CONFIG_H

#include "adapter/model_draft.h"
#include "layout/config.h"

/* What the code of a model type does, and its config does not say. */
enum kv_trait {
    KV_FUSES_QKV = 1 << 0,
    KV_INTERLEAVES_QKV = 1 << 1, /* each K/V head lies beside its queries */
    KV_GATES_QUERIES = 1 << 2,   /* q_proj also gives a gate for each head's output */
    KV_FUSES_GATE_UP = 1 << 3,
    KV_GATES_MLP = 1 << 4, /* these two overrule what the activation suggests */
    KV_PLAIN_MLP = 1 << 5,
    KV_FOURFOLD_MLP = 1 << 6, /* unless the config gives another width */
    KV_NO_MLP = 1 << 7,
    KV_WEIGHS_SHARED_EXPERT = 1 << 8,
    KV_FUSES_DELTA_NET = 1 << 9,
    KV_QUARTERS_QKV = 1 << 10, /* each quarter of the heads has its three parts together */
    KV_SPLITS_DELTA_NET = 1 << 11,
    KV_ADJUSTS_MLP = 1 << 12, /* to two thirds of the config's width */
};

unsigned kv_family_traits(const struct kv_config *config);

/* Keeps the first failure, so that a kind of layer reads as a list of its shapes. A size that the config does
 * not tell is 0, and a module with such a size is left out. */
struct kv_site_reader {
    const struct kv_config *config;
    struct kv_model_draft *draft;
    unsigned traits;
    uint32_t layer;
    uint32_t depth; /* the config's, which may differ from the layout's */
    uint32_t hidden;
    kv_status status;
};

uint32_t kv_read_size(struct kv_site_reader *reader, const char *const *keys);
uint32_t kv_read_size_or(struct kv_site_reader *reader, const char *const *keys, uint32_t fallback);
void kv_add_site(struct kv_site_reader *reader, kv_module_shape shape, bool is_rare);

static inline uint32_t kv_times(uint64_t a, uint64_t b)
{
    return (uint32_t)kv_min(kv_multiply(a, b), UINT32_MAX);
}

static inline kv_module_part kv_heads_of(uint32_t heads, uint64_t dim)
{
    return (kv_module_part){kv_times(heads, dim), heads};
}

/* The length of the divided side follows from its parts. */
#define KV_WIDENING(id, inputs, ...) \
    ((kv_module_shape){.module = (id), .in = (inputs), .split = KV_SPLIT_OUT, .parts = {__VA_ARGS__}})
#define KV_NARROWING(id, outputs, ...) \
    ((kv_module_shape){.module = (id), .out = (outputs), .split = KV_SPLIT_IN, .parts = {__VA_ARGS__}})
#define KV_REPLICATED(id, inputs, outputs) \
    ((kv_module_shape){.module = (id), .in = (inputs), .out = (outputs)})

/* Attention of every kind and recurrent mixers; and MLPs and experts. */
void kv_read_mixer_sites(struct kv_site_reader *reader);
void kv_read_mlp_sites(struct kv_site_reader *reader);

#endif
