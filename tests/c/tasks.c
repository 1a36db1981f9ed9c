/* A client's adapters in a pool whose ranks' engines use their caches too. */
#include "base/error.h"
#include "base/files.h"
#include "served.h"
#include "store/safetensors.h"

#include <pthread.h>
#include <unistd.h>

#define LAYERS 2
#define RANKS 4
#define EXPERTS 3
#define HIDDEN 256
#define FUSED (HIDDEN + 2 * 16)
#define MOST_RANK 256
#define MOST_VALUES (EXPERTS * FUSED * MOST_RANK)

static const kv_module_shape shapes[] = {
    {sizeof *shapes, KV_ATTN_QKV, .in = HIDDEN, .out = FUSED, .split = KV_SPLIT_OUT,
     .parts = {{HIDDEN, 16}, {16, 1}, {16, 1}}},
    {sizeof *shapes, KV_MOE_4H_TO_H, .in = FUSED, .out = HIDDEN, .experts = EXPERTS, .split = KV_SPLIT_IN},
};

static float values[MOST_VALUES + 16];

struct rank {
    pthread_t thread;
    kv_pool *pool;
    kv_lora_cache *cache;
    kv_server *server;
    struct kv_failure failure;
};

struct rig {
    kv_layout *layout;
    kv_lora_model *model;
    struct rank ranks[RANKS];
    kv_client *client;
};

static kv_lora_model *model_of(const kv_layout *layout, uint64_t max_rank)
{
    kv_lora_model *model;
    kv_lora_model_options options = {sizeof options,  .shapes = shapes,     .shape_count = COUNT(shapes),
                                     .dtype = KV_F32, .max_rank = max_rank, .optimal_rank = 1};
    assert_ok(kv_lora_model_create(layout, &options, &model));
    return model;
}

static void *join(void *argument)
{
    struct rank *rank = argument;
    kv_server_options options = {sizeof options, "tasks", .lora = rank->cache, .timeout = 10};
    kv_failure_keep(&rank->failure, kv_server_start(rank->pool, &options, &rank->server));
    return NULL;
}

static void create_cache(struct rank *rank, const kv_lora_model *model, uint32_t index, uint64_t pages)
{
    kv_lora_geometry geometry = {.size = sizeof geometry};
    assert_ok(kv_lora_model_get_geometry(model, index, &geometry));
    kv_lora_options options = {sizeof options, .host.bytes = pages * geometry.page_bytes};
    assert_ok(kv_lora_cache_create(rank->pool, model, &options, &rank->cache));
}

static void create_ranks(struct rig *rig, uint64_t max_rank, uint64_t pages)
{
    *rig = (struct rig){.layout = layout_of("{'layers': [{'count': %d, 'kv_heads': 1, 'head_dim': 16}], "
                                            "'parallel': {'tp': 2, 'pp': 2}}",
                                            LAYERS)};
    rig->model = model_of(rig->layout, max_rank);
    for (uint32_t index = 0; index < RANKS; index++) {
        kv_capacity capacity = {sizeof capacity, .tokens = 32, .staging_bytes = 4 << 20};
        kv_pool_options options = {sizeof options, &capacity, "cpu", index, .threads = 1};
        assert_ok(kv_pool_create(rig->layout, &options, &rig->ranks[index].pool));
        create_cache(&rig->ranks[index], rig->model, index, pages);
    }
}

static kv_status start_ranks(struct rig *rig)
{
    for (struct rank *rank = rig->ranks; rank < rig->ranks + RANKS; rank++)
        assert_int_equal(pthread_create(&rank->thread, NULL, join, rank), 0);
    for (struct rank *rank = rig->ranks; rank < rig->ranks + RANKS; rank++)
        pthread_join(rank->thread, NULL);
    KV_TRY(kv_failure_raise(&rig->ranks[0].failure));
    return kv_client_open("tasks", NULL, &rig->client);
}

static void close_rig(struct rig *rig)
{
    kv_client_close(rig->client);
    for (struct rank *rank = rig->ranks; rank < rig->ranks + RANKS; rank++) {
        kv_server_free(rank->server);
        kv_lora_cache_destroy(rank->cache);
        kv_pool_destroy(rank->pool);
    }
    kv_lora_model_free(rig->model);
    kv_layout_free(rig->layout);
}

/* Both modules, of the lower rank in layer 0 and of the higher in layer 1. The values begin at `seed`. */
static kv_adapter *adapter_of(const kv_lora_model *model, uint32_t low, uint32_t high, unsigned seed)
{
    kv_adapter_module modules[2 * LAYERS];
    for (uint32_t i = 0; i < COUNT(modules); i++)
        modules[i] = (kv_adapter_module){sizeof *modules,  i / 2, shapes[i % 2].module, i < 2 ? low : high,
                                         KV_F32,           1,     values + seed,        values + seed + 1,
                                         values + seed + 2};
    kv_adapter *adapter;
    assert_ok(kv_adapter_create(model, modules, COUNT(modules), NULL, &adapter));
    return adapter;
}

/* Frees the adapter. Checks the outcome of a load that succeeds. */
static kv_status load(const struct rig *rig, const char *task, kv_adapter *adapter, uint64_t flags,
                      const char *outcome)
{
    kv_descriptor *result = NULL;
    kv_lora_source source = {sizeof source, flags, .adapter = adapter};
    kv_status status = kv_client_lora_load(rig->client, task, &source, &result);
    if (!status)
        assert_string_equal(string_at(result, "task.outcome"), outcome);
    kv_descriptor_free(result);
    kv_adapter_free(adapter);
    return status;
}

static void load_small(const struct rig *rig, const char *task)
{
    assert_ok(load(rig, task, adapter_of(rig->model, 1, 1, 0), 0, "loaded"));
}

static unsigned ranks_with(const struct rig *rig, const char *task)
{
    unsigned count = 0;
    for (const struct rank *rank = rig->ranks; rank < rig->ranks + RANKS; rank++) {
        kv_task_info info = {.size = sizeof info};
        assert_ok(kv_lora_get_task(rank->cache, task, &info));
        count += (info.state & KV_TASK_CACHED) != 0;
    }
    return count;
}

static void check_tensor(const char *name, const char *shape, const float *expected)
{
    int fd;
    struct kv_safetensors file = {0};
    struct kv_tensor tensor;
    assert_ok(kv_open_input("s.safetensors", &fd));
    assert_ok(kv_safetensors_read(fd, (uint64_t)lseek(fd, 0, SEEK_END), &file));
    assert_ok(kv_safetensors_find(&file, name, &tensor));
    assert_string_equal(kv_tensor_shape_text(&tensor).text, shape);
    char *found = zeroed(tensor.bytes);
    assert_ok(kv_read_at(fd, found, tensor.bytes, tensor.offset));
    assert_int_equal(memcmp(found, expected, tensor.bytes), 0);
    free(found);
    json_decref(file.header);
    close(fd);
}

static void fused_modules_experts_and_magnitudes_come_back_from_many_pieces(void **state)
{
    (void)state;
    struct rig rig;
    create_ranks(&rig, MOST_RANK, 2);
    assert_ok(start_ranks(&rig));
    assert_ok(load(&rig, "t", adapter_of(rig.model, 3, MOST_RANK - 1, 5), 0, "loaded"));
    assert_ok(kv_client_lora_export(rig.client, "t", "s.safetensors", NULL));
    assert_ok(kv_client_lora_evict(rig.client, "t", NULL));
    assert_ok(kv_client_lora_load(rig.client, "t",
                                  &(kv_lora_source){sizeof(kv_lora_source), .path = "s.safetensors"}, NULL));
    assert_ok(kv_client_lora_export(rig.client, "t", "s.safetensors", NULL));
    check_tensor("layers.0.attn_qkv.A", "[3, 256]", values + 5);
    check_tensor("layers.1.attn_qkv.B", "[288, 255]", values + 6);
    check_tensor("layers.1.attn_qkv.magnitude", "[288]", values + 7);
    check_tensor("layers.1.moe_4h_to_h.A", "[3, 255, 288]", values + 5);
    check_tensor("layers.1.moe_4h_to_h.B", "[3, 256, 255]", values + 6);
    check_tensor("layers.0.moe_4h_to_h.magnitude", "[3, 256]", values + 7);

    kv_lora_model *other = model_of(rig.layout, 8);
    assert_fails(load(&rig, "u", adapter_of(other, 1, 1, 0), 0, ""), KV_MISMATCH, "another model");
    kv_lora_model_free(other);
    close_rig(&rig);
}

static void what_one_rank_evicts_all_do_unless_an_engine_keeps_it(void **state)
{
    (void)state;
    struct rig rig;
    create_ranks(&rig, 8, 4);
    assert_ok(start_ranks(&rig));
    load_small(&rig, "used");
    load_small(&rig, "pinned");
    load_small(&rig, "idle");

    /* Only the second stage needs two pages, and only the first knows of the request and the pin. */
    assert_ok(kv_lora_add_request(rig.ranks[1].cache, 7, "used", NULL));
    assert_ok(kv_lora_pin(rig.ranks[0].cache, "pinned", true));
    assert_ok(load(&rig, "big", adapter_of(rig.model, 1, 7, 0), KV_LORA_PIN, "loaded"));
    assert_int_equal(ranks_with(&rig, "idle"), 0);
    assert_fails(load(&rig, "more", adapter_of(rig.model, 1, 1, 0), 0, ""), KV_FULL, "rank 2");
    assert_fails(kv_client_lora_evict(rig.client, "used", NULL), KV_BUSY, "used");
    assert_fails(load(&rig, "used", adapter_of(rig.model, 1, 1, 1), KV_LORA_REPLACE, ""), KV_BUSY, "used");
    assert_int_equal(ranks_with(&rig, "more"), 0);
    assert_int_equal(ranks_with(&rig, "used") + ranks_with(&rig, "pinned") + ranks_with(&rig, "big"),
                     3 * RANKS);
    close_rig(&rig);
}

static int64_t listed(const struct rig *rig, const char *path)
{
    kv_descriptor *listing;
    int64_t number = -1;
    assert_ok(kv_client_lora_describe(rig->client, &listing));
    kv_descriptor_get_integer(listing, path, &number);
    kv_descriptor_free(listing);
    return number;
}

static void a_task_that_an_engine_has_changed_is_shown_and_repaired(void **state)
{
    (void)state;
    struct rig rig;
    create_ranks(&rig, 8, 2);
    assert_ok(start_ranks(&rig));
    load_small(&rig, "t");
    assert_ok(kv_lora_evict(rig.ranks[0].cache, "t"));
    assert_int_equal(listed(&rig, "lora.tasks.0.missing_ranks.0"), 0);
    assert_int_equal(listed(&rig, "lora.tasks.0.pages"), RANKS - 1);
    assert_fails(kv_client_lora_pin(rig.client, "t", true, NULL), KV_NOT_CACHED, "rank 0");
    assert_fails(kv_client_lora_export(rig.client, "t", "s.safetensors", NULL), KV_NOT_CACHED, "rank 0");
    assert_ok(load(&rig, "t", adapter_of(rig.model, 1, 1, 0), 0, "repaired"));
    assert_int_equal(listed(&rig, "lora.tasks.0.missing_ranks.0"), -1);

    kv_lora_source other = {sizeof other, KV_LORA_REPLACE, .adapter = adapter_of(rig.model, 1, 1, 1)};
    assert_ok(kv_lora_load(rig.ranks[3].cache, "t", &other));
    assert_int_equal(listed(&rig, "lora.tasks.0.differing_ranks.0"), 3);
    assert_fails(kv_client_lora_export(rig.client, "t", "s.safetensors", NULL), KV_MISMATCH, "rank 3");
    assert_fails(load(&rig, "t", adapter_of(rig.model, 1, 1, 0), 0, ""), KV_EXISTS, "'t'");
    assert_ok(load(&rig, "t", other.adapter, KV_LORA_REPLACE, "replaced"));
    assert_ok(kv_client_lora_export(rig.client, "t", "s.safetensors", NULL));
    check_tensor("layers.0.attn_qkv.B", "[288, 1]", values + 2);

    assert_ok(kv_lora_evict(rig.ranks[2].cache, "t"));
    assert_ok(kv_client_lora_evict(rig.client, "t", NULL));
    assert_int_equal(ranks_with(&rig, "t"), 0);
    close_rig(&rig);
}

static void ranks_whose_models_differ_do_not_join(void **state)
{
    (void)state;
    for (int has_cache = 0; has_cache < 2; has_cache++) {
        struct rig rig;
        create_ranks(&rig, 8, 1);
        kv_lora_model *other = model_of(rig.layout, 16);
        kv_lora_cache_destroy(rig.ranks[3].cache);
        rig.ranks[3].cache = NULL;
        if (has_cache)
            create_cache(&rig.ranks[3], other, 3, 1);
        assert_fails(start_ranks(&rig), KV_MISMATCH, has_cache ? "rank 3 has other" : "ranks 0 and 3");
        kv_lora_model_free(other);
        close_rig(&rig);
    }
}

int main(void)
{
    for (size_t i = 0; i < COUNT(values); i++)
        values[i] = (float)(i + 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(fused_modules_experts_and_magnitudes_come_back_from_many_pieces),
        cmocka_unit_test(what_one_rank_evicts_all_do_unless_an_engine_keeps_it),
        cmocka_unit_test(a_task_that_an_engine_has_changed_is_shown_and_repaired),
        cmocka_unit_test(ranks_whose_models_differ_do_not_join),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
