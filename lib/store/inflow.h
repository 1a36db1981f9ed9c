/* The bytes of a file or a pipe, in blocks, and decompressed if they come compressed. */
#ifndef KV_STORE_INFLOW_H
#define KV_STORE_INFLOW_H

#include "base/deadline.h"

#include <stddef.h>

#define KV_SNIFFED_BYTES 512

struct kv_inflow;

struct kv_block {
    const char *bytes;
    size_t count; /* 0 at the end */
};

/* Borrows `fd`. Beyond `allowance` bytes, data that grows more than a hundredfold is taken for a bomb. */
kv_status kv_inflow_open(int fd, uint64_t allowance, struct kv_deadline deadline, struct kv_inflow **inflow);
void kv_inflow_close(struct kv_inflow *inflow);

/* The first KV_SNIFFED_BYTES as they came, with zeros past the end, and how many there are. */
struct kv_block kv_inflow_start(const struct kv_inflow *inflow);
bool kv_inflow_is_compressed(const struct kv_inflow *inflow);

/* Such as "zstd", or "". */
const char *kv_inflow_compression(const struct kv_inflow *inflow);

/* Adds to the allowance, for data that has been declared and found plausible. */
void kv_inflow_allow(struct kv_inflow *inflow, uint64_t bytes);

/* How many bytes have been read, before decompression. */
uint64_t kv_inflow_position(const struct kv_inflow *inflow);

/* The block is good until the next call. A checksum fails only at the end, so read that far. */
kv_status kv_inflow_next(struct kv_inflow *inflow, struct kv_block *block);

/* The same, but where it saves a copy, the block has at most `most` bytes and lies at `place`. */
kv_status kv_inflow_next_at(struct kv_inflow *inflow, char *place, size_t most, struct kv_block *block);

/* Appends to a file of *size bytes, until the input ends or the file has more than `most`. */
kv_status kv_inflow_spool(struct kv_inflow *inflow, int fd, uint64_t most, uint64_t *size);

/* Of a file as it lies on disk; 0 for a pipe. */
uint64_t kv_inflow_size(const struct kv_inflow *inflow);

/* As lseek, in a file that is not compressed. */
bool kv_inflow_can_seek(const struct kv_inflow *inflow);
int64_t kv_inflow_seek(struct kv_inflow *inflow, int64_t offset, int whence);

#endif
