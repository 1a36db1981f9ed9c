#include "base/files.h"

#include "base/nonce.h"
#include "base/numbers.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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

kv_status kv_open_input(const char *path, int *fd)
{
    *fd = strcmp(path, "-") == 0 ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                 : open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    return *fd < 0 ? kv_fail_errno("cannot open") : KV_OK;
}

const char *kv_input_name(const char *path)
{
    return strcmp(path, "-") == 0 ? "standard input" : path;
}

void kv_widen_pipe(int fd)
{
    int bytes = fcntl(fd, F_GETPIPE_SZ);
    if (bytes > 0 && (uint64_t)bytes < KV_MIB)
        fcntl(fd, F_SETPIPE_SZ, (int)KV_MIB);
}

kv_status kv_draft_open(struct kv_draft *draft, const char *path, unsigned mode)
{
    *draft = (struct kv_draft){.fd = -1};
    struct stat about;
    bool replaces = realpath(path, draft->path) && stat(draft->path, &about) == 0;
    /* A link to a pipe, as /dev/stdout may be, has no real path, and would itself be replaced. A
     * regular file may have appeared only now, as a key does when several ranks start. */
    if ((replaces || lstat(path, &about) == 0) && !S_ISREG(about.st_mode))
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
