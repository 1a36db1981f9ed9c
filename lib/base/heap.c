#include "base/heap.h"

#include "base/error.h"

#include <stdlib.h>

static void put(struct kv_heap *heap, struct kv_heap_entry *entry, size_t place)
{
    heap->entries[place] = entry;
    entry->place = place;
}

/* Moves the hole at `place` up or down to where the entry belongs. */
static void settle(struct kv_heap *heap, struct kv_heap_entry *entry, size_t place)
{
    for (; place && heap->entries[(place - 1) / 2]->at > entry->at; place = (place - 1) / 2)
        put(heap, heap->entries[(place - 1) / 2], place);
    for (size_t child; (child = 2 * place + 1) < heap->count; place = child) {
        child += child + 1 < heap->count && heap->entries[child + 1]->at < heap->entries[child]->at;
        if (heap->entries[child]->at >= entry->at)
            break;
        put(heap, heap->entries[child], place);
    }
    put(heap, entry, place);
}

kv_status kv_heap_add(struct kv_heap *heap, struct kv_heap_entry *entry)
{
    if (heap->count == heap->room) {
        size_t room = 2 * heap->room + 16;
        struct kv_heap_entry **longer = reallocarray(heap->entries, room, sizeof(struct kv_heap_entry *));
        if (!longer)
            return kv_fail_memory();
        *heap = (struct kv_heap){longer, heap->count, room};
    }
    settle(heap, entry, heap->count++);
    return KV_OK;
}

void kv_heap_move(struct kv_heap *heap, struct kv_heap_entry *entry, int64_t at)
{
    entry->at = at;
    settle(heap, entry, entry->place);
}

void kv_heap_remove(struct kv_heap *heap, struct kv_heap_entry *entry)
{
    struct kv_heap_entry *last = heap->entries[--heap->count];
    if (last != entry)
        settle(heap, last, entry->place);
}

void kv_heap_free(struct kv_heap *heap)
{
    free(heap->entries);
    *heap = (struct kv_heap){0};
}
