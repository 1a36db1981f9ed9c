/* The exact bits of the host's kernels, for every instruction set that the processor has. */
#include "attention/model.h"
#include "cpu/lora/kernels.h"
#include "formats.h"

#define INSTRUCTION_SETS 3
#define RANDOM_CASES 300
#define BF16_CODES (1 << 16)

static const struct kv_lora_kernels *kernels_of(unsigned set)
{
    const struct kv_attention_kernels *attention;
    choose_kernels(set);
    assert_ok(kv_attention_kernels_choose(&attention));
    return kv_lora_kernels_beside(attention);
}

static char *random_matrix(kv_dtype dtype, uint32_t rows, uint32_t width)
{
    char *matrix = zeroed((size_t)rows * width * kv_dtype_bytes(dtype));
    for (size_t i = 0; i < (size_t)rows * width; i++)
        kv_cpu_kernels()->narrow(dtype, &(float){(float)random_between(-1, 1)},
                                 matrix + i * kv_dtype_bytes(dtype), 1, 1);
    return matrix;
}

static void run_in_two(kv_lora_kernel *kernel, const struct kv_lora_job *job,
                       const struct kv_lora_group *group, uint32_t length, uint32_t step)
{
    uint32_t cut = random_below(length) / step * step;
    if (cut)
        kernel(job, group, (struct kv_range){0, cut});
    kernel(job, group, (struct kv_range){cut, length});
}

/* Takes the rows in groups of `height`, and cuts the work anywhere. */
static void apply(const struct kv_lora_kernels *kernels, const struct kv_lora_job *job,
                  struct kv_lora_group all, uint32_t height)
{
    for (uint32_t first = 0; first < all.count; first += height) {
        struct kv_lora_group group = all;
        group.rows += first;
        group.count = (uint32_t)kv_min(height, all.count - first);
        run_in_two(kernels->shrink, job, &group, group.rank, KV_LORA_RANK_STEP);
        run_in_two(kernels->expand, job, &group, job->out, KV_LORA_OUTPUT_STEP);
    }
}

static void compare_groupings(const struct kv_lora_kernels *kernels, const struct kv_lora_job *job,
                              uint32_t rank, uint32_t count)
{
    size_t y_bytes = job->out * kv_dtype_bytes(job->y_dtype);
    char *a = random_matrix(job->dtype, rank, job->in);
    char *b = random_matrix(job->dtype, job->out, rank);
    char *x = random_matrix(job->x_dtype, count, job->in);
    char *y[2] = {random_matrix(job->y_dtype, count, job->out), zeroed(count * y_bytes)};
    float *shrunk = zeroed(count * kv_shrunk_stride(rank) * sizeof *shrunk);
    uint32_t heights[2] = {count, 1 + random_below(4)};
    memcpy(y[1], y[0], count * y_bytes);

    for (size_t way = 0; way < 2; way++) {
        struct kv_lora_row rows[KV_LORA_GROUP_ROWS];
        for (size_t i = 0; i < count; i++)
            rows[i] = (struct kv_lora_row){x + i * job->in * kv_dtype_bytes(job->x_dtype),
                                           .y = y[way] + i * y_bytes};
        apply(kernels, job, (struct kv_lora_group){a, b, rows, shrunk, count, rank}, heights[way]);
    }
    assert_memory_equal(y[0], y[1], count * y_bytes);

    void *const arrays[] = {a, b, x, y[0], y[1], shrunk};
    for (size_t i = 0; i < COUNT(arrays); i++)
        free(arrays[i]);
}

static void a_row_depends_on_neither_its_group_nor_the_cuts(void **state)
{
    (void)state;
    for (unsigned number = 0; number < cases_for_device(RANDOM_CASES); number++) {
        seed_case(number);
        struct kv_lora_job job = {0};
        job.dtype = PICK(KV_BF16, KV_F16, KV_F32);
        job.x_dtype = PICK(KV_BF16, KV_F16, KV_F32);
        job.y_dtype = PICK(KV_BF16, KV_F16, KV_F32);
        job.in = 1 + random_below(100);
        job.out = 1 + random_below(600);
        uint32_t rank = PICK(4, 7, 8, 16, 16, 24, 72, 256, 264);
        compare_groupings(kernels_of(number % INSTRUCTION_SETS), &job, rank, PICK(5, 7, KV_LORA_GROUP_ROWS));
    }
}

/* With a rank of 1, any float can be made the sum: 0 + weight * 1. */
static void check_rounding(const struct kv_lora_kernels *kernels, uint32_t dropped)
{
    static uint32_t weights[BF16_CODES];
    static uint16_t y[BF16_CODES];
    struct kv_lora_job job = {.dtype = KV_F32, .out = BF16_CODES, .y_dtype = KV_BF16};
    struct kv_lora_row row = {.y = (char *)y};
    struct kv_lora_group group = {NULL, (const char *)weights, &row, (float[KV_LORA_RANK_STEP]){1}, 1, 1};
    for (uint32_t code = 0; code < BF16_CODES; code++) {
        weights[code] = code << 16 | dropped;
        y[code] = 0;
    }
    kernels->expand(&job, &group, (struct kv_range){0, job.out});

    for (uint32_t code = 0; code < BF16_CODES; code++) {
        float sum = kv_float_of(weights[code]);
        bool is_nan = isnan(kv_float_of((uint32_t)y[code] << 16));
        if (isnan(sum) ? !is_nan : y[code] != (sum == 0 ? 0 : kv_encode_bf16(sum)))
            fail_msg("%08x has become %04x", weights[code], y[code]);
    }
}

static void sums_round_to_the_nearest_even_bf16(void **state)
{
    (void)state;
    static const uint32_t dropped[] = {0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF};
    for (unsigned set = 0; set < INSTRUCTION_SETS; set++)
        for (size_t i = 0; i < COUNT(dropped); i++)
            check_rounding(kernels_of(set), dropped[i]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_row_depends_on_neither_its_group_nor_the_cuts),
        cmocka_unit_test(sums_round_to_the_nearest_even_bf16),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
