/* An intrusive hash table. Items with the same hash are for its user to tell apart. */
#ifndef KV_LORA_INDEX_H
#define KV_LORA_INDEX_H

#include <kv/status.h>
#include <stddef.h>
#include <stdint.h>

struct kv_lookup_node {
    struct kv_lookup_node *next;
    uint64_t hash;
};

struct kv_lookup {
    struct kv_lookup_node **buckets;
    size_t bucket_count; /* a power of two */
    size_t count;
};

kv_status kv_lookup_init(struct kv_lookup *index);
void kv_lookup_destroy(struct kv_lookup *index);

/* Cannot fail: without memory to grow, the table only gets slower. */
void kv_lookup_add(struct kv_lookup *index, struct kv_lookup_node *node, uint64_t hash);
void kv_lookup_remove(struct kv_lookup *index, struct kv_lookup_node *node);

/* The start of a chain that has all the items with this hash, among others. */
static inline struct kv_lookup_node **kv_lookup_chain(const struct kv_lookup *index, uint64_t hash)
{
    return &index->buckets[hash & (index->bucket_count - 1)];
}

#endif
