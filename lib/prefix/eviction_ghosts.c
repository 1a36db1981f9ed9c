#include "prefix/eviction_ghosts.h"

#include "base/numbers.h"

#include <stdlib.h>

/* A key has one set of places, which is as large as a cache line. */
enum { SET = 4 };

/* A small cache gains from a history that is longer for its size. */
enum { FEWEST_FOR_A_SLOT = 8, MOST_FOR_A_SLOT = 32, CHEAP_COUNT = 1 << 15, HIGHEST_COUNT = 1 << 30 };

bool kv_ghosts_init(struct kv_ghosts *ghosts, uint32_t slots)
{
    uint64_t count = kv_min(CHEAP_COUNT, kv_max(slots, 1) * MOST_FOR_A_SLOT);
    ghosts->count = (uint32_t)kv_min(kv_max(count, (uint64_t)slots * FEWEST_FOR_A_SLOT), HIGHEST_COUNT);

    /* Aligned by hand, since only calloc leaves memory untouched until it is needed. */
    char *memory = ghosts->memory = calloc(ghosts->count + SET, sizeof *ghosts->all);
    if (memory)
        ghosts->all = (void *)(memory + -(uintptr_t)memory % (SET * sizeof *ghosts->all));
    return memory;
}

void kv_ghosts_free(struct kv_ghosts *ghosts)
{
    free(ghosts->memory);
}

/* Some keys differ only in their lowest bits. */
static struct kv_ghost *set_of(const struct kv_ghosts *ghosts, uint64_t word)
{
    static const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    return &ghosts->all[((word * golden_ratio >> 32) * (ghosts->count / SET) >> 32) * SET];
}

void kv_ghosts_prefetch(const struct kv_ghosts *ghosts, uint64_t word)
{
    __builtin_prefetch(set_of(ghosts, word));
}

static uint32_t staleness(const struct kv_ghost *ghost, uint32_t now)
{
    return ghost->history.uses ? now - ghost->history.since : UINT32_MAX;
}

void kv_ghosts_keep(struct kv_ghosts *ghosts, uint64_t word, struct kv_block_history history, uint32_t now)
{
    struct kv_ghost *set = set_of(ghosts, word);
    struct kv_ghost *stalest = set;
    for (unsigned i = 1; i < SET; i++)
        if (staleness(&set[i], now) > staleness(stalest, now))
            stalest = &set[i];
    *stalest = (struct kv_ghost){(uint32_t)word, history};
}

struct kv_block_history kv_ghosts_take(struct kv_ghosts *ghosts, uint64_t word)
{
    struct kv_ghost *set = set_of(ghosts, word);
    for (unsigned i = 0; i < SET; i++) {
        struct kv_block_history history = set[i].history;
        if (set[i].tag == (uint32_t)word && history.uses) {
            set[i] = (struct kv_ghost){0};
            return history;
        }
    }
    return (struct kv_block_history){0};
}
