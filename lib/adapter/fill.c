/* Writes a rank's share of an adapter's pieces into its pages. */
#include "adapter/contents.h"

#include "base/numbers.h"
#include "cpu/kernels.h"
#include "layout/dtype.h"

struct filling {
    const kv_adapter *adapter;
    uint32_t rank;
    char *const *targets;
};

/* `from` counts values of the piece, and `to` those of the target. */
static void put(const struct kv_lora_piece *piece, uint64_t from, kv_dtype dtype, char *target, uint64_t to,
                uint64_t count)
{
    kv_cpu_kernels()->rescale(piece->dtype, piece->values + from * kv_dtype_bytes(piece->dtype), dtype,
                              target + to * kv_dtype_bytes(dtype), count, piece->scale);
}

/* Of A, a rank has some columns of every line. */
static void put_columns(const struct kv_lora_piece *piece, uint64_t in, const struct kv_lora_side *side,
                        kv_dtype dtype, char *matrix)
{
    for (uint64_t line = 0; line < piece->lines; line++)
        for (uint32_t i = 0; i < side->stretch_count; i++) {
            const struct kv_lora_stretch *stretch = &side->stretches[i];
            put(piece, line * in + stretch->whole, dtype, matrix,
                (piece->first_line + line) * side->length + stretch->local, stretch->count);
        }
}

/* Of B and the magnitudes, it has some whole lines. */
static void put_lines(const struct kv_lora_piece *piece, uint64_t line_values,
                      const struct kv_lora_side *side, kv_dtype dtype, char *matrix)
{
    struct kv_range here = {piece->first_line, piece->first_line + piece->lines};
    for (uint32_t i = 0; i < side->stretch_count; i++) {
        const struct kv_lora_stretch *stretch = &side->stretches[i];
        struct kv_range both =
            kv_range_intersect(here, (struct kv_range){stretch->whole, stretch->whole + stretch->count});
        if (kv_range_length(both))
            put(piece, (both.first - here.first) * line_values, dtype, matrix,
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

    const uint64_t values[KV_MATRICES] = {(uint64_t)row->rank * cut.in.length,
                                          (uint64_t)row->rank * cut.out.length, cut.out.length};
    for (enum kv_matrix earlier = KV_MATRIX_A; earlier < piece->matrix; earlier++)
        matrix += cut.experts * values[earlier] * kv_dtype_bytes(model->dtype);
    matrix += piece->expert * values[piece->matrix] * kv_dtype_bytes(model->dtype);

    if (piece->matrix == KV_MATRIX_A)
        put_columns(piece, kv_site_find(model, row->layer, row->module)->in, &cut.in, model->dtype, matrix);
    else
        put_lines(piece, piece->matrix == KV_MATRIX_B ? row->rank : 1, &cut.out, model->dtype, matrix);
    return KV_OK;
}

kv_status kv_adapter_fill(kv_adapter *adapter, struct kv_workers *workers, uint32_t rank,
                          char *const *targets)
{
    struct filling filling = {adapter, rank, targets};
    return kv_adapter_visit(adapter, workers, fill_piece, &filling);
}
