/* The names of the modules. */
#include "adapter/model.h"

#include <string.h>

static const char *const names[KV_MODULE_END] = {
    [KV_ATTN_QKV] = "attn_qkv",
    [KV_ATTN_Q] = "attn_q",
    [KV_ATTN_K] = "attn_k",
    [KV_ATTN_V] = "attn_v",
    [KV_ATTN_DENSE] = "attn_dense",
    [KV_MLP_H_TO_4H] = "mlp_h_to_4h",
    [KV_MLP_4H_TO_H] = "mlp_4h_to_h",
    [KV_MLP_GATE] = "mlp_gate",
    [KV_CROSS_ATTN_QKV] = "cross_attn_qkv",
    [KV_CROSS_ATTN_Q] = "cross_attn_q",
    [KV_CROSS_ATTN_K] = "cross_attn_k",
    [KV_CROSS_ATTN_V] = "cross_attn_v",
    [KV_CROSS_ATTN_DENSE] = "cross_attn_dense",
    [KV_MOE_H_TO_4H] = "moe_h_to_4h",
    [KV_MOE_4H_TO_H] = "moe_4h_to_h",
    [KV_MOE_GATE] = "moe_gate",
    [KV_MOE_ROUTER] = "moe_router",
    [KV_MLP_ROUTER] = "mlp_router",
    [KV_MLP_GATE_UP] = "mlp_gate_up",
    [KV_SHARED_EXPERT_H_TO_4H] = "shared_expert_h_to_4h",
    [KV_SHARED_EXPERT_4H_TO_H] = "shared_expert_4h_to_h",
    [KV_SHARED_EXPERT_GATE] = "shared_expert_gate",
    [KV_MAMBA_IN_PROJ] = "mamba_in_proj",
    [KV_MAMBA_OUT_PROJ] = "mamba_out_proj",
    [KV_MOE_LATENT_FC1] = "moe_latent_fc1",
    [KV_MOE_LATENT_FC2] = "moe_latent_fc2",
    [KV_ATTN_Q_A] = "attn_q_a",
    [KV_ATTN_Q_B] = "attn_q_b",
    [KV_ATTN_KV_A] = "attn_kv_a",
    [KV_ATTN_KV_B] = "attn_kv_b",
    [KV_MAMBA_X_PROJ] = "mamba_x_proj",
    [KV_MAMBA_DT_PROJ] = "mamba_dt_proj",
    [KV_DELTA_NET_Z] = "delta_net_z",
    [KV_DELTA_NET_B] = "delta_net_b",
    [KV_DELTA_NET_A] = "delta_net_a",
    [KV_DELTA_NET_BA] = "delta_net_ba",
};

const char *kv_module_name(kv_module module)
{
    return (unsigned)module < KV_MODULE_END ? names[module] : NULL;
}

struct kv_modules_text kv_modules_text(kv_module_set modules)
{
    struct kv_modules_text list = {""};
    for (uint32_t module = 0; module < KV_MODULE_END; module++)
        if (names[module] && modules & KV_MODULE_BIT(module))
            kv_append(list.text, sizeof list.text, "%s%s", list.text[0] ? "," : "", names[module]);
    return list;
}

static kv_status parse(const char *name, size_t length, kv_module *module)
{
    for (uint32_t known = 0; known < KV_MODULE_END; known++)
        if (names[known] && strlen(names[known]) == length && memcmp(names[known], name, length) == 0) {
            *module = (kv_module)known;
            return KV_OK;
        }
    return kv_fail(KV_INVALID, "'%.*s' is no module; the modules are %s", (int)kv_min(length, 40), name,
                   kv_modules_text(KV_ALL_MODULES).text);
}

kv_status kv_module_parse(const char *name, kv_module *module)
{
    KV_REQUIRE(name);
    KV_REQUIRE(module);
    return parse(name, strlen(name), module);
}

kv_status kv_modules_parse(const char *list, kv_module_set *modules)
{
    static const char separators[] = ", \t\r\n";
    *modules = 0;
    for (list += strspn(list, separators); *list; list += strspn(list, separators)) {
        size_t length = strcspn(list, separators);
        kv_module module;
        KV_TRY(parse(list, length, &module));
        *modules |= KV_MODULE_BIT(module);
        list += length;
    }
    return *modules ? KV_OK : kv_fail(KV_INVALID, "the list names no module");
}
