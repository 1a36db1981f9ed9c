#include "prefix/eviction_odds.h"

#include "base/numbers.h"

#include <stdbool.h>
#include <stdlib.h>

/* A class is a rank of popularity, a size of tail and a size of gap. Blocks that were used once have the
 * lower half of the ranks, by their fork's uses. */
enum { RANKS = 12, TAILS = 12, GAPS = 8, CLASSES = RANKS * TAILS * GAPS };

/* Ages are counted in steps of about 1/64 of the slots, and grouped in spans: two for each doubling. */
enum { STEPS_IN_ALL_SLOTS = 64, SPANS = 32 };

/* An estimate is corrected as if this many hits had already borne it out. */
#define TRUSTED_HITS 4.0F
/* How much the evidence of one span counts in the next. */
#define EVERYWHERE 1.0F
#define NEARBY 0.7F
#define CLOSE_BY 0.5F
#define GUESS_IF_NEW 0.3F
#define GUESS_IF_REUSED 0.4F
#define FADING 0.98F
#define NEGLIGIBLE 1e-6F
/* At this many hits in a span, next to no block outlasts it. The limit keeps all sums finite. */
#define HIGHEST_RATE 32.0F

struct class
{
    bool seen;
    float hits[SPANS];
    float waits[SPANS];      /* in lengths of the span */
    float rates[SPANS];      /* the estimate of hits for each wait */
    float worths[SPANS + 1]; /* at the start of each span */
};

struct kv_odds {
    unsigned step_bits;
    float guessed_rates[SPANS];
    unsigned seen_count;
    uint16_t seen[CLASSES];
    struct class classes[CLASSES];
};

static unsigned bit_length(uint64_t number)
{
    return number ? 64 - (unsigned)__builtin_clzll(number) : 0;
}

/* Both are in steps. Spans start at 0, 1, 2, 4, 6, 10, 14 and so on. */
static uint32_t span_length(unsigned span)
{
    return 1U << span / 2;
}

static uint32_t span_start(unsigned span)
{
    return (2 + span % 2) * span_length(span) - 2;
}

static unsigned span_of(const struct kv_odds *odds, uint32_t age)
{
    uint64_t steps = (uint64_t)(age >> odds->step_bits) + 2;
    unsigned doublings = bit_length(steps / 4);
    return (unsigned)kv_min(2 * (uint64_t)doublings + (steps >> doublings) % 2, SPANS - 1);
}

/* Without evidence, a block's chance falls with its age and rises a little with its uses: nearly LRU. */
struct kv_odds *kv_odds_create(uint32_t slots)
{
    struct kv_odds *odds = calloc(1, sizeof *odds);
    if (!odds)
        return NULL;
    odds->step_bits = bit_length(slots / STEPS_IN_ALL_SLOTS / 2);
    for (unsigned span = 0; span < SPANS; span++)
        odds->guessed_rates[span] =
            (float)span_length(span) / ((float)span_start(span + 1) + STEPS_IN_ALL_SLOTS / 4.0F);
    return odds;
}

static void guess_rates(struct kv_odds *odds, unsigned class)
{
    float scale = class / (TAILS * GAPS) < RANKS / 2 ? GUESS_IF_NEW : GUESS_IF_REUSED;
    for (unsigned span = 0; span < SPANS; span++)
        odds->classes[class].rates[span] = scale * odds->guessed_rates[span];
}

/* What becomes of one block that is kept through some spans, unless it is used before their end. */
struct stay {
    float hits;
    float time;
    float unused; /* the chance that it still waits at the end */
    unsigned end;
};

static struct stay stay_for_span(const struct class *class, unsigned span)
{
    float rate = class->rates[span] < HIGHEST_RATE ? class->rates[span] : HIGHEST_RATE;
    float series = 1 + rate / 2 + rate * rate / 6; /* 1 + rate * series is about e to the rate */
    float unused = 1 / (1 + rate * series);
    return (struct stay){rate * series * unused, (float)span_length(span) * series * unused, unused,
                         span + 1};
}

/* The best stay from a span goes on through each later best stay that pays better than it has so far. So a
 * block is worth keeping through a lull, as while a user reads an answer. */
static void work_out_worths(struct class *class)
{
    struct stay best[SPANS];
    for (unsigned span = SPANS; span--;) {
        struct stay stay = stay_for_span(class, span);
        while (stay.end<SPANS &&class->worths[stay.end] * stay.time> stay.hits) {
            const struct stay *later = &best[stay.end];
            stay.hits += stay.unused * later->hits;
            stay.time += stay.unused * later->time;
            stay.unused *= later->unused;
            stay.end = later->end;
        }
        best[span] = stay;
        class->worths[span] = stay.hits / stay.time;
    }
}

static unsigned rank_of(struct kv_block_traits traits)
{
    static const uint32_t most_fork_uses[RANKS / 2] = {0, 2, 4, 8, 32, UINT32_MAX};
    static const uint32_t most_uses[RANKS / 2] = {2, 3, 5, 8, 32, UINT32_MAX};
    bool is_new = traits.uses == 1;
    unsigned rank = 0;
    while (is_new ? traits.fork_uses > most_fork_uses[rank] : traits.uses > most_uses[rank])
        rank++;
    return is_new ? rank : RANKS / 2 + rank;
}

uint16_t kv_odds_classify(struct kv_odds *odds, struct kv_block_traits traits)
{
    uint64_t tail = traits.tail == KV_LEFT_BEHIND ? TAILS - 1 : kv_min(bit_length(traits.tail), TAILS - 2);
    uint64_t gap = traits.gap ? kv_min(1 + span_of(odds, traits.gap) / 4, GAPS - 1) : 0;
    uint16_t number = (uint16_t)(((uint64_t)rank_of(traits) * TAILS + tail) * GAPS + gap);

    struct class *class = &odds->classes[number];
    if (!class->seen) {
        class->seen = true;
        odds->seen[odds->seen_count++] = number;
        guess_rates(odds, number);
        work_out_worths(class);
    }
    return number;
}

void kv_odds_count_hit(struct kv_odds *odds, uint16_t class, uint32_t age, float weight)
{
    odds->classes[class].hits[span_of(odds, age)] += weight;
}

void kv_odds_count_wait(struct kv_odds *odds, uint16_t class, uint32_t age, float time)
{
    unsigned span = span_of(odds, age);
    odds->classes[class].waits[span] += time / (float)((uint64_t)span_length(span) << odds->step_bits);
}

/* The hits that some classes had, beside those that their rates predict. */
struct evidence {
    float found[SPANS];
    float predicted[SPANS];
    float factors[SPANS]; /* that would bring the two together */
};

static void gather(struct evidence *restrict evidence, const struct class *restrict class)
{
    for (unsigned span = 0; span < SPANS; span++) {
        evidence->found[span] += class->hits[span];
        evidence->predicted[span] += class->waits[span] * class->rates[span];
    }
}

/* Each span also counts in the others, by `spread` to the power of their distance. */
static void weigh(struct evidence *evidence, float spread)
{
    float found[SPANS];
    float predicted[SPANS];
    float found_near = 0;
    float predicted_near = 0;
    for (unsigned span = 0; span < SPANS; span++) {
        found[span] = spread * found_near;
        predicted[span] = spread * predicted_near;
        found_near = found[span] + evidence->found[span];
        predicted_near = predicted[span] + evidence->predicted[span];
    }

    found_near = predicted_near = 0;
    for (unsigned span = SPANS; span--;) {
        found_near = spread * found_near + evidence->found[span];
        predicted_near = spread * predicted_near + evidence->predicted[span];
        found[span] += found_near;
        predicted[span] += predicted_near;
    }
    for (unsigned span = 0; span < SPANS; span++)
        evidence->factors[span] = (TRUSTED_HITS + found[span]) / (TRUSTED_HITS + predicted[span]);
}

static void correct(struct class *restrict class, const struct evidence *restrict evidence)
{
    for (unsigned span = 0; span < SPANS; span++)
        class->rates[span] *= evidence->factors[span];
}

enum grouping { ALL_TOGETHER, BY_RANK, BY_TAIL, BY_GAP };
enum { MOST_GROUPS = 2 * TAILS };

/* A tail says one thing of a sequence that starts afresh, and another of one that builds on cached blocks.
 * A gap says more of the block that had it than of those that follow. */
static unsigned group_of(unsigned class, enum grouping grouping)
{
    unsigned rank = class / (TAILS * GAPS);
    switch (grouping) {
    case BY_RANK:
        return rank;
    case BY_TAIL:
        return class / GAPS % TAILS * 2 + (rank > 0);
    case BY_GAP:
        return class % GAPS * 2 + (rank >= RANKS / 2);
    default:
        return 0;
    }
}

static void correct_groups(struct kv_odds *odds, enum grouping grouping, float spread)
{
    struct evidence groups[MOST_GROUPS] = {0};
    unsigned last_group = group_of(CLASSES - 1, grouping);
    for (unsigned i = 0; i < odds->seen_count; i++)
        gather(&groups[group_of(odds->seen[i], grouping)], &odds->classes[odds->seen[i]]);
    for (unsigned group = 0; group <= last_group; group++)
        weigh(&groups[group], spread);
    for (unsigned i = 0; i < odds->seen_count; i++)
        correct(&odds->classes[odds->seen[i]], &groups[group_of(odds->seen[i], grouping)]);
}

static void fade(float counts[SPANS])
{
    for (unsigned span = 0; span < SPANS; span++)
        counts[span] = counts[span] < NEGLIGIBLE ? 0 : counts[span] * FADING;
}

/* Most classes see too few hits to stand alone. So the guess is corrected from coarse to fine: for all
 * classes, then for those that share a trait, then for each. */
void kv_odds_learn(struct kv_odds *odds)
{
    static const struct {
        enum grouping grouping;
        float spread;
    } stages[] = {
        {ALL_TOGETHER, EVERYWHERE}, {ALL_TOGETHER, CLOSE_BY}, {BY_RANK, EVERYWHERE},
        {BY_TAIL, EVERYWHERE},      {BY_GAP, EVERYWHERE},     {ALL_TOGETHER, CLOSE_BY},
        {BY_RANK, NEARBY},          {BY_TAIL, NEARBY},        {BY_GAP, NEARBY},
    };

    for (unsigned i = 0; i < odds->seen_count; i++)
        guess_rates(odds, odds->seen[i]);
    for (unsigned i = 0; i < KV_COUNT(stages); i++)
        correct_groups(odds, stages[i].grouping, stages[i].spread);

    for (unsigned i = 0; i < odds->seen_count; i++) {
        struct class *class = &odds->classes[odds->seen[i]];
        struct evidence own = {0};
        gather(&own, class);
        weigh(&own, NEARBY);
        correct(class, &own);
        work_out_worths(class);
        fade(class->hits);
        fade(class->waits);
    }
}

/* Past the last span the line goes on below zero, so the oldest block still goes first. */
float kv_odds_worth(const struct kv_odds *odds, uint16_t class, uint32_t age)
{
    unsigned span = span_of(odds, age);
    const float *worths = &odds->classes[class].worths[span];
    uint32_t into_span = age - (span_start(span) << odds->step_bits);
    float part = (float)into_span / (float)((int64_t)span_length(span) << odds->step_bits);
    return worths[0] + part * (worths[1] - worths[0]);
}
