/* The parts of a descriptor that tell of a file, and of how two sequences differ. */
#include "common/table.h"

#include <stdio.h>
#include <string.h>

void print_file(const json_t *file)
{
    const char *compression = text_at(file, "compression");
    const char *proof =
        strcmp(text_at(file, "format"), "archive") == 0 ? ", checksums verified" : ", digest verified";
    print_row("file", "%s%s%s, %s%s%s", text_at(file, "format"), *compression ? " in " : "", compression,
              size_cell(number_at(file, "bytes")).text,
              json_object_get(file, "rank") ? ", one rank's part" : "",
              is_true(file, "verified") ? proof : "");

    size_t i;
    const json_t *entry;
    const json_t *sequences = json_object_get(file, "sequences");
    if (json_is_array(sequences) && json_array_size(sequences) == 0)
        print_row("sequences", "none");
    json_array_foreach (sequences, i, entry)
        print_row(i ? "" : "sequences", "%-24s %11s tokens%s%s", text_at(entry, "id"),
                  count_cell(number_at(entry, "tokens")).text, *text_at(entry, "digest") ? "  " : "",
                  text_at(entry, "digest"));
}

struct value_text {
    char text[300];
};

static struct value_text value_at(const json_t *object, const char *key)
{
    struct value_text shown = {"none"};
    const json_t *value = json_object_get(object, key);
    if (json_is_string(value))
        snprintf(shown.text, sizeof shown.text, "%s", json_string_value(value));
    else if (json_is_number(value))
        snprintf(shown.text, sizeof shown.text, json_is_real(value) ? "%.9g" : "%.0f",
                 json_number_value(value));
    return shown;
}

static void print_spot(const char *label, const json_t *spot)
{
    char what[640];
    if (!spot)
        return;
    if (*text_at(spot, "only_in"))
        snprintf(what, sizeof what, ": only in %s", strcmp(text_at(spot, "only_in"), "a") == 0 ? "A" : "B");
    else
        snprintf(what, sizeof what, ", dim %.0f: %s and %s", number_at(spot, "dim"), value_at(spot, "a").text,
                 value_at(spot, "b").text);
    print_row(label, "layer %.0f, head %.0f, token %.0f, in %s%s", number_at(spot, "layer"),
              number_at(spot, "head"), number_at(spot, "token"), text_at(spot, "tensor"), what);
}

void print_diff(const json_t *diff)
{
    if (is_true(diff, "equal"))
        print_row("values", "all %s are equal", count_cell(number_at(diff, "compared")).text);
    else
        print_row("values", "%s of %s differ", count_cell(number_at(diff, "differing")).text,
                  count_cell(number_at(diff, "compared")).text);
    if (number_at(diff, "not_finite") > 0)
        print_row("", "%s of them are not finite in A or B", count_cell(number_at(diff, "not_finite")).text);
    if (number_at(diff, "unmatched") > 0)
        print_row("", "%s more are in only one of the two", count_cell(number_at(diff, "unmatched")).text);
    print_spot("first", json_object_get(diff, "first"));
    if (json_object_get(diff, "largest"))
        print_row("largest", "an error of %.6g", number_at(diff, "largest_error"));
    print_spot("", json_object_get(diff, "largest"));

    size_t i;
    const json_t *entry;
    json_array_foreach (json_object_get(diff, "fields"), i, entry)
        print_row(i ? "" : "differs", "%s: %s and %s", text_at(entry, "field"), value_at(entry, "a").text,
                  value_at(entry, "b").text);
}
