/* Whole reads and writes, and files that appear only when complete. */
#ifndef KV_BASE_FILES_H
#define KV_BASE_FILES_H

#include "base/deadline.h"
#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#define KV_DEFAULT_FILE_TIMEOUT (3600 * KV_SECOND)

/* Closes *fd if it is open, and sets it to -1. */
void kv_close(int *fd);

/* KV_DAMAGED if the file ends first. */
kv_status kv_read_at(int fd, void *bytes, size_t count, uint64_t offset);
kv_status kv_write_at(int fd, const void *bytes, size_t count, uint64_t offset);

/* Opens a path, or "-", for reading. Does not wait for a FIFO's writer. */
kv_status kv_open_input(const char *path, int *fd);

/* What a message calls such a path. */
const char *kv_input_name(const char *path);

/* Fewer, larger steps through a pipe, if the system allows. */
void kv_widen_pipe(int fd);

/* A file being written. Where the file system allows, it has no name, so not even SIGKILL leaves litter. */
struct kv_draft {
    int fd;
    bool named;
    char path[PATH_MAX];
    char folder[PATH_MAX];
    char temporary[PATH_MAX + 48];
};

/* A file that is replaced keeps its permissions, and links to it stay links. */
kv_status kv_draft_open(struct kv_draft *draft, const char *path, unsigned mode);

/* Syncs the draft and gives it its name. Without `replace`, a name that is taken gives KV_EXISTS. */
kv_status kv_draft_publish(struct kv_draft *draft, bool replace);

void kv_draft_close(struct kv_draft *draft);

#endif
