#include "bench/baseline.h"

#include "common/process.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define PAGE 4096
#define HUGE_PAGE ((size_t)2 << 20)

struct part {
    pthread_t thread;
    pthread_barrier_t *start;
    part_of_work *work;
    const void *context;
    unsigned index;
};

/* The same kind of memory as a pool's, so that the baseline gets huge pages whenever a pool does. */
static char *map_shared(size_t bytes)
{
    size_t whole = (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
    char *area = mmap(NULL, whole + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (area != MAP_FAILED)
        area = mmap(area + -(uintptr_t)area % HUGE_PAGE, whole, PROT_READ | PROT_WRITE,
                    MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    if (area == MAP_FAILED)
        fail_system("cannot allocate the baseline's buffers");

    madvise(area, whole, MADV_HUGEPAGE);
    for (size_t at = 0; at < whole; at += HUGE_PAGE)
        area[at] = 0;
    madvise(area, whole, MADV_COLLAPSE);
    return area;
}

void *area_create(size_t bytes)
{
    return memset(map_shared(bytes), 1, bytes);
}

void area_free(void *area, size_t bytes)
{
    munmap(area, (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE);
}

struct buffers buffers_create(size_t bytes)
{
    struct buffers buffers = {map_shared(bytes), map_shared(bytes), bytes};
    memset(buffers.source, 1, bytes);
    memset(buffers.target, 0, bytes);
    return buffers;
}

void buffers_change(const struct buffers *buffers, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += PAGE)
        buffers->source[at] = (char)(buffers->target[at] + 1 + at / PAGE % 251);
}

void buffers_check(const struct buffers *buffers, size_t bytes, const char *baseline)
{
    if (memcmp(buffers->source, buffers->target, bytes) != 0) {
        complain("the baseline %s delivered wrong bytes", baseline);
        exit(EXIT_CANNOT);
    }
}

static void *do_part(void *argument)
{
    const struct part *part = argument;
    pthread_barrier_wait(part->start);
    part->work(part->context, part->index);
    return NULL;
}

double time_on_threads(part_of_work *work, const void *context, unsigned threads)
{
    struct part *parts = allocate(threads, sizeof *parts);
    pthread_barrier_t start;
    pthread_barrier_init(&start, NULL, threads);
    for (unsigned i = 0; i < threads; i++) {
        parts[i] = (struct part){.start = &start, work, context, i};
        if (i && (errno = pthread_create(&parts[i].thread, NULL, do_part, &parts[i])))
            fail_system("cannot start a thread");
    }

    double began = now_seconds();
    do_part(&parts[0]);
    for (unsigned i = 1; i < threads; i++)
        pthread_join(parts[i].thread, NULL);
    double seconds = now_seconds() - began;

    pthread_barrier_destroy(&start);
    free(parts);
    return seconds;
}

struct copy {
    const struct buffers *buffers;
    unsigned threads;
};

static void copy_part(const void *context, unsigned index)
{
    const struct copy *copy = context;
    size_t each = copy->buffers->bytes / copy->threads / PAGE * PAGE;
    size_t first = index * each;
    memcpy(copy->buffers->target + first, copy->buffers->source + first,
           index + 1 < copy->threads ? each : copy->buffers->bytes - first);
}

double time_memcpy(const struct buffers *buffers, unsigned threads)
{
    buffers_change(buffers, buffers->bytes);
    double seconds = time_on_threads(copy_part, &(struct copy){buffers, threads}, threads);
    buffers_check(buffers, buffers->bytes, "memcpy");
    return seconds;
}
