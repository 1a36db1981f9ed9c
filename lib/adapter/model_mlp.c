/* The modules of a layer's MLP, or of its experts. */
#include "adapter/model_config.h"

#include <string.h>

#define WIDTH_KEYS \
    KV_KEYS("decoder_ffn_dim", "decoder_intermediate_size", "intermediate_size_mlp", \
            "dense_intermediate_size", "intermediate_size", "ffn_hidden_size", "n_inner", "d_ff", "ffn_dim")
#define ACTIVATION_KEYS \
    KV_KEYS("feed_forward_proj", "hidden_activation", "mlp_hidden_act", "decoder_hidden_act", "hidden_act", \
            "activation_function", "activation")
#define EXPERT_COUNT_KEYS KV_KEYS("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
#define EXPERT_WIDTH_KEYS KV_KEYS("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
#define SHARED_WIDTH_KEYS \
    KV_KEYS("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", \
            "shared_intermediate_size")
#define SHARED_COUNT_KEYS KV_KEYS("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")

/* DeciLM and LFM2 round their widths up to a multiple of this. */
#define BLOCK_WIDTH_UNIT 256

static bool has(const struct kv_site_reader *reader, const char *const *keys)
{
    return kv_config_find(reader->config, keys, NULL);
}

/* The selected layer's entry in a list of words, or "". */
static const char *word_of_layer(const struct kv_config *config, const char *const *keys)
{
    const char *word = json_string_value(json_array_get(kv_config_find(config, keys, NULL), config->layer));
    return word ? word : "";
}

static bool is_gated(const struct kv_site_reader *reader)
{
    if (reader->traits & (KV_GATES_MLP | KV_PLAIN_MLP))
        return reader->traits & KV_GATES_MLP;
    const char *activation = json_string_value(kv_config_find(reader->config, ACTIVATION_KEYS, NULL));
    if (!activation)
        return has(reader, KV_KEYS("intermediate_size", "moe_intermediate_size"));
    return strstr(activation, "silu") || strstr(activation, "swish") || strstr(activation, "glu") ||
           strstr(activation, "gated") ||
           (strstr(activation, "gelu") && has(reader, KV_KEYS("rms_norm_eps")));
}

/* The three modules of an MLP are numbered alike wherever it stands. */
static void add_mlp(struct kv_site_reader *reader, uint32_t first, uint32_t outer, uint32_t width,
                    uint32_t experts)
{
    bool gated = is_gated(reader);
    bool can_fuse = first == KV_MLP_H_TO_4H && gated;
    bool is_fused = can_fuse && reader->traits & KV_FUSES_GATE_UP;
    bool is_routed = first == KV_MOE_H_TO_4H;
    kv_module_part inner = {width, 0};
    kv_module_shape up = KV_WIDENING(first, outer, inner);
    kv_module_shape down = KV_NARROWING(first + KV_MLP_4H_TO_H - KV_MLP_H_TO_4H, outer, inner);
    up.experts = down.experts = experts;

    kv_add_site(reader, up, is_routed || is_fused);
    kv_add_site(reader, down, is_routed);
    up.module = first + KV_MLP_GATE - KV_MLP_H_TO_4H;
    if (gated)
        kv_add_site(reader, up, is_routed || is_fused);
    if (can_fuse)
        kv_add_site(reader, KV_WIDENING(KV_MLP_GATE_UP, outer, inner, inner), !is_fused);
}

static uint32_t rounded_width(double width, uint32_t unit)
{
    if (width > KV_MAX_FEATURES)
        return UINT32_MAX;
    return width < 1 ? 0 : (uint32_t)kv_round_up((uint64_t)width, kv_max(unit, 1));
}

static uint32_t width_of_block(struct kv_site_reader *reader, const json_t *block)
{
    struct kv_config config = {.text = block};
    struct kv_site_reader inner = {&config, .status = reader->status};
    uint32_t width = kv_read_size(&inner, KV_KEYS("intermediate_size"));
    reader->status = inner.status;
    if (kv_config_flag(&config, "no_op", false) || kv_config_flag(&config, "replace_with_linear", false))
        return 0;
    double scaled = 2 * json_number_value(json_object_get(block, "ffn_mult")) * reader->hidden / 3;
    return width ? width : rounded_width(scaled, BLOCK_WIDTH_UNIT);
}

static uint32_t adjusted_width(struct kv_site_reader *reader, uint32_t stated)
{
    const struct kv_config *config = reader->config;
    uint32_t width = kv_read_size_or(reader, KV_KEYS("block_ff_dim"), stated);
    if (!kv_config_flag(config, "block_auto_adjust_ff_dim", true))
        return width;
    width = (uint32_t)(2ULL * width / 3);
    const json_t *factor = json_object_get(config->text, "block_ffn_dim_multiplier");
    if (json_is_null(factor))
        return width;
    uint32_t unit = kv_read_size_or(reader, KV_KEYS("block_multiple_of"), BLOCK_WIDTH_UNIT);
    return rounded_width(width * (factor ? json_number_value(factor) : 1), unit);
}

static uint32_t dense_width(struct kv_site_reader *reader)
{
    const struct kv_config *config = reader->config;
    const json_t *block = json_array_get(json_object_get(config->text, "block_configs"), config->layer);
    if (json_object_get(block, "ffn"))
        return width_of_block(reader, json_object_get(block, "ffn"));

    uint32_t width = kv_read_size(reader, WIDTH_KEYS);
    if (reader->traits & KV_ADJUSTS_MLP)
        width = adjusted_width(reader, width);
    if (!width && reader->traits & KV_FOURFOLD_MLP)
        width = kv_times(reader->hidden, 4);
    if (kv_config_flag(config, "use_double_wide_mlp", false) &&
        reader->depth - config->layer <= kv_read_size(reader, KV_KEYS("num_kv_shared_layers")))
        width = kv_times(width, 2);
    return width;
}

static uint32_t shared_width(struct kv_site_reader *reader, uint32_t expert_width)
{
    /* Llama 4 always has one shared expert. */
    uint32_t count =
        kv_read_size_or(reader, SHARED_COUNT_KEYS, has(reader, KV_KEYS("intermediate_size_mlp")));
    return kv_read_size_or(reader, SHARED_WIDTH_KEYS, kv_times(count, expert_width));
}

static void add_experts(struct kv_site_reader *reader, uint32_t experts)
{
    uint32_t hidden = reader->hidden;
    uint32_t width = kv_read_size(reader, EXPERT_WIDTH_KEYS);
    uint32_t latent = kv_read_size(reader, KV_KEYS("moe_latent_size"));
    uint32_t shared = shared_width(reader, width);
    add_mlp(reader, KV_MOE_H_TO_4H, latent ? latent : hidden, width, experts);
    add_mlp(reader, KV_SHARED_EXPERT_H_TO_4H, hidden, shared, 1);
    kv_add_site(reader, KV_REPLICATED(KV_MOE_ROUTER, hidden, experts), true);
    kv_add_site(reader, KV_REPLICATED(KV_MOE_LATENT_FC1, hidden, latent), false);
    kv_add_site(reader, KV_REPLICATED(KV_MOE_LATENT_FC2, latent, hidden), false);
    if (shared && reader->traits & KV_WEIGHS_SHARED_EXPERT)
        kv_add_site(reader, KV_REPLICATED(KV_MLP_ROUTER, hidden, 1), true);
}

/* In a model that has experts, whether the selected layer is among those that do. */
static bool is_sparse(struct kv_site_reader *reader)
{
    const struct kv_config *config = reader->config;
    uint32_t layer = config->layer;
    const char *type = word_of_layer(config, KV_KEYS("mlp_layer_types"));
    if (*type)
        return strcmp(type, "dense") != 0;
    if (json_is_array(kv_config_find(config, KV_KEYS("moe_layers"), NULL)))
        return kv_config_lists(config, "moe_layers", layer);
    if (kv_config_lists(config, "mlp_only_layers", layer) ||
        layer < kv_read_size(reader,
                             KV_KEYS("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")))
        return false;

    /* As a list, moe_layer_freq has 0 for a dense layer and 1 for the others. */
    uint32_t period = kv_read_size_or(reader, KV_KEYS("moe_layer_freq", "expert_layer_period"), 1);
    uint32_t step = kv_read_size_or(
        reader, KV_KEYS("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"), 1);
    return period && layer % period == kv_read_size(reader, KV_KEYS("expert_layer_offset")) && step &&
           (layer + 1) % step == 0;
}

/* In Nemotron-H a layer is a mixer, an MLP or experts, and never two of them. Returns its letter, or 0 for
 * other models. */
static char sole_role(const struct kv_config *config)
{
    const char *letters = json_string_value(kv_config_find(config, KV_KEYS("hybrid_override_pattern"), NULL));
    if (letters && config->layer < strlen(letters))
        return letters[config->layer];
    if (!kv_config_equals(config, "model_type", "nemotron_h"))
        return 0;
    const char *type = word_of_layer(config, KV_KEYS("layer_types", "layers_block_type"));
    return strcmp(type, "mlp") == 0 ? '-' : strcmp(type, "moe") == 0 ? 'E' : 'M';
}

void kv_read_mlp_sites(struct kv_site_reader *reader)
{
    char role = sole_role(reader->config);
    if (reader->traits & KV_NO_MLP || role == 'M' || role == '*')
        return;

    uint32_t experts = kv_read_size(reader, EXPERT_COUNT_KEYS);
    bool has_experts = experts > 1 && (role ? role == 'E' : is_sparse(reader)) &&
                       kv_config_flag(reader->config, "enable_moe_block", true);
    if (has_experts)
        add_experts(reader, experts);

    /* Gemma 4 has its experts beside the MLP. */
    if (!has_experts || has(reader, KV_KEYS("enable_moe_block")))
        add_mlp(reader, KV_MLP_H_TO_4H, reader->hidden, dense_width(reader), 1);
}
