/* A batch's memory, and its plan. */
#include "lora/batch.h"

#include "base/options.h"

#include <inttypes.h>
#include <stdlib.h>

#define DEFAULT_REQUESTS 256
#define DEFAULT_ROWS 8192
#define MOST_ROWS (1U << 24)

static kv_status settle(uint64_t *option, const char *name, uint64_t fallback, uint64_t most)
{
    *option = *option ? *option : fallback;
    if (*option > most)
        return kv_fail(KV_TOO_LARGE, "a batch's `%s` is %" PRIu64 ", and the limit is %" PRIu64, name,
                       *option, most);
    return KV_OK;
}

/* Each task can start a tile with its first row. */
uint32_t kv_lora_most_tiles(const kv_lora_batch *batch, uint64_t rows)
{
    const kv_lora_cache *cache = batch->cache;
    uint64_t tasks = kv_min(rows, kv_min(batch->most.requests, cache->tiers[cache->last_tier].pages));
    return (uint32_t)(tasks + (rows - tasks) / KV_LORA_TILE_ROWS);
}

static kv_status allocate(kv_lora_batch *batch)
{
    kv_pool *pool = batch->cache->pool;
    struct kv_device *device = &pool->device;
    kv_lora_batch_options *most = &batch->most;
    KV_TRY(settle(&most->requests, "requests", DEFAULT_REQUESTS, MOST_ROWS));
    KV_TRY(settle(&most->rows, "rows", DEFAULT_ROWS, MOST_ROWS));
    KV_TRY(settle(&most->experts_per_token, "experts_per_token", 1,
                  kv_min(KV_MAX_EXPERTS, INT32_MAX / most->rows)));
    batch->members = calloc(most->requests, sizeof *batch->members);
    batch->groups = calloc(most->requests, sizeof *batch->groups);
    if (!batch->members || !batch->groups)
        return kv_fail_memory();

    batch->rows_at = KV_TILES_AT + kv_lora_most_tiles(batch, most->rows) * sizeof(struct kv_lora_tile);
    batch->plan.bytes = batch->plan_bytes =
        kv_round_up(batch->rows_at + most->rows * sizeof(uint32_t), KV_LINE_BYTES);
    if (device->ops->adapt_scratch)
        batch->scratch.bytes = device->ops->adapt_scratch(device, most->rows * most->experts_per_token,
                                                          batch->cache->model->max_rank);
    KV_TRY(kv_arena_create(&batch->plan, device, KV_ON_DEVICE));
    KV_TRY(kv_arena_create(&batch->scratch, device, KV_ON_DEVICE));
    if (!device->gpu)
        return KV_OK;
    batch->outbox.bytes = KV_PLANS_AHEAD * batch->plan_bytes;
    KV_TRY(kv_arena_create(&batch->outbox, device, KV_ON_HOST | KV_PINNED));

    /* For each plan, and for the reset that may come with it. */
    return kv_timeline_stock(pool, NULL, (size_t)2 * (KV_PLANS_AHEAD + 1));
}

kv_status kv_lora_batch_create(kv_lora_cache *cache, const kv_lora_batch_options *options,
                               kv_lora_batch **batch)
{
    KV_REQUIRE(cache);
    KV_REQUIRE(batch);
    kv_lora_batch_options given;
    KV_READ_OPTIONS(given, options);
    kv_lora_batch *created = calloc(1, sizeof *created);
    if (!created)
        return kv_fail_memory();
    created->cache = cache;
    created->most = given;
    kv_status status = cache->model ? allocate(created) : KV_OK;
    if (status)
        kv_lora_batch_destroy(created);
    else
        *batch = created;
    return status;
}

/* The engine answers for its own work, but may not know that a plan is still on its way. */
void kv_lora_batch_destroy(kv_lora_batch *batch)
{
    if (!batch)
        return;
    struct kv_device *device = &batch->cache->pool->device;
    uint64_t last_plan = batch->read_by[(batch->turn + KV_PLANS_AHEAD - 1) % KV_PLANS_AHEAD];
    kv_timeline_await(batch->cache->pool, last_plan, kv_lora_deadline(batch->cache));
    kv_arena_destroy(&batch->scratch, device);
    kv_arena_destroy(&batch->plan, device);
    kv_arena_destroy(&batch->outbox, device);
    free(batch->groups);
    free(batch->members);
    free(batch);
}

/* Returns the rows that have a task. */
static uint32_t write_tiles(kv_lora_batch *batch, struct kv_lora_tile *tiles)
{
    const kv_lora_cache *cache = batch->cache;
    uint32_t row = 0;
    batch->tile_count = 0;
    for (struct kv_lora_group *group = batch->groups; group < batch->groups + batch->group_count; group++) {
        const kv_lora_weights *table =
            (const kv_lora_weights *)(cache->tables.device + group->seat * kv_lora_table_bytes(cache));
        group->next_row = row;
        for (uint32_t done = 0; done < group->rows; done += KV_LORA_TILE_ROWS)
            tiles[batch->tile_count++] = (struct kv_lora_tile){
                table, row + done, (uint32_t)kv_min(KV_LORA_TILE_ROWS, group->rows - done)};
        row += group->rows;
    }
    return row;
}

/* Returns the bytes up to the last that it has written. */
static uint64_t write_plan(kv_lora_batch *batch, const kv_lora_entry *entries, size_t count, char *plan)
{
    uint32_t planned = write_tiles(batch, (void *)(plan + KV_TILES_AT));
    memcpy(plan, &batch->tile_count, sizeof batch->tile_count);

    uint32_t *rows = (void *)(plan + batch->rows_at);
    for (uint32_t entry = 0, token = 0; entry < count; token += (uint32_t)entries[entry++].rows) {
        if (batch->members[entry].group == KV_NO_GROUP)
            continue;
        struct kv_lora_group *group = &batch->groups[batch->members[entry].group];
        for (uint32_t i = 0; i < entries[entry].rows; i++)
            rows[group->next_row++] = token + i;
    }
    return planned ? batch->rows_at + planned * sizeof *rows : KV_TILES_AT;
}

kv_status kv_lora_send_plan(kv_lora_batch *batch, const kv_lora_entry *entries, size_t count, void *stream)
{
    kv_pool *pool = batch->cache->pool;
    if (!pool->device.gpu) {
        write_plan(batch, entries, count, batch->plan.host);
        return KV_OK;
    }
    uint64_t offset = batch->turn * batch->plan_bytes;
    KV_TRY(kv_timeline_await(pool, batch->read_by[batch->turn], kv_lora_deadline(batch->cache)));
    uint64_t bytes = write_plan(batch, entries, count, batch->outbox.host + offset);
    KV_TRY(kv_stream_copy(&pool->device, batch->outbox.host_on_device + offset, batch->plan.device,
                          kv_round_up(bytes, KV_LINE_BYTES), stream));
    KV_TRY(kv_timeline_note(pool, stream, &batch->read_by[batch->turn]));
    batch->turn = (batch->turn + 1) % KV_PLANS_AHEAD;
    return KV_OK;
}
