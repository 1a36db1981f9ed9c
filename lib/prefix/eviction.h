/* A policy decides in which order an index gives up its idle blocks. The calls are those of the index, and
 * `word` is 64 bits of a block's key. Equal calls must give equal victims, since a pool's ranks each have an
 * index of their own. */
#ifndef KV_PREFIX_EVICTION_H
#define KV_PREFIX_EVICTION_H

#include "prefix/index.h"

struct kv_eviction_policy {
    void *(*create)(uint32_t slots); /* NULL without memory */
    void (*destroy)(void *state);
    void (*hold)(void *state, uint32_t slot);
    void (*let_go)(void *state, uint32_t slot);
    uint32_t (*choose)(void *state); /* the victim is then held and removed */

    /* NULL in a policy that keeps no history. */
    void (*add)(void *state, uint32_t slot, uint64_t word); /* the first use follows */
    void (*use)(void *state, uint32_t slot, struct kv_block_use use);
    void (*move)(void *state, uint32_t from, uint32_t to);
    void (*remove)(void *state, uint32_t slot, uint64_t word);
    void (*prefetch)(const void *state, uint64_t word);
};

extern const struct kv_eviction_policy kv_adaptive_policy;
extern const struct kv_eviction_policy kv_lru_policy;

#endif
