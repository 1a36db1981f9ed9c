#include "base/machine.h"

#include "base/numbers.h"

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CGROUP_ROOT "/sys/fs/cgroup"

unsigned kv_usable_cores(void)
{
    cpu_set_t allowed;
    long cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed)
                                                                     : sysconf(_SC_NPROCESSORS_ONLN);
    return cores > 0 ? (unsigned)cores : 1;
}

/* Finds the first line that begins with `prefix`, and leaves the rest of it in `rest`. */
static bool read_line(const char *folder, const char *name, const char *prefix, char rest[PATH_MAX])
{
    char line[2 * PATH_MAX];
    snprintf(line, sizeof line, "%s/%s", folder, name);
    FILE *file = fopen(line, "re");
    if (!file)
        return false;

    bool found = false;
    while (!found && fgets(line, PATH_MAX, file))
        found = strncmp(line, prefix, strlen(prefix)) == 0;
    fclose(file);
    if (found)
        snprintf(rest, PATH_MAX, "%.*s", (int)strcspn(line + strlen(prefix), "\n"), line + strlen(prefix));
    return found;
}

static uint64_t read_number(const char *folder, const char *name, const char *prefix, uint64_t fallback)
{
    char text[PATH_MAX];
    if (!read_line(folder, name, prefix, text))
        return fallback;
    char *end;
    uint64_t number = strtoull(text, &end, 10);
    return end == text ? fallback : number;
}

/* The page cache does not count as used, because the kernel gives it up on demand. */
static uint64_t cgroup_headroom(const char *folder)
{
    uint64_t limit = read_number(folder, "memory.max", "", UINT64_MAX);
    if (limit == UINT64_MAX)
        return limit;
    uint64_t used = read_number(folder, "memory.stat", "anon ", 0);
    used += read_number(folder, "memory.stat", "shmem ", 0);
    return limit - kv_min(used, limit);
}

uint64_t kv_available_memory(void)
{
    uint64_t available = kv_multiply(read_number("/proc", "meminfo", "MemAvailable:", UINT64_MAX), KV_KIB);

    char folder[sizeof CGROUP_ROOT + PATH_MAX] = CGROUP_ROOT;
    char *cgroup = folder + strlen(CGROUP_ROOT);
    if (!read_line("/proc/self", "cgroup", "0::", cgroup))
        return available;
    for (;;) {
        available = kv_min(available, cgroup_headroom(folder));
        char *last = strrchr(cgroup, '/');
        if (!last)
            return available;
        *last = '\0';
    }
}

void kv_leave_core(uint64_t core)
{
    cpu_set_t allowed;
    if (core >= CPU_SETSIZE || sched_getcpu() != (int)core ||
        sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    cpu_set_t others = allowed;
    CPU_CLR(core, &others);
    if (CPU_COUNT(&others) && sched_setaffinity(0, sizeof others, &others) == 0)
        sched_setaffinity(0, sizeof allowed, &allowed);
}
