/* A pool's sequences. One holds a reference to each of its pages, and never writes to a page that it shares.
 * It is listed under its id, hidden until it is published; or it is a snapshot, which no id finds and nothing
 * changes.
 *
 * Functions whose names end in _locked need the pool's lock, and the others take it themselves. Without it, a
 * sequence may be read only while it cannot change: a snapshot, a hidden one, or one whose `user` is the
 * reader. */
#ifndef KV_POOL_SEQUENCE_H
#define KV_POOL_SEQUENCE_H

#include "base/list.h"
#include "base/nonce.h"
#include "plan/route.h"
#include "plan/view.h"
#include "pool/pages.h"
#include "pool/progress.h"
#include "pool/tree.h"
#include "prefix/transcript.h"

#define KV_NEVER_INDEXED UINT32_MAX

/* A shelf is the pages of one group, or after those the states, in either tier. */
#define KV_STATE_SHELF KV_MAX_GROUPS
#define KV_SHELVES (KV_STATE_SHELF + 1)

/* One group's block table. During a step and under a tree it has more blocks than the extent needs. */
struct kv_page_list {
    uint32_t *pages;
    struct kv_blocks blocks;
    uint32_t capacity;
    uint32_t shown; /* how many entries are as the buffers of `shown_in` have them */

    /* What an open step has done, so that it can be undone, and so that forks can see past it. */
    uint32_t end_before;
    uint32_t copied_block;
    uint32_t original; /* the shared page that the block had, or KV_NO_PAGE */
};

/* The recurrent state after so many tokens. */
struct kv_checkpoint {
    uint32_t tokens;
    uint32_t page;
};

/* Who has the sequence to itself. A write changes what a snapshot would hold, so that waits for it. */
enum kv_user { KV_NO_USER, KV_A_STEP, KV_A_WRITE, KV_A_RECEIVE, KV_A_CLIENT };

/* A receive into an engine's reserved tokens. Only one is ever begun for them. */
enum kv_flow { KV_NO_INFLOW, KV_FLOWING, KV_FLOWN };

struct kv_binding;

struct kv_sequence {
    char id[KV_LABEL_BYTES]; /* first, so that an id can stand for a sequence in a search */

    /* What every step needs comes together. */
    unsigned references;
    unsigned mentions; /* keep the struct, but not its pages */
    enum kv_user user;
    bool is_listed;
    bool is_open;    /* it has tokens that are reserved, and may not have been written */
    bool by_engine;  /* which may use it while it is hidden */
    bool is_engines; /* the engine has changed it, so no client may */
    bool is_paused;  /* its pages are those of the host tier */
    _Atomic bool published;
    uint32_t moves;          /* of its pages between the tiers, that have not ended or have failed */
    uint32_t indexed_tokens; /* whose blocks the prefix index has been told of; or KV_NEVER_INDEXED */
    uint32_t prompt_tokens;
    uint32_t streamed_tokens; /* those of an open step, if it lets offers follow it */
    uint32_t next_state;      /* the page for the state after that step */
    uint64_t revision;        /* counts its changes, alike on all ranks */
    uint64_t written_at;      /* two moments of the timeline */
    uint64_t used_until;
    const void *shown_in;
    struct kv_tree tree;
    struct kv_shape shape;
    struct kv_transcript *transcript; /* which has the shape's ids, or NULL */

    kv_status move_failure;
    uint32_t reused_tokens; /* before which a transfer has nothing to bring to this rank */
    uint32_t reused_blocks;

    struct kv_nonce origin; /* the same on all ranks */
    uint64_t serial;        /* tells it from later sequences of the same id */
    size_t sealed_as;       /* its place in an import, until that ends */
    struct kv_list in_pool;
    _Atomic uint64_t bytes_written; /* by a transfer, while it is hidden */

    /* While it is open, or streamed. A streaming offer's snapshot shares the first. */
    struct kv_progress *written;
    struct kv_progress *arrived;
    enum kv_flow inflow;

    struct kv_binding *binding;  /* an engine's own blocks, in place of lists and checkpoints; or NULL */
    struct kv_list holds;        /* of the tenants that have a copy of it */
    bool is_landlords;           /* in an attached pool: the landlord has a copy, or has been offered one */
    uint64_t published_revision; /* the latest that its engine has published there */
    uint64_t publications;       /* of that revision; the landlord counts them too */

    uint32_t checkpoint_count; /* the last is the present one */
    struct kv_checkpoint *checkpoints;
    struct kv_page_list lists[];
};

/* sequence.c. Those with a result give the caller a reference, to be dropped with kv_sequence_release. */

/* Unlisted, with block tables of the right lengths that have yet to be filled, and without any state. */
kv_status kv_sequence_allocate(kv_pool *pool, const char *id, const struct kv_shape *shape,
                               struct kv_sequence **sequence);
kv_status kv_sequence_allocate_bound(kv_pool *pool, const char *id, const struct kv_shape *shape,
                                     struct kv_binding *binding, struct kv_sequence **sequence);
/* For one that has no pages yet. */
void kv_sequence_discard(const kv_pool *pool, struct kv_sequence *sequence);

/* Takes the id and the pages. The sequence stays hidden until it is published or unlisted. Waits only if it
 * needs pages that are retiring. An engine's is open, and without tokens has the initial state. */
kv_status kv_sequence_reserve(kv_pool *pool, const char *id, const struct kv_shape *shape,
                              struct kv_nonce origin, struct kv_deadline deadline,
                              struct kv_sequence **sequence);
kv_status kv_sequence_reserve_for_engine(kv_pool *pool, const char *id, const struct kv_shape *shape,
                                         struct kv_nonce origin);
kv_status kv_sequence_list_locked(kv_pool *pool, struct kv_sequence *sequence);

/* As that, but asks no landlord whether the id is free. */
kv_status kv_sequence_insert_locked(kv_pool *pool, struct kv_sequence *sequence);

/* Unlists a sequence, and lists its next version under the same id and serial, which cannot fail. */
void kv_sequence_replace_locked(kv_pool *pool, struct kv_sequence *old, struct kv_sequence *sequence);

/* Unlists a sequence that was listed, or whichever version has replaced it since. */
void kv_sequence_unlist_latest(kv_pool *pool, const struct kv_sequence *sequence);

/* The one that has the id here, hidden or not; or NULL. */
struct kv_sequence *kv_sequence_listed_as(kv_pool *pool, const char *id);

kv_status kv_sequence_find(kv_pool *pool, const char *id, struct kv_sequence **sequence);
kv_status kv_sequence_find_reserved(kv_pool *pool, const char *id, struct kv_nonce origin,
                                    struct kv_sequence **sequence);
kv_status kv_sequence_find_for_engine(kv_pool *pool, const char *id, struct kv_sequence **sequence);
/* As the last, but gives no reference. */
kv_status kv_sequence_look_up_locked(kv_pool *pool, const char *id, struct kv_sequence **sequence);

/* Unlisted, and without pages: for another DP group's. */
kv_status kv_sequence_stand_for(kv_pool *pool, const char *id, const struct kv_shape *shape,
                                struct kv_sequence **sequence);

void kv_sequence_release(kv_pool *pool, struct kv_sequence *sequence);
void kv_sequence_release_locked(kv_pool *pool, struct kv_sequence *sequence);
void kv_sequence_unmention_locked(struct kv_sequence *sequence);
void kv_sequence_retain(kv_pool *pool, struct kv_sequence *sequence);
void kv_sequence_publish(kv_pool *pool, struct kv_sequence *sequence);

/* Unlists the sequence, unless it has gone already. */
void kv_sequence_unlist(kv_pool *pool, struct kv_sequence *sequence);
void kv_sequence_unlist_locked(kv_pool *pool, struct kv_sequence *sequence);
void kv_pool_unlist_all(kv_pool *pool, bool hidden_too);

/* 0 if there is no such sequence. */
uint64_t kv_sequence_bytes_written(kv_pool *pool, const char *id);

/* snapshot.c */

/* As an offer would have it: with no more than each window, and with a streamed step's tokens if `streaming`.
 * Its token ids last only while the lock is held. */
void kv_sequence_outline(kv_pool *pool, const struct kv_sequence *sequence, bool streaming,
                         struct kv_shape *shape, uint64_t *revision);
void kv_sequence_outline_locked(const kv_pool *pool, const struct kv_sequence *sequence, bool streaming,
                                struct kv_shape *shape, uint64_t *revision);

/* Of that outline, and in the same tier. Waits until it is written, but for what `written` is to tell of. */
kv_status kv_sequence_snapshot(kv_pool *pool, struct kv_sequence *original, bool streaming,
                               struct kv_deadline deadline, struct kv_sequence **snapshot);

/* Unlisted, with the original's pages for an extent that is within its own, and its states up to there. */
kv_status kv_sequence_derive_locked(kv_pool *pool, const struct kv_sequence *original, const char *id,
                                    const struct kv_extent *extent, struct kv_sequence **derived);

/* changes.c */

/* Whether the sequence is free to be changed. Closes one whose reserved tokens have been written. */
kv_status kv_sequence_check_free_locked(kv_pool *pool, struct kv_sequence *sequence, bool may_have_tree);

/* Whether its pages are in the pool proper, and have its values. */
kv_status kv_sequence_check_resident_locked(const struct kv_sequence *sequence);

/* Each gives what the sequence's extent would be, and changes nothing. */
kv_status kv_sequence_popped_locked(const kv_pool *pool, const struct kv_sequence *sequence, uint64_t count,
                                    struct kv_extent *extent);
kv_status kv_sequence_windowed_locked(const kv_pool *pool, const struct kv_sequence *sequence, uint64_t size,
                                      uint64_t sinks, struct kv_extent *extent);

/* To an extent that is within its own. */
void kv_sequence_narrow_locked(kv_pool *pool, struct kv_sequence *sequence, const struct kv_extent *extent);

/* Makes tokens whose pages it has part of it, and frees what the windows have passed. */
void kv_sequence_lengthen_locked(kv_pool *pool, struct kv_sequence *sequence, uint64_t tokens);

/* Takes over the page, and lets go of the states that the pool's history does not cover. */
void kv_sequence_add_checkpoint_locked(kv_pool *pool, struct kv_sequence *sequence, uint64_t tokens,
                                       uint32_t page);

/* For a hidden one without tokens. */
void kv_sequence_use_initial_state(kv_pool *pool, struct kv_sequence *sequence);

/* The child is listed and hidden. */
kv_status kv_sequence_fork(kv_pool *pool, struct kv_sequence *parent, const char *id, uint64_t tokens,
                           struct kv_nonce origin, bool by_engine, struct kv_sequence **child);

/* opening.c */

/* Gives it `written` and `arrived` anew, for the tokens after these; and for the states, unless they are
 * fixed. */
kv_status kv_sequence_open(kv_pool *pool, struct kv_sequence *sequence, uint64_t fixed_tokens,
                           uint64_t fixed_encoder_tokens, bool has_fixed_state);

/* With what the layers have been given so far. */
kv_status kv_progress_create_from(kv_pool *pool, uint64_t tokens, uint64_t encoder_tokens, bool has_state,
                                  struct kv_progress **progress);

/* Marks a layer of an open or a streamed sequence. */
kv_status kv_sequence_mark(kv_pool *pool, struct kv_sequence *sequence, struct kv_range layers,
                           uint64_t tokens, void *stream);

/* Makes the receive its user, if the sender's shape fits. */
kv_status kv_sequence_begin_inflow(kv_pool *pool, struct kv_sequence *sequence,
                                   const struct kv_shape *theirs);

/* With the thread's sentence. Ends a receive; or for `begun` false, one that has not come to this rank. */
void kv_sequence_end_inflow(kv_pool *pool, struct kv_sequence *sequence, bool begun, kv_status status);

/* tables.c */

/* A rank outside the sequence's attention DP group holds none of its layers. */
struct kv_share kv_sequence_share(const kv_pool *pool, const struct kv_shape *shape);
uint64_t kv_sequence_groups(const kv_pool *pool, const struct kv_sequence *sequence);
bool kv_sequence_has_states(const kv_pool *pool, const struct kv_sequence *sequence);

void kv_sequence_view(const kv_pool *pool, const struct kv_sequence *sequence, struct kv_view *view);

/* Everything that this rank holds of the sequence. */
struct kv_route kv_sequence_route(const kv_pool *pool, const struct kv_sequence *sequence);

/* With their tiers and their states. */
void kv_sequence_swap_pages(const kv_pool *pool, struct kv_sequence *a, struct kv_sequence *b);

/* Keeps only these of its blocks. */
void kv_page_list_narrow(struct kv_page_list *list, struct kv_pages *pages, struct kv_blocks blocks,
                         uint64_t used_until);

/* Where in the pool a slot lies, as its page times the block size plus its position. */
static inline uint64_t kv_page_list_place(const struct kv_page_list *list, uint32_t slot, uint32_t block)
{
    return (uint64_t)list->pages[kv_blocks_index(list->blocks, slot / block)] * block + slot % block;
}

/* A place is an index into a block table, or into the checkpoints. */
static inline uint32_t kv_sequence_places(const struct kv_sequence *sequence, uint32_t shelf)
{
    return shelf == KV_STATE_SHELF ? sequence->checkpoint_count
                                   : kv_blocks_count(sequence->lists[shelf].blocks);
}

static inline uint32_t *kv_sequence_page(const struct kv_sequence *sequence, uint32_t shelf, uint32_t place)
{
    return shelf == KV_STATE_SHELF ? &sequence->checkpoints[place].page
                                   : &sequence->lists[shelf].pages[place];
}

/* For a peer, the tables of all groups follow each other. This fills in where each starts, and returns the
 * number of pages. `variants` may be NULL. */
uint64_t kv_tables_lay_out(const kv_layout *model, const struct kv_share *share,
                           const struct kv_variants *variants, const struct kv_extent *extent,
                           uint32_t start[KV_MAX_GROUPS + 1]);

/* Points the view's tables into `pages`, which are laid out as above. */
void kv_tables_attach(const kv_layout *model, const struct kv_variants *variants,
                      const struct kv_extent *extent, const uint32_t *pages, struct kv_view *view);

/* Lays out a snapshot's, unless `pages` is NULL; returns their number. */
uint64_t kv_tables_copy(const kv_pool *pool, const struct kv_sequence *snapshot, uint32_t *pages);

/* The reverse, for another process's. The sequence has no references to them yet, and so is to be discarded
 * unless it takes those. */
kv_status kv_sequence_from_tables(kv_pool *pool, const char *id, const struct kv_shape *shape,
                                  const uint32_t *pages, size_t count, struct kv_sequence **sequence);

#endif
