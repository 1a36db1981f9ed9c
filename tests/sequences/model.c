/* What the calls do to the model's tokens and states. */
#include "model.h"

struct sequence *model_trial(struct model *model, const struct sequence *original)
{
    struct sequence *trial = model->sequences;
    while (trial->standing != VACANT)
        assert_true(++trial < model->sequences + MOST_SEQUENCES);
    if (original) {
        *trial = *original;
    } else {
        *trial = (struct sequence){.state_count = 1, .states = {model->initial}};
        memset(trial->marked, 0xFF, sizeof trial->marked);
    }
    trial->standing = TRIAL;
    return trial;
}

void model_adopt(struct sequence *sequence, struct sequence *trial)
{
    trial->standing = sequence->standing;
    *sequence = *trial;
    trial->standing = VACANT;
}

uint32_t model_end(const struct model *model, const struct sequence *sequence, uint32_t cache)
{
    enum cache_kind kind = model->caches[cache].kind;
    return kind == SELF    ? sequence->tokens
           : kind == CROSS ? sequence->encoder_tokens
                           : model->caches[cache].rows;
}

uint32_t *model_stamps(const struct model *model, struct sequence *sequence, uint32_t cache)
{
    return model->caches[cache].kind == STATE ? sequence->states[sequence->state_count - 1].stamps[cache]
                                              : sequence->stamps[cache];
}

bool model_is_open(const struct model *model, const struct sequence *sequence)
{
    EACH_CACHE (cache, model)
        if (model->caches[cache].heads && sequence->marked[cache] != ALL_MARKED)
            return true;
    return false;
}

kv_status model_check_free(const struct model *model, const struct sequence *sequence, bool may_have_tree)
{
    if (sequence->is_in_pass)
        return KV_BUSY;
    return model_is_open(model, sequence) || (sequence->node_count && !may_have_tree) ? KV_INVALID : KV_OK;
}

kv_status model_check_range(const struct model *model, struct sequence *sequence, uint32_t cache,
                            uint32_t first, uint32_t end)
{
    if (end > model_end(model, sequence, cache))
        return KV_INVALID;
    for (uint32_t token = first; token < end; token++)
        if (model_stamps(model, sequence, cache)[token] == DROPPED)
            return KV_EXPIRED;
    return KV_OK;
}

static bool is_evicted(const struct sequence *sequence, uint32_t token)
{
    return token >= sequence->sinks && token < sequence->sinks + sequence->evicted;
}

void model_slide(struct model *model, struct sequence *sequence, uint32_t history)
{
    while (sequence->window && sequence->tokens - sequence->evicted > sequence->window)
        sequence->evicted++;
    EACH_CACHE (cache, model) {
        uint32_t window = model->caches[cache].window;
        for (uint32_t token = sequence->sinks; model->caches[cache].kind == SELF && token < sequence->tokens;
             token++)
            if (is_evicted(sequence, token) || (window && token + window + history < sequence->tokens))
                sequence->stamps[cache][token] = DROPPED;
    }
    model_fit_pages(model, sequence);
}

void model_add_state(const struct model *model, struct sequence *sequence, const struct state *state)
{
    if (!model->has_states)
        return;
    sequence->states[sequence->state_count] = *state;
    sequence->states[sequence->state_count++].tokens = sequence->tokens;
    if (sequence->state_count > model->history + 1)
        memmove(sequence->states, sequence->states + 1, --sequence->state_count * sizeof *state);
}

/* Reserved tokens may come from a sender, which has no more than each window. So no history is kept. */
void model_extend(struct model *model, struct sequence *trial, uint32_t tokens, uint32_t encoder_tokens)
{
    EACH_CACHE (cache, model) {
        enum cache_kind kind = model->caches[cache].kind;
        uint32_t added = kind == CROSS ? encoder_tokens : tokens;
        uint32_t end = kind == STATE ? 0 : model_end(model, trial, cache);
        trial->marked[cache] = added ? end : ALL_MARKED;
        if (kind == STATE)
            continue;
        for (uint32_t token = end; token < end + added; token++)
            trial->stamps[cache][token] = UNWRITTEN;
        model_unshare(model, trial, cache, model_slot(model, end), model_slot(model, end + added));
    }
    trial->tokens += tokens;
    trial->encoder_tokens += encoder_tokens;
    if (tokens)
        model_add_state(model, trial, &(struct state){.page = model_number(model)});
    model_slide(model, trial, 0);
}

static bool lacks_what_is_attended(const struct model *model, const struct sequence *sequence,
                                   uint32_t tokens)
{
    EACH_CACHE (cache, model) {
        uint32_t window = model->caches[cache].window;
        for (uint32_t token = 0; model->caches[cache].kind == SELF && token < tokens; token++)
            if (sequence->stamps[cache][token] == DROPPED && !is_evicted(sequence, token) &&
                token + window > tokens)
                return true;
    }
    return tokens > sequence->sinks && is_evicted(sequence, tokens);
}

kv_status model_rewind(struct model *model, struct sequence *trial, uint32_t tokens)
{
    if (tokens > trial->tokens)
        return KV_INVALID;
    if (lacks_what_is_attended(model, trial, tokens))
        return KV_EXPIRED;
    while (trial->state_count && trial->states[trial->state_count - 1].tokens > tokens)
        trial->state_count--;
    if (!trial->state_count)
        trial->states[trial->state_count++] = model->initial;
    if (model->has_states && trial->states[trial->state_count - 1].tokens != tokens)
        return KV_EXPIRED;

    trial->evicted = tokens > trial->sinks ? trial->evicted : 0;
    trial->tokens = tokens;
    trial->node_count = 0;
    model_fit_pages(model, trial);
    return KV_OK;
}

static bool has_dropped_tokens(const struct model *model, const struct sequence *sequence)
{
    EACH_CACHE (cache, model)
        for (uint32_t token = 0; model->caches[cache].kind == SELF && token < sequence->tokens; token++)
            if (sequence->stamps[cache][token] == DROPPED)
                return true;
    return sequence->evicted;
}

kv_status model_set_window(struct model *model, struct sequence *trial, uint32_t size, uint32_t sinks)
{
    if (sinks && sinks >= size)
        return KV_INVALID;
    if (!has_dropped_tokens(model, trial))
        trial->sinks = sinks;
    if (size && sinks != trial->sinks)
        return KV_EXPIRED;
    trial->window = size;
    model_slide(model, trial, model->history);
    return KV_OK;
}

void model_commit(struct model *model, struct sequence *sequence, int32_t leaf)
{
    const struct node *path[MOST_NODES];
    uint32_t length = 0;
    for (int32_t node = leaf; node >= 0; node = sequence->nodes[node].parent)
        path[length++] = &sequence->nodes[node];
    while (length-- > 0) {
        EACH_CACHE (cache, model)
            if (model->caches[cache].kind == SELF)
                sequence->stamps[cache][sequence->tokens] = path[length]->stamps[cache];
        sequence->tokens++;
        model_add_state(model, sequence, &path[length]->state);
    }
    sequence->node_count = 0;
    model_slide(model, sequence, model->history);
}
