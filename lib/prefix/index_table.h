/* A hash table of slots, whose keys its owner keeps. The hash function is drawn at random, so that nobody can
 * search for keys that crowd one place. No result depends on the draw. */
#ifndef KV_PREFIX_INDEX_TABLE_H
#define KV_PREFIX_INDEX_TABLE_H

#include "prefix/index.h"

/* A slot is in the first free cell from its hash's home on. */
struct kv_index_cell {
    uint32_t hash;
    uint32_t slot_plus_one; /* so that memory which was never touched is an empty table */
};

struct kv_index_table {
    uint64_t multiplier;
    unsigned shift;
    uint32_t last;
    struct kv_index_cell *cells;
};

kv_status kv_index_table_init(struct kv_index_table *table, uint32_t slots);
void kv_index_table_free(struct kv_index_table *table);

/* `word` is 64 bits of the slot's key. */
void kv_index_table_add(struct kv_index_table *table, uint32_t slot, uint64_t word);
void kv_index_table_remove(struct kv_index_table *table, uint32_t slot, uint64_t word);

struct kv_index_probe {
    uint32_t hash;
    uint32_t cell;
};

static inline struct kv_index_probe kv_index_table_probe(const struct kv_index_table *table, uint64_t word)
{
    uint32_t hash = (uint32_t)(word * table->multiplier >> 32);
    return (struct kv_index_probe){hash, hash >> table->shift};
}

/* The next slot that may have the probe's word, or KV_NO_BLOCK. */
static inline uint32_t kv_index_table_next(const struct kv_index_table *table, struct kv_index_probe *probe)
{
    for (;;) {
        struct kv_index_cell cell = table->cells[probe->cell];
        probe->cell = (probe->cell + 1) & table->last;
        if (!cell.slot_plus_one || cell.hash == probe->hash)
            return cell.slot_plus_one - 1;
    }
}

#endif
