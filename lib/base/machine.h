/* What this process may use of its host. */
#ifndef KV_BASE_MACHINE_H
#define KV_BASE_MACHINE_H

#include <stdint.h>

unsigned kv_usable_cores(void);

/* If the calling thread runs on that core and may use another, moves it there. Its affinity stays as it was.
 */
void kv_leave_core(uint64_t core);

/* Bytes that can be allocated without swapping or passing a cgroup's limit; UINT64_MAX if unknown. */
uint64_t kv_available_memory(void);

#endif
