#include "tier/tiered.h"

#include "c/served.h"
#include "pool/host_tier.h"

#include <unistd.h>

struct tiered tiered;

#ifdef HAVE_CUDA
#include "gpu/engine.h"

static struct engine engine;
static _Atomic bool is_stalled;

int start_tier_tests(void **state)
{
    if (!tests_run_on_gpu())
        return enter_scratch_folder(state);
    if (start_driver(state))
        return -1;
    engine_start(&engine, 0);
    tiered.stream = engine.stream;
    return 0;
}

int stop_tier_tests(void **state)
{
    if (tiered.stream)
        engine_stop(&engine);
    return leave_scratch_folder(state);
}

void stall_stream(void)
{
    assert_ok(kv_stream_await(tiered.pool, tiered.stream));
    engine_stall(&engine);
    is_stalled = true;
}

void free_stream(void)
{
    if (is_stalled) {
        is_stalled = false;
        engine_resume(&engine);
    }
}
#else
int start_tier_tests(void **state)
{
    return enter_scratch_folder(state);
}

int stop_tier_tests(void **state)
{
    return leave_scratch_folder(state);
}

void free_stream(void)
{
}
#endif

#define OR(given, fallback) ((given) ? (given) : (fallback))

kv_status create_tiered(struct tiered_options options, kv_pool **pool)
{
    kv_layout *layout = layout_of(
        "{'dtype': '%s', 'tokens_per_block': %u, 'order': '%s', 'block_reuse': %s, 'layers': [%s], "
        "'parallel': {%s}}",
        OR(options.dtype, "bf16"), OR(options.block, 4), OR(options.order, "blkhn"),
        options.without_reuse ? "false" : "true", OR(options.layers, FULL_LAYER), OR(options.parallel, ""));
    kv_capacity capacity = {sizeof capacity, OR(options.tokens, 64), .staging_bytes = 4 * KV_MIB,
                            .history = 1,
                            .host_tokens = options.without_tier ? 0 : OR(options.host_tokens, 256)};
    kv_pool_options wishes = {sizeof wishes, &capacity,    tests_run_on_gpu() ? "cuda:0" : "cpu",
                              options.rank,  .threads = 2, .eviction = options.eviction};
    kv_status status = kv_pool_create(layout, &wishes, pool);
    kv_layout_free(layout);
    return status;
}

void open_tiered_with(struct tiered_options options)
{
    assert_ok(create_tiered(options, &tiered.pool));
    teller_open(&tiered.teller, tiered.pool, tiered.stream);
}

void serve_tiered(void)
{
    kv_server_options options = {sizeof options, .name = "tiered"};
    assert_ok(kv_server_start(tiered.pool, &options, &tiered.server));
    assert_ok(kv_client_open(options.name, NULL, &tiered.client));
}

int close_tiered(void **state)
{
    (void)state;
    free_stream();
    if (!tiered.pool)
        return 0;
    if (tiered.server) {
        kv_client_close(tiered.client);
        assert_ok(kv_server_stop(tiered.server));
        kv_server_free(tiered.server);
    }
    teller_close(&tiered.teller);
    assert_ok(kv_pool_clear(tiered.pool, tiered.stream));
    assert_ok(kv_stream_await(tiered.pool, tiered.stream));
    await_mover();

    uint64_t total;
    uint64_t used;
    kv_reuse_info info = tier_info();
    kv_pool_get_usage(tiered.pool, &total, &used);
    kv_pool_destroy(tiered.pool);
    tiered = (struct tiered){.stream = tiered.stream};
    assert_int_equal(used + info.cached_pages, 0);
    assert_int_equal(info.host_pages_used + info.host_cached_pages, 0);
    return 0;
}

kv_reuse_info tier_info(void)
{
    kv_reuse_info info = {.size = sizeof info};
    assert_ok(kv_pool_get_reuse_info(tiered.pool, &info));
    return info;
}

static bool mover_has_work(kv_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    bool has_work = pool->tier && !kv_list_is_empty(&pool->tier->moves);
    KV_EACH_SHELF (shelf, pool) {
        const struct kv_pages *pages = kv_pool_shelf(pool, false, shelf);
        has_work = has_work || pages->unsaved_count || pages->saving_count;
        for (uint32_t i = 0; i < pages->retiring_count; i++)
            has_work = has_work || kv_pages_key(pages, pages->retiring[i]);
    }
    pthread_mutex_unlock(&pool->lock);
    return has_work;
}

void await_mover(void)
{
    for (int64_t began = kv_now(); mover_has_work(tiered.pool); usleep(200))
        assert_true(kv_now() - began < 20 * KV_SECOND);
}

void evict_everything(void)
{
    kv_pool *pool = tiered.pool;
    await_mover();
    assert_ok(kv_stream_await(pool, tiered.stream));
    bool is_unused = true;
    pthread_mutex_lock(&pool->lock);
    KV_EACH_SHELF (shelf, pool) {
        struct kv_pages *pages = kv_pool_shelf(pool, false, shelf);
        uint32_t count = kv_pages_available(pages);
        uint32_t *ids = zeroed((count + 1) * sizeof *ids);
        kv_pages_take(pages, ids, count);
        kv_pages_release(pages, ids, count, 0);
        is_unused = is_unused && count == pages->total;
        free(ids);
    }
    pthread_mutex_unlock(&pool->lock);
    if (is_unused)
        fill_memory(pool, 0xA5);
}

kv_prefix tell(struct tale *tale, uint32_t tokens)
{
    kv_prefix found;
    assert_ok(tale_claim(&tiered.teller, tale, tokens, &found));
    assert_ok(tale_open(&tiered.teller, tale));
    assert_ok(tale_check(&tiered.teller, tale));
    if (tale->tokens < tokens)
        assert_ok(tale_grow(&tiered.teller, tale, tokens - tale->tokens));
    return found;
}

kv_prefix tell_once(uint64_t theme, uint32_t tokens)
{
    struct tale tale = tale_of("once", theme);
    kv_prefix found = tell(&tale, tokens);
    remove_tale(&tale);
    return found;
}

void pause_tale(const struct tale *tale)
{
    assert_ok(kv_seq_pause(tiered.pool, tale->id, tiered.stream));
}

void remove_tale(const struct tale *tale)
{
    assert_ok(kv_seq_remove(tiered.pool, tale->id, tiered.stream));
}

void assert_comes_back(const struct tale *tale)
{
    assert_ok(kv_seq_resume(tiered.pool, tale->id));
    assert_ok(tale_check(&tiered.teller, tale));
}
