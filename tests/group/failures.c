/* Strangers, bad options, and ranks that disagree, die or stall. */
#include "job.h"

#include "base/files.h"
#include "group/meeting.h"

#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

static int call_the_leader(void)
{
    int fd;
    struct kv_deadline deadline = kv_deadline_in(PATIENCE * KV_SECOND, -1);
    while (kv_connect_tcp(&job->leader, deadline, &fd))
        assert_ok(kv_pause(KV_MILLISECOND, deadline));
    return fd;
}

/* Returns once rank 0 has let this rank in, and leaves it waiting there. */
static kv_status enter_as(uint32_t rank, struct kv_nonce id, kv_group **group)
{
    KV_TRY(kv_group_new(rank, job->count, PATIENCE * KV_SECOND, NULL, group));
    KV_TRY(kv_star_init(*group));
    return kv_meeting_enter(*group, &(struct kv_meeting){id, job->leader}, false,
                            kv_deadline_in(PATIENCE * KV_SECOND, -1));
}

static void strangers_do_not_disturb_a_gathering(void **state)
{
    (void)state;
    plan(3, NATIVE, roll_call);
    start(0);
    int strangers[140];
    for (size_t i = 0; i < COUNT(strangers); i++)
        strangers[i] = call_the_leader();
    static const char request[] = "GET / HTTP/1.1\r\n\r\n";
    assert_true(send(strangers[0], request, sizeof request, MSG_NOSIGNAL) > 0 ||
                kv_has_hung_up(strangers[0]));
    assert_true(send(strangers[139], "\x16\x03\x01\x02\x00\x01", 6, MSG_NOSIGNAL) > 0);
    kv_close(&strangers[1]);

    kv_group *group = NULL;
    unsigned char key[KV_KEY_BYTES];
    kv_group_options wrong = job->ranks[1].options;
    assert_ok(kv_key_load(wrong.key_file = "wrong", true, key));
    assert_fails(kv_group_create(&wrong, &group), KV_DENIED, "same key file");
    assert_int_equal(unlink("wrong"), 0);
    assert_fails(enter_as(1, (struct kv_nonce){{1, 2}}, &group), KV_EXISTS, "two jobs");
    kv_group_free(group);

    start(2);
    start(1);
    expect_of_all(KV_OK, "");
    for (size_t i = 0; i < COUNT(strangers); i++)
        kv_close(&strangers[i]);
}

static void ranks_that_disagree_on_the_group_all_fail(void **state)
{
    (void)state;
    plan(3, NATIVE, roll_call);
    job->ranks[2].options.rank = 1;
    run(KV_INVALID, "two processes claim to be rank 1");

    plan(2, NATIVE, roll_call);
    job->ranks[1].options.rank = 0;
    start(0);
    close(call_the_leader());
    start(1);
    expect_of_all(KV_INVALID, "two processes claim to be rank 0");

    plan(3, NATIVE, roll_call);
    job->ranks[2].options.ranks = 2;
    job->ranks[2].options.rank = 1;
    start(0);
    start(2);
    assert_ok(outlast(1));
    start(1);
    expect_of_all(KV_INVALID, "rank 1 counts 2 ranks in the group, and rank 0 counts 3");

    plan(3, CALLBACK, roll_call);
    job->ranks[2].options.rank = 1;
    run(KV_INVALID, "rank 1 of 3 where rank 2 of 3 belongs");
}

enum { OTHER_CALL, OTHER_SIZE, NO_BUFFER, TOO_MUCH, MISTAKES };

static kv_status make_a_mistake(kv_group *group, struct rank *rank)
{
    uint64_t all[MOST_RANKS];
    kv_group *part;
    kv_status status = kv_group_rank(group) != 1    ? roll_call(group, rank)
                       : job->odd_one == OTHER_CALL ? kv_group_split(group, 0, 0, &part)
                       : job->odd_one == OTHER_SIZE ? kv_group_allgather(group, "1234567", 8, all)
                       : job->odd_one == NO_BUFFER  ? kv_group_allgather(group, NULL, 4, all)
                                                    : kv_group_allgather(group, "", SIZE_MAX, all);
    kv_error_set("forgotten");
    EXPECT(roll_call(group, rank) == status);
    return status;
}

static void ranks_that_disagree_on_a_call_all_fail(void **state)
{
    (void)state;
    static const char *const sentences[MISTAKES] = {
        "rank 1 called kv_group_split while rank 0 called kv_group_allgather",
        "rank 1 gave kv_group_allgather 8 bytes while rank 0 gave 4", "rank 1: a buffer", "limit of 256"};
    for (unsigned kind = NATIVE; kind <= CALLBACK; kind++)
        for (job->odd_one = 0; job->odd_one < MISTAKES; job->odd_one++) {
            plan(3, kind, make_a_mistake);
            run(job->odd_one == TOO_MUCH ? KV_TOO_LARGE : KV_INVALID, sentences[job->odd_one]);
        }
}

/* Rank 1 makes the call only when the others have given it up. */
static kv_status die_or_see_death(kv_group *group, struct rank *rank)
{
    KV_TRY(roll_call(group, rank));
    if (kv_group_rank(group) == job->odd_one)
        raise(SIGKILL);
    if (kv_group_rank(group) == 1)
        KV_TRY(outlast(job->count - 2));
    return gather_uneven_pieces(group, rank);
}

static void a_dead_rank_is_named_without_waiting_for_a_slow_one(void **state)
{
    (void)state;
    for (job->odd_one = 0; job->odd_one <= 3; job->odd_one += 3) {
        plan(4, PROCESSES, die_or_see_death);
        start_all();
        for (uint32_t index = 0; index < job->count; index++)
            if (index == job->odd_one)
                assert_fails(outcome_of(index), KV_CANCELLED, "wait status 9");
            else
                assert_fails(outcome_of(index), KV_PEER_LOST, job->odd_one ? "its rank 3" : "its rank 0");
    }
}

/* The engine loses rank 2 once it has the invitation, in the split's fourth exchange. */
static kv_status allgather_until_invited(void *context, const void *mine, size_t bytes, void *all)
{
    static _Thread_local unsigned calls;
    if (++calls > 4)
        return KV_PEER_LOST;
    KV_TRY(engine_allgather(context, mine, bytes, all));
    return calls == 4 && context == &job->ranks[2] ? KV_PEER_LOST : KV_OK;
}

static kv_status split_with_a_failing_engine(kv_group *group, struct rank *rank)
{
    (void)rank;
    kv_group *part;
    int64_t deadline = kv_now() + group->timeout;
    group->allgather = allgather_until_invited;
    kv_status status = kv_group_split(group, 0, 0, &part);
    EXPECT(kv_now() < deadline);
    return status;
}

static void a_death_ends_a_gathering(void **state)
{
    (void)state;
    plan(3, NATIVE, roll_call);
    start(0);
    kv_group *doomed = NULL;
    assert_ok(enter_as(2, (struct kv_nonce){0}, &doomed));
    kv_group_free(doomed);
    start(1);
    assert_fails(outcome_of(0), KV_PEER_LOST, "its rank 2");
    assert_fails(outcome_of(1), KV_PEER_LOST, "its rank 2");

    plan(3, CALLBACK, split_with_a_failing_engine);
    run(KV_PEER_LOST, "callback failed");
}

/* Only one rank is impatient, so the others learn of the timeout from it. */
static kv_status wait_for_a_stalled_rank(kv_group *group, struct rank *rank)
{
    if (kv_group_rank(group) == job->odd_one)
        group->timeout = SHORT_TIMEOUT;
    if (kv_group_rank(group) == 1)
        KV_TRY(outlast(job->count - 1));
    return roll_call(group, rank);
}

static kv_status wait_for_a_stalled_leader(kv_group *group, struct rank *rank)
{
    if (kv_group_rank(group) == 0)
        KV_TRY(outlast(job->count - 1));
    else
        group->timeout = SHORT_TIMEOUT;
    return roll_call(group, rank);
}

static void a_stalled_rank_times_all_out(void **state)
{
    (void)state;
    for (job->odd_one = 0; job->odd_one <= 2; job->odd_one += 2) {
        plan(3, NATIVE, wait_for_a_stalled_rank);
        start_all();
        assert_fails(outcome_of(0), KV_TIMEOUT, "waiting for rank 1");
        assert_fails(outcome_of(1), KV_TIMEOUT, "waiting for rank 1");
        assert_fails(outcome_of(2), KV_TIMEOUT, "waiting for rank");
    }
    plan(3, NATIVE, wait_for_a_stalled_leader);
    run(KV_TIMEOUT, "waiting for rank 0");

    kv_group *group;
    plan(2, NATIVE, roll_call);
    job->ranks[0].options.timeout = job->ranks[1].options.timeout = 0.05;
    assert_fails(kv_group_create(&job->ranks[0].options, &group), KV_TIMEOUT, "rank 1 to join the group");
    assert_fails(kv_group_create(&job->ranks[1].options, &group), KV_TIMEOUT, job->leader_text);
}

static void bad_options_are_refused(void **state)
{
    (void)state;
    set_launcher("");
    kv_group *group;
#define CREATE(...) kv_group_create(&(kv_group_options){sizeof(kv_group_options), __VA_ARGS__}, &group)
    assert_fails(kv_group_create(NULL, &group), KV_NOT_FOUND, "not started by");
    assert_fails(CREATE(.rank = 2, .ranks = 2), KV_INVALID, "no rank 2 among 2");
    assert_fails(CREATE(.ranks = 4097), KV_INVALID, "limit of 4096");
    assert_fails(CREATE(.ranks = 2), KV_INVALID, "--leader HOST:PORT, or set KV_LEADER");
    assert_fails(CREATE(.ranks = 2, .leader = "127.0.0.1:0"), KV_INVALID, "port of 0");
    assert_fails(CREATE(.ranks = 1, .timeout = -1), KV_INVALID, "timeout");
    set_launcher("KV_LEADER=127.0.0.1");
    assert_fails(CREATE(.ranks = 2), KV_INVALID, "KV_LEADER: '127.0.0.1' is not HOST:PORT");
}

int test_failures(void)
{
    const struct CMUnitTest failures[] = {
        cmocka_unit_test(strangers_do_not_disturb_a_gathering),
        cmocka_unit_test(ranks_that_disagree_on_the_group_all_fail),
        cmocka_unit_test(ranks_that_disagree_on_a_call_all_fail),
        cmocka_unit_test(a_dead_rank_is_named_without_waiting_for_a_slow_one),
        cmocka_unit_test(a_death_ends_a_gathering),
        cmocka_unit_test(a_stalled_rank_times_all_out),
        cmocka_unit_test(bad_options_are_refused),
    };
    return cmocka_run_group_tests(failures, NULL, NULL);
}
