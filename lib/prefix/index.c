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
    const struct kv_eviction_policy *policy;
    void *state; /* the policy's */
    struct entry entries[];
};

kv_status kv_index_create(uint32_t slots, enum kv_eviction eviction, struct kv_index **index)
{
    struct kv_index *made = calloc(1, sizeof *made + slots * sizeof made->entries[0]);
    if (!made)
        return kv_fail_memory();

    made->policy = eviction == KV_EVICT_LRU ? &kv_lru_policy : &kv_adaptive_policy;
    made->state = made->policy->create(slots);
    kv_status status = made->state ? kv_index_table_init(&made->table, slots) : kv_fail_memory();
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
    if (index->state)
        index->policy->destroy(index->state);
    kv_index_table_free(&index->table);
    free(index);
}

uint32_t kv_index_find(const struct kv_index *index, const struct kv_block_key *key)
{
    struct kv_index_probe probe = kv_index_table_probe(&index->table, key->words[0]);
    for (;;) {
        uint32_t slot = kv_index_table_next(&index->table, &probe);
        if (slot == KV_NO_BLOCK || memcmp(&index->entries[slot].key, key, sizeof *key) == 0)
            return slot;
    }
}

static void prefetch(const struct kv_index *index, uint64_t word)
{
    __builtin_prefetch(&index->table.cells[kv_index_table_probe(&index->table, word).cell]);
    if (index->policy->prefetch)
        index->policy->prefetch(index->state, word);
}

void kv_index_prefetch(const struct kv_index *index, const struct kv_block_key *key)
{
    prefetch(index, key->words[0]);
}

const struct kv_block_key *kv_index_key(const struct kv_index *index, uint32_t slot)
{
    return index->entries[slot].filled ? &index->entries[slot].key : NULL;
}

void kv_index_add(struct kv_index *index, uint32_t slot, const struct kv_block_key *key,
                  struct kv_block_use use)
{
    index->entries[slot] = (struct entry){.key = *key, .filled = true};
    kv_index_table_add(&index->table, slot, key->words[0]);
    if (index->policy->add)
        index->policy->add(index->state, slot, key->words[0]);
    kv_index_use(index, slot, use);
}

void kv_index_use(struct kv_index *index, uint32_t slot, struct kv_block_use use)
{
    index->entries[slot].last_use = use;
    if (use.parent != KV_NO_BLOCK)
        index->entries[slot].parent_word = index->entries[use.parent].key.words[0];
    if (index->policy->use)
        index->policy->use(index->state, slot, use);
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
    index->policy->hold(index->state, slot);
}

void kv_index_let_go(struct kv_index *index, uint32_t slot)
{
    index->policy->let_go(index->state, slot);
}

static void empty_slot(struct kv_index *index, uint32_t slot)
{
    kv_index_table_remove(&index->table, slot, index->entries[slot].key.words[0]);
    index->entries[slot].filled = false;
}

void kv_index_move(struct kv_index *index, uint32_t from, uint32_t to)
{
    index->entries[to] = index->entries[from];
    empty_slot(index, from);
    kv_index_table_add(&index->table, to, index->entries[to].key.words[0]);
    if (index->policy->move)
        index->policy->move(index->state, from, to);
}

void kv_index_remove(struct kv_index *index, uint32_t slot)
{
    empty_slot(index, slot);
    if (index->policy->remove)
        index->policy->remove(index->state, slot, index->entries[slot].key.words[0]);
}

uint32_t kv_index_evict(struct kv_index *index)
{
    uint32_t slot = index->policy->choose(index->state);
    const struct entry *victim = &index->entries[slot];
    if (victim->last_use.parent != KV_NO_BLOCK) { /* it is the likeliest to go next */
        __builtin_prefetch(&index->entries[victim->last_use.parent].parent_word);
        prefetch(index, victim->parent_word);
    }
    kv_index_hold(index, slot);
    kv_index_remove(index, slot);
    return slot;
}
