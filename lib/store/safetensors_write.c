#include "base/files.h"
#include "base/json_fields.h"
#include "base/numbers.h"
#include "store/safetensors.h"

#include <stdlib.h>
#include <string.h>

#define DATA_ALIGNMENT 64

uint64_t kv_safetensors_add(struct kv_safetensors *file, const char *name, const char *dtype, unsigned rank,
                            const uint64_t *shape)
{
    uint64_t bytes = kv_safetensors_width(dtype);
    json_t *sizes = json_array();
    for (unsigned i = 0; i < rank; i++) {
        bytes *= shape[i];
        sizes = kv_json_pushed(sizes, json_integer((json_int_t)shape[i]));
    }

    uint64_t offset = file->data_bytes;
    file->data_bytes += bytes;
    json_t *entry = json_pack("{sssos[II]}", "dtype", dtype, "shape", sizes, "data_offsets",
                              (json_int_t)offset, (json_int_t)file->data_bytes);
    file->header = kv_json_with(file->header, name, entry);
    return offset;
}

kv_status kv_safetensors_measure_header(struct kv_safetensors *file)
{
    uint64_t length = file->header ? json_dumpb(file->header, NULL, 0, JSON_COMPACT) : 0;
    file->data_offset = kv_round_up(sizeof length + length, DATA_ALIGNMENT);
    return length ? KV_OK : kv_fail_memory();
}

void kv_safetensors_put_header(const struct kv_safetensors *file, char *start)
{
    uint64_t length = file->data_offset - sizeof length;
    memset(start, ' ', file->data_offset);
    memcpy(start, &length, sizeof length);
    json_dumpb(file->header, start + sizeof length, length, JSON_COMPACT);
}

kv_status kv_safetensors_write_header(int fd, struct kv_safetensors *file)
{
    KV_TRY(kv_safetensors_measure_header(file));
    char *start = malloc(file->data_offset);
    if (!start)
        return kv_fail_memory();
    kv_safetensors_put_header(file, start);
    kv_status status = kv_write_at(fd, start, file->data_offset, 0);
    free(start);
    return status;
}
