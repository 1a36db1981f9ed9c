/* A hash table of numbered entries, whose keys its owner keeps. The hash function is drawn at random, so that
 * nobody can search for keys that share a bucket. No result depends on the draw. */
#ifndef KV_PREFIX_INDEX_TABLE_H
#define KV_PREFIX_INDEX_TABLE_H

#include "prefix/index.h"

struct kv_index_table {
    uint64_t multiplier;
    unsigned shift;
    /* Both hold an entry's number plus one, so that memory which was never touched is an empty table. */
    uint32_t *buckets;
    uint32_t *links;
};

kv_status kv_index_table_init(struct kv_index_table *table, uint32_t entries);
void kv_index_table_free(struct kv_index_table *table);

/* `word` is 64 bits of the entry's key. */
void kv_index_table_add(struct kv_index_table *table, uint32_t entry, uint64_t word);
void kv_index_table_remove(struct kv_index_table *table, uint32_t entry, uint64_t word);

static inline uint32_t *kv_index_table_bucket(const struct kv_index_table *table, uint64_t word)
{
    return &table->buckets[word * table->multiplier >> table->shift];
}

/* These two walk the entries that may have `word`, and end with KV_NO_BLOCK. */
static inline uint32_t kv_index_table_first(const struct kv_index_table *table, uint64_t word)
{
    return *kv_index_table_bucket(table, word) - 1;
}

static inline uint32_t kv_index_table_next(const struct kv_index_table *table, uint32_t entry)
{
    return table->links[entry] - 1;
}

#endif
