/* What the cases of kv-bench transfer share: two pools, timed transfers between them, and the comparison with
 * a baseline. The two take turns, so that a noisy machine affects both alike. */
#ifndef KV_BIN_BENCH_MEASURE_H
#define KV_BIN_BENCH_MEASURE_H

#include "bench/ranks.h"

#define SMALL_TOKENS 128

struct bench {
    const struct bench_settings *settings;
    uint64_t tokens;
    uint64_t room; /* tokens in each pool */
    uint64_t seed;
    bool converts;
    const char *warm_transport;
    const kv_layout *layout; /* that the flags give the source */
    const char *transport;   /* that "auto" would pick */
    struct ranks *source;
    struct ranks *target;
};

struct sample {
    double seconds;
    double copy_seconds;
    double bytes;
    uint64_t wrong;
};

struct baseline {
    const char *name;
    double bytes;
    double (*time)(const void *context);
    const void *context;
    bool copy_alone; /* stands against the copy inside the receiving rank, and not the whole transfer */
};

size_t count_listed(const char *list); /* 0 for NULL */
bool is_listed(const char *list, const char *name);
bool wanted(const struct bench *bench, const char *name);

/* The destination; a NULL order and the default dtype leave those as they are. */
kv_layout *target_layout(const struct bench *bench, const char *order, kv_dtype dtype);

/* The dtype for a case that converts; the default one if no conversion could be checked. */
kv_dtype other_dtype(const struct bench *bench);

/* Takes over the layout. */
void start_target(struct bench *bench, kv_layout *layout, const char *device);

/* In the source. Every sequence gets new content, so that stale pages can never pass for a transfer. */
struct order write_sequence(struct bench *bench, enum order_kind kind, uint64_t tokens);

struct sample measure(struct bench *bench, uint64_t tokens, const char *transport);

/* These print their lines. `first` is the first transfer between the two pools, of SMALL_TOKENS. */
void compare(struct bench *bench, const char *name, const char *transport, struct baseline baseline);
void compare_layer_wise(struct bench *bench, const char *name, const char *transport);
void compare_small(struct bench *bench, struct sample first);

json_t *line_for(const char *name, struct sample sample, double ratio, const char *baseline);
json_t *with_figure(json_t *line, const char *key, double figure);

/* archives.c, for host pools. */
struct buffers;
void compare_archives(struct bench *bench, const struct buffers *buffers);

/* host_cases.c and gpu_cases.c. Each finds the source started, and stops it. */
void run_host_cases(struct bench *bench);
void run_gpu_cases(struct bench *bench);

#endif
