/* A call turned into a job for the device. */
#include "attention/operands.h"
#include "base/options.h"
#include "lora/batch.h"

#include <inttypes.h>

static kv_status read_experts(const kv_lora_batch *batch, const kv_lora_call *call, struct kv_lora_job *job)
{
    if (job->experts == 1 && !call->experts)
        return KV_OK;
    if (job->experts == 1)
        return kv_fail(KV_INVALID, "`experts` is given, and the module has none");
    if (!call->experts || (uintptr_t)call->experts % sizeof *call->experts)
        return kv_fail(KV_INVALID, "the module has %u experts, so `experts` must be an array of int32_t",
                       job->experts);
    if (call->y.heads > batch->most.experts_per_token)
        return kv_fail(KV_TOO_LARGE,
                       "the outputs have %" PRIu64 " heads, and the batch's experts_per_token is %" PRIu64,
                       call->y.heads, batch->most.experts_per_token);
    job->heads = (uint32_t)call->y.heads;
    job->chosen = call->experts;
    return KV_OK;
}

static kv_status read_operands(const kv_lora_batch *batch, const kv_lora_call *call, struct kv_lora_job *job)
{
    const char *source = "the rank's share of the module";
    KV_TRY(kv_operand_read_up_to(&call->x, "inputs", batch->row_count, KV_MAX_FEATURES, &job->x));
    KV_TRY(kv_operand_read_up_to(&call->y, "outputs", batch->row_count, KV_MAX_FEATURES, &job->y));
    KV_TRY(read_experts(batch, call, job));
    KV_TRY(kv_operand_check_shape(&call->x, "inputs", call->x.heads == 1 ? 1 : job->heads, job->in, source));
    KV_TRY(kv_operand_check_shape(&call->y, "outputs", job->heads, job->out, source));
    if (call->x.heads == 1)
        job->x.head_stride = 0;
    job->x_dtype = (kv_dtype)call->x.dtype;
    job->y_dtype = (kv_dtype)call->y.dtype;
    return KV_OK;
}

static kv_status describe(const kv_lora_batch *batch, uint32_t layer, kv_module module,
                          const kv_lora_call *call, struct kv_lora_job *job)
{
    const kv_lora_cache *cache = batch->cache;
    const kv_lora_model *model = cache->model;
    struct kv_lora_cut cut;
    KV_TRY(kv_flags_check(call->flags, KV_LORA_LEAVE_MAGNITUDES));
    if (!kv_module_name(module))
        return kv_fail(KV_INVALID, "%d is no module", (int)module);
    if (!kv_site_cut(model, cache->pool->rank, layer, module, &cut))
        return kv_fail(KV_NOT_FOUND, "rank %u has no %s in layer %u", cache->pool->rank,
                       kv_module_name(module), layer);
    *job = (struct kv_lora_job){
        .tile_count = (const uint32_t *)batch->plan.device,
        .tiles = (const struct kv_lora_tile *)(batch->plan.device + KV_TILES_AT),
        .rows = (const uint32_t *)(batch->plan.device + batch->rows_at),
        .most_tiles = batch->tile_count,
        .tokens = batch->row_count,
        .entry = (layer - (uint32_t)cache->paging.layers.first) * model->columns + model->column_of[module],
        .dtype = model->dtype,
        .in = cut.in.length,
        .out = cut.out.length,
        .max_rank = model->max_rank,
        .experts = cut.experts,
        .heads = 1,
        .scratch = (float *)batch->scratch.device,
    };
    KV_TRY_IN(read_operands(batch, call, job), "%s of layer %u", kv_module_name(module), layer);
    if (batch->with_magnitudes >> module & 1 && !(call->flags & KV_LORA_LEAVE_MAGNITUDES))
        return kv_fail(KV_UNSUPPORTED,
                       "a task of the batch has DoRA's magnitudes for %s; see to them, and say so with "
                       "KV_LORA_LEAVE_MAGNITUDES",
                       kv_module_name(module));
    return KV_OK;
}

static kv_status launch(const kv_lora_batch *batch, const struct kv_lora_job *job, void *stream)
{
    struct kv_device *device = &batch->cache->pool->device;
    if (!device->ops->adapt)
        return kv_fail(KV_UNSUPPORTED, "this build cannot apply adapters on %s", device->ops->name);
    return job->most_tiles ? device->ops->adapt(device, stream, job) : KV_OK;
}

/* One that a staged change has set aside can go without warning. */
static bool has_left(const kv_lora_cache *cache, const struct kv_lora_group *group)
{
    return cache->seats[group->seat].tenancy != group->tenancy || group->content->task->change;
}

/* Another thread may end a request at any time, and its task's pages must not change under the work. */
static kv_status begin_reading(const kv_lora_batch *batch)
{
    kv_lora_cache *cache = batch->cache;
    kv_lora_lock(cache);
    for (uint32_t i = 0; i < batch->group_count; i++)
        if (has_left(cache, &batch->groups[i]))
            return kv_lora_unlock(
                cache,
                kv_fail(KV_EXPIRED, "a task of the batch has left the device; ensure the batch again"));
    for (uint32_t i = 0; i < batch->group_count; i++)
        batch->groups[i].content->readers++;
    return kv_lora_unlock(cache, KV_OK);
}

/* The moment at which a task was let go may then lie before the work that has just been queued. */
static bool may_have_been_let_go(const kv_lora_batch *batch)
{
    bool any = batch->cache->letting_go;
    for (uint32_t i = 0; i < batch->group_count && !any; i++)
        any = kv_content_is_done_on_device(batch->groups[i].content);
    return any;
}

static kv_status end_reading(const kv_lora_batch *batch, kv_status status, void *stream)
{
    kv_lora_cache *cache = batch->cache;
    uint64_t moment = 0;
    kv_lora_lock(cache);
    if (!status && cache->pool->device.gpu && may_have_been_let_go(batch)) {
        kv_lora_unlock(cache, KV_OK);
        status = kv_timeline_note(cache->pool, stream, &moment);
        kv_lora_lock(cache);
    }
    for (uint32_t i = 0; i < batch->group_count; i++) {
        struct kv_content *content = batch->groups[i].content;
        content->read_until = kv_max(content->read_until, moment);
        content->readers--;
    }
    kv_lora_announce_progress(cache);
    return kv_lora_unlock(cache, status);
}

static bool any_task_has(const kv_lora_batch *batch, uint32_t entry)
{
    for (uint32_t i = 0; i < batch->group_count; i++)
        if (batch->groups[i].rows && batch->cache->seats[batch->groups[i].seat].table.weights[entry].rank)
            return true;
    return false;
}

kv_status kv_lora_apply(kv_lora_batch *batch, uint32_t layer, kv_module module, const kv_lora_call *call,
                        void *stream)
{
    KV_REQUIRE(batch);
    if (!batch->cache->model)
        return KV_OK;
    KV_REQUIRE(call);
    kv_lora_call given;
    struct kv_lora_job job;
    bool is_capturing;
    KV_READ_OPTIONS(given, call);
    KV_TRY(describe(batch, layer, module, &given, &job));
    KV_TRY(kv_device_is_capturing(&batch->cache->pool->device, stream, &is_capturing));

    if (is_capturing) {
        job.tokens = (uint32_t)kv_min(batch->most.rows, kv_min(given.x.tokens, given.y.tokens));
        job.most_tiles = kv_lora_most_tiles(batch, job.tokens);
        KV_TRY(launch(batch, &job, stream));
        batch->captured_plain |= given.flags & KV_LORA_LEAVE_MAGNITUDES ? 0 : (uint64_t)1 << module;
        return KV_OK;
    }
    if (!(batch->modules >> module & 1))
        return KV_OK;
    KV_TRY(begin_reading(batch));
    return end_reading(batch, any_task_has(batch, job.entry) ? launch(batch, &job, stream) : KV_OK, stream);
}
