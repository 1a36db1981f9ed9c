/* Calls that are refused, and a cache that is disabled and refuses none. */
#include "product.h"

#include <math.h>

static void count_request(void *count, const char *task, uint64_t request)
{
    (void)task, (void)request;
    ++*(size_t *)count;
}

static void a_disabled_cache_accepts_every_call(void **state)
{
    (void)state;
    open_rig(.host_pages = 1);
    assert_true(kv_lora_is_enabled(rig.cache));
    close_cache();
    assert_ok(kv_lora_cache_check(NULL, NULL, false));
    assert_ok(kv_lora_cache_create(rig.pool, NULL, NULL, &rig.cache));
    assert_ok(kv_lora_batch_create(rig.cache, NULL, &rig.batch));
    assert_false(kv_lora_is_enabled(rig.cache));

    struct weights *weights = weights_of_pages(1);
    assert_ok(load("a", weights, KV_LORA_PIN));
    assert_ok(add(1, "a", weights, KV_LORA_PREFETCH));
    assert_ok(add(2, "unknown", NULL, 0));
    assert_ok(kv_lora_mark(rig.cache, 2, "unknown", KV_REQUEST_PAUSED, NULL));
    assert_ok(kv_lora_reset_device(rig.cache, NULL));
    assert_ok(kv_lora_pin(rig.cache, "unknown", true));
    assert_ok(kv_lora_evict(rig.cache, "unknown"));

    const kv_lora_table stale = {0};
    const kv_lora_table *tables[] = {&stale, &stale};
    struct product product = product_create(0, KV_ATTN_Q, .tokens = 2);
    assert_ok(
        kv_lora_ensure(rig.batch, (kv_lora_entry[]){{1, 1}, {9, 1}}, 2, KV_LORA_RESET_DEVICE, tables, NULL));
    assert_true(!tables[0] && !tables[1]);
    assert_ok(product_apply(&product, rig.batch, NULL));
    assert_product(&product, NULL);
    product_free(&product);
}

static void a_disabled_cache_has_no_tasks_and_no_limit(void **state)
{
    (void)state;
    open_rig(.host_pages = 1);
    close_cache();
    assert_ok(kv_lora_cache_create(rig.pool, NULL, NULL, &rig.cache));
    assert_ok(add(1, "a", weights_of_pages(1), 0));
    size_t requests = 0;
    assert_ok(kv_lora_list_requests(rig.cache, KV_REQUEST_ACTIVE, count_request, &requests));
    assert_int_equal(requests, 0);
    assert_int_equal(task_info("a").state, 0);
    assert_int_equal(cache_info().host.pages, UINT64_MAX);
    assert_int_equal(cache_info().device.pages, UINT64_MAX);

    kv_descriptor *descriptor;
    kv_lora_model *model;
    assert_ok(kv_lora_describe(rig.cache, &descriptor));
    assert_fails(kv_lora_model_from_descriptor(descriptor, &model), KV_DISABLED, "");
    kv_descriptor_free(descriptor);
}

#define assert_no_cache(status, naming, ...) \
    assert_fails(reopen_cache((kv_lora_options){__VA_ARGS__}), status, naming)

static void bad_sizes_and_options(void **state)
{
    (void)state;
    open_rig(.host_pages = 1);
    assert_no_cache(KV_INVALID, "host tier only one of", .host = {1, 1, 0});
    assert_no_cache(KV_INVALID, "device tier's share is 1", .device.share = 1);
    assert_no_cache(KV_INVALID, "share is -0.5", .host.share = -0.5);
    assert_no_cache(KV_INVALID, "share is nan", .host.share = NAN);
    assert_no_cache(KV_TOO_LARGE, "host tier would have", .host.bytes = UINT64_MAX);
    assert_no_cache(KV_TOO_LARGE, "device tier would have", .host.bytes = 1,
                    .device.module_layers = UINT64_MAX);
    assert_no_cache(KV_INVALID, "upload_threads", .upload_threads = 257);
    assert_no_cache(KV_INVALID, "timeout", .timeout = -1);

    kv_lora_options options = {sizeof options, .host.bytes = UINT64_MAX};
    assert_fails(kv_lora_cache_check(rig.model, &options, false), KV_NO_MEMORY, "host memory");
    options = (kv_lora_options){sizeof options, .host.bytes = 1, .device.bytes = UINT64_MAX};
    assert_fails(kv_lora_cache_check(rig.model, &options, false), KV_NO_MEMORY, "host memory");
    assert_ok(kv_lora_cache_check(rig.model, &options, true));
}

static void a_model_or_an_adapter_of_another_layout(void **state)
{
    (void)state;
    open_rig(.host_pages = 1);
    static const float values[16] = {1};
    kv_layout *layout = layout_of("{'layers': [{'count': 3, 'kv_heads': 1, 'head_dim': 16}]}");
    kv_lora_model_options options = {sizeof options, .shapes = rig.setup.shapes, rig.setup.shape_count};
    kv_adapter_module module = {sizeof module, 0, KV_ATTN_Q, 1, KV_F32, .a = values, values};
    kv_lora_source source = {.size = sizeof source};
    kv_lora_model *model;
    kv_lora_cache *cache;
    assert_ok(kv_lora_model_create(layout, &options, &model));
    assert_ok(kv_adapter_create(model, &module, 1, NULL, &source.adapter));
    assert_fails(kv_lora_cache_create(rig.pool, model, NULL, &cache), KV_MISMATCH, "with 3 layers");
    assert_fails(kv_lora_load(rig.cache, "a", &source), KV_MISMATCH, "another model");
    assert_fails(kv_lora_add_request(rig.cache, 1, "a", &source), KV_MISMATCH, "another model");
    kv_adapter_free(source.adapter);
    kv_lora_model_free(model);
    kv_layout_free(layout);
}

static void bad_ids_sources_and_states(void **state)
{
    (void)state;
    open_rig(.host_pages = 1);
    struct weights *weights = weights_of_pages(1);
    char long_id[1024] = "";
    memset(long_id, 'x', sizeof long_id - 1);
    assert_fails(load("", weights, 0), KV_INVALID, "task id");
    assert_fails(add(1, long_id, weights, 0), KV_INVALID, "task id");
    assert_fails(kv_lora_mark(rig.cache, 1, "a\nb", KV_REQUEST_ACTIVE, NULL), KV_INVALID, "task id");
    assert_fails(add(KV_NO_ADAPTER, "a", weights, 0), KV_INVALID, "KV_NO_ADAPTER");
    assert_fails(add(1, NULL, weights, 0), KV_INVALID, "no task id");
    assert_fails(add(1, "a", weights, 8), KV_INVALID, "flags");
    assert_fails(kv_lora_load(rig.cache, "a", NULL), KV_NOT_CACHED, "task 'a'");
    kv_lora_source both = {sizeof both, .adapter = weights->adapter, "path"};
    assert_fails(kv_lora_load(rig.cache, "a", &both), KV_INVALID, "not both");
    assert_fails(kv_lora_mark(rig.cache, 1, "a", 0, NULL), KV_INVALID, "no state");
    size_t requests = 0;
    assert_fails(kv_lora_list_requests(rig.cache, KV_REQUEST_DONE, count_request, &requests), KV_INVALID,
                 "only active");
    assert_ok(kv_lora_list_requests(rig.cache, KV_REQUEST_ACTIVE, count_request, &requests));
    assert_int_equal(requests + cache_info().host.tasks, 0);
}

static void missing_arguments(void **state)
{
    (void)state;
    open_rig(.host_pages = 1);
    kv_lora_cache *cache;
    assert_fails(kv_lora_cache_create(NULL, rig.model, NULL, &cache), KV_INVALID, "pool is NULL");
    assert_fails(kv_lora_cache_create(rig.pool, rig.model, NULL, NULL), KV_INVALID, "cache is NULL");
    assert_fails(kv_lora_load(NULL, "a", NULL), KV_INVALID, "cache is NULL");
    assert_fails(kv_lora_load(rig.cache, NULL, NULL), KV_INVALID, "task is NULL");
    assert_fails(kv_lora_add_request(NULL, 1, "a", NULL), KV_INVALID, "cache is NULL");
    assert_fails(kv_lora_mark(NULL, 1, "a", KV_REQUEST_DONE, NULL), KV_INVALID, "cache is NULL");
    assert_fails(kv_lora_reset_device(NULL, NULL), KV_INVALID, "cache is NULL");
    assert_fails(kv_lora_pin(rig.cache, NULL, true), KV_INVALID, "task is NULL");
    assert_fails(kv_lora_evict(rig.cache, NULL), KV_INVALID, "task is NULL");
    assert_fails(kv_lora_get_task(rig.cache, "a", NULL), KV_INVALID, "info is NULL");
    assert_fails(kv_lora_get_info(rig.cache, &(kv_lora_info){0}), KV_INVALID, "size");
    assert_fails(kv_lora_list_requests(rig.cache, KV_REQUEST_ACTIVE, NULL, NULL), KV_INVALID,
                 "visit is NULL");
    assert_fails(kv_lora_describe(rig.cache, NULL), KV_INVALID, "descriptor is NULL");
    assert_fails(kv_lora_batch_create(rig.cache, NULL, NULL), KV_INVALID, "batch is NULL");
    assert_fails(kv_lora_ensure(NULL, NULL, 0, 0, NULL, NULL), KV_INVALID, "batch is NULL");
    assert_fails(kv_lora_ensure(rig.batch, NULL, 1, 0, NULL, NULL), KV_INVALID, "entries is NULL");
    assert_fails(kv_lora_apply(rig.batch, 0, KV_ATTN_Q, NULL, NULL), KV_INVALID, "call is NULL");
    assert_ok(kv_lora_ensure(rig.batch, NULL, 0, 0, NULL, NULL));
    assert_null(kv_lora_lookup(NULL, 0, KV_ATTN_Q));
    assert_false(kv_lora_is_enabled(NULL));
    kv_lora_batch_destroy(NULL);
    kv_lora_cache_destroy(NULL);
}

static void batches_beyond_their_limits(void **state)
{
    (void)state;
    open_rig(.host_pages = 1, .batch = {.requests = 2, .rows = 4});
    const kv_lora_entry entries[] = {{KV_NO_ADAPTER, 4}, {KV_NO_ADAPTER, 1}, {KV_NO_ADAPTER, UINT64_MAX}};
    assert_ok(kv_lora_ensure(rig.batch, entries, 1, 0, NULL, NULL));
    assert_fails(kv_lora_ensure(rig.batch, entries, 2, 0, NULL, NULL), KV_TOO_LARGE, "have 5 rows");
    assert_fails(kv_lora_ensure(rig.batch, entries + 1, 2, 0, NULL, NULL), KV_TOO_LARGE, "rows");
    assert_fails(kv_lora_ensure(rig.batch, entries, 3, 0, NULL, NULL), KV_TOO_LARGE, "for 2 requests");
    assert_fails(kv_lora_ensure(rig.batch, entries, 1, 4, NULL, NULL), KV_INVALID, "flags");
    assert_ok(kv_lora_mark(rig.cache, 1, "a", KV_REQUEST_ACTIVE, NULL));
    assert_fails(ensure(1, NULL, KV_LORA_UNKNOWN_IS_BASE), KV_NOT_CACHED, "task 'a' of request 1");

    kv_lora_batch *batch;
    kv_lora_batch_options options = {sizeof options, .rows = UINT64_MAX};
    assert_fails(kv_lora_batch_create(rig.cache, &options, &batch), KV_TOO_LARGE, "`rows`");
    options = (kv_lora_batch_options){sizeof options, .experts_per_token = 1 << 20};
    assert_fails(kv_lora_batch_create(rig.cache, &options, &batch), KV_TOO_LARGE, "`experts_per_token`");
}

#define assert_refused(good, change, status, naming) \
    do { \
        struct product changed = (good); \
        changed.change; \
        assert_fails(product_apply(&changed, rig.batch, NULL), status, naming); \
    } while (0)

static void operands_that_do_not_fit_the_module(void **state)
{
    (void)state;
    static const kv_module_shape shapes[] = {{sizeof *shapes, KV_ATTN_Q, .in = 16, .out = 8},
                                             {sizeof *shapes, KV_MOE_GATE, .in = 16, .out = 8, .experts = 4}};
    open_rig(.host_pages = 1, .batch.experts_per_token = 2, SHAPES(shapes));
    struct product plain = product_create(0, KV_ATTN_Q, .tokens = 2);
    struct product moe = product_create(0, KV_MOE_GATE, .tokens = 2, .heads = 2);
    assert_ok(add(1, "a", weights_of_rank(1), 0));
    assert_ok(kv_lora_ensure(rig.batch, &(kv_lora_entry){1, 2}, 1, 0, NULL, NULL));

    assert_refused(plain, layer = 4, KV_NOT_FOUND, "no attn_q in layer 4");
    assert_refused(plain, module = KV_ATTN_K, KV_NOT_FOUND, "no attn_k");
    assert_refused(plain, module = 30, KV_INVALID, "30 is no module");
    assert_refused(plain, call.flags = 2, KV_INVALID, "flags");
    assert_refused(plain, call.x.base = NULL, KV_INVALID, "inputs are missing");
    assert_refused(plain, call.x.dim = 8, KV_INVALID, "need 1 of dim 16");
    assert_refused(plain, call.y.tokens = 1, KV_INVALID, "have 1 tokens, and need 2");
    assert_refused(plain, call.y.dtype = KV_INT8, KV_INVALID, "dtype of the outputs");
    assert_refused(plain, call.y.token_stride = 8, KV_INVALID, "overlap");
    assert_refused(plain, call.experts = moe.call.experts, KV_INVALID, "the module has none");
    assert_refused(moe, call.experts = NULL, KV_INVALID, "has 4 experts");
    assert_refused(moe, call.y.heads = 1, KV_INVALID, "inputs have 2 heads");
    moe.call.y.token_stride = 0;
    assert_refused(moe, call.y.heads = 3, KV_TOO_LARGE, "experts_per_token is 2");
    assert_product(&plain, NULL);
    assert_product(&moe, NULL);
    product_free(&plain);
    product_free(&moe);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_RIG(a_disabled_cache_accepts_every_call),
        WITH_RIG(a_disabled_cache_has_no_tasks_and_no_limit),
        WITH_RIG(bad_sizes_and_options),
        WITH_RIG(a_model_or_an_adapter_of_another_layout),
        WITH_RIG(bad_ids_sources_and_states),
        WITH_RIG(missing_arguments),
        WITH_RIG(batches_beyond_their_limits),
        WITH_RIG(operands_that_do_not_fit_the_module),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
