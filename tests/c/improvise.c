#include "improvise.h"

void play_pass(const struct stepper *stepper, const char *id, struct story *told, uint32_t tokens)
{
    story_lengthen(told, tokens);
    stepper_pass(stepper, id, told, tokens);
}

/* Takes a step and goes back on it, by a pop or by a fork, if the pool has kept enough for that. */
static void take_a_detour(const struct stepper *stepper, struct story *told)
{
    uint32_t tokens = 1 + random_below(stepper->history + 1);
    uint32_t before = told->tokens;
    play_pass(stepper, "s", told, tokens);
    if ((model_has(stepper->model, STATE_CACHE) && !stepper->history) ||
        (told->evicted && before < told->sinks + told->evicted))
        return;
    told->tokens = before;
    if (random_below(2)) {
        stepper_pop(stepper, "s", tokens);
        return;
    }
    stepper_fork(stepper, "s", "child", before);
    stepper_remove(stepper, "s");
    stepper_fork(stepper, "child", "s", KV_ALL_TOKENS);
    stepper_publish(stepper, "s");
    stepper_remove(stepper, "child");
}

void speculate(const struct stepper *stepper, struct story *told, bool accepts)
{
    struct story drafted = *told;
    uint32_t tokens = 1 + random_below(3);
    story_lengthen(&drafted, tokens);
    stepper_draft(stepper, "s", &drafted, tokens);
    if (accepts) {
        stepper_accept(stepper, "s", tokens);
        *told = drafted;
    }
}

void go_on(const struct stepper *stepper, struct story *told, uint32_t rounds)
{
    while (rounds-- > 0) {
        uint32_t deed = random_below(4);
        if (deed == 0)
            take_a_detour(stepper, told);
        else if (deed == 1)
            speculate(stepper, told, true);
        else
            play_pass(stepper, "s", told, PICK(1, 2, 1 + random_below(24)));
    }
}

struct story random_empty_story(const struct story_model *model)
{
    struct story story = {.encoder_word = (uint32_t)random_bits()};
    story.encoder_tokens = model_has(model, CROSS_CACHE) ? PICK(0, 1, 1 + random_below(50), 33) : 0;
    uint32_t sinks = PICK(0, 1, 4, 9);
    if (random_below(2))
        story_set_window(&story, sinks + PICK(1, 6, 20), sinks);
    return story;
}
