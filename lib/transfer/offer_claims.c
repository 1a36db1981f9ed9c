/* What rank 0 knows of an offer beyond its lease: who has claimed it, and how it has gone. */
#include "base/json_fields.h"
#include "layout/capacity.h"
#include "transfer/offer.h"

#include <stdlib.h>
#include <string.h>

kv_status kv_offers_open(struct kv_offers *offers, struct kv_nonce offer, struct kv_terms terms,
                         struct kv_message *pages, struct kv_message *reply)
{
    struct kv_offer *found;
    kv_status status = kv_offers_lock_and_find(offers, offer, &found);
    if (!status) {
        found->phase = KV_OFFERED;
        found->terms = terms;
        found->pages = *pages;
        *pages = (struct kv_message){0};
        kv_put_shape(reply, &found->snapshot->shape, &offers->pool->layout);
    }
    return kv_offers_unlock(offers, status);
}

static kv_status claim_locked(const kv_layout *layout, struct kv_offer *offer, struct kv_nonce claimant,
                              struct kv_message *reply, struct kv_claimed *claimed)
{
    if (offer->phase == KV_DELIVERED ||
        (offer->bound_to_claimant && !kv_nonce_equal(offer->claimant, claimant)))
        return kv_fail(KV_EXPIRED, "the ticket was used by another receiver");
    if (offer->phase != KV_OFFERED)
        return kv_fail(KV_BUSY, "another receiver is using the ticket");
    offer->phase = KV_BEING_SENT;
    offer->claimant = claimant;

    const struct kv_sequence *snapshot = offer->snapshot;
    *claimed = (struct kv_claimed){.offer = offer->id, .terms = offer->terms};
    kv_copy_text(claimed->id, sizeof claimed->id, snapshot->id);
    kv_put_text(reply, snapshot->id);
    kv_put_shape(reply, &snapshot->shape, layout);
    kv_put(reply, offer->terms.move);
    kv_put(reply, offer->terms.streaming);
    kv_put(reply, offer->terms.first_token);
    kv_put_all(reply, &offer->pages);
    return KV_OK;
}

kv_status kv_offers_claim(struct kv_offers *offers, struct kv_nonce offer, struct kv_nonce claimant,
                          struct kv_message *reply, struct kv_claimed *claimed)
{
    struct kv_offer *found;
    kv_status status = kv_offers_lock_and_find(offers, offer, &found);
    return kv_offers_unlock(
        offers, status ? status : claim_locked(&offers->pool->layout, found, claimant, reply, claimed));
}

kv_status kv_offers_confirm(struct kv_offers *offers, struct kv_nonce offer)
{
    struct kv_offer *found;
    kv_status status = kv_offers_lock_and_find(offers, offer, &found);
    if (!status) {
        found->phase = KV_CONFIRMED;
        found->bound_to_claimant = true;
    }
    return kv_offers_unlock(offers, status);
}

bool kv_offers_note_delivery(struct kv_offers *offers, struct kv_nonce offer, uint64_t bytes)
{
    struct kv_offer *found;
    kv_offers_lock_and_find(offers, offer, &found);
    if (found) {
        found->phase = KV_DELIVERED;
        found->bytes = bytes;
    }
    pthread_mutex_unlock(&offers->lock);
    return found;
}

/* A ticket from kv-send outlives any failure, since a person may mend the cause. An engine is waiting for its
 * send to end, so that outlives only a "try again", or a failure of someone who is not its claimant. */
kv_status kv_offers_note_failure(struct kv_offers *offers, struct kv_nonce offer, bool claimed,
                                 kv_status failure, bool *fatal)
{
    char *sentence = strdup(kv_last_error());
    struct kv_offer *found;
    kv_status status = kv_offers_lock_and_find(offers, offer, &found);
    *fatal = false;
    if (!status && (claimed || (found->phase == KV_OFFERED && !found->bound_to_claimant))) {
        *fatal = kv_nonce_is_set(found->terms.watcher.id) && !kv_status_is_temporary(failure);
        found->fatal = *fatal ? failure : KV_OK;
        found->phase = KV_OFFERED;
        free(found->last_error);
        found->last_error = sentence;
        sentence = NULL;
    }
    free(sentence);
    return kv_offers_unlock(offers, status);
}

static kv_status outcome_of(const struct kv_offers *offers, const struct kv_offer *offer, const char **what)
{
    *what = offer->phase == KV_DELIVERED   ? ""
            : offer->fatal                 ? "the receiver failed"
            : offer->expiry.at <= kv_now() ? "the lease ran out"
            : offers->closed               ? "the pool has stopped"
                                           : "the offer was cancelled";
    return offer->phase == KV_DELIVERED   ? KV_OK
           : offer->fatal                 ? offer->fatal
           : offer->expiry.at <= kv_now() ? KV_EXPIRED
           : offers->closed               ? KV_PEER_LOST
                                          : KV_CANCELLED;
}

void kv_offer_report(struct kv_offers *offers, struct kv_offer *offer)
{
    const char *what;
    char sentence[KV_ERROR_BYTES] = "";
    kv_status status = offer->outcome = outcome_of(offers, offer, &what);
    kv_append(sentence, sizeof sentence, "%s", what);
    if (status && !offer->fatal && offer->bound_to_claimant)
        kv_append(sentence, sizeof sentence, ", though the receiver may have the sequence");
    if (status && offer->last_error)
        kv_append(sentence, sizeof sentence, "%s%s",
                  offer->fatal ? ": " : "; a receiver had said: ", offer->last_error);
    free(offer->last_error);
    offer->last_error = strdup(sentence);
    kv_tally_count(offers->tally, true, status, offer->bytes);
    kv_watches_tell(&offers->watches, offer->terms.watcher, status, sentence);
}

size_t kv_offers_collect(struct kv_offers *offers, const struct kv_nonce *watch, struct kv_message *nonces)
{
    size_t count = 0;
    pthread_mutex_lock(&offers->lock);
    KV_EACH (node, &offers->all) {
        const struct kv_offer *offer = kv_offer_at(node);
        if (!watch || kv_nonce_equal(*watch, offer->terms.watcher.id)) {
            kv_put_nonce(nonces, offer->id);
            count++;
        }
    }
    pthread_mutex_unlock(&offers->lock);
    return count;
}

static json_t *in_seconds(int64_t nanoseconds)
{
    return json_real(kv_seconds(nanoseconds - nanoseconds % KV_MILLISECOND));
}

json_t *kv_transfer_entry(const char *id, const char *direction, const char *phase, int64_t started,
                          uint64_t pages)
{
    return json_pack("{sssssssosI}", "seq", id, "direction", direction, "phase", phase, "age_seconds",
                     in_seconds(kv_now() - started), "pages", (json_int_t)pages);
}

json_t *kv_offers_list(struct kv_offers *offers, json_t *list)
{
    static const char *const phases[] = {"pinning", "offered", "sending", "confirmed", "confirmed"};
    pthread_mutex_lock(&offers->lock);
    KV_EACH (node, &offers->all) {
        const struct kv_offer *offer = kv_offer_at(node);
        uint64_t pages = kv_shape_pages(&offer->snapshot->shape, &offers->pool->layout);
        json_t *entry =
            kv_transfer_entry(offer->snapshot->id, "out", phases[offer->phase], offer->started, pages);
        entry = kv_json_with(entry, "lease_seconds",
                             in_seconds(kv_deadline_left((struct kv_deadline){offer->expiry.at, -1, -1})));
        if (entry && offer->last_error) /* which is left out if it is not UTF-8 */
            json_object_set_new(entry, "last_error", json_string(offer->last_error));
        list = kv_json_pushed(list, entry);
    }
    pthread_mutex_unlock(&offers->lock);
    return list;
}
