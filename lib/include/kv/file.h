/* Cache files, without a pool. Thread-safe. kv/client.h moves them into and out of pools. */
#ifndef KV_FILE_H
#define KV_FILE_H

#include <kv/descriptor.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kv_file_options {
    size_t size;
    double timeout; /* seconds; default an hour */
} kv_file_options;

/* Describes an exchange file or an archive; "-" is standard input. It reads all of it: each sequence's digest
 * is computed from the contents, and every checksum or digest that the file records is checked. */
kv_status kv_file_describe(const char *path, const kv_file_options *options, kv_descriptor **descriptor);

#ifdef __cplusplus
}
#endif

#endif
