/* TLS 1.3 with a pre-shared key and no certificates. */
#ifndef KV_WIRE_TLS_H
#define KV_WIRE_TLS_H

#include "base/deadline.h"
#include "wire/key.h"

#include <limits.h>
#include <pthread.h>
#include <stddef.h>

struct ssl_st;
struct ssl_ctx_st;
struct bio_method_st;

/* Loads its key when a connection first needs it. Thread-safe. */
struct kv_tls {
    char key_file[PATH_MAX];
    bool key_is_default; /* and so created by the first listener */
    pthread_mutex_t lock;
    unsigned char key[KV_KEY_BYTES];
    struct ssl_ctx_st *context;
    struct bio_method_st *socket_method;
};

/* `key_file` may be NULL. `tls` is to be destroyed even after a failure. */
kv_status kv_tls_init(struct kv_tls *tls, const char *key_file);
void kv_tls_destroy(struct kv_tls *tls);
kv_status kv_tls_prepare(struct kv_tls *tls, bool listening);

/* The connection is to be freed even after a failure. The socket stays the caller's. */
kv_status kv_tls_handshake(struct kv_tls *tls, int fd, bool accepting, struct kv_deadline deadline,
                           struct ssl_st **connection);
void kv_tls_free(struct ssl_st *connection);

/* Each moves at least one byte. */
kv_status kv_tls_read(struct ssl_st *connection, void *bytes, size_t count, struct kv_deadline deadline,
                      size_t *done);
kv_status kv_tls_write(struct ssl_st *connection, const void *bytes, size_t count,
                       struct kv_deadline deadline, size_t *done);

/* From now on, what follows a record stays in the socket until it is asked for. */
void kv_tls_stop_reading_ahead(struct ssl_st *connection);

bool kv_tls_has_pending(const struct ssl_st *connection);

#endif
