/* kv-bench transfer: settles the sizes, starts the source, and runs the cases of its device. */
#include "bench/content.h"
#include "bench/measure.h"
#include "common/layout_flags.h"

#include <string.h>

static const char *const host_cases[] = {
    "shm-reshard",  "shm-reshard-vs-ucx", "shm-reorder", "shm-convert", "ucx-tcp",        "tcp",
    "small",        "small-first",        "footprint",   "layer-wise",  "layer-wise-tcp", "archive-write",
    "archive-read", "archive-read-cold",  NULL};
static const char *const gpu_cases[] = {"cuda-ipc-reshard",
                                        "cuda-ipc-reorder",
                                        "cuda-ipc-convert",
                                        "kernel",
                                        "host-to-gpu",
                                        "gpu-to-host",
                                        "nccl",
                                        "layer-wise",
                                        "small",
                                        "small-first",
                                        NULL};

static void check_settings(const struct bench_settings *settings, bool on_gpu)
{
    const char *to_device = settings->to_device;
    if (to_device && (!on_gpu || strncmp(to_device, "cuda", strlen("cuda")) != 0))
        usage_error("--to-device is '%s', but it and --device must both name GPUs", to_device);
    if (!settings->cases)
        return;

    size_t listed = count_listed(settings->cases);
    for (const char *const *name = on_gpu ? gpu_cases : host_cases; *name; name++)
        listed -= is_listed(settings->cases, *name);
    if (listed)
        usage_error("--case is '%s', but kv-bench --help lists no such cases for %s", settings->cases,
                    on_gpu ? "GPUs" : "the host");
}

static void choose_sizes(struct bench *bench)
{
    kv_descriptor *sized = NULL;
    int64_t tokens = 0;
    exit_on_failure(kv_layout_describe(bench->layout, &capacity, &sized));
    exit_on_failure(kv_descriptor_get_integer(sized, "sizes.tokens", &tokens));
    kv_descriptor_free(sized);
    bench->tokens = (uint64_t)tokens;
    bench->room = bench->tokens > SMALL_TOKENS ? bench->tokens : SMALL_TOKENS;
}

void bench_transfer(const struct bench_settings *settings)
{
    kv_layout *layout = layout_from_flags();
    struct bench bench = {.settings = settings, .layout = layout};
    choose_sizes(&bench);
    kv_layout_free(target_layout(&bench, NULL, KV_DTYPE_DEFAULT));

    /* Only the ranks can tell what "auto" is, since this process must stay able to fork. */
    if (strcmp(settings->device, "auto") != 0)
        check_settings(settings, strcmp(settings->device, "cpu") != 0);
    bench.source = ranks_start("source", copy_of_layout(layout), bench.room, settings->device);
    check_settings(settings, bench.source->on_gpu);
    (bench.source->on_gpu ? run_gpu_cases : run_host_cases)(&bench);
    kv_layout_free(layout);
}
