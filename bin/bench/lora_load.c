/* The cases that bring an adapter into a tier. Two adapters take turns in a cache that holds one, so that
 * stale pages can never pass for a load. */
#include "bench/baseline.h"
#include "bench/gpu.h"
#include "bench/lora.h"
#include "bench/lora_folder.h"
#include "common/process.h"

#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TURNS_IN_A_ROUND 5
#define TRIALS 3
#define PAGE 4096

struct file_read {
    int fd;
    char *buffer;
    size_t bytes;
    unsigned threads;
};

static void read_part(const void *context, unsigned thread)
{
    const struct file_read *read = context;
    size_t each = read->bytes / read->threads / PAGE * PAGE;
    size_t end = thread + 1 < read->threads ? (thread + 1) * each : read->bytes;
    for (size_t at = thread * each; at < end;) {
        ssize_t count = pread(read->fd, read->buffer + at, end - at, (off_t)at);
        if (count <= 0)
            fail_system("cannot read the adapter's file");
        at += (size_t)count;
    }
}

static void check_baseline(const void *found, const void *wanted, size_t bytes)
{
    if (memcmp(found, wanted, bytes) != 0) {
        complain("the baseline delivered wrong bytes");
        exit(EXIT_CANNOT);
    }
}

static double time_read(const struct peft_folder *folder, char *buffer, unsigned threads)
{
    struct file_read read = {open(folder->weights_path, O_RDONLY | O_CLOEXEC), buffer, folder->bytes,
                             threads};
    if (read.fd < 0)
        fail_system(folder->weights_path);
    double seconds = time_on_threads(read_part, &read, threads);
    close(read.fd);
    check_baseline(buffer, folder->weights, folder->bytes);
    return seconds;
}

/* Tries all cores, half of them, and so on. */
static unsigned best_threads(const struct peft_folder *folders, char *buffer)
{
    unsigned best = 1;
    double shortest = INFINITY;
    for (unsigned threads = usable_cores(); threads > 0; threads /= 2)
        for (int trial = 0; trial < TRIALS; trial++) {
            double seconds = time_read(&folders[trial % 2], buffer, threads);
            best = seconds < shortest ? threads : best;
            shortest = fmin(shortest, seconds);
        }
    return best;
}

/* Brings a cached adapter to the device, counts its wrong values, and leaves it idle. Returns the seconds
 * until it was there. */
static double use(const struct rig *rig, uint32_t adapter, uint64_t *wrong)
{
    struct task_id task = task_of(adapter);
    const kv_lora_table *table = NULL;
    exit_on_failure(kv_lora_add_request(rig->cache, 0, task.text, NULL));
    double began = now_seconds();
    exit_on_failure(kv_lora_ensure(rig->batch, &(kv_lora_entry){0, 1}, 1, 0, &table, rig->stream));
    rig_finish(rig);
    double seconds = now_seconds() - began;
    *wrong += adapter_check(rig, adapter, table);
    exit_on_failure(kv_lora_mark(rig->cache, 0, task.text, KV_REQUEST_DONE, rig->stream));
    return seconds;
}

static double time_load(const struct rig *rig, uint32_t adapter, const struct peft_folder *folder,
                        bool leaves_it, uint64_t *wrong)
{
    kv_lora_source source = {sizeof source, .path = folder->path};
    double began = now_seconds();
    exit_on_failure(kv_lora_load(rig->cache, task_of(adapter).text, &source));
    double seconds = now_seconds() - began;
    use(rig, adapter, wrong);
    if (!leaves_it)
        exit_on_failure(kv_lora_evict(rig->cache, task_of(adapter).text));
    return seconds;
}

static void run_loads(const struct bench_settings *settings, const char *name, kv_dtype dtype, bool evicts)
{
    struct rig *rig = rig_create(settings, UINT32_MAX, LORA_RANK);
    struct peft_folder folders[2];
    for (uint32_t adapter = 0; adapter < 2; adapter++)
        peft_folder_write(rig, adapter, dtype, settings->folder, &folders[adapter]);
    rig_open_cache(rig, adapter_pages(rig, 0), 0, 1);
    char *buffer = area_create(folders->bytes);
    unsigned threads = best_threads(folders, buffer);

    struct turns turns = turns_create(settings, TURNS_IN_A_ROUND);
    double first = time_load(rig, 1, &folders[1], evicts, &turns.wrong);
    for (size_t turn = 0; turn < turns.count; turn++) {
        turns.theirs[turn] = time_read(&folders[(turn + 1) % 2], buffer, threads);
        turns.ours[turn] = time_load(rig, turn % 2, &folders[turn % 2], evicts, &turns.wrong);
    }
    json_t *line = turns_line(turns, name, (double)folders->bytes, "reading the file from the page cache");
    report_line(with_figure(with_figure(line, "baseline_threads", threads), "first_us", first * 1e6));

    area_free(buffer, folders->bytes);
    peft_folder_free(&folders[0]);
    peft_folder_free(&folders[1]);
    rig_destroy(rig);
}

void bench_lora_load(const struct bench_settings *settings, const char *name)
{
    run_loads(settings, name, KV_BF16, false);
}

void bench_lora_load_f32(const struct bench_settings *settings, const char *name)
{
    run_loads(settings, name, KV_F32, false);
}

void bench_lora_load_evicting(const struct bench_settings *settings, const char *name)
{
    run_loads(settings, name, KV_BF16, true);
}

static double time_pinned_upload(char *device, char *pinned, size_t bytes, int pattern)
{
    memset(pinned, pattern, bytes);
    double began = now_seconds();
    gpu_upload(device, pinned, bytes);
    double seconds = now_seconds() - began;

    char *arrived = allocate(bytes, 1);
    gpu_download(arrived, device, bytes);
    check_baseline(arrived, pinned, bytes);
    free(arrived);
    return seconds;
}

void bench_lora_upload(const struct bench_settings *settings, const char *name)
{
    struct rig *rig = rig_create(settings, UINT32_MAX, LORA_RANK);
    uint64_t pages = adapter_pages(rig, 0);
    rig_open_cache(rig, 2 * pages, pages, 1);
    rig_load(rig, 0);
    rig_load(rig, 1);
    size_t bytes = adapter_bytes(rig, 0);
    char *device = gpu_allocate(bytes);
    char *pinned = gpu_allocate_pinned(bytes);

    struct turns turns = turns_create(settings, TURNS_IN_A_ROUND);
    use(rig, 1, &turns.wrong);
    for (size_t turn = 0; turn < turns.count; turn++) {
        turns.theirs[turn] = time_pinned_upload(device, pinned, bytes, (int)(turn % 255) + 1);
        turns.ours[turn] = use(rig, turn % 2, &turns.wrong);
    }
    report_line(turns_line(turns, name, (double)bytes, "pinned cuMemcpyHtoD"));
    gpu_free_pinned(pinned);
    gpu_free(device);
    rig_destroy(rig);
}
