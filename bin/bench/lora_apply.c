/* The cases that apply adapters from the pages. */
#include "bench/baseline.h"
#include "bench/gpu.h"
#include "bench/lora.h"
#include "bench/lora_pass.h"
#include "bench/plain_read.h"
#include "common/layout_flags.h"
#include "common/table.h"

#include <stdlib.h>

#define DECODE_LAYERS 8 /* of the default model, these are 671 MB of weights */
#define DECODE_ADAPTERS 32
#define DECODE_ROWS 64
#define PREFILL_ADAPTERS 4
#define PREFILL_ROWS 2048
#define COPIES_IN_A_BURST 8

struct workload {
    uint32_t layers;
    uint32_t adapters;
    uint32_t requests;
    uint32_t rows; /* of each */
    size_t turns_in_a_round;
    bool counts_activations; /* where they outweigh the weights */
};

/* On a GPU, a copy of half the bytes reads and writes as many in all. */
struct plain {
    size_t bytes;
    char *memory;
    struct plain_read read;
};

static struct plain plain_create(const struct rig *rig, size_t bytes)
{
    struct plain plain = {bytes, .memory = rig->gpu < 0 ? area_create(bytes) : gpu_allocate(bytes)};
    if (rig->gpu < 0)
        plain.read = plain_read_tune(plain.memory, bytes);
    return plain;
}

static double time_plain(const struct rig *rig, const struct plain *plain)
{
    size_t half = plain->bytes / 2 / 256 * 256;
    return rig->gpu < 0 ? time_plain_read(&plain->read)
                        : gpu_time_copy(plain->memory + half, plain->memory, half, COPIES_IN_A_BURST);
}

static void plain_free(const struct rig *rig, const struct plain *plain)
{
    if (rig->gpu < 0)
        area_free(plain->memory, plain->bytes);
    else
        gpu_free(plain->memory);
}

static struct pass *start_pass(struct rig *rig, struct workload work)
{
    rig_populate(rig, work.adapters, work.requests, (uint64_t)work.requests * work.rows);
    struct pass *pass = pass_create(rig, work.requests, work.rows);
    kv_lora_entry *entries = allocate(work.requests, sizeof *entries);
    for (uint32_t request = 0; request < work.requests; request++) {
        entries[request] = (kv_lora_entry){request, work.rows};
        pass_expect(pass, request, request % work.adapters);
    }
    exit_on_failure(kv_lora_ensure(rig->batch, entries, work.requests, 0, NULL, rig->stream));
    free(entries);
    return pass;
}

static size_t bytes_of(const struct rig *rig, struct workload work)
{
    size_t values = 0;
    for (size_t i = 0; work.counts_activations && i < rig->linear_count; i++)
        values += rig->linears[i].in + 2 * rig->linears[i].out;
    return work.adapters * adapter_bytes(rig, 0) + values * work.requests * work.rows * sizeof(uint16_t);
}

/* The baseline runs just before the pass, which thus finds the caches cold and a GPU's clocks up. */
static void take_turn(struct pass *pass, const struct plain *plain, void *graph, struct turns *turns,
                      size_t turn)
{
    const struct rig *rig = pass->rig;
    pass_reset(pass);
    turns->theirs[turn] = time_plain(rig, plain);
    double began = now_seconds();
    if (graph)
        gpu_graph_launch(graph, rig->stream);
    else
        pass_apply(pass);
    rig_finish(rig);
    turns->ours[turn] = now_seconds() - began;
    turns->wrong += pass_check(pass);
}

static void take_turns(struct pass *pass, const struct plain *plain, void *graph, struct turns *turns)
{
    if (!is_stand_in())
        take_turn(pass, plain, graph, turns, 0);
    for (size_t turn = 0; turn < turns->count; turn++)
        take_turn(pass, plain, graph, turns, turn);
}

static void take_turns_in_a_graph(struct pass *pass, const struct plain *plain, struct turns *turns)
{
    gpu_graph_begin(pass->rig->stream);
    pass_apply(pass);
    void *graph = gpu_graph_end(pass->rig->stream);
    take_turns(pass, plain, graph, turns);
    gpu_graph_free(graph);
}

static void run(const struct bench_settings *settings, const char *name, struct workload work)
{
    struct rig *rig = rig_create(settings, work.layers, LORA_RANK);
    struct pass *pass = start_pass(rig, work);
    struct plain plain = plain_create(rig, bytes_of(rig, work));
    struct turns turns = turns_create(settings, work.turns_in_a_round);
    take_turns(pass, &plain, NULL, &turns);
    double without_graph = quantile(turns.ours, turns.count, 0.5);
    if (rig->gpu >= 0)
        take_turns_in_a_graph(pass, &plain, &turns);

    json_t *line = turns_line(turns, name, (double)plain.bytes,
                              rig->gpu < 0 ? "a plain read" : "cuMemcpyDtoD, its reads and writes");
    double microseconds = number_at(line, "microseconds");
    double products = (double)adapter_bytes(rig, 0) / sizeof(uint16_t) * work.requests * work.rows;
    with_figure(line, "call_us", microseconds / (double)rig->linear_count);
    with_figure(line, "gflop_per_s", 2 * products / microseconds / 1e3);
    report_line(rig->gpu < 0 ? line : with_figure(line, "without_graph_us", without_graph * 1e6));
    plain_free(rig, &plain);
    pass_destroy(pass);
    rig_destroy(rig);
}

void bench_lora_apply(const struct bench_settings *settings, const char *name)
{
    run(settings, name, (struct workload){DECODE_LAYERS, DECODE_ADAPTERS, DECODE_ROWS, 1, 7, false});
}

void bench_lora_apply_prefill(const struct bench_settings *settings, const char *name)
{
    uint64_t rows = capacity.tokens ? capacity.tokens : PREFILL_ROWS;
    uint32_t each = (uint32_t)((rows + PREFILL_ADAPTERS - 1) / PREFILL_ADAPTERS);
    run(settings, name, (struct workload){1, PREFILL_ADAPTERS, PREFILL_ADAPTERS, each, 3, true});
}
