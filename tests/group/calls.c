/* Gathering and splitting, where all ranks do as they should. */
#include "job.h"

#include "base/files.h"
#include "group/place.h"
#include "wire/names.h"

#include <unistd.h>

static void every_rank_gets_all_pieces(void **state)
{
    (void)state;
    for (unsigned kind = NATIVE; kind <= CALLBACK; kind++)
        for (uint32_t count = 1; count <= 4; count += 3) {
            plan(count, kind, gather_uneven_pieces);
            run(KV_OK, "");
        }
}

static kv_status find_door_closed(kv_group *group, struct rank *rank)
{
    int fd;
    EXPECT(kv_connect_tcp(&job->leader, kv_deadline_in(PATIENCE * KV_SECOND, -1), &fd) == KV_PEER_LOST);
    return roll_call(group, rank);
}

static kv_status meet_again(kv_group *group, struct rank *rank)
{
    for (int again = 0; again < 5; again++) {
        kv_group *next;
        KV_TRY(kv_group_create(&rank->options, &next));
        kv_status status = roll_call(next, rank);
        kv_group_free(next);
        KV_TRY(status);
    }
    return roll_call(group, rank);
}

static void the_leaders_port_is_free_once_all_have_joined(void **state)
{
    (void)state;
    plan(3, NATIVE, find_door_closed);
    run(KV_OK, "");
    plan(3, NATIVE, meet_again);
    run(KV_OK, "");
}

/* Of six ranks: 4, 0 and 2 in that order; 1 and 3; and 5 in no part. */
static kv_status check_part(kv_group *part, uint32_t self, bool apart)
{
    static const uint32_t members[2][3] = {{4, 0, 2}, {1, 3}};
    uint32_t all[MOST_RANKS] = {0};
    EXPECT(!part == (self == 5));
    if (!part)
        return KV_OK;
    EXPECT(kv_group_size(part) == 3 - self % 2 && members[self % 2][kv_group_rank(part)] == self);
    EXPECT(uses_tls(part) == (apart && self % 2 == 0));
    for (uint32_t repeat = 0; repeat <= self % 2; repeat++)
        KV_TRY(kv_group_allgather(part, &self, sizeof self, all));
    EXPECT(memcmp(all, members[self % 2], sizeof members[0]) == 0);

    kv_group *again;
    KV_TRY(kv_group_split(part, kv_group_rank(part) == 0, -(int64_t)self, &again));
    bool alone = kv_group_rank(part) == 0 || self % 2;
    kv_status status = roll_call(again, NULL);
    uint32_t size = kv_group_size(again);
    kv_group_free(again);
    EXPECT(size == (alone ? 1U : 2U));
    return status;
}

/* The parts come from a copy of the group, which is gone by the time they are used. */
static kv_status split_in_two(kv_group *group, struct rank *rank)
{
    uint32_t self = kv_group_rank(group);
    kv_group *copy;
    kv_group *part = group;
    KV_TRY(kv_group_split(group, INT64_MAX, 0, &copy));
    kv_status status =
        kv_group_split(copy, self == 5 ? -1 : (int64_t)self % 2, self == 4 ? INT64_MIN : 7, &part);
    kv_group_free(copy);
    KV_TRY(status);
    status = check_part(part, self, rank->is_process);
    kv_group_free(part);
    return status;
}

static void parts_in_one_place_use_unix_sockets(void **state)
{
    (void)state;
    for (unsigned kind = NATIVE; kind <= CALLBACK; kind++) {
        plan(6, kind, split_in_two);
        run(KV_OK, "");
    }
}

static void parts_in_several_places_use_tls(void **state)
{
    (void)state;
    unsigned char key[KV_KEY_BYTES];
    assert_ok(kv_key_load("key", true, key));
    for (unsigned kind = NATIVE; kind <= CALLBACK; kind++) {
        plan(6, kind | PROCESSES, split_in_two);
        strcpy(job->ranks[2].environment, "KV_RUNTIME_DIR=elsewhere");
        job->ranks[2].options.key_file = "key";
        run(KV_OK, "");
    }

    plan(6, CALLBACK | PROCESSES, split_in_two);
    strcpy(job->ranks[2].environment, "KV_RUNTIME_DIR=elsewhere");
    run(KV_DENIED, "rank 2: in the part that rank 0 leads");
    assert_int_equal(unlink("elsewhere/key") | rmdir("elsewhere"), 0);
}

static void a_place_is_the_folder_by_whatever_path(void **state)
{
    (void)state;
    static const char *const paths[] = {"elsewhere", "./elsewhere/.."};
    char folder[KV_PATH_BYTES];
    struct kv_place here;
    struct kv_place there[2];
    assert_ok(kv_runtime_folder(folder));
    assert_ok(kv_place_here(&here));
    for (size_t i = 0; i < COUNT(paths); i++) {
        setenv("KV_RUNTIME_DIR", paths[i], true);
        assert_ok(kv_place_here(&there[i]));
    }
    setenv("KV_RUNTIME_DIR", folder, true);
    assert_int_equal(rmdir("elsewhere"), 0);
    assert_false(kv_place_equal(&here, &there[0]));
    assert_true(kv_place_equal(&here, &there[1]));
    there[1].machine[0] ^= 1;
    assert_false(kv_place_equal(&here, &there[1]));
}

int test_calls(void)
{
    const struct CMUnitTest calls[] = {
        cmocka_unit_test(every_rank_gets_all_pieces),
        cmocka_unit_test(the_leaders_port_is_free_once_all_have_joined),
        cmocka_unit_test(parts_in_one_place_use_unix_sockets),
        cmocka_unit_test(parts_in_several_places_use_tls),
        cmocka_unit_test(a_place_is_the_folder_by_whatever_path),
    };
    return cmocka_run_group_tests(calls, NULL, NULL);
}
