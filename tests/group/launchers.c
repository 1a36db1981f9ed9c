/* What ranks learn from the variables of torchrun, mpirun and srun. */
#include "job.h"

#include "base/files.h"
#include "group/launch.h"

#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#define TORCHRUN "TORCHELASTIC_RUN_ID=none WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 RANK=1 "
#define OPEN_MPI "OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE=1172570113 OMPI_COMM_WORLD_RANK=2 "
#define MPICH "PMI_SIZE=3 PMI_RANK=1 "
#define BATCH "SLURM_JOB_ID=77 SLURM_NTASKS=8 SLURM_PROCID=0 "
#define SRUN BATCH "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3 "

static void assert_launch(const char *variables, const char *launcher, uint32_t rank)
{
    kv_launch_info launch = {.size = sizeof launch};
    set_launcher(variables);
    assert_ok(kv_launch_describe(&launch));
    assert_string_equal(launch.launcher, launcher);
    assert_int_equal(launch.rank, rank);
    assert_int_equal(launch.ranks, 3);
}

static kv_status describe(const char *variables)
{
    set_launcher(variables);
    return kv_launch_describe(&(kv_launch_info){.size = sizeof(kv_launch_info)});
}

static void the_innermost_launcher_counts(void **state)
{
    (void)state;
    assert_launch(SRUN OPEN_MPI TORCHRUN, "torchrun", 1);
    assert_launch(SRUN OPEN_MPI "RANK=1 WORLD_SIZE=9", "mpirun", 2);
    assert_launch(SRUN MPICH "MPI_LOCALNRANKS=1", "mpirun", 1);
    assert_launch(SRUN MPICH, "srun", 0);
    assert_fails(describe("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=1"), KV_NOT_FOUND, "not started");
    assert_fails(describe(BATCH), KV_NOT_FOUND, "not started");
    assert_fails(describe(SRUN "SLURM_STEP_ID=4294967290"), KV_NOT_FOUND, "not started");

    assert_fails(describe(TORCHRUN "RANK=3"), KV_INVALID, "RANK is '3'");
    assert_fails(describe(TORCHRUN "RANK="), KV_INVALID, "RANK is not set");
    assert_fails(describe(OPEN_MPI "OMPI_COMM_WORLD_RANK=-0"), KV_INVALID, "OMPI_COMM_WORLD_RANK is '-0'");
    assert_fails(describe(SRUN "SLURM_STEP_NUM_TASKS=4294967299"), KV_INVALID, "SLURM_STEP_NUM_TASKS is");
    assert_fails(describe(SRUN "SLURM_STEP_NUM_TASKS=3x"), KV_INVALID, "SLURM_STEP_NUM_TASKS is '3x'");
}

static struct kv_meeting found;

static kv_status locate(const char *variables)
{
    kv_launch_info launch = {.size = sizeof launch};
    set_launcher(variables);
    KV_TRY(kv_launch_describe(&launch));
    return kv_launch_meeting(launch.rank, launch.ranks, &found);
}

static void assert_leader(const char *variables, const char *host, uint16_t port)
{
    struct kv_nonce previous = found.id;
    assert_ok(locate(variables));
    assert_string_equal(found.leader.host, host);
    assert_int_equal(found.leader.port, port);
    assert_false(kv_nonce_equal(previous, found.id));
}

#define NODES SRUN "SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST="

static void launchers_imply_a_leader_or_ask_for_one(void **state)
{
    (void)state;
    assert_leader(TORCHRUN "LOCAL_WORLD_SIZE=1", "127.0.0.1", 63284);
    assert_leader(TORCHRUN "LOCAL_WORLD_SIZE=1 MASTER_PORT=29501", "127.0.0.1", 63285);
    assert_leader(NODES "gpu-[007-009,012],spare", "gpu-007", 64241);
    assert_leader(NODES "rack[2-3]n[08,11].lan SLURM_STEP_ID=1", "rack2n08.lan", 64242);
    assert_leader(NODES "a,b[1-2] SLURM_JOB_ID=78", "a", 64342);
    assert_leader(OPEN_MPI "OMPI_COMM_WORLD_LOCAL_SIZE=3", "", 0);
    assert_leader(OPEN_MPI "OMPI_COMM_WORLD_LOCAL_SIZE=3 PMIX_NAMESPACE=7", "", 0);

    static const char *const lists[] = {NODES,       NODES "a[", NODES "a[1-2",
                                        NODES "a[]", NODES "a]", NODES ",a"};
    for (size_t i = 0; i < COUNT(lists); i++)
        assert_fails(locate(lists[i]), KV_INVALID, "SLURM_STEP_NODELIST is");
    assert_fails(locate(TORCHRUN "LOCAL_WORLD_SIZE=1 MASTER_PORT=65536"), KV_INVALID, "MASTER_PORT is");
    assert_fails(locate(TORCHRUN "LOCAL_WORLD_SIZE=1 MASTER_ADDR="), KV_INVALID, "MASTER_ADDR is");
    assert_fails(locate(OPEN_MPI "OMPI_COMM_WORLD_LOCAL_SIZE=2"), KV_INVALID, "KV_LEADER");
    assert_fails(locate(MPICH "MPI_LOCALNRANKS=2"), KV_INVALID, "KV_LEADER");
    assert_fails(locate(MPICH "MPI_LOCALNRANKS=3 PMI_FD=999"), KV_INVALID, "PMI_FD is no socket");
}

static kv_status check_launched(kv_group *group, struct rank *rank)
{
    EXPECT(kv_group_size(group) == 3 && kv_group_rank(group) == rank - job->ranks);
    EXPECT(uses_tls(group) == job->odd_one);
    return roll_call(group, rank);
}

/* `variables` ends with the name of the rank's. */
static void launch(const char *variables, bool over_tls)
{
    job->odd_one = over_tls;
    for (uint32_t i = 0; i < job->count; i++) {
        job->ranks[i].options = (kv_group_options){sizeof(kv_group_options), .timeout = PATIENCE};
        snprintf(job->ranks[i].environment, sizeof job->ranks[i].environment, "%.400s=%u", variables, i);
    }
    run(KV_OK, "");
}

static void launched_ranks_find_each_other(void **state)
{
    (void)state;
    plan(3, PROCESSES, check_launched);
    launch(TORCHRUN "LOCAL_WORLD_SIZE=3 RANK", false);
    launch(OPEN_MPI "OMPI_COMM_WORLD_LOCAL_SIZE=3 OMPI_COMM_WORLD_RANK", false);
    launch(SRUN "SLURM_STEP_NUM_NODES=1 SLURM_PROCID", false);

    char variables[512];
    int proxy[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, proxy), 0);
    snprintf(variables, sizeof variables, MPICH "MPI_LOCALNRANKS=3 PMI_FD=%d PMI_RANK", proxy[0]);
    launch(variables, false);
    kv_close(&proxy[0]);
    kv_close(&proxy[1]);

    snprintf(variables, sizeof variables, OPEN_MPI "KV_LEADER=%s OMPI_COMM_WORLD_RANK", job->leader_text);
    launch(variables, true);

    for (int step = getpid(), tries = 0; tries == 0 || !reserve_port(found.leader.port); step++) {
        assert_true(tries++ < 100);
        snprintf(variables, sizeof variables, NODES "127.0.0.[1-2] SLURM_STEP_ID=%d", step);
        assert_ok(locate(variables));
    }
    kv_append(variables, sizeof variables, " SLURM_PROCID");
    launch(variables, true);
}

int test_launchers(void)
{
    const struct CMUnitTest launchers[] = {
        cmocka_unit_test(the_innermost_launcher_counts),
        cmocka_unit_test(launchers_imply_a_leader_or_ask_for_one),
        cmocka_unit_test(launched_ranks_find_each_other),
    };
    return cmocka_run_group_tests(launchers, NULL, NULL);
}
