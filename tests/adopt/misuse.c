/* Wrong descriptions of two layers, each [8 blocks][keys and values][4 tokens][2 heads][8 floats]. */
#include "c/pool_memory.h"

#define LAYER_BYTES 4096

static kv_layout *layout;
static kv_pool *device;
static char *memory;
static kv_adopted_array arrays[4];
static kv_adoption adoption;
static kv_pool_options options;

static void describe_rightly(void)
{
    for (uint32_t i = 0; i < COUNT(arrays); i++)
        arrays[i] = (kv_adopted_array){sizeof *arrays,
                                       i / 2,
                                       i % 2,
                                       memory + (size_t)i / 2 * LAYER_BYTES + (size_t)i % 2 * 256,
                                       512,
                                       32,
                                       64,
                                       .blocks = 8};
    adoption = (kv_adoption){sizeof adoption, .arrays = arrays, COUNT(arrays)};
    options = (kv_pool_options){sizeof options, .device = test_device(), .threads = 1};
}

static kv_layout *layout_in(const char *dtype, bool reuses)
{
    return layout_of("{'dtype': '%s', 'tokens_per_block': 4, 'block_reuse': %s, 'layers': [{'count': 2, "
                     "'kv_heads': 2, 'head_dim': 8}]}",
                     dtype, reuses ? "true" : "false");
}

static int start(void **state)
{
    (void)state;
    layout = layout_in("f32", false);
    assert_ok(kv_pool_create(layout, &(kv_pool_options){sizeof options, .device = test_device()}, &device));
    memory = borrow_memory(device, 2ULL * LAYER_BYTES);
    describe_rightly();
    return 0;
}

static int stop(void **state)
{
    (void)state;
    return_memory(device, memory);
    kv_pool_destroy(device);
    kv_layout_free(layout);
    return 0;
}

#define assert_refused(change, status, naming) \
    do { \
        (change); \
        assert_fails(kv_pool_adopt(layout, &adoption, &options, &(kv_pool *){0}), status, naming); \
        describe_rightly(); \
    } while (0)

static void a_wrong_array_is_named(void **state)
{
    (void)state;
    assert_refused(arrays[3].token_stride = 32, KV_INVALID, "the values of layer 1: ");
    assert_refused(arrays[0].head_stride = 16, KV_INVALID, "head_stride is 16, and rows overlap");
    assert_refused(arrays[0].block_stride = 0, KV_INVALID, "block_stride is 0");
    assert_refused(arrays[0].block_stride = -512, KV_INVALID, "block_stride is -512");
    assert_refused(arrays[0].token_stride = 66, KV_INVALID, "multiple of the 4 bytes of f32");
    assert_refused(arrays[0].block_stride = INT64_MAX - 3, KV_INVALID, "beyond all memory");
    assert_refused(arrays[0].block_stride = 1LL << 50, KV_INVALID, "the end of the last block");
    assert_refused(arrays[0].base = NULL, KV_INVALID, "no address of f32");
    assert_refused(arrays[0].base = memory + 2, KV_INVALID, "no address of f32");
    assert_refused(arrays[0].base = (void *)64, KV_INVALID, "is not in");
    assert_refused(arrays[0].blocks = 0, KV_INVALID, "blocks is 0");
    assert_refused(arrays[0].role = 9, KV_INVALID, "no kv_role");
    assert_refused(arrays[0].role = KV_INDEXER, KV_INVALID, "no such array");
    assert_refused(arrays[0].role = KV_VALUE, KV_INVALID, "given twice");
    assert_refused(arrays[0].layer = 2, KV_INVALID, "array 0: rank 0 holds no cache for layer 2");
    assert_refused(arrays[0].table = 1, KV_INVALID, "another array of the layer");
    assert_refused(arrays[0].table = 1024, KV_INVALID, "the limit is 1023");
    assert_refused(adoption.count = 3, KV_INVALID, "no array has the values of layer 1");
    assert_refused(adoption.arrays = NULL, KV_INVALID, "NULL");
    if (tests_run_on_gpu()) {
        assert_refused(options.device = "cpu", KV_INVALID, "not in host memory");
        assert_refused(arrays[0].base = arrays, KV_INVALID, "not in a GPU's memory");
    }
    if (tests_run_on_gpu() && getenv("FAKE_GPU"))
        assert_refused(options.device = "cuda:1", KV_INVALID, "is on cuda:0, and the pool on cuda:1");
}

static void arrays_that_overlap_are_named(void **state)
{
    (void)state;
    assert_refused(arrays[2].base = memory, KV_INVALID, "the keys of layer 1 overlap the keys of layer 0");
    assert_refused(arrays[1].base = memory + 8, KV_INVALID,
                   "the values of layer 0 overlap the keys of layer 0");
    assert_refused(arrays[1].base = memory + 64, KV_INVALID,
                   "the values of layer 0 overlap the keys of layer 0");
    assert_refused(arrays[0].base = memory + 252, KV_INVALID,
                   "the values of layer 0 overlap the keys of layer 0");
    assert_refused(arrays[2].base = memory + LAYER_BYTES - 512, KV_INVALID,
                   "the keys of layer 1 overlap the keys of layer 0");
}

static void wrong_options_are_named(void **state)
{
    (void)state;
    const kv_capacity sized = {sizeof sized, .tokens = 32};
    const kv_capacity tiered = {sizeof tiered, .host_tokens = 32};
    assert_refused(adoption.flags = 4, KV_INVALID, "flag");
    assert_refused(options.device = NULL, KV_INVALID, "where the arrays are");
    assert_refused(options.capacity = &sized, KV_INVALID, "the arrays decide");
    assert_refused(options.capacity = &tiered, KV_UNSUPPORTED, "host tier");
    kv_layout *right = layout;
    assert_refused(layout = layout_in("f32", true), KV_UNSUPPORTED, "block reuse");
    kv_layout_free(layout);
    assert_refused(layout = layout_in("fp8_e4m3", false), KV_INVALID,
                   "key scales of layer 0; see KV_FIXED_SCALES");
    kv_layout_free(layout);
    layout = right;
}

static void wrong_blocks_are_named(void **state)
{
    (void)state;
    kv_pool *pool;
    arrays[2].table = arrays[3].table = 1;
    assert_ok(kv_pool_adopt(layout, &adoption, &options, &pool));
    kv_block_table tables[2] = {{(uint32_t[]){0, 1}, 2}, {(uint32_t[]){7, 8}, 2}};
    kv_seq_blocks blocks = {sizeof blocks, 5, tables, 2};
    assert_fails(kv_seq_bind(pool, "s", &blocks, NULL, NULL), KV_INVALID,
                 "table 1 of 's': it names the block 8");
    blocks.tokens = 9;
    assert_fails(kv_seq_bind(pool, "s", &blocks, NULL, NULL), KV_INVALID,
                 "it has 2 blocks, and layer 0 needs 3");
    blocks = (kv_seq_blocks){sizeof blocks, 4, tables, 1};
    assert_fails(kv_seq_bind(pool, "s", &blocks, NULL, NULL), KV_INVALID,
                 "it has 0 blocks, and layer 1 needs 1");
    assert_fails(kv_seq_bind(device, "s", &blocks, NULL, NULL), KV_UNSUPPORTED, "not adopted");
    assert_ok(kv_seq_wait_released(pool, "s", 0));
    assert_fails(kv_pool_lend_blocks(pool, 0, tables->blocks, 2), KV_UNSUPPORTED, "follow different tables");
    assert_null(memory_of(pool).base);
    kv_pool_destroy(pool);

    describe_rightly();
    assert_ok(kv_pool_adopt(layout, &adoption, &options, &pool));
    assert_fails(kv_pool_lend_blocks(pool, 0, tables[1].blocks, 2), KV_INVALID, "no block 8");
    assert_fails(kv_pool_recall_blocks(pool, 1, tables->blocks, 2), KV_NOT_FOUND, "table 1");
    kv_pool_destroy(pool);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_wrong_array_is_named),
        cmocka_unit_test(arrays_that_overlap_are_named),
        cmocka_unit_test(wrong_options_are_named),
        cmocka_unit_test(wrong_blocks_are_named),
    };
    return cmocka_run_group_tests(tests, start, stop);
}
