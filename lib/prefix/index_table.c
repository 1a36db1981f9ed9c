#include "prefix/index_table.h"

#include "base/error.h"
#include "base/nonce.h"

#include <stdlib.h>

enum { CELLS_FOR_A_SLOT = 3 };

kv_status kv_index_table_init(struct kv_index_table *table, uint32_t slots)
{
    KV_TRY(kv_random(&table->multiplier, sizeof table->multiplier));
    table->multiplier |= 1;

    unsigned bits = 1;
    while (bits < 32 && (uint64_t)1 << bits < CELLS_FOR_A_SLOT * (uint64_t)slots)
        bits++;
    table->shift = 32 - bits;
    table->last = UINT32_MAX >> table->shift;
    table->cells = calloc((size_t)table->last + 1, sizeof *table->cells);
    return table->cells ? KV_OK : kv_fail_memory();
}

void kv_index_table_free(struct kv_index_table *table)
{
    free(table->cells);
}

void kv_index_table_add(struct kv_index_table *table, uint32_t slot, uint64_t word)
{
    struct kv_index_probe probe = kv_index_table_probe(table, word);
    while (table->cells[probe.cell].slot_plus_one)
        probe.cell = (probe.cell + 1) & table->last;
    table->cells[probe.cell] = (struct kv_index_cell){probe.hash, slot + 1};
}

/* Later cells move up into the hole, unless that would put them before their homes. */
void kv_index_table_remove(struct kv_index_table *table, uint32_t slot, uint64_t word)
{
    struct kv_index_cell *cells = table->cells;
    uint32_t last = table->last;
    uint32_t hole = kv_index_table_probe(table, word).cell;
    while (cells[hole].slot_plus_one != slot + 1)
        hole = (hole + 1) & last;

    for (uint32_t at = (hole + 1) & last; cells[at].slot_plus_one; at = (at + 1) & last) {
        uint32_t home = cells[at].hash >> table->shift;
        if (((at - home) & last) >= ((at - hole) & last)) {
            cells[hole] = cells[at];
            hole = at;
        }
    }
    cells[hole] = (struct kv_index_cell){0};
}
