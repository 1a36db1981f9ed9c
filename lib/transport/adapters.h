/* Which of a host's RDMA adapters a rank should use. */
#ifndef KV_TRANSPORT_ADAPTERS_H
#define KV_TRANSPORT_ADAPTERS_H

#include <stdbool.h>
#include <stddef.h>

/* Appends ",ADAPTER:PORT" for every port of the adapters that are nearest to a GPU, or of all adapters if
 * `bus_id` is "" or unknown. `sysfs` is where that file system is mounted. */
void kv_append_rdma_ports(char *list, size_t size, const char *sysfs, const char *bus_id);

/* Whether UCX would have more than the TCP of a listener's interface: an adapter, or the operator's own list.
 */
bool kv_ucx_has_more_than(const char *interface);

#endif
