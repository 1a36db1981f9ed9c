#include "stepper.h"

#include "base/error.h"
#include "base/numbers.h"
#include "base/text.h"
#include "cpu/kernels.h"
#include "layout/dtype.h"

#include <math.h>

#define SCRATCH_BYTES (256 << 10)
#define ROUNDING 0.1F /* of int8, twice over */

void stepper_choose(struct stepper *stepper, const struct story_model *model, kv_dtype dtype,
                    uint32_t most_ranks)
{
    struct naive_pool *split = &stepper->served.pool;
    *stepper = (struct stepper){.model = model, .history = PICK(0, 1, 5)};
    for (bool divides = false; !divides;) {
        *split = naive_random_split(&(struct naive_model){.layer_count = model->depth}, dtype, most_ranks);
        uint32_t splitters = split->tp / split->dp_size;
        divides = split->block <= 64;
        for (const struct cache *cache = model->caches; cache < model->caches + model->count; cache++)
            divides = divides && (cache->heads % splitters == 0 || splitters % cache->heads == 0);
    }
    split->model = NULL;
}

kv_layout *stepper_layout(const struct stepper *stepper)
{
    const struct naive_pool *split = &stepper->served.pool;
    char stages[64] = "";
    for (uint32_t stage = 0; stage < split->pp; stage++)
        kv_append(stages, sizeof stages, "%s%u", stage ? ", " : "", split->stages[stage]);
    return layout_of("{'dtype': '%s', 'tokens_per_block': %u, 'order': '%s', 'layers': [%s], 'parallel': {"
                     "'tp': %u, 'cp': %u, 'cp_interleave': %u, 'attention_dp': %s, 'dp_size': %u, "
                     "'dp_rank': %u, 'layers_per_pp': [%s]}, 'block_reuse': %s}",
                     kv_dtype_name(split->dtype), split->block, split->order, stepper->model->layers,
                     split->tp, split->cp, split->interleave, split->dp_size > 1 ? "true" : "false",
                     split->dp_size, split->dp_rank, stages, stepper->reuses ? "true" : "false");
}

void stepper_start(struct stepper *stepper, const char *name)
{
    struct naive_pool *split = &stepper->served.pool;
    kv_capacity capacity = {sizeof capacity, .tokens = 512ULL * split->cp, .staging_bytes = 4 << 20,
                            .sequences = 16, .history = stepper->history};
    split->layout = stepper_layout(stepper);
    split->rank_count = kv_layout_ranks(split->layout);
    for (uint32_t rank = 0; rank < split->rank_count; rank++) {
        kv_pool_options options = {sizeof options, &capacity, split->device ? split->device : test_device(),
                                   rank, .threads = 1};
        assert_ok(kv_pool_create(split->layout, &options, &split->ranks[rank]));
    }
    start_servers(&stepper->served, (kv_server_options){.name = name});
    stepper_hire(stepper, name);
}

void stepper_hire(struct stepper *stepper, const char *name)
{
    struct naive_pool *split = &stepper->served.pool;
    kv_step_options limits = {sizeof limits, .requests = 1, .drafts = STEPPER_MAX_PASS,
                              .tokens = 2ULL * STEPPER_MAX_PASS};
    for (uint32_t rank = 0; rank < split->rank_count; rank++) {
        if (!naive_is_in_group(split, rank))
            continue;
        struct engine_rank *engine = &stepper->engines[stepper->count++];
        engine->pool = split->ranks[rank];
        if (stepper->attaches)
            assert_ok(kv_pool_attach(
                name, &(kv_attach_options){sizeof(kv_attach_options), rank, .threads = 1}, &engine->pool));
        engine->scratch = borrow_memory(engine->pool, SCRATCH_BYTES);
        engine->hand = rank / split->tp % split->cp;
        assert_ok(kv_step_create(engine->pool, &limits, &engine->step));
    }
}

void stepper_dismiss(struct stepper *stepper)
{
    EACH_ENGINE (engine, stepper) {
        read_memory(engine->pool, &(char){0}, engine->scratch, 1); /* lets the stream finish */
        kv_step_destroy(engine->step);
        return_memory(engine->pool, engine->scratch);
        if (stepper->attaches)
            kv_pool_destroy(engine->pool);
    }
    stepper->count = 0;
}

void stepper_stop(struct stepper *stepper)
{
    assert_ok(kv_client_clear(stepper->served.client));
    EACH_ENGINE (engine, stepper)
        if (!stepper->attaches)
            assert_ok(kv_pool_clear(engine->pool, NULL));
    stepper_dismiss(stepper);
    await_pages_used(&stepper->served, 0);
    stop_serving(&stepper->served);
}

/* Some positions of one cache on one rank, in float32 as [position][head][key and value]. */
struct slab {
    const struct cache *cache;
    kv_plane_info plane;
    kv_dtype dtype; /* in which the library gets them: float32, but a state's own */
    size_t count;   /* of values */
    float *values;
    kv_array arrays[2];
};

/* False if the rank does not hold the cache. */
static bool slab_open(struct slab *slab, const struct engine_rank *engine, const struct cache *cache)
{
    *slab =
        (struct slab){cache, .plane.size = sizeof slab->plane, .dtype = cache->dtype ? cache->dtype : KV_F32};
    if (kv_pool_get_plane(engine->pool, cache->name, KV_KEY, &slab->plane) == KV_NOT_FOUND)
        return false;
    slab->values = malloc(SCRATCH_BYTES);
    assert_non_null(slab->values);
    return true;
}

static void slab_add_row(struct slab *slab, uint64_t word, uint32_t head)
{
    assert_true((slab->count + slab->cache->dims[0] + slab->cache->dims[1]) * sizeof(float) <= SCRATCH_BYTES);
    for (uint32_t role = 0; role < 2; role++)
        for (uint32_t dim = 0; dim < slab->cache->dims[role]; dim++)
            slab->values[slab->count++] =
                value_of(word, slab->cache, role, slab->plane.first_head + head, dim);
}

static void slab_add(struct slab *slab, const struct story *story, uint32_t position)
{
    uint64_t word = story_word(story, slab->cache, position);
    for (uint32_t head = 0; head < slab->plane.heads; head++)
        slab_add_row(slab, word, head);
}

/* Adds those of the positions that context parallelism deals to the rank. */
static void slab_add_own(struct slab *slab, const struct stepper *stepper, const struct engine_rank *engine,
                         const struct story *story, struct kv_range positions)
{
    const struct naive_pool *split = &stepper->served.pool;
    for (uint32_t position = (uint32_t)positions.first; position < positions.end; position++)
        if (slab->cache->kind == STATE_CACHE || position / split->interleave % split->cp == engine->hand)
            slab_add(slab, story, position);
}

static kv_layer_rows slab_rows(struct slab *slab, char *memory, uint64_t tokens)
{
    const uint32_t *dims = slab->cache->dims;
    int64_t width = kv_dtype_bytes(slab->dtype);
    int64_t row = (dims[0] + dims[1]) * width;
    slab->arrays[KV_KEY] = (kv_array){memory, row, row * slab->plane.heads};
    slab->arrays[KV_VALUE] = (kv_array){memory + dims[0] * width, row, row * slab->plane.heads};
    return (kv_layer_rows){sizeof(kv_layer_rows), tokens, slab->arrays, dims[1] ? 2 : 1, slab->dtype};
}

/* Frees the values. */
static kv_layer_rows slab_upload(struct slab *slab, const struct engine_rank *engine, uint64_t tokens)
{
    char *narrowed = zeroed(slab->count * sizeof(float));
    kv_cpu_portable.narrow(slab->dtype, slab->values, narrowed, (uint32_t)slab->count, 1);
    if (slab->count)
        write_memory(engine->pool, engine->scratch, narrowed, slab->count * kv_dtype_bytes(slab->dtype));
    free(narrowed);
    free(slab->values);
    return slab_rows(slab, engine->scratch, tokens);
}

void stepper_reserve(const struct stepper *stepper, const char *id, const struct story *story)
{
    kv_seq_options options = {sizeof options, .encoder_tokens = story->encoder_tokens,
                              .window = story->window, .sinks = story->sinks};
    EACH_ENGINE (engine, stepper)
        assert_ok(kv_seq_create(engine->pool, id, story->tokens, &options));
}

void stepper_publish(const struct stepper *stepper, const char *id)
{
    EACH_ENGINE (engine, stepper)
        assert_ok(kv_seq_publish(engine->pool, id, NULL));
}

void stepper_append(const struct stepper *stepper, const char *id, const struct story *story,
                    const struct cache *cache, uint32_t first, uint32_t end)
{
    EACH_ENGINE (engine, stepper) {
        struct slab slab;
        if (!slab_open(&slab, engine, cache))
            continue;
        slab_add_own(&slab, stepper, engine, story, (struct kv_range){first, end});
        kv_layer_rows rows = slab_upload(&slab, engine, end - first);
        assert_ok(kv_seq_append(engine->pool, id, cache->name, &rows, NULL));
    }
}

void stepper_create(const struct stepper *stepper, const char *id, const struct story *story)
{
    const struct story_model *model = stepper->model;
    stepper_reserve(stepper, id, story);
    for (const struct cache *cache = model->caches; cache < model->caches + model->count; cache++)
        if (cache->kind == CROSS_CACHE)
            stepper_append(stepper, id, story, cache, 0, story->encoder_tokens);
    stepper_publish(stepper, id);
}

static void begin(const struct stepper *stepper, const char *id, uint32_t tokens, const int32_t *parents,
                  uint8_t streams)
{
    kv_step_plan plan = {sizeof plan, 1, &id, &tokens, parents, .streams = streams ? &streams : NULL};
    EACH_ENGINE (engine, stepper)
        assert_ok(kv_step_begin(engine->step, &plan, NULL));
}

void stepper_begin(const struct stepper *stepper, const char *id, uint32_t tokens, bool streams)
{
    begin(stepper, id, tokens, NULL, streams);
}

static void set_states(const struct engine_rank *engine, struct slab *slab, const struct story *stories,
                       uint32_t count)
{
    const struct cache *cache = slab->cache;
    for (const struct story *story = stories; story < stories + count; story++)
        for (uint32_t head = 0; head < slab->plane.heads; head++)
            for (uint32_t row = 0; row < cache->rows; row++)
                slab_add_row(slab, story_word(story, cache, row), head);
    slab_upload(slab, engine, cache->rows);
    assert_ok(kv_step_set_state(engine->step, cache->name, engine->scratch, 0, NULL));
}

/* Gives the pass the last tokens of each story, or the state after each. */
static void feed(const struct stepper *stepper, const struct cache *cache, const struct story *stories,
                 uint32_t count, uint32_t tokens)
{
    EACH_ENGINE (engine, stepper) {
        struct slab slab;
        if (cache->kind == CROSS_CACHE || !slab_open(&slab, engine, cache))
            continue;
        if (cache->kind == STATE_CACHE) {
            set_states(engine, &slab, stories, count);
            continue;
        }
        for (const struct story *story = stories; story < stories + count; story++)
            for (uint32_t position = story->tokens - tokens; position < story->tokens; position++)
                slab_add(&slab, story, position);
        kv_layer_rows rows = slab_upload(&slab, engine, (uint64_t)count * tokens);
        assert_ok(kv_step_append(engine->step, cache->name, &rows, NULL));
    }
}

void stepper_feed(const struct stepper *stepper, const struct cache *cache, const struct story *story,
                  uint32_t tokens)
{
    feed(stepper, cache, story, 1, tokens);
}

void stepper_end(const struct stepper *stepper)
{
    EACH_ENGINE (engine, stepper)
        assert_ok(kv_step_end(engine->step, NULL));
}

void stepper_pass(const struct stepper *stepper, const char *id, const struct story *story, uint32_t tokens)
{
    stepper_begin(stepper, id, tokens, false);
    for (uint32_t i = 0; i < stepper->model->count; i++)
        stepper_feed(stepper, &stepper->model->caches[i], story, tokens);
    stepper_end(stepper);
}

void stepper_draft(const struct stepper *stepper, const char *id, const struct story *story, uint32_t tokens)
{
    struct story nodes[6];
    int32_t parents[COUNT(nodes)];
    assert_true(2ULL * tokens <= COUNT(nodes));
    for (uint32_t node = 0; node < 2 * tokens; node++) {
        parents[node] = (int32_t)(node / 2 * 2) - 1;
        nodes[node] = *story;
        nodes[node].tokens = story->tokens - tokens + node / 2 + 1;
        nodes[node].words[nodes[node].tokens - 1] += node % 2 ? 0 : 2;
    }
    begin(stepper, id, 2 * tokens, parents, false);
    for (uint32_t i = 0; i < stepper->model->count; i++)
        feed(stepper, &stepper->model->caches[i], nodes, 2 * tokens, 1);
    stepper_end(stepper);
}

void stepper_accept(const struct stepper *stepper, const char *id, uint32_t tokens)
{
    int32_t leaf = 2 * (int32_t)tokens - 1;
    EACH_ENGINE (engine, stepper)
        assert_ok(kv_step_commit(engine->step, &id, &leaf, 1, NULL));
}

void stepper_pop(const struct stepper *stepper, const char *id, uint32_t tokens)
{
    EACH_ENGINE (engine, stepper)
        assert_ok(kv_seq_pop(engine->pool, id, tokens, NULL));
}

void stepper_fork(const struct stepper *stepper, const char *parent, const char *child, uint64_t tokens)
{
    uint64_t generation = random_bits() | 1;
    EACH_ENGINE (engine, stepper)
        assert_ok(kv_seq_fork(engine->pool, parent, child, tokens, generation));
}

void stepper_remove(const struct stepper *stepper, const char *id)
{
    EACH_ENGINE (engine, stepper)
        assert_ok(kv_seq_remove(engine->pool, id, NULL));
}

void stepper_write(const struct stepper *stepper, const char *id, const struct story *story,
                   const struct cache *cache, uint32_t position, float error)
{
    uint32_t head = random_below(cache->heads);
    uint32_t row = cache->dims[0] + cache->dims[1];
    uint32_t in_row = random_below(row);
    EACH_ENGINE (engine, stepper) {
        struct slab slab;
        if (!slab_open(&slab, engine, cache))
            continue;
        slab_add_own(&slab, stepper, engine, story, (struct kv_range){position, position + 1});
        if (slab.count && head - slab.plane.first_head < slab.plane.heads)
            slab.values[(head - slab.plane.first_head) * row + in_row] += error;
        kv_layer_rows rows = slab_upload(&slab, engine, 1);
        assert_ok(kv_seq_write(engine->pool, id, cache->name, position, &rows, NULL));
    }
}

struct comparison {
    const struct stepper *stepper;
    const struct engine_rank *engine;
    const char *id;
    const struct story *story;
};

static kv_status compare_run(const struct comparison *of, struct slab *slab, struct kv_range positions)
{
    kv_pool *pool = of->engine->pool;
    slab->count = 0;
    slab_add_own(slab, of->stepper, of->engine, of->story, positions);
    if (!slab->count)
        return KV_OK;
    size_t bytes = slab->count * kv_dtype_bytes(slab->dtype);
    char *memory = borrow_memory(pool, bytes);
    char *stored = zeroed(bytes);
    float *found = zeroed(slab->count * sizeof(float));
    kv_layer_rows rows = slab_rows(slab, memory, kv_range_length(positions));
    kv_status status = kv_seq_read(pool, of->id, slab->cache->name, positions.first, &rows, NULL);
    read_memory(pool, stored, memory, bytes);
    kv_cpu_portable.widen(slab->dtype, stored, found, (uint32_t)slab->count, 1);
    for (size_t i = 0; i < slab->count && !status; i++)
        if (!(fabsf(found[i] - slab->values[i]) < ROUNDING))
            status = kv_fail(KV_DAMAGED, "value %zu from position %u on is %g, not %g", i,
                             (unsigned)positions.first, (double)found[i], (double)slab->values[i]);
    return_memory(pool, memory);
    free(stored);
    free(found);
    return status;
}

static kv_status compare_cache(const struct comparison *of, struct slab *slab)
{
    const struct story *story = of->story;
    const struct cache *cache = slab->cache;
    if (cache->kind != SELF_CACHE)
        return compare_run(of, slab, (struct kv_range){0, story_length(story, cache)});

    kv_pages_info retained = {.size = sizeof retained};
    KV_TRY(kv_seq_get_pages(of->engine->pool, of->id, cache->name, NULL, 0, &retained));
    uint64_t needed = story->sinks + story->evicted;
    if (cache->window && story->tokens >= cache->window)
        needed = kv_max(needed, story->tokens + 1 - cache->window);
    if (retained.first_token > needed)
        return kv_fail(KV_DAMAGED, "the tokens before %u are gone", (unsigned)retained.first_token);
    KV_TRY(compare_run(of, slab, (struct kv_range){0, kv_min(story->sinks, story->tokens)}));
    return compare_run(of, slab, (struct kv_range){retained.first_token, story->tokens});
}

static kv_status compare_rank(const struct comparison *of)
{
    const struct story *story = of->story;
    const struct story_model *model = of->stepper->model;
    kv_seq_info info = {.size = sizeof info};
    KV_TRY(kv_seq_get_info(of->engine->pool, of->id, &info));
    if (info.tokens != story->tokens || info.evicted != story->evicted || info.window != story->window ||
        info.sinks != story->sinks || info.encoder_tokens != story->encoder_tokens)
        return kv_fail(KV_DAMAGED,
                       "it has %u tokens and %u evicted, not %u and %u; or another window or encoder",
                       (unsigned)info.tokens, (unsigned)info.evicted, story->tokens, story->evicted);
    for (const struct cache *cache = model->caches; cache < model->caches + model->count; cache++) {
        struct slab slab;
        if (!slab_open(&slab, of->engine, cache))
            continue;
        kv_status status = compare_cache(of, &slab);
        free(slab.values);
        KV_TRY_IN(status, "cache %#x", cache->name);
    }
    return KV_OK;
}

kv_status stepper_compare(const struct stepper *stepper, const char *id, const struct story *story)
{
    const struct naive_pool *split = &stepper->served.pool;
    EACH_ENGINE (engine, stepper)
        KV_TRY_IN(compare_rank(&(struct comparison){stepper, engine, id, story}),
                  "'%s' on engine %d of TP %u, PP %u, CP %u by %u, block %u, %s", id,
                  (int)(engine - stepper->engines), split->tp, split->pp, split->cp, split->interleave,
                  split->block, kv_dtype_name(split->dtype));
    return KV_OK;
}

struct digest digest_of(kv_client *client, const char *id)
{
    struct digest digest;
    kv_descriptor *described = NULL;
    assert_ok(kv_client_describe_seq(client, id, &described));
    kv_copy_text(digest.text, sizeof digest.text, string_at(described, "seq.digest"));
    kv_descriptor_free(described);
    return digest;
}
