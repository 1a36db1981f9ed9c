/* Ranks with different caches agree on a prefix. Each has a pool of its own, with blocks of 4 tokens. */
#include "c/served.h"
#include "group/job.h"
#include "reuse/counted.h"

#define RANKS 3
#define PROMPT 40

static struct rig rigs[RANKS];
static kv_token_ids ids;
static kv_prefix results[RANKS];
static uint32_t careless_rank; /* which gives no place for its result */

/* Caches the prompt in passes that end at these tokens; the list ends with 0. */
static void prepare(uint32_t rank, const char *cache, const uint32_t *ends)
{
    open_rig(cache, .step.flags = KV_OWN_KERNELS);
    claim("earlier", 0, PROMPT, 0);
    for (uint32_t tokens = 0; *ends; tokens = *ends++)
        compute("earlier", *ends - tokens, tokens);
    remove_sequence("earlier");
    rigs[rank] = rig;
}

static kv_status claim_on_rank(kv_group *group, struct rank *rank)
{
    uint32_t index = rank->options.rank;
    kv_seq_options options = options_with(&ids);
    results[index].size = sizeof *results;
    return kv_prefix_claim_together(group, rigs[index].pool, "s", &options, KV_ALL_TOKENS,
                                    index == careless_rank ? NULL : &results[index], NULL);
}

static void claim_on_all(kv_status status, const char *naming)
{
    ids = counting(0, PROMPT);
    plan(RANKS, CALLBACK, claim_on_rank);
    run(status, naming);
}

static void assert_agreed(uint32_t tokens)
{
    claim_on_all(KV_OK, "");
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        kv_seq_info info = {.size = sizeof info};
        rig = rigs[rank];
        assert_int_equal(results[rank].tokens, tokens);
        assert_ok(kv_seq_get_info(rig.pool, "s", &info));
        assert_int_equal(info.tokens, tokens);
        assert_int_equal(info.token_ids, PROMPT);
        assert_tags_from("s", 0, 0, tokens, 0);
        assert_int_equal(reuse_info().sought_tokens, 2 * PROMPT);
        assert_int_equal(reuse_info().reused_tokens, tokens);
        remove_sequence("s");
        assert_int_equal(pages_used(), 0);
    }
}

static void all_get_the_shortest_of_their_prefixes(void **state)
{
    (void)state;
    prepare(0, REUSING(FULL_LAYER), U32(40, 0));
    prepare(1, REUSING(FULL_LAYER), U32(14, 0));
    prepare(2, REUSING(FULL_LAYER), U32(25, 0));
    assert_agreed(12);
}

static void with_states_they_go_back_to_one_that_all_have(void **state)
{
    (void)state;
    prepare(0, REUSING(FULL_LAYER ", " STATE_LAYER), U32(4, 8, 16, 24, 40, 0));
    prepare(1, REUSING(FULL_LAYER ", " STATE_LAYER), U32(4, 8, 12, 20, 32, 0));
    prepare(2, REUSING(FULL_LAYER), U32(36, 0));
    assert_agreed(8);
}

static void one_empty_cache_leaves_all_without_a_prefix(void **state)
{
    (void)state;
    prepare(0, REUSING(FULL_LAYER), U32(40, 0));
    prepare(1, REUSING(FULL_LAYER), U32(40, 0));
    prepare(2, REUSING(FULL_LAYER), U32(0));
    assert_agreed(0);
}

static void one_failure_fails_all_and_leaves_no_sequence(void **state)
{
    (void)state;
    for (uint32_t rank = 0; rank < RANKS; rank++)
        prepare(rank, REUSING(FULL_LAYER), U32(16, 0));
    careless_rank = 1;
    claim_on_all(KV_INVALID, "found");
    careless_rank = RANKS;
    add_sequence("s", 3);
    claim_on_all(KV_EXISTS, "exists already");

    assert_int_equal(pages_used(), 1);
    remove_sequence("s");
    assert_agreed(16);
}

static int start_job(void **state)
{
    job = zeroed(sizeof *job);
    job->reserved_port = -1;
    careless_rank = RANKS;
    return enter_scratch_folder(state);
}

static int close_rigs(void **state)
{
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        rig = rigs[rank];
        rigs[rank] = (struct rig){0};
        close_rig(state);
    }
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(all_get_the_shortest_of_their_prefixes, close_rigs),
        cmocka_unit_test_teardown(with_states_they_go_back_to_one_that_all_have, close_rigs),
        cmocka_unit_test_teardown(one_empty_cache_leaves_all_without_a_prefix, close_rigs),
        cmocka_unit_test_teardown(one_failure_fails_all_and_leaves_no_sequence, close_rigs),
    };
    return cmocka_run_group_tests(tests, start_job, leave_scratch_folder);
}
