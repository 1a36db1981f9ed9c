/* The inside of an offer, for offers.c and offer_claims.c. */
#ifndef KV_TRANSFER_OFFER_H
#define KV_TRANSFER_OFFER_H

#include "transfer/offers.h"

enum kv_offer_phase { KV_PINNING, KV_OFFERED, KV_BEING_SENT, KV_CONFIRMED, KV_DELIVERED };

struct kv_offer {
    struct kv_nonce id; /* first, so that an id can stand for an offer in a search */
    struct kv_list in_all;
    struct kv_list namesakes; /* a ring of the offers whose sequences have one id */
    struct kv_sequence *snapshot;
    char sequence_id[KV_LABEL_BYTES];
    int64_t started;
    struct kv_heap_entry expiry;
    struct kv_list readings;

    enum kv_offer_phase phase; /* only rank 0 gets past the first */
    struct kv_terms terms;
    struct kv_message pages;
    struct kv_nonce claimant;
    bool bound_to_claimant;
    uint64_t bytes;
    kv_status fatal;
    char *last_error;
    kv_status outcome; /* for the log, once it has ended */
};

static inline struct kv_offer *kv_offer_at(struct kv_list *node)
{
    return KV_CONTAINER(node, struct kv_offer, in_all);
}

/* Takes the lock, which the caller gives up again, whatever the status. */
kv_status kv_offers_lock_and_find(struct kv_offers *offers, struct kv_nonce id, struct kv_offer **offer);

static inline kv_status kv_offers_unlock(struct kv_offers *offers, kv_status status)
{
    pthread_mutex_unlock(&offers->lock);
    return status;
}

/* Counts an offer that is ending, and tells its watcher. */
void kv_offer_report(struct kv_offers *offers, struct kv_offer *offer);

#endif
