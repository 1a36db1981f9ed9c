#include "bench/measure.h"

#include "bench/content.h"
#include "common/layout_flags.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_SMALL_SEQUENCES 64

size_t count_listed(const char *list)
{
    size_t count = list != NULL;
    for (const char *c = list; c && *c; c++)
        count += *c == ',';
    return count;
}

bool is_listed(const char *list, const char *name)
{
    size_t length = strlen(name);
    for (const char *at = list; (at = strstr(at, name)); at++)
        if ((at == list || at[-1] == ',') && (!at[length] || at[length] == ','))
            return true;
    return false;
}

bool wanted(const struct bench *bench, const char *name)
{
    return !bench->settings->cases || is_listed(bench->settings->cases, name);
}

kv_layout *target_layout(const struct bench *bench, const char *order, kv_dtype dtype)
{
    kv_layout *given = bench->settings->to_file ? layout_from_file(bench->settings->to_file) : NULL;
    kv_layout_options options = {.size = sizeof options, .base = given, .order = order, .dtype = dtype};
    if (!given) {
        options.base = bench->layout;
        options.tp = 2;
        options.pp = kv_layout_layers(bench->layout) > 1 ? 2 : 1;
        options.cp = 1;
        options.attention_dp = KV_OFF;
        options.tokens_per_block = 64;
    }
    kv_layout *layout = NULL;
    exit_on_failure(kv_layout_create(&options, &layout));
    exit_on_failure(kv_layout_check_transfer(bench->layout, layout, KV_ALLOW_LOSSY));
    kv_layout_free(given);
    return layout;
}

static kv_dtype dtype_of(const kv_layout *layout)
{
    kv_descriptor *descriptor = NULL;
    const char *name = NULL;
    kv_dtype dtype = KV_DTYPE_DEFAULT;
    exit_on_failure(kv_layout_describe(layout, NULL, &descriptor));
    exit_on_failure(kv_descriptor_get_string(descriptor, "cache.dtype", &name));
    exit_on_failure(kv_dtype_parse(name, &dtype));
    kv_descriptor_free(descriptor);
    return dtype;
}

kv_dtype other_dtype(const struct bench *bench)
{
    kv_dtype dtype = dtype_of(bench->layout);
    return dtype == KV_INT8 ? KV_DTYPE_DEFAULT : dtype == KV_FP8_E4M3 ? KV_BF16 : KV_FP8_E4M3;
}

void start_target(struct bench *bench, kv_layout *layout, const char *device)
{
    bench->converts = dtype_of(layout) != dtype_of(bench->layout);
    if (bench->converts && (dtype_of(layout) == KV_INT8 || dtype_of(bench->layout) == KV_INT8))
        usage_error("conversions from or to int8 are not exact, so the benchmark cannot check them");
    bench->target = ranks_start("target", layout, bench->room, device);
    bench->warm_transport = NULL;
}

struct order write_sequence(struct bench *bench, enum order_kind kind, uint64_t tokens)
{
    struct order order = {kind, .tokens = tokens, .seed = ++bench->seed, .convertible = bench->converts};
    snprintf(order.id, sizeof order.id, "s%llu", (unsigned long long)order.seed);
    ranks_order(bench->source, &order);
    return order;
}

/* From the request for a ticket until the sequence is visible in the target. */
static struct sample time_transfer(const struct bench *bench, const char *id, const char *transport,
                                   uint64_t flags)
{
    kv_offer_options offer = {sizeof offer, .flags = flags};
    kv_receive_options options = {.size = sizeof options, .transport = transport, .flags = KV_ALLOW_LOSSY};
    kv_descriptor *ticket = NULL;
    kv_descriptor *result = NULL;
    double began = now_seconds();
    exit_on_failure(kv_client_offer(bench->source->client, id, &offer, &ticket));
    exit_on_failure(kv_client_receive(bench->target->client, ticket, &options, &result));

    struct sample sample = {.seconds = now_seconds() - began};
    exit_on_failure(kv_descriptor_get_number(result, "transfer.bytes", &sample.bytes));
    exit_on_failure(kv_descriptor_get_number(result, "transfer.copy_seconds", &sample.copy_seconds));
    kv_descriptor_free(ticket);
    kv_descriptor_free(result);
    return sample;
}

static uint64_t check_and_remove(const struct bench *bench, struct order order)
{
    order.kind = ORDER_CHECK;
    uint64_t wrong = ranks_order(bench->target, &order).sum;
    const char *id = order.id;
    exit_on_failure(kv_client_remove(bench->source->client, &id, 1));
    exit_on_failure(kv_client_remove(bench->target->client, &id, 1));
    return wrong;
}

struct sample measure(struct bench *bench, uint64_t tokens, const char *transport)
{
    struct order order = write_sequence(bench, ORDER_WRITE, tokens);
    ranks_order_on_gpu(bench->source, ORDER_UPLOAD);
    struct sample sample = time_transfer(bench, order.id, transport, 0);
    ranks_order_on_gpu(bench->target, ORDER_DOWNLOAD);
    sample.wrong = check_and_remove(bench, order);
    return sample;
}

/* The first long transfer by a transport also connects, maps and faults in. */
static struct sample warm_up(struct bench *bench, const char *transport)
{
    if (bench->warm_transport && strcmp(bench->warm_transport, transport) == 0)
        return (struct sample){0};
    bench->warm_transport = transport;
    return measure(bench, bench->tokens, transport);
}

json_t *line_for(const char *name, struct sample sample, double ratio, const char *baseline)
{
    return json_pack("{sisssfsfsIss}", "kv", 1, "case", name, "gb_per_s", sample.bytes / sample.seconds / 1e9,
                     "ratio", ratio, "wrong", (json_int_t)sample.wrong, "baseline", baseline);
}

json_t *with_figure(json_t *line, const char *key, double figure)
{
    json_object_set_new(line, key, json_real(figure));
    return line;
}

void compare(struct bench *bench, const char *name, const char *transport, struct baseline baseline)
{
    uint32_t rounds = bench->settings->rounds;
    double *ours = allocate(rounds, sizeof *ours);
    double *copies = allocate(rounds, sizeof *copies);
    double *theirs = allocate(rounds, sizeof *theirs);
    struct sample total = warm_up(bench, transport);
    for (uint32_t round = 0; round < rounds; round++) {
        theirs[round] = baseline.time(baseline.context);
        struct sample sample = measure(bench, bench->tokens, transport);
        ours[round] = baseline.copy_alone ? sample.copy_seconds : sample.seconds;
        copies[round] = sample.copy_seconds;
        total.wrong += sample.wrong;
        total.bytes = sample.bytes;
    }

    total.seconds = quantile(ours, rounds, 0.5);
    double baseline_speed = baseline.bytes / quantile(theirs, rounds, 0.5);
    json_t *line = line_for(name, total, total.bytes / total.seconds / baseline_speed, baseline.name);
    with_figure(line, "baseline_gb_per_s", baseline_speed / 1e9);
    report_line(with_figure(line, "copy_gb_per_s", total.bytes / quantile(copies, rounds, 0.5) / 1e9));
    free(ours);
    free(copies);
    free(theirs);
}

/* `seconds` becomes the time from the last layer's mark until the sequence is visible. */
static struct sample follow_prefill(struct bench *bench, const char *transport, double prefill_seconds)
{
    struct order order = write_sequence(bench, ORDER_STORE, bench->tokens);
    ranks_order_on_gpu(bench->source, ORDER_UPLOAD);
    order.kind = ORDER_PREFILL;
    order.begin = now_seconds();
    order.seconds = prefill_seconds;
    ranks_tell(bench->source, &order);
    struct sample sample = time_transfer(bench, order.id, transport, KV_STREAM);
    double visible = now_seconds();
    sample.seconds = visible - (double)ranks_hear(bench->source).largest / 1e9;
    ranks_order_on_gpu(bench->target, ORDER_DOWNLOAD);
    sample.wrong = check_and_remove(bench, order);
    return sample;
}

/* Prefill takes just as long as the plain transfer has, which is the hardest pace that the link can follow.
 */
void compare_layer_wise(struct bench *bench, const char *name, const char *transport)
{
    if (!wanted(bench, name))
        return;
    uint32_t rounds = bench->settings->rounds;
    double *plain = allocate(rounds, sizeof *plain);
    double *left = allocate(rounds, sizeof *left);
    struct sample total = warm_up(bench, transport);
    for (uint32_t round = 0; round < rounds; round++) {
        struct sample whole = measure(bench, bench->tokens, transport);
        struct sample rest = follow_prefill(bench, transport, whole.seconds);
        plain[round] = whole.seconds;
        left[round] = rest.seconds;
        total.wrong += whole.wrong + rest.wrong;
        total.bytes = whole.bytes;
    }
    double plain_seconds = quantile(plain, rounds, 0.5);
    double left_seconds = quantile(left, rounds, 0.5);
    total.seconds = plain_seconds + left_seconds;
    json_t *line = line_for(name, total, left_seconds / plain_seconds, "the plain transfer's time");
    report_line(with_figure(with_figure(line, "plain_ms", plain_seconds * 1e3), "after_last_layer_ms",
                            left_seconds * 1e3));
    free(plain);
    free(left);
}

/* Many sequences at a time, so that each one's pages are cold. Returns the wrong values. */
static uint64_t time_small_transfers(struct bench *bench, size_t count, double *seconds)
{
    struct order orders[MOST_SMALL_SEQUENCES];
    uint64_t wrong = 0;
    for (size_t i = 0; i < count; i++)
        orders[i] = write_sequence(bench, ORDER_WRITE, SMALL_TOKENS);
    ranks_order_on_gpu(bench->source, ORDER_UPLOAD);
    for (size_t i = 0; i < count; i++)
        seconds[i] = time_transfer(bench, orders[i].id, bench->transport, 0).seconds;
    ranks_order_on_gpu(bench->target, ORDER_DOWNLOAD);
    for (size_t i = 0; i < count; i++)
        wrong += check_and_remove(bench, orders[i]);
    return wrong;
}

static json_t *small_line(const char *name, struct sample sample, double copy_seconds)
{
    json_t *line = line_for(name, sample, copy_seconds / sample.seconds,
                            "the copy itself, at the speed of a long transfer");
    with_figure(line, "microseconds", sample.seconds * 1e6);
    with_figure(line, "copy_us", copy_seconds * 1e6);
    return with_figure(line, "overhead_us", (sample.seconds - copy_seconds) * 1e6);
}

static size_t small_sequences_that_fit(const struct bench *bench)
{
    size_t count = MOST_SMALL_SEQUENCES;
    for (const kv_layout *const *layout = (const kv_layout *[]){bench->layout, bench->target->layout, NULL};
         *layout; layout++) {
        uint64_t round = layout_field(*layout, "cache.tokens_per_block", 1) *
                         layout_field(*layout, "cache.parallel.cp", 1);
        uint64_t fitting = (bench->room + round - 1) / round / ((SMALL_TOKENS + round - 1) / round);
        count = fitting < count ? fitting : count;
    }
    return count;
}

void compare_small(struct bench *bench, struct sample first)
{
    if (!wanted(bench, "small") && !wanted(bench, "small-first"))
        return;
    size_t count = small_sequences_that_fit(bench);
    uint32_t rounds = bench->settings->rounds;
    double *seconds = allocate(rounds * count, sizeof *seconds);
    double *copies = allocate(rounds, sizeof *copies);
    struct sample total = {.bytes = first.bytes};
    for (uint32_t round = 0; round < rounds; round++) {
        struct sample long_one = measure(bench, bench->tokens, bench->transport);
        copies[round] = long_one.seconds * first.bytes / long_one.bytes;
        total.wrong += long_one.wrong + time_small_transfers(bench, count, seconds + round * count);
    }

    double copy = quantile(copies, rounds, 0.5);
    total.seconds = quantile(seconds, rounds * count, 0.5);
    if (wanted(bench, "small"))
        report_line(with_figure(small_line("small", total, copy), "p99_us",
                                quantile(seconds, rounds * count, 0.99) * 1e6));
    if (wanted(bench, "small-first"))
        report_line(small_line("small-first", first, copy));
    free(seconds);
    free(copies);
}
