/* The inside of an adapter: its rows, and their values in pieces. */
#ifndef KV_ADAPTER_ADAPTER_H
#define KV_ADAPTER_ADAPTER_H

#include "adapter/model.h"
#include "base/workers.h"

enum kv_matrix { KV_MATRIX_A, KV_MATRIX_B, KV_MATRIX_MAGNITUDES, KV_MATRICES };

/* Adjacent, whole lines of one expert's matrix, few enough to stay in a core's cache. A line of A has `in`
 * values, one of B `rank`, and one of the magnitudes a single one. The values need not be aligned. */
struct kv_lora_piece {
    uint32_t row;
    enum kv_matrix matrix;
    uint32_t expert;
    uint32_t first_line;
    uint32_t lines;
    kv_dtype dtype;
    float scale; /* still to be applied; 1 but for B */
    const char *values;
};

typedef kv_status kv_lora_piece_visitor(void *context, const struct kv_lora_piece *piece);

const kv_lora_model *kv_adapter_model(const kv_adapter *adapter);
const struct kv_lora_row *kv_adapter_rows(const kv_adapter *adapter, size_t *count);

/* Each call needs one more kv_adapter_free. */
kv_adapter *kv_adapter_keep(kv_adapter *adapter);

/* kv_adapter_open in two halves. The first checks the names and shapes, and keeps its own model. Values that
 * it can leave in their file, it does; the adapter then has no hash yet, and belongs to one thread. */
kv_status kv_adapter_survey(const kv_lora_model *model, const char *path, const kv_adapter_options *options,
                            kv_adapter **adapter);
kv_status kv_adapter_read(kv_adapter *adapter, struct kv_workers *workers);
bool kv_adapter_is_read(const kv_adapter *adapter);

/* Visits every piece once, from several threads. For an adapter that has been read, only the visitor can
 * fail. Otherwise this reads, checks and hashes each piece on the way, and keeps none of them; so a file
 * reaches the pages in one pass, and then the adapter has its hash. */
kv_status kv_adapter_visit(kv_adapter *adapter, struct kv_workers *workers, kv_lora_piece_visitor *visit,
                           void *context);

/* Writes one rank's share in the pages' dtype. `targets` has where each row starts, or NULL to leave it out.
 * Fails only as kv_adapter_visit does. */
kv_status kv_adapter_fill(kv_adapter *adapter, struct kv_workers *workers, uint32_t rank,
                          char *const *targets);

#endif
