#include "adapter/model_draft.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_MAX_RANK 64
#define DEFAULT_OPTIMAL_RANK 8
#define GATES \
    (KV_MODULE_BIT(KV_MLP_GATE) | KV_MODULE_BIT(KV_MLP_GATE_UP) | KV_MODULE_BIT(KV_MOE_GATE) | \
     KV_MODULE_BIT(KV_SHARED_EXPERT_GATE))

/* With slots of at least 16 bytes, their numbers then fit in 32 bits. */
#define MAX_PAGE_BYTES ((uint64_t)32 << 30)

kv_status kv_model_draft_create(const kv_layout *layout, struct kv_model_draft **draft)
{
    *draft = calloc(1, sizeof **draft + layout->depth * sizeof(*draft)->sites[0]);
    if (!*draft)
        return kv_fail_memory();
    (*draft)->layout = layout;
    return KV_OK;
}

static kv_status check_range(const char *name, uint64_t value, uint64_t most)
{
    if (value < 1 || value > most)
        return kv_fail(KV_INVALID, "%s is %" PRIu64 ", and must be from 1 to %" PRIu64, name, value, most);
    return KV_OK;
}

static kv_status set_parts(struct kv_site *site, const kv_module_part *parts)
{
    uint32_t side = site->split == KV_SPLIT_IN ? site->in : site->out;
    uint64_t total = 0;
    for (uint32_t i = 0; i < KV_MOST_PARTS; i++) {
        if (!parts[i].length && !parts[i].heads)
            continue;
        if (!parts[i].length || (parts[i].heads && parts[i].length % parts[i].heads))
            return kv_fail(KV_INVALID, "parts: a length of %u cannot be %u heads", parts[i].length,
                           parts[i].heads);
        site->parts[site->part_count++] = parts[i];
        total += (uint64_t)parts[i].length * site->groups;
    }
    if (total && site->split == KV_SPLIT_NONE)
        return kv_fail(KV_INVALID, "it has parts, but no split");
    if (!total && site->groups > 1)
        return kv_fail(KV_INVALID, "it has groups, but no parts");
    if (total && total != side)
        return kv_fail(KV_INVALID, "its parts add up to %" PRIu64 ", but %s is %u", total,
                       site->split == KV_SPLIT_IN ? "in" : "out", side);
    if (!total && site->split != KV_SPLIT_NONE)
        site->parts[site->part_count++] = (kv_module_part){side, 0};
    return KV_OK;
}

static kv_status make_site(const kv_module_shape *shape, struct kv_site *site)
{
    site->in = shape->in;
    site->out = shape->out;
    site->experts = shape->experts ? shape->experts : 1;
    KV_TRY(check_range("in", site->in, KV_MAX_FEATURES));
    KV_TRY(check_range("out", site->out, KV_MAX_FEATURES));
    KV_TRY(check_range("experts", site->experts, KV_MAX_EXPERTS));
    if (shape->split > KV_SPLIT_IN)
        return kv_fail(KV_INVALID, "split is %" PRIu64 ", which is no kv_tp_split", shape->split);
    site->split = (kv_tp_split)shape->split;
    KV_TRY(check_range("groups", kv_max(shape->groups, 1), KV_MAX_FEATURES));
    site->groups = (uint32_t)kv_max(shape->groups, 1);
    return set_parts(site, shape->parts);
}

kv_status kv_model_draft_add(struct kv_model_draft *draft, const kv_module_shape *shape, bool is_rare)
{
    const char *name = kv_module_name((kv_module)shape->module);
    if (!name)
        return kv_fail(KV_INVALID, "%u is the number of no module", shape->module);
    uint32_t depth = draft->layout->depth;
    uint64_t end = shape->layers ? (uint64_t)shape->first_layer + shape->layers : depth;
    if (shape->first_layer >= depth || end > depth)
        return kv_fail(KV_INVALID, "%s is given for layer %u, but the layout has %u layers", name,
                       (uint32_t)kv_max(shape->first_layer, depth), depth);

    struct kv_site site = {.is_rare = is_rare};
    KV_TRY_IN(make_site(shape, &site), "%s of layer %u", name, shape->first_layer);
    for (uint32_t layer = shape->first_layer; layer < end; layer++) {
        if (draft->sites[layer][shape->module].in)
            return kv_fail(KV_INVALID, "%s of layer %u is given twice", name, layer);
        draft->sites[layer][shape->module] = site;
    }
    return KV_OK;
}

static kv_module_set modules_in(const struct kv_model_draft *draft)
{
    kv_module_set modules = 0;
    for (uint32_t layer = 0; layer < draft->layout->depth; layer++)
        for (uint32_t module = 0; module < KV_MODULE_END; module++)
            if (draft->sites[layer][module].in)
                modules |= KV_MODULE_BIT(module);
    return modules;
}

static kv_status keep_named(struct kv_model_draft *draft)
{
    kv_module_set present = modules_in(draft);
    if (!present)
        return kv_fail(KV_INVALID, "the model has no module whose size is known");
    if (draft->named & ~present)
        return kv_fail(KV_INVALID, "modules: the model has no %s; it has %s",
                       kv_modules_text(draft->named & ~present).text, kv_modules_text(present).text);
    for (uint32_t layer = 0; draft->named && layer < draft->layout->depth; layer++)
        for (uint32_t module = 0; module < KV_MODULE_END; module++) {
            struct kv_site *site = &draft->sites[layer][module];
            site->is_rare = false;
            if (!(draft->named & KV_MODULE_BIT(module)))
                *site = (struct kv_site){0};
        }
    return KV_OK;
}

static kv_status keep_divisible(struct kv_model_draft *draft)
{
    for (uint32_t layer = 0; layer < draft->layout->depth; layer++)
        for (uint32_t module = 0; module < KV_MODULE_END; module++) {
            struct kv_site *site = &draft->sites[layer][module];
            kv_status status = site->in ? kv_site_check_division(site, draft->layout, module) : KV_OK;
            if (status && !site->is_rare)
                return kv_context(status, "change tp, or give `modules` without %s, since in layer %u",
                                  kv_module_name((kv_module)module), layer);
            if (status)
                *site = (struct kv_site){0};
        }
    return modules_in(draft) ? KV_OK
                             : kv_fail(KV_INVALID, "%u ranks can divide no module", draft->layout->tp);
}

static kv_status settle_options(struct kv_model_draft *draft)
{
    if (!draft->dtype)
        draft->dtype = !kv_dtype_is_scaled(draft->layout->dtype) ? draft->layout->dtype
                       : draft->weights_dtype                    ? draft->weights_dtype
                                                                 : KV_BF16;
    if (draft->dtype > KV_BF16)
        return kv_fail(KV_INVALID, "the dtype of adapters' pages must be f32, f16 or bf16");

    if (!draft->max_rank)
        draft->max_rank = DEFAULT_MAX_RANK;
    if (!draft->optimal_rank)
        draft->optimal_rank = kv_min(DEFAULT_OPTIMAL_RANK, draft->max_rank);
    KV_TRY(check_range("max_rank", draft->max_rank, KV_MAX_LORA_RANK));
    if (draft->optimal_rank > draft->max_rank)
        return kv_fail(KV_INVALID, "optimal_rank is %" PRIu64 ", but max_rank is only %" PRIu64,
                       draft->optimal_rank, draft->max_rank);
    return KV_OK;
}

static kv_lora_model *compact(const struct kv_model_draft *draft)
{
    kv_module_set modules = modules_in(draft);
    uint32_t depth = draft->layout->depth;
    size_t bytes =
        sizeof(kv_lora_model) + sizeof(struct kv_site) * depth * (size_t)__builtin_popcountll(modules);
    kv_lora_model *model = calloc(1, bytes);
    if (!model)
        return NULL;
    model->bytes = bytes;
    model->layout = *draft->layout;
    model->dtype = (kv_dtype)draft->dtype;
    model->max_rank = (uint32_t)draft->max_rank;
    model->optimal_rank = (uint32_t)draft->optimal_rank;
    model->is_gated = draft->is_gated;
    model->interleaves_experts = draft->interleaves_experts;

    memset(model->column_of, KV_NO_COLUMN, sizeof model->column_of);
    for (uint32_t module = 0; module < KV_MODULE_END; module++)
        if (modules & KV_MODULE_BIT(module)) {
            model->column_of[module] = (uint8_t)model->columns;
            model->module_of[model->columns++] = module;
        }
    struct kv_site *site = model->sites;
    for (uint32_t layer = 0; layer < depth; layer++)
        for (uint32_t column = 0; column < model->columns; column++)
            *site++ = draft->sites[layer][model->module_of[column]];
    return model;
}

/* The ranks of one stage have pages of one size. */
static kv_status check_pages(const kv_lora_model *model)
{
    const kv_layout *layout = &model->layout;
    for (uint32_t stage = 0; stage < layout->pp; stage++) {
        uint64_t bytes = kv_lora_paging_of(model, stage * layout->tp * layout->cp).page_bytes;
        if (bytes > MAX_PAGE_BYTES)
            return kv_fail(KV_INVALID,
                           "a page would take %s, and the limit is %s; lower max_rank or optimal_rank, or "
                           "give fewer `modules`",
                           kv_size_text(bytes).text, kv_size_text(MAX_PAGE_BYTES).text);
    }
    return KV_OK;
}

kv_status kv_model_draft_finish(struct kv_model_draft *draft, kv_lora_model **model)
{
    KV_TRY(settle_options(draft));
    draft->is_gated |= (modules_in(draft) & GATES) != 0;
    KV_TRY(keep_named(draft));
    KV_TRY(keep_divisible(draft));
    kv_lora_model *made = compact(draft);
    if (!made)
        return kv_fail_memory();
    kv_status status = check_pages(made);
    if (status)
        free(made);
    else
        *model = made;
    return status;
}
