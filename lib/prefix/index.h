/* Finds cached blocks by their keys, and chooses which to give up. It knows a block only as a slot, which is
 * a page's number. A slot is empty, held by some sequence, or idle. The caller serialises all calls, and only
 * the first allocates. */
#ifndef KV_PREFIX_INDEX_H
#define KV_PREFIX_INDEX_H

#include <kv/status.h>
#include <stdbool.h>
#include <stdint.h>

#define KV_NO_BLOCK UINT32_MAX

/* A SHA-256 of all that a block's values depend on. */
struct kv_block_key {
    uint64_t words[4];
};

enum kv_eviction { KV_EVICT_ADAPTIVELY, KV_EVICT_LRU };

/* A sequence that has found or written a block. It uses its blocks from first to last, each once, and lets go
 * of them from last to first. The alignment lets a compiler build it in registers. */
struct kv_block_use {
    _Alignas(8)
        uint32_t parent; /* the slot of the block before; KV_NO_BLOCK if there is none, or it is not cached */
    uint32_t depth;      /* how many blocks come before */
    uint32_t length;     /* how many whole blocks the sequence is known to have, or to be about to have */
};

struct kv_index;

kv_status kv_index_create(uint32_t slots, enum kv_eviction eviction, struct kv_index **index);
void kv_index_destroy(struct kv_index *index);

/* Only looks. KV_NO_BLOCK if the key is not there. */
uint32_t kv_index_find(const struct kv_index *index, const struct kv_block_key *key);

/* Says that the key will soon be sought or added. */
void kv_index_prefetch(const struct kv_index *index, const struct kv_block_key *key);

/* NULL for an empty slot. */
const struct kv_block_key *kv_index_key(const struct kv_index *index, uint32_t slot);

/* For an empty slot and a key that is not there. This is the block's first use, and leaves it held. */
void kv_index_add(struct kv_index *index, uint32_t slot, const struct kv_block_key *key,
                  struct kv_block_use use);

/* Another sequence uses a held block. */
void kv_index_use(struct kv_index *index, uint32_t slot, struct kv_block_use use);

/* The latest use of a block, so that a copy in another tier can be added in the same way. Its parent is
 * KV_NO_BLOCK if that has gone since. */
struct kv_block_use kv_index_last_use(const struct kv_index *index, uint32_t slot);

/* From idle to held, which by itself is no use, and back. */
void kv_index_hold(struct kv_index *index, uint32_t slot);
void kv_index_let_go(struct kv_index *index, uint32_t slot);

/* A held block goes to an empty slot, and keeps its history. */
void kv_index_move(struct kv_index *index, uint32_t from, uint32_t to);

/* Empties a held slot. */
void kv_index_remove(struct kv_index *index, uint32_t slot);

/* Empties the idle slot that is least worth keeping, and returns it. There must be one. */
uint32_t kv_index_evict(struct kv_index *index);

#endif
