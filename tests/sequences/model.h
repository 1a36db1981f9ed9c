/* One rank's sequences as plain arrays, after the headers and kv-sequences(3). It calls nothing of the
 * library. A page is only a number that is never used again; those in use are the ones that someone has. */
#ifndef KV_TESTS_SEQUENCES_MODEL_H
#define KV_TESTS_SEQUENCES_MODEL_H

#include "values.h"

#define MOST_CACHES 16
#define MOST_TOKENS 72
#define MOST_NODES 20
#define MOST_BLOCKS (MOST_TOKENS + MOST_NODES)
#define MOST_ROWS 3
#define MOST_HISTORY 5
#define MOST_SEQUENCES 32
#define ALL_MARKED UINT32_MAX
#define NO_PAGE 0 /* also that of the initial state */

struct state {
    uint32_t tokens;
    uint32_t page;
    uint32_t stamps[MOST_CACHES][MOST_ROWS];
};

struct node {
    int32_t parent;
    uint32_t depth;
    uint32_t stamps[MOST_CACHES];
    struct state state;
};

/* A trial is what a sequence would become by a call that is yet to be made, and an outcome what it will be
 * after an open pass. One that is removed during a pass lasts as long. */
enum standing { VACANT, LISTED, REMOVED, SNAPSHOT, TRIAL, OUTCOME };

struct sequence {
    enum standing standing;
    char id[16];
    struct kv_sequence *real;
    bool is_in_pass;
    uint32_t first_position;
    uint32_t tokens;
    uint32_t encoder_tokens;
    uint32_t window;
    uint32_t sinks;
    uint32_t evicted;
    uint32_t marked[MOST_CACHES];
    uint32_t stamps[MOST_CACHES][MOST_TOKENS];
    uint32_t pages[MOST_CACHES][MOST_BLOCKS]; /* by group */
    uint32_t state_count;
    struct state states[MOST_HISTORY + 2];
    uint32_t node_count;
    struct node nodes[MOST_NODES];
};

struct model {
    uint32_t block;
    uint32_t cp;
    uint32_t cp_rank;
    uint32_t interleave;
    uint32_t history;
    bool has_states;
    bool has_cross;
    bool has_raw_keys;
    uint32_t cache_count;
    struct cache caches[MOST_CACHES];
    uint64_t total_pages[MOST_CACHES];
    struct state initial;

    uint32_t last_number; /* of stamps and pages */
    struct sequence sequences[MOST_SEQUENCES];
};

/* NOLINTBEGIN(bugprone-macro-parentheses): they declare their first argument */
#define EACH_SEQUENCE(sequence, model) \
    for (__typeof__(&(model)->sequences[0]) sequence = (model)->sequences; \
         sequence < (model)->sequences + MOST_SEQUENCES; sequence++)
#define EACH_CACHE(index, model) for (uint32_t index = 0; index < (model)->cache_count; index++)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline uint32_t model_number(struct model *model)
{
    return FIRST_STAMP + model->last_number++;
}

/* model_pages.c */

bool model_has_token(const struct model *model, uint32_t token);

/* How many of the rank's tokens come before this one. */
uint32_t model_slot(const struct model *model, uint32_t token);

/* Where the rank has a node, or would have the next one. */
uint32_t model_node_slot(const struct model *model, const struct sequence *sequence, uint32_t node);

/* Gives the sequence a page for each block with a retained token or a node, and no others. */
void model_fit_pages(struct model *model, struct sequence *sequence);

/* A trial is about to write these slots of a cache, and gets copies of the pages that others have too. */
void model_unshare(struct model *model, struct sequence *trial, uint32_t cache, uint32_t first, uint32_t end);
void model_unshare_state(struct model *model, struct sequence *trial);

uint32_t model_pages_in_use(const struct model *model, uint32_t cache, bool with_trials);

/* KV_FULL unless there is room for the trials beside all else. KV_TOO_LARGE if `trial` alone has none. */
kv_status model_check_room(const struct model *model, const struct sequence *trial);

/* model.c. Those with a status give the one that the library must. */

/* A copy of the original, or for NULL an empty sequence. */
struct sequence *model_trial(struct model *model, const struct sequence *original);
void model_adopt(struct sequence *sequence, struct sequence *trial);

uint32_t model_end(const struct model *model, const struct sequence *sequence, uint32_t cache);
uint32_t *model_stamps(const struct model *model, struct sequence *sequence, uint32_t cache);
bool model_is_open(const struct model *model, const struct sequence *sequence);
kv_status model_check_free(const struct model *model, const struct sequence *sequence, bool may_have_tree);
kv_status model_check_range(const struct model *model, struct sequence *sequence, uint32_t cache,
                            uint32_t first, uint32_t end);

void model_slide(struct model *model, struct sequence *sequence, uint32_t history);
void model_add_state(const struct model *model, struct sequence *sequence, const struct state *state);
void model_extend(struct model *model, struct sequence *trial, uint32_t tokens, uint32_t encoder_tokens);
kv_status model_rewind(struct model *model, struct sequence *trial, uint32_t tokens);
kv_status model_set_window(struct model *model, struct sequence *trial, uint32_t size, uint32_t sinks);
void model_commit(struct model *model, struct sequence *sequence, int32_t leaf);

#endif
