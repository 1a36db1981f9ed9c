/* A tool adds to a descriptor by way of its JSON tree. A function that cannot go on exits. */
#ifndef KV_BIN_TREES_H
#define KV_BIN_TREES_H

#include <jansson.h>
#include <kv/kv.h>

json_t *take_tree(kv_descriptor *descriptor); /* consumes the descriptor */
json_t *tree_of(const kv_descriptor *descriptor);
kv_descriptor *descriptor_of(const json_t *tree);

/* Returns an exit code. */
int print_tree(const json_t *tree);

#endif
