/* Cuts an adapter's matrices into pieces. Their size in values is part of the hash, and can never change. */
#include "adapter/contents.h"

#include "base/numbers.h"
#include "layout/dtype.h"

#include <stdlib.h>

#define PIECE_VALUES 65536
#define PIECE_ALIGNMENT 64

/* Only counts them while the adapter has no room for its leaves. */
static void cut_matrix(kv_adapter *adapter, struct kv_leaf leaf, uint32_t lines)
{
    uint32_t most = (uint32_t)kv_max(PIECE_VALUES / kv_max(leaf.line_values, 1), 1);
    for (; leaf.first_line < lines; leaf.first_line += leaf.lines, adapter->leaf_count++) {
        leaf.lines = (uint32_t)kv_min(most, lines - leaf.first_line);
        if (!adapter->leaves)
            continue;
        uint64_t bytes = kv_round_up((uint64_t)leaf.lines * leaf.line_values * kv_dtype_bytes(leaf.dtype),
                                     PIECE_ALIGNMENT);
        adapter->leaves[adapter->leaf_count] = leaf;
        adapter->starts[adapter->leaf_count + 1] = adapter->starts[adapter->leaf_count] + bytes;
        adapter->longest_leaf = kv_max(adapter->longest_leaf, bytes);
    }
}

/* The zeros of an absent expert have the type and scale of the first that is there. */
static const struct kv_origin *first_present(const struct kv_site_contents *contents, uint32_t experts,
                                             enum kv_matrix matrix)
{
    uint32_t expert = 0;
    while (expert + 1 < experts && !contents->origins[expert][matrix].rank)
        expert++;
    return &contents->origins[expert][matrix];
}

static void cut_site(kv_adapter *adapter, const struct kv_site *site, const struct kv_site_contents *contents)
{
    struct kv_lora_row row = adapter->rows[contents->row];
    const uint32_t lines[KV_MATRICES] = {row.rank, site->out,
                                         row.flags & KV_ROW_HAS_MAGNITUDES ? site->out : 0};
    const uint32_t line_values[KV_MATRICES] = {site->in, row.rank, 1};

    for (enum kv_matrix matrix = KV_MATRIX_A; matrix < KV_MATRICES; matrix++) {
        const struct kv_origin *usual = first_present(contents, site->experts, matrix);
        for (uint32_t expert = 0; expert < site->experts; expert++) {
            const struct kv_origin *own = &contents->origins[expert][matrix];
            const struct kv_origin *origin = own->rank ? own : usual;
            struct kv_leaf leaf = {
                .row = row,
                .matrix = matrix,
                .expert = expert,
                .line_values = line_values[matrix],
                .dtype = origin->dtype,
                .scale = matrix == KV_MATRIX_B ? origin->scale : 1,
            };
            cut_matrix(adapter, leaf, lines[matrix]);
        }
    }
}

static void cut_sites(kv_adapter *adapter)
{
    const kv_lora_model *model = adapter->model;
    adapter->leaf_count = 0;
    for (size_t i = 0; i < (size_t)model->layout.depth * model->columns; i++) {
        adapter->sites[i].leaves.first = adapter->leaf_count;
        if (adapter->sites[i].origins)
            cut_site(adapter, &model->sites[i], &adapter->sites[i]);
        adapter->sites[i].leaves.end = adapter->leaf_count;
    }
}

kv_status kv_adapter_cut(kv_adapter *adapter)
{
    if (adapter->row_count == 0)
        return kv_fail(KV_INVALID, "the adapter has no weights%s, so it would do nothing",
                       json_array_size(adapter->skipped) ? " but those that are skipped" : "");
    KV_TRY(kv_lora_rows_check(adapter->model, adapter->rows, adapter->row_count));

    cut_sites(adapter);
    adapter->leaves = calloc(adapter->leaf_count + 1, sizeof *adapter->leaves);
    adapter->starts = calloc(adapter->leaf_count + 1, sizeof *adapter->starts);
    if (!adapter->leaves || !adapter->starts)
        return kv_fail_memory();
    cut_sites(adapter);
    return KV_OK;
}
