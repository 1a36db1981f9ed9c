/* The reference-counted pages of one group, in one tier. The pool's lock guards them.
 *
 * A page that loses its last reference may wait first: on a GPU, until the engine's work on it is done; and
 * if it is cached, until the host tier has a copy. Then a cached page is idle, and any other is free.
 *
 * An attached or an adopted pool has only the pages that their owner has lent it. The others are absent. */
#ifndef KV_POOL_PAGES_H
#define KV_POOL_PAGES_H

#include "prefix/index.h"

#include <pthread.h>
#include <stddef.h>

#define KV_NO_PAGE KV_NO_BLOCK

struct kv_cached_page {
    uint64_t edition;    /* the same for exact copies; equal keys promise no more than equal meaning */
    uint64_t written_at; /* a moment of timeline.h */
};

struct kv_page_flags {
    bool waits; /* it is in one of the two queues, though it may have got a reference since */
    bool is_saved;
    bool is_absent;
    bool is_leaving; /* its owner may be reading it, and gets it back in place of the free list */
};

struct kv_pages {
    uint32_t total;
    uint32_t free_count;
    uint32_t *free;       /* a stack */
    uint32_t *references; /* and one more, for a page that is never free */
    struct kv_page_flags *flags;

    uint32_t absent_count;
    uint32_t departed_count;
    uint32_t *departed; /* those that have left and that the owner must be told of; or NULL */

    /* Only on a GPU. */
    uint64_t *used_until;
    uint64_t passed;
    uint32_t retiring_count;
    uint32_t *retiring;

    /* Only with reuse. */
    struct kv_index *index;
    struct kv_cached_page *cached;
    uint32_t idle_count;
    uint64_t evictions;

    /* Only with that, and before a host tier. */
    pthread_cond_t *saver;
    bool has_cached_retiring;
    uint32_t *unsaved; /* a ring */
    uint32_t first_unsaved;
    uint32_t unsaved_count;
    uint32_t saving_count;
};

/* The pages are to be destroyed even after a failure of these. */
kv_status kv_pages_init(struct kv_pages *pages, uint32_t total, bool on_gpu);
kv_status kv_pages_add_index(struct kv_pages *pages, enum kv_eviction eviction, pthread_cond_t *saver);
kv_status kv_pages_make_absent(struct kv_pages *pages, bool lists_departures);
void kv_pages_destroy(struct kv_pages *pages);

/* Those that can be taken now. */
static inline uint32_t kv_pages_available(const struct kv_pages *pages)
{
    return pages->free_count + pages->idle_count;
}

/* Those that are kept only for reuse. */
uint32_t kv_pages_spare(const struct kv_pages *pages);

static inline bool kv_pages_is_idle(const struct kv_pages *pages, uint32_t id)
{
    return !pages->references[id] && !pages->flags[id].waits;
}

/* The caller has checked that they are available. */
void kv_pages_take(struct kv_pages *pages, uint32_t *ids, size_t count);
void kv_pages_share(struct kv_pages *pages, const uint32_t *ids, size_t count);
void kv_pages_release(struct kv_pages *pages, const uint32_t *ids, size_t count, uint64_t used_until);

/* Makes an absent page free, and lets one that is leaving stay. */
void kv_pages_admit(struct kv_pages *pages, uint32_t id);

/* Gives a reference to a page that may be absent, and that is to leave after its last. */
void kv_pages_host(struct kv_pages *pages, uint32_t id);

/* Makes these leave: at once if they are free, and else when they would be. */
void kv_pages_dismiss(struct kv_pages *pages, const uint32_t *ids, size_t count);
void kv_pages_dismiss_free(struct kv_pages *pages, uint32_t kept);

/* Frees those that have retired by this moment. */
void kv_pages_pass(struct kv_pages *pages, uint64_t moment);

/* NULL for a page that is not cached. */
static inline const struct kv_block_key *kv_pages_key(const struct kv_pages *pages, uint32_t id)
{
    return pages->index ? kv_index_key(pages->index, id) : NULL;
}

/* As sharing, for a page that may be cached and have no reference. */
void kv_pages_claim(struct kv_pages *pages, uint32_t id);

/* For a page with a reference and no key. Returns the page that has the key now, which is another if that is
 * in use. */
uint32_t kv_pages_cache(struct kv_pages *pages, uint32_t id, const struct kv_block_key *key,
                        struct kv_block_use use, struct kv_cached_page about);

/* Takes the key from a page, such as one that is about to change. */
void kv_pages_forget(struct kv_pages *pages, uint32_t id);
void kv_pages_forget_all(struct kv_pages *pages);

/* The page that is next in line for the host tier, unless it has been claimed since; or KV_NO_PAGE. */
uint32_t kv_pages_next_unsaved(const struct kv_pages *pages);

/* Claims the next page that waits for the host tier; KV_NO_PAGE if there is none. */
uint32_t kv_pages_begin_saving(struct kv_pages *pages);
void kv_pages_end_saving(struct kv_pages *pages, uint32_t id);

#endif
