/* A device's `adapt` against float64. On the host, every instruction set that the processor has takes each
 * case, with one thread and with several, which must give the same bits. */
#include "cpu/attention/kernels.h"
#include "apply/jobs.h"
#include "attention/model.h"
#include "pool/pool.h"

#define INSTRUCTION_SETS 3
#define RANDOM_CASES 150

static const kv_dtype dtypes[] = {KV_BF16, KV_F16, KV_F32};

static kv_pool *pool;
static struct kv_device hosts[INSTRUCTION_SETS][2];

static int open_devices(void **state)
{
    (void)state;
    kv_layout *layout = layout_of("{'tokens_per_block': 16, 'layers': [{'kv_heads': 1, 'head_dim': 16}]}");
    kv_pool_options options = {sizeof options, .device = tests_run_on_gpu() ? "cuda:0" : "cpu"};
    assert_ok(kv_pool_create(layout, &options, &pool));
    kv_layout_free(layout);
    for (uint32_t set = 0; set < INSTRUCTION_SETS && !tests_run_on_gpu(); set++) {
        choose_kernels(set);
        assert_ok(kv_device_open(&hosts[set][0], &(struct kv_device_request){"cpu", .threads = 1}));
        assert_ok(kv_device_open(&hosts[set][1], &(struct kv_device_request){"cpu", .threads = 3 + set}));
    }
    return 0;
}

static int close_devices(void **state)
{
    (void)state;
    for (uint32_t set = 0; set < INSTRUCTION_SETS; set++) {
        kv_device_close(&hosts[set][0]);
        kv_device_close(&hosts[set][1]);
    }
    kv_pool_destroy(pool);
    return 0;
}

static void check_on_hosts(const struct batch *batch, uint32_t entry, struct kv_device devices[2])
{
    const struct kv_lora_job *job = &batch->calls[entry].job;
    float *alone = apply_and_check(batch, entry, &devices[0]);
    float *shared = apply_and_check(batch, entry, &devices[1]);
    if (memcmp(alone, shared, sizeof *alone * job->tokens * job->heads * job->out) != 0)
        fail_msg("with %s, the threads change the result", devices->attention->name);
    free(alone);
    free(shared);
}

/* The modules take turns at the same scratch. */
static void check(struct plan plan)
{
    struct batch batch;
    uint32_t entries = plan.modules[1].in ? ENTRIES : 1;
    batch_create(&batch, pool, &plan);
    if (tests_run_on_gpu())
        for (uint32_t turn = 0; turn <= entries; turn++)
            free(apply_and_check(&batch, turn % entries, &pool->device));
    else
        for (uint32_t turn = 0; turn < INSTRUCTION_SETS * entries; turn++)
            check_on_hosts(&batch, turn % entries, hosts[turn / entries]);
    batch_free(&batch);
}

static struct plan in_dtype(kv_dtype dtype, struct plan plan)
{
    plan.dtype = plan.x_dtype = plan.y_dtype = dtype;
    return plan;
}

static void check_in_each_dtype(struct plan plan)
{
    for (unsigned i = 0; i < COUNT(dtypes); i++) {
        seed_case(i);
        check(in_dtype(dtypes[i], plan));
    }
}

static void dtypes_mix_freely(void **state)
{
    (void)state;
    for (unsigned i = 0; i < 27; i++) {
        seed_case(i);
        check((struct plan){.rows = {3, 1},
                            .modules = {{64, 128, {16, 8}}, {45, 75, {5, 9}}},
                            .dtype = dtypes[i % 3],
                            .x_dtype = dtypes[i / 3 % 3],
                            .y_dtype = dtypes[i / 9]});
    }
}

static void tiles_have_any_height(void **state)
{
    (void)state;
    check_in_each_dtype((struct plan){.rows = {1, 2, 3, 15, 16, 17, 33},
                                      .modules = {{96, 80, {16, 8, 16, 4, 16, 8, 16}}},
                                      .spare_tiles = 3});
}

static void ranks_go_from_1_to_1024(void **state)
{
    (void)state;
    check_in_each_dtype((struct plan){.rows = {2, 1, 2, 1, 1, 5, 1, 2},
                                      .modules = {{32, 64, {1, 2, 3, 7, 63, 65, 129, 1024}}}});
    check_in_each_dtype(
        (struct plan){.rows = {SIZED(17, 2), 1}, .modules = {{SIZED(130, 9), SIZED(200, 9), {1023, 1}}}});
}

static void sizes_go_down_to_1(void **state)
{
    (void)state;
    check_in_each_dtype((struct plan){.rows = {1, 5}, .modules = {{1, 1, {1, 16}}, {1, 65, {1, 8}}}});
    check_in_each_dtype((struct plan){.rows = {1}, .modules = {{2083, 1, {3}}}, .is_unaligned = true});
}

static void rows_without_weights_stay_as_they_are(void **state)
{
    (void)state;
    check_in_each_dtype((struct plan){
        .rows = {3, 17, 2}, .modules = {{64, 64, {8, 0, 16}}, {64, 64, {0, 0, 0}}}, .base_rows = 5});
    check_in_each_dtype((struct plan){.modules = {{64, 64}}, .base_rows = 3, .spare_tiles = 3});
}

static void rows_beyond_the_operands_are_left_out(void **state)
{
    (void)state;
    check_in_each_dtype((struct plan){.rows = {20, 1, 4}, .modules = {{64, 64, {16, 8, 4}}}, .cut_rows = 9});
    check_in_each_dtype((struct plan){.rows = {20, 1, 4}, .modules = {{64, 64, {16, 8, 4}}}, .cut_rows = 24});
}

static void each_head_has_its_expert(void **state)
{
    (void)state;
    check_in_each_dtype(
        (struct plan){.rows = {SIZED(40, 17), 1, 3},
                      .modules = {{64, 48, {8, 16, 3}, .experts = 2, .heads = 2},
                                  {48, 64, {8, 0, 16}, .experts = 5, .heads = 3, .x_has_heads = true}}});
    check_in_each_dtype((struct plan){
        .rows = {SIZED(60, 4)},
        .modules = {{8, 8, {4}, .experts = 300, .heads = 8}, {16, 16, {8}, .experts = 1, .heads = 1}}});
}

static void a_nan_stays_in_its_row(void **state)
{
    (void)state;
    for (unsigned i = 0; i < 9; i++) {
        seed_case(i);
        check((struct plan){.rows = {7},
                            .modules = {{40, 70, {6}}},
                            .dtype = dtypes[i % 3],
                            .x_dtype = KV_F32,
                            .y_dtype = dtypes[i / 3],
                            .has_nan = true});
    }
}

static void modules_of_real_size(void **state)
{
    (void)state;
    uint32_t hidden = SIZED(4096, 512);
    uint32_t wide = SIZED(14336, 896);
    seed_case(0);
    check(in_dtype(KV_BF16, (struct plan){.rows = {2, 3, 1}, .modules = {{hidden, wide, {8, 16, 64}}}}));
    check(in_dtype(KV_BF16, (struct plan){.rows = {1}, .modules = {{wide, hidden, {16}}}}));
    check(in_dtype(KV_F16,
                   (struct plan){.rows = {SIZED(35, 16), 2}, .modules = {{hidden, hidden / 4, {16, 32}}}}));
    check(in_dtype(KV_F32, (struct plan){.rows = {5, 1}, .modules = {{hidden + 3, hidden - 5, {13, 30}}}}));
}

static uint32_t random_size(void)
{
    return random_below(2) ? PICK(16, 64, 128, 192, SIZED(1088, 256)) : 1 + random_below(SIZED(300, 100));
}

static struct module random_module(void)
{
    struct module module = {0};
    module.in = random_size();
    module.out = random_size();
    for (uint32_t task = 0; task < MOST_TASKS; task++)
        module.ranks[task] = random_below(3) ? PICK(0, 4, 8, 16, 16, 32) : 1 + random_below(80);
    if (random_below(4) == 0) {
        module.experts = 1 + random_below(4);
        module.heads = 1 + random_below(3);
        module.x_has_heads = random_below(2);
    }
    return module;
}

static struct plan random_plan(void)
{
    struct plan plan = {0};
    uint32_t rows = plan.base_rows = PICK(0, 0, 1, 4);
    for (uint32_t task = 0, tasks = 1 + random_below(4); task < tasks; task++)
        rows += plan.rows[task] = random_below(4) ? 1 + random_below(4) : 1 + random_below(SIZED(40, 20));
    for (uint32_t entry = 0; entry < ENTRIES; entry++)
        plan.modules[entry] = random_module();
    plan.dtype = dtypes[random_below(3)];
    plan.x_dtype = random_below(2) ? plan.dtype : dtypes[random_below(3)];
    plan.y_dtype = random_below(2) ? plan.dtype : dtypes[random_below(3)];
    plan.cut_rows = random_below(4) ? 0 : random_below(rows);
    plan.spare_tiles = PICK(0, 1, 5);
    plan.spare_rank = PICK(0, 0, 1, 48);
    plan.is_unaligned = random_below(2);
    return plan;
}

static void random_batches(void **state)
{
    (void)state;
    for (unsigned number = 0; number < cases_for_device(RANDOM_CASES); number++) {
        seed_case(number);
        check(random_plan());
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(dtypes_mix_freely),
        cmocka_unit_test(tiles_have_any_height),
        cmocka_unit_test(ranks_go_from_1_to_1024),
        cmocka_unit_test(sizes_go_down_to_1),
        cmocka_unit_test(rows_without_weights_stay_as_they_are),
        cmocka_unit_test(rows_beyond_the_operands_are_left_out),
        cmocka_unit_test(each_head_has_its_expert),
        cmocka_unit_test(a_nan_stays_in_its_row),
        cmocka_unit_test(modules_of_real_size),
        cmocka_unit_test(random_batches),
    };
    return cmocka_run_group_tests(tests, open_devices, close_devices);
}
