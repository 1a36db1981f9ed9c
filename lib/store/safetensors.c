#include "store/safetensors.h"

#include "base/files.h"
#include "base/json_fields.h"
#include "base/json_reader.h"
#include "base/machine.h"
#include "base/numbers.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MAX_HEADER_BYTES (32 * KV_MIB)

static const struct {
    const char *name;
    unsigned width;
    kv_dtype dtype;
} types[] = {
    {"F32", 4, KV_F32},           {"F16", 2, KV_F16},           {"BF16", 2, KV_BF16},
    {"F8_E4M3", 1, KV_FP8_E4M3},  {"F8_E5M2", 1, KV_FP8_E5M2},  {"I8", 1, KV_INT8},
    {"I32", 4, KV_DTYPE_DEFAULT}, {"I64", 8, KV_DTYPE_DEFAULT}, {"U8", 1, KV_DTYPE_DEFAULT},
};

unsigned kv_safetensors_width(const char *dtype)
{
    for (size_t i = 0; i < KV_COUNT(types); i++)
        if (strcmp(dtype, types[i].name) == 0)
            return types[i].width;
    return 0;
}

const char *kv_safetensors_dtype_name(kv_dtype dtype)
{
    size_t i = 0;
    while (types[i].dtype != dtype)
        i++;
    return types[i].name;
}

kv_dtype kv_safetensors_dtype(const char *name)
{
    for (size_t i = 0; i < KV_COUNT(types); i++)
        if (strcmp(name, types[i].name) == 0)
            return types[i].dtype;
    return KV_DTYPE_DEFAULT;
}

struct kv_shape_text kv_tensor_shape_text(const struct kv_tensor *tensor)
{
    struct kv_shape_text shape = {"["};
    for (unsigned i = 0; i < tensor->rank; i++)
        kv_append(shape.text, sizeof shape.text, "%s%" PRIu64, i ? ", " : "", tensor->shape[i]);
    kv_append(shape.text, sizeof shape.text, "]");
    return shape;
}

static kv_status read_shape(const json_t *entry, struct kv_tensor *tensor)
{
    const json_t *shape = json_object_get(entry, "shape");
    if (!json_is_array(shape) || json_array_size(shape) > KV_MAX_TENSOR_RANK)
        return kv_fail(KV_INVALID, "shape is %s, and must list at most %d sizes", kv_json_text(shape).text,
                       KV_MAX_TENSOR_RANK);
    tensor->rank = (unsigned)json_array_size(shape);
    tensor->elements = 1;
    for (unsigned i = 0; i < tensor->rank; i++) {
        KV_TRY(kv_json_as_u64(json_array_get(shape, i), "a size in its shape", INT64_MAX, &tensor->shape[i]));
        tensor->elements = kv_multiply(tensor->elements, tensor->shape[i]);
    }
    return KV_OK;
}

static kv_status read_entry(const struct kv_safetensors *file, const json_t *entry, struct kv_tensor *tensor)
{
    *tensor = (struct kv_tensor){.dtype = ""};
    KV_TRY(kv_json_require(entry, "dtype"));
    KV_TRY(kv_json_string(entry, "dtype", &tensor->dtype));
    KV_TRY(read_shape(entry, tensor));

    struct kv_range bytes;
    const json_t *offsets = json_object_get(entry, "data_offsets");
    KV_TRY(kv_json_as_u64(json_array_get(offsets, 0), "data_offsets[0]", INT64_MAX, &bytes.first));
    KV_TRY(kv_json_as_u64(json_array_get(offsets, 1), "data_offsets[1]", INT64_MAX, &bytes.end));
    unsigned width = kv_safetensors_width(tensor->dtype);
    if (bytes.end < bytes.first || (width && kv_range_length(bytes) != kv_multiply(tensor->elements, width)))
        return kv_fail(KV_INVALID, "data_offsets %s do not fit %s of shape %s", kv_json_text(offsets).text,
                       tensor->dtype, kv_tensor_shape_text(tensor).text);
    if (bytes.end > file->data_bytes)
        return kv_fail(KV_DAMAGED, "the file is cut short: this ends at byte %" PRIu64 " of %" PRIu64,
                       file->data_offset + bytes.end, file->data_offset + file->data_bytes);
    tensor->offset = file->data_offset + bytes.first;
    tensor->bytes = kv_range_length(bytes);
    return KV_OK;
}

kv_status kv_safetensors_find(const struct kv_safetensors *file, const char *name, struct kv_tensor *tensor)
{
    const json_t *entry = json_object_get(file->header, name);
    if (!entry)
        return kv_fail(KV_NOT_FOUND, "the tensor %s is missing", name);
    KV_TRY_IN(read_entry(file, entry, tensor), "tensor %.100s", name);
    return KV_OK;
}

static kv_status refuse_other_format(const char start[KV_TELLING_BYTES])
{
    static const struct {
        size_t offset;
        const char *magic;
        const char *description;
    } formats[] = {
        {0, "PK\3\4", "a zip file, as torch.save writes; use safetensors.torch.save_file"},
        {0, "\x80\x02", "a pickle; use safetensors.torch.save_file"},
        {0, "\x1f\x8b", "compressed with gzip; decompress it first"},
        {0, "\x28\xb5\x2f\xfd", "compressed with zstd; decompress it first"},
        {0, "version https://git-lfs", "a Git LFS pointer; run git lfs pull"},
        {0, "{\"kv\":", "a descriptor; kv-recv reads tickets without -i"},
        {257, "ustar", "a tar archive"},
    };
    for (size_t i = 0; i < KV_COUNT(formats); i++)
        if (memcmp(start + formats[i].offset, formats[i].magic, strlen(formats[i].magic)) == 0)
            return kv_fail(KV_INVALID, "not a safetensors file: it is %s", formats[i].description);
    return kv_fail(KV_INVALID, "not a safetensors file");
}

kv_status kv_safetensors_check_start(const char start[KV_TELLING_BYTES])
{
    uint64_t length;
    memcpy(&length, start, sizeof length);
    if (start[sizeof length] != '{' || length > UINT32_MAX)
        return refuse_other_format(start);
    if (length > MAX_HEADER_BYTES)
        return kv_fail(KV_INVALID, "its safetensors header has %s, and the limit is %s",
                       kv_size_text(length).text, kv_size_text(MAX_HEADER_BYTES).text);
    return KV_OK;
}

static kv_status read_header_length(int fd, uint64_t size, uint64_t *length)
{
    char start[KV_TELLING_BYTES] = "";
    KV_TRY(kv_read_at(fd, start, kv_min(size, sizeof start), 0));
    memcpy(length, start, sizeof *length);
    if (size == 0)
        return kv_fail(KV_INVALID, "the file is empty");
    KV_TRY(kv_safetensors_check_start(start));
    if (*length > size - sizeof *length)
        return kv_fail(KV_DAMAGED, "the file is cut short inside its header");
    return KV_OK;
}

struct stretch {
    const char *name;
    uint64_t offset;
    uint64_t bytes;
};

static int compare_stretches(const void *a, const void *b)
{
    const struct stretch *first = a;
    const struct stretch *second = b;
    if (first->offset != second->offset)
        return first->offset < second->offset ? -1 : 1;
    return (first->bytes > second->bytes) - (first->bytes < second->bytes);
}

static kv_status check_tensors(const struct kv_safetensors *file, struct stretch *stretches)
{
    size_t count = 0;
    for (void *at = json_object_iter(file->header); at; at = json_object_iter_next(file->header, at)) {
        const char *name = json_object_iter_key(at);
        struct kv_tensor tensor;
        if (strcmp(name, KV_METADATA) == 0)
            continue;
        KV_TRY(kv_safetensors_find(file, name, &tensor));
        stretches[count++] = (struct stretch){name, tensor.offset, tensor.bytes};
    }

    qsort(stretches, count, sizeof *stretches, compare_stretches);
    uint64_t end = file->data_offset;
    for (size_t i = 0; i < count; end += stretches[i++].bytes)
        if (stretches[i].offset != end)
            return kv_fail(KV_INVALID, "the tensor %.100s %s the one before it", stretches[i].name,
                           stretches[i].offset < end ? "overlaps" : "leaves a gap after");
    if (end != file->data_offset + file->data_bytes)
        return kv_fail(KV_DAMAGED, "%" PRIu64 " stray bytes follow the last tensor",
                       file->data_offset + file->data_bytes - end);
    return KV_OK;
}

/* Our own reader is slower, and is needed only to forgive, to explain, or to bound the memory. */
static kv_status parse_json(const char *text, uint64_t length, json_t **header)
{
    *header = length <= KV_MIB ? json_loadb(text, length, 0, NULL) : NULL;
    if (!*header)
        KV_TRY_IN(kv_json_parse(text, length, header), "safetensors header");
    return KV_OK;
}

static kv_status parse_header(const char *text, uint64_t length, uint64_t size, struct kv_safetensors *file)
{
    KV_TRY(parse_json(text, length, &file->header));
    file->data_offset = sizeof length + length;
    file->data_bytes = size - file->data_offset;
    struct stretch *stretches = calloc(json_object_size(file->header) + 1, sizeof *stretches);
    kv_status status = stretches ? check_tensors(file, stretches) : kv_fail_memory();
    free(stretches);
    return status;
}

static kv_status read_declared_bytes(int fd, uint64_t length, uint64_t *bytes)
{
    json_t *header = NULL;
    char *text = malloc(length + 1);
    kv_status status = text ? kv_read_at(fd, text, length, sizeof length) : kv_fail_memory();
    if (!status)
        status = parse_json(text, length, &header);
    *bytes = 0;
    for (void *at = json_object_iter(header); at; at = json_object_iter_next(header, at)) {
        const json_t *offsets = json_object_get(json_object_iter_value(at), "data_offsets");
        json_int_t end = json_integer_value(json_array_get(offsets, 1));
        *bytes = kv_max(*bytes, end > 0 ? (uint64_t)end : 0);
    }
    json_decref(header);
    free(text);
    return status;
}

kv_status kv_safetensors_spool(struct kv_inflow *inflow, int *fd, uint64_t *size)
{
    uint64_t length;
    uint64_t bytes;
    *size = 0;
    *fd = memfd_create("kv-inflow", MFD_CLOEXEC);
    if (*fd < 0)
        return kv_fail_errno("memfd_create");
    memcpy(&length, kv_inflow_start(inflow).bytes, sizeof length);
    KV_TRY(kv_inflow_spool(inflow, *fd, sizeof length + kv_min(length, MAX_HEADER_BYTES), size));
    KV_TRY(read_header_length(*fd, *size, &length));
    KV_TRY(read_declared_bytes(*fd, length, &bytes));
    if (bytes > kv_available_memory() / 2)
        return kv_fail(KV_NO_MEMORY,
                       "its %s would take over half of the free memory; save it to a file first",
                       kv_size_text(bytes).text);
    return kv_inflow_spool(inflow, *fd, sizeof length + length + bytes, size);
}

kv_status kv_safetensors_read(int fd, uint64_t size, struct kv_safetensors *file)
{
    uint64_t length;
    KV_TRY(read_header_length(fd, size, &length));
    char *text = malloc(length + 1);
    if (!text)
        return kv_fail_memory();
    kv_status status = kv_read_at(fd, text, length, sizeof length);
    if (!status)
        status = parse_header(text, length, size, file);
    free(text);
    return status;
}

kv_status kv_safetensors_parse(const char *bytes, uint64_t size, uint64_t most_header_bytes,
                               struct kv_safetensors *file)
{
    uint64_t length = UINT64_MAX;
    if (size >= sizeof length)
        memcpy(&length, bytes, sizeof length);
    if (length > most_header_bytes || length > size - sizeof length)
        return kv_fail(KV_DAMAGED, "its safetensors header has an impossible length");
    return parse_header(bytes + sizeof length, length, size, file);
}
