/* Random calls on an index, beside a plain array that says what each slot must hold. */
#include "prefix/index.h"

#include "c/support.h"
#include "prefix/index_table.h"

enum { MOST_SLOTS = 40, NAMES = 120, CALLS = 20000 };

struct expected_slot {
    enum { EMPTY, HELD, IDLE } state;
    uint32_t name;
    uint32_t parent_name;
    struct kv_block_use use;
    uint64_t idle_since;
};

struct world {
    struct kv_index *index;
    enum kv_eviction eviction;
    uint32_t count;
    uint64_t now;
    struct expected_slot slots[MOST_SLOTS];
};

/* Neighbouring names differ only in their last word. */
static struct kv_block_key key_of(uint32_t name)
{
    return (struct kv_block_key){{scramble(name / 2 + 1), 1, 2, name}};
}

static uint32_t slot_of(const struct world *world, uint32_t name)
{
    for (uint32_t slot = 0; slot < world->count; slot++)
        if (world->slots[slot].state != EMPTY && world->slots[slot].name == name)
            return slot;
    return KV_NO_BLOCK;
}

static struct kv_block_use draw_use(struct world *world, uint32_t slot)
{
    uint32_t parent = random_below(world->count);
    if (parent == slot || world->slots[parent].state == EMPTY)
        parent = KV_NO_BLOCK;
    else
        world->slots[slot].parent_name = world->slots[parent].name;

    uint32_t depth = random_below(50);
    world->slots[slot].use = (struct kv_block_use){parent, depth, depth + 1 + random_below(50)};
    return world->slots[slot].use;
}

static void call_on_empty(struct world *world, uint32_t slot)
{
    uint32_t name = random_below(NAMES);
    struct kv_block_key key = key_of(name);
    assert_int_equal(kv_index_find(world->index, &key), slot_of(world, name));
    if (slot_of(world, name) != KV_NO_BLOCK)
        return;

    kv_index_add(world->index, slot, &key, draw_use(world, slot));
    world->slots[slot].state = HELD;
    world->slots[slot].name = name;
}

static void call_on_held(struct world *world, uint32_t slot)
{
    uint32_t choice = random_below(10);
    uint32_t other = random_below(world->count);
    if (choice == 0) {
        kv_index_remove(world->index, slot);
        world->slots[slot].state = EMPTY;
    } else if (choice < 3 && world->slots[other].state == EMPTY) {
        kv_index_move(world->index, slot, other);
        world->slots[other] = world->slots[slot];
        world->slots[slot].state = EMPTY;
    } else if (choice < 5) {
        kv_index_use(world->index, slot, draw_use(world, slot));
    } else {
        kv_index_let_go(world->index, slot);
        world->slots[slot].state = IDLE;
        world->slots[slot].idle_since = world->now++;
    }
}

static void call_on_idle(struct world *world, uint32_t slot)
{
    if (random_below(2)) {
        kv_index_hold(world->index, slot);
        world->slots[slot].state = HELD;
        return;
    }

    uint32_t victim = kv_index_evict(world->index);
    assert_in_range(victim, 0, world->count - 1);
    assert_int_equal(world->slots[victim].state, IDLE);
    world->slots[victim].state = EMPTY;
    if (world->eviction == KV_EVICT_LRU && victim != slot)
        assert_true(world->slots[victim].idle_since < world->slots[slot].idle_since);
}

static void check_slot(const struct world *world, uint32_t slot)
{
    const struct expected_slot *expected = &world->slots[slot];
    if (expected->state == EMPTY) {
        assert_null(kv_index_key(world->index, slot));
        return;
    }

    struct kv_block_key key = key_of(expected->name);
    assert_memory_equal(kv_index_key(world->index, slot), &key, sizeof key);
    assert_int_equal(kv_index_find(world->index, &key), slot);

    struct kv_block_use use = kv_index_last_use(world->index, slot);
    assert_int_equal(use.depth, expected->use.depth);
    assert_int_equal(use.length, expected->use.length);
    if (use.parent != KV_NO_BLOCK) {
        assert_int_not_equal(world->slots[use.parent].state, EMPTY);
        assert_int_equal(world->slots[use.parent].name / 2, expected->parent_name / 2);
    } else if (expected->use.parent != KV_NO_BLOCK) {
        assert_int_not_equal(slot_of(world, expected->parent_name), expected->use.parent);
    }
}

static void random_calls_agree_with_an_array(void **state)
{
    (void)state;
    for (unsigned number = 0; number < 20; number++) {
        seed_case(number);
        struct world world = {.eviction = number % 2 ? KV_EVICT_LRU : KV_EVICT_ADAPTIVELY,
                              .count = PICK(1, 2, 8, MOST_SLOTS)};
        assert_ok(kv_index_create(world.count, world.eviction, &world.index));
        for (unsigned call = 0; call < CALLS; call++) {
            uint32_t slot = random_below(world.count);
            if (world.slots[slot].state == EMPTY)
                call_on_empty(&world, slot);
            else if (world.slots[slot].state == HELD)
                call_on_held(&world, slot);
            else
                call_on_idle(&world, slot);
            check_slot(&world, slot);
            check_slot(&world, random_below(world.count));
        }
        kv_index_destroy(world.index);
    }
}

/* Whoever could read one table's hash function would still not know another's. */
static void keys_that_crowd_one_table_spread_in_another(void **state)
{
    (void)state;
    enum { SLOTS = 256 };
    struct kv_index_table known;
    struct kv_index_table other;
    assert_ok(kv_index_table_init(&known, SLOTS));
    assert_ok(kv_index_table_init(&other, SLOTS));

    seed_case(0);
    for (uint32_t slot = 0; slot < SLOTS; slot++) {
        uint64_t word = random_bits();
        while (kv_index_table_probe(&known, word).cell != 0)
            word = random_bits();
        kv_index_table_add(&other, slot, word);
    }

    for (uint32_t cell = 0, run = 0; cell <= other.last; cell++) {
        run = other.cells[cell].slot_plus_one ? run + 1 : 0;
        assert_in_range(run, 0, SLOTS / 2);
    }
    kv_index_table_free(&known);
    kv_index_table_free(&other);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_calls_agree_with_an_array),
        cmocka_unit_test(keys_that_crowd_one_table_spread_in_another),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
