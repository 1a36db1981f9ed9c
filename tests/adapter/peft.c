/* Where the tensors of a PEFT adapter go, and with which scale. */
#include "adapter/saved.h"

#include "cpu/kernels.h"
#include "layout/dtype.h"

#include <math.h>
#include <stdio.h>

#define TYPE(name) "'model_type': '" name "', " SIZES
#define MLA \
    TYPE("deepseek_v3") \
    ", 'kv_lora_rank': 6, 'q_lora_rank': 10, 'qk_rope_head_dim': 2, 'qk_nope_head_dim': 3, 'v_head_dim': 5"
#define T5 \
    "'model_type': 't5', 'is_encoder_decoder': true, 'num_layers': 2, 'd_model': 16, 'd_kv': 4, " \
    "'num_heads': 4, " \
    "'d_ff': 24, 'feed_forward_proj': 'gated-gelu'"
#define QWEN_MOE \
    TYPE("qwen2_moe") \
    ", 'num_experts': 3, 'moe_intermediate_size': 12, 'shared_expert_intermediate_size': 20"

static const struct {
    const char *model;
    const char *path;
    kv_module module;
} spellings[] = {
    {LLAMA, LAYER "self_attn.q_proj", KV_ATTN_Q},
    {LLAMA, LAYER "self_attn.k_proj", KV_ATTN_K},
    {LLAMA, LAYER "self_attn.v_proj", KV_ATTN_V},
    {LLAMA, LAYER "self_attn.o_proj", KV_ATTN_DENSE},
    {LLAMA, LAYER "mlp.gate_proj", KV_MLP_H_TO_4H},
    {LLAMA, LAYER "mlp.up_proj", KV_MLP_GATE},
    {LLAMA, LAYER "mlp.down_proj", KV_MLP_4H_TO_H},
    {LLAMA, "layers.1.self_attn.k_proj", KV_ATTN_K},
    {LLAMA, "base_model.model.base_model.model.model.layers.1.self_attn.k_proj", KV_ATTN_K},
    {LLAMA, "base_model.model.language_model.model.layers.1.self_attn.k_proj", KV_ATTN_K},
    {LLAMA, "base_model.model.model.language_model.layers.1.self_attn.k_proj", KV_ATTN_K},
    {LLAMA, "_orig_mod." LAYER "_checkpoint_wrapped_module.self_attn.k_proj", KV_ATTN_K},
    {LLAMA, LAYER "feed_forward.w3", KV_MLP_GATE},
    {TYPE("phi3"), LAYER "self_attn.qkv_proj", KV_ATTN_QKV},
    {TYPE("phi3"), LAYER "mlp.gate_up_proj", KV_MLP_GATE_UP},
    {TYPE("phi3"), "transformer.encoder.layers.1.mlp.dense_h_to_4h", KV_MLP_GATE_UP},
    {TYPE("gpt_neox"), "gpt_neox.layers.1.mlp.dense_h_to_4h", KV_MLP_H_TO_4H},
    {TYPE("nemotron"), LAYER "mlp.up_proj", KV_MLP_H_TO_4H},
    {TYPE("phi"), "model.decoder.layers.1.fc1", KV_MLP_H_TO_4H},
    {TYPE("phi"), "transformer.h.1.attn.c_attn", KV_ATTN_QKV},
    {TYPE("phi"), "transformer.h.1.attn.c_proj", KV_ATTN_DENSE},
    {TYPE("phi"), "transformer.h.1.mlp.c_proj", KV_MLP_4H_TO_H},
    {MLA, LAYER "self_attn.q_a_proj", KV_ATTN_Q_A},
    {MLA, LAYER "self_attn.q_b_proj", KV_ATTN_Q_B},
    {MLA, LAYER "self_attn.kv_a_proj_with_mqa", KV_ATTN_KV_A},
    {MLA, LAYER "self_attn.kv_b_proj", KV_ATTN_KV_B},
    {T5, "base_model.model.decoder.block.1.layer.0.SelfAttention.v", KV_ATTN_V},
    {T5, "base_model.model.decoder.block.1.layer.1.EncDecAttention.v", KV_CROSS_ATTN_V},
    {T5, "base_model.model.decoder.block.1.layer.2.DenseReluDense.wi_1", KV_MLP_GATE},
    {T5, "model.decoder.layers.1.encoder_attn.out_proj", KV_CROSS_ATTN_DENSE},
    {QWEN_MOE, LAYER "mlp.gate", KV_MOE_ROUTER},
    {QWEN_MOE, LAYER "router.proj", KV_MOE_ROUTER},
    {QWEN_MOE, LAYER "mlp.shared_expert_gate", KV_MLP_ROUTER},
    {QWEN_MOE, LAYER "mlp.shared_expert.up_proj", KV_SHARED_EXPERT_GATE},
    {"'model_type': 'mamba', 'num_hidden_layers': 2, 'hidden_size': 16, 'intermediate_size': 32, "
     "'state_size': 4, "
     "'conv_kernel': 4",
     "backbone.layers.1.mixer.out_proj", KV_MAMBA_OUT_PROJ},
};

static void each_spelling_finds_its_module(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT(spellings); i++) {
        use_model(spellings[i].model, NULL);
        const struct kv_site *site = kv_site_find(model_in_use(), 1, spellings[i].module);
        assert_non_null(site);
        add_pair(spellings[i].path, 2, site->in, site->out);
        save_adapter("'fan_in_fan_out': true");
        kv_adapter *adapter = open_saved();
        assert_int_equal(rows_in(adapter), 1);
        assert_pair(adapter, 1, spellings[i].module, 0, 3);
        kv_adapter_free(adapter);
    }
}

static void up_proj_never_takes_the_place_of_a_gate_that_is_not_allowed(void **state)
{
    (void)state;
    use_model(LLAMA, "mlp_h_to_4h");
    add_pair(LAYER "mlp.up_proj", 2, 16, 24);
    save_adapter("");
    assert_fails(try_open(NULL), KV_MISMATCH, "no mlp_gate in layer 1");
}

static void assert_scale(const char *fields, uint64_t rank, double scale)
{
    add_pair(LAYER "self_attn.v_proj", rank, 16, 8);
    save_adapter(fields);
    kv_adapter *adapter = open_saved();
    assert_pair(adapter, 1, KV_ATTN_V, 0, (float)scale);
    kv_adapter_free(adapter);
}

static void the_scale_follows_the_config(void **state)
{
    (void)state;
    use_model(LLAMA, NULL);
    assert_scale("'lora_alpha': 0.5", 2, 0.25);
    assert_scale("'use_rslora': true", 2, 6 / sqrt(2));
    assert_scale("'use_rslora': true, 'rank_pattern': {'v_proj': 4}, 'alpha_pattern': {'v_proj': 10}", 4, 5);
    assert_scale("'rank_pattern': null, 'alpha_pattern': null, 'use_dora': null", 2, 3);
}

static void patterns_match_as_in_peft(void **state)
{
    (void)state;
    static const struct {
        const char *pattern;
        bool matches;
    } cases[] = {
        {"v_proj", true},
        {"proj", false},
        {"self_attn", false},
        {"1.self_attn.v.proj", true},
        {"model.layers.1.self_attn.v_proj", true},
        {"base_model.model.model.layers.1.self_attn.v_proj", false},
        {"^model.layers.1.self_attn.v_proj", true},
        {"^layers.1.self_attn.v_proj", false},
        {"k_proj|v_proj", true},
        {"layers\\\\.[01]\\\\..*", true},
        {"layers\\\\.(?!1)\\\\d+\\\\..*", false},
        {"(?P<kind>[kv])_proj", true},
    };
    use_model(LLAMA, NULL);
    for (size_t i = 0; i < COUNT(cases); i++) {
        char fields[200];
        snprintf(fields, sizeof fields, "'alpha_pattern': {'%s': 2, '.*': 8}", cases[i].pattern);
        assert_scale(fields, 2, cases[i].matches ? 1 : 4);
    }
}

static void dora_keeps_its_magnitudes_unscaled(void **state)
{
    (void)state;
    use_model(LLAMA, NULL);
    add_tensor(LAYER "self_attn.k_proj.lora_A.default.weight", "F16", 2, 16, 0);
    add_tensor(LAYER "self_attn.k_proj.lora_B.default.weight", "F16", 8, 2, 0);
    add_tensor(LAYER "self_attn.k_proj.lora_magnitude_vector.default.weight", "F32", 1, 8, 0);
    save_adapter("'use_dora': true");
    kv_adapter *adapter = open_saved();
    assert_pair(adapter, 1, KV_ATTN_K, 0, 3);
    struct paged paged = paged_of(adapter, 1, KV_ATTN_K);
    assert_int_equal(paged.row.flags, KV_ROW_HAS_MAGNITUDES);
    for (unsigned i = 0; i < 8; i++)
        assert_true(paged.magnitudes[i] == value_of(2, i));
    free(paged.a);
    kv_adapter_free(adapter);
}

static bool hash_stays(const kv_adapter *before, const char *path, const char *fields)
{
    add_pair(path, 2, 16, 8);
    save_adapter(fields);
    kv_adapter *after = open_saved();
    bool stays = strcmp(kv_adapter_hash(before), kv_adapter_hash(after)) == 0;
    kv_adapter_free(after);
    return stays;
}

static void the_hash_follows_places_and_scales_and_not_names(void **state)
{
    (void)state;
    use_model(LLAMA, NULL);
    add_pair(LAYER "self_attn.k_proj", 2, 16, 8);
    save_adapter("");
    kv_adapter *adapter = open_saved();
    assert_true(hash_stays(adapter, "h.1.attention.wk", "'lora_dropout': 0.1"));
    assert_false(hash_stays(adapter, "h.0.attention.wk", ""));
    assert_false(hash_stays(adapter, "h.1.attention.wv", ""));
    assert_false(hash_stays(adapter, "h.1.attention.wk", "'use_rslora': true"));
    kv_adapter_free(adapter);
}

static void every_way_of_rescaling_gives_the_same_bits(void **state)
{
    (void)state;
    enum { MOST = 200, ROOM = 4 * MOST + 128 };
    for (unsigned number = 0; number < 1000; number++) {
        seed_case(number);
        kv_dtype from = PICK(KV_F32, KV_F16, KV_BF16);
        kv_dtype to = PICK(KV_F32, KV_F16, KV_BF16);
        size_t count = random_below(MOST);
        size_t offset = random_below(64);
        float scale = random_below(2) ? 1 : (float)random_below(1000) / 77;
        char values[ROOM];
        for (size_t i = 0; i < count; i++) {
            float value = ldexpf((float)(int32_t)random_bits(), -25 - (int)random_below(30));
            kv_cpu_portable.rescale(KV_F32, (const char *)&value, from, values + i * kv_dtype_bytes(from), 1,
                                    1, false);
        }
        char wanted[ROOM] = "";
        char found[ROOM] = "";
        kv_cpu_portable.rescale(from, values, to, wanted + offset, count, scale, false);
        kv_cpu_kernels()->rescale(from, values, to, found + offset, count, scale, random_below(2));
        kv_cpu_kernels()->fence();
        assert_memory_equal(found, wanted, ROOM);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_spelling_finds_its_module),
        cmocka_unit_test(up_proj_never_takes_the_place_of_a_gate_that_is_not_allowed),
        cmocka_unit_test(the_scale_follows_the_config),
        cmocka_unit_test(patterns_match_as_in_peft),
        cmocka_unit_test(dora_keeps_its_magnitudes_unscaled),
        cmocka_unit_test(the_hash_follows_places_and_scales_and_not_names),
        cmocka_unit_test(every_way_of_rescaling_gives_the_same_bits),
    };
    return cmocka_run_group_tests(tests, enter_folder, leave_folder);
}
