#include "rig.h"

#include "lora/cache.h"

#define PASSING_REQUEST 987654321

struct rig rig;

static struct setup with_defaults(struct setup setup)
{
    static const kv_module_shape shapes[] = {
        {sizeof *shapes, KV_ATTN_Q, .in = 16, .out = 16},
        {sizeof *shapes, KV_ATTN_V, .in = 16, .out = 16},
    };
    if (!setup.shapes) {
        setup.shapes = shapes;
        setup.shape_count = COUNT(shapes);
        setup.max_rank = PAGE_RANK;
        setup.optimal_rank = 1;
    }
    setup.layers = setup.layers ? setup.layers : 4;
    setup.tp = setup.tp ? setup.tp : 1;
    setup.pp = setup.pp ? setup.pp : 1;
    setup.dtype = setup.dtype ? setup.dtype : KV_BF16;
    setup.options.size = sizeof setup.options;
    setup.batch.size = sizeof setup.batch;
    setup.batch.rows = setup.batch.rows ? setup.batch.rows : 64;
    return setup;
}

void open_rig_as(struct setup setup)
{
    rig.setup = setup = with_defaults(setup);
    kv_layout *layout = layout_of("{'layers': [{'count': %u, 'kv_heads': 1, 'head_dim': 16}], "
                                  "'parallel': {'tp': %u, 'pp': %u}}",
                                  setup.layers, setup.tp, setup.pp);
    kv_lora_model_options model = {sizeof model,         .shapes = setup.shapes, setup.shape_count,
                                   .dtype = setup.dtype, setup.max_rank,         setup.optimal_rank};
    kv_capacity capacity = {sizeof capacity, .tokens = 1};
    kv_pool_options pool = {sizeof pool, &capacity, test_device(), setup.rank, .threads = 2};
    assert_ok(kv_lora_model_create(layout, &model, &rig.model));
    assert_ok(kv_pool_create(layout, &pool, &rig.pool));
    kv_layout_free(layout);

    rig.geometry.size = sizeof rig.geometry;
    assert_ok(kv_lora_model_get_geometry(rig.model, setup.rank, &rig.geometry));
    kv_lora_options *options = &rig.setup.options;
    if (!kv_tier_size_is_set(options->host))
        options->host.bytes = setup.host_pages * rig.geometry.page_bytes;
    if (!kv_tier_size_is_set(options->device))
        options->device.bytes = setup.device_pages * rig.geometry.page_bytes;
    assert_ok(reopen_cache(*options));
}

void close_cache(void)
{
    kv_lora_batch_destroy(rig.batch);
    kv_lora_cache_destroy(rig.cache);
    rig.batch = NULL;
    rig.cache = NULL;
}

kv_status reopen_cache(kv_lora_options options)
{
    close_cache();
    options.size = sizeof options;
    KV_TRY(kv_lora_cache_create(rig.pool, rig.model, &options, &rig.cache));
    return kv_lora_batch_create(rig.cache, &rig.setup.batch, &rig.batch);
}

int close_rig(void **state)
{
    (void)state;
    close_cache();
    free_all_weights();
    kv_pool_destroy(rig.pool);
    kv_lora_model_free(rig.model);
    rig = (struct rig){.stream = rig.stream};
    return 0;
}

const kv_module_shape *shape_of(uint32_t module)
{
    const kv_module_shape *shape = rig.setup.shapes;
    while (shape->module != module)
        shape++;
    return shape;
}

uint32_t experts_of(const kv_module_shape *shape)
{
    return shape->experts ? shape->experts : 1;
}

/* Returns the length of the rank's share of one side, and finds where `index` of it lies in the whole. */
static uint32_t walk_share(const kv_module_shape *shape, kv_tp_split side, uint32_t index, uint32_t *whole)
{
    uint32_t length = side == KV_SPLIT_IN ? shape->in : shape->out;
    *whole = index;
    if (shape->split != side)
        return length;
    uint32_t tp = rig.setup.tp;
    uint32_t taken = 0;
    for (uint32_t i = 0, start = 0; start < length; i++) {
        kv_module_part part = shape->parts[i].length ? shape->parts[i] : (kv_module_part){length, 0};
        uint32_t replicas = part.heads && part.heads < tp ? tp / part.heads : 1;
        uint32_t count = part.length * replicas / tp;
        if (index >= taken)
            *whole = start + rig.setup.rank % tp / replicas * count + index - taken;
        taken += count;
        start += part.length;
    }
    return taken;
}

uint32_t share_length(const kv_module_shape *shape, kv_tp_split side)
{
    return walk_share(shape, side, 0, &(uint32_t){0});
}

uint32_t whole_index(const kv_module_shape *shape, kv_tp_split side, uint32_t index)
{
    uint32_t whole;
    walk_share(shape, side, index, &whole);
    return whole;
}

bool holds_layer(uint32_t layer)
{
    return layer * rig.setup.pp / rig.setup.layers == rig.setup.rank / rig.setup.tp;
}

static kv_lora_source source_of(struct weights *weights, uint64_t flags)
{
    kv_lora_source source = {sizeof source, .flags = flags & ~FROM_FILES};
    if (weights && flags & FROM_FILES)
        source.path = weights_path(weights);
    else if (weights)
        source.adapter = weights->adapter;
    return source;
}

kv_status load(const char *task, struct weights *weights, uint64_t flags)
{
    kv_lora_source source = source_of(weights, flags);
    return kv_lora_load(rig.cache, task, &source);
}

kv_status add(uint64_t request, const char *task, struct weights *weights, uint64_t flags)
{
    kv_lora_source source = source_of(weights, flags);
    return kv_lora_add_request(rig.cache, request, task, &source);
}

void mark(uint64_t request, kv_request_state state)
{
    assert_ok(kv_lora_mark(rig.cache, request, NULL, state, rig.stream));
}

kv_status ensure(uint64_t request, const struct weights *expected, uint64_t flags)
{
    const kv_lora_table *table;
    KV_TRY(kv_lora_ensure(rig.batch, &(kv_lora_entry){request, 1}, 1, flags, &table, rig.stream));
    assert_int_equal(count_wrong_in_table(expected, table), 0);
    return KV_OK;
}

void serve_once(const char *task, const struct weights *expected)
{
    assert_ok(add(PASSING_REQUEST, task, NULL, 0));
    assert_ok(ensure(PASSING_REQUEST, expected, 0));
    mark(PASSING_REQUEST, KV_REQUEST_DONE);
}

static bool is_working(const kv_lora_cache *cache)
{
    KV_EACH (node, &cache->tasks) {
        const struct kv_lora_task *task = KV_CONTAINER(node, struct kv_lora_task, in_cache);
        const struct kv_stay *stay = task->content ? &task->content->stays[KV_DEVICE_TIER] : NULL;
        if (!kv_list_is_empty(&task->loads) || (stay && stay->taken && !stay->has_arrived))
            return true;
    }
    return false;
}

void settle(void)
{
    struct kv_deadline deadline = kv_deadline_in(60 * KV_SECOND, -1);
    bool is_in_time = true;
    kv_lora_lock(rig.cache);
    while (is_in_time && is_working(rig.cache))
        is_in_time = kv_lora_await_progress(rig.cache, deadline);
    kv_lora_unlock(rig.cache, KV_OK);
    assert_true(is_in_time);
}

kv_task_info task_info(const char *task)
{
    kv_task_info info = {.size = sizeof info};
    assert_ok(kv_lora_get_task(rig.cache, task, &info));
    return info;
}

kv_lora_info cache_info(void)
{
    kv_lora_info info = {.size = sizeof info};
    assert_ok(kv_lora_get_info(rig.cache, &info));
    return info;
}

struct letters tasks_that_are(uint64_t states)
{
    struct letters letters = {""};
    for (char id[] = "a", *next = letters.text; *id <= 'z'; id[0]++)
        if ((task_info(id).state & states) == states)
            *next++ = *id;
    return letters;
}
