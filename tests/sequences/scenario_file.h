/* Reads tvm-scenarios.json, from the folder that KV_TEST_DATA names. */
#ifndef KV_TESTS_SEQUENCES_SCENARIO_FILE_H
#define KV_TESTS_SEQUENCES_SCENARIO_FILE_H

#include "c/support.h"

#include <jansson.h>

/* One variant of one of TVM's tests. */
struct scenario {
    size_t test;
    size_t variant;
    const json_t *config; /* with the variant's changes */
    const json_t *ops;
    bool has_receiver;
};

struct scenario_player {
    /* Picks one of a test's variants, by a number that is taken modulo their count. NULL takes them all. */
    size_t (*choose_variant)(size_t test);
    void (*play)(const struct scenario *scenario, void *context);
    void *context;
};

/* Plays the tests that have this config. Skips if there is no file, and fails if there is no such test. */
void play_scenarios(const char *config, struct scenario_player player);

/* A teardown, which says in which scenario the test has failed. */
int name_failed_scenario(void **state);

bool is_for_receiver(const json_t *op);

int32_t number_at(const json_t *object, const char *key);
int32_t number_in(const json_t *array, size_t index);
const char *text_of(const json_t *value);
bool says(const json_t *value, const char *text);
kv_dtype dtype_in(const json_t *object);

#endif
