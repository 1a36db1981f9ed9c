/* The diagnoses of a made-up host, which is repaired step by step. */
#include "served.h"

#include "report/system.h"

#include <ftw.h>
#include <stdio.h>
#include <sys/stat.h>

#define PATH_BYTES 256
#define PORT "sys/class/infiniband/mlx5_0/ports/1/"

enum check { MEMLOCK, PEER_ACCESS, RDMA, GPUDIRECT };

static struct kv_software software;

static void write_file(const char *name, const char *text)
{
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "host/%s", name);
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    fprintf(file, "%s\n", text);
    fclose(file);
}

static int remove_entry(const char *path, const struct stat *about, int type, struct FTW *place)
{
    (void)about, (void)type, (void)place;
    return remove(path);
}

static int forget_host(void **state)
{
    (void)state;
    memset(&software, 0, sizeof software);
    nftw("host", remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    return 0;
}

static void assert_field(const char *path, const char *part)
{
    kv_descriptor *descriptor = NULL;
    assert_ok(kv_system_describe_at("host", &software, &descriptor));
    if (!strstr(string_at(descriptor, path), part))
        fail_msg("%s is '%s', without '%s'", path, string_at(descriptor, path), part);
    kv_descriptor_free(descriptor);
}

static void assert_diagnosis(enum check check, const char *status, const char *finding, const char *remedy)
{
    const char *const fields[][2] = {{"status", status}, {"finding", finding}, {"remedy", remedy}};
    for (size_t i = 0; i < COUNT(fields) && fields[i][1]; i++) {
        char path[PATH_BYTES];
        snprintf(path, sizeof path, "system.diagnoses.%d.%s", check, fields[i][0]);
        assert_field(path, fields[i][1]);
    }
}

static void a_limit_on_locked_memory_matters_with_an_adapter(void **state)
{
    (void)state;
    assert_diagnosis(MEMLOCK, "warning", "cannot be read", "mount /proc");
    write_file("proc/self/limits",
               "Max open files  1024  4096  files\nMax locked memory  65536  unlimited  bytes");
    assert_diagnosis(MEMLOCK, "not_applicable", "64 KiB", "ulimit -l");
    write_file(PORT "state", "4: ACTIVE");
    assert_diagnosis(MEMLOCK, "warning", "64 KiB", "LimitMEMLOCK");

    write_file("proc/self/status", "CapEff:\t0000000000004000");
    write_file("proc/self/uid_map", "         0       1000          1");
    assert_diagnosis(MEMLOCK, "warning", "64 KiB", "--ulimit");
    write_file("proc/self/uid_map", "         0          0 4294967295");
    assert_diagnosis(MEMLOCK, "ok", "unlimited", NULL);

    write_file("proc/self/status", "CapEff:\t0000000000000000");
    write_file("proc/self/limits", "Max locked memory  unlimited  unlimited  bytes");
    assert_diagnosis(MEMLOCK, "ok", "unlimited", NULL);
}

static void peer_access_must_go_both_ways(void **state)
{
    (void)state;
    software.survey.count = 3;
    software.survey.gpus[0].peers = 1 << 1 | 1 << 2;
    software.survey.gpus[1].peers = 1 << 0;
    assert_diagnosis(PEER_ACCESS, "warning", "2 of 3 pairs", "topo");
    assert_diagnosis(PEER_ACCESS, "warning", ": 0-2, 1-2", NULL);
    kv_copy_text(software.survey.gpus[2].problem, sizeof software.survey.gpus[2].problem, "too old");
    assert_diagnosis(PEER_ACCESS, "ok", "every GPU", NULL);
}

static void each_obstacle_to_gpudirect_is_named(void **state)
{
    (void)state;
    software.survey.count = 1;
    assert_diagnosis(RDMA, "not_applicable", "no RDMA adapter", "driver");
    assert_diagnosis(GPUDIRECT, "not_applicable", "no RDMA adapter", NULL);
    write_file(PORT "state", "1: DOWN");
    write_file(PORT "rate", "400 Gb/sec (4X NDR)");
    assert_field("system.rdma_ports.0.name", "mlx5_0:1");
    assert_field("system.rdma_ports.0.rate", "400 Gb/sec");
    assert_diagnosis(RDMA, "warning", "no RDMA port is active", "subnet manager");
    write_file(PORT "state", "4: ACTIVE");
    assert_diagnosis(RDMA, "warning", "uverbs", "--device");
    write_file("dev/infiniband/uverbs0", "");
    assert_diagnosis(RDMA, "warning", "libuct_ib", "--with-verbs");
    assert_diagnosis(GPUDIRECT, "warning", "RDMA does not work; nvidia_peermem is not loaded", "--with-cuda");
    software.ucx_has_rdma = software.ucx_has_cuda = true;
    assert_diagnosis(RDMA, "ok", "1 of 1", NULL);

    assert_diagnosis(GPUDIRECT, "warning", "has no dma-buf", "modprobe nvidia-peermem");
    software.survey.gpus[0].has_dma_buf = true;
    write_file("proc/sys/kernel/osrelease", "5.4.0-150-generic");
    assert_diagnosis(GPUDIRECT, "warning", "needs Linux 5.12", NULL);
    write_file("proc/sys/kernel/osrelease", "5.15.0");
    assert_diagnosis(GPUDIRECT, "warning", "needs UCX 1.14", NULL);
    software.ucx_has_dma_buf = true;
    assert_diagnosis(GPUDIRECT, "ok", "dma-buf", NULL);
    software.ucx_has_dma_buf = false;
    write_file("sys/module/nvidia_peermem/version", "550");
    assert_diagnosis(GPUDIRECT, "ok", "nvidia_peermem", NULL);
}

static void a_missing_library_is_the_reason_for_its_transports(void **state)
{
    (void)state;
    kv_copy_text(software.ucx.problem, KV_ERROR_BYTES, "no UCX");
    kv_copy_text(software.nccl.problem, KV_ERROR_BYTES, "no NCCL");
    kv_copy_text(software.cuda.problem, KV_ERROR_BYTES, "no driver");
    assert_field("system.transports.0.reason", "no driver");
    assert_field("system.transports.2.reason", "no UCX");
    assert_field("system.transports.5.reason", "no driver");
    software.survey.count = 1;
    assert_field("system.transports.5.reason", "no NCCL");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(a_limit_on_locked_memory_matters_with_an_adapter, forget_host),
        cmocka_unit_test_teardown(peer_access_must_go_both_ways, forget_host),
        cmocka_unit_test_teardown(each_obstacle_to_gpudirect_is_named, forget_host),
        cmocka_unit_test_teardown(a_missing_library_is_the_reason_for_its_transports, forget_host),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
