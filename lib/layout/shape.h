/* Everything about a sequence but its values and where they lie. It is the same on every rank. */
#ifndef KV_LAYOUT_SHAPE_H
#define KV_LAYOUT_SHAPE_H

#include "layout/extent.h"
#include "layout/ids.h"

#include <jansson.h>

/* What the values mean. "" and KV_KEYS_UNKNOWN agree with everything. */
struct kv_identity {
    char model_id[KV_LABEL_BYTES];
    char adapter[KV_LABEL_BYTES];
    char salt[KV_LABEL_BYTES];
    kv_keys keys;
    uint64_t first_position;
};

#define KV_ANY_DP_RANK UINT32_MAX

struct kv_shape {
    struct kv_extent extent;
    struct kv_identity identity;
    uint32_t dp_rank;
    struct kv_ids ids; /* of any number of its tokens; in a pool, also of tokens to come */
};

kv_status kv_shape_init(struct kv_shape *shape, const kv_layout *layout, uint64_t tokens,
                        const kv_seq_options *options);

/* Makes a sequence from elsewhere one of this layout: refuses an identity that contradicts the layout's,
 * fills in what only the layout knows, and picks the attention DP group. */
kv_status kv_shape_settle(struct kv_shape *shape, const kv_layout *layout, kv_numbers dp_rank);

/* Whether a sequence from elsewhere can fill one that an engine has created. */
kv_status kv_shape_check_fits(const struct kv_shape *theirs, const struct kv_shape *ours);

/* The `seq` part of a descriptor; NULL when memory runs out. */
json_t *kv_shape_to_json(const struct kv_shape *shape, const char *id);

#endif
