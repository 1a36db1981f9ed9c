/* The history of blocks that have left an index, in a table of fixed size that forgets the oldest. It is a
 * hint: keys that collide, by chance or design, can cost a block its history and nothing else. */
#ifndef KV_PREFIX_EVICTION_GHOSTS_H
#define KV_PREFIX_EVICTION_GHOSTS_H

#include <stdbool.h>
#include <stdint.h>

/* All zeros for a block that was never seen. Times wrap around, and only their differences count. */
struct kv_block_history {
    uint32_t since; /* when it was last used, or let go of after that */
    float weight;   /* of what happens to it as evidence */
    uint16_t class;
    uint8_t uses;
    bool waits; /* it has been let go of, and not used since */
};

struct kv_ghost {
    uint32_t tag;
    struct kv_block_history history;
};

struct kv_ghosts {
    uint32_t count;
    struct kv_ghost *all;
    void *memory;
};

/* False without memory. */
bool kv_ghosts_init(struct kv_ghosts *ghosts, uint32_t slots);
void kv_ghosts_free(struct kv_ghosts *ghosts);

/* `word` is 64 bits of the block's key. */
void kv_ghosts_keep(struct kv_ghosts *ghosts, uint64_t word, struct kv_block_history history, uint32_t now);
struct kv_block_history kv_ghosts_take(struct kv_ghosts *ghosts, uint64_t word);
void kv_ghosts_prefetch(const struct kv_ghosts *ghosts, uint64_t word);

#endif
