/* Models with every kind of cache, and a plain account of what a sequence of one must hold. */
#ifndef KV_TESTS_STORY_H
#define KV_TESTS_STORY_H

#include "support.h"

#define STORY_MAX_LAYERS 5
#define STORY_MAX_TOKENS 256

enum cache_kind { SELF_CACHE, CROSS_CACHE, STATE_CACHE };

struct cache {
    enum cache_kind kind;
    uint32_t heads;
    uint32_t dims[2]; /* of a key and of a value */
    uint32_t window;
    uint32_t rows;  /* of a state */
    kv_dtype dtype; /* likewise */
    uint32_t name;  /* as the library's calls take it */
};

struct story_model {
    uint32_t depth;
    uint32_t count;
    struct cache caches[4 * STORY_MAX_LAYERS];
    char layers[3072]; /* for layout_of */
};

struct story_model random_story_model(void);

/* Two layers of full attention. */
struct story_model plain_story_model(void);

/* Three layers: a window with cross-attention, states alone, and full attention with a state. */
struct story_model model_with_everything(void);

bool model_has(const struct story_model *model, enum cache_kind kind);

struct story {
    uint32_t tokens;
    uint32_t words[STORY_MAX_TOKENS]; /* each decides its token's values */
    uint32_t encoder_tokens;
    uint32_t encoder_word;
    uint32_t window;
    uint32_t sinks;
    uint32_t evicted;
};

/* Adds random words, and evicts what the window passes. */
void story_lengthen(struct story *story, uint32_t tokens);
void story_set_window(struct story *story, uint32_t size, uint32_t sinks);

/* How many tokens, encoder tokens or rows the cache has had. */
uint32_t story_length(const struct story *story, const struct cache *cache);

/* What decides the values at a position of the cache. A state depends on every word so far. */
uint64_t story_word(const struct story *story, const struct cache *cache, uint32_t position);

/* A small whole number, which every dtype keeps apart from the others. The word 0 gives the initial state. */
float value_of(uint64_t word, const struct cache *cache, uint32_t role, uint32_t head, uint32_t dim);

#endif
