/* What an attached pool asks of its landlord. The pool stays locked from a request to its reply, so the two
 * processes always agree on who has which page. */
#include "attach/attachment.h"
#include "pool/reuse.h"
#include "transfer/copies.h"
#include "transfer/node.h"

#include <string.h>

#define LARGEST_RESERVE 256
#define RESERVE_SHARE 64 /* of a shelf */

kv_status kv_attachment_call(struct kv_attachment *attachment, enum kv_op op, int passed_fd)
{
    struct kv_channel *channel = &attachment->channel;
    struct kv_deadline deadline = kv_deadline_in(attachment->timeout, -1);
    KV_TRY(kv_failure_raise(&attachment->loss));
    kv_status status = kv_channel_ask_passing(channel, op, &attachment->message, passed_fd, deadline);
    if (!status)
        status =
            kv_channel_await(channel, &attachment->message, kv_deadline_extended(deadline, 5 * KV_GRACE));
    if (attachment->is_steward_asleep)
        pthread_cond_signal(&attachment->wakes_steward);
    if (!channel->broken)
        return status;
    kv_failure_keep(&attachment->loss,
                    kv_context(KV_PEER_LOST, "pool %s is lost, and needs attaching again", attachment->name));
    return KV_PEER_LOST;
}

struct kv_message *kv_errand_begin(kv_pool *pool, enum kv_errand errand)
{
    struct kv_message *request = kv_message_reset(&kv_attachment_of(pool)->message);
    KV_EACH_SHELF (shelf, pool) {
        const struct kv_pages *pages = kv_pool_shelf(pool, false, shelf);
        kv_put_bytes(request, pages->departed, pages->departed_count * sizeof *pages->departed);
    }
    kv_put(request, errand);
    return request;
}

static kv_status run_errand(kv_pool *pool)
{
    struct kv_attachment *attachment = kv_attachment_of(pool);
    if (attachment->message.spoiled)
        return kv_fail_memory();
    KV_EACH_SHELF (shelf, pool)
        kv_pool_shelf(pool, false, shelf)->departed_count = 0;
    return kv_attachment_call(attachment, KV_OP_TENANT, -1);
}

static uint32_t reserve_of(const struct kv_pages *pages)
{
    return (uint32_t)kv_min(LARGEST_RESERVE, pages->total / RESERVE_SHARE);
}

static kv_status borrow(kv_pool *pool, uint32_t shelf, uint64_t count, const char *id)
{
    struct kv_pages *pages = kv_pool_shelf(pool, false, shelf);
    struct kv_message *message = kv_errand_begin(pool, KV_BORROW);
    kv_put(message, shelf);
    kv_put(message, count);
    kv_put(message, count + reserve_of(pages));
    kv_put_text(message, id);
    KV_TRY(run_errand(pool));

    size_t given;
    const uint32_t *lent = kv_get_pages(message, &given);
    for (size_t i = 0; i < given; i++)
        message->spoiled = message->spoiled || lent[i] >= pages->total || !pages->flags[lent[i]].is_absent;
    message->spoiled = message->spoiled || given < count;
    KV_TRY(kv_message_check(message));

    /* A page that is named twice comes only once, which would leave the caller short. */
    size_t expected = pages->free_count + given;
    while (given > 0)
        kv_pages_admit(pages, lent[--given]);
    message->spoiled = pages->free_count != expected;
    return kv_message_check(message);
}

static void give_back(kv_pool *pool)
{
    bool any = false;
    KV_EACH_SHELF (shelf, pool) {
        struct kv_pages *pages = kv_pool_shelf(pool, false, shelf);
        uint32_t kept = kv_list_is_empty(&pool->listed) ? 0 : reserve_of(pages);
        if (pages->free_count > 2 * kept)
            kv_pages_dismiss_free(pages, kept);
        any = any || pages->departed_count;
    }
    if (!any)
        return;
    kv_errand_begin(pool, KV_ONLY_RETURN);
    run_errand(pool);
}

static void catch_up(kv_pool *pool)
{
    struct kv_attachment *attachment = kv_attachment_of(pool);
    uint64_t news = *attachment->news;
    if (news == attachment->known_news)
        return;
    struct kv_message *message = kv_errand_begin(pool, KV_GET_NEWS);
    if (run_errand(pool))
        return;
    attachment->known_news = news;
    uint64_t forgettings = kv_get(message);
    if (forgettings != attachment->forgettings)
        kv_pool_forget_all_locked(pool);
    attachment->forgettings = forgettings;
    while (message->cursor < message->size && !message->spoiled) {
        struct kv_sequence *sequence = kv_sequence_listed_as(pool, kv_get_text(message));
        uint64_t tag = kv_get(message);
        if (sequence && sequence->serial == tag)
            kv_sequence_unlist_locked(pool, sequence);
    }
}

static kv_status check_id(kv_pool *pool, const char *id)
{
    catch_up(pool);
    if (kv_sequence_listed_as(pool, id))
        return KV_OK;
    kv_put_text(kv_errand_begin(pool, KV_CHECK_ID), id);
    return run_errand(pool);
}

/* Marks the pages as ones that the landlord has too. */
static void share_with_landlord(kv_pool *pool, const struct kv_sequence *sequence, bool takes_references)
{
    KV_EACH_SHELF (shelf, pool) {
        struct kv_pages *pages = kv_pool_shelf(pool, false, shelf);
        for (uint32_t place = 0; place < kv_sequence_places(sequence, shelf); place++) {
            uint32_t page = *kv_sequence_page(sequence, shelf, place);
            if (takes_references)
                kv_pages_host(pages, page);
            pages->flags[page].is_leaving = true;
        }
    }
}

/* Lists the copy that the reply has. The result has no reference of its own. */
static kv_status take_copy(kv_pool *pool, const char *id, const struct kv_ids *ids,
                           struct kv_sequence **sequence)
{
    KV_TRY(kv_get_copy(&kv_attachment_of(pool)->message, pool, id, ids, sequence));
    share_with_landlord(pool, *sequence, true);
    kv_status status = kv_sequence_insert_locked(pool, *sequence);
    kv_sequence_release_locked(pool, *sequence);
    return status;
}

static kv_status fetch(kv_pool *pool, const char *id)
{
    struct kv_sequence *sequence;
    catch_up(pool);
    if (kv_sequence_listed_as(pool, id) || kv_label_check("sequence id", id))
        return KV_OK;
    struct kv_message *message = kv_errand_begin(pool, KV_FETCH);
    kv_put_text(message, id);
    kv_put(message, pool->next_serial);
    KV_TRY(run_errand(pool));
    KV_TRY(take_copy(pool, id, NULL, &sequence));
    sequence->published = sequence->is_landlords = true;
    sequence->publications = kv_get(message);
    sequence->published_revision = sequence->revision;
    return KV_OK;
}

static struct kv_proposal_key key_of(const struct kv_sequence *sequence, const struct kv_sequence *snapshot)
{
    if (!snapshot)
        return (struct kv_proposal_key){.origin = sequence->origin};
    return (struct kv_proposal_key){sequence->origin, sequence->publications, snapshot->revision,
                                    snapshot->shape.extent.tokens};
}

/* Even after a failure, the landlord may have the pages, and the other ranks expect this one's removal. */
static kv_status propose(kv_pool *pool, struct kv_sequence *sequence, const struct kv_sequence *snapshot)
{
    struct kv_proposal_key key = key_of(sequence, snapshot);
    if (!sequence->is_listed)
        return kv_fail(KV_NOT_FOUND, "'%s' has been removed from the pool", sequence->id);
    struct kv_message *message = kv_errand_begin(pool, KV_PROPOSE);
    kv_put_text(message, sequence->id);
    kv_put(message, sequence->serial);
    kv_put_key(message, key);
    kv_put(message,
           sequence->indexed_tokens == KV_NEVER_INDEXED ? UINT64_MAX : kv_attachment_of(pool)->forgettings);
    if (snapshot) {
        kv_put_copy(message, pool, snapshot);
        share_with_landlord(pool, snapshot, false);
    }
    sequence->is_landlords = true;
    return run_errand(pool);
}

static kv_status claim(kv_pool *pool, const struct kv_claim_request *request, kv_prefix *found)
{
    if (request->id)
        KV_TRY(check_id(pool, request->id));
    struct kv_message *message = kv_errand_begin(pool, KV_CLAIM_PREFIX);
    kv_put(message, request->id != NULL);
    kv_put(message, request->most_tokens);
    kv_put_shape(message, request->shape, &pool->layout);
    kv_put_ids(message, request->shape->ids);
    KV_TRY(run_errand(pool));
    found->tokens = kv_get(message);
    found->host_blocks = kv_get(message);
    if (!request->id)
        return kv_message_check(message);

    struct kv_sequence *sequence;
    KV_TRY(take_copy(pool, request->id, &request->shape->ids, &sequence));
    sequence->origin = (struct kv_nonce){{request->generation, 0}};
    sequence->by_engine = true;
    return KV_OK;
}

static kv_status forget(kv_pool *pool)
{
    kv_errand_begin(pool, KV_FORGET_PREFIXES);
    return run_errand(pool);
}

static kv_status survey(kv_pool *pool, struct kv_occupancy *occupancy)
{
    size_t bytes;
    catch_up(pool);
    struct kv_message *message = kv_errand_begin(pool, KV_SURVEY);
    KV_TRY(run_errand(pool));
    const void *theirs = kv_get_bytes(message, &bytes);
    message->spoiled = message->spoiled || bytes != sizeof *occupancy;
    KV_TRY(kv_message_check(message));
    memcpy(occupancy, theirs, bytes);
    return KV_OK;
}

void kv_landlord_init(struct kv_landlord *landlord)
{
    *landlord = (struct kv_landlord){.borrow = borrow,
                                     .give_back = give_back,
                                     .catch_up = catch_up,
                                     .check_id = check_id,
                                     .fetch = fetch,
                                     .propose = propose,
                                     .claim = claim,
                                     .forget = forget,
                                     .survey = survey};
}
