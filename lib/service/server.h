/* The inside of a server. */
#ifndef KV_SERVICE_SERVER_H
#define KV_SERVICE_SERVER_H

#include "group/agent.h"
#include "transfer/node.h"
#include "wire/names.h"

#include <kv/server.h>

#define KV_GREETING_PATIENCE (10 * KV_SECOND)
#define KV_LARGEST_GREETING (1U << 20)
#define KV_MAX_STOPPERS 64

struct kv_server {
    struct kv_node node;
    char name[KV_NAME_BYTES];
    struct kv_name_lock name_lock;
    struct kv_endpoint endpoint;
    int unix_fd;
    int tcp_fd;
    struct kv_agent *agent;
    json_t *address; /* this rank's entry in `comm.peers`, unless that is its endpoint */
    json_t *lora;    /* as it was when the ranks had joined; no part of the roster, which travels */

    int drain_fd;
    int64_t drain_patience;
    int64_t drain_until;
    _Atomic size_t requests_to_finish;

    pthread_t keeper;
    int keeper_fd;
    bool keeper_runs;
    pthread_t sweeper;
    bool sweeper_runs;
    bool stopped;

    pthread_mutex_t lock;
    struct kv_list connections;
    size_t connection_count;
    size_t stranger_count;         /* TCP callers that have yet to greet */
    int finished_fd;               /* readable when a connection's thread can be joined */
    int stoppers[KV_MAX_STOPPERS]; /* connections of clients that wait for the pool to be gone */
    size_t stopper_count;
};

/* join.c: sets node.roster and the lifelines. A rank that could not get ready still reports that, so that
 * the others fail at once, and with its reason. */
kv_status kv_server_join(struct kv_server *server, kv_group *group, kv_status readiness,
                         struct kv_deadline deadline);

/* addresses.c: before the ranks join, and after. */
kv_status kv_server_choose_address(struct kv_server *server, const kv_server_options *options);
kv_status kv_server_learn_job(struct kv_server *server, kv_group *job);

/* keeper.c: the thread that accepts connections, ends leases and watches the ranks; and the one that clears
 * up after peers. */
kv_status kv_keeper_start(struct kv_server *server);

/* connection.c: a thread for each connection. Takes over `fd`. */
void kv_connection_start(struct kv_server *server, int fd, bool tcp);

/* Joins the threads that have finished, or waits for all. */
void kv_connections_reap(struct kv_server *server, bool all);

kv_status kv_check_protocol(struct kv_message *greeting);

#endif
