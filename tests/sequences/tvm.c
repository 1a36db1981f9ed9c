/* TVM's tests of its paged cache and its RNN state, for stored values and query positions. */
#include "base/text.h"
#include "scenario.h"

#include <stdio.h>

struct id id_of(uint32_t number)
{
    struct id id;
    assert_in_range(number, 0, MOST_SEQUENCES - 1);
    snprintf(id.text, sizeof id.text, "%u", number);
    return id;
}

void batch_read(struct batch *batch, const json_t *op)
{
    const json_t *numbers = json_object_get(op, "seqs");
    const json_t *lengths = json_object_get(op, "lens");
    *batch =
        (struct batch){.plan = {sizeof batch->plan, json_array_size(numbers), batch->ids, batch->lengths}};
    assert_in_range(batch->plan.entries, 1, MOST_SEQUENCES);
    for (size_t i = 0; i < batch->plan.entries; i++) {
        batch->numbers[i] = (uint32_t)number_in(numbers, i);
        batch->names[i] = id_of(batch->numbers[i]);
        batch->ids[i] = batch->names[i].text;
        batch->lengths[i] = lengths ? (uint32_t)number_in(lengths, i) : 0;
    }
}

static struct sequence *sequence_at(struct side *side, const json_t *op, const char *key, struct id *id)
{
    *id = id_of((uint32_t)number_at(op, key));
    return &side->sequences[number_at(op, key)];
}

static void op_clear(struct side *side, const json_t *op)
{
    (void)op;
    assert_ok(kv_pool_clear(side->pool, NULL));
}

static void await_stream(const struct side *side)
{
    read_memory(side->pool, &(char){0}, memory_of(side->pool).base, 1);
}

static void op_expect_empty(struct side *side, const json_t *op)
{
    (void)op;
    kv_pool_info info = {.size = sizeof info};
    await_stream(side);
    assert_ok(kv_pool_get_info(side->pool, &info));
    assert_true(info.is_empty);
}

static void op_add(struct side *side, const json_t *op)
{
    struct id id;
    *sequence_at(side, op, "seq", &id) = (struct sequence){0};
    assert_ok(kv_seq_create(side->pool, id.text, 0, NULL));
}

static void op_remove(struct side *side, const json_t *op)
{
    assert_ok(kv_seq_remove(side->pool, id_of((uint32_t)number_at(op, "seq")).text, NULL));
}

/* TVM's forks do not inherit the window. */
static void op_fork(struct side *side, const json_t *op)
{
    struct id ids[2];
    const struct sequence *parent = sequence_at(side, op, "parent", &ids[0]);
    struct sequence *child = sequence_at(side, op, "child", &ids[1]);
    int32_t position = number_at(op, "pos");
    *child = (struct sequence){.length = position < 0 ? parent->length : (uint32_t)position};
    memcpy(child->stamps, parent->stamps, sizeof child->stamps);
    assert_ok(
        kv_seq_fork(side->pool, ids[0].text, ids[1].text, position < 0 ? KV_ALL_TOKENS : child->length, 0));
    assert_ok(kv_seq_set_window(side->pool, ids[1].text, 0, 0, NULL));
}

static void op_popn(struct side *side, const json_t *op)
{
    struct id id;
    struct sequence *sequence = sequence_at(side, op, "seq", &id);
    uint32_t count = (uint32_t)number_at(op, "n");
    kv_status status = kv_seq_pop(side->pool, id.text, count, NULL);
    assert_int_equal(status != KV_OK, json_is_true(json_object_get(op, "expect_error")));
    sequence->length -= status ? 0 : count;
}

static void op_window(struct side *side, const json_t *op)
{
    struct id id;
    struct sequence *sequence = sequence_at(side, op, "seq", &id);
    sequence->window = (uint32_t)number_at(op, "size");
    sequence->sinks = (uint32_t)number_at(op, "sink");
    assert_ok(kv_seq_set_window(side->pool, id.text, sequence->window, sequence->sinks, NULL));
    sequence_slide(sequence);
}

static void op_mark_send(struct side *side, const json_t *op)
{
    struct id id;
    struct sequence *sequence = sequence_at(side, op, "seq", &id);
    assert_int_equal(number_at(op, "begin"), sequence->length);
    sequence->is_sent = true;
}

static void run_op(struct side *side, const json_t *op)
{
    static const struct {
        const char *name;
        void (*run)(struct side *, const json_t *);
    } known[] = {{"add", op_add},
                 {"clear", op_clear},
                 {"commit", op_commit},
                 {"expect_empty", op_expect_empty},
                 {"fork", op_fork},
                 {"forward", op_forward},
                 {"mark_send", op_mark_send},
                 {"popn", op_popn},
                 {"prepare_recv", op_prepare_recv},
                 {"remove", op_remove},
                 {"rnn_forward", op_rnn_forward},
                 {"rnn_verify", op_rnn_verify},
                 {"verify", op_verify},
                 {"window", op_window}};
    for (size_t i = 0; i < COUNT(known); i++)
        if (says(json_object_get(op, "op"), known[i].name)) {
            known[i].run(side, op);
            return;
        }
    fail_msg("the operation '%s' is unknown", text_of(json_object_get(op, "op")));
}

static kv_layout *recurrent_layout(struct side *side, const json_t *states)
{
    char text[512] = "";
    for (uint32_t i = 0; i < json_array_size(states) && i < MOST_CACHES; i++) {
        const json_t *shape = json_object_get(json_array_get(states, i), "shape");
        struct cache *cache = &side->caches[side->cache_count++];
        *cache = (struct cache){KV_STATE(0, i),
                                STATE,
                                {(uint32_t)number_in(shape, 1)},
                                .rows = (uint32_t)number_in(shape, 0),
                                dtype_in(json_array_get(states, i)),
                                1};
        kv_append(text, sizeof text, "%s{'name': 's%u', 'dtype': '%s', 'rows': %u, 'dim': %u}", i ? ", " : "",
                  i, kv_dtype_name(cache->dtype), cache->rows, cache->dims[KV_KEY]);
    }
    return layout_of("{'layers': [{'kind': 'recurrent', 'states': [%s]}]}", text);
}

/* TVM counts positions over the retained tokens, as libkv does for raw keys. */
static kv_layout *paged_layout(struct side *side, const json_t *config)
{
    const json_t *kinds = json_object_get(config, "attn_kinds");
    char text[512] = "";
    uint32_t most_layers = getenv("FAKE_GPU") ? 1 : MOST_CACHES; /* the stand-in is slow */
    side->block = (uint32_t)number_at(config, "page_size");
    for (uint32_t i = 0; i < json_array_size(kinds) && i < most_layers; i++) {
        bool is_mla = says(json_array_get(kinds, i), "mla");
        uint32_t dim =
            (uint32_t)(is_mla ? number_at(config, "kv_lora_rank") + number_at(config, "qk_rope_head_dim")
                              : number_at(config, "head_dim"));
        struct cache *cache = &side->caches[side->cache_count++];
        *cache = (struct cache){i,
                                SELF,
                                {dim, is_mla ? 0 : dim},
                                .dtype = dtype_in(config),
                                (uint32_t)number_at(config, "kv_heads")};
        if (says(json_array_get(kinds, i), "mha_sliding"))
            cache->window = (uint32_t)number_at(config, "layer_window");
        kv_append(text, sizeof text, "%s{'kind': '%s', 'kv_heads': %u, 'head_dim': %u, 'window': %u}",
                  i ? ", " : "", is_mla ? "mla" : "attention", cache->heads, dim, cache->window);
    }
    return layout_of("{'dtype': '%s', 'order': 'tvm', 'keys': 'raw', 'tokens_per_block': %u, 'layers': [%s]}",
                     kv_dtype_name(dtype_in(config)), side->block, text);
}

static struct side *side_create(const json_t *config)
{
    struct side *side = zeroed(sizeof *side);
    const json_t *states = json_object_get(config, "states");
    kv_layout *layout = states ? recurrent_layout(side, states) : paged_layout(side, config);
    kv_capacity capacity = {sizeof capacity,
                            .tokens = states ? 0 : (uint64_t)number_at(config, "token_capacity"),
                            .sequences = (uint64_t)number_at(config, "max_seqs"),
                            .history = states ? (uint64_t)number_at(config, "max_history") - 1 : 0};
    kv_pool_options options = {sizeof options, &capacity, .device = test_device()};
    kv_step_options sizes = {sizeof sizes, .requests = capacity.sequences, .tokens = MOST_TOKENS};
    assert_ok(kv_pool_create(layout, &options, &side->pool));
    assert_ok(kv_step_create(side->pool, &sizes, &side->step));
    kv_layout_free(layout);
    set_initial_states(side, states);
    return side;
}

static void side_destroy(struct side *side)
{
    if (!side)
        return;
    await_stream(side);
    kv_step_destroy(side->step);
    kv_pool_destroy(side->pool);
    free(side);
}

static void play(const struct scenario *scenario, void *context)
{
    (void)context;
    seed_case((unsigned)scenario->test);
    struct side *side = side_create(scenario->config);
    side->receiver = scenario->has_receiver ? side_create(scenario->config) : NULL;
    for (size_t i = 0; i < json_array_size(scenario->ops); i++) {
        const json_t *op = json_array_get(scenario->ops, i);
        run_op(side->receiver && is_for_receiver(op) ? side->receiver : side, op);
    }
    side_destroy(side->receiver);
    side_destroy(side);
}

/* The variants differ in RoPE, which stores nothing else, and in sizes and dtypes, which the tests take in
 * turn. */
static size_t in_turn(size_t test)
{
    return test;
}

static void run_tests_of(void **state)
{
    play_scenarios(*state, (struct scenario_player){in_turn, play, NULL});
}

#define WITH_CONFIG(name) \
    { \
        "tests_of_" #name, run_tests_of, NULL, name_failed_scenario, (char[]) \
        { \
#name \
        } \
    }

int main(void)
{
    const struct CMUnitTest tests[] = {WITH_CONFIG(mha_cpu), WITH_CONFIG(mha_gpu), WITH_CONFIG(mla),
                                       WITH_CONFIG(rnn)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
