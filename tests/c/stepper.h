/* A served pool with an engine on every rank, which acts out stories through the public calls. Ranks outside
 * the pool's attention DP group take no part. */
#ifndef KV_TESTS_STEPPER_H
#define KV_TESTS_STEPPER_H

#include "served.h"
#include "story.h"

#define STEPPER_MAX_PASS 40

struct stepper {
    struct served served; /* its pool has the split */
    const struct story_model *model;
    uint32_t history;
    bool reuses;   /* its layout has `block_reuse` */
    bool attaches; /* its engines attach to the ranks, and are not those themselves */

    uint32_t count;
    struct engine_rank {
        kv_pool *pool;
        kv_step *step;
        char *scratch; /* in the pool's kind of memory */
        uint32_t hand; /* its place among the CP ranks */
    } engines[NAIVE_MAX_RANKS];
};

/* NOLINTBEGIN(bugprone-macro-parentheses): the first name is declared */
#define EACH_ENGINE(engine, stepper) \
    for (const struct engine_rank *engine = (stepper)->engines; \
         engine < (stepper)->engines + (stepper)->count; engine++)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Of the chosen split. */
kv_layout *stepper_layout(const struct stepper *stepper);

/* Chooses the split and the history. */
void stepper_choose(struct stepper *stepper, const struct story_model *model, kv_dtype dtype,
                    uint32_t most_ranks);
void stepper_start(struct stepper *stepper, const char *name);

/* Give a served pool its engines, and take them away. */
void stepper_hire(struct stepper *stepper, const char *name);
void stepper_dismiss(struct stepper *stepper);

/* Clears the pool, and fails if that leaves a page in use. */
void stepper_stop(struct stepper *stepper);

/* Reserves the story's tokens and encoder tokens, under its window, and writes nothing. */
void stepper_reserve(const struct stepper *stepper, const char *id, const struct story *story);

/* Writes the next reserved positions of a cache. */
void stepper_append(const struct stepper *stepper, const char *id, const struct story *story,
                    const struct cache *cache, uint32_t first, uint32_t end);

/* From a story without tokens; writes its encoder's, and publishes it. */
void stepper_create(const struct stepper *stepper, const char *id, const struct story *story);
void stepper_publish(const struct stepper *stepper, const char *id);

/* The parts of a pass that adds the story's last tokens. */
void stepper_begin(const struct stepper *stepper, const char *id, uint32_t tokens, bool streams);
void stepper_feed(const struct stepper *stepper, const struct cache *cache, const struct story *story,
                  uint32_t tokens);
void stepper_end(const struct stepper *stepper);

/* All of those. */
void stepper_pass(const struct stepper *stepper, const char *id, const struct story *story, uint32_t tokens);

/* Leaves the story's last tokens as a path in a tree, each behind a wrong sibling; and commits that path. */
void stepper_draft(const struct stepper *stepper, const char *id, const struct story *story, uint32_t tokens);
void stepper_accept(const struct stepper *stepper, const char *id, uint32_t tokens);

void stepper_pop(const struct stepper *stepper, const char *id, uint32_t tokens);
void stepper_fork(const struct stepper *stepper, const char *parent, const char *child, uint64_t tokens);
void stepper_remove(const struct stepper *stepper, const char *id);

/* Rewrites one position of a cache with the story's values, of which `error` is added to one. */
void stepper_write(const struct stepper *stepper, const char *id, const struct story *story,
                   const struct cache *cache, uint32_t position, float error);

/* Whether every rank has the story's lengths and retains what it must, and each retained value is the
 * story's. If not, kv_last_error says what is wrong. Any thread may ask. */
kv_status stepper_compare(const struct stepper *stepper, const char *id, const struct story *story);

struct digest {
    char text[32];
};

struct digest digest_of(kv_client *client, const char *id);

#endif
