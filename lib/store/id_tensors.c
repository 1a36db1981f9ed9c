#include "store/id_tensors.h"

#include "base/error.h"
#include "layout/layout.h"

#include <stdlib.h>
#include <string.h>

void kv_id_tensors_add(struct kv_safetensors *file, const struct kv_ids *ids)
{
    if (ids->count)
        kv_safetensors_add(file, "tokens", ids->width == sizeof(int64_t) ? "I64" : "I32", 1,
                           &(uint64_t){ids->count});
    if (ids->key_count)
        kv_safetensors_add(file, "extra_keys", "U8", 2, (uint64_t[]){ids->key_count, sizeof *ids->keys});
}

static kv_status make_room(const struct kv_tensor *tensor, struct kv_id_array *array)
{
    *array = (struct kv_id_array){malloc(tensor->bytes + 1), tensor->offset, tensor->bytes};
    return array->at ? KV_OK : kv_fail_memory();
}

static kv_status find_values(const struct kv_safetensors *file, struct kv_id_array *array, struct kv_ids *ids)
{
    struct kv_tensor values;
    KV_TRY(kv_safetensors_find(file, "tokens", &values));
    bool integers = strcmp(values.dtype, "I32") == 0 || strcmp(values.dtype, "I64") == 0;
    if (!integers || !(values.rank == 1 || (values.rank == 2 && values.shape[0] == 1)) ||
        values.elements > KV_MAX_TOKENS)
        return kv_fail(KV_INVALID, "the tensor tokens is %.20s %s, and must be I32 or I64 [tokens]",
                       values.dtype, kv_tensor_shape_text(&values).text);
    KV_TRY(make_room(&values, array));
    ids->width = kv_safetensors_width(values.dtype);
    ids->count = (uint32_t)values.elements;
    ids->values = array->at;
    return KV_OK;
}

static kv_status find_keys(const struct kv_safetensors *file, struct kv_id_array *array, struct kv_ids *ids)
{
    struct kv_tensor keys;
    KV_TRY(kv_safetensors_find(file, "extra_keys", &keys));
    if (strcmp(keys.dtype, "U8") != 0 || keys.rank != 2 || keys.shape[0] > KV_MAX_EXTRA_KEYS ||
        keys.shape[1] != sizeof(kv_extra_key))
        return kv_fail(KV_INVALID, "the tensor extra_keys is %.20s %s, and must be U8 [up to %u keys, %zu]",
                       keys.dtype, kv_tensor_shape_text(&keys).text, KV_MAX_EXTRA_KEYS, sizeof(kv_extra_key));
    KV_TRY(make_room(&keys, array));
    ids->key_count = (uint32_t)keys.shape[0];
    ids->keys = array->at;
    return KV_OK;
}

kv_status kv_id_tensors_find(const struct kv_safetensors *file, struct kv_id_tensors *tensors,
                             struct kv_ids *ids)
{
    *ids = (struct kv_ids){0};
    if (json_object_get(file->header, "tokens"))
        KV_TRY(find_values(file, &tensors->of[0], ids));
    return json_object_get(file->header, "extra_keys") ? find_keys(file, &tensors->of[1], ids) : KV_OK;
}

void kv_id_tensors_free(struct kv_id_tensors *tensors)
{
    for (size_t i = 0; i < KV_ID_ARRAYS; i++)
        free(tensors->of[i].at);
    *tensors = (struct kv_id_tensors){0};
}
