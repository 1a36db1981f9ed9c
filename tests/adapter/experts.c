/* The ways in which PEFT and other trainers save the adapters of experts. */
#include "adapter/saved.h"

#include <stdio.h>

enum { EXPERTS = 3, RANK = 2, HIDDEN = 16 };

#define BOTH "'target_parameters': ['mlp.experts.gate_up_proj', 'mlp.experts.down_proj']"

static void use_experts(const char *type, unsigned width)
{
    char fields[400];
    snprintf(fields, sizeof fields,
             "'model_type': '%s', " SIZES ", 'num_local_experts': %d, 'intermediate_size': %u", type, EXPERTS,
             width);
    use_model(fields, NULL);
}

/* What the pages add to one expert's weight. */
static float paged_change(const struct paged *paged, uint32_t expert, uint32_t out, uint32_t in)
{
    uint32_t rank = paged->row.rank;
    float sum = 0;
    for (uint32_t r = 0; r < rank; r++)
        sum += paged->b[(expert * paged->site->out + out) * rank + r] *
               paged->a[(expert * rank + r) * paged->site->in + in];
    return sum;
}

/* How a test's tensors, numbered from `first`, hold a module. */
struct form {
    float (*change)(const struct form *form, uint32_t expert, uint32_t line, uint32_t in);
    unsigned first;
    uint32_t in;
    uint32_t lines;
    uint32_t first_line;
    uint32_t line_step;
};

static void assert_form(kv_adapter *adapter, uint32_t module, struct form form)
{
    struct paged paged = paged_of(adapter, 1, module);
    assert_int_equal(paged.site->in, form.in);
    for (uint32_t expert = 0; expert < EXPERTS; expert++)
        for (uint32_t out = 0; out < paged.site->out; out++)
            for (uint32_t in = 0; in < form.in; in++)
                assert_true(paged_change(&paged, expert, out, in) ==
                            form.change(&form, expert, form.first_line + out * form.line_step, in));
    free(paged.a);
}

static float stacked(const struct form *form, uint32_t expert, uint32_t line, uint32_t in)
{
    float sum = 0;
    for (uint32_t r = 0; r < RANK; r++)
        sum += 3 * value_of(form->first + 1, (line * RANK + r) * EXPERTS + expert) *
               value_of(form->first, (expert * RANK + r) * form->in + in);
    return sum;
}

static float flipped(const struct form *form, uint32_t expert, uint32_t line, uint32_t in)
{
    return stacked(&(struct form){.first = form->first, .in = form->lines}, expert, in, line);
}

static void check_stacked(const char *type, uint32_t width, const char *release, bool is_flipped)
{
    use_experts(type, width);
    add_pair(LAYER "mlp.experts.base_layer", EXPERTS * RANK, is_flipped ? 2 * width : HIDDEN,
             is_flipped ? HIDDEN : 2 * width);
    add_pair(LAYER "mlp.experts", EXPERTS * RANK, is_flipped ? HIDDEN : width, is_flipped ? width : HIDDEN);
    char fields[200];
    snprintf(fields, sizeof fields, BOTH ", 'peft_version': %s", release);
    save_adapter(fields);

    kv_adapter *adapter = open_saved();
    bool alternates = strcmp(type, "gpt_oss") == 0;
    struct form form = {is_flipped ? flipped : stacked, 0, HIDDEN, 2 * width, 0, alternates ? 2 : 1};
    assert_int_equal(rows_in(adapter), 3);
    assert_form(adapter, KV_MOE_H_TO_4H, form);
    form.first_line = alternates ? 1 : width;
    assert_form(adapter, KV_MOE_GATE, form);
    assert_form(adapter, KV_MOE_4H_TO_H, (struct form){form.change, 2, width, HIDDEN, 0, 1});
    kv_adapter_free(adapter);
}

static void stacked_experts_are_read_either_way_round(void **state)
{
    (void)state;
    check_stacked("mixtral", 100, "null", false);
    check_stacked("mixtral", 100, "null", true);
    check_stacked("gpt_oss", 12, "null", false);
}

static void the_release_tells_which_way_round_a_square_is(void **state)
{
    (void)state;
    check_stacked("mixtral", HIDDEN, "'0.18.1'", true);
    check_stacked("mixtral", HIDDEN / 2, "'0.19.0'", true);
    check_stacked("mixtral", HIDDEN, "'0.19.1'", false);
    check_stacked("mixtral", HIDDEN / 2, "'1.0.0.dev0@abc'", false);
    check_stacked("gpt_oss", HIDDEN, "null", false);
    check_stacked("gpt_oss", HIDDEN, "'0.19.0'", true);
    check_stacked("gpt_oss", HIDDEN, "'0.20.0'", false);

    use_experts("mixtral", HIDDEN);
    add_pair(LAYER "mlp.experts", EXPERTS * RANK, HIDDEN, HIDDEN);
    save_adapter(BOTH);
    assert_fails(try_open(NULL), KV_INVALID, "peft_version");
}

static void the_config_names_the_stacked_parameter(void **state)
{
    (void)state;
    use_experts("mixtral", 12);
    add_pair(LAYER "mlp.experts", EXPERTS * RANK, HIDDEN, 24);
    save_adapter(
        "'target_parameters': ['gate_up_proj'], 'r': 1, 'rank_pattern': {'experts.gate_up_proj': 2}");
    kv_adapter *adapter = open_saved();
    assert_form(adapter, KV_MOE_GATE, (struct form){stacked, 0, HIDDEN, 24, 12, 1});
    kv_adapter_free(adapter);

    save_text(CONFIG, "{'lora_alpha': 6, 'r': 2, " BOTH "}");
    assert_fails(try_open(NULL), KV_MISMATCH,
                 "moe_4h_to_h has 12 inputs and 16 outputs in each of 3 experts");
    save_text(CONFIG, "{'lora_alpha': 6, 'r': 2}");
    assert_fails(try_open(NULL), KV_INVALID, "target_parameters");
}

static float sharing_a(const struct form *form, uint32_t expert, uint32_t line, uint32_t in)
{
    float sum = 0;
    for (uint32_t r = 0; r < RANK; r++)
        sum += 3 * value_of(1, (expert * form->lines + line) * RANK + r) * value_of(0, r * form->in + in);
    return sum;
}

static void experts_on_an_axis_may_share_a_matrix(void **state)
{
    (void)state;
    use_experts("mixtral", 12);
    add_tensor(LAYER "mlp.experts.gate_up_proj.lora_A.weight", "BF16", 1, RANK, HIDDEN);
    add_tensor(LAYER "mlp.experts.gate_up_proj.lora_B.weight", "F32", EXPERTS, 24, RANK);
    save_adapter("");
    kv_adapter *adapter = open_saved();
    assert_form(adapter, KV_MOE_H_TO_4H, (struct form){sharing_a, 0, HIDDEN, 24, 0, 1});
    assert_form(adapter, KV_MOE_GATE, (struct form){sharing_a, 0, HIDDEN, 24, 12, 1});
    kv_adapter_free(adapter);
}

/* Expert 0 is left alone, and the others have their number as their rank. */
static float uneven(const struct form *form, uint32_t expert, uint32_t line, uint32_t in)
{
    float sum = 0;
    for (uint32_t r = 0; r < expert; r++)
        sum += 6 / (float)expert * value_of(2 * expert - 1, line * expert + r) *
               value_of(2 * expert - 2, r * form->in + in);
    return sum;
}

static void separate_experts_may_differ_in_rank_or_be_absent(void **state)
{
    (void)state;
    use_experts("mixtral", 12);
    add_pair(LAYER "block_sparse_moe.experts.1.w3", 1, HIDDEN, 12);
    add_pair(LAYER "block_sparse_moe.experts.2.w3", 2, HIDDEN, 12);
    save_adapter("'rank_pattern': {'experts.1.w3': 1}");
    kv_adapter *adapter = open_saved();
    assert_form(adapter, KV_MOE_GATE, (struct form){uneven, 0, HIDDEN, 12, 0, 1});
    kv_adapter_free(adapter);

    add_pair(LAYER "mlp.experts.3.up_proj", 2, HIDDEN, 12);
    save_adapter("");
    assert_fails(try_open(NULL), KV_MISMATCH, "only 3 experts");

    add_pair(LAYER "mlp.experts.0.up_proj", 2, HIDDEN, 12);
    add_tensor(LAYER "mlp.experts.0.up_proj.lora_magnitude_vector", "F32", 12, 0, 0);
    save_adapter("'use_dora': true");
    assert_fails(try_open(NULL), KV_UNSUPPORTED, "leaves out expert 1");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(stacked_experts_are_read_either_way_round),
        cmocka_unit_test(the_release_tells_which_way_round_a_square_is),
        cmocka_unit_test(the_config_names_the_stacked_parameter),
        cmocka_unit_test(experts_on_an_axis_may_share_a_matrix),
        cmocka_unit_test(separate_experts_may_differ_in_rank_or_be_absent),
    };
    return cmocka_run_group_tests(tests, enter_folder, leave_folder);
}
