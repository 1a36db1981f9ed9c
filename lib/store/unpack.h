/* Walks through a tar or zip archive. Nothing is written to disk, and no program is run. */
#ifndef KV_STORE_UNPACK_H
#define KV_STORE_UNPACK_H

#include "store/inflow.h"

struct kv_unpacking;

struct kv_member {
    struct kv_unpacking *unpacking;
    const char *path; /* as the archive spells it */
    bool is_link;
};

typedef kv_status kv_member_visitor(void *context, const struct kv_member *member);

bool kv_is_archive(const struct kv_inflow *inflow);

/* Visits each file and link, and passes over the contents that the visitor does not take. */
kv_status kv_unpack(struct kv_inflow *inflow, kv_member_visitor *visit, void *context);

/* Copies the member into a file in memory. If it has over `most` bytes, *fd is -1. */
kv_status kv_member_take(const struct kv_member *member, uint64_t most, int *fd, uint64_t *size);

#endif
