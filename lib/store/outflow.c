#include "store/outflow.h"

#include "base/error.h"
#include "base/files.h"
#include "base/numbers.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define WRITEBACK_BYTES (8 * KV_MIB)

struct kv_outflow {
    struct kv_draft draft; /* for a named file */
    int stream;            /* for anything else */
    mode_t type;
    size_t most_at_once; /* that can be written without blocking, once there is room */
    uint64_t written;
    uint64_t unflushed;
    struct kv_deadline deadline;
};

static int fd_of(const struct kv_outflow *outflow)
{
    return outflow->stream >= 0 ? outflow->stream : outflow->draft.fd;
}

static bool has_storage(const struct kv_outflow *outflow)
{
    return S_ISREG(outflow->type) || S_ISBLK(outflow->type);
}

/* O_NONBLOCK on the inherited pipe would change it for all who share it, so this opens it anew. */
static kv_status open_standard_output(struct kv_outflow *outflow)
{
    struct stat about;
    if (fstat(STDOUT_FILENO, &about) != 0)
        return kv_fail_errno("cannot write");
    outflow->type = about.st_mode;
    if (S_ISFIFO(about.st_mode))
        outflow->stream = open("/proc/self/fd/1", O_WRONLY | O_NONBLOCK | O_CLOEXEC);
    if (outflow->stream >= 0)
        return KV_OK;

    if (S_ISFIFO(about.st_mode))
        outflow->most_at_once = PIPE_BUF;
    outflow->stream = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
    return outflow->stream < 0 ? kv_fail_errno("cannot write") : KV_OK;
}

static kv_status open_special(struct kv_outflow *outflow, const char *path)
{
    for (int64_t began = kv_now();;) {
        outflow->stream = open(path, O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
        if (outflow->stream >= 0)
            return KV_OK;
        if (errno != ENXIO || !S_ISFIFO(outflow->type))
            return kv_fail_errno("cannot open");
        KV_TRY_IN(kv_back_off(began, outflow->deadline), "waiting for a reader");
    }
}

static kv_status open_path(struct kv_outflow *outflow, const char *path)
{
    struct stat about;
    outflow->type = stat(path, &about) == 0 ? about.st_mode : S_IFREG;
    return S_ISREG(outflow->type) ? kv_draft_open(&outflow->draft, path, 0666) : open_special(outflow, path);
}

kv_status kv_outflow_open(const char *path, struct kv_deadline deadline, struct kv_outflow **outflow)
{
    struct kv_outflow *made = *outflow = malloc(sizeof *made);
    if (!made)
        return kv_fail_memory();
    *made = (struct kv_outflow){.draft.fd = -1, .stream = -1, .most_at_once = SIZE_MAX, .deadline = deadline};
    KV_TRY(strcmp(path, "-") == 0 ? open_standard_output(made) : open_path(made, path));
    if (S_ISFIFO(made->type))
        kv_widen_pipe(made->stream);
    return KV_OK;
}

void kv_outflow_close(struct kv_outflow *outflow)
{
    if (!outflow)
        return;
    kv_draft_close(&outflow->draft);
    kv_close(&outflow->stream);
    free(outflow);
}

/* Pipes have no MSG_NOSIGNAL. A write can also raise the signal after it has written something. */
static ssize_t write_to_pipe(int fd, const void *bytes, size_t count)
{
    sigset_t broken;
    sigset_t before;
    sigset_t pending;
    sigemptyset(&broken);
    sigaddset(&broken, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken, &before);
    sigpending(&pending);
    ssize_t written = write(fd, bytes, count);
    int error = errno;
    if (written != (ssize_t)count && !sigismember(&pending, SIGPIPE))
        sigtimedwait(&broken, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    errno = error;
    return written;
}

static kv_status refuse_without_reader(void)
{
    return kv_fail(KV_PEER_LOST, "its reader has gone before the end");
}

static kv_status write_some(struct kv_outflow *outflow, const void *bytes, size_t count, size_t *done)
{
    int fd = fd_of(outflow);
    KV_TRY(kv_deadline_check(outflow->deadline));
    if (!has_storage(outflow))
        KV_TRY_IN(kv_wait(fd, POLLOUT, outflow->deadline), "waiting for its reader");
    ssize_t step = S_ISFIFO(outflow->type)   ? write_to_pipe(fd, bytes, kv_min(count, outflow->most_at_once))
                   : S_ISSOCK(outflow->type) ? send(fd, bytes, count, MSG_NOSIGNAL | MSG_DONTWAIT)
                                             : write(fd, bytes, count);
    *done = step > 0 ? (size_t)step : 0;
    if (step >= 0 || errno == EINTR || errno == EAGAIN)
        return KV_OK;
    return errno == EPIPE ? refuse_without_reader() : kv_fail_errno("cannot write");
}

kv_status kv_outflow_write(struct kv_outflow *outflow, const void *bytes, size_t count)
{
    for (size_t at = 0, done = 0; at < count; at += done)
        KV_TRY(write_some(outflow, (const char *)bytes + at, count - at, &done));
    outflow->written += count;
    outflow->unflushed += count;

    /* The disk then works while more is being written, and the sync at the end has little left to do. */
    if (has_storage(outflow) && outflow->unflushed >= WRITEBACK_BYTES) {
        sync_file_range(fd_of(outflow), (off_t)(outflow->written - outflow->unflushed),
                        (off_t)outflow->unflushed, SYNC_FILE_RANGE_WRITE);
        outflow->unflushed = 0;
    }
    return KV_OK;
}

uint64_t kv_outflow_bytes(const struct kv_outflow *outflow)
{
    return outflow->written;
}

kv_status kv_outflow_await_reader(struct kv_outflow *outflow)
{
    for (int64_t began = kv_now(); S_ISFIFO(outflow->type);) {
        struct pollfd pipe = {outflow->stream, 0, 0};
        bool has_gone = poll(&pipe, 1, 0) > 0;
        int unread = 0;
        if (ioctl(outflow->stream, FIONREAD, &unread) != 0)
            return kv_fail_errno("cannot tell what its reader has taken");
        if (!unread)
            break;
        if (has_gone)
            return refuse_without_reader();
        KV_TRY_IN(kv_back_off(began, outflow->deadline), "waiting for its reader");
    }
    return KV_OK;
}

kv_status kv_outflow_finish(struct kv_outflow *outflow)
{
    if (outflow->stream < 0)
        return kv_draft_publish(&outflow->draft, true);
    return has_storage(outflow) && fsync(outflow->stream) != 0 ? kv_fail_errno("cannot write") : KV_OK;
}

kv_status kv_copy_to_output(int file, uint64_t size, struct kv_deadline deadline)
{
    char buffer[64 * KV_KIB];
    struct kv_outflow *outflow;
    kv_status status = kv_outflow_open("-", deadline, &outflow);
    for (uint64_t done = 0; !status && done < size; done += sizeof buffer) {
        size_t count = kv_min(size - done, sizeof buffer);
        status = kv_read_at(file, buffer, count, done);
        if (!status)
            status = kv_outflow_write(outflow, buffer, count);
    }
    kv_outflow_close(outflow);
    return status;
}
