/* A base model from a config, from shapes and from a descriptor, and what is refused of each. */
#include "adapter/base_model.h"
#include "base/json_fields.h"
#include "c/served.h"
#include "layout/descriptor.h"

#include <stdio.h>

#define SMALL "'num_hidden_layers': 2, 'hidden_size': 64, 'num_attention_heads': 8"

/* Sizes that transformers gives these models' linear layers. `source` is a preset, or the inside of a config.
 */
static const struct {
    const char *source;
    uint32_t layer;
    const char *modules; /* a rare one has a star */
} known[] = {
    {"llama-3.1-8b", 31,
     "attn_qkv* 4096>6144, attn_q 4096>4096, attn_k 4096>1024, attn_v 4096>1024, attn_dense 4096>4096, "
     "mlp_h_to_4h 4096>14336, mlp_4h_to_h 14336>4096, mlp_gate 4096>14336, mlp_gate_up* 4096>28672"},
    {"gemma-3-1b", 0,
     "attn_qkv* 1152>1536, attn_q 1152>1024, attn_k 1152>256, attn_v 1152>256, attn_dense 1024>1152, "
     "mlp_h_to_4h 1152>6912, mlp_4h_to_h 6912>1152, mlp_gate 1152>6912, mlp_gate_up* 1152>13824"},
    {"mixtral-8x7b", 0,
     "attn_qkv* 4096>6144, attn_q 4096>4096, attn_k 4096>1024, attn_v 4096>1024, attn_dense 4096>4096, "
     "moe_h_to_4h* 4096>14336 x8, moe_4h_to_h* 14336>4096 x8, moe_gate* 4096>14336 x8, moe_router* 4096>8"},
    {"deepseek-v3", 2,
     "attn_dense 16384>7168, mlp_h_to_4h 7168>18432, mlp_4h_to_h 18432>7168, mlp_gate 7168>18432, "
     "mlp_gate_up* 7168>36864, attn_q_a 7168>1536, attn_q_b 1536>24576, attn_kv_a 7168>576, attn_kv_b "
     "512>32768"},
    {"deepseek-v3", 3,
     "attn_dense 16384>7168, moe_h_to_4h* 7168>2048 x256, moe_4h_to_h* 2048>7168 x256, moe_gate* 7168>2048 "
     "x256, moe_router* 7168>256, shared_expert_h_to_4h 7168>2048, shared_expert_4h_to_h 2048>7168, "
     "shared_expert_gate 7168>2048, attn_q_a 7168>1536, attn_q_b 1536>24576, attn_kv_a 7168>576, attn_kv_b "
     "512>32768"},
    {"qwen3-next-80b-a3b", 0,
     "moe_h_to_4h* 2048>512 x512, moe_4h_to_h* 512>2048 x512, moe_gate* 2048>512 x512, moe_router* 2048>512, "
     "mlp_router* 2048>1, shared_expert_h_to_4h 2048>512, shared_expert_4h_to_h 512>2048, shared_expert_gate "
     "2048>512, mamba_in_proj 2048>12288 in 16, mamba_out_proj 4096>2048, delta_net_ba 2048>64 in 16"},
    {"qwen3-next-80b-a3b", 3,
     "attn_qkv* 2048>9216, attn_q 2048>8192, attn_k 2048>512, attn_v 2048>512, attn_dense 4096>2048, "
     "moe_h_to_4h* 2048>512 x512, moe_4h_to_h* 512>2048 x512, moe_gate* 2048>512 x512, moe_router* 2048>512, "
     "mlp_router* 2048>1, shared_expert_h_to_4h 2048>512, shared_expert_4h_to_h 512>2048, shared_expert_gate "
     "2048>512"},
    {"nemotron-h-56b", 0, "mamba_in_proj 8192>37120, mamba_out_proj 16384>8192"},
    {"nemotron-h-56b", 1, "mlp_h_to_4h 8192>32768, mlp_4h_to_h 32768>8192"},
    {"mamba-340m", 0,
     "mamba_in_proj 1024>4096, mamba_out_proj 2048>1024, mamba_x_proj 2048>160, mamba_dt_proj 128>2048"},
    {SMALL ", 'model_type': 'qwen3_5_text', 'intermediate_size': 96, 'layer_types': ['linear_attention', "
           "'full_attention'], 'linear_num_key_heads': 2, 'linear_key_head_dim': 8, "
           "'linear_num_value_heads': 4, 'linear_value_head_dim': 12, 'linear_conv_kernel_dim': 4",
     0,
     "mlp_h_to_4h 64>96, mlp_4h_to_h 96>64, mlp_gate 64>96, mlp_gate_up* 64>192, mamba_in_proj 64>80, "
     "mamba_out_proj 48>64, delta_net_z 64>48, delta_net_b 64>4, delta_net_a 64>4"},
    {SMALL ", 'model_type': 'lfm2', 'block_ff_dim': 1000, 'intermediate_size': 1, 'layer_types': ['conv', "
           "'full_attention'], 'conv_L_cache': 3",
     0,
     "mlp_h_to_4h 64>768, mlp_4h_to_h 768>64, mlp_gate 64>768, mlp_gate_up* 64>1536, mamba_in_proj 64>192, "
     "mamba_out_proj 64>64"},
    {SMALL ", 'model_type': 'llama', 'intermediate_size': 96, 'hidden_act': 'relu'", 0,
     "attn_qkv* 64>192, attn_q 64>64, attn_k 64>64, attn_v 64>64, attn_dense 64>64, mlp_h_to_4h 64>96, "
     "mlp_4h_to_h 96>64, mlp_gate 64>96, mlp_gate_up* 64>192"},
    {"t5-small", 5,
     "attn_qkv* 512>1536, attn_q 512>512, attn_k 512>512, attn_v 512>512, attn_dense 512>512, mlp_h_to_4h "
     "512>2048, mlp_4h_to_h 2048>512, cross_attn_qkv* 512>1536, cross_attn_q 512>512, cross_attn_k 512>512, "
     "cross_attn_v 512>512, cross_attn_dense 512>512"},
    {SMALL ", 'model_type': 'phi3', 'intermediate_size': 96, 'num_key_value_heads': 2", 0,
     "attn_qkv 64>96, attn_q* 64>64, attn_k* 64>16, attn_v* 64>16, attn_dense 64>64, mlp_h_to_4h* 64>96, "
     "mlp_4h_to_h 96>64, mlp_gate* 64>96, mlp_gate_up 64>192"},
    {SMALL ", 'model_type': 'gpt2', 'activation_function': 'gelu_new'", 0,
     "attn_qkv 64>192, attn_q* 64>64, attn_k* 64>64, attn_v* 64>64, attn_dense 64>64, mlp_h_to_4h 64>256, "
     "mlp_4h_to_h 256>64"},
    {SMALL ", 'model_type': 'falcon', 'new_decoder_architecture': true, 'num_kv_heads': 2", 0,
     "attn_qkv 64>96 in 2, attn_q* 64>64, attn_k* 64>16, attn_v* 64>16, attn_dense 64>64, mlp_h_to_4h "
     "64>256, mlp_4h_to_h 256>64"},
};

static const char *config_file(const char *source)
{
    if (!strchr(source, ':'))
        return source;
    FILE *file = fopen("config.json", "we");
    assert_non_null(file);
    fputc('{', file);
    for (const char *letter = source; *letter; letter++)
        fputc(*letter == '\'' ? '"' : *letter, file);
    fputc('}', file);
    assert_int_equal(fclose(file), 0);
    return "config.json";
}

static void check_layer(const kv_lora_model *model, uint32_t layer, const char *expected)
{
    char text[1024] = "";
    for (uint32_t module = 0; module < KV_MODULE_END; module++) {
        const struct kv_site *site = kv_site_find(model, layer, module);
        if (!site)
            continue;
        kv_append(text, sizeof text, "%s%s%s %u>%u", *text ? ", " : "", kv_module_name(module),
                  site->is_rare ? "*" : "", site->in, site->out);
        if (site->experts > 1)
            kv_append(text, sizeof text, " x%u", site->experts);
        if (site->groups > 1)
            kv_append(text, sizeof text, " in %u", site->groups);
    }
    assert_string_equal(text, expected);
}

static void configs_give_the_sizes_of_their_modules(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT(known); i++) {
        kv_lora_model *model = make_model(SPLIT(), OPTIONS(.model = config_file(known[i].source)));
        check_layer(model, known[i].layer, known[i].modules);
        kv_lora_model_free(model);
    }
}

static void a_descriptor_gives_the_same_model_back(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT(known); i++) {
        kv_lora_model *model =
            make_model(SPLIT(.tp = 2, .pp = 2), OPTIONS(.model = config_file(known[i].source),
                                                        .dtype = KV_F16, .max_rank = 32, .optimal_rank = 2));
        kv_descriptor *descriptor;
        kv_lora_model *again;
        assert_ok(kv_layout_describe(&model->layout, NULL, &descriptor));
        assert_fails(kv_lora_model_from_descriptor(descriptor, &again), KV_DISABLED, "adapter cache");
        json_object_set_new(descriptor->root, "lora",
                            json_pack("{so}", "model", kv_lora_model_to_json(model)));
        assert_ok(kv_lora_model_from_descriptor(descriptor, &again));
        assert_true(kv_lora_model_equal(model, again));
        check_layer(again, known[i].layer, known[i].modules);
        kv_descriptor_free(descriptor);
        kv_lora_model_free(again);
        kv_lora_model_free(model);
    }
}

static void models_differ_by_anything_that_moves_a_value(void **state)
{
    (void)state;
    const char *llama = "llama-3.1-8b";
    kv_lora_model *models[] = {
        make_model(SPLIT(), OPTIONS(.model = llama)),
        make_model(SPLIT(.tp = 2), OPTIONS(.model = llama)),
        make_model(SPLIT(.tp = 2, .attention_dp = KV_ON), OPTIONS(.model = llama)),
        make_model(SPLIT(.pp = 2), OPTIONS(.model = llama)),
        make_model(SPLIT(.pp = 2, .layers_per_pp = {(const uint32_t[]){1, 31}, 2}), OPTIONS(.model = llama)),
        make_model(SPLIT(), OPTIONS(.model = llama, .dtype = KV_F16)),
        make_model(SPLIT(), OPTIONS(.model = llama, .max_rank = 65)),
        make_model(SPLIT(), OPTIONS(.model = llama, .optimal_rank = 1)),
        make_model(SPLIT(), OPTIONS(.model = llama, .modules = "attn_q")),
        make_model(SPLIT(.layers = 32), OPTIONS(.model = "qwen3-4b")),
    };
    for (size_t i = 0; i < COUNT(models); i++)
        for (size_t j = 0; j < COUNT(models); j++)
            assert_int_equal(kv_lora_model_equal(models[i], models[j]), i == j);

    kv_lora_model *alike =
        make_model(SPLIT(.tokens_per_block = 7, .dtype = KV_INT8), OPTIONS(.model = llama));
    assert_true(kv_lora_model_equal(alike, models[0]));
    kv_lora_model_free(alike);
    for (size_t i = 0; i < COUNT(models); i++)
        kv_lora_model_free(models[i]);
}

static void named_modules_are_the_only_ones_and_pages_suit_them(void **state)
{
    (void)state;
    kv_lora_model *model =
        make_model(SPLIT(), OPTIONS(.model = "llama-3.1-8b", .modules = " attn_qkv, attn_v,"));
    check_layer(model, 31, "attn_qkv 4096>6144, attn_v 4096>1024");
    kv_lora_geometry geometry = {.size = sizeof geometry};
    assert_ok(kv_lora_model_get_geometry(model, 0, &geometry));
    assert_int_equal(geometry.dtype, KV_BF16);
    assert_int_equal(geometry.slot_values, 4096 + 1024);
    assert_int_equal(geometry.slots_per_page, 32 * 8 * (2 + 1));

    kv_module_info info = {.size = sizeof info};
    assert_fails(kv_lora_model_get_module(model, 0, 0, KV_ATTN_Q, &info), KV_NOT_FOUND,
                 "no attn_q in layer 0");
    assert_fails(kv_lora_model_get_module(model, 0, 32, KV_ATTN_V, &info), KV_NOT_FOUND, "layer 32");
    assert_fails(kv_lora_model_get_module(model, 0, 0, 26, &info), KV_INVALID,
                 "26 is the number of no module");
    assert_fails(kv_lora_model_get_geometry(model, 1, &geometry), KV_INVALID, "no rank 1");
    kv_lora_model_free(model);
}

static void every_module_has_a_name_that_parses(void **state)
{
    (void)state;
    kv_module parsed;
    for (uint32_t module = 0; module < 2 * KV_MODULE_END; module++) {
        const char *name = kv_module_name(module);
        assert_int_equal(name != NULL,
                         module <= KV_MOE_LATENT_FC2 || (module >= KV_ATTN_Q_A && module < KV_MODULE_END));
        if (name) {
            assert_ok(kv_module_parse(name, &parsed));
            assert_int_equal(parsed, module);
        }
    }
    assert_fails(kv_module_parse("attn", &parsed), KV_INVALID, "delta_net_ba");
}

#define assert_refused(split, options, naming) \
    assert_fails(try_model(split, options, &(kv_lora_model *){0}), KV_INVALID, naming)

static void bad_options_and_configs_are_refused(void **state)
{
    (void)state;
    const char *llama = "llama-3.1-8b";
    assert_refused(SPLIT(.layers = 1), OPTIONS(), "give its config");
    assert_refused(SPLIT(), OPTIONS(.model = llama, .shapes = &SHAPE(.in = 1, .out = 1), .shape_count = 1),
                   "not both");
    assert_refused(SPLIT(), OPTIONS(.model = llama, .modules = "attn_q,q_proj"), "'q_proj' is no module");
    assert_refused(SPLIT(), OPTIONS(.model = llama, .modules = ","), "names no module");
    assert_refused(SPLIT(), OPTIONS(.model = llama, .modules = "attn_q,moe_gate"),
                   "has no moe_gate; it has attn_qkv,");
    assert_refused(SPLIT(), OPTIONS(.model = llama, .dtype = KV_INT8), "f32, f16 or bf16");
    assert_refused(SPLIT(), OPTIONS(.model = llama, .max_rank = 1025), "max_rank is 1025");
    assert_refused(SPLIT(), OPTIONS(.model = llama, .max_rank = 4, .optimal_rank = 8), "max_rank is only 4");
    assert_refused(SPLIT(.tp = 64), OPTIONS(.model = llama), "64 ranks cannot divide its 32 heads");
    assert_refused(SPLIT(.tp = 2), OPTIONS(.model = config_file(SMALL ", 'intermediate_size': 101")),
                   "without mlp_h_to_4h");
    assert_refused(SPLIT(), OPTIONS(.model = config_file(SMALL ", 'intermediate_size': 'wide'")),
                   "intermediate_size");
    assert_refused(SPLIT(), OPTIONS(.model = config_file(SMALL ", 'intermediate_size': 4000000000")),
                   "1048576");
    assert_refused(
        SPLIT(),
        OPTIONS(.model = config_file("'num_hidden_layers': 2, 'num_attention_heads': 8, 'head_dim': 8")),
        "hidden_size");
}

static void bad_shapes_are_refused(void **state)
{
    (void)state;
    const struct {
        kv_module_shape shape;
        const char *naming;
    } cases[] = {
        {SHAPE(.module = 26, .in = 8, .out = 8), "26 is the number of no module"},
        {SHAPE(.out = 8), "attn_qkv of layer 0: in is 0"},
        {SHAPE(.first_layer = 1, .layers = 2, .in = 8, .out = 8), "the layout has 2 layers"},
        {SHAPE(.in = 8, .out = 8, .experts = 4097), "experts is 4097"},
        {SHAPE(.in = 8, .out = 8, .split = 3), "split is 3"},
        {SHAPE(.in = 8, .out = 8, .parts = {{8, 2}}), "no split"},
        {SHAPE(.in = 8, .out = 8, .split = KV_SPLIT_OUT, .parts = {{8, 3}}), "cannot be 3 heads"},
        {SHAPE(.in = 8, .out = 8, .split = KV_SPLIT_OUT, .parts = {{8, 2}}, .groups = 2),
         "add up to 16, but out is 8"},
        {SHAPE(.in = 8, .out = 8, .split = KV_SPLIT_OUT, .groups = 2), "no parts"},
        {SHAPE(.in = 8, .out = 6, .split = KV_SPLIT_OUT, .parts = {{2, 2}}, .groups = 3), "its 3 groups"},
        {SHAPE(.in = 8, .out = 8, .split = KV_SPLIT_IN, .parts = {{8, 1}}),
         "2 ranks cannot divide its 1 heads"},
        {SHAPE(.in = 8, .out = 7, .split = KV_SPLIT_OUT), "its 7 outputs"},
        {SHAPE(.in = 1 << 20, .out = 1 << 20, .experts = 4096), "a page would take"},
    };
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_refused(SPLIT(.layers = 2, .tp = 2), OPTIONS(.shapes = &cases[i].shape, .shape_count = 1),
                       cases[i].naming);
    const kv_module_shape twice[] = {SHAPE(.in = 8, .out = 8), SHAPE(.first_layer = 1, .in = 8, .out = 8)};
    assert_refused(SPLIT(.layers = 2), OPTIONS(.shapes = twice, .shape_count = 2), "layer 1 is given twice");
}

#define WITH_RUNS(runs) "'dtype': 'f16', 'max_rank': 8, 'optimal_rank': 8, 'modules': " runs
#define WITH_SHAPE(shape) WITH_RUNS("[{'count': 2, 'shapes': {'attn_q': " shape "}}]")

static void bad_descriptors_are_refused(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"'max_rank': 8", "dtype"},
        {"'dtype': 'f16', 'max_rank': -1", "max_rank"},
        {WITH_RUNS("{}"), "modules"},
        {WITH_RUNS("[7]"), "modules[0]: 7 is no object"},
        {WITH_RUNS("[{'count': 1, 'shapes': {}}]"), "has 1 layers, but the cache has 2"},
        {WITH_RUNS("[{'count': 3, 'shapes': {}}]"), "count is 3"},
        {WITH_RUNS("[{'count': 2, 'shapes': {}}]"), "no module"},
        {WITH_RUNS("[{'count': 2, 'shapes': {'q_proj': {}}}]"), "'q_proj' is no module"},
        {WITH_SHAPE("{'in': 8}"), "attn_q: out is missing"},
        {WITH_SHAPE("{'in': 8, 'out': 8, 'split': 'both'}"), "split is 'both'"},
        {WITH_SHAPE("{'in': 8, 'out': 8, 'split': 'out', 'heads': 2, 'parts': []}"), "both heads and parts"},
        {WITH_SHAPE("{'in': 8, 'out': 8, 'split': 'out', 'parts': [1, 2, 3, 4, 5, 6, 7, 8, 9]}"),
         "more than 8"},
        {WITH_SHAPE("{'in': 8, 'out': 8, 'split': 'out', 'parts': [{'length': 4}]}"), "add up to 4"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        char text[512];
        kv_descriptor *descriptor;
        snprintf(text, sizeof text,
                 "{'kv': 1, 'cache': {'layers': [{'count': 2, 'kv_heads': 1, 'head_dim': 8}]}, 'lora': "
                 "{'model': {%s}}}",
                 cases[i][0]);
        assert_ok(parse_quoted(text, &descriptor));
        assert_fails(kv_lora_model_from_descriptor(descriptor, &(kv_lora_model *){0}), KV_INVALID,
                     cases[i][1]);
        kv_descriptor_free(descriptor);
    }
}

static void rows_without_a_place_are_refused(void **state)
{
    (void)state;
    static const struct {
        struct kv_lora_row row;
        kv_status status;
        const char *naming;
    } cases[] = {
        {{32, KV_ATTN_Q, 8, 0}, KV_MISMATCH, "only 32 layers"},
        {{0, KV_MOE_GATE, 8, 0}, KV_MISMATCH, "moe_gate of layer 0"},
        {{0, KV_ATTN_Q, 65, 0}, KV_MISMATCH, "max_rank is 64"},
        {{0, KV_ATTN_Q, 0, 0}, KV_INVALID, "rank is 0"},
        {{0, KV_ATTN_Q, 8, 2}, KV_INVALID, "flags"},
        {{0, 99, 8, 0}, KV_INVALID, "99"},
        {{5, KV_ATTN_V, 4, 0}, KV_INVALID, "given twice"},
    };
    kv_lora_model *model = make_model(SPLIT(), OPTIONS(.model = "llama-3.1-8b"));
    for (size_t i = 0; i < COUNT(cases); i++) {
        const struct kv_lora_row rows[] = {{5, KV_ATTN_V, 64, KV_ROW_HAS_MAGNITUDES}, cases[i].row};
        assert_fails(kv_lora_rows_check(model, rows, 2), cases[i].status, cases[i].naming);
    }
    kv_lora_model_free(model);
}

static int clean_up(void **state)
{
    remove("config.json");
    return leave_scratch_folder(state);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(configs_give_the_sizes_of_their_modules),
        cmocka_unit_test(a_descriptor_gives_the_same_model_back),
        cmocka_unit_test(models_differ_by_anything_that_moves_a_value),
        cmocka_unit_test(named_modules_are_the_only_ones_and_pages_suit_them),
        cmocka_unit_test(every_module_has_a_name_that_parses),
        cmocka_unit_test(bad_options_and_configs_are_refused),
        cmocka_unit_test(bad_shapes_are_refused),
        cmocka_unit_test(rows_without_a_place_are_refused),
        cmocka_unit_test(bad_descriptors_are_refused),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, clean_up);
}
