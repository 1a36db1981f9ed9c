#include "pool/pages.h"

#include "base/error.h"
#include "base/numbers.h"

#include <stdlib.h>

kv_status kv_pages_init(struct kv_pages *pages, uint32_t total, bool on_gpu)
{
    size_t count = (size_t)total + 1;
    *pages = (struct kv_pages){total, total, calloc(count, sizeof(uint32_t)), calloc(count, sizeof(uint32_t)),
                               .flags = calloc(count, sizeof *pages->flags)};
    if (on_gpu) {
        pages->used_until = calloc(count, sizeof *pages->used_until);
        pages->retiring = calloc(count, sizeof *pages->retiring);
    }
    if (!pages->free || !pages->references || !pages->flags ||
        (on_gpu && (!pages->used_until || !pages->retiring)))
        return kv_fail_memory();
    for (uint32_t i = 0; i < total; i++)
        pages->free[i] = total - 1 - i;
    pages->references[total] = 1;
    return KV_OK;
}

kv_status kv_pages_add_index(struct kv_pages *pages, enum kv_eviction eviction, pthread_cond_t *saver)
{
    size_t count = (size_t)pages->total + 1;
    pages->cached = calloc(count, sizeof *pages->cached);
    pages->saver = saver;
    pages->unsaved = saver ? calloc(count, sizeof *pages->unsaved) : NULL;
    if (!pages->cached || (saver && !pages->unsaved))
        return kv_fail_memory();
    return kv_index_create((uint32_t)count, eviction, &pages->index);
}

kv_status kv_pages_make_absent(struct kv_pages *pages, bool lists_departures)
{
    for (uint32_t id = 0; id < pages->total; id++)
        pages->flags[id].is_absent = true;
    pages->absent_count = pages->total;
    pages->free_count = 0;
    pages->departed = lists_departures ? calloc((size_t)pages->total + 1, sizeof *pages->departed) : NULL;
    return lists_departures && !pages->departed ? kv_fail_memory() : KV_OK;
}

void kv_pages_destroy(struct kv_pages *pages)
{
    if (pages->index)
        kv_index_destroy(pages->index);
    free(pages->free);
    free(pages->references);
    free(pages->flags);
    free(pages->departed);
    free(pages->used_until);
    free(pages->retiring);
    free(pages->cached);
    free(pages->unsaved);
}

static uint32_t *unsaved_at(const struct kv_pages *pages, uint32_t place)
{
    return &pages->unsaved[(pages->first_unsaved + place) % (pages->total + 1)];
}

uint32_t kv_pages_spare(const struct kv_pages *pages)
{
    uint32_t count = pages->idle_count + pages->saving_count;
    for (uint32_t place = 0; place < pages->unsaved_count; place++)
        count += !pages->references[*unsaved_at(pages, place)];
    return count;
}

static uint32_t evict(struct kv_pages *pages)
{
    pages->idle_count--;
    pages->evictions++;
    return kv_index_evict(pages->index);
}

void kv_pages_take(struct kv_pages *pages, uint32_t *ids, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        ids[i] = pages->free_count ? pages->free[--pages->free_count] : evict(pages);
        pages->references[ids[i]] = 1;
    }
}

void kv_pages_share(struct kv_pages *pages, const uint32_t *ids, size_t count)
{
    uint32_t *references = pages->references;
    for (size_t i = 0; i < count; i++)
        references[ids[i]]++;
}

static bool is_in_engines_use(const struct kv_pages *pages, uint32_t id)
{
    return pages->used_until && pages->used_until[id] > pages->passed;
}

static void depart(struct kv_pages *pages, uint32_t id)
{
    pages->flags[id] = (struct kv_page_flags){.is_absent = true};
    pages->absent_count++;
    if (pages->departed)
        pages->departed[pages->departed_count++] = id;
}

/* For a page without references that is in no queue. */
static void put_away(struct kv_pages *pages, uint32_t id)
{
    if (is_in_engines_use(pages, id)) {
        pages->flags[id].waits = true;
        pages->retiring[pages->retiring_count++] = id;
        if (pages->saver && !pages->has_cached_retiring && kv_pages_key(pages, id)) {
            pages->has_cached_retiring = true;
            pthread_cond_signal(pages->saver);
        }
    } else if (pages->flags[id].is_leaving) {
        depart(pages, id);
    } else if (!kv_pages_key(pages, id)) {
        pages->free[pages->free_count++] = id;
    } else if (pages->saver && !pages->flags[id].is_saved) {
        pages->flags[id].waits = true;
        *unsaved_at(pages, pages->unsaved_count++) = id;
        pthread_cond_signal(pages->saver);
    } else {
        kv_index_let_go(pages->index, id);
        pages->idle_count++;
    }
}

/* Backward, so that the next sequence gets these pages in the same order, and adjacent ones stay adjacent;
 * and so that a prefix outlasts what follows it in the cache. */
void kv_pages_release(struct kv_pages *pages, const uint32_t *ids, size_t count, uint64_t used_until)
{
    for (size_t i = 0; pages->used_until && used_until > pages->passed && i < count; i++)
        pages->used_until[ids[i]] = kv_max(pages->used_until[ids[i]], used_until);
    for (size_t i = count; i-- > 0;)
        if (--pages->references[ids[i]] == 0 && !pages->flags[ids[i]].waits)
            put_away(pages, ids[i]);
}

void kv_pages_admit(struct kv_pages *pages, uint32_t id)
{
    if (pages->flags[id].is_absent) {
        pages->absent_count--;
        pages->free[pages->free_count++] = id;
    }
    pages->flags[id].is_absent = pages->flags[id].is_leaving = false;
}

void kv_pages_host(struct kv_pages *pages, uint32_t id)
{
    pages->absent_count -= pages->flags[id].is_absent;
    pages->flags[id].is_absent = false;
    pages->flags[id].is_leaving = true;
    pages->references[id]++;
}

void kv_pages_dismiss(struct kv_pages *pages, const uint32_t *ids, size_t count)
{
    for (size_t i = 0; i < count; i++)
        pages->flags[ids[i]].is_leaving = !pages->flags[ids[i]].is_absent;
    uint32_t kept = 0;
    for (uint32_t i = 0; i < pages->free_count; i++)
        if (pages->flags[pages->free[i]].is_leaving)
            depart(pages, pages->free[i]);
        else
            pages->free[kept++] = pages->free[i];
    pages->free_count = kept;
}

void kv_pages_dismiss_free(struct kv_pages *pages, uint32_t kept)
{
    while (pages->free_count > kept)
        depart(pages, pages->free[--pages->free_count]);
}

void kv_pages_pass(struct kv_pages *pages, uint64_t moment)
{
    uint32_t count = pages->retiring_count;
    pages->passed = moment;
    pages->retiring_count = 0;
    pages->has_cached_retiring = false;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t id = pages->retiring[i];
        pages->flags[id].waits = false;
        if (!pages->references[id])
            put_away(pages, id);
    }
}

/* The host tier may have dropped its copy by the time that this is idle again. */
void kv_pages_claim(struct kv_pages *pages, uint32_t id)
{
    if (kv_pages_is_idle(pages, id)) {
        kv_index_hold(pages->index, id);
        pages->idle_count--;
    }
    pages->references[id]++;
    pages->flags[id].is_saved = false;
}

uint32_t kv_pages_cache(struct kv_pages *pages, uint32_t id, const struct kv_block_key *key,
                        struct kv_block_use use, struct kv_cached_page about)
{
    uint32_t twin = kv_index_find(pages->index, key);
    if (twin != KV_NO_PAGE && !kv_pages_is_idle(pages, twin)) {
        kv_index_use(pages->index, twin, use);
        return twin;
    }
    if (twin == KV_NO_PAGE) {
        kv_index_add(pages->index, id, key, use);
    } else {
        kv_pages_claim(pages, twin);
        kv_index_move(pages->index, twin, id);
        kv_index_use(pages->index, id, use);
        kv_pages_release(pages, &twin, 1, 0);
    }
    pages->cached[id] = about;
    pages->flags[id].is_saved = false;
    return id;
}

void kv_pages_forget(struct kv_pages *pages, uint32_t id)
{
    if (!kv_pages_key(pages, id))
        return;
    kv_pages_claim(pages, id);
    kv_index_remove(pages->index, id);
    kv_pages_release(pages, &id, 1, 0);
}

void kv_pages_forget_all(struct kv_pages *pages)
{
    for (uint32_t id = pages->index ? pages->total : 0; id-- > 0;)
        kv_pages_forget(pages, id);
}

uint32_t kv_pages_next_unsaved(const struct kv_pages *pages)
{
    return pages->unsaved_count ? pages->unsaved[pages->first_unsaved] : KV_NO_PAGE;
}

uint32_t kv_pages_begin_saving(struct kv_pages *pages)
{
    while (pages->unsaved_count) {
        uint32_t id = *unsaved_at(pages, 0);
        pages->first_unsaved = (pages->first_unsaved + 1) % (pages->total + 1);
        pages->unsaved_count--;
        pages->flags[id].waits = false;
        if (pages->references[id])
            continue;
        if (kv_pages_key(pages, id) && !is_in_engines_use(pages, id)) {
            pages->references[id] = 1;
            pages->saving_count++;
            return id;
        }
        put_away(pages, id);
    }
    return KV_NO_PAGE;
}

void kv_pages_end_saving(struct kv_pages *pages, uint32_t id)
{
    pages->saving_count--;
    pages->flags[id].is_saved = pages->references[id] == 1; /* or else it has been claimed meanwhile */
    kv_pages_release(pages, &id, 1, 0);
}
