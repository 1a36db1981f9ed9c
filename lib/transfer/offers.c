/* Leases, on every rank. */
#include "base/files.h"
#include "transfer/offer.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

static int compare_ids(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct kv_nonce));
}

static int compare_sequences(const void *a, const void *b)
{
    return strcmp(a, b);
}

static struct kv_offer *offer_named(void *sequence_id)
{
    return KV_CONTAINER(sequence_id, struct kv_offer, sequence_id);
}

static struct kv_offer *namesake_of(const struct kv_offer *offer)
{
    return KV_CONTAINER(offer->namesakes.next, struct kv_offer, namesakes);
}

static kv_status index_by_sequence(struct kv_offers *offers, struct kv_offer *offer)
{
    void *const *node = tsearch(offer->sequence_id, &offers->by_sequence, compare_sequences);
    if (!node)
        return kv_fail_memory();
    kv_list_init(&offer->namesakes);
    if (*node != offer->sequence_id)
        kv_list_append(&offer_named(*node)->namesakes, &offer->namesakes);
    return KV_OK;
}

static void unindex_by_sequence(struct kv_offers *offers, struct kv_offer *offer)
{
    if (namesake_of(offer) == offer)
        tdelete(offer->sequence_id, &offers->by_sequence, compare_sequences);
    else
        *(void **)tfind(offer->sequence_id, &offers->by_sequence, compare_sequences) =
            namesake_of(offer)->sequence_id;
    kv_list_remove(&offer->namesakes);
}

kv_status kv_offers_init(struct kv_offers *offers, kv_pool *pool, struct kv_tally *tally)
{
    *offers = (struct kv_offers){pool, tally, .lock = PTHREAD_MUTEX_INITIALIZER, .timer_at = KV_NEVER};
    kv_watches_init(&offers->watches);
    kv_list_init(&offers->all);
    kv_list_init(&offers->interrupted);
    kv_cond_init(&offers->reading_ended);
    offers->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    return offers->timer_fd >= 0 ? KV_OK : kv_fail_errno("timerfd_create");
}

static void interrupt_readings(struct kv_offers *offers, struct kv_offer *offer)
{
    KV_EACH (node, &offer->readings) {
        struct kv_reading *reading = KV_CONTAINER(node, struct kv_reading, in_list);
        reading->is_interrupted = true;
        kv_signal_event(reading->ended_fd);
        kv_list_remove(node);
        kv_list_append(&offers->interrupted, node);
    }
}

static void drop_locked(struct kv_offers *offers, struct kv_offer *offer, struct kv_list *dropped)
{
    tdelete(offer, &offers->by_id, compare_ids);
    unindex_by_sequence(offers, offer);
    kv_heap_remove(&offers->by_expiry, &offer->expiry);
    kv_list_remove(&offer->in_all);
    kv_list_append(dropped, &offer->in_all);
    interrupt_readings(offers, offer);
    if (offer->phase != KV_PINNING)
        kv_offer_report(offers, offer);
    kv_sequence_release(offers->pool, offer->snapshot);
}

/* Without the lock, since a logger may be slow. */
static void free_dropped(struct kv_offers *offers, struct kv_list *dropped)
{
    KV_EACH (node, dropped) {
        struct kv_offer *offer = kv_offer_at(node);

        if (offer->phase != KV_PINNING)
            kv_tally_log(offers->tally, true, offer->sequence_id, offer->outcome, offer->bytes,
                         offer->last_error ? offer->last_error : "");
        kv_message_free(&offer->pages);
        free(offer->last_error);
        free(offer);
    }
}

void kv_offers_close(struct kv_offers *offers)
{
    pthread_mutex_lock(&offers->lock);
    offers->closed = true;
    KV_EACH (node, &offers->all)
        interrupt_readings(offers, kv_offer_at(node));
    pthread_mutex_unlock(&offers->lock);
}

void kv_offers_destroy(struct kv_offers *offers)
{
    struct kv_list dropped = {&dropped, &dropped};
    KV_EACH (node, &offers->all)
        drop_locked(offers, kv_offer_at(node), &dropped);
    free_dropped(offers, &dropped);
    kv_heap_free(&offers->by_expiry);
    kv_close(&offers->timer_fd);
    pthread_cond_destroy(&offers->reading_ended);
    pthread_mutex_destroy(&offers->lock);
}

bool kv_offers_are_none(struct kv_offers *offers)
{
    pthread_mutex_lock(&offers->lock);
    bool none = kv_list_is_empty(&offers->all);
    pthread_mutex_unlock(&offers->lock);
    return none;
}

static void set_timer(struct kv_offers *offers, int64_t at)
{
    struct itimerspec setting = {0};
    if (at != KV_NEVER)
        setting.it_value = (struct timespec){at / KV_SECOND, at % KV_SECOND};
    timerfd_settime(offers->timer_fd, TFD_TIMER_ABSTIME, &setting, NULL);
    offers->timer_at = at;
}

void kv_offers_expire(struct kv_offers *offers)
{
    int64_t now = kv_now();
    struct kv_list dropped = {&dropped, &dropped};
    struct kv_heap_entry *next;
    pthread_mutex_lock(&offers->lock);
    while ((next = kv_heap_top(&offers->by_expiry)) && next->at <= now)
        drop_locked(offers, KV_CONTAINER(next, struct kv_offer, expiry), &dropped);
    set_timer(offers, next ? next->at : KV_NEVER);
    pthread_mutex_unlock(&offers->lock);
    free_dropped(offers, &dropped);
}

static kv_status schedule(struct kv_offers *offers, struct kv_offer *offer)
{
    KV_TRY(index_by_sequence(offers, offer));
    kv_status status = kv_heap_add(&offers->by_expiry, &offer->expiry);
    if (status)
        unindex_by_sequence(offers, offer);
    else if (offer->expiry.at < offers->timer_at)
        set_timer(offers, offer->expiry.at);
    return status;
}

static kv_status insert_locked(struct kv_offers *offers, struct kv_offer *offer)
{
    struct kv_offer *const *node = tsearch(offer, &offers->by_id, compare_ids);
    if (!node || *node != offer)
        return node ? kv_fail(KV_EXISTS, "that offer exists already") : kv_fail_memory();
    kv_status status = schedule(offers, offer);
    if (status) {
        tdelete(offer, &offers->by_id, compare_ids);
        return status;
    }
    kv_list_append(&offers->all, &offer->in_all);
    kv_sequence_retain(offers->pool, offer->snapshot);
    return KV_OK;
}

kv_status kv_offers_pin(struct kv_offers *offers, struct kv_nonce offer, struct kv_sequence *snapshot,
                        int64_t lease)
{
    struct kv_offer *pinned = malloc(sizeof *pinned);
    if (!pinned)
        return kv_fail_memory();
    int64_t now = kv_now();
    *pinned = (struct kv_offer){.id = offer, .snapshot = snapshot, .started = now, .expiry.at = now + lease};
    kv_copy_text(pinned->sequence_id, sizeof pinned->sequence_id, snapshot->id);
    kv_list_init(&pinned->readings);
    pthread_mutex_lock(&offers->lock);
    kv_status status = kv_offers_unlock(offers, insert_locked(offers, pinned));
    if (status)
        free(pinned);
    return status;
}

static kv_status refuse(const struct kv_offers *offers)
{
    return offers->closed ? kv_fail(KV_PEER_LOST, "the pool is stopping")
                          : kv_fail(KV_EXPIRED, "the ticket has expired, or was used or cancelled; run "
                                                "kv-send again, with a longer --lease if need be");
}

kv_status kv_offers_lock_and_find(struct kv_offers *offers, struct kv_nonce id, struct kv_offer **offer)
{
    pthread_mutex_lock(&offers->lock);
    struct kv_offer *const *node = tfind(&id, &offers->by_id, compare_ids);
    *offer = node ? *node : NULL;
    return !*offer || (*offer)->expiry.at <= kv_now() || offers->closed ? kv_never_ok(refuse(offers)) : KV_OK;
}

kv_status kv_offers_renew(struct kv_offers *offers, struct kv_nonce offer, int64_t until)
{
    struct kv_offer *found;
    kv_status status = kv_offers_lock_and_find(offers, offer, &found);
    if (!status && until > found->expiry.at)
        kv_heap_move(&offers->by_expiry, &found->expiry, until);
    return kv_offers_unlock(offers, status);
}

void kv_offers_drop(struct kv_offers *offers, struct kv_nonce offer)
{
    struct kv_list dropped = {&dropped, &dropped};
    pthread_mutex_lock(&offers->lock);
    struct kv_offer *const *node = tfind(&offer, &offers->by_id, compare_ids);
    if (node)
        drop_locked(offers, *node, &dropped);
    pthread_mutex_unlock(&offers->lock);
    free_dropped(offers, &dropped);
}

size_t kv_offers_collect_of_sequence(struct kv_offers *offers, const char *id, struct kv_message *nonces)
{
    size_t count = 0;
    pthread_mutex_lock(&offers->lock);
    void *const *node = tfind(id, &offers->by_sequence, compare_sequences);
    const struct kv_offer *first = node ? offer_named(*node) : NULL;
    for (const struct kv_offer *offer = first; offer && (!count || offer != first);
         offer = namesake_of(offer)) {
        kv_put_nonce(nonces, offer->id);
        count++;
    }
    pthread_mutex_unlock(&offers->lock);
    return count;
}

kv_status kv_reading_begin(struct kv_offers *offers, struct kv_nonce offer, struct kv_reading *reading,
                           struct kv_deadline *deadline)
{
    *reading = (struct kv_reading){.offer = offer, .ended_fd = eventfd(0, EFD_CLOEXEC)};
    deadline->stop_fd = reading->ended_fd;
    if (reading->ended_fd < 0)
        return kv_fail_errno("eventfd");
    struct kv_offer *found;
    kv_status status = kv_offers_lock_and_find(offers, offer, &found);
    if (status) {
        kv_close(&reading->ended_fd);
    } else {
        kv_sequence_retain(offers->pool, reading->snapshot = found->snapshot);
        kv_list_append(&found->readings, &reading->in_list);
    }
    return kv_offers_unlock(offers, status);
}

kv_status kv_reading_end(struct kv_offers *offers, struct kv_reading *reading, kv_status status)
{
    kv_sequence_release(offers->pool, reading->snapshot);
    pthread_mutex_lock(&offers->lock);
    if (status == KV_PEER_LOST && reading->is_interrupted)
        status = refuse(offers);
    kv_list_remove(&reading->in_list);
    pthread_cond_broadcast(&offers->reading_ended);
    pthread_mutex_unlock(&offers->lock);
    kv_close(&reading->ended_fd);
    return status;
}

static bool is_still_read(struct kv_offers *offers, struct kv_nonce offer)
{
    KV_EACH (node, &offers->interrupted)
        if (kv_nonce_equal(KV_CONTAINER(node, struct kv_reading, in_list)->offer, offer))
            return true;
    return false;
}

void kv_offers_await_readings(struct kv_offers *offers, struct kv_nonce offer, int64_t at)
{
    pthread_mutex_lock(&offers->lock);
    while (is_still_read(offers, offer) && kv_cond_wait_until(&offers->reading_ended, &offers->lock, at))
        continue;
    pthread_mutex_unlock(&offers->lock);
}
