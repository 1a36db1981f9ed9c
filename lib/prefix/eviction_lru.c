/* Gives up the block that has been idle for longest. */
#include "base/list.h"
#include "prefix/eviction.h"

#include <stdlib.h>

struct queue {
    struct kv_list idle;
    struct kv_list slots[];
};

static void *create(uint32_t slots)
{
    struct queue *queue = malloc(sizeof *queue + slots * sizeof queue->slots[0]);
    if (queue)
        kv_list_init(&queue->idle);
    return queue;
}

static void hold(void *state, uint32_t slot)
{
    struct queue *queue = state;
    kv_list_remove(&queue->slots[slot]);
}

static void let_go(void *state, uint32_t slot)
{
    struct queue *queue = state;
    kv_list_append(&queue->idle, &queue->slots[slot]);
}

static uint32_t choose(void *state)
{
    const struct queue *queue = state;
    return (uint32_t)(queue->idle.next - queue->slots);
}

const struct kv_eviction_policy kv_lru_policy = {
    .create = create,
    .destroy = free,
    .hold = hold,
    .let_go = let_go,
    .choose = choose,
};
