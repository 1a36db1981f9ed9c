/* When an engine has its blocks back, and what libkv leaves to it. */
#include "adopt/tensors.h"

static struct story_model model;
static struct stepper plain;
static struct tensors adopted;
static struct story story;
static kv_client *client;
static kv_pool *second; /* rank */

static int start(void **state)
{
    (void)state;
    seed_case(0);
    model = plain_story_model();
    choose_plain_split(&plain, &model);
    choose_plain_split(&adopted.stepper, &model);
    adopted.table_count = 1;
    stepper_start(&plain, "plain");
    tensors_start(&adopted, "adopted");
    client = adopted.stepper.served.client;
    second = adopted.stepper.engines[1].pool;
    story = (struct story){0};
    stepper_create(&plain, "s", &story);
    play_pass(&plain, "s", &story, 10);
    return 0;
}

static int stop(void **state)
{
    (void)state;
    stepper_stop(&plain);
    tensors_stop(&adopted);
    return 0;
}

static kv_descriptor *offer(kv_client *from, uint64_t flags)
{
    kv_descriptor *ticket = NULL;
    assert_ok(
        kv_client_offer(from, "s", &(kv_offer_options){sizeof(kv_offer_options), .flags = flags}, &ticket));
    return ticket;
}

static void an_offer_keeps_the_blocks_of_a_removed_sequence(void **state)
{
    (void)state;
    kv_seq_blocks blocks = tensors_blocks(&adopted, &story);
    tensors_bind(&adopted, "s", &story, NULL);
    assert_fails(kv_seq_bind(second, "s", &blocks, NULL, NULL), KV_EXISTS, "'s' exists");
    stepper_publish(&adopted.stepper, "s");
    kv_descriptor *ticket = offer(client, 0);
    stepper_remove(&adopted.stepper, "s");
    assert_fails(kv_seq_wait_released(second, "s", 0), KV_TIMEOUT, "still in use");
    assert_fails(kv_seq_bind(second, "s", &blocks, NULL, NULL), KV_BUSY, "not released");
    assert_int_equal(pages_used_in(&adopted.stepper.served), 2 * 3);

    assert_ok(kv_client_withdraw(client, ticket));
    assert_ok(kv_seq_wait_released(second, "s", 0));
    assert_int_equal(pages_used_in(&adopted.stepper.served), 0);
    kv_descriptor_free(ticket);
}

static void blocks_that_nobody_pulls_come_back_with_the_lease(void **state)
{
    (void)state;
    kv_descriptor *ticket = NULL;
    kv_descriptor *described = NULL;
    kv_seq_blocks blocks = tensors_blocks(&adopted, &story);
    assert_ok(kv_client_offer_blocks(client, "kept", &blocks, NULL, NULL, &ticket));
    kv_descriptor_free(ticket);
    assert_ok(kv_client_describe(client, &described));
    assert_string_equal(string_at(described, "pool.transfers.0.seq"), "kept");
    assert_int_equal(integer_at(described, "pool.pages_used"), 2 * 3);
    assert_int_equal(integer_at(described, "pool.pages_total"), 2 * BLOCKS);
    kv_descriptor_free(described);

    assert_ok(kv_client_offer_blocks(client, "s", &blocks, NULL,
                                     &(kv_offer_options){sizeof(kv_offer_options), .lease = 0.3}, &ticket));
    tensors_await_release(&adopted, "s");
    assert_fails(kv_client_receive(plain.served.client, ticket,
                                   &(kv_receive_options){sizeof(kv_receive_options), .as = "late"}, NULL),
                 KV_EXPIRED, "expired");
    assert_fails(kv_seq_wait_released(second, "kept", 0), KV_TIMEOUT, "'kept'");
    kv_descriptor_free(ticket);
}

static void an_offer_that_one_rank_refuses_pins_nothing(void **state)
{
    (void)state;
    kv_descriptor *ticket = NULL;
    kv_seq_blocks blocks = tensors_blocks(&adopted, &story);
    assert_ok(kv_seq_bind(second, "s", &blocks, NULL, NULL));
    assert_fails(kv_client_offer_blocks(client, "s", &blocks, NULL, NULL, &ticket), KV_EXISTS, "'s' exists");
    assert_ok(kv_seq_wait_released(adopted.stepper.engines[0].pool, "s", 0));
    assert_fails(kv_client_offer_blocks(plain.served.client, "x", &blocks, NULL, NULL, &ticket),
                 KV_UNSUPPORTED, "not adopted");
    assert_fails(kv_client_offer_blocks(client, "x", &blocks, NULL,
                                        &(kv_offer_options){sizeof(kv_offer_options), .flags = KV_MOVE},
                                        &ticket),
                 KV_INVALID, "only a lease");
}

static void every_rank_hears_how_a_receive_has_ended(void **state)
{
    (void)state;
    kv_status outcome;
    kv_receive_options into = {sizeof into, .flags = KV_INTO};
    kv_descriptor *ticket = offer(plain.served.client, 0);
    tensors_bind(&adopted, "s", &story, NULL);
    assert_fails(kv_seq_wait_receive(second, "s", 0, &outcome), KV_TIMEOUT, "the receive into 's'");
    assert_ok(kv_client_receive(client, ticket, &into, NULL));
    assert_ok(kv_seq_wait_receive(second, "s", 30, &outcome));
    assert_ok(outcome);

    into.as = "again";
    tensors_bind(&adopted, "again", &story, NULL);
    assert_fails(receive_when_free(&adopted.stepper.served, ticket, &into), KV_EXPIRED, "used");
    assert_ok(kv_seq_wait_receive(second, "again", 30, &outcome));
    assert_fails(outcome, KV_EXPIRED, "used");
    kv_descriptor_free(ticket);
}

static void a_bound_sequence_is_not_changed(void **state)
{
    (void)state;
    const char *id = "s";
    tensors_bind(&adopted, id, &story, NULL);
    stepper_publish(&adopted.stepper, id);
    kv_step_plan plan = {sizeof plan, 1, &id, .lengths = &(uint32_t){1}};
    assert_fails(kv_step_begin(adopted.stepper.engines[1].step, &plan, NULL), KV_UNSUPPORTED,
                 "its engine manages");
    assert_fails(kv_seq_pop(second, id, 1, NULL), KV_UNSUPPORTED, "its engine manages");
    assert_fails(kv_seq_extend(second, id, 1, 0, NULL), KV_UNSUPPORTED, "its engine manages");
    assert_fails(kv_client_fork(client, id, "child", 1, NULL), KV_UNSUPPORTED, "its engine manages");
    assert_fails(kv_pool_attach("adopted", NULL, &(kv_pool *){0}), KV_UNSUPPORTED, "another engine's");

    uint32_t pages[3];
    kv_pages_info info = {.size = sizeof info};
    assert_ok(kv_seq_get_pages(second, id, 1, pages, 3, &info));
    assert_int_equal(info.count, 3);
    assert_memory_equal(pages, adopted.blocks[0], sizeof pages);
}

static void an_engine_takes_over_what_arrives_in_lent_blocks(void **state)
{
    (void)state;
    kv_descriptor *ticket = offer(plain.served.client, 0);
    assert_fails(kv_client_receive(client, ticket, NULL, NULL), KV_FULL, "that its engine has lent");
    EACH_ENGINE (engine, &adopted.stepper)
        assert_ok(kv_pool_lend_blocks(engine->pool, 0, adopted.blocks[0], 5));
    assert_ok(receive_when_free(&adopted.stepper.served, ticket, NULL));
    kv_descriptor_free(ticket);

    EACH_ENGINE (engine, &adopted.stepper)
        assert_fails(kv_pool_recall_blocks(engine->pool, 0, adopted.blocks[0], 4), KV_BUSY, "in use");
    assert_ok(kv_client_remove(client, (const char *[]){"s"}, 1));
    assert_fails(kv_client_fill(client, "new", 5, 1, NULL, NULL), KV_FULL, "1 of 1 are free");
    EACH_ENGINE (engine, &adopted.stepper)
        assert_ok(kv_pool_recall_blocks(engine->pool, 0, adopted.blocks[0], 5));
    tensors_check(&adopted, &story, 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, start, stop)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(an_offer_keeps_the_blocks_of_a_removed_sequence),
        TEST(blocks_that_nobody_pulls_come_back_with_the_lease),
        TEST(an_offer_that_one_rank_refuses_pins_nothing),
        TEST(every_rank_hears_how_a_receive_has_ended),
        TEST(a_bound_sequence_is_not_changed),
        TEST(an_engine_takes_over_what_arrives_in_lent_blocks),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
