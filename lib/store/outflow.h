/* Bytes on their way to a file that appears only when it is complete, or into a pipe, a socket or a device.
 */
#ifndef KV_STORE_OUTFLOW_H
#define KV_STORE_OUTFLOW_H

#include "base/deadline.h"

#include <stddef.h>

struct kv_outflow;

/* "-" is standard output. *outflow is to be closed even after a failure. */
kv_status kv_outflow_open(const char *path, struct kv_deadline deadline, struct kv_outflow **outflow);
void kv_outflow_close(struct kv_outflow *outflow);

/* A reader that stalls or goes away makes this fail, and raises no signal. */
kv_status kv_outflow_write(struct kv_outflow *outflow, const void *bytes, size_t count);
uint64_t kv_outflow_bytes(const struct kv_outflow *outflow);

/* Waits until a pipe's reader has taken all that was written. Does nothing for anything else. */
kv_status kv_outflow_await_reader(struct kv_outflow *outflow);

/* Syncs what can be synced, and gives a file its name. */
kv_status kv_outflow_finish(struct kv_outflow *outflow);

/* Writes a file's first `size` bytes to standard output. */
kv_status kv_copy_to_output(int file, uint64_t size, struct kv_deadline deadline);

#endif
