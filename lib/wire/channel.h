/* A connection that carries checksummed messages and raw bytes, over a Unix socket or TLS. It belongs to
 * one thread at a time. */
#ifndef KV_WIRE_CHANNEL_H
#define KV_WIRE_CHANNEL_H

#include "wire/message.h"
#include "wire/protocol.h"
#include "wire/tls.h"

struct kv_channel {
    int fd;
    struct ssl_st *tls;
    int passed_fd;       /* the latest that came with a message, or -1; whoever takes it resets this */
    bool broken;         /* out of step with its peer, and so of no further use */
    unsigned unanswered; /* requests sent whose replies have not been read */
    uint32_t largest_message;

    size_t ahead_start;
    size_t ahead_end;
    char ahead[4096]; /* lets one system call fetch a whole small message */
};

/* Takes over `fd`, which may be -1. */
void kv_channel_init(struct kv_channel *channel, int fd);
void kv_channel_close(struct kv_channel *channel);

/* These leave the channel to be closed, even after a failure. */
kv_status kv_channel_connect(struct kv_channel *channel, const struct kv_endpoint *endpoint,
                             struct kv_tls *tls,
                             struct kv_deadline deadline); /* by its path if `tls` is NULL */
kv_status kv_channel_accept_tls(struct kv_channel *channel, struct kv_tls *tls, struct kv_deadline deadline);

kv_status kv_channel_write(struct kv_channel *channel, const void *bytes, size_t count,
                           struct kv_deadline deadline);
kv_status kv_channel_read(struct kv_channel *channel, void *bytes, size_t count, struct kv_deadline deadline);
bool kv_channel_has_pending(const struct kv_channel *channel);

/* The asking side. A request tells the peer how long is left until the deadline. `request` may be NULL. */
kv_status kv_channel_ask(struct kv_channel *channel, enum kv_op op, const struct kv_message *request,
                         struct kv_deadline deadline);

/* The same, with a file descriptor, over a Unix socket. */
kv_status kv_channel_ask_passing(struct kv_channel *channel, enum kv_op op, const struct kv_message *request,
                                 int passed_fd, struct kv_deadline deadline);

/* A request that gets no reply. */
kv_status kv_channel_tell(struct kv_channel *channel, enum kv_op op, const struct kv_message *request,
                          struct kv_deadline deadline);

/* Returns the peer's status and sentence, or the reason why none came. */
kv_status kv_channel_await(struct kv_channel *channel, struct kv_message *reply, struct kv_deadline deadline);

/* The answering side. *allowed is the time that the asker will wait. */
kv_status kv_channel_next_request(struct kv_channel *channel, struct kv_deadline deadline, enum kv_op *op,
                                  int64_t *allowed, struct kv_message *request);

/* Sends `reply`, or after a failure the calling thread's sentence. `passed_fd` may be -1. */
kv_status kv_channel_answer(struct kv_channel *channel, kv_status status, struct kv_message *reply,
                            int passed_fd, struct kv_deadline deadline);

#endif
