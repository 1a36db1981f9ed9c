#include "scenario_file.h"

#include <stdio.h>

int32_t number_at(const json_t *object, const char *key)
{
    assert_true(json_is_integer(json_object_get(object, key)));
    return (int32_t)json_integer_value(json_object_get(object, key));
}

int32_t number_in(const json_t *array, size_t index)
{
    assert_true(json_is_integer(json_array_get(array, index)));
    return (int32_t)json_integer_value(json_array_get(array, index));
}

const char *text_of(const json_t *value)
{
    return json_is_string(value) ? json_string_value(value) : "";
}

bool says(const json_t *value, const char *text)
{
    return strcmp(text_of(value), text) == 0;
}

kv_dtype dtype_in(const json_t *object)
{
    return says(json_object_get(object, "dtype"), "float32") ? KV_F32 : KV_F16;
}

static json_t *load_scenarios(void)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/tvm-scenarios.json",
             getenv("KV_TEST_DATA") ? getenv("KV_TEST_DATA") : "");
    FILE *file = fopen(path, "r");
    if (!file) {
        skip_because("KV_TEST_DATA names no folder with TVM's scenarios");
        return NULL;
    }
    json_t *root = json_loadf(file, 0, NULL);
    fclose(file);
    return root;
}

static json_t *config_of(const json_t *root, const json_t *test, json_t *variant)
{
    const json_t *configs = json_object_get(root, "configs");
    json_t *config = json_deep_copy(json_object_get(configs, text_of(json_object_get(test, "config"))));
    assert_int_equal(json_object_update(config, variant), 0);
    return config;
}

static struct {
    const char *test;
    size_t variant;
} unfinished;

int name_failed_scenario(void **state)
{
    (void)state;
    if (unfinished.test)
        print_message("# variant %zu of %s\n", unfinished.variant, unfinished.test);
    unfinished.test = NULL;
    return 0;
}

bool is_for_receiver(const json_t *op)
{
    return says(json_object_get(op, "on"), "receiver");
}

/* Returns how many variants it has played. */
static unsigned play_test(const json_t *root, size_t number, struct scenario_player player)
{
    const json_t *test = json_array_get(json_object_get(root, "tests"), number);
    const json_t *variants = json_object_get(test, "variants");
    const json_t *ops = json_object_get(test, "ops");
    bool has_receiver = json_object_get(json_array_get(ops, 0), "on");
    size_t count = json_array_size(variants);
    unsigned played = 0;
    for (size_t variant = 0; variant < count; variant++) {
        if (player.choose_variant && variant != player.choose_variant(number) % count)
            continue;
        json_t *config = config_of(root, test, json_array_get(variants, variant));
        unfinished.test = text_of(json_object_get(test, "name"));
        unfinished.variant = variant;
        player.play(&(struct scenario){number, variant, config, ops, has_receiver}, player.context);
        unfinished.test = NULL;
        json_decref(config);
        played++;
    }
    return played;
}

void play_scenarios(const char *config, struct scenario_player player)
{
    json_t *root = load_scenarios();
    const json_t *tests = json_object_get(root, "tests");
    unsigned played = 0;
    for (size_t i = 0; i < json_array_size(tests); i++)
        if (says(json_object_get(json_array_get(tests, i), "config"), config))
            played += play_test(root, i, player);
    json_decref(root);
    assert_true(played > 0);
}
