/* Copies parts between a rank's pages and the slabs of a client on the same host, in one step. */
#include "base/files.h"
#include "base/machine.h"
#include "device/batch.h"
#include "transfer/node.h"

kv_status kv_handle_map_slabs(struct kv_session *session)
{
    int *fd = &session->channel->passed_fd;
    uint64_t bytes = kv_get(&session->request);
    if (!(session->node->roster->transports & 1U << KV_SHM) || *fd < 0)
        return kv_fail(KV_UNSUPPORTED, "pool %s shares no memory on this connection",
                       session->node->roster->name);

    kv_staging_destroy(&session->slabs);
    kv_status status = kv_staging_shared(&session->slabs, &session->node->pool->device, bytes, fd);
    kv_close(fd);
    if (!status)
        return KV_OK;
    kv_staging_destroy(&session->slabs);
    return status == KV_DEVICE_LOST ? status : KV_UNSUPPORTED;
}

/* Linux wakes this thread on its client's core, expecting that to wait. But the client goes on with its file,
 * and in a virtual machine the two would share that core while others sleep. */
static kv_status get_slab(struct kv_session *session, struct kv_slab *slab, struct kv_share *share)
{
    const kv_layout *model = &session->node->pool->layout;
    struct kv_part part = kv_get_part(&session->request, model, session->slabs.bytes);
    kv_leave_core(kv_get(&session->request));
    KV_TRY(kv_message_check(&session->request));
    kv_part_slab(&part, model, session->slabs.at, slab);
    *share = kv_share_whole(model, part.dtype);
    return KV_OK;
}

static kv_status fill_slab(struct kv_session *session, const struct kv_sequence *snapshot,
                           struct kv_deadline deadline)
{
    kv_pool *pool = session->node->pool;
    struct kv_route route = kv_sequence_route(pool, snapshot);
    struct kv_slab slab;
    struct kv_view view;
    KV_TRY(get_slab(session, &slab, &route.to));
    route.scope = slab.scope;
    kv_sequence_view(pool, snapshot, &view);
    return kv_copy_route(&pool->device, &route, &view, &slab.view, 0, deadline);
}

kv_status kv_handle_fill_slab(struct kv_session *session)
{
    struct kv_offers *offers = &session->node->offers;
    struct kv_deadline deadline = session->deadline;
    struct kv_reading reading;
    KV_TRY(kv_reading_begin(offers, kv_get_nonce(&session->request), &reading, &deadline));
    return kv_reading_end(offers, &reading, fill_slab(session, reading.snapshot, deadline));
}

static kv_status take_slab(struct kv_session *session, struct kv_sequence *sequence)
{
    kv_pool *pool = session->node->pool;
    struct kv_route own = kv_sequence_route(pool, sequence);
    struct kv_route route = own;
    struct kv_slab slab;
    struct kv_view view;
    KV_TRY(get_slab(session, &slab, &route.from));
    route.scope = own.scope = slab.scope;
    kv_sequence_view(pool, sequence, &view);
    KV_TRY(kv_copy_route(&pool->device, &route, &slab.view, &view, KV_STREAMING, session->deadline));
    sequence->bytes_written += kv_route_bytes(&own);
    return KV_OK;
}

kv_status kv_handle_take_slab(struct kv_session *session)
{
    return kv_write_reserved(session, take_slab);
}
