#include "common/layout_flags.h"
#include "common/process.h"
#include "serve/serve.h"

#include <stdlib.h>
#include <string.h>

#define NO_RANK UINT64_MAX

struct rank self = {
    .pool_options = {sizeof(kv_pool_options), &capacity, .multiprocessors = UINT64_MAX},
    .server_options = {sizeof(kv_server_options), .timeout = 30},
};

static kv_group_options job = {.size = sizeof job};
static uint64_t rank = NO_RANK;
static bool ignores_launcher;

#define POOL(field) &self.pool_options.field, 0
#define SERVER(field) &self.server_options.field, 0

static const struct flag flags[] = {
    {"name", "N", "the name that the other tools know the pool by", parse_text, SERVER(name)},
    {"device", "D", "auto, cpu, cuda, cuda:N, or a list such as cuda:0,1", parse_text, POOL(device)},
    {"threads", "N", "copying threads in each rank (the cores, shared out)", parse_positive, POOL(threads)},
    {"multiprocessors", "N", "of each GPU, that transfers may occupy (all)", parse_tokens,
     POOL(multiprocessors)},
    {"eviction", "P", "of cached blocks: adaptive or lru (adaptive)", parse_text, POOL(eviction)},
    {"listen", "HOST:PORT", "also answer on TCP, with TLS; port 0 picks a free one", parse_text,
     SERVER(listen)},
    {"advertise", "HOST[:PORT]", "by which others reach that, from outside a container", parse_text,
     SERVER(advertise)},
    {"addresses", "KIND", "in tickets: socket, agent or mpi (socket)", parse_text, SERVER(addresses)},
    {"key", "FILE", "the pre-shared key (one in the runtime folder)", parse_text, SERVER(key_file)},
    {"transports", "LIST", "allow only these of cuda-ipc, shm, ucx, tcp, tls and nccl", parse_text,
     SERVER(transports)},
    {"rank", "R", "be only this rank, and join the others at --leader", parse_number, &rank, 0},
    {"leader", "HOST:PORT", "where the ranks first meet, on rank 0's host", parse_text, &job.leader, 0},
    {"local", NULL, "start all ranks here, even under a launcher", parse_bool, &ignores_launcher, 0},
    {"drain", "SECONDS", "how long SIGTERM waits for transfers and tickets (30)", parse_seconds,
     SERVER(drain_timeout)},
    {"daemon", NULL, "return once the pool is ready", parse_bool, &self.as_daemon, 0},
    {0},
};

static const struct tool tool = {
    "kv-serve",
    "Usage: kv-serve --name N LAYOUT [--tokens N | --size BYTES] [--lora-size BYTES] [--listen HOST:PORT] "
    "[--daemon]\n"
    "Hold a paged KV cache pool, one process for each rank (8192 tokens unless told otherwise).\n"
    "Under mpirun, srun or torchrun, or with --rank, each process is one rank.\n",
    {flags, log_flags, capacity_flags, layout_flags, lora_size_flags, lora_model_flags},
};

static bool is_loopback(const char *address)
{
    static const char *const loopbacks[] = {"127.", "localhost:", "[::1]:"};
    for (size_t i = 0; address && i < sizeof loopbacks / sizeof *loopbacks; i++)
        if (strncmp(address, loopbacks[i], strlen(loopbacks[i])) == 0)
            return true;
    return false;
}

/* Before the ranks spend seconds on their memory. */
static void check_name_is_free(void)
{
    kv_client_options quickly = {.size = sizeof quickly, .timeout = 1};
    kv_client *client = NULL;
    kv_status status = kv_client_open(self.server_options.name, &quickly, &client);
    kv_client_close(client);
    if (status == KV_OK || status == KV_TIMEOUT || status == KV_BUSY) {
        complain("a pool named '%s' is running already; stop it, or choose another --name",
                 self.server_options.name);
        exit(EXIT_CANNOT);
    }
    exit_on_failure(status == KV_NOT_FOUND ? KV_OK : status);
}

static bool is_launched(void)
{
    kv_launch_info launch = {.size = sizeof launch};
    kv_status status = ignores_launcher ? KV_NOT_FOUND : kv_launch_describe(&launch);
    exit_on_failure(status == KV_NOT_FOUND ? KV_OK : status);
    if (launch.ranks > 1 && self.as_daemon)
        usage_error("%s must keep its processes, so leave out --daemon, or give --local", launch.launcher);
    return launch.ranks > 1;
}

static bool is_one_of_a_job(void)
{
    job.key_file = self.server_options.key_file;
    if (rank == NO_RANK && !is_launched()) {
        if (job.leader)
            usage_error("--leader needs --rank, or a launcher");
        return false;
    }
    if (rank != NO_RANK && (rank >= kv_layout_ranks(self.layout) || ignores_launcher))
        usage_error("--rank must be less than the layout's %u ranks, and without --local",
                    kv_layout_ranks(self.layout));
    job.rank = rank == NO_RANK ? 0 : (uint32_t)rank;
    job.ranks = rank == NO_RANK ? 0 : kv_layout_ranks(self.layout);
    return true;
}

int main(int argc, char **argv)
{
    struct operands operands = parse_command_line(&tool, argc, argv);
    if (operands.count)
        usage_error("'%s' is not a flag; a pool's name follows --name", operands.values[0]);
    if (!self.server_options.name || strchr(self.server_options.name, ':'))
        usage_error("give the pool a --name, without a colon");
    prepare_environment();
    if (is_loopback(self.server_options.listen))
        keep_nccl_on_loopback();
    self.layout = layout_from_flags();
    plan_lora_cache();

    bool is_one_rank = is_one_of_a_job();
    if (!is_one_rank) {
        check_name_is_free();
        exit_on_failure(kv_pool_check(self.layout, &self.pool_options));
        check_lora_memory();
    }
    if (self.as_daemon)
        daemon_start();
    open_log();
    return is_one_rank ? serve_one_rank(&job) : serve_all_ranks();
}
