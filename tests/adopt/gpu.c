/* Adopted memory on a GPU: its engine's stream, and legacy IPC from another process. */
#include "adopt/tensors.h"
#include "c/child.h"
#include "gpu/engine.h"

#include <unistd.h>

static struct story_model model;
static struct stepper plain;
static struct tensors adopted;
static struct story story;

/* The same in both processes. Alike layers follow different tables. */
static void choose(void)
{
    seed_case(0);
    model = plain_story_model();
    story = (struct story){0};
    story_lengthen(&story, 37);
    choose_plain_split(&plain, &model);
    choose_plain_split(&adopted.stepper, &model);
    plain.served.pool.device = adopted.stepper.served.pool.device = "cuda:0";
    plain.served.pool.tp = 1;
    adopted.table_count = 2;
}

static void start_sender(uint64_t flags)
{
    adopted.flags = flags;
    tensors_start(&adopted, "adopted");
    tensors_write(&adopted, &story);
    tensors_bind(&adopted, "s", &story, NULL);
    stepper_publish(&adopted.stepper, "s");
}

static void be_sender(const char *role)
{
    choose();
    start_sender(strcmp(role, "sharer") == 0 ? KV_LEGACY_IPC : 0);
    child_wait_for_parent();
    tensors_stop(&adopted);
}

static void check_pull(const char *lane)
{
    kv_client *sender;
    kv_descriptor *ticket = NULL;
    kv_descriptor *result = NULL;
    stepper_start(&plain, "plain");
    assert_ok(kv_client_open("adopted", NULL, &sender));
    assert_ok(kv_client_offer(sender, "s", NULL, &ticket));
    assert_ok(kv_client_receive(plain.served.client, ticket, NULL, &result));
    assert_string_equal(string_at(result, "transfer.lane"), lane);
    assert_ok(stepper_compare(&plain, "s", &story));
    kv_descriptor_free(ticket);
    kv_descriptor_free(result);
    kv_client_close(sender);
    stepper_stop(&plain);
}

static void check_pull_from_child(const char *role, const char *lane)
{
    choose();
    struct child sender = child_start(role);
    check_pull(lane);
    assert_int_equal(child_end(&sender, 0), 0);
    close(sender.socket);
}

static void memory_is_staged_unless_its_owner_shares_it(void **state)
{
    (void)state;
    check_pull_from_child("keeper", "staging");
    check_pull_from_child("sharer", "same-gpu");
}

static void within_one_process_it_is_staged_even_so(void **state)
{
    (void)state;
    choose();
    start_sender(KV_LEGACY_IPC);
    check_pull("staging");
    tensors_stop(&adopted);
}

static void a_receive_waits_for_the_blocks_last_user(void **state)
{
    (void)state;
    struct engine engine;
    kv_descriptor *ticket = NULL;
    kv_transceiver *transceiver;
    choose();
    adopted.flags = 0;
    stepper_start(&plain, "plain");
    tensors_start(&adopted, "adopted");
    stepper_create(&plain, "s", &(struct story){0});
    stepper_pass(&plain, "s", &story, story.tokens);
    assert_ok(kv_client_offer(plain.served.client, "s", NULL, &ticket));

    engine_start(&engine, 0);
    engine_stall(&engine);
    for (const struct rank_tensors *rank = adopted.ranks; rank < adopted.ranks + 2; rank++)
        assert_cuda(kv_cuda.cuMemsetD8Async((uintptr_t)rank->memory, POISON, rank->bytes, engine.stream));
    tensors_bind(&adopted, "s", &story, engine.stream);
    assert_ok(kv_transceiver_open("adopted", NULL, &transceiver));
    assert_ok(kv_transceiver_receive(transceiver, ticket,
                                     &(kv_receive_options){sizeof(kv_receive_options), .flags = KV_INTO},
                                     &(kv_transfer){0}));
    assert_fails(kv_transceiver_wait(transceiver, KV_RECEIVED, 1, 0.5), KV_TIMEOUT, "");
    engine_resume(&engine);
    assert_event(transceiver, KV_RECEIVED, KV_OK, "");
    engine_stop(&engine);
    tensors_check(&adopted, &story, 0);

    kv_transceiver_close(transceiver);
    kv_descriptor_free(ticket);
    stepper_stop(&plain);
    tensors_stop(&adopted);
}

int main(int count, char **arguments)
{
    if (count > 1) {
        be_sender(arguments[1]);
        return 0;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(memory_is_staged_unless_its_owner_shares_it),
        cmocka_unit_test(within_one_process_it_is_staged_even_so),
        cmocka_unit_test(a_receive_waits_for_the_blocks_last_user),
    };
    return cmocka_run_group_tests(tests, start_driver, leave_scratch_folder);
}
