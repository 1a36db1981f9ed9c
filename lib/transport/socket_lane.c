/* A lane through the socket beneath a TLS channel, whose ends have thus proved that they have the key. It is
 * not encrypted, and so runs of the pool need not be copied: a pipe lends their very pages to the socket. */
#include "base/files.h"
#include "base/list.h"
#include "transport/lane.h"
#include "wire/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* All of a user's pipes share an allowance, so a lane has one only during a stream. */
#define PIPE_BYTES (256 * KV_KIB)

struct socket_lane {
    struct kv_lane lane;
    bool receives;
    bool must_copy; /* for the rest of the stream; a sandbox may forbid the other way */
    int pipe[2];
};

static struct socket_lane *self_of(struct kv_lane *lane)
{
    return KV_CONTAINER(lane, struct socket_lane, lane);
}

static kv_status copy_out(int fd, const char *bytes, size_t count, int flags, struct kv_deadline deadline)
{
    while (count) {
        ssize_t sent = send(fd, bytes, count, MSG_NOSIGNAL | flags);
        if (sent < 0)
            KV_TRY(kv_wait_to_repeat(fd, POLLOUT, deadline));
        else
            bytes += sent, count -= (size_t)sent;
    }
    return KV_OK;
}

/* Otherwise every packet would wake the thread. */
static kv_status await_bytes(int fd, size_t count, struct kv_deadline deadline)
{
    if (errno != EAGAIN || count == 1)
        return kv_wait_to_repeat(fd, POLLIN, deadline);
    setsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, &(int){(int)count}, sizeof(int));
    kv_status status = kv_wait(fd, POLLIN, deadline);
    setsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, &(int){1}, sizeof(int));
    return status;
}

static kv_status copy_in(int fd, char *bytes, size_t count, struct kv_deadline deadline)
{
    while (count) {
        ssize_t received = recv(fd, bytes, count, 0);
        if (received == 0)
            return kv_fail(KV_PEER_LOST, "the connection was closed");
        if (received < 0)
            KV_TRY(await_bytes(fd, count, deadline));
        else
            bytes += received, count -= (size_t)received;
    }
    return KV_OK;
}

static void close_pipe(struct socket_lane *self)
{
    kv_close(&self->pipe[0]);
    kv_close(&self->pipe[1]);
}

/* Puts as much of the runs into the pipe as fits. Gives 0 if they have to be copied. */
static size_t lend(struct socket_lane *self, const struct iovec *runs, size_t count)
{
    if (self->pipe[0] < 0 && !self->must_copy)
        self->must_copy =
            pipe2(self->pipe, O_CLOEXEC) != 0 || fcntl(self->pipe[0], F_SETPIPE_SZ, PIPE_BYTES) < 0;
    ssize_t lent = self->must_copy ? -1 : vmsplice(self->pipe[1], runs, count, SPLICE_F_NONBLOCK);
    self->must_copy = lent <= 0;
    return lent > 0 ? (size_t)lent : 0;
}

/* splice has no MSG_NOSIGNAL, but only libkv's own threads send, and they block all signals. */
static kv_status empty_pipe(const struct socket_lane *self, size_t count, struct kv_deadline deadline)
{
    int fd = self->lane.channel->fd;
    while (count) {
        ssize_t sent = splice(self->pipe[0], NULL, fd, NULL, count, SPLICE_F_NONBLOCK | SPLICE_F_MORE);
        if (sent < 0)
            KV_TRY(kv_wait_to_repeat(fd, POLLOUT, deadline));
        else
            count -= (size_t)sent;
    }
    return KV_OK;
}

static size_t count_runs_of_the_pool(const struct kv_lane *lane, const struct iovec *parts, size_t count)
{
    size_t runs = 0;
    while (runs < count &&
           (uintptr_t)parts[runs].iov_base - (uintptr_t)lane->slots >= lane->slot_units * KV_STAGING_UNIT)
        runs++;
    return runs;
}

/* The slot is used again at once, so what lies there is copied. That includes the last part. */
static kv_status send_parts(struct kv_lane *lane, const struct iovec *parts, size_t count,
                            struct kv_deadline deadline)
{
    struct iovec rest[KV_MOST_CHUNK_PARTS];
    memcpy(rest, parts, count * sizeof *parts);
    for (struct iovec *next = rest, *end = rest + count; next < end;) {
        size_t runs = count_runs_of_the_pool(lane, next, (size_t)(end - next));
        size_t done = runs ? lend(self_of(lane), next, runs) : 0;
        if (done)
            KV_TRY(empty_pipe(self_of(lane), done, deadline));
        else
            KV_TRY(copy_out(lane->channel->fd, next->iov_base, done = next->iov_len,
                            next + 1 < end ? MSG_MORE : 0, deadline));

        for (; next < end && done >= next->iov_len; next++)
            done -= next->iov_len;
        if (done)
            *next = (struct iovec){(char *)next->iov_base + done, next->iov_len - done};
    }
    return KV_OK;
}

/* Once a sender has given up, the pages that it had lent may have a new owner. */
static kv_status receive_slot(struct kv_lane *lane, size_t bytes, struct kv_consumer *consumer,
                              struct kv_deadline deadline)
{
    KV_TRY(copy_in(lane->channel->fd, lane->slots, bytes, deadline));
    kv_status status = consumer->consume(consumer, lane->slots);
    return status == KV_DAMAGED && kv_has_hung_up(lane->channel->fd)
               ? kv_fail(KV_PEER_LOST, "the connection was closed")
               : status;
}

/* The sender keeps its pages until the receiver has taken them out of the socket. It has the last word, or
 * the offer's end could break a connection that the receiver has gone on to use again. */
static kv_status finish(struct kv_lane *lane, struct kv_deadline deadline)
{
    struct socket_lane *self = self_of(lane);
    char done = 0;
    close_pipe(self);
    self->must_copy = false;
    int fd = lane->channel->fd;
    if (self->receives)
        KV_TRY(copy_out(fd, &done, sizeof done, 0, deadline));
    KV_TRY(copy_in(fd, &done, sizeof done, deadline));
    return self->receives ? KV_OK : copy_out(fd, &done, sizeof done, 0, deadline);
}

/* A sender's socket is reset, so that it does not go on sending pages that have been let go. */
static void close_lane(struct kv_lane *lane)
{
    struct socket_lane *self = self_of(lane);
    if (!self->receives && lane->channel->broken)
        setsockopt(lane->channel->fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    close_pipe(self);
    free(self);
}

kv_status kv_socket_lane_open(struct kv_channel *channel, bool receives, struct kv_lane **lane)
{
    static const struct kv_lane_ops ops = {.send = send_parts, receive_slot, finish, close_lane};
    if (*lane)
        return KV_OK;
    if (!channel->tls)
        return kv_fail(KV_INVALID, "the transport tcp needs a TCP connection");
    struct socket_lane *self = malloc(sizeof *self);
    if (!self)
        return kv_fail_memory();
    *self = (struct socket_lane){kv_plain_lane(&ops, channel, "tcp"), receives, .pipe = {-1, -1}};
    *lane = &self->lane;

    /* The first chunk follows a reply at once. */
    if (receives)
        kv_tls_stop_reading_ahead(channel->tls);
    return KV_OK;
}
