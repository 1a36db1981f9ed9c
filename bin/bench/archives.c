/* Writing an archive and reading it into another layout, beside a plain write and read of as many bytes. */
#include "bench/baseline.h"
#include "bench/measure.h"
#include "common/process.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define PLAIN_STEP (8 * MIB)

/* Unless the cases are named, so that a slow disk does not hold up the others. */
#define MOST_DEFAULT_BYTES (256 * MIB)

enum step { WRITE, READ, READ_COLD, STEPS };

static const char *const case_names[] = {"archive-write", "archive-read", "archive-read-cold"};
static const char *const baseline_names[] = {"write and fsync", "read from the page cache",
                                             "read from the disk"};

struct trial {
    struct bench *bench;
    const struct buffers *buffers;
    uint64_t tokens;
    size_t bytes;
    char archive[PATH_MAX];
    char plain[PATH_MAX];
};

/* Of each step, with an entry for each round. */
struct results {
    double *ours;
    double *theirs;
    uint64_t wrong;
    double extra_bytes;
};

static int open_or_fail(const char *path, int flags)
{
    int fd = open(path, flags | O_CLOEXEC, 0600);
    if (fd < 0)
        fail_system(path);
    return fd;
}

static size_t step_at(const struct trial *trial, size_t at)
{
    return trial->bytes - at < PLAIN_STEP ? trial->bytes - at : PLAIN_STEP;
}

/* It keeps the disk busy from the start, as the archive's writer does. */
static double time_plain_write(const struct trial *trial)
{
    buffers_change(trial->buffers, trial->bytes);
    double began = now_seconds();
    int fd = open_or_fail(trial->plain, O_WRONLY | O_CREAT | O_EXCL);
    for (size_t at = 0; at < trial->bytes; at += PLAIN_STEP) {
        if (write(fd, trial->buffers->source + at, step_at(trial, at)) != (ssize_t)step_at(trial, at))
            fail_system(trial->plain);
        sync_file_range(fd, (off_t)at, PLAIN_STEP, SYNC_FILE_RANGE_WRITE);
    }
    if (fsync(fd) != 0)
        fail_system(trial->plain);
    close(fd);
    return now_seconds() - began;
}

static double time_plain_read(const struct trial *trial)
{
    memset(trial->buffers->target, 0, trial->bytes);
    double began = now_seconds();
    int fd = open_or_fail(trial->plain, O_RDONLY);
    posix_fadvise(fd, 0, 0, POSIX_FADV_SEQUENTIAL);
    for (size_t at = 0; at < trial->bytes; at += PLAIN_STEP)
        if (read(fd, trial->buffers->target + at, step_at(trial, at)) != (ssize_t)step_at(trial, at))
            fail_system(trial->plain);
    close(fd);
    double seconds = now_seconds() - began;
    buffers_check(trial->buffers, trial->bytes, "read");
    return seconds;
}

static void drop_from_page_cache(const char *path)
{
    int fd = open_or_fail(path, O_RDONLY);
    posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    close(fd);
}

static double peak_resident_bytes(void)
{
    FILE *status = fopen("/proc/self/status", "re");
    char line[256];
    double kib = 0;
    while (status && fgets(line, sizeof line, status))
        if (strncmp(line, "VmHWM:", strlen("VmHWM:")) == 0)
            kib = strtod(line + strlen("VmHWM:"), NULL);
    if (status)
        fclose(status);
    return kib * 1024;
}

/* Returns the peak, which is then what is resident now. */
static double reset_peak(void)
{
    int fd = open_or_fail("/proc/self/clear_refs", O_WRONLY);
    if (write(fd, "5", 1) != 1)
        fail_system("cannot reset the peak of resident memory");
    close(fd);
    return peak_resident_bytes();
}

static double time_archive(const struct trial *trial, enum step step, const char *id, struct results *results)
{
    kv_import_options lossy = {.size = sizeof lossy, .flags = KV_ALLOW_LOSSY};
    double resident = reset_peak();
    double began = now_seconds();
    exit_on_failure(step == WRITE
                        ? kv_client_export(trial->bench->source->client, id, trial->archive, NULL, NULL)
                        : kv_client_import(trial->bench->target->client, trial->archive, &lossy, NULL));
    double seconds = now_seconds() - began;
    double extra = peak_resident_bytes() - resident;
    results->extra_bytes = extra > results->extra_bytes ? extra : results->extra_bytes;
    return seconds;
}

static uint64_t read_and_check(const struct trial *trial, enum step step, struct order order, uint32_t round,
                               struct results *results)
{
    const char *id = order.id;
    if (step == READ_COLD) {
        drop_from_page_cache(trial->plain);
        drop_from_page_cache(trial->archive);
    }
    results->theirs[round] = time_plain_read(trial);
    results->ours[round] = time_archive(trial, step, id, results);
    order.kind = ORDER_CHECK;
    uint64_t wrong = ranks_order(trial->bench->target, &order).sum;
    exit_on_failure(kv_client_remove(trial->bench->target->client, &id, 1));
    return wrong;
}

/* What was written is checked by reading it. The second read would find the first one's values in its pages,
 * so other values take their place. */
static void run_round(const struct trial *trial, uint32_t round, struct results results[STEPS])
{
    struct order order = write_sequence(trial->bench, ORDER_WRITE, trial->tokens);
    const char *id = order.id;
    results[WRITE].theirs[round] = time_plain_write(trial);
    results[WRITE].ours[round] = time_archive(trial, WRITE, id, &results[WRITE]);
    exit_on_failure(kv_client_remove(trial->bench->source->client, &id, 1));
    results[WRITE].wrong = results[READ].wrong += read_and_check(trial, READ, order, round, &results[READ]);
    if (wanted(trial->bench, case_names[READ_COLD])) {
        exit_on_failure(
            kv_client_fill(trial->bench->target->client, id, trial->bench->tokens, round, NULL, NULL));
        exit_on_failure(kv_client_remove(trial->bench->target->client, &id, 1));
        results[READ_COLD].wrong += read_and_check(trial, READ_COLD, order, round, &results[READ_COLD]);
    }
    unlink(trial->archive);
    unlink(trial->plain);
}

static void report_step(const struct trial *trial, enum step step, struct results *results)
{
    uint32_t rounds = trial->bench->settings->rounds;
    struct sample sample = {quantile(results->ours, rounds, 0.5), .bytes = (double)trial->bytes,
                            results->wrong};
    double baseline_seconds = quantile(results->theirs, rounds, 0.5);
    json_t *line =
        line_for(case_names[step], sample, baseline_seconds / sample.seconds, baseline_names[step]);
    with_figure(line, "baseline_gb_per_s", sample.bytes / baseline_seconds / 1e9);
    report_line(with_figure(line, "extra_mib", results->extra_bytes / MIB));
}

static void choose_size(struct trial *trial)
{
    const struct bench *bench = trial->bench;
    uint64_t token_bytes = kv_layout_bytes_per_token(bench->layout);
    trial->tokens = bench->tokens;
    if (!bench->settings->cases && token_bytes && trial->tokens * token_bytes > MOST_DEFAULT_BYTES)
        trial->tokens = (MOST_DEFAULT_BYTES + token_bytes - 1) / token_bytes;
}

/* A first archive loads libarchive, and tells how many bytes the sequence has within its windows. */
static void warm_up(struct trial *trial)
{
    kv_client *client = trial->bench->source->client;
    struct order order = write_sequence(trial->bench, ORDER_WRITE, trial->tokens);
    kv_export_options moving = {.size = sizeof moving, .flags = KV_MOVE};
    kv_descriptor *result = NULL;
    int64_t bytes = 0;
    exit_on_failure(kv_client_export(client, order.id, "/dev/null", &moving, &result));
    exit_on_failure(kv_descriptor_get_integer(result, "transfer.bytes", &bytes));
    kv_descriptor_free(result);
    trial->bytes = (size_t)bytes < trial->buffers->bytes ? (size_t)bytes : trial->buffers->bytes;
}

void compare_archives(struct bench *bench, const struct buffers *buffers)
{
    if (!wanted(bench, case_names[WRITE]) && !wanted(bench, case_names[READ]) &&
        !wanted(bench, case_names[READ_COLD]))
        return;
    const struct bench_settings *settings = bench->settings;
    const char *folder = settings->files ? settings->files : settings->folder;
    struct trial trial = {.bench = bench, buffers};
    struct results results[STEPS];
    snprintf(trial.archive, sizeof trial.archive, "%s/kv-bench-%d.tar", folder, (int)getpid());
    snprintf(trial.plain, sizeof trial.plain, "%s/kv-bench-%d.plain", folder, (int)getpid());
    choose_size(&trial);
    warm_up(&trial);

    for (enum step step = 0; step < STEPS; step++)
        results[step] = (struct results){.ours = allocate(settings->rounds, sizeof(double)),
                                         allocate(settings->rounds, sizeof(double))};
    for (uint32_t round = 0; round < settings->rounds; round++)
        run_round(&trial, round, results);
    for (enum step step = 0; step < STEPS; step++) {
        if (wanted(bench, case_names[step]))
            report_step(&trial, step, &results[step]);
        free(results[step].ours);
        free(results[step].theirs);
    }
}
