/* Learns how soon idle blocks of each class are used again, and from that what one is worth keeping. Times
 * and ages are in uses of any block. It uses only the four basic operations, so every machine learns the
 * same. */
#ifndef KV_PREFIX_EVICTION_ODDS_H
#define KV_PREFIX_EVICTION_ODDS_H

#include <stdint.h>

/* What is known of a block when it becomes idle. */
struct kv_block_traits {
    uint32_t uses;
    uint32_t fork_uses; /* for a block used once: those of the last block that its sequence found cached */
    uint32_t gap;       /* for how long it, or else that block, was idle before; 0 if it was not */
    uint32_t tail;      /* how many blocks of its sequence were new, or KV_LEFT_BEHIND */
};

/* For a block that its sequence let go of while it went on, as under a sliding window. */
#define KV_LEFT_BEHIND UINT32_MAX

struct kv_odds;

/* NULL without memory. free() destroys it. */
struct kv_odds *kv_odds_create(uint32_t slots);

uint16_t kv_odds_classify(struct kv_odds *odds, struct kv_block_traits traits);

/* A block was used again at this age. */
void kv_odds_count_hit(struct kv_odds *odds, uint16_t class, uint32_t age, float weight);

/* Blocks of about this age have spent this much time, in all, waiting for a use. */
void kv_odds_count_wait(struct kv_odds *odds, uint16_t class, uint32_t age, float time);

/* Turns the counts into new worths, and lets the counts fade by a fiftieth. */
void kv_odds_learn(struct kv_odds *odds);

/* In proportion to the hits that a block will bring for each unit of time that it takes up a slot, if it is
 * kept for as long as makes that highest. */
float kv_odds_worth(const struct kv_odds *odds, uint16_t class, uint32_t age);

#endif
