/* The host tier beside an engine's stream that runs late, and a driver that fails. */
#include "gpu/engine.h"
#include "tier/tiered.h"

#include <unistd.h>

#define A_WHILE 0.02

static void a_pause_waits_for_the_stream_and_its_caller_does_not(void **state)
{
    (void)state;
    struct tale tale = tale_of("a", 1);
    open_tiered(.layers = EVERY_LAYER, .tokens = 128);
    tell(&tale, 18);
    stall_stream();
    assert_ok(tale_grow(&tiered.teller, &tale, 9));
    pause_tale(&tale);
    assert_fails(kv_seq_wait(tiered.pool, "a", A_WHILE), KV_TIMEOUT, "to move between the tiers");
    assert_ok(kv_seq_resume(tiered.pool, "a"));
    assert_fails(kv_seq_wait(tiered.pool, "a", A_WHILE), KV_TIMEOUT, "to move between the tiers");
    assert_fails(tale_grow(&tiered.teller, &tale, 1), KV_BUSY, "still on its way");
    assert_int_equal(tier_info().pages_from_host, 0);
    free_stream();
    assert_ok(tale_check(&tiered.teller, &tale));
}

static void a_waiting_pause_holds_up_no_other_move(void **state)
{
    (void)state;
    struct tale early = tale_of("early", 1);
    struct tale late = tale_of("late", 2);
    open_tiered(.layers = FULL_LAYER);
    tell(&early, 18);
    pause_tale(&early);
    evict_everything();
    tell(&late, 18);
    stall_stream();
    pause_tale(&late);
    assert_ok(kv_seq_resume(tiered.pool, "early"));
    assert_ok(kv_seq_wait(tiered.pool, "early", 10));
    assert_fails(kv_seq_wait(tiered.pool, "late", 0), KV_TIMEOUT, "'late'");
    free_stream();
    assert_ok(tale_check(&tiered.teller, &early));
    assert_comes_back(&late);
}

static void blocks_are_saved_only_once_they_are_written(void **state)
{
    (void)state;
    struct tale tale = tale_of("a", 1);
    open_tiered(.layers = FULL_LAYER);
    tell(&tale, 0);
    stall_stream();
    assert_ok(tale_grow(&tiered.teller, &tale, 40));
    pause_tale(&tale);
    assert_fails(kv_seq_wait(tiered.pool, "a", A_WHILE), KV_TIMEOUT, "'a'");
    remove_tale(&tale);
    usleep(20000);
    assert_int_equal(tier_info().pages_to_host, 0);
    free_stream();
    evict_everything();
    assert_int_equal(tier_info().pages_to_host, 10);
    assert_int_equal(tell_once(1, 40).host_blocks, 10);
}

/* The fork shares a page that its parent's pass goes on to fill, and that becomes a cached block. */
static void a_copy_of_a_half_written_block_is_not_cached(void **state)
{
    (void)state;
    struct tale parent = tale_of("parent", 1);
    open_tiered(.layers = FULL_LAYER);
    serve_tiered();
    tell(&parent, 6);
    stall_stream();
    assert_ok(tale_begin_pass(&tiered.teller, &parent, 2));
    assert_ok(kv_client_fork(tiered.client, "parent", "child", KV_ALL_TOKENS, NULL));
    assert_ok(tale_end_pass(&tiered.teller, &parent, 2));
    assert_ok(kv_client_pause(tiered.client, "child", NULL));
    free_stream();
    remove_tale(&parent);
    evict_everything();
    assert_int_equal(tell_once(1, 8).tokens, 8);
}

static void large_pages_go_by_the_copy_engines(void **state)
{
    (void)state;
    struct tale tale = tale_of("a", 1);
    open_tiered(.layers = "{'count': 4, 'kv_heads': 8, 'head_dim': 128}", .block = 32, .without_reuse = true);
    tell(&tale, 35);
    unsigned long launches = driver.fake_gpu_calls ? driver.fake_gpu_calls("cuLaunchKernel") : 0;
    pause_tale(&tale);
    evict_everything();
    assert_ok(kv_seq_resume(tiered.pool, "a"));
    await_mover();
    if (driver.fake_gpu_calls)
        assert_int_equal(driver.fake_gpu_calls("cuLaunchKernel"), launches);
    assert_ok(tale_check(&tiered.teller, &tale));
}

static void fail_next(const char *call)
{
    driver.fake_gpu_fail(call, 1, CUDA_ERROR_OUT_OF_MEMORY);
}

static void a_failed_move_is_reported_and_caches_nothing(void **state)
{
    (void)state;
    require_stand_in();
    struct tale tale = tale_of("a", 1);
    open_tiered(.layers = FULL_LAYER);
    tell_once(1, 40);
    evict_everything();
    fail_next("cuLaunchKernel");
    assert_ok(tale_claim(&tiered.teller, &tale, 40, &(kv_prefix){0}));
    assert_fails(kv_seq_wait(tiered.pool, "a", 10), KV_NO_MEMORY, "failed to move 'a' between the tiers");
    assert_fails(tale_grow(&tiered.teller, &tale, 1), KV_NO_MEMORY, "remove it");
    remove_tale(&tale);
    assert_int_equal(tell(&tale, 44).host_blocks, 10);

    fail_next("cuLaunchKernel");
    pause_tale(&tale);
    assert_fails(kv_seq_wait(tiered.pool, "a", 10), KV_NO_MEMORY, "remove it");
    assert_fails(kv_seq_resume(tiered.pool, "a"), KV_NO_MEMORY, "remove it");
    remove_tale(&tale);
    evict_everything();
    assert_int_equal(tell_once(1, 44).tokens, 44);
}

static void a_failed_save_costs_only_a_miss(void **state)
{
    (void)state;
    require_stand_in();
    struct tale tale = tale_of("a", 1);
    open_tiered(.layers = FULL_LAYER);
    tell(&tale, 40);
    fail_next("cuLaunchKernel");
    remove_tale(&tale);
    evict_everything();
    assert_true(driver.fake_gpu_failure_fired());
    assert_int_equal(tell_once(1, 40).tokens, 0);
}

static void a_tier_that_cannot_be_pinned_leaves_nothing_behind(void **state)
{
    (void)state;
    require_stand_in();
    kv_pool *pool = NULL;
    unsigned long objects = driver.fake_gpu_live_objects();
    fail_next("cuMemHostRegister");
    assert_fails(create_tiered((struct tiered_options){0}, &pool), KV_NO_MEMORY, "the host tier");
    assert_int_equal(driver.fake_gpu_live_objects(), objects);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_TIERED(a_pause_waits_for_the_stream_and_its_caller_does_not),
        WITH_TIERED(a_waiting_pause_holds_up_no_other_move),
        WITH_TIERED(blocks_are_saved_only_once_they_are_written),
        WITH_TIERED(a_copy_of_a_half_written_block_is_not_cached),
        WITH_TIERED(large_pages_go_by_the_copy_engines),
        WITH_TIERED(a_failed_move_is_reported_and_caches_nothing),
        WITH_TIERED(a_failed_save_costs_only_a_miss),
        WITH_TIERED(a_tier_that_cannot_be_pinned_leaves_nothing_behind),
    };
    return cmocka_run_group_tests(tests, start_tier_tests, stop_tier_tests);
}
