/* Attached engines act out random stories on random layouts, on both sides of a transfer. */
#include "c/improvise.h"

#define CASES 20
#define MOST_RANKS 6

static struct story_model model;
static struct stepper source;
static struct stepper target;
static struct story story;

static void start_case(unsigned number)
{
    seed_case(number);
    model = random_story_model();
    kv_dtype dtype = 1 + random_below(KV_INT8);
    stepper_choose(&source, &model, dtype, MOST_RANKS);
    stepper_choose(&target, &model, dtype, MOST_RANKS);
    source.attaches = target.attaches = true;
    story = random_empty_story(&model);
    stepper_start(&source, "source");
    stepper_start(&target, "target");
    stepper_create(&source, "s", &story);
}

static void move(const struct stepper *from, const struct stepper *to)
{
    kv_descriptor *ticket = NULL;
    kv_receive_options options = {sizeof options, .transport = random_below(2) ? "auto" : "tls",
                                  .flags = KV_VERIFY};
    stepper_publish(from, "s");
    struct digest digest = digest_of(from->served.client, "s");
    assert_ok(kv_client_offer(from->served.client, "s",
                              &(kv_offer_options){sizeof(kv_offer_options), .flags = KV_MOVE}, &ticket));
    assert_ok(kv_client_receive(to->served.client, ticket, &options, NULL));
    kv_descriptor_free(ticket);
    assert_string_equal(digest_of(to->served.client, "s").text, digest.text);
    assert_ok(stepper_compare(to, "s", &story));
    assert_fails(stepper_compare(from, "s", &story), KV_NOT_FOUND, "no sequence 's'");
}

/* Nobody calls the engines that have lost the sequence, and yet their pages come back. */
static void a_sequence_goes_back_and_forth_between_attached_engines(void **state)
{
    (void)state;
    for (unsigned number = 0; number < cases_for_device(CASES); number++) {
        start_case(number);
        go_on(&source, &story, random_below(5));
        move(&source, &target);
        go_on(&target, &story, random_below(4));
        assert_ok(stepper_compare(&target, "s", &story));
        move(&target, &source);
        go_on(&source, &story, 1);
        assert_ok(stepper_compare(&source, "s", &story));
        stepper_remove(&source, "s");
        EACH_ENGINE (engine, &source)
            read_memory(engine->pool, &(char){0}, engine->scratch, 1); /* lets the stream finish */
        if (number % 4 == 0) {
            await_pages_used(&source.served, 0);
            await_pages_used(&target.served, 0);
        }
        stepper_stop(&source);
        stepper_stop(&target);
    }
}

static void the_next_engines_go_on_from_what_was_published(void **state)
{
    (void)state;
    for (unsigned number = 100; number < 100 + cases_for_device(CASES); number++) {
        start_case(number);
        go_on(&source, &story, random_below(5));
        stepper_publish(&source, "s");
        struct digest digest = digest_of(source.served.client, "s");
        struct story lost = story;
        play_pass(&source, "s", &lost, 1 + random_below(20));
        assert_string_equal(digest_of(source.served.client, "s").text, digest.text);

        stepper_dismiss(&source);
        stepper_hire(&source, "source");
        assert_ok(stepper_compare(&source, "s", &story));
        go_on(&source, &story, 2);
        move(&source, &target);
        stepper_stop(&source);
        stepper_stop(&target);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sequence_goes_back_and_forth_between_attached_engines),
        cmocka_unit_test(the_next_engines_go_on_from_what_was_published),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
