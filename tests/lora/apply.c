/* Applying a batch through the public calls, against float64. */
#include "product.h"

#define TASKS 4
#define MOST_ENTRIES 8
#define HEADS 3

static const kv_module_shape shapes[] = {
    {sizeof *shapes, KV_ATTN_QKV, .in = 32, .out = 96, .split = KV_SPLIT_OUT, {{64, 8}, {16, 2}, {16, 2}}},
    {sizeof *shapes, KV_ATTN_K, .in = 32, .out = 16, .split = KV_SPLIT_OUT, {{16, 2}}},
    {sizeof *shapes, KV_ATTN_DENSE, .in = 64, .out = 32, .split = KV_SPLIT_IN, {{64, 8}}},
    {sizeof *shapes, KV_MOE_H_TO_4H, .in = 32, .out = 20, 3, .split = KV_SPLIT_OUT},
    {sizeof *shapes, KV_MOE_4H_TO_H, .in = 20, .out = 32, 3, .split = KV_SPLIT_IN},
    {sizeof *shapes, KV_MOE_ROUTER, .in = 32, .out = 3},
    {sizeof *shapes, KV_MLP_GATE_UP, .in = 32, .out = 64, .split = KV_SPLIT_OUT, {{32, 0}, {32, 0}}},
};

/* Each leaves some modules alone, and has ranks of its own for the others. */
static struct weights *draw_weights(void)
{
    struct kv_lora_row rows[MOST_ROWS];
    size_t count = 0;
    for (uint32_t layer = 0; layer < rig.setup.layers; layer++)
        for (size_t i = 0; i < COUNT(shapes); i++)
            if (!count || random_below(4))
                rows[count++] = (struct kv_lora_row){layer, shapes[i].module, PICK(1, 3, 8, 16, 17), 0};
    return weights_of_rows(rows, count, (float)PICK(1, 4, 8) / 4);
}

struct draw {
    kv_lora_entry entries[MOST_ENTRIES];
    const struct weights *weights[MOST_ENTRIES];
    uint32_t tokens;
};

static struct draw draw_batch(void)
{
    struct weights *tasks[TASKS];
    struct draw draw = {0};
    for (size_t task = 0; task < TASKS; task++)
        tasks[task] = draw_weights();
    for (uint32_t i = 0; i < MOST_ENTRIES; i++) {
        uint32_t task = random_below(TASKS + 1);
        draw.entries[i] =
            (kv_lora_entry){task < TASKS ? i : KV_NO_ADAPTER, i ? PICK(0, 1, 1, 2, 5) : PICK(1, 19)};
        draw.tokens += (uint32_t)draw.entries[i].rows;
        if (task == TASKS)
            continue;
        draw.weights[i] = tasks[task];
        assert_ok(add(i, (char[]){(char)('a' + task), 0}, tasks[task], 0));
    }
    return draw;
}

static void check_module(const struct draw *draw, uint32_t layer, const kv_module_shape *shape)
{
    struct product product = product_create(layer, shape->module, draw->tokens + random_below(2),
                                            shape->experts ? 1 + random_below(HEADS) : 1, random_below(2),
                                            PICK(KV_F32, rig.setup.dtype), .spacing = ANY_SPACING);
    kv_status status = product_apply(&product, rig.batch, NULL);
    assert_int_equal(status, holds_layer(layer) ? KV_OK : KV_NOT_FOUND);
    size_t wrong = count_wrong_outputs(&product, draw->entries, draw->weights, status ? 0 : MOST_ENTRIES);
    product_free(&product);
    if (wrong)
        fail_msg("rank %u of tp %u and pp %u has %zu wrong outputs in %s of layer %u", rig.setup.rank,
                 rig.setup.tp, rig.setup.pp, wrong, kv_module_name(shape->module), layer);
}

static void every_rank_applies_its_share(void **state)
{
    static const uint32_t splits[][2] = {{1, 1}, {2, 2}, {4, 1}};
    for (uint32_t i = 0; i < COUNT(splits); i++)
        for (uint32_t rank = 0; rank < splits[i][0] * splits[i][1]; rank++) {
            seed_case(8 * i + rank);
            open_rig(.host_pages = 16, PICK(0, 16), .batch.experts_per_token = HEADS, SHAPES(shapes),
                     .layers = 2, splits[i][0], splits[i][1], rank, KV_F32 + (i + rank) % 3, .max_rank = 17);
            const kv_lora_table *tables[MOST_ENTRIES];
            struct draw draw = draw_batch();
            assert_ok(kv_lora_ensure(rig.batch, draw.entries, MOST_ENTRIES, 0, tables, NULL));
            for (size_t entry = 0; entry < MOST_ENTRIES; entry++)
                assert_int_equal(count_wrong_in_table(draw.weights[entry], tables[entry]), 0);
            for (size_t site = 0; site < 2 * COUNT(shapes); site++)
                check_module(&draw, site % 2, &shapes[site / 2]);
            close_rig(state);
        }
}

static void a_stage_that_an_adapter_leaves_alone_adds_nothing(void **state)
{
    (void)state;
    open_rig(.host_pages = 1, 1, .pp = 2, .rank = 1);
    struct weights *weights = weights_of_pages(4);
    struct product product = product_create(3, KV_ATTN_Q, .tokens = 1);
    assert_ok(add(1, "a", weights, 0));
    assert_ok(ensure(1, weights, 0));
    assert_ok(product_apply(&product, rig.batch, NULL));
    assert_product(&product, NULL);
    product_free(&product);
}

static void magnitudes_are_in_the_table_and_never_ignored_unasked(void **state)
{
    (void)state;
    open_rig(.host_pages = 2, 2);
    const struct kv_lora_row rows[] = {{0, KV_ATTN_Q, 2, KV_ROW_HAS_MAGNITUDES}, {0, KV_ATTN_V, 3, 0}};
    struct weights *weights = weights_of_rows(rows, COUNT(rows), 1);
    struct product q = product_create(0, KV_ATTN_Q, .tokens = 1);
    struct product v = product_create(0, KV_ATTN_V, .tokens = 1);
    assert_ok(add(1, "a", weights, 0));
    assert_ok(ensure(1, weights, 0));
    assert_ok(product_apply(&v, rig.batch, NULL));
    assert_fails(product_apply(&q, rig.batch, NULL), KV_UNSUPPORTED, "KV_LORA_LEAVE_MAGNITUDES");
    q.call.flags = KV_LORA_LEAVE_MAGNITUDES;
    assert_ok(product_apply(&q, rig.batch, NULL));
    assert_product(&q, weights);
    assert_product(&v, weights);
    product_free(&q);
    product_free(&v);
}

static void a_batch_expires_when_a_task_of_it_leaves(void **state)
{
    for (uint64_t device_pages = 0; device_pages <= 1; device_pages++) {
        open_rig(.host_pages = 1, device_pages);
        struct weights *first = weights_of_pages(1);
        struct product product = product_create(0, KV_ATTN_Q, .tokens = 1);
        assert_ok(add(1, "a", first, 0));
        assert_ok(ensure(1, first, 0));
        mark(1, KV_REQUEST_DONE);
        assert_ok(product_apply(&product, rig.batch, NULL));
        assert_ok(load("a", weights_of_pages(1), KV_LORA_REPLACE | KV_LORA_PREFETCH));
        settle();
        assert_fails(product_apply(&product, rig.batch, NULL), KV_EXPIRED, "ensure the batch again");
        assert_product(&product, first);
        product_free(&product);
        close_rig(state);
    }
}

static void after_a_failure_the_batch_has_no_entries(void **state)
{
    (void)state;
    open_rig(.host_pages = 1, 1);
    struct weights *weights = weights_of_pages(1);
    struct product product = product_create(0, KV_ATTN_Q, .tokens = 1);
    assert_ok(product_apply(&product, rig.batch, NULL));
    assert_ok(add(1, "a", weights, 0));
    assert_ok(ensure(1, weights, 0));
    assert_fails(kv_lora_ensure(rig.batch, (kv_lora_entry[]){{1, 1}, {2, 0}}, 2, 0, NULL, NULL), KV_NOT_FOUND,
                 "request 2");
    assert_ok(product_apply(&product, rig.batch, NULL));
    assert_product(&product, NULL);
    product_free(&product);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_RIG(every_rank_applies_its_share),
        WITH_RIG(a_stage_that_an_adapter_leaves_alone_adds_nothing),
        WITH_RIG(magnitudes_are_in_the_table_and_never_ignored_unasked),
        WITH_RIG(a_batch_expires_when_a_task_of_it_leaves),
        WITH_RIG(after_a_failure_the_batch_has_no_entries),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
