/* Loads from files in the background: their order, and their failures. */
#include "rig.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#define PIPE "pipe"
#define BLOCKER 1000

static int writer = -1;

/* Keeps a thread that loads waiting for a pipe. */
static void block_loader(void)
{
    assert_int_equal(mkfifo(PIPE, 0600), 0);
    assert_ok(kv_lora_add_request(rig.cache, BLOCKER, "blocker",
                                  &(kv_lora_source){sizeof(kv_lora_source), .path = PIPE}));
    writer = open(PIPE, O_WRONLY | O_CLOEXEC);
    assert_true(writer >= 0 && unlink(PIPE) == 0);
}

static void release_loader(void)
{
    if (writer >= 0)
        close(writer);
    writer = -1;
}

static int tear_down(void **state)
{
    release_loader();
    return close_rig(state);
}

static void adding_does_not_wait_and_later_requests_need_no_weights(void **state)
{
    (void)state;
    open_rig(.host_pages = 4, 2);
    struct weights *weights = weights_of_pages(2);
    block_loader();
    assert_ok(add(1, "a", weights, FROM_FILES | KV_LORA_PREFETCH));
    assert_ok(add(2, "a", weights, FROM_FILES | KV_LORA_PREFETCH));
    assert_ok(add(3, "a", NULL, 0));
    assert_int_equal(task_info("a").state, KV_TASK_CACHED | KV_TASK_LOADING);
    mark(1, KV_REQUEST_DONE);
    mark(2, KV_REQUEST_DONE);

    release_loader();
    settle();
    assert_int_equal(task_info("a").state, KV_TASK_CACHED | KV_TASK_ON_DEVICE);
    assert_int_equal(task_info("a").pages, 2);
    assert_ok(ensure(3, weights, 0));
    assert_int_equal(cache_info().host.hits, 1); /* the second path was not read */
}

static void a_slow_load_holds_up_neither_memory_nor_another_thread(void **state)
{
    for (uint64_t threads = 1; threads <= 2; threads++) {
        open_rig(.host_pages = 4, 2, .options.load_threads = threads);
        struct weights *weights = weights_of_pages(1);
        block_loader();
        assert_ok(add(1, "a", weights, threads > 1 ? FROM_FILES : 0));
        assert_ok(ensure(1, weights, 0));
        assert_ok(load("b", weights, FROM_FILES));
        assert_true(task_info("blocker").state & KV_TASK_LOADING);
        tear_down(state);
    }
}

static void a_load_that_nobody_waits_for_is_dropped(void **state)
{
    (void)state;
    open_rig(.host_pages = 1, 1);
    assert_ok(load("a", weights_of_pages(1), 0));
    block_loader();
    assert_ok(add(1, "b", weights_of_pages(1), FROM_FILES));
    mark(1, KV_REQUEST_DONE);
    release_loader();
    settle();
    assert_tasks(KV_TASK_CACHED, "a");
}

static void requests_behind_a_replacement_get_the_new_weights(void **state)
{
    (void)state;
    open_rig(.host_pages = 4, 2);
    struct weights *old = weights_of_pages(1);
    struct weights *newer = weights_of_pages(2);
    assert_ok(load("a", old, 0));
    serve_once("a", old);
    block_loader();
    assert_ok(add(1, "a", newer, FROM_FILES | KV_LORA_REPLACE));
    assert_ok(add(2, "a", NULL, 0));
    assert_ok(add(3, "a", newer, 0));
    assert_ok(add(4, "a", old, 0));
    release_loader();
    assert_ok(ensure(2, newer, 0));
    assert_ok(ensure(3, newer, 0));
    assert_ok(ensure(1, newer, 0));
    assert_fails(ensure(4, old, 0), KV_EXISTS, "request 4 of task 'a'");
}

static void or_the_old_ones_if_it_fails(void **state)
{
    (void)state;
    open_rig(.host_pages = 4, 2);
    struct weights *old = weights_of_pages(1);
    struct weights *spoilt = weights_of_pages(2);
    weights_spoil(spoilt);
    assert_ok(load("a", old, 0));
    block_loader();
    assert_ok(add(1, "a", spoilt, FROM_FILES | KV_LORA_REPLACE));
    assert_ok(add(2, "a", NULL, 0));
    release_loader();
    assert_ok(ensure(2, old, 0));
    assert_fails(ensure(1, spoilt, 0), KV_INVALID, "NaN");
    assert_int_equal(cache_info().host.free_pages, 3);
}

/* The first attempt has free pages to write into, and the second would have to evict. */
static void a_bad_last_value_costs_no_task_and_no_page(void **state)
{
    (void)state;
    open_rig(.host_pages = 3, 3);
    struct weights *good = weights_of_pages(1);
    struct weights *spoilt = weights_of_pages(2);
    weights_spoil(spoilt);
    for (char id[] = "a"; *id <= 'b'; id[0]++) {
        assert_ok(load(id, good, 0));
        assert_fails(load("z", spoilt, FROM_FILES), KV_INVALID, "NaN");
        assert_fails(load("a", spoilt, FROM_FILES | KV_LORA_REPLACE), KV_INVALID, "NaN");
    }
    assert_tasks(KV_TASK_CACHED, "ab");
    assert_int_equal(cache_info().host.free_pages, 1);
    serve_once("a", good);
    serve_once("b", good);
}

static void a_failure_stays_with_its_requests_until_they_bring_other_weights(void **state)
{
    (void)state;
    open_rig(.host_pages = 2, 2);
    struct weights *good = weights_of_pages(1);
    block_loader();
    assert_ok(
        kv_lora_add_request(rig.cache, 1, "a", &(kv_lora_source){sizeof(kv_lora_source), .path = "nowhere"}));
    assert_ok(add(2, "a", NULL, 0));
    release_loader();
    assert_fails(ensure(1, NULL, 0), KV_NOT_FOUND, "request 1 of task 'a': nowhere");
    assert_fails(ensure(2, NULL, 0), KV_NOT_FOUND, "request 2 of task 'a': nowhere");
    assert_fails(add(3, "a", NULL, 0), KV_NOT_CACHED, "task 'a'");

    assert_ok(load("a", good, 0));
    assert_ok(ensure(2, good, 0));
    assert_ok(add(1, "a", NULL, 0));
    assert_fails(ensure(1, NULL, 0), KV_NOT_FOUND, "nowhere");
    assert_ok(add(1, "a", good, FROM_FILES));
    assert_ok(ensure(1, good, 0));
}

static void a_full_cache_shows_in_the_batch(void **state)
{
    (void)state;
    open_rig(.host_pages = 2, 2);
    assert_ok(load("a", weights_of_pages(1), KV_LORA_PIN));
    assert_ok(load("b", weights_of_pages(1), 0));
    assert_ok(add(1, "c", weights_of_pages(2), FROM_FILES));
    assert_fails(ensure(1, NULL, 0), KV_FULL, "task 'c' needs 2 more pages");
    assert_tasks(KV_TASK_CACHED, "ab");
}

static void every_wait_ends(void **state)
{
    (void)state;
    open_rig(.host_pages = 2, 2, .options.timeout = 0.02);
    assert_int_equal(mkfifo(PIPE, 0600), 0);
    kv_lora_source source = {sizeof source, .path = PIPE};
    assert_fails(kv_lora_load(rig.cache, "a", &source), KV_TIMEOUT, PIPE);

    source.options = &(kv_adapter_options){sizeof(kv_adapter_options), .timeout = 60};
    assert_ok(kv_lora_add_request(rig.cache, 1, "a", &source));
    writer = open(PIPE, O_WRONLY | O_CLOEXEC);
    assert_true(writer >= 0 && unlink(PIPE) == 0);
    assert_fails(ensure(1, NULL, 0), KV_TIMEOUT, "task 'a'");
    assert_fails(load("a", NULL, 0), KV_TIMEOUT, "task 'a'");
    assert_fails(load("a", weights_of_pages(1), 0), KV_TIMEOUT, "behind another load");
    mark(1, KV_REQUEST_DONE);
    assert_fails(kv_lora_evict(rig.cache, "a"), KV_TIMEOUT, "task 'a'");
}

/* A sanitizer sees whether anything is left, or used too late. */
static void a_cache_can_go_in_the_middle_of_its_work(void **state)
{
    (void)state;
    open_rig(.host_pages = 8, 4, .options = {.load_threads = 2, .upload_threads = 2});
    struct weights *weights = weights_of_pages(1);
    for (uint64_t requests = 1; requests <= 8; requests++) {
        for (uint64_t i = 0; i < requests; i++)
            assert_ok(
                add(i, (char[]){(char)('a' + i), 0}, weights, KV_LORA_PREFETCH | (i % 2 ? FROM_FILES : 0)));
        assert_ok(reopen_cache(rig.setup.options));
    }
    assert_ok(add(1, "a", weights, 0));
    kv_adapter_free(weights->adapter);
    weights->adapter = NULL;
    assert_ok(ensure(1, weights, 0));
}

#define WITH_PIPE(test) cmocka_unit_test_teardown(test, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_PIPE(adding_does_not_wait_and_later_requests_need_no_weights),
        WITH_PIPE(a_slow_load_holds_up_neither_memory_nor_another_thread),
        WITH_PIPE(a_load_that_nobody_waits_for_is_dropped),
        WITH_PIPE(requests_behind_a_replacement_get_the_new_weights),
        WITH_PIPE(or_the_old_ones_if_it_fails),
        WITH_RIG(a_bad_last_value_costs_no_task_and_no_page),
        WITH_PIPE(a_failure_stays_with_its_requests_until_they_bring_other_weights),
        WITH_RIG(a_full_cache_shows_in_the_batch),
        WITH_PIPE(every_wait_ends),
        WITH_RIG(a_cache_can_go_in_the_middle_of_its_work),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
