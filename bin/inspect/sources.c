/* Where descriptors come from. */
#include "inspect/inspect.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int open_file(const char *path)
{
    int fd = strcmp(path, "-") == 0 ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) {
        complain("%s: %s", path, strerror(errno));
        exit(EXIT_CANNOT);
    }
    return fd;
}

void close_file(int fd)
{
    if (fd > STDIN_FILENO)
        close(fd);
}

const char *file_title(const char *path)
{
    return strcmp(path, "-") == 0 ? "standard input" : path;
}

json_t *running_pools(void)
{
    kv_descriptor *listing = NULL;
    exit_on_failure(kv_list_pools(&listing));
    json_t *tree = take_tree(listing);
    json_t *names = json_incref(json_object_get(tree, "pools"));
    json_decref(tree);
    return names;
}
