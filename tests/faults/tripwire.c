/* Preloaded into a tool, this counts its sends on sockets and makes something go wrong at a chosen one.
 *
 * KV_TRIPWIRE names a file, and nothing happens until that file exists. Its first line is
 *
 *     WATCHED SMALLEST STEP SIGNAL VICTIM...
 *
 * Each send of at least SMALLEST bytes by the process WATCHED appends a record to the file: the bytes, and
 * the process at the other end if the socket is a Unix one. Just before send number STEP the victims get the
 * signal, in their order. Signal 0 flips a byte in the middle of that send instead.
 *
 * A send learns its number from where its record lands, so threads need no lock. For the same reason,
 * appending a line that is shorter than a record disarms the wire at an exact point. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define RECORD_BYTES 22
#define MOST_VICTIMS 8

struct plan {
    long watched;
    long smallest;
    long step;
    long signal;
    long victims[MOST_VICTIMS];
    long line_bytes;
};

static bool read_plan(int file, struct plan *plan)
{
    char line[256] = "";
    char *end = pread(file, line, sizeof line - 1, 0) > 0 ? strchr(line, '\n') : NULL;
    if (!end)
        return false;
    *end = '\0';
    plan->line_bytes = end + 1 - line;

    char *rest = line;
    plan->watched = strtol(rest, &rest, 10);
    plan->smallest = strtol(rest, &rest, 10);
    plan->step = strtol(rest, &rest, 10);
    plan->signal = strtol(rest, &rest, 10);
    for (size_t i = 0; i < MOST_VICTIMS; i++)
        plan->victims[i] = strtol(rest, &rest, 10);
    return true;
}

/* True if this is the send that the plan waits for. */
static bool record(int file, const struct plan *plan, int fd, size_t bytes)
{
    struct ucred peer = {0};
    socklen_t size = sizeof peer;
    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    char line[64];
    snprintf(line, sizeof line, "%-10zu %-10d\n", bytes, peer.pid);
    return write(file, line, RECORD_BYTES) == RECORD_BYTES &&
           lseek(file, 0, SEEK_CUR) == plan->line_bytes + plan->step * RECORD_BYTES;
}

/* Sends the signals, if they are due. True if a byte is to be flipped. */
static bool trip(int fd, size_t bytes)
{
    const char *path = getenv("KV_TRIPWIRE");
    int file = path ? open(path, O_RDWR | O_APPEND | O_CLOEXEC) : -1;
    if (file < 0)
        return false;
    struct plan plan;
    bool due = read_plan(file, &plan) && plan.watched == getpid() && bytes >= (size_t)plan.smallest &&
               record(file, &plan, fd, bytes);
    close(file);

    /* Aimed at this very thread, a signal takes effect before the send. */
    for (size_t i = 0; due && i < MOST_VICTIMS && plan.victims[i] > 0; i++)
        if (plan.victims[i] == getpid())
            raise((int)plan.signal);
        else
            kill((pid_t)plan.victims[i], (int)plan.signal);
    return due && !plan.signal;
}

static ssize_t pass_on(int fd, const struct msghdr *message, int flags)
{
    ssize_t (*next)(int, const struct msghdr *, int);
    *(void **)&next = dlsym(RTLD_NEXT, "sendmsg");
    return next(fd, message, flags);
}

/* The damage goes into a copy, because the bytes may be the pool's own. */
static ssize_t pass_on_damaged(int fd, struct msghdr message, size_t bytes, int flags)
{
    unsigned char *copy = calloc(1, bytes);
    if (!copy)
        abort();
    for (size_t i = 0, at = 0; i < message.msg_iovlen; at += message.msg_iov[i++].iov_len)
        memcpy(copy + at, message.msg_iov[i].iov_base, message.msg_iov[i].iov_len);
    copy[bytes / 2] ^= 0x10;

    struct iovec whole = {copy, bytes};
    message.msg_iov = &whole;
    message.msg_iovlen = 1;
    ssize_t sent = pass_on(fd, &message, flags);
    int error = errno;
    free(copy);
    errno = error;
    return sent;
}

/* The kernel answers netlink itself, so that is no step of any protocol. */
static bool has_a_peer(int fd)
{
    int family = 0;
    socklen_t size = sizeof family;
    return getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &size) == 0 && family != AF_NETLINK;
}

ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
    size_t bytes = 0;
    for (size_t i = 0; i < message->msg_iovlen; i++)
        bytes += message->msg_iov[i].iov_len;
    return bytes && has_a_peer(fd) && trip(fd, bytes) ? pass_on_damaged(fd, *message, bytes, flags)
                                                      : pass_on(fd, message, flags);
}

ssize_t send(int fd, const void *bytes, size_t count, int flags)
{
    struct iovec whole = {(void *)bytes, count};
    return sendmsg(fd, &(struct msghdr){.msg_iov = &whole, .msg_iovlen = 1}, flags);
}

/* As some sandboxes do. */
ssize_t vmsplice(int fd, const struct iovec *runs, size_t count, unsigned flags)
{
    const char *forbids = getenv("KV_TRIPWIRE_FORBIDS_VMSPLICE");
    errno = EPERM;
    return forbids && *forbids ? -1 : syscall(SYS_vmsplice, fd, runs, count, flags);
}
