/* The ids of a sequence's first tokens, and their extra keys. */
#ifndef KV_LAYOUT_IDS_H
#define KV_LAYOUT_IDS_H

#include <kv/pool.h>

#define KV_MAX_EXTRA_KEYS (1U << 20)

/* The arrays are borrowed. All zeros is none. */
struct kv_ids {
    uint32_t width; /* 4 or 8 bytes, as a file had them */
    uint32_t count;
    uint32_t key_count;
    const void *values;
    const kv_extra_key *keys;
};

/* From a caller's, which may be NULL, and which follow `first_token` others. */
kv_status kv_ids_read(struct kv_ids *ids, const kv_token_ids *given, uint64_t first_token);

/* For ids from outside. */
kv_status kv_ids_check_keys(const struct kv_ids *ids, uint64_t first_token);

/* No more than those of the first tokens. */
struct kv_ids kv_ids_within(struct kv_ids ids, uint64_t tokens);

static inline int64_t kv_ids_at(const struct kv_ids *ids, uint64_t index)
{
    return ids->width == sizeof(int64_t) ? ((const int64_t *)ids->values)[index]
                                         : ((const int32_t *)ids->values)[index];
}

#endif
