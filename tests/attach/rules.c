/* What attached engines see of each other and of clients, on a pool of two ranks. */
#include "c/improvise.h"

#include "attach/attachment.h"
#include "service/server.h"

#include <pthread.h>

#define BLOCK 4
#define PAGES 128 /* on each rank */

static struct story_model model;
static struct stepper pool;
static struct story story;
static kv_client *client;
static kv_pool *first;
static kv_pool *second;

static int start(void **state)
{
    (void)state;
    seed_case(0);
    model = plain_story_model();
    pool = (struct stepper){.model = &model, .reuses = true, .attaches = true};
    pool.served.pool = (struct naive_pool){.dtype = KV_F32,
                                           BLOCK,
                                           "blkhn",
                                           .tp = 2,
                                           .pp = 1,
                                           .cp = 1,
                                           .interleave = BLOCK,
                                           .dp_size = 1,
                                           .stages = {2}};
    story = (struct story){0};
    stepper_start(&pool, "pool");
    client = pool.served.client;
    first = pool.engines[0].pool;
    second = pool.engines[1].pool;
    return 0;
}

static int stop(void **state)
{
    (void)state;
    stepper_stop(&pool);
    return 0;
}

static void write_privately(const char *id, uint32_t tokens)
{
    stepper_reserve(&pool, id, &story);
    play_pass(&pool, id, &story, tokens);
}

static int64_t tokens_seen_by_clients(const char *id)
{
    kv_descriptor *described = NULL;
    kv_status status = kv_client_describe_seq(client, id, &described);
    assert_true(status == KV_OK || status == KV_NOT_FOUND);
    int64_t tokens = status ? -1 : integer_at(described, "seq.tokens");
    kv_descriptor_free(described);
    return tokens;
}

static void an_engine_works_in_the_pools_own_memory(void **state)
{
    (void)state;
    kv_pool *rank = pool.served.pool.ranks[0];
    uint32_t pages[2][3];
    kv_pages_info info = {.size = sizeof info};
    write_privately("s", 10);
    stepper_publish(&pool, "s");
    assert_ok(kv_seq_get_pages(first, "s", 0, pages[0], 3, &info));
    assert_ok(kv_seq_get_pages(rank, "s", 0, pages[1], 3, &info));
    assert_memory_equal(pages[0], pages[1], sizeof pages[0]);

    char seen = 0;
    uint64_t last = memory_of(first).bytes - 1;
    write_memory(first, (char *)memory_of(first).base + last, "!", 1);
    read_memory(rank, &seen, (char *)memory_of(rank).base + last, 1);
    assert_int_equal(seen, '!');
    assert_int_equal(kv_layout_ranks(kv_pool_layout(first)), 2);
}

static void a_change_appears_when_the_last_rank_has_made_it(void **state)
{
    (void)state;
    write_privately("s", 10);
    assert_ok(kv_seq_publish(first, "s", NULL));
    assert_int_equal(tokens_seen_by_clients("s"), -1);
    assert_ok(kv_seq_publish(second, "s", NULL));
    assert_int_equal(tokens_seen_by_clients("s"), 10);

    play_pass(&pool, "s", &story, 3);
    assert_ok(kv_seq_publish(second, "s", NULL));
    assert_int_equal(tokens_seen_by_clients("s"), 10);
    assert_ok(kv_seq_publish(first, "s", NULL));
    assert_int_equal(tokens_seen_by_clients("s"), 13);

    assert_ok(kv_seq_remove(first, "s", NULL));
    assert_fails(kv_seq_remove(first, "s", NULL), KV_NOT_FOUND, "no sequence");
    assert_int_equal(tokens_seen_by_clients("s"), 13);
    assert_ok(kv_seq_remove(second, "s", NULL));
    assert_int_equal(tokens_seen_by_clients("s"), -1);
}

static void live_through(kv_pool *rank, uint32_t lives)
{
    for (uint32_t life = 1; life <= lives; life++) {
        if (life > 1)
            assert_ok(kv_seq_remove(rank, "s", NULL));
        assert_ok(kv_seq_create(rank, "s", life % 7 + 1, NULL));
        assert_ok(kv_seq_publish(rank, "s", NULL));
    }
}

static void a_rank_may_be_several_lives_of_an_id_ahead(void **state)
{
    (void)state;
    live_through(second, 4);
    assert_int_equal(tokens_seen_by_clients("s"), -1);
    live_through(first, 4);
    assert_int_equal(tokens_seen_by_clients("s"), 5);
    await_pages_used(&pool.served, 2 * 2);
}

static void *live_long(void *rank)
{
    live_through(rank, 12);
    return NULL;
}

static void ranks_that_race_agree(void **state)
{
    (void)state;
    for (int round = 0; round < 10; round++) {
        pthread_t thread;
        assert_int_equal(pthread_create(&thread, NULL, live_long, second), 0);
        live_long(first);
        pthread_join(thread, NULL);
        assert_int_equal(tokens_seen_by_clients("s"), 6);
        stepper_remove(&pool, "s");
    }
    await_pages_used(&pool.served, 0);
}

static void an_engine_never_mistakes_a_new_sequence_for_an_old_one(void **state)
{
    (void)state;
    kv_seq_info info = {.size = sizeof info};
    for (uint64_t tokens = 1; tokens < 50; tokens++) {
        assert_ok(kv_client_fill(client, "s", tokens, 1, NULL, NULL));
        assert_ok(kv_seq_get_info(first, "s", &info));
        assert_int_equal(info.tokens, tokens);
        assert_ok(kv_client_remove(client, (const char *[]){"s"}, 1));
    }
    assert_fails(kv_seq_get_info(first, "s", &info), KV_NOT_FOUND, "no sequence 's'");
}

static void an_id_that_exists_is_never_overwritten(void **state)
{
    (void)state;
    assert_ok(kv_client_fill(client, "taken", 5, 1, NULL, NULL));
    assert_fails(kv_seq_create(first, "taken", 0, NULL), KV_EXISTS, "'taken' exists");

    write_privately("s", 10);
    assert_ok(kv_client_fill(client, "s", 5, 1, NULL, NULL));
    assert_fails(kv_seq_publish(first, "s", NULL), KV_EXISTS, "'s' exists");
    assert_fails(kv_seq_publish(second, "s", NULL), KV_EXISTS, "'s' exists");
    assert_ok(stepper_compare(&pool, "s", &story));
    stepper_remove(&pool, "s");
    assert_int_equal(tokens_seen_by_clients("s"), 5);
}

static void ranks_agree_again_after_one_has_failed_to_publish(void **state)
{
    (void)state;
    write_privately("s", 10);
    assert_ok(kv_seq_publish(second, "s", NULL));
    assert_ok(kv_client_fill(client, "s", 5, 1, NULL, NULL));
    assert_fails(kv_seq_publish(first, "s", NULL), KV_EXISTS, "'s' exists");
    assert_ok(kv_client_remove(client, (const char *[]){"s"}, 1));
    play_pass(&pool, "s", &story, 3);
    stepper_publish(&pool, "s");
    assert_int_equal(tokens_seen_by_clients("s"), 13);
}

static void a_failed_publication_never_pairs_old_values_with_new(void **state)
{
    (void)state;
    const struct cache *cache = &model.caches[0];
    write_privately("s", 10);
    stepper_fork(&pool, "s", "reference", KV_ALL_TOKENS);
    stepper_publish(&pool, "reference");
    for (uint32_t position = 0; position < 10; position++)
        stepper_write(&pool, "s", &story, cache, position, 1);
    assert_ok(kv_seq_publish(second, "s", NULL));
    assert_ok(kv_client_fill(client, "s", 5, 1, NULL, NULL));
    assert_fails(kv_seq_publish(first, "s", NULL), KV_EXISTS, "'s' exists");
    assert_ok(kv_client_remove(client, (const char *[]){"s"}, 1));

    for (uint32_t position = 0; position < 10; position++)
        stepper_write(&pool, "s", &story, cache, position, 0);
    stepper_publish(&pool, "s");
    assert_string_equal(digest_of(client, "s").text, digest_of(client, "reference").text);
}

static void an_engine_that_attaches_again_publishes_with_the_others(void **state)
{
    (void)state;
    kv_pool *again;
    kv_attach_options options = {sizeof options, .rank = 1};
    write_privately("s", 10);
    stepper_publish(&pool, "s");
    assert_ok(kv_pool_attach("pool", &options, &again));
    assert_ok(kv_seq_publish(first, "s", NULL));
    assert_ok(kv_seq_publish(again, "s", NULL));
    assert_true(kv_list_is_empty(&pool.served.pool.ranks[0]->proposals));

    assert_ok(kv_seq_pop(first, "s", 1, NULL));
    assert_ok(kv_seq_pop(again, "s", 1, NULL));
    assert_ok(kv_seq_publish(first, "s", NULL));
    assert_ok(kv_seq_publish(again, "s", NULL));
    assert_int_equal(tokens_seen_by_clients("s"), 9);
    kv_pool_destroy(again);
}

static void a_move_removes_a_sequence_that_was_published_again(void **state)
{
    (void)state;
    kv_descriptor *ticket = NULL;
    write_privately("s", 10);
    stepper_publish(&pool, "s");
    assert_ok(kv_client_offer(client, "s", &(kv_offer_options){sizeof(kv_offer_options), .flags = KV_MOVE},
                              &ticket));
    stepper_publish(&pool, "s");
    assert_ok(kv_client_receive(client, ticket, &(kv_receive_options){sizeof(kv_receive_options), .as = "t"},
                                NULL));
    assert_int_equal(tokens_seen_by_clients("s"), -1);
    kv_descriptor_free(ticket);
}

static void *publish_first(void *status)
{
    *(kv_status *)status = kv_seq_publish(first, "s", NULL);
    return NULL;
}

static void *remove_as_client(void *status)
{
    *(kv_status *)status = kv_client_remove(client, (const char *[]){"s"}, 1);
    return NULL;
}

/* Each staged change has a reference to the sequence, beside that of its listing. */
static void await_staged_changes(unsigned count)
{
    kv_pool *last = pool.served.pool.ranks[1];
    struct kv_deadline deadline = kv_deadline_in(30 * KV_SECOND, -1);
    for (unsigned staged = 0; staged < count;) {
        assert_ok(kv_pause(10 * KV_MILLISECOND, deadline));
        pthread_mutex_lock(&last->lock);
        staged = kv_sequence_listed_as(last, "s")->references - 1;
        pthread_mutex_unlock(&last->lock);
    }
}

static void a_removal_that_a_publication_overtakes_still_removes(void **state)
{
    (void)state;
    pthread_mutex_t *commits = &pool.served.servers[0]->node.commit_lock;
    pthread_t threads[2];
    kv_status statuses[2];
    write_privately("s", 10);
    stepper_publish(&pool, "s");
    assert_ok(kv_seq_publish(second, "s", NULL));

    pthread_mutex_lock(commits);
    assert_int_equal(pthread_create(&threads[0], NULL, publish_first, &statuses[0]), 0);
    await_staged_changes(1);
    assert_int_equal(pthread_create(&threads[1], NULL, remove_as_client, &statuses[1]), 0);
    await_staged_changes(2);
    pthread_mutex_unlock(commits);
    for (size_t i = 0; i < COUNT(threads); i++) {
        pthread_join(threads[i], NULL);
        assert_int_equal(statuses[i], KV_OK);
    }
    assert_int_equal(tokens_seen_by_clients("s"), -1);
    await_pages_used(&pool.served, 0);
}

static void a_client_cannot_change_what_an_engine_has(void **state)
{
    (void)state;
    assert_ok(kv_client_fill(client, "s", 5, 1, NULL, NULL));
    assert_ok(kv_seq_fork(second, "s", "child", KV_ALL_TOKENS, 0));
    assert_fails(kv_client_pop(client, "s", 1, NULL), KV_DENIED, "an engine is working on 's'");
    stepper_dismiss(&pool);
    assert_ok(kv_client_pop(client, "s", 1, NULL));
}

static void the_pool_and_its_engines_share_the_free_pages(void **state)
{
    (void)state;
    uint64_t free_pages;
    uint64_t total;
    assert_ok(kv_client_fill(client, "theirs", 100ULL * BLOCK, 1, NULL, NULL));
    assert_fails(kv_seq_create(first, "s", 29ULL * BLOCK, NULL), KV_FULL, "28 of 128 are free");
    assert_ok(kv_seq_create(first, "s", 20ULL * BLOCK, NULL));
    assert_ok(kv_pool_get_free_pages(first, 0, &free_pages, &total));
    assert_int_equal(free_pages, 8);
    assert_int_equal(total, PAGES);
    await_pages_used(&pool.served, 2 * 100 + 20); /* the reserve comes back unasked */
    assert_ok(kv_client_fill(client, "more", 8ULL * BLOCK, 1, NULL, NULL));
}

static unsigned loans;
static kv_status (*borrow)(kv_pool *, uint32_t, uint64_t, const char *);

static kv_status count_loan(kv_pool *borrower, uint32_t shelf, uint64_t count, const char *id)
{
    loans++;
    return borrow(borrower, shelf, count, id);
}

/* The steward would take the reserve back from a slow machine. */
static void steps_seldom_ask_the_pool_for_anything(void **state)
{
    (void)state;
    borrow = first->landlord->borrow;
    first->landlord->borrow = count_loan;
    kv_steward_stop(first);
    kv_attachment_of(first)->has_steward = false;
    write_privately("s", 1);
    while (story.tokens < 12 * BLOCK)
        play_pass(&pool, "s", &story, 1);
    assert_int_equal(loans, 12 / (1 + PAGES / 64));
    assert_ok(stepper_compare(&pool, "s", &story));
}

static uint64_t claim_everywhere(const char *id, const kv_seq_options *options)
{
    kv_prefix found = {.size = sizeof found};
    kv_prefix matched = {.size = sizeof matched};
    EACH_ENGINE (engine, &pool) {
        assert_ok(kv_prefix_match(engine->pool, options, KV_ALL_TOKENS, &matched));
        assert_ok(kv_prefix_claim(engine->pool, id, options, KV_ALL_TOKENS, &found, NULL));
        assert_int_equal(matched.tokens, found.tokens);
    }
    return found.tokens;
}

static void published_blocks_are_reused_until_the_cache_is_emptied(void **state)
{
    (void)state;
    const int32_t ids[10] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10};
    kv_seq_options options = {sizeof options, .salt = "a",
                              .token_ids = &(kv_token_ids){sizeof(kv_token_ids), ids, .count = 10}};
    assert_int_equal(claim_everywhere("s", &options), 0);
    play_pass(&pool, "s", &story, 10);
    stepper_publish(&pool, "s");
    stepper_remove(&pool, "s");

    assert_int_equal(claim_everywhere("again", &options), 8);
    stepper_pass(&pool, "again", &story, 2);
    assert_ok(stepper_compare(&pool, "again", &story));
    kv_reuse_info info = {.size = sizeof info};
    assert_ok(kv_pool_get_reuse_info(first, &info));
    assert_int_equal(info.reused_tokens, 8);
    options.salt = "b";
    assert_int_equal(claim_everywhere("salted", &options), 0);

    options.salt = "a";
    assert_ok(kv_client_forget_prefixes(client));
    stepper_publish(&pool, "again");
    assert_int_equal(claim_everywhere("forgotten", &options), 0);
}

static void what_an_attached_pool_cannot_do_is_refused(void **state)
{
    (void)state;
    kv_pool *other;
    kv_server *server;
    assert_fails(kv_pool_attach("nobody", NULL, &other), KV_NOT_FOUND, "no pool named 'nobody'");
    assert_fails(kv_pool_attach("pool", &(kv_attach_options){sizeof(kv_attach_options), .rank = 2}, &other),
                 KV_NOT_FOUND, "rank 2");
    assert_fails(
        kv_pool_attach("pool", &(kv_attach_options){sizeof(kv_attach_options), .threads = 5000}, &other),
        KV_INVALID, "threads");
    assert_fails(
        kv_server_start(first, &(kv_server_options){sizeof(kv_server_options), .name = "x"}, &server),
        KV_UNSUPPORTED, "attached");
    assert_fails(kv_pool_clear(first, NULL), KV_UNSUPPORTED, "kv_client_clear");
    write_privately("s", 1);
    assert_fails(kv_seq_pause(first, "s", NULL), KV_DISABLED, "host tier");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, start, stop)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(an_engine_works_in_the_pools_own_memory),
        TEST(a_change_appears_when_the_last_rank_has_made_it),
        TEST(a_rank_may_be_several_lives_of_an_id_ahead),
        TEST(ranks_that_race_agree),
        TEST(an_engine_never_mistakes_a_new_sequence_for_an_old_one),
        TEST(an_id_that_exists_is_never_overwritten),
        TEST(ranks_agree_again_after_one_has_failed_to_publish),
        TEST(a_failed_publication_never_pairs_old_values_with_new),
        TEST(an_engine_that_attaches_again_publishes_with_the_others),
        TEST(a_move_removes_a_sequence_that_was_published_again),
        TEST(a_removal_that_a_publication_overtakes_still_removes),
        TEST(a_client_cannot_change_what_an_engine_has),
        TEST(the_pool_and_its_engines_share_the_free_pages),
        TEST(steps_seldom_ask_the_pool_for_anything),
        TEST(published_blocks_are_reused_until_the_cache_is_emptied),
        TEST(what_an_attached_pool_cannot_do_is_refused),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
