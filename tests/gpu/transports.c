/* Each way to, from and between GPUs, over random layouts and over a sequence of many chunks. */
#include "gpu/cuda_aware_ucx.h"
#include "gpu/engine.h"

#include "base/text.h"

#define CASES 30

struct way {
    const char *from;
    const char *to;
    const char *transport;
    const char *lane; /* NULL where it depends on the host */
};

static void check_pair(struct pair *pair, struct way way)
{
    pair->source.pool.device = way.from;
    pair->target.pool.device = way.to;
    start_pair(pair, 1);
    move_by(pair, way.transport);
    if (way.lane && *pair->lane)
        assert_string_equal(pair->lane, way.lane);
    stop_pair(pair);
}

/* The long sequence has two ranks on each side. */
static void check_way(struct way way, uint32_t most_ranks, unsigned first_case)
{
    struct pair pair;
    for (unsigned number = first_case; number < first_case + cases_for_device(CASES); number++) {
        seed_case(number);
        choose_random_pair(&pair, most_ranks);
        check_pair(&pair, way);
    }
    choose_large_pair(&pair);
    if (most_ranks >= 2)
        check_pair(&pair, way);
}

static void cuda_ipc_within_one_gpu_is_exact(void **state)
{
    (void)state;
    check_way((struct way){"cuda:0", "cuda:0", "cuda-ipc", "same-gpu"}, 6, 100);
}

static void cuda_ipc_between_gpus_is_exact(void **state)
{
    (void)state;
    int has_access = 0;
    require_gpus(2);
    assert_cuda(kv_cuda.cuDeviceCanAccessPeer(&has_access, 1, 0));
    if (!has_access)
        skip_because("GPU 1 has no peer access to GPU 0");
    check_way((struct way){"cuda:0", "cuda:1", "cuda-ipc", "peer-gpu"}, 4, 200);
}

static void shm_to_a_gpu_and_back_is_exact(void **state)
{
    (void)state;
    check_way((struct way){"cpu", "cuda", "shm", getenv("FAKE_GPU") ? "pinned" : NULL}, 4, 300);
    check_way((struct way){"cuda", "cpu", "shm", "staging"}, 4, 400);
}

static void a_host_pool_that_cannot_be_pinned_is_staged(void **state)
{
    (void)state;
    require_stand_in();
    struct pair pair = {.source.pool = small_split(1, 16, NULL), .target.pool = small_split(1, 24, NULL)};
    driver.fake_gpu_fail("cuMemHostRegister", 1, CUDA_ERROR_NOT_SUPPORTED);
    check_pair(&pair, (struct way){"cpu", "cuda", "shm", "staging"});
}

static void tls_to_a_gpu_and_back_is_exact(void **state)
{
    (void)state;
    check_way((struct way){"cpu", "cuda", "tls", "tcp"}, 3, 500);
    check_way((struct way){"cuda", "cpu", "tls", "tcp"}, 3, 600);
    check_way((struct way){"cuda", "cuda", "tcp", "tcp"}, 3, 650);
}

static void ucx_to_a_gpu_and_back_is_exact(void **state)
{
    (void)state;
    require_ucx();
    check_way((struct way){"cpu", "cuda", "ucx", "tcp/lo"}, 2, 700);
    check_way((struct way){"cuda", "cpu", "ucx", "tcp/lo"}, 2, 800);
}

static void ucx_gets_gpu_buffers_at_each_end_that_takes_them(void **state)
{
    (void)state;
    require_ucx();
    for (int ends = 1; ends < 4; ends++) {
        struct pair pair;
        choose_large_pair(&pair);
        start_pair(&pair, 1);
        (ends & 1 ? use_cuda_aware_ucx : use_the_ring_of_rdma)(&pair.source);
        (ends & 2 ? use_cuda_aware_ucx : use_the_ring_of_rdma)(&pair.target);
        move_by(&pair, "ucx");
        assert_string_equal(pair.lane, ends & 2 ? "tcp/lo,gpu-buffers" : "tcp/lo");
        assert_int_equal(take_bytes_sent_from_gpus() > 0, ends & 1);
        stop_pair(&pair);
    }
}

static void nccl_with_a_gpu_for_each_rank_is_exact(void **state)
{
    (void)state;
    require_nccl();
    require_gpus(2);
    char lists[2][64] = {"cuda:", "cuda:"};
    int each = count_gpus() < 8 ? count_gpus() / 2 : 4;
    for (int gpu = 0; gpu < 2 * each; gpu++)
        kv_append(lists[gpu / each], sizeof *lists, "%s%d", gpu % each ? "," : "", gpu);
    check_way((struct way){lists[0], lists[1], "nccl", "nccl"}, (uint32_t)each, 900);
}

static void a_pair_of_pools_keeps_its_communicator(void **state)
{
    (void)state;
    require_nccl();
    require_stand_in();
    struct pair pair = {.source.pool = small_split(2, 16, "cuda:0,1"),
                        .target.pool = small_split(1, 24, "cuda:2")};
    unsigned long before = driver.fake_gpu_calls("ncclCommInitRankConfig");
    start_pair(&pair, 2);
    kv_descriptor *ticket = NULL;
    kv_receive_options options = {sizeof options, "first", .transport = "nccl"};
    assert_ok(kv_client_offer(pair.source.client, "s", NULL, &ticket));
    assert_ok(kv_client_receive(pair.target.client, ticket, &options, NULL));
    kv_descriptor_free(ticket);

    options.as = "second";
    assert_ok(kv_client_offer(pair.source.client, "s", NULL, &ticket));
    assert_ok(kv_client_receive(pair.target.client, ticket, &options, NULL));
    kv_descriptor_free(ticket);
    naive_check(&pair.target.pool, "second", false);
    assert_int_equal(driver.fake_gpu_calls("ncclCommInitRankConfig") - before, 3);
    stop_pair(&pair);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(cuda_ipc_within_one_gpu_is_exact),
        cmocka_unit_test(cuda_ipc_between_gpus_is_exact),
        cmocka_unit_test(shm_to_a_gpu_and_back_is_exact),
        cmocka_unit_test(a_host_pool_that_cannot_be_pinned_is_staged),
        cmocka_unit_test(tls_to_a_gpu_and_back_is_exact),
        cmocka_unit_test(ucx_to_a_gpu_and_back_is_exact),
        cmocka_unit_test(ucx_gets_gpu_buffers_at_each_end_that_takes_them),
        cmocka_unit_test(nccl_with_a_gpu_for_each_rank_is_exact),
        cmocka_unit_test(a_pair_of_pools_keeps_its_communicator),
    };
    return cmocka_run_group_tests(tests, start_driver, leave_scratch_folder);
}
