#include "transport/adapters.h"

#include "base/text.h"

#include <ctype.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A device's real path in sysfs lists the PCI bridges above it. */
struct place {
    char path[PATH_MAX];
    char numa_node[16];
};

static void locate(struct place *place, const char *link)
{
    char name[PATH_MAX + sizeof "/numa_node"];
    if (!realpath(link, place->path))
        *place->path = '\0';
    snprintf(name, sizeof name, "%s/numa_node", place->path);
    FILE *file = fopen(name, "re");
    if (!file || !fgets(place->numa_node, sizeof place->numa_node, file))
        *place->numa_node = '\0';
    if (file)
        fclose(file);
}

/* Shared bridges count most; among devices that share none, the same processor is nearer. */
static int nearness(const struct place *gpu, const char *port)
{
    char link[PATH_MAX];
    struct place adapter;
    if (!*gpu->path)
        return 0;
    snprintf(link, sizeof link, "%s/../../device", port);
    locate(&adapter, link);

    int shared = 0;
    for (size_t i = 0; gpu->path[i] && gpu->path[i] == adapter.path[i]; i++)
        shared += gpu->path[i] == '/';
    return 2 * shared + (strcmp(gpu->numa_node, adapter.numa_node) == 0);
}

/* CUDA writes a bus id in capitals, and sysfs does not. */
static void locate_gpu(struct place *gpu, const char *sysfs, const char *bus_id)
{
    char link[PATH_MAX];
    snprintf(link, sizeof link, "%s/bus/pci/devices/%s", sysfs, *bus_id ? bus_id : "none");
    for (char *c = strrchr(link, '/'); *c; c++)
        *c = (char)tolower((unsigned char)*c);
    locate(gpu, link);
}

void kv_append_rdma_ports(char *list, size_t size, const char *sysfs, const char *bus_id)
{
    struct place gpu;
    char pattern[PATH_MAX];
    glob_t ports = {0};
    locate_gpu(&gpu, sysfs, bus_id);
    snprintf(pattern, sizeof pattern, "%s/class/infiniband/*/ports/*", sysfs);
    glob(pattern, 0, NULL, &ports);

    int nearest = 0;
    for (size_t i = 0; i < ports.gl_pathc; i++) {
        int found = nearness(&gpu, ports.gl_pathv[i]);
        nearest = found > nearest ? found : nearest;
    }
    for (size_t i = 0; i < ports.gl_pathc; i++) {
        const char *adapter = ports.gl_pathv[i] + strlen(pattern) - strlen("*/ports/*");
        if (nearness(&gpu, ports.gl_pathv[i]) == nearest)
            kv_append(list, size, ",%.*s:%s", (int)strcspn(adapter, "/"), adapter, strrchr(adapter, '/') + 1);
    }
    globfree(&ports);
}

bool kv_ucx_has_more_than(const char *interface)
{
    char ports[8] = "";
    kv_append_rdma_ports(ports, sizeof ports, "/sys", "");
    const char *listed = getenv("UCX_NET_DEVICES");
    return strcmp(interface, "lo") != 0 && (listed ? strcmp(listed, interface) != 0 : *ports);
}
