/* TensorRT-LLM's test values, through a real cache. */
#include "base/json_reader.h"
#include "lora/cache.h"
#include "rig.h"

#include <stdio.h>

enum column { PAGE, SLOT, IN_SIZE, OUT_SIZE, MODULE, LAYER, RANK };

static json_t *vectors;

static int load_vectors(void **state)
{
    (void)state;
    char path[4096];
    snprintf(path, sizeof path, "%s/tensorrt-llm-vectors.json",
             getenv("KV_TEST_DATA") ? getenv("KV_TEST_DATA") : "");
    kv_status status = kv_json_load(path, &vectors);
    return status && status != KV_NOT_FOUND;
}

static int free_vectors(void **state)
{
    (void)state;
    json_decref(vectors);
    return 0;
}

static const json_t *at(const json_t *object, const char *key)
{
    if (!vectors)
        skip_because("KV_TEST_DATA names no folder with TensorRT-LLM's test values");
    assert_non_null(json_object_get(object, key));
    return json_object_get(object, key);
}

static uint32_t number(const json_t *object, const char *key)
{
    return (uint32_t)json_integer_value(at(object, key));
}

static uint32_t item(const json_t *array, size_t index)
{
    return (uint32_t)json_integer_value(json_array_get(array, index));
}

static bool is_text(const json_t *value, const char *text)
{
    return strcmp(json_string_value(value), text) == 0;
}

struct id {
    char text[16];
};

static struct id id_of(uint32_t task)
{
    struct id id;
    snprintf(id.text, sizeof id.text, "%u", task);
    return id;
}

static void open_test_model(struct setup setup)
{
    static kv_module_shape shapes[16];
    const json_t *model = at(vectors, "lora_test_model");
    setup.shapes = shapes;
    setup.shape_count = json_array_size(at(model, "modules"));
    for (size_t i = 0; i < setup.shape_count; i++) {
        const json_t *module = json_array_get(at(model, "modules"), i);
        shapes[i] = (kv_module_shape){
            sizeof *shapes, number(module, "id"), .in = number(module, "in"), number(module, "out"),
            .split = is_text(at(module, "tp_split"), "in") ? KV_SPLIT_IN : KV_SPLIT_OUT};
    }
    setup.layers = number(model, "layers");
    setup.tp = number(model, "tp");
    setup.dtype = KV_F32;
    open_rig_as(setup);
}

static struct weights *test_weights(size_t placement)
{
    const json_t *expected = at(json_array_get(at(vectors, "lora_placement"), placement), "expect");
    struct kv_lora_row rows[MOST_ROWS];
    for (size_t i = 0; i < json_array_size(expected); i++) {
        const json_t *row = json_array_get(expected, i);
        rows[i] = (struct kv_lora_row){item(row, LAYER), item(row, MODULE), item(row, RANK), 0};
    }
    return weights_of_rows(rows, json_array_size(expected), 1);
}

static const kv_lora_table *table_of(uint64_t request)
{
    const kv_lora_table *table;
    assert_ok(kv_lora_ensure(rig.batch, &(kv_lora_entry){request, 1}, 1, 0, &table, NULL));
    return table;
}

static void check_placement(size_t index)
{
    const json_t *placement = json_array_get(at(vectors, "lora_placement"), index);
    struct weights *weights = test_weights(index);
    assert_ok(add(1, "1", weights, 0));
    const kv_lora_table *table = table_of(1);
    assert_int_equal(count_wrong_in_table(weights, table), 0);

    const char *first = kv_lora_lookup(table, 0, KV_ATTN_QKV)->a;
    uint64_t slot_bytes = number(placement, "page_width") * sizeof(float);
    assert_int_equal(json_array_size(at(placement, "expect")), 26);
    for (size_t i = 0; i < 26; i++) {
        const json_t *row = json_array_get(at(placement, "expect"), i);
        const kv_lora_weights *found = kv_lora_lookup(table, item(row, LAYER), (kv_module)item(row, MODULE));
        assert_int_equal(found->page, item(row, PAGE));
        assert_int_equal(found->slot, item(row, SLOT));
        assert_int_equal(found->rank, item(row, RANK));
        assert_ptr_equal(found->a, first + found->page * rig.geometry.page_bytes + found->slot * slot_bytes);
        assert_ptr_equal(found->b, (const float *)found->a + item(row, IN_SIZE));
    }
}

static void rows_lie_where_the_manager_puts_them(void **state)
{
    (void)state;
    open_test_model((struct setup){.host_pages = 4, 2});
    const json_t *placement = json_array_get(at(vectors, "lora_placement"), 1);
    assert_int_equal(rig.geometry.slot_values, number(placement, "page_width"));
    assert_int_equal(rig.geometry.slots_per_page, number(placement, "slots_per_page"));
    check_placement(1);
}

/* No model has this geometry, which TensorRT-LLM's test sets by hand too. */
static void a_row_that_does_not_fit_starts_a_page(void **state)
{
    (void)state;
    open_test_model((struct setup){.host_pages = 4, 2});
    const json_t *placement = json_array_get(at(vectors, "lora_placement"), 0);
    rig.cache->paging.slot_values = number(placement, "page_width");
    rig.cache->paging.slots_per_page = number(placement, "slots_per_page");
    check_placement(0);
}

static void open_sized_by(const json_t *test)
{
    uint32_t layers = number(test, "num_host_module_layer");
    open_test_model((struct setup){
        .options = {.host = {layers ? 0 : number(test, "host_cache_size"), .module_layers = layers},
                    .device.module_layers = number(test, "num_device_module_layer")},
        .max_rank = number(test, "max_adapter_size"),
        .optimal_rank = number(test, "optimal_adapter_size"),
    });
}

static void tiers_have_as_many_pages(void **state)
{
    const json_t *cases = at(at(vectors, "lora_page_config"), "cases");
    assert_int_equal(json_array_size(cases), 2);
    for (size_t i = 0; i < json_array_size(cases); i++) {
        const json_t *expected = at(json_array_get(cases, i), "expect");
        open_sized_by(json_array_get(cases, i));
        assert_int_equal(cache_info().host.pages, number(expected, "host_pages"));
        assert_int_equal(cache_info().device.pages, number(expected, "device_pages"));
        close_rig(state);
    }
}

static void requests_fill_the_device_and_then_the_host(void **state)
{
    (void)state;
    const json_t *test = at(vectors, "lora_capacity");
    open_sized_by(test);
    struct weights *weights = test_weights(1);
    uint32_t reaching = number(at(test, "expect"), "first_requests_that_reach_device");
    uint32_t request = 0;
    for (; cache_info().host.free_pages; request++) {
        assert_ok(add(request, id_of(request).text, weights, KV_LORA_PREFETCH));
        assert_int_equal(ensure(request, weights, 0), request < reaching ? KV_OK : KV_FULL);
    }
    assert_true(request > reaching);
    assert_fails(add(request, id_of(request).text, weights, 0), KV_FULL, "host tier");
}

/* The test's claims are tasks of so many pages. */
static void released_pages_are_claimed_again(void **state)
{
    (void)state;
    const json_t *test = at(vectors, "lora_page_allocator");
    open_rig(.host_pages = number(test, "pages"));
    assert_int_equal(json_array_size(at(test, "steps")), 5);
    for (uint32_t i = 0; i < json_array_size(at(test, "steps")); i++) {
        const json_t *step = json_array_get(at(test, "steps"), i);
        if (json_object_get(step, "release")) {
            mark(item(at(step, "release"), 0), KV_REQUEST_DONE); /* request 0 has page 0 */
            continue;
        }
        struct weights *weights = weights_of_pages(number(step, "claim"));
        assert_int_equal(add(i, id_of(i).text, weights, 0),
                         json_is_null(at(step, "expect")) ? KV_FULL : KV_OK);
        for (size_t page = 0; page < json_array_size(at(step, "expect")); page++) {
            const struct kv_lora_row *row = &weights->rows[page];
            assert_int_equal(kv_lora_lookup(table_of(i), row->layer, (kv_module)row->module)->page,
                             item(at(step, "expect"), page));
        }
    }
}

static void a_missing_task_has_a_status_of_its_own(void **state)
{
    (void)state;
    open_test_model((struct setup){.host_pages = 2, 1});
    const json_t *cases = at(at(vectors, "lora_missing_task"), "cases");
    assert_int_equal(json_array_size(cases), 3);
    for (size_t i = 0; i < json_array_size(cases); i++) {
        const json_t *test = json_array_get(cases, i);
        struct id id = id_of(number(test, "task"));
        assert_int_equal(add(i, json_is_null(at(test, "task")) ? NULL : id.text,
                             json_is_true(at(test, "weights")) ? test_weights(1) : NULL, 0),
                         is_text(at(test, "expect"), "ok") ? KV_OK : KV_NOT_CACHED);
    }
}

/* Keeps each task's requests in ascending order. */
static void note_request(void *listing, const char *task, uint64_t request)
{
    if (!json_object_get(listing, task))
        json_object_set_new(listing, task, json_array());
    json_t *requests = json_object_get(listing, task);
    size_t place = 0;
    while (place < json_array_size(requests) && item(requests, place) < request)
        place++;
    json_array_insert_new(requests, place, json_integer((json_int_t)request));
}

static void check_listing(kv_request_state state, const json_t *expected)
{
    json_t *listing = json_object();
    assert_ok(kv_lora_list_requests(rig.cache, state, note_request, listing));
    assert_true(json_equal(listing, expected));
    json_decref(listing);
}

static void check_states(const json_t *expected)
{
    check_listing(KV_REQUEST_ACTIVE, at(expected, "active"));
    check_listing(KV_REQUEST_PAUSED, at(expected, "paused"));
    if (!json_object_get(expected, "cached"))
        return;
    uint64_t state = task_info("1234").state;
    assert_int_equal(!!(state & KV_TASK_CACHED), json_is_true(at(expected, "cached")));
    assert_int_equal(!!(state & KV_TASK_DONE), json_is_true(at(expected, "host_done")));
    assert_int_equal(!!(state & KV_TASK_DEVICE_DONE), json_is_true(at(expected, "device_done")));
}

static kv_status take_step(const json_t *operation, struct weights *weights)
{
    static const char *const marks[] = {"", "activate", "pause", "finish"};
    const json_t *verb = json_array_get(operation, 0);
    struct id task = id_of(item(operation, 1));
    uint64_t request = item(operation, 2);
    for (kv_request_state state = KV_REQUEST_ACTIVE; state <= KV_REQUEST_DONE; state++)
        if (is_text(verb, marks[state]))
            return kv_lora_mark(rig.cache, request, task.text, state, NULL);
    if (is_text(verb, "ensure_batch"))
        return ensure(request, weights, 0);
    assert_true(is_text(verb, "add_with_weights") || is_text(verb, "add_without_weights"));
    return add(request, task.text, is_text(verb, "add_with_weights") ? weights : NULL, 0);
}

static void tasks_go_through_the_same_states(void **state)
{
    const json_t *steps = at(at(vectors, "lora_task_states"), "steps");
    assert_int_equal(json_array_size(steps), 11);
    for (uint64_t device_pages = 0; device_pages <= 1; device_pages++) {
        open_test_model((struct setup){.host_pages = 2, device_pages});
        struct weights *weights = test_weights(1);
        for (size_t i = 0; i < json_array_size(steps); i++) {
            const json_t *step = json_array_get(steps, i);
            assert_ok(take_step(at(step, "op"), weights));
            if (json_object_get(step, "expect"))
                check_states(at(step, "expect"));
        }
        close_rig(state);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_RIG(rows_lie_where_the_manager_puts_them),
        WITH_RIG(a_row_that_does_not_fit_starts_a_page),
        WITH_RIG(tiers_have_as_many_pages),
        WITH_RIG(requests_fill_the_device_and_then_the_host),
        WITH_RIG(released_pages_are_claimed_again),
        WITH_RIG(a_missing_task_has_a_status_of_its_own),
        WITH_RIG(tasks_go_through_the_same_states),
    };
    return cmocka_run_group_tests(tests, load_vectors, free_vectors);
}
