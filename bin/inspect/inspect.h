/* The parts of kv-inspect. Those that give an int give an exit code, and any may exit. */
#ifndef KV_BIN_INSPECT_H
#define KV_BIN_INSPECT_H

#include "common/layout_flags.h"
#include "common/output.h"
#include "common/table.h"
#include "common/trees.h"

/* sources.c. Takes "-" for standard input. */
int open_file(const char *path);
void close_file(int fd);
const char *file_title(const char *path);

/* An array of names. */
json_t *running_pools(void);

/* pair.c */
int describe_pair(char **names, bool plan, bool from_states);

/* diff.c */
int describe_difference(struct operands operands);

/* trtllm.c. Reads one state or two as trees, and settles the head counts that they leave open. */
void read_states(char *const *paths, size_t count, json_t **states);

/* trtllm_refusals.c. Sentences that say why TensorRT-LLM would not move a cache between two states. */
json_t *trtllm_refusals(const json_t *context, const json_t *generation);

/* The ranks over which a `cache` part splits its heads. */
uint32_t head_split(const json_t *cache);

/* prometheus.c. Takes each pool's descriptor, or null, under its name. */
void write_metrics(json_t *pools);

int print_metrics(struct operands sources);
int watch_pool(const char *name, double interval);

#endif
