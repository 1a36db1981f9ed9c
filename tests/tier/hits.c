/* Cached blocks that the pool has evicted come back from the host tier. */
#include "tier/tiered.h"

static void assert_round_trip(struct tiered_options options, uint32_t tokens)
{
    open_tiered_with(options);
    assert_int_equal(tell_once(1, tokens).tokens, 0);
    evict_everything();
    assert_int_equal(tier_info().cached_pages, 0);

    struct tale tale = tale_of("a", 1);
    kv_prefix found = tell(&tale, tokens + 3);
    assert_int_equal(found.tokens, tokens);
    assert_true(found.host_blocks > 0);
    assert_int_equal(tier_info().pages_from_host, found.host_blocks);
    assert_ok(tale_check(&tiered.teller, &tale));
    close_tiered(NULL);
}

static void blocks_come_back_in_every_dtype_and_order(void **state)
{
    (void)state;
    static const char *const dtypes[] = {"f32", "f16", "bf16", "fp8_e4m3", "fp8_e5m2", "int8"};
    static const char *const orders[] = {"blkhn", "lbkhn", "lkbnh", "lbnhk", "hknlb", "lbhnk"};
    for (size_t i = 0; i < COUNT(dtypes); i++)
        assert_round_trip((struct tiered_options){FULL_LAYER ", " LATENT_LAYER ", " FULL_LAYER, dtypes[i],
                                                  .order = orders[i]},
                          40);
}

static void windows_and_states_come_back(void **state)
{
    (void)state;
    static const char *const models[] = {WINDOWED_LAYER, WINDOWED_LAYER ", " FULL_LAYER, RECURRENT_LAYER,
                                         RECURRENT_LAYER ", " FULL_LAYER, EVERY_LAYER};
    for (size_t i = 0; i < COUNT(models); i++)
        assert_round_trip((struct tiered_options){models[i], .dtype = "int8"}, 40);
}

static void each_rank_gets_its_own_share_back(void **state)
{
    (void)state;
    for (uint32_t rank = 0; rank < 8; rank++)
        assert_round_trip((struct tiered_options){EVERY_LAYER, "fp8_e4m3", "lbnhk",
                                                  "'tp': 2, 'pp': 2, 'cp': 2, 'cp_interleave': 2",
                                                  .rank = rank},
                          48);
}

static void a_block_is_saved_once_and_fetched_once(void **state)
{
    (void)state;
    open_tiered(.layers = FULL_LAYER);
    tell_once(1, 42);
    evict_everything();
    assert_int_equal(tell_once(1, 42).host_blocks, 10);
    kv_prefix again = tell_once(1, 42);
    assert_int_equal(again.tokens, 40);
    assert_int_equal(again.host_blocks, 0);
    await_mover();

    kv_reuse_info info = tier_info();
    assert_int_equal(info.pages_to_host, 10);
    assert_int_equal(info.pages_from_host, 10);
    assert_int_equal(info.host_cached_pages, 10);
    assert_int_equal(info.host_pages_used, 0);
}

static void a_prefix_may_lie_in_both_tiers(void **state)
{
    (void)state;
    open_tiered(.layers = FULL_LAYER);
    tell_once(1, 64);
    tell_once(2, 24); /* waits for the pages that it takes to be saved */
    kv_prefix found = tell_once(1, 64);
    assert_int_equal(found.tokens, 64);
    assert_int_equal(found.host_blocks, 6);
}

static void a_full_tier_keeps_the_beginning_of_a_prefix(void **state)
{
    for (const char *const *policy = (const char *[]){"adaptive", "lru", NULL}; *policy; policy++) {
        open_tiered(.host_tokens = 16, .eviction = *policy);
        tell_once(1, 60);
        evict_everything();
        assert_int_equal(tell_once(1, 60).tokens, 16);
        close_tiered(state);
    }
}

static void the_tier_forgets_with_the_pool(void **state)
{
    (void)state;
    struct tale paused = tale_of("paused", 1);
    open_tiered(.layers = FULL_LAYER);
    tell_once(1, 40);
    tell(&paused, 24);
    pause_tale(&paused);
    assert_ok(kv_prefix_forget_all(tiered.pool));
    assert_comes_back(&paused);
    remove_tale(&paused);
    evict_everything();
    assert_int_equal(tell_once(1, 40).tokens, 0);
}

static void a_hit_that_the_pool_has_no_room_for_takes_nothing(void **state)
{
    (void)state;
    struct tale large = tale_of("large", 2);
    struct tale late = tale_of("late", 1);
    open_tiered(.layers = FULL_LAYER);
    tell_once(1, 40);
    tell(&large, 60);
    assert_fails(tale_claim(&tiered.teller, &late, 40, &(kv_prefix){0}), KV_FULL, "the pool is full");
    assert_int_equal(tier_info().host_pages_used, 0);
    remove_tale(&large);
    assert_int_equal(tell(&late, 40).tokens, 40);
}

static void a_sequence_may_be_removed_before_its_blocks_arrive(void **state)
{
    (void)state;
    struct tale tale = tale_of("a", 1);
    open_tiered(.layers = FULL_LAYER);
    tell_once(1, 64);
    for (int round = 0; round < 4; round++) {
        evict_everything();
        assert_ok(tale_claim(&tiered.teller, &tale, 64, &(kv_prefix){0}));
        remove_tale(&tale);
        assert_int_equal(tell_once(1, 64).tokens, 64);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_TIERED(blocks_come_back_in_every_dtype_and_order),
        WITH_TIERED(windows_and_states_come_back),
        WITH_TIERED(each_rank_gets_its_own_share_back),
        WITH_TIERED(a_block_is_saved_once_and_fetched_once),
        WITH_TIERED(a_prefix_may_lie_in_both_tiers),
        WITH_TIERED(a_full_tier_keeps_the_beginning_of_a_prefix),
        WITH_TIERED(the_tier_forgets_with_the_pool),
        WITH_TIERED(a_hit_that_the_pool_has_no_room_for_takes_nothing),
        WITH_TIERED(a_sequence_may_be_removed_before_its_blocks_arrive),
    };
    return cmocka_run_group_tests(tests, start_tier_tests, stop_tier_tests);
}
