#include "lora/index.h"

#include "base/error.h"

#include <stdlib.h>

#define FIRST_BUCKETS 64

static struct kv_lookup with_buckets(size_t count)
{
    return (struct kv_lookup){calloc(count, sizeof(struct kv_lookup_node *)), count, 0};
}

kv_status kv_lookup_init(struct kv_lookup *index)
{
    *index = with_buckets(FIRST_BUCKETS);
    return index->buckets ? KV_OK : kv_fail_memory();
}

void kv_lookup_destroy(struct kv_lookup *index)
{
    free(index->buckets);
}

static void link_in(struct kv_lookup *index, struct kv_lookup_node *node)
{
    struct kv_lookup_node **chain = kv_lookup_chain(index, node->hash);
    node->next = *chain;
    *chain = node;
    index->count++;
}

static void grow(struct kv_lookup *index)
{
    struct kv_lookup larger = with_buckets(2 * index->bucket_count);
    if (!larger.buckets)
        return;
    for (size_t bucket = 0; bucket < index->bucket_count; bucket++)
        for (struct kv_lookup_node *node = index->buckets[bucket], *next; node; node = next) {
            next = node->next;
            link_in(&larger, node);
        }
    free(index->buckets);
    *index = larger;
}

void kv_lookup_add(struct kv_lookup *index, struct kv_lookup_node *node, uint64_t hash)
{
    if (2 * index->count >= index->bucket_count)
        grow(index);
    node->hash = hash;
    link_in(index, node);
}

void kv_lookup_remove(struct kv_lookup *index, struct kv_lookup_node *node)
{
    struct kv_lookup_node **link = kv_lookup_chain(index, node->hash);
    while (*link != node)
        link = &(*link)->next;
    *link = node->next;
    index->count--;
}
