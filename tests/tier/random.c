/* Engines make random calls on a pool and a tier that are too small for them. Each sequence must be where
 * the calls have put it, and hold its tale. */
#include "base/error.h"
#include "base/numbers.h"
#include "tier/tiered.h"

#include <pthread.h>
#include <stdio.h>

#define SEATS 4
#define THREADS 3
#define LONGEST 72

enum place { ABSENT, RESIDENT, PAUSED };

struct seat {
    enum place place;
    struct tale tale;
};

struct player {
    pthread_t thread;
    struct teller teller;
    uint64_t random;
    unsigned number;
    unsigned calls;
    bool is_alone;
    uint32_t weights;
    struct seat seats[SEATS];
    struct kv_failure failure;
};

static uint32_t draw(struct player *player, uint32_t limit)
{
    return (uint32_t)(scramble(++player->random) % limit);
}

/* A call may find no room, or ask for what a window or a state has left behind. It then changes nothing. */
static kv_status excuse(kv_status status)
{
    return status == KV_FULL || status == KV_TOO_LARGE || status == KV_EXPIRED ? KV_OK : status;
}

static kv_status judge(const struct seat *seat, kv_status status)
{
    if (seat->place != PAUSED)
        return excuse(status);
    return status == KV_BUSY ? KV_OK : kv_fail(KV_DAMAGED, "a call on a paused sequence gave %d", status);
}

static void name_seat(const struct player *player, struct seat *seat)
{
    snprintf(seat->tale.id, sizeof seat->tale.id, "%hu-%hu", (short)player->number,
             (short)(seat - player->seats));
}

static kv_status leave(struct player *player, struct seat *seat)
{
    seat->place = ABSENT;
    return kv_seq_remove(tiered.pool, seat->tale.id, player->teller.stream);
}

static kv_status arrive(struct player *player, struct seat *seat)
{
    uint32_t prompt = 8 * (1 + draw(player, 5));
    seat->tale = tale_of("", draw(player, 4));
    seat->tale.weights = player->weights;
    name_seat(player, seat);
    kv_status status = tale_claim(&player->teller, &seat->tale, prompt, &(kv_prefix){0});
    if (status)
        return excuse(status);
    seat->place = RESIDENT;
    if ((status = tale_open(&player->teller, &seat->tale)))
        return excuse(status) ? status : leave(player, seat);
    KV_TRY(tale_check(&player->teller, &seat->tale));
    uint32_t rest = prompt - seat->tale.tokens;
    return rest ? excuse(tale_grow(&player->teller, &seat->tale, rest)) : KV_OK;
}

static kv_status grow(struct player *player, struct seat *seat)
{
    uint32_t tokens = 1 + draw(player, 9);
    return seat->tale.tokens + tokens > LONGEST
               ? KV_OK
               : judge(seat, tale_grow(&player->teller, &seat->tale, tokens));
}

static kv_status pop(struct player *player, struct seat *seat)
{
    uint32_t tokens = 1 + draw(player, 6);
    if (tokens > seat->tale.tokens)
        return KV_OK;
    kv_status status = kv_seq_pop(tiered.pool, seat->tale.id, tokens, player->teller.stream);
    if (!status) {
        seat->tale.tokens -= tokens;
        tale_turn(&seat->tale, seat->tale.tokens, draw(player, 4));
    }
    return judge(seat, status);
}

static kv_status fork_off(struct player *player, struct seat *seat)
{
    struct seat *child = &player->seats[draw(player, SEATS)];
    if (child->place != ABSENT)
        return KV_OK;
    child->tale = seat->tale;
    name_seat(player, child);
    tale_turn(&child->tale, child->tale.tokens, draw(player, 4));
    kv_status status = kv_seq_fork(tiered.pool, seat->tale.id, child->tale.id, KV_ALL_TOKENS, 0);
    child->place = status ? ABSENT : RESIDENT;
    return judge(seat, status);
}

static kv_status change_tier(struct player *player, struct seat *seat)
{
    bool pauses = seat->place == RESIDENT;
    kv_status status = pauses ? kv_seq_pause(tiered.pool, seat->tale.id, player->teller.stream)
                              : kv_seq_resume(tiered.pool, seat->tale.id);
    if (!status)
        seat->place = pauses ? PAUSED : RESIDENT;
    return excuse(status);
}

static kv_status check(struct player *player, struct seat *seat)
{
    return judge(seat, tale_check(&player->teller, &seat->tale));
}

static kv_status change_weights(struct player *player, struct seat *seat)
{
    (void)seat;
    if (!player->is_alone || draw(player, 8))
        return KV_OK;
    player->weights++;
    return kv_prefix_forget_all(tiered.pool);
}

static kv_status act(struct player *player)
{
    static kv_status (*const acts[])(struct player *, struct seat *) = {
        leave,       leave,       grow,        grow,  pop,           fork_off,
        change_tier, change_tier, change_tier, check, change_weights};
    struct seat *seat = &player->seats[draw(player, SEATS)];
    uint32_t choice = draw(player, COUNT(acts));
    if (seat->place == ABSENT)
        return arrive(player, seat);
    if (seat->place == RESIDENT && acts[choice] != leave)
        KV_TRY(kv_seq_wait(tiered.pool, seat->tale.id, 20));
    KV_TRY_IN(acts[choice](player, seat), "act %u", choice);
    return KV_OK;
}

static void *play(void *argument)
{
    struct player *player = argument;
    kv_status status = KV_OK;
    for (unsigned call = 0; !status && call < player->calls; call++)
        status = act(player);
    kv_failure_keep(&player->failure, status);
    return NULL;
}

static void check_and_remove(struct player *players, unsigned count, enum place place)
{
    for (struct player *player = players; player < players + count; player++)
        for (struct seat *seat = player->seats; seat < player->seats + SEATS; seat++)
            if (seat->place == place) {
                assert_comes_back(&seat->tale);
                assert_ok(leave(player, seat));
            }
}

/* Returns the pages that came from the host tier. */
static uint64_t play_together(unsigned count, unsigned calls)
{
    struct player *players = zeroed(count * sizeof *players);
    for (unsigned i = 0; i < count; i++) {
        players[i] = (struct player){.random = random_bits(), i, calls, .is_alone = count == 1};
        teller_open(&players[i].teller, tiered.pool, i ? NULL : tiered.stream);
    }
    for (unsigned i = 0; i < count; i++)
        assert_int_equal(pthread_create(&players[i].thread, NULL, play, &players[i]), 0);
    for (unsigned i = 0; i < count; i++)
        pthread_join(players[i].thread, NULL);
    for (unsigned i = 0; i < count; i++) {
        teller_close(&players[i].teller);
        assert_ok(kv_failure_raise(&players[i].failure));
    }
    uint64_t fetched = tier_info().pages_from_host;
    check_and_remove(players, count, RESIDENT);
    check_and_remove(players, count, PAUSED);
    free(players);
    return fetched;
}

#define PICK_TEXT(...) ((const char *[]){__VA_ARGS__}[random_below(COUNT(((const char *[]){__VA_ARGS__})))])

static void open_at_random(uint32_t least_tokens)
{
    struct tiered_options options = {0};
    options.layers = PICK_TEXT(FULL_LAYER, LATENT_LAYER ", " FULL_LAYER, WINDOWED_LAYER ", " FULL_LAYER,
                               RECURRENT_LAYER ", " FULL_LAYER, EVERY_LAYER);
    options.dtype = PICK_TEXT("f32", "bf16", "fp8_e4m3", "int8");
    options.order = PICK_TEXT("blkhn", "lbnhk", "lkbnh");
    options.parallel = PICK_TEXT("", "", "'tp': 2", "'cp': 2", "'cp': 2, 'cp_interleave': 1");
    options.rank = *options.parallel ? random_below(2) : 0;
    options.block = PICK(1, 3, 4, 4, 8);
    options.tokens = least_tokens + random_below(48);
    options.host_tokens = options.tokens * PICK(1, 2, 4) / 2;
    options.without_reuse = random_below(6) == 0;
    options.eviction = PICK_TEXT("adaptive", "lru");
    open_tiered_with(options);
}

static void play_cases(unsigned cases, unsigned players)
{
    uint64_t fetched = 0;
    for (unsigned number = 0; number < cases; number++) {
        seed_case(number);
        open_at_random(48 + 32 * players);
        fetched += play_together(players, 200);
        close_tiered(NULL);
    }
    assert_true(fetched > 10ULL * cases);
}

static void one_engine_always_finds_its_tales(void **state)
{
    (void)state;
    play_cases(cases_for_device(40), 1);
}

static void so_do_several_threads(void **state)
{
    (void)state;
    play_cases(cases_for_device(10), THREADS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_TIERED(one_engine_always_finds_its_tales),
        WITH_TIERED(so_do_several_threads),
    };
    return cmocka_run_group_tests(tests, start_tier_tests, stop_tier_tests);
}
