/* Page geometry, slots and placement, against the values in TensorRT-LLM's own tests. */
#include "adapter/base_model.h"
#include "base/json_reader.h"
#include "lora/tier.h"

#include <stdio.h>

#define MOST_ROWS 32

static int load_vectors(void **state)
{
    char path[4096];
    json_t *vectors = NULL;
    snprintf(path, sizeof path, "%s/tensorrt-llm-vectors.json",
             getenv("KV_TEST_DATA") ? getenv("KV_TEST_DATA") : "");
    kv_status status = kv_json_load(path, &vectors);
    *state = vectors;
    return status && status != KV_NOT_FOUND;
}

static int free_vectors(void **state)
{
    json_decref(*state);
    return 0;
}

static const json_t *vector(void **state, const char *name)
{
    if (!*state)
        skip_because("KV_TEST_DATA names no folder with TensorRT-LLM's test values");
    return json_object_get(*state, name);
}

static const json_t *list_of(size_t count, const json_t *list)
{
    assert_int_equal(json_array_size(list), count);
    return list;
}

static uint32_t field(const json_t *object, const char *key)
{
    return (uint32_t)json_integer_value(json_object_get(object, key));
}

static uint32_t column(const json_t *row, size_t index)
{
    return (uint32_t)json_integer_value(json_array_get(row, index));
}

static kv_lora_model *test_model(void **state, uint64_t max_rank, uint64_t optimal_rank)
{
    const json_t *about = vector(state, "lora_test_model");
    kv_module_shape shapes[13];
    size_t i;
    const json_t *module;
    json_array_foreach (list_of(COUNT(shapes), json_object_get(about, "modules")), i, module) {
        bool splits_in = strcmp(json_string_value(json_object_get(module, "tp_split")), "in") == 0;
        shapes[i] = SHAPE(.module = field(module, "id"), .in = field(module, "in"),
                          .out = field(module, "out"), .split = splits_in ? KV_SPLIT_IN : KV_SPLIT_OUT);
    }
    return make_model(SPLIT(.layers = field(about, "layers"), .tp = field(about, "tp")),
                      OPTIONS(.shapes = shapes, .shape_count = COUNT(shapes), .dtype = KV_F32,
                              .max_rank = max_rank, .optimal_rank = optimal_rank));
}

static struct kv_lora_paging paging_in(const json_t *test)
{
    return (struct kv_lora_paging){.slot_values = field(test, "page_width"),
                                   .slots_per_page = field(test, "slots_per_page")};
}

static kv_tier_size host_size(const json_t *test)
{
    return (kv_tier_size){field(test, "host_cache_size"), field(test, "num_host_module_layer"), 0};
}

static kv_tier_size device_size(const json_t *test)
{
    return (kv_tier_size){.module_layers = field(test, "num_device_module_layer")};
}

static void pages_have_their_geometry_and_number(void **state)
{
    size_t i;
    const json_t *test;
    json_array_foreach (list_of(2, json_object_get(vector(state, "lora_page_config"), "cases")), i, test) {
        const json_t *expected = json_object_get(test, "expect");
        kv_lora_model *model =
            test_model(state, field(test, "max_adapter_size"), field(test, "optimal_adapter_size"));
        kv_lora_geometry geometry = {.size = sizeof geometry};
        assert_ok(kv_lora_model_get_geometry(model, 0, &geometry));
        assert_int_equal(geometry.slot_values, field(expected, "page_width"));
        assert_int_equal(geometry.slots_per_page, field(expected, "slots_per_page"));
        assert_int_equal(geometry.page_bytes, geometry.slot_values * geometry.slots_per_page * sizeof(float));

        struct kv_lora_paging paging = kv_lora_paging_of(model, 0);
        assert_int_equal(kv_tier_count_pages(host_size(test), &paging, 0), field(expected, "host_pages"));
        assert_int_equal(kv_tier_count_pages(device_size(test), &paging, 0), field(expected, "device_pages"));
        kv_lora_model_free(model);
    }
}

static void sizes_give_their_slots(void **state)
{
    size_t i;
    const json_t *test;
    json_array_foreach (list_of(3, json_object_get(vector(state, "lora_max_num_slots"), "cases")), i, test) {
        const json_t *expected = json_object_get(test, "expect");
        uint64_t width = field(test, "page_width");
        struct kv_lora_paging paging = {.slot_values = width,
                                        .slots_per_page = 1,
                                        .page_bytes = width * field(test, "elem_bytes"),
                                        .widest = field(test, "max_1d_mod_size")};
        assert_int_equal(kv_tier_count_slots(host_size(test), &paging, 0), field(expected, "host_slots"));
        assert_int_equal(kv_tier_count_slots(device_size(test), &paging, 0), field(expected, "device_slots"));
    }
}

/* Each row has its module, layer and rank from the column `first` on. */
static size_t read_rows(const json_t *table, size_t first, struct kv_lora_row *rows)
{
    size_t i;
    const json_t *row;
    assert_in_range(json_array_size(table), 1, MOST_ROWS);
    json_array_foreach (table, i, row)
        rows[i] = (struct kv_lora_row){column(row, first + 1), column(row, first), column(row, first + 2), 0};
    return json_array_size(table);
}

static void rows_take_their_pages(void **state)
{
    const json_t *about = vector(state, "lora_num_pages");
    const json_t *sizes = json_object_get(about, "module_0");
    kv_module_shape shape = SHAPE(.in = field(sizes, "in"), .out = field(sizes, "out"));
    kv_lora_model *model =
        make_model(SPLIT(.layers = field(about, "layers")), OPTIONS(.shapes = &shape, .shape_count = 1));
    struct kv_lora_paging paging = paging_in(about);
    size_t i;
    const json_t *test;
    json_array_foreach (list_of(5, json_object_get(about, "cases")), i, test) {
        struct kv_lora_row rows[MOST_ROWS];
        size_t count = read_rows(json_object_get(test, "rows"), 0, rows);
        assert_int_equal(kv_lora_rows_place_in(model, 0, &paging, rows, count, NULL),
                         field(test, "expect_pages"));
    }
    kv_lora_model_free(model);
}

static void rows_lie_in_their_slots(void **state)
{
    enum { PAGE, SLOT, IN_SIZE, OUT_SIZE, MODULE, LAYER, RANK, SLOTS };
    kv_lora_model *model = test_model(state, 0, 0);
    size_t i;
    const json_t *test;
    json_array_foreach (list_of(2, vector(state, "lora_placement")), i, test) {
        const json_t *table = json_object_get(test, "expect");
        struct kv_lora_paging paging = paging_in(test);
        struct kv_lora_row rows[MOST_ROWS];
        struct kv_spot spots[MOST_ROWS];
        size_t count = read_rows(table, MODULE, rows);
        assert_ok(kv_lora_rows_check(model, rows, count));
        kv_lora_rows_place_in(model, 0, &paging, rows, count, spots);
        for (size_t row = 0; row < count; row++) {
            const json_t *expected = json_array_get(table, row);
            assert_int_equal(spots[row].page, column(expected, PAGE));
            assert_int_equal(spots[row].slot, column(expected, SLOT));
            assert_int_equal(spots[row].a_values, column(expected, IN_SIZE));
            assert_int_equal(spots[row].b_values, column(expected, OUT_SIZE));
            assert_int_equal(spots[row].slots, column(expected, SLOTS));
        }
    }
    kv_lora_model_free(model);
}

static void ranks_get_their_columns(void **state)
{
    const json_t *about = vector(state, "lora_column_split");
    size_t i;
    const json_t *test;
    json_array_foreach (list_of(2, json_object_get(about, "cases")), i, test) {
        const json_t *sizes = json_object_get(test, "shape");
        kv_module_shape shape =
            SHAPE(.module = KV_ATTN_DENSE, .in = column(sizes, 1), .out = 1, .split = KV_SPLIT_IN);
        kv_lora_model *model = make_model(SPLIT(.layers = 1, .tp = field(about, "tp")),
                                          OPTIONS(.shapes = &shape, .shape_count = 1, .dtype = KV_F32));
        for (uint32_t rank = 0; rank < 2; rank++) {
            const json_t *expected = list_of(6, json_array_get(json_object_get(test, "expect"), rank));
            float *share =
                numbered_share(model, rank, (struct kv_lora_row){0, KV_ATTN_DENSE, column(sizes, 0), 0});
            for (size_t at = 0; at < json_array_size(expected); at++)
                assert_int_equal(column(json_object_get(about, "input"), (size_t)share[at]),
                                 column(expected, at));
            free(share);
        }
        kv_lora_model_free(model);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pages_have_their_geometry_and_number),
        cmocka_unit_test(sizes_give_their_slots),
        cmocka_unit_test(rows_take_their_pages),
        cmocka_unit_test(rows_lie_in_their_slots),
        cmocka_unit_test(ranks_get_their_columns),
    };
    return cmocka_run_group_tests(tests, load_vectors, free_vectors);
}
