#include "wire/tls.h"

#include "base/text.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <string.h>
#include <sys/socket.h>

static const char identity[] = "kv-tools";
static const unsigned char aes_128_gcm_sha256[] = {0x13, 0x01};

static int socket_of(BIO *bio)
{
    return (int)(intptr_t)BIO_get_data(bio);
}

/* OpenSSL's own socket code raises SIGPIPE when the peer has gone. */
static int send_quietly(BIO *bio, const char *bytes, int count)
{
    ssize_t sent = send(socket_of(bio), bytes, (size_t)count, MSG_NOSIGNAL);
    BIO_clear_retry_flags(bio);
    if (sent < 0 && (errno == EAGAIN || errno == EINTR))
        BIO_set_retry_write(bio);
    return (int)sent;
}

static int receive(BIO *bio, char *bytes, int count)
{
    ssize_t received = recv(socket_of(bio), bytes, (size_t)count, 0);
    BIO_clear_retry_flags(bio);
    if (received < 0 && (errno == EAGAIN || errno == EINTR))
        BIO_set_retry_read(bio);
    return (int)received;
}

static long control(BIO *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static SSL_SESSION *session_of_key(SSL *connection)
{
    const struct kv_tls *tls = SSL_CTX_get_app_data(SSL_get_SSL_CTX(connection));
    SSL_SESSION *session = SSL_SESSION_new();
    if (session && SSL_SESSION_set1_master_key(session, tls->key, sizeof tls->key) &&
        SSL_SESSION_set_cipher(session, SSL_CIPHER_find(connection, aes_128_gcm_sha256)) &&
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
        return session;
    SSL_SESSION_free(session);
    return NULL;
}

static int offer_key(SSL *connection, const EVP_MD *hash, const unsigned char **id, size_t *length,
                     SSL_SESSION **session)
{
    (void)hash;
    *id = (const unsigned char *)identity;
    *length = strlen(identity);
    *session = session_of_key(connection);
    return *session != NULL;
}

static int find_key(SSL *connection, const unsigned char *id, size_t length, SSL_SESSION **session)
{
    *session =
        length == strlen(identity) && memcmp(id, identity, length) == 0 ? session_of_key(connection) : NULL;
    return *session != NULL;
}

static kv_status create_context(struct kv_tls *tls)
{
    if (!tls->socket_method)
        tls->socket_method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "kv socket");
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    if (!context || !tls->socket_method || !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256")) {
        SSL_CTX_free(context);
        return kv_fail(KV_SYSTEM, "OpenSSL cannot set up TLS 1.3");
    }
    BIO_meth_set_write(tls->socket_method, send_quietly);
    BIO_meth_set_read(tls->socket_method, receive);
    BIO_meth_set_ctrl(tls->socket_method, control);

    SSL_CTX_set_app_data(context, tls);
    SSL_CTX_set_psk_use_session_callback(context, offer_key);
    SSL_CTX_set_psk_find_session_callback(context, find_key);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_num_tickets(context, 0);
    /* The system's openssl.cnf could otherwise turn forward secrecy off. */
    SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX);
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, 64 << 10);
    tls->context = context;
    return KV_OK;
}

kv_status kv_tls_init(struct kv_tls *tls, const char *key_file)
{
    *tls = (struct kv_tls){.key_is_default = !key_file, .lock = PTHREAD_MUTEX_INITIALIZER};
    return kv_key_locate(key_file, tls->key_file);
}

void kv_tls_destroy(struct kv_tls *tls)
{
    SSL_CTX_free(tls->context);
    BIO_meth_free(tls->socket_method);
    explicit_bzero(tls->key, sizeof tls->key);
    pthread_mutex_destroy(&tls->lock);
}

kv_status kv_tls_prepare(struct kv_tls *tls, bool listening)
{
    pthread_mutex_lock(&tls->lock);
    kv_status status =
        tls->context ? KV_OK : kv_key_load(tls->key_file, listening && tls->key_is_default, tls->key);
    if (!status && !tls->context)
        status = create_context(tls);
    pthread_mutex_unlock(&tls->lock);
    return status;
}

/* After a call that returned `result`: waits until it is worth repeating, or says why it is not. The caller
 * tells which kind of call it was, because OpenSSL takes any failed connection to be in its handshake. */
static kv_status wait_to_repeat(SSL *connection, int result, bool in_handshake, struct kv_deadline deadline)
{
    int error = SSL_get_error(connection, result);
    if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE)
        return kv_wait(socket_of(SSL_get_rbio(connection)), error == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT,
                       deadline);

    const char *reason = ERR_reason_error_string(ERR_peek_error());
    ERR_clear_error();
    if (error != SSL_ERROR_SSL || !reason || strstr(reason, "eof"))
        return kv_fail(KV_PEER_LOST, "the connection was closed");
    if (!in_handshake)
        return kv_fail(KV_DAMAGED, "data was damaged on its way (TLS: %s)", reason);
    return kv_fail(KV_DENIED, "the TLS handshake failed (%s); both ends need the same key file", reason);
}

kv_status kv_tls_handshake(struct kv_tls *tls, int fd, bool accepting, struct kv_deadline deadline,
                           SSL **connection)
{
    KV_TRY(kv_tls_prepare(tls, false));
    SSL *opened = *connection = SSL_new(tls->context);
    BIO *bio = opened ? BIO_new(tls->socket_method) : NULL;
    if (!bio)
        return kv_fail_memory();
    BIO_set_data(bio, (void *)(intptr_t)fd);
    BIO_set_init(bio, 1);
    SSL_set_bio(opened, bio, bio);

    ERR_clear_error();
    for (int result; (result = accepting ? SSL_accept(opened) : SSL_connect(opened)) != 1;)
        KV_TRY(wait_to_repeat(opened, result, true, deadline));

    /* A server can also finish a handshake with any certificate, which proves nothing. */
    return SSL_session_reused(opened) ? KV_OK
                                      : kv_fail(KV_DENIED, "the peer did not prove that it has the key");
}

void kv_tls_free(SSL *connection)
{
    SSL_free(connection);
}

kv_status kv_tls_read(SSL *connection, void *bytes, size_t count, struct kv_deadline deadline, size_t *done)
{
    ERR_clear_error();
    while (!SSL_read_ex(connection, bytes, count, done))
        KV_TRY(wait_to_repeat(connection, 0, false, deadline));
    return KV_OK;
}

kv_status kv_tls_write(SSL *connection, const void *bytes, size_t count, struct kv_deadline deadline,
                       size_t *done)
{
    ERR_clear_error();
    while (!SSL_write_ex(connection, bytes, count, done))
        KV_TRY(wait_to_repeat(connection, 0, false, deadline));
    return KV_OK;
}

void kv_tls_stop_reading_ahead(SSL *connection)
{
    SSL_set_read_ahead(connection, 0);
}

bool kv_tls_has_pending(const SSL *connection)
{
    return SSL_has_pending(connection);
}
