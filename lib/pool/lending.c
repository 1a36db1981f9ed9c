/* The blocks that an engine lets its adopted pool hand out. */
#include "pool/adopted.h"

/* Marks the shelves whose layers follow the table. A page is a place in all layers of its shelf. */
static kv_status find_shelves(const kv_pool *pool, uint32_t table, bool follows[KV_SHELVES])
{
    const uint16_t *table_of = pool->adopted->table_of;
    uint32_t example[KV_SHELVES] = {0}; /* a layer, plus one */
    bool any = false;
    for (uint32_t layer = (uint32_t)pool->share.layers.first; layer < pool->share.layers.end; layer++) {
        if (table_of[layer] == KV_MOST_TABLES)
            continue;
        uint32_t shelf = kv_shelf_of_group(pool, pool->layout.group_of[layer]);
        if (example[shelf] && table_of[example[shelf] - 1] != table_of[layer])
            return kv_fail(KV_UNSUPPORTED,
                           "%s and %s follow different tables, so the pool can only bind sequences",
                           kv_layer_text(&pool->layout, example[shelf] - 1).text,
                           kv_layer_text(&pool->layout, layer).text);
        example[shelf] = layer + 1;
        follows[shelf] = table_of[layer] == table;
        any = any || follows[shelf];
    }
    return any ? KV_OK : kv_fail(KV_NOT_FOUND, "no layer of rank %u follows table %u", pool->rank, table);
}

static kv_status check_request(kv_pool *pool, uint32_t table, const uint32_t *blocks, size_t count,
                               bool follows[KV_SHELVES])
{
    KV_TRY(kv_pool_check_adopted(pool));
    KV_REQUIRE(blocks || !count);
    KV_TRY(find_shelves(pool, table, follows));
    KV_EACH_SHELF (shelf, pool)
        for (size_t i = 0; follows[shelf] && i < count; i++)
            if (blocks[i] >= kv_pool_shelf(pool, false, shelf)->total)
                return kv_fail(KV_INVALID, "there is no block %u, since table %u has %u", blocks[i], table,
                               kv_pool_shelf(pool, false, shelf)->total);
    return KV_OK;
}

/* Backward, so that a sequence gets them in the engine's order. */
kv_status kv_pool_lend_blocks(kv_pool *pool, uint32_t table, const uint32_t *blocks, size_t count)
{
    bool follows[KV_SHELVES] = {0};
    KV_TRY(check_request(pool, table, blocks, count, follows));
    pthread_mutex_lock(&pool->lock);
    KV_EACH_SHELF (shelf, pool)
        for (size_t i = count; follows[shelf] && i-- > 0;)
            kv_pages_admit(kv_pool_shelf(pool, false, shelf), blocks[i]);
    return kv_pool_unlock(pool, KV_OK);
}

kv_status kv_pool_recall_blocks(kv_pool *pool, uint32_t table, const uint32_t *blocks, size_t count)
{
    bool follows[KV_SHELVES] = {0};
    kv_status status = KV_OK;
    KV_TRY(check_request(pool, table, blocks, count, follows));
    pthread_mutex_lock(&pool->lock);
    kv_timeline_advance(pool);
    KV_EACH_SHELF (shelf, pool) {
        struct kv_pages *pages = kv_pool_shelf(pool, false, shelf);
        kv_pages_dismiss(pages, blocks, follows[shelf] ? count : 0);
        for (size_t i = 0; follows[shelf] && !status && i < count; i++)
            if (!pages->flags[blocks[i]].is_absent)
                status = kv_fail(KV_BUSY, "block %u is still in use", blocks[i]);
    }
    return kv_pool_unlock(pool, status);
}
