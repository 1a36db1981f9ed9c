/* Walks through a tar or zip archive. Nothing is written to disk, and no program is run. */
#ifndef KV_STORE_UNPACK_H
#define KV_STORE_UNPACK_H

#include "store/inflow.h"

struct kv_unpacking;

struct kv_member {
    struct kv_unpacking *unpacking;
    const char *path; /* as the archive spells it */
    bool is_link;
    uint64_t size;     /* as a tar archive declares it */
    uint64_t done;     /* what has been read of that */
    bool is_streaming; /* the caller may set this, to have steps written past the caches */
};

typedef kv_status kv_member_visitor(void *context, const struct kv_member *member);

bool kv_is_archive(const struct kv_inflow *inflow);

/* Visits each file and link, and passes over the contents that the visitor does not take. */
kv_status kv_unpack(struct kv_inflow *inflow, kv_member_visitor *visit, void *context);

/* Copies the member into a file in memory. If it has over `most` bytes, *fd is -1. */
kv_status kv_member_take(const struct kv_member *member, uint64_t most, int *fd, uint64_t *size);

/* The rest reads a tar archive at the caller's pace, and lets no byte of it go unchecked. */

/* *unpacking is to be closed even after a failure. */
kv_status kv_untar_open(struct kv_inflow *inflow, struct kv_unpacking **unpacking);
void kv_untar_close(struct kv_unpacking *unpacking);

/* The next file or link. After the last, its path is NULL. */
kv_status kv_untar_next(struct kv_unpacking *unpacking, struct kv_member *member);

/* Reads on, until at least the first `least` of the member's bytes are in their places in `bytes`. */
kv_status kv_untar_read(struct kv_member *member, char *bytes, uint64_t least);

/* After that, reads a step more of a member that has not ended. *step has those bytes in this core's cache,
 * even if the member `is_streaming`, and is good until the next call. */
kv_status kv_untar_read_step(struct kv_member *member, char *bytes, struct kv_block *step);

/* Makes sure that the end marker follows the member that was just read, and then nothing but zeros. */
kv_status kv_untar_expect_end(struct kv_unpacking *unpacking);

#endif
