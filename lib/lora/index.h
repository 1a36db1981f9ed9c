/* An intrusive hash table. Items with the same hash are for its user to tell apart. */
#ifndef KV_LORA_INDEX_H
#define KV_LORA_INDEX_H

#include <kv/status.h>
#include <stddef.h>
#include <stdint.h>

struct kv_index_node {
    struct kv_index_node *next;
    uint64_t hash;
};

struct kv_index {
    struct kv_index_node **buckets;
    size_t bucket_count; /* a power of two */
    size_t count;
};

kv_status kv_index_init(struct kv_index *index);
void kv_index_destroy(struct kv_index *index);

/* Cannot fail: without memory to grow, the table only gets slower. */
void kv_index_add(struct kv_index *index, struct kv_index_node *node, uint64_t hash);
void kv_index_remove(struct kv_index *index, struct kv_index_node *node);

/* The start of a chain that has all the items with this hash, among others. */
static inline struct kv_index_node **kv_index_chain(const struct kv_index *index, uint64_t hash)
{
    return &index->buckets[hash & (index->bucket_count - 1)];
}

#endif
