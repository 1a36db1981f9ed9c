/* What transfers are measured against. Each baseline moves cold, contiguous bytes on huge pages, and is
 * checked. */
#ifndef KV_BIN_BENCH_BASELINE_H
#define KV_BIN_BENCH_BASELINE_H

#include "bench/bench.h"

/* The same kind of memory as a pool's, with every page there. */
void *area_create(size_t bytes);
void area_free(void *area, size_t bytes);

/* Shared with the processes that are forked afterwards. */
struct buffers {
    char *source;
    char *target;
    size_t bytes;
};

struct buffers buffers_create(size_t bytes);

/* Makes the source differ from the target again, in every page of the first `bytes`. */
void buffers_change(const struct buffers *buffers, size_t bytes);

/* Exits unless the first `bytes` have arrived. */
void buffers_check(const struct buffers *buffers, size_t bytes, const char *baseline);

typedef void part_of_work(const void *context, unsigned thread);
double time_on_threads(part_of_work *work, const void *context, unsigned threads);

double time_memcpy(const struct buffers *buffers, unsigned threads);

/* Tagged sends between pairs of processes. */
struct raw_ucx;

/* Tries message sizes, numbers of pairs and TCP settings, and keeps the fastest. Only with HAVE_UCX. */
struct raw_ucx *raw_ucx_start(const struct buffers *buffers, bool tcp, unsigned cores);
const char *raw_ucx_describe(const struct raw_ucx *ucx);
double time_raw_ucx(const struct raw_ucx *ucx);
void raw_ucx_stop(struct raw_ucx *ucx);

#endif
