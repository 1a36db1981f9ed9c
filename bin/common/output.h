/* Standard output: JSON Lines for programs, tables for people. */
#ifndef KV_BIN_OUTPUT_H
#define KV_BIN_OUTPUT_H

#include <kv/kv.h>

enum output_format { OUTPUT_AUTOMATIC, OUTPUT_JSON, OUTPUT_TABLE };

extern enum output_format output_format;

bool prints_tables(void);

/* Each flushes, so that the next tool can act at once, and returns an exit code. */
int print_descriptor(const kv_descriptor *descriptor);
int finish_output(void);

/* Whether a file of that name takes the place of what the tool would print. */
bool is_standard_output(const char *path);

/* Exits if an archive of that name would land on a terminal. */
void refuse_terminal(const char *path);

/* Reports a failed call, or else prints and frees the descriptor that it gave. */
int print_result(kv_status status, kv_descriptor *const *result);

#endif
