/* Changes that are prepared first, and then committed or aborted. */
#include "base/options.h"
#include "lora/cache.h"

#include <stdlib.h>

/* A task that the change keeps where it is, and then uses, pins or unpins. */
struct step {
    struct kv_list in_change;
    struct kv_lora_task *task;
    uint64_t flags;
    enum { USE, PIN, UNPIN } action;
};

struct kv_lora_change {
    kv_lora_cache *cache;
    struct kv_list victims;
    struct kv_list steps;

    struct kv_content *content; /* that it brings, or NULL */
    char hash[KV_HASH_BYTES];
    uint64_t flags;
    char *spill; /* stands in for the pages that it will get only from other tasks */
    char **no_targets;
};

static kv_status check_enabled(const kv_lora_cache *cache)
{
    return kv_lora_is_enabled(cache) ? KV_OK : kv_fail(KV_DISABLED, "the pool has no adapter cache");
}

kv_status kv_lora_stage(kv_lora_cache *cache, struct kv_lora_change **change)
{
    KV_TRY(check_enabled(cache));
    struct kv_lora_change *created = calloc(1, sizeof *created);
    if (!created)
        return kv_fail_memory();
    created->cache = cache;
    kv_list_init(&created->victims);
    kv_list_init(&created->steps);
    *change = created;
    return KV_OK;
}

static kv_status add_step(struct kv_lora_change *change, struct step step)
{
    struct step *added = malloc(sizeof *added);
    if (!added)
        return kv_fail_memory();
    *added = step;
    step.task->content->holds++;
    kv_list_append(&change->steps, &added->in_change);
    return KV_OK;
}

static void set_aside(struct kv_lora_change *change, struct kv_lora_task *task)
{
    task->change = change;
    kv_list_append(&change->victims, &task->in_victims);
}

static kv_status reserve(struct kv_lora_change *change, struct kv_content *content)
{
    kv_lora_cache *cache = change->cache;
    struct kv_need need = kv_task_need(cache, content);
    KV_TRY(kv_room_check(cache, need, content->task->id));
    uint32_t free_count = cache->tiers[KV_HOST_TIER].free_count;
    for (uint64_t found = free_count; found < need.pages;) {
        struct kv_content *victim = kv_room_next_victim(cache, need);
        set_aside(change, victim->task);
        found += victim->page_count;
    }
    kv_content_take_pages(cache, content, KV_HOST_TIER, (uint32_t)kv_min(free_count, content->page_count));
    content->task->change = change;
    change->content = content;
    return KV_OK;
}

static kv_status stage_in(struct kv_lora_change *change, struct kv_lora_task *task,
                          const struct kv_lora_manifest *manifest)
{
    bool is_there;
    KV_TRY(kv_task_check_unclaimed(task));
    if (!kv_list_is_empty(&task->loads))
        return kv_fail(KV_BUSY, "task '%s' is being loaded by another call", task->id);
    KV_TRY(kv_task_admit(task, manifest->hash, change->flags, &is_there));
    if (is_there)
        return add_step(change, (struct step){.task = task, .flags = change->flags, .action = USE});

    struct kv_content *content;
    KV_TRY(kv_content_create(change->cache, task, manifest->rows, manifest->row_count, &content));
    kv_status status = reserve(change, content);
    if (status)
        kv_content_free(change->cache, content);
    return status;
}

static kv_status try_to_stage(struct kv_lora_change *change, const char *id,
                              const struct kv_lora_manifest *manifest)
{
    struct kv_lora_task *task;
    KV_TRY(kv_task_obtain(change->cache, id, &task));
    kv_status status = stage_in(change, task, manifest);
    kv_task_tidy(change->cache, task);
    return status;
}

static kv_status provide_targets(struct kv_lora_change *change, size_t rows)
{
    const kv_lora_cache *cache = change->cache;
    struct kv_content *content = change->content;
    if (!content) {
        change->no_targets = calloc(rows + 1, sizeof *change->no_targets);
        return change->no_targets ? KV_OK : kv_fail_memory();
    }
    kv_content_aim_at_pages(cache, content);
    uint32_t taken = content->stays[KV_HOST_TIER].taken;
    if (taken == content->page_count)
        return KV_OK;
    change->spill = calloc(content->page_count - taken, cache->paging.page_bytes);
    if (!change->spill)
        return kv_fail_memory();
    for (size_t row = 0; row < rows; row++) {
        const struct kv_spot *spot = &content->spots[row];
        if (spot->slots && spot->page >= taken)
            content->targets[row] = change->spill + (spot->page - taken) * cache->paging.page_bytes +
                                    spot->slot * kv_lora_slot_bytes(cache);
    }
    return KV_OK;
}

static kv_status check_manifest(const kv_lora_cache *cache, const struct kv_lora_manifest *manifest)
{
    KV_TRY(kv_label_check("the adapter's hash", manifest->hash));
    if (strlen(manifest->hash) >= KV_HASH_BYTES)
        return kv_fail(KV_INVALID, "the adapter's hash is longer than %d bytes", KV_HASH_BYTES - 1);
    return kv_lora_rows_check(cache->model, manifest->rows, manifest->row_count);
}

kv_status kv_lora_stage_load(kv_lora_cache *cache, const char *task, const struct kv_lora_manifest *manifest,
                             uint64_t flags, struct kv_lora_change **change)
{
    struct kv_lora_change *staged;
    KV_TRY(check_enabled(cache));
    KV_TRY(kv_label_check("the task id", task));
    KV_TRY(kv_flags_check(flags, KV_SOURCE_FLAGS));
    KV_TRY(check_manifest(cache, manifest));
    KV_TRY(kv_lora_stage(cache, &staged));
    kv_copy_text(staged->hash, sizeof staged->hash, manifest->hash);
    staged->flags = flags;

    struct kv_deadline deadline = kv_lora_deadline(cache);
    kv_status status;
    kv_lora_lock(cache);
    do
        status = try_to_stage(staged, task, manifest);
    while (status == KV_NOT_YET && kv_lora_await_progress(cache, deadline));
    kv_lora_unlock(cache, status);

    if (!status)
        status = provide_targets(staged, manifest->row_count);
    if (status)
        kv_lora_abort(staged);
    else
        *change = staged;
    return status;
}

char *const *kv_lora_change_targets(struct kv_lora_change *change)
{
    return change->content ? change->content->targets : change->no_targets;
}

const char *kv_lora_change_victim(const struct kv_lora_change *change, size_t index)
{
    KV_EACH (node, &change->victims)
        if (index-- == 0)
            return KV_CONTAINER(node, struct kv_lora_task, in_victims)->id;
    return NULL;
}

static kv_status try_to_evict(struct kv_lora_change *change, const char *id)
{
    struct kv_lora_task *task = kv_task_find(change->cache, id);
    if (!task)
        return kv_task_check_cached(NULL, id);
    if (task->change == change && !kv_list_is_empty(&task->in_victims))
        return KV_OK;
    KV_TRY(kv_task_check_evictable(task, id));
    set_aside(change, task);
    return KV_OK;
}

kv_status kv_lora_stage_evict(struct kv_lora_change *change, const char *task)
{
    struct kv_deadline deadline = kv_lora_deadline(change->cache);
    kv_status status;
    kv_lora_lock(change->cache);
    do
        status = try_to_evict(change, task);
    while (status == KV_NOT_YET && kv_lora_await_progress(change->cache, deadline));
    return kv_lora_unlock(change->cache, status);
}

static kv_status stage_pin(struct kv_lora_change *change, const char *id, bool pinned)
{
    struct kv_lora_task *task = kv_task_find(change->cache, id);
    KV_TRY(kv_task_check_cached(task, id));
    if (!task->content)
        return kv_fail(KV_BUSY, "task '%s' is being loaded by another call", id);
    return add_step(change, (struct step){.task = task, .action = pinned ? PIN : UNPIN});
}

kv_status kv_lora_stage_pin(struct kv_lora_change *change, const char *task, bool pinned)
{
    kv_lora_lock(change->cache);
    return kv_lora_unlock(change->cache, stage_pin(change, task, pinned));
}

static void end_steps(struct kv_lora_change *change, bool take)
{
    KV_EACH (node, &change->steps) {
        struct step *step = KV_CONTAINER(node, struct step, in_change);
        step->task->content->holds--;
        if (take && step->action == USE) {
            change->cache->tiers[KV_HOST_TIER].hits++;
            kv_task_use(change->cache, step->task, step->flags);
        } else if (take) {
            step->task->is_pinned = step->action == PIN;
        }
        free(step);
    }
}

static void end_victims(struct kv_lora_change *change, bool evict)
{
    KV_EACH (node, &change->victims) {
        struct kv_lora_task *task = KV_CONTAINER(node, struct kv_lora_task, in_victims);
        kv_list_remove(node);
        task->change = NULL;
        if (evict)
            kv_task_evict(change->cache, task);
    }
}

/* Gives up the lock meanwhile. */
static void install(struct kv_lora_change *change)
{
    kv_lora_cache *cache = change->cache;
    struct kv_content *content = change->content;
    const struct kv_stay *stay = &content->stays[KV_HOST_TIER];
    uint32_t written = stay->taken;
    kv_task_install(cache, content, change->hash);
    kv_task_use(cache, content->task, change->flags);

    kv_lora_unlock(cache, KV_OK);
    for (uint32_t page = written; page < content->page_count; page++)
        memcpy(kv_tier_page(&cache->tiers[KV_HOST_TIER], stay->pages[page]),
               change->spill + (page - written) * cache->paging.page_bytes, content->used_bytes[page]);
    kv_lora_lock(cache);
    content->task->change = NULL;
    kv_content_arrive(cache, content, KV_HOST_TIER);
}

static void withdraw(struct kv_lora_change *change)
{
    struct kv_lora_task *task = change->content->task;
    kv_content_free(change->cache, change->content);
    task->change = NULL;
    kv_task_tidy(change->cache, task);
}

static void end(struct kv_lora_change *change, bool commit)
{
    if (!change)
        return;
    kv_lora_lock(change->cache);
    end_victims(change, commit);
    if (change->content)
        (commit ? install : withdraw)(change);
    end_steps(change, commit);
    kv_lora_announce_progress(change->cache);
    kv_lora_unlock(change->cache, KV_OK);
    free(change->no_targets);
    free(change->spill);
    free(change);
}

void kv_lora_commit(struct kv_lora_change *change)
{
    end(change, true);
}

void kv_lora_abort(struct kv_lora_change *change)
{
    end(change, false);
}
