#include "bench/ranks.h"

#include "bench/gpu.h"
#include "common/layout_flags.h"

#include <dirent.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

kv_server_options rank_serving = {sizeof rank_serving, .listen = "127.0.0.1:0"};

/* Staging is shared memory, so that a peer can map it; the pool, which is too, does not count. */
uint64_t private_bytes(void)
{
    FILE *maps = fopen("/proc/self/smaps", "re");
    char line[512];
    uint64_t kib = 0;
    for (bool is_staging = false; maps && fgets(line, sizeof line, maps);) {
        const char *field = is_staging ? "Rss:" : "Anonymous:";
        if (strchr(line, '-') && strchr(line, '-') < strchr(line, ' '))
            is_staging = strstr(line, "kv-staging");
        else if (strncmp(line, field, strlen(field)) == 0)
            kib += strtoull(line + strlen(field), NULL, 10);
    }
    if (maps)
        fclose(maps);
    return kib << 10;
}

/* Unlike resident memory, this leaves out what the allocator keeps for later. */
uint64_t heap_bytes(void)
{
#ifdef HAVE_MALLINFO2
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
#else
    return private_bytes();
#endif
}

uint64_t open_files(void)
{
    DIR *folder = opendir("/proc/self/fd");
    uint64_t count = 0;
    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    return count;
}

/* The values are there already, so that the cores are the transfer's, as they are beside a GPU. */
static uint64_t prefill(const struct order *order, const struct content *content)
{
    uint32_t layers = kv_layout_layers(content->layout);
    double last = 0;
    for (uint32_t layer = 0; layer < layers; layer++) {
        double due = order->begin + order->seconds * (layer + 1) / layers;
        struct timespec at = {(time_t)due, (long)((due - (double)(time_t)due) * 1e9)};
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &at, NULL);
        last = now_seconds();
        kv_status status = kv_seq_mark(content->pool, order->id, layer, order->tokens, NULL);
        exit_on_failure(status == KV_NOT_FOUND ? KV_OK : status);
    }
    exit_on_failure(kv_seq_publish(content->pool, order->id, NULL));
    return (uint64_t)(last * 1e9);
}

static uint64_t nanoseconds_on(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

/* The pages of a spent ticket come back a moment after its receiver has returned. */
static void create_when_there_is_room(kv_pool *pool, const char *id, uint64_t tokens)
{
    kv_status status;
    for (int tries = 0; (status = kv_seq_create(pool, id, tokens, NULL)) == KV_FULL && tries < 10000; tries++)
        usleep(1000);
    exit_on_failure(status);
}

static uint64_t obey_on_any_device(const struct order *order, struct content *content)
{
    content->id = order->id;
    content->seed = order->seed;
    content->convertible = order->convertible;
    switch (order->kind) {
    case ORDER_WRITE:
    case ORDER_STORE:
        create_when_there_is_room(content->pool, order->id, order->tokens);
        write_content(content);
        if (order->kind == ORDER_WRITE)
            exit_on_failure(kv_seq_publish(content->pool, order->id, NULL));
        return 0;
    case ORDER_PREFILL:
        return prefill(order, content);
    case ORDER_DESCRIPTORS:
        return open_files();
    case ORDER_PAGES_USED: {
        uint64_t used;
        kv_pool_get_usage(content->pool, &(uint64_t){0}, &used);
        return used;
    }
    case ORDER_CHECK:
        return check_content(content);
    case ORDER_HEAP_BYTES:
        return heap_bytes();
    case ORDER_PRIVATE_BYTES:
        return private_bytes();
    case ORDER_CPU_TIME: {
        uint64_t own = nanoseconds_on(CLOCK_THREAD_CPUTIME_ID);
        return nanoseconds_on(CLOCK_PROCESS_CPUTIME_ID) - own;
    }
    default:
        return 0;
    }
}

static struct answer obey(const struct order *order, struct content *content)
{
    return order->kind >= ORDER_NAME_GPU ? gpu_obey(order, content)
                                         : (struct answer){.number = obey_on_any_device(order, content)};
}

/* Its first answer says whether it is on a GPU. */
static noreturn void run_rank(struct worker parent, const char *name, const kv_layout *layout,
                              const kv_pool_options *options)
{
    struct content content = {.layout = layout, .rank = options->rank, .memory.size = sizeof content.memory};
    rank_serving.name = name;
    kv_server *server = NULL;
    exit_on_failure(kv_pool_create(layout, options, &content.pool));
    exit_on_failure(kv_pool_get_memory(content.pool, &content.memory));
    if (content.memory.gpu >= 0)
        gpu_start(&content);
    shuffle_pages(content.pool, layout, (uint64_t)*name << 32 | options->rank);
    exit_on_failure(kv_server_start(content.pool, &rank_serving, &server));

    struct answer answer = {.number = content.mirror != NULL};
    for (struct order order = {0}; order.kind != ORDER_EXIT; answer = obey(&order, &content)) {
        worker_tell(parent, &answer, sizeof answer);
        worker_hear(parent, &order, sizeof order);
    }
    kv_server_free(server);
    if (content.mirror)
        gpu_stop(&content);
    kv_pool_destroy(content.pool);
    _exit(EXIT_SUCCESS);
}

void ranks_tell(const struct ranks *ranks, const struct order *order)
{
    for (uint32_t rank = 0; rank < ranks->count; rank++)
        worker_tell(ranks->workers[rank], order, sizeof *order);
}

struct answers ranks_hear(const struct ranks *ranks)
{
    struct answers answers = {0, 0};
    for (uint32_t rank = 0; rank < ranks->count; rank++) {
        struct answer answer;
        worker_hear(ranks->workers[rank], &answer, sizeof answer);
        answers.sum += answer.number;
        answers.largest = answer.number > answers.largest ? answer.number : answers.largest;
    }
    return answers;
}

struct ranks *ranks_start(const char *name, kv_layout *layout, uint64_t tokens, const char *device)
{
    kv_capacity room = {sizeof room, tokens, .staging_bytes = capacity.staging_bytes,
                        capacity.staging_tokens};
    kv_pool_options options = {
        .size = sizeof options, .capacity = &room, .device = device, .multiprocessors = UINT64_MAX};
    exit_on_failure(kv_pool_check(layout, &options));

    struct ranks *ranks = allocate(1, sizeof *ranks + kv_layout_ranks(layout) * sizeof *ranks->workers);
    for (; ranks->count < kv_layout_ranks(layout); ranks->count++) {
        options.rank = ranks->count;
        struct worker worker = ranks->workers[ranks->count] = worker_start();
        if (!worker.pid)
            run_rank(worker, name, layout, &options);
    }
    ranks->layout = layout;
    ranks->on_gpu = ranks_hear(ranks).largest;
    exit_on_failure(kv_client_open(name, NULL, &ranks->client));
    return ranks;
}

struct answer ranks_ask(const struct ranks *ranks, uint32_t rank, const struct order *order)
{
    struct answer answer;
    worker_tell(ranks->workers[rank], order, sizeof *order);
    worker_hear(ranks->workers[rank], &answer, sizeof answer);
    return answer;
}

void ranks_order_on_gpu(const struct ranks *ranks, enum order_kind kind)
{
    if (ranks->on_gpu)
        ranks_order(ranks, &(struct order){.kind = kind});
}

struct answers ranks_order(const struct ranks *ranks, const struct order *order)
{
    ranks_tell(ranks, order);
    return ranks_hear(ranks);
}

void ranks_stop(struct ranks *ranks)
{
    kv_client_close(ranks->client);
    ranks_tell(ranks, &(struct order){.kind = ORDER_EXIT});
    for (uint32_t rank = 0; rank < ranks->count; rank++)
        worker_finish(ranks->workers[rank]);
    kv_layout_free(ranks->layout);
    free(ranks);
}
