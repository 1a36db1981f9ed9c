/* Prometheus's text format. No label
 * names a sequence or a task, since each would be a new time series. */
#include "base/printable.h"
#include "inspect/inspect.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct metric;

/* One metric of one pool. */
struct sampling {
    const struct metric *metric;
    const char *name;
    const json_t *root;
    const json_t *pool; /* NULL if it did not answer */
    bool announced;
};

struct metric {
    const char *name; /* that of a counter ends in _total */
    const char *help;
    void (*sample)(struct sampling *sampling);
    const char *key;
    const char *inside; /* the object that has the key, if it is nested */
};

struct metric_label {
    const char *name;
    const char *value;
};

#define LABELS(...) ((const struct metric_label[]){__VA_ARGS__, {0}})

static const char *const directions[] = {"in", "out"};

static void print_metric_label(char before, struct metric_label label)
{
    printf("%c%s=\"", before, label.name);
    for (const char *c = label.value; *c;) {
        size_t length = kv_printable_length(c);
        if (strchr("\\\"\n", *c))
            putchar('\\');
        printf("%.*s", length ? (int)length : 1, length ? c : *c == '\n' ? "n" : "?");
        c += length ? length : 1;
    }
    putchar('"');
}

static void print_sample(struct sampling *sampling, const struct metric_label *labels, double value)
{
    const struct metric *metric = sampling->metric;
    if (!sampling->announced)
        printf("# HELP %s %s\n# TYPE %s %s\n", metric->name, metric->help, metric->name,
               strcmp(strrchr(metric->name, '_'), "_total") == 0 ? "counter" : "gauge");
    sampling->announced = true;

    fputs(metric->name, stdout);
    print_metric_label('{', (struct metric_label){"pool", sampling->name});
    for (; labels && labels->name; labels++)
        if (*labels->value)
            print_metric_label(',', *labels);
    printf(value >= 1e15 ? "} %.0f\n" : "} %.15g\n", value);
}

static const json_t *field_of(const struct metric *metric, const json_t *object)
{
    return json_object_get(metric->inside ? json_object_get(object, metric->inside) : object, metric->key);
}

/* "" for anything else. */
static struct cell integer_cell(const json_t *value)
{
    struct cell cell = {""};
    if (json_is_number(value))
        snprintf(cell.text, sizeof cell.text, "%.0f", json_number_value(value));
    return cell;
}

static void sample_up(struct sampling *sampling)
{
    print_sample(sampling, NULL, sampling->pool && !*text_at(sampling->pool, "problem"));
}

static void sample_info(struct sampling *sampling)
{
    const json_t *cache = json_object_get(sampling->root, "cache");
    struct cell protocol = integer_cell(json_object_get(sampling->pool, "protocol"));
    if (sampling->pool)
        print_sample(sampling,
                     LABELS({"device", text_at(sampling->pool, "device")}, {"dtype", text_at(cache, "dtype")},
                            {"model_id", text_at(cache, "model_id")}, {"protocol", protocol.text}),
                     1);
}

static void sample_draining(struct sampling *sampling)
{
    const char *state = text_at(sampling->pool, "state");
    if (*state)
        print_sample(sampling, NULL, strcmp(state, "draining") == 0);
}

static void sample_field(struct sampling *sampling)
{
    const json_t *field = field_of(sampling->metric, sampling->pool);
    if (json_is_number(field))
        print_sample(sampling, NULL, json_number_value(field));
    else if (json_is_array(field))
        print_sample(sampling, NULL, (double)json_array_size(field));
}

/* A flag that is set, or a list that is not empty, counts as one. */
static void sample_sum(struct sampling *sampling, const json_t *entries)
{
    double sum = 0;
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *field = field_of(sampling->metric, json_array_get(entries, i));
        sum += json_is_true(field) || json_array_size(field) ? 1 : json_number_value(field);
    }
    if (entries)
        print_sample(sampling, NULL, sum);
}

static void sample_sequence_sum(struct sampling *sampling)
{
    sample_sum(sampling, json_object_get(sampling->pool, "sequences"));
}

static void sample_ranks(struct sampling *sampling)
{
    size_t rank;
    const json_t *entry;
    json_array_foreach (json_object_get(sampling->pool, "ranks"), rank, entry) {
        char number[24];
        snprintf(number, sizeof number, "%zu", rank);
        struct cell host = integer_cell(json_array_get(json_object_get(sampling->pool, "hosts"), rank));
        const json_t *field = field_of(sampling->metric, entry);
        if (json_is_number(field))
            print_sample(sampling, LABELS({"rank", number}, {"host", host.text}), json_number_value(field));
    }
}

static void sample_tiers(struct sampling *sampling)
{
    static const char *const tiers[] = {"host", "device"};
    const json_t *lora = json_object_get(sampling->root, "lora");
    for (size_t i = 0; i < 2; i++) {
        const json_t *field = field_of(sampling->metric, json_object_get(lora, tiers[i]));
        if (json_is_number(field))
            print_sample(sampling, LABELS({"tier", tiers[i]}), json_number_value(field));
    }
}

static void sample_task_sum(struct sampling *sampling)
{
    sample_sum(sampling, json_object_get(json_object_get(sampling->root, "lora"), "tasks"));
}

struct summary {
    size_t count; /* of the transfers that have the field */
    double sum;
    double least;
    double most;
};

static struct summary summarize(const struct sampling *sampling, const char *direction)
{
    struct summary summary = {0};
    size_t i;
    const json_t *transfer;
    json_array_foreach (json_object_get(sampling->pool, "transfers"), i, transfer) {
        const json_t *field = field_of(sampling->metric, transfer);
        if (!field || json_is_null(field) || strcmp(text_at(transfer, "direction"), direction) != 0)
            continue;
        double value = json_is_string(field) ? json_string_length(field) > 0 : json_number_value(field);
        summary.sum += value;
        summary.least = summary.count++ && summary.least < value ? summary.least : value;
        summary.most = summary.most > value ? summary.most : value;
    }
    return summary;
}

/* Sums are there when idle too, so that a graph falls to zero. A text counts as one. */
static void sample_transfer_sum(struct sampling *sampling)
{
    for (size_t i = 0; json_object_get(sampling->pool, "transfers") && i < 2; i++)
        print_sample(sampling, LABELS({"direction", directions[i]}), summarize(sampling, directions[i]).sum);
}

static void sample_transfer_most(struct sampling *sampling)
{
    for (size_t i = 0; json_object_get(sampling->pool, "transfers") && i < 2; i++)
        print_sample(sampling, LABELS({"direction", directions[i]}), summarize(sampling, directions[i]).most);
}

static void sample_transfer_least(struct sampling *sampling)
{
    for (size_t i = 0; i < 2; i++) {
        struct summary summary = summarize(sampling, directions[i]);
        if (summary.count)
            print_sample(sampling, LABELS({"direction", directions[i]}), summary.least);
    }
}

static void sample_phases(struct sampling *sampling)
{
    for (size_t side = 0; side < 2; side++) {
        json_t *counts = json_object();
        const json_t *entry;
        size_t i;
        json_array_foreach (json_object_get(sampling->pool, "transfers"), i, entry)
            if (strcmp(text_at(entry, "direction"), directions[side]) == 0)
                json_object_set_new(counts, text_at(entry, "phase"),
                                    json_real(number_at(counts, text_at(entry, "phase")) + 1));
        for (void *at = json_object_iter(counts); at; at = json_object_iter_next(counts, at))
            print_sample(sampling,
                         LABELS({"direction", directions[side]}, {"phase", json_object_iter_key(at)}),
                         json_number_value(json_object_iter_value(at)));
        json_decref(counts);
    }
}

static const struct metric metrics[] = {
    {"kv_pool_up", "Whether every rank of the pool answers.", sample_up, NULL, NULL},
    {"kv_pool_info", "Facts about the pool, as labels.", sample_info, NULL, NULL},
    {"kv_pool_draining", "Whether the pool is finishing its transfers to stop.", sample_draining, NULL, NULL},
    {"kv_pool_capacity_bytes", "Memory of all pages.", sample_field, "bytes", NULL},
    {"kv_pool_capacity_tokens", "Tokens that the pool can hold.", sample_field, "tokens", NULL},
    {"kv_pool_pages", "Pages of all ranks.", sample_field, "pages_total", NULL},
    {"kv_pool_used_pages", "Pages that sequences and transfers hold.", sample_field, "pages_used", NULL},
    {"kv_pool_sequences", "Sequences in the pool.", sample_field, "sequences", NULL},
    {"kv_pool_sequence_tokens", "Tokens of all sequences.", sample_sequence_sum, "tokens", NULL},
    {"kv_pool_paused_sequences", "Sequences in the host tier.", sample_sequence_sum, "paused", NULL},

    {"kv_reuse_grain_tokens", "Prefixes are multiples of this.", sample_field, "grain", "reuse"},
    {"kv_reuse_cached_pages", "Free pages that are kept for reuse.", sample_field, "cached_pages", "reuse"},
    {"kv_reuse_sought_tokens_total", "Tokens looked for.", sample_field, "sought_tokens", "reuse"},
    {"kv_reuse_found_tokens_total", "Tokens found cached.", sample_field, "reused_tokens", "reuse"},
    {"kv_reuse_evicted_pages_total", "Cached pages given up.", sample_field, "evicted_pages", "reuse"},
    {"kv_host_tier_pages", "Pages of the host tier.", sample_field, "host_pages", "reuse"},
    {"kv_host_tier_used_pages", "Pages of paused sequences.", sample_field, "host_pages_used", "reuse"},
    {"kv_host_tier_cached_pages", "Pages kept for reuse.", sample_field, "host_cached_pages", "reuse"},
    {"kv_host_tier_stored_pages_total", "Pages copied to the tier.", sample_field, "pages_to_host", "reuse"},
    {"kv_host_tier_loaded_pages_total", "Pages copied back.", sample_field, "pages_from_host", "reuse"},

    {"kv_pool_sent_transfers_total", "Transfers sent.", sample_field, "sent", "counters"},
    {"kv_pool_sent_bytes_total", "Bytes sent.", sample_field, "sent_bytes", "counters"},
    {"kv_pool_received_transfers_total", "Transfers received.", sample_field, "received", "counters"},
    {"kv_pool_received_bytes_total", "Bytes received.", sample_field, "received_bytes", "counters"},
    {"kv_pool_failed_transfers_total", "Transfers that failed.", sample_field, "failed", "counters"},
    {"kv_pool_expired_transfers_total", "Offers whose lease ran out.", sample_field, "expired", "counters"},
    {"kv_pool_cancelled_transfers_total", "Transfers cancelled.", sample_field, "cancelled", "counters"},

    {"kv_pool_open_transfers", "Transfers under way, offers included.", sample_transfer_sum, "direction",
     NULL},
    {"kv_pool_phase_transfers", "Open transfers in each phase.", sample_phases, NULL, NULL},
    {"kv_pool_troubled_transfers", "Open transfers that met an error.", sample_transfer_sum, "last_error",
     NULL},
    {"kv_pool_transfer_pages", "Pages that open transfers hold.", sample_transfer_sum, "pages", NULL},
    {"kv_pool_transfer_bytes", "Size of the open transfers.", sample_transfer_sum, "bytes", NULL},
    {"kv_pool_transfer_done_bytes", "What open transfers have moved.", sample_transfer_sum, "bytes_done",
     NULL},
    {"kv_pool_oldest_transfer_seconds", "Age of the oldest open transfer.", sample_transfer_most,
     "age_seconds", NULL},
    {"kv_pool_shortest_lease_seconds", "Shortest lease of an open transfer.", sample_transfer_least,
     "lease_seconds", NULL},

    {"kv_rank_pages", "Pages of the rank.", sample_ranks, "pages_total", NULL},
    {"kv_rank_used_pages", "Pages that sequences and transfers hold.", sample_ranks, "pages_used", NULL},
    {"kv_rank_staging_bytes", "The rank's budget for staging.", sample_ranks, "bytes", "staging"},
    {"kv_rank_staging_used_bytes", "Staging in use.", sample_ranks, "used_bytes", "staging"},
    {"kv_rank_staging_peak_bytes", "The most staging ever in use.", sample_ranks, "peak_bytes", "staging"},
    {"kv_rank_staging_registrations", "Registrations of staging.", sample_ranks, "registrations", "staging"},

    {"kv_lora_capacity_bytes", "Memory of the tier's pages.", sample_tiers, "bytes", NULL},
    {"kv_lora_pages", "Pages of the tier, on all ranks.", sample_tiers, "pages", NULL},
    {"kv_lora_free_pages", "Pages that no task has.", sample_tiers, "free_pages", NULL},
    {"kv_lora_idle_pages", "Pages of tasks that can be evicted.", sample_tiers, "idle_pages", NULL},
    {"kv_lora_tasks", "Tasks in the tier.", sample_tiers, "tasks", NULL},
    {"kv_lora_hits_total", "Times that a task was found in the tier.", sample_tiers, "hits", NULL},
    {"kv_lora_loads_total", "Tasks brought into the tier.", sample_tiers, "loads", NULL},
    {"kv_lora_evictions_total", "Tasks evicted from the tier.", sample_tiers, "evictions", NULL},
    {"kv_lora_pinned_tasks", "Tasks that are pinned.", sample_task_sum, "pinned", NULL},
    {"kv_lora_loading_tasks", "Tasks that are being loaded.", sample_task_sum, "loading", NULL},
    {"kv_lora_partial_tasks", "Tasks that some ranks lack.", sample_task_sum, "missing_ranks", NULL},
    {"kv_lora_differing_tasks", "Tasks whose weights differ between ranks.", sample_task_sum,
     "differing_ranks", NULL},
    {"kv_lora_active_requests", "Active requests with an adapter.", sample_task_sum, "active_requests", NULL},
    {"kv_lora_paused_requests", "Paused requests with an adapter.", sample_task_sum, "paused_requests", NULL},
};

void write_metrics(json_t *pools)
{
    for (size_t i = 0; i < sizeof metrics / sizeof *metrics; i++) {
        struct sampling sampling = {.metric = &metrics[i]};
        for (void *at = json_object_iter(pools); at; at = json_object_iter_next(pools, at)) {
            sampling.name = json_object_iter_key(at);
            sampling.root = json_object_iter_value(at);
            sampling.pool = json_object_get(sampling.root, "pool");
            metrics[i].sample(&sampling);
        }
    }
}
