/* The tensors of a member that holds a part. They have the names that an exchange file gives them. */
#include "store/archive/format.h"
#include "store/exchange.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static struct kv_tensor_name name_of(const struct kv_part *part, const kv_layout *model, kv_role role)
{
    return kv_exchange_name(&model->layers[part->layer], model->model_layer[part->layer], role);
}

void kv_part_add_tensors(const struct kv_part *part, const kv_layout *model, struct kv_safetensors *file)
{
    for (unsigned width = sizeof(float); width > 0; width /= 2)
        for (kv_role role = 0; role < KV_ROLES; role++) {
            struct kv_row row = kv_part_row(part, model, role);
            const uint64_t shape[] = {model->layers[part->layer].kv_heads, kv_range_length(part->tokens),
                                      row.dim};
            if (row.dim && kv_dtype_bytes(row.dtype) == width)
                kv_safetensors_add(file, name_of(part, model, role).text,
                                   kv_safetensors_dtype_name(row.dtype), KV_COUNT(shape), shape);
        }
}

static kv_status find(const struct kv_part *part, const kv_layout *model, const struct kv_safetensors *file,
                      kv_role role, struct kv_tensor *tensor)
{
    kv_status status = kv_safetensors_find(file, name_of(part, model, role).text, tensor);
    return status == KV_NOT_FOUND ? KV_INVALID : status;
}

static kv_status place_role(struct kv_part *part, const kv_layout *model, const struct kv_safetensors *file,
                            kv_role role)
{
    struct kv_row row = kv_part_row(part, model, role);
    const uint64_t shape[] = {model->layers[part->layer].kv_heads, kv_range_length(part->tokens), row.dim};
    struct kv_tensor tensor;
    KV_TRY(find(part, model, file, role, &tensor));
    if (kv_safetensors_dtype(tensor.dtype) != row.dtype || tensor.rank != KV_COUNT(shape) ||
        memcmp(tensor.shape, shape, sizeof shape) != 0)
        return kv_fail(KV_INVALID, "%s is %.20s %s, and must be %s [%" PRIu64 ", %" PRIu64 ", %u]",
                       name_of(part, model, role).text, tensor.dtype, kv_tensor_shape_text(&tensor).text,
                       kv_safetensors_dtype_name(row.dtype), shape[0], shape[1], row.dim);
    if (tensor.offset % kv_dtype_bytes(row.dtype))
        return kv_fail(KV_INVALID, "%s is not aligned to its dtype", name_of(part, model, role).text);
    part->offsets[role] = tensor.offset;
    return KV_OK;
}

static kv_status check_first_token(const struct kv_part *part, const struct kv_safetensors *file)
{
    char expected[24];
    snprintf(expected, sizeof expected, "%" PRIu64, part->tokens.first);
    const char *found =
        json_string_value(json_object_get(json_object_get(file->header, KV_METADATA), "first_token"));
    if (!found || strcmp(found, expected) != 0)
        return kv_fail(KV_INVALID, "first_token is %.24s, and must be %s", found ? found : "missing",
                       expected);
    return KV_OK;
}

kv_status kv_part_find_tensors(struct kv_part *part, const kv_layout *model,
                               const struct kv_safetensors *file)
{
    struct kv_tensor keys;
    KV_TRY(find(part, model, file, KV_KEY, &keys));
    KV_TRY(check_first_token(part, file));
    if (keys.shape[1] > 0 && keys.shape[1] < kv_range_length(part->tokens))
        part->tokens.end = part->tokens.first + keys.shape[1];
    for (kv_role role = 0; role < KV_ROLES; role++)
        if (kv_part_row(part, model, role).dim)
            KV_TRY(place_role(part, model, file, role));
    return KV_OK;
}
