/* The parts of kv-bench replay. */
#ifndef KV_BIN_BENCH_REPLAY_H
#define KV_BIN_BENCH_REPLAY_H

#include "bench/replay_trace.h"

#include <stdbool.h>

/* Hit rates are shares of all input tokens. */
struct replay_point {
    uint32_t blocks;
    double bytes; /* the size that was chosen, of which less than a block is left over */
    double hit_rate;
    double lru_hit_rate;
    double optimal_hit_rate;
    double blocks_per_second;
    uint64_t wrong;
};

struct replay_sweep {
    const struct trace *trace;
    const char *policy;
    const char *model;  /* its name, if it has one */
    double block_bytes; /* over all ranks; 0 without a model */
    double unlimited_hit_rate;
    size_t count;
    struct replay_point *points; /* from the smallest cache to the largest */
};

struct replay_outcome {
    uint64_t hits;
    uint64_t blocks;
    uint64_t wrong;
    double seconds;
};

/* Through a real pool of this many blocks. */
struct replay_outcome replay_in_pool(const struct trace *trace, uint32_t cache_blocks, const char *policy);

/* The most blocks that any policy could find cached, if it knew the future. */
uint64_t optimal_hits(const struct trace *trace, uint32_t cache_blocks);

/* As SVG, to a file or to "-". Returns an exit code. */
int plot_sweep(const struct replay_sweep *sweep, const char *path);

#endif
