#include "common/sniff.h"

#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Looks at the start of a file, or at what a pipe has of it so far. Returns how many bytes that is. */
static size_t peek(int fd, char *start, size_t most)
{
    int copy[2];
    ssize_t count = pread(fd, start, most, 0);
    if (count < 0 && pipe2(copy, O_CLOEXEC) == 0) {
        count = tee(fd, copy[1], most, 0);
        count = count > 0 ? read(copy[0], start, (size_t)count) : 0;
        close(copy[0]);
        close(copy[1]);
    }
    if (count <= 0)
        count = recv(fd, start, most, MSG_PEEK);
    return count > 0 ? (size_t)count : 0;
}

/* No JSON text has any of these. A safetensors file begins with a length whose upper half is zero. */
bool is_cache_file(int fd, const char *path)
{
    static const struct {
        size_t offset;
        size_t bytes;
        const char *magic;
    } signs[] = {
        {4, 4, "\0\0\0\0"}, {0, 8, "manifest"},         {257, 6, "ustar"},          {257, 8, "ustar  "},
        {0, 2, "\x1f\x8b"}, {0, 4, "\x28\xb5\x2f\xfd"}, {0, 4, "\x50\x2a\x4d\x18"}, {0, 4, "\3757zX"},
        {0, 3, "BZh"},      {0, 4, "\x04\x22\x4d\x18"},
    };
    char start[512];
    size_t count = peek(fd, start, sizeof start);
    for (size_t i = 0; i < sizeof signs / sizeof *signs; i++)
        if (signs[i].offset + signs[i].bytes <= count &&
            memcmp(start + signs[i].offset, signs[i].magic, signs[i].bytes) == 0)
            return true;
    const char *ending = strrchr(path, '.');
    return ending && (strcmp(ending, ".safetensors") == 0 || strcmp(ending, ".tar") == 0);
}
