/* What an adopted pool has beyond a created one. */
#ifndef KV_POOL_ADOPTED_H
#define KV_POOL_ADOPTED_H

#include "pool/pool.h"

#include <kv/adopt.h>

#define KV_MOST_TABLES KV_MAX_LAYERS

/* The engine's blocks of one sequence, which the sequence shares with its snapshots. */
struct kv_binding {
    char id[KV_LABEL_BYTES]; /* first, so that an id can stand for a binding in a search */
    unsigned references;
    uint64_t moment; /* after which a receive may write */
    uint64_t pages;  /* counting one variant of each table */
    uint32_t blocks[];
};

struct kv_adopted {
    uint16_t table_of[KV_MAX_LAYERS]; /* the engine's number for it */
    struct kv_variants variants;
    uintptr_t unit_scale; /* the address of a 1 in the pool's kind of memory, or 0 */
    size_t allocation_count;
    struct kv_allocation *allocations; /* that peers may map */

    /* Under the pool's lock. */
    void *bindings; /* a tsearch tree */
    uint64_t bound_pages;
    pthread_cond_t released;
};

static inline const struct kv_variants *kv_pool_variants(const kv_pool *pool)
{
    return pool->adopted ? &pool->adopted->variants : NULL;
}

/* adopt.c. The first two accept any pool. */
void kv_adopted_destroy(kv_pool *pool);

/* Adopted memory has no page for the state of a sequence without tokens. */
kv_status kv_adopted_check_length(const kv_pool *pool, uint64_t tokens);

kv_status kv_pool_check_adopted(const kv_pool *pool);

/* NULL if no allocation that peers may map has the address. */
const struct kv_allocation *kv_adopted_allocation(const struct kv_adopted *adopted, uintptr_t address);

/* adopt_arrays.c: checks the arrays, and makes them the pool's planes, tables and room. */
kv_status kv_adopt_arrays(kv_pool *pool, const kv_adoption *adoption);

/* binding.c */

/* Makes an unlisted sequence of the engine's blocks. */
kv_status kv_sequence_bind(kv_pool *pool, const char *id, const struct kv_shape *shape,
                           const kv_block_table *tables, size_t count, struct kv_sequence **sequence);

/* Accepts NULL. */
void kv_binding_release_locked(kv_pool *pool, struct kv_binding *binding);

kv_status kv_seq_blocks_read(kv_seq_blocks *blocks, const kv_seq_blocks *given);

#endif
