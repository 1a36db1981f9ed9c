/* Copies the pages of one move between the tiers. */
#include "device/batch.h"
#include "device/nest.h"
#include "plan/planner.h"
#include "pool/host_tier.h"

/* Below this, a call to the driver takes a good part of the time that its copy does. */
#define SHORTEST_DIRECT_COPY (512 * KV_KIB)

struct copying {
    struct kv_sink sink;
    const struct kv_host_tier *tier;
    bool to_host;
    struct kv_batch batch;
};

/* To the planner, a list of pages is a sequence of whole blocks that this rank has all of. */
static kv_status plan_pages(kv_pool *pool, const struct kv_move *move, uint32_t group, struct kv_range pages,
                            struct kv_sink *sink)
{
    uint64_t tokens = kv_range_length(pages) * pool->share.tokens_per_block;
    struct kv_extent extent = {.tokens = tokens, tokens};
    struct kv_share share = pool->share;
    share.deal = (struct kv_deal){1, 0, 1};
    struct kv_route route = {&pool->layout, &extent, share, share, KV_WHOLE_SCOPE};
    struct kv_view from = {share, .planes = move->to_host ? pool->planes : pool->tier->planes};
    struct kv_view to = {share, .planes = move->to_host ? pool->tier->planes : pool->planes};
    from.tables[group].pages = move->from + pages.first;
    to.tables[group].pages = move->to + pages.first;
    return kv_plan_group(&route, group, &from, &to, sink);
}

static kv_status plan_move(kv_pool *pool, const struct kv_move *move, struct kv_sink *sink)
{
    for (uint32_t first = 0, end; first < move->count; first = end) {
        uint32_t shelf = move->shelves[first];
        for (end = first + 1; shelf != KV_STATE_SHELF && end < move->count && move->shelves[end] == shelf;)
            end++;
        for (uint32_t group = 0; group < pool->layout.group_count; group++)
            if (shelf == KV_STATE_SHELF ? kv_group_layer(&pool->layout, group)->kind == KV_LAYER_STATE
                                        : group == shelf)
                KV_TRY(plan_pages(pool, move, group, (struct kv_range){first, end}, sink));
    }
    return KV_OK;
}

/* A long run goes to a GPU's copy engines, which leaves the multiprocessors to the model. */
static kv_status take_box(struct kv_sink *sink, const struct kv_box *box)
{
    struct copying *copying = KV_CONTAINER(sink, struct copying, sink);
    struct kv_batch *batch = &copying->batch;
    uint64_t bytes = kv_box_bytes(box);
    struct kv_nest nest = {0};
    if (batch->device->gpu && bytes >= SHORTEST_DIRECT_COPY)
        kv_nest_of(box, false, &nest);
    if (nest.run * kv_dtype_bytes(box->from) != bytes)
        return batch->sink.take(&batch->sink, box);

    uintptr_t from = box->end[KV_SOURCE].at;
    uintptr_t to = box->end[KV_TARGET].at;
    uintptr_t shift = copying->tier->memory.base - copying->tier->address;
    return copying->to_host ? kv_batch_download(batch, (void *)(to + shift), from, bytes)
                            : kv_batch_upload(batch, to, (const void *)(from + shift), bytes);
}

kv_status kv_move_copy(kv_pool *pool, const struct kv_move *move)
{
    struct copying copying;
    kv_status status =
        kv_batch_open(&copying.batch, &pool->device, KV_PARALLEL | KV_STREAMING, KV_NO_DEADLINE);
    copying.sink = (struct kv_sink){take_box, copying.batch.sink.box_bytes};
    copying.tier = pool->tier;
    copying.to_host = move->to_host;
    return kv_batch_close(&copying.batch, status ? status : plan_move(pool, move, &copying.sink));
}
