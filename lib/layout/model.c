#include "layout/model.h"

#include "base/json_fields.h"
#include "layout/config.h"

#include <string.h>

/* The decoder's spellings come first, because an encoder-decoder config uses the plain ones for its encoder.
 */
#define LAYER_KEYS \
    KV_KEYS("num_decoder_layers", "decoder_layers", "decoder_num_hidden_layers", "num_hidden_layers", \
            "n_layer", "num_layers", "n_layers", "num_transformer_layers", "num_blocks")
#define KV_HEAD_KEYS \
    KV_KEYS("decoder_num_key_value_heads", "num_key_value_heads", "num_kv_heads", "n_head_kv", "n_kv_heads", \
            "kv_n_heads", "num_query_groups")
#define HEAD_DIM_KEYS \
    KV_KEYS("head_dim", "attention_head_dim", "d_kv", "kv_channels", "d_head", "dim_head", \
            "attention_head_size")

/* DeepSeek's indexer keeps fp8 keys, with one scale for this many values. */
#define INDEXER_QUANT_BLOCK 128

/* Where a flag will overwrite the size, any value may stand in for it. */
static kv_status require(uint32_t *size, bool flag_given, const char *key, const char *flag)
{
    if (*size == 0 && !flag_given)
        return kv_fail(KV_INVALID, "%s is missing or 0; give %s", key, flag);
    *size = (uint32_t)kv_max(*size, 1);
    return KV_OK;
}

static bool is_multi_query(const struct kv_config *config)
{
    return kv_config_equals(config, "attn_type", "multiquery_attention") ||
           (kv_config_flag(config, "multi_query", false) &&
            !kv_config_flag(config, "new_decoder_architecture", false));
}

static kv_status read_kv_heads(const struct kv_config *config, uint32_t query_heads, uint32_t *heads)
{
    *heads = query_heads;
    KV_TRY(kv_config_number(config, KV_HEAD_KEYS, heads));
    if (is_multi_query(config))
        *heads = 1;
    if (kv_config_flag(config, "multi_query_attention", false)) {
        *heads = 0;
        KV_TRY(kv_config_number(config, KV_KEYS("multi_query_group_num"), heads));
        KV_TRY(require(heads, config->options->kv_heads.count, "multi_query_group_num", "--kv-heads"));
    }

    uint32_t group = 0;
    KV_TRY(kv_config_number(config, KV_KEYS("n_heads_in_group"), &group));
    if (group)
        *heads = query_heads / group;
    return require(heads, config->options->kv_heads.count, "num_key_value_heads or num_attention_heads",
                   "--kv-heads");
}

static kv_status read_head_dim(const struct kv_config *config, uint32_t query_heads, uint32_t *dim)
{
    uint32_t hidden = 0;
    KV_TRY(kv_config_number(config, HEAD_DIM_KEYS, dim));
    if (*dim || config->options->head_dim.count)
        return require(dim, true, "head_dim", "--head-dim");

    KV_TRY(kv_config_number(config, KV_HIDDEN_KEYS, &hidden));
    if (!hidden || !query_heads)
        return kv_fail(KV_INVALID,
                       "head_dim is missing, and so is %s, from which it would follow; give --head-dim",
                       hidden ? "num_attention_heads" : "hidden_size");
    if (hidden % query_heads)
        return kv_fail(KV_INVALID,
                       "head_dim is missing, and hidden_size %u is no multiple of the %u attention "
                       "heads; give --head-dim",
                       hidden, query_heads);
    *dim = hidden / query_heads;
    return KV_OK;
}

static kv_status read_sliding_sizes(const struct kv_config *config, struct kv_layer *layer)
{
    uint32_t factor = 1;
    KV_TRY(kv_config_number(config, KV_KEYS("kv_tools_sliding_head_factor"), &factor));
    layer->kv_heads = (uint32_t)kv_min((uint64_t)layer->kv_heads * factor, UINT32_MAX);
    KV_TRY(kv_config_number(config, KV_KEYS("swa_num_key_value_heads"), &layer->kv_heads));
    KV_TRY(kv_config_number(config, KV_KEYS("swa_head_dim"), &layer->head_dim));
    return kv_config_number(config, KV_KEYS("swa_v_head_dim"), &layer->value_dim);
}

static kv_status read_global_sizes(const struct kv_config *config, struct kv_layer *layer)
{
    if (kv_json_field(config->text, "per_layer_config"))
        return KV_OK;
    if (kv_config_flag(config, "attention_k_eq_v", true))
        KV_TRY(kv_config_number(config, KV_KEYS("num_global_key_value_heads"), &layer->kv_heads));
    return kv_config_number(config, KV_KEYS("global_head_dim"), &layer->head_dim);
}

kv_status kv_model_read_attention(const struct kv_config *config, struct kv_layer *layer)
{
    uint32_t query_heads = 0;
    KV_TRY(kv_config_number(config, KV_QUERY_HEAD_KEYS, &query_heads));
    KV_TRY(read_kv_heads(config, query_heads, &layer->kv_heads));
    KV_TRY(read_head_dim(config, query_heads, &layer->head_dim));
    KV_TRY(kv_config_number(config, KV_KEYS("v_head_dim"), &layer->value_dim));
    KV_TRY(layer->window ? read_sliding_sizes(config, layer) : read_global_sizes(config, layer));
    if (!layer->value_dim)
        layer->value_dim = layer->head_dim;
    return KV_OK;
}

static kv_status read_mla(const struct kv_config *config, uint32_t latent, struct kv_layer *layer)
{
    uint32_t rotary = UINT32_MAX;
    KV_TRY(kv_config_number(config, KV_KEYS("qk_rope_head_dim"), &rotary));
    if (rotary == UINT32_MAX && !config->options->head_dim.count)
        return kv_fail(KV_INVALID,
                       "qk_rope_head_dim is missing; give --head-dim with it and kv_lora_rank added up");
    layer->kind = KV_LAYER_MLA;
    layer->kv_heads = 1;
    layer->head_dim = (uint32_t)kv_min((uint64_t)latent + rotary, UINT32_MAX);

    const json_t *indexers = kv_config_find(config, KV_KEYS("indexer_types"), NULL);
    const char *indexer = json_string_value(json_array_get(indexers, config->layer));
    if (layer->window || (indexer && strcmp(indexer, "shared") == 0))
        return KV_OK;
    KV_TRY(kv_config_number(config, KV_KEYS("index_head_dim"), &layer->indexer_dim));
    layer->indexer_quant_block = layer->indexer_dim && layer->indexer_dim % INDEXER_QUANT_BLOCK == 0
                                     ? INDEXER_QUANT_BLOCK
                                     : layer->indexer_dim;
    return KV_OK;
}

static kv_status read_layer(const struct kv_config *config, uint32_t layer_count, struct kv_layer *layer)
{
    uint32_t latent = 0;
    KV_TRY(kv_config_layer_kind(config, layer_count, layer));
    if (!kv_layer_has_cache(layer))
        return KV_OK;
    KV_TRY(kv_config_number(config, KV_KEYS("kv_lora_rank"), &latent));
    return latent ? read_mla(config, latent, layer) : kv_model_read_attention(config, layer);
}

static uint32_t flag_or(kv_numbers flag, uint32_t layer, uint32_t size)
{
    size_t index = flag.count > 1 ? layer : 0;
    return flag.values && index < flag.count && flag.values[index] ? flag.values[index] : size;
}

/* The flags will overwrite the layer's own sizes, which may be mere stand-ins; what follows from those sizes
 * needs the final ones now. */
static struct kv_layer with_flags(const struct kv_config *config, struct kv_layer layer)
{
    const kv_layout_options *options = config->options;
    bool alike = layer.value_dim == layer.head_dim;
    layer.kv_heads = flag_or(options->kv_heads, config->layer, layer.kv_heads);
    layer.head_dim = flag_or(options->head_dim, config->layer, layer.head_dim);
    layer.value_dim = flag_or(options->value_dim, config->layer, alike ? layer.head_dim : layer.value_dim);
    return layer;
}

/* The decoder's part of a composite config need not say that there is an encoder. */
static bool attends_to_encoder(const struct kv_config *config)
{
    if (kv_config_flag(config, "kv_tools_encoder_as_prefix", false))
        return false;
    return json_is_true(json_object_get(config->root, "is_encoder_decoder")) ||
           kv_config_flag(config, "is_encoder_decoder", false) ||
           kv_config_flag(config, "add_cross_attention", false);
}

static kv_status append_cross(const struct kv_config *config, enum kv_layer_kind kind, kv_layout *layout)
{
    if (kind != KV_LAYER_CROSS_ATTENTION && !(kind == KV_LAYER_ATTENTION && attends_to_encoder(config)))
        return KV_OK;
    struct kv_layer cross = {.kind = KV_LAYER_CROSS};
    KV_TRY(kv_model_read_attention(config, &cross));
    cross = with_flags(config, cross);
    KV_TRY(kv_config_number(config, KV_KEYS("cross_num_key_value_heads"), &cross.kv_heads));
    KV_TRY(kv_config_number(config, KV_KEYS("cross_head_dim"), &cross.head_dim));
    KV_TRY(kv_config_number(config, KV_KEYS("cross_head_dim"), &cross.value_dim));
    return kv_layout_append(layout, &cross);
}

kv_status kv_model_read_depth(const struct kv_config *config, uint64_t *depth)
{
    uint32_t count = (uint32_t)kv_min(kv_config_listed_layers(config), UINT32_MAX);
    uint32_t attentions = 1;
    KV_TRY(kv_config_number(config, LAYER_KEYS, &count));
    if (!kv_json_field(config->text, "num_hidden_layers"))
        KV_TRY(kv_config_number(config, KV_KEYS("kv_tools_attentions_per_layer"), &attentions));
    *depth = count ? (uint64_t)count * attentions : config->options->layers;
    if (!count && !*depth)
        return require(&count, false, "num_hidden_layers", "--layers");
    return kv_layout_check_depth(*depth);
}

kv_status kv_model_read_dtype(const struct kv_config *config, kv_dtype *dtype)
{
    const char *name = "auto";
    KV_TRY(kv_json_string(config->root, "torch_dtype", &name));
    KV_TRY(kv_json_string(config->root, "dtype", &name));
    KV_TRY(kv_json_string(config->text, "torch_dtype", &name));
    KV_TRY(kv_json_string(config->text, "dtype", &name));
    if (!kv_config_parse_dtype(name, dtype) && !config->options->dtype)
        return kv_fail(KV_INVALID,
                       "the model's dtype '%.40s' does not say what its cache holds; give --dtype", name);
    return KV_OK;
}

/* The dtype comes first, because states default to the model's, whatever that of the cache. */
static kv_status read_model(struct kv_config *config, kv_layout *layout)
{
    uint64_t depth = 0;
    KV_TRY(kv_model_read_depth(config, &depth));
    KV_TRY(kv_model_read_dtype(config, &layout->dtype));
    kv_layout_truncate(layout, 0);
    for (uint32_t index = 0; index < depth; index++) {
        struct kv_layer layer;
        kv_config_select(config, index);
        KV_TRY(read_layer(config, (uint32_t)depth, &layer));
        KV_TRY(kv_layout_append(layout, &layer));
        KV_TRY(append_cross(config, layer.kind, layout));
        layer = with_flags(config, layer);
        KV_TRY(kv_config_append_states(config, &layer, layout));
    }
    return KV_OK;
}

kv_status kv_model_read(const kv_layout_options *options, kv_layout *layout)
{
    struct kv_config config;
    kv_status status = kv_config_open(options, &config);
    if (!status) {
        status = read_model(&config, layout);
        if (status)
            kv_error_prefix("%s", options->model);
    }
    kv_config_close(&config);
    return status;
}
