/* The exchange file of kv-exchange(5), read and written a segment at a time. */
#ifndef KV_STORE_EXCHANGE_H
#define KV_STORE_EXCHANGE_H

#include "base/files.h"
#include "device/digest.h"
#include "store/id_tensors.h"

/* Segments of a file are this large at most, unless one token of a layer is larger. */
#define KV_SLAB_BYTES (4 * KV_MIB)

/* Where one role of one layer lies in the file. Strides count bytes. */
struct kv_stored {
    bool present;
    uint64_t offset;
    struct kv_table slots; /* without pages */
    uint64_t head_stride;
    uint64_t token_stride; /* 0 where one scale stands for all tokens */
};

struct kv_exchange {
    struct kv_safetensors container;
    kv_layout model;
    struct kv_share share; /* what the file holds, and its dtype */
    struct kv_shape shape;
    char id[KV_LABEL_BYTES];     /* as recorded, or "" */
    char digest[KV_LABEL_BYTES]; /* as recorded, or "" */
    char rank[KV_LABEL_BYTES];   /* as recorded in a file that holds one rank's part, or "" */
    int input;
    struct kv_draft output;
    struct kv_id_tensors ids;
    struct kv_stored stored[KV_MAX_LAYERS][KV_ROLES];
};

struct kv_tensor_name {
    char text[64];
};

/* `index` is that of the model's layer. */
struct kv_tensor_name kv_exchange_name(const struct kv_layer *layer, uint32_t index, kv_role role);

static inline bool kv_is_exchange_name(const char *path)
{
    return kv_ends_with(path, ".safetensors");
}

kv_status kv_exchange_allocate(struct kv_exchange **file);
void kv_exchange_close(struct kv_exchange *file);

/* The `file` part of a descriptor; NULL when memory runs out. */
json_t *kv_exchange_to_json(const struct kv_exchange *file);

/* All that the file holds, as a route to itself. */
struct kv_route kv_exchange_route(const struct kv_exchange *file);

/* Gets a segment and a buffer for it. */
typedef kv_status kv_slab_task(void *context, const struct kv_segment *segment, void *buffer);

/* Cuts a rank's route to itself into segments that can serve as slabs. */
kv_status kv_for_each_slab(const struct kv_route *route, kv_slab_task *task, void *context);

/* Reads the header from file->input. */
kv_status kv_exchange_open(struct kv_exchange *file, uint64_t size);

/* Whether it records its geometry, which must else be inferred from its tensors. */
bool kv_exchange_has_geometry(const struct kv_exchange *file);

/* Checks the file against the model; without one, takes the geometry from the file. */
kv_status kv_exchange_settle(struct kv_exchange *file, const kv_layout *model);
kv_status kv_exchange_read(const struct kv_exchange *file, const struct kv_segment *segment, void *buffer);

/* Compares the sum of all segments with the recorded digest, if there is one. */
kv_status kv_exchange_check_digest(const struct kv_exchange *file, uint64_t sum);

/* The caller has set `model`, `share`, `shape`, `id` and `rank`. The file will hold only the given roles. */
kv_status kv_exchange_create(struct kv_exchange *file, const char *path, unsigned roles);
kv_status kv_exchange_write(const struct kv_exchange *file, const struct kv_segment *segment, void *buffer);
kv_status kv_exchange_publish(struct kv_exchange *file, uint64_t sum);

#endif
