/* A transfer brings only what the receiver lacks. */
#include "prompt.h"

#include "base/error.h"
#include "base/numbers.h"

#include <pthread.h>

#ifdef HAVE_NCCL
#include "gpu/engine.h"
#endif

#define CASES 10
#define MOST_RANKS 4

static struct story_model model;
static struct stepper source;
static struct stepper target;
static const char *transport;
static uint32_t encoder_tokens;

struct receipt {
    uint64_t bytes;
    uint64_t reused_tokens;
};

static void prefill(const char *id, const struct prompt *prompt, uint32_t tokens)
{
    struct story story = story_of(prompt, 0);
    story.encoder_tokens = encoder_tokens;
    claim_prompt(&source, id, prompt, 0);
    EACH_ENGINE (engine, &source)
        assert_ok(kv_seq_extend(engine->pool, id, 0, encoder_tokens, NULL));
    for (const struct cache *cache = model.caches; cache < model.caches + model.count; cache++)
        if (cache->kind == CROSS_CACHE)
            stepper_append(&source, id, &story, cache, 0, encoder_tokens);
    stepper_publish(&source, id);
    compute_prompt(&source, id, prompt, 0, tokens);
}

static kv_descriptor *offer(const char *id, uint64_t flags)
{
    kv_descriptor *ticket = NULL;
    kv_offer_options options = {sizeof options, .flags = flags};
    assert_ok(kv_client_offer(source.served.client, id, &options, &ticket));
    return ticket;
}

/* As "s". Frees the ticket. */
static kv_status try_to_receive(kv_descriptor *ticket, uint64_t flags, struct receipt *receipt)
{
    kv_descriptor *result = NULL;
    kv_receive_options options = {sizeof options, "s", transport, .flags = flags | KV_ALLOW_LOSSY};
    kv_status status = kv_client_receive(target.served.client, ticket, &options, &result);
    if (!status)
        *receipt = (struct receipt){(uint64_t)integer_at(result, "transfer.bytes"),
                                    (uint64_t)integer_at(result, "transfer.reused_tokens")};
    kv_descriptor_free(result);
    kv_descriptor_free(ticket);
    return status;
}

static void check_and_remove(const struct prompt *prompt)
{
    struct story story = story_of(prompt, prompt->count);
    story.encoder_tokens = encoder_tokens;
    assert_ok(stepper_compare(&target, "s", &story));
    stepper_remove(&target, "s");
    await_pages_used(&target.served, 0);
}

/* The target must end up with the values of the prompt, and then keeps them only in its cache. */
static struct receipt transfer(const char *id, const struct prompt *prompt, uint64_t flags)
{
    struct receipt receipt = {0};
    assert_ok(try_to_receive(offer(id, 0), flags, &receipt));
    check_and_remove(prompt);
    return receipt;
}

static uint32_t tokens_cached(const struct prompt *prompt)
{
    uint32_t tokens = claim_prompt(&target, "claimed", prompt, UINT32_MAX);
    assert_holds(&target, "claimed", prompt, tokens);
    stepper_remove(&target, "claimed");
    return tokens;
}

static void start(void)
{
    stepper_start(&source, "source");
    stepper_start(&target, "target");
}

static void stop(void)
{
    stepper_stop(&source);
    stepper_stop(&target);
}

static bool has_windows(void)
{
    bool any = false;
    for (uint32_t i = 0; i < model.count; i++)
        any = any || model.caches[i].window;
    return any;
}

/* Without windows, the bytes of two whole transfers tell what one token has. */
static uint64_t check_second_transfer(const struct prompt *first, const struct prompt *second,
                                      uint32_t common)
{
    uint32_t grain = (uint32_t)reuse_of(&target).grain;
    uint32_t reusable = model_has(&model, SELF_CACHE) ? common / grain * grain : 0;
    struct receipt cold = transfer("first", first, 0);
    struct receipt warm = transfer("second", second, PICK(0, KV_VERIFY));
    uint32_t cached = tokens_cached(second);
    struct receipt whole = transfer("second", second, KV_NO_REUSE);
    assert_int_equal(cold.reused_tokens + whole.reused_tokens, 0);
    assert_in_range(warm.reused_tokens, has_windows() ? 0 : reusable, reusable);
    assert_in_range(warm.bytes, 0, whole.bytes);
    if (has_windows())
        return warm.reused_tokens;

    uint64_t bytes_per_token = (whole.bytes - cold.bytes) / (second->count - first->count);
    assert_int_equal(warm.bytes, whole.bytes - reusable * bytes_per_token);
    if (!model_has(&model, STATE_CACHE) || second->count % grain == 0)
        assert_int_equal(cached, second->count / grain * grain);
    return warm.reused_tokens;
}

static uint64_t check_random_pair(void)
{
    start();
    uint32_t grain = (uint32_t)reuse_of(&target).grain;
    struct prompt first = branch_off(&(struct prompt){.is_salted = random_below(2)}, 0, 1 + random_below(60));
    uint32_t common = PICK(first.count, random_below(first.count + 1));
    uint32_t count = first.count + 1 + random_below(PICK(3, 36));
    count = (uint32_t)kv_min(PICK(count, (uint32_t)kv_divide_up(count, grain) * grain), PROMPT_MAX_TOKENS);
    struct prompt second = branch_off(&first, common, count);
    prefill("first", &first, first.count);
    prefill("second", &second, second.count);
    uint64_t reused = check_second_transfer(&first, &second, common);

    /* The ranks' caches need not agree. */
    assert_ok(kv_prefix_forget_all(target.engines[random_below(target.count)].pool));
    transfer("second", &second, PICK(0, KV_VERIFY));

    /* Nor need the cached values be the sender's, but one who verifies gets those. */
    second.weights++;
    prefill("rounded otherwise", &second, second.count);
    transfer("rounded otherwise", &second, KV_VERIFY);
    stop();
    return reused;
}

static void check_random_pairs(const char *way, unsigned first_case)
{
    uint64_t reused = 0;
    transport = way;
    for (unsigned number = 0; number < cases_for_device(CASES) || (!reused && number < CASES); number++) {
        seed_case(first_case + number);
        model = random_below(4) ? random_story_model() : plain_story_model();
        kv_dtype dtype = 1 + random_below(KV_INT8);
        (random_below(2) ? choose_reusing : stepper_choose)(&source, &model, dtype, MOST_RANKS);
        choose_reusing(&target, &model, PICK(dtype, 1 + random_below(KV_INT8)), MOST_RANKS);
        encoder_tokens = model_has(&model, CROSS_CACHE) ? random_below(20) : 0;
        if (strcmp(way, "nccl") == 0) {
            source.served.pool.device = "cuda:0,1,2,3";
            target.served.pool.device = "cuda:4,5,6,7";
        }
        reused += check_random_pair();
    }
    assert_true(reused > 0);
}

static void only_the_rest_moves_on_one_host(void **state)
{
    (void)state;
    check_random_pairs("auto", 1000);
}

static void only_the_rest_moves_by_tls(void **state)
{
    (void)state;
    check_random_pairs("tls", 2000);
}

static void only_the_rest_moves_by_ucx(void **state)
{
    (void)state;
    require_ucx();
    check_random_pairs("ucx", 3000);
}

#ifdef HAVE_NCCL
static void only_the_rest_moves_by_nccl(void **state)
{
    (void)state;
    if (!getenv("FAKE_GPU") || !tests_run_on_gpu())
        skip_because("NCCL needs a GPU for each rank, and so the eight of the stand-in");
    require_nccl();
    check_random_pairs("nccl", 4000);
}
#endif

/* The target has the first 20 of the prompt's 48 tokens cached, and the source has its first 32 as "long". */
static struct prompt prompt;

#define TOKEN_BYTES 256

static void split(struct stepper *stepper, uint32_t tp, uint32_t cp, uint32_t block)
{
    *stepper = (struct stepper){.model = &model, .reuses = true};
    stepper->served.pool = (struct naive_pool){NULL, KV_BF16, block, "blkhn",      tp,
                                               1,    cp,      block, .dp_size = 1, .stages = {model.depth}};
}

static int start_warm_pair(void **state)
{
    (void)state;
    seed_case(0);
    model = plain_story_model();
    transport = "auto";
    encoder_tokens = 0;
    split(&source, 2, 1, 3);
    split(&target, 1, 2, 4);
    start();
    prompt = branch_off(&(struct prompt){0}, 0, 48);
    struct prompt opening = branch_off(&prompt, 22, 22);
    prefill("short", &opening, 22);
    transfer("short", &opening, 0);
    prefill("long", &prompt, 32);
    return 0;
}

static int stop_warm_pair(void **state)
{
    (void)state;
    await_pages_used(&target.served, 0);
    stop();
    return 0;
}

static void verifying_or_refusing_reuse_replaces_other_values_of_the_same_tokens(void **state)
{
    (void)state;
    const uint64_t flags[] = {KV_VERIFY, KV_NO_REUSE};
    for (size_t i = 0; i < COUNT(flags); i++) {
        prompt.weights++;
        prefill("rounded otherwise", &prompt, 48);
        struct receipt receipt = transfer("rounded otherwise", &prompt, flags[i]);
        assert_int_equal(receipt.reused_tokens, 0);
        assert_int_equal(receipt.bytes, 48 * TOKEN_BYTES);
        assert_int_equal(tokens_cached(&prompt), 48);
        assert_int_equal(transfer("rounded otherwise", &prompt, KV_VERIFY).bytes, 0);
        stepper_remove(&source, "rounded otherwise");
    }
}

/* Overwrites every page of the target that nothing holds. */
static void evict_everything(void)
{
    uint64_t fewest = UINT64_MAX;
    pages_used_in(&target.served); /* lets the streams finish with removed pages */
    EACH_ENGINE (engine, &target) {
        uint64_t free_pages;
        assert_ok(kv_pool_get_free_pages(engine->pool, 0, &free_pages, NULL));
        fewest = kv_min(fewest, free_pages);
    }
    kv_client *client = NULL;
    assert_ok(kv_client_open("target", NULL, &client));
    assert_ok(kv_client_fill(client, "ballast", fewest * target.count * 4, 1, NULL, NULL));
    assert_ok(kv_client_remove(client, (const char *[]){"ballast"}, 1));
    kv_client_close(client);
    assert_int_equal(reuse_of(&target).cached_pages, 0);
}

static void what_is_evicted_after_the_offer_is_sent(void **state)
{
    (void)state;
    struct receipt receipt = {0};
    prompt.count = 32;
    kv_descriptor *ticket = offer("long", 0);
    assert_int_equal(tokens_cached(&prompt), 20);
    evict_everything();
    assert_ok(try_to_receive(ticket, 0, &receipt));
    assert_int_equal(receipt.bytes, 32 * TOKEN_BYTES);
    check_and_remove(&prompt);
}

static struct following {
    pthread_t thread;
    kv_descriptor *ticket;
    uint64_t flags;
    struct receipt receipt;
    struct kv_failure failure;
} following;

static void *follow(void *unused)
{
    kv_failure_keep(&following.failure,
                    try_to_receive(following.ticket, following.flags, &following.receipt));
    return unused;
}

/* Leaves a receive waiting for the second layer of the prompt's last 16 tokens. */
static void begin_following(uint64_t flags)
{
    struct story story = story_of(&prompt, 48);
    stepper_begin(&source, "long", 16, true);
    stepper_feed(&source, &model.caches[0], &story, 16);
    following = (struct following){.ticket = offer("long", KV_STREAM), flags};
    assert_int_equal(pthread_create(&following.thread, NULL, follow, NULL), 0);
    await_pages_used(&target.served, 12);
}

static kv_status end_following(bool aborts)
{
    struct story story = story_of(&prompt, 48);
    if (!aborts)
        stepper_feed(&source, &model.caches[1], &story, 16);
    EACH_ENGINE (engine, &source)
        assert_ok((aborts ? kv_step_abort : kv_step_end)(engine->step, NULL));
    /* The stand-in GPU runs a stream only for one who waits. */
    assert_holds(&source, "long", &prompt, aborts ? 32 : 48);
    pthread_join(following.thread, NULL);
    return kv_failure_raise(&following.failure);
}

static void what_a_transfer_reuses_cannot_be_evicted_under_it(void **state)
{
    (void)state;
    begin_following(KV_VERIFY);
    evict_everything();
    EACH_ENGINE (engine, &target)
        assert_ok(kv_prefix_forget_all(engine->pool));
    assert_ok(end_following(false));
    assert_int_equal(following.receipt.reused_tokens, 20);
    assert_int_equal(following.receipt.bytes, 28 * TOKEN_BYTES);
    check_and_remove(&prompt);
    assert_int_equal(tokens_cached(&prompt), 0);
}

static void a_transfer_caches_nothing_until_it_has_succeeded(void **state)
{
    (void)state;
    begin_following(0);
    assert_int_equal(tokens_cached(&prompt), 20);
    assert_fails(end_following(true), KV_CANCELLED, "aborted");
    await_pages_used(&target.served, 0);
    assert_int_equal(tokens_cached(&prompt), 20);
    assert_int_equal(reuse_of(&target).cached_pages, 5);
}

static void claim_and_extend(const struct prompt *wanted, uint32_t tokens)
{
    uint32_t claimed = claim_prompt(&target, "s", wanted, UINT32_MAX);
    EACH_ENGINE (engine, &target)
        assert_ok(kv_seq_extend(engine->pool, "s", tokens - claimed, 0, NULL));
}

static void an_engine_receives_into_the_rest_of_its_claim(void **state)
{
    (void)state;
    struct receipt receipt = {0};
    struct prompt other = branch_off(&prompt, 25, 32);
    claim_and_extend(&other, 32);
    assert_fails(try_to_receive(offer("long", 0), KV_INTO, &receipt), KV_MISMATCH, "token 25");
    stepper_remove(&target, "s");

    prompt.count = 32;
    claim_and_extend(&prompt, 32);
    assert_ok(try_to_receive(offer("long", 0), KV_INTO, &receipt));
    assert_int_equal(receipt.bytes, 12 * TOKEN_BYTES);
    stepper_publish(&target, "s");
    check_and_remove(&prompt);
    assert_int_equal(tokens_cached(&prompt), 32);
    assert_int_equal(tokens_cached(&other), 24);
}

static void a_failed_receive_into_a_claim_caches_nothing(void **state)
{
    (void)state;
    claim_and_extend(&prompt, 48);
    begin_following(KV_INTO);
    assert_fails(end_following(true), KV_CANCELLED, "aborted");
    EACH_ENGINE (engine, &target)
        assert_fails(kv_seq_publish(engine->pool, "s", NULL), KV_CANCELLED, "has failed");
    tell_ids(&target, "s", &prompt, 48, 48);
    stepper_remove(&target, "s");
    assert_int_equal(tokens_cached(&prompt), 20);
}

static struct racer {
    pthread_t thread;
    char id[2];
    struct digest digest;
    kv_client *from;
    kv_client *to;
    struct kv_failure failure;
} racers[3];

static _Atomic size_t finished_racers;

static kv_status receive_and_compare(const struct racer *racer)
{
    kv_descriptor *ticket = NULL;
    kv_descriptor *described = NULL;
    const char *digest = "";
    KV_TRY(kv_client_offer(racer->from, racer->id, NULL, &ticket));
    kv_status status;
    do
        status = kv_client_receive(racer->to, ticket, NULL, NULL);
    while (status == KV_FULL || status == KV_BUSY);
    kv_descriptor_free(ticket);
    KV_TRY(status);

    KV_TRY(kv_client_describe_seq(racer->to, racer->id, &described));
    kv_descriptor_get_string(described, "seq.digest", &digest);
    bool is_right = strcmp(digest, racer->digest.text) == 0;
    kv_descriptor_free(described);
    return is_right ? kv_client_remove(racer->to, (const char *[]){racer->id}, 1)
                    : kv_fail(KV_DAMAGED, "'%s' has other values", racer->id);
}

static void *race(void *argument)
{
    struct racer *racer = argument;
    kv_status status = KV_OK;
    for (unsigned round = 0; !status && round < cases_for_device(40); round++)
        status = receive_and_compare(racer);
    kv_failure_keep(&racer->failure, status);
    finished_racers++;
    return NULL;
}

static void receives_of_one_prefix_race_with_each_other_and_with_eviction(void **state)
{
    (void)state;
    for (uint32_t i = 0; i < COUNT(racers); i++) {
        struct prompt own = branch_off(&prompt, 30 + 5 * i, 64);
        racers[i] = (struct racer){.id = {(char)('a' + i)}};
        prefill(racers[i].id, &own, own.count);
        racers[i].digest = digest_of(source.served.client, racers[i].id);
        assert_ok(kv_client_open("source", NULL, &racers[i].from));
        assert_ok(kv_client_open("target", NULL, &racers[i].to));
    }
    for (struct racer *racer = racers; racer < racers + COUNT(racers); racer++)
        assert_int_equal(pthread_create(&racer->thread, NULL, race, racer), 0);
    while (finished_racers < COUNT(racers)) {
        if (!kv_client_fill(target.served.client, "ballast", 800 + random_below(224), 1, NULL, NULL))
            assert_ok(kv_client_remove(target.served.client, (const char *[]){"ballast"}, 1));
        if (random_below(16) == 0)
            assert_ok(kv_client_forget_prefixes(target.served.client));
    }
    for (struct racer *racer = racers; racer < racers + COUNT(racers); racer++) {
        pthread_join(racer->thread, NULL);
        kv_client_close(racer->from);
        kv_client_close(racer->to);
        assert_ok(kv_failure_raise(&racer->failure));
    }
}

#define WITH_WARM_PAIR(test) cmocka_unit_test_setup_teardown(test, start_warm_pair, stop_warm_pair)

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_rest_moves_on_one_host),
        cmocka_unit_test(only_the_rest_moves_by_tls),
        cmocka_unit_test(only_the_rest_moves_by_ucx),
#ifdef HAVE_NCCL
        cmocka_unit_test(only_the_rest_moves_by_nccl),
#endif
        WITH_WARM_PAIR(verifying_or_refusing_reuse_replaces_other_values_of_the_same_tokens),
        WITH_WARM_PAIR(what_is_evicted_after_the_offer_is_sent),
        WITH_WARM_PAIR(what_a_transfer_reuses_cannot_be_evicted_under_it),
        WITH_WARM_PAIR(a_transfer_caches_nothing_until_it_has_succeeded),
        WITH_WARM_PAIR(an_engine_receives_into_the_rest_of_its_claim),
        WITH_WARM_PAIR(a_failed_receive_into_a_claim_caches_nothing),
        WITH_WARM_PAIR(receives_of_one_prefix_race_with_each_other_and_with_eviction),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
