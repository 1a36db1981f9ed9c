/* Random things for a stepper to do, each of which keeps the story true. */
#ifndef KV_TESTS_IMPROVISE_H
#define KV_TESTS_IMPROVISE_H

#include "stepper.h"

/* With a random window and encoder. */
struct story random_empty_story(const struct story_model *model);

void play_pass(const struct stepper *stepper, const char *id, struct story *told, uint32_t tokens);

/* These act on "s". The second steps, drafts, pops and forks. */
void speculate(const struct stepper *stepper, struct story *told, bool accepts);
void go_on(const struct stepper *stepper, struct story *told, uint32_t rounds);

#endif
