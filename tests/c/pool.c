/* One rank's pages, sequences and snapshots. */
#include "pool_memory.h"

#include "pool/pool.h"

#include <sys/mman.h>
#include <unistd.h>

/* Two groups of eight pages of 16 tokens; the second has a window. */
static int create_pool(void **state)
{
    kv_layout *layout = layout_of("{'tokens_per_block': 16, 'layers': [{'kv_heads': 2, 'head_dim': 64},"
                                  "{'kv_heads': 2, 'head_dim': 64, 'window': 20}]}");
    kv_capacity capacity = {sizeof capacity, .tokens = 128};
    kv_pool_options options = {sizeof options, .capacity = &capacity, .device = test_device()};
    assert_ok(kv_pool_create(layout, &options, (kv_pool **)state));
    kv_layout_free(layout);
    return 0;
}

static int destroy_pool(void **state)
{
    kv_pool_destroy(*state);
    return 0;
}

static uint64_t pages_used(kv_pool *pool)
{
    uint64_t total;
    uint64_t used;
    assert_ok(kv_stream_await(pool, NULL));
    kv_pool_get_usage(pool, &total, &used);
    assert_int_equal(total, 16);
    return used;
}

static void memory_is_ready_from_the_start(void **state)
{
    const kv_pool *pool = *state;
    unsigned char resident[32];
    if (tests_run_on_gpu()) {
        char *bytes = copy_of_memory(pool);
        assert_true(bytes[0] == 0 && memcmp(bytes, bytes + 1, pool->memory.bytes - 1) == 0);
        free(bytes);
        return;
    }
    assert_int_equal(pool->memory.bytes, 4096 * sizeof resident);
    assert_int_equal(mincore((void *)pool->memory.base, pool->memory.bytes, resident), 0);
    for (size_t i = 0; i < pool->memory.bytes / (size_t)sysconf(_SC_PAGESIZE); i++)
        assert_true(resident[i] & 1);
}

static void a_window_takes_only_its_own_pages(void **state)
{
    kv_pages_info info = {.size = sizeof info};
    assert_ok(kv_seq_create(*state, "s", 100, NULL));
    assert_ok(kv_seq_get_pages(*state, "s", 1, NULL, 0, &info));
    assert_int_equal(info.first_token, 80);
    assert_int_equal(info.first_block, 5);
    assert_int_equal(info.count, 2);
    assert_int_equal(pages_used(*state), 7 + 2);
}

static void a_failed_call_changes_nothing(void **state)
{
    assert_ok(kv_seq_create(*state, "s", 100, NULL));
    assert_fails(kv_seq_create(*state, "s", 1, NULL), KV_EXISTS, "'s'");
    assert_fails(kv_seq_create(*state, "t", 17, NULL), KV_FULL, "1 of 8 are free");
    assert_fails(kv_seq_create(*state, "t", 129, NULL), KV_TOO_LARGE, "--tokens");
    assert_fails(kv_seq_create(*state, "t", UINT64_MAX, NULL), KV_INVALID, "limit");
    assert_fails(kv_seq_create(*state, "a\nb", 1, NULL), KV_INVALID, "control character");
    assert_fails(kv_seq_create(*state, "\xFF", 1, NULL), KV_INVALID, "UTF-8");
    assert_fails(kv_seq_create(*state, NULL, 1, NULL), KV_INVALID, "empty");
    assert_fails(kv_seq_remove(*state, "t", NULL), KV_NOT_FOUND, "'t'");
    assert_int_equal(pages_used(*state), 9);
    assert_ok(kv_seq_create(*state, "t", 16, NULL));
}

static void a_snapshot_outlives_its_sequence(void **state)
{
    kv_pool *pool = *state;
    struct kv_sequence *original;
    struct kv_sequence *snapshot;
    assert_ok(kv_seq_create(pool, "s", 16, NULL));
    assert_fails(kv_sequence_find(pool, "s", &original), KV_NOT_FOUND, "'s'");
    assert_ok(kv_seq_publish(pool, "s", NULL));
    assert_ok(kv_seq_publish(pool, "s", NULL));
    assert_ok(kv_sequence_find(pool, "s", &original));
    assert_ok(kv_sequence_snapshot(pool, original, false, KV_NO_DEADLINE, &snapshot));
    kv_sequence_release(pool, original);
    assert_int_equal(pages_used(pool), 2);
    assert_ok(kv_seq_remove(pool, "s", NULL));
    assert_ok(kv_seq_create(pool, "s", 16, NULL));
    assert_int_equal(pages_used(pool), 4);

    kv_sequence_release(pool, snapshot);
    assert_int_equal(pages_used(pool), 2);
    assert_ok(kv_seq_remove(pool, "s", NULL));
    assert_int_equal(pages_used(pool), 0);
}

static void a_reserved_sequence_is_hidden(void **state)
{
    kv_pool *pool = *state;
    struct kv_shape shape;
    struct kv_sequence *reserved;
    assert_ok(kv_shape_init(&shape, &pool->layout, 16, NULL));
    assert_ok(kv_sequence_reserve(pool, "s", &shape, (struct kv_nonce){{1, 2}}, KV_NO_DEADLINE, &reserved));
    assert_fails(kv_seq_remove(pool, "s", NULL), KV_NOT_FOUND, "'s'");
    assert_fails(kv_seq_create(pool, "s", 1, NULL), KV_BUSY, "'s'");
    kv_pool_clear(pool, false);
    kv_sequence_publish(pool, reserved);
    kv_sequence_release(pool, reserved);
    assert_ok(kv_seq_remove(pool, "s", NULL));
    assert_int_equal(pages_used(pool), 0);
}

static void structs_of_other_releases_work(void **state)
{
    struct {
        kv_seq_options known;
        uint64_t later;
    } newer = {{.size = sizeof newer}, 0};
    assert_ok(kv_seq_create(*state, "a", 1, &newer.known));
    newer.later = 1;
    assert_fails(kv_seq_create(*state, "b", 1, &newer.known), KV_UNSUPPORTED, "option");

    kv_seq_options older = {.size = offsetof(kv_seq_options, salt), .salt = "not\npart of it"};
    assert_ok(kv_seq_create(*state, "b", 1, &older));
    older.size = 0;
    assert_fails(kv_seq_create(*state, "c", 1, &older), KV_INVALID, "sizeof");

    kv_plane_info plane = {.size = offsetof(kv_plane_info, head_stride), .head_stride = -1};
    assert_ok(kv_pool_get_plane(*state, 0, KV_VALUE, &plane));
    assert_int_equal(plane.page_stride, 2 * 2 * 16 * 128);
    assert_int_equal(plane.head_stride, -1);
    assert_fails(kv_pool_get_plane(*state, 0, KV_KEY_SCALE, &plane), KV_NOT_FOUND, "layer 0");
}

#define WITH_POOL(test) cmocka_unit_test_setup_teardown(test, create_pool, destroy_pool)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_POOL(memory_is_ready_from_the_start), WITH_POOL(a_window_takes_only_its_own_pages),
        WITH_POOL(a_failed_call_changes_nothing),  WITH_POOL(a_snapshot_outlives_its_sequence),
        WITH_POOL(a_reserved_sequence_is_hidden),  WITH_POOL(structs_of_other_releases_work),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
