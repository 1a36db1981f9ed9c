/* y += B * shrunk for many rows, where arithmetic is the limit. A panel of B is transposed into floats once,
 * and then serves all rows of the group. */
#ifndef KV_KERNELS_CPU_LORA_PANEL_H
#define KV_KERNELS_CPU_LORA_PANEL_H

#include "cpu/lora/vector.h"

#define PANEL_WIDTH 4 /* vectors */
#define PANEL_OUTPUTS ((size_t)PANEL_WIDTH * LANES)
#define PANEL_RANKS 64

#define B_AHEAD 4096 /* bytes by which prefetches lead */
#define Y_AHEAD 256

_Static_assert(KV_LORA_OUTPUT_STEP % PANEL_OUTPUTS == 0, "a range of outputs is made of whole panels");

/* Its outputs are in the order in which y loads. */
struct panel {
    vector weights[PANEL_RANKS][PANEL_WIDTH];
    vector sums[KV_LORA_GROUP_ROWS][PANEL_WIDTH]; /* over the ranks before these */
    size_t first_output;
    size_t outputs;
    size_t first_rank;
    size_t ranks;
};

/* Where a row ends within a load, what follows it lands in ranks that are not used. */
SPECIALIZED void transpose(kv_dtype dtype, const struct kv_lora_group *group, bool evens_first,
                           struct panel *panel)
{
    size_t width = kv_dtype_bytes(dtype);
    size_t stride = group->rank * width;
    size_t step = COLUMN_BYTES / width; /* in ranks */
    const char *b = group->b + panel->first_output * stride;
    uintptr_t ahead =
        (uintptr_t)b + kv_max(B_AHEAD, PANEL_OUTPUTS * stride) + PANEL_OUTPUTS * panel->first_rank * width;
    for (size_t i = 0; i < PANEL_WIDTH; i++) {
        const char *rows =
            b + (evens_first ? i / 2 * PAIR + i % 2 : i * LANES) * stride + panel->first_rank * width;
        for (size_t rank = 0, ranks = panel->ranks; rank < ranks; rank += step) {
            UNROLLED for (size_t line = 0; line < LANES * COLUMN_BYTES / KV_CACHE_LINE;
                          line++, ahead += KV_CACHE_LINE) prefetch((const char *)ahead);
            words columns[QUAD];
            load_columns(rows + rank * width, stride << evens_first, columns);
            UNROLLED for (size_t j = 0; j < step; j++) panel->weights[rank + j][i] =
                weights_in(dtype, columns, j);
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

/* The rows of y tend to lie a power of two apart, so the first level can keep only those about to be used. */
SPECIALIZED void prefetch_y(const char *y, size_t bytes)
{
    UNROLLED for (size_t line = 0; line < bytes; line += KV_CACHE_LINE)
    {
        prefetch_near(y, line);
        prefetch((const char *)((uintptr_t)y + Y_AHEAD + line));
    }
}

SPECIALIZED void multiply_rows(size_t height, const float *shrunk, size_t stride, const struct panel *panel,
                               vector *sums)
{
    for (size_t rank = 0; rank < panel->ranks; rank++)
        UNROLLED for (size_t i = 0; i < height * PANEL_WIDTH; i++) sums[i] +=
            panel->weights[rank][i % PANEL_WIDTH] * splat(shrunk[i / PANEL_WIDTH * stride + rank]);
}

SPECIALIZED void add_sums(kv_dtype dtype, const vector sums[PANEL_WIDTH], char *y)
{
    UNROLLED for (size_t i = 0; i < PANEL_WIDTH; i += 2)
        add_to_pair(dtype, &sums[i], y + i * LANES * kv_dtype_bytes(dtype));
}

/* Takes `height` rows at a time from `row` on, and returns the first that is left over. */
SPECIALIZED size_t add_rows(size_t height, kv_dtype dtype, const struct kv_lora_group *group, size_t row,
                            size_t offset, struct panel *panel)
{
    size_t width = kv_dtype_bytes(dtype);
    size_t stride = kv_shrunk_stride(group->rank);
    bool is_first = panel->first_rank == 0;
    bool is_last = panel->first_rank + panel->ranks == group->rank;
    const float *shrunk = group->shrunk + panel->first_rank;
    const struct kv_lora_row *rows = group->rows;
    for (size_t count = group->count; row + height <= count; row += height) {
        vector *kept = (vector *)&panel->sums[row];
        vector sums[EXPAND_HEIGHT * PANEL_WIDTH];
        UNROLLED for (size_t i = 0; i < height; i++)
            prefetch_y(rows[row + i].y + offset, PANEL_OUTPUTS * width);
        UNROLLED for (size_t i = 0; i < height * PANEL_WIDTH; i++) sums[i] = splat(0);
        if (!is_first)
            UNROLLED for (size_t i = 0; i < height * PANEL_WIDTH; i++) sums[i] = kept[i];
        multiply_rows(height, shrunk + row * stride, stride, panel, sums);
        if (is_last)
            UNROLLED for (size_t i = 0; i < height; i++)
                add_sums(dtype, &sums[i * PANEL_WIDTH], rows[row + i].y + offset);
        else
            UNROLLED for (size_t i = 0; i < height * PANEL_WIDTH; i++) kept[i] = sums[i];
    }
    return row;
}

/* The panel's outputs are `offset` bytes into each row of y. */
SPECIALIZED void add_group(kv_dtype y_dtype, const struct kv_lora_group *group, size_t offset,
                           struct panel *panel)
{
    size_t row = add_rows(EXPAND_HEIGHT, y_dtype, group, 0, offset, panel);
    add_rows(1, y_dtype, group, row, offset, panel);
}

static void add_panel(kv_dtype y_dtype, const struct kv_lora_group *group, size_t offset, struct panel *panel)
{
    FOR_DTYPE(add_group, y_dtype, group, offset, panel);
}

/* Where y ends within the panel, a padded copy stands in for it. */
static void add_edge(kv_dtype y_dtype, const struct kv_lora_group *group, size_t offset, struct panel *panel)
{
    size_t bytes = panel->outputs * kv_dtype_bytes(y_dtype);
    float copies[KV_LORA_GROUP_ROWS][PANEL_OUTPUTS];
    struct kv_lora_row rows[KV_LORA_GROUP_ROWS];
    struct kv_lora_group padded = *group;
    padded.rows = rows;
    for (size_t i = 0; i < padded.count; i++)
        rows[i].y = memcpy(memset(copies[i], 0, sizeof *copies), group->rows[i].y + offset, bytes);
    add_panel(y_dtype, &padded, 0, panel);
    for (size_t i = 0; i < padded.count; i++)
        memcpy(group->rows[i].y + offset, copies[i], bytes);
}

static void expand_in_panels(const struct kv_lora_job *job, const struct kv_lora_group *group,
                             struct kv_range outputs)
{
    struct panel panel;
    for (size_t output = outputs.first; output < outputs.end; output += PANEL_OUTPUTS)
        for (size_t rank = 0; rank < group->rank; rank += PANEL_RANKS) {
            size_t offset = output * kv_dtype_bytes(job->y_dtype);
            panel.first_output = output;
            panel.outputs = kv_min(PANEL_OUTPUTS, outputs.end - output);
            panel.first_rank = rank;
            panel.ranks = kv_min(PANEL_RANKS, group->rank - rank);
            fill_panel(job, group, &panel);
            if (panel.outputs == PANEL_OUTPUTS)
                add_panel(job->y_dtype, group, offset, &panel);
            else
                add_edge(job->y_dtype, group, offset, &panel);
        }
}

#endif
