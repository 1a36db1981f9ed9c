#include "prompt.h"

#include "base/numbers.h"

struct prompt branch_off(const struct prompt *other, uint32_t common, uint32_t count)
{
    struct prompt prompt = *other;
    assert_true(count <= PROMPT_MAX_TOKENS);
    for (uint32_t token = common; token < count; token++)
        prompt.ids[token] = (int32_t)random_bits();
    prompt.count = count;
    return prompt;
}

struct story story_of(const struct prompt *prompt, uint32_t tokens)
{
    struct story story = {.tokens = tokens, .encoder_word = prompt->image.digest[0] + 1U};
    uint64_t chain = scramble(prompt->weights) + 2ULL * story.encoder_word + prompt->is_salted;
    for (uint32_t token = 0; token < tokens; token++) {
        chain = scramble(scramble(chain) + (uint32_t)prompt->ids[token]);
        story.words[token] = (uint32_t)chain | 1;
    }
    return story;
}

void choose_reusing(struct stepper *stepper, const struct story_model *model, kv_dtype dtype,
                    uint32_t most_ranks)
{
    struct naive_pool *split = &stepper->served.pool;
    stepper_choose(stepper, model, dtype, most_ranks);
    stepper->reuses = true;
    split->block = PICK(1, 3, 4, 8);
    split->interleave = PICK(split->block, 2 * split->block, 1, 2);
}

kv_reuse_info reuse_of(const struct stepper *stepper)
{
    kv_reuse_info sum = {0};
    pages_used_in(&stepper->served); /* lets the streams finish with removed pages */
    EACH_ENGINE (engine, stepper) {
        kv_reuse_info info = {.size = sizeof info};
        assert_ok(kv_pool_get_reuse_info(engine->pool, &info));
        sum.grain = info.grain;
        sum.cached_pages += info.cached_pages;
        sum.evicted_pages += info.evicted_pages;
    }
    return sum;
}

static kv_token_ids ids_of(const struct prompt *prompt, uint32_t first, uint32_t end)
{
    return (kv_token_ids){sizeof(kv_token_ids), prompt->ids + first, end - first, &prompt->image,
                          first == 0 && end > 0};
}

uint32_t claim_prompt(const struct stepper *stepper, const char *id, const struct prompt *prompt,
                      uint32_t most_tokens)
{
    kv_token_ids ids = ids_of(prompt, 0, prompt->count);
    kv_seq_options options = {sizeof options, prompt->is_salted ? "salt" : NULL, .token_ids = &ids};
    kv_prefix found = {sizeof found, .tokens = most_tokens};
    for (uint64_t tried = UINT64_MAX; tried != found.tokens;) {
        tried = found.tokens;
        EACH_ENGINE (engine, stepper)
            assert_ok(kv_prefix_match(engine->pool, &options, found.tokens, &found));
    }
    uint64_t agreed = found.tokens;
    EACH_ENGINE (engine, stepper) {
        assert_ok(kv_prefix_claim(engine->pool, id, &options, agreed, &found, NULL));
        assert_int_equal(found.tokens, agreed);
    }
    return (uint32_t)agreed;
}

void tell_ids(const struct stepper *stepper, const char *id, const struct prompt *prompt, uint32_t first,
              uint32_t end)
{
    kv_token_ids ids = ids_of(prompt, first, end);
    EACH_ENGINE (engine, stepper)
        assert_ok(kv_seq_add_token_ids(engine->pool, id, first, &ids));
}

void compute_prompt(const struct stepper *stepper, const char *id, const struct prompt *prompt,
                    uint32_t first, uint32_t end)
{
    for (; first < end; first += STEPPER_MAX_PASS) {
        struct story story = story_of(prompt, (uint32_t)kv_min(end, first + STEPPER_MAX_PASS));
        stepper_pass(stepper, id, &story, story.tokens - first);
    }
}

void assert_holds(const struct stepper *stepper, const char *id, const struct prompt *prompt, uint32_t tokens)
{
    struct story story = story_of(prompt, tokens);
    assert_ok(stepper_compare(stepper, id, &story));
}
