/* What descriptors say of files. These work in the manner of kv_json_with. */
#ifndef KV_STORE_FILE_JSON_H
#define KV_STORE_FILE_JSON_H

#include "base/json_fields.h"

/* The `file` part. */
static inline json_t *kv_archive_to_json(uint64_t bytes, const char *compression)
{
    json_t *file = kv_json_with_count(kv_json_with_label(json_object(), "format", "archive"), "bytes", bytes);
    return kv_json_with_label(file, "compression", compression);
}

/* Adds that, with a pool's sequences inside it, or else the only one as `seq`. Borrows `sequences`. */
static inline json_t *kv_json_with_file(json_t *root, json_t *file, json_t *sequences, bool holds_pool)
{
    if (holds_pool)
        file = kv_json_with(file, "sequences", json_incref(sequences));
    else
        root = kv_json_with(root, "seq", json_incref(json_array_get(sequences, 0)));
    return kv_json_with(root, "file", file);
}

#endif
