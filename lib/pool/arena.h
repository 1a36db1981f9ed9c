/* Lays out a rank's pages in one piece of memory: for each group, one array of keys and values, one of their
 * scales, and likewise for the indexer, all in the layout's axis order. A state's page is [heads, rows, dim]
 * in any order. */
#ifndef KV_POOL_ARENA_H
#define KV_POOL_ARENA_H

#include "plan/view.h"

/* Fills in the planes of the share's layers, with bases counted from 0, and returns the bytes needed. */
uint64_t kv_arena_lay_out(const kv_layout *layout, const struct kv_share *share,
                          const uint32_t pages[KV_MAX_GROUPS], struct kv_planes *planes);

/* Adds `base` to the base of every plane. */
void kv_arena_place(const struct kv_share *share, uintptr_t base, struct kv_planes *planes);

/* From the base of a plane to the end of its last row; 0 if the layer lacks the role. */
uint64_t kv_plane_bytes(const kv_layout *model, const struct kv_share *share, uint32_t layer, kv_role role,
                        uint64_t pages, const struct kv_plane *plane);

#endif
