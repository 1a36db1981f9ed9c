/* A binary heap of entries that lie inside other structs, with the earliest on top. */
#ifndef KV_BASE_HEAP_H
#define KV_BASE_HEAP_H

#include <kv/status.h>
#include <stddef.h>
#include <stdint.h>

struct kv_heap_entry {
    int64_t at;
    size_t place;
};

/* All zeros is an empty one. */
struct kv_heap {
    struct kv_heap_entry **entries;
    size_t count;
    size_t room;
};

kv_status kv_heap_add(struct kv_heap *heap, struct kv_heap_entry *entry);
void kv_heap_move(struct kv_heap *heap, struct kv_heap_entry *entry, int64_t at);
void kv_heap_remove(struct kv_heap *heap, struct kv_heap_entry *entry);
void kv_heap_free(struct kv_heap *heap);

static inline struct kv_heap_entry *kv_heap_top(const struct kv_heap *heap)
{
    return heap->count ? heap->entries[0] : NULL;
}

#endif
