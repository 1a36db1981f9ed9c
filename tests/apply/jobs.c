#include "apply/jobs.h"

#include "layout/dtype.h"
#include "pool/pool.h"

#include <math.h>

#define GUARD_BYTES 64
#define SUM_ERROR 0x1p-20 /* of a sum in float32, against that of its terms' magnitudes */

static uint32_t heads_of(const struct module *module)
{
    return module->experts ? module->heads : 1;
}

static struct mirror poisoned(kv_pool *pool, size_t bytes)
{
    struct mirror mirror = mirror_create(pool, bytes);
    memset(mirror.host, POISON, bytes);
    return mirror;
}

static float *noise(size_t count, float amplitude)
{
    float *values = zeroed(count * sizeof *values);
    for (size_t at = 0; at < count; at += KV_MOST_HEAD_DIM)
        fill_with_noise(values + at, (uint32_t)kv_min(KV_MOST_HEAD_DIM, count - at), amplitude);
    return values;
}

/* Its products are about as large as the values that it multiplies. Returns where the device has it. */
static const void *matrix_create(struct matrix *matrix, const struct batch *batch, size_t rows,
                                 size_t columns)
{
    kv_dtype dtype = batch->plan.dtype;
    size_t width = kv_dtype_bytes(dtype);
    size_t before = GUARD_BYTES + (batch->plan.is_unaligned ? width * random_below(8) : 0);
    size_t after = PICK(0, GUARD_BYTES); /* without one, a sanitizer sees a read past the end */
    matrix->values = noise(rows * columns, 2 / sqrtf((float)columns));
    matrix->memory = poisoned(batch->pool, before + rows * columns * width + after);
    for (size_t i = 0; i < rows * columns; i++) {
        uint32_t code = encode_value(dtype, matrix->values[i]);
        memcpy(matrix->memory.host + before + i * width, &code, width);
        matrix->values[i] = decode_value(dtype, (const char *)&code);
    }
    mirror_upload(&matrix->memory);
    return matrix->memory.device + before;
}

static void matrix_free(struct matrix *matrix)
{
    if (matrix->values)
        mirror_free(&matrix->memory);
    free(matrix->values);
}

static void create_tables(struct batch *batch)
{
    batch->tables = mirror_create(batch->pool, sizeof(kv_lora_weights) * batch->tasks * ENTRIES);
    kv_lora_weights *weights = (void *)batch->tables.host;
    for (uint32_t task = 0; task < batch->tasks; task++)
        for (uint32_t entry = 0; entry < ENTRIES; entry++, weights++) {
            const struct module *module = &batch->plan.modules[entry];
            struct call *call = &batch->calls[entry];
            size_t experts = kv_max(1, module->experts);
            weights->rank = module->ranks[task];
            if (!weights->rank)
                continue;
            weights->a = matrix_create(&call->a[task], batch, experts * weights->rank, module->in);
            weights->b = matrix_create(&call->b[task], batch, experts * module->out, weights->rank);
        }
    mirror_upload(&batch->tables);
}

static void shuffle_rows(struct batch *batch)
{
    batch->order = mirror_create(batch->pool, batch->rows * sizeof(uint32_t));
    batch->task_of_row = zeroed(batch->rows * sizeof(uint32_t));
    uint32_t *order = (void *)batch->order.host;
    for (uint32_t row = 0; row < batch->rows; row++) {
        uint32_t place = random_below(row + 1);
        order[row] = order[place];
        order[place] = row;
        batch->task_of_row[row] = MOST_TASKS;
    }
    mirror_upload(&batch->order);
}

/* Returns most_tiles. */
static uint32_t create_tiles(struct batch *batch)
{
    uint32_t count = 0;
    for (uint32_t task = 0; task < batch->tasks; task++)
        count += (uint32_t)kv_divide_up(batch->plan.rows[task], KV_LORA_TILE_ROWS);
    batch->tile_count = mirror_create(batch->pool, sizeof count);
    memcpy(batch->tile_count.host, &count, sizeof count);
    batch->tiles = poisoned(batch->pool, (count + batch->plan.spare_tiles) * sizeof(struct kv_lora_tile));

    struct kv_lora_tile *tile = (void *)batch->tiles.host;
    const kv_lora_weights *tables = (void *)batch->tables.device;
    const uint32_t *order = (void *)batch->order.host;
    for (uint32_t task = 0, at = 0; task < batch->tasks; task++)
        for (uint32_t i = 0, rows = batch->plan.rows[task]; i < rows; i++, at++) {
            batch->task_of_row[order[at]] = task;
            if (i % KV_LORA_TILE_ROWS == 0)
                *tile++ = (struct kv_lora_tile){tables + task * ENTRIES, at,
                                                (uint32_t)kv_min(KV_LORA_TILE_ROWS, rows - i)};
        }
    mirror_upload(&batch->tile_count);
    mirror_upload(&batch->tiles);
    return count + batch->plan.spare_tiles;
}

/* Returns max_rank. */
static uint32_t create_scratch(struct batch *batch)
{
    uint64_t max_rank = 1;
    uint64_t heads = 1;
    for (const struct module *module = batch->plan.modules; module < batch->plan.modules + ENTRIES; module++)
        for (uint32_t task = 0; task < batch->tasks; task++) {
            max_rank = kv_max(max_rank, module->ranks[task] + batch->plan.spare_rank);
            heads = kv_max(heads, heads_of(module));
        }
    struct kv_device *device = &batch->pool->device;
    size_t bytes = device->ops->adapt_scratch(device, batch->rows * heads, (uint32_t)max_rank);
    batch->scratch = poisoned(batch->pool, bytes + GUARD_BYTES);
    memset(batch->scratch.host, 0, bytes);
    mirror_upload(&batch->scratch);
    return (uint32_t)max_rank;
}

static void choose_experts(const struct batch *batch, struct call *call)
{
    uint32_t experts = call->job.experts;
    size_t count = (size_t)call->job.tokens * call->job.heads;
    call->chosen = mirror_create(batch->pool, count * sizeof(int32_t));
    int32_t *chosen = (void *)call->chosen.host;
    for (size_t i = 0; i < count; i++)
        chosen[i] = (int32_t)(random_below(8) ? random_below(experts)
                                              : PICK(UINT32_MAX, experts, INT32_MAX, 0x80000000, 0x10000));
    mirror_upload(&call->chosen);
    call->job.chosen = (void *)call->chosen.device;
}

/* Returns its values, to be freed. */
static float *operand_create(const struct batch *batch, struct tensor *tensor, kv_dtype dtype, uint32_t heads,
                             uint32_t dim, bool has_nan)
{
    uint32_t tokens = batch->rows - batch->plan.cut_rows;
    float *values = noise((size_t)tokens * heads * dim, 2);
    if (has_nan)
        memset(values, POISON, sizeof *values);
    *tensor =
        tensor_create(batch->pool, dtype, tokens, heads, dim, batch->plan.is_unaligned ? ANY_SPACING : DENSE);
    tensor_put(tensor, values);
    mirror_upload(&tensor->memory);
    return values;
}

static struct kv_rows_at rows_of(const struct tensor *tensor)
{
    const kv_operand *operand = &tensor->operand;
    return (struct kv_rows_at){operand->base, 0, operand->heads > 1 ? operand->head_stride : 0,
                               operand->token_stride};
}

/* A GPU may round A * x to the weights' dtype. */
static void add_product(const struct kv_lora_job *job, uint32_t rank, const float *a, const float *b,
                        const float *x, double *y, double *slack)
{
    double *shrunk = zeroed(rank * sizeof *shrunk);
    double *errors = zeroed(rank * sizeof *errors);
    for (uint32_t r = 0; r < rank; r++, a += job->in) {
        double sum = 0;
        double magnitude = 0;
        for (uint32_t i = 0; i < job->in; i++) {
            sum += (double)a[i] * x[i];
            magnitude += fabs((double)a[i] * x[i]);
        }
        shrunk[r] = sum;
        errors[r] = SUM_ERROR * magnitude + (tests_run_on_gpu() ? rounding_of(job->dtype, sum, 0) : 0);
    }
    for (uint32_t i = 0; i < job->out; i++, b += rank) {
        double sum = y[i];
        double error = SUM_ERROR * fabs(sum);
        for (uint32_t r = 0; r < rank; r++) {
            sum += b[r] * shrunk[r];
            error += fabsf(b[r]) * errors[r];
        }
        y[i] = sum;
        slack[i] = error + rounding_of(job->y_dtype, fabs(sum) + error, 0);
    }
    free(shrunk);
    free(errors);
}

static void work_out(const struct batch *batch, struct call *call, const float *x, const float *y)
{
    const struct kv_lora_job *job = &call->job;
    size_t rows = (size_t)job->tokens * job->heads;
    call->wanted = zeroed(rows * job->out * sizeof *call->wanted);
    call->slack = zeroed(rows * job->out * sizeof *call->slack);
    for (size_t i = 0; i < rows * job->out; i++)
        call->wanted[i] = y[i];

    for (size_t row = 0; row < rows; row++) {
        uint32_t task = batch->task_of_row[row / job->heads];
        int64_t expert = job->chosen ? ((const int32_t *)(void *)call->chosen.host)[row] : 0;
        if (task == MOST_TASKS || !call->a[task].values || expert < 0 ||
            (job->chosen && expert >= job->experts))
            continue;
        uint32_t rank = batch->plan.modules[job->entry].ranks[task];
        add_product(job, rank, call->a[task].values + expert * rank * job->in,
                    call->b[task].values + expert * rank * job->out,
                    x + (call->x.operand.heads > 1 ? row : row / job->heads) * job->in,
                    call->wanted + row * job->out, call->slack + row * job->out);
    }
}

static void call_create(struct batch *batch, struct kv_lora_job job)
{
    const struct module *module = &batch->plan.modules[job.entry];
    struct call *call = &batch->calls[job.entry];
    job.in = module->in;
    job.out = module->out;
    job.experts = module->experts;
    job.heads = heads_of(module);
    float *x = operand_create(batch, &call->x, job.x_dtype, module->x_has_heads ? job.heads : 1, job.in,
                              batch->plan.has_nan);
    float *y = operand_create(batch, &call->y, job.y_dtype, job.heads, job.out, false);
    job.x = rows_of(&call->x);
    job.y = rows_of(&call->y);
    call->job = job;
    if (module->experts)
        choose_experts(batch, call);
    work_out(batch, call, x, y);
    free(x);
    free(y);
}

static void call_free(struct call *call)
{
    for (uint32_t task = 0; task < MOST_TASKS; task++) {
        matrix_free(&call->a[task]);
        matrix_free(&call->b[task]);
    }
    if (call->job.chosen)
        mirror_free(&call->chosen);
    tensor_fetch(&call->x, NULL);
    tensor_free(&call->x);
    tensor_free(&call->y);
    free(call->wanted);
    free(call->slack);
}

void batch_create(struct batch *batch, kv_pool *pool, const struct plan *plan)
{
    *batch = (struct batch){pool, *plan, .rows = plan->base_rows};
    while (batch->tasks < MOST_TASKS && plan->rows[batch->tasks])
        batch->rows += plan->rows[batch->tasks++];
    create_tables(batch);
    shuffle_rows(batch);

    struct kv_lora_job job = {.tokens = batch->rows - plan->cut_rows,
                              .dtype = plan->dtype,
                              .x_dtype = plan->x_dtype,
                              .y_dtype = plan->y_dtype};
    job.most_tiles = create_tiles(batch);
    job.max_rank = create_scratch(batch);
    job.tile_count = (void *)batch->tile_count.device;
    job.tiles = (void *)batch->tiles.device;
    job.rows = (void *)batch->order.device;
    job.scratch = (void *)batch->scratch.device;
    for (job.entry = 0; job.entry < ENTRIES && plan->modules[job.entry].in; job.entry++)
        call_create(batch, job);
}

void batch_free(struct batch *batch)
{
    char guard[GUARD_BYTES];
    size_t end = batch->scratch.bytes - GUARD_BYTES;
    read_memory(batch->pool, guard, batch->scratch.device + end, sizeof guard);
    assert_memory_equal(guard, batch->scratch.host + end, sizeof guard);

    for (uint32_t entry = 0; entry < ENTRIES; entry++)
        call_free(&batch->calls[entry]);
    mirror_free(&batch->tables);
    mirror_free(&batch->tiles);
    mirror_free(&batch->tile_count);
    mirror_free(&batch->order);
    mirror_free(&batch->scratch);
    free(batch->task_of_row);
}

float *apply_and_check(const struct batch *batch, uint32_t entry, struct kv_device *device)
{
    const struct call *call = &batch->calls[entry];
    const struct kv_lora_job *job = &call->job;
    size_t count = (size_t)job->tokens * job->heads * job->out;
    float *found = zeroed(count * sizeof *found);
    mirror_upload(&call->y.memory);
    assert_ok(device->ops->adapt(device, NULL, job));
    tensor_fetch(&call->y, &call->y);
    tensor_get(&call->y, found);

    for (size_t i = 0; i < count; i++)
        if (isnan(call->wanted[i]) ? !isnan(found[i]) : !(fabs(found[i] - call->wanted[i]) <= call->slack[i]))
            fail_msg(
                "%u to %u, dtypes %d, %d and %d: value %zu of row %zu, of task %u, is %.9g, and not within "
                "%.3g of %.9g",
                job->in, job->out, job->dtype, job->x_dtype, job->y_dtype, i % job->out, i / job->out,
                batch->task_of_row[i / job->out / job->heads], found[i], call->slack[i], call->wanted[i]);
    return found;
}
