/* Pulls a sequence in steps, behind the engine that is writing it. After each step every source says that it
 * still holds its pages, and only then may our engine hear of the step; so a layer can be used before the
 * transfer as a whole is confirmed. */
#include "transfer/fetch.h"

#include <stdlib.h>

/* A step ends at the first layer past this, so that the layers in it do not wait for all the others. */
#define STEP_BYTES (32 * KV_MIB)
#define REMOVAL_LOOK (50 * KV_MILLISECOND)

struct following {
    struct kv_fetch fetch;
    struct kv_range layers;

    struct kv_progress *arrived;
    struct kv_link **links;        /* to each source */
    uint64_t have[KV_MAX_LAYERS];  /* tokens that are here */
    uint64_t ready[KV_MAX_LAYERS]; /* tokens that all sources have written */
};

static uint64_t end_of(const struct following *following, uint64_t layer)
{
    return kv_extent_end(following->fetch.route.extent, &following->fetch.route.model->layers[layer]);
}

static kv_status from_source(const struct following *following, size_t source, kv_status status)
{
    return status
               ? kv_context(status, "the sender's rank %u", following->fetch.supply.sources[source].peer.rank)
               : KV_OK;
}

/* A prefill can take long, and our engine may remove the sequence meanwhile. */
static kv_status await_answer(const struct following *following, const struct kv_channel *channel)
{
    struct kv_deadline deadline = following->fetch.deadline;
    while (following->arrived && kv_now() < deadline.at &&
           kv_wait(channel->fd, POLLIN, kv_deadline_within(deadline, REMOVAL_LOOK)) == KV_TIMEOUT)
        KV_TRY(kv_progress_check(following->arrived));
    return KV_OK;
}

static kv_status hear_source(struct following *following, size_t source)
{
    struct kv_link *link = following->links[source];
    struct kv_range held = following->fetch.supply.sources[source].share.layers;
    KV_TRY(await_answer(following, &link->channel));
    KV_TRY(kv_channel_await(&link->channel, &link->message, following->fetch.deadline));
    for (uint64_t layer = held.first; layer < held.end; layer++)
        following->ready[layer] = kv_min(following->ready[layer], kv_get(&link->message));
    return kv_message_check(&link->message);
}

static bool come_from_one_stage(const struct following *following, uint64_t first, uint64_t last)
{
    const struct kv_supply *supply = &following->fetch.supply;
    for (size_t source = 0; source < supply->count; source++)
        if (supply->sources[source].share.layers.first <= first &&
            last < supply->sources[source].share.layers.end)
            return true;
    return false;
}

/* Learns what is ready, once one of these layers has more than is here; without any, at once. Every source
 * must answer, so where the layers are on different stages none may wait for long. */
static kv_status ask_sources(struct following *following, const uint64_t *layers, size_t count)
{
    const struct kv_supply *supply = &following->fetch.supply;
    bool briefly = count > 1 && !come_from_one_stage(following, layers[0], layers[count - 1]);
    for (size_t source = 0; source < supply->count; source++) {
        struct kv_link *link = following->links[source];
        struct kv_message *request = kv_link_request(link);
        kv_put_nonce(request, supply->offer);
        kv_put(request, briefly);
        kv_put(request, count);
        for (size_t i = 0; i < count; i++) {
            kv_put(request, layers[i]);
            kv_put(request, following->have[layers[i]] + 1);
        }
        KV_TRY(from_source(following, source,
                           kv_channel_ask(&link->channel, KV_OP_AWAIT, request, following->fetch.deadline)));
    }
    for (uint64_t each = following->layers.first; each < following->layers.end; each++)
        following->ready[each] = end_of(following, each);
    for (size_t source = 0; source < supply->count; source++)
        KV_TRY(from_source(following, source, hear_source(following, source)));
    return KV_OK;
}

static bool is_extra(const struct following *following, uint64_t layer)
{
    return kv_layer_is_extra(&following->fetch.route.model->layers[layer]);
}

static uint64_t first_unfinished(const struct following *following)
{
    uint64_t layer = following->layers.first;
    while (layer < following->layers.end && following->have[layer] >= end_of(following, layer))
        layer++;
    return layer;
}

/* Of the layers that are furthest behind, the first, since that is what an engine writes and needs next. The
 * rows of an extra layer are not the sequence's tokens, so they do not say what will be written next. */
static uint64_t next_layer(const struct following *following, bool only_ready)
{
    uint64_t next = following->layers.end;
    for (uint64_t layer = following->layers.first; layer < following->layers.end; layer++) {
        uint64_t have = following->have[layer];
        bool lacks = only_ready ? have < following->ready[layer]
                                : have < end_of(following, layer) && !is_extra(following, layer);
        if (lacks && (next == following->layers.end || have < following->have[next]))
            next = layer;
    }
    return next;
}

/* Whether every self-attention layer before this one has all of its tokens. */
static bool leads_the_rest(const struct following *following, uint64_t layer)
{
    for (uint64_t earlier = following->layers.first; earlier < layer; earlier++)
        if (!is_extra(following, earlier) && following->have[earlier] < end_of(following, earlier))
            return false;
    return true;
}

/* A state is written with the last chunk of a prefill, and nothing tells which chunk that is. So where one
 * stands before the next layer of tokens, either may come first. */
static kv_status await_more(struct following *following)
{
    uint64_t layers[KV_MOST_AWAITED];
    size_t count = 0;
    uint64_t first = first_unfinished(following);
    uint64_t next = next_layer(following, false);
    if (first < next && leads_the_rest(following, next))
        layers[count++] = first;
    if (next < following->layers.end)
        layers[count++] = next;
    return ask_sources(following, layers, count);
}

static struct kv_scope step_from(const struct following *following, uint64_t layer)
{
    struct kv_route own = following->fetch.route;
    own.from = own.to;
    own.scope = (struct kv_scope){
        {layer, layer + 1}, {following->have[layer], following->ready[layer]}, KV_ALL_ROLES, 0};
    for (uint64_t next = layer + 1; next < following->layers.end && kv_route_bytes(&own) < STEP_BYTES &&
                                    following->have[next] == own.scope.tokens.first &&
                                    following->ready[next] == own.scope.tokens.end;)
        own.scope.layers.end = ++next;
    return own.scope;
}

static kv_status note_arrival(struct following *following, struct kv_range layers, uint64_t tokens)
{
    for (uint64_t layer = layers.first; layer < layers.end; layer++)
        following->have[layer] = tokens;
    if (!following->arrived)
        return KV_OK;
    KV_TRY(kv_progress_check(following->arrived));
    return kv_progress_advance(following->arrived, layers, tokens, NULL);
}

static kv_status take_step(struct following *following, uint64_t layer, struct kv_outcome *outcome)
{
    struct kv_fetch step = following->fetch;
    step.route.scope = step_from(following, layer);

    KV_TRY(kv_fetch(&step, outcome));
    KV_TRY(ask_sources(following, NULL, 0));
    return note_arrival(following, step.route.scope.layers, step.route.scope.tokens.end);
}

/* What an engine's sequence had before it was extended may be shared, and is never written. */
static uint64_t first_wanted(const struct following *following, uint64_t layer)
{
    const struct kv_layer *geometry = &following->fetch.route.model->layers[layer];
    const struct kv_fetch *fetch = &following->fetch;
    uint64_t first = kv_layer_is_self_attention(geometry)
                         ? kv_max(fetch->supply.first_token, fetch->route.scope.reused_tokens)
                         : 0;
    if (following->arrived)
        first = kv_max(first, kv_progress_promised(following->arrived, (uint32_t)layer));
    return kv_layer_has_cache(geometry) ? kv_min(first, end_of(following, layer)) : end_of(following, layer);
}

static kv_status follow(struct following *following, struct kv_outcome *outcome)
{
    const struct kv_fetch *fetch = &following->fetch;
    for (size_t source = 0; source < fetch->supply.count; source++)
        KV_TRY(from_source(following, source,
                           kv_link_borrow(fetch->peers, fetch->supply.sources[source].peer, fetch->supply.tcp,
                                          fetch->deadline, &following->links[source])));
    for (uint64_t layer = following->layers.first; layer < following->layers.end; layer++)
        KV_TRY(note_arrival(following, (struct kv_range){layer, layer + 1}, first_wanted(following, layer)));

    while (first_unfinished(following) < following->layers.end) {
        uint64_t ready = next_layer(following, true);
        KV_TRY(ready < following->layers.end ? take_step(following, ready, outcome) : await_more(following));
    }
    return KV_OK;
}

kv_status kv_fetch_in_steps(const struct kv_fetch *fetch, struct kv_progress *arrived,
                            struct kv_outcome *outcome)
{
    struct following *following = calloc(1, sizeof *following);
    struct kv_link **links = calloc(fetch->supply.count + 1, sizeof(struct kv_link *));
    kv_status status = following && links ? KV_OK : kv_fail_memory();
    if (!status) {
        following->fetch = *fetch;
        following->layers = fetch->route.to.layers;
        following->arrived = arrived;
        following->links = links;
        status = follow(following, outcome);
    }
    for (size_t source = 0; links && source < fetch->supply.count; source++)
        kv_link_return(fetch->peers, links[source]);
    free(links);
    free(following);
    return status;
}
