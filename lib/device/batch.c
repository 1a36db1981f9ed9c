#include "device/batch.h"

#include "base/list.h"

static kv_status submit(struct kv_batch *batch)
{
    size_t count = batch->count;
    if (count == 0)
        return KV_OK;
    batch->count = 0;
    KV_TRY(count == KV_BATCH_BOXES ? kv_deadline_poll(batch->deadline) : kv_deadline_check(batch->deadline));
    return batch->device->ops->execute(batch, batch->boxes, count);
}

static kv_status take_box(struct kv_sink *sink, const struct kv_box *box)
{
    struct kv_batch *batch = KV_CONTAINER(sink, struct kv_batch, sink);
    batch->boxes[batch->count++] = *box;
    return batch->count == KV_BATCH_BOXES ? submit(batch) : KV_OK;
}

kv_status kv_batch_open(struct kv_batch *batch, struct kv_device *device, unsigned manner,
                        struct kv_deadline deadline)
{
    batch->sink = (struct kv_sink){.take = take_box};
    batch->device = device;
    batch->manner = manner;
    batch->deadline = deadline;
    batch->queue = NULL;
    batch->scratch = 0;
    batch->count = 0;
    return device->ops->begin(batch);
}

kv_status kv_batch_close(struct kv_batch *batch, kv_status status)
{
    if (!status)
        status = kv_batch_flush(batch);
    batch->device->ops->end(batch);
    return status;
}

kv_status kv_batch_flush(struct kv_batch *batch)
{
    KV_TRY(submit(batch));
    return batch->device->ops->wait(batch);
}

kv_status kv_batch_clear(struct kv_batch *batch, uintptr_t at, uint64_t bytes)
{
    KV_TRY(submit(batch));
    return batch->device->ops->clear(batch, at, bytes);
}

kv_status kv_batch_hash(struct kv_batch *batch, struct kv_hashed_rows rows, uintptr_t total)
{
    KV_TRY(submit(batch));
    return rows.count && rows.bytes ? batch->device->ops->hash(batch, rows, total) : KV_OK;
}

kv_status kv_batch_read_word(struct kv_batch *batch, uintptr_t at, uint64_t *word)
{
    KV_TRY(submit(batch));
    return batch->device->ops->read_word(batch, at, word);
}

kv_status kv_batch_upload(struct kv_batch *batch, uintptr_t to, const void *from, uint64_t bytes)
{
    KV_TRY(submit(batch));
    return batch->device->ops->upload(batch, to, from, bytes);
}

kv_status kv_batch_download(struct kv_batch *batch, void *to, uintptr_t from, uint64_t bytes)
{
    KV_TRY(submit(batch));
    return batch->device->ops->download(batch, to, from, bytes);
}

kv_status kv_copy_route(struct kv_device *device, const struct kv_route *route, const struct kv_view *source,
                        const struct kv_view *target, unsigned manner, struct kv_deadline deadline)
{
    struct kv_batch batch;
    kv_status status = kv_batch_open(&batch, device, manner, deadline);
    return kv_batch_close(&batch, status ? status : kv_plan_direct(route, source, target, &batch.sink));
}
