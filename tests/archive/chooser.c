/* How an import settles on a way of filling its buffers. The costs are made up, so nothing here is timed. */
#include "c/support.h"

#include "base/chooser.h"

#define TURNS (4 * KV_TURNS_PER_TRIAL)

/* Returns how often it took the second way. */
static unsigned take_turns(struct kv_chooser *chooser, unsigned turns, double first_cost, double second_cost)
{
    unsigned count = 0;
    while (turns-- > 0) {
        bool way = kv_chooser_pick(chooser);
        kv_chooser_learn(chooser, way, way ? second_cost : first_cost);
        count += way;
    }
    return count;
}

static void the_cheaper_way_is_taken_even_when_that_changes(void **state)
{
    (void)state;
    struct kv_chooser chooser = {0};
    assert_int_equal(take_turns(&chooser, TURNS, 10, 14), 5);
    assert_in_range(take_turns(&chooser, TURNS, 20, 14), TURNS - 10, TURNS - 4);
    assert_in_range(take_turns(&chooser, TURNS, 10, 14), 3, KV_TURNS_PER_TRIAL + 4);
}

static void one_slow_turn_changes_nothing(void **state)
{
    (void)state;
    struct kv_chooser chooser = {0};
    take_turns(&chooser, 2, 10, 14);
    take_turns(&chooser, 1, 1000, 1000);
    assert_int_equal(take_turns(&chooser, KV_TURNS_PER_TRIAL / 2, 10, 14), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_cheaper_way_is_taken_even_when_that_changes),
        cmocka_unit_test(one_slow_turn_changes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
