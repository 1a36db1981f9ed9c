#include "story.h"

#include "base/text.h"

#define ADD_TEXT(model, ...) kv_append((model)->layers, sizeof(model)->layers, __VA_ARGS__)

/* A part without heads is absent. */
struct parts {
    struct cache self;
    struct cache cross;
    struct cache states[2];
    bool mla;
};

static void add_cache(struct story_model *model, struct cache cache, uint32_t name)
{
    cache.name = name;
    model->caches[model->count++] = cache;
}

static void add_sizes(struct story_model *model, const struct cache *cache)
{
    ADD_TEXT(model, "'kv_heads': %u, 'head_dim': %u, 'value_dim': %u", cache->heads, cache->dims[0],
             cache->dims[1]);
}

static void add_states(struct story_model *model, const struct cache states[2])
{
    ADD_TEXT(model, ", 'states': [");
    for (uint32_t i = 0; i < 2 && states[i].heads; i++) {
        ADD_TEXT(model, "%s{'name': '%s', 'heads': %u, 'rows': %u, 'dim': %u, 'dtype': '%s'}", i ? ", " : "",
                 i ? "conv" : "ssm", states[i].heads, states[i].rows, states[i].dims[0],
                 kv_dtype_name(states[i].dtype));
        add_cache(model, states[i], KV_STATE(model->depth, i));
    }
    ADD_TEXT(model, "]");
}

static void add_layer(struct story_model *model, const struct parts *parts)
{
    ADD_TEXT(model, "%s{'kind': '%s'", model->depth ? ", " : "",
             parts->self.heads        ? (parts->mla ? "mla" : "attention")
             : parts->states[0].heads ? "recurrent"
             : parts->cross.heads     ? "cross_attention"
                                      : "none");
    if (parts->self.heads) {
        ADD_TEXT(model, ", 'window': %u, ", parts->self.window);
        add_sizes(model, &parts->self);
        add_cache(model, parts->self, model->depth);
    }
    if (parts->cross.heads) {
        ADD_TEXT(model, ", 'cross': {");
        add_sizes(model, &parts->cross);
        ADD_TEXT(model, "}");
        add_cache(model, parts->cross, KV_CROSS(model->depth));
    }
    if (parts->states[0].heads)
        add_states(model, parts->states);
    ADD_TEXT(model, "}");
    model->depth++;
}

static struct cache random_cache(enum cache_kind kind)
{
    struct cache cache = {kind, PICK(1, 2, 4, 6, 12), .dims = {PICK(3, 8, 20)}};
    if (kind == STATE_CACHE) {
        cache.rows = PICK(1, 3, 17);
        cache.dtype = PICK(KV_F32, KV_F16, KV_BF16);
    } else {
        cache.dims[1] = PICK(cache.dims[0], cache.dims[0], 0, 16);
        cache.window = kind == SELF_CACHE ? PICK(0, 0, 1, 7, 16) : 0;
    }
    return cache;
}

enum { ATTENDS = 1, CROSSES = 2, RECURS = 4 };

static struct parts random_parts(uint32_t wanted)
{
    struct parts parts = {.mla = random_below(4) == 0};
    if (wanted & ATTENDS)
        parts.self = random_cache(SELF_CACHE);
    if (wanted & ATTENDS && parts.mla)
        parts.self = (struct cache){SELF_CACHE, 1, {24, 0}, .window = parts.self.window};
    if (wanted & CROSSES)
        parts.cross = random_cache(CROSS_CACHE);
    for (uint32_t i = wanted & RECURS ? PICK(1, 2) : 0; i-- > 0;)
        parts.states[i] = random_cache(STATE_CACHE);
    return parts;
}

struct story_model random_story_model(void)
{
    struct story_model model = {0};
    struct parts kinds[2];
    kinds[0] = random_parts(PICK(ATTENDS, RECURS, RECURS, ATTENDS | RECURS, ATTENDS | CROSSES, 7));
    kinds[1] = random_parts(PICK(0, ATTENDS, ATTENDS, ATTENDS, RECURS, CROSSES));
    uint32_t depth = 1 + random_below(STORY_MAX_LAYERS);
    uint32_t with_a_cache = random_below(depth);
    for (uint32_t layer = 0; layer < depth; layer++)
        add_layer(&model, &kinds[layer == with_a_cache ? 0 : random_below(2)]);
    return model;
}

struct story_model plain_story_model(void)
{
    struct story_model model = {0};
    for (int layer = 0; layer < 2; layer++)
        add_layer(&model, &(struct parts){.self = {SELF_CACHE, 4, .dims = {8, 8}}});
    return model;
}

struct story_model model_with_everything(void)
{
    const struct cache ssm = {STATE_CACHE, 4, {8}, .rows = 3, .dtype = KV_F32};
    const struct cache conv = {STATE_CACHE, 1, {4}, .rows = 6, .dtype = KV_BF16};
    struct story_model model = {0};
    add_layer(&model,
              &(struct parts){{SELF_CACHE, 2, {8, 8}, .window = 7}, .cross = {CROSS_CACHE, 4, {8, 8}}});
    add_layer(&model, &(struct parts){.states = {ssm, conv}});
    add_layer(&model, &(struct parts){{SELF_CACHE, 4, .dims = {8, 8}}, .states = {ssm}});
    return model;
}

bool model_has(const struct story_model *model, enum cache_kind kind)
{
    for (uint32_t i = 0; i < model->count; i++)
        if (model->caches[i].kind == kind)
            return true;
    return false;
}

void story_lengthen(struct story *story, uint32_t tokens)
{
    assert_true(story->tokens + tokens <= STORY_MAX_TOKENS);
    while (tokens-- > 0)
        story->words[story->tokens++] = (uint32_t)random_bits() | 1;
    while (story->window && story->tokens - story->evicted > story->window)
        story->evicted++;
}

void story_set_window(struct story *story, uint32_t size, uint32_t sinks)
{
    story->window = size;
    story->sinks = sinks;
    story_lengthen(story, 0);
}

uint32_t story_length(const struct story *story, const struct cache *cache)
{
    return cache->kind == STATE_CACHE   ? cache->rows
           : cache->kind == CROSS_CACHE ? story->encoder_tokens
                                        : story->tokens;
}

uint64_t story_word(const struct story *story, const struct cache *cache, uint32_t position)
{
    if (cache->kind != STATE_CACHE)
        return scramble(position) +
               (cache->kind == CROSS_CACHE ? story->encoder_word : story->words[position]);
    uint64_t word = 0;
    for (uint32_t token = 0; token < story->tokens; token++)
        word = scramble(word + story->words[token]);
    return word ? word + position : 0;
}

float value_of(uint64_t word, const struct cache *cache, uint32_t role, uint32_t head, uint32_t dim)
{
    uint64_t address = (uint64_t)cache->name << 32 | role << 24 | head << 12 | dim;
    return word ? (float)(scramble(scramble(word) + address) % 15) - 7 : 0;
}
