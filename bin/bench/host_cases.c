/* Transfers between host pools, beside memcpy and raw UCX. */
#include "bench/baseline.h"
#include "bench/measure.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define PRIVATE_MEMORY_LIMIT (32.0 * (1 << 20))
#define IDLE_MICROSECONDS 500000

static struct buffers buffers;

static double time_memcpy_on_all_cores(const void *unused)
{
    (void)unused;
    return time_memcpy(&buffers, usable_cores());
}

static void compare_with_memcpy(struct bench *bench, const char *name)
{
    char baseline[48];
    snprintf(baseline, sizeof baseline, "memcpy on %u threads", usable_cores());
    if (wanted(bench, name))
        compare(bench, name, "shm",
                (struct baseline){baseline, (double)buffers.bytes, .time = time_memcpy_on_all_cores});
}

#ifdef HAVE_UCX
static double time_raw_ucx_for(const void *context)
{
    return time_raw_ucx(context);
}

static void compare_with_ucx(struct bench *bench, const char *name, const char *transport)
{
    if (!wanted(bench, name))
        return;
    struct raw_ucx *ucx = raw_ucx_start(&buffers, strcmp(transport, "shm") != 0, usable_cores());
    compare(
        bench, name, transport,
        (struct baseline){raw_ucx_describe(ucx), (double)buffers.bytes, time_raw_ucx_for, .context = ucx});
    raw_ucx_stop(ucx);
}
#else
static void compare_with_ucx(struct bench *bench, const char *name, const char *transport)
{
    (void)transport;
    if (wanted(bench, name))
        complain("skipping %s: this build has no UCX", name);
}
#endif

static struct answers ask_both(const struct bench *bench, enum order_kind kind)
{
    struct answers source = ranks_order(bench->source, &(struct order){.kind = kind});
    struct answers target = ranks_order(bench->target, &(struct order){.kind = kind});
    return (struct answers){source.sum + target.sum,
                            source.largest > target.largest ? source.largest : target.largest};
}

static void bench_footprint(const struct bench *bench)
{
    double bytes = (double)ask_both(bench, ORDER_PRIVATE_BYTES).largest;
    double before = (double)ask_both(bench, ORDER_CPU_TIME).sum;
    usleep(IDLE_MICROSECONDS);
    double busy_us = ((double)ask_both(bench, ORDER_CPU_TIME).sum - before) / 1e3;

    json_t *line = json_pack("{sisssfss}", "kv", 1, "case", "footprint", "ratio",
                             bytes / PRIVATE_MEMORY_LIMIT, "baseline", "32 MiB of private memory in a rank");
    with_figure(line, "private_mib", bytes / (1 << 20));
    report_line(with_figure(line, "idle_cpu_percent", busy_us > 0 ? 100 * busy_us / IDLE_MICROSECONDS : 0));
}

static void run_main_target(struct bench *bench)
{
    start_target(bench, target_layout(bench, NULL, KV_DTYPE_DEFAULT), "cpu");
    struct sample first = measure(bench, SMALL_TOKENS, "shm");
    compare_with_memcpy(bench, "shm-reshard");
    compare_with_ucx(bench, "shm-reshard-vs-ucx", "shm");
    compare_small(bench, first);
    compare_layer_wise(bench, "layer-wise", "shm");
    compare_with_ucx(bench, "ucx-tcp", "ucx");
    compare_with_ucx(bench, "tcp", "tcp");
#ifdef HAVE_UCX
    if (bench->settings->cases)
        compare_layer_wise(bench, "layer-wise-tcp", "ucx");
#endif
    if (wanted(bench, "footprint"))
        bench_footprint(bench);
    compare_archives(bench, &buffers);
    ranks_stop(bench->target);
}

static void run_other_target(struct bench *bench, const char *name, const char *order, kv_dtype dtype)
{
    if (!wanted(bench, name))
        return;
    start_target(bench, target_layout(bench, order, dtype), "cpu");
    compare_with_memcpy(bench, name);
    ranks_stop(bench->target);
}

void run_host_cases(struct bench *bench)
{
    bench->transport = "shm";
    buffers = buffers_create(bench->tokens * kv_layout_bytes_per_token(bench->layout));
    run_main_target(bench);
    run_other_target(bench, "shm-reorder", "vllm", KV_DTYPE_DEFAULT);
    if (other_dtype(bench))
        run_other_target(bench, "shm-convert", NULL, other_dtype(bench));
    ranks_stop(bench->source);
}
