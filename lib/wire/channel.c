#include "wire/channel.h"

#include "base/files.h"
#include "cpu/kernels.h"
#include "wire/socket.h"

#include <string.h>
#include <sys/socket.h>

#define MAX_MESSAGE_BYTES (1U << 30)
#define FIRST_READ_BYTES KV_MIB

struct frame {
    uint32_t bytes;
    uint32_t kind;   /* an op or a status */
    int64_t allowed; /* nanoseconds, in a request */
    uint64_t checksum;
};

union passed_fd {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
};

void kv_channel_init(struct kv_channel *channel, int fd)
{
    *channel = (struct kv_channel){.fd = fd, .passed_fd = -1, .largest_message = MAX_MESSAGE_BYTES};
}

void kv_channel_close(struct kv_channel *channel)
{
    kv_tls_free(channel->tls);
    channel->tls = NULL;
    channel->broken = true;
    kv_close(&channel->passed_fd);
    kv_close(&channel->fd);
}

kv_status kv_channel_connect(struct kv_channel *channel, const struct kv_endpoint *endpoint,
                             struct kv_tls *tls, struct kv_deadline deadline)
{
    kv_channel_init(channel, -1);
    if (!tls)
        return kv_connect_unix(endpoint->path, deadline, &channel->fd);
    KV_TRY(kv_tls_prepare(tls, false));
    KV_TRY(kv_connect_tcp(endpoint, deadline, &channel->fd));
    return kv_tls_handshake(tls, channel->fd, false, deadline, &channel->tls);
}

kv_status kv_channel_accept_tls(struct kv_channel *channel, struct kv_tls *tls, struct kv_deadline deadline)
{
    return kv_tls_handshake(tls, channel->fd, true, deadline, &channel->tls);
}

static kv_status send_some(const struct kv_channel *channel, const void *bytes, size_t count, int passed_fd,
                           struct kv_deadline deadline, size_t *done)
{
    union passed_fd control = {.header = {CMSG_LEN(sizeof passed_fd), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &passed_fd, sizeof passed_fd);
    struct iovec part = {(void *)bytes, count};
    struct msghdr header = {.msg_iov = &part, .msg_iovlen = 1};
    if (passed_fd >= 0) {
        header.msg_control = &control;
        header.msg_controllen = sizeof control;
    }

    ssize_t sent;
    while ((sent = sendmsg(channel->fd, &header, MSG_NOSIGNAL)) < 0)
        KV_TRY(kv_wait_to_repeat(channel->fd, POLLOUT, deadline));
    *done = (size_t)sent;
    return KV_OK;
}

static void keep_passed_fd(struct kv_channel *channel, const struct msghdr *header)
{
    const struct cmsghdr *control = CMSG_FIRSTHDR(header);
    if (!control || control->cmsg_type != SCM_RIGHTS)
        return;
    for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= control->cmsg_len; at += sizeof(int)) {
        kv_close(&channel->passed_fd);
        memcpy(&channel->passed_fd, CMSG_DATA(control) + at, sizeof(int));
    }
}

static kv_status receive_some(struct kv_channel *channel, void *bytes, size_t count,
                              struct kv_deadline deadline, size_t *done)
{
    if (channel->tls)
        return kv_tls_read(channel->tls, bytes, count, deadline, done);

    union passed_fd control;
    struct iovec part = {bytes, count};
    struct msghdr header = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    ssize_t received;
    while ((received = recvmsg(channel->fd, &header, MSG_CMSG_CLOEXEC)) < 0)
        KV_TRY(kv_wait_to_repeat(channel->fd, POLLIN, deadline));
    keep_passed_fd(channel, &header);
    *done = (size_t)received;
    return received ? KV_OK : kv_fail(KV_PEER_LOST, "the connection was closed");
}

static kv_status unless_broken(struct kv_channel *channel, kv_status status)
{
    channel->broken = channel->broken || status;
    return status;
}

static kv_status write_passing(struct kv_channel *channel, const char *bytes, size_t count, int passed_fd,
                               struct kv_deadline deadline)
{
    if (channel->broken)
        return kv_fail(KV_PEER_LOST, "the connection was lost");
    for (size_t done = 0; count > 0; bytes += done, count -= done, passed_fd = -1)
        KV_TRY(unless_broken(channel, channel->tls
                                          ? kv_tls_write(channel->tls, bytes, count, deadline, &done)
                                          : send_some(channel, bytes, count, passed_fd, deadline, &done)));
    return KV_OK;
}

kv_status kv_channel_write(struct kv_channel *channel, const void *bytes, size_t count,
                           struct kv_deadline deadline)
{
    return write_passing(channel, bytes, count, -1, deadline);
}

static kv_status read_some(struct kv_channel *channel, char *bytes, size_t count, struct kv_deadline deadline,
                           size_t *done)
{
    if (channel->ahead_start == channel->ahead_end) {
        if (count >= sizeof channel->ahead)
            return receive_some(channel, bytes, count, deadline, done);
        channel->ahead_start = channel->ahead_end = 0;
        KV_TRY(receive_some(channel, channel->ahead, sizeof channel->ahead, deadline, &channel->ahead_end));
    }
    *done = kv_min(count, channel->ahead_end - channel->ahead_start);
    memcpy(bytes, channel->ahead + channel->ahead_start, *done);
    channel->ahead_start += *done;
    return KV_OK;
}

kv_status kv_channel_read(struct kv_channel *channel, void *bytes, size_t count, struct kv_deadline deadline)
{
    for (size_t at = 0, done = 0; at < count; at += done)
        KV_TRY(unless_broken(channel, read_some(channel, (char *)bytes + at, count - at, deadline, &done)));
    return KV_OK;
}

bool kv_channel_has_pending(const struct kv_channel *channel)
{
    return channel->ahead_start < channel->ahead_end || (channel->tls && kv_tls_has_pending(channel->tls));
}

static uint64_t checksum_of(const struct frame *frame, const struct kv_message *message)
{
    const struct kv_cpu_kernels *kernels = kv_cpu_kernels();
    return kernels->checksum(message->data, message->size, 0) ^
           kernels->checksum(frame, offsetof(struct frame, checksum), 1);
}

/* A small message leaves in one piece, and so wakes its reader once. */
static kv_status send_message(struct kv_channel *channel, struct frame frame,
                              const struct kv_message *message, int passed_fd, struct kv_deadline deadline)
{
    if (message->spoiled)
        return kv_fail_memory();
    if (message->size > MAX_MESSAGE_BYTES)
        return kv_fail(KV_TOO_LARGE, "a message of %s passes the limit of 1 GiB",
                       kv_size_text(message->size).text);
    frame.bytes = (uint32_t)message->size;
    frame.checksum = checksum_of(&frame, message);

    char start[sizeof channel->ahead];
    size_t together = kv_min(message->size, sizeof start - sizeof frame);
    memcpy(start, &frame, sizeof frame);
    if (together)
        memcpy(start + sizeof frame, message->data, together);
    KV_TRY(write_passing(channel, start, sizeof frame + together, passed_fd, deadline));
    return together == message->size
               ? KV_OK
               : kv_channel_write(channel, message->data + together, message->size - together, deadline);
}

/* The length is unchecked until the end, so memory follows the bytes that have really come. */
static kv_status read_body(struct kv_channel *channel, size_t bytes, struct kv_message *message,
                           struct kv_deadline deadline)
{
    do {
        size_t count = kv_min(bytes - message->size, kv_max(message->size, FIRST_READ_BYTES));
        char *part = kv_message_extend(message, count);
        if (!part)
            return kv_fail_memory();
        KV_TRY(kv_channel_read(channel, part, count, deadline));
    } while (message->size < bytes);
    return KV_OK;
}

static kv_status receive_message(struct kv_channel *channel, struct frame *frame, struct kv_message *message,
                                 struct kv_deadline deadline)
{
    /* A message is seldom there yet, so waiting first saves a system call. */
    if (!kv_channel_has_pending(channel))
        KV_TRY(kv_wait(channel->fd, POLLIN, deadline));
    KV_TRY(kv_channel_read(channel, frame, sizeof *frame, deadline));
    if (frame->bytes > channel->largest_message)
        return kv_fail(KV_DAMAGED, "the peer does not speak this protocol");

    KV_TRY(read_body(channel, frame->bytes, kv_message_reset(message), deadline));
    return frame->checksum == checksum_of(frame, message)
               ? KV_OK
               : kv_fail(KV_DAMAGED, "a message failed its checksum");
}

static kv_status send_request(struct kv_channel *channel, enum kv_op op, const struct kv_message *request,
                              int passed_fd, struct kv_deadline deadline)
{
    static const struct kv_message empty;
    struct frame frame = {.kind = op, .allowed = kv_deadline_left(deadline)};
    return send_message(channel, frame, request ? request : &empty, passed_fd, deadline);
}

kv_status kv_channel_tell(struct kv_channel *channel, enum kv_op op, const struct kv_message *request,
                          struct kv_deadline deadline)
{
    return send_request(channel, op, request, -1, deadline);
}

kv_status kv_channel_ask_passing(struct kv_channel *channel, enum kv_op op, const struct kv_message *request,
                                 int passed_fd, struct kv_deadline deadline)
{
    KV_TRY(send_request(channel, op, request, passed_fd, deadline));
    channel->unanswered++;
    return KV_OK;
}

kv_status kv_channel_ask(struct kv_channel *channel, enum kv_op op, const struct kv_message *request,
                         struct kv_deadline deadline)
{
    return kv_channel_ask_passing(channel, op, request, -1, deadline);
}

kv_status kv_channel_await(struct kv_channel *channel, struct kv_message *reply, struct kv_deadline deadline)
{
    struct frame frame;
    KV_TRY(unless_broken(channel, receive_message(channel, &frame, reply, deadline)));
    channel->unanswered--;
    return frame.kind ? kv_fail((kv_status)frame.kind, "%s", kv_get_text(reply)) : KV_OK;
}

kv_status kv_channel_next_request(struct kv_channel *channel, struct kv_deadline deadline, enum kv_op *op,
                                  int64_t *allowed, struct kv_message *request)
{
    struct frame frame;
    KV_TRY(unless_broken(channel, receive_message(channel, &frame, request, deadline)));
    *op = frame.kind < KV_OP_END ? frame.kind : KV_OP_END;
    *allowed = (int64_t)kv_min((uint64_t)frame.allowed, KV_LONGEST_WAIT);
    return KV_OK;
}

kv_status kv_channel_answer(struct kv_channel *channel, kv_status status, struct kv_message *reply,
                            int passed_fd, struct kv_deadline deadline)
{
    if (!status && reply->spoiled)
        status = kv_fail_memory();
    if (status)
        kv_put_text(kv_message_reset(reply), kv_last_error());
    return unless_broken(channel,
                         send_message(channel, (struct frame){.kind = status}, reply, passed_fd, deadline));
}
