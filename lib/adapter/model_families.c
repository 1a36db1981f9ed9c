/* The model types whose modules differ from Llama's in ways that their configs do not show. */
#include "adapter/model_config.h"

#include <stdio.h>
#include <string.h>

static const struct {
    unsigned traits;
    const char *types; /* each between spaces */
} families[] = {
    {KV_FUSES_QKV, " baichuan chatglm dbrx gpt2 mpt openai-gpt phi3 phi3_v phi4mm "
                   "phi4_multimodal qwen "},
    {KV_FUSES_QKV | KV_INTERLEAVES_QKV, " bloom falcon fuyu gpt_bigcode gpt_neox gpt_neox_japanese internlm2 "
                                        "persimmon RefinedWeb RefinedWebModel "},
    {KV_FUSES_QKV | KV_QUARTERS_QKV, " codegen "},
    {KV_GATES_QUERIES, " qwen3_next qwen3_5_text qwen3_5_moe_text "},
    {KV_FUSES_GATE_UP, " chatglm glm glm4 glm4v_text phi3 phi3_v phi4mm phi4_multimodal "},
    {KV_GATES_MLP, " bitnet chatglm gemma gemma2 gemma3_text gemma3n_text gemma4_text lfm2 llama mistral "
                   "mixtral qwen2 qwen2_moe qwen3 qwen3_moe "},
    {KV_PLAIN_MLP, " gpt_neox nemotron nemotron_h persimmon phi starcoder2 "},
    {KV_FOURFOLD_MLP, " bloom codegen falcon gpt2 gpt_bigcode gpt_neo gptj mpt openai-gpt RefinedWeb "
                      "RefinedWebModel "},
    {KV_NO_MLP, " falcon_mamba mamba mamba2 rwkv rwkv5 rwkv6 rwkv7 xlstm "},
    {KV_WEIGHS_SHARED_EXPERT, " qwen2_moe qwen3_next qwen3_5_moe_text "},
    {KV_FUSES_DELTA_NET, " qwen3_next "},
    {KV_SPLITS_DELTA_NET, " qwen3_5_text qwen3_5_moe_text "},
    {KV_ADJUSTS_MLP, " lfm2 "},
};

unsigned kv_family_traits(const struct kv_config *config)
{
    const char *inner = json_string_value(json_object_get(config->text, "model_type"));
    const char *outer = json_string_value(json_object_get(config->root, "model_type"));
    char type[KV_LABEL_BYTES];
    snprintf(type, sizeof type, inner ? " %.200s " : " %.200s_text ", inner ? inner : outer ? outer : "");

    unsigned traits = 0;
    for (size_t i = 0; i < KV_COUNT(families); i++)
        if (strstr(families[i].types, type))
            traits |= families[i].traits;
    return traits;
}
