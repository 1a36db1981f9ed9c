/* TVM's tests of its paged cache, for attention. What they ask of the stored values is checked by
 * tests/sequences/tvm. */
#include "calls.h"
#include "sequences/scenario_file.h"

#define MOST_TOKENS 256
#define MOST_PASS_TOKENS 512
#define CHECKED_PRODUCTS 60000

struct run {
    const json_t *config;
    struct model *model;
};

static struct sequence *sequence_numbered(const struct run *run, int32_t number)
{
    assert_in_range(number, 0, MOST_ENTRIES - 1);
    return &run->model->sequences[number];
}

static struct sequence *sequence_at(const struct run *run, const json_t *op, const char *key)
{
    return sequence_numbered(run, number_at(op, key));
}

static uint32_t size_at(const json_t *object, const char *key)
{
    return (uint32_t)number_at(object, key);
}

/* TVM's engine takes a prompt's own part from expanded keys and values, and decodes with absorbed ones. */
static void attend_with_mla(const struct run *run, const struct pass *pass, uint32_t layer)
{
    struct heads absorbed = run->model->setup.layers[layer].heads;
    struct heads expanded = {
        absorbed.group,
        1,
        {size_at(run->config, "qk_nope_head_dim") + size_at(run->config, "qk_rope_head_dim"),
         size_at(run->config, "v_head_dim")},
        true};
    check_plainly(pass, layer, absorbed, NULL, append_chunk);
    if (pass->token_count == pass->count) {
        check_plainly(pass, layer, absorbed, NULL, check_pages);
        return;
    }
    check_plainly(pass, layer, absorbed, NULL, check_past);
    check_plainly(pass, layer, expanded, NULL, check_chunk);
}

/* A brief run on the stand-in GPU has time only for the short passes. */
static void attend(const struct run *run, const struct pass *pass, const json_t *op, uint32_t index)
{
    const struct layer *layer = &run->model->setup.layers[index];
    const struct rope *rope = &run->model->ropes[index];
    if (SIZED(false, getenv("KV_TEST_BRIEF") && pass->token_count > 8))
        check_plainly(pass, index, layer->heads, rope, append_chunk);
    else if (layer->is_mla)
        attend_with_mla(run, pass, index);
    else
        check_plainly(pass, index, layer->heads, rope, check_fused);
    if (json_is_true(json_object_get(op, "shared_kv")))
        check_plainly(pass, index, layer->heads, rope, check_pages);
}

static void op_forward(const struct run *run, const json_t *op)
{
    const json_t *trees = json_object_get(op, "parents");
    int32_t parents[MOST_PASS_TOKENS];
    struct pass pass = {run->model, (uint32_t)json_array_size(json_object_get(op, "seqs")),
                        .parents = trees ? parents : NULL};
    assert_in_range(pass.count, 1, MOST_ENTRIES);
    for (uint32_t i = 0, tokens = 0; i < pass.count; i++) {
        pass.entries[i].sequence = sequence_numbered(run, number_in(json_object_get(op, "seqs"), i));
        pass.entries[i].length = (uint32_t)number_in(json_object_get(op, "lens"), i);
        for (uint32_t node = 0; trees && node < pass.entries[i].length && tokens < COUNT(parents); node++)
            parents[tokens++] = number_in(json_array_get(trees, i), node);
    }
    pass_begin(&pass);
    for (uint32_t layer = 0; layer < run->model->setup.layer_count; layer++)
        attend(run, &pass, op, layer);
    pass_end(&pass);
}

static void op_commit(const struct run *run, const json_t *op)
{
    const json_t *numbers = json_object_get(op, "seqs");
    for (size_t i = 0; i < json_array_size(numbers); i++)
        sequence_commit(run->model, sequence_numbered(run, number_in(numbers, i)),
                        number_in(json_object_get(op, "leaves"), i));
}

/* TVM's forks do not inherit the window. */
static void op_fork(const struct run *run, const json_t *op)
{
    const struct sequence *parent = sequence_at(run, op, "parent");
    struct sequence *child = sequence_at(run, op, "child");
    assert_ok(sequence_fork(run->model, parent, child,
                            number_at(op, "pos") < 0 ? parent->length : size_at(op, "pos")));
    assert_ok(sequence_set_window(run->model, child, 0, 0));
}

static void op_clear(const struct run *run)
{
    for (int32_t i = 0; i < MOST_ENTRIES; i++)
        if (sequence_numbered(run, i)->exists)
            sequence_remove(run->model, sequence_numbered(run, i));
}

/* The queries of the second pass see the first pass's values through the layer's window. */
static void op_kernel_cross_attention(const struct run *run, const json_t *op)
{
    const json_t *lists[] = {json_object_get(op, "cached_v_fill"), json_object_get(op, "expect_o")};
    struct pass pass = {run->model, 1, .entries = {{.sequence = sequence_numbered(run, 0)}}};
    float means[MOST_TOKENS];
    sequence_create(run->model, pass.entries->sequence, (kv_seq_options){0});
    for (size_t turn = 0; turn < COUNT(lists); turn++) {
        pass.entries->length = (uint32_t)json_array_size(lists[turn]);
        pass_begin(&pass);
        struct problem problem = problem_create(&pass, 0, &run->model->setup.layers->heads, NULL);
        for (uint32_t i = 0; turn == 0 && i < pass.token_count; i++)
            set_values(&problem, i, (float)number_in(lists[turn], i));
        append_chunk(&problem);
        attend_evenly(&problem, kv_attend_past, means);
        for (uint32_t i = 0; turn == 1 && i < pass.token_count; i++) {
            assert_int_equal(pass.positions[i], number_in(json_object_get(op, "q_positions"), i));
            assert_near(means[i], number_in(lists[turn], i), 0.001);
        }
        problem_free(&problem);
        pass_end(&pass);
    }
}

static void run_op(const struct run *run, const json_t *op)
{
    const json_t *name = json_object_get(op, "op");
    if (says(name, "forward"))
        op_forward(run, op);
    else if (says(name, "commit"))
        op_commit(run, op);
    else if (says(name, "fork"))
        op_fork(run, op);
    else if (says(name, "clear"))
        op_clear(run);
    else if (says(name, "kernel_cross_attention"))
        op_kernel_cross_attention(run, op);
    else if (says(name, "add"))
        sequence_create(run->model, sequence_at(run, op, "seq"), (kv_seq_options){0});
    else if (says(name, "remove"))
        sequence_remove(run->model, sequence_at(run, op, "seq"));
    else if (says(name, "prepare_recv"))
        sequence_receive(run->model, sequence_at(run, op, "seq"), size_at(op, "n"));
    else if (says(name, "popn"))
        assert_ok(sequence_pop(run->model, sequence_at(run, op, "seq"), size_at(op, "n")));
    else if (says(name, "window"))
        assert_ok(sequence_set_window(run->model, sequence_at(run, op, "seq"), size_at(op, "size"),
                                      size_at(op, "sink")));
    else if (!says(name, "verify") && !says(name, "expect_empty") && !says(name, "mark_send"))
        fail_msg("the operation '%s' is unknown", text_of(name));
}

static struct layer layer_in(const json_t *config, uint32_t tp)
{
    const json_t *kind = json_array_get(json_object_get(config, "attn_kinds"), 0);
    bool is_mla = says(kind, "mla");
    uint32_t dim = size_at(config, is_mla ? "kv_lora_rank" : "head_dim");
    uint32_t key_heads = (size_at(config, "kv_heads") + tp - 1) / tp;
    struct layer layer = {is_mla, .heads = {key_heads,
                                            size_at(config, "qo_heads") / tp / key_heads,
                                            {dim + (is_mla ? size_at(config, "qk_rope_head_dim") : 0), dim},
                                            !is_mla}};
    if (!kind || says(kind, "mha_sliding"))
        layer.window = size_at(config, "layer_window");
    if (!says(json_object_get(config, "rope_mode"), "none"))
        layer.rope = (kv_rope_options){sizeof layer.rope, .dim = dim,
                                       .theta = json_number_value(json_object_get(config, "rope_theta"))};
    return layer;
}

/* The layers after the first are plain, and the heads are all alike, so to save time this is the first layer
 * on a rank with `query_heads`. */
static struct model *model_for(const json_t *config, uint32_t query_heads)
{
    const json_t *mode = json_object_get(config, "rope_mode");
    bool slides = json_is_true(json_object_get(config, "support_sliding_window"));
    uint32_t tp = size_at(config, "qo_heads") / query_heads;
    return model_create(
        &(struct setup){dtype_in(config), dtype_in(config), "tvm", size_at(config, "page_size"),
                        says(mode, "inline") || (slides && says(mode, "normal")),
                        .layers = {layer_in(config, tp)}, .tp = tp, .threads = 2, .sequences = MOST_ENTRIES,
                        .tokens = MOST_TOKENS, .checked_products = CHECKED_PRODUCTS});
}

static void play(const struct scenario *scenario, void *context)
{
    const json_t *config = scenario->config;
    const uint32_t *query_heads = context;
    seed_case((unsigned)(scenario->test << 8 | scenario->variant));
    choose_kernels((unsigned)(scenario->test + scenario->variant));
    struct run sender = {config, model_for(config, *query_heads)};
    struct run receiver = {config, scenario->has_receiver ? model_for(config, *query_heads) : NULL};
    for (size_t i = 0; i < json_array_size(scenario->ops); i++) {
        const json_t *op = json_array_get(scenario->ops, i);
        run_op(receiver.model && is_for_receiver(op) ? &receiver : &sender, op);
    }
    if (receiver.model)
        model_destroy(receiver.model);
    model_destroy(sender.model);
}

static size_t in_turn(size_t test)
{
    return test + test / 8 * 3;
}

/* Where time is short, the tests take the variants in turn. */
static void run_tests_of(const char *config, uint32_t query_heads)
{
    bool takes_turns = tests_run_on_gpu() || getenv("KV_TEST_BRIEF");
    play_scenarios(config, (struct scenario_player){takes_turns ? in_turn : NULL, play, &query_heads});
}

static void tests_of_mha_cpu(void **state)
{
    (void)state;
    run_tests_of("mha_cpu", SIZED(8, 2));
}

static void tests_of_mha_gpu(void **state)
{
    (void)state;
    run_tests_of("mha_gpu", SIZED(2, 1));
}

static void tests_of_mla(void **state)
{
    (void)state;
    run_tests_of("mla", SIZED(8, 1));
}

static void tests_of_prefill_kernel(void **state)
{
    (void)state;
    run_tests_of("prefill_kernel", 4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(tests_of_mha_cpu, name_failed_scenario),
        cmocka_unit_test_teardown(tests_of_mha_gpu, name_failed_scenario),
        cmocka_unit_test_teardown(tests_of_mla, name_failed_scenario),
        cmocka_unit_test_teardown(tests_of_prefill_kernel, name_failed_scenario),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
