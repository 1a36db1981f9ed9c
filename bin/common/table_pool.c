/* The parts of a descriptor that tell of a running pool. */
#include "common/table.h"

#include <stdio.h>

static void print_occupancy(const json_t *pool)
{
    double used = number_at(pool, "pages_used");
    double total = number_at(pool, "pages_total");
    print_row("pages", "[%s] %s of %s used (%.0f%%)", bar_cell(used, total).text, count_cell(used).text,
              count_cell(total).text, total > 0 ? 100 * used / total : 0);
}

static void print_prefix_cache(const json_t *reuse)
{
    double sought = number_at(reuse, "sought_tokens");
    double reused = number_at(reuse, "reused_tokens");
    print_row("cached", "%s of the free pages, in prefixes of %s tokens at a time; %s evicted",
              count_cell(number_at(reuse, "cached_pages")).text, count_cell(number_at(reuse, "grain")).text,
              count_cell(number_at(reuse, "evicted_pages")).text);
    print_row("reused", "%s of %s tokens (%.0f%%)", count_cell(reused).text, count_cell(sought).text,
              sought > 0 ? 100 * reused / sought : 0);
}

static void print_host_tier(const json_t *reuse)
{
    print_row("host tier", "%s pages: %s paused, %s cached; %s moved there, %s back",
              count_cell(number_at(reuse, "host_pages")).text,
              count_cell(number_at(reuse, "host_pages_used")).text,
              count_cell(number_at(reuse, "host_cached_pages")).text,
              count_cell(number_at(reuse, "pages_to_host")).text,
              count_cell(number_at(reuse, "pages_from_host")).text);
}

static void print_hosts(const json_t *hosts)
{
    for (size_t first = 0, end = 0; first < json_array_size(hosts); first = end) {
        const json_t *host = json_array_get(hosts, first);
        while (end < json_array_size(hosts) && json_equal(json_array_get(hosts, end), host))
            end++;
        print_row(first ? "" : "hosts", "%s on host %.0f", ranks_cell(first, end).text,
                  json_number_value(host));
    }
}

static void print_engines(const json_t *pool)
{
    const json_t *ranks = json_object_get(pool, "ranks");
    double attached = 0;
    for (size_t rank = 0; rank < json_array_size(ranks); rank++)
        attached += number_at(json_array_get(ranks, rank), "attached");
    if (json_is_true(json_object_get(pool, "adopted")))
        print_row("memory", "an engine's own");
    if (attached > 0)
        print_row("engines", "%s attached, over all ranks", count_cell(attached).text);
}

static void print_staging(const json_t *ranks)
{
    double bytes = 0;
    double used = 0;
    double peak = 0;
    double registrations = 0;
    bool known = false;
    for (size_t rank = 0; rank < json_array_size(ranks); rank++) {
        const json_t *staging = json_object_get(json_array_get(ranks, rank), "staging");
        known = known || staging;
        bytes += number_at(staging, "bytes");
        used += number_at(staging, "used_bytes");
        peak = number_at(staging, "peak_bytes") > peak ? number_at(staging, "peak_bytes") : peak;
        registrations += number_at(staging, "registrations");
    }
    if (known)
        print_row("staging", "%s of %s used, at most %s on one rank; %s registrations", size_cell(used).text,
                  size_cell(bytes).text, size_cell(peak).text, count_cell(registrations).text);
}

static void print_counters(const json_t *counters)
{
    print_row("so far", "%s sent (%s), %s received (%s); %s failed, %s expired, %s cancelled",
              count_cell(number_at(counters, "sent")).text, size_cell(number_at(counters, "sent_bytes")).text,
              count_cell(number_at(counters, "received")).text,
              size_cell(number_at(counters, "received_bytes")).text,
              count_cell(number_at(counters, "failed")).text, count_cell(number_at(counters, "expired")).text,
              count_cell(number_at(counters, "cancelled")).text);
}

static void print_open_transfer(const json_t *entry, bool first)
{
    char progress[96] = "";
    char lease[48] = "";
    if (number_at(entry, "bytes") > 0)
        snprintf(progress, sizeof progress, "  %s of %s", size_cell(number_at(entry, "bytes_done")).text,
                 size_cell(number_at(entry, "bytes")).text);
    if (json_object_get(entry, "lease_seconds"))
        snprintf(lease, sizeof lease, "  lease %.1f s", number_at(entry, "lease_seconds"));
    print_row(first ? "transfers" : "", "%-24s %-3s  %-10s %8.1f s %9s pages%s%s", text_at(entry, "seq"),
              text_at(entry, "direction"), text_at(entry, "phase"), number_at(entry, "age_seconds"),
              count_cell(number_at(entry, "pages")).text, progress, lease);
    if (*text_at(entry, "last_error"))
        print_row("", "  last error: %s", text_at(entry, "last_error"));
}

static void print_listed_sequence(const json_t *entry, bool first)
{
    char sharing[512] = "";
    const json_t *sharers = json_object_get(entry, "shares_with");
    const char *nearest = json_string_value(json_array_get(sharers, json_array_size(sharers) - 1));
    if (number_at(entry, "shared_blocks") > 0)
        snprintf(sharing, sizeof sharing, "  shares %s of %s blocks%s%.255s%s",
                 count_cell(number_at(entry, "shared_blocks")).text,
                 count_cell(number_at(entry, "blocks")).text, nearest ? " with " : "", nearest ? nearest : "",
                 json_array_size(sharers) > 1 ? " and others" : "");
    print_row(first ? "sequences" : "", "%-24s %11s tokens%s", text_at(entry, "id"),
              count_cell(number_at(entry, "tokens")).text, is_true(entry, "paused") ? "  paused" : sharing);
}

static void print_pool_contents(const json_t *pool)
{
    size_t i;
    const json_t *entry;
    json_array_foreach (json_object_get(pool, "sequences"), i, entry)
        print_listed_sequence(entry, i == 0);
    json_array_foreach (json_object_get(pool, "transfers"), i, entry)
        print_open_transfer(entry, i == 0);
}

void print_pool(const json_t *pool)
{
    if (!json_object_get(pool, "pages_total")) {
        print_if_present("pool", pool, "name");
        print_if_present("problem", pool, "problem");
        return;
    }
    print_row("pool", "%s: %s for %s tokens on %s, pid %.0f", text_at(pool, "name"),
              size_cell(number_at(pool, "bytes")).text, count_cell(number_at(pool, "tokens")).text,
              text_at(pool, "device"), json_number_value(json_array_get(json_object_get(pool, "pids"), 0)));
    print_other_room(pool);
    if (*text_at(pool, "state"))
        print_row("state", json_object_get(pool, "protocol") ? "%s, protocol %.0f" : "%s",
                  text_at(pool, "state"), number_at(pool, "protocol"));
    print_if_present("problem", pool, "problem");
    print_if_present("no GPU", pool, "device_fallback");
    const json_t *gpus = json_object_get(pool, "gpus");
    for (size_t rank = 0; rank < json_array_size(gpus); rank++)
        if (json_is_string(json_array_get(gpus, rank)))
            print_row(rank ? "" : "GPUs", "rank %-4zu %s", rank,
                      json_string_value(json_array_get(gpus, rank)));
    print_hosts(json_object_get(pool, "hosts"));
    print_engines(pool);
    if (json_object_get(pool, "pages_used"))
        print_occupancy(pool);
    const json_t *reuse = json_object_get(pool, "reuse");
    if (number_at(reuse, "grain") > 0)
        print_prefix_cache(reuse);
    if (number_at(reuse, "host_pages") > 0)
        print_host_tier(reuse);
    print_staging(json_object_get(pool, "ranks"));
    if (json_object_get(pool, "counters"))
        print_counters(json_object_get(pool, "counters"));
    print_pool_contents(pool);
}

void print_rates(const json_t *rates)
{
    print_row("per second", "%+.1f pages", number_at(rates, "pages_used_per_second"));
    if (json_object_get(rates, "sent_per_second"))
        print_row("",
                  "%.1f sent (%.2f GB), %.1f received (%.2f GB); %.1f failed, %.1f expired, %.1f cancelled",
                  number_at(rates, "sent_per_second"), number_at(rates, "sent_bytes_per_second") / 1e9,
                  number_at(rates, "received_per_second"),
                  number_at(rates, "received_bytes_per_second") / 1e9, number_at(rates, "failed_per_second"),
                  number_at(rates, "expired_per_second"), number_at(rates, "cancelled_per_second"));
}
