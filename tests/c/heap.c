#include "base/heap.h"
#include "c/support.h"

#define ENTRIES 200

static int64_t earliest_of(const struct kv_heap_entry *entries, const bool *is_in)
{
    int64_t earliest = INT64_MAX;
    for (size_t i = 0; i < ENTRIES; i++)
        earliest = is_in[i] && entries[i].at < earliest ? entries[i].at : earliest;
    return earliest;
}

static void the_top_is_always_the_earliest(void **state)
{
    (void)state;
    struct kv_heap heap = {0};
    struct kv_heap_entry entries[ENTRIES];
    bool is_in[ENTRIES] = {0};
    seed_case(0);
    for (int change = 0; change < 20000; change++) {
        size_t i = heap.count && random_below(4) == 0 ? (size_t)(kv_heap_top(&heap) - entries)
                                                      : random_below(ENTRIES);
        bool stays = !is_in[i] || random_below(2);
        if (!is_in[i]) {
            entries[i].at = random_below(500);
            assert_ok(kv_heap_add(&heap, &entries[i]));
        } else if (stays) {
            kv_heap_move(&heap, &entries[i], random_below(500));
        } else {
            kv_heap_remove(&heap, &entries[i]);
        }
        is_in[i] = stays;
        assert_int_equal(heap.count ? kv_heap_top(&heap)->at : INT64_MAX, earliest_of(entries, is_in));
    }
    kv_heap_free(&heap);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_top_is_always_the_earliest)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
