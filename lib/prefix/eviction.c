#include "prefix/eviction.h"

#include "base/error.h"
#include "base/list.h"
#include "base/numbers.h"

#include <stdlib.h>

/* Idle blocks wait in a queue for each doubling of their uses. */
enum { QUEUES = 8 };

struct block {
    struct kv_list in_queue;
    uint64_t idle_since;
    uint64_t uses;
};

struct kv_evictor {
    uint64_t now;   /* counts added blocks */
    uint64_t bonus; /* how much younger a block seems for each doubling */
    struct kv_list queues[QUEUES];
    struct block blocks[];
};

kv_status kv_evictor_create(uint32_t slots, enum kv_eviction eviction, struct kv_evictor **evictor)
{
    struct kv_evictor *made = calloc(1, sizeof *made + slots * sizeof made->blocks[0]);
    if (!made)
        return kv_fail_memory();

    made->bonus = eviction == KV_EVICT_LRU ? 0 : slots;
    for (unsigned i = 0; i < QUEUES; i++)
        kv_list_init(&made->queues[i]);
    *evictor = made;
    return KV_OK;
}

void kv_evictor_destroy(struct kv_evictor *evictor)
{
    free(evictor);
}

void kv_evictor_add(struct kv_evictor *evictor, uint32_t slot)
{
    evictor->now++;
    evictor->blocks[slot].uses = 1;
}

void kv_evictor_use(struct kv_evictor *evictor, uint32_t slot)
{
    evictor->blocks[slot].uses++;
}

void kv_evictor_hold(struct kv_evictor *evictor, uint32_t slot)
{
    kv_list_remove(&evictor->blocks[slot].in_queue);
}

void kv_evictor_let_go(struct kv_evictor *evictor, uint32_t slot)
{
    struct block *block = &evictor->blocks[slot];
    uint64_t doublings = evictor->bonus ? 63 - (unsigned)__builtin_clzll(block->uses) : 0;
    block->idle_since = evictor->now;
    kv_list_append(&evictor->queues[kv_min(doublings, QUEUES - 1)], &block->in_queue);
}

void kv_evictor_move(struct kv_evictor *evictor, uint32_t from, uint32_t to)
{
    evictor->blocks[to] = evictor->blocks[from];
}

uint32_t kv_evictor_evict(struct kv_evictor *evictor)
{
    uint32_t victim = KV_NO_BLOCK;
    uint64_t earliest = UINT64_MAX;
    for (unsigned i = 0; i < QUEUES; i++) {
        if (kv_list_is_empty(&evictor->queues[i]))
            continue;
        const struct block *oldest = KV_CONTAINER(evictor->queues[i].next, struct block, in_queue);
        uint64_t seeming = oldest->idle_since + i * evictor->bonus;
        if (seeming < earliest) {
            earliest = seeming;
            victim = (uint32_t)(oldest - evictor->blocks);
        }
    }
    kv_evictor_hold(evictor, victim);
    return victim;
}
