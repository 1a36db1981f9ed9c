/* Picks the faster of two ways to do recurring work, where that depends on the machine and can change. */
#ifndef KV_BASE_CHOOSER_H
#define KV_BASE_CHOOSER_H

#include <stdbool.h>
#include <stdint.h>

#define KV_TURNS_PER_TRIAL 32

/* It starts as all zeros, and then tries both ways at once. */
struct kv_chooser {
    double costs[2];
    uint64_t turns;
};

/* Now and then it is the slower one, to see if it still is. */
static inline bool kv_chooser_pick(struct kv_chooser *chooser)
{
    return (chooser->costs[true] < chooser->costs[false]) != (++chooser->turns % KV_TURNS_PER_TRIAL == 0);
}

/* Disturbances only ever add time, so a lower cost is believed at once, and a higher one little by little. */
static inline void kv_chooser_learn(struct kv_chooser *chooser, bool way, double cost)
{
    double most = chooser->costs[way] * 1.1;
    chooser->costs[way] = most > 0 && cost > most ? most : cost;
}

#endif
