/* A step takes no memory, and other calls survive the lack of it. */
#include "product.h"
#include "sequences/allocations.h"

static int tear_down(void **state)
{
    allocations_resume();
    return close_rig(state);
}

/* The device holds one of the two tasks, so each step evicts and copies. */
static void steps_allocate_nothing(void **state)
{
    (void)state;
    open_rig(.host_pages = 2, 1);
    struct weights *weights[] = {weights_of_pages(1), weights_of_pages(1)};
    struct product product = product_create(0, KV_ATTN_Q, .tokens = 1);
    assert_ok(load("a", weights[0], 0));
    assert_ok(load("b", weights[1], 0));
    assert_ok(add(0, "a", NULL, 0));
    assert_ok(add(1, "b", NULL, 0));
    for (uint64_t step = 0; step < 40; step++) {
        product_restore(&product);
        allocations_limit(step < 2 ? UINT32_MAX : 0, true);
        assert_ok(
            kv_lora_ensure(rig.batch, &(kv_lora_entry){step % 2, 1}, 1, KV_LORA_RESET_DEVICE, NULL, NULL));
        assert_ok(product_apply(&product, rig.batch, NULL));
        mark(step % 2, KV_REQUEST_PAUSED);
        assert_false(allocations_resume());
        assert_product(&product, weights[step % 2]);
    }
    product_free(&product);
}

static void creating_survives_each_failed_allocation(void **state)
{
    (void)state;
    open_rig(.host_pages = 2, 1);
    unsigned allowed = 0;
    for (bool has_failed = true; has_failed; allowed++) {
        close_cache();
        allocations_limit(allowed, false);
        kv_status status = reopen_cache((kv_lora_options){.host.module_layers = 16, .device.bytes = 1});
        has_failed = allocations_resume();
        assert_int_equal(status, has_failed ? KV_NO_MEMORY : KV_OK);
    }
    assert_true(allowed > 10);
}

static void a_load_without_memory_evicts_nothing(void **state)
{
    (void)state;
    open_rig(.host_pages = 1, 1);
    struct weights *old = weights_of_pages(1);
    struct weights *other = weights_of_pages(1);
    weights_path(other);
    for (int way = 0; way < 3; way++) {
        assert_ok(load("a", old, 0));
        for (unsigned allowed = 0;; allowed++) {
            allocations_limit(allowed, false);
            kv_status status = way ? load("b", other, way == 1 ? FROM_FILES : 0) : add(1, "b", other, 0);
            if (!allocations_resume() || !status)
                break;
            assert_int_equal(status, KV_NO_MEMORY);
            assert_tasks(KV_TASK_CACHED | KV_TASK_DONE, "a");
            assert_int_equal(task_info("b").state + task_info("b").active_requests, 0);
        }
        mark(1, KV_REQUEST_DONE);
        serve_once("b", other);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(steps_allocate_nothing, tear_down),
        cmocka_unit_test_teardown(creating_survives_each_failed_allocation, tear_down),
        cmocka_unit_test_teardown(a_load_without_memory_evicts_nothing, tear_down),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
