/* The CUDA kernels against the host's. Both devices get the same memory and the same work, and must then
 * hold the same bytes everywhere. */
#include "gpu/engine.h"

#include "device/batch.h"
#include "device/digest.h"

#define HALF (4 * KV_MIB) /* sources lie in the first half of the memory, and targets in the second */
#define CODES 65536

enum { HOST, GPU, SIDES };

static struct side {
    struct kv_device device;
    struct kv_memory memory;
    struct kv_batch batch;
} sides[SIDES];

static char *host_memory(void)
{
    return (char *)sides[HOST].memory.base;
}

static int open_sides(uint64_t multiprocessors)
{
    for (int i = 0; i < SIDES; i++) {
        struct side *side = memset(&sides[i], 0, sizeof *side);
        struct kv_device_request request = {i == HOST ? "cpu" : "cuda", 0, 1, multiprocessors};
        assert_ok(kv_device_open(&side->device, &request));
        assert_ok(side->device.ops->allocate(&side->device, 2 * HALF, &side->memory));
        assert_ok(kv_batch_open(&side->batch, &side->device, 0, KV_NO_DEADLINE));
    }
    return 0;
}

static int open_whole_gpu(void **state)
{
    (void)state;
    return open_sides(UINT32_MAX);
}

static int open_one_multiprocessor(void **state)
{
    (void)state;
    return open_sides(1);
}

static int close_sides(void **state)
{
    (void)state;
    for (struct side *side = sides; side < sides + SIDES; side++) {
        assert_ok(kv_batch_close(&side->batch, KV_OK));
        side->device.ops->release(&side->device, &side->memory);
        kv_device_close(&side->device);
    }
    return 0;
}

static void randomize_memory(void)
{
    for (uint64_t at = 0; at < 2 * HALF; at += sizeof(uint64_t))
        memcpy(host_memory() + at, &(uint64_t){random_bits()}, sizeof(uint64_t));
}

static void mirror_memory(void)
{
    assert_ok(kv_batch_upload(&sides[GPU].batch, sides[GPU].memory.base, host_memory(), 2 * HALF));
    assert_ok(kv_batch_flush(&sides[GPU].batch));
}

static void compare_memory(void)
{
    static char found[2 * HALF];
    assert_ok(kv_batch_download(&sides[GPU].batch, found, sides[GPU].memory.base, sizeof found));
    for (int i = 0; i < SIDES; i++)
        assert_ok(kv_batch_flush(&sides[i].batch));
    for (size_t at = 0; at < sizeof found; at++)
        if (found[at] != host_memory()[at])
            fail_msg("byte %zu is %02x on the GPU and %02x on the host", at, (uint8_t)found[at],
                     (uint8_t)host_memory()[at]);
}

static bool has_end(const struct kv_box *box, enum kv_end_name end)
{
    kv_dtype dtype = end == KV_SOURCE_SCALE ? box->from : box->to;
    return end < KV_SOURCE_SCALE || (box->from != box->to && kv_dtype_bytes(dtype) == 1);
}

/* The box has offsets for addresses. */
static void execute_on_both(const struct kv_box *box)
{
    for (struct side *side = sides; side < sides + SIDES; side++) {
        struct kv_box placed = *box;
        for (enum kv_end_name end = 0; end < KV_ENDS; end++)
            placed.end[end].at += has_end(box, end) ? side->memory.base : 0;
        assert_ok(side->batch.sink.take(&side->batch.sink, &placed));
    }
}

/* Nests the axes in a random order, with gaps that are multiples of `unit`, and some running backwards. */
static struct kv_end lay_out(const struct kv_box *box, uint64_t bytes, uint32_t unit, uint64_t *free_space)
{
    struct kv_end end = {.at = kv_round_up(*free_space, unit) + (uint64_t)unit * random_below(3)};
    uint64_t start = end.at;
    for (uint32_t i = 0, axis = random_below(KV_AXES), step = 1 + random_below(KV_AXES - 1); i < KV_AXES;
         i++, axis = (axis + step) % KV_AXES) {
        uint64_t stride = bytes + (uint64_t)unit * PICK(0, 0, 0, 1);
        bool backwards = random_below(8) == 0;
        end.stride[axis] = backwards ? -(int64_t)stride : (int64_t)stride;
        end.at += backwards ? stride * (box->count[axis] - 1) : 0;
        bytes = stride * box->count[axis];
    }
    *free_space = start + bytes;
    return end;
}

static struct kv_box random_box(uint64_t most_bytes, uint64_t free_space[2])
{
    struct kv_box box = {.from = 1 + random_below(KV_LAST_DTYPE)};
    box.to = PICK(box.from, 1 + random_below(KV_LAST_DTYPE));
    do {
        box.dim = PICK(1, 3, 8, 24, 64, 128, 576, 1 + random_below(700));
        for (int axis = 0; axis < KV_AXES; axis++)
            box.count[axis] = PICK(1, 1, 1, 2, 3, 7, 32);
    } while (kv_box_bytes(&box) > most_bytes);

    const uint64_t row_bytes[KV_ENDS] = {(uint64_t)box.dim * kv_dtype_bytes(box.from),
                                         (uint64_t)box.dim * kv_dtype_bytes(box.to), 4, 4};
    uint32_t unit = PICK(1, 2, 4, 8, 16, 16, 16);
    for (enum kv_end_name end = 0; end < KV_ENDS; end++)
        if (has_end(&box, end))
            box.end[end] = lay_out(&box, row_bytes[end], unit, &free_space[end % 2]);
    return box;
}

/* Returns how many there were. */
static size_t execute_random_boxes(uint64_t most_bytes)
{
    uint64_t free_space[2] = {0, HALF};
    for (size_t count = 0;; count++) {
        struct kv_box box = random_box(most_bytes, free_space);
        if (free_space[KV_SOURCE] > HALF || free_space[KV_TARGET] > 2 * HALF)
            return count;
        execute_on_both(&box);
    }
}

/* Random bits make infinities, NaNs and subnormals, among the scales too. */
static void boxes_of_any_shape_and_alignment_give_the_hosts_bytes(void **state)
{
    (void)state;
    for (unsigned number = 0; number < 3; number++) {
        seed_case(number);
        randomize_memory();
        mirror_memory();
        assert_true(execute_random_boxes(number ? 40000 : 200000) > 1);
        compare_memory();
    }
}

static void a_batch_may_have_more_boxes_than_a_queue_has_room_for(void **state)
{
    (void)state;
    seed_case(10);
    randomize_memory();
    mirror_memory();
    assert_true(execute_random_boxes(128) > 10000);
    compare_memory();
}

/* Every upper half occurs, for f32 over lower halves that make ties in each format. */
static void write_all_codes(kv_dtype dtype)
{
    size_t width = kv_dtype_bytes(dtype);
    for (uint32_t i = 0; i < CODES; i++) {
        uint32_t code = dtype == KV_F32 ? i << 16 | PICK(0, 1, 0x1000, 0x3000, 0x7FFF, 0x8000, 0x8001) : i;
        memcpy(host_memory() + i * width, &code, width);
    }
}

static void every_code_converts_to_every_dtype_as_on_the_host(void **state)
{
    (void)state;
    enum { DIM = 64, SCALES = CODES * sizeof(float), EACH = SCALES + CODES / DIM * sizeof(float) };
    for (kv_dtype from = 1; from <= KV_LAST_DTYPE; from++) {
        seed_case(20 + from);
        write_all_codes(from);
        for (uint32_t row = 0; row < CODES / DIM; row++) {
            uint32_t scale = PICK(0x3F800000, 0x3C010204, 0, 1, 0x7F7FFFFF, 0x7F800000, 0xFFC00001);
            memcpy(host_memory() + SCALES + row * sizeof scale, &scale, sizeof scale);
        }
        mirror_memory();
        for (kv_dtype to = 1; to <= KV_LAST_DTYPE; to++) {
            struct kv_box box = {.count = {CODES / DIM, 1, 1, 1, 1}, .dim = DIM, .from = from, .to = to};
            uint64_t target = HALF + (uint64_t)to * EACH;
            const struct kv_end ends[KV_ENDS] = {{0, {DIM * (int64_t)kv_dtype_bytes(from)}},
                                                 {target, {DIM * (int64_t)kv_dtype_bytes(to)}},
                                                 {SCALES, {sizeof(float)}},
                                                 {target + SCALES, {sizeof(float)}}};
            for (enum kv_end_name end = 0; end < KV_ENDS; end++)
                box.end[end] = has_end(&box, end) ? ends[end] : (struct kv_end){0};
            execute_on_both(&box);
        }
        compare_memory();
    }
}

/* The host's is xxHash's own code. Rows share totals, and each length has its own path through XXH64. */
static void hashes_of_every_length_are_xxh64(void **state)
{
    (void)state;
    seed_case(30);
    randomize_memory();
    mirror_memory();
    for (uint32_t i = 0; i < 2500; i++) {
        struct kv_hashed_rows rows = {(uintptr_t)PICK(1, 16) * random_below(1000), random_bits(),
                                      i % 100 ? 1 + random_below(3) : 1500, i % 200 + (i % 7 ? 0 : 1024)};
        for (struct side *side = sides; side < sides + SIDES; side++) {
            struct kv_hashed_rows placed = rows;
            placed.at += side->memory.base;
            uintptr_t total = side->memory.base + HALF + (i < 300 ? i / 3 * sizeof(uint64_t) : 0);
            assert_ok(kv_batch_hash(&side->batch, placed, total));
        }
    }
    compare_memory();
}

static void copy_pages(uint32_t count)
{
    for (uint64_t at = 0; at < count * 8 * KV_KIB; at += 8 * KV_KIB)
        execute_on_both(
            &(struct kv_box){{{.at = at}, {.at = HALF + at}}, {1, 1, 1, 1, 1}, 4096, KV_F16, KV_F16, false});
    assert_ok(kv_batch_flush(&sides[GPU].batch));
}

static void a_batch_of_boxes_is_one_launch_that_fills_the_gpu(void **state)
{
    (void)state;
    require_stand_in();
    int multiprocessors = 0;
    assert_cuda(kv_cuda.cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0));
    unsigned long before = driver.fake_gpu_calls("cuLaunchKernel");
    driver.fake_gpu_largest_grid();
    copy_pages(KV_BATCH_BOXES);
    assert_int_equal(driver.fake_gpu_calls("cuLaunchKernel") - before, 1);
    assert_int_equal(driver.fake_gpu_largest_grid(), multiprocessors);
}

static void kernels_keep_to_their_budget_of_multiprocessors(void **state)
{
    (void)state;
    require_stand_in();
    driver.fake_gpu_largest_grid();
    copy_pages(KV_BATCH_BOXES);
    assert_int_equal(driver.fake_gpu_largest_grid(), 1);
}

#define ON_WHOLE_GPU(test) cmocka_unit_test_setup_teardown(test, open_whole_gpu, close_sides)
#define ON_ONE_MULTIPROCESSOR(test) \
    cmocka_unit_test_setup_teardown(test, open_one_multiprocessor, close_sides)

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_WHOLE_GPU(boxes_of_any_shape_and_alignment_give_the_hosts_bytes),
        ON_ONE_MULTIPROCESSOR(a_batch_may_have_more_boxes_than_a_queue_has_room_for),
        ON_WHOLE_GPU(every_code_converts_to_every_dtype_as_on_the_host),
        ON_WHOLE_GPU(hashes_of_every_length_are_xxh64),
        ON_WHOLE_GPU(a_batch_of_boxes_is_one_launch_that_fills_the_gpu),
        ON_ONE_MULTIPROCESSOR(kernels_keep_to_their_budget_of_multiprocessors),
    };
    return cmocka_run_group_tests(tests, start_driver, leave_scratch_folder);
}
