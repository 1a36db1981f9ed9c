#include "service/slabs.h"

#include "base/files.h"
#include "transfer/node.h"

#include <sched.h>
#include <stdlib.h>

struct kv_slab_user {
    struct kv_link *link;
    bool is_out_of_reach;
    bool is_busy[KV_SLABS];
};

kv_status kv_slabs_open(struct kv_slabs *slabs, kv_client *client, uint64_t bytes,
                        struct kv_deadline deadline)
{
    const struct kv_roster *roster = client->link->roster;
    uint32_t ranks = kv_layout_ranks(roster->layout);
    *slabs = (struct kv_slabs){client, deadline, bytes, -1, .users = calloc(ranks, sizeof *slabs->users)};
    if (!slabs->users)
        return kv_fail_memory();
    slabs->user_count = ranks;
    bool is_shared =
        kv_staging_shared(&slabs->memory, &client->device, KV_SLABS * bytes, &slabs->fd) == KV_OK;
    for (uint32_t rank = 0; rank < ranks; rank++)
        slabs->users[rank].is_out_of_reach = !is_shared || client->tcp || !kv_roster_is_near(roster, rank) ||
                                             !(roster->transports & 1U << KV_SHM);

    /* A limit on the size of files applies to shared memory too. */
    slabs->at = is_shared ? slabs->memory.at : aligned_alloc(4 * KV_KIB, KV_SLABS * bytes);
    return slabs->at ? KV_OK : kv_fail_memory();
}

/* A rank holds the sequence's pages while it copies, and the caller is to find them free. */
static void let_finish(struct kv_link *link, struct kv_deadline deadline)
{
    while (link && link->channel.unanswered && !link->channel.broken)
        kv_channel_await(&link->channel, &link->message, deadline);
}

kv_status kv_slabs_close(struct kv_slabs *slabs, kv_status status)
{
    if (!slabs->client)
        return status;
    struct kv_failure failure = {0};
    kv_failure_keep(&failure, status);
    struct kv_deadline soon = kv_deadline_in(KV_GRACE, -1);
    for (uint32_t rank = 0; rank < slabs->user_count; rank++) {
        let_finish(slabs->users[rank].link, soon);
        kv_link_close(slabs->users[rank].link);
    }

    free(slabs->users);
    if (slabs->at != slabs->memory.at)
        free(slabs->at);
    kv_staging_destroy(&slabs->memory);
    kv_close(&slabs->fd);
    *slabs = (struct kv_slabs){0};
    return kv_failure_raise(&failure);
}

static kv_status share_with(struct kv_slabs *slabs, uint32_t rank)
{
    struct kv_slab_user *user = &slabs->users[rank];
    KV_TRY(kv_client_reach(slabs->client, rank, slabs->deadline, &user->link));
    struct kv_link *link = user->link;
    kv_put(kv_link_request(link), slabs->memory.bytes);
    KV_TRY(kv_channel_ask_passing(&link->channel, KV_OP_MAP_SLABS, &link->message, slabs->fd,
                                  kv_slabs_next_deadline(slabs)));
    kv_status status = kv_channel_await(&link->channel, &link->message, kv_slabs_next_deadline(slabs));
    user->is_out_of_reach = status == KV_UNSUPPORTED;
    return user->is_out_of_reach ? KV_OK : status;
}

static kv_status from_rank(const struct kv_slabs *slabs, uint32_t rank, kv_status status)
{
    return status ? kv_context(status, "rank %u of pool %s", rank, slabs->client->pool) : KV_OK;
}

kv_status kv_slabs_reach(struct kv_slabs *slabs, uint32_t rank, struct kv_message **request)
{
    struct kv_slab_user *user = &slabs->users[rank];
    if (!user->link && !user->is_out_of_reach)
        KV_TRY(from_rank(slabs, rank, share_with(slabs, rank)));
    *request = user->is_out_of_reach ? NULL : kv_link_request(user->link);
    return KV_OK;
}

kv_status kv_slabs_ask(struct kv_slabs *slabs, uint32_t rank, enum kv_op op, uint64_t turn,
                       struct kv_part part)
{
    struct kv_slab_user *user = &slabs->users[rank];
    for (kv_role role = 0; role < KV_ROLES; role++)
        part.offsets[role] += turn % KV_SLABS * slabs->bytes;
    kv_put_part(&user->link->message, &part);
    kv_put(&user->link->message, (uint64_t)sched_getcpu());
    user->is_busy[turn % KV_SLABS] = true;
    return from_rank(
        slabs, rank,
        kv_channel_ask(&user->link->channel, op, &user->link->message, kv_slabs_next_deadline(slabs)));
}

kv_status kv_slabs_await(struct kv_slabs *slabs, uint64_t turn)
{
    for (uint32_t rank = 0; rank < slabs->user_count; rank++) {
        struct kv_slab_user *user = &slabs->users[rank];
        if (!user->is_busy[turn % KV_SLABS])
            continue;
        user->is_busy[turn % KV_SLABS] = false;
        KV_TRY(from_rank(
            slabs, rank,
            kv_channel_await(&user->link->channel, &user->link->message, kv_slabs_next_deadline(slabs))));
    }
    return KV_OK;
}
