/* One copy on one host: the receiver maps the sender's pool once, read-only, and copies straight out of it.
 * That is shm from a host pool, which a GPU pins and reads over its bus, and cuda-ipc from a GPU. */
#ifndef KV_TRANSPORT_MAPPED_H
#define KV_TRANSPORT_MAPPED_H

#include "pool/pool.h"
#include "transport/transport.h"

/* KV_UNSUPPORTED, before anything is written, if the device cannot reach the sender's memory. */
kv_status kv_mapped_pull(struct kv_pull *pull);

/* Unmaps all pools, or only those that have gone. A mapping would keep a dead pool's memory allocated. */
void kv_mapped_forget(struct kv_peers *peers, bool all);

#endif
