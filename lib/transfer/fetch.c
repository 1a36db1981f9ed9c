#include "transfer/fetch.h"

#include "transfer/copies.h"

#include <stdlib.h>
#include <string.h>

struct fetching {
    const struct kv_fetch *fetch;
    pthread_mutex_t lock;
    struct kv_outcome *outcome;
};

void kv_outcome_count(struct kv_outcome *total, uint64_t bytes, uint64_t sum, const char *lane)
{
    total->bytes += bytes;
    total->sum += sum;
    if (!strstr(total->lane, lane))
        kv_append(total->lane, sizeof total->lane, "%s%s", *total->lane ? "," : "", lane);
}

/* Each end reads its own pages and sums them, at the same time. */
static kv_status compare_ends(const struct kv_pull *pull, struct kv_link *link, uint64_t *sum)
{
    struct kv_message *request = kv_link_request(link);
    kv_put_nonce(request, pull->offer);
    kv_put_share(request, &pull->route.to);
    kv_put_scope(request, &pull->route.scope);
    KV_TRY(kv_channel_ask(&link->channel, KV_OP_SUM_OFFER, request, pull->deadline));

    struct kv_sums ours;
    KV_TRY(kv_sum_route(pull->peers->device, &pull->route, pull->target, pull->deadline, &ours));
    KV_TRY(kv_channel_await(&link->channel, &link->message, pull->deadline));
    bool differs = kv_get(&link->message) != ours.all;
    if (differs && pull->route.to.has_fixed_scales)
        return kv_fail(KV_MISMATCH,
                       "verification failed, as it must unless its scales are those that are fixed here");
    if (differs)
        return kv_fail(KV_DAMAGED, "verification failed: its pages differ from those received");
    *sum = ours.unique;
    return KV_OK;
}

static kv_status pull_and_verify(const struct fetching *fetching, struct kv_pull *pull, uint64_t *sum)
{
    const struct kv_supply *supply = &fetching->fetch->supply;
    if (!fetching->fetch->only_compares)
        KV_TRY(kv_transports[supply->transport].pull(pull));
    if (!supply->verify)
        return KV_OK;
    struct kv_link *link;
    KV_TRY(kv_link_borrow(pull->peers, pull->source->peer, pull->tcp, pull->deadline, &link));
    kv_status status = compare_ends(pull, link, sum);
    kv_link_return(pull->peers, link);
    return status;
}

static kv_status fetch_source(void *context, size_t index)
{
    struct fetching *fetching = context;
    const struct kv_fetch *fetch = fetching->fetch;
    const struct kv_supply *supply = &fetch->supply;

    /* Receivers start at different sources, so that they do not all queue at the first. */
    const struct kv_source *source =
        &supply->sources[(index + fetch->route.to.head_index + fetch->route.to.deal.hand) % supply->count];
    struct kv_pull pull = {fetch->peers,
                           source,
                           supply->tcp,
                           supply->on_gpu,
                           supply->offer,
                           fetch->route,
                           fetch->target,
                           fetch->manner,
                           fetch->deadline,
                           supply->needs_rdma,
                           fetch->asker,
                           fetch->bytes_done,
                           ""};
    pull.route.from = source->share;
    uint64_t bytes = kv_route_bytes(&pull.route);
    uint64_t sum = 0;
    if (bytes == 0)
        return KV_OK;
    KV_TRY_IN(pull_and_verify(fetching, &pull, &sum), "the sender's rank %u", source->peer.rank);

    pthread_mutex_lock(&fetching->lock);
    kv_outcome_count(fetching->outcome, fetch->only_compares ? 0 : bytes, sum, pull.lane);
    pthread_mutex_unlock(&fetching->lock);
    return KV_OK;
}

kv_status kv_fetch(const struct kv_fetch *fetch, struct kv_outcome *outcome)
{
    struct fetching fetching = {fetch, PTHREAD_MUTEX_INITIALIZER, outcome};
    int64_t began = kv_now();
    kv_status status =
        kv_workers_run(fetch->peers->device->workers, fetch_source, &fetching, fetch->supply.count);
    outcome->nanoseconds += kv_now() - began;
    return status;
}

void kv_put_supply(struct kv_message *message, const struct kv_supply *supply, struct kv_route route)
{
    bool needed[KV_MAX_RANKS];
    size_t count = 0;
    for (size_t i = 0; i < supply->count; i++) {
        route.from = supply->sources[i].share;
        needed[i] = kv_route_bytes(&route) != 0;
        count += needed[i];
    }

    kv_put_nonce(message, supply->offer);
    kv_put(message, supply->transport);
    kv_put(message, supply->on_gpu);
    kv_put(message, supply->verify);
    kv_put(message, supply->needs_rdma);
    kv_put(message, supply->streaming);
    kv_put(message, supply->first_token);
    kv_put(message, count);
    for (size_t i = 0; i < supply->count; i++) {
        const struct kv_source *source = &supply->sources[i];
        if (!needed[i])
            continue;
        kv_put_nonce(message, source->peer.instance);
        kv_put(message, source->peer.rank);
        kv_put_endpoint(message, source->peer.endpoint);
        kv_put_share(message, &source->share);
        /* A sender that gathers for us keeps its block table to itself. */
        kv_put_bytes(message, source->pages,
                     kv_transport_is_local(supply->transport) ? source->page_count * sizeof *source->pages
                                                              : 0);
    }
}

kv_status kv_get_supply(struct kv_message *message, const kv_layout *model, struct kv_supply *supply)
{
    supply->offer = kv_get_nonce(message);
    supply->transport = kv_get_at_most(message, KV_TRANSPORTS - 1);
    supply->tcp = !kv_transport_is_local(supply->transport);
    supply->on_gpu = kv_get(message);
    supply->verify = kv_get(message);
    supply->needs_rdma = kv_get(message);
    supply->streaming = kv_get(message);
    supply->first_token = kv_get(message);
    supply->count = kv_get_at_most(message, KV_MAX_RANKS);
    supply->sources = malloc((supply->count + 1) * sizeof *supply->sources);
    supply->endpoints = malloc((supply->count + 1) * sizeof *supply->endpoints);
    if (!supply->sources || !supply->endpoints)
        return kv_fail_memory();

    for (size_t i = 0; i < supply->count; i++) {
        struct kv_source *source = &supply->sources[i];
        source->peer.instance = kv_get_nonce(message);
        source->peer.rank = kv_get_at_most(message, KV_MAX_RANKS);
        source->peer.endpoint = &supply->endpoints[i];
        kv_get_endpoint(message, &supply->endpoints[i]);
        source->share = kv_get_share(message, model);
        source->pages = kv_get_pages(message, &source->page_count);
    }
    return kv_message_check(message);
}

void kv_supply_free(struct kv_supply *supply)
{
    free(supply->sources);
    free(supply->endpoints);
}

void kv_put_outcome(struct kv_message *message, const struct kv_outcome *outcome)
{
    kv_put(message, outcome->bytes);
    kv_put(message, outcome->sum);
    kv_put(message, (uint64_t)outcome->nanoseconds);
    kv_put_text(message, outcome->lane);
    kv_put(message, outcome->has_sought);
    kv_put(message, outcome->has_found);
    kv_put(message, outcome->reused_tokens);
}

void kv_add_outcome(struct kv_message *message, struct kv_outcome *total)
{
    uint64_t bytes = kv_get(message);
    uint64_t sum = kv_get(message);
    total->nanoseconds =
        (int64_t)kv_max((uint64_t)total->nanoseconds, kv_min(kv_get(message), KV_LONGEST_WAIT));
    kv_outcome_count(total, bytes, sum, kv_get_text(message));
    bool has_sought = kv_get(message);
    total->has_found = kv_get(message) || total->has_found;
    uint64_t reused = kv_get(message);
    if (has_sought)
        total->reused_tokens = total->has_sought ? kv_min(total->reused_tokens, reused) : reused;
    total->has_sought = total->has_sought || has_sought;
}
