/* Random models move into and out of arrays with random strides and block tables. */
#include "adopt/tensors.h"

#define CASES 24
#define MOST_RANKS 4

static struct story_model model;
static struct stepper plain;
static struct tensors adopted;
static struct story story;

static void start_case(unsigned number, uint32_t most_tables)
{
    seed_case(number);
    model = random_story_model();
    stepper_choose(&plain, &model, PICK(KV_F32, KV_F16, KV_BF16), MOST_RANKS);
    do
        stepper_choose(&adopted.stepper, &model, PICK(KV_F32, KV_F16, KV_BF16), MOST_RANKS);
    while (adopted.stepper.served.pool.block > 16);
    adopted.stepper.history = 0;
    adopted.table_count = 1 + random_below(most_tables);
    story = random_empty_story(&model);
    stepper_start(&plain, "plain");
    tensors_start(&adopted, "adopted");
}

static void stop_case(void)
{
    stepper_stop(&plain);
    tensors_stop(&adopted);
}

static void receive(const struct stepper *into, kv_descriptor *ticket, uint64_t flags, uint64_t first_token)
{
#ifdef HAVE_UCX
    static const char *const transports[] = {"auto", "tcp", "tls", "ucx"};
#else
    static const char *const transports[] = {"auto", "tcp", "tls"};
#endif
    kv_receive_options options = {sizeof options, .transport = transports[random_below(COUNT(transports))],
                                  .flags = flags | KV_ALLOW_LOSSY | KV_VERIFY, .first_token = first_token};
    assert_ok(kv_client_receive(into->served.client, ticket, &options, NULL));
    kv_descriptor_free(ticket);
}

static kv_descriptor *offer(const struct stepper *from, uint64_t flags)
{
    kv_descriptor *ticket = NULL;
    assert_ok(kv_client_offer(from->served.client, "s",
                              &(kv_offer_options){sizeof(kv_offer_options), .flags = flags}, &ticket));
    return ticket;
}

static void prefill(void)
{
    stepper_create(&plain, "s", &story);
    for (uint32_t passes = 1 + random_below(3); passes > 0; passes--)
        play_pass(&plain, "s", &story, 1 + random_below(STEPPER_MAX_PASS));
}

static void a_receive_writes_its_blocks_and_nothing_else(void **state)
{
    (void)state;
    for (unsigned number = 0; number < cases_for_device(CASES); number++) {
        start_case(number, MOST_TABLES);
        prefill();
        uint32_t first_token = PICK(0, random_below(story.tokens));
        tensors_bind(&adopted, "s", &story, NULL);
        receive(&adopted.stepper, offer(&plain, 0), KV_INTO, first_token);
        tensors_check(&adopted, &story, first_token);
        if (first_token == 0)
            assert_ok(stepper_compare(&adopted.stepper, "s", &story));
        stepper_remove(&adopted.stepper, "s");
        tensors_await_release(&adopted, "s");
        stop_case();
    }
}

static kv_descriptor *offer_blocks(void)
{
    kv_descriptor *ticket = NULL;
    kv_seq_blocks blocks = tensors_blocks(&adopted, &story);
    kv_seq_options options = options_of(&story);
    assert_ok(kv_client_offer_blocks(adopted.stepper.served.client, "s", &blocks, &options, NULL, &ticket));
    return ticket;
}

static void send_by(uint32_t way)
{
    if (way == 0) {
        receive(&plain, offer_blocks(), 0, 0);
        return;
    }
    tensors_bind(&adopted, "s", &story, NULL);
    stepper_publish(&adopted.stepper, "s");
    if (way == 1) {
        receive(&plain, offer(&adopted.stepper, KV_MOVE), 0, 0);
        return;
    }
    kv_import_options options = {sizeof options, .dp_rank = {&plain.served.pool.dp_rank, 1},
                                 .flags = KV_ALLOW_LOSSY};
    assert_ok(kv_client_export(adopted.stepper.served.client, "s", "s.tar",
                               &(kv_export_options){sizeof(kv_export_options), .flags = KV_MOVE}, NULL));
    assert_ok(kv_client_import(plain.served.client, "s.tar", &options, NULL));
}

static void an_engines_blocks_are_sent_and_then_released(void **state)
{
    (void)state;
    for (unsigned number = 100; number < 100 + cases_for_device(CASES); number++) {
        start_case(number, MOST_TABLES);
        story_lengthen(&story, 1 + random_below(120));
        tensors_write(&adopted, &story);
        send_by(number % 3);
        assert_ok(stepper_compare(&plain, "s", &story));
        tensors_await_release(&adopted, "s");
        tensors_check(&adopted, &story, 0);
        stop_case();
    }
}

static void lent_blocks_make_it_a_pool_like_any_other(void **state)
{
    (void)state;
    for (unsigned number = 200; number < 200 + cases_for_device(CASES / 2); number++) {
        start_case(number, 1);
        for (uint32_t rank = 0; rank < adopted.stepper.served.pool.rank_count; rank++)
            if (adopted.ranks[rank].count)
                assert_ok(kv_pool_lend_blocks(adopted.stepper.served.pool.ranks[rank], 0, adopted.blocks[0],
                                              BLOCKS));
        prefill();
        receive(&adopted.stepper, offer(&plain, KV_MOVE), 0, 0);
        play_pass(&adopted.stepper, "s", &story, 1 + random_below(9));
        speculate(&adopted.stepper, &story, true);
        receive(&plain, offer(&adopted.stepper, KV_MOVE), 0, 0);
        assert_ok(stepper_compare(&plain, "s", &story));
        stop_case();
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_receive_writes_its_blocks_and_nothing_else),
        cmocka_unit_test(an_engines_blocks_are_sent_and_then_released),
        cmocka_unit_test(lent_blocks_make_it_a_pool_like_any_other),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
