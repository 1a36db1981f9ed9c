/* Writes a rank's share of an adapter's pieces into its pages. */
#include "adapter/contents.h"

#include "base/numbers.h"
#include "cpu/kernels.h"
#include "layout/dtype.h"

/* A share of this size would only push other things out of the processor's cache. */
#define STREAMED_BYTES (4 * KV_MIB)

struct filling {
    const kv_adapter *adapter;
    uint32_t rank;
    char *const *targets;
    bool streams;
};

/* `from` counts values of the piece, and `to` those of the target. */
static void put(const struct filling *filling, const struct kv_lora_piece *piece, uint64_t from, char *target,
                uint64_t to, uint64_t count)
{
    kv_dtype dtype = filling->adapter->model->dtype;
    kv_cpu_kernels()->rescale(piece->dtype, piece->values + from * kv_dtype_bytes(piece->dtype), dtype,
                              target + to * kv_dtype_bytes(dtype), count, piece->scale, filling->streams);
}

/* Of A, a rank has some columns of every line. */
static void put_columns(const struct filling *filling, const struct kv_lora_piece *piece, uint64_t in,
                        const struct kv_lora_side *side, char *matrix)
{
    for (uint64_t line = 0; line < piece->lines; line++)
        for (uint32_t i = 0; i < side->stretch_count; i++) {
            const struct kv_lora_stretch *stretch = &side->stretches[i];
            put(filling, piece, line * in + stretch->whole, matrix,
                (piece->first_line + line) * side->length + stretch->local, stretch->count);
        }
}

/* Of B and the magnitudes, it has some whole lines. */
static void put_lines(const struct filling *filling, const struct kv_lora_piece *piece, uint64_t line_values,
                      const struct kv_lora_side *side, char *matrix)
{
    struct kv_range here = {piece->first_line, piece->first_line + piece->lines};
    for (uint32_t i = 0; i < side->stretch_count; i++) {
        const struct kv_lora_stretch *stretch = &side->stretches[i];
        struct kv_range both =
            kv_range_intersect(here, (struct kv_range){stretch->whole, stretch->whole + stretch->count});
        if (kv_range_length(both))
            put(filling, piece, (both.first - here.first) * line_values, matrix,
                (both.first - stretch->whole + stretch->local) * line_values,
                kv_range_length(both) * line_values);
    }
}

static kv_status fill_piece(void *context, const struct kv_lora_piece *piece)
{
    const struct filling *filling = context;
    const kv_lora_model *model = filling->adapter->model;
    const struct kv_lora_row *row = &filling->adapter->rows[piece->row];
    char *matrix = filling->targets[piece->row];
    struct kv_lora_cut cut;
    if (!matrix || !kv_site_cut(model, filling->rank, row->layer, row->module, &cut))
        return KV_OK;

    uint64_t a = (uint64_t)row->rank * cut.in.length;
    uint64_t b = (uint64_t)row->rank * cut.out.length;
    uint64_t before = piece->matrix == KV_MATRIX_A ? piece->expert * a
                      : piece->matrix == KV_MATRIX_B
                          ? cut.experts * a + piece->expert * b
                          : cut.experts * (a + b) + (uint64_t)piece->expert * cut.out.length;
    matrix += before * kv_dtype_bytes(model->dtype);

    if (piece->matrix == KV_MATRIX_A)
        put_columns(filling, piece, kv_site_find(model, row->layer, row->module)->in, &cut.in, matrix);
    else
        put_lines(filling, piece, piece->matrix == KV_MATRIX_B ? row->rank : 1, &cut.out, matrix);
    if (filling->streams)
        kv_cpu_kernels()->fence();
    return KV_OK;
}

kv_status kv_adapter_fill(kv_adapter *adapter, struct kv_workers *workers, uint32_t rank,
                          char *const *targets)
{
    struct kv_range leaves = {adapter->leaf_count, 0};
    uint64_t values = 0;
    for (size_t i = 0; i < adapter->row_count; i++) {
        const struct kv_lora_row *row = &adapter->rows[i];
        struct kv_lora_cut cut;
        if (!targets[i] || !kv_site_cut(adapter->model, rank, row->layer, row->module, &cut))
            continue;
        struct kv_range own = kv_adapter_site(adapter, row->layer, row->module)->leaves;
        leaves = (struct kv_range){kv_min(leaves.first, own.first), kv_max(leaves.end, own.end)};
        values += ((uint64_t)cut.in.length + cut.out.length) * cut.experts * row->rank;
    }
    struct filling filling = {adapter, rank, targets,
                              values * kv_dtype_bytes(adapter->model->dtype) >= STREAMED_BYTES};
    return kv_adapter_visit_some(adapter, workers, leaves, fill_piece, &filling);
}
