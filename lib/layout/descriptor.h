/* The inside of a descriptor. */
#ifndef KV_LAYOUT_DESCRIPTOR_H
#define KV_LAYOUT_DESCRIPTOR_H

#include <jansson.h>
#include <kv/descriptor.h>

#define KV_FORMAT_VERSION 1

/* The tree is never changed once it is wrapped, so descriptors may share parts of it. */
struct kv_descriptor {
    json_t *root;
};

/* {"kv": 1}, for the builders of base/json_fields.h to add to. */
json_t *kv_descriptor_root(void);

/* Consumes `root`, which is NULL if building it ran out of memory. `descriptor` may be NULL. */
kv_status kv_descriptor_wrap(json_t *root, kv_descriptor **descriptor);

/* Refuses a format that is newer than this library, or that requires a feature which it lacks. */
kv_status kv_format_check(uint64_t version, const char *required_feature);

/* The same, from the fields `kv` and `requires`. */
kv_status kv_format_check_json(const json_t *root);

#endif
