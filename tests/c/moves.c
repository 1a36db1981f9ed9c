/* Sequences with windows, sinks, states and cross-attention, made by real steps, move between random layouts.
 */
#include "improvise.h"

#include "base/numbers.h"

#ifdef HAVE_NCCL
#include "gpu/engine.h"
#endif

#define CASES 15
#define MOST_RANKS 6

static struct story_model model;
static struct stepper source;
static struct stepper target;
static struct story story; /* of the source's "s" */

static void choose_case(unsigned number, uint32_t most_ranks)
{
    seed_case(number);
    model = random_story_model();
    kv_dtype dtype = 1 + random_below(KV_INT8);
    stepper_choose(&source, &model, dtype, most_ranks);
    stepper_choose(&target, &model, PICK(dtype, 1 + random_below(KV_INT8)), most_ranks);
    story = random_empty_story(&model);
}

static void start(void)
{
    stepper_start(&source, "source");
    stepper_start(&target, "target");
    stepper_create(&source, "s", &story);
}

static void stop(void)
{
    stepper_stop(&source);
    stepper_stop(&target);
}

static kv_descriptor *offer(uint64_t flags, uint64_t first_token)
{
    kv_offer_options options = {sizeof options, .flags = flags, .first_token = first_token};
    kv_descriptor *ticket = NULL;
    assert_ok(kv_client_offer(source.served.client, "s", &options, &ticket));
    return ticket;
}

/* Frees the ticket. */
static void receive(kv_descriptor *ticket, kv_receive_options options)
{
    options.size = sizeof options;
    options.flags |= KV_ALLOW_LOSSY | KV_VERIFY;
    assert_ok(kv_client_receive(target.served.client, ticket, &options, NULL));
    kv_descriptor_free(ticket);
}

static void pass_through_a_file(const char *path, struct digest digest)
{
    kv_import_options options = {sizeof options, .dp_rank = {&target.served.pool.dp_rank, 1},
                                 .flags = KV_ALLOW_LOSSY | KV_VERIFY};
    kv_descriptor *file = NULL;
    assert_ok(kv_client_export(source.served.client, "s", path, NULL, NULL));
    assert_ok(kv_file_describe(path, NULL, &file));
    assert_string_equal(string_at(file, "seq.digest"), digest.text);
    kv_descriptor_free(file);
    assert_ok(kv_client_import(target.served.client, path, &options, NULL));
}

static void check_arrival(struct story arrived, struct digest digest)
{
    assert_ok(stepper_compare(&target, "s", &arrived));
    bool is_converted = source.served.pool.dtype != target.served.pool.dtype &&
                        (model_has(&model, SELF_CACHE) || model_has(&model, CROSS_CACHE));
    if (!is_converted)
        assert_string_equal(digest_of(target.served.client, "s").text, digest.text);
    go_on(&target, &arrived, 3);
    assert_ok(stepper_compare(&target, "s", &arrived));
}

/* `way` is a transport, or the name of a file. */
static void check_move(const char *way)
{
    start();
    go_on(&source, &story, random_below(7));
    if (random_below(3) == 0)
        speculate(&source, &story, false);
    assert_ok(stepper_compare(&source, "s", &story));

    struct digest digest = digest_of(source.served.client, "s");
    if (strchr(way, '.'))
        pass_through_a_file(way, digest);
    else
        receive(offer(0, 0), (kv_receive_options){.transport = way});
    check_arrival(story, digest);
    stop();
}

static void check_random_moves(const char *way, unsigned first_case)
{
    for (unsigned number = first_case; number < first_case + cases_for_device(CASES); number++) {
        choose_case(number, MOST_RANKS);
        check_move(way);
    }
}

static void all_state_moves_on_one_host(void **state)
{
    (void)state;
    check_random_moves("auto", 1000);
}

static void all_state_moves_by_tls(void **state)
{
    (void)state;
    check_random_moves("tls", 2000);
}

static void all_state_moves_by_ucx(void **state)
{
    (void)state;
    require_ucx();
    check_random_moves("ucx", 3000);
}

static void all_state_moves_through_a_file(void **state)
{
    (void)state;
    check_random_moves("s.safetensors", 4000);
}

static void all_state_moves_through_an_archive(void **state)
{
    (void)state;
    check_random_moves("s.tar", 4500);
}

static void compare_family(const char *const *ids, const struct story *stories, size_t count)
{
    for (size_t i = 0; i < count; i++)
        assert_ok(stepper_compare(&target, ids[i], &stories[i]));
}

/* Each has left "s" at another point. They share pages again, and must still go their own ways. */
static void check_restored_forks(void)
{
    static const char *const ids[] = {"elder", "younger", "s"};
    struct story stories[COUNT(ids)];
    start();
    for (size_t i = 0; i < COUNT(ids) - 1; i++) {
        go_on(&source, &story, PICK(0, 1, 3));
        stepper_fork(&source, "s", ids[i], KV_ALL_TOKENS);
        stepper_publish(&source, ids[i]);
        stories[i] = story;
        if (random_below(2))
            play_pass(&source, ids[i], &stories[i], 1 + random_below(24));
    }
    go_on(&source, &story, random_below(3));
    stories[COUNT(ids) - 1] = story;

    kv_import_options options = {sizeof options, .dp_rank = {&target.served.pool.dp_rank, 1},
                                 .flags = KV_ALLOW_LOSSY};
    assert_ok(kv_client_save(source.served.client, "s.tar", NULL, NULL));
    assert_ok(kv_client_import(target.served.client, "s.tar", &options, NULL));
    compare_family(ids, stories, COUNT(ids));
    for (size_t i = 0; i < COUNT(ids); i++)
        play_pass(&target, ids[i], &stories[i], PICK(1, 2, 9));
    compare_family(ids, stories, COUNT(ids));
    stop();
}

static void forks_return_from_a_saved_pool(void **state)
{
    (void)state;
    for (unsigned number = 0; number < cases_for_device(CASES); number++) {
        choose_case(4700 + number, 4);
        check_restored_forks();
    }
}

#ifdef HAVE_NCCL
static void all_state_moves_by_nccl(void **state)
{
    (void)state;
    if (!getenv("FAKE_GPU") || !tests_run_on_gpu())
        skip_because("NCCL needs a GPU for each rank, and so the eight of the stand-in");
    require_nccl();
    for (unsigned number = 5000; number < 5000 + cases_for_device(CASES); number++) {
        choose_case(number, 4);
        source.served.pool.device = "cuda:0,1,2,3";
        target.served.pool.device = "cuda:4,5,6,7";
        check_move("nccl");
    }
}
#endif

/* A sink if there is one, since those lie apart; UINT32_MAX if the cache is sure of no position. */
static uint32_t a_retained_position(const struct cache *cache)
{
    uint32_t length = story_length(&story, cache);
    uint32_t choices = cache->kind == SELF_CACHE ? (uint32_t)kv_min(story.sinks, length) : length;
    return choices ? random_below(choices) : length - 1;
}

static void one_changed_value_changes_the_digest_and_not_an_offer(void **state)
{
    (void)state;
    for (unsigned number = 6000; number < 6000 + cases_for_device(CASES); number++) {
        choose_case(number, MOST_RANKS);
        start();
        go_on(&source, &story, random_below(4));
        play_pass(&source, "s", &story, 9);
        struct story offered = story;
        struct digest digest = digest_of(source.served.client, "s");
        kv_descriptor *ticket = offer(0, 0);

        struct digest before = digest;
        for (const struct cache *cache = model.caches; cache < model.caches + model.count; cache++) {
            uint32_t position = a_retained_position(cache);
            if (position == UINT32_MAX)
                continue;
            stepper_write(&source, "s", &story, cache, position, 32);
            struct digest after = digest_of(source.served.client, "s");
            assert_string_not_equal(after.text, before.text);
            before = after;
        }
        receive(ticket, (kv_receive_options){.transport = number % 2 ? "auto" : "tls"});
        check_arrival(offered, digest);
        stop();
    }
}

static void an_offer_stays_as_it_was_while_the_engine_goes_on(void **state)
{
    (void)state;
    for (unsigned number = 7000; number < 7000 + cases_for_device(CASES); number++) {
        choose_case(number, MOST_RANKS);
        start();
        go_on(&source, &story, 1 + random_below(3));
        struct story offered = story;
        struct digest digest = digest_of(source.served.client, "s");
        kv_descriptor *ticket = offer(0, 0);

        if (random_below(2)) {
            stepper_pop(&source, "s", story.tokens);
            story.tokens = story.evicted = 0;
        }
        go_on(&source, &story, 4);
        receive(ticket, (kv_receive_options){.transport = number % 2 ? "auto" : "tls"});
        check_arrival(offered, digest);
        assert_ok(stepper_compare(&source, "s", &story));
        stop();
    }
}

/* Over the target's ranks that hold the cache. */
static kv_status await_cache(const struct cache *cache, uint32_t tokens, double timeout)
{
    kv_status worst = KV_OK;
    EACH_ENGINE (engine, &target) {
        kv_status status = worst ? worst : kv_seq_wait_layer(engine->pool, "s", cache->name, tokens, timeout);
        worst = status == KV_NOT_FOUND ? KV_OK : status;
    }
    return worst;
}

/* Begins a receive into the target, which follows what the source writes. */
static kv_transceiver *follow(const char *transport)
{
    kv_receive_options options = {sizeof options, .transport = transport,
                                  .flags = KV_INTO | KV_ALLOW_LOSSY | KV_VERIFY};
    kv_transceiver *receiver = NULL;
    stepper_reserve(&target, "s", &story);
    kv_descriptor *ticket = offer(KV_STREAM, 0);
    assert_ok(kv_transceiver_open("target", NULL, &receiver));
    assert_ok(kv_transceiver_receive(receiver, ticket, &options, &(kv_transfer){0}));
    kv_descriptor_free(ticket);
    return receiver;
}

static kv_transceiver *follow_a_pass(uint32_t tokens, const char *transport)
{
    story_lengthen(&story, tokens);
    stepper_begin(&source, "s", tokens, true);
    return follow(transport);
}

static void finish_following(kv_transceiver *receiver)
{
    assert_event(receiver, KV_RECEIVED, KV_OK, "");
    kv_transceiver_close(receiver);
    stepper_publish(&target, "s");
    check_arrival(story, digest_of(source.served.client, "s"));
}

static void a_streamed_pass_leaves_layer_by_layer(void **state)
{
    (void)state;
    for (unsigned number = 8000; number < 8000 + cases_for_device(CASES); number++) {
        choose_case(number, MOST_RANKS);
        start();
        if (random_below(3))
            play_pass(&source, "s", &story, 1 + random_below(STEPPER_MAX_PASS));
        uint32_t tokens = 1 + random_below(STEPPER_MAX_PASS);
        kv_transceiver *receiver = follow_a_pass(tokens, number % 2 ? "auto" : "tls");
        for (const struct cache *cache = model.caches; cache < model.caches + model.count; cache++) {
            if (cache->kind != CROSS_CACHE)
                assert_fails(await_cache(cache, 0, 0), KV_TIMEOUT, "");
            stepper_feed(&source, cache, &story, tokens);
            assert_ok(await_cache(cache, 0, 20));
        }
        stepper_end(&source);
        finish_following(receiver);
        stop();
    }
}

/* The last chunk brings the states and the encoder's tokens. */
static void prefill_chunk(uint32_t first, uint32_t end)
{
    for (const struct cache *cache = model.caches; cache < model.caches + model.count; cache++) {
        bool is_chunked = cache->kind == SELF_CACHE;
        if (!is_chunked && end < story.tokens)
            continue;
        uint32_t until = is_chunked ? end : story_length(&story, cache);
        stepper_append(&source, "s", &story, cache, is_chunked ? first : 0, until);
        assert_ok(await_cache(cache, until, 20));
    }
}

static void chunks_of_a_prefill_do_not_wait_for_its_states(void **state)
{
    (void)state;
    for (unsigned number = 8500; number < 8500 + cases_for_device(CASES); number++) {
        choose_case(number, MOST_RANKS);
        start();
        stepper_remove(&source, "s");
        story_lengthen(&story, 30);
        stepper_reserve(&source, "s", &story);
        kv_transceiver *receiver = follow(number % 2 ? "auto" : "tls");
        for (uint32_t first = 0; first < story.tokens; first += 10)
            prefill_chunk(first, first + 10);
        stepper_publish(&source, "s");
        finish_following(receiver);
        stop();
    }
}

static void only_what_follows_a_forked_prefix_is_written(void **state)
{
    (void)state;
    for (unsigned number = 9000; number < 9000 + cases_for_device(CASES); number++) {
        choose_case(number, MOST_RANKS);
        start();
        play_pass(&source, "s", &story, 1 + random_below(STEPPER_MAX_PASS));
        struct story prefix = story;
        receive(offer(0, 0), (kv_receive_options){.as = "prefix"});
        play_pass(&source, "s", &story, 1 + random_below(STEPPER_MAX_PASS));

        stepper_fork(&target, "prefix", "s", KV_ALL_TOKENS);
        EACH_ENGINE (engine, &target)
            assert_ok(kv_seq_extend(engine->pool, "s", story.tokens - prefix.tokens, 0, NULL));
        receive(offer(0, PICK(0, prefix.tokens)),
                (kv_receive_options){.transport = number % 2 ? "auto" : "tls",
                                     .flags = KV_INTO,
                                     .first_token = prefix.tokens});
        stepper_publish(&target, "s");
        check_arrival(story, digest_of(source.served.client, "s"));
        assert_ok(stepper_compare(&target, "prefix", &prefix));
        stop();
    }
}

static int start_with_everything(void **state)
{
    (void)state;
    seed_case(10000);
    model = model_with_everything();
    stepper_choose(&source, &model, KV_BF16, MOST_RANKS);
    stepper_choose(&target, &model, KV_BF16, MOST_RANKS);
    source.history = 2;
    story = (struct story){.encoder_tokens = 11, .encoder_word = 5, .window = 16, .sinks = 3};
    start();
    play_pass(&source, "s", &story, 30);
    return 0;
}

static int stop_both(void **state)
{
    (void)state;
    stop();
    return 0;
}

static void an_aborted_pass_fails_the_receive_that_follows_it(void **state)
{
    (void)state;
    struct story before = story;
    kv_transceiver *receiver = follow_a_pass(5, NULL);
    assert_fails(await_cache(&model.caches[3], 0, 0), KV_TIMEOUT, "the state conv of layer 1");
    stepper_feed(&source, &model.caches[0], &story, 5);
    assert_ok(await_cache(&model.caches[0], 0, 20));
    EACH_ENGINE (engine, &source)
        assert_ok(kv_step_abort(engine->step, NULL));
    assert_event(receiver, KV_RECEIVED, KV_CANCELLED, "abort");
    assert_fails(await_cache(&model.caches[model.count - 1], 0, 20), KV_CANCELLED, "abort");
    kv_transceiver_close(receiver);
    assert_ok(stepper_compare(&source, "s", &before));
}

static void a_client_cannot_change_what_an_engine_has_changed(void **state)
{
    (void)state;
    kv_client *client = source.served.client;
    struct story before = story;
    play_pass(&source, "s", &story, 1);
    assert_fails(kv_client_pop(client, "s", 1, NULL), KV_DENIED, "engine");
    assert_fails(kv_client_set_window(client, "s", 8, 3, NULL), KV_DENIED, "engine");
    assert_ok(stepper_compare(&source, "s", &story));

    assert_ok(kv_client_fork(client, "s", "copy", KV_ALL_TOKENS, NULL));
    assert_ok(kv_client_pop(client, "copy", 1, NULL));
    assert_ok(kv_client_set_window(client, "copy", 8, 3, NULL));
    story_set_window(&before, 8, 3);
    assert_ok(stepper_compare(&source, "copy", &before));
    assert_ok(stepper_compare(&source, "s", &story));
}

static void a_removal_in_the_middle_of_a_pass_harms_no_other_sequence(void **state)
{
    (void)state;
    struct story other = story;
    kv_client *client = source.served.client;
    stepper_fork(&source, "s", "other", KV_ALL_TOKENS);
    story_lengthen(&story, 20);
    stepper_begin(&source, "s", 20, false);
    assert_ok(kv_client_remove(client, (const char *[]){"s"}, 1));
    assert_ok(kv_client_fill(client, "s", 25, 7, NULL, NULL));
    struct digest newcomer = digest_of(client, "s");

    for (uint32_t i = 0; i < model.count; i++)
        stepper_feed(&source, &model.caches[i], &story, 20);
    stepper_end(&source);
    assert_string_equal(digest_of(client, "s").text, newcomer.text);
    assert_ok(stepper_compare(&source, "other", &other));
}

static void a_receive_into_another_shape_names_the_difference(void **state)
{
    (void)state;
    const char *const fields[] = {"tokens is 30", "encoder_tokens is 11", "window is 16", "sinks is 3"};
    kv_receive_options options = {sizeof options, .flags = KV_INTO};
    for (size_t i = 0; i < COUNT(fields); i++) {
        struct story other = story;
        uint32_t *const numbers[] = {&other.tokens, &other.encoder_tokens, &other.window, &other.sinks};
        ++*numbers[i];
        stepper_reserve(&target, "s", &other);
        kv_descriptor *ticket = offer(0, 0);
        assert_fails(kv_client_receive(target.served.client, ticket, &options, NULL), KV_MISMATCH, fields[i]);
        kv_descriptor_free(ticket);
        stepper_remove(&target, "s");
    }
}

#define WITH_EVERYTHING(test) cmocka_unit_test_setup_teardown(test, start_with_everything, stop_both)

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_state_moves_on_one_host),
        cmocka_unit_test(all_state_moves_by_tls),
        cmocka_unit_test(all_state_moves_by_ucx),
        cmocka_unit_test(all_state_moves_through_a_file),
        cmocka_unit_test(all_state_moves_through_an_archive),
        cmocka_unit_test(forks_return_from_a_saved_pool),
#ifdef HAVE_NCCL
        cmocka_unit_test(all_state_moves_by_nccl),
#endif
        cmocka_unit_test(one_changed_value_changes_the_digest_and_not_an_offer),
        cmocka_unit_test(an_offer_stays_as_it_was_while_the_engine_goes_on),
        cmocka_unit_test(a_streamed_pass_leaves_layer_by_layer),
        cmocka_unit_test(chunks_of_a_prefill_do_not_wait_for_its_states),
        cmocka_unit_test(only_what_follows_a_forked_prefix_is_written),
        WITH_EVERYTHING(an_aborted_pass_fails_the_receive_that_follows_it),
        WITH_EVERYTHING(a_client_cannot_change_what_an_engine_has_changed),
        WITH_EVERYTHING(a_removal_in_the_middle_of_a_pass_harms_no_other_sequence),
        WITH_EVERYTHING(a_receive_into_another_shape_names_the_difference),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
