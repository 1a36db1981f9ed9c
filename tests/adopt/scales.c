/* 8-bit caches whose scales are the engine's, one for each of two heads. Each row has 256 values. */
#include "c/served.h"

#include "formats.h"

#define HEADS 2
#define DIM 256
#define BYTES ((size_t)HEADS * DIM)

struct rank {
    struct served served;
    kv_pool *device;
    char *memory; /* the keys of one token, and then the scales */
};

static struct rank source;
static struct rank target;

static void start(struct rank *rank, const char *name, kv_dtype dtype, const float *scales)
{
    kv_pool_options options = {sizeof options, .device = test_device(), .threads = 1};
    struct naive_pool *pool = &rank->served.pool;
    int64_t row = dtype == KV_F32 ? DIM * sizeof(float) : DIM;
    pool->layout = layout_of("{'dtype': '%s', 'tokens_per_block': 1, 'layers': [{'count': 1, 'kv_heads': %d, "
                             "'head_dim': %d, 'value_dim': 0}]}",
                             kv_dtype_name(dtype), HEADS, DIM);
    pool->rank_count = 1;
    assert_ok(kv_pool_create(pool->layout, &options, &rank->device));
    rank->memory = borrow_memory(rank->device, 5 * BYTES);
    if (scales)
        write_memory(rank->device, rank->memory + 4 * BYTES, scales, HEADS * sizeof *scales);
    const kv_adopted_array arrays[] = {
        {sizeof *arrays, 0, KV_KEY, rank->memory, .head_stride = row, .blocks = 1},
        {sizeof *arrays, 0, KV_KEY_SCALE, rank->memory + 4 * BYTES, .head_stride = sizeof *scales}};
    kv_adoption adoption = {sizeof adoption, KV_FIXED_SCALES, arrays, scales ? 2 : 1};
    assert_ok(kv_pool_adopt(pool->layout, &adoption, &options, pool->ranks));
    start_servers(&rank->served, (kv_server_options){.name = name});
}

static void stop(struct rank *rank)
{
    stop_serving(&rank->served);
    return_memory(rank->device, rank->memory);
    kv_pool_destroy(rank->device);
}

static kv_status transfer(const char *transport, uint64_t flags, uint8_t received[BYTES])
{
    kv_descriptor *ticket = NULL;
    kv_seq_blocks blocks = {sizeof blocks, 1, &(kv_block_table){&(uint32_t){0}, 1}, 1};
    kv_receive_options options = {sizeof options, .transport = transport, .flags = flags | KV_INTO};
    assert_ok(kv_client_clear(source.served.client));
    assert_ok(kv_pool_clear(*target.served.pool.ranks, NULL));
    assert_ok(kv_seq_wait_released(*source.served.pool.ranks, "s", 30));
    write_memory(target.device, target.memory, memset(received, 0, BYTES), BYTES);
    assert_ok(kv_client_offer_blocks(source.served.client, "s", &blocks, NULL, NULL, &ticket));
    assert_ok(kv_seq_bind(*target.served.pool.ranks, "s", &blocks, NULL, NULL));
    read_memory(target.device, received, target.memory, BYTES);
    kv_status status = kv_client_receive(target.served.client, ticket, &options, NULL);
    kv_descriptor_free(ticket);
    if (!status)
        read_memory(target.device, received, target.memory, BYTES);
    return status;
}

static float decode(kv_dtype dtype, uint8_t code)
{
    return dtype == KV_INT8 ? (float)(int8_t)code
                            : kv_decode_small(dtype == KV_FP8_E4M3 ? KV_FORMAT_E4M3 : KV_FORMAT_E5M2, code);
}

/* By search, so that it shares nothing with the kernels' rounding: no finite code is nearer. */
static void assert_nearest(kv_dtype dtype, uint8_t code, float value)
{
    if (isnan(value)) {
        assert_true(dtype == KV_INT8 ? code == 0 : isnan(decode(dtype, code)));
        return;
    }
    double wanted = fmax(-1e6, fmin(1e6, value));
    for (int other = 0; other < 256; other++)
        if (isfinite(decode(dtype, (uint8_t)other)) && !(dtype == KV_INT8 && other == 128))
            assert_true(fabs(decode(dtype, code) - wanted) <= fabs(decode(dtype, (uint8_t)other) - wanted));
}

static void assert_scales_are(const float *scales)
{
    float found[HEADS];
    read_memory(target.device, found, target.memory + 4 * BYTES, sizeof found);
    assert_memory_equal(found, scales, sizeof found);
}

static void wide_values_are_rounded_once_and_saturate(void **state)
{
    (void)state;
    static const float scales[HEADS] = {0.0137F, 3.3F};
    float values[BYTES] = {INFINITY, -INFINITY, NAN, 1e30F};
    uint8_t codes[BYTES];
    seed_case(0);
    for (size_t i = 4; i < BYTES; i++)
        values[i] = ldexpf((float)random_below(20001) / 10000 - 1, (int)random_below(28) - 14);
    for (kv_dtype dtype = KV_FP8_E4M3; dtype <= KV_INT8; dtype++) {
        start(&source, "source", KV_F32, NULL);
        start(&target, "target", dtype, scales);
        write_memory(source.device, source.memory, values, sizeof values);
        for (int way = 0; way < 2; way++) {
            assert_ok(transfer(way ? "tls" : "auto", KV_ALLOW_LOSSY, codes));
            for (size_t i = 0; i < BYTES; i++)
                assert_nearest(dtype, codes[i], values[i] / scales[i / DIM]);
        }
        assert_scales_are(scales);
        stop(&source);
        stop(&target);
    }
}

static void start_with_every_code(kv_dtype dtype, const float *source_scales, const float *target_scales,
                                  uint8_t codes[BYTES])
{
    for (size_t i = 0; i < BYTES; i++)
        codes[i] = (uint8_t)i;
    start(&source, "source", dtype, source_scales);
    start(&target, "target", dtype, target_scales);
    write_memory(source.device, source.memory, codes, BYTES);
}

static void equal_scales_keep_every_bit(void **state)
{
    (void)state;
    static const float scales[HEADS] = {0.0137F, 3.3F};
    uint8_t sent[BYTES];
    uint8_t received[BYTES];
    for (kv_dtype dtype = KV_FP8_E4M3; dtype <= KV_INT8; dtype++) {
        const float *both = dtype == KV_FP8_E5M2 ? NULL : scales;
        start_with_every_code(dtype, both, both, sent);
        assert_fails(transfer("auto", 0, received), KV_LOSSY, "the scales here are fixed");
        assert_ok(transfer("auto", KV_ALLOW_LOSSY | KV_VERIFY, received));
        assert_memory_equal(received, sent, BYTES);
        stop(&source);
        stop(&target);
    }
}

static void other_scales_are_converted_to(void **state)
{
    (void)state;
    static const float theirs[HEADS] = {0.5F, 0.77F};
    uint8_t sent[BYTES];
    uint8_t received[BYTES];
    for (kv_dtype dtype = KV_FP8_E4M3; dtype <= KV_INT8; dtype++) {
        start_with_every_code(dtype, theirs, NULL, sent);
        assert_fails(transfer("tls", KV_ALLOW_LOSSY | KV_VERIFY, received), KV_MISMATCH, "fixed here");
        assert_ok(transfer("tls", KV_ALLOW_LOSSY, received));
        for (size_t i = 0; i < BYTES; i++)
            assert_nearest(dtype, received[i], decode(dtype, sent[i]) * theirs[i / DIM]);
        stop(&source);
        stop(&target);
    }
}

static void a_file_verifies_only_with_the_same_scales(void **state)
{
    (void)state;
    static const float theirs[HEADS] = {0.5F, 0.77F};
    uint8_t sent[BYTES];
    kv_seq_blocks blocks = {sizeof blocks, 1, &(kv_block_table){&(uint32_t){0}, 1}, 1};
    kv_import_options options = {sizeof options, .flags = KV_ALLOW_LOSSY | KV_VERIFY};
    start_with_every_code(KV_INT8, theirs, NULL, sent);
    assert_ok(kv_seq_bind(*source.served.pool.ranks, "s", &blocks, NULL, NULL));
    assert_ok(kv_seq_publish(*source.served.pool.ranks, "s", NULL));
    assert_ok(kv_client_export(source.served.client, "s", "s.tar",
                               &(kv_export_options){sizeof(kv_export_options), .flags = KV_MOVE}, NULL));
    assert_ok(kv_pool_lend_blocks(*source.served.pool.ranks, 0, blocks.tables->blocks, 1));
    assert_ok(kv_pool_lend_blocks(*target.served.pool.ranks, 0, blocks.tables->blocks, 1));
    assert_ok(kv_client_import(source.served.client, "s.tar", &options, NULL));
    assert_fails(kv_client_import(target.served.client, "s.tar", &options, NULL), KV_MISMATCH, "fixed here");
    stop(&source);
    stop(&target);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(wide_values_are_rounded_once_and_saturate),
        cmocka_unit_test(equal_scales_keep_every_bit),
        cmocka_unit_test(other_scales_are_converted_to),
        cmocka_unit_test(a_file_verifies_only_with_the_same_scales),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
