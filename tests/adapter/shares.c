/* What each rank gets of a module, value by value, and where that lies in its pages. */
#include "adapter/base_model.h"

#include <kv/lora.h>

#define MOST_FEATURES 1024
#define RANDOM_CASES 200

/* The whole module's inputs or outputs that a rank has, in its order. */
struct features {
    uint32_t count;
    uint32_t whole[MOST_FEATURES];
};

static void take(struct features *features, uint32_t first, uint32_t count)
{
    assert_true(features->count + count <= MOST_FEATURES);
    while (count-- > 0)
        features->whole[features->count++] = first++;
}

static void check_values(const kv_lora_model *model, uint32_t rank, struct kv_lora_row row,
                         const struct features *in, const struct features *out)
{
    const struct kv_site *site = kv_site_find(model, row.layer, row.module);
    float *share = numbered_share(model, rank, row);
    const float *next = share;
    for (uint32_t line = 0; line < site->experts * row.rank; line++)
        for (uint32_t i = 0; i < in->count; i++)
            assert_int_equal(*next++, line * site->in + in->whole[i]);
    for (uint32_t expert = 0; expert < site->experts; expert++)
        for (uint32_t i = 0; i < out->count * row.rank; i++)
            assert_int_equal(*next++, FIRST_OF_B +
                                          (expert * site->out + out->whole[i / row.rank]) * row.rank +
                                          i % row.rank);
    for (uint32_t i = 0; i < site->experts * out->count; i++)
        assert_int_equal(*next++, FIRST_MAGNITUDE + i / out->count * site->out + out->whole[i % out->count]);
    free(share);
}

/* `divided` is what the rank must have of the side that is split; of the other it must have all. */
static void check_share(const kv_lora_model *model, uint32_t rank, uint32_t layer, kv_module module,
                        const struct features *divided)
{
    const struct kv_site *site = kv_site_find(model, layer, module);
    struct features other = {0};
    take(&other, 0, site->split == KV_SPLIT_IN ? site->out : site->in);
    const struct features *in = site->split == KV_SPLIT_IN ? divided : &other;
    const struct features *out = site->split == KV_SPLIT_IN ? &other : divided;

    kv_module_info info = {.size = sizeof info};
    assert_ok(kv_lora_model_get_module(model, rank, layer, module, &info));
    assert_int_equal(info.in, in->count);
    assert_int_equal(info.out, out->count);
    check_values(model, rank, (struct kv_lora_row){layer, module, 3, KV_ROW_HAS_MAGNITUDES}, in, out);
}

/* Takes pairs of the first feature and how many. */
#define assert_share(model, rank, layer, module, ...) \
    do { \
        const uint32_t pairs[] = {__VA_ARGS__}; \
        struct features features = {0}; \
        for (size_t pair = 0; pair < COUNT(pairs); pair += 2) \
            take(&features, pairs[pair], pairs[pair + 1]); \
        check_share(model, rank, layer, module, &features); \
    } while (0)

/* 8 query heads and 2 KV heads of 4 values. */
static kv_lora_model *small_model(kv_layout_options split)
{
    const kv_module_shape shapes[] = {
        SHAPE(.module = KV_ATTN_QKV, .in = 10, .out = 48, .split = KV_SPLIT_OUT,
              .parts = {{32, 8}, {8, 2}, {8, 2}}),
        SHAPE(.module = KV_CROSS_ATTN_QKV, .in = 10, .out = 48, .split = KV_SPLIT_OUT,
              .parts = {{16, 4}, {4, 1}, {4, 1}}, .groups = 2),
        SHAPE(.module = KV_ATTN_K, .in = 10, .out = 8, .split = KV_SPLIT_OUT, .parts = {{8, 2}}),
        SHAPE(.module = KV_ATTN_DENSE, .in = 32, .out = 10, .split = KV_SPLIT_IN, .parts = {{32, 8}}),
        SHAPE(.module = KV_MLP_GATE_UP, .in = 10, .out = 48, .split = KV_SPLIT_OUT,
              .parts = {{24, 0}, {24, 0}}),
        SHAPE(.module = KV_MOE_4H_TO_H, .in = 24, .out = 10, .experts = 3, .split = KV_SPLIT_IN),
        SHAPE(.module = KV_MOE_ROUTER, .in = 10, .out = 3),
    };
    split.layers = 3;
    return make_model(split, OPTIONS(.shapes = shapes, .shape_count = COUNT(shapes), .dtype = KV_F32));
}

static void a_rank_has_its_share_of_each_fused_part(void **state)
{
    (void)state;
    kv_lora_model *model = small_model(SPLIT(.tp = 2));
    assert_share(model, 0, 0, KV_ATTN_QKV, 0, 16, 32, 4, 40, 4);
    assert_share(model, 1, 2, KV_ATTN_QKV, 16, 16, 36, 4, 44, 4);
    assert_share(model, 1, 0, KV_CROSS_ATTN_QKV, 24, 24);
    assert_share(model, 1, 0, KV_MLP_GATE_UP, 12, 12, 36, 12);
    assert_share(model, 1, 0, KV_ATTN_DENSE, 16, 16);
    assert_share(model, 1, 0, KV_MOE_4H_TO_H, 12, 12);
    assert_share(model, 1, 0, KV_MOE_ROUTER, 0, 3);
    kv_lora_model_free(model);
}

static void beyond_the_kv_heads_keys_and_values_are_replicated_and_queries_are_not(void **state)
{
    (void)state;
    kv_lora_model *model = small_model(SPLIT(.tp = 4));
    assert_share(model, 1, 0, KV_ATTN_QKV, 8, 8, 32, 4, 40, 4);
    assert_share(model, 2, 0, KV_ATTN_QKV, 16, 8, 36, 4, 44, 4);
    assert_share(model, 1, 0, KV_CROSS_ATTN_QKV, 8, 8, 16, 4, 20, 4);
    assert_share(model, 2, 0, KV_CROSS_ATTN_QKV, 24, 8, 40, 4, 44, 4);
    assert_share(model, 1, 0, KV_ATTN_K, 0, 4);
    assert_share(model, 2, 0, KV_ATTN_K, 4, 4);
    kv_lora_model_free(model);
}

static void attention_dp_divides_heads_in_a_group_and_the_mlp_over_all(void **state)
{
    (void)state;
    kv_lora_model *model = small_model(SPLIT(.tp = 4, .dp_size = 2, .attention_dp = KV_ON));
    assert_share(model, 2, 0, KV_ATTN_QKV, 0, 16, 32, 4, 40, 4);
    assert_share(model, 3, 0, KV_ATTN_DENSE, 16, 16);
    assert_share(model, 2, 0, KV_MLP_GATE_UP, 12, 6, 36, 6);
    kv_lora_model_free(model);
}

static void a_stage_has_only_its_layers_and_context_ranks_are_alike(void **state)
{
    (void)state;
    kv_lora_model *model = small_model(SPLIT(.tp = 2, .cp = 2, .pp = 2));
    const struct kv_lora_row rows[] = {{1, KV_ATTN_K, 2, 0}, {2, KV_ATTN_K, 2, 0}};
    for (uint32_t rank = 0; rank < 8; rank++) {
        uint32_t stage = rank / 4;
        struct kv_spot spots[2];
        kv_module_info info = {.size = sizeof info};
        assert_share(model, rank, rows[stage].layer, KV_ATTN_K, rank % 2 * 4, 4);
        assert_fails(kv_lora_model_get_module(model, rank, rows[!stage].layer, KV_ATTN_K, &info),
                     KV_NOT_FOUND, "does not hold layer");
        assert_int_equal(kv_lora_rows_place(model, rank, rows, 2, spots), 1);
        assert_true(spots[stage].slot == 0 && spots[stage].slots > 0 && spots[!stage].slots == 0);
    }
    assert_int_equal(kv_lora_paging_of(model, 0).layers.end, 2);
    assert_int_equal(kv_lora_paging_of(model, 7).layers.first, 2);
    kv_lora_model_free(model);
}

/* Counts a part's heads through all groups, and deals them as kv-layout(7) deals KV heads. */
static bool has_head(uint32_t rank, uint32_t ranks, uint32_t head, uint32_t heads)
{
    return heads >= ranks ? head / (heads / ranks) == rank : rank / (ranks / heads) == head;
}

static struct features features_by_heads(const kv_module_shape *shape, uint32_t rank, uint32_t ranks)
{
    struct features features = {0};
    uint32_t next = 0;
    for (uint32_t group = 0; group < shape->groups; group++)
        for (const kv_module_part *part = shape->parts; part->length; part++)
            for (uint32_t head = 0; head < part->heads; head++, next += part->length / part->heads)
                if (has_head(rank, ranks, group * part->heads + head, (uint32_t)shape->groups * part->heads))
                    take(&features, next, part->length / part->heads);
    return features;
}

static void any_fused_module_follows_its_heads(void **state)
{
    (void)state;
    for (unsigned number = 0; number < RANDOM_CASES; number++) {
        seed_case(number);
        uint32_t ranks = PICK(1, 2, 4, 8, 16);
        kv_module_shape shape =
            SHAPE(.module = KV_MAMBA_IN_PROJ, .in = 1 + random_below(9), .experts = PICK(1, 1, 3),
                  .split = KV_SPLIT_OUT, .groups = PICK(1, 1, 2, 4));
        for (uint32_t i = 0, count = 1 + random_below(KV_MOST_PARTS - 1); i < count; i++) {
            uint32_t heads = PICK(1, 2, 4, 8);
            shape.parts[i] = (kv_module_part){heads * (1 + random_below(3)), heads};
            shape.out += shape.parts[i].length * (uint32_t)shape.groups;
        }
        kv_lora_model *model = make_model(SPLIT(.layers = 1, .tp = ranks),
                                          OPTIONS(.shapes = &shape, .shape_count = 1, .dtype = KV_F32));
        uint32_t rank = random_below(ranks);
        struct features features = features_by_heads(&shape, rank, ranks);
        check_share(model, rank, 0, KV_MAMBA_IN_PROJ, &features);
        kv_lora_model_free(model);
    }
}

static size_t draw_rows(const kv_lora_model *model, uint32_t lora_rank, struct kv_lora_row *rows)
{
    size_t count = 0;
    for (uint32_t layer = 0; layer < model->layout.depth; layer++)
        for (uint32_t column = 0; column < model->columns; column++)
            rows[count++] = (struct kv_lora_row){layer, model->module_of[column],
                                                 lora_rank ? lora_rank : PICK(1, 5, 8, 33, 64),
                                                 lora_rank ? 0 : PICK(0, KV_ROW_HAS_MAGNITUDES)};
    return count;
}

static void rows_neither_overlap_nor_cross_a_page(void **state)
{
    (void)state;
    for (unsigned number = 0; number < RANDOM_CASES; number++) {
        seed_case(number);
        kv_lora_model *model = small_model(SPLIT(.tp = PICK(1, 2, 4), .pp = PICK(1, 2, 3)));
        uint32_t rank = random_below(kv_layout_ranks(&model->layout));
        struct kv_lora_paging paging = kv_lora_paging_of(model, rank);
        struct kv_lora_row rows[3 * KV_MODULE_END];
        struct kv_spot spots[COUNT(rows)];
        assert_int_equal(
            kv_lora_rows_place(model, rank, rows, draw_rows(model, model->optimal_rank, rows), NULL), 1);

        size_t count = draw_rows(model, 0, rows);
        uint32_t pages = kv_lora_rows_place(model, rank, rows, count, spots);
        uint64_t end = 0;
        for (const struct kv_spot *spot = spots; spot < spots + count; spot++) {
            if (!spot->slots)
                continue;
            uint64_t start = spot->page * paging.page_bytes + spot->slot * paging.slot_values * sizeof(float);
            assert_true(start >= end && start % 16 == 0);
            end = start + (spot->a_values + spot->b_values + spot->magnitudes) * sizeof(float);
            assert_true(end <= (spot->page + 1) * paging.page_bytes);
        }
        assert_int_equal(kv_divide_up(end, paging.page_bytes), pages);
        kv_lora_model_free(model);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_rank_has_its_share_of_each_fused_part),
        cmocka_unit_test(beyond_the_kv_heads_keys_and_values_are_replicated_and_queries_are_not),
        cmocka_unit_test(attention_dp_divides_heads_in_a_group_and_the_mlp_over_all),
        cmocka_unit_test(a_stage_has_only_its_layers_and_context_ranks_are_alike),
        cmocka_unit_test(any_fused_module_follows_its_heads),
        cmocka_unit_test(rows_neither_overlap_nor_cross_a_page),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
