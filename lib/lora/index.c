#include "lora/index.h"

#include "base/error.h"

#include <stdlib.h>

#define FIRST_BUCKETS 64

static struct kv_index with_buckets(size_t count)
{
    return (struct kv_index){calloc(count, sizeof(struct kv_index_node *)), count, 0};
}

kv_status kv_index_init(struct kv_index *index)
{
    *index = with_buckets(FIRST_BUCKETS);
    return index->buckets ? KV_OK : kv_fail_memory();
}

void kv_index_destroy(struct kv_index *index)
{
    free(index->buckets);
}

static void link_in(struct kv_index *index, struct kv_index_node *node)
{
    struct kv_index_node **chain = kv_index_chain(index, node->hash);
    node->next = *chain;
    *chain = node;
    index->count++;
}

static void grow(struct kv_index *index)
{
    struct kv_index larger = with_buckets(2 * index->bucket_count);
    if (!larger.buckets)
        return;
    for (size_t bucket = 0; bucket < index->bucket_count; bucket++)
        for (struct kv_index_node *node = index->buckets[bucket], *next; node; node = next) {
            next = node->next;
            link_in(&larger, node);
        }
    free(index->buckets);
    *index = larger;
}

void kv_index_add(struct kv_index *index, struct kv_index_node *node, uint64_t hash)
{
    if (2 * index->count >= index->bucket_count)
        grow(index);
    node->hash = hash;
    link_in(index, node);
}

void kv_index_remove(struct kv_index *index, struct kv_index_node *node)
{
    struct kv_index_node **link = kv_index_chain(index, node->hash);
    while (*link != node)
        link = &(*link)->next;
    *link = node->next;
    index->count--;
}
