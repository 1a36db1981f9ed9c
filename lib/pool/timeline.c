#include "pool/host_tier.h"
#include "pool/landlord.h"

#include <stdlib.h>

struct moment {
    struct kv_list in_timeline;
    uint64_t number;
    struct kv_fence *fence;
};

static struct moment *moment_at(struct kv_list *node)
{
    return KV_CONTAINER(node, struct moment, in_timeline);
}

void kv_timeline_init(struct kv_timeline *timeline)
{
    kv_list_init(&timeline->pending);
    kv_list_init(&timeline->spare);
}

static void free_moments(struct kv_device *device, struct kv_list *moments)
{
    KV_EACH (node, moments) {
        if (moment_at(node)->fence)
            device->ops->drop_fence(device, moment_at(node)->fence);
        free(moment_at(node));
    }
}

void kv_timeline_destroy(kv_pool *pool)
{
    kv_timeline_await(pool, pool->timeline.latest, kv_deadline_in(KV_ENGINE_PATIENCE, -1));
    free_moments(&pool->device, &pool->timeline.pending);
    free_moments(&pool->device, &pool->timeline.spare);
}

/* A lost device does no more work. */
kv_status kv_timeline_advance(kv_pool *pool)
{
    struct kv_timeline *timeline = &pool->timeline;
    uint64_t before = timeline->passed;
    kv_status status = KV_OK;
    KV_EACH (node, &timeline->pending) {
        bool passed;
        status = pool->device.ops->test_fence(&pool->device, moment_at(node)->fence, &passed);
        if (!passed && !pool->device.lost)
            break;
        timeline->passed = moment_at(node)->number;
        kv_list_remove(node);
        kv_list_append(&timeline->spare, node);
    }
    for (uint32_t group = 0; timeline->passed != before && group <= pool->layout.group_count; group++)
        kv_pages_pass(group < pool->layout.group_count ? &pool->pages[group] : &pool->states,
                      timeline->passed);
    return status;
}

kv_status kv_timeline_follow_locked(kv_pool *pool, void *stream, uint64_t moment)
{
    KV_EACH (node, &pool->timeline.pending) {
        if (moment_at(node)->number > moment)
            break;
        KV_TRY(pool->device.ops->follow_fence(&pool->device, stream, moment_at(node)->fence));
    }
    return KV_OK;
}

/* Also gives the oldest pending moment, or 0. */
static struct moment *take_spare(kv_pool *pool, uint64_t *oldest)
{
    struct kv_timeline *timeline = &pool->timeline;
    pthread_mutex_lock(&pool->lock);
    if (kv_list_is_empty(&timeline->spare))
        kv_timeline_advance(pool);
    struct moment *spare = kv_list_is_empty(&timeline->spare) ? NULL : moment_at(timeline->spare.next);
    if (spare)
        kv_list_remove(&spare->in_timeline);
    *oldest = timeline->passed < timeline->latest ? timeline->passed + 1 : 0;
    pthread_mutex_unlock(&pool->lock);
    return spare;
}

/* A caller's work on the stream cannot be taken back, so without memory this waits for a spare. */
static kv_status obtain_moment(kv_pool *pool, struct moment **moment)
{
    uint64_t oldest;
    while (!(*moment = take_spare(pool, &oldest)) && !(*moment = calloc(1, sizeof **moment))) {
        if (!oldest)
            return kv_fail_memory();
        KV_TRY(kv_timeline_await(pool, oldest, kv_deadline_in(KV_ENGINE_PATIENCE, -1)));
    }
    return KV_OK;
}

kv_status kv_timeline_note(kv_pool *pool, void *stream, uint64_t *moment)
{
    struct moment *noted;
    *moment = 0;
    if (!pool->device.gpu)
        return KV_OK;
    KV_TRY(obtain_moment(pool, &noted));
    kv_status status = pool->device.ops->raise_fence(&pool->device, stream, &noted->fence);
    pthread_mutex_lock(&pool->lock);
    if (!status)
        *moment = noted->number = ++pool->timeline.latest;
    kv_list_append(status ? &pool->timeline.spare : &pool->timeline.pending, &noted->in_timeline);
    return kv_pool_unlock(pool, status);
}

static size_t count_spares(kv_pool *pool)
{
    size_t count = 0;
    pthread_mutex_lock(&pool->lock);
    KV_EACH (node, &pool->timeline.spare)
        count++;
    pthread_mutex_unlock(&pool->lock);
    return count;
}

/* A fence comes into being when it is first raised. */
kv_status kv_timeline_stock(kv_pool *pool, void *stream, size_t spares)
{
    kv_status status = KV_OK;
    for (size_t count = count_spares(pool); !status && count < spares; count++) {
        struct moment *spare = calloc(1, sizeof *spare);
        if (!spare)
            return kv_fail_memory();
        status = pool->device.ops->raise_fence(&pool->device, stream, &spare->fence);
        pthread_mutex_lock(&pool->lock);
        kv_list_append(&pool->timeline.spare, &spare->in_timeline);
        pthread_mutex_unlock(&pool->lock);
    }
    return status;
}

kv_status kv_timeline_await(kv_pool *pool, uint64_t moment, struct kv_deadline deadline)
{
    for (int64_t began = moment ? kv_now() : 0; moment;) {
        pthread_mutex_lock(&pool->lock);
        kv_status status = pool->timeline.passed < moment ? kv_timeline_advance(pool) : KV_OK;
        bool passed = pool->timeline.passed >= moment;
        pthread_mutex_unlock(&pool->lock);
        if (status || passed)
            return status;
        KV_TRY_IN(kv_back_off(began, deadline), "waiting for the engine's stream");
    }
    return KV_OK;
}

kv_status kv_stream_await(kv_pool *pool, void *stream)
{
    uint64_t moment;
    KV_TRY(kv_timeline_note(pool, stream, &moment));
    return kv_timeline_await(pool, moment, kv_deadline_in(KV_ENGINE_PATIENCE, -1));
}

static bool has_pages_to_come(kv_pool *pool)
{
    bool any = pool->tier && !kv_list_is_empty(&pool->tier->moves);
    KV_EACH_SHELF (shelf, pool) {
        const struct kv_pages *pages = kv_pool_shelf(pool, false, shelf);
        any = any || pages->retiring_count || pages->unsaved_count || pages->saving_count;
    }
    return any;
}

kv_status kv_pool_attempt(kv_pool *pool, kv_status (*attempt)(void *context), void *context,
                          struct kv_deadline deadline)
{
    for (int64_t began = 0;; began = began ? began : kv_now()) {
        pthread_mutex_lock(&pool->lock);
        kv_timeline_advance(pool);
        if (pool->landlord)
            pool->landlord->catch_up(pool);
        kv_status status = attempt(context);
        bool room_may_come = status == KV_FULL && has_pages_to_come(pool);
        pthread_mutex_unlock(&pool->lock);
        if (!room_may_come)
            return status;
        KV_TRY_IN(kv_back_off(began ? began : kv_now(), deadline),
                  "waiting for the engine's stream%s to finish with removed pages",
                  pool->tier ? " or the host tier" : "");
    }
}
