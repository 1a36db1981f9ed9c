/* How much memory a layout takes. */
#ifndef KV_LAYOUT_CAPACITY_H
#define KV_LAYOUT_CAPACITY_H

#include "layout/shape.h"

#define KV_DEFAULT_POOL_TOKENS 8192
#define KV_DEFAULT_STEP_TOKENS 8192

/* Staging comes in units, each with room for some data and its checksum. */
#define KV_STAGING_DATA (512 * KV_KIB)
#define KV_STAGING_UNIT (KV_STAGING_DATA + 4 * KV_KIB)
#define KV_DEFAULT_STAGING_UNITS 32

/* A rank's part of each group. A group none of whose layers it holds has zeros. */
struct kv_holding {
    uint32_t layers[KV_MAX_GROUPS];
    uint32_t heads[KV_MAX_GROUPS];
    uint64_t token_bytes[KV_MAX_GROUPS];
    uint64_t page_bytes[KV_MAX_GROUPS];
    bool has_states;
};

void kv_holding_of(const kv_layout *model, const struct kv_share *share, struct kv_holding *holding);

/* What a pool has room for. Every rank has these pages in each group of which it holds a layer. The groups of
 * states share their numbering, and have one more page, for the initial state. */
struct kv_room {
    uint64_t tokens;
    uint64_t encoder_tokens;
    uint64_t states;
    uint64_t history;
    uint32_t pages[KV_MAX_GROUPS];
};

kv_status kv_capacity_room(const kv_layout *layout, const kv_capacity *capacity, struct kv_room *room);

/* Of the host tier; all zeros if there is none. */
kv_status kv_capacity_host_room(const kv_layout *layout, const kv_capacity *capacity, struct kv_room *room);

/* For each direction. Leaves *units alone if the capacity has no budget for staging. */
kv_status kv_capacity_staging(const kv_layout *layout, const kv_capacity *capacity, uint32_t rank,
                              uint32_t *units);

uint64_t kv_rank_token_bytes(const kv_layout *layout, uint32_t rank);
uint64_t kv_room_rank_bytes(const kv_layout *layout, uint32_t rank, const struct kv_room *room);

/* Over all ranks. A sequence's states count as one page on each. */
uint64_t kv_room_bytes(const kv_layout *layout, const struct kv_room *room);
uint64_t kv_room_pages(const kv_layout *layout, const struct kv_room *room);

/* The pages that a sequence takes, over all ranks. */
uint64_t kv_shape_pages(const struct kv_shape *shape, const kv_layout *layout);

#endif
