/* The safetensors container: a length, a JSON header, and the tensors' bytes. */
#ifndef KV_STORE_SAFETENSORS_H
#define KV_STORE_SAFETENSORS_H

#include "store/inflow.h"

#include <jansson.h>
#include <kv/layout.h>

#define KV_MAX_TENSOR_RANK 8
#define KV_METADATA "__metadata__"

struct kv_tensor {
    const char *dtype; /* as the file spells it; lives as long as the header */
    unsigned rank;
    uint64_t shape[KV_MAX_TENSOR_RANK];
    uint64_t elements;
    uint64_t offset; /* from the start of the file */
    uint64_t bytes;
};

struct kv_safetensors {
    json_t *header;
    uint64_t data_offset;
    uint64_t data_bytes;
};

#define KV_TELLING_BYTES 512

/* Whether a file with these first bytes, and zeros past its end, can be one. If not, says what else it is. */
kv_status kv_safetensors_check_start(const char start[KV_TELLING_BYTES]);

/* Copies a stream into a file in memory, but not much more of it than its header declares. *fd is to be
 * closed even after a failure. */
kv_status kv_safetensors_spool(struct kv_inflow *inflow, int *fd, uint64_t *size);

/* Reads the header, and checks that the tensors fill the rest of the file exactly. The caller frees
 * file->header. */
kv_status kv_safetensors_read(int fd, uint64_t size, struct kv_safetensors *file);

/* The same, for a file whose header lies in memory. */
kv_status kv_safetensors_parse(const char *bytes, uint64_t size, uint64_t most_header_bytes,
                               struct kv_safetensors *file);

/* KV_NOT_FOUND if the file has no tensor of that name. */
kv_status kv_safetensors_find(const struct kv_safetensors *file, const char *name, struct kv_tensor *tensor);

/* Adds a tensor after those already in file->header, and returns its offset within the data. */
uint64_t kv_safetensors_add(struct kv_safetensors *file, const char *name, const char *dtype, unsigned rank,
                            const uint64_t *shape);

/* Writes the header and sets data_offset. It may be written again if its length stays the same. */
kv_status kv_safetensors_write_header(int fd, struct kv_safetensors *file);

/* The same in two steps, for memory: the first sets data_offset, and the second fills that many bytes. */
kv_status kv_safetensors_measure_header(struct kv_safetensors *file);
void kv_safetensors_put_header(const struct kv_safetensors *file, char *start);

/* 0 for a type that is not known here. */
unsigned kv_safetensors_width(const char *dtype);

const char *kv_safetensors_dtype_name(kv_dtype dtype);

/* KV_DTYPE_DEFAULT for a type that no cache holds. */
kv_dtype kv_safetensors_dtype(const char *name);

struct kv_shape_text {
    char text[200];
};

struct kv_shape_text kv_tensor_shape_text(const struct kv_tensor *tensor);

#endif
