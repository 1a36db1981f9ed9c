/* The parts of a descriptor that tell of adapters and their cache. */
#include "common/table.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define HASH_DIGITS_SHOWN 12

struct line {
    char text[1024];
};

static __attribute__((format(printf, 2, 3))) void append(struct line *line, const char *format, ...)
{
    size_t length = strlen(line->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line->text + length, sizeof line->text - length, format, arguments);
    va_end(arguments);
}

static const char *text_in(const json_t *list, size_t index)
{
    const char *text = json_string_value(json_array_get(list, index));
    return text ? text : "";
}

static double number_in(const json_t *list, size_t index)
{
    return json_number_value(json_array_get(list, index));
}

/* Such as "0-3,7". */
static struct line ranges_of(const json_t *numbers)
{
    struct line line = {""};
    for (size_t first = 0, end = 1; first < json_array_size(numbers); first = end++) {
        while (end < json_array_size(numbers) && number_in(numbers, end) == number_in(numbers, end - 1) + 1)
            end++;
        append(&line, "%s%.0f", first ? "," : "", number_in(numbers, first));
        if (end - first > 1)
            append(&line, "-%.0f", number_in(numbers, end - 1));
    }
    return line;
}

/* The first few. */
static struct line names_of(const json_t *names, size_t most)
{
    struct line line = {""};
    for (size_t i = 0; i < json_array_size(names) && i < most; i++)
        append(&line, "%s%.200s", i ? ", " : "", text_in(names, i));
    if (json_array_size(names) > most)
        append(&line, " and %zu more", json_array_size(names) - most);
    return line;
}

static const char *digits_of(const char *hash)
{
    return strchr(hash, ':') ? strchr(hash, ':') + 1 : hash;
}

static void print_lora_model(const json_t *model)
{
    json_t *names = json_object();
    const json_t *runs = json_object_get(model, "modules");
    for (size_t i = 0; i < json_array_size(runs); i++)
        json_object_update(names, json_object_get(json_array_get(runs, i), "shapes"));
    struct line line = {""};
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at))
        append(&line, "%s%s", *line.text ? " " : "", json_object_iter_key(at));
    json_decref(names);
    print_row("adapters", "%s, of ranks up to %.0f, in pages that suit rank %.0f", text_at(model, "dtype"),
              number_at(model, "max_rank"), number_at(model, "optimal_rank"));
    print_row("modules", "%s", line.text);
}

static void print_tier(const char *label, const json_t *tier)
{
    double pages = number_at(tier, "pages");
    double used = pages - number_at(tier, "free_pages");
    print_row(label, "[%s] %s of %s pages used, %s of them idle; %s", bar_cell(used, pages).text,
              count_cell(used).text, count_cell(pages).text, count_cell(number_at(tier, "idle_pages")).text,
              size_cell(number_at(tier, "bytes")).text);
    print_row("", "%s task(s); so far %s hit(s), %s load(s), %s eviction(s)",
              count_cell(number_at(tier, "tasks")).text, count_cell(number_at(tier, "hits")).text,
              count_cell(number_at(tier, "loads")).text, count_cell(number_at(tier, "evictions")).text);
}

static void print_listed_task(const json_t *task, bool first)
{
    struct line state = {""};
    append(&state, "%s%s%s", is_true(task, "loading") ? "  loading" : "",
           is_true(task, "on_device") ? "  on device" : "", is_true(task, "pinned") ? "  pinned" : "");
    if (number_at(task, "active_requests") + number_at(task, "paused_requests") > 0)
        append(&state, "  %.0f active, %.0f paused", number_at(task, "active_requests"),
               number_at(task, "paused_requests"));
    print_row(first ? "tasks" : "", "%-24s rank %-4.0f %6s pages %10s  %.*s%s", text_at(task, "id"),
              number_at(task, "rank"), count_cell(number_at(task, "pages")).text,
              size_cell(number_at(task, "bytes")).text, HASH_DIGITS_SHOWN, digits_of(text_at(task, "hash")),
              state.text);
    if (json_object_get(task, "missing_ranks"))
        print_row("", "  not on rank(s) %s; load it again",
                  ranges_of(json_object_get(task, "missing_ranks")).text);
    if (json_object_get(task, "differing_ranks"))
        print_row("", "  other weights on rank(s) %s; load it again with --replace",
                  ranges_of(json_object_get(task, "differing_ranks")).text);
}

void print_lora(const json_t *lora)
{
    const json_t *device = json_object_get(lora, "device");
    if (json_object_get(lora, "model"))
        print_lora_model(json_object_get(lora, "model"));
    if (json_object_get(lora, "host"))
        print_tier(device ? "host tier" : "one tier", json_object_get(lora, "host"));
    if (device)
        print_tier("device tier", device);
    size_t i;
    const json_t *task;
    json_array_foreach (json_object_get(lora, "tasks"), i, task)
        print_listed_task(task, i == 0);
}

void print_task(const json_t *task)
{
    const json_t *evicted = json_object_get(task, "evicted");
    bool tells_of_pin = is_true(task, "pinned") && strcmp(text_at(task, "outcome"), "pinned") != 0;
    print_row("task", "%s: %s%s, %s pages%s%s", text_at(task, "id"), text_at(task, "outcome"),
              tells_of_pin ? ", pinned" : "", count_cell(number_at(task, "pages")).text,
              json_array_size(evicted) ? "; evicted " : "", names_of(evicted, 4).text);
}

static void print_pages(const json_t *pages)
{
    for (size_t first = 0, end = 1; first < json_array_size(pages); first = end++) {
        while (end < json_array_size(pages) && number_in(pages, end) == number_in(pages, first))
            end++;
        print_row(first ? "" : "pages", "%s on %s%s", count_cell(number_in(pages, first)).text,
                  end - first > 1 ? "each of " : "", ranks_cell(first, end).text);
    }
}

void print_adapter(const json_t *adapter)
{
    const char *path = text_at(adapter, "path");
    print_row("adapter", "%s%s%s, %s values in %s%s", path, *path ? ": " : "", text_at(adapter, "format"),
              count_cell(number_at(adapter, "values")).text, text_at(adapter, "dtype"),
              is_true(adapter, "dora") ? ", DoRA" : "");
    print_if_present("hash", adapter, "hash");
    size_t i;
    const json_t *module;
    json_array_foreach (json_object_get(adapter, "modules"), i, module)
        print_row(i ? "" : "modules", "%-24s rank %-4.0f layers %s", text_at(module, "module"),
                  number_at(module, "rank"), ranges_of(json_object_get(module, "layers")).text);
    print_pages(json_object_get(adapter, "pages"));
    print_row("needs", "--lora-size %.0f (%s)", number_at(adapter, "lora_size"),
              size_cell(number_at(adapter, "lora_size")).text);
    if (json_array_size(json_object_get(adapter, "skipped")))
        print_row("skipped", "%s", names_of(json_object_get(adapter, "skipped"), 4).text);
    for (i = 0; i < json_array_size(json_object_get(adapter, "warnings")); i++)
        print_row(i ? "" : "warnings", "%s", text_in(json_object_get(adapter, "warnings"), i));
}
