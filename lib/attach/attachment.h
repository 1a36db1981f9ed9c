/* An attached pool's connection to its landlord. The pool's lock guards it. */
#ifndef KV_ATTACH_ATTACHMENT_H
#define KV_ATTACH_ATTACHMENT_H

#include "pool/landlord.h"
#include "wire/channel.h"
#include "wire/names.h"

struct kv_attachment {
    struct kv_landlord landlord;
    char name[KV_NAME_BYTES];
    int64_t timeout;

    /* It stays open even when it is broken: the landlord takes its closing for the end of our writing. */
    struct kv_channel channel;
    struct kv_message message;
    struct kv_failure loss; /* why it is broken */

    const _Atomic uint64_t *news;
    uint64_t known_news;
    uint64_t forgettings; /* the landlord's */

    pthread_t steward;
    pthread_cond_t wakes_steward;
    bool has_steward;
    bool is_steward_asleep;
    bool is_leaving;
};

static inline struct kv_attachment *kv_attachment_of(const kv_pool *pool)
{
    return KV_CONTAINER(pool->landlord, struct kv_attachment, landlord);
}

/* requests.c */

/* Fills in all of the table but `leave`. */
void kv_landlord_init(struct kv_landlord *landlord);

/* Starts a request, which also returns the pages that have left. */
struct kv_message *kv_errand_begin(kv_pool *pool, enum kv_errand errand);

/* Sends the message, with a file descriptor unless that is -1, and replaces it by the reply. */
kv_status kv_attachment_call(struct kv_attachment *attachment, enum kv_op op, int passed_fd);

/* steward.c: the thread that gives pages back while the engine makes no calls. */
kv_status kv_steward_start(kv_pool *pool);
void kv_steward_stop(kv_pool *pool);

#endif
