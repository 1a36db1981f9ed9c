/* The cache against an engine's streams and graphs. The stand-in runs a stream's work only when something
 * waits for it, so pages that are reused too early give wrong outputs here. */
#include "gpu/engine.h"
#include "lora/batch.h"
#include "product.h"

static struct engine engine;
static struct weights *first;
static struct weights *second;
static struct product product;

static void catch_up(void)
{
    assert_cuda(kv_cuda.cuStreamSynchronize(engine.stream));
}

static int start_engine(void **state)
{
    (void)state;
    engine_start(&engine, 0);
    rig.stream = engine.stream;
    return 0;
}

static void close_all(void)
{
    catch_up();
    product_free(&product);
    product = (struct product){0};
    close_rig(NULL);
}

static int stop_engine(void **state)
{
    (void)state;
    engine_resume(&engine);
    close_all();
    engine_stop(&engine);
    return 0;
}

/* Requests 1 and 2 are of the tasks "a" and "b". */
#define open_with_two_tasks(...) (open_rig(.host_pages = 4, __VA_ARGS__), add_two_tasks())
static void add_two_tasks(void)
{
    first = weights_of_pages(1);
    second = weights_of_pages(1);
    product = product_create(0, KV_ATTN_Q, .tokens = 1);
    assert_ok(add(1, "a", first, 0));
    assert_ok(add(2, "b", second, 0));
    settle();
}

enum way { FINISHING, PAUSING, RESETTING, RESETTING_IN_A_BATCH, EVICTING, REPLACING, PREFETCHING, WAYS };

static void give_its_page_to_the_second(enum way way)
{
    if (way == RESETTING)
        assert_ok(kv_lora_reset_device(rig.cache, rig.stream));
    else if (way != RESETTING_IN_A_BATCH)
        mark(1, way == PAUSING ? KV_REQUEST_PAUSED : KV_REQUEST_DONE);
    if (way == EVICTING)
        assert_ok(kv_lora_evict(rig.cache, "a"));
    if (way == REPLACING || way == PREFETCHING)
        assert_ok(load(way == REPLACING ? "a" : "b", second, KV_LORA_REPLACE | KV_LORA_PREFETCH));
    settle();
    assert_ok(ensure(2, second, way == RESETTING_IN_A_BATCH ? KV_LORA_RESET_DEVICE : 0));
}

static void pages_stay_until_the_queued_work_is_done(void **state)
{
    (void)state;
    for (enum way way = 0; way < WAYS; way++) {
        open_with_two_tasks(.device_pages = 1);
        assert_ok(ensure(1, first, 0));
        assert_ok(product_apply(&product, rig.batch, rig.stream));
        give_its_page_to_the_second(way);
        catch_up();
        assert_product(&product, first);
        close_all();
    }
}

static void so_they_do_for_work_that_came_after_the_mark(void **state)
{
    (void)state;
    open_with_two_tasks(.device_pages = 1);
    assert_ok(ensure(1, first, 0));
    mark(1, KV_REQUEST_DONE);
    catch_up();
    assert_ok(product_apply(&product, rig.batch, rig.stream));
    assert_ok(ensure(2, second, 0));
    catch_up();
    assert_product(&product, first);
}

static void and_for_a_request_that_was_not_the_last_on_another_stream(void **state)
{
    (void)state;
    open_with_two_tasks(.device_pages = 1);
    assert_ok(add(3, "a", NULL, 0));
    assert_ok(ensure(1, first, 0));
    assert_ok(product_apply(&product, rig.batch, rig.stream));
    mark(1, KV_REQUEST_DONE);
    assert_ok(kv_lora_mark(rig.cache, 3, NULL, KV_REQUEST_DONE, NULL));
    assert_ok(load("b", NULL, KV_LORA_PREFETCH));
    settle();
    catch_up();
    assert_tasks(KV_TASK_ON_DEVICE, "b");
    assert_product(&product, first);
}

static void a_stalled_stream_costs_a_timeout_and_no_result(void **state)
{
    (void)state;
    open_with_two_tasks(.device_pages = 1);
    assert_ok(ensure(1, first, 0));
    engine_stall(&engine);
    assert_ok(product_apply(&product, rig.batch, rig.stream));
    mark(1, KV_REQUEST_DONE);
    rig.cache->timeout = KV_SECOND / 50;
    assert_fails(ensure(2, second, 0), KV_TIMEOUT, "the engine's stream");
    assert_fails(ensure(2, second, 0), KV_TIMEOUT, "the engine's stream");
    rig.cache->timeout = 60 * KV_SECOND;
    engine_resume(&engine);
    assert_ok(ensure(2, second, 0));
    assert_product(&product, first);
}

static void a_copy_that_a_failed_batch_has_left_holds_up_nobody(void **state)
{
    (void)state;
    open_with_two_tasks(.device_pages = 2);
    struct weights *large = weights_of_pages(2);
    assert_ok(add(3, "c", large, 0));
    assert_ok(ensure(3, large, 0));
    engine_stall(&engine);
    mark(3, KV_REQUEST_PAUSED);
    rig.cache->timeout = KV_SECOND / 50;
    assert_fails(kv_lora_ensure(rig.batch, (kv_lora_entry[]){{1, 1}, {2, 1}}, 2, 0, NULL, rig.stream),
                 KV_TIMEOUT, "copying task");
    rig.cache->timeout = 10 * KV_SECOND;
    engine_resume(&engine);
    assert_ok(ensure(3, large, KV_LORA_RESET_DEVICE));
}

/* It is stalled for as many batches as an engine can be ahead, so those must not wait. */
static void each_batch_keeps_its_plan_however_far_the_stream_is_behind(void **state)
{
    (void)state;
    open_with_two_tasks(.device_pages = 2);
    struct product products[2 * KV_PLANS_AHEAD + 3];
    for (size_t i = 0; i < COUNT(products); i++)
        products[i] = product_create(0, KV_ATTN_Q, .tokens = 1);
    engine_stall(&engine);
    for (size_t i = 0; i < COUNT(products); i++) {
        if (i == KV_PLANS_AHEAD)
            engine_resume(&engine);
        assert_ok(kv_lora_ensure(rig.batch, &(kv_lora_entry){i % 3 ? 1 : 2, 1}, 1, 0, NULL, rig.stream));
        assert_ok(product_apply(&products[i], rig.batch, rig.stream));
    }
    catch_up();
    for (size_t i = 0; i < COUNT(products); i++) {
        assert_product(&products[i], i % 3 ? first : second);
        product_free(&products[i]);
    }
}

static void a_batch_can_go_while_its_plan_is_on_the_way(void **state)
{
    (void)state;
    open_with_two_tasks(.device_pages = 1);
    assert_ok(ensure(1, first, 0));
    close_cache();
    catch_up();
}

static CUgraphExec capture_product(void)
{
    engine_begin_capture(&engine);
    kv_status status = product_apply(&product, rig.batch, rig.stream);
    CUgraphExec graph = engine_end_capture(&engine);
    assert_ok(status);
    return graph;
}

static void replay(CUgraphExec graph, const kv_lora_entry *entries, const struct weights *const *weights,
                   size_t count)
{
    product_restore(&product);
    assert_cuda(driver.cuGraphLaunch(graph, engine.stream));
    catch_up();
    assert_int_equal(count_wrong_outputs(&product, entries, weights, count), 0);
}

static void a_graph_serves_later_batches_of_other_tasks_ranks_and_sizes(void **state)
{
    (void)state;
    seed_case(0);
    open_rig(.host_pages = 32, 12);
    product = product_create(1, KV_ATTN_V, .tokens = 40, .dtype = KV_BF16);
    CUgraphExec graph = capture_product(); /* before the batch has had any entry */
    replay(graph, NULL, NULL, 0);

    const struct weights *tasks[6];
    for (uint32_t i = 0; i < COUNT(tasks); i++) {
        struct weights *weights = i ? weights_of_rank(i < 5 ? i : 1) : weights_of_pages(1);
        assert_ok(add(i, (char[]){(char)('a' + i), 0}, weights, 0));
        tasks[i] = weights;
    }
    for (uint32_t turn = 0; turn < 12; turn++) {
        kv_lora_entry entries[3];
        const struct weights *weights[COUNT(entries)];
        for (size_t i = 0; i < COUNT(entries); i++) {
            entries[i] = (kv_lora_entry){random_below(COUNT(tasks)), i ? PICK(0, 1, 11) : PICK(1, 18)};
            weights[i] = tasks[entries[i].request];
        }
        assert_ok(kv_lora_ensure(rig.batch, entries, 1 + turn % 3, KV_LORA_RESET_DEVICE, NULL, rig.stream));
        replay(graph, entries, weights, 1 + turn % 3);
    }
    assert_fails(ensure(99, NULL, 0), KV_NOT_FOUND, "request 99");
    replay(graph, NULL, NULL, 0);
    assert_cuda(driver.cuGraphExecDestroy(graph));
}

static void a_graphs_pages_stay_too_and_it_is_given_no_magnitudes(void **state)
{
    (void)state;
    open_with_two_tasks(.device_pages = 1);
    CUgraphExec graph = capture_product();
    assert_ok(ensure(1, first, 0));
    assert_cuda(driver.cuGraphLaunch(graph, engine.stream));
    give_its_page_to_the_second(FINISHING);
    catch_up();
    assert_product(&product, first);

    assert_ok(
        add(3, "c", weights_of_rows(&(struct kv_lora_row){0, KV_ATTN_Q, 1, KV_ROW_HAS_MAGNITUDES}, 1, 1), 0));
    assert_fails(ensure(3, NULL, KV_LORA_RESET_DEVICE), KV_UNSUPPORTED, "a graph has captured");
    assert_cuda(driver.cuGraphExecDestroy(graph));
}

#define assert_refuses_capture(call) \
    do { \
        engine_begin_capture(&engine); \
        kv_status status = (call); \
        assert_cuda(driver.cuGraphExecDestroy(engine_end_capture(&engine))); \
        assert_fails(status, KV_INVALID, "captured"); \
    } while (0)

static void the_hosts_part_refuses_a_capture(void **state)
{
    (void)state;
    open_with_two_tasks(.device_pages = 2);
    assert_ok(ensure(1, first, 0));
    assert_refuses_capture(ensure(2, second, 0));
    assert_refuses_capture(kv_lora_mark(rig.cache, 1, NULL, KV_REQUEST_DONE, rig.stream));
    assert_refuses_capture(kv_lora_reset_device(rig.cache, rig.stream));
    assert_tasks(KV_TASK_ON_DEVICE, "a");
    assert_tasks(KV_TASK_DEVICE_DONE, "");
}

static void a_request_that_is_not_on_the_device_costs_no_call(void **state)
{
    (void)state;
    require_stand_in();
    open_with_two_tasks(.device_pages = 1);
    unsigned long calls = driver.fake_gpu_calls("*");
    mark(1, KV_REQUEST_DONE);
    mark(99, KV_REQUEST_DONE);
    assert_int_equal(driver.fake_gpu_calls("*"), calls);
}

static kv_status serve_in_a_new_cache(void)
{
    KV_TRY(reopen_cache(rig.setup.options));
    KV_TRY(add(1, "a", first, 0));
    KV_TRY(kv_lora_ensure(rig.batch, &(kv_lora_entry){1, 1}, 1, KV_LORA_RESET_DEVICE, NULL, rig.stream));
    KV_TRY(product_apply(&product, rig.batch, rig.stream));
    return kv_lora_mark(rig.cache, 1, NULL, KV_REQUEST_DONE, rig.stream);
}

/* The stand-in reports whatever is leaked. */
static void the_driver_may_fail_at_any_call(void **state)
{
    (void)state;
    require_stand_in();
    open_with_two_tasks(.device_pages = 1);
    unsigned long nth = 1;
    for (bool has_fired = true; has_fired; nth++) {
        close_cache();
        driver.fake_gpu_fail("*", nth, CUDA_ERROR_OUT_OF_MEMORY);
        kv_status status = serve_in_a_new_cache();
        has_fired = driver.fake_gpu_failure_fired();
        driver.fake_gpu_fail(NULL, 0, 0);
        assert_true(!status || has_fired);
        catch_up();
        product_restore(&product);
        if (!rig.batch)
            continue;
        mark(1, KV_REQUEST_DONE);
        assert_ok(add(2, "b", second, 0));
        assert_ok(ensure(2, second, 0));
        assert_ok(product_apply(&product, rig.batch, rig.stream));
        catch_up();
        assert_product(&product, second);
    }
    assert_true(nth > 20);
}

#define WITH_ENGINE(test) cmocka_unit_test_setup_teardown(test, start_engine, stop_engine)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_ENGINE(pages_stay_until_the_queued_work_is_done),
        WITH_ENGINE(so_they_do_for_work_that_came_after_the_mark),
        WITH_ENGINE(and_for_a_request_that_was_not_the_last_on_another_stream),
        WITH_ENGINE(a_stalled_stream_costs_a_timeout_and_no_result),
        WITH_ENGINE(a_copy_that_a_failed_batch_has_left_holds_up_nobody),
        WITH_ENGINE(each_batch_keeps_its_plan_however_far_the_stream_is_behind),
        WITH_ENGINE(a_batch_can_go_while_its_plan_is_on_the_way),
        WITH_ENGINE(a_graph_serves_later_batches_of_other_tasks_ranks_and_sizes),
        WITH_ENGINE(a_graphs_pages_stay_too_and_it_is_given_no_magnitudes),
        WITH_ENGINE(the_hosts_part_refuses_a_capture),
        WITH_ENGINE(a_request_that_is_not_on_the_device_costs_no_call),
        WITH_ENGINE(the_driver_may_fail_at_any_call),
    };
    setenv("KV_TEST_DEVICE", "cuda:0", true);
    return cmocka_run_group_tests(tests, start_driver, leave_scratch_folder);
}
