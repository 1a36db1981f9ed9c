#include "base/files.h"

#include "base/machine.h"
#include "base/nonce.h"
#include "base/numbers.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

void kv_close(int *fd)
{
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

kv_status kv_read_at(int fd, void *bytes, size_t count, uint64_t offset)
{
    for (size_t done = 0; done < count;) {
        ssize_t step = pread(fd, (char *)bytes + done, count - done, (off_t)(offset + done));
        if (step == 0)
            return kv_fail(KV_DAMAGED, "the file is cut short");
        if (step < 0 && errno != EINTR)
            return kv_fail_errno("cannot read");
        done += step > 0 ? (size_t)step : 0;
    }
    return KV_OK;
}

kv_status kv_write_at(int fd, const void *bytes, size_t count, uint64_t offset)
{
    for (size_t done = 0; done < count;) {
        ssize_t step = pwrite(fd, (const char *)bytes + done, count - done, (off_t)(offset + done));
        if (step < 0 && errno != EINTR)
            return kv_fail_errno("cannot write");
        done += step > 0 ? (size_t)step : 0;
    }
    return KV_OK;
}

static kv_status spool(int stream, int copy, struct kv_deadline deadline, uint64_t *size)
{
    uint64_t limit = kv_available_memory() / 2;
    char buffer[64 * KV_KIB];
    for (*size = 0; *size <= limit;) {
        KV_TRY(kv_wait(stream, POLLIN, deadline));
        ssize_t count = read(stream, buffer, sizeof buffer);
        if (count == 0)
            return KV_OK;
        if (count < 0 && (errno == EINTR || errno == EAGAIN))
            continue;
        if (count < 0)
            return kv_fail_errno("cannot read");
        KV_TRY(kv_write_at(copy, buffer, (size_t)count, *size));
        *size += (uint64_t)count;
    }
    return kv_fail(KV_NO_MEMORY, "the stream takes over half of the free memory; save it to a file first");
}

kv_status kv_open_input(const char *path, struct kv_deadline deadline, int *fd, uint64_t *size)
{
    *fd = strcmp(path, "-") == 0 ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                 : open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (*fd < 0)
        return kv_fail_errno("cannot open");

    struct stat about;
    if (fstat(*fd, &about) == 0 && S_ISREG(about.st_mode)) {
        *size = (uint64_t)about.st_size;
        return KV_OK;
    }

    int stream = *fd;
    *fd = memfd_create("kv-input", MFD_CLOEXEC);
    kv_status status = *fd < 0 ? kv_fail_errno("memfd_create") : spool(stream, *fd, deadline, size);
    close(stream);
    if (status)
        kv_close(fd);
    return status;
}

/* Once a pipe has any room, it takes this much without blocking. */
static kv_status pour(int file, uint64_t size, struct kv_deadline deadline)
{
    char buffer[PIPE_BUF];
    for (uint64_t done = 0; done < size;) {
        size_t count = kv_min(size - done, sizeof buffer);
        KV_TRY(kv_read_at(file, buffer, count, done));
        KV_TRY(kv_wait(STDOUT_FILENO, POLLOUT, deadline));
        ssize_t step = write(STDOUT_FILENO, buffer, count);
        if (step < 0 && errno != EINTR && errno != EAGAIN)
            return kv_fail_errno("cannot write");
        done += step > 0 ? (size_t)step : 0;
    }
    return KV_OK;
}

kv_status kv_copy_to_output(int file, uint64_t size, struct kv_deadline deadline)
{
    sigset_t broken_pipe;
    sigset_t before;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
    kv_status status = pour(file, size, deadline);
    if (status && !sigismember(&before, SIGPIPE))
        sigtimedwait(&broken_pipe, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return status;
}

kv_status kv_draft_open(struct kv_draft *draft, const char *path, unsigned mode)
{
    *draft = (struct kv_draft){.fd = -1};
    struct stat about;
    bool replaces = realpath(path, draft->path) && stat(draft->path, &about) == 0;
    /* A link to a pipe, as /dev/stdout may be, has no real path, and would itself be replaced. */
    if (replaces ? !S_ISREG(about.st_mode) : lstat(path, &about) == 0)
        return kv_fail(KV_INVALID, "it exists and is not a regular file");
    if (replaces)
        mode = about.st_mode & 0777;
    else
        kv_copy_text(draft->path, sizeof draft->path, path);

    struct kv_nonce unique;
    KV_TRY(kv_nonce_create(&unique));
    kv_copy_text(draft->folder, sizeof draft->folder, draft->path);
    kv_copy_text(draft->folder, sizeof draft->folder, dirname(draft->folder));
    kv_append(draft->temporary, sizeof draft->temporary, "%s/.kv-%s", draft->folder,
              kv_nonce_text(unique).text);

    draft->fd = open(draft->folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
    if (draft->fd < 0) {
        draft->fd = open(draft->temporary, O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
        draft->named = draft->fd >= 0;
    }
    if (draft->fd < 0)
        return kv_fail_errno("cannot create a file in %s", draft->folder);
    if (replaces)
        fchmod(draft->fd, mode);
    return KV_OK;
}

static kv_status give_temporary_name(struct kv_draft *draft)
{
    char self[64];
    snprintf(self, sizeof self, "/proc/self/fd/%d", draft->fd);
    if (!draft->named && linkat(AT_FDCWD, self, AT_FDCWD, draft->temporary, AT_SYMLINK_FOLLOW) != 0)
        return kv_fail_errno("cannot name the file");
    draft->named = true;
    return KV_OK;
}

static kv_status sync_folder(const char *folder)
{
    int fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* Some folders cannot be read, and some file systems cannot sync one. */
    bool failed = fd >= 0 && fsync(fd) != 0 && errno != EINVAL;
    kv_status status = failed ? kv_fail_errno("cannot sync %s", folder) : KV_OK;
    kv_close(&fd);
    return status;
}

kv_status kv_draft_publish(struct kv_draft *draft, bool replace)
{
    if (fsync(draft->fd) != 0)
        return kv_fail_errno("cannot write");
    KV_TRY(give_temporary_name(draft));
    if ((replace ? rename(draft->temporary, draft->path) : link(draft->temporary, draft->path)) != 0)
        return errno == EEXIST ? kv_fail(KV_EXISTS, "the file exists")
                               : kv_fail_errno("cannot name the file");
    draft->named = !replace;
    return sync_folder(draft->folder);
}

void kv_draft_close(struct kv_draft *draft)
{
    if (draft->named)
        unlink(draft->temporary);
    draft->named = false;
    kv_close(&draft->fd);
}
