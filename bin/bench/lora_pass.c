#include "bench/lora_pass.h"

#include "bench/baseline.h"
#include "bench/gpu.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* It has no factor in common with a tile of rows, so that no mix-up within or between tiles goes unseen. */
#define MOST_DISTINCT_ROWS 37

#define MOST_RANK 64

/* Of bf16, to which a kernel may round A * x, and must round y. */
#define ROUNDING 0x1p-8

enum side { INPUTS, OUTPUTS };

static size_t all_rows(const struct pass *pass)
{
    return (size_t)pass->requests * pass->rows;
}

static size_t distinct_row(const struct pass *pass, size_t row)
{
    return row / pass->rows * pass->distinct + row % pass->rows % pass->distinct;
}

static const uint16_t *first_values(const struct pass *pass, enum side side, uint32_t kind, size_t distinct)
{
    return rig_values(pass->rig, (distinct * LINEAR_MODULES + kind) * 2 + side);
}

static struct activations activations_create(const struct pass *pass, enum side side)
{
    const struct rig *rig = pass->rig;
    struct activations made = {0};
    for (const struct linear *linear = rig->linears; linear < rig->linears + rig->linear_count; linear++) {
        size_t width = side == INPUTS ? linear->in : linear->out;
        if (width > made.widths[linear->kind])
            made.widths[linear->kind] = width;
    }
    for (uint32_t kind = 0; kind < LINEAR_MODULES; kind++) {
        made.starts[kind] = made.values;
        made.values += all_rows(pass) * made.widths[kind];
    }
    made.host = area_create(made.values * sizeof *made.host);
    made.device = rig->gpu < 0 ? made.host : gpu_allocate(made.values * sizeof *made.host);
    return made;
}

static void activations_fill(const struct pass *pass, const struct activations *array, enum side side)
{
    for (uint32_t kind = 0; kind < LINEAR_MODULES; kind++)
        for (size_t row = 0; row < all_rows(pass); row++)
            memcpy(array->host + array->starts[kind] + row * array->widths[kind],
                   first_values(pass, side, kind, distinct_row(pass, row)),
                   array->widths[kind] * sizeof *array->host);
    if (array->device != array->host)
        gpu_upload(array->device, array->host, array->values * sizeof *array->host);
}

static void activations_free(const struct activations *array)
{
    if (array->device != array->host)
        gpu_free(array->device);
    area_free(array->host, array->values * sizeof *array->host);
}

struct pass *pass_create(const struct rig *rig, uint32_t requests, uint32_t rows)
{
    struct pass *pass = allocate(1, sizeof *pass);
    *pass =
        (struct pass){rig, requests, rows, .distinct = rows < MOST_DISTINCT_ROWS ? rows : MOST_DISTINCT_ROWS};
    pass->x = activations_create(pass, INPUTS);
    pass->y = activations_create(pass, OUTPUTS);
    activations_fill(pass, &pass->x, INPUTS);
    for (uint32_t kind = 0; kind < LINEAR_MODULES; kind++)
        if (pass->y.widths[kind])
            pass->expected[kind] = allocate((size_t)requests * pass->distinct * pass->y.widths[kind],
                                            sizeof(struct expectation));
    return pass;
}

void pass_destroy(struct pass *pass)
{
    activations_free(&pass->x);
    activations_free(&pass->y);
    for (uint32_t kind = 0; kind < LINEAR_MODULES; kind++)
        free(pass->expected[kind]);
    free(pass);
}

static void add_expected(const struct pass *pass, uint32_t adapter, const struct linear *linear, size_t row)
{
    const uint16_t *x = first_values(pass, INPUTS, linear->kind, row);
    const uint16_t *a = adapter_matrix(pass->rig, adapter, linear, MATRIX_A);
    const uint16_t *b = adapter_matrix(pass->rig, adapter, linear, MATRIX_B);
    size_t rank = adapter_rank(pass->rig, adapter);
    double shrunk[MOST_RANK] = {0};
    for (size_t i = 0; i < linear->in; i++)
        for (size_t r = 0; r < rank; r++)
            shrunk[r] += (double)float_of(a[r * linear->in + i]) * float_of(x[i]);

    struct expectation *y = pass->expected[linear->kind] + row * pass->y.widths[linear->kind];
    for (size_t i = 0; i < linear->out; i++) {
        double sum = y[i].value;
        double magnitude = 0;
        for (size_t r = 0; r < rank; r++) {
            double term = LORA_SCALE * float_of(b[i * rank + r]) * shrunk[r];
            sum += term;
            magnitude += fabs(term);
        }
        y[i].value = (float)sum;
        y[i].tolerance += (float)(ROUNDING * (magnitude + fabs(sum) + y[i].tolerance));
    }
}

void pass_expect(struct pass *pass, uint32_t request, uint32_t adapter)
{
    const struct rig *rig = pass->rig;
    for (size_t row = (size_t)request * pass->distinct, end = row + pass->distinct; row < end; row++) {
        for (uint32_t kind = 0; kind < LINEAR_MODULES; kind++) {
            const uint16_t *first = first_values(pass, OUTPUTS, kind, row);
            for (size_t i = 0, width = pass->y.widths[kind]; i < width; i++)
                pass->expected[kind][row * width + i] = (struct expectation){float_of(first[i]), 0};
        }
        for (size_t i = 0; i < rig->linear_count; i++)
            add_expected(pass, adapter, &rig->linears[i], row);
    }
}

void pass_reset(struct pass *pass)
{
    activations_fill(pass, &pass->y, OUTPUTS);
}

static kv_operand operand_of(const struct pass *pass, const struct activations *array, uint32_t kind,
                             size_t dim)
{
    return (kv_operand){array->device + array->starts[kind],
                        KV_BF16,
                        all_rows(pass),
                        1,
                        dim,
                        .token_stride = (int64_t)(array->widths[kind] * sizeof *array->device)};
}

void pass_apply(const struct pass *pass)
{
    const struct rig *rig = pass->rig;
    for (const struct linear *linear = rig->linears; linear < rig->linears + rig->linear_count; linear++) {
        kv_lora_call call = {sizeof call, .x = operand_of(pass, &pass->x, linear->kind, linear->in),
                             .y = operand_of(pass, &pass->y, linear->kind, linear->out)};
        exit_on_failure(kv_lora_apply(rig->batch, linear->layer, linear->module, &call, rig->stream));
    }
}

uint64_t pass_check(struct pass *pass)
{
    const struct activations *y = &pass->y;
    if (y->device != y->host)
        gpu_download(y->host, y->device, y->values * sizeof *y->host);
    uint64_t wrong = 0;
    for (uint32_t kind = 0; kind < LINEAR_MODULES; kind++)
        for (size_t row = 0, width = y->widths[kind]; width && row < all_rows(pass); row++) {
            const uint16_t *found = y->host + y->starts[kind] + row * width;
            const struct expectation *expected = pass->expected[kind] + distinct_row(pass, row) * width;
            for (size_t i = 0; i < width; i++)
                wrong += !(fabsf(float_of(found[i]) - expected[i].value) <= expected[i].tolerance);
        }
    return wrong;
}
