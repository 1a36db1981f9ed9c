#include "adapter/model_config.h"

#include "layout/model.h"

uint32_t kv_read_size_or(struct kv_site_reader *reader, const char *const *keys, uint32_t fallback)
{
    /* Some configs write -1 for what they do not have. */
    if (!reader->status && json_number_value(kv_config_find(reader->config, keys, NULL)) >= 0)
        reader->status = kv_config_number(reader->config, keys, &fallback);
    return fallback;
}

uint32_t kv_read_size(struct kv_site_reader *reader, const char *const *keys)
{
    return kv_read_size_or(reader, keys, 0);
}

void kv_add_site(struct kv_site_reader *reader, kv_module_shape shape, bool is_rare)
{
    uint64_t divided = 0;
    for (size_t i = 0; i < KV_MOST_PARTS; i++)
        divided += shape.parts[i].length * kv_max(shape.groups, 1);
    if (shape.split != KV_SPLIT_NONE)
        *(shape.split == KV_SPLIT_IN ? &shape.in : &shape.out) = kv_times(divided, shape.parts[0].length > 0);
    shape.first_layer = reader->layer;
    shape.layers = 1;
    if (!reader->status && shape.in && shape.out)
        reader->status = kv_model_draft_add(reader->draft, &shape, is_rare);
}

static kv_status read_layers(struct kv_config *config, struct kv_model_draft *draft)
{
    uint64_t depth;
    KV_TRY(kv_model_read_depth(config, &depth));
    KV_TRY(kv_model_read_dtype(config, &draft->weights_dtype));
    draft->interleaves_experts = kv_config_equals(config, "model_type", "gpt_oss");

    struct kv_site_reader reader = {config, draft, kv_family_traits(config), .depth = (uint32_t)depth};
    for (; reader.layer < draft->layout->depth && !reader.status; reader.layer++) {
        /* A layout that is deeper than its model repeats the last layer. */
        kv_config_select(config, (uint32_t)kv_min(reader.layer, depth - 1));
        reader.hidden = kv_read_size(&reader, KV_HIDDEN_KEYS);
        if (!reader.hidden && !reader.status)
            return kv_fail(KV_INVALID,
                           "hidden_size is missing or 0, and every module's size follows from it");
        kv_read_mixer_sites(&reader);
        kv_read_mlp_sites(&reader);
    }
    return reader.status;
}

kv_status kv_model_draft_read_config(struct kv_model_draft *draft, const char *model)
{
    /* What the layout has settled, the config need not say. */
    kv_layout_options settled = {
        .model = model, .layers = draft->layout->depth, .dtype = draft->layout->dtype};
    struct kv_config config;
    kv_status status = kv_config_open(&settled, &config);
    if (!status) {
        status = read_layers(&config, draft);
        if (status)
            kv_error_prefix("%s", model);
    }
    kv_config_close(&config);
    return status;
}
