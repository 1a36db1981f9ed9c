/* Writes a tar archive, compressed as its name says. The same members always give the same bytes. */
#ifndef KV_STORE_PACK_H
#define KV_STORE_PACK_H

#include "store/outflow.h"

struct kv_packing;

/* "-" is standard output. *packing is to be closed even after a failure. */
kv_status kv_pack_open(const char *path, struct kv_deadline deadline, struct kv_packing **packing);

/* An archive that has not been finished leaves no file, and in a pipe no end marker. */
void kv_pack_close(struct kv_packing *packing);

kv_status kv_pack_add(struct kv_packing *packing, const char *name, const void *bytes, size_t count);

/* With `awaits_reader`, a pipe's reader gets the end marker only once it has taken all else, and must take
 * that too. So one that refuses even the smallest archive is noticed. */
kv_status kv_pack_finish(struct kv_packing *packing, bool awaits_reader);

/* That have been written, after compression. */
uint64_t kv_pack_bytes(const struct kv_packing *packing);

/* Such as "zstd", or "". */
const char *kv_pack_compression(const struct kv_packing *packing);

#endif
