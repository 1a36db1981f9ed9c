/* kv-bench transfer --peer: qualifies the link from a pool on another host to one of ours. */
#include "bench/measure.h"
#include "common/layout_flags.h"
#include "common/process.h"

#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_DEFAULT_TOKENS 8192

struct peer {
    kv_client *client;
    struct ranks *own;
    char id[48];
    uint64_t seed;
    char lane[128];
};

/* Connecting a datagram socket sends nothing, and shows which of our addresses the route has. */
static void find_own_address(const char *peer, char *address, size_t size)
{
    char host[256];
    const char *colon = strrchr(peer, ':');
    bool bracketed = *peer == '[';
    snprintf(host, sizeof host, "%.*s", (int)(colon - peer) - 2 * bracketed, peer + bracketed);

    struct addrinfo *found;
    struct sockaddr_storage own;
    socklen_t length = sizeof own;
    if (getaddrinfo(host, colon + 1, &(struct addrinfo){.ai_socktype = SOCK_DGRAM}, &found) != 0)
        usage_error("cannot resolve %s", host);
    int fd = socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (connect(fd, found->ai_addr, found->ai_addrlen) != 0 ||
        getsockname(fd, (struct sockaddr *)&own, &length) != 0 ||
        getnameinfo((struct sockaddr *)&own, length, host, sizeof host, NULL, 0, NI_NUMERICHOST) != 0)
        fail_system("cannot find a route to the peer");
    snprintf(address, size, found->ai_family == AF_INET6 ? "[%s]:0" : "%s:0", host);
    freeaddrinfo(found);
    close(fd);
}

static void copy_digest(kv_client *client, const char *id, char digest[32])
{
    kv_descriptor *described = NULL;
    const char *text = "";
    exit_on_failure(kv_client_describe_seq(client, id, &described));
    exit_on_failure(kv_descriptor_get_string(described, "seq.digest", &text));
    snprintf(digest, 32, "%s", text);
    kv_descriptor_free(described);
}

static kv_status pull(struct peer *peer, const char *transport, struct sample *sample)
{
    kv_offer_options offer = {sizeof offer, .flags = KV_MOVE};
    kv_receive_options receive = {sizeof receive, .transport = transport};
    kv_descriptor *ticket = NULL;
    kv_descriptor *result = NULL;
    const char *lane = "";
    double began = now_seconds();
    exit_on_failure(kv_client_offer(peer->client, peer->id, &offer, &ticket));
    kv_status status = kv_client_receive(peer->own->client, ticket, &receive, &result);
    sample->seconds = now_seconds() - began;
    if (status) {
        complain("%s: %s", transport, kv_last_error());
        kv_client_withdraw(peer->client, ticket);
    } else {
        kv_descriptor_get_number(result, "transfer.bytes", &sample->bytes);
        kv_descriptor_get_string(result, "transfer.lane", &lane);
        snprintf(peer->lane, sizeof peer->lane, "%s", lane);
    }
    kv_descriptor_free(ticket);
    kv_descriptor_free(result);
    return status;
}

/* Whatever happens, the peer is left as it was. */
static kv_status measure_once(struct peer *peer, uint64_t tokens, const char *transport,
                              struct sample *sample)
{
    char digests[2][32];
    const char *id = peer->id;
    exit_on_failure(kv_client_fill(peer->client, id, tokens, ++peer->seed, NULL, NULL));
    copy_digest(peer->client, id, digests[0]);
    kv_status status = pull(peer, transport, sample);
    if (!status) {
        copy_digest(peer->own->client, id, digests[1]);
        sample->wrong += strcmp(digests[0], digests[1]) != 0;
    }
    exit_on_failure(kv_client_remove(status ? peer->client : peer->own->client, &id, 1));
    return status;
}

/* The first round only connects. */
static bool measure_often(struct peer *peer, uint64_t tokens, const char *transport, uint32_t rounds,
                          struct sample *sample)
{
    double *seconds = allocate(rounds + 1, sizeof *seconds);
    kv_status status = KV_OK;
    *sample = (struct sample){0};
    for (uint32_t round = 0; round <= rounds && !status; round++) {
        status = measure_once(peer, tokens, transport, sample);
        seconds[round] = sample->seconds;
    }
    sample->seconds = quantile(seconds + 1, rounds, 0.5);
    free(seconds);
    return !status;
}

static void report_transport(struct peer *peer, uint64_t tokens, const char *transport, uint32_t rounds,
                             double *tls_seconds)
{
    struct sample long_one;
    struct sample short_one;
    char name[32];
    if (!measure_often(peer, 1, transport, rounds, &short_one) ||
        !measure_often(peer, tokens, transport, rounds, &long_one)) {
        note_failure();
        return;
    }
    *tls_seconds = *tls_seconds > 0 ? *tls_seconds : long_one.seconds;
    long_one.wrong += short_one.wrong;
    snprintf(name, sizeof name, "peer-%s", transport);
    json_t *line =
        line_for(name, long_one, *tls_seconds / long_one.seconds, "the first of the peer's transports");
    json_object_set_new(line, "lane", json_string(peer->lane));
    report_line(with_figure(line, "one_token_us", short_one.seconds * 1e6));
}

static bool sends_by(const kv_descriptor *pool, const char *transport)
{
    const char *name;
    char path[48];
    for (int i = 0;
         snprintf(path, sizeof path, "pool.transports.%d", i) && !kv_descriptor_get_string(pool, path, &name);
         i++)
        if (strcmp(name, transport) == 0)
            return true;
    return false;
}

void bench_peer(const struct bench_settings *settings)
{
    static char address[300];
    struct peer peer = {.client = open_pool(settings->peer)};
    kv_descriptor *pool = NULL;
    kv_layout *layout = NULL;
    int64_t room = 0;
    exit_on_failure(kv_client_describe(peer.client, &pool));
    exit_on_failure(kv_layout_from_descriptor(pool, &layout));
    exit_on_failure(kv_descriptor_get_integer(pool, "pool.tokens", &room));
    uint64_t tokens = capacity.tokens ? capacity.tokens
                                      : (uint64_t)(room < MOST_DEFAULT_TOKENS ? room : MOST_DEFAULT_TOKENS);

    find_own_address(settings->peer, address, sizeof address);
    rank_serving.listen = address;
    rank_serving.key_file = client_options.key_file;
    snprintf(peer.id, sizeof peer.id, "kv-bench-%d-%.0f", getpid(), now_seconds());
    peer.own = ranks_start(peer.id, layout, tokens, settings->device);

    double tls_seconds = 0;
    for (const char *const *transport = (const char *const[]){"tls", "tcp", "ucx", NULL}; *transport;
         transport++)
        if (sends_by(pool, *transport))
            report_transport(&peer, tokens, *transport, settings->rounds, &tls_seconds);
    ranks_stop(peer.own);
    kv_descriptor_free(pool);
    kv_client_close(peer.client);
}
