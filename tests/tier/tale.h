/* Sequences whose every byte, in every array of every cache, follows from their token ids; and an engine that
 * writes and checks them on one rank. Any thread may use a teller of its own. */
#ifndef KV_TESTS_TIER_TALE_H
#define KV_TESTS_TIER_TALE_H

#include "c/pool_memory.h"

#define TALE_TOKENS 160
#define TALE_ENCODER_TOKENS 6

struct tale {
    char id[16];
    uint32_t tokens;
    uint32_t weights; /* other weights give other values for the same ids */
    int32_t ids[TALE_TOKENS];
};

/* Without tokens. Tales of one theme have the same ids. */
struct tale tale_of(const char *id, uint64_t theme);
void tale_turn(struct tale *tale, uint32_t first_token, uint64_t theme);

struct teller {
    kv_pool *pool;
    void *stream;
    kv_step *step;
    char *scratch; /* in the pool's kind of memory */
    size_t used;
    uint32_t cache_count;
    uint32_t caches[16]; /* by name, those that the rank holds */
};

void teller_open(struct teller *teller, kv_pool *pool, void *stream);
void teller_close(struct teller *teller);

/* Claims what is cached of the first tokens, and does not wait for it. */
kv_status tale_claim(struct teller *teller, struct tale *tale, uint32_t tokens, kv_prefix *found);

/* Writes the encoder's tokens, if the model has any, and publishes the sequence. */
kv_status tale_open(struct teller *teller, const struct tale *tale);

/* A pass, whole or in two halves. None waits for the stream. */
kv_status tale_grow(struct teller *teller, struct tale *tale, uint32_t tokens);
kv_status tale_begin_pass(struct teller *teller, const struct tale *tale, uint32_t tokens);
kv_status tale_end_pass(struct teller *teller, struct tale *tale, uint32_t tokens);

/* KV_DAMAGED if a byte that the rank retains is not the tale's. */
kv_status tale_check(struct teller *teller, const struct tale *tale);

#endif
