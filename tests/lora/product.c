#include "product.h"

#include <math.h>

/* Of the sum of the terms' magnitudes. Tensor cores take A * x in two halves of 16 bits. */
#define SUMMING_ERROR 0x1p-15

static void choose_experts(struct product *product, uint32_t experts)
{
    size_t count = (size_t)product->tokens * product->heads;
    product->experts = mirror_create(rig.pool, count * sizeof(int32_t));
    for (size_t i = 0; i < count; i++)
        ((int32_t *)(void *)product->experts.host)[i] = (int32_t)random_below(experts + 2) - 1;
    mirror_upload(&product->experts);
    product->call.experts = (const void *)product->experts.device;
}

static float *create_operand(const struct product *product, struct tensor *tensor, uint32_t heads,
                             kv_tp_split side)
{
    uint32_t dim = share_length(shape_of(product->module), side);
    float *values = random_rows((size_t)product->tokens * heads, dim);
    *tensor = tensor_create(rig.pool, product->dtype, product->tokens, heads, dim, product->spacing);
    tensor_put(tensor, values);
    mirror_upload(&tensor->memory);
    return values;
}

struct product product_from(struct product product)
{
    product.heads = product.heads ? product.heads : 1;
    product.dtype = product.dtype ? product.dtype : KV_F32;
    product.inputs = create_operand(&product, &product.x, product.shares_x ? 1 : product.heads, KV_SPLIT_IN);
    product.before = create_operand(&product, &product.y, product.heads, KV_SPLIT_OUT);
    product.call =
        (kv_lora_call){sizeof product.call, .x = tensor_operand(&product.x), tensor_operand(&product.y)};
    if (shape_of(product.module)->experts > 1)
        choose_experts(&product, shape_of(product.module)->experts);
    return product;
}

void product_free(struct product *product)
{
    tensor_free(&product->x);
    tensor_free(&product->y);
    if (product->experts.host)
        mirror_free(&product->experts);
    free(product->inputs);
    free(product->before);
}

void product_restore(const struct product *product)
{
    mirror_upload(&product->y.memory);
}

kv_status product_apply(const struct product *product, kv_lora_batch *batch, void *stream)
{
    return kv_lora_apply(batch, product->layer, product->module, &product->call, stream);
}

struct sum {
    double value;
    double magnitude;
};

/* Adds B * A * x to one head's outputs. */
static void add_update(const struct product *product, const struct weights *weights, size_t head,
                       struct sum *sums)
{
    const struct kv_lora_row *row = weights_row(weights, product->layer, product->module);
    uint32_t expert = product->experts.host ? ((const uint32_t *)(void *)product->experts.host)[head] : 0;
    if (!row || expert >= experts_of(shape_of(product->module)))
        return;
    const float *x =
        product->inputs + (product->shares_x ? head / product->heads : head) * product->x.operand.dim;
    for (uint32_t r = 0; r < row->rank; r++) {
        struct sum inner = {0};
        for (uint32_t i = 0; i < product->x.operand.dim; i++) {
            double term = (double)share_value(weights, row, KV_MATRIX_A, expert, r, i) * x[i];
            inner = (struct sum){inner.value + term, inner.magnitude + fabs(term)};
        }
        for (uint32_t i = 0; i < product->y.operand.dim; i++) {
            double b = share_value(weights, row, KV_MATRIX_B, expert, i, r);
            sums[i].value += b * inner.value;
            sums[i].magnitude += fabs(b) * inner.magnitude;
        }
    }
}

static size_t count_wrong_in_head(const struct product *product, const struct weights *weights, size_t head,
                                  const float *found)
{
    size_t dim = product->y.operand.dim;
    size_t wrong = 0;
    struct sum *sums = zeroed(dim * sizeof *sums);
    add_update(product, weights, head, sums);
    for (size_t i = 0; i < dim; i++) {
        double wanted = product->before[head * dim + i] + sums[i].value;
        double slack = sums[i].magnitude * SUMMING_ERROR + rounding_of(product->dtype, wanted, 0);
        wrong += !(fabs(found[head * dim + i] - wanted) <= (sums[i].magnitude > 0 ? slack : 0));
    }
    free(sums);
    return wrong;
}

size_t count_wrong_outputs(const struct product *product, const kv_lora_entry *entries,
                           const struct weights *const *weights, size_t count)
{
    size_t heads = (size_t)product->tokens * product->heads;
    float *found = zeroed(heads * product->y.operand.dim * sizeof *found);
    tensor_fetch(&product->x, NULL);
    tensor_fetch(&product->y, &product->y);
    tensor_get(&product->y, found);

    size_t wrong = 0;
    size_t head = 0;
    for (size_t entry = 0; entry < count; entry++)
        for (size_t end = head + entries[entry].rows * product->heads; head < end; head++)
            wrong += count_wrong_in_head(product, weights[entry], head, found);
    for (; head < heads; head++)
        wrong += count_wrong_in_head(product, NULL, head, found);
    free(found);
    return wrong;
}

void assert_product(const struct product *product, const struct weights *weights)
{
    assert_int_equal(count_wrong_outputs(product, &(kv_lora_entry){0, product->tokens}, &weights, 1), 0);
}
