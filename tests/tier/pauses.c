/* Paused sequences, and what the other calls make of them. */
#include "c/stepper.h"
#include "tier/tiered.h"

static uint64_t pages_in_use(void)
{
    uint64_t total;
    uint64_t used;
    kv_pool_get_usage(tiered.pool, &total, &used);
    return used;
}

static bool is_paused(const struct tale *tale)
{
    kv_seq_info info = {.size = sizeof info};
    assert_ok(kv_seq_get_info(tiered.pool, tale->id, &info));
    return info.is_paused;
}

static void a_paused_sequence_leaves_the_pool_and_goes_on_later(void **state)
{
    for (int without_reuse = 0; without_reuse < 2; without_reuse++) {
        struct tale tale = tale_of("a", 1);
        open_tiered(.layers = EVERY_LAYER, .dtype = "int8", .without_reuse = without_reuse);
        tell(&tale, 37);
        assert_ok(tale_grow(&tiered.teller, &tale, 1));
        pause_tale(&tale);
        pause_tale(&tale);
        assert_true(is_paused(&tale));
        evict_everything();
        assert_int_equal(pages_in_use(), 0);

        assert_comes_back(&tale);
        assert_comes_back(&tale);
        assert_false(is_paused(&tale));
        assert_int_equal(tier_info().host_pages_used, 0);
        assert_ok(kv_seq_pop(tiered.pool, "a", 1, tiered.stream)); /* to the earlier state */
        tale.tokens--;
        assert_ok(tale_check(&tiered.teller, &tale));
        assert_ok(tale_grow(&tiered.teller, &tale, 9));
        assert_ok(tale_check(&tiered.teller, &tale));
        close_tiered(state);
    }
}

static void a_sequence_without_tokens_can_be_paused(void **state)
{
    (void)state;
    struct tale tale = tale_of("a", 1);
    open_tiered(.layers = RECURRENT_LAYER ", " FULL_LAYER);
    tell(&tale, 0);
    pause_tale(&tale);
    assert_comes_back(&tale);
    assert_int_equal(tier_info().pages_to_host, 0);
    assert_ok(tale_grow(&tiered.teller, &tale, 5));
    assert_ok(tale_check(&tiered.teller, &tale));
}

static void calls_that_need_its_pages_are_refused(void **state)
{
    (void)state;
    struct tale tale = tale_of("a", 1);
    open_tiered(.layers = FULL_LAYER);
    kv_pool *pool = tiered.pool;
    kv_array arrays[] = {{tiered.teller.scratch, 16, 32}, {tiered.teller.scratch, 16, 32}};
    kv_layer_rows rows = {sizeof rows, 1, arrays, .count = 2};
    tell(&tale, 10);
    pause_tale(&tale);
    assert_fails(tale_grow(&tiered.teller, &tale, 1), KV_BUSY, "'a' is paused; resume it first");
    assert_fails(kv_seq_fork(pool, "a", "b", KV_ALL_TOKENS, 0), KV_BUSY, "paused");
    assert_fails(kv_seq_pop(pool, "a", 1, tiered.stream), KV_BUSY, "paused");
    assert_fails(kv_seq_extend(pool, "a", 1, 0, tiered.stream), KV_BUSY, "paused");
    assert_fails(kv_seq_set_window(pool, "a", 4, 0, tiered.stream), KV_BUSY, "paused");
    assert_fails(kv_seq_read(pool, "a", 0, 0, &rows, tiered.stream), KV_BUSY, "paused");
    assert_fails(kv_seq_write(pool, "a", 0, 0, &rows, tiered.stream), KV_BUSY, "paused");
    assert_fails(kv_seq_get_pages(pool, "a", 0, NULL, 0, &(kv_pages_info){.size = sizeof(kv_pages_info)}),
                 KV_BUSY, "paused");
    assert_fails(kv_seq_get_runs(pool, "a", 0, 0, NULL, 0, &(size_t){0}), KV_BUSY, "paused");
    assert_fails(kv_seq_create(pool, "a", 1, NULL), KV_EXISTS, "'a'");
    assert_comes_back(&tale);
}

static void only_a_sequence_at_rest_can_be_paused(void **state)
{
    struct tale tale = tale_of("a", 1);
    open_tiered(.layers = FULL_LAYER);
    tell(&tale, 10);
    assert_ok(tale_begin_pass(&tiered.teller, &tale, 1));
    assert_fails(kv_seq_pause(tiered.pool, "a", tiered.stream), KV_BUSY, "a step that has not ended");
    assert_ok(tale_end_pass(&tiered.teller, &tale, 1));
    assert_ok(kv_seq_create(tiered.pool, "unwritten", 5, NULL));
    assert_fails(kv_seq_pause(tiered.pool, "unwritten", tiered.stream), KV_INVALID, "is not written");
    assert_fails(kv_seq_pause(tiered.pool, "absent", tiered.stream), KV_NOT_FOUND, "'absent'");
    assert_fails(kv_seq_resume(tiered.pool, NULL), KV_INVALID, "NULL");
    assert_fails(kv_seq_wait(tiered.pool, "absent", 0), KV_NOT_FOUND, "'absent'");
    assert_fails(kv_seq_wait(tiered.pool, "a", -1), KV_INVALID, "timeout");
    close_tiered(state);

    open_tiered(.without_tier = true);
    tell(&tale, 10);
    assert_fails(kv_seq_pause(tiered.pool, "a", tiered.stream), KV_DISABLED, "--host-size");
    assert_fails(kv_seq_resume(tiered.pool, "a"), KV_DISABLED, "--host-size");
    assert_ok(kv_seq_wait(tiered.pool, "a", 0));
}

static void a_fork_and_its_parent_are_paused_apart(void **state)
{
    (void)state;
    struct tale parent = tale_of("parent", 1);
    open_tiered(.layers = FULL_LAYER);
    tell(&parent, 18);
    struct tale child = parent;
    strcpy(child.id, "child");
    tale_turn(&child, 18, 2);
    assert_ok(kv_seq_fork(tiered.pool, "parent", "child", KV_ALL_TOKENS, 0));
    pause_tale(&parent);
    assert_ok(tale_grow(&tiered.teller, &child, 7));
    await_mover();
    pause_tale(&child);
    evict_everything();
    assert_int_equal(tier_info().host_pages_used, 5 + 3); /* they share four whole blocks there too */

    assert_comes_back(&child);
    assert_comes_back(&parent);
    assert_int_equal(pages_in_use(), 5 + 3);
}

static void a_full_tier_or_pool_leaves_the_sequence_where_it_is(void **state)
{
    (void)state;
    struct tale first = tale_of("first", 1);
    struct tale second = tale_of("second", 2);
    open_tiered(.host_tokens = 48);
    tell_once(3, 48); /* cached blocks give way */
    tell(&first, 40);
    pause_tale(&first);
    tell(&second, 40);
    assert_fails(kv_seq_pause(tiered.pool, "second", tiered.stream), KV_FULL,
                 "the host tier is full: 'second' needs 10 pages on rank 0, and 2 of 12 are free");
    assert_ok(tale_check(&tiered.teller, &second));
    assert_fails(kv_seq_resume(tiered.pool, "first"), KV_FULL, "the pool is full");
    assert_true(is_paused(&first));
    assert_ok(tale_grow(&tiered.teller, &second, 9));
    assert_fails(kv_seq_pause(tiered.pool, "second", tiered.stream), KV_TOO_LARGE,
                 "'second' has 13 pages on rank 0, and the whole host tier 12");
    remove_tale(&second);
    assert_comes_back(&first);
}

static void blocks_that_are_still_cached_are_not_copied_again(void **state)
{
    (void)state;
    struct tale tale = tale_of("a", 1);
    open_tiered(.layers = FULL_LAYER);
    tell(&tale, 42);
    for (uint64_t round = 1; round < 4; round++) {
        pause_tale(&tale);
        await_mover();
        assert_comes_back(&tale);
        assert_int_equal(tier_info().pages_to_host, 10 + round);
        assert_int_equal(tier_info().pages_from_host, round);
    }
}

static void a_client_reads_what_an_engine_has_paused_but_cannot_resume_it(void **state)
{
    (void)state;
    struct tale tale = tale_of("a", 1);
    open_tiered(.layers = EVERY_LAYER);
    serve_tiered();
    tell(&tale, 37);
    struct digest before = digest_of(tiered.client, "a");
    pause_tale(&tale);
    assert_string_equal(digest_of(tiered.client, "a").text, before.text);
    evict_everything();
    assert_string_equal(digest_of(tiered.client, "a").text, before.text);
    assert_true(is_paused(&tale));
    assert_fails(kv_client_resume(tiered.client, "a", NULL), KV_DENIED, "an engine is working on 'a'");
    assert_ok(kv_client_remove(tiered.client, (const char *[]){"a"}, 1));
    assert_fails(kv_seq_resume(tiered.pool, "a"), KV_NOT_FOUND, "'a'");
}

/* The sanitizers and the stand-in GPU tell of whatever this leaves behind. */
static void a_pool_may_be_destroyed_with_moves_under_way(void **state)
{
    (void)state;
    for (int round = 0; round < 4; round++) {
        struct tale tales[] = {tale_of("a", 1), tale_of("b", 2), tale_of("c", 3)};
        open_tiered(.layers = EVERY_LAYER, .tokens = 256);
        for (size_t i = 0; i < COUNT(tales); i++)
            tell(&tales[i], 32);
        teller_close(&tiered.teller);
        remove_tale(&tales[0]);
        pause_tale(&tales[1]);
        pause_tale(&tales[2]);
        assert_ok(kv_seq_resume(tiered.pool, "c"));
        kv_pool_destroy(tiered.pool);
        tiered.pool = NULL;
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_TIERED(a_paused_sequence_leaves_the_pool_and_goes_on_later),
        WITH_TIERED(a_sequence_without_tokens_can_be_paused),
        WITH_TIERED(calls_that_need_its_pages_are_refused),
        WITH_TIERED(only_a_sequence_at_rest_can_be_paused),
        WITH_TIERED(a_fork_and_its_parent_are_paused_apart),
        WITH_TIERED(a_full_tier_or_pool_leaves_the_sequence_where_it_is),
        WITH_TIERED(blocks_that_are_still_cached_are_not_copied_again),
        WITH_TIERED(a_client_reads_what_an_engine_has_paused_but_cannot_resume_it),
        WITH_TIERED(a_pool_may_be_destroyed_with_moves_under_way),
    };
    return cmocka_run_group_tests(tests, start_tier_tests, stop_tier_tests);
}
