/* The inside of a step. */
#ifndef KV_STEP_STEP_H
#define KV_STEP_STEP_H

#include "step/buffers.h"

enum kv_side { KV_SELF_SIDE, KV_CROSS_SIDE, KV_SIDES };

#define KV_EVERY_PASS UINT64_MAX

/* It mentions its sequence after the pass too, so that the next finds it without a search, and with its
 * tables still in the buffers. */
struct kv_entry {
    struct kv_sequence *sequence;
    uint32_t length;
    uint32_t first_slot; /* of its tokens on this rank */
    uint32_t end_slot;
    uint32_t prompt_tokens;
};

struct kv_request {
    uint32_t slot;
    uint32_t first_entry;
    uint32_t beams;
    bool is_new;         /* to its slot */
    bool has_next_token; /* its prompt is complete */
};

/* A sequence in a commit. */
struct kv_acceptance {
    struct kv_sequence *sequence;
    int32_t root;
    int32_t node;  /* the next to be moved */
    uint32_t kept; /* slots so far */
    uint32_t move[2];
};

struct kv_scratch {
    struct kv_arena arena;
    struct kv_scratch *outgrown;
};

struct kv_step {
    kv_pool *pool;
    struct kv_buffers buffers;
    uint64_t groups[KV_SIDES]; /* a bit for each, whose tables are numbered in that order */
    uint32_t planes_in_page[KV_MAX_GROUPS];
    uint8_t table_of[KV_MAX_GROUPS];

    bool is_open;
    bool has_parents;
    bool has_own_positions; /* that do not follow from the tokens' numbers */
    uint64_t pass;          /* counts from 1 */
    uint32_t count;         /* of the entries that have their pages */
    uint32_t copies;        /* of shared pages, over all groups */
    uint32_t streamed;      /* entries */
    uint64_t nodes;         /* of all the entries' trees */
    uint32_t csr_rows;      /* that the CSR tables have */
    uint64_t *written_in;   /* for each layer, a pass or KV_EVERY_PASS */
    struct kv_entry *entries;
    struct kv_request *requests;
    uint32_t *request_in_slot; /* plus one, or 0; all 0 between calls */
    uint32_t *logits_rows;     /* of each entry, for its next token */
    struct kv_acceptance *acceptances;
    struct kv_scratch *scratch;
};

static inline int32_t *kv_step_ints(const kv_step *step, enum kv_buffer_id id)
{
    return step->buffers.host[id];
}

static inline int64_t *kv_step_longs(const kv_step *step, enum kv_buffer_id id)
{
    return step->buffers.host[id];
}

/* plan.c: all that can be told without the sequences. Changes nothing. */
kv_status kv_plan_check(kv_step *step, const kv_step_plan *plan);

/* reserve.c and settle.c. The caller holds the pool's lock. The first gives all entries their pages, or none;
 * the second takes them back. */
kv_status kv_step_reserve_locked(kv_step *step, const kv_step_plan *plan);
void kv_step_undo_locked(kv_step *step, uint64_t moment);
void kv_step_keep_locked(kv_step *step, uint64_t moment);
void kv_entry_forget_locked(struct kv_entry *entry);

/* inputs.c, tables.c and decoder.c fill the host's copies. The last also puts its copies on the stream. */
void kv_step_fill_inputs(kv_step *step, const kv_step_plan *plan);
kv_status kv_step_describe_tables(kv_step *step);
void kv_step_fill_tables(kv_step *step);
void kv_step_fill_requests(kv_step *step, const kv_step_plan *plan);
kv_status kv_step_copy_for_decoder(kv_step *step, const kv_step_plan *plan, void *stream);

/* sights.c, once the requests are filled. */
void kv_step_fill_sights(kv_step *step);

/* scratch.c. What it lends is in the pool's kind of memory, and lasts until the next call. */
kv_status kv_step_lend_scratch(kv_step *step, uint64_t bytes, void *stream, char **scratch);
void kv_step_free_scratch(kv_step *step);

/* rows.c. Moves within the pool, in all layers of a group: of tokens, or if `tokens` is not 0, of that many
 * from the start of pages. */
kv_status kv_step_move(kv_step *step, uint32_t group, const struct kv_moves *moves, uint32_t tokens,
                       void *stream);

/* Checks that every layer has been appended, and carries over the states that have not been set. */
kv_status kv_step_complete_layers(kv_step *step, void *stream);

/* Tells the offers that follow the pass. */
kv_status kv_step_mark(kv_step *step, struct kv_range layers, void *stream);

/* pass.c */
kv_status kv_step_check_open(const kv_step *step, bool open);

/* For the calls that the host has a part in, which a graph could not repeat. */
kv_status kv_step_check_not_capturing(const kv_step *step, void *stream);

#endif
