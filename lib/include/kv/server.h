/* Serving a pool: joins the ranks that give the same name, and answers clients and other pools from
 * background threads. The two kv_server_request_ calls may be made from any thread or a signal handler; the
 * other calls belong to the thread that owns the server. */
#ifndef KV_SERVER_H
#define KV_SERVER_H

#include <kv/group.h>
#include <kv/lora.h>
#include <kv/pool.h>
#include <kv/transport.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kv_server kv_server;

typedef enum kv_log_level {
    KV_LOG_ERROR = 1,   /* the pool cannot go on */
    KV_LOG_WARNING = 2, /* a transfer has failed, or a caller was turned away */
    KV_LOG_INFO = 3,    /* each transfer */
    KV_LOG_DEBUG = 4,   /* each request */
} kv_log_level;

/* Is called from any of libkv's threads, which wait for it, and must not call libkv. */
typedef void kv_logger(void *context, kv_log_level level, const char *line);

typedef struct kv_server_options {
    size_t size;
    const char *name;       /* required; the same on every rank */
    const char *listen;     /* "HOST:PORT" adds TLS over TCP, and allows UCX and NCCL */
    const char *key_file;   /* default: "key" in the runtime folder, created on first use */
    const char *transports; /* the ones allowed, such as "shm,tls"; default: all */
    double timeout;         /* seconds to wait for the other ranks; default 300 */
    double drain_timeout;   /* seconds; default 30 */

    /* "HOST" or "HOST:PORT" by which others reach the listener. With a port, rank r listens on its own port
     * plus r, and is known by this one plus r. */
    const char *advertise;
    const char *addresses; /* the kind in descriptors and tickets: "socket", the default, "agent" or "mpi" */

    /* These two are used only during kv_server_start. */
    kv_group *group; /* the pool's ranks, in order; with this and `listen` they may be on several hosts */
    kv_group *job;   /* the ranks of all pools that know each other by "mpi" addresses; all must give it */

    const kv_custom_transport *transport; /* is copied, but not what it points to */

    kv_logger *log;
    void *log_context;
    uint64_t log_level; /* a kv_log_level; default KV_LOG_WARNING */

    /* Lets clients load adapters into the rank's cache, which must last until the server has stopped. Every
     * rank gives one of the same model, or none does. */
    kv_lora_cache *lora;
} kv_server_options;

/* Every rank calls this, in any order. Returns once all have joined. The pool must outlive the server. */
kv_status kv_server_start(kv_pool *pool, const kv_server_options *options, kv_server **server);

/* The whole pool's descriptor, as it was when the ranks had joined. */
kv_status kv_server_describe(const kv_server *server, kv_descriptor **descriptor);

/* Becomes readable when the server is asked to stop, here or by a client, or loses a rank or its GPU. */
int kv_server_stop_fd(const kv_server *server);

void kv_server_request_stop(kv_server *server);

/* The whole pool refuses new transfers, and asks itself to stop once those under way and all offers have
 * ended, or after `drain_timeout`. */
void kv_server_request_drain(kv_server *server);

/* Ends all transfers and offers, and tells the other ranks to stop; the pool may then be destroyed. Returns
 * KV_PEER_LOST if the pool had lost a rank, and KV_DEVICE_LOST if this rank's GPU had failed. */
kv_status kv_server_stop(kv_server *server);

/* Stops the server if it still runs, gives up the name, and lets kv_client_stop return. */
void kv_server_free(kv_server *server);

#ifdef __cplusplus
}
#endif

#endif
