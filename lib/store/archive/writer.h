/* Writes kv-archive(5) from its first byte to its last, and keeps nothing of what has passed. */
#ifndef KV_STORE_ARCHIVE_WRITER_H
#define KV_STORE_ARCHIVE_WRITER_H

#include "store/archive/format.h"
#include "store/pack.h"

/* Bytes that a part's buffer keeps free before it, for its header. */
#define KV_PART_HEADROOM (4 * KV_KIB)

/* It starts as all zeros. */
struct kv_archive_writer {
    struct kv_packing *packing;
    const kv_layout *model;
    struct kv_chain chain;
    uint64_t sequences;
    uint32_t model_layer; /* of the latest part, */
    uint64_t layer_parts; /* which has had so many */
};

/* The writer is to be closed even after a failure. */
kv_status kv_archive_create(struct kv_archive_writer *writer, const char *path, const kv_layout *model,
                            bool holds_pool, struct kv_deadline deadline);
void kv_archive_writer_close(struct kv_archive_writer *writer);

/* Its parts must follow, in the order of a walk, each laid out from KV_PART_HEADROOM. */
kv_status kv_archive_add_sequence(struct kv_archive_writer *writer, const struct kv_filed_seq *seq);
kv_status kv_archive_add_part(struct kv_archive_writer *writer, const struct kv_part *part, char *buffer);

/* As kv_pack_finish. */
kv_status kv_archive_finish(struct kv_archive_writer *writer, bool awaits_reader);

#endif
