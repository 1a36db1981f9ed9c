/* The part of DLPack's binary interface, major version 1, that the package uses. */
#ifndef KVTOOLS_DLPACK_ABI_H
#define KVTOOLS_DLPACK_ABI_H

#include <stdint.h>

#define DL_MAJOR 1
#define DL_MINOR 1 /* the first with fp8 */

#define DL_READ_ONLY 1U

struct dl_version {
    uint32_t major;
    uint32_t minor;
};

struct dl_tensor {
    void *data;
    int32_t device_type;
    int32_t device_id;
    int32_t axes;
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
    int64_t *shape;
    int64_t *strides; /* in elements; NULL for a compact array */
    uint64_t byte_offset;
};

struct dl_legacy {
    struct dl_tensor tensor;
    void *context;
    void (*deleter)(struct dl_legacy *self);
};

struct dl_versioned {
    struct dl_version version;
    void *context;
    void (*deleter)(struct dl_versioned *self);
    uint64_t flags;
    struct dl_tensor tensor;
};

/* The start of the table in a type's __dlpack_c_exchange_api__. */
struct dl_exchange {
    struct dl_version version;
    const struct dl_exchange *older;
    void *allocate;
    int (*export_without_ordering)(void *object, struct dl_versioned **managed);
};

#endif
