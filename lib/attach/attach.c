/* Mapping a rank of a running pool, and leaving it. */
#include "attach/attachment.h"
#include "base/files.h"
#include "base/options.h"
#include "base/shared.h"
#include "layout/layout_json.h"
#include "transport/floor_plan.h"

#include <kv/attach.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static void close_attachment(struct kv_attachment *attachment)
{
    if (attachment->news)
        munmap((void *)attachment->news, sizeof *attachment->news);
    kv_channel_close(&attachment->channel);
    kv_message_free(&attachment->message);
    pthread_cond_destroy(&attachment->wakes_steward);
    free(attachment);
}

static void leave(kv_pool *pool)
{
    struct kv_attachment *attachment = kv_attachment_of(pool);
    kv_steward_stop(pool);
    kv_timeline_await(pool, pool->timeline.latest, kv_deadline_in(KV_ENGINE_PATIENCE, -1));
    kv_errand_begin(pool, KV_DETACH);
    kv_attachment_call(attachment, KV_OP_TENANT, -1);
    close_attachment(attachment);
    pool->landlord = NULL;
}

static kv_status connect_to_rank(struct kv_attachment *attachment, uint32_t rank)
{
    struct kv_endpoint endpoint = {0};
    KV_TRY(kv_socket_path(attachment->name, rank, endpoint.path));
    kv_status status =
        kv_channel_connect(&attachment->channel, &endpoint, NULL, kv_deadline_in(attachment->timeout, -1));
    if (status == KV_PEER_LOST)
        return kv_fail(KV_NOT_FOUND,
                       "no pool named '%s' has a rank %u on this host; kv-inspect lists the pools",
                       attachment->name, rank);
    KV_TRY(status);
    kv_put(&attachment->message, KV_PROTOCOL_VERSION);
    return kv_attachment_call(attachment, KV_OP_HELLO, -1);
}

static kv_status begin_tenancy(struct kv_attachment *attachment)
{
    int process_fd = (int)syscall(SYS_pidfd_open, getpid(), 0);
    kv_message_reset(&attachment->message);
    kv_status status = kv_attachment_call(attachment, KV_OP_ATTACH, process_fd);
    kv_close(&process_fd);
    KV_TRY_IN(status, "cannot attach to pool %s", attachment->name);

    KV_TRY(kv_shared_check(attachment->channel.passed_fd, sizeof *attachment->news));
    void *news =
        mmap(NULL, sizeof *attachment->news, PROT_READ, MAP_SHARED, attachment->channel.passed_fd, 0);
    if (news == MAP_FAILED)
        return kv_fail_errno("mmap");
    attachment->news = news;
    return KV_OK;
}

static kv_status open_pool(struct kv_message *reply, const kv_attach_options *options, kv_pool **pool)
{
    json_t *cache;
    kv_layout *layout = NULL;
    KV_TRY(kv_get_json(reply, &cache));
    kv_status status = kv_layout_from_json(cache, &layout);
    json_decref(cache);
    KV_TRY(status);

    char device[KV_GPU_ID_BYTES + 8] = "";
    const char *gpu = kv_get_text(reply);
    kv_append(device, sizeof device, *gpu ? "cuda:%s" : "cpu%s", gpu);
    kv_pool_options settings = {.size = sizeof settings,
                                .device = device,
                                .rank = options->rank,
                                .threads = options->threads,
                                .multiprocessors = options->multiprocessors};
    status = kv_pool_open(layout, &settings, pool);
    kv_layout_free(layout);
    return status;
}

static kv_status add_empty_shelves(struct kv_message *reply, kv_pool *pool)
{
    size_t bytes;
    const void *room = kv_get_bytes(reply, &bytes);
    reply->spoiled = reply->spoiled || bytes != sizeof pool->room;
    KV_TRY(kv_message_check(reply));
    memcpy(&pool->room, room, bytes);
    KV_TRY(kv_pool_add_shelves(pool));
    KV_EACH_SHELF (shelf, pool)
        KV_TRY(kv_pages_make_absent(kv_pool_shelf(pool, false, shelf), true));
    return KV_OK;
}

static kv_status map_by_plan(kv_pool *pool, struct kv_floor_plan *plan)
{
    struct kv_attachment *attachment = kv_attachment_of(pool);
    kv_errand_begin(pool, KV_MAP_MEMORY);
    KV_TRY(kv_attachment_call(attachment, KV_OP_TENANT, -1));
    KV_TRY(kv_get_floor_plan(&attachment->message, &pool->layout, plan));
    if (plan->piece_count != 1 || !kv_share_equal(&plan->share, &pool->share))
        return kv_fail(KV_DAMAGED, "its memory does not fit its layout");
    KV_TRY(pool->device.ops->import(&pool->device, attachment->channel.passed_fd, plan->pieces->bytes,
                                    plan->owner, true, &pool->memory));
    plan->pieces->base = pool->memory.base;
    kv_floor_plan_place(plan);
    KV_SWAP(pool->planes, plan->planes);
    return KV_OK;
}

static kv_status move_in(kv_pool *pool, struct kv_attachment *attachment)
{
    struct kv_floor_plan plan = {0};
    pool->landlord = &attachment->landlord;
    kv_status status = map_by_plan(pool, &plan);
    kv_floor_plan_free(&plan);
    kv_close(&attachment->channel.passed_fd);
    KV_TRY_IN(status, "cannot map pool %s", attachment->name);
    return kv_steward_start(pool);
}

static kv_status learn_pool(struct kv_attachment *attachment, const kv_attach_options *options,
                            kv_pool **pool)
{
    KV_TRY(kv_duration("timeout", options->timeout, KV_DEFAULT_TIMEOUT, &attachment->timeout));
    KV_TRY(connect_to_rank(attachment, options->rank));
    KV_TRY(begin_tenancy(attachment));
    KV_TRY(open_pool(&attachment->message, options, pool));
    return add_empty_shelves(&attachment->message, *pool);
}

kv_status kv_pool_attach(const char *name, const kv_attach_options *options, kv_pool **pool)
{
    KV_REQUIRE(name);
    KV_REQUIRE(pool);
    kv_attach_options given;
    KV_READ_OPTIONS(given, options);
    KV_TRY(kv_name_check(name));
    struct kv_attachment *attachment = calloc(1, sizeof *attachment);
    if (!attachment)
        return kv_fail_memory();
    kv_landlord_init(&attachment->landlord);
    attachment->landlord.leave = leave;
    kv_copy_text(attachment->name, sizeof attachment->name, name);
    kv_channel_init(&attachment->channel, -1);
    kv_cond_init(&attachment->wakes_steward);

    kv_pool *made = NULL;
    kv_status status = learn_pool(attachment, &given, &made);
    if (status)
        close_attachment(attachment);
    return kv_pool_deliver(made, status ? status : move_in(made, attachment), pool);
}
