/* Random calls that make, change and remove sequences. */
#include "pool/pool.h"
#include "world.h"

#include <stdio.h>

#define IDS 7
#define MOST_SNAPSHOTS 3

/* Ids come back soon, so that a step meets new sequences under names that it knows. */
static kv_status draw_id(const struct world *world, struct sequence *trial)
{
    snprintf(trial->id, sizeof trial->id, "s%u", random_below(IDS));
    EACH_SEQUENCE (sequence, &world->model)
        if (sequence->standing == LISTED && strcmp(sequence->id, trial->id) == 0)
            return KV_EXISTS;
    return KV_OK;
}

static void list_unless(kv_status status, struct world *world, struct sequence *trial)
{
    trial->standing = status ? VACANT : LISTED;
    trial->is_in_pass = false;
    if (status)
        return;
    assert_ok(kv_sequence_find_for_engine(world->pool, trial->id, &trial->real));
    kv_sequence_release(world->pool, trial->real);
}

static void adopt_unless(kv_status status, struct sequence *sequence, struct sequence *trial)
{
    if (!status)
        model_adopt(sequence, trial);
    trial->standing = VACANT;
}

static uint32_t draw_encoder_tokens(const struct model *model, uint32_t so_far)
{
    return model->has_cross && so_far < MOST_TOKENS / 2 ? PICK(0, 1, random_below(20)) : 0;
}

void call_create(struct world *world)
{
    struct model *model = &world->model;
    struct sequence *trial = model_trial(model, NULL);
    uint32_t tokens = PICK(0, 0, random_below(8), random_below(40));
    kv_status taken = draw_id(world, trial);
    trial->first_position = PICK(0, 0, 100);
    trial->window = PICK(0, 0, 1 + random_below(20));
    trial->sinks = trial->window ? PICK(0, random_below(trial->window)) : 0;
    trial->state_count = model->has_states && tokens ? 0 : 1;
    model_extend(model, trial, tokens, draw_encoder_tokens(model, 0));

    kv_status status = model_check_room(model, trial);
    kv_seq_options options = {sizeof options, .first_position = trial->first_position,
                              .encoder_tokens = trial->encoder_tokens, .window = trial->window,
                              .sinks = trial->sinks};
    status = taken && status != KV_TOO_LARGE ? taken : status;
    EXPECT(world, status, kv_seq_create(world->pool, trial->id, tokens, &options));
    list_unless(status, world, trial);
}

static void unlist(struct sequence *sequence)
{
    sequence->standing = sequence->is_in_pass ? REMOVED : VACANT;
}

void call_remove(struct world *world)
{
    struct sequence *sequence = world_pick(world, LISTED);
    if (!sequence)
        return;
    EXPECT(world, KV_OK, kv_seq_remove(world->pool, sequence->id, NULL));
    unlist(sequence);
}

void call_clear(struct world *world)
{
    EXPECT(world, KV_OK, kv_pool_clear(world->pool, NULL));
    EACH_SEQUENCE (sequence, &world->model)
        if (sequence->standing == LISTED)
            unlist(sequence);
}

/* Mostly where the rules change. */
static uint32_t draw_length(const struct sequence *sequence)
{
    uint32_t tokens = sequence->tokens;
    uint32_t length = PICK(tokens, tokens - 1, tokens - random_below(8), random_below(tokens + 1),
                           sequence->sinks, sequence->sinks + sequence->evicted - random_below(2),
                           sequence->states[random_below(sequence->state_count)].tokens);
    return length <= tokens ? length : PICK(0, tokens + 1);
}

void call_fork(struct world *world)
{
    struct sequence *parent = world_pick(world, LISTED);
    if (!parent)
        return;
    struct sequence *trial = model_trial(&world->model, parent);
    uint32_t tokens = PICK(parent->tokens, draw_length(parent));
    uint64_t given = tokens == parent->tokens && random_below(2) ? KV_ALL_TOKENS : tokens;
    kv_status taken = draw_id(world, trial);
    kv_status status =
        model_is_open(&world->model, parent) ? KV_INVALID : model_rewind(&world->model, trial, tokens);
    status = status ? status : taken;
    EXPECT(world, status, kv_seq_fork(world->pool, parent->id, trial->id, given, 0));
    list_unless(status, world, trial);
}

void call_pop(struct world *world)
{
    struct sequence *sequence = world_pick(world, LISTED);
    if (!sequence)
        return;
    struct sequence *trial = model_trial(&world->model, sequence);
    uint32_t tokens = draw_length(sequence);
    kv_status status = model_check_free(&world->model, sequence, false);
    status = status ? status : model_rewind(&world->model, trial, tokens);
    EXPECT(world, status, kv_seq_pop(world->pool, sequence->id, (uint64_t)sequence->tokens - tokens, NULL));
    adopt_unless(status, sequence, trial);
}

void call_set_window(struct world *world)
{
    struct sequence *sequence = world_pick(world, LISTED);
    if (!sequence)
        return;
    struct sequence *trial = model_trial(&world->model, sequence);
    uint32_t sinks = PICK(0, sequence->sinks, random_below(10));
    uint32_t size = PICK(0, sinks + 1, sinks + random_below(16), sinks + random_below(16));
    kv_status status = model_check_free(&world->model, sequence, false);
    status = status ? status : model_set_window(&world->model, trial, size, sinks);
    EXPECT(world, status, kv_seq_set_window(world->pool, sequence->id, size, sinks, NULL));
    adopt_unless(status, sequence, trial);
}

void call_extend(struct world *world)
{
    struct sequence *sequence = world_pick(world, LISTED);
    uint32_t tokens = PICK(0, 1, random_below(24));
    if (!sequence || sequence->tokens + tokens > MOST_TOKENS)
        return;
    struct sequence *trial = model_trial(&world->model, sequence);
    uint32_t encoder_tokens = draw_encoder_tokens(&world->model, sequence->encoder_tokens);
    kv_status status = model_check_free(&world->model, sequence, false);
    if (!status) {
        model_extend(&world->model, trial, tokens, encoder_tokens);
        status = model_check_room(&world->model, trial);
    }
    EXPECT(world, status, kv_seq_extend(world->pool, sequence->id, tokens, encoder_tokens, NULL));
    adopt_unless(status, sequence, trial);
}

/* As an offer does. It has the committed tokens within the windows, and the present state. */
void call_snapshot(struct world *world)
{
    struct sequence *sequence = world_pick(world, LISTED);
    if (!sequence || world_count(world, SNAPSHOT) == MOST_SNAPSHOTS)
        return;
    EXPECT(world, KV_OK, kv_seq_publish(world->pool, sequence->id, NULL));
    memset(sequence->marked, 0xFF, sizeof sequence->marked);

    struct sequence *trial = model_trial(&world->model, sequence);
    trial->states[0] = trial->states[trial->state_count - 1];
    trial->state_count = 1;
    trial->node_count = 0;
    trial->is_in_pass = false;
    model_slide(&world->model, trial, 0);
    EXPECT(world, KV_OK,
           kv_sequence_snapshot(world->pool, sequence->real, false, kv_deadline_in(KV_ENGINE_PATIENCE, -1),
                                &trial->real));
    trial->standing = SNAPSHOT;
}

void call_release_snapshot(struct world *world)
{
    struct sequence *snapshot = world_pick(world, SNAPSHOT);
    if (!snapshot)
        return;
    kv_sequence_release(world->pool, snapshot->real);
    snapshot->standing = VACANT;
}
