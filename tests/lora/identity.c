/* Which weights an id stands for. Each test runs with weights from memory, and from files. */
#include "rig.h"

static uint64_t from;

static void assert_hash(const char *task, const struct weights *weights)
{
    kv_task_info info = task_info(task);
    assert_string_equal(info.hash, kv_adapter_hash(weights->adapter));
}

/* What an added request comes to, whether that shows at once or only in a batch. */
static kv_status outcome(uint64_t request, struct weights *weights, uint64_t flags)
{
    KV_TRY(add(request, "a", weights, flags | from));
    return ensure(request, weights, 0);
}

static void the_same_weights_again_are_a_hit(void **state)
{
    (void)state;
    open_rig(.host_pages = 4, 2);
    struct weights *weights = weights_of_pages(2);
    assert_ok(outcome(1, weights, 0));
    assert_ok(outcome(2, weights, KV_LORA_REPLACE));
    assert_ok(load("a", weights, 0));
    assert_ok(load("a", weights, from | KV_LORA_PIN));
    assert_hash("a", weights);
    assert_tasks(KV_TASK_PINNED, "a");
    assert_int_equal(cache_info().host.loads, 1);
    assert_int_equal(cache_info().host.hits, 3);
    assert_int_equal(cache_info().host.free_pages, 2);
}

static void other_weights_under_a_cached_id_are_refused(void **state)
{
    (void)state;
    open_rig(.host_pages = 4, 2);
    struct weights *old = weights_of_pages(1);
    struct weights *other = weights_of_pages(1);
    assert_ok(load("a", old, from));
    assert_fails(load("a", other, from | KV_LORA_PIN), KV_EXISTS, kv_adapter_hash(old->adapter));
    assert_fails(outcome(1, other, 0), KV_EXISTS, kv_adapter_hash(other->adapter));
    assert_tasks(KV_TASK_PINNED, "");
    assert_hash("a", old);
    serve_once("a", old);
}

static void a_replacement_reaches_both_tiers_and_reuses_the_pages(void **state)
{
    (void)state;
    open_rig(.host_pages = 3, 3);
    struct weights *old = weights_of_pages(2);
    assert_ok(load("a", old, from | KV_LORA_PIN));
    serve_once("a", old);
    for (uint32_t pages = 3; pages; pages--) {
        struct weights *other = weights_of_pages(pages);
        assert_ok(pages % 2 ? outcome(1, other, KV_LORA_REPLACE) : load("a", other, from | KV_LORA_REPLACE));
        mark(1, KV_REQUEST_DONE);
        serve_once("a", other);
        assert_hash("a", other);
        assert_int_equal(cache_info().host.free_pages, 3 - pages);
    }
    assert_tasks(KV_TASK_PINNED, "a");
}

static void a_replacement_that_does_not_fit_leaves_the_old_weights(void **state)
{
    (void)state;
    open_rig(.host_pages = 3, 3);
    struct weights *old = weights_of_pages(1);
    assert_ok(load("a", old, from));
    assert_ok(load("b", old, from));
    assert_ok(load("c", old, from | KV_LORA_PIN));
    assert_fails(load("a", weights_of_pages(3), from | KV_LORA_REPLACE), KV_FULL, "needs 2 more pages");
    assert_tasks(KV_TASK_CACHED, "abc");
    serve_once("a", old);
}

static void weights_are_never_replaced_under_a_request(void **state)
{
    (void)state;
    open_rig(.host_pages = 4, 2);
    struct weights *old = weights_of_pages(1);
    struct weights *other = weights_of_pages(1);
    assert_ok(outcome(1, old, 0));
    assert_fails(load("a", other, from | KV_LORA_REPLACE), KV_BUSY, "while request 1 uses it");
    mark(1, KV_REQUEST_PAUSED);
    assert_fails(outcome(2, other, KV_LORA_REPLACE), KV_BUSY, "while request 1 uses it");
    assert_ok(ensure(1, old, 0));
    mark(1, KV_REQUEST_DONE);
    assert_ok(outcome(2, other, KV_LORA_REPLACE));
}

static void nor_under_one_that_is_added_again(void **state)
{
    (void)state;
    open_rig(.host_pages = 4, 2);
    struct weights *old = weights_of_pages(1);
    struct weights *other = weights_of_pages(1);
    assert_ok(outcome(1, old, 0));
    assert_fails(outcome(1, other, KV_LORA_REPLACE), KV_BUSY, "while request 1 uses it");
    assert_fails(load("a", other, KV_LORA_REPLACE), KV_BUSY, "while request 1 uses it");
    assert_ok(outcome(1, old, 0));
    assert_int_equal(task_info("a").active_requests, 1);
}

static void a_request_keeps_its_task_until_it_is_done(void **state)
{
    (void)state;
    open_rig(.host_pages = 4, 2);
    struct weights *weights = weights_of_pages(1);
    assert_ok(outcome(1, weights, 0));
    assert_fails(add(1, "b", weights, from), KV_EXISTS, "request 1 is one of task 'a'");
    assert_fails(add(1, NULL, NULL, 0), KV_EXISTS, "request 1 is one of task 'a'");
    assert_fails(kv_lora_mark(rig.cache, 1, "b", KV_REQUEST_DONE, NULL), KV_EXISTS, "not of 'b'");
    assert_tasks(KV_TASK_CACHED, "a");
    mark(1, KV_REQUEST_DONE);
    assert_fails(ensure(1, NULL, 0), KV_NOT_FOUND, "request 1");
    assert_ok(add(1, NULL, NULL, 0));
    assert_ok(ensure(1, NULL, KV_LORA_UNKNOWN_IS_BASE));
}

static int from_memory(void **state)
{
    (void)state;
    from = 0;
    return 0;
}

static int from_files(void **state)
{
    (void)state;
    from = FROM_FILES;
    return 0;
}

#define BOTH_WAYS(test) \
    {#test " from memory", test, from_memory, close_rig, NULL}, \
    { \
#test " from files", test, from_files, close_rig, NULL \
    }

int main(void)
{
    const struct CMUnitTest tests[] = {
        BOTH_WAYS(the_same_weights_again_are_a_hit),
        BOTH_WAYS(other_weights_under_a_cached_id_are_refused),
        BOTH_WAYS(a_replacement_reaches_both_tiers_and_reuses_the_pages),
        BOTH_WAYS(a_replacement_that_does_not_fit_leaves_the_old_weights),
        BOTH_WAYS(weights_are_never_replaced_under_a_request),
        BOTH_WAYS(nor_under_one_that_is_added_again),
        BOTH_WAYS(a_request_keeps_its_task_until_it_is_done),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
