/* Adapters whose values follow from a seed. They are eighths, which every dtype of pages holds exactly. */
#ifndef KV_TESTS_LORA_WEIGHTS_H
#define KV_TESTS_LORA_WEIGHTS_H

#include "adapter/adapter.h"
#include "c/support.h"

#define MOST_ROWS 32

struct weights {
    uint32_t seed;
    float scale;
    size_t count;
    struct kv_lora_row rows[MOST_ROWS];
    kv_adapter *adapter;
    char folder[32]; /* "" until they are saved */
};

/* These are of the rig's model, and last until the rig is closed. Each call has a new seed. */
struct weights *weights_of_rows(const struct kv_lora_row *rows, size_t count, float scale);
struct weights *weights_of_rank(uint32_t rank);   /* for every module of every layer */
struct weights *weights_of_pages(uint32_t pages); /* in the rig's default model */
void free_all_weights(void);

/* As TensorRT-LLM's pair of files. Returns their folder. */
const char *weights_path(struct weights *weights);

/* Makes the last value in the files NaN, which only a reading of all of them can find. */
void weights_spoil(struct weights *weights);

/* NULL if they leave the module alone. */
const struct kv_lora_row *weights_row(const struct weights *weights, uint32_t layer, uint32_t module);

/* Of the rank's share, and with the scale. A line is an index of the row's rank in A, and an output
 * otherwise. */
float share_value(const struct weights *weights, const struct kv_lora_row *row, enum kv_matrix matrix,
                  uint32_t expert, uint32_t line, uint32_t column);

/* The values, pointers and ranks that are not the weights'. Any thread may call these. */
size_t count_wrong_in_table(const struct weights *weights, const kv_lora_table *table);
size_t count_wrong_in_row(const struct weights *weights, const struct kv_lora_row *row, const char *on_host);

#endif
