/* Each connection has a thread, which reads a request, handles it and answers. No request is handed from one
 * thread to another, which keeps small transfers quick, and a slow one holds up no other. */
#include "service/server.h"
#include "transfer/arrival.h"
#include "transfer/tasks.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_CONNECTIONS 8192
#define MOST_STRANGERS 256

struct connection {
    struct kv_list in_server;
    struct kv_server *server;
    pthread_t thread;
    bool tcp;
    bool is_stranger; /* these two are under the server's lock */
    bool finished;
    struct kv_channel channel;
    struct kv_session session;
};

static kv_status handle_roster(struct kv_session *session)
{
    kv_put_json(&session->reply, session->node->roster->root);
    return KV_OK;
}

/* The client waits for its connection to close, and a copy keeps that open until the server is freed. */
static kv_status handle_stop(struct kv_session *session)
{
    struct kv_server *server = KV_CONTAINER(session, struct connection, session)->server;
    pthread_mutex_lock(&server->lock);
    if (server->stopper_count < KV_MAX_STOPPERS)
        server->stoppers[server->stopper_count++] = fcntl(session->channel->fd, F_DUPFD_CLOEXEC, 0);
    pthread_mutex_unlock(&server->lock);
    kv_server_request_stop(server);
    return KV_OK;
}

static kv_handler *const handlers[KV_OP_END + 1] = {
    [KV_OP_ROSTER] = handle_roster,
    [KV_OP_MAP] = kv_handle_map,
    [KV_OP_OPEN_RING] = kv_handle_open_ring,
    [KV_OP_OPEN_UCX] = kv_handle_open_ucx,
    [KV_OP_OPEN_CUSTOM] = kv_handle_open_custom,
    [KV_OP_AWAIT] = kv_handle_await,
    [KV_OP_READ] = kv_handle_read,
    [KV_OP_WRITE] = kv_handle_write,
    [KV_OP_SUM_OFFER] = kv_handle_sum_offer,
    [KV_OP_TROUBLE] = kv_handle_trouble,
    [KV_OP_WRITE_SHARE] = kv_handle_write_share,
    [KV_OP_GET_MANIFEST] = kv_handle_get_manifest,
    [KV_OP_READ_ROW] = kv_handle_read_row,
    [KV_OP_MAP_SLABS] = kv_handle_map_slabs,
    [KV_OP_FILL_SLAB] = kv_handle_fill_slab,
    [KV_OP_TAKE_SLAB] = kv_handle_take_slab,
    [KV_OP_NCCL_PREPARE] = kv_handle_nccl_prepare,
    [KV_OP_NCCL_JOIN] = kv_handle_nccl_join,
    [KV_OP_NCCL_TAKE_TURN] = kv_handle_nccl_take_turn,
    [KV_OP_NCCL_END_TURN] = kv_handle_nccl_end_turn,
    [KV_OP_NCCL_SEND] = kv_handle_nccl_send,
    [KV_OP_NCCL_RECEIVE] = kv_handle_nccl_receive,
    [KV_OP_ATTACH] = kv_handle_attach,
    [KV_OP_TENANT] = kv_handle_tenant,
    [KV_OP_DESCRIBE] = kv_handle_describe,
    [KV_OP_DESCRIBE_SEQ] = kv_handle_describe_seq,
    [KV_OP_OFFER] = kv_handle_offer,
    [KV_OP_RENEW] = kv_handle_renew,
    [KV_OP_WATCH] = kv_handle_watch,
    [KV_OP_WITHDRAW] = kv_handle_withdraw,
    [KV_OP_CLAIM] = kv_handle_claim,
    [KV_OP_CONFIRM] = kv_handle_confirm,
    [KV_OP_FINISH] = kv_handle_finish,
    [KV_OP_FINISH_QUIETLY] = kv_handle_finish_quietly,
    [KV_OP_GIVE_UP] = kv_handle_give_up,
    [KV_OP_RECEIVE] = kv_handle_receive,
    [KV_OP_DECLINE] = kv_handle_decline,
    [KV_OP_BEGIN_IMPORT] = kv_handle_begin_import,
    [KV_OP_SEAL_IMPORT] = kv_handle_seal_import,
    [KV_OP_END_IMPORT] = kv_handle_end_import,
    [KV_OP_FILL] = kv_handle_fill,
    [KV_OP_FORK] = kv_handle_fork,
    [KV_OP_REVISE] = kv_handle_revise,
    [KV_OP_REMOVE] = kv_handle_remove,
    [KV_OP_CANCEL] = kv_handle_cancel,
    [KV_OP_CLEAR] = kv_handle_clear,
    [KV_OP_STOP] = handle_stop,
    [KV_OP_LORA_MODEL] = kv_handle_lora_model,
    [KV_OP_DESCRIBE_LORA] = kv_handle_describe_lora,
    [KV_OP_BEGIN_LOAD] = kv_handle_begin_load,
    [KV_OP_END_LOAD] = kv_handle_end_load,
    [KV_OP_CHANGE_TASK] = kv_handle_change_task,
    [KV_OP_SETTLE] = kv_handle_settle,
};

static kv_status dispatch(struct kv_session *session, enum kv_op op)
{
    uint32_t rank = session->node->pool->rank;
    kv_handler *handler = handlers[op] ? handlers[op] : rank ? kv_member_handler(op) : NULL;
    if (op == KV_OP_JOIN)
        return kv_fail(KV_EXISTS, "a pool named '%s' is running already", session->node->roster->name);
    if (!handler || (op >= KV_OP_DESCRIBE && rank))
        return kv_fail(KV_UNSUPPORTED, "rank %u does not serve that request", rank);
    return handler(session);
}

static kv_status hello(struct kv_session *session, enum kv_op op)
{
    if (op != KV_OP_HELLO)
        return op == KV_OP_JOIN ? dispatch(session, op)
                                : kv_fail(KV_INVALID, "a connection begins with a greeting");
    KV_TRY(kv_check_protocol(&session->request));
    kv_put_nonce(&session->reply, session->node->roster->instance);
    kv_put(&session->reply, session->node->pool->rank);
    return KV_OK;
}

/* The pause lets the exact error reach whoever asked, before the pool's end takes its place. */
static void stop_for_lost_device(struct kv_session *session)
{
    struct kv_node *node = session->node;
    if (session->channel->broken)
        shutdown(session->channel->fd, SHUT_WR);
    kv_pause(KV_GRACE, (struct kv_deadline){KV_NEVER, node->stop_fd, -1});
    kv_node_lose_rank(node, node->pool->rank);
}

/* Returns the handler's status. If the connection is finished, its channel is broken. */
static kv_status serve_one(struct kv_session *session, kv_status (*handle)(struct kv_session *, enum kv_op),
                           struct kv_deadline idle_until)
{
    enum kv_op op;
    int64_t allowed;
    KV_TRY(kv_channel_next_request(session->channel, idle_until, &op, &allowed, &session->request));
    session->deadline = (struct kv_deadline){kv_now() + allowed, idle_until.stop_fd, session->channel->fd};
    session->passed_fd = -1;
    session->answered = false;
    kv_message_reset(&session->reply);

    /* A drain waits for what rank 0 leads, down to the reply; but a watch never ends. */
    struct kv_server *server = KV_CONTAINER(session, struct connection, session)->server;
    bool holds_up_drain = op > KV_OP_DESCRIBE && op != KV_OP_WATCH;
    server->requests_to_finish += holds_up_drain;
    kv_status status = handle(session, op);
    kv_log(&session->node->tally.log, KV_LOG_DEBUG, "request %d: %s", op, status ? kv_last_error() : "done");
    if (!session->answered)
        kv_session_answer(session, status);
    else if (status)
        session->channel->broken = true;
    server->requests_to_finish -= holds_up_drain;
    return status;
}

static void end_estrangement(struct connection *connection)
{
    connection->server->stranger_count -= connection->is_stranger;
    connection->is_stranger = false;
}

static kv_status greet(struct connection *connection)
{
    struct kv_session *session = &connection->session;
    struct kv_channel *channel = &connection->channel;
    struct kv_deadline deadline = kv_deadline_in(KV_GREETING_PATIENCE, session->node->stop_fd);
    uint32_t usual_limit = channel->largest_message;
    channel->largest_message = KV_LARGEST_GREETING;
    kv_status status =
        connection->tcp ? kv_channel_accept_tls(channel, &session->node->peers.tls, deadline) : KV_OK;
    pthread_mutex_lock(&connection->server->lock);
    end_estrangement(connection);
    pthread_mutex_unlock(&connection->server->lock);
    if (!status)
        status = serve_one(session, hello, deadline);
    channel->largest_message = usual_limit;
    return status;
}

/* A connection may idle for ever, unless an import or a load holds pages for it. */
static struct kv_deadline idle_deadline(const struct kv_session *session)
{
    if (session->import)
        return session->import->round.deadline;
    return session->load ? session->load->round.deadline
                         : (struct kv_deadline){KV_NEVER, session->node->stop_fd, -1};
}

static void converse(struct connection *connection)
{
    struct kv_session *session = &connection->session;
    kv_status status = greet(connection);
    if (status) {
        kv_log(&session->node->tally.log, status == KV_PEER_LOST ? KV_LOG_DEBUG : KV_LOG_WARNING,
               "turned a caller away: %s", kv_last_error());
        return;
    }

    while (!connection->channel.broken && (!session->tenancy || kv_tenancy_await(session))) {
        serve_one(session, dispatch, idle_deadline(session));
        if (session->node->pool->device.lost)
            stop_for_lost_device(session);
    }
}

static void *run(void *argument)
{
    struct connection *connection = argument;
    struct kv_session *session = &connection->session;
    converse(connection);

    kv_change_abort(session->node->pool, &session->change,
                    kv_fail(KV_CANCELLED, "rank 0 has given up the transfer"));
    kv_import_end(session, KV_OK);
    kv_task_load_end(session, kv_fail(KV_CANCELLED, "the client has gone, or has run out of time"));
    kv_sender_disconnect(session);
    kv_lanes_close(session->lanes);
    kv_staging_destroy(&session->slabs);
    kv_convoy_leave(session);
    kv_tenancy_end(session);
    kv_channel_close(&connection->channel);
    kv_message_free(&session->request);
    kv_message_free(&session->reply);

    struct kv_server *server = connection->server;
    pthread_mutex_lock(&server->lock);
    connection->finished = true;
    pthread_mutex_unlock(&server->lock);
    kv_signal_event(server->finished_fd);
    return NULL;
}

/* Callers without the key can then neither use up the connections, nor keep out one who has it. */
static void admit_stranger(struct kv_server *server, struct connection *newcomer)
{
    pthread_mutex_lock(&server->lock);
    newcomer->is_stranger = true;
    server->stranger_count++;
    KV_EACH (node, &server->connections) {
        struct connection *connection = KV_CONTAINER(node, struct connection, in_server);
        if (server->stranger_count <= MOST_STRANGERS)
            break;
        if (connection->is_stranger)
            shutdown(connection->channel.fd, SHUT_RDWR);
        end_estrangement(connection);
    }
    pthread_mutex_unlock(&server->lock);
}

/* Only the keeper adds connections and reaps them while it runs, so the list itself needs no lock. */
void kv_connection_start(struct kv_server *server, int fd, bool tcp)
{
    struct connection *connection =
        server->connection_count < MAX_CONNECTIONS ? calloc(1, sizeof *connection) : NULL;
    if (!connection) {
        kv_log(&server->node.tally.log, KV_LOG_WARNING,
               "turned a caller away: there are too many connections");
        close(fd);
        return;
    }
    connection->server = server;
    connection->tcp = tcp;
    connection->session = (struct kv_session){.node = &server->node, .channel = &connection->channel};
    kv_channel_init(&connection->channel, fd);
    if (tcp)
        admit_stranger(server, connection);
    if (kv_thread_start(&connection->thread, "kv-connection", run, connection)) {
        pthread_mutex_lock(&server->lock);
        end_estrangement(connection);
        pthread_mutex_unlock(&server->lock);
        close(fd);
        free(connection);
        return;
    }
    kv_list_append(&server->connections, &connection->in_server);
    server->connection_count++;
}

void kv_connections_reap(struct kv_server *server, bool all)
{
    KV_EACH (node, &server->connections) {
        struct connection *connection = KV_CONTAINER(node, struct connection, in_server);
        pthread_mutex_lock(&server->lock);
        bool finished = connection->finished;
        pthread_mutex_unlock(&server->lock);
        if (!finished && !all)
            continue;
        pthread_join(connection->thread, NULL);
        kv_list_remove(node);
        server->connection_count--;
        free(connection);
    }
}
