/* Sequences in blocks that an engine has chosen. */
#include "base/options.h"
#include "pool/adopted.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

static int compare_ids(const void *a, const void *b)
{
    return strcmp(a, b);
}

kv_status kv_seq_blocks_read(kv_seq_blocks *blocks, const kv_seq_blocks *given)
{
    KV_REQUIRE(given);
    KV_READ_OPTIONS(*blocks, given);
    if (blocks->count > KV_MOST_TABLES)
        return kv_fail(KV_INVALID, "%zu block tables are more than the limit of %d", blocks->count,
                       KV_MOST_TABLES);
    for (size_t i = 0; i < blocks->count; i++)
        if (!blocks->tables || (blocks->tables[i].count && !blocks->tables[i].blocks))
            return kv_fail(KV_INVALID, "block table %zu is NULL", i);
    return KV_OK;
}

/* Keeps the blocks that the layer retains. */
static kv_status copy_table(const kv_pool *pool, uint32_t layer, struct kv_blocks retained,
                            kv_block_table table, uint32_t *to)
{
    uint32_t limit = pool->room.pages[pool->layout.group_of[layer]];
    uint32_t count = kv_blocks_count(retained);
    if (count && table.count <= kv_blocks_at(retained, count - 1))
        return kv_fail(KV_INVALID, "it has %zu blocks, and %s needs %u", table.count,
                       kv_layer_text(&pool->layout, layer).text, kv_blocks_at(retained, count - 1) + 1);
    for (uint32_t i = 0; i < count; i++)
        if ((to[i] = table.blocks[kv_blocks_at(retained, i)]) >= limit)
            return kv_fail(KV_INVALID, "it names the block %u, and %s has %u", to[i],
                           kv_layer_text(&pool->layout, layer).text, limit);
    return KV_OK;
}

static kv_status fill_binding(const kv_pool *pool, const struct kv_shape *shape, const kv_block_table *tables,
                              size_t count, struct kv_binding *binding)
{
    const struct kv_adopted *adopted = pool->adopted;
    struct kv_share share = kv_sequence_share(pool, shape);
    uint32_t start[KV_MAX_GROUPS + 1];
    uint16_t filled[KV_MAX_GROUPS] = {0};
    kv_tables_lay_out(&pool->layout, &share, &adopted->variants, &shape->extent, start);
    for (uint32_t layer = (uint32_t)share.layers.first; layer < share.layers.end; layer++) {
        uint32_t group = pool->layout.group_of[layer];
        uint32_t table = adopted->table_of[layer];
        if (table == KV_MOST_TABLES || adopted->variants.of_layer[layer] < filled[group])
            continue;
        struct kv_blocks retained = kv_extent_blocks(&shape->extent, &pool->layout, &share, group);
        uint32_t *to = binding->blocks + start[group] + (size_t)filled[group] * kv_blocks_count(retained);
        KV_TRY_IN(copy_table(pool, layer, retained, table < count ? tables[table] : (kv_block_table){0}, to),
                  "block table %u of '%s'", table, binding->id);
        if (filled[group]++ == 0 && kv_shelf_of_group(pool, group) != KV_STATE_SHELF)
            binding->pages += kv_blocks_count(retained);
    }
    binding->pages += pool->has_states && kv_range_length(share.layers);
    return KV_OK;
}

static kv_status register_binding(kv_pool *pool, struct kv_binding *binding)
{
    pthread_mutex_lock(&pool->lock);
    void *const *node = tsearch(binding, &pool->adopted->bindings, compare_ids);
    if (node && *node == binding) {
        pool->adopted->bound_pages += binding->pages;
        return kv_pool_unlock(pool, KV_OK);
    }
    if (!node)
        return kv_pool_unlock(pool, kv_fail_memory());
    if (kv_sequence_listed_as(pool, binding->id))
        return kv_pool_unlock(pool, kv_fail(KV_EXISTS, "the sequence '%s' exists already", binding->id));
    return kv_pool_unlock(
        pool, kv_fail(KV_BUSY, "the blocks of an earlier '%s' are not released yet", binding->id));
}

kv_status kv_sequence_bind(kv_pool *pool, const char *id, const struct kv_shape *shape,
                           const kv_block_table *tables, size_t count, struct kv_sequence **sequence)
{
    KV_TRY(kv_pool_check_adopted(pool));
    KV_TRY(kv_label_check("sequence id", id));
    uint32_t start[KV_MAX_GROUPS + 1];
    struct kv_share share = kv_sequence_share(pool, shape);
    uint64_t blocks =
        kv_tables_lay_out(&pool->layout, &share, &pool->adopted->variants, &shape->extent, start);
    if (blocks > INT32_MAX)
        return kv_fail(KV_TOO_LARGE, "'%s' would have %" PRIu64 " blocks, and the limit is %d", id, blocks,
                       INT32_MAX);
    struct kv_binding *binding = malloc(sizeof *binding + blocks * sizeof *binding->blocks);
    if (!binding)
        return kv_fail_memory();
    *binding = (struct kv_binding){.references = 1};
    kv_copy_text(binding->id, sizeof binding->id, id);

    struct kv_sequence *made = NULL;
    kv_status status = fill_binding(pool, shape, tables, count, binding);
    if (!status)
        status = kv_sequence_allocate_bound(pool, id, shape, binding, &made);
    if (!status && !(status = register_binding(pool, binding))) {
        made->by_engine = made->is_engines = true;
        *sequence = made;
        return KV_OK;
    }
    if (made)
        kv_sequence_discard(pool, made);
    free(binding);
    return status;
}

void kv_binding_release_locked(kv_pool *pool, struct kv_binding *binding)
{
    if (!binding || --binding->references)
        return;
    tdelete(binding, &pool->adopted->bindings, compare_ids);
    pool->adopted->bound_pages -= binding->pages;
    pthread_cond_broadcast(&pool->adopted->released);
    free(binding);
}

static kv_status open_and_list(kv_pool *pool, struct kv_sequence *sequence, void *stream)
{
    KV_TRY(kv_timeline_note(pool, stream, &sequence->binding->moment));
    KV_TRY(kv_sequence_open(pool, sequence, 0, 0, false));
    pthread_mutex_lock(&pool->lock);
    return kv_pool_unlock(pool, kv_sequence_list_locked(pool, sequence));
}

kv_status kv_seq_bind(kv_pool *pool, const char *id, const kv_seq_blocks *blocks,
                      const kv_seq_options *options, void *stream)
{
    KV_REQUIRE(pool);
    kv_seq_blocks tables;
    kv_seq_options given;
    struct kv_shape shape;
    struct kv_sequence *sequence;
    KV_TRY(kv_seq_blocks_read(&tables, blocks));
    KV_READ_OPTIONS(given, options);
    KV_TRY(kv_shape_init(&shape, &pool->layout, tables.tokens, options));
    KV_TRY(kv_sequence_bind(pool, id, &shape, tables.tables, tables.count, &sequence));
    sequence->origin = (struct kv_nonce){{given.generation, 0}};
    kv_status status = open_and_list(pool, sequence, stream);
    kv_sequence_release(pool, sequence);
    return status;
}

kv_status kv_seq_wait_released(kv_pool *pool, const char *id, double timeout)
{
    int64_t patience;
    KV_TRY(kv_pool_check_adopted(pool));
    KV_REQUIRE(id);
    KV_TRY(kv_duration("timeout", timeout, 0, &patience));
    int64_t until = kv_now() + patience;
    pthread_mutex_lock(&pool->lock);
    while (tfind(id, &pool->adopted->bindings, compare_ids)) {
        if (kv_now() >= until)
            return kv_pool_unlock(pool, kv_fail(KV_TIMEOUT, "the blocks of '%.300s' are still in use", id));
        kv_cond_wait_until(&pool->adopted->released, &pool->lock, until);
    }
    return kv_pool_unlock(pool, KV_OK);
}
