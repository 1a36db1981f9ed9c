/* What each rank has of a site. */
#include "adapter/model.h"

/* These work on the heads whose cache or state a rank keeps, so under attention DP only a group's ranks
 * divide them. */
static bool follows_the_cache(uint32_t module)
{
    return module <= KV_ATTN_DENSE || (module >= KV_CROSS_ATTN_QKV && module <= KV_CROSS_ATTN_DENSE) ||
           module == KV_MAMBA_IN_PROJ || module == KV_MAMBA_OUT_PROJ || module >= KV_ATTN_Q_A;
}

static uint32_t ways_of(const kv_layout *layout, uint32_t module)
{
    return follows_the_cache(module) ? layout->tp / layout->dp_size : layout->tp;
}

struct kv_range kv_lora_layers_of(const kv_lora_model *model, uint32_t rank)
{
    const kv_layout *layout = &model->layout;
    struct kv_range caches = kv_share_of(layout, rank).layers;
    if (!kv_range_length(caches))
        return (struct kv_range){0, 0};
    return (struct kv_range){layout->model_layer[caches.first], layout->model_layer[caches.end - 1] + 1U};
}

kv_status kv_site_check_division(const struct kv_site *site, const kv_layout *layout, uint32_t module)
{
    uint32_t all_ways = ways_of(layout, module);
    if (site->groups % all_ways == 0)
        return KV_OK;
    if (all_ways % site->groups)
        return kv_fail(KV_INVALID, "%u ranks cannot divide its %u groups of heads", all_ways, site->groups);

    uint32_t ways = all_ways / site->groups;
    for (const kv_module_part *part = site->parts; part < site->parts + site->part_count; part++) {
        uint32_t units = part->heads ? part->heads : part->length;

        /* Ranks that shared an input would each add its effect to the sum. */
        bool replicates = part->heads && site->split == KV_SPLIT_OUT && ways % units == 0;
        if (units % ways && !replicates)
            return kv_fail(KV_INVALID, "%u ranks cannot divide its %u %s", all_ways, units * site->groups,
                           part->heads                   ? "heads"
                           : site->split == KV_SPLIT_OUT ? "outputs"
                                                         : "inputs");
    }
    return KV_OK;
}

static struct kv_lora_side whole_side(uint32_t length)
{
    return (struct kv_lora_side){length, 1, {{0, 0, length}}};
}

/* Of the group that begins at `start`. */
static struct kv_lora_side share_of_parts(const struct kv_site *site, uint32_t start, uint32_t ways,
                                          uint32_t place)
{
    struct kv_lora_side side = {.stretch_count = site->part_count};
    for (uint32_t i = 0; i < site->part_count; i++) {
        kv_module_part part = site->parts[i];
        uint32_t shares = part.heads && part.heads < ways ? part.heads : ways;
        uint32_t count = part.length / shares;
        side.stretches[i] =
            (struct kv_lora_stretch){start + place * shares / ways * count, side.length, count};
        side.length += count;
        start += part.length;
    }
    return side;
}

static struct kv_lora_side divided_side(const struct kv_site *site, uint32_t length, uint32_t ways,
                                        uint32_t place)
{
    if (site->groups % ways == 0)
        return (struct kv_lora_side){length / ways, 1, {{length / ways * place, 0, length / ways}}};
    uint32_t sharers = ways / site->groups;
    return share_of_parts(site, place / sharers * (length / site->groups), sharers, place % sharers);
}

bool kv_site_cut(const kv_lora_model *model, uint32_t rank, uint32_t layer, uint32_t module,
                 struct kv_lora_cut *cut)
{
    const struct kv_site *site = kv_site_find(model, layer, module);
    if (!site || rank >= kv_layout_ranks(&model->layout))
        return false;
    struct kv_range layers = kv_lora_layers_of(model, rank);
    if (layer < layers.first || layer >= layers.end)
        return false;

    /* Tensor-parallel ranks are adjacent, and so are those of an attention DP group. */
    uint32_t ways = ways_of(&model->layout, module);
    cut->in =
        site->split == KV_SPLIT_IN ? divided_side(site, site->in, ways, rank % ways) : whole_side(site->in);
    cut->out = site->split == KV_SPLIT_OUT ? divided_side(site, site->out, ways, rank % ways)
                                           : whole_side(site->out);
    cut->experts = site->experts;
    return true;
}
