/* A rank's offers: snapshots that are pinned until a lease ends. Every rank lets its own expire, so a
 * lease ends even if no message gets through. Rank 0 alone says whether a lease has held, and its lease is
 * the first to end. Thread-safe. */
#ifndef KV_TRANSFER_OFFERS_H
#define KV_TRANSFER_OFFERS_H

#include "base/heap.h"
#include "pool/pool.h"
#include "transfer/tally.h"
#include "transfer/watch.h"

struct kv_offers {
    kv_pool *pool;
    struct kv_tally *tally;
    struct kv_watches watches;
    int timer_fd; /* readable when kv_offers_expire has work */

    pthread_mutex_t lock;
    struct kv_list all; /* oldest first */
    void *by_id;        /* these two are tsearch trees; the second has one offer of each sequence */
    void *by_sequence;
    struct kv_heap by_expiry;
    int64_t timer_at;
    bool closed;
    struct kv_list interrupted; /* readings that have yet to notice the end of their offer */
    pthread_cond_t reading_ended;
};

/* `offers` is to be destroyed even after a failure. */
kv_status kv_offers_init(struct kv_offers *offers, kv_pool *pool, struct kv_tally *tally);
void kv_offers_destroy(struct kv_offers *offers);
void kv_offers_expire(struct kv_offers *offers);
bool kv_offers_are_none(struct kv_offers *offers);

/* Ends all reading, now and from now on. */
void kv_offers_close(struct kv_offers *offers);

/* The offer takes a reference of its own to the snapshot. */
kv_status kv_offers_pin(struct kv_offers *offers, struct kv_nonce offer, struct kv_sequence *snapshot,
                        int64_t lease);

/* Never shortens a lease. */
kv_status kv_offers_renew(struct kv_offers *offers, struct kv_nonce offer, int64_t until);

/* Ends the offer, if it still exists. */
void kv_offers_drop(struct kv_offers *offers, struct kv_nonce offer);

/* Appends the nonce of each of its offers, and returns how many. */
size_t kv_offers_collect_of_sequence(struct kv_offers *offers, const char *id, struct kv_message *nonces);

/* A request that is reading an offer's pages. It keeps them, but must give up once the offer ends. */
struct kv_reading {
    struct kv_sequence *snapshot;
    struct kv_nonce offer;
    int ended_fd;
    bool is_interrupted;
    struct kv_list in_list; /* of the offer's readings, or else of the interrupted ones */
};

/* Makes the offer's end, or the pool's, the end of `deadline` too. */
kv_status kv_reading_begin(struct kv_offers *offers, struct kv_nonce offer, struct kv_reading *reading,
                           struct kv_deadline *deadline);

/* Passes `status` through, unless the offer's end explains a failure. */
kv_status kv_reading_end(struct kv_offers *offers, struct kv_reading *reading, kv_status status);

/* A reading's thread may not have run since it sent its last byte. This waits until no reading of an offer
 * that has ended holds its pages, or until `at`. */
void kv_offers_await_readings(struct kv_offers *offers, struct kv_nonce offer, int64_t at);

/* The rest, in offer_claims.c, is for rank 0. */

struct kv_terms {
    bool move;
    bool streaming;
    bool in_place; /* see KV_IN_PLACE */
    uint64_t first_token;
    uint32_t dp_rank; /* these two name the sequence that a move removes */
    uint64_t serial;
    struct kv_watcher watcher;
};

/* What a claimant needs to remember of its offer. */
struct kv_claimed {
    struct kv_nonce offer;
    struct kv_terms terms;
    char id[KV_LABEL_BYTES];
};

/* Lets the offer be claimed, and appends its shape to `reply`. Takes over `pages`, which lists every rank's.
 */
kv_status kv_offers_open(struct kv_offers *offers, struct kv_nonce offer, struct kv_terms terms,
                         struct kv_message *pages, struct kv_message *reply);

/* Writes the reply to KV_OP_CLAIM. `claimant` is the receiving pool's instance. */
kv_status kv_offers_claim(struct kv_offers *offers, struct kv_nonce offer, struct kv_nonce claimant,
                          struct kv_message *reply, struct kv_claimed *claimed);

/* Succeeds if the pages have been pinned since the claim. From then on only the same claimant can claim the
 * offer again, because it may have the sequence though its last word never arrives. */
kv_status kv_offers_confirm(struct kv_offers *offers, struct kv_nonce offer);

/* However the offer ends after this, it has been sent. False if it has ended already. */
bool kv_offers_note_delivery(struct kv_offers *offers, struct kv_nonce offer, uint64_t bytes);

/* Records a receiver's failure, with the thread's sentence, and frees the offer for the next if that receiver
 * had `claimed` it. Sets *fatal if its watcher is to hear of the failure now, which the offer's end then
 * tells. */
kv_status kv_offers_note_failure(struct kv_offers *offers, struct kv_nonce offer, bool claimed,
                                 kv_status failure, bool *fatal);

/* Appends the nonce of each offer of a watch, or without one of all; returns how many. */
size_t kv_offers_collect(struct kv_offers *offers, const struct kv_nonce *watch, struct kv_message *nonces);

/* Appends entries for `pool.transfers` to a JSON array, in the manner of kv_json_pushed. */
json_t *kv_offers_list(struct kv_offers *offers, json_t *list);

json_t *kv_transfer_entry(const char *id, const char *direction, const char *phase, int64_t started,
                          uint64_t pages);

#endif
