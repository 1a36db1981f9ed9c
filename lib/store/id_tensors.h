/* The tensors `tokens` and `extra_keys`, which exchange files and archives have alike. */
#ifndef KV_STORE_ID_TENSORS_H
#define KV_STORE_ID_TENSORS_H

#include "layout/ids.h"
#include "store/safetensors.h"

#define KV_ID_ARRAYS 2

struct kv_id_array {
    void *at;
    uint64_t offset; /* from the start of the file */
    uint64_t bytes;
};

/* All zeros is none. */
struct kv_id_tensors {
    struct kv_id_array of[KV_ID_ARRAYS];
};

/* The ids, and right after them the keys, where there are any. */
void kv_id_tensors_add(struct kv_safetensors *file, const struct kv_ids *ids);

/* Points `ids` at new arrays, which the caller is to fill from the file, and to free even after a failure. */
kv_status kv_id_tensors_find(const struct kv_safetensors *file, struct kv_id_tensors *tensors,
                             struct kv_ids *ids);
void kv_id_tensors_free(struct kv_id_tensors *tensors);

#endif
