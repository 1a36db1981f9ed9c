#include "prefix/index_table.h"

#include "base/error.h"
#include "base/nonce.h"
#include "base/numbers.h"

#include <stdlib.h>

kv_status kv_index_table_init(struct kv_index_table *table, uint32_t entries)
{
    KV_TRY(kv_random(&table->multiplier, sizeof table->multiplier));
    table->multiplier |= 1;

    unsigned bits = 1;
    while ((uint64_t)1 << bits < 2 * (uint64_t)entries)
        bits++;
    table->shift = 64 - bits;
    table->buckets = calloc((size_t)1 << bits, sizeof *table->buckets);
    table->links = calloc(kv_max(entries, 1), sizeof *table->links);
    return table->buckets && table->links ? KV_OK : kv_fail_memory();
}

void kv_index_table_free(struct kv_index_table *table)
{
    free(table->buckets);
    free(table->links);
}

void kv_index_table_add(struct kv_index_table *table, uint32_t entry, uint64_t word)
{
    uint32_t *bucket = kv_index_table_bucket(table, word);
    table->links[entry] = *bucket;
    *bucket = entry + 1;
}

void kv_index_table_remove(struct kv_index_table *table, uint32_t entry, uint64_t word)
{
    uint32_t *link = kv_index_table_bucket(table, word);
    while (*link != entry + 1)
        link = &table->links[*link - 1];
    *link = table->links[entry];
}
