/* The inside of a client. */
#ifndef KV_SERVICE_CLIENT_H
#define KV_SERVICE_CLIENT_H

#include "transfer/claim.h"
#include "transfer/watch.h"

#include <kv/client.h>

#define KV_DEFAULT_LEASE (60 * KV_SECOND)

struct kv_client {
    char pool[KV_HOST_BYTES + 8]; /* as the caller named it */
    struct kv_endpoint endpoint;
    bool tcp;
    int64_t timeout; /* 0 for the defaults */
    int cancel_fd;   /* ends a call once it is readable; -1 for none */
    void (*progress)(void *context, uint64_t bytes_done, uint64_t bytes);
    void *context;
    int64_t next_progress;
    struct kv_device device;
    struct kv_peers peers;
    struct kv_link *link; /* to rank 0, with its roster */

    kv_lora_model *lora_model; /* fetched when first needed, for this run of the pool: */
    struct kv_nonce lora_instance;
};

/* Connects only at its first call. */
kv_status kv_client_open_cancellable(const char *pool, const kv_client_options *options, int cancel_fd,
                                     kv_client **client);

/* Starts a call: sets its deadline, and makes sure of client->link, whose message is then empty. */
kv_status kv_client_begin(kv_client *client, int64_t default_timeout, struct kv_deadline *deadline);

/* The same, by a deadline that has been running. */
kv_status kv_client_begin_by(kv_client *client, struct kv_deadline deadline);

/* Sends the link's message, and replaces it by the reply. */
kv_status kv_client_call(kv_client *client, enum kv_op op, struct kv_deadline deadline);

/* The second half of that, for a request that has been sent. */
kv_status kv_client_await(kv_client *client, struct kv_deadline deadline);

#define KV_PROGRESS_PERIOD (200 * KV_MILLISECOND)

/* Does nothing if the last time was only just now. */
void kv_client_show_progress(kv_client *client, uint64_t bytes_done, uint64_t bytes);

static inline const kv_layout *kv_client_layout(const kv_client *client)
{
    return client->link->roster->layout;
}

/* Borrows a link to one of the pool's ranks, for kv_link_return. */
kv_status kv_client_reach(kv_client *client, uint32_t rank, struct kv_deadline deadline,
                          struct kv_link **link);

/* Within a call: makes sure of client->lora_model. */
kv_status kv_client_learn_lora_model(kv_client *client, struct kv_deadline deadline);

/* A descriptor's tree with `pool.name` and the part, which it consumes. */
json_t *kv_client_describe_part(const kv_client *client, const char *key, json_t *part);

struct kv_offering {
    int64_t lease;
    uint64_t flags;
    uint64_t first_token;
    uint64_t generation;
    uint32_t dp_rank;
    bool tied; /* it ends with the connection */
    struct kv_watcher watcher;
    const struct kv_message *blocks; /* with KV_OF_BLOCKS */
};

kv_status kv_offering_init(struct kv_offering *offering, const kv_offer_options *options);

/* The reply stays in the link's message, for the second call to make the ticket from. */
kv_status kv_client_pin(kv_client *client, const char *id, const struct kv_offering *offering,
                        struct kv_deadline deadline, struct kv_nonce *offer);
kv_status kv_client_describe_offer(kv_client *client, const char *id, const struct kv_offering *offering,
                                   struct kv_nonce offer, kv_descriptor **ticket);

/* Makes the client the receiver of one of its own pool's sequences, for as long as the deadline allows. The
 * claim is to be let go even after a failure, which the second call passes through. */
kv_status kv_client_claim(kv_client *client, const char *id, uint32_t dp_rank, uint64_t flags,
                          struct kv_deadline deadline, struct kv_claim *claim);
kv_status kv_client_let_go(kv_client *client, struct kv_claim *claim, kv_status status);

/* Renews an offer, or with no lease withdraws it. */
kv_status kv_client_amend(kv_client *client, struct kv_nonce offer, int64_t lease);

/* A receive that has been checked, and needs nothing of its caller's any more. It starts as all zeros, and
 * its request is to be freed even after a failure. */
struct kv_receiving {
    struct kv_message request;
    char id[KV_LABEL_BYTES];
    int64_t until;
    uint64_t flags;
    bool streams;
    bool was_asked; /* the pool has the request, and so tells the sender and the engine of any failure */
};

/* `timeout` is the client's. `ranks_may_lag` lets the pool wait for an engine's ranks to create the sequence.
 */
kv_status kv_receiving_init(struct kv_receiving *receiving, const kv_descriptor *ticket,
                            const kv_receive_options *options, int64_t timeout, bool ranks_may_lag);
kv_status kv_receiving_run(kv_client *client, struct kv_receiving *receiving, kv_descriptor **result);

/* In place of that: has the pool tell the sender and the engine why it will not take place. */
void kv_receiving_decline(kv_client *client, struct kv_receiving *receiving, const struct kv_failure *why);

/* client_save.c: kv_client_export, for a name that is not an exchange file's. */
kv_status kv_client_export_archive(kv_client *client, const char *id, const char *path, uint64_t flags,
                                   kv_descriptor **result);

/* A descriptor's tree with `cache` and `pool.name`. */
json_t *kv_client_describe_cache(const kv_client *client);

/* The same with `seq`. `sum` may be NULL. */
json_t *kv_client_describe_shape(const kv_client *client, const char *id, const struct kv_shape *shape,
                                 const uint64_t *sum);

json_t *kv_transfer_to_json(const char *transport, const struct kv_outcome *outcome, int64_t started,
                            bool verified);

#endif
