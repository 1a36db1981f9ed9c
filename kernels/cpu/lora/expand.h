/* y += B * shrunk. B has an output's weights side by side, so a panel of it is first transposed into floats,
 * with an output in each lane. That serves all rows of the group, and leaves no sums across lanes. */
#ifndef KV_KERNELS_CPU_LORA_EXPAND_H
#define KV_KERNELS_CPU_LORA_EXPAND_H

#include "cpu/lora/vector.h"

#define PANEL_WIDTH 4 /* vectors */
#define PANEL_OUTPUTS ((size_t)PANEL_WIDTH * LANES)
#define PANEL_RANKS 64
#define COLUMN_BYTES (QUAD * sizeof(uint32_t)) /* that load_columns takes from a row */

#ifndef B_AHEAD
#define B_AHEAD 4096 /* bytes by which prefetches lead */
#endif
#define Y_AHEAD 256

_Static_assert(KV_LORA_OUTPUT_STEP % PANEL_OUTPUTS == 0, "a range of outputs is made of whole panels");

/* Its outputs are in the order in which y loads. */
struct panel {
    vector weights[PANEL_RANKS][PANEL_WIDTH];
    vector sums[KV_LORA_GROUP_ROWS][PANEL_WIDTH];
    size_t first_output;
    size_t outputs;
    size_t first_rank;
    size_t ranks;
};

SPECIALIZED void transpose_columns(kv_dtype dtype, const char *rows, size_t stride, vector *to)
{
    words columns[QUAD];
    load_columns(rows, stride, columns);
    UNROLLED for (size_t j = 0; j < QUAD; j++)
    {
        if (dtype == KV_F32) {
            to[j * PANEL_WIDTH] = (vector)columns[j];
        } else {
            struct pair both = dtype == KV_BF16 ? split_bf16(columns[j]) : split_f16(columns[j]);
            to[2 * j * PANEL_WIDTH] = both.half[0];
            to[(2 * j + 1) * PANEL_WIDTH] = both.half[1];
        }
    }
}

/* Where a row ends within a load, what follows it lands in ranks that are not used. */
SPECIALIZED void transpose(kv_dtype dtype, const struct kv_lora_group *group, bool evens_first,
                           struct panel *panel)
{
    size_t width = kv_dtype_bytes(dtype);
    size_t stride = group->rank * width;
    const char *b = group->b + panel->first_output * stride;
    uintptr_t ahead =
        (uintptr_t)b + kv_max(B_AHEAD, PANEL_OUTPUTS * stride) + PANEL_OUTPUTS * panel->first_rank * width;
    for (size_t i = 0; i < PANEL_WIDTH; i++) {
        const char *rows =
            b + (evens_first ? i / 2 * PAIR + i % 2 : i * LANES) * stride + panel->first_rank * width;
        for (size_t rank = 0, ranks = panel->ranks; rank < ranks; rank += COLUMN_BYTES / width) {
            UNROLLED for (size_t line = 0; line < LANES * COLUMN_BYTES / KV_CACHE_LINE;
                          line++, ahead += KV_CACHE_LINE) prefetch((const char *)ahead);
            transpose_columns(dtype, rows + rank * width, stride << evens_first, &panel->weights[rank][i]);
        }
    }
}

static void transpose_edge(kv_dtype dtype, const struct kv_lora_group *group, bool evens_first,
                           struct panel *panel)
{
    float row[PANEL_RANKS];
    memset(panel->weights, 0, panel->ranks * sizeof *panel->weights);
    for (size_t i = 0; i < panel->outputs; i++) {
        size_t first = (panel->first_output + i) * group->rank + panel->first_rank;
        size_t place = evens_first ? i / PAIR * PAIR + i % 2 * LANES + i % PAIR / 2 : i;
        kv_cpu_kernels()->widen(dtype, group->b + first * kv_dtype_bytes(dtype), row, panel->ranks, 1);
        for (size_t rank = 0; rank < panel->ranks; rank++)
            panel->weights[rank][place / LANES][place % LANES] = row[rank];
    }
}

static void fill_panel(const struct kv_lora_job *job, const struct kv_lora_group *group, struct panel *panel)
{
    size_t width = kv_dtype_bytes(job->dtype);
    size_t last_row = (panel->first_output + PANEL_OUTPUTS - 1) * group->rank + panel->first_rank;
    size_t reach = last_row * width + kv_round_up(panel->ranks * width, COLUMN_BYTES);
    if (reach <= (size_t)job->out * group->rank * width)
        FOR_DTYPE(transpose, job->dtype, group, loads_evens_first(job->y_dtype), panel);
    else
        transpose_edge(job->dtype, group, loads_evens_first(job->y_dtype), panel);
}

SPECIALIZED void multiply_rows(size_t height, const struct kv_lora_group *group, size_t row,
                               struct panel *panel)
{
    size_t stride = kv_shrunk_stride(group->rank);
    const float *shrunk = group->shrunk + row * stride + panel->first_rank;
    vector *kept = (vector *)&panel->sums[row];
    vector sums[EXPAND_HEIGHT * PANEL_WIDTH];
    UNROLLED for (size_t i = 0; i < height * PANEL_WIDTH; i++) sums[i] = splat(0);
    if (panel->first_rank)
        UNROLLED for (size_t i = 0; i < height * PANEL_WIDTH; i++) sums[i] = kept[i];
    for (size_t rank = 0; rank < panel->ranks; rank++)
        UNROLLED for (size_t i = 0; i < height * PANEL_WIDTH; i++) sums[i] +=
            panel->weights[rank][i % PANEL_WIDTH] * splat(shrunk[i / PANEL_WIDTH * stride + rank]);
    UNROLLED for (size_t i = 0; i < height * PANEL_WIDTH; i++) kept[i] = sums[i];
}

SPECIALIZED void add_sums(kv_dtype dtype, const vector sums[PANEL_WIDTH], char *y)
{
    UNROLLED for (size_t i = 0; i < PANEL_WIDTH; i += 2, y += PAIR * kv_dtype_bytes(dtype))
    {
        struct pair values = load_pair(dtype, y);
        store_pair(dtype, (struct pair){{values.half[0] + sums[i], values.half[1] + sums[i + 1]}}, y);
    }
}

SPECIALIZED void add_rows(kv_dtype dtype, const struct kv_lora_group *group, size_t first_row, size_t height,
                          const struct panel *panel)
{
    size_t width = kv_dtype_bytes(dtype);
    for (size_t row = first_row; row < first_row + height; row++) {
        char *y = group->rows[row].y + panel->first_output * width;
        if (panel->outputs == PANEL_OUTPUTS) {
            UNROLLED for (size_t line = 0; line < PANEL_OUTPUTS * width; line += KV_CACHE_LINE)
                prefetch((const char *)((uintptr_t)y + Y_AHEAD + line));
            add_sums(dtype, panel->sums[row], y);
        } else {
            char spare[PANEL_OUTPUTS * sizeof(float)] = {0};
            add_sums(dtype, panel->sums[row], memcpy(spare, y, panel->outputs * width));
            memcpy(y, spare, panel->outputs * width);
        }
    }
}

static void expand_panel(const struct kv_lora_job *job, const struct kv_lora_group *group,
                         struct panel *panel)
{
    fill_panel(job, group, panel);
    for (size_t row = 0; row < group->count; row += EXPAND_HEIGHT) {
        size_t height = kv_min(EXPAND_HEIGHT, group->count - row);
        FOR_HEIGHT(multiply_rows, height, EXPAND_HEIGHT, group, row, panel);
        if (panel->first_rank + panel->ranks == group->rank)
            FOR_DTYPE(add_rows, job->y_dtype, group, row, height, panel);
    }
}

static void expand(const struct kv_lora_job *job, const struct kv_lora_group *group, struct kv_range outputs)
{
    struct panel panel;
    for (size_t output = outputs.first; output < outputs.end; output += PANEL_OUTPUTS)
        for (size_t rank = 0; rank < group->rank; rank += PANEL_RANKS) {
            panel.first_output = output;
            panel.outputs = kv_min(PANEL_OUTPUTS, outputs.end - output);
            panel.first_rank = rank;
            panel.ranks = kv_min(PANEL_RANKS, group->rank - rank);
            expand_panel(job, group, &panel);
        }
}

#endif
