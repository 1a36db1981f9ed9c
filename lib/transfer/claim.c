#include "transfer/claim.h"

#include "transfer/copies.h"
#include "transfer/node.h"

#include <stdlib.h>

static kv_status read_sources(struct kv_claim *claim, const struct kv_roster *sender)
{
    struct kv_supply *supply = &claim->supply;
    supply->sources = calloc(kv_layout_ranks(sender->layout), sizeof *supply->sources);
    if (!supply->sources)
        return kv_fail_memory();

    for (uint32_t rank = 0; rank < kv_layout_ranks(sender->layout); rank++) {
        struct kv_source source = {.peer = kv_roster_peer(sender, rank),
                                   .share = kv_share_of(sender->layout, rank)};
        source.pages = kv_get_pages(&claim->reply, &source.page_count);
        if (source.share.dp_rank == claim->shape.dp_rank)
            supply->sources[supply->count++] = source;
    }
    return kv_message_check(&claim->reply);
}

kv_status kv_claim_make(struct kv_claim *claim, struct kv_link *link, struct kv_nonce offer,
                        struct kv_nonce claimant, struct kv_deadline deadline)
{
    *claim = (struct kv_claim){
        .link = link, .supply = {.offer = offer, .tcp = link->tcp, .on_gpu = link->roster->gpus != NULL}};
    struct kv_message *request = kv_link_request(link);
    kv_put_nonce(request, offer);
    kv_put_nonce(request, claimant);
    KV_TRY(kv_channel_ask(&link->channel, KV_OP_CLAIM, request, deadline));
    KV_TRY(kv_channel_await(&link->channel, &claim->reply, deadline));
    link->holds_state = true;

    claim->id = kv_get_text(&claim->reply);
    kv_get_shape(&claim->reply, &claim->shape, link->roster->layout);
    claim->move = kv_get(&claim->reply);
    claim->supply.streaming = kv_get(&claim->reply);
    claim->supply.first_token = kv_get_at_most(&claim->reply, (uint32_t)claim->shape.extent.tokens);
    return read_sources(claim, link->roster);
}

kv_status kv_claim_confirm(struct kv_claim *claim, struct kv_deadline deadline)
{
    kv_link_request(claim->link);
    return kv_link_call(claim->link, KV_OP_CONFIRM, deadline);
}

kv_status kv_claim_finish(struct kv_claim *claim, uint64_t bytes, bool wait, struct kv_deadline deadline)
{
    struct kv_link *link = claim->link;
    link->holds_state = false;
    kv_put(kv_link_request(link), bytes);
    return wait ? kv_link_call(link, KV_OP_FINISH, deadline)
                : kv_channel_tell(&link->channel, KV_OP_FINISH_QUIETLY, &link->message, deadline);
}

/* Closing the connection would end the claim too, but a prompt second try might find the ticket still in use.
 */
kv_status kv_claim_give_up(struct kv_link *link, struct kv_nonce offer, kv_status failure)
{
    if (!link || link->channel.broken || link->channel.unanswered ||
        (failure == KV_EXPIRED && !link->holds_state))
        return failure;
    struct kv_failure own = {0};
    kv_failure_keep(&own, failure);
    kv_put_nonce(kv_link_request(link), offer);
    kv_put(&link->message, failure);
    kv_put_text(&link->message, own.sentence);
    kv_status status = kv_link_call(link, KV_OP_GIVE_UP, kv_deadline_in(KV_GRACE, -1));
    link->holds_state = false;
    return status == KV_EXPIRED && kv_status_is_temporary(failure) ? status : kv_failure_raise(&own);
}

void kv_claim_free(struct kv_claim *claim)
{
    kv_supply_free(&claim->supply);
    kv_message_free(&claim->reply);
    *claim = (struct kv_claim){0};
}
