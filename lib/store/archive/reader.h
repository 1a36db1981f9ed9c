/* Reads kv-archive(5) from its first byte to its last. Nothing is given out before its checksum has passed.
 */
#ifndef KV_STORE_ARCHIVE_READER_H
#define KV_STORE_ARCHIVE_READER_H

#include "store/archive/format.h"
#include "store/id_tensors.h"

/* What compressed data may grow to beyond its parts, however small it is. */
#define KV_ARCHIVE_ALLOWANCE (32 * KV_MIB)

/* It starts as all zeros. */
struct kv_archive_reader {
    struct kv_inflow *inflow; /* borrowed */
    struct kv_unpacking *unpacking;
    struct kv_chain chain;
    char member[KV_LABEL_BYTES]; /* the latest, for messages */

    bool streams_parts; /* the caller may set this at any time, to have them written past the caches */

    kv_layout *model;
    bool holds_pool;
    uint64_t sequences;
    struct kv_filed_seq seq;
    struct kv_id_tensors ids;
    struct kv_part_walk walk;
};

/* Reads the manifest. The reader is to be closed even after a failure. */
kv_status kv_archive_open(struct kv_archive_reader *reader, struct kv_inflow *inflow);
void kv_archive_reader_close(struct kv_archive_reader *reader);

/* Sets reader->seq, whose parts must then all be read. Without one, the archive has been checked to its end.
 */
kv_status kv_archive_next_sequence(struct kv_archive_reader *reader, bool *found);

/* The bytes of a buffer for any part. */
uint64_t kv_archive_room(const kv_layout *model);
kv_status kv_archive_next_part(struct kv_archive_reader *reader, char *buffer, struct kv_part *part);

#endif
