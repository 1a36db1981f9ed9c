/* kv-bench replay: the hit rate that a trace gets from caches of several sizes. */
#include "bench/replay.h"

#include "bench/bench.h"
#include "common/layout_flags.h"
#include "common/output.h"
#include "common/table.h"
#include "common/trees.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BASELINE "lru"
#define MEASURED_TOKENS (1 << 20)
#define SWEEP_RATIO 256 /* of the trace's distinct blocks to the smallest cache */
#define MOST_SWEPT 64

/* Under attention DP each group has room for the tokens, and a sequence is in only one. */
static double pool_bytes(const kv_layout *layout, uint64_t tokens)
{
    kv_capacity room = {sizeof room, .tokens = tokens};
    kv_descriptor *descriptor = NULL;
    exit_on_failure(kv_layout_describe(layout, &room, &descriptor));
    json_t *tree = take_tree(descriptor);
    double bytes = number_at(json_object_get(tree, "sizes"), "bytes");
    double groups = number_at(json_object_get(json_object_get(tree, "cache"), "parallel"), "dp_size");
    json_decref(tree);
    return bytes / fmax(groups, 1);
}

/* The difference counts the copies on all ranks, and leaves out what does not grow with the tokens. */
static double bytes_per_token(void)
{
    kv_layout *layout = layout_from_flags();
    double bytes = pool_bytes(layout, 2 * (uint64_t)MEASURED_TOKENS) - pool_bytes(layout, MEASURED_TOKENS);
    kv_layout_free(layout);
    if (bytes <= 0)
        usage_error("this model has only recurrent state, and no blocks to cache");
    return round(bytes / MEASURED_TOKENS);
}

/* Keeps the points in order, and each size once. */
static void add_point(struct replay_sweep *sweep, double blocks)
{
    struct replay_point point = {(uint32_t)blocks, .bytes = round(blocks * sweep->block_bytes)};
    size_t at = 0;
    while (at < sweep->count && sweep->points[at].blocks < point.blocks)
        at++;
    if (at < sweep->count && sweep->points[at].blocks == point.blocks)
        return;
    memmove(&sweep->points[at + 1], &sweep->points[at], (sweep->count++ - at) * sizeof point);
    sweep->points[at] = point;
}

/* In blocks: a power of two in bytes for a model, and otherwise 1, 2, 5, 10 and so on. */
static double round_size(const struct replay_sweep *sweep, int step)
{
    static const double mantissas[] = {1, 2, 5};
    int decade = step / 3;
    return sweep->block_bytes > 0 ? ldexp(1, step) / sweep->block_bytes
                                  : mantissas[step % 3] * pow(10, decade);
}

static void add_round_sizes(struct replay_sweep *sweep)
{
    double blocks = 0;
    for (int step = 0; blocks < sweep->trace->distinct; step++) {
        blocks = round_size(sweep, step);
        if (blocks >= 1 && blocks * SWEEP_RATIO >= sweep->trace->distinct)
            add_point(sweep, blocks);
    }
}

static void add_given_size(struct replay_sweep *sweep)
{
    double blocks = capacity.bytes ? (double)capacity.bytes / sweep->block_bytes
                                   : (double)capacity.tokens / sweep->trace->block_tokens;
    if (blocks < 1)
        usage_error("--%s leaves no room for one block of %" PRIu32 " tokens",
                    capacity.bytes ? "size" : "tokens", sweep->trace->block_tokens);
    if (blocks > UINT32_MAX)
        usage_error("--size has room for more than %" PRIu32 " blocks", UINT32_MAX);
    add_point(sweep, blocks);
}

static void choose_sizes(struct replay_sweep *sweep, kv_numbers blocks)
{
    sweep->points = allocate(blocks.count + MOST_SWEPT, sizeof *sweep->points);
    for (size_t i = 0; i < blocks.count; i++) {
        if (!blocks.values[i])
            usage_error("--blocks has a 0, and a cache needs at least one block");
        add_point(sweep, blocks.values[i]);
    }
    if (capacity.bytes || capacity.tokens)
        add_given_size(sweep);
    if (!sweep->count)
        add_round_sizes(sweep);
}

static double hit_rate(const struct trace *trace, uint64_t hits)
{
    return (double)hits * trace->block_tokens / (double)trace->tokens;
}

static void measure(const struct replay_sweep *sweep, struct replay_point *point)
{
    /* Room beyond this would never be used. */
    const struct trace *trace = sweep->trace;
    uint32_t blocks = point->blocks < trace->distinct ? point->blocks : trace->distinct;

    struct replay_outcome own = replay_in_pool(trace, blocks, sweep->policy);
    bool is_baseline = strcmp(sweep->policy, BASELINE) == 0;
    struct replay_outcome lru = is_baseline ? own : replay_in_pool(trace, blocks, BASELINE);
    point->hit_rate = hit_rate(trace, own.hits);
    point->lru_hit_rate = hit_rate(trace, lru.hits);
    point->optimal_hit_rate = hit_rate(trace, optimal_hits(trace, blocks));
    point->blocks_per_second = (double)own.blocks / own.seconds;
    point->wrong = own.wrong + (is_baseline ? 0 : lru.wrong);
}

/* Not finite if only LRU has no hits. */
static double ratio_to_lru(const struct replay_point *point)
{
    return point->hit_rate == point->lru_hit_rate ? 1 : point->hit_rate / point->lru_hit_rate;
}

static void print_line(const struct replay_sweep *sweep, const struct replay_point *point)
{
    json_t *line = json_pack(
        "{ss ss sI sI so* sf sf sf so? sI ss sI}", "case", "replay", "policy", sweep->policy, "blocks",
        (json_int_t)point->blocks, "tokens", (json_int_t)point->blocks * sweep->trace->block_tokens, "bytes",
        sweep->block_bytes > 0 ? json_integer((json_int_t)point->bytes) : NULL, "hit_rate", point->hit_rate,
        "lru_hit_rate", point->lru_hit_rate, "optimal_hit_rate", point->optimal_hit_rate, "ratio",
        json_real(ratio_to_lru(point)), "wrong", (json_int_t)point->wrong, "baseline", BASELINE,
        "blocks_per_second", (json_int_t)point->blocks_per_second);
    report_line(line);
}

static void print_heading(const struct replay_sweep *sweep)
{
    const struct trace *trace = sweep->trace;
    print_row("trace", "%s: %s requests, %s tokens", trace->name, count_cell((double)trace->requests).text,
              count_cell((double)trace->tokens).text);
    print_row("blocks", "%s distinct, of %" PRIu32 " tokens; to keep them all gives %.1f%%",
              count_cell(trace->distinct).text, trace->block_tokens, 100 * sweep->unlimited_hit_rate);
    if (sweep->block_bytes > 0)
        print_row("model", "%s%s%s a block", sweep->model ? sweep->model : "", sweep->model ? ": " : "",
                  size_cell(sweep->block_bytes).text);
    printf("\n%11s %13s %9s %7s %8s %6s %10s\n", "blocks", sweep->block_bytes > 0 ? "memory" : "tokens",
           sweep->policy, "LRU", "optimum", "ratio", "blocks/s");
}

static void print_table_row(const struct replay_sweep *sweep, const struct replay_point *point)
{
    struct cell size = sweep->block_bytes > 0
                           ? size_cell(point->bytes)
                           : count_cell((double)point->blocks * sweep->trace->block_tokens);
    printf("%11s %13s %8.1f%% %6.1f%% %7.1f%% ", count_cell(point->blocks).text, size.text,
           100 * point->hit_rate, 100 * point->lru_hit_rate, 100 * point->optimal_hit_rate);
    printf(isfinite(ratio_to_lru(point)) ? "%6.2f" : "     -", ratio_to_lru(point));
    printf(" %10s\n", count_cell(point->blocks_per_second).text);
    fflush(stdout);
}

static void run_sweep(struct replay_sweep *sweep, bool prints)
{
    for (size_t i = 0; i < sweep->count; i++) {
        struct replay_point *point = &sweep->points[i];
        measure(sweep, point);
        if (prints && !prints_tables()) {
            print_line(sweep, point);
            continue;
        }
        if (prints && i == 0)
            print_heading(sweep);
        if (prints)
            print_table_row(sweep, point);
        if (point->wrong) {
            complain("%" PRIu64 " cached blocks held another's values", point->wrong);
            note_failure();
        }
    }
}

int bench_replay(const struct replay_settings *settings, const char *path)
{
    struct replay_sweep sweep = {.policy = settings->policy ? settings->policy : "adaptive",
                                 .model = layout_options.model};
    if (layout_flags_given())
        sweep.block_bytes = bytes_per_token() * settings->block_tokens;
    else if (capacity.bytes)
        usage_error("--size needs a model, such as --model llama-3.1-8b");

    struct trace trace;
    if (!trace_read(path, settings->block_tokens, &trace))
        return EXIT_USAGE;
    sweep.trace = &trace;
    sweep.unlimited_hit_rate = hit_rate(&trace, trace.count - trace.distinct);
    choose_sizes(&sweep, settings->blocks);
    run_sweep(&sweep, !settings->plot || strcmp(settings->plot, "-") != 0);

    int code = settings->plot ? plot_sweep(&sweep, settings->plot) : EXIT_SUCCESS;
    free(sweep.points);
    trace_free(&trace);
    return worse_exit_code(worse_exit_code(code, finish_output()), bench_exit_code());
}
