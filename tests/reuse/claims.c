/* What one rank caches, and what it lets an engine claim. Blocks have 4 tokens. */
#include "counted.h"

#define open_reusing(layers, ...) open_rig(REUSING(layers), .step.flags = KV_OWN_KERNELS, __VA_ARGS__)

static uint64_t known_ids(const char *id)
{
    kv_seq_info info = {.size = sizeof info};
    assert_ok(kv_seq_get_info(rig.pool, id, &info));
    return info.token_ids;
}

/* The prefix must have the values of its ids. */
static void assert_cached(uint32_t first_id, uint32_t count, uint32_t wanted)
{
    assert_int_equal(claim("check", first_id, count, KV_ALL_TOKENS), wanted);
    assert_tags_from("check", 0, 0, wanted, first_id);
    remove_sequence("check");
}

static void a_claim_shares_the_whole_blocks_that_match(void **state)
{
    (void)state;
    open_reusing(FULL_LAYER);
    assert_int_equal(claim("a", 0, 14, KV_ALL_TOKENS), 0);
    compute("a", 14, 0);
    assert_int_equal(claim("b", 0, 30, KV_ALL_TOKENS), 12);
    assert_int_equal(known_ids("b"), 30);
    assert_int_equal(page_of("b", 0, 2), page_of("a", 0, 2));
    assert_int_equal(pages_used(), 4);
    assert_int_equal(claim("c", 0, 12, 11), 8);
    assert_int_equal(match(0, 11), 8);
    assert_int_equal(match(4, 8), 0);

    compute("b", 18, 12);
    assert_cached(0, 40, 28);
    kv_reuse_info info = reuse_info();
    assert_int_equal(info.grain, 4);
    assert_int_equal(info.sought_tokens, 14 + 30 + 12 + 40);
    assert_int_equal(info.reused_tokens, 12 + 8 + 28);
}

static void any_other_id_ends_the_prefix_before_its_block(void **state)
{
    (void)state;
    open_reusing(FULL_LAYER);
    cache_prompt(0, 16);
    for (uint32_t token = 0; token < 16; token++) {
        for (uint32_t bit = 0; bit < 32; bit += 31) {
            int32_t changed[16];
            kv_token_ids ids = counting(0, 16);
            ids.ids = memcpy(changed, ids.ids, sizeof changed);
            changed[token] ^= (int32_t)(1U << bit);
            assert_int_equal(match_with(options_with(&ids), KV_ALL_TOKENS), token / 4 * 4);
        }
    }
}

static void each_identity_has_prefixes_of_its_own(void **state)
{
    (void)state;
    const kv_seq_options identities[] = {
        {0},
        {.salt = "ab"},
        {.salt = "abc"},
        {.adapter = "ab"},
        {.salt = "b", .adapter = "a"},
        {.salt = "a", .adapter = "b"},
        {.first_position = 4},
    };
    kv_token_ids ids = counting(0, 8);
    open_reusing(FULL_LAYER);
    for (uint32_t i = 0; i < 2 * COUNT(identities); i++) {
        kv_seq_options options = identities[i % COUNT(identities)];
        options.size = sizeof options;
        options.token_ids = &ids;
        assert_int_equal(claim_with("a", options, KV_ALL_TOKENS), i < COUNT(identities) ? 0 : 8);
        if (i < COUNT(identities))
            compute("a", 8, 100 * i);
        assert_tags_from("a", 0, 0, 8, 100 * (i % COUNT(identities)));
        remove_sequence("a");
    }
}

static uint64_t match_keyed(const kv_extra_key *keys, size_t count)
{
    kv_token_ids ids = counting(0, 16);
    ids.keys = keys;
    ids.key_count = count;
    return match_with(options_with(&ids), KV_ALL_TOKENS);
}

static void extra_keys_count_from_their_tokens_on(void **state)
{
    (void)state;
    const kv_extra_key images[] = {{5, {1}}, {12, {2}}, {12, {3}}};
    kv_token_ids ids = counting(0, 16);
    ids.keys = images;
    ids.key_count = 2;
    open_reusing(FULL_LAYER);
    claim_with("a", options_with(&ids), 0);
    compute("a", 16, 0);

    assert_int_equal(match_keyed(images, 2), 16);
    assert_int_equal(match_keyed(images, 3), 12);
    assert_int_equal(match_keyed(images, 1), 12);
    assert_int_equal(match_keyed(images + 1, 1), 4);
    assert_int_equal(match_keyed(NULL, 0), 4);
    assert_int_equal(match_keyed(&(kv_extra_key){6, {1}}, 1), 4);
    assert_int_equal(match_keyed(&(kv_extra_key){5, {1, [31] = 1}}, 1), 4);

    /* A pop takes the key of token 12 with it. */
    assert_ok(kv_seq_pop(rig.pool, "a", 4, rig.stream));
    assert_ok(add_ids("a", 12, 12, 4));
    compute("a", 4, 12);
    assert_int_equal(match_keyed(images, 1), 16);
    assert_int_equal(match_keyed(images, 2), 16);
}

static void freed_blocks_stay_cached_until_their_pages_are_needed(void **state)
{
    (void)state;
    uint64_t free_pages;
    kv_pool_info pool = {.size = sizeof pool};
    open_reusing(FULL_LAYER, .capacity.tokens = 32);
    cache_prompt(0, 18);
    assert_int_equal(reuse_info().cached_pages, 4);
    assert_ok(kv_pool_get_free_pages(rig.pool, 0, &free_pages, NULL));
    assert_int_equal(free_pages, 8);
    assert_ok(kv_pool_get_info(rig.pool, &pool));
    assert_true(pool.is_empty);

    add_sequence("fits beside", 16);
    assert_cached(0, 18, 16);
    add_sequence("takes one", 4);
    assert_int_equal(reuse_info().evicted_pages, 1);
    assert_cached(0, 18, 12);

    claim("holds the rest", 0, 18, KV_ALL_TOKENS);
    assert_fails(kv_seq_create(rig.pool, "too much", 1, NULL), KV_FULL, "0 of 8 are free");
    assert_cached(0, 18, 12);
}

static void a_prompt_that_is_computed_twice_is_cached_once(void **state)
{
    (void)state;
    open_reusing(FULL_LAYER);
    claim("a", 0, 8, 0);
    claim("b", 0, 12, 0);
    compute("a", 8, 0);
    compute("b", 12, 0);
    remove_sequence("a");
    remove_sequence("b");
    cache_prompt(0, 12);
    assert_int_equal(reuse_info().cached_pages, 3);
    assert_int_equal(pages_used(), 0);
    assert_cached(0, 12, 12);
}

static void overwrite_by_a_pop(const char *id)
{
    assert_ok(kv_seq_pop(rig.pool, id, 6, rig.stream));
    assert_int_equal(known_ids(id), 6);
    assert_ok(add_ids(id, 6, 500, 6));
    compute(id, 6, 500);
}

static void overwrite_by_a_write(const char *id)
{
    struct tagged_rows rows;
    make_rows(&rows, 0, 1);
    tag_rows(&rows, 500);
    assert_ok(kv_seq_write(rig.pool, id, 0, 6, &rows.rows, rig.stream));
    assert_int_equal(known_ids(id), 6);
    free_rows(&rows);
}

static void overwrite_by_extending(const char *id)
{
    struct tagged_rows rows;
    make_rows(&rows, 0, 6);
    tag_rows(&rows, 500);
    assert_ok(kv_seq_pop(rig.pool, id, 6, rig.stream));
    assert_ok(kv_seq_extend(rig.pool, id, 6, 0, rig.stream));
    assert_ok(kv_seq_append(rig.pool, id, 0, &rows.rows, rig.stream));
    assert_ok(kv_seq_publish(rig.pool, id, rig.stream));
    free_rows(&rows);
}

static void overwrite_by_a_fork(const char *id)
{
    assert_ok(kv_seq_fork(rig.pool, id, "child", 6, 0));
    remove_sequence(id);
    assert_int_equal(known_ids("child"), 6);
    compute("child", 6, 500);
    assert_ok(kv_seq_fork(rig.pool, "child", id, KV_ALL_TOKENS, 0));
    remove_sequence("child");
}

static void a_changed_block_is_copied_or_leaves_the_cache(void **state)
{
    void (*const ways[])(const char *) = {overwrite_by_a_pop, overwrite_by_a_write, overwrite_by_extending,
                                          overwrite_by_a_fork};
    for (size_t way = 0; way < 2 * COUNT(ways); way++) {
        bool is_shared = way % 2;
        open_reusing(FULL_LAYER);
        cache_prompt(0, 12);
        claim("writer", 0, 12, KV_ALL_TOKENS);
        if (is_shared)
            claim("reader", 0, 12, KV_ALL_TOKENS);
        ways[way / 2]("writer");
        assert_tags_from("writer", 0, 0, 6, 0);
        assert_tags_from("writer", 0, 6, 1, 500);
        assert_cached(0, 12, is_shared ? 12 : 4);
        close_rig(state);
    }
}

static void beams_cache_their_own_continuations(void **state)
{
    (void)state;
    struct tagged_rows rows;
    open_rig(REUSING(FULL_LAYER), .step.beams = 2, .step.drafts = 1);
    cache_prompt(0, 6);
    assert_int_equal(claim("first", 0, 6, KV_ALL_TOKENS), 4);
    compute("first", 2, 4);
    assert_ok(kv_seq_fork(rig.pool, "first", "second", KV_ALL_TOKENS, 0));
    make_rows(&rows, 0, 4);
    tag_rows(&rows, 6);
    begin_pass(IDS("first", "second"), .lengths = U32(2, 2), .beams = U32(0, 1));
    assert_ok(kv_step_append(rig.step, 0, &rows.rows, rig.stream));
    end_pass();
    assert_ok(add_ids("second", 6, 8, 2));
    assert_ok(add_ids("first", 6, 6, 2));
    remove_sequence("first");
    remove_sequence("second");
    free_rows(&rows);

    assert_cached(0, 8, 8);
    kv_token_ids ids = {sizeof ids, I32(0, 1, 2, 3, 4, 5, 8, 9), .count = 8};
    assert_int_equal(claim_with("again", options_with(&ids), KV_ALL_TOKENS), 8);
    assert_tags("again", 0, 0, 8, U32(0, 1, 2, 3, 4, 5, 8, 9), 8);
}

static void ids_may_come_before_during_or_after_their_step(void **state)
{
    (void)state;
    open_reusing(FULL_LAYER);
    add_sequence("a", 0);
    assert_ok(add_ids("a", 0, 0, 5));
    assert_int_equal(match(0, 99), 0);
    compute("a", 5, 0);
    assert_int_equal(match(0, 99), 4);

    begin_tagged("a", 4, 5);
    assert_ok(add_ids("a", 5, 5, 4));
    assert_int_equal(match(0, 99), 4);
    end_pass();
    assert_int_equal(match(0, 99), 8);

    compute("a", 8, 9);
    assert_int_equal(match(0, 99), 8);
    for (uint32_t token = 9; token < 17; token++) {
        assert_ok(add_ids("a", token, token, 1));
        assert_int_equal(match(0, 99), (token + 1) / 4 * 4);
    }
    assert_cached(0, 99, 16);
}

static void the_ids_of_an_aborted_step_can_be_replaced(void **state)
{
    (void)state;
    open_reusing(FULL_LAYER);
    claim("a", 0, 2, 0);
    compute("a", 2, 0);
    assert_ok(add_ids("a", 2, 500, 10));
    begin_tagged("a", 10, 500);
    assert_ok(kv_step_abort(rig.step, rig.stream));
    assert_int_equal(reuse_info().cached_pages, 0);

    assert_ok(add_ids("a", 2, 2, 6));
    assert_int_equal(known_ids("a"), 8);
    compute("a", 6, 2);
    assert_cached(0, 12, 8);
}

static void reserved_tokens_are_cached_only_once_they_are_published(void **state)
{
    (void)state;
    kv_token_ids ids = counting(0, 8);
    kv_seq_options options = options_with(&ids);
    open_reusing(FULL_LAYER);
    assert_ok(kv_seq_create(rig.pool, "given up", 8, &options));
    assert_ok(add_ids("given up", 8, 8, 4));
    remove_sequence("given up");
    assert_ok(kv_seq_create(rig.pool, "a", 8, &options));
    assert_int_equal(match(0, 8), 0);
    assert_ok(kv_seq_publish(rig.pool, "a", rig.stream));
    assert_int_equal(match(0, 8), 8);
}

static void forgetting_covers_the_sequences_that_exist(void **state)
{
    (void)state;
    open_reusing(FULL_LAYER);
    cache_prompt(100, 8);
    claim("old", 0, 16, 0);
    compute("old", 8, 0);
    assert_ok(kv_prefix_forget_all(rig.pool));
    assert_ok(kv_seq_fork(rig.pool, "old", "child", 0, 0));
    assert_ok(add_ids("child", 0, 0, 4));
    compute("child", 4, 0);
    compute("old", 8, 8);
    assert_int_equal(match(0, 16) + match(100, 8) + reuse_info().cached_pages, 0);
    assert_tags_from("old", 0, 0, 16, 0);

    cache_prompt(0, 8);
    assert_cached(0, 16, 8);
}

static void a_step_that_ends_after_a_clearing_caches_nothing(void **state)
{
    (void)state;
    open_reusing(FULL_LAYER);
    claim("a", 0, 8, 0);
    begin_tagged("a", 8, 0);
    assert_ok(kv_pool_clear(rig.pool, rig.stream));
    end_pass();
    assert_int_equal(match(0, 8), 0);
    assert_int_equal(reuse_info().cached_pages + pages_used(), 0);
}

static void a_windowed_layer_needs_only_its_last_window(void **state)
{
    (void)state;
    kv_token_ids ids = counting(0, 22);
    open_reusing(WINDOW_LAYER ", " FULL_LAYER);
    /* This retains the tokens from 16 on in its first layer. */
    add_sequence("a", 22, .token_ids = &ids);
    assert_int_equal(match(0, 30), 0);
    assert_ok(add_ids("a", 22, 22, 6));
    compute("a", 6, 22);
    assert_int_equal(match(0, 23), 0);
    assert_int_equal(match(0, 27), 24);
    assert_int_equal(claim("b", 0, 30, KV_ALL_TOKENS), 28);
    assert_tags_from("b", 0, 22, 6, 22);

    /* A pass caches even the blocks that its own end leaves behind. */
    cache_prompt(0, 12);
    assert_int_equal(match(0, 23), 12);
    assert_int_equal(claim("c", 0, 11, KV_ALL_TOKENS), 8);
    assert_tags_from("c", 0, 2, 6, 2);
}

static void a_sequence_with_a_window_reuses_what_it_would_have_seen_whole(void **state)
{
    (void)state;
    kv_token_ids ids = counting(0, 40);
    kv_seq_options sliding = {sizeof sliding, .window = 10, .sinks = 2, .token_ids = &ids};
    open_reusing(FULL_LAYER);
    claim_with("a", sliding, 0);
    compute("a", 13, 0);
    compute("a", 11, 13);
    assert_cached(0, 40, 12);
    assert_ok(kv_seq_set_window(rig.pool, "a", 0, 0, rig.stream));
    compute("a", 16, 24);
    assert_cached(0, 40, 12);

    cache_prompt(0, 40);
    assert_int_equal(claim_with("b", sliding, KV_ALL_TOKENS), 8);
    compute("b", 8, 8);
    assert_tags_from("b", 0, 0, 2, 0);
    assert_tags_from("b", 0, 8, 8, 8);
}

static void sinks_in_a_windowed_layer_rule_out_reuse(void **state)
{
    (void)state;
    kv_token_ids ids = counting(0, 12);
    kv_seq_options with_sinks = {sizeof with_sinks, .window = 100, .sinks = 2, .token_ids = &ids};
    open_reusing(WINDOW_LAYER, .capacity.history = 8);
    claim_with("a", with_sinks, 0);
    compute("a", 12, 500);
    assert_int_equal(match(0, 12), 0);

    /* Its values have seen the sinks, even once it has none. */
    assert_ok(kv_seq_set_window(rig.pool, "a", 0, 0, rig.stream));
    compute("a", 1, 512);
    assert_int_equal(match(0, 12), 0);

    cache_prompt(0, 12);
    assert_int_equal(match(0, 12), 12);
    assert_int_equal(match_with(with_sinks, KV_ALL_TOKENS), 0);
}

static void a_hybrid_goes_on_only_where_a_pass_has_left_a_state(void **state)
{
    (void)state;
    open_reusing(FULL_LAYER ", " STATE_LAYER);
    claim("a", 0, 30, 0);
    compute("a", 8, 0);
    uint32_t state_at_8 = page_of("a", KV_STATE(1, 0), 0);
    compute("a", 6, 8);
    compute("a", 6, 14);
    compute("a", 10, 20);
    remove_sequence("a");
    assert_int_equal(match(0, 30), 20);
    assert_int_equal(match(0, 7), 0);
    assert_int_equal(claim("b", 0, 19, KV_ALL_TOKENS), 8);
    assert_int_equal(page_of("b", KV_STATE(1, 0), 0), state_at_8);

    struct tagged_rows values;
    make_rows(&values, 0, 1);
    tag_rows(&values, 0);
    kv_layer_rows row = {sizeof row, 1, values.arrays, .count = 1};
    assert_ok(kv_seq_write(rig.pool, "b", KV_STATE(1, 0), 0, &row, rig.stream));
    assert_int_equal(match(0, 19), 0);

    remove_sequence("b");
    assert_ok(kv_pool_set_initial_state(rig.pool, KV_STATE(1, 0), values.arrays->base, rig.stream));
    assert_int_equal(match(0, 30), 0);
    free_rows(&values);
}

static void behind_an_encoder_only_a_prompt_with_an_extra_key_is_reused(void **state)
{
    (void)state;
    const kv_extra_key audio = {0, {7}};
    kv_token_ids ids = counting(0, 16);
    ids.keys = &audio;
    ids.key_count = 1;
    open_reusing("{" HEADS ", 'cross': {" HEADS "}}");
    cache_prompt(0, 16);
    assert_int_equal(match(0, 16), 0);
    add_sequence("a", 16, .token_ids = &ids, .encoder_tokens = 5);
    assert_int_equal(match_keyed(&audio, 1), 16);
    assert_int_equal(match_keyed(&(kv_extra_key){0, {8}}, 1), 0);
}

static void a_pool_without_reuse_finds_nothing(void **state)
{
    (void)state;
    open_rig(ONE_LAYER);
    cache_prompt(0, 16);
    assert_int_equal(claim("a", 0, 16, KV_ALL_TOKENS), 0);
    assert_int_equal(known_ids("a"), 16);
    assert_ok(kv_prefix_forget_all(rig.pool));
    kv_reuse_info info = reuse_info();
    assert_int_equal(info.grain + info.cached_pages + info.sought_tokens, 0);
}

static void bad_requests_are_refused_and_change_nothing(void **state)
{
    (void)state;
    kv_prefix found = {.size = sizeof found};
    kv_token_ids ids = counting(0, 8);
    kv_seq_options options = options_with(&ids);
    open_reusing(FULL_LAYER);
    claim("a", 0, 8, 0);
    compute("a", 8, 0);
    assert_fails(kv_prefix_claim(rig.pool, "a", &options, 8, &found, NULL), KV_EXISTS, "'a'");
    assert_fails(kv_prefix_claim(rig.pool, "", &options, 8, &found, NULL), KV_INVALID, "sequence id");
    assert_fails(kv_prefix_claim(rig.pool, "b", &options, 8, NULL, NULL), KV_INVALID, "found");
    assert_fails(kv_prefix_claim(rig.pool, "b", &options, 8, &(kv_prefix){0}, NULL), KV_INVALID, "size");
    assert_fails(add_ids("b", 0, 0, 1), KV_NOT_FOUND, "'b'");
    assert_fails(add_ids("a", 9, 9, 1), KV_INVALID, "knows only 8");
    assert_fails(add_ids("a", 7, 9, 1), KV_INVALID, "pop it first");
    assert_fails(add_ids("a", UINT64_MAX, 0, 1), KV_INVALID, "at most");

    ids.key_count = 2;
    assert_fails(kv_prefix_match(rig.pool, &options, 8, &found), KV_INVALID, "NULL");
    ids.keys = (const kv_extra_key[]){{5, {0}}, {4, {0}}};
    assert_fails(kv_prefix_match(rig.pool, &options, 8, &found), KV_INVALID, "later token");
    assert_fails(kv_seq_add_token_ids(rig.pool, "a", 8, &ids), KV_INVALID, "from 8 up to 16");
    options = (kv_seq_options){sizeof options, .encoder_tokens = 1};
    assert_fails(kv_prefix_claim(rig.pool, "b", &options, 8, &found, NULL), KV_INVALID, "kv_seq_extend");

    assert_int_equal(known_ids("a"), 8);
    assert_int_equal(reuse_info().sought_tokens, 8);
    remove_sequence("a");
    assert_int_equal(pages_used(), 0);
    assert_cached(0, 8, 8);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_RIG(a_claim_shares_the_whole_blocks_that_match),
        WITH_RIG(any_other_id_ends_the_prefix_before_its_block),
        WITH_RIG(each_identity_has_prefixes_of_its_own),
        WITH_RIG(extra_keys_count_from_their_tokens_on),
        WITH_RIG(freed_blocks_stay_cached_until_their_pages_are_needed),
        WITH_RIG(a_prompt_that_is_computed_twice_is_cached_once),
        WITH_RIG(a_changed_block_is_copied_or_leaves_the_cache),
        WITH_RIG(beams_cache_their_own_continuations),
        WITH_RIG(ids_may_come_before_during_or_after_their_step),
        WITH_RIG(the_ids_of_an_aborted_step_can_be_replaced),
        WITH_RIG(reserved_tokens_are_cached_only_once_they_are_published),
        WITH_RIG(forgetting_covers_the_sequences_that_exist),
        WITH_RIG(a_step_that_ends_after_a_clearing_caches_nothing),
        WITH_RIG(a_windowed_layer_needs_only_its_last_window),
        WITH_RIG(a_sequence_with_a_window_reuses_what_it_would_have_seen_whole),
        WITH_RIG(sinks_in_a_windowed_layer_rule_out_reuse),
        WITH_RIG(a_hybrid_goes_on_only_where_a_pass_has_left_a_state),
        WITH_RIG(behind_an_encoder_only_a_prompt_with_an_extra_key_is_reused),
        WITH_RIG(a_pool_without_reuse_finds_nothing),
        WITH_RIG(bad_requests_are_refused_and_change_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
