/* Shows descriptors to people. */
#ifndef KV_BIN_TABLE_H
#define KV_BIN_TABLE_H

#include <jansson.h>
#include <stdbool.h>

/* `descriptor` is JSON text. */
void print_tables(const char *descriptor);

/* The same from a tree, and without a blank line after what was printed before. */
void print_parts(const json_t *root);

/* The rest serves the files that draw one part each. A field that is absent reads as 0 or "". */
double number_at(const json_t *object, const char *key);
const char *text_at(const json_t *object, const char *key);
bool is_true(const json_t *object, const char *key);

struct cell {
    char text[32];
};

struct cell size_cell(double bytes);
struct cell count_cell(double count);
struct cell ranks_cell(size_t first, size_t end);
struct cell bar_cell(double used, double total);

void print_label(const char *label);
void print_row(const char *label, const char *format, ...) __attribute__((format(printf, 2, 3)));
void print_if_present(const char *label, const json_t *object, const char *key);

/* Leaves out what could steer a terminal. */
void print_text(const char *text);

void print_cache(const json_t *cache);
void print_sizes(const json_t *sizes);
void print_other_room(const json_t *part); /* of `sizes` or `pool`, beside the tokens */
void print_plan(const json_t *plan);
void print_differences(const json_t *differences);
void print_file(const json_t *file);
void print_diff(const json_t *diff);
void print_pool(const json_t *pool);
void print_lora(const json_t *lora);
void print_adapter(const json_t *adapter);
void print_task(const json_t *task);
void print_rates(const json_t *rates);
void print_system(const json_t *part);
void print_trtllm(const json_t *part);

#endif
