/* PEFT's rank_pattern and alpha_pattern: numbers under Python's regular expressions. The first that matches
 * the end of a module's name, from just after a dot or from the start, gives that module's number. */
#ifndef KV_ADAPTER_PATTERNS_H
#define KV_ADAPTER_PATTERNS_H

#include <jansson.h>
#include <kv/status.h>

struct kv_patterns;

/* `object` may be NULL, and must outlive them. *patterns is to be freed even after a failure. */
kv_status kv_patterns_compile(json_t *object, struct kv_patterns **patterns);
void kv_patterns_free(struct kv_patterns *patterns);

/* Leaves *number alone if none matches. */
kv_status kv_patterns_find(struct kv_patterns *patterns, const char *name, double *number);

#endif
