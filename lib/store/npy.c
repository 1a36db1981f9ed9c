#include "store/npy.h"

#include "base/files.h"
#include "base/numbers.h"
#include "base/text.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAGIC "\x93NUMPY"
#define MAGIC_BYTES 6
#define MAX_HEADER_BYTES 4096

static const char *after_spaces(const char *text)
{
    return text + strspn(text, " \t");
}

/* Where the value of a key begins; "" if there is none. */
static const char *value_of(const char *header, const char *key)
{
    const char *at = strstr(header, key);
    at = at ? strchr(at, ':') : NULL;
    return at ? after_spaces(at + 1) : "";
}

static kv_status read_dtype(const char *value, struct kv_tensor *tensor)
{
    static const struct {
        const char *descr;
        const char *dtype;
    } types[] = {{"<f4", "F32"},  {"<f2", "F16"}, {"|V2", "BF16"},
                 {"<V2", "BF16"}, {"<i4", "I32"}, {"<i8", "I64"}};
    bool is_quoted = *value == '\'' || *value == '"';
    for (size_t i = 0; is_quoted && i < KV_COUNT(types); i++)
        if (strncmp(value + 1, types[i].descr, 3) == 0 && value[4] == *value) {
            tensor->dtype = types[i].dtype;
            return KV_OK;
        }
    return kv_fail(KV_UNSUPPORTED,
                   "its dtype is %.*s, and must be little-endian float32, float16, V2, int32 or int64",
                   (int)kv_min(strcspn(value, ",}\n"), 20), value);
}

static kv_status read_shape(const char *value, struct kv_tensor *tensor)
{
    if (*value != '(')
        return kv_fail(KV_INVALID, "its header has no shape");
    tensor->elements = 1;
    for (value = after_spaces(value + 1); *value != ')'; value += strspn(value, "L, ")) {
        if (!isdigit((unsigned char)*value) || tensor->rank == KV_MAX_TENSOR_RANK)
            return kv_fail(KV_INVALID, "its shape must list at most %d sizes", KV_MAX_TENSOR_RANK);
        char *end;
        tensor->shape[tensor->rank] = strtoull(value, &end, 10);
        tensor->elements = kv_multiply(tensor->elements, tensor->shape[tensor->rank++]);
        value = end;
    }
    return KV_OK;
}

static kv_status read_header(int fd, uint64_t size, char header[MAX_HEADER_BYTES + 1], uint64_t *end)
{
    char start[MAGIC_BYTES + 6] = "";
    KV_TRY(kv_read_at(fd, start, kv_min(size, sizeof start), 0));
    if (memcmp(start, MAGIC, MAGIC_BYTES) != 0)
        return kv_fail(KV_INVALID, "%s", size ? "not a .npy file" : "the file is empty");
    int version = (unsigned char)start[MAGIC_BYTES];
    if (size >= sizeof start && (version < 1 || version > 3))
        return kv_fail(KV_UNSUPPORTED, "version %d of the .npy format is unknown", version);

    size_t length_bytes = version == 1 ? 2 : 4;
    uint32_t length = 0;
    memcpy(&length, start + MAGIC_BYTES + 2, length_bytes);
    if (length > MAX_HEADER_BYTES)
        return kv_fail(KV_INVALID, "its header of %u bytes is too long for a plain array", length);
    *end = MAGIC_BYTES + 2 + length_bytes + length;
    if (*end > size)
        return kv_fail(KV_DAMAGED, "the file is cut short inside its header");
    header[length] = '\0';
    return kv_read_at(fd, header, length, *end - length);
}

kv_status kv_npy_read(int fd, uint64_t size, struct kv_tensor *tensor)
{
    char header[MAX_HEADER_BYTES + 1];
    *tensor = (struct kv_tensor){.dtype = ""};
    KV_TRY(read_header(fd, size, header, &tensor->offset));
    KV_TRY(read_dtype(value_of(header, "descr"), tensor));
    KV_TRY(read_shape(value_of(header, "shape"), tensor));
    if (strncmp(value_of(header, "fortran_order"), "False", strlen("False")) != 0)
        return kv_fail(KV_UNSUPPORTED, "it is in Fortran order; save numpy.ascontiguousarray of it");

    tensor->bytes = kv_multiply(tensor->elements, kv_safetensors_width(tensor->dtype));
    uint64_t room = size - tensor->offset;
    if (tensor->bytes > room)
        return kv_fail(KV_DAMAGED, "the file is cut short: %" PRIu64 " bytes are too few for the shape %s",
                       room, kv_tensor_shape_text(tensor).text);
    if (tensor->bytes < room)
        return kv_fail(KV_DAMAGED, "%" PRIu64 " stray bytes follow the array", room - tensor->bytes);
    return KV_OK;
}
