/* Random requests on random models and splits. A claim must have the right values whatever has happened; and
 * while nothing is overwritten or evicted, it must be exactly as long as a plain list of the past allows. */
#include "prompt.h"

#include "base/numbers.h"

#define CASES 20
#define MOST_RANKS 4
#define LIVE 3
#define REMEMBERED 6

static struct story_model model;
static struct stepper stepper;
static uint32_t grain;
static uint32_t weights;
static uint64_t claimed_tokens;

static struct prompt earlier[REMEMBERED];

static struct request {
    char id[2];
    bool is_live;
    struct prompt prompt;
    uint32_t tokens;
    uint32_t known; /* ids */
} requests[LIVE];

/* A cache has the grain, or the state, that ends with this word of a story. */
static struct fact {
    uint32_t cache;
    uint32_t word;
} facts[1 << 15];
static size_t fact_count;

static bool is_a_fact(uint32_t cache, const struct story *story, uint32_t end)
{
    for (size_t i = 0; i < fact_count; i++)
        if (facts[i].cache == cache && facts[i].word == story->words[end - 1])
            return true;
    return false;
}

static uint32_t window_start(const struct cache *cache, uint32_t tokens, uint32_t history)
{
    return cache->window && tokens > cache->window + history ? tokens - cache->window - history : 0;
}

/* A window may have passed the start of a block before its end is written. */
static void note_pass(const struct story *story, uint32_t before)
{
    for (uint32_t i = 0; i < model.count; i++) {
        for (uint32_t end = (before / grain + 1) * grain; end <= story->tokens; end += grain) {
            assert_true(fact_count < COUNT(facts));
            if (model.caches[i].kind == STATE_CACHE
                    ? end == story->tokens
                    : end - grain >= window_start(&model.caches[i], before, stepper.history))
                facts[fact_count++] = (struct fact){i, story->words[end - 1]};
        }
    }
}

static bool can_go_on(const struct story *story, uint32_t tokens)
{
    for (uint32_t i = 0; i < model.count; i++) {
        const struct cache *cache = &model.caches[i];
        uint32_t first = cache->kind == STATE_CACHE ? tokens - 1 : window_start(cache, tokens, 0);
        for (uint32_t end = tokens; cache->kind != CROSS_CACHE && end > first; end -= grain)
            if (!is_a_fact(i, story, end))
                return false;
    }
    return true;
}

static uint32_t longest_prefix(const struct prompt *prompt, uint32_t most_tokens)
{
    struct story story = story_of(prompt, prompt->count);
    uint32_t tokens = (uint32_t)kv_min(most_tokens, prompt->count) / grain * grain;
    while (tokens && !can_go_on(&story, tokens))
        tokens -= grain;
    return tokens;
}

/* Most prompts go on from an earlier one, and some differ from it in a single thing. */
static struct prompt next_prompt(uint32_t longest)
{
    const struct prompt *other = &earlier[random_below(REMEMBERED)];
    uint32_t common = PICK(other->count, random_below(other->count + 1));
    struct prompt prompt = branch_off(other, common, 1 + random_below(longest));
    uint32_t change = random_below(12);
    prompt.ids[random_below(prompt.count)] ^= change == 0;
    prompt.is_salted ^= change == 1;
    prompt.image.digest[0] ^= change == 2;
    prompt.weights = weights;
    earlier[random_below(REMEMBERED)] = prompt;
    return prompt;
}

static void finish(struct request *request)
{
    if (request->is_live)
        stepper_remove(&stepper, request->id);
    request->is_live = false;
}

static void admit(struct request *request, const struct prompt *prompt, uint32_t most_tokens)
{
    finish(request);
    request->is_live = true;
    request->prompt = *prompt;
    request->known = prompt->count;
    request->tokens = claim_prompt(&stepper, request->id, prompt, most_tokens);
    assert_int_equal(request->tokens % grain, 0);
    assert_holds(&stepper, request->id, prompt, request->tokens);
    claimed_tokens += request->tokens;
}

/* Half of the passes end with a grain, as they would for an engine that wants its states cached. */
static uint32_t end_of_pass(uint32_t tokens, uint32_t limit)
{
    uint32_t end = tokens + 1 + random_below(STEPPER_MAX_PASS);
    if (random_below(2) && end / grain * grain > tokens)
        end = end / grain * grain;
    return (uint32_t)kv_min(end, limit);
}

static void start(unsigned number)
{
    seed_case(number);
    model = random_below(4) ? random_story_model() : plain_story_model();
    choose_reusing(&stepper, &model, 1 + random_below(KV_INT8), MOST_RANKS);
    memset(earlier, 0, sizeof earlier);
    for (int i = 0; i < LIVE; i++)
        requests[i] = (struct request){.id = {(char)('a' + i)}};
    fact_count = 0;
}

/* A short run goes on until it has met what it is about. */
static bool wants_case(unsigned number, bool has_met_it)
{
    return number < (has_met_it ? cases_for_device(CASES) : CASES);
}

static void serve_calmly(struct request *request)
{
    struct prompt prompt = next_prompt(48);
    uint32_t most_tokens = PICK(UINT32_MAX, prompt.count - 1, random_below(prompt.count));
    uint32_t wanted = longest_prefix(&prompt, most_tokens);
    admit(request, &prompt, most_tokens);
    assert_in_range(request->tokens, reuse_of(&stepper).evicted_pages ? 0 : wanted, wanted);
    while (request->tokens < prompt.count) {
        struct story story = story_of(&prompt, end_of_pass(request->tokens, prompt.count));
        stepper_pass(&stepper, request->id, &story, story.tokens - request->tokens);
        note_pass(&story, request->tokens);
        request->tokens = story.tokens;
    }
}

static void claims_are_as_long_as_the_past_allows(void **state)
{
    (void)state;
    claimed_tokens = 0;
    for (unsigned number = 0; wants_case(number, claimed_tokens); number++) {
        start(number);
        /* The list knows nothing of blocks that are strewn over a grain. */
        stepper.served.pool.interleave = stepper.served.pool.block * PICK(1, 2);
        stepper_start(&stepper, "pool");
        grain = stepper.served.pool.block;
        for (int i = 0; i < 16; i++)
            serve_calmly(&requests[random_below(LIVE)]);
        stepper_stop(&stepper);
    }
    assert_true(claimed_tokens > 0);
}

static void tell(struct request *request, uint32_t end)
{
    if (request->known >= end)
        return;
    tell_ids(&stepper, request->id, &request->prompt, request->known, end);
    request->known = end;
}

static void generate(struct request *request, bool by_a_tree)
{
    struct prompt *prompt = &request->prompt;
    uint32_t end = end_of_pass(request->tokens, PROMPT_MAX_TOKENS);
    end = by_a_tree ? (uint32_t)kv_min(end, request->tokens + 3) : end;
    if (end == request->tokens)
        return;
    *prompt = branch_off(prompt, prompt->count, (uint32_t)kv_max(end, prompt->count));
    earlier[random_below(REMEMBERED)] = *prompt;
    struct story story = story_of(prompt, end);
    tell(request, PICK(0, end));
    (by_a_tree ? stepper_draft : stepper_pass)(&stepper, request->id, &story, end - request->tokens);
    if (by_a_tree)
        stepper_accept(&stepper, request->id, end - request->tokens);
    tell(request, PICK(0, end, end));
    request->tokens = end;
}

/* A fork goes back as far as a pop does. */
static bool can_go_back(const struct request *request, uint32_t tokens)
{
    bool can = true;
    EACH_ENGINE (engine, &stepper) {
        kv_status status = kv_seq_fork(engine->pool, request->id, "probe", tokens, 0);
        assert_ok(status == KV_EXPIRED ? KV_OK : kv_seq_remove(engine->pool, "probe", NULL));
        can = can && !status;
    }
    return can;
}

/* By a pop if the two are the same, and else by a fork. */
static void go_back(const struct request *from, struct request *to)
{
    if (!from->tokens)
        return;
    uint32_t tokens = from->tokens - 1 - random_below((uint32_t)kv_min(from->tokens, PICK(1, 3, 99)));
    if (!can_go_back(from, tokens))
        return;
    if (from == to) {
        stepper_pop(&stepper, to->id, from->tokens - tokens);
    } else {
        finish(to);
        stepper_fork(&stepper, from->id, to->id, tokens);
        to->prompt = from->prompt;
        to->is_live = true;
    }
    to->known = (uint32_t)kv_min(from->known, tokens);
    to->tokens = to->prompt.count = tokens;
}

/* Leaves a wrong value, and then computes on from it. */
static void spoil(struct request *request)
{
    const struct cache *cache = &model.caches[random_below(model.count)];
    struct story story = story_of(&request->prompt, request->tokens);
    uint32_t length = story_length(&story, cache);
    if (!length || !request->tokens || cache->window == 1) /* after a pop, that retains nothing */
        return;
    stepper_write(&stepper, request->id, &story, cache,
                  length - 1 - (cache->window ? 0 : random_below(length)), 32);
    story_lengthen(&story, 9);
    stepper_pass(&stepper, request->id, &story, 9);
    finish(request);
}

/* One rank runs short of pages, and so the ranks' caches come to differ. */
static void squeeze(void)
{
    kv_pool *pool = stepper.engines[random_below(stepper.count)].pool;
    char ids[24][2] = {{0}};
    size_t count = 0;
    for (size_t most = 1 + random_below(COUNT(ids)); count < most; count++) {
        ids[count][0] = (char)('A' + count);
        if (kv_seq_create(pool, ids[count], 40ULL * stepper.served.pool.cp, NULL) == KV_FULL)
            break;
    }
    while (count > 0)
        assert_ok(kv_seq_remove(pool, ids[--count], NULL));
}

static void change_weights(void)
{
    weights++;
    EACH_ENGINE (engine, &stepper)
        assert_ok(kv_prefix_forget_all(engine->pool));
}

static void act_wildly(struct request *request)
{
    uint32_t deed = random_below(20);
    if (!request->is_live || deed < 5) {
        struct prompt prompt = next_prompt(PROMPT_MAX_TOKENS);
        admit(request, &prompt, UINT32_MAX);
    } else if (deed < 14) {
        generate(request, deed < 7);
    } else if (deed < 18) {
        go_back(request, deed < 16 ? request : &requests[random_below(LIVE)]);
    } else if (deed < 19) {
        spoil(request);
    } else {
        (random_below(5) ? squeeze : change_weights)();
    }
    if (request->is_live)
        assert_holds(&stepper, request->id, &request->prompt, request->tokens);
}

static void claims_have_the_right_values_whatever_has_happened(void **state)
{
    (void)state;
    uint64_t evicted_pages = 0;
    claimed_tokens = 0;
    for (unsigned number = 0; wants_case(number, claimed_tokens && evicted_pages); number++) {
        start(1000 + number);
        stepper_start(&stepper, "pool");
        grain = (uint32_t)reuse_of(&stepper).grain;
        for (int i = 0; i < 120; i++)
            act_wildly(&requests[random_below(LIVE)]);
        for (int i = 0; i < LIVE; i++)
            finish(&requests[i]);
        await_pages_used(&stepper.served, 0);
        evicted_pages += reuse_of(&stepper).evicted_pages;
        stepper_stop(&stepper);
    }
    assert_true(claimed_tokens > 0 && evicted_pages > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(claims_are_as_long_as_the_past_allows),
        cmocka_unit_test(claims_have_the_right_values_whatever_has_happened),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
