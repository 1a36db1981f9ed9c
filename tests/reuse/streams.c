/* Cached pages pass between requests that know nothing of each other's streams. */
#include "reuse/counted.h"
#include "steps/on_stream.h"

static void a_claim_waits_on_its_stream_for_the_work_that_writes_the_prefix(void **state)
{
    (void)state;
    struct engine other;
    struct tagged_rows rows;
    open_rig(REUSING(FULL_LAYER), .device = "cuda:0");
    make_rows(&rows, 0, 8);
    tag_rows(&rows, 0);
    claim("writer", 0, 8, 0);
    engine_start(&other, 0);
    engine_stall(&engine);
    begin_pass(IDS("writer"), .lengths = U32(8));
    assert_ok(kv_step_append(rig.step, 0, &rows.rows, rig.stream));
    end_pass();

    rig.stream = other.stream;
    assert_int_equal(claim("reader", 0, 8, KV_ALL_TOKENS), 8);
    assert_int_equal(kv_cuda.cuStreamQuery(other.stream), CUDA_ERROR_NOT_READY);
    engine_resume(&engine);
    assert_tags_from("reader", 0, 0, 8, 0);
    rig.stream = engine.stream;
    engine_stop(&other);
    free_rows(&rows);
}

static void a_cached_page_that_a_stream_may_still_read_is_copied_before_a_write(void **state)
{
    (void)state;
    open_rig(REUSING(FULL_LAYER), .device = "cuda:0", .step.flags = KV_OWN_KERNELS);
    cache_prompt(0, 8);
    claim("gone", 0, 8, KV_ALL_TOKENS);
    uint32_t page = page_of("gone", 0, 1);
    engine_stall(&engine);
    assert_ok(kv_seq_remove(rig.pool, "gone", rig.stream));

    assert_int_equal(claim("writer", 0, 8, KV_ALL_TOKENS), 8);
    assert_ok(kv_seq_pop(rig.pool, "writer", 1, rig.stream));
    advance("writer", 1);
    assert_int_not_equal(page_of("writer", 0, 1), page);
    assert_int_equal(match(0, 8), 8);
    engine_resume(&engine);
    assert_tags_from("writer", 0, 0, 7, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_ENGINE(a_claim_waits_on_its_stream_for_the_work_that_writes_the_prefix),
        WITH_ENGINE(a_cached_page_that_a_stream_may_still_read_is_copied_before_a_write),
    };
    return cmocka_run_group_tests(tests, start_driver, leave_scratch_folder);
}
