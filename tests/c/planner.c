/* The planner over random pairs of layouts, judged by the bytes in every rank's memory. */
#include "naive.h"

#include "base/json_reader.h"
#include "device/batch.h"
#include "device/digest.h"
#include "plan/part.h"
#include "plan/planner.h"
#include "pool/pool.h"

#include <stdio.h>

#define CASES 300
#define MOST_RANKS (tests_run_on_gpu() ? 8 : NAIVE_MAX_RANKS)

struct end {
    kv_pool *pool;
    struct kv_sequence *sequence;
    struct kv_view view;
};

typedef void mover(const struct kv_route *route, const struct end *from, const struct end *to,
                   struct kv_batch *batch);

static struct end end_of(kv_pool *pool)
{
    struct end end = {.pool = pool};
    assert_ok(kv_sequence_find_for_engine(pool, "s", &end.sequence));
    kv_sequence_view(pool, end.sequence, &end.view);
    kv_sequence_release(pool, end.sequence);
    return end;
}

static void move_directly(const struct kv_route *route, const struct end *from, const struct end *to,
                          struct kv_batch *batch)
{
    assert_ok(kv_plan_direct(route, &from->view, &to->view, &batch->sink));
    assert_ok(kv_batch_flush(batch));
}

static void move_in_segments(const struct kv_route *route, const struct end *from, const struct end *to,
                             struct kv_batch *batch)
{
    uint64_t capacity = PICK(5000, 40000, KV_SMALLEST_SEGMENT_BUFFER);
    char *on_host = zeroed(capacity);
    char *in_place = zeroed(capacity);
    char *buffer = batch->scratch ? (char *)batch->scratch : on_host;
    struct kv_cutter cutter;
    kv_cutter_init(&cutter, route, PICK(route->from.dtype, route->to.dtype), capacity);
    cutter.at_source_pages = random_below(2);
    for (struct kv_segment segment; kv_cutter_next(&cutter, capacity, &segment);) {
        assert_ok(kv_plan_gather(&from->view, &segment, buffer, &batch->sink));
        assert_ok(kv_batch_flush(batch));
        uintptr_t found = kv_plan_find_in_place(&from->view, &segment);
        if (found && batch->scratch)
            read_memory(from->pool, on_host, buffer, segment.bytes);
        if (found) {
            read_memory(from->pool, in_place, (const void *)found, segment.bytes);
            assert_memory_equal(in_place, on_host, segment.bytes);
        }
        assert_ok(kv_plan_scatter(&segment, buffer, &to->view, &batch->sink));
        assert_ok(kv_batch_flush(batch));
    }
    free(on_host);
    free(in_place);
}

static uint64_t move_all(const struct naive_pool *source, const struct naive_pool *target, mover *move)
{
    uint64_t bytes = 0;
    for (uint32_t receiver = 0; receiver < target->rank_count; receiver++) {
        assert_ok(kv_seq_create(target->ranks[receiver], "s", target->model->tokens, NULL));
        struct end to = end_of(target->ranks[receiver]);
        struct kv_batch batch;
        assert_ok(kv_batch_open(&batch, &to.pool->device, random_below(4), KV_NO_DEADLINE));
        for (uint32_t sender = 0; sender < source->rank_count; sender++) {
            struct end from = end_of(source->ranks[sender]);
            struct kv_route route = kv_sequence_route(to.pool, to.sequence);
            route.from = from.view.share;
            bytes += kv_route_bytes(&route);
            move(&route, &from, &to, &batch);
        }
        assert_ok(kv_batch_close(&batch, KV_OK));
    }
    return bytes;
}

static uint64_t digest_sum(const struct naive_pool *pool)
{
    uint64_t sum = 0;
    for (uint32_t rank = 0; rank < pool->rank_count; rank++) {
        struct end end = end_of(pool->ranks[rank]);
        struct kv_route route = kv_sequence_route(end.pool, end.sequence);
        struct kv_sums sums;
        assert_ok(kv_sum_route(&end.pool->device, &route, &end.view, KV_NO_DEADLINE, &sums));
        sum += sums.unique;
    }
    return sum;
}

static void check_random_pairs(mover *move, unsigned first_case)
{
    for (unsigned number = first_case; number < first_case + cases_for_device(CASES); number++) {
        seed_case(number);
        struct naive_model model = naive_random_model();
        struct naive_pool source = naive_random_split(&model, model.dtype, MOST_RANKS);
        struct naive_pool target =
            naive_random_split(&model, PICK(model.dtype, 1 + random_below(KV_INT8)), MOST_RANKS);
        source.device = target.device =
            tests_run_on_gpu() ? "cuda:0" : NULL; /* so that each reaches all others */
        naive_create(&source, 1);
        naive_create(&target, 1);
        naive_write(&source, "s");

        /* As many bytes as the receivers hold, and all of them right: so each arrived once. */
        uint64_t moved = move_all(&source, &target, move);
        assert_int_equal(moved, naive_check(&target, "s", true));
        if (source.dtype == target.dtype)
            assert_int_equal(digest_sum(&source), digest_sum(&target));
        naive_destroy(&source);
        naive_destroy(&target);
    }
}

static void boxes_bring_every_byte_once(void **state)
{
    (void)state;
    check_random_pairs(move_directly, 0);
}

static void segments_bring_every_byte_once(void **state)
{
    (void)state;
    check_random_pairs(move_in_segments, CASES);
}

struct counter {
    struct kv_sink sink;
    uint64_t boxes;
    uint64_t bytes;
};

static kv_status count_box(struct kv_sink *sink, const struct kv_box *box)
{
    struct counter *counter = (struct counter *)sink;
    counter->boxes++;
    counter->bytes += kv_box_bytes(box);
    return KV_OK;
}

static void boxes_follow_pages_even_when_tokens_are_dealt_singly(void **state)
{
    (void)state;
    enum { TOKENS = 1 << 20, BLOCK = 1024, PAGES = TOKENS / BLOCK };
    static const uint32_t pages[PAGES];
    static const struct kv_planes planes;
    kv_layout *model = layout_of("{'layers': [{'kind': 'mla', 'head_dim': 8}]}");
    struct kv_extent extent = {.tokens = TOKENS};
    struct kv_view source = {{{0, 1}, 1, 0, 0, {2, 1, 1}, BLOCK, KV_BF16, 0}, &planes, {{.pages = pages}}};
    struct kv_view target = source;
    target.share.deal = (struct kv_deal){3, 0, 1};

    struct kv_route route = {model, &extent, source.share, target.share, KV_WHOLE_SCOPE};
    struct counter counter = {{.take = count_box}, 0, 0};
    assert_ok(kv_plan_direct(&route, &source, &target, &counter.sink));
    assert_int_equal(counter.bytes, (TOKENS + 2) / 6 * 16);
    assert_in_range(counter.boxes, PAGES / 2, PAGES);
    kv_layout_free(model);
}

static kv_descriptor *plan_between(kv_layout *source, kv_layout *destination)
{
    kv_descriptor *plan = NULL;
    assert_ok(kv_plan_describe(source, destination, 4096, &plan));
    kv_layout_free(source);
    kv_layout_free(destination);
    return plan;
}

static int64_t route_field(const kv_descriptor *plan, size_t index, const char *field)
{
    char path[64];
    snprintf(path, sizeof path, "plan.routes.%zu.%s", index, field);
    return integer_at(plan, path);
}

static size_t route_count(const kv_descriptor *plan)
{
    size_t count = 0;
    assert_ok(kv_descriptor_get_length(plan, "plan.routes", &count));
    return count;
}

static void reads_are_spread_evenly_over_replicas(void **state)
{
    (void)state;
    const char *layers = "'layers': [{'count': 24, 'kv_heads': 2, 'head_dim': 64}]";
    for (uint32_t receivers = 1; receivers <= 16; receivers *= 2) {
        kv_descriptor *plan = plan_between(layout_of("{%s, 'parallel': {'tp': 8}}", layers),
                                           layout_of("{%s, 'parallel': {'tp': %u}}", layers, receivers));
        int64_t sent[8] = {0};
        for (size_t i = 0; i < route_count(plan); i++)
            sent[route_field(plan, i, "from")] += route_field(plan, i, "bytes");
        for (size_t rank = 0; rank < COUNT(sent); rank++)
            assert_int_equal(sent[rank] * 8, integer_at(plan, "plan.bytes"));
        kv_descriptor_free(plan);
    }
}

/* TensorRT-LLM's tests give each rank its own heads, so eight heads cover all their splits. */
static kv_layout *layout_of_vector(const json_t *parallel)
{
    json_int_t layers = 0;
    const json_t *stages = json_object_get(parallel, "layers_per_pp");
    for (size_t i = 0; i < json_array_size(stages); i++)
        layers += json_integer_value(json_array_get(stages, i));
    char *text = json_dumps(parallel, 0);
    kv_layout *layout = layout_of(
        "{'layers': [{'count': %lld, 'kv_heads': 8, 'head_dim': 64}], 'parallel': %s}", layers, text);
    free(text);
    return layout;
}

static void check_vector(const json_t *vector)
{
    kv_descriptor *plan = plan_between(layout_of_vector(json_object_get(vector, "context")),
                                       layout_of_vector(json_object_get(vector, "generation")));
    bool sends = strcmp(json_string_value(json_object_get(vector, "self")), "context") == 0;
    uint64_t found = 0;
    for (size_t i = 0; i < route_count(plan); i++)
        if (route_field(plan, i, sends ? "from" : "to") ==
            json_integer_value(json_object_get(vector, "self_rank")))
            found |= 1ULL << route_field(plan, i, sends ? "to" : "from");

    uint64_t listed = 0;
    const json_t *peers = json_object_get(json_object_get(vector, "expect"), "peers");
    for (size_t i = 0; i < json_array_size(peers); i++)
        listed |= 1ULL << json_integer_value(json_array_get(peers, i));
    assert_int_equal(found, listed);
    kv_descriptor_free(plan);
}

static void peers_are_those_of_tensorrt_llm(void **state)
{
    (void)state;
    char path[4096];
    json_t *vectors = NULL;
    snprintf(path, sizeof path, "%s/tensorrt-llm-vectors.json",
             getenv("KV_TEST_DATA") ? getenv("KV_TEST_DATA") : "");
    if (kv_json_load(path, &vectors) == KV_NOT_FOUND) {
        print_message("# skipped: KV_TEST_DATA names no folder with TensorRT-LLM's test values\n");
        skip();
    }
    const json_t *cases = json_object_get(vectors, "peer_ranks");
    assert_int_equal(json_array_size(cases), 97);
    for (size_t i = 0; i < json_array_size(cases); i++)
        check_vector(json_array_get(cases, i));
    json_decref(vectors);
}

/* With fixed scales, a part's rows would be converted as if they had 8 bits. */
static void a_parts_slab_keeps_nothing_of_its_memory(void **state)
{
    (void)state;
    kv_layout *model;
    struct kv_slab slab;
    assert_ok(
        kv_layout_create(&(kv_layout_options){sizeof(kv_layout_options), .model = "gemma-3-1b"}, &model));
    memset(&slab, 1, sizeof slab);
    kv_part_slab(&(struct kv_part){.dtype = KV_BF16, .tokens = {0, 1}}, model, NULL, &slab);
    assert_false(slab.planes.has_fixed_scales);
    kv_layout_free(model);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(boxes_bring_every_byte_once),
        cmocka_unit_test(segments_bring_every_byte_once),
        cmocka_unit_test(boxes_follow_pages_even_when_tokens_are_dealt_singly),
        cmocka_unit_test(reads_are_spread_evenly_over_replicas),
        cmocka_unit_test(a_parts_slab_keeps_nothing_of_its_memory),
        cmocka_unit_test(peers_are_those_of_tensorrt_llm),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
