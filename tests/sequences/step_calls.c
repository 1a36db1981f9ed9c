/* Random passes and commits. */
#include "world.h"

static bool is_among(struct sequence *const *sequences, uint32_t count, const struct sequence *sequence)
{
    for (uint32_t i = 0; i < count; i++)
        if (sequences[i] == sequence)
            return true;
    return false;
}

/* A state that is not set stays as it was, so each node starts with its parent's. */
static void add_nodes(struct model *model, struct sequence *trial, uint32_t length, int32_t *parents)
{
    uint32_t first = model_node_slot(model, trial, trial->node_count);
    for (uint32_t i = 0; i < length; i++) {
        int32_t parent = parents[i] =
            (int32_t)PICK(trial->node_count, random_below(trial->node_count + 1)) - 1;
        struct node *node = &trial->nodes[trial->node_count++];
        *node = (struct node){parent, parent < 0 ? 0 : trial->nodes[parent].depth + 1,
                              .state = parent < 0 ? trial->states[trial->state_count - 1]
                                                  : trial->nodes[parent].state};
        node->state.page = model_number(model);
    }
    EACH_CACHE (cache, model)
        if (model->caches[cache].kind == SELF)
            model_unshare(model, trial, cache, first, model_node_slot(model, trial, trial->node_count));
    model_fit_pages(model, trial);
}

static void add_tokens(struct model *model, struct sequence *trial, uint32_t length)
{
    struct state state = trial->states[trial->state_count - 1];
    EACH_CACHE (cache, model) {
        if (model->caches[cache].kind != SELF)
            continue;
        for (uint32_t token = trial->tokens; token < trial->tokens + length; token++)
            trial->stamps[cache][token] = UNWRITTEN;
        model_unshare(model, trial, cache, model_slot(model, trial->tokens),
                      model_slot(model, trial->tokens + length));
    }
    trial->tokens += length;
    state.page = model_number(model);
    model_add_state(model, trial, &state);
    model_fit_pages(model, trial);
}

/* Ends with the first entry that the library must refuse, if there is one. */
static kv_status draw_batch(struct world *world, struct pass *pass, const char **ids, int32_t *parents)
{
    struct model *model = &world->model;
    kv_status status = KV_OK;
    for (uint32_t tries = 1 + random_below(8); !status && tries > 0 && pass->count < MOST_ENTRIES; tries--) {
        struct sequence *sequence = world_pick(world, LISTED);
        uint32_t length = PICK(1, 1, 2, 1 + random_below(6), 1 + random_below(MOST_LENGTH));
        if (!sequence || sequence->tokens + sequence->node_count + length > MOST_TOKENS ||
            sequence->node_count + length > MOST_NODES)
            continue;
        kv_status refusal = is_among(pass->sequences, pass->count, sequence)
                                ? KV_INVALID
                                : model_check_free(model, sequence, pass->has_parents);
        if (refusal && random_below(16))
            continue;

        struct sequence *trial = model_trial(model, sequence);
        if (pass->has_parents)
            add_nodes(model, trial, length, parents);
        else
            add_tokens(model, trial, length);
        status = refusal ? refusal : model_check_room(model, trial);
        parents += length;
        ids[pass->count] = sequence->id;
        pass->lengths[pass->count] = length;
        pass->sequences[pass->count] = sequence;
        pass->outcomes[pass->count++] = trial;
    }
    return status;
}

static void check_positions(const struct model *model, const struct pass *pass)
{
    kv_buffer buffer = {.size = sizeof buffer};
    assert_ok(kv_step_find_buffer(pass->step, "position_ids", &buffer));
    const int32_t *position = buffer.host;
    for (uint32_t entry = 0; entry < pass->count; entry++) {
        const struct sequence *sequence = pass->sequences[entry];
        const struct node *nodes = pass->outcomes[entry]->nodes + sequence->node_count;
        uint32_t first =
            sequence->first_position + sequence->tokens - (model->has_raw_keys ? sequence->evicted : 0);
        for (uint32_t token = 0; token < pass->lengths[entry]; token++)
            assert_int_equal(*position++, first + (pass->has_parents ? nodes[token].depth : token));
    }
}

void call_begin(struct world *world)
{
    struct pass *pass = &world->passes[random_below(STEPS)];
    const char *ids[MOST_ENTRIES];
    int32_t parents[MOST_PASS_TOKENS];
    if (pass->is_open)
        return;
    *pass = (struct pass){pass->step, .has_parents = random_below(5) < 2};
    kv_status status = draw_batch(world, pass, ids, parents);
    kv_step_plan plan = {sizeof plan, pass->count, ids, pass->lengths,
                         .parents = pass->has_parents ? parents : NULL};
    status = pass->count ? status : KV_INVALID;
    EXPECT(world, status, kv_step_begin(pass->step, &plan, NULL));

    pass->is_open = !status;
    for (uint32_t entry = 0; entry < pass->count; entry++) {
        pass->outcomes[entry]->standing = status ? VACANT : OUTCOME;
        pass->sequences[entry]->is_in_pass |= !status;
    }
    if (!status)
        check_positions(&world->model, pass);
}

static void close_pass(struct model *model, struct pass *pass, bool keeps)
{
    for (uint32_t entry = 0; entry < pass->count; entry++) {
        struct sequence *sequence = pass->sequences[entry];
        if (keeps && !pass->has_parents)
            model_slide(model, pass->outcomes[entry], model->history);
        if (keeps)
            model_adopt(sequence, pass->outcomes[entry]);
        pass->outcomes[entry]->standing = VACANT;
        sequence->is_in_pass = false;
        sequence->standing = sequence->standing == REMOVED ? VACANT : sequence->standing;
    }
    pass->is_open = false;
}

void call_end(struct world *world)
{
    struct pass *pass = &world->passes[random_below(STEPS)];
    kv_status status = pass->is_open ? KV_OK : KV_INVALID;
    EACH_CACHE (index, &world->model) {
        const struct cache *cache = &world->model.caches[index];
        if (pass->is_open && !pass->is_written[index] && random_below(cache->kind == STATE ? 3 : 24))
            pass_work_on(world, pass, index);
        if (cache->kind == SELF && cache->heads && !pass->is_written[index])
            status = KV_INVALID;
    }
    EXPECT(world, status, kv_step_end(pass->step, NULL));
    if (!status)
        close_pass(&world->model, pass, true);
}

void call_abort(struct world *world)
{
    struct pass *pass = &world->passes[random_below(STEPS)];
    EXPECT(world, pass->is_open ? KV_OK : KV_INVALID, kv_step_abort(pass->step, NULL));
    if (pass->is_open)
        close_pass(&world->model, pass, false);
}

void call_commit(struct world *world)
{
    const struct pass *pass = &world->passes[random_below(STEPS)];
    struct sequence *sequences[MOST_ENTRIES];
    const char *ids[MOST_ENTRIES];
    int32_t leaves[MOST_ENTRIES];
    uint32_t count = 0;
    kv_status status = KV_OK;
    for (uint32_t tries = 1 + random_below(10); !status && tries > 0 && count < MOST_ENTRIES; tries--) {
        struct sequence *sequence = world_pick(world, LISTED);
        if (!sequence)
            return;
        uint32_t nodes = sequence->node_count;
        int32_t leaf = (int32_t)PICK(nodes, random_below(nodes + 1), random_below(nodes + 2)) - 1;
        kv_status refusal = is_among(sequences, count, sequence)
                                ? KV_INVALID
                                : model_check_free(&world->model, sequence, true);
        refusal = refusal || leaf < (int32_t)nodes ? refusal : KV_INVALID;
        if ((refusal || !nodes) && random_below(16))
            continue;
        status = refusal;
        sequences[count] = sequence;
        ids[count] = sequence->id;
        leaves[count++] = leaf;
    }
    status = pass->is_open ? KV_INVALID : status;
    EXPECT(world, status, kv_step_commit(pass->step, ids, leaves, count, NULL));
    for (uint32_t i = 0; !status && i < count; i++)
        model_commit(&world->model, sequences[i], leaves[i]);
}
