/* Making and destroying a cache. */
#include "lora/cache.h"

#include "base/machine.h"
#include "base/options.h"

#include <inttypes.h>
#include <stdlib.h>

#define DEFAULT_HOST_BYTES (1024 * KV_MIB)
#define DEFAULT_GPU_SHARE 0.02
#define MOST_THREADS 256

static kv_status check_model(const kv_layout *ours, const kv_layout *models)
{
    if (ours->depth != models->depth || ours->tp != models->tp || ours->pp != models->pp ||
        ours->cp != models->cp || ours->attention_dp != models->attention_dp)
        return kv_fail(
            KV_MISMATCH,
            "the model is of a layout with %u layers, tp %u, pp %u and cp %u%s, and the pool's has "
            "%u layers, tp %u, pp %u and cp %u%s",
            models->depth, models->tp, models->pp, models->cp,
            models->attention_dp ? " with attention DP" : "", ours->depth, ours->tp, ours->pp, ours->cp,
            ours->attention_dp ? " with attention DP" : "");
    if (memcmp(ours->layers_per_pp, models->layers_per_pp, ours->pp * sizeof *ours->layers_per_pp) != 0)
        return kv_fail(KV_MISMATCH,
                       "the model is of a layout whose stages have other layers than the pool's");
    return KV_OK;
}

static kv_status check_options(kv_lora_cache *cache, const kv_lora_options *options)
{
    KV_TRY(kv_tier_size_check(options->host, KV_HOST_TIER));
    KV_TRY(kv_tier_size_check(options->device, KV_DEVICE_TIER));
    if (kv_max(options->load_threads, options->upload_threads) > MOST_THREADS)
        return kv_fail(KV_INVALID, "load_threads and upload_threads must be at most %d", MOST_THREADS);
    return kv_duration("timeout", options->timeout, KV_DEFAULT_TIMEOUT, &cache->timeout);
}

static kv_tier_size host_size(const kv_lora_options *options)
{
    return kv_tier_size_is_set(options->host) ? options->host : (kv_tier_size){.bytes = DEFAULT_HOST_BYTES};
}

static kv_status create_tiers(kv_lora_cache *cache, const kv_lora_options *options)
{
    struct kv_device *device = &cache->pool->device;
    const struct kv_lora_paging *paging = &cache->paging;
    uint32_t rank = cache->pool->rank;
    uint64_t pages;
    KV_TRY(kv_tier_settle_pages(host_size(options), cache->model, rank, kv_available_memory(), &pages));
    KV_TRY(kv_tier_create(&cache->tiers[KV_HOST_TIER], KV_HOST_TIER, device, pages, paging->page_bytes));

    uint64_t available = device->ops->available(device);
    if (kv_tier_size_is_set(options->device))
        KV_TRY(kv_tier_settle_pages(options->device, cache->model, rank, available, &pages));
    else if (device->gpu)
        pages =
            kv_min(pages, kv_tier_count_pages((kv_tier_size){.share = DEFAULT_GPU_SHARE}, paging, available));
    else
        return KV_OK;
    cache->last_tier = KV_DEVICE_TIER;
    return kv_tier_create(&cache->tiers[KV_DEVICE_TIER], KV_DEVICE_TIER, device, pages, paging->page_bytes);
}

static kv_status create_seats(kv_lora_cache *cache)
{
    struct kv_device *device = &cache->pool->device;
    uint32_t count = cache->tiers[cache->last_tier].pages;
    uint32_t layers = (uint32_t)kv_range_length(cache->paging.layers);
    cache->table_entries = (uint64_t)layers * cache->model->columns;
    cache->tables.bytes = kv_max(1, count * kv_lora_table_bytes(cache));
    KV_TRY(kv_arena_create(&cache->tables, device, KV_ON_HOST | KV_PINNED | KV_ON_DEVICE));

    cache->seats = calloc(count, sizeof *cache->seats);
    if (!cache->seats)
        return kv_fail_memory();
    const kv_lora_weights *weights = (const void *)cache->tables.host;
    for (uint32_t seat = 0; seat < count; seat++, weights += cache->table_entries)
        cache->seats[seat].table =
            (kv_lora_table){weights, cache->model->module_of, (uint32_t)cache->paging.layers.first, layers,
                            cache->model->columns};
    return KV_OK;
}

static kv_status start_threads(kv_lora_cache *cache, const kv_lora_options *options)
{
    uint64_t loaders = kv_max(1, options->load_threads);
    uint64_t all = loaders + (cache->last_tier == KV_DEVICE_TIER ? kv_max(1, options->upload_threads) : 0);
    cache->threads = calloc(all, sizeof *cache->threads);
    if (!cache->threads)
        return kv_fail_memory();
    for (; cache->thread_count < all; cache->thread_count++) {
        bool loads = cache->thread_count < loaders;
        KV_TRY(kv_thread_start(&cache->threads[cache->thread_count],
                               loads ? "kv-lora-load" : "kv-lora-upload",
                               loads ? kv_lora_load_thread : kv_lora_upload_thread, cache));
    }
    return KV_OK;
}

static kv_status enable(kv_lora_cache *cache, const kv_lora_model *model, const kv_lora_options *options)
{
    KV_TRY(check_model(&cache->pool->layout, &model->layout));
    KV_TRY(check_options(cache, options));
    KV_TRY(kv_lora_model_copy(model, &cache->model));
    cache->paging = kv_lora_paging_of(model, cache->pool->rank);
    KV_TRY(kv_lookup_init(&cache->task_index));
    KV_TRY(kv_lookup_init(&cache->request_index));
    KV_TRY(create_tiers(cache, options));
    KV_TRY(create_seats(cache));
    return start_threads(cache, options);
}

kv_status kv_lora_cache_create(kv_pool *pool, const kv_lora_model *model, const kv_lora_options *options,
                               kv_lora_cache **cache)
{
    KV_REQUIRE(pool);
    KV_REQUIRE(cache);
    kv_lora_options given;
    KV_READ_OPTIONS(given, options);

    kv_lora_cache *created = calloc(1, sizeof *created);
    if (!created)
        return kv_fail_memory();
    created->pool = pool;
    pthread_mutex_init(&created->lock, NULL);
    kv_cond_init(&created->progress);
    kv_cond_init(&created->load_queued);
    kv_cond_init(&created->upload_queued);
    kv_list_init(&created->tasks);
    kv_list_init(&created->loads);
    kv_list_init(&created->fills);
    kv_list_init(&created->uploads);
    kv_list_init(&created->recent);

    kv_status status = model ? enable(created, model, &given) : KV_OK;
    if (status)
        kv_lora_cache_destroy(created);
    else
        *cache = created;
    return status;
}

static void forget_requests(kv_lora_cache *cache)
{
    KV_EACH (node, &cache->tasks) {
        struct kv_lora_task *task = KV_CONTAINER(node, struct kv_lora_task, in_cache);
        while (!kv_list_is_empty(&task->requests))
            kv_request_set_state(cache, KV_CONTAINER(task->requests.next, struct kv_lora_request, in_task),
                                 KV_REQUEST_DONE);
    }
}

/* Without their requests, the loads that have not started are dropped. */
static void stop_threads(kv_lora_cache *cache)
{
    kv_lora_lock(cache);
    forget_requests(cache);
    cache->is_stopping = true;
    pthread_cond_broadcast(&cache->load_queued);
    pthread_cond_broadcast(&cache->upload_queued);
    kv_lora_announce_progress(cache);
    kv_lora_unlock(cache, KV_OK);
    for (size_t i = 0; i < cache->thread_count; i++)
        pthread_join(cache->threads[i], NULL);
    free(cache->threads);
}

void kv_lora_cache_destroy(kv_lora_cache *cache)
{
    if (!cache)
        return;
    stop_threads(cache);
    KV_EACH (node, &cache->tasks) {
        struct kv_lora_task *task = KV_CONTAINER(node, struct kv_lora_task, in_cache);
        kv_content_free(cache, task->content);
        free(task);
    }
    free(cache->seats);
    kv_arena_destroy(&cache->tables, &cache->pool->device);
    kv_tier_destroy(&cache->tiers[KV_DEVICE_TIER], &cache->pool->device);
    kv_tier_destroy(&cache->tiers[KV_HOST_TIER], &cache->pool->device);
    kv_lookup_destroy(&cache->request_index);
    kv_lookup_destroy(&cache->task_index);
    kv_lora_model_free(cache->model);
    pthread_cond_destroy(&cache->upload_queued);
    pthread_cond_destroy(&cache->load_queued);
    pthread_cond_destroy(&cache->progress);
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}

bool kv_lora_is_enabled(const kv_lora_cache *cache)
{
    return cache && cache->model;
}

const kv_lora_model *kv_lora_cache_model(const kv_lora_cache *cache)
{
    return cache ? cache->model : NULL;
}

const kv_pool *kv_lora_cache_pool(const kv_lora_cache *cache)
{
    return cache->pool;
}

kv_status kv_lora_cache_check(const kv_lora_model *model, const kv_lora_options *options, bool on_gpus)
{
    if (!model)
        return KV_OK;
    kv_lora_options given;
    KV_READ_OPTIONS(given, options);
    KV_TRY(kv_tier_size_check(given.host, KV_HOST_TIER));
    KV_TRY(kv_tier_size_check(given.device, KV_DEVICE_TIER));

    uint64_t available = kv_available_memory();
    uint64_t bytes = 0;
    for (uint32_t rank = 0; rank < kv_layout_ranks(&model->layout); rank++) {
        uint64_t host_pages;
        uint64_t device_pages = 0;
        KV_TRY(kv_tier_settle_pages(host_size(&given), model, rank, available, &host_pages));
        if (!on_gpus && kv_tier_size_is_set(given.device))
            KV_TRY(kv_tier_settle_pages(given.device, model, rank, available, &device_pages));
        bytes = kv_add(
            bytes, kv_multiply(kv_add(host_pages, device_pages), kv_lora_paging_of(model, rank).page_bytes));
    }
    if (bytes > available)
        return kv_fail(KV_NO_MEMORY, "the adapter cache needs %s of host memory, and %s are available",
                       kv_size_text(bytes).text, kv_size_text(available).text);
    return KV_OK;
}
