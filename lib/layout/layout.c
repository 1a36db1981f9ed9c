#include "layout/layout.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static bool are_alike(const struct kv_layer *a, const struct kv_layer *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

static struct kv_row data_row(const struct kv_layer *layer, kv_dtype dtype, kv_role role)
{
    if (role == KV_INDEXER)
        return (struct kv_row){layer->indexer_quant_block ? KV_FP8_E4M3 : dtype, layer->indexer_dim};
    return (struct kv_row){dtype, role == KV_KEY ? layer->head_dim : layer->value_dim};
}

struct kv_row kv_layer_row(const struct kv_layer *layer, kv_dtype dtype, kv_role role)
{
    if (layer->kind == KV_LAYER_STATE)
        dtype = layer->dtype;
    if (role < KV_DATA_ROLES)
        return data_row(layer, dtype, role);
    if (role == KV_INDEXER_SCALE && layer->indexer_quant_block)
        return (struct kv_row){KV_F32, layer->indexer_dim / layer->indexer_quant_block};

    struct kv_row data = data_row(layer, dtype, role - KV_DATA_ROLES);
    return (struct kv_row){KV_F32, data.dim && kv_dtype_is_scaled(dtype) ? 1 : 0};
}

uint32_t kv_layer_row_bytes(const struct kv_layer *layer, kv_dtype dtype, unsigned roles)
{
    uint32_t bytes = 0;
    for (kv_role role = 0; role < KV_ROLES; role++)
        if (roles & 1U << role)
            bytes += kv_row_bytes(kv_layer_row(layer, dtype, role));
    return bytes;
}

uint64_t kv_layout_token_bytes(const kv_layout *layout, unsigned roles)
{
    uint64_t bytes = 0;
    for (const struct kv_layer *layer = layout->layers; layer < layout->layers + layout->layer_count; layer++)
        if (kv_layer_is_self_attention(layer))
            bytes += (uint64_t)layer->kv_heads * kv_layer_row_bytes(layer, layout->dtype, roles);
    return bytes;
}

uint64_t kv_layout_extra_bytes(const kv_layout *layout, enum kv_layer_kind kind)
{
    uint64_t bytes = 0;
    for (const struct kv_layer *layer = layout->layers; layer < layout->layers + layout->layer_count; layer++)
        if (layer->kind == kind)
            bytes += kv_max(layer->rows, 1) * layer->kv_heads *
                     kv_layer_row_bytes(layer, layout->dtype, KV_VALUE_ROLES);
    return bytes;
}

bool kv_layout_has(const kv_layout *layout, enum kv_layer_kind kind)
{
    for (uint32_t group = 0; group < layout->group_count; group++)
        if (kv_group_layer(layout, group)->kind == kind)
            return true;
    return false;
}

uint64_t kv_layout_bytes_per_token(const kv_layout *layout)
{
    return kv_layout_token_bytes(layout, KV_VALUE_ROLES);
}

uint32_t kv_layout_ranks(const kv_layout *layout)
{
    return layout->tp * layout->pp * layout->cp;
}

uint32_t kv_layout_layers(const kv_layout *layout)
{
    return layout->depth;
}

kv_status kv_layout_draft(kv_layout **layout)
{
    kv_layout *draft = calloc(1, sizeof *draft);
    if (!draft)
        return kv_fail_memory();
    draft->dtype = KV_BF16;
    draft->tokens_per_block = 32;
    draft->tp = draft->pp = draft->cp = draft->dp_size = 1;
    kv_copy_text(draft->order, sizeof draft->order, "blkhn");
    *layout = draft;
    return KV_OK;
}

void kv_layout_free(kv_layout *layout)
{
    free(layout);
}

kv_status kv_layout_set_order(kv_layout *layout, const char *order)
{
    static const char *const aliases[][2] = {
        {"trtllm", "blkhn"}, {"tvm", "lbkhn"}, {"sglang", "lkbnh"}, {"vllm", "lbnhk"}, {"vllm-hnd", "lbhnk"},
    };
    for (size_t i = 0; i < KV_COUNT(aliases); i++)
        if (strcmp(order, aliases[i][0]) == 0)
            order = aliases[i][1];

    if (strlen(order) != KV_ORDER_AXES || strspn("blkhn", order) != KV_ORDER_AXES)
        return kv_fail(KV_INVALID,
                       "order '%.40s' is neither a permutation of blkhn nor one of trtllm, tvm, "
                       "sglang, vllm and vllm-hnd",
                       order);
    kv_copy_text(layout->order, sizeof layout->order, order);
    return KV_OK;
}

static kv_status check_range(const char *name, uint64_t value, uint64_t least, uint64_t most)
{
    if (value >= least && value <= most)
        return KV_OK;
    return kv_fail(KV_INVALID, "%s is %" PRIu64 ", and must be from %" PRIu64 " to %" PRIu64, name, value,
                   least, most);
}

kv_status kv_layout_check_depth(uint64_t depth)
{
    return check_range("the number of layers", depth, 1, KV_MAX_LAYERS);
}

kv_status kv_layout_split_evenly(kv_layout *layout)
{
    if (layout->pp == 0 || layout->pp > layout->depth)
        return kv_fail(KV_INVALID, "pp is %u, and must be from 1 to the model's %u layers", layout->pp,
                       layout->depth);
    for (uint32_t stage = 0; stage < layout->pp; stage++)
        layout->layers_per_pp[stage] = layout->depth / layout->pp + (stage < layout->depth % layout->pp);
    return KV_OK;
}

static kv_status check_stages(const kv_layout *layout)
{
    uint64_t sum = 0;
    for (uint32_t stage = 0; stage < layout->pp; stage++)
        sum += layout->layers_per_pp[stage];
    if (sum != layout->depth)
        return kv_fail(KV_INVALID, "layers_per_pp adds up to %" PRIu64 ", but the model has %u layers", sum,
                       layout->depth);
    return KV_OK;
}

static kv_status check_attention_dp(const kv_layout *layout)
{
    KV_TRY(check_range("dp_size", layout->dp_size, 1, KV_MAX_RANKS));
    KV_TRY(check_range("dp_rank", layout->dp_rank, 0, layout->dp_size - 1));
    if (layout->attention_dp && layout->tp % layout->dp_size)
        return kv_fail(KV_INVALID, "dp_size %u does not divide tp %u", layout->dp_size, layout->tp);
    return KV_OK;
}

static kv_status check_split(const kv_layout *layout)
{
    KV_TRY(check_range("tp", layout->tp, 1, KV_MAX_RANKS));
    KV_TRY(check_range("pp", layout->pp, 1, KV_MAX_LAYERS));
    KV_TRY(check_range("cp", layout->cp, 1, KV_MAX_RANKS));
    KV_TRY(check_range("tp * pp * cp", (uint64_t)layout->tp * layout->pp * layout->cp, 1, KV_MAX_RANKS));
    KV_TRY(check_range("cp_interleave", layout->cp_interleave, 0, KV_MAX_BLOCK));
    KV_TRY(check_stages(layout));
    return check_attention_dp(layout);
}

static kv_status check_indexer(const struct kv_layer *layer)
{
    KV_TRY(check_range("indexer_dim", layer->indexer_dim, 0, KV_MAX_DIM));
    if (layer->indexer_dim && layer->kind != KV_LAYER_MLA)
        return kv_fail(KV_INVALID, "indexer_dim is %u, but only MLA layers have an indexer",
                       layer->indexer_dim);
    uint32_t block = layer->indexer_quant_block;
    if (block && (block > layer->indexer_dim || layer->indexer_dim % block))
        return kv_fail(KV_INVALID, "indexer_quant_block %u does not divide indexer_dim %u", block,
                       layer->indexer_dim);
    return KV_OK;
}

static kv_status check_state(const struct kv_layer *layer)
{
    if (layer->dtype < KV_F32 || layer->dtype > KV_BF16)
        return kv_fail(KV_INVALID, "its dtype must be f32, f16 or bf16");
    return check_range("rows", layer->rows, 1, KV_MAX_BLOCK);
}

static kv_status check_layer(const struct kv_layer *layer, uint32_t head_split)
{
    KV_TRY(check_range("kv_heads", layer->kv_heads, 1, KV_MAX_HEADS));
    KV_TRY(check_range("head_dim", layer->head_dim, 1, KV_MAX_DIM));
    KV_TRY(check_range("value_dim", layer->value_dim, 0, KV_MAX_DIM));
    if (layer->kind == KV_LAYER_MLA && (layer->kv_heads != 1 || layer->value_dim))
        return kv_fail(KV_INVALID, "kv_heads is %u and value_dim %u, but MLA keeps one latent and no values",
                       layer->kv_heads, layer->value_dim);
    if (layer->kind == KV_LAYER_STATE)
        KV_TRY(check_state(layer));
    if (layer->kv_heads % head_split && head_split % layer->kv_heads)
        return kv_fail(KV_INVALID,
                       "%u %sheads cannot be split over %u tensor-parallel ranks: one number "
                       "must divide the other",
                       layer->kv_heads, layer->kind == KV_LAYER_STATE ? "" : "KV ", head_split);
    return check_indexer(layer);
}

static kv_status join_group(kv_layout *layout, uint32_t index)
{
    uint32_t group = 0;
    while (group < layout->group_count &&
           !are_alike(&layout->layers[index], &layout->layers[layout->group_example[group]]))
        group++;
    if (group == KV_MAX_GROUPS)
        return kv_fail(KV_INVALID, "the model has more than %d different kinds of layers", KV_MAX_GROUPS);
    if (group == layout->group_count)
        layout->group_example[layout->group_count++] = index;
    layout->group_of[index] = (uint8_t)group;
    return KV_OK;
}

kv_status kv_layout_finish(kv_layout *layout)
{
    KV_TRY(check_range("dtype", layout->dtype, KV_F32, KV_LAST_DTYPE));
    KV_TRY(check_range("keys", layout->keys, KV_KEYS_UNKNOWN, KV_KEYS_RAW));
    KV_TRY(check_range("tokens_per_block", layout->tokens_per_block, 1, KV_MAX_BLOCK));
    KV_TRY(check_split(layout));

    /* TensorRT-LLM fills these in even where attention DP is off, and then ignores them. */
    if (!layout->attention_dp) {
        layout->dp_size = 1;
        layout->dp_rank = 0;
    }
    if (layout->cp_interleave == layout->tokens_per_block)
        layout->cp_interleave = 0;

    layout->group_count = 0;
    for (uint32_t index = 0; index < layout->layer_count; index++) {
        struct kv_layer *layer = &layout->layers[index];
        if (!kv_layer_has_cache(layer)) {
            *layer = (struct kv_layer){.kind = layer->kind};
            continue;
        }
        KV_TRY_IN(check_layer(layer, layout->tp / layout->dp_size), "%s", kv_layer_text(layout, index).text);
        KV_TRY(join_group(layout, index));
    }

    /* Where the dtype applies to nothing, it must not make layouts or digests differ; nor must the order of
     * the states. */
    bool has_tokens = kv_layout_token_bytes(layout, KV_ALL_ROLES) || kv_layout_has(layout, KV_LAYER_CROSS);
    for (uint32_t group = 0; group < layout->group_count && !has_tokens; group++)
        if (group == 0 || kv_group_layer(layout, group)->dtype < layout->dtype)
            layout->dtype = kv_group_layer(layout, group)->dtype;
    return KV_OK;
}

kv_status kv_numbers_one(kv_numbers numbers, const char *name, uint32_t *value)
{
    if (numbers.count > 1 || (numbers.count && !numbers.values))
        return kv_fail(KV_INVALID, "%s takes one value", name);
    if (numbers.count)
        *value = numbers.values[0];
    return KV_OK;
}
