/* An engine's own arrays, in random orders and with random gaps, adopted and served on every rank. */
#ifndef KV_TESTS_ADOPT_TENSORS_H
#define KV_TESTS_ADOPT_TENSORS_H

#include "c/improvise.h"

#define BLOCKS (STORY_MAX_TOKENS + 1)
#define MOST_TABLES 3
#define MOST_ARRAYS 80
#define POISON 0xA5

struct rank_tensors {
    kv_pool *device; /* only to reach the memory */
    char *memory;
    uint64_t bytes;
    size_t count;
    kv_adopted_array arrays[MOST_ARRAYS];
    struct shape_of_array {
        const struct cache *cache;
        kv_dtype dtype;
        uint32_t first_head, heads, dim;
    } shapes[MOST_ARRAYS];
};

struct tensors {
    struct stepper stepper; /* the caller chooses its split, in a dtype without scales */
    uint32_t table_count;   /* and this; the caches take the tables in turn */
    uint64_t flags;
    uint32_t blocks[MOST_TABLES][BLOCKS]; /* all of them, shuffled */
    kv_block_table tables[MOST_TABLES];
    struct rank_tensors ranks[NAIVE_MAX_RANKS];
};

/* Two ranks by TP, with blocks of four tokens in float32. */
void choose_plain_split(struct stepper *stepper, const struct story_model *model);

void tensors_start(struct tensors *tensors, const char *name);
void tensors_stop(struct tensors *tensors);

static inline kv_seq_blocks tensors_blocks(const struct tensors *tensors, const struct story *story)
{
    return (kv_seq_blocks){sizeof(kv_seq_blocks), story->tokens, tensors->tables, tensors->table_count};
}

static inline kv_seq_options options_of(const struct story *story)
{
    return (kv_seq_options){sizeof(kv_seq_options), .encoder_tokens = story->encoder_tokens,
                            .window = story->window, .sinks = story->sinks};
}

void tensors_bind(const struct tensors *tensors, const char *id, const struct story *story, void *stream);

/* By plain indexing, without libkv. The second fails unless the memory has the retained values of the story,
 * from `first_token` on, and poison everywhere else. */
void tensors_write(const struct tensors *tensors, const struct story *story);
void tensors_check(const struct tensors *tensors, const struct story *story, uint32_t first_token);

void tensors_await_release(const struct tensors *tensors, const char *id);

#endif
