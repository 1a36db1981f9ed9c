#include "attach/attachment.h"

#define ROUND (50 * KV_MILLISECOND)

static bool has_anything(kv_pool *pool)
{
    bool any = !kv_list_is_empty(&pool->listed);
    KV_EACH_SHELF (shelf, pool) {
        const struct kv_pages *pages = kv_pool_shelf(pool, false, shelf);
        any = any || pages->absent_count < pages->total || pages->departed_count;
    }
    return any && !kv_attachment_of(pool)->channel.broken;
}

/* A reserve that has lain untouched for a whole round is of more use to transfers. */
static void tidy(kv_pool *pool, uint32_t free_before[KV_SHELVES])
{
    kv_timeline_advance(pool);
    pool->landlord->catch_up(pool);
    KV_EACH_SHELF (shelf, pool) {
        struct kv_pages *pages = kv_pool_shelf(pool, false, shelf);
        if (pages->free_count == free_before[shelf])
            kv_pages_dismiss_free(pages, 0);
        free_before[shelf] = pages->free_count;
    }
    pool->landlord->give_back(pool);
}

static void *keep_house(void *argument)
{
    kv_pool *pool = argument;
    struct kv_attachment *attachment = kv_attachment_of(pool);
    uint32_t free_before[KV_SHELVES] = {0};
    pthread_mutex_lock(&pool->lock);
    while (!attachment->is_leaving) {
        attachment->is_steward_asleep = !has_anything(pool);
        int64_t until = attachment->is_steward_asleep ? KV_NEVER : kv_now() + ROUND;
        if (!kv_cond_wait_until(&attachment->wakes_steward, &pool->lock, until))
            tidy(pool, free_before);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

kv_status kv_steward_start(kv_pool *pool)
{
    struct kv_attachment *attachment = kv_attachment_of(pool);
    KV_TRY(kv_thread_start(&attachment->steward, "kv-steward", keep_house, pool));
    attachment->has_steward = true;
    return KV_OK;
}

void kv_steward_stop(kv_pool *pool)
{
    struct kv_attachment *attachment = kv_attachment_of(pool);
    pthread_mutex_lock(&pool->lock);
    attachment->is_leaving = true;
    pthread_cond_signal(&attachment->wakes_steward);
    pthread_mutex_unlock(&pool->lock);
    if (attachment->has_steward)
        pthread_join(attachment->steward, NULL);
}
