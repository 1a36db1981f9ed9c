/* The case that ensures a batch whose adapters are all on the device. */
#include "bench/content.h"
#include "bench/lora.h"

#include <stdlib.h>

#define REQUESTS 256
#define ADAPTERS 32
#define CALLS_IN_A_ROUND 1000

struct resident {
    uint64_t request; /* first, so that it is its own key */
    const void *weights;
};

static int compare_requests(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

static const void *first_weights(const struct rig *rig, const kv_lora_table *table)
{
    const kv_lora_weights *weights = kv_lora_lookup(table, rig->linears->layer, rig->linears->module);
    return weights ? weights->a : NULL;
}

/* Brings the adapters to the device, and returns their wrong values there. */
static uint64_t settle(const struct rig *rig, kv_lora_entry *entries, struct resident *residents)
{
    const kv_lora_table *tables[REQUESTS];
    uint64_t wrong = 0;
    for (uint32_t request = 0; request < REQUESTS; request++)
        entries[request] = (kv_lora_entry){request, 1};
    exit_on_failure(kv_lora_ensure(rig->batch, entries, REQUESTS, 0, tables, rig->stream));
    rig_finish(rig);
    for (uint32_t adapter = 0; adapter < ADAPTERS; adapter++)
        wrong += adapter_check(rig, adapter, tables[adapter]);
    for (uint32_t request = 0; request < REQUESTS; request++)
        residents[request] = (struct resident){request, first_weights(rig, tables[request % ADAPTERS])};
    return wrong;
}

/* No batch is like the one before. */
static void shuffle(kv_lora_entry *entries, uint64_t seed)
{
    for (size_t i = REQUESTS - 1; i > 0; i--) {
        size_t other = scramble(seed * REQUESTS + i) % (i + 1);
        kv_lora_entry kept = entries[i];
        entries[i] = entries[other];
        entries[other] = kept;
    }
}

void bench_lora_ensure(const struct bench_settings *settings, const char *name)
{
    struct rig *rig = rig_create(settings, UINT32_MAX, 1);
    struct turns turns = turns_create(settings, CALLS_IN_A_ROUND);
    kv_lora_entry entries[REQUESTS];
    struct resident residents[REQUESTS];
    rig_populate(rig, ADAPTERS, REQUESTS, REQUESTS);
    turns.wrong = settle(rig, entries, residents);

    for (size_t turn = 0; turn < turns.count; turn++) {
        const struct resident *found[REQUESTS];
        const kv_lora_table *tables[REQUESTS] = {0};
        shuffle(entries, turn);
        double began = now_seconds();
        for (size_t i = 0; i < REQUESTS; i++)
            found[i] = bsearch(&entries[i].request, residents, REQUESTS, sizeof *residents, compare_requests);
        double between = now_seconds();
        exit_on_failure(kv_lora_ensure(rig->batch, entries, REQUESTS, 0, tables, rig->stream));
        turns.ours[turn] = now_seconds() - between;
        turns.theirs[turn] = between - began;

        rig_finish(rig);
        for (size_t i = 0; i < REQUESTS; i++)
            turns.wrong += !found[i] || first_weights(rig, tables[i]) != found[i]->weights;
    }
    double slow = quantile(turns.ours, turns.count, 0.99);
    report_line(
        with_figure(turns_line(turns, name, 0, "a binary search for each request"), "p99_us", slow * 1e6));
    rig_destroy(rig);
}
