/* The modules that mix tokens: attention of every kind, and the projections around a recurrent state. */
#include "adapter/model_config.h"
#include "layout/mixers.h"
#include "layout/model.h"

#include <string.h>

struct attention {
    uint32_t first_module; /* the fused one; Q, K, V and the output follow it */
    uint32_t heads;
    const struct kv_layer *cache;
    uint32_t source; /* the width of what keys and values are made from */
};

static uint32_t value_dim_of(const struct kv_layer *cache)
{
    return cache->value_dim ? cache->value_dim : cache->head_dim;
}

/* Deals each part's heads into groups. If they do not come out even, no module is left. */
static kv_module_shape in_groups(kv_module_shape shape, uint32_t groups)
{
    shape.groups = groups;
    for (kv_module_part *part = shape.parts; part < shape.parts + KV_MOST_PARTS; part++) {
        if (!groups || part->heads % groups)
            return (kv_module_shape){0};
        *part = (kv_module_part){part->length / groups, part->heads / groups};
    }
    return shape;
}

static void add_attention(struct kv_site_reader *reader, struct attention attention)
{
    const struct kv_layer *cache = attention.cache;
    uint32_t first = attention.first_module;
    uint32_t hidden = reader->hidden;
    bool is_self = first == KV_ATTN_QKV;
    bool is_fused = is_self && reader->traits & KV_FUSES_QKV;
    bool is_gated =
        reader->traits & KV_GATES_QUERIES && kv_config_flag(reader->config, "attn_output_gate", true);

    kv_module_part q = kv_heads_of(attention.heads, (uint64_t)cache->head_dim * (is_gated ? 2 : 1));
    kv_module_part k = kv_heads_of(cache->kv_heads, cache->head_dim);
    kv_module_part v = kv_heads_of(cache->kv_heads, value_dim_of(cache));
    kv_add_site(reader, KV_WIDENING(first + KV_ATTN_Q, hidden, q), is_fused);
    kv_add_site(reader, KV_WIDENING(first + KV_ATTN_K, attention.source, k), is_fused);
    kv_add_site(reader, KV_WIDENING(first + KV_ATTN_V, attention.source, v), is_fused);
    kv_add_site(
        reader,
        KV_NARROWING(first + KV_ATTN_DENSE, hidden, kv_heads_of(attention.heads, value_dim_of(cache))),
        false);
    if (attention.source != hidden || !q.length)
        return;

    uint32_t groups = reader->traits & KV_INTERLEAVES_QKV ? cache->kv_heads
                      : reader->traits & KV_QUARTERS_QKV  ? 4
                                                          : 1;
    kv_add_site(reader, in_groups(KV_WIDENING(first, hidden, q, k, v), groups), !is_fused);
}

static uint32_t query_heads(struct kv_site_reader *reader, const struct kv_layer *cache)
{
    uint32_t heads = kv_read_size(reader, KV_QUERY_HEAD_KEYS);
    heads = kv_read_size_or(reader, KV_KEYS("num_attention_heads_per_layer"), heads);
    return cache->window ? kv_read_size_or(reader, KV_KEYS("swa_num_attention_heads"), heads) : heads;
}

static void add_self_attention(struct kv_site_reader *reader, const struct kv_layer *cache)
{
    add_attention(reader, (struct attention){KV_ATTN_QKV, query_heads(reader, cache), cache, reader->hidden});
}

static void add_cross_attention(struct kv_site_reader *reader, const struct kv_layer *cache)
{
    uint32_t heads =
        kv_read_size_or(reader, KV_KEYS("cross_num_attention_heads"), query_heads(reader, cache));
    uint32_t source = kv_read_size_or(reader, KV_KEYS("cross_attention_hidden_size"), reader->hidden);
    add_attention(reader, (struct attention){KV_CROSS_ATTN_QKV, heads, cache, source});
}

static void add_latent_attention(struct kv_site_reader *reader, const struct kv_layer *cache)
{
    uint32_t heads = query_heads(reader, cache);
    uint32_t query_latent = kv_read_size(reader, KV_KEYS("q_lora_rank"));
    uint32_t latent = kv_read_size(reader, KV_KEYS("kv_lora_rank"));
    uint64_t rotary = kv_read_size(reader, KV_KEYS("qk_rope_head_dim"));
    uint64_t key_dim = kv_read_size(reader, KV_KEYS("qk_nope_head_dim"));
    uint64_t value_dim = kv_read_size(reader, KV_KEYS("v_head_dim"));
    uint32_t hidden = reader->hidden;

    kv_module_part queries = kv_heads_of(heads, key_dim ? key_dim + rotary : 0);
    kv_module_part expanded = kv_heads_of(heads, key_dim && value_dim ? key_dim + value_dim : 0);
    kv_add_site(reader, KV_WIDENING(KV_ATTN_Q, query_latent ? 0 : hidden, queries), false);
    kv_add_site(reader, KV_REPLICATED(KV_ATTN_Q_A, hidden, query_latent), false);
    kv_add_site(reader, KV_WIDENING(KV_ATTN_Q_B, query_latent, queries), false);
    kv_add_site(reader, KV_REPLICATED(KV_ATTN_KV_A, hidden, kv_times(latent + rotary, latent > 0)), false);
    kv_add_site(reader, KV_WIDENING(KV_ATTN_KV_B, latent, expanded), false);
    kv_add_site(reader, KV_NARROWING(KV_ATTN_DENSE, hidden, kv_heads_of(heads, value_dim)), false);
}

/* The last layers of some models attend to the cache of an earlier one, so the layout has no sizes for them.
 */
static void add_borrowing_attention(struct kv_site_reader *reader)
{
    const struct kv_config *config = reader->config;
    if (reader->depth - config->layer > kv_read_size(reader, KV_KEYS("num_kv_shared_layers")) ||
        reader->status)
        return;
    struct kv_layer cache;
    reader->status = kv_config_layer_kind(config, UINT32_MAX, &cache);
    if (!reader->status && cache.kind == KV_LAYER_ATTENTION)
        reader->status = kv_model_read_attention(config, &cache);
    if (!reader->status && cache.kind == KV_LAYER_ATTENTION)
        add_self_attention(reader, &cache);
}

static bool keeps(const struct kv_mixer *mixer, uint32_t count, const char *last)
{
    return mixer->count == count && strcmp(mixer->states[count - 1].name, last) == 0;
}

/* The channels that pass a convolution. */
static kv_module_part channels_of(const struct kv_state_shape *state)
{
    return kv_heads_of(state->heads, state->rows);
}

/* The first Mamba makes its step sizes, through a bottleneck, and its B and C from the channels. */
static void add_selection(struct kv_site_reader *reader, kv_module_part channels, uint32_t state_dim)
{
    const char *const *keys = KV_KEYS("mamba_dt_rank", "time_step_rank");
    uint32_t bottleneck = (uint32_t)kv_divide_up(reader->hidden, 16);
    if (!json_is_string(kv_config_find(reader->config, keys, NULL))) /* "auto" */
        bottleneck = kv_read_size_or(reader, keys, bottleneck);
    uint32_t selected = kv_times(bottleneck + 2ULL * state_dim, 1);
    kv_add_site(reader, KV_NARROWING(KV_MAMBA_X_PROJ, selected, channels), false);
    kv_add_site(reader, KV_WIDENING(KV_MAMBA_DT_PROJ, bottleneck, channels), false);
}

/* Queries are as long as keys, and the output's gates as values. Each value head has two more gates. */
static void add_delta_net(struct kv_site_reader *reader, kv_module_part keys, kv_module_part values)
{
    uint32_t hidden = reader->hidden;
    kv_module_part gates = kv_heads_of(values.heads, 1);
    if (reader->traits & KV_FUSES_DELTA_NET) {
        kv_module_shape inputs = KV_WIDENING(KV_MAMBA_IN_PROJ, hidden, keys, keys, values, values);
        kv_add_site(reader, in_groups(inputs, keys.heads), false);
        kv_add_site(reader, in_groups(KV_WIDENING(KV_DELTA_NET_BA, hidden, gates, gates), keys.heads), false);
    } else if (reader->traits & KV_SPLITS_DELTA_NET) {
        kv_add_site(reader, KV_WIDENING(KV_MAMBA_IN_PROJ, hidden, keys, keys, values), false);
        kv_add_site(reader, KV_WIDENING(KV_DELTA_NET_Z, hidden, values), false);
        kv_add_site(reader, KV_WIDENING(KV_DELTA_NET_B, hidden, gates), false);
        kv_add_site(reader, KV_WIDENING(KV_DELTA_NET_A, hidden, gates), false);
    }
}

static void add_projections(struct kv_site_reader *reader, const struct kv_mixer *mixer)
{
    uint32_t hidden = reader->hidden;
    const struct kv_state_shape *states = mixer->states;
    kv_module_part x = channels_of(&states[0]);
    if (keeps(mixer, 4, "ssm")) {
        kv_module_part steps = kv_heads_of(x.heads, 1);
        kv_module_part b = channels_of(&states[1]);
        kv_add_site(reader, KV_WIDENING(KV_MAMBA_IN_PROJ, hidden, x, x, b, b, steps), false);
    } else if (keeps(mixer, 2, "ssm")) {
        kv_add_site(reader, KV_WIDENING(KV_MAMBA_IN_PROJ, hidden, x, x), false);
        add_selection(reader, x, states[1].dim);
    } else if (keeps(mixer, 1, "conv")) {
        kv_add_site(reader, KV_WIDENING(KV_MAMBA_IN_PROJ, hidden, x, x, x), false);
    } else if (keeps(mixer, 4, "recurrent")) {
        add_delta_net(reader, x, channels_of(&states[2]));
        x = channels_of(&states[2]);
    } else {
        return;
    }
    kv_add_site(reader, KV_NARROWING(KV_MAMBA_OUT_PROJ, hidden, x), false);
}

static void add_recurrence(struct kv_site_reader *reader, const struct kv_layer *layer)
{
    struct kv_mixer mixer;
    if (!reader->status)
        reader->status = kv_mixer_read(reader->config, layer, &mixer);
    if (!reader->status && mixer.count)
        add_projections(reader, &mixer);
}

void kv_read_mixer_sites(struct kv_site_reader *reader)
{
    const kv_layout *layout = reader->draft->layout;
    const struct kv_layer *layer = &layout->layers[layout->first_of[reader->layer]];
    uint32_t cross;
    if (kv_layout_find(layout, KV_CROSS(reader->layer), &cross))
        add_cross_attention(reader, &layout->layers[cross]);

    bool attends = kv_layer_is_self_attention(layer);
    if (attends && kv_read_size(reader, KV_KEYS("kv_lora_rank")))
        add_latent_attention(reader, layer);
    else if (layer->kind == KV_LAYER_ATTENTION)
        add_self_attention(reader, layer);
    else if (layer->kind == KV_LAYER_NONE)
        add_borrowing_attention(reader);

    if (layer->kind == KV_LAYER_RECURRENT || (attends && kv_config_is_hybrid(reader->config)))
        add_recurrence(reader, layer);
}
