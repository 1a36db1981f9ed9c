/* Whole transfers between random layouts, through the public API, judged by the bytes in every rank's memory.
 */
#include "pair.h"

#include "base/error.h"

#include <pthread.h>
#include <stdio.h>

#define CASES 25
#define MOST_RANKS 6

static void check_random_pairs(void (*move)(struct pair *, const char *), const char *transport,
                               unsigned first_case)
{
    for (unsigned number = first_case; number < first_case + cases_for_device(CASES); number++) {
        seed_case(number);
        struct pair pair;
        choose_random_pair(&pair, MOST_RANKS);
        start_pair(&pair, 1);
        move(&pair, transport);
        stop_pair(&pair);
    }
}

static void shared_memory_is_exact(void **state)
{
    (void)state;
    check_random_pairs(move_by, "shm", 1000);
}

static void tls_is_exact(void **state)
{
    (void)state;
    check_random_pairs(move_by, "tls", 2000);
}

static void tcp_is_exact(void **state)
{
    (void)state;
    check_random_pairs(move_by, "tcp", 2500);
}

static void ucx_is_exact(void **state)
{
    (void)state;
    require_ucx();
    check_random_pairs(move_by, "ucx", 3000);
}

static void files_are_exact(void **state)
{
    (void)state;
    check_random_pairs(move_by_file, "s.safetensors", 4000);
}

static void archives_are_exact(void **state)
{
    (void)state;
    check_random_pairs(move_by_file, "s.tar", 4500);
}

static void long_sequences_stream_through_sockets_and_files(void **state)
{
    (void)state;
    static const char *const ways[] = {"tls", "tcp", "s.safetensors", "s.tar"};
    for (size_t way = 0; way < COUNT(ways); way++) {
        struct pair pair;
        choose_large_pair(&pair);
        start_pair(&pair, 1);
        (strchr(ways[way], '.') ? move_by_file : move_by)(&pair, ways[way]);
        stop_pair(&pair);
    }
}

static void long_sequences_stream_through_either_kind_of_ucx_lane(void **state)
{
    (void)state;
    require_ucx();
    for (int rings = 0; rings < 4; rings++) {
        struct pair pair;
        choose_large_pair(&pair);
        start_pair(&pair, 1);
        if (rings & 1)
            use_the_ring_of_rdma(&pair.source);
        if (rings & 2)
            use_the_ring_of_rdma(&pair.target);
        move_by(&pair, "ucx");
        stop_pair(&pair);
    }
}

struct racer {
    pthread_t thread;
    char id[16];
    struct kv_failure failure;
};

static kv_status receive_repeatedly(kv_client *source, kv_client *target, const char *id)
{
    kv_receive_options options = {sizeof options, id, .flags = KV_ALLOW_LOSSY};
    for (int round = 0; round < 20; round++) {
        kv_descriptor *ticket;
        options.transport = round % 2 ? "shm" : "tls";
        if (round)
            KV_TRY(kv_client_remove(target, &id, 1));
        KV_TRY(kv_client_offer(source, "s", NULL, &ticket));
        kv_status status = kv_client_receive(target, ticket, &options, NULL);
        kv_descriptor_free(ticket);
        KV_TRY(status);
    }
    return KV_OK;
}

static void *race(void *argument)
{
    struct racer *racer = argument;
    kv_client *source = NULL;
    kv_client *target = NULL;
    kv_failure_keep(&racer->failure, kv_client_open("source", NULL, &source));
    kv_failure_keep(&racer->failure, kv_client_open("target", NULL, &target));
    kv_failure_keep(&racer->failure, receive_repeatedly(source, target, racer->id));
    kv_client_close(source);
    kv_client_close(target);
    return NULL;
}

static void concurrent_transfers_keep_to_their_own_pages(void **state)
{
    (void)state;
    static struct racer racers[8];
    seed_case(5000);
    struct pair pair;
    choose_random_pair(&pair, MOST_RANKS);
    pair.model.tokens = 150;
    start_pair(&pair, COUNT(racers));
    for (size_t i = 0; i < COUNT(racers); i++) {
        snprintf(racers[i].id, sizeof racers[i].id, "copy-%zu", i);
        assert_int_equal(pthread_create(&racers[i].thread, NULL, race, &racers[i]), 0);
    }
    for (size_t i = 0; i < COUNT(racers); i++)
        pthread_join(racers[i].thread, NULL);
    for (size_t i = 0; i < COUNT(racers); i++) {
        assert_ok(kv_failure_raise(&racers[i].failure));
        naive_check(&pair.target.pool, racers[i].id, false);
    }
    assert_ok(kv_client_remove(pair.source.client, (const char *[]){"s"}, 1));
    await_pages_used(&pair.source, 0);
    stop_pair(&pair);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shared_memory_is_exact),
        cmocka_unit_test(tls_is_exact),
        cmocka_unit_test(tcp_is_exact),
        cmocka_unit_test(ucx_is_exact),
        cmocka_unit_test(files_are_exact),
        cmocka_unit_test(archives_are_exact),
        cmocka_unit_test(long_sequences_stream_through_sockets_and_files),
        cmocka_unit_test(long_sequences_stream_through_either_kind_of_ucx_lane),
        cmocka_unit_test(concurrent_transfers_keep_to_their_own_pages),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
