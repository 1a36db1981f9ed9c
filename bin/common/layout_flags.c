#include "common/layout_flags.h"

#include <stdlib.h>
#include <string.h>

kv_layout_options layout_options = {.size = sizeof layout_options};
kv_capacity capacity = {.size = sizeof capacity};
static kv_lora_model_options lora_options = {.size = sizeof lora_options};
static const char *layout_file;

static void parse_dtype(const char *name, const char *text, void *target)
{
    if (kv_dtype_parse(text, target))
        usage_error("--%s: %s", name, kv_last_error());
}

static void parse_wide_dtype(const char *name, const char *text, void *target)
{
    kv_dtype dtype;
    parse_dtype(name, text, &dtype);
    *(uint64_t *)target = dtype;
}

static void parse_keys(const char *name, const char *text, void *target)
{
    if (strcmp(text, "rotated") != 0 && strcmp(text, "raw") != 0)
        usage_error("--%s is '%s', and must be rotated or raw", name, text);
    *(kv_keys *)target = strcmp(text, "raw") == 0 ? KV_KEYS_RAW : KV_KEYS_ROTATED;
}

#define INTO(field) &layout_options.field, 0

const struct flag layout_flags[] = {
    {"model", "X", "a config.json, its folder, or a preset", parse_text, INTO(model)},
    {"layout", "FILE", "a descriptor, whose fields the other flags override", parse_text, &layout_file, 0},
    {"layers", "N", "the number of layers", parse_positive, INTO(layers)},
    {"kv-heads", "N[,N...]", "KV heads; a list gives each layer's, 0 for none", parse_numbers,
     INTO(kv_heads)},
    {"head-dim", "N[,N...]", "values in a key", parse_numbers, INTO(head_dim)},
    {"value-dim", "N[,N...]", "values in a value, if not the same; 0 for keys only", parse_numbers,
     INTO(value_dim)},
    {"window", "N[,N...]", "tokens that a layer retains; 0 for all", parse_numbers, INTO(window)},
    {"mla", NULL, "one latent a token, replicated over TP", parse_switch, INTO(mla)},
    {"indexer-dim", "N[,N...]", "values in an MLA indexer's key", parse_numbers, INTO(indexer_dim)},
    {"indexer-quant-block", "N", "keep indexer keys in fp8, a scale for every N", parse_numbers,
     INTO(indexer_quant_block)},
    {"model-id", "TEXT", "names the weights; different ones exchange no caches", parse_text, INTO(model_id)},
    {"keys", "rotated|raw", "whether keys carry their rotary embedding", parse_keys, INTO(keys)},
    {"tp", "N", "tensor-parallel ranks (1)", parse_positive, INTO(tp)},
    {"pp", "N", "pipeline stages (1)", parse_positive, INTO(pp)},
    {"cp", "N", "context-parallel ranks (1)", parse_positive, INTO(cp)},
    {"layers-per-pp", "N,N...", "each stage's layers (even)", parse_numbers, INTO(layers_per_pp)},
    {"cp-interleave", "N", "tokens dealt to a CP rank at a time (a block)", parse_positive,
     INTO(cp_interleave)},
    {"attention-dp", NULL, "split the TP ranks into data-parallel groups", parse_switch, INTO(attention_dp)},
    {"no-attention-dp", NULL, "turn that off in a --layout file", parse_switch, INTO(attention_dp)},
    {"dp-size", "N", "the number of those groups (TP)", parse_positive, INTO(dp_size)},
    {"dp-rank", "N", "the group that holds a sequence by default (0)", parse_numbers, INTO(dp_rank)},
    {"block", "N", "tokens in a block (32)", parse_positive, INTO(tokens_per_block)},
    {"dtype", "T", "f32, f16, bf16, fp8_e4m3, fp8_e5m2 or int8 (the model's)", parse_dtype, INTO(dtype)},
    {"state-dtype", "T", "of recurrent states: f32, f16 or bf16 (as the model keeps them)", parse_wide_dtype,
     INTO(state_dtype)},
    {"order", "O", "a permutation of blkhn; trtllm, tvm, sglang, vllm, vllm-hnd", parse_text, INTO(order)},
    {"block-reuse", NULL, "share and keep the blocks of prefixes that have the same token ids", parse_switch,
     INTO(block_reuse)},
    {0},
};

const struct flag capacity_flags[] = {
    {"tokens", "N", "room for this many tokens", parse_tokens, &capacity.tokens, 0},
    {"size", "BYTES", "or for as many as fit in this much memory, such as 80GiB", parse_bytes,
     &capacity.bytes, 0},
    {"rank-size", "BYTES", "or in this much on each rank", parse_bytes, &capacity.rank_bytes, 0},
    {"sequences", "N", "at once; sizes windowed layers (any number) and recurrent state (8)", parse_tokens,
     &capacity.sequences, 0},
    {"step-tokens", "N", "with --sequences, the most tokens in one step (8192)", parse_tokens,
     &capacity.step_tokens, 0},
    {"history", "N", "tokens beyond a window, and earlier states, kept for rollback (0)", parse_number,
     &capacity.history, 0},
    {"encoder-tokens", "N", "room in cross-attention layers (as --tokens)", parse_tokens,
     &capacity.encoder_tokens, 0},
    {"host-tokens", "N", "a second tier in pinned host memory, for this many tokens", parse_tokens,
     &capacity.host_tokens, 0},
    {"host-size", "BYTES", "or of this size, over all ranks", parse_bytes, &capacity.host_bytes, 0},
    {"staging", "BYTES", "each rank's buffers for transfers (32MiB; 128MiB with a GPU)", parse_bytes,
     &capacity.staging_bytes, 0},
    {"staging-tokens", "N", "or enough for this many tokens in each direction", parse_tokens,
     &capacity.staging_tokens, 0},
    {0},
};

const struct flag lora_model_flags[] = {
    {"lora-modules", "LIST", "allow only these, such as attn_q,attn_v (all)", parse_text,
     &lora_options.modules, 0},
    {"lora-max-rank", "N", "the highest rank of an adapter (64)", parse_tokens, &lora_options.max_rank, 0},
    {"lora-optimal-rank", "N", "a page has room for an adapter of this rank (8)", parse_tokens,
     &lora_options.optimal_rank, 0},
    {"lora-dtype", "T", "of the pages: f32, f16 or bf16 (as --dtype)", parse_wide_dtype, &lora_options.dtype,
     0},
    {0},
};

bool lora_model_flags_given(void)
{
    return lora_options.modules || lora_options.max_rank || lora_options.optimal_rank || lora_options.dtype;
}

kv_lora_model *lora_model_from_flags(const kv_layout *layout)
{
    kv_lora_model *model = NULL;
    lora_options.model = layout_options.model;
    exit_on_failure(kv_lora_model_create(layout, &lora_options, &model));
    return model;
}

bool layout_flags_given(void)
{
    static const kv_layout_options untouched = {.size = sizeof untouched};
    return layout_file || memcmp(&layout_options, &untouched, sizeof untouched) != 0;
}

bool layout_flags_name_a_model(void)
{
    return layout_file || layout_options.model || layout_options.head_dim.count;
}

bool capacity_given(void)
{
    static const kv_capacity untouched = {.size = sizeof untouched};
    return memcmp(&capacity, &untouched, sizeof untouched) != 0;
}

kv_layout *layout_from_file(const char *path)
{
    kv_descriptor *descriptor = NULL;
    kv_layout *layout = NULL;
    exit_on_failure(kv_descriptor_load(path, &descriptor));
    kv_status status = kv_layout_from_descriptor(descriptor, &layout);
    kv_descriptor_free(descriptor);
    if (status) {
        complain("%s: %s", path, kv_last_error());
        exit(EXIT_USAGE);
    }
    return layout;
}

kv_layout *layout_from_flags(void)
{
    kv_layout *base = layout_file ? layout_from_file(layout_file) : NULL;
    kv_layout *layout = NULL;
    layout_options.base = base;
    kv_status status = kv_layout_create(&layout_options, &layout);
    layout_options.base = NULL;
    kv_layout_free(base);
    exit_on_failure(status);
    return layout;
}
