/* kv-bench soak: many transfers at once through small pools, some of them cancelled at any stage. */
#include "bench/content.h"
#include "bench/measure.h"
#include "common/layout_flags.h"

#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MOST_TOKENS 96
#define ONE_IN 6 /* is cancelled */
#define PATIENCE_MS 120000

enum side { SOURCE, TARGET, SIDES };

/* One sequence, from its writing until both ends have told of it. */
struct flight {
    struct order order;
    kv_descriptor *ticket;
    kv_transfer transfers[SIDES]; /* 0 before it begins, and after it ends */
    kv_status outcomes[SIDES];
    bool was_cancelled;
};

struct soak {
    struct ranks *pools[SIDES];
    kv_transceiver *transceivers[SIDES];
    struct flight *flights;
    size_t width;
    uint64_t random;
    const char *transports[4];
    size_t transport_count;

    uint64_t started;
    uint64_t ended;
    uint64_t delivered;
    uint64_t failed;
    uint64_t wrong;
    double bytes;
};

static uint64_t random_below(struct soak *soak, uint64_t limit)
{
    soak->random = soak->random * 6364136223846793005U + 1442695040888963407U;
    return (soak->random >> 33) % limit;
}

static void cancel(struct soak *soak, struct flight *flight, enum side side)
{
    if (!flight->transfers[side])
        return;
    flight->was_cancelled = true;
    exit_on_failure(kv_transceiver_cancel(soak->transceivers[side], flight->transfers[side]));
}

static void take_off(struct soak *soak, struct flight *flight)
{
    *flight =
        (struct flight){{ORDER_WRITE, .tokens = 1 + random_below(soak, MOST_TOKENS), .seed = ++soak->started},
                        .outcomes[TARGET] = KV_CANCELLED};
    snprintf(flight->order.id, sizeof flight->order.id, "s%" PRIu64, flight->order.seed);
    ranks_order(soak->pools[SOURCE], &flight->order);
    ranks_order_on_gpu(soak->pools[SOURCE], ORDER_UPLOAD);
    exit_on_failure(
        kv_transceiver_send(soak->transceivers[SOURCE], flight->order.id, NULL, &flight->transfers[SOURCE]));
}

static void receive(struct soak *soak, struct flight *flight)
{
    kv_receive_options options = {sizeof options,
                                  .transport = soak->transports[random_below(soak, soak->transport_count)]};
    exit_on_failure(kv_transceiver_receive(soak->transceivers[TARGET], flight->ticket, &options,
                                           &flight->transfers[TARGET]));
}

/* A receive that has failed must have left nothing, and a send succeeds only if its receive has. */
static void land(struct soak *soak, struct flight *flight)
{
    const char *id = flight->order.id;
    bool has_arrived = flight->outcomes[TARGET] == KV_OK;
    flight->order.kind = ORDER_CHECK;
    if (has_arrived) {
        ranks_order_on_gpu(soak->pools[TARGET], ORDER_DOWNLOAD);
        soak->wrong += ranks_order(soak->pools[TARGET], &flight->order).sum;
    }
    soak->wrong +=
        kv_client_remove(soak->pools[TARGET]->client, &id, 1) != (has_arrived ? KV_OK : KV_NOT_FOUND);
    soak->wrong += flight->outcomes[SOURCE] == KV_OK && !has_arrived;
    exit_on_failure(kv_client_remove(soak->pools[SOURCE]->client, &id, 1));
    soak->delivered += has_arrived;
    soak->ended++;
    kv_descriptor_free(flight->ticket);
    *flight = (struct flight){0};
}

static void handle(struct soak *soak, enum side side, const kv_event *event)
{
    struct flight *flight = soak->flights;
    while (flight->transfers[side] != event->transfer)
        flight++;
    if (event->kind == KV_OFFERED)
        flight->ticket = event->descriptor;
    if (event->kind == KV_OFFERED || (event->status == KV_FULL && !flight->was_cancelled)) {
        receive(soak, flight);
        return;
    }

    double bytes = 0;
    if (event->descriptor)
        exit_on_failure(kv_descriptor_get_number(event->descriptor, "transfer.bytes", &bytes));
    kv_descriptor_free(event->descriptor);
    soak->bytes += bytes;
    if (event->status && !flight->was_cancelled && soak->failed++ == 0)
        complain("%s failed unprovoked: %s", event->id, event->error);
    flight->transfers[side] = 0;
    flight->outcomes[side] = event->status;

    /* A receive that was cancelled before it reached the sender leaves the ticket good. */
    if (side == TARGET && event->status)
        cancel(soak, flight, SOURCE);
    if (!flight->transfers[!side])
        land(soak, flight);
}

static void take_events(struct soak *soak)
{
    struct pollfd ready[SIDES];
    for (enum side side = 0; side < SIDES; side++)
        ready[side] = (struct pollfd){kv_transceiver_fd(soak->transceivers[side]), POLLIN, 0};
    if (poll(ready, SIDES, PATIENCE_MS) == 0) {
        complain("no transfer has ended for %d seconds", PATIENCE_MS / 1000);
        exit(EXIT_CANNOT);
    }
    kv_event event = {.size = sizeof event};
    for (enum side side = 0; side < SIDES; side++)
        if (kv_transceiver_next(soak->transceivers[side], KV_ANY_EVENT, &event) == KV_OK)
            handle(soak, side, &event);
}

/* Returns transfers a second. */
static double run(struct soak *soak, uint64_t count, size_t width)
{
    double began = now_seconds();
    for (uint64_t goal = soak->ended + count; soak->ended < goal; take_events(soak))
        for (struct flight *flight = soak->flights; flight < soak->flights + width && soak->started < goal;
             flight++) {
            if (flight->order.seed)
                continue;
            take_off(soak, flight);
            if (random_below(soak, ONE_IN) == 0)
                cancel(soak, &soak->flights[random_below(soak, width)], (enum side)random_below(soak, SIDES));
        }
    return (double)count / (now_seconds() - began);
}

static double sum_over_pools(const struct soak *soak, enum order_kind kind)
{
    return (double)(ranks_order(soak->pools[SOURCE], &(struct order){.kind = kind}).sum +
                    ranks_order(soak->pools[TARGET], &(struct order){.kind = kind}).sum);
}

static int64_t pages_left(const struct soak *soak)
{
    for (int tries = 0; tries < 1000 && sum_over_pools(soak, ORDER_PAGES_USED) > 0; tries++)
        usleep(5000);
    return (int64_t)sum_over_pools(soak, ORDER_PAGES_USED);
}

/* What a burst has opened is let go within two seconds. */
static void settle(const struct soak *soak)
{
    pages_left(soak);
    usleep(2200000);
}

static void start_pools(struct soak *soak, const struct bench_settings *settings)
{
    static const char *const names[SIDES] = {"source", "target"};
    kv_layout *layout = layout_from_flags();
    struct bench bench = {.settings = settings, .layout = layout};
    kv_layout *layouts[SIDES] = {layout, target_layout(&bench, NULL, KV_DTYPE_DEFAULT)};
    for (enum side side = 0; side < SIDES; side++) {
        /* The target has room for fewer than the longest, so it is full at times. */
        uint64_t round = layout_field(layouts[side], "cache.tokens_per_block", 1) *
                         layout_field(layouts[side], "cache.parallel.cp", 1);
        uint64_t each = (MOST_TOKENS + round - 1) / round * round;
        soak->pools[side] =
            ranks_start(names[side], layouts[side],
                        each * (side == SOURCE ? soak->width : 1 + soak->width * 2 / 3), settings->device);
    }
    for (enum side side = 0; side < SIDES; side++)
        exit_on_failure(kv_transceiver_open(names[side], NULL, &soak->transceivers[side]));
    soak->transports[soak->transport_count++] = "auto";
    soak->transports[soak->transport_count++] = "tcp";
    soak->transports[soak->transport_count++] = "tls";
#ifdef HAVE_UCX
    soak->transports[soak->transport_count++] = "ucx";
#endif
}

/* Growth is from halfway, by when connections and buffers have been made. */
static void run_and_report(struct soak *soak, uint64_t count)
{
    uint64_t alone = 1 + count / 50;
    double one_at_a_time = run(soak, alone, 1);
    run(soak, count / 2, soak->width);
    settle(soak);
    double memory = sum_over_pools(soak, ORDER_PRIVATE_BYTES);
    double heap = sum_over_pools(soak, ORDER_HEAP_BYTES);
    double descriptors = sum_over_pools(soak, ORDER_DESCRIPTORS);
    double bytes = soak->bytes;
    uint64_t rest = count - count / 2;
    double rate = run(soak, rest, soak->width);

    settle(soak);

    json_t *line = json_pack("{sisssfsfsIsssIsIsIsI}", "kv", 1, "case", "soak", "gb_per_s",
                             (soak->bytes - bytes) * rate / (double)rest / 1e9, "ratio", rate / one_at_a_time,
                             "wrong", (json_int_t)soak->wrong, "baseline", "one transfer at a time",
                             "transfers", (json_int_t)soak->ended, "delivered", (json_int_t)soak->delivered,
                             "failed", (json_int_t)soak->failed, "leaked", (json_int_t)pages_left(soak));
    with_figure(line, "per_second", rate);
    with_figure(line, "private_mib", memory / (1 << 20));
    with_figure(line, "growth_mib", (sum_over_pools(soak, ORDER_PRIVATE_BYTES) - memory) / (1 << 20));
    with_figure(line, "heap_mib", heap / (1 << 20));
    with_figure(line, "heap_growth_mib", (sum_over_pools(soak, ORDER_HEAP_BYTES) - heap) / (1 << 20));
    with_figure(line, "descriptors", descriptors);
    report_line(
        with_figure(line, "descriptor_growth", sum_over_pools(soak, ORDER_DESCRIPTORS) - descriptors));
}

void bench_soak(const struct bench_settings *settings)
{
    struct soak soak = {.width = settings->concurrency, .random = settings->seed};
    soak.flights = allocate(soak.width, sizeof *soak.flights);
    start_pools(&soak, settings);
    run_and_report(&soak, settings->transfers);
    for (enum side side = 0; side < SIDES; side++) {
        kv_transceiver_close(soak.transceivers[side]);
        ranks_stop(soak.pools[side]);
    }
    free(soak.flights);
}
