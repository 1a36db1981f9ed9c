/* A task's weights: their rows, their pages in each tier, and their table. */
#include "lora/cache.h"

#include <inttypes.h>
#include <stdlib.h>

static kv_status check_size(const kv_lora_cache *cache, const char *task, uint32_t pages)
{
    uint64_t bytes = pages * cache->paging.page_bytes;
    for (enum kv_tier_name tier = KV_HOST_TIER; tier <= cache->last_tier; tier++)
        if (pages > cache->tiers[tier].pages)
            return kv_fail(
                KV_TOO_LARGE,
                "task '%s' needs %u pages on rank %u, and the adapter cache's %s tier has only %u; "
                "%" PRIu64 " bytes (%s) on each rank would do",
                task, pages, cache->pool->rank, kv_tier_text(tier), cache->tiers[tier].pages, bytes,
                kv_size_text(bytes).text);
    return KV_OK;
}

/* One allocation, whose arrays come in the order of their alignment. */
static struct kv_content *allocate(size_t rows, uint32_t pages)
{
    size_t for_row = sizeof(struct kv_spot) + sizeof(char *) + sizeof(struct kv_lora_row);
    size_t for_page = sizeof(uint64_t) + KV_TIERS * sizeof(uint32_t);
    struct kv_content *content = calloc(1, sizeof *content + rows * for_row + pages * for_page);
    if (!content)
        return NULL;
    content->row_count = rows;
    content->page_count = pages;
    content->spots = (void *)(content + 1);
    content->used_bytes = (void *)(content->spots + rows);
    content->targets = (void *)(content->used_bytes + pages);
    content->rows = (void *)(content->targets + rows);

    uint32_t *numbers = (void *)(content->rows + rows);
    for (enum kv_tier_name tier = 0; tier < KV_TIERS; tier++, numbers += pages) {
        content->stays[tier] = (struct kv_stay){.content = content, .pages = numbers};
        kv_list_init(&content->stays[tier].in_tier);
    }
    kv_list_init(&content->in_uploads);
    kv_list_init(&content->in_recent);
    return content;
}

kv_status kv_content_create(const kv_lora_cache *cache, struct kv_lora_task *task,
                            const struct kv_lora_row *rows, size_t count, struct kv_content **content)
{
    uint32_t pages =
        kv_lora_rows_place_in(cache->model, cache->pool->rank, &cache->paging, rows, count, NULL);
    KV_TRY(check_size(cache, task->id, pages));
    struct kv_content *created = allocate(count, pages);
    if (!created)
        return kv_fail_memory();
    created->task = task;
    kv_lora_rows_place_in(cache->model, cache->pool->rank, &cache->paging, rows, count, created->spots);
    for (size_t row = 0; row < count; row++) {
        const struct kv_spot *spot = &created->spots[row];
        created->rows[row] = rows[row];
        created->highest_rank = (uint32_t)kv_max(created->highest_rank, rows[row].rank);
        created->all_modules |= (uint64_t)1 << rows[row].module;
        if (!spot->slots)
            continue;
        created->modules |= (uint64_t)1 << rows[row].module;
        created->with_magnitudes |= (uint64_t)(spot->magnitudes > 0) << rows[row].module;
        created->used_bytes[spot->page] = ((uint64_t)spot->slot + spot->slots) * kv_lora_slot_bytes(cache);
    }
    *content = created;
    return KV_OK;
}

void kv_content_free(kv_lora_cache *cache, struct kv_content *content)
{
    if (!content)
        return;
    kv_content_leave(cache, content, KV_DEVICE_TIER);
    kv_content_leave(cache, content, KV_HOST_TIER);
    free(content);
}

void kv_content_take_pages(kv_lora_cache *cache, struct kv_content *content, enum kv_tier_name tier,
                           uint32_t count)
{
    struct kv_stay *stay = &content->stays[tier];
    if (count && !stay->taken)
        kv_list_append(&cache->tiers[tier].by_use, &stay->in_tier);
    uint64_t moment = kv_tier_take(&cache->tiers[tier], stay->pages + stay->taken, count - stay->taken);
    stay->taken = count;
    if (tier == KV_DEVICE_TIER)
        content->read_until = moment;
    if (tier == cache->last_tier && count == content->page_count)
        kv_content_make_recent(cache, content);
}

void kv_content_leave(kv_lora_cache *cache, struct kv_content *content, enum kv_tier_name tier)
{
    struct kv_stay *stay = &content->stays[tier];
    if (!stay->taken)
        return;
    if (tier == cache->last_tier) {
        cache->seats[stay->pages[0]].tenancy++;
        kv_list_remove(&content->in_recent);
    }
    kv_tier_give_back(&cache->tiers[tier], stay->pages, stay->taken,
                      tier == KV_DEVICE_TIER ? content->read_until : 0);
    kv_list_remove(&stay->in_tier);
    stay->taken = 0;
    stay->has_arrived = false;
    kv_lora_announce_progress(cache);
}

void kv_content_touch(kv_lora_cache *cache, struct kv_content *content)
{
    for (enum kv_tier_name tier = 0; tier < KV_TIERS; tier++)
        if (content->stays[tier].taken) {
            kv_list_remove(&content->stays[tier].in_tier);
            kv_list_append(&cache->tiers[tier].by_use, &content->stays[tier].in_tier);
        }
}

char *kv_content_row_at(const kv_lora_cache *cache, const struct kv_content *content, size_t row,
                        enum kv_tier_name tier)
{
    const struct kv_spot *spot = &content->spots[row];
    return kv_tier_page(&cache->tiers[tier], content->stays[tier].pages[spot->page]) +
           spot->slot * kv_lora_slot_bytes(cache);
}

void kv_content_aim_at_pages(const kv_lora_cache *cache, struct kv_content *content)
{
    for (size_t row = 0; row < content->row_count; row++)
        if (content->spots[row].slots && content->spots[row].page < content->stays[KV_HOST_TIER].taken)
            content->targets[row] = kv_content_row_at(cache, content, row, KV_HOST_TIER);
}

void kv_content_write_table(kv_lora_cache *cache, const struct kv_content *content)
{
    const kv_lora_model *model = cache->model;
    uint64_t width = kv_dtype_bytes(model->dtype);
    kv_lora_weights *table =
        (void *)(cache->tables.host + kv_content_seat(cache, content) * kv_lora_table_bytes(cache));
    memset(table, 0, kv_lora_table_bytes(cache));
    for (size_t i = 0; i < content->row_count; i++) {
        const struct kv_lora_row *row = &content->rows[i];
        const struct kv_spot *spot = &content->spots[i];
        if (!spot->slots)
            continue;
        const char *a = kv_content_row_at(cache, content, i, cache->last_tier);
        const char *b = a + spot->a_values * width;
        uint64_t layer = row->layer - cache->paging.layers.first;
        table[layer * model->columns + model->column_of[row->module]] = (kv_lora_weights){
            .a = a,
            .b = b,
            .magnitudes = spot->magnitudes ? b + spot->b_values * width : NULL,
            .rank = row->rank,
            .flags = row->flags & ~KV_ROW_HAS_MAGNITUDES,
            .page = content->stays[cache->last_tier].pages[spot->page],
            .slot = spot->slot,
        };
    }
}

void kv_content_arrive(kv_lora_cache *cache, struct kv_content *content, enum kv_tier_name tier)
{
    content->stays[tier].has_arrived = true;
    cache->tiers[tier].loads++;
    if (tier == KV_HOST_TIER && tier == cache->last_tier)
        kv_content_write_table(cache, content);
    else if (tier == KV_HOST_TIER)
        kv_upload_prefetch(cache, content->task);
    kv_lora_announce_progress(cache);
}

const kv_lora_weights *kv_lora_lookup(const kv_lora_table *table, uint32_t layer, kv_module module)
{
    if (!table || layer < table->first_layer || layer - table->first_layer >= table->layers)
        return NULL;
    const kv_lora_weights *weights = table->weights + (size_t)(layer - table->first_layer) * table->columns;
    for (uint32_t column = 0; column < table->columns; column++)
        if (table->modules[column] == (uint32_t)module)
            return weights[column].rank ? &weights[column] : NULL;
    return NULL;
}
