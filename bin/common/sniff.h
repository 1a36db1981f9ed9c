/* Tells what a file or a pipe holds. */
#ifndef KV_BIN_SNIFF_H
#define KV_BIN_SNIFF_H

#include <stdbool.h>

/* Whether it is an exchange file or an archive, and not descriptors. Consumes nothing of it. */
bool is_cache_file(int fd, const char *path);

#endif
