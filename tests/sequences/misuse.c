/* Each mistake gets a status, and a sentence that names its cause. */
#include "values.h"

#define PLAN(count, ...) (&(kv_step_plan){sizeof(kv_step_plan), count, __VA_ARGS__})
#define IDS(...) ((const char *const[]){__VA_ARGS__})
#define LENGTHS(...) ((const uint32_t[]){__VA_ARGS__})
#define NODES(...) ((const int32_t[]){__VA_ARGS__})
#define STEP_TOKENS 48
#define SSM KV_STATE(2, 0)

/* 16 pages of 4 tokens; a window in layer 1; a state in layer 2; and the empty sequences "a" and "b". */
static kv_pool *pool;
static kv_step *step;
static struct rows rows;

static int set_up(void **state)
{
    static const struct cache cache = {.dims = {4, 4}, .dtype = KV_F32, .heads = 1};
    kv_layout *layout =
        layout_of("{'dtype': 'f32', 'tokens_per_block': 4, 'layers': [{'kv_heads': 1, 'head_dim': 4}, "
                  "{'kv_heads': 1, 'head_dim': 4, 'window': 6}, "
                  "{'kind': 'recurrent', 'states': [{'name': 'ssm', 'dim': 4}]}]}");
    kv_capacity capacity = {sizeof capacity, .tokens = 64, .sequences = 4, .history = 1};
    kv_pool_options options = {sizeof options, &capacity, .device = test_device()};
    kv_step_options sizes = {sizeof sizes, KV_BLOCK_TABLE, .requests = 2, .tokens = STEP_TOKENS,
                             .window = 48};
    (void)state;
    assert_ok(kv_pool_create(layout, &options, &pool));
    assert_ok(kv_step_create(pool, &sizes, &step));
    assert_ok(kv_seq_create(pool, "a", 0, NULL));
    assert_ok(kv_seq_create(pool, "b", 0, NULL));
    rows_create(&rows, pool, &cache, KV_F32, NULL, STEP_TOKENS);
    kv_layout_free(layout);
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    mirror_free(&rows.memory);
    kv_step_destroy(step);
    kv_pool_destroy(pool);
    return 0;
}

static const kv_layer_rows *rows_of(uint64_t tokens)
{
    rows.given.tokens = tokens;
    return &rows.given;
}

static void finish_pass(void)
{
    assert_ok(kv_step_append(step, 0, rows_of(STEP_TOKENS), NULL));
    assert_ok(kv_step_append(step, 1, rows_of(STEP_TOKENS), NULL));
    assert_ok(kv_step_end(step, NULL));
}

static void run_pass(const char *id, uint32_t length, const int32_t *parents)
{
    assert_ok(kv_step_begin(step, PLAN(1, &id, &length, .parents = parents), NULL));
    finish_pass();
}

#define assert_begin_fails(status, naming, count, ...) \
    assert_fails(kv_step_begin(step, PLAN(count, __VA_ARGS__), NULL), status, naming)

static void an_unknown_id(void **state)
{
    (void)state;
    kv_seq_info info = {.size = sizeof info};
    assert_fails(kv_seq_remove(pool, "x", NULL), KV_NOT_FOUND, "no sequence 'x'");
    assert_fails(kv_seq_fork(pool, "x", "c", 0, 0), KV_NOT_FOUND, "no sequence 'x'");
    assert_fails(kv_seq_pop(pool, "x", 0, NULL), KV_NOT_FOUND, "no sequence 'x'");
    assert_fails(kv_seq_extend(pool, "x", 1, 0, NULL), KV_NOT_FOUND, "no sequence 'x'");
    assert_fails(kv_seq_set_window(pool, "x", 4, 0, NULL), KV_NOT_FOUND, "no sequence 'x'");
    assert_fails(kv_seq_read(pool, "x", 0, 0, rows_of(1), NULL), KV_NOT_FOUND, "no sequence 'x'");
    assert_fails(kv_seq_write(pool, "x", 0, 0, rows_of(1), NULL), KV_NOT_FOUND, "no sequence 'x'");
    assert_fails(kv_seq_get_info(pool, "x", &info), KV_NOT_FOUND, "no sequence 'x'");
    assert_fails(kv_step_commit(step, IDS("x"), NODES(-1), 1, NULL), KV_NOT_FOUND, "no sequence 'x'");
    assert_begin_fails(KV_NOT_FOUND, "no sequence 'x'", 2, IDS("a", "x"), .lengths = LENGTHS(1, 1));

    run_pass("a", 1, NULL);
    assert_ok(kv_seq_remove(pool, "a", NULL));
    assert_begin_fails(KV_NOT_FOUND, "no sequence 'a'", 1, IDS("a"), .lengths = LENGTHS(1));
}

static void an_id_twice(void **state)
{
    (void)state;
    assert_fails(kv_seq_create(pool, "a", 0, NULL), KV_EXISTS, "'a' exists already");
    assert_fails(kv_seq_fork(pool, "a", "b", 0, 0), KV_EXISTS, "'b' exists already");
    assert_fails(kv_seq_fork(pool, "a", "a", 0, 0), KV_EXISTS, "'a' exists already");
    assert_begin_fails(KV_INVALID, "'a' is in the batch twice", 2, IDS("a", "a"), .lengths = LENGTHS(1, 1));
    run_pass("a", 1, NODES(-1));
    assert_fails(kv_step_commit(step, IDS("a", "a"), NODES(0, 0), 2, NULL), KV_INVALID,
                 "'a' is in the commit twice");
    assert_ok(kv_step_commit(step, IDS("a"), NODES(0), 1, NULL));
}

static void a_bad_tree(void **state)
{
    (void)state;
    assert_begin_fails(KV_INVALID, "node 0 of 'a' has the parent 0", 1, IDS("a"), LENGTHS(1),
                       .parents = NODES(0));
    assert_begin_fails(KV_INVALID, "node 1 of 'a' has the parent -2", 1, IDS("a"), LENGTHS(2),
                       .parents = NODES(-1, -2));
    assert_begin_fails(KV_INVALID, "node 0 of 'b' has the parent 1", 2, IDS("a", "b"), LENGTHS(2, 1),
                       .parents = NODES(-1, 0, 1));
    assert_begin_fails(KV_INVALID, "cannot be streamed", 1, IDS("a"), LENGTHS(1), NODES(-1),
                       .streams = (const uint8_t[]){1});
    assert_fails(kv_step_commit(step, IDS("a"), NODES(0), 1, NULL), KV_INVALID, "its tree has 0 nodes");

    run_pass("a", 2, NODES(-1, 0));
    assert_begin_fails(KV_INVALID, "node 2 of 'a' has the parent 2", 1, IDS("a"), LENGTHS(1),
                       .parents = NODES(2));
    assert_fails(kv_step_commit(step, IDS("a"), NODES(2), 1, NULL), KV_INVALID, "leaf of 'a' is 2");
    assert_fails(kv_step_commit(step, IDS("a"), NODES(-2), 1, NULL), KV_INVALID, "leaf of 'a' is -2");
}

static void assert_changes_fail(kv_status status, const char *naming)
{
    assert_fails(kv_seq_pop(pool, "a", 0, NULL), status, naming);
    assert_fails(kv_seq_extend(pool, "a", 1, 0, NULL), status, naming);
    assert_fails(kv_seq_set_window(pool, "a", 8, 0, NULL), status, naming);
}

static void a_sequence_that_is_not_free(void **state)
{
    (void)state;
    assert_ok(kv_step_begin(step, PLAN(1, IDS("a"), LENGTHS(1), .parents = NODES(-1)), NULL));
    assert_changes_fail(KV_BUSY, "a step that has not ended");
    assert_fails(kv_seq_write(pool, "a", 0, 0, rows_of(0), NULL), KV_BUSY, "a step that has not ended");
    finish_pass();
    assert_changes_fail(KV_INVALID, "commit it first");
    assert_begin_fails(KV_INVALID, "commit it first", 1, IDS("a"), .lengths = LENGTHS(1));

    assert_ok(kv_step_commit(step, IDS("a"), NODES(0), 1, NULL));
    assert_fails(kv_seq_append(pool, "a", 0, rows_of(1), NULL), KV_EXISTS, "no reserved tokens");
    assert_ok(kv_seq_extend(pool, "a", 2, 0, NULL));
    assert_ok(kv_seq_append(pool, "a", 0, rows_of(2), NULL));
    assert_changes_fail(KV_INVALID, "layer 1 is not written");
    assert_begin_fails(KV_INVALID, "layer 1 is not written", 1, IDS("a"), .lengths = LENGTHS(1));
    assert_fails(kv_seq_fork(pool, "a", "c", 0, 0), KV_INVALID, "layer 1 is not written");
    assert_fails(kv_seq_write(pool, "a", 0, 0, rows_of(1), NULL), KV_INVALID, "marked in layer 0");
    assert_fails(kv_pool_set_initial_state(pool, SSM, rows.memory.device, NULL), KV_BUSY, "no sequences");
}

static void calls_out_of_order(void **state)
{
    (void)state;
    assert_fails(kv_step_append(step, 0, rows_of(1), NULL), KV_INVALID, "no pass is open");
    assert_fails(kv_step_get_state(step, SSM, rows.memory.device, 0, NULL), KV_INVALID, "no pass is open");
    assert_fails(kv_step_set_state(step, SSM, rows.memory.device, 0, NULL), KV_INVALID, "no pass is open");
    assert_fails(kv_step_end(step, NULL), KV_INVALID, "no pass is open");
    assert_fails(kv_step_abort(step, NULL), KV_INVALID, "no pass is open");

    run_pass("a", 1, NULL);
    assert_ok(kv_step_begin(step, PLAN(1, IDS("a"), .lengths = LENGTHS(1)), NULL));
    assert_begin_fails(KV_INVALID, "a pass is open", 1, IDS("b"), .lengths = LENGTHS(1));
    assert_fails(kv_step_commit(step, IDS("b"), NODES(-1), 1, NULL), KV_INVALID, "a pass is open");
    assert_fails(kv_step_end(step, NULL), KV_INVALID, "layer 0 has not been appended");
    assert_ok(kv_step_append(step, 0, rows_of(1), NULL));
    assert_fails(kv_step_end(step, NULL), KV_INVALID, "layer 1 has not been appended");
    finish_pass();
}

static void wrong_layers_and_rows(void **state)
{
    (void)state;
    kv_layer_rows keys_only = {sizeof keys_only, 2, rows.arrays, .count = 1};
    kv_layer_rows halves = {sizeof halves, 1, rows.arrays, 1, KV_F16};
    assert_ok(kv_step_begin(step, PLAN(1, IDS("a"), .lengths = LENGTHS(2)), NULL));
    assert_fails(kv_step_append(step, 0, rows_of(1), NULL), KV_INVALID, "the pass has 2");
    assert_fails(kv_step_append(step, 0, &keys_only, NULL), KV_INVALID, "an array for role 1");
    assert_fails(kv_step_append(step, 2, rows_of(2), NULL), KV_NOT_FOUND, "no cache for layer 2");
    assert_fails(kv_step_append(step, 3, rows_of(2), NULL), KV_NOT_FOUND, "no cache for layer 3");
    assert_fails(kv_step_append(step, SSM, rows_of(2), NULL), KV_INVALID, "only to self-attention");
    assert_fails(kv_step_get_state(step, 0, rows.memory.device, 0, NULL), KV_INVALID, "KV_STATE");
    assert_fails(kv_step_get_state(step, KV_STATE(2, 1), rows.memory.device, 0, NULL), KV_NOT_FOUND,
                 "no such state");
    assert_fails(kv_step_set_state(step, SSM, rows.memory.device, 8, NULL), KV_INVALID, "the stride is 8");
    assert_fails(kv_step_set_state(step, SSM, rows.memory.device, UINT64_MAX, NULL), KV_INVALID,
                 "the stride is");
    finish_pass();

    assert_fails(kv_seq_read(pool, "a", 0, 1, rows_of(2), NULL), KV_INVALID, "'a' has 2");
    assert_fails(kv_seq_write(pool, "a", 0, UINT64_MAX, rows_of(2), NULL), KV_INVALID, "'a' has 2");
    assert_fails(kv_seq_read(pool, "a", KV_CROSS(0), 0, rows_of(1), NULL), KV_NOT_FOUND,
                 "no cross-attention");
    assert_fails(kv_seq_write(pool, "a", SSM, 0, &halves, NULL), KV_INVALID, "is not converted");
    assert_fails(kv_seq_extend(pool, "a", 0, 1, NULL), KV_INVALID, "no cross-attention");
}

static void a_full_pool(void **state)
{
    (void)state;
    run_pass("a", 2, NULL);
    assert_ok(kv_seq_fork(pool, "a", "c", KV_ALL_TOKENS, 0));
    assert_ok(kv_seq_create(pool, "large", 60, NULL));
    assert_fails(kv_seq_create(pool, "d", 1, NULL), KV_FULL, "'d' needs 1 pages");
    assert_fails(kv_seq_create(pool, "d", 65, NULL), KV_TOO_LARGE, "more --tokens");
    assert_fails(kv_seq_extend(pool, "b", 1, 0, NULL), KV_FULL, "'b' needs 1 pages");
    assert_fails(kv_seq_write(pool, "c", 0, 0, rows_of(1), NULL), KV_FULL, "'c' needs 1 pages");
    assert_begin_fails(KV_FULL, "'c' needs 1 pages", 1, IDS("c"), .lengths = LENGTHS(1));
    assert_ok(kv_seq_fork(pool, "a", "d", KV_ALL_TOKENS, 0));
    assert_ok(kv_seq_pop(pool, "d", 2, NULL));

    assert_ok(kv_seq_remove(pool, "large", NULL));
    assert_begin_fails(KV_FULL, "12 recurrent states", 1, IDS("b"), LENGTHS(12),
                       .parents = NODES(-1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10));
    assert_begin_fails(KV_TOO_LARGE, "13 recurrent states", 1, IDS("b"), LENGTHS(13),
                       .parents = NODES(-1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11));
}

static void going_back_too_far(void **state)
{
    (void)state;
    run_pass("a", 4, NULL);
    assert_fails(kv_seq_pop(pool, "a", 5, NULL), KV_INVALID, "only 4 tokens");
    assert_fails(kv_seq_fork(pool, "a", "c", 5, 0), KV_INVALID, "only 4 tokens");
    assert_fails(kv_seq_pop(pool, "a", 1, NULL), KV_EXPIRED, "no recurrent state for 3 tokens");
    run_pass("a", 16, NULL);
    assert_fails(kv_seq_pop(pool, "a", 16, NULL), KV_EXPIRED, "layer 1 has a window of 6");
    assert_fails(kv_seq_fork(pool, "a", "c", 17, 0), KV_EXPIRED, "more --history");
    assert_fails(kv_seq_read(pool, "a", 1, 12, rows_of(2), NULL), KV_EXPIRED,
                 "dropped the tokens from 0 to 13");

    assert_fails(kv_seq_set_window(pool, "b", 2, 2, NULL), KV_INVALID, "more than its 2 sinks");
    assert_ok(kv_seq_set_window(pool, "b", 4, 2, NULL));
    run_pass("b", 10, NULL);
    assert_fails(kv_seq_pop(pool, "b", 5, NULL), KV_EXPIRED, "dropped the tokens from 2 to 8");
    assert_fails(kv_seq_set_window(pool, "b", 4, 1, NULL), KV_EXPIRED, "sinks must stay at 2");
}

static void a_batch_of_the_wrong_size(void **state)
{
    (void)state;
    assert_begin_fails(KV_INVALID, "at least one entry", 0, IDS("a"), .lengths = LENGTHS(1));
    assert_begin_fails(KV_INVALID, "entry 1 has no tokens", 2, IDS("a", "b"), .lengths = LENGTHS(1, 0));
    assert_begin_fails(KV_TOO_LARGE, "3 entries", 3, IDS("a", "b", "c"), .lengths = LENGTHS(1, 1, 1));
    assert_begin_fails(KV_TOO_LARGE, "49 tokens", 2, IDS("a", "b"), .lengths = LENGTHS(STEP_TOKENS, 1));
    assert_begin_fails(KV_TOO_LARGE, "4294967296 tokens", 2, IDS("a", "b"),
                       .lengths = LENGTHS(UINT32_MAX, 1));
    assert_fails(kv_step_commit(step, IDS("a", "b", "c"), NODES(-1, -1, -1), 3, NULL), KV_TOO_LARGE,
                 "3 sequences");
    assert_fails(kv_seq_extend(pool, "a", UINT64_MAX, 0, NULL), KV_INVALID, "more than the limit");
    run_pass("a", STEP_TOKENS, NULL);
    assert_begin_fails(KV_TOO_LARGE, "raise its window", 1, IDS("a"), .lengths = LENGTHS(12));

    kv_seq_options late = {sizeof late, .first_position = INT32_MAX};
    assert_ok(kv_seq_create(pool, "late", 0, &late));
    assert_begin_fails(KV_TOO_LARGE, "limit of 2^31", 1, IDS("late"), .lengths = LENGTHS(1));
}

static void null_for_a_sequence(void **state)
{
    (void)state;
    kv_seq_info info = {.size = sizeof info};
    kv_pool_info totals = {.size = sizeof totals};
    uint64_t count;
    for (int missing = 0; missing < 2; missing++) {
        kv_pool *given = missing ? pool : NULL;
        const char *id = missing ? NULL : "a";
        const char *naming = missing ? "id is NULL" : "pool is NULL";
        assert_fails(kv_seq_remove(given, id, NULL), KV_INVALID, naming);
        assert_fails(kv_seq_fork(given, id, "c", 0, 0), KV_INVALID, naming);
        assert_fails(kv_seq_pop(given, id, 0, NULL), KV_INVALID, naming);
        assert_fails(kv_seq_extend(given, id, 1, 0, NULL), KV_INVALID, naming);
        assert_fails(kv_seq_set_window(given, id, 4, 0, NULL), KV_INVALID, naming);
        assert_fails(kv_seq_read(given, id, 0, 0, rows_of(0), NULL), KV_INVALID, naming);
        assert_fails(kv_seq_write(given, id, 0, 0, rows_of(0), NULL), KV_INVALID, naming);
        assert_fails(kv_seq_get_info(given, id, &info), KV_INVALID, naming);
    }
    assert_fails(kv_seq_create(pool, NULL, 0, NULL), KV_INVALID, "sequence id");
    assert_fails(kv_seq_fork(pool, "a", NULL, 0, 0), KV_INVALID, "sequence id");
    assert_fails(kv_seq_read(pool, "a", 0, 0, NULL, NULL), KV_INVALID, "rows is NULL");
    assert_fails(kv_seq_get_info(pool, "a", NULL), KV_INVALID, "info is NULL");
    assert_fails(kv_pool_get_info(NULL, &totals), KV_INVALID, "pool is NULL");
    assert_fails(kv_pool_get_info(pool, NULL), KV_INVALID, "info is NULL");
    assert_fails(kv_pool_get_free_pages(NULL, 0, &count, NULL), KV_INVALID, "pool is NULL");
    assert_fails(kv_pool_get_free_pages(pool, 0, NULL, NULL), KV_INVALID, "free_pages is NULL");
    assert_fails(kv_pool_clear(NULL, NULL), KV_INVALID, "pool is NULL");
    assert_fails(kv_pool_set_initial_state(NULL, SSM, &count, NULL), KV_INVALID, "pool is NULL");
    assert_fails(kv_pool_set_initial_state(pool, SSM, NULL, NULL), KV_INVALID, "values is NULL");
}

static void null_for_a_step(void **state)
{
    (void)state;
    assert_fails(kv_step_begin(NULL, PLAN(1, IDS("a"), .lengths = LENGTHS(1)), NULL), KV_INVALID,
                 "step is NULL");
    assert_fails(kv_step_append(NULL, 0, rows_of(1), NULL), KV_INVALID, "step is NULL");
    assert_fails(kv_step_get_state(NULL, SSM, rows.memory.device, 0, NULL), KV_INVALID, "step is NULL");
    assert_fails(kv_step_end(NULL, NULL), KV_INVALID, "step is NULL");
    assert_fails(kv_step_abort(NULL, NULL), KV_INVALID, "step is NULL");
    assert_fails(kv_step_commit(NULL, IDS("a"), NODES(-1), 1, NULL), KV_INVALID, "step is NULL");
    assert_fails(kv_step_begin(step, NULL, NULL), KV_INVALID, "plan is NULL");
    assert_begin_fails(KV_INVALID, "with ids and lengths", 1, .lengths = LENGTHS(1));
    assert_begin_fails(KV_INVALID, "with ids and lengths", 1, .ids = IDS("a"));
    assert_begin_fails(KV_INVALID, "id is NULL", 1, IDS(NULL), .lengths = LENGTHS(1));
    assert_fails(kv_step_commit(step, NULL, NODES(-1), 1, NULL), KV_INVALID, "ids is NULL");
    assert_fails(kv_step_commit(step, IDS("a"), NULL, 1, NULL), KV_INVALID, "leaves is NULL");
    assert_fails(kv_step_commit(step, IDS(NULL), NODES(-1), 1, NULL), KV_INVALID, "id is NULL");

    assert_ok(kv_step_begin(step, PLAN(1, IDS("a"), .lengths = LENGTHS(1)), NULL));
    assert_fails(kv_step_append(step, 0, NULL, NULL), KV_INVALID, "rows is NULL");
    assert_fails(kv_step_set_state(step, SSM, NULL, 0, NULL), KV_INVALID, "values is NULL");
}

#define WITH_POOL(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_POOL(an_unknown_id),
        WITH_POOL(an_id_twice),
        WITH_POOL(a_bad_tree),
        WITH_POOL(a_sequence_that_is_not_free),
        WITH_POOL(calls_out_of_order),
        WITH_POOL(wrong_layers_and_rows),
        WITH_POOL(a_full_pool),
        WITH_POOL(going_back_too_far),
        WITH_POOL(a_batch_of_the_wrong_size),
        WITH_POOL(null_for_a_sequence),
        WITH_POOL(null_for_a_step),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
