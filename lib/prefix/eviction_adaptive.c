/* Gives up the block that promises the fewest hits for the time that it would take up its slot, as learned
 * from this index's own past. kv-eviction(7) gives the outline.
 *
 * A block that is let go of while its parent is held leans on that parent: it is of no use without it. Only
 * leaves, the idle blocks on which none leans, can be chosen. Leaning follows the order of letting go, so
 * there is a leaf whenever there is an idle block. */
#include "base/numbers.h"
#include "prefix/eviction.h"
#include "prefix/eviction_ghosts.h"
#include "prefix/eviction_odds.h"

#include <stdlib.h>

enum {
    SAMPLED_LEAVES = 64,
    FIRST_LESSON = 64,
    LEAST_BETWEEN_LESSONS = 2048,
    LESSONS_IN_ALL_SLOTS = 4,
    SURVEYS_IN_ALL_SLOTS = 2048,
};

/* What the latest sequence to use a block says of it. */
struct context {
    uint32_t parent;
    uint32_t parent_generation;
    uint32_t depth;
    uint32_t length;
    uint32_t first_new; /* the depth from which the sequence's blocks had no history */
    uint32_t tail;      /* how many those are */
    uint32_t chain;     /* how many blocks the sequence has used in this index */
    uint32_t gap;
    uint8_t fork_uses;
    bool followed; /* the sequence has later blocks, and has not let go of the next one */
};

struct block {
    struct kv_block_history history;
    struct context context;
    uint32_t generation; /* changes when the slot is emptied */
    uint32_t leaners;
    uint32_t leaf; /* its place among the leaves, if it is one */
    bool idle;
    bool leans;
};

/* Repeats what a comparison needs, to spare it a cache miss. */
struct leaf {
    uint32_t slot;
    uint32_t since;
    uint16_t class;
};

struct evictor {
    uint32_t slots;
    uint64_t now; /* counts uses */
    uint64_t next_survey;
    uint64_t next_lesson;
    uint32_t surveyed_slot; /* these two are drawn one survey ahead */
    uint32_t surveyed_ghost;
    uint64_t random;
    struct kv_odds *odds;
    struct kv_ghosts ghosts;

    uint32_t loose_end;    /* the last block let go of, if it is idle and found no parent to lean on */
    uint32_t next_in_line; /* the last victim's parent */
    float lowest_worth;    /* in the last sample */
    uint32_t leaf_count;
    struct leaf *leaves;
    struct block blocks[];
};

static void destroy(void *state)
{
    struct evictor *evictor = state;
    kv_ghosts_free(&evictor->ghosts);
    free(evictor->odds);
    free(evictor->leaves);
    free(evictor);
}

static void *create(uint32_t slots)
{
    struct evictor *evictor = calloc(1, sizeof *evictor + slots * sizeof evictor->blocks[0]);
    if (!evictor)
        return NULL;

    evictor->slots = slots;
    evictor->next_lesson = FIRST_LESSON;
    evictor->loose_end = evictor->next_in_line = KV_NO_BLOCK;
    evictor->odds = kv_odds_create(slots);
    evictor->leaves = calloc(kv_max(slots, 1), sizeof *evictor->leaves);
    if (evictor->odds && evictor->leaves && kv_ghosts_init(&evictor->ghosts, slots))
        return evictor;
    destroy(evictor);
    return NULL;
}

/* Knuth's linear congruential generator. Its seed is fixed, so all ranks draw alike. */
static uint32_t draw_below(struct evictor *evictor, uint32_t limit)
{
    evictor->random = evictor->random * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)((evictor->random >> 32) * limit >> 32);
}

static uint32_t age_of(const struct evictor *evictor, uint32_t since)
{
    return (uint32_t)evictor->now - since;
}

static void count_wait(struct evictor *evictor, const struct kv_block_history *history, float time)
{
    if (history->waits)
        kv_odds_count_wait(evictor->odds, history->class, age_of(evictor, history->since),
                           history->weight * time);
}

/* Hits become rates only beside the time that blocks spend waiting. That is estimated from random blocks,
 * and from ghosts too, so that what is learned does not depend on what was evicted. */
static void survey(struct evictor *evictor)
{
    const struct kv_ghosts *ghosts = &evictor->ghosts;
    uint32_t interval = evictor->slots / SURVEYS_IN_ALL_SLOTS + 1;
    count_wait(evictor, &evictor->blocks[evictor->surveyed_slot].history,
               (float)interval * (float)evictor->slots);
    count_wait(evictor, &ghosts->all[evictor->surveyed_ghost].history,
               (float)interval * (float)ghosts->count);

    evictor->surveyed_slot = draw_below(evictor, evictor->slots);
    evictor->surveyed_ghost = draw_below(evictor, ghosts->count);
    __builtin_prefetch(&evictor->blocks[evictor->surveyed_slot]);
    __builtin_prefetch(&ghosts->all[evictor->surveyed_ghost]);
    evictor->next_survey = evictor->now + interval;
}

static void advance_clock(struct evictor *evictor)
{
    evictor->now++;
    if (evictor->now >= evictor->next_survey)
        survey(evictor);
    if (evictor->now >= evictor->next_lesson) {
        kv_odds_learn(evictor->odds);
        uint64_t interval = kv_max(evictor->slots / LESSONS_IN_ALL_SLOTS, LEAST_BETWEEN_LESSONS);
        evictor->next_lesson += kv_min(evictor->now / 4, interval);
    }
}

static void add(void *state, uint32_t slot, uint64_t word)
{
    struct evictor *evictor = state;
    evictor->blocks[slot].history = kv_ghosts_take(&evictor->ghosts, word);
}

/* A new block has no past to be judged by, so it takes on that of the block where its sequence forked off. */
static void inherit(struct context *context, const struct block *parent, uint32_t depth)
{
    bool is_fork = parent->history.uses > 1;
    context->first_new = is_fork ? depth : parent->context.first_new;
    context->fork_uses = is_fork ? parent->history.uses : parent->context.fork_uses;
    context->gap = parent->context.gap;
}

static void use(void *state, uint32_t slot, struct kv_block_use use)
{
    struct evictor *evictor = state;
    struct kv_block_history *history = &evictor->blocks[slot].history;
    struct context context = {.parent = use.parent,
                              .depth = use.depth,
                              .length = use.length,
                              .chain = 1,
                              .followed = use.depth + 1 < use.length};
    advance_clock(evictor);

    if (history->waits) {
        context.gap = age_of(evictor, history->since);
        kv_odds_count_hit(evictor->odds, history->class, context.gap, history->weight);
    }
    if (history->uses)
        context.first_new = use.length;
    if (use.parent != KV_NO_BLOCK) {
        struct block *parent = &evictor->blocks[use.parent];
        parent->context.followed = true;
        context.parent_generation = parent->generation;
        context.chain += parent->idle ? 0 : parent->context.chain;
        if (!history->uses)
            inherit(&context, parent, use.depth);
    }
    context.tail = use.length > context.first_new ? use.length - context.first_new : 0;

    evictor->blocks[slot].context = context;
    *history = (struct kv_block_history){.since = (uint32_t)evictor->now,
                                         .uses = (uint8_t)kv_min(history->uses + 1, UINT8_MAX)};
}

/* NULL if it has none, or that has gone. */
static struct block *parent_of(struct evictor *evictor, const struct block *block)
{
    if (block->context.parent == KV_NO_BLOCK)
        return NULL;
    struct block *parent = &evictor->blocks[block->context.parent];
    return parent->generation == block->context.parent_generation ? parent : NULL;
}

static bool is_leaf(const struct block *block)
{
    return block->idle && !block->leaners;
}

static void enter_leaves(struct evictor *evictor, uint32_t slot)
{
    struct block *block = &evictor->blocks[slot];
    block->leaf = evictor->leaf_count++;
    evictor->leaves[block->leaf] = (struct leaf){slot, block->history.since, block->history.class};
}

static void leave_leaves(struct evictor *evictor, const struct block *block)
{
    struct leaf last = evictor->leaves[--evictor->leaf_count];
    evictor->leaves[block->leaf] = last;
    evictor->blocks[last.slot].leaf = block->leaf;
}

static void hold(void *state, uint32_t slot)
{
    struct evictor *evictor = state;
    struct block *block = &evictor->blocks[slot];
    if (is_leaf(block))
        leave_leaves(evictor, block);
    if (slot == evictor->loose_end)
        evictor->loose_end = KV_NO_BLOCK;

    struct block *parent = block->leans ? parent_of(evictor, block) : NULL;
    block->idle = block->leans = false;
    if (!parent)
        return;
    parent->leaners--;
    if (is_leaf(parent))
        enter_leaves(evictor, block->context.parent);
}

/* A sequence's blocks mostly share one fate, so together they count as one piece of evidence. */
static void start_waiting(struct evictor *evictor, struct block *block)
{
    const struct context *context = &block->context;
    struct kv_block_traits traits = {.uses = block->history.uses,
                                     .fork_uses = context->fork_uses,
                                     .gap = context->gap,
                                     .tail = context->followed ? KV_LEFT_BEHIND : context->tail};
    block->history.class = kv_odds_classify(evictor->odds, traits);
    block->history.weight = 1 / (float)kv_max(kv_min(context->chain, context->length), 1);
    block->history.since = (uint32_t)evictor->now;
    block->history.waits = true;
}

/* How a sequence ended is known only to its last block, and is handed back from there. */
static void lean(struct block *block, struct block *parent)
{
    const struct context *context = &block->context;
    bool is_first_new = block->history.uses == 1 && parent->history.uses > 1;
    block->leans = true;
    parent->leaners++;
    parent->context.tail = is_first_new ? context->length - context->depth : context->tail;
    parent->context.chain = context->chain;
    parent->context.followed = false;
}

/* A second tier gets a sequence in pieces, from last to first, so a parent may come after its child. */
static void adopt_loose_end(struct evictor *evictor, uint32_t slot)
{
    struct block *parent = &evictor->blocks[slot];
    struct block *child = evictor->loose_end == KV_NO_BLOCK ? NULL : &evictor->blocks[evictor->loose_end];
    if (!child || child->context.depth != parent->context.depth + 1 ||
        child->context.length != parent->context.length)
        return;
    child->context.parent = slot;
    child->context.parent_generation = parent->generation;
    lean(child, parent);
    parent->context.chain++;
}

static void let_go(void *state, uint32_t slot)
{
    struct evictor *evictor = state;
    struct block *block = &evictor->blocks[slot];
    adopt_loose_end(evictor, slot);
    if (!block->history.waits)
        start_waiting(evictor, block);

    struct block *parent = parent_of(evictor, block);
    if (parent && !parent->idle)
        lean(block, parent);
    evictor->loose_end = block->leans ? KV_NO_BLOCK : slot;

    block->idle = true;
    if (is_leaf(block))
        enter_leaves(evictor, slot);
}

static void empty(struct block *block)
{
    *block = (struct block){.generation = block->generation + 1};
}

static void move(void *state, uint32_t from, uint32_t to)
{
    struct evictor *evictor = state;
    evictor->blocks[to].history = evictor->blocks[from].history;
    evictor->blocks[to].context = evictor->blocks[from].context;
    empty(&evictor->blocks[from]);
}

static void bury(void *state, uint32_t slot, uint64_t word)
{
    struct evictor *evictor = state;
    kv_ghosts_keep(&evictor->ghosts, word, evictor->blocks[slot].history, (uint32_t)evictor->now);
    empty(&evictor->blocks[slot]);
}

static void prefetch(const void *state, uint64_t word)
{
    const struct evictor *evictor = state;
    kv_ghosts_prefetch(&evictor->ghosts, word);
}

static float worth_of(const struct evictor *evictor, const struct leaf *leaf)
{
    return kv_odds_worth(evictor->odds, leaf->class, age_of(evictor, leaf->since));
}

static uint32_t sample_leaves(struct evictor *evictor)
{
    bool takes_all = evictor->leaf_count <= SAMPLED_LEAVES;
    uint32_t victim = KV_NO_BLOCK;
    for (uint32_t i = 0; i < kv_min(evictor->leaf_count, SAMPLED_LEAVES); i++) {
        const struct leaf *leaf = &evictor->leaves[takes_all ? i : draw_below(evictor, evictor->leaf_count)];
        float worth = worth_of(evictor, leaf);
        if (i == 0 || worth < evictor->lowest_worth) {
            evictor->lowest_worth = worth;
            victim = leaf->slot;
        }
    }
    return victim;
}

static bool is_as_cheap_as_sample(const struct evictor *evictor, uint32_t slot)
{
    return slot != KV_NO_BLOCK && is_leaf(&evictor->blocks[slot]) &&
           worth_of(evictor, &evictor->leaves[evictor->blocks[slot].leaf]) <= evictor->lowest_worth;
}

/* One sample mostly serves for a whole run of blocks. */
static uint32_t choose(void *state)
{
    struct evictor *evictor = state;
    uint32_t victim = is_as_cheap_as_sample(evictor, evictor->next_in_line) ? evictor->next_in_line
                                                                            : sample_leaves(evictor);
    evictor->next_in_line = evictor->blocks[victim].context.parent;
    return victim;
}

const struct kv_eviction_policy kv_adaptive_policy = {
    .create = create,
    .destroy = destroy,
    .hold = hold,
    .let_go = let_go,
    .choose = choose,
    .add = add,
    .use = use,
    .move = move,
    .remove = bury,
    .prefetch = prefetch,
};
