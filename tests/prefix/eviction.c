/* The adaptive policy beside LRU, on generated workloads. */
#include "c/support.h"
#include "prefix/index.h"

enum { LONGEST = 64, REQUESTS = 6000, CHATS = 100, PROMPTS = 1000, LOOPED = 100, WINDOW = 3 };

/* Blocks are named by their thread and their depth. The first `shared` are those of the prompt. */
struct request {
    uint64_t prompt;
    uint32_t shared;
    uint64_t thread;
    uint32_t length;
};

struct workload {
    unsigned now;
    struct request chats[CHATS];
};

typedef struct request request_maker(struct workload *workload);

struct cache {
    struct kv_index *index;
    uint32_t slots;
    uint32_t filled;
    uint64_t hits;
    uint64_t victims; /* a hash of them all */
};

typedef void request_server(struct cache *cache, struct request request);

/* About Zipf's law: each doubling of the rank is as likely as another. */
static struct request popular_prompts(struct workload *workload)
{
    (void)workload;
    uint32_t least = 1U << random_below(10);
    uint64_t prompt = scramble(least + random_below(least));
    uint32_t shared = 2 + (uint32_t)(prompt % 20);
    return (struct request){prompt, shared, random_bits(), shared + random_below(6)};
}

/* Every so often, other prompts become the popular ones. */
static struct request changing_prompts(struct workload *workload)
{
    struct request request = popular_prompts(workload);
    request.prompt += workload->now / (REQUESTS / 6) * (uint64_t)LONGEST;
    return request;
}

static struct request loop(struct workload *workload)
{
    return (struct request){.thread = scramble(workload->now % LOOPED + PROMPTS * 2), .length = 15};
}

/* Any open chat is as likely to go on as another, so there is nothing to learn and LRU is at its best. */
static struct request chats(struct workload *workload)
{
    struct request *chat = &workload->chats[random_below(CHATS)];
    if (!chat->length || chat->length > LONGEST - 4 || random_below(10) < 3)
        *chat = (struct request){.thread = random_bits(), .length = random_below(10)};
    chat->length += 1 + random_below(4);
    return *chat;
}

static struct request chats_among_scans(struct workload *workload)
{
    return random_below(3) ? chats(workload) : (struct request){.thread = random_bits(), .length = LONGEST};
}

static struct request phases(struct workload *workload)
{
    request_maker *const makers[] = {loop, chats, popular_prompts, chats_among_scans};
    return makers[workload->now * COUNT(makers) / REQUESTS](workload);
}

static struct kv_block_key key_at(struct request request, uint32_t depth)
{
    return (struct kv_block_key){
        {scramble((depth < request.shared ? request.prompt : request.thread) + depth)}};
}

static uint32_t find(const struct cache *cache, struct request request, uint32_t depth)
{
    struct kv_block_key key = key_at(request, depth);
    return kv_index_find(cache->index, &key);
}

static uint32_t take(struct cache *cache, struct request request, uint32_t depth, uint32_t parent)
{
    struct kv_block_use use = {parent, depth, request.length};
    struct kv_block_key key = key_at(request, depth);
    uint32_t slot = kv_index_find(cache->index, &key);
    if (slot != KV_NO_BLOCK) {
        kv_index_hold(cache->index, slot);
        kv_index_use(cache->index, slot, use);
        return slot;
    }

    slot = cache->filled < cache->slots ? cache->filled++ : kv_index_evict(cache->index);
    cache->victims = scramble(cache->victims + slot);
    kv_index_add(cache->index, slot, &key, use);
    return slot;
}

static void serve_whole(struct cache *cache, struct request request)
{
    uint32_t found = 0;
    while (found < request.length && find(cache, request, found) != KV_NO_BLOCK)
        found++;
    cache->hits += found;
    /* No block outlives its parent. */
    for (uint32_t depth = found; depth < request.length; depth++)
        assert_int_equal(find(cache, request, depth), KV_NO_BLOCK);

    uint32_t slots[LONGEST];
    for (uint32_t depth = 0; depth < request.length; depth++)
        slots[depth] = take(cache, request, depth, depth ? slots[depth - 1] : KV_NO_BLOCK);
    for (uint32_t depth = request.length; depth--;)
        kv_index_let_go(cache->index, slots[depth]);
}

/* A prefix is a hit if its last window is cached, and a block is let go of once the window has passed it. */
static void serve_windowed(struct cache *cache, struct request request)
{
    uint32_t first = 0;
    uint32_t found = 0;
    for (uint32_t depth = 0, run = 0; depth < request.length; depth++) {
        run = find(cache, request, depth) == KV_NO_BLOCK ? 0 : run + 1;
        if (run >= WINDOW || run == depth + 1)
            found = depth + 1;
    }
    cache->hits += found;
    if (found > WINDOW)
        first = found - WINDOW;

    uint32_t slots[LONGEST];
    uint32_t oldest = first;
    for (uint32_t depth = first; depth < request.length; depth++) {
        slots[depth] = take(cache, request, depth, depth > first ? slots[depth - 1] : KV_NO_BLOCK);
        if (depth - oldest == WINDOW)
            kv_index_let_go(cache->index, slots[oldest++]);
    }
    for (uint32_t depth = request.length; depth-- > oldest;)
        kv_index_let_go(cache->index, slots[depth]);
}

/* A recurrent state is kept at the end of the prompt and at the end of the request. */
static void serve_states(struct cache *cache, struct request request)
{
    uint32_t found = request.length;
    while (found && find(cache, request, found - 1) == KV_NO_BLOCK)
        found--;
    cache->hits += found;

    for (uint32_t end = found ? found : 1; end <= request.length; end++)
        if (end == found || end == request.shared || end == request.length)
            kv_index_let_go(cache->index, take(cache, request, end - 1, KV_NO_BLOCK));
}

static struct cache play(request_maker *make, request_server *serve, uint32_t slots,
                         enum kv_eviction eviction)
{
    struct cache cache = {.slots = slots};
    struct workload workload = {0};
    seed_case(slots);
    assert_ok(kv_index_create(slots, eviction, &cache.index));
    for (; workload.now < REQUESTS; workload.now++)
        serve(&cache, make(&workload));
    kv_index_destroy(cache.index);
    return cache;
}

static void expect_gain(request_maker *make, request_server *serve, uint32_t slots, double least)
{
    double adaptive = (double)play(make, serve, slots, KV_EVICT_ADAPTIVELY).hits;
    double lru = (double)play(make, serve, slots, KV_EVICT_LRU).hits;
    print_message("%u slots: %.3f times the hits of LRU\n", slots, adaptive / lru);
    assert_true(adaptive >= least * lru);
}

static void popular_prompts_stay(void **state)
{
    (void)state;
    expect_gain(popular_prompts, serve_whole, 500, 1.5);
    expect_gain(changing_prompts, serve_whole, 500, 1.3);
}

static void scans_do_not_flush_chats(void **state)
{
    (void)state;
    expect_gain(chats_among_scans, serve_whole, 1500, 2.3);
}

static void little_is_lost_where_lru_is_best(void **state)
{
    (void)state;
    expect_gain(chats, serve_whole, 500, 0.94);
    expect_gain(chats, serve_whole, 3000, 0.98);
}

static void a_change_of_workload_is_followed(void **state)
{
    (void)state;
    expect_gain(phases, serve_whole, 1000, 1.8);
}

static void windows_keep_the_ends_of_sequences(void **state)
{
    (void)state;
    expect_gain(chats, serve_windowed, 300, 2.5);
    expect_gain(popular_prompts, serve_windowed, 300, 2.2);
}

static void a_few_states_are_well_used(void **state)
{
    (void)state;
    expect_gain(popular_prompts, serve_states, 8, 3);
    expect_gain(chats, serve_states, 64, 1.2);
    expect_gain(chats_among_scans, serve_states, 64, 1.5);
}

/* The cache has room for two thirds of the loop. */
static void part_of_a_loop_stays(void **state)
{
    (void)state;
    assert_int_equal(play(loop, serve_whole, 1000, KV_EVICT_LRU).hits, 0);
    assert_true(play(loop, serve_whole, 1000, KV_EVICT_ADAPTIVELY).hits > REQUESTS * 15 * 6 / 10);
}

/* Each index has a hash function of its own. */
static void equal_calls_give_equal_victims(void **state)
{
    (void)state;
    assert_int_equal(play(popular_prompts, serve_whole, 2000, KV_EVICT_ADAPTIVELY).victims,
                     play(popular_prompts, serve_whole, 2000, KV_EVICT_ADAPTIVELY).victims);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(popular_prompts_stay),
        cmocka_unit_test(scans_do_not_flush_chats),
        cmocka_unit_test(little_is_lost_where_lru_is_best),
        cmocka_unit_test(a_change_of_workload_is_followed),
        cmocka_unit_test(windows_keep_the_ends_of_sequences),
        cmocka_unit_test(a_few_states_are_well_used),
        cmocka_unit_test(part_of_a_loop_stays),
        cmocka_unit_test(equal_calls_give_equal_victims),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
