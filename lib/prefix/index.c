#include "prefix/index.h"

#include "base/error.h"
#include "prefix/eviction.h"
#include "prefix/index_table.h"

#include <stdlib.h>
#include <string.h>

struct entry {
    struct kv_block_key key;
    uint64_t parent_word; /* of the parent's key, which tells whether its slot has gone to another block */
    struct kv_block_use last_use;
    bool filled;
};

struct kv_index {
    struct kv_index_table table;
    struct kv_evictor *evictor;
    struct entry entries[];
};

kv_status kv_index_create(uint32_t slots, enum kv_eviction eviction, struct kv_index **index)
{
    struct kv_index *made = calloc(1, sizeof *made + slots * sizeof made->entries[0]);
    if (!made)
        return kv_fail_memory();

    kv_status status = kv_index_table_init(&made->table, slots);
    if (!status)
        status = kv_evictor_create(slots, eviction, &made->evictor);
    if (status) {
        kv_index_destroy(made);
        return status;
    }
    *index = made;
    return KV_OK;
}

void kv_index_destroy(struct kv_index *index)
{
    if (!index)
        return;
    kv_evictor_destroy(index->evictor);
    kv_index_table_free(&index->table);
    free(index);
}

uint32_t kv_index_find(const struct kv_index *index, const struct kv_block_key *key)
{
    uint32_t slot = kv_index_table_first(&index->table, key->words[0]);
    while (slot != KV_NO_BLOCK && memcmp(&index->entries[slot].key, key, sizeof *key) != 0)
        slot = kv_index_table_next(&index->table, slot);
    return slot;
}

const struct kv_block_key *kv_index_key(const struct kv_index *index, uint32_t slot)
{
    return index->entries[slot].filled ? &index->entries[slot].key : NULL;
}

static void note_use(struct kv_index *index, uint32_t slot, struct kv_block_use use)
{
    index->entries[slot].last_use = use;
    if (use.parent != KV_NO_BLOCK)
        index->entries[slot].parent_word = index->entries[use.parent].key.words[0];
}

void kv_index_add(struct kv_index *index, uint32_t slot, const struct kv_block_key *key,
                  struct kv_block_use use)
{
    index->entries[slot] = (struct entry){.key = *key, .filled = true};
    note_use(index, slot, use);
    kv_index_table_add(&index->table, slot, key->words[0]);
    kv_evictor_add(index->evictor, slot);
}

void kv_index_use(struct kv_index *index, uint32_t slot, struct kv_block_use use)
{
    note_use(index, slot, use);
    kv_evictor_use(index->evictor, slot);
}

struct kv_block_use kv_index_last_use(const struct kv_index *index, uint32_t slot)
{
    const struct entry *entry = &index->entries[slot];
    struct kv_block_use use = entry->last_use;
    const struct kv_block_key *parent = use.parent == KV_NO_BLOCK ? NULL : kv_index_key(index, use.parent);
    if (!parent || parent->words[0] != entry->parent_word)
        use.parent = KV_NO_BLOCK;
    return use;
}

void kv_index_hold(struct kv_index *index, uint32_t slot)
{
    kv_evictor_hold(index->evictor, slot);
}

void kv_index_let_go(struct kv_index *index, uint32_t slot)
{
    kv_evictor_let_go(index->evictor, slot);
}

void kv_index_move(struct kv_index *index, uint32_t from, uint32_t to)
{
    index->entries[to] = index->entries[from];
    kv_index_remove(index, from);
    kv_index_table_add(&index->table, to, index->entries[to].key.words[0]);
    kv_evictor_move(index->evictor, from, to);
}

void kv_index_remove(struct kv_index *index, uint32_t slot)
{
    kv_index_table_remove(&index->table, slot, index->entries[slot].key.words[0]);
    index->entries[slot].filled = false;
}

uint32_t kv_index_evict(struct kv_index *index)
{
    uint32_t slot = kv_evictor_evict(index->evictor);
    kv_index_remove(index, slot);
    return slot;
}
