/* Only names that are listed here are placed. To guess would put a vision tower's weights in the decoder. */
#include "adapter/peft_names.h"

#include <stdlib.h>
#include <string.h>

#define PEFT_PREFIX "base_model.model."
#define ADVICE "; skip it to load the rest"

/* In each list, every word stands between spaces. */
#define TRAINING_WRAPPERS " _checkpoint_wrapped_module _fsdp_wrapped_module _orig_mod "
#define DECODER_HOLDERS \
    " backbone base_model biogpt decoder gpt_neox gpt_neox_japanese language_model llm model module " \
    "text_decoder text_model thinker transformer "
#define LAYER_LISTS " block blocks h layers "

enum block { ATTENTION = 1, CROSS = 2, MLP = 4, ROUTED = 8, SHARED = 16, MOE = 32, RECURRENT = 64 };

/* What may stand between a layer's number and a linear layer's own name. */
static const struct {
    unsigned blocks;
    const char *names;
} holders[] = {
    {ATTENTION | RECURRENT, " mixer "},
    {ATTENTION,
     " attention attn attn.attention layer.0.SelfAttention norm_attn_norm.attn self_attention self_attn "},
    {CROSS, " cross_attention cross_attn crossattention encoder_attn layer.1.EncDecAttention "},
    {MLP, "  feed_forward ffn layer.2.DenseReluDense mixer mlp "}, /* OPT's has no holder */
    {MOE, " block_sparse_moe feed_forward mixer mlp moe "},
    {ROUTED, " block_sparse_moe.experts experts feed_forward.experts mixer.experts mlp.experts moe.experts "},
    {SHARED,
     " block_sparse_moe.shared_experts feed_forward.shared_expert mixer.shared_experts mlp.shared_expert "
     "mlp.shared_experts mlp.shared_mlp shared_mlp "},
    {RECURRENT, " conv linear_attn mamba "},
};

#define ANY_ATTENTION (ATTENTION | CROSS)
#define ANY_MLP (MLP | ROUTED | SHARED)

/* The modules are those of self-attention and of a dense MLP. The others are numbered alike. */
static const struct {
    unsigned blocks;
    kv_module module;
    enum kv_linear_kind kind;
    const char *names;
} linears[] = {
    {ANY_ATTENTION, KV_ATTN_Q, KV_LINEAR_EXACT, " q q_attn q_proj wq "},
    {ANY_ATTENTION, KV_ATTN_K, KV_LINEAR_EXACT, " k k_proj wk "},
    {ANY_ATTENTION, KV_ATTN_V, KV_LINEAR_EXACT, " v v_proj wv "},
    {ANY_ATTENTION, KV_ATTN_DENSE, KV_LINEAR_EXACT, " c_proj dense o o_proj out_proj wo "},
    {ANY_ATTENTION, KV_ATTN_QKV, KV_LINEAR_EXACT, " W_pack Wqkv c_attn qkv_proj query_key_value wqkv "},
    {ATTENTION, KV_ATTN_Q_A, KV_LINEAR_EXACT, " q_a_proj "},
    {ATTENTION, KV_ATTN_Q_B, KV_LINEAR_EXACT, " q_b_proj "},
    {ATTENTION, KV_ATTN_KV_A, KV_LINEAR_EXACT, " kv_a_proj_with_mqa "},
    {ATTENTION, KV_ATTN_KV_B, KV_LINEAR_EXACT, " kv_b_proj "},
    {ANY_MLP, KV_MLP_H_TO_4H, KV_LINEAR_EXACT, " gate_proj w1 wi_0 "},
    {ANY_MLP, KV_MLP_GATE, KV_LINEAR_EXACT, " w3 wi_1 "},
    {ANY_MLP, KV_MLP_H_TO_4H, KV_LINEAR_UP, " up_proj "},
    {ANY_MLP, KV_MLP_H_TO_4H, KV_LINEAR_WIDENING, " c_fc dense_h_to_4h fc1 fc_in wi "},
    {ANY_MLP, KV_MLP_H_TO_4H, KV_LINEAR_GATE_UP, " gate_up_proj input_linear "},
    {ANY_MLP, KV_MLP_4H_TO_H, KV_LINEAR_EXACT,
     " c_proj dense_4h_to_h down_proj fc2 fc_out output_linear w2 wo "},
    {MOE, KV_MOE_ROUTER, KV_LINEAR_EXACT, " gate router "},
    {MOE, KV_MLP_ROUTER, KV_LINEAR_EXACT, " shared_expert_gate "},
    {MOE, KV_MOE_LATENT_FC1, KV_LINEAR_EXACT, " fc1_latent_proj "},
    {MOE, KV_MOE_LATENT_FC2, KV_LINEAR_EXACT, " fc2_latent_proj "},
    {RECURRENT, KV_MAMBA_IN_PROJ, KV_LINEAR_EXACT, " in_proj in_proj_qkv in_proj_qkvz "},
    {RECURRENT, KV_MAMBA_OUT_PROJ, KV_LINEAR_EXACT, " out_proj "},
    {RECURRENT, KV_MAMBA_X_PROJ, KV_LINEAR_EXACT, " x_proj "},
    {RECURRENT, KV_MAMBA_DT_PROJ, KV_LINEAR_EXACT, " dt_proj "},
    {RECURRENT, KV_DELTA_NET_Z, KV_LINEAR_EXACT, " in_proj_z "},
    {RECURRENT, KV_DELTA_NET_B, KV_LINEAR_EXACT, " in_proj_b "},
    {RECURRENT, KV_DELTA_NET_A, KV_LINEAR_EXACT, " in_proj_a "},
    {RECURRENT, KV_DELTA_NET_BA, KV_LINEAR_EXACT, " in_proj_ba "},
};

/* Names that fit no pair of the tables above, and ones that do. */
static const struct {
    const char *names;
    const char *usual;
} respellings[] = {
    {" block_sparse_moe.router.layer ffn.router.layer mlp.gate.wg router.proj ", "mlp.gate"},
    {" block_sparse_moe.input_linear ", "experts.gate_up_proj"},
    {" block_sparse_moe.output_linear ", "experts.down_proj"},
    {" mixer.out_proj ", "mamba.out_proj"},
};

static bool lists(const char *list, const char *word, size_t length)
{
    for (size_t own; *++list; list += own) {
        own = strcspn(list, " ");
        if (own == length && memcmp(list, word, length) == 0)
            return true;
    }
    return false;
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static kv_status refuse_tensor(const char *name)
{
    static const struct {
        const char *mark;
        const char *cause;
    } kinds[] = {
        {".lora_embedding_",
         "it adapts an embedding, and only the linear layers of the decoder's layers are paged"},
        {"trainable_tokens", "it replaces rows of an embedding (trainable_token_indices)"},
        {".bias", "it is a bias (the config's bias or lora_bias), and only matrices are paged"},
        {".lora_", "it belongs to an unknown variant of LoRA"},
        {".base_layer.weight",
         "it is a whole weight of the base model, which PEFT saves with an adapted or resized embedding"},
    };
    for (size_t i = 0; i < KV_COUNT(kinds); i++)
        if (strstr(name, kinds[i].mark))
            return kv_fail(KV_UNSUPPORTED, "%s" ADVICE, kinds[i].cause);
    return kv_fail(KV_UNSUPPORTED,
                   "it is not a LoRA matrix but a whole weight, as from modules_to_save" ADVICE);
}

/* A state dict that was saved without PEFT's help also has the adapter's own name, as in ".default.weight".
 */
static bool is_ending(const char *rest, bool needs_weight)
{
    size_t length = strlen(rest);
    bool has_weight = kv_ends_with(rest, ".weight");
    length -= has_weight ? strlen(".weight") : 0;
    return (has_weight || !needs_weight) &&
           (length == 0 || (*rest == '.' && !memchr(rest + 1, '.', length - 1)));
}

kv_status kv_peft_split_name(const char *name, size_t *path_length, enum kv_matrix *matrix)
{
    static const char *const marks[KV_MATRICES] = {".lora_A", ".lora_B", ".lora_magnitude_vector"};
    for (*matrix = KV_MATRIX_A; *matrix < KV_MATRICES; ++*matrix) {
        const char *mark = strstr(name, marks[*matrix]);
        if (!mark || !is_ending(mark + strlen(marks[*matrix]), *matrix != KV_MATRIX_MAGNITUDES))
            continue;
        *path_length = (size_t)(mark - name);
        return *path_length < KV_MAX_PATH_BYTES / 2 ? KV_OK : kv_fail(KV_INVALID, "its name is too long");
    }
    return refuse_tensor(name);
}

struct kv_peft_path kv_peft_path_of(const char *name, size_t path_length)
{
    struct kv_peft_path path;
    path.wrappers = 0;
    size_t used = 0;
    for (const char *word = name; word < name + path_length; word += strcspn(word, ".") + 1) {
        size_t length = strcspn(word, ".");
        if (lists(" base_layer ", word, length)) {
            path.wrappers++;
        } else if (!lists(TRAINING_WRAPPERS, word, length)) {
            memcpy(path.text + used, word, length + 1);
            used += length + 1;
        }
    }
    path.text[used ? used - 1 : 0] = '\0';

    char *prefix = strstr(path.text, PEFT_PREFIX);
    if (prefix == path.text || (prefix == path.text + strlen("module.") && starts_with(path.text, "module.")))
        memmove(path.text, prefix + strlen(PEFT_PREFIX), strlen(prefix + strlen(PEFT_PREFIX)) + 1);
    return path;
}

/* Reads "N." at *at, and moves past it. */
static bool take_number(const char **at, uint32_t *number)
{
    size_t digits = strspn(*at, "0123456789");
    if (digits == 0 || digits > 9 || (*at)[digits] != '.')
        return false;
    *number = (uint32_t)strtoul(*at, NULL, 10);
    *at += digits + 1;
    return true;
}

/* Moves *at past the layer's number. */
static kv_status find_layer(const char **at, uint32_t *layer)
{
    const char *path = *at;
    for (;;) {
        const char *word = *at;
        size_t length = strcspn(word, ".");
        if (!word[length])
            return kv_fail(KV_UNSUPPORTED,
                           "it lies outside the decoder's layers, and only those are paged" ADVICE);
        *at += length + 1;
        if (lists(LAYER_LISTS, word, length) && take_number(at, layer))
            return KV_OK;
        if (starts_with(word, "transformer.encoder.layers.")) /* so ChatGLM calls its decoder */
            *at += strlen("encoder.");
        else if (!lists(DECODER_HOLDERS, word, length))
            return kv_fail(KV_UNSUPPORTED,
                           "it is part of %.*s, and only the decoder's layers are paged; skip '*%.*s.*' to "
                           "load the rest",
                           (int)(word + length - path), path, (int)length, word);
    }
}

static unsigned blocks_of(const char *holder, size_t length)
{
    unsigned blocks = 0;
    for (size_t i = 0; i < KV_COUNT(holders); i++)
        if (lists(holders[i].names, holder, length))
            blocks |= holders[i].blocks;
    return blocks;
}

static uint32_t module_in(unsigned block, uint32_t module)
{
    if (block == CROSS)
        return module - KV_ATTN_QKV + KV_CROSS_ATTN_QKV;
    if (block == ROUTED || block == SHARED)
        return module - KV_MLP_H_TO_4H + (block == ROUTED ? KV_MOE_H_TO_4H : KV_SHARED_EXPERT_H_TO_4H);
    return module;
}

/* `rest` is HOLDER.NAME, or HOLDER.EXPERT.NAME. */
static bool find_linear(const char *rest, struct kv_peft_place *place)
{
    const char *dot = strrchr(rest, '.');
    const char *name = dot ? dot + 1 : rest;
    unsigned blocks = blocks_of(rest, dot ? (size_t)(dot - rest) : 0);
    place->expert = blocks == ROUTED ? KV_ALL_EXPERTS : 0;

    const char *before = dot ? memrchr(rest, '.', (size_t)(dot - rest)) : NULL;
    const char *number = before ? before + 1 : "";
    if (!blocks && before && take_number(&number, &place->expert))
        blocks = blocks_of(rest, (size_t)(before - rest)) & ROUTED;

    for (size_t i = 0; i < KV_COUNT(linears); i++)
        if (linears[i].blocks & blocks && lists(linears[i].names, name, strlen(name))) {
            place->module = module_in(linears[i].blocks & blocks, linears[i].module);
            place->kind = linears[i].kind;
            return true;
        }
    return false;
}

kv_status kv_peft_find_place(const char *path, struct kv_peft_place *place)
{
    KV_TRY(find_layer(&path, &place->layer));
    const char *usual = path;
    for (size_t i = 0; i < KV_COUNT(respellings); i++)
        if (lists(respellings[i].names, path, strlen(path)))
            usual = respellings[i].usual;
    if (!find_linear(usual, place))
        return kv_fail(KV_UNSUPPORTED, "%s is not among the modules that are paged" ADVICE, path);
    return KV_OK;
}
