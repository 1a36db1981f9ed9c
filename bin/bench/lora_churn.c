/* The case that serves far more adapters than either tier holds. */
#include "bench/content.h"
#include "bench/lora.h"
#include "bench/lora_pass.h"

#include <stdlib.h>

#define BATCH 8
#define ROWS_EACH 2
#define STEPS_PER_ADAPTER 3
#define ADAPTERS_PER_HOST_PAGE 4

struct churn {
    struct rig *rig;
    struct pass *pass;
    uint32_t adapters;
    double *popularity; /* summed up to each adapter */
    uint64_t seed;

    uint64_t requests;
    uint64_t wrong;
};

typedef uint32_t chooser(const struct churn *churn);

/* Every adapter is asked for once, and from then on as Zipf's law has it. */
static uint32_t by_popularity(const struct churn *churn)
{
    if (churn->requests < churn->adapters)
        return (uint32_t)(churn->adapters - 1 - churn->requests);
    double drawn = (double)(scramble(scramble(churn->seed) + churn->requests) >> 11) * 0x1p-53 *
                   churn->popularity[churn->adapters - 1];
    uint32_t low = 0;
    for (uint32_t high = churn->adapters - 1; low < high;) {
        uint32_t middle = low + (high - low) / 2;
        if (churn->popularity[middle] < drawn)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static uint32_t among_few(const struct churn *churn)
{
    return (uint32_t)(churn->requests % BATCH * (churn->adapters < BATCH ? churn->adapters : BATCH) / BATCH);
}

/* As a server would, it brings the weights only when the cache lacks them. */
static void admit(const struct churn *churn, uint32_t adapter)
{
    struct task_id task = task_of(adapter);
    kv_lora_source source = {sizeof source, .flags = churn->requests % 2 ? KV_LORA_PREFETCH : 0};
    kv_status status = kv_lora_add_request(churn->rig->cache, churn->requests, task.text, &source);
    if (status == KV_NOT_CACHED) {
        source.adapter = adapter_create(churn->rig, adapter);
        status = kv_lora_add_request(churn->rig->cache, churn->requests, task.text, &source);
        kv_adapter_free(source.adapter);
    }
    exit_on_failure(status);
}

static double time_step(struct churn *churn, chooser *choose)
{
    const struct rig *rig = churn->rig;
    kv_lora_entry entries[BATCH];
    uint32_t adapters[BATCH];
    pass_reset(churn->pass);

    double began = now_seconds();
    for (size_t i = 0; i < BATCH; i++) {
        adapters[i] = choose(churn);
        admit(churn, adapters[i]);
        entries[i] = (kv_lora_entry){churn->requests++, ROWS_EACH};
    }
    exit_on_failure(kv_lora_ensure(rig->batch, entries, BATCH, 0, NULL, rig->stream));
    pass_apply(churn->pass);
    for (size_t i = 0; i < BATCH; i++)
        exit_on_failure(kv_lora_mark(rig->cache, entries[i].request, task_of(adapters[i]).text,
                                     KV_REQUEST_DONE, rig->stream));
    rig_finish(rig);
    double seconds = now_seconds() - began;

    for (uint32_t i = 0; i < BATCH; i++)
        pass_expect(churn->pass, i, adapters[i]);
    churn->wrong += pass_check(churn->pass);
    return seconds;
}

/* Returns the seconds for one request. */
static double time_steps(struct churn *churn, chooser *choose, uint64_t steps)
{
    double seconds = 0;
    for (uint64_t step = 0; step < steps; step++)
        seconds += time_step(churn, choose);
    return seconds / (double)(steps * BATCH);
}

struct tally {
    kv_lora_info tiers;
    double heap;
    double memory;
    double descriptors;
};

static struct tally take_tally(const struct churn *churn)
{
    struct tally tally = {.tiers.size = sizeof tally.tiers};
    exit_on_failure(kv_lora_get_info(churn->rig->cache, &tally.tiers));
    tally.memory = (double)private_bytes();
    tally.descriptors = (double)open_files();
    tally.heap = (double)heap_bytes();
    return tally;
}

static json_int_t busy_pages(kv_tier_info tier)
{
    return (json_int_t)(tier.pages - tier.free_pages - tier.idle_pages);
}

static json_t *with_tallies(json_t *line, struct tally half, struct tally end, double requests)
{
    kv_tier_info host = end.tiers.host;
    kv_tier_info device = end.tiers.device;
    json_object_set_new(line, "evictions",
                        json_integer((json_int_t)host.evictions + (json_int_t)device.evictions));
    json_object_set_new(line, "leaked", json_integer(busy_pages(host) + busy_pages(device)));
    with_figure(line, "host_hit_rate", 1 - (double)(host.loads - half.tiers.host.loads) / requests);
    with_figure(line, "device_hit_rate", 1 - (double)(device.loads - half.tiers.device.loads) / requests);
    with_figure(line, "growth_mib", (end.memory - half.memory) / (1 << 20));
    with_figure(line, "heap_growth_mib", (end.heap - half.heap) / (1 << 20));
    return with_figure(line, "descriptor_growth", end.descriptors - half.descriptors);
}

/* Growth is from halfway, by when both tiers have long been full. */
static void run_and_report(struct churn *churn, const char *name)
{
    uint64_t half = ((uint64_t)churn->adapters * STEPS_PER_ADAPTER + 1) / 2;
    time_steps(churn, by_popularity, half);
    struct tally halfway = take_tally(churn);
    double seconds = time_steps(churn, by_popularity, half);
    struct tally end = take_tally(churn);
    uint64_t requests = churn->requests;

    time_step(churn, among_few);
    double resident = time_steps(churn, among_few, 1 + half / 8);
    json_t *line =
        json_pack("{sisssfsIsssIsIsf}", "kv", 1, "case", name, "ratio", resident / seconds, "wrong",
                  (json_int_t)churn->wrong, "baseline", "adapters that are all on the device", "adapters",
                  (json_int_t)churn->adapters, "requests", (json_int_t)requests, "per_second", 1 / seconds);
    report_line(with_tallies(line, halfway, end, (double)(half * BATCH)));
}

void bench_lora_churn(const struct bench_settings *settings, const char *name)
{
    struct churn churn = {rig_create_small(settings), .adapters = settings->adapters, .seed = settings->seed};
    churn.popularity = allocate(churn.adapters, sizeof *churn.popularity);
    for (uint32_t adapter = 0; adapter < churn.adapters; adapter++)
        churn.popularity[adapter] = (adapter ? churn.popularity[adapter - 1] : 0) + 1.0 / (adapter + 1);

    /* The device has just room for a batch of the largest adapters. */
    uint64_t device_pages = BATCH * adapter_pages(churn.rig, ADAPTER_RANKS - 1);
    rig_open_cache(churn.rig, device_pages + churn.adapters / ADAPTERS_PER_HOST_PAGE, device_pages,
                   (uint64_t)BATCH * ROWS_EACH);
    churn.pass = pass_create(churn.rig, BATCH, ROWS_EACH);
    run_and_report(&churn, name);
    pass_destroy(churn.pass);
    rig_destroy(churn.rig);
    free(churn.popularity);
}
