/* Belady's rule: give up the block whose next use is farthest away. That is never a parent before its child,
 * so what is cached of a request is always a prefix. A block is known here by the place of its next use. */
#include "bench/replay.h"
#include "common/cli.h"

#include <stdlib.h>

/* A heap with the farthest place on top. Places that have been passed stay in it, below all others. */
struct awaited {
    uint32_t *places;
    size_t count;
};

static void push(struct awaited *heap, uint32_t place)
{
    size_t at = heap->count++;
    for (; at && heap->places[(at - 1) / 2] < place; at = (at - 1) / 2)
        heap->places[at] = heap->places[(at - 1) / 2];
    heap->places[at] = place;
}

static uint32_t pop_farthest(struct awaited *heap)
{
    uint32_t farthest = heap->places[0];
    uint32_t last = heap->places[--heap->count];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < heap->count; at = child) {
        child += child + 1 < heap->count && heap->places[child + 1] > heap->places[child];
        if (heap->places[child] < last)
            break;
        heap->places[at] = heap->places[child];
    }
    heap->places[at] = last;
    return farthest;
}

/* For each place, the next one with the same block; 0 if there is none. */
static uint32_t *find_next_uses(const struct trace *trace)
{
    uint32_t *next = allocate(trace->count, sizeof *next);
    uint32_t *earliest = allocate(trace->distinct, sizeof *earliest);
    for (size_t place = trace->count; place--;) {
        next[place] = earliest[trace->blocks[place]];
        earliest[trace->blocks[place]] = (uint32_t)place;
    }
    free(earliest);
    return next;
}

uint64_t optimal_hits(const struct trace *trace, uint32_t cache_blocks)
{
    uint32_t *next = find_next_uses(trace);
    bool *is_cached = allocate(trace->count, sizeof *is_cached);
    struct awaited heap = {allocate(trace->count, sizeof *heap.places), 0};
    uint64_t hits = 0;
    size_t kept = 0;

    for (size_t number = 0; number < trace->requests; number++) {
        struct request request = request_at(trace, number, cache_blocks);
        for (size_t place = request.first; place < request.first + request.count; place++) {
            hits += is_cached[place];
            kept -= is_cached[place];
        }
        for (; kept + request.count > cache_blocks; kept--)
            is_cached[pop_farthest(&heap)] = false;
        for (size_t place = request.first; place < request.first + request.count; place++) {
            if (!next[place])
                continue;
            push(&heap, next[place]);
            is_cached[next[place]] = true;
            kept++;
        }
    }
    free(heap.places);
    free(is_cached);
    free(next);
    return hits;
}
