/* Table cells, and the parts of a descriptor that tell of sequences and transfers. */
#include "common/table.h"

#include "base/printable.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LABEL_WIDTH 12
#define BAR_WIDTH 24

double number_at(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

const char *text_at(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

bool is_true(const json_t *object, const char *key)
{
    return json_is_true(json_object_get(object, key));
}

struct cell size_cell(double bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    size_t unit = 0;
    for (; bytes >= 1024 && unit + 1 < sizeof units / sizeof *units; unit++)
        bytes /= 1024;
    struct cell cell;
    snprintf(cell.text, sizeof cell.text, "%.4g %s", bytes, units[unit]);
    return cell;
}

struct cell count_cell(double count)
{
    char digits[21];
    snprintf(digits, sizeof digits, "%.0f", count);
    struct cell cell = {""};
    size_t length = strlen(digits);
    for (size_t i = 0, at = 0; i < length; i++) {
        if (i && (length - i) % 3 == 0)
            cell.text[at++] = ',';
        cell.text[at++] = digits[i];
    }
    return cell;
}

struct cell ranks_cell(size_t first, size_t end)
{
    struct cell cell;
    snprintf(cell.text, sizeof cell.text, end - first > 1 ? "ranks %zu-%zu" : "rank %zu", first, end - 1);
    return cell;
}

struct cell bar_cell(double used, double total)
{
    struct cell bar = {""};
    for (int i = 0; i < BAR_WIDTH; i++)
        bar.text[i] = used * BAR_WIDTH > i * total ? '#' : '.';
    return bar;
}

void print_text(const char *text)
{
    for (;; text++) {
        size_t span = kv_printable_span(text);
        fwrite(text, 1, span, stdout);
        text += span;
        if (!*text)
            return;
        putchar('?');
    }
}

void print_label(const char *label)
{
    const char *no_color = getenv("NO_COLOR");
    bool bold = isatty(STDOUT_FILENO) && !(no_color && *no_color);
    printf(bold ? "\033[1m%-*s\033[0m" : "%-*s", LABEL_WIDTH, label);
}

void print_row(const char *label, const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    print_label(label);
    print_text(text);
    putchar('\n');
}

void print_if_present(const char *label, const json_t *object, const char *key)
{
    if (*text_at(object, key))
        print_row(label, "%s", text_at(object, key));
}

static void print_comm(const json_t *comm)
{
    const json_t *peers = json_object_get(comm, "peers");
    const json_t *leader = json_array_get(peers, 0);
    if (*text_at(leader, "host"))
        print_row("address", strchr(text_at(leader, "host"), ':') ? "[%s]:%.0f" : "%s:%.0f",
                  text_at(leader, "host"), number_at(leader, "port"));
    else if (strcmp(text_at(comm, "kind"), "socket") != 0)
        print_row("address", "%zu %s peers", json_array_size(peers), text_at(comm, "kind"));
}

static void print_seq(const json_t *seq)
{
    const char *id = text_at(seq, "id");
    print_row("sequence", "%s%s%s tokens%s", id, *id ? ": " : "", count_cell(number_at(seq, "tokens")).text,
              is_true(seq, "paused") ? ", paused" : "");
    if (number_at(seq, "token_ids") > 0)
        print_row("token ids", "%s; extra keys: %s", count_cell(number_at(seq, "token_ids")).text,
                  count_cell(number_at(seq, "extra_keys")).text);
    if (number_at(seq, "window") > 0 || number_at(seq, "evicted_tokens") > 0)
        print_row("window", "%s tokens, of which %s are sinks; %s evicted",
                  count_cell(number_at(seq, "window")).text, count_cell(number_at(seq, "sinks")).text,
                  count_cell(number_at(seq, "evicted_tokens")).text);
    if (number_at(seq, "encoder_tokens") > 0)
        print_row("encoder", "%s tokens", count_cell(number_at(seq, "encoder_tokens")).text);
    print_if_present("weights", seq, "model_id");
    print_if_present("adapter", seq, "adapter");
    print_if_present("salt", seq, "salt");
    print_if_present("digest", seq, "digest");
}

static void print_first_token(const json_t *part)
{
    const json_t *token = json_object_get(part, "first_token");
    if (json_is_number(token))
        print_row("first token", "%.0f", json_number_value(token));
}

static void print_ticket(const json_t *ticket)
{
    print_row("ticket", "good for %g s%s%s; pipe it to kv-recv, or print it with --json",
              number_at(ticket, "lease_seconds"), is_true(ticket, "move") ? ", a move" : "",
              is_true(ticket, "streaming") ? ", streaming" : "");
    print_first_token(ticket);
}

static void print_transfer(const json_t *transfer)
{
    double bytes = number_at(transfer, "bytes");
    double seconds = number_at(transfer, "seconds");
    const char *lane = text_at(transfer, "lane");
    print_row("transfer", "%s by %s (%s) in %.1f ms: %.2f GB/s%s", size_cell(bytes).text,
              text_at(transfer, "transport"), *lane ? lane : "no data", seconds * 1e3,
              seconds > 0 ? bytes / seconds / 1e9 : 0,
              is_true(transfer, "verified") ? ", verification included" : "");
    if (number_at(transfer, "reused_tokens") > 0)
        print_row("reused", "%s tokens", count_cell(number_at(transfer, "reused_tokens")).text);
    print_first_token(transfer);
}

void print_parts(const json_t *root)
{
    static const struct {
        const char *key;
        void (*print)(const json_t *part);
    } parts[] = {
        {"file", print_file},     {"cache", print_cache},
        {"sizes", print_sizes},   {"pool", print_pool},
        {"rates", print_rates},   {"comm", print_comm},
        {"lora", print_lora},     {"seq", print_seq},
        {"task", print_task},     {"adapter", print_adapter},
        {"ticket", print_ticket}, {"transfer", print_transfer},
        {"plan", print_plan},     {"differences", print_differences},
        {"trtllm", print_trtllm}, {"system", print_system},
        {"diff", print_diff},
    };
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
        const json_t *part = json_object_get(root, parts[i].key);
        if (part && !json_is_null(part))
            parts[i].print(part);
    }
}

void print_tables(const char *descriptor)
{
    static bool printed_before;
    if (printed_before)
        putchar('\n');
    printed_before = true;

    json_t *root = json_loads(descriptor, 0, NULL);
    print_parts(root);
    json_decref(root);
}
