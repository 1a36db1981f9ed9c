/* The parts of a descriptor that tell of layouts: geometry, sizes, plans and differences. */
#include "common/cli.h"
#include "common/table.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MATRIX_COLUMN 11

static bool same_part(const json_t *a, const json_t *b, const char *key)
{
    const json_t *in_a = json_object_get(a, key);
    const json_t *in_b = json_object_get(b, key);
    return in_a == in_b || json_equal(in_a, in_b);
}

static bool same_geometry(const json_t *a, const json_t *b)
{
    static const char *const sizes[] = {"kv_heads", "head_dim", "value_dim", "window", "indexer_dim"};
    bool same = strcmp(text_at(a, "kind"), text_at(b, "kind")) == 0;
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        same = same && number_at(a, sizes[i]) == number_at(b, sizes[i]);
    return same && same_part(a, b, "cross") && same_part(a, b, "states");
}

static void print_value_dim(const json_t *sizes)
{
    if (json_object_get(sizes, "value_dim"))
        printf(number_at(sizes, "value_dim") > 0 ? ", values of %.0f" : ", keys only",
               number_at(sizes, "value_dim"));
}

static void print_cross(const json_t *cross)
{
    if (!cross)
        return;
    print_label("");
    printf("  cross-attention, %.0f KV heads of %.0f", number_at(cross, "kv_heads"),
           number_at(cross, "head_dim"));
    print_value_dim(cross);
    putchar('\n');
}

static void print_states(const json_t *states)
{
    size_t i;
    const json_t *state;
    json_array_foreach (states, i, state) {
        print_label("");
        printf("  state ");
        print_text(text_at(state, "name"));
        printf(", %.0f x %.0f x %.0f ", number_at(state, "heads"), number_at(state, "rows"),
               number_at(state, "dim"));
        print_text(text_at(state, "dtype"));
        putchar('\n');
    }
}

static void print_layer_kind(const json_t *run, double count, bool first)
{
    print_label(first ? "layers" : "");
    printf("%.0f x ", count);
    print_text(text_at(run, "kind"));
    if (strcmp(text_at(run, "kind"), "mla") == 0)
        printf(", a latent of %.0f", number_at(run, "head_dim"));
    else if (number_at(run, "kv_heads") > 0)
        printf(", %.0f KV heads of %.0f", number_at(run, "kv_heads"), number_at(run, "head_dim"));
    print_value_dim(run);
    if (number_at(run, "window") > 0)
        printf(", window %s", count_cell(number_at(run, "window")).text);
    if (number_at(run, "indexer_dim") > 0)
        printf(", indexer of %.0f", number_at(run, "indexer_dim"));
    if (strcmp(text_at(run, "kind"), "recurrent") == 0 && !json_object_get(run, "states"))
        printf(", with a state of unknown shape");
    putchar('\n');
    print_cross(json_object_get(run, "cross"));
    print_states(json_object_get(run, "states"));
}

/* Alternating layers make dozens of runs; people want each kind once. */
static void print_layers(const json_t *runs)
{
    size_t i;
    const json_t *run;
    json_array_foreach (runs, i, run) {
        double count = 0;
        bool shown = false;
        for (size_t j = 0; j < json_array_size(runs) && !shown; j++)
            if (same_geometry(run, json_array_get(runs, j))) {
                shown = j < i;
                count += number_at(json_array_get(runs, j), "count");
            }
        if (!shown)
            print_layer_kind(run, count, i == 0);
    }
}

static void print_split(const json_t *parallel)
{
    print_label("split");
    printf("TP %.0f x PP %.0f x CP %.0f", number_at(parallel, "tp"), number_at(parallel, "pp"),
           number_at(parallel, "cp"));
    const json_t *stages = json_object_get(parallel, "layers_per_pp");
    for (size_t i = 0; json_array_size(stages) > 1 && i < json_array_size(stages); i++)
        printf(i ? "+%.0f" : ", layers %.0f", json_number_value(json_array_get(stages, i)));
    if (json_is_true(json_object_get(parallel, "attention_dp")))
        printf(", attention DP group %.0f of %.0f", number_at(parallel, "dp_rank"),
               number_at(parallel, "dp_size"));
    putchar('\n');
}

static void print_extra_bytes(const json_t *cache, const char *key, const char *what)
{
    if (number_at(cache, key) > 0)
        printf(", and %s of %s", size_cell(number_at(cache, key)).text, what);
}

void print_cache(const json_t *cache)
{
    if (*text_at(cache, "model_id"))
        print_row("model", "%s", text_at(cache, "model_id"));
    print_layers(json_object_get(cache, "layers"));
    if (json_object_get(cache, "parallel"))
        print_split(json_object_get(cache, "parallel"));
    print_row("memory", *text_at(cache, "order") ? "%s, blocks of %.0f tokens, order %s" : "%s",
              text_at(cache, "dtype"), number_at(cache, "tokens_per_block"), text_at(cache, "order"));

    if (!json_object_get(cache, "bytes_per_token"))
        return;
    print_label("per token");
    printf("%s", size_cell(number_at(cache, "bytes_per_token")).text);
    print_extra_bytes(cache, "scale_bytes_per_token", "scales");
    print_extra_bytes(cache, "indexer_bytes_per_token", "indexer keys");
    putchar('\n');
    if (number_at(cache, "cross_bytes_per_token") > 0)
        print_row("cross", "%s for each encoder token",
                  size_cell(number_at(cache, "cross_bytes_per_token")).text);
    if (number_at(cache, "state_bytes") > 0)
        print_row("state", "%s for each sequence", size_cell(number_at(cache, "state_bytes")).text);
}

static void print_staging_sizes(const json_t *staging)
{
    for (size_t first = 0, end = 0; first < json_array_size(staging); first = end) {
        const json_t *bytes = json_array_get(staging, first);
        while (end < json_array_size(staging) && json_equal(json_array_get(staging, end), bytes))
            end++;
        print_row(first ? "" : "staging", "%s: %s%s", ranks_cell(first, end).text,
                  size_cell(json_number_value(bytes)).text, end - first > 1 ? " each" : "");
    }
}

void print_other_room(const json_t *part)
{
    if (number_at(part, "encoder_tokens") > 0)
        print_row("", "room for %s encoder tokens", count_cell(number_at(part, "encoder_tokens")).text);
    if (number_at(part, "states") > 0)
        print_row("", "room for %s recurrent states", count_cell(number_at(part, "states")).text);
    if (number_at(part, "history") > 0)
        print_row("", "a history of %s for pops and forks", count_cell(number_at(part, "history")).text);
}

void print_sizes(const json_t *sizes)
{
    const json_t *per_token = json_object_get(sizes, "rank_bytes_per_token");
    const json_t *totals = json_object_get(sizes, "rank_bytes");
    if (totals) {
        print_row("capacity", "%s tokens in %s", count_cell(number_at(sizes, "tokens")).text,
                  size_cell(number_at(sizes, "bytes")).text);
        print_other_room(sizes);
        if (number_at(sizes, "sequence_bytes") != number_at(sizes, "bytes"))
            print_row("", "one sequence of that length takes %s",
                      size_cell(number_at(sizes, "sequence_bytes")).text);
    }

    for (size_t first = 0, end = 0; first < json_array_size(per_token); first = end) {
        double bytes = json_number_value(json_array_get(per_token, first));
        while (end < json_array_size(per_token) && json_number_value(json_array_get(per_token, end)) == bytes)
            end++;
        print_row(ranks_cell(first, end).text,
                  totals ? "%s for each token held, %s in all" : "%s for each token held",
                  size_cell(bytes).text, size_cell(json_number_value(json_array_get(totals, first))).text);
    }
    print_staging_sizes(json_object_get(sizes, "rank_staging_bytes"));
}

/* Routes come sorted by sender and then by receiver, so one pass fills the matrix. */
static size_t print_matrix_row(const json_t *routes, size_t next, size_t sender, size_t receivers)
{
    char label[32];
    snprintf(label, sizeof label, "from %zu", sender);
    print_label(label);
    for (size_t receiver = 0; receiver < receivers; receiver++) {
        const json_t *route = json_array_get(routes, next);
        bool listed =
            route && number_at(route, "from") == (double)sender && number_at(route, "to") == (double)receiver;
        double bytes = number_at(route, "bytes");
        printf("%*s", MATRIX_COLUMN, !listed ? "." : bytes > 0 ? size_cell(bytes).text : "(replica)");
        next += listed;
    }
    putchar('\n');
    return next;
}

static size_t rank_count(const json_t *plan, const char *key)
{
    double count = number_at(plan, key);
    return count > 0 && count <= 4096 ? (size_t)count : 0;
}

void print_plan(const json_t *plan)
{
    print_row("plan", "%s tokens: %s%s", count_cell(number_at(plan, "tokens")).text,
              size_cell(number_at(plan, "bytes")).text,
              json_is_true(json_object_get(plan, "lossy")) ? "; the dtype narrows, which needs --lossy" : "");
    size_t receivers = rank_count(plan, "destination_ranks");
    print_label("");
    for (size_t receiver = 0; receiver < receivers; receiver++) {
        char heading[32];
        snprintf(heading, sizeof heading, "to %zu", receiver);
        printf("%*s", MATRIX_COLUMN, heading);
    }
    putchar('\n');
    for (size_t sender = 0, next = 0; sender < rank_count(plan, "source_ranks"); sender++)
        next = print_matrix_row(json_object_get(plan, "routes"), next, sender, receivers);
}

static void print_value(const char *before, const json_t *value)
{
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_COMPACT);
    fputs(before, stdout);
    print_text(text ? text : "null");
    free(text);
}

void print_differences(const json_t *differences)
{
    size_t i;
    const json_t *entry;
    if (json_array_size(differences) == 0)
        print_row("differences", "none");
    json_array_foreach (differences, i, entry) {
        print_label(json_is_true(json_object_get(entry, "prevents_transfer")) ? "cannot meet" : "differs");
        print_text(text_at(entry, "field"));
        print_value(": ", json_object_get(entry, "first"));
        print_value(" and ", json_object_get(entry, "second"));
        const json_t *layers = json_object_get(entry, "layers");
        if (layers)
            printf(", in %zu layer(s) from layer %.0f", json_array_size(layers),
                   json_number_value(json_array_get(layers, 0)));
        putchar('\n');
    }
}
