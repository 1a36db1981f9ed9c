/* An attached engine's connection, from its first request until the engine can no longer write. */
#include "base/files.h"
#include "base/shared.h"
#include "layout/layout_json.h"
#include "transfer/copies.h"
#include "transfer/node.h"

#include <stdlib.h>
#include <sys/mman.h>

#define SETTLING_PATIENCE (10 * KV_SECOND) /* of an engine that leaves, for those of the other ranks */
#define EXIT_PATIENCE (10 * KV_SECOND)

struct kv_tenancy {
    struct kv_tenant tenant;
    int process_fd; /* readable once the engine's process has ended; -1 on kernels before 5.3 */
    int news_fd;
    _Atomic uint64_t *news;
    bool has_memory;
};

static void close_tenancy(struct kv_session *session, bool may_be_writing)
{
    struct kv_tenancy *tenancy = session->tenancy;
    if (tenancy->news) {
        kv_tenant_end(session->node->pool, &tenancy->tenant, may_be_writing);
        munmap((void *)tenancy->news, sizeof *tenancy->news);
    }
    kv_close(&tenancy->process_fd);
    kv_close(&tenancy->news_fd);
    free(tenancy);
    session->tenancy = NULL;
}

static kv_status open_tenancy(struct kv_session *session, struct kv_tenancy *tenancy)
{
    *tenancy = (struct kv_tenancy){.process_fd = session->channel->passed_fd, .news_fd = -1};
    session->channel->passed_fd = -1;
    KV_TRY(kv_shared_create("kv-news", sizeof *tenancy->news, &tenancy->news_fd));
    void *news = mmap(NULL, sizeof *tenancy->news, PROT_READ | PROT_WRITE, MAP_SHARED, tenancy->news_fd, 0);
    if (news == MAP_FAILED)
        return kv_fail_errno("mmap");
    tenancy->news = news;
    return kv_tenant_begin(session->node->pool, &tenancy->tenant, tenancy->news);
}

kv_status kv_handle_attach(struct kv_session *session)
{
    kv_pool *pool = session->node->pool;
    if (session->channel->tls || session->tenancy)
        return kv_fail(KV_INVALID, "an engine attaches once, and on the rank's own host");
    if (pool->adopted)
        return kv_fail(KV_UNSUPPORTED, "its memory is another engine's, which has had libkv adopt it");
    KV_TRY(kv_node_check_serving(session->node));
    if (!(session->tenancy = malloc(sizeof *session->tenancy)))
        return kv_fail_memory();
    kv_status status = open_tenancy(session, session->tenancy);
    if (status) {
        close_tenancy(session, false);
        return status;
    }
    kv_put_json(&session->reply, json_object_get(session->node->roster->root, "cache"));
    kv_put_text(&session->reply, pool->device.uuid);
    kv_put_bytes(&session->reply, &pool->room, sizeof pool->room);
    session->passed_fd = session->tenancy->news_fd;
    kv_log(&session->node->tally.log, KV_LOG_INFO, "an engine has attached");
    return KV_OK;
}

static void detach(struct kv_session *session)
{
    struct kv_deadline deadline = kv_deadline_within(session->deadline, SETTLING_PATIENCE);
    bool gives_up = false;
    for (int64_t began = kv_now();
         !gives_up && kv_proposal_is_pending(session->node->pool, &session->tenancy->tenant, NULL);)
        gives_up = kv_back_off(began, deadline) != KV_OK;
    kv_log(&session->node->tally.log, gives_up ? KV_LOG_WARNING : KV_LOG_INFO, "an engine has detached%s",
           gives_up ? ", and what the other ranks' engines have not published or removed too is void" : "");
    close_tenancy(session, false);
}

kv_status kv_handle_tenant(struct kv_session *session)
{
    kv_pool *pool = session->node->pool;
    if (!session->tenancy)
        return kv_fail(KV_INVALID, "no engine has attached on this connection");
    KV_EACH_SHELF (shelf, pool) {
        size_t count;
        const uint32_t *pages = kv_get_pages(&session->request, &count);
        KV_TRY(kv_tenant_take_back(pool, &session->tenancy->tenant, shelf, pages, count));
    }
    enum kv_errand errand = kv_get_at_most(&session->request, KV_ERRAND_END - 1);
    KV_TRY(kv_message_check(&session->request));
    session->tenancy->has_memory = session->tenancy->has_memory || errand == KV_MAP_MEMORY;
    if (errand != KV_DETACH)
        return kv_errand_run(session, &session->tenancy->tenant, errand);
    detach(session);
    return KV_OK;
}

/* The socket alone would not tell, if the engine has forked a child that lives on. */
static kv_status await_either(const struct kv_session *session, short events, bool *has_died)
{
    struct pollfd waited[] = {{session->tenancy->process_fd, POLLIN, 0}, {session->channel->fd, events, 0}};
    KV_TRY(kv_wait_any(waited, KV_COUNT(waited), (struct kv_deadline){KV_NEVER, session->node->stop_fd, -1}));
    *has_died = waited[0].revents;
    return KV_OK;
}

bool kv_tenancy_await(struct kv_session *session)
{
    bool has_died = false;
    return kv_channel_has_pending(session->channel) ||
           (!await_either(session, POLLIN, &has_died) && !has_died);
}

/* A dying process closes its sockets while its GPU may still be running its kernels. One that lives on after
 * that has either given up on the pool, or become another program. */
static kv_status await_exit(const struct kv_session *session)
{
    int process_fd = session->tenancy->process_fd;
    bool has_died;
    KV_TRY(await_either(session, POLLRDHUP, &has_died));
    kv_status status =
        process_fd < 0 ? KV_OK
                       : kv_wait(process_fd, POLLIN, kv_deadline_in(EXIT_PATIENCE, session->node->stop_fd));
    return status == KV_TIMEOUT ? KV_OK : status;
}

void kv_tenancy_end(struct kv_session *session)
{
    if (!session->tenancy)
        return;
    bool may_be_writing = session->tenancy->has_memory && await_exit(session) != KV_OK;
    close_tenancy(session, may_be_writing);
    if (!may_be_writing)
        kv_log(&session->node->tally.log, KV_LOG_WARNING,
               "an attached engine has gone, and its pages are released");
}
