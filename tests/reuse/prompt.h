/* Prompts for steppers. As in a real model, a token's values depend on all that comes before it, so no block
 * passes for one of another prefix. */
#ifndef KV_TESTS_REUSE_PROMPT_H
#define KV_TESTS_REUSE_PROMPT_H

#include "c/stepper.h"

#define PROMPT_MAX_TOKENS 96

struct prompt {
    uint32_t count;
    int32_t ids[PROMPT_MAX_TOKENS];
    bool is_salted;
    kv_extra_key image; /* at token 0, so that a model with an encoder can reuse it */
    uint32_t weights;   /* these change the values, and the pool is not told */
};

/* The first tokens of another, and then random ones. */
struct prompt branch_off(const struct prompt *other, uint32_t common, uint32_t count);

/* Of a sequence with its first tokens. */
struct story story_of(const struct prompt *prompt, uint32_t tokens);

/* As stepper_choose, with reuse, and with a grain that is short beside a prompt. */
void choose_reusing(struct stepper *stepper, const struct story_model *model, kv_dtype dtype,
                    uint32_t most_ranks);

/* Summed over the engines, but for the grain. */
kv_reuse_info reuse_of(const struct stepper *stepper);

/* Gives the sequence the longest prefix that all engines have, and returns its tokens. */
uint32_t claim_prompt(const struct stepper *stepper, const char *id, const struct prompt *prompt,
                      uint32_t most_tokens);

void tell_ids(const struct stepper *stepper, const char *id, const struct prompt *prompt, uint32_t first,
              uint32_t end);

/* In as few passes as there can be. */
void compute_prompt(const struct stepper *stepper, const char *id, const struct prompt *prompt,
                    uint32_t first, uint32_t end);

void assert_holds(const struct stepper *stepper, const char *id, const struct prompt *prompt,
                  uint32_t tokens);

#endif
