/* Changes to a cache that a server prepares on every rank, so that committing them cannot fail; and reading a
 * task back. Thread-safe, but a change or a hold belongs to one thread at a time. */
#ifndef KV_LORA_STAGED_H
#define KV_LORA_STAGED_H

#include "adapter/model.h"

#include <kv/lora.h>

struct kv_lora_change;
struct kv_lora_hold;

/* NULL if the cache is disabled. */
const kv_lora_model *kv_lora_cache_model(const kv_lora_cache *cache);

const kv_pool *kv_lora_cache_pool(const kv_lora_cache *cache);

/* The `lora` of a descriptor, for this rank; NULL when memory runs out. */
json_t *kv_lora_to_json(kv_lora_cache *cache, bool with_tasks);

struct kv_lora_manifest {
    const char *hash;
    const struct kv_lora_row *rows;
    size_t row_count;
};

/* Reserves the id and the pages, and fails as kv_lora_load does. The tasks that must give way stay whole, and
 * are set aside for it; a request for one of those gets KV_BUSY until the change has ended. */
kv_status kv_lora_stage_load(kv_lora_cache *cache, const char *task, const struct kv_lora_manifest *manifest,
                             uint64_t flags, struct kv_lora_change **change);

/* Where the caller writes each row's share, as kv_spot describes it; NULL for another stage's row. All of it
 * is NULL if the task is cached with that hash. */
char *const *kv_lora_change_targets(struct kv_lora_change *change);

/* The tasks that it will evict; NULL past the last. */
const char *kv_lora_change_victim(const struct kv_lora_change *change, size_t index);

/* An empty change, and two steps that any change can take. A task that is not cached gives KV_NOT_CACHED, and
 * one that cannot be evicted KV_BUSY; either leaves the change as it was. */
kv_status kv_lora_stage(kv_lora_cache *cache, struct kv_lora_change **change);
kv_status kv_lora_stage_evict(struct kv_lora_change *change, const char *task);
kv_status kv_lora_stage_pin(struct kv_lora_change *change, const char *task, bool pinned);

/* Both free the change, and accept NULL. */
void kv_lora_commit(struct kv_lora_change *change);
void kv_lora_abort(struct kv_lora_change *change);

/* Keeps a task's pages as they are, without counting as a use. The manifest lives as long as the hold. */
kv_status kv_lora_hold(kv_lora_cache *cache, const char *task, struct kv_lora_hold **hold,
                       struct kv_lora_manifest *manifest);

/* Copies a row's share to host memory, from the device tier if the task is there. */
kv_status kv_lora_read_row(struct kv_lora_hold *hold, size_t row, void *to);
void kv_lora_let_go(struct kv_lora_hold *hold);

#endif
