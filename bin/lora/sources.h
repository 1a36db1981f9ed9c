/* The adapters that lora-load's operands stand for, each with its task id. */
#ifndef KV_BIN_LORA_SOURCES_H
#define KV_BIN_LORA_SOURCES_H

#include "common/cli.h"

struct source {
    char *path;
    char *task; /* NULL for a nameless one, unless one was given */
};

struct sources {
    struct source *all;
    size_t count;
    int code; /* the exit code, after a complaint about what could not be listed */
};

/* Standard input, or a shell's <(...). */
bool is_nameless(const char *path);

/* With a `task`, the one operand is one adapter. Otherwise ids come from names, and a folder may hold many.
 */
struct sources list_sources(struct operands operands, const char *task);
void free_sources(struct sources *sources);

#endif
