/* What the benchmarks share: a clock, statistics, worker processes and result lines. */
#ifndef KV_BIN_BENCH_H
#define KV_BIN_BENCH_H

#include "common/cli.h"

#include <jansson.h>
#include <sys/types.h>

double now_seconds(void);
unsigned usable_cores(void);

/* Sorts `values`. A fraction of 0.5 gives the median. */
double quantile(double *values, size_t count, double fraction);

/* A child process that takes commands. */
struct worker {
    pid_t pid;
    int fd;
};

/* Like fork(): the pid is 0 in the child. */
struct worker worker_start(void);

/* Exits if the other end has gone. */
void worker_tell(struct worker worker, const void *message, size_t bytes);
void worker_hear(struct worker worker, void *message, size_t bytes);

void worker_finish(struct worker worker);

/* Names the GPU in all later results. Those of a stand-in lose their times, which say nothing of a GPU. */
void report_gpu(const char *name);
bool is_gpu_reported(void);
bool is_stand_in(void);

/* Prints a result, and frees it. Wrong data, a leak or a failure makes the exit code 1. */
void report_line(json_t *line);
void note_failure(void);
int bench_exit_code(void);

struct bench_settings {
    const char *cases;   /* a comma-separated list; NULL for all */
    const char *to_file; /* the destination's descriptor; NULL for the standard ones */
    const char *device;
    const char *to_device; /* NULL for the same */
    const char *peer;
    const char *files; /* the folder for archives; NULL for the one below */
    uint32_t rounds;

    uint64_t transfers; /* these three are for the soak */
    uint32_t concurrency;
    uint64_t seed; /* also for the churn of adapters */

    uint32_t adapters;
    const char *folder; /* that is removed at the end */
};

struct replay_settings {
    kv_numbers blocks;
    const char *policy; /* NULL for the default */
    const char *plot;
    uint32_t block_tokens;
};

/* Returns an exit code. */
int bench_replay(const struct replay_settings *settings, const char *path);

void bench_attention(const struct bench_settings *settings);
void bench_lora(const struct bench_settings *settings);
void bench_transfer(const struct bench_settings *settings);
void bench_peer(const struct bench_settings *settings);
void bench_pool(const struct bench_settings *settings);
void bench_soak(const struct bench_settings *settings);
void bench_tier(const struct bench_settings *settings);

#endif
