/* What a CUDA graph can capture of a pass, and what it cannot. */
#include "steps/on_stream.h"

#define ENTRIES 3
#define STATE_VALUES 8
#define UNTOUCHED (-1)

static struct {
    CUgraphExec graph;
    struct tagged_rows rows;
    char *old_states;
    char *new_states;
} model;

/* Entry e gets the state `tag` + e, and its tokens have the tags from `tag` on. */
static void replay(uint32_t tag, const int32_t wanted_old_states[ENTRIES])
{
    float states[ENTRIES][STATE_VALUES];
    for (uint32_t i = 0; i < ENTRIES * STATE_VALUES; i++)
        states[i / STATE_VALUES][i % STATE_VALUES] = UNTOUCHED;
    write_memory(rig.pool, model.old_states, states, sizeof states);
    for (uint32_t entry = 0; entry < ENTRIES; entry++)
        for (uint32_t i = 0; i < STATE_VALUES; i++)
            states[entry][i] = (float)(tag + entry);
    write_memory(rig.pool, model.new_states, states, sizeof states);
    tag_rows(&model.rows, tag);

    assert_cuda(driver.cuGraphLaunch(model.graph, engine.stream));
    end_pass();
    catch_up();
    read_memory(rig.pool, states, model.old_states, sizeof states);
    for (uint32_t i = 0; i < ENTRIES * STATE_VALUES; i++)
        assert_int_equal((int32_t)states[i / STATE_VALUES][i % STATE_VALUES],
                         wanted_old_states[i / STATE_VALUES]);
}

static void a_captured_pass_serves_later_ones_of_other_sizes(void **state)
{
    (void)state;
    open_rig(HYBRID, .device = "cuda:0");
    make_rows(&model.rows, 0, 12);
    model.old_states = borrow_memory(rig.pool, sizeof(float[ENTRIES][STATE_VALUES]));
    model.new_states = borrow_memory(rig.pool, sizeof(float[ENTRIES][STATE_VALUES]));
    for (char id[] = "a"; *id <= 'c'; id[0]++)
        add_sequence(id, 0);
    begin_pass(IDS("a", "b", "c"), U32(2, 1, 3));
    engine_begin_capture(&engine);
    assert_ok(kv_step_get_state(rig.step, KV_STATE(1, 0), model.old_states, 0, rig.stream));
    assert_ok(kv_step_append(rig.step, 0, &model.rows.rows, rig.stream));
    assert_ok(kv_step_set_state(rig.step, KV_STATE(1, 0), model.new_states, 0, rig.stream));
    model.graph = engine_end_capture(&engine);
    replay(100, I32(0, 0, 0));

    begin_pass(IDS("c"), U32(1));
    replay(200, I32(102, UNTOUCHED, UNTOUCHED));
    begin_pass(IDS("b", "a"), U32(9, 3));
    replay(300, I32(101, 100, UNTOUCHED));
    begin_pass(IDS("c", "b", "a"), U32(1, 1, 1));
    replay(400, I32(200, 300, 301));

    assert_tags("a", 0, 0, 6, U32(100, 101, 309, 310, 311, 402), 6);
    assert_tags("b", 0, 0, 11, U32(102, 300, 301, 302, 303, 304, 305, 306, 307, 308, 401), 11);
    assert_tags("c", 0, 0, 5, U32(103, 104, 105, 200, 400), 5);
    assert_cuda(driver.cuGraphExecDestroy(model.graph));
    free_rows(&model.rows);
    return_memory(rig.pool, model.old_states);
    return_memory(rig.pool, model.new_states);
}

#define assert_refuses_capture(call) \
    do { \
        uint64_t used = pages_used(); \
        engine_begin_capture(&engine); \
        kv_status status = (call); \
        assert_cuda(driver.cuGraphExecDestroy(engine_end_capture(&engine))); \
        assert_fails(status, KV_INVALID, "captured"); \
        assert_int_equal(pages_used(), used); \
    } while (0)

static void assert_length(uint64_t tokens, uint64_t nodes)
{
    kv_seq_info info = {.size = sizeof info};
    assert_ok(kv_seq_get_info(rig.pool, "a", &info));
    assert_int_equal(info.tokens, tokens);
    assert_int_equal(info.tree_nodes, nodes);
}

static void the_hosts_part_of_a_pass_refuses_a_capture(void **state)
{
    (void)state;
    open_rig(HYBRID, .device = "cuda:0",
             .step = {.flags = KV_OWN_KERNELS, .requests = 2, .beams = 2, .vocabulary = 4, .kept_steps = 1});
    add_sequence("a", 4);
    assert_refuses_capture(try_to_begin(IDS("a"), U32(2)));
    begin_pass(IDS("a"), U32(2), .parents = I32(-1, -1));
    assert_refuses_capture(kv_step_end(rig.step, rig.stream));
    assert_refuses_capture(kv_step_abort(rig.step, rig.stream));
    assert_length(4, 0);
    end_pass();
    assert_refuses_capture(kv_step_gather_logits(rig.step, rig.stream));
    assert_refuses_capture(kv_step_pass_indirection(rig.step, rig.stream));
    assert_refuses_capture(kv_step_commit(rig.step, (const char *[]){"a"}, I32(1), 1, rig.stream));
    assert_length(4, 2);
    assert_ok(kv_step_commit(rig.step, (const char *[]){"a"}, I32(1), 1, rig.stream));
    assert_length(5, 0);
    catch_up();
    assert_buffer("gathered_counts", 0, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_ENGINE(a_captured_pass_serves_later_ones_of_other_sizes),
        WITH_ENGINE(the_hosts_part_of_a_pass_refuses_a_capture),
    };
    return cmocka_run_group_tests(tests, start_driver, leave_scratch_folder);
}
