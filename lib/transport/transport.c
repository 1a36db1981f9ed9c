#include "transport/transport.h"

#include "base/json_fields.h"
#include "plan/slices.h"
#include "transport/mapped.h"
#include "transport/stream.h"
#include "transport/trouble.h"

#include <string.h>

/* A stream gives its staging back after each, so a long transfer holds up no other for long. */
#define SLICE_BYTES (64 * KV_MIB)

static kv_status open_lane(struct kv_pull *pull, struct kv_link *link, enum kv_lane_kind kind)
{
    struct kv_lane **lane = &link->lanes[kind];
    if (*lane)
        return KV_OK;
    if (kind == KV_UCX_LANE)
        return kv_ucx_lane_connect(&pull->peers->ucx, &link->channel, pull->deadline, lane);
    if (kind == KV_RING_LANE)
        return kv_ring_lane_connect(pull->peers->device, &link->channel, pull->deadline, lane);
    if (kind == KV_CUSTOM_LANE)
        return kv_custom_lane_connect(&pull->peers->custom, &link->channel, pull->deadline, lane);
    if (kind == KV_SOCKET_LANE)
        return kv_socket_lane_open(&link->channel, true, lane);
    return kv_channel_lane_open(&link->channel, lane);
}

static void count_as_done(const struct kv_pull *pull, struct kv_route route)
{
    route.from.dtype = route.to.dtype;
    if (pull->bytes_done)
        *pull->bytes_done += kv_route_bytes(&route);
}

static kv_status stream_slice(struct kv_pull *pull, struct kv_link *link, enum kv_lane_kind kind,
                              const struct kv_route *slice)
{
    struct kv_depot *depot = &pull->peers->depots[KV_RECEIVING];
    struct kv_message *request = kv_link_request(link);
    kv_put_nonce(request, pull->offer);
    kv_put_share(request, &slice->to);
    kv_put_scope(request, &slice->scope);
    kv_put(request, kind);
    kv_put(request, depot->device->gpu != NULL);
    kv_put(request, kv_min(depot->units, link->lanes[kind]->most_units));
    kv_put(request, pull->asker);
    KV_TRY(kv_link_call(link, KV_OP_READ, pull->deadline));

    struct kv_stream stream = {
        &link->lanes[kind], depot,          slice,        pull->target,
        pull->deadline,     pull->from_gpu, pull->manner, .loan.peer = link->instance.words[0]};
    KV_TRY(kv_stream_match_slots(&stream, &link->message));
    KV_TRY(kv_stream_receive(&stream));
    count_as_done(pull, *slice);
    return KV_OK;
}

/* UCX says which devices it has chosen only once it has used them. */
static kv_status check_rdma(const struct kv_pull *pull)
{
    static const char *const kinds[] = {"rc_", "dc_", "ud_", "srd/"};
    for (size_t i = 0; i < KV_COUNT(kinds); i++)
        if (strstr(pull->lane, kinds[i]))
            return KV_OK;
    return kv_fail(KV_UNSUPPORTED, "RDMA is required, but UCX has chosen %s; see kv-inspect --system",
                   pull->lane);
}

static kv_status stream_from(struct kv_pull *pull, struct kv_link *link, enum kv_lane_kind kind)
{
    KV_TRY(open_lane(pull, link, kind));
    if (pull->needs_rdma && pull->peers->ucx.tcp_only)
        return kv_fail(KV_UNSUPPORTED, "RDMA is required, but the receiving pool listens on loopback or has "
                                       "no adapter; see kv-inspect --system");
    struct kv_route slice = pull->route;
    for (slice.scope = (struct kv_scope){0}; kv_route_next_slice(&pull->route, SLICE_BYTES, &slice.scope);) {
        if (kv_route_bytes(&slice) == 0)
            continue;
        KV_TRY(stream_slice(pull, link, kind, &slice));
        kv_copy_text(pull->lane, sizeof pull->lane, link->lanes[kind]->name);
        if (pull->needs_rdma)
            KV_TRY(check_rdma(pull));
    }
    return KV_OK;
}

static kv_status pull_mapped(struct kv_pull *pull)
{
    KV_TRY(kv_mapped_pull(pull));
    count_as_done(pull, pull->route);
    return KV_OK;
}

static kv_status pull_staged(struct kv_pull *pull, enum kv_lane_kind kind)
{
    struct kv_link *link;
    KV_TRY(kv_link_borrow(pull->peers, pull->source->peer, pull->tcp, pull->deadline, &link));
    kv_status status = stream_from(pull, link, kind);
    kv_link_return(pull->peers, link);
    return kv_trouble_explain(pull->peers, pull->source->peer, pull->tcp, status, pull->deadline);
}

/* Only a host pool can be mapped as host memory, and a GPU may be unable to pin all of it. */
static kv_status pull_by_shm(struct kv_pull *pull)
{
    kv_status status = pull->from_gpu ? KV_UNSUPPORTED : pull_mapped(pull);
    return status == KV_UNSUPPORTED ? pull_staged(pull, KV_RING_LANE) : status;
}

static kv_status pull_by_ucx(struct kv_pull *pull)
{
    return pull_staged(pull, KV_UCX_LANE);
}

static kv_status pull_by_custom(struct kv_pull *pull)
{
    return pull_staged(pull, KV_CUSTOM_LANE);
}

static kv_status pull_by_socket(struct kv_pull *pull)
{
    return pull_staged(pull, KV_SOCKET_LANE);
}

static kv_status pull_by_channel(struct kv_pull *pull)
{
    return pull_staged(pull, KV_CHANNEL_LANE);
}

/* All ranks of both pools move an NCCL transfer together, before any of them comes here. */
static kv_status note_nccl(struct kv_pull *pull)
{
    kv_copy_text(pull->lane, sizeof pull->lane, "nccl");
    return KV_OK;
}

const struct kv_transport kv_transports[KV_TRANSPORTS] = {
    [KV_CUDA_IPC] = {"cuda-ipc", "both pools on CUDA devices of one host", pull_mapped},
    [KV_SHM] = {"shm", "both pools on one host", pull_by_shm},
    [KV_CUSTOM] = {"custom", "engines that have plugged it in, and listen", pull_by_custom},
    [KV_UCX] = {"ucx", "--listen on both pools", pull_by_ucx},
    [KV_TCP] = {"tcp", "--listen on both pools", pull_by_socket},
    [KV_TLS] = {"tls", "--listen on the sender", pull_by_channel},
    [KV_NCCL] = {"nccl", "both pools on CUDA devices, with --listen", note_nccl},
};

static unsigned set_named(const char *name)
{
    for (unsigned id = 0; name && id < KV_TRANSPORTS; id++)
        if (strcmp(name, kv_transports[id].name) == 0)
            return 1U << id;
    return 0;
}

kv_status kv_transports_parse(const char *list, unsigned automatic, unsigned *set)
{
    char names[KV_LABEL_BYTES];
    kv_copy_text(names, sizeof names, list ? list : "auto");
    *set = 0;
    for (char *rest = names; rest;) {
        const char *name = strsep(&rest, ",");
        unsigned named = strcmp(name, "auto") == 0 ? automatic : set_named(name);
        if (!named)
            return kv_fail(KV_INVALID,
                           "transport '%.40s' is none of auto, shm, cuda-ipc, ucx, nccl, tcp, tls and custom",
                           name);
        *set |= named;
    }
    return KV_OK;
}

kv_status kv_transports_refuse(unsigned set, const char *pool, const char *verb)
{
    char names[64] = "";
    char needs[512] = "";
    for (unsigned id = 0; id < KV_TRANSPORTS; id++)
        if (set & 1U << id) {
            kv_append(names, sizeof names, "%s%s", *names ? " or " : "", kv_transports[id].name);
            kv_append(needs, sizeof needs, "%s needs %s; ", kv_transports[id].name, kv_transports[id].needs);
        }
    return kv_fail(KV_UNSUPPORTED, "pool %s cannot %s by %s: %sand --transports must allow it", pool, verb,
                   names, needs);
}

json_t *kv_transports_to_json(unsigned set)
{
    json_t *names = json_array();
    for (unsigned id = 0; id < KV_TRANSPORTS; id++)
        if (set & 1U << id)
            names = kv_json_pushed(names, json_string(kv_transports[id].name));
    return names;
}

unsigned kv_transports_from_json(const json_t *names)
{
    unsigned set = 0;
    for (size_t i = 0; i < json_array_size(names); i++)
        set |= set_named(json_string_value(json_array_get(names, i)));
    return set;
}
