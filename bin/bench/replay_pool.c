/* Serves a trace's requests one at a time, as an engine would. A token of the pool stands for a block of the
 * trace, and its key is that block's number, so every hit can be checked. */
#include "bench/bench.h"
#include "bench/replay.h"

#include <kv/prefix.h>
#include <stdlib.h>

#define SEQUENCE "request"

struct engine {
    kv_pool *pool;
    kv_plane_info keys;
    uint32_t *pages;
    struct replay_outcome outcome;
};

static kv_pool *create_pool(uint32_t blocks, const char *policy)
{
    static const uint32_t one = 1;
    kv_layout_options geometry = {sizeof geometry,     .kv_heads = {&one, 1}, .head_dim = {&one, 1},
                                  .layers = 1,         .tokens_per_block = 1, .dtype = KV_F32,
                                  .block_reuse = KV_ON};
    kv_capacity room = {sizeof room, .tokens = blocks};
    kv_pool_options options = {sizeof options, &room, "cpu", .threads = 1, .eviction = policy};
    kv_layout *layout = NULL;
    kv_pool *pool = NULL;
    exit_on_failure(kv_layout_create(&geometry, &layout));
    exit_on_failure(kv_pool_create(layout, &options, &pool));
    kv_layout_free(layout);
    return pool;
}

static int32_t *key_of(const struct engine *engine, size_t block)
{
    return (void *)((char *)engine->keys.base + engine->pages[block] * engine->keys.page_stride);
}

static void serve(struct engine *engine, const int32_t *blocks, size_t count)
{
    kv_token_ids ids = {sizeof ids, .ids = blocks, .count = count};
    kv_seq_options options = {sizeof options, .token_ids = &ids};
    kv_prefix found = {.size = sizeof found};
    kv_pages_info table = {.size = sizeof table};
    exit_on_failure(kv_prefix_claim(engine->pool, SEQUENCE, &options, count, &found, NULL));
    if (found.tokens < count)
        exit_on_failure(kv_seq_extend(engine->pool, SEQUENCE, count - found.tokens, 0, NULL));
    exit_on_failure(kv_seq_get_pages(engine->pool, SEQUENCE, 0, engine->pages, count, &table));

    for (size_t i = 0; i < found.tokens; i++)
        engine->outcome.wrong += *key_of(engine, i) != blocks[i];
    for (size_t i = found.tokens; i < count; i++)
        *key_of(engine, i) = blocks[i];

    exit_on_failure(kv_seq_publish(engine->pool, SEQUENCE, NULL));
    exit_on_failure(kv_seq_remove(engine->pool, SEQUENCE, NULL));
    engine->outcome.hits += found.tokens;
    engine->outcome.blocks += count;
}

struct replay_outcome replay_in_pool(const struct trace *trace, uint32_t cache_blocks, const char *policy)
{
    struct engine engine = {.pool = create_pool(cache_blocks, policy),
                            .keys = {.size = sizeof engine.keys},
                            .pages = allocate(cache_blocks, sizeof *engine.pages)};
    exit_on_failure(kv_pool_get_plane(engine.pool, 0, KV_KEY, &engine.keys));

    double start = now_seconds();
    for (size_t number = 0; number < trace->requests; number++) {
        struct request request = request_at(trace, number, cache_blocks);
        if (request.count)
            serve(&engine, trace->blocks + request.first, request.count);
    }
    engine.outcome.seconds = now_seconds() - start;

    kv_pool_destroy(engine.pool);
    free(engine.pages);
    return engine.outcome;
}
