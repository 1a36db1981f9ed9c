/* Receives into an engine's blocks that never complete, since their sender's engine writes nothing. */
#include "adopt/tensors.h"

#include "pool/pool.h"

#include <pthread.h>

#define MOST_RANKS 4
#define PATIENCE 20 /* seconds, in which a receive with the longer timeout must have ended */
#define LONG_TIMEOUT 300

enum ending { CANCELLED, TIMED_OUT, WITHDRAWN, REMOVED, SENDER_STOPPED, ENDINGS };

static struct story_model model;
static struct stepper plain;
static struct tensors adopted;
static struct story story;

struct receive {
    pthread_t thread;
    kv_client *client;
    kv_descriptor *ticket;
    kv_receive_options options;
    kv_status status;
};

static void start_case(unsigned number)
{
    seed_case(number);
    model = random_story_model();
    stepper_choose(&plain, &model, KV_F32, MOST_RANKS);
    do
        stepper_choose(&adopted.stepper, &model, KV_F32, MOST_RANKS);
    while (adopted.stepper.served.pool.block > 16);
    adopted.stepper.history = 0;
    adopted.table_count = 1 + random_below(MOST_TABLES);
    story = random_empty_story(&model);
    story_lengthen(&story, 1 + random_below(120));
    stepper_start(&plain, "plain");
    tensors_start(&adopted, "adopted");
    tensors_write(&adopted, &story);
    tensors_bind(&adopted, "s", &story, NULL);
}

static void *run_receive(void *argument)
{
    struct receive *receive = argument;
    receive->status = kv_client_receive(receive->client, receive->ticket, &receive->options, NULL);
    return NULL;
}

static bool is_receiving(const struct kv_sequence *sequence)
{
    return sequence->inflow == KV_FLOWING;
}

/* A waiter has a reference, beside that of the listing. */
static bool is_awaited(const struct kv_sequence *sequence)
{
    return sequence->references > 1;
}

static void wait_until(kv_pool *rank, bool (*holds)(const struct kv_sequence *))
{
    struct kv_deadline deadline = kv_deadline_in(PATIENCE * KV_SECOND, -1);
    for (bool is_so = false; !is_so;) {
        assert_ok(kv_pause(KV_MILLISECOND, deadline));
        pthread_mutex_lock(&rank->lock);
        is_so = holds(kv_sequence_listed_as(rank, "s"));
        pthread_mutex_unlock(&rank->lock);
    }
}

static void begin_receive(struct receive *receive, double timeout)
{
    *receive = (struct receive){.options = {sizeof receive->options, .transport = PICK(0, 1) ? "auto" : "tls",
                                            .flags = KV_INTO, .timeout = timeout,
                                            .first_token = random_below(story.tokens)}};
    stepper_reserve(&plain, "s", &story);
    assert_ok(kv_client_offer(plain.served.client, "s",
                              &(kv_offer_options){sizeof(kv_offer_options), .flags = KV_STREAM},
                              &receive->ticket));
    assert_ok(kv_client_open("adopted", NULL, &receive->client));
    assert_int_equal(pthread_create(&receive->thread, NULL, run_receive, receive), 0);
}

static void bring_about(enum ending ending, const struct receive *receive)
{
    if (ending == TIMED_OUT)
        return;
    EACH_ENGINE (engine, &adopted.stepper)
        wait_until(engine->pool, is_receiving);
    if (ending == CANCELLED)
        assert_ok(kv_client_cancel(adopted.stepper.served.client, "s"));
    else if (ending == WITHDRAWN)
        assert_ok(kv_client_withdraw(plain.served.client, receive->ticket));
    else if (ending == REMOVED)
        stepper_remove(&adopted.stepper, "s");
    else
        stepper_stop(&plain);
}

static void hear_of_failure_and_remove(void)
{
    EACH_ENGINE (engine, &adopted.stepper) {
        kv_status outcome = KV_OK;
        assert_ok(kv_seq_wait_receive(engine->pool, "s", PATIENCE, &outcome));
        assert_int_not_equal(outcome, KV_OK);
    }
    stepper_remove(&adopted.stepper, "s");
}

static void every_rank_hears_of_a_failure_and_has_its_blocks_back(void **state)
{
    (void)state;
    for (unsigned number = 0; number < ENDINGS * cases_for_device(3); number++) {
        struct receive receive;
        enum ending ending = number % ENDINGS;
        start_case(number);
        begin_receive(&receive, ending == TIMED_OUT ? 0.5 : LONG_TIMEOUT);
        bring_about(ending, &receive);
        if (ending != REMOVED)
            hear_of_failure_and_remove();
        tensors_await_release(&adopted, "s");
        tensors_check(&adopted, &story, 0);

        pthread_join(receive.thread, NULL);
        assert_int_not_equal(receive.status, KV_OK);
        kv_client_close(receive.client);
        kv_descriptor_free(receive.ticket);
        if (ending != SENDER_STOPPED)
            stepper_stop(&plain);
        tensors_stop(&adopted);
    }
}

static void *await_receive(void *outcome)
{
    kv_seq_wait_receive(adopted.stepper.engines->pool, "s", 2 * PATIENCE, outcome);
    return NULL;
}

static void a_wait_for_a_receive_that_never_comes_keeps_no_blocks(void **state)
{
    (void)state;
    pthread_t thread;
    kv_status outcome = KV_OK;
    start_case(100);
    assert_int_equal(pthread_create(&thread, NULL, await_receive, &outcome), 0);
    wait_until(adopted.stepper.engines->pool, is_awaited);
    stepper_remove(&adopted.stepper, "s");
    kv_status released = kv_seq_wait_released(adopted.stepper.engines->pool, "s", PATIENCE);
    pthread_join(thread, NULL);
    assert_ok(released);
    assert_int_equal(outcome, KV_CANCELLED);
    stepper_stop(&plain);
    tensors_stop(&adopted);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_rank_hears_of_a_failure_and_has_its_blocks_back),
        cmocka_unit_test(a_wait_for_a_receive_that_never_comes_keeps_no_blocks),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
