#include "served.h"

#include "pool/pool.h"

#include <pthread.h>
#include <unistd.h>

static char folder[] = "/tmp/kv-test-XXXXXX";

int enter_scratch_folder(void **state)
{
    (void)state;
    return !mkdtemp(folder) || chdir(folder) || setenv("KV_RUNTIME_DIR", folder, true);
}

/* Fails if a pool has left anything else behind. */
int leave_scratch_folder(void **state)
{
    (void)state;
    unlink("key");
    unlink("s.safetensors");
    unlink("s.tar");
    return rmdir(folder);
}

struct joining {
    pthread_t thread;
    kv_pool *pool;
    kv_server_options options;
    kv_server **server;
    struct kv_failure failure;
};

static void *join(void *argument)
{
    struct joining *joining = argument;
    kv_failure_keep(&joining->failure, kv_server_start(joining->pool, &joining->options, joining->server));
    return NULL;
}

void serve(struct served *served, const char *name, uint32_t copies)
{
    serve_with(served, (kv_server_options){.name = name}, copies);
}

void serve_with(struct served *served, kv_server_options options, uint32_t copies)
{
    naive_create(&served->pool, copies);
    start_servers(served, options);
}

void start_servers(struct served *served, kv_server_options options)
{
    options.size = sizeof options;
    options.listen = "127.0.0.1:0";
    struct joining ranks[NAIVE_MAX_RANKS];
    for (uint32_t rank = 0; rank < served->pool.rank_count; rank++) {
        ranks[rank] =
            (struct joining){.pool = served->pool.ranks[rank], options, .server = &served->servers[rank]};
        assert_int_equal(pthread_create(&ranks[rank].thread, NULL, join, &ranks[rank]), 0);
    }
    for (uint32_t rank = 0; rank < served->pool.rank_count; rank++)
        pthread_join(ranks[rank].thread, NULL);
    for (uint32_t rank = 0; rank < served->pool.rank_count; rank++)
        assert_ok(kv_failure_raise(&ranks[rank].failure));
    assert_ok(kv_client_open(options.name, NULL, &served->client));
}

void stop_serving(struct served *served)
{
    kv_client_close(served->client);
    for (uint32_t rank = 0; rank < served->pool.rank_count; rank++) {
        assert_ok(kv_server_stop(served->servers[rank]));
        kv_server_free(served->servers[rank]);
    }
    naive_destroy(&served->pool);
}

static void await_retiring_pages(kv_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    uint64_t latest = pool->timeline.latest;
    pthread_mutex_unlock(&pool->lock);
    kv_timeline_await(pool, latest, kv_deadline_in(KV_ENGINE_PATIENCE, -1));
}

uint64_t pages_used_in(const struct served *served)
{
    uint64_t sum = 0;
    for (uint32_t rank = 0; rank < served->pool.rank_count; rank++) {
        uint64_t total;
        uint64_t used;
        await_retiring_pages(served->pool.ranks[rank]);
        kv_pool_get_usage(served->pool.ranks[rank], &total, &used);
        sum += used;
    }
    return sum;
}

void await_pages_used(const struct served *served, uint64_t pages)
{
    for (int tries = 0; tries < 10000 && pages_used_in(served) != pages; tries++)
        usleep(1000);
    assert_int_equal(pages_used_in(served), pages);
}

kv_status receive_when_free(const struct served *served, const kv_descriptor *ticket,
                            const kv_receive_options *options)
{
    kv_status status;
    for (int tries = 0;
         (status = kv_client_receive(served->client, ticket, options, NULL)) == KV_BUSY && tries < 10000;
         tries++)
        usleep(1000);
    return status;
}

void require_ucx(void)
{
#ifndef HAVE_UCX
    skip_because("this build has no UCX");
#endif
}
