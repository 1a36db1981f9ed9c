/* Where one rank's share of one sequence lies in memory. */
#ifndef KV_PLAN_VIEW_H
#define KV_PLAN_VIEW_H

#include "layout/share.h"

/* `base` is the row of the share's first head at the start of page 0. Strides count bytes. */
struct kv_plane {
    uintptr_t base;
    int64_t page_stride;
    int64_t head_stride;
    int64_t token_stride;
};

struct kv_planes {
    struct kv_plane of[KV_ROLES];
    bool has_fixed_scales; /* which are never written; a quantised indexer's are not among them */
};

/* An engine may give alike layers different block tables. A group's table then comes in several variants of
 * one length, which follow each other. */
struct kv_variants {
    uint16_t count[KV_MAX_GROUPS];
    uint16_t of_layer[KV_MAX_LAYERS];
};

struct kv_table {
    const uint32_t *pages;  /* NULL where all tokens lie in one piece, in page 0 */
    uint64_t skipped_slots; /* how many slots it leaves out, after the first `sink_slots` */
    uint64_t sink_slots;
    const struct kv_variants *variants; /* NULL where all layers have the same */
    uint32_t length;
};

/* A slot's place among those that the table has. */
static inline uint64_t kv_table_place(const struct kv_table *table, uint64_t slot)
{
    return slot < table->sink_slots ? slot : slot - table->skipped_slots;
}

struct kv_view {
    struct kv_share share;
    const struct kv_planes *planes; /* one for each layer of the share */
    struct kv_table tables[KV_MAX_GROUPS];
};

static inline struct kv_table kv_view_table(const struct kv_view *view, const kv_layout *model,
                                            uint32_t layer)
{
    struct kv_table table = view->tables[model->group_of[layer]];
    if (table.variants)
        table.pages += (size_t)table.variants->of_layer[layer] * table.length;
    return table;
}

#endif
