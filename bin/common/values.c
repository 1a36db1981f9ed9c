/* Parses the values of flags. */
#include "common/cli.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define MOST_NUMBERS 1024
#define SECONDS_IN_A_YEAR (365 * 24 * 3600)

void parse_bool(const char *name, const char *text, void *target)
{
    (void)name, (void)text;
    *(bool *)target = true;
}

void parse_switch(const char *name, const char *text, void *target)
{
    (void)text;
    *(kv_switch *)target = strncmp(name, "no-", 3) == 0 ? KV_OFF : KV_ON;
}

void parse_text(const char *name, const char *text, void *target)
{
    if (!*text)
        usage_error("--%s is empty", name);
    *(const char **)target = text;
}

/* Reads digits, and leaves *text after them. */
static bool read_whole(const char **text, uint64_t most, uint64_t *number)
{
    char *end;
    if (!isdigit((unsigned char)**text))
        return false;
    errno = 0;
    *number = strtoull(*text, &end, 10);
    *text = end;
    return errno == 0 && *number <= most;
}

uint64_t whole_operand(const char *what, const char *text)
{
    uint64_t number;
    const char *rest = text;
    if (!read_whole(&rest, UINT64_MAX, &number) || *rest)
        usage_error("%s is '%s', and must be a whole number", what, text);
    return number;
}

static uint64_t whole_number(const char *name, const char *text, uint64_t least, uint64_t most)
{
    uint64_t number;
    const char *rest = text;
    if (!read_whole(&rest, most, &number) || *rest || number < least)
        usage_error("--%s is '%s', and must be a whole number from %" PRIu64 " to %" PRIu64, name, text,
                    least, most);
    return number;
}

void parse_positive(const char *name, const char *text, void *target)
{
    *(uint32_t *)target = (uint32_t)whole_number(name, text, 1, UINT32_MAX);
}

void parse_number(const char *name, const char *text, void *target)
{
    *(uint64_t *)target = whole_number(name, text, 0, UINT64_MAX);
}

void parse_tokens(const char *name, const char *text, void *target)
{
    *(uint64_t *)target = whole_number(name, text, 1, UINT32_MAX);
}

/* As in coreutils: G and GiB are powers of 1024, and GB is one of 1000. Returns 0 for no unit known. */
static double unit_size(const char *unit)
{
    static const char prefixes[] = "KMGTP";
    const char *prefix = *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;
    if (!prefix)
        return !*unit || strcasecmp(unit, "B") == 0;

    bool binary = !unit[1] || strcasecmp(unit + 1, "iB") == 0 || strcasecmp(unit + 1, "i") == 0;
    double base = binary ? 1024 : strcasecmp(unit + 1, "B") == 0 ? 1000 : 0;
    double size = base;
    while (prefix-- > prefixes)
        size *= base;
    return size;
}

/* 0 for anything that is no size. */
static uint64_t read_bytes(const char *text)
{
    char *unit;
    double count = strtod(text, &unit);
    double bytes = count * unit_size(unit + (*unit == ' '));
    return bytes >= 1 && bytes < 0x1p63 ? (uint64_t)bytes : 0;
}

void parse_bytes(const char *name, const char *text, void *target)
{
    if (!(*(uint64_t *)target = read_bytes(text)))
        usage_error("--%s is '%s', and must be a size such as 8000000, 512MiB, 80G or 1.5TB", name, text);
}

void parse_tier(const char *name, const char *text, void *target)
{
    kv_tier_size size = {.bytes = read_bytes(text)};
    char *unit;
    double percent = strtod(text, &unit);
    if (strcmp(unit + (*unit == ' '), "%") == 0 && percent > 0 && percent < 100)
        size.share = percent / 100;

    const char *rest = text;
    uint64_t count;
    if (read_whole(&rest, INT64_MAX, &count) && strcmp(rest + (*rest == ' '), "module-layers") == 0)
        size.module_layers = count;
    if (!size.bytes && !size.module_layers && size.share == 0)
        usage_error(
            "--%s is '%s', and must be a size such as 2GiB, a share below 100%% such as 5%%, or a count "
            "such as 4096module-layers",
            name, text);
    *(kv_tier_size *)target = size;
}

void parse_seconds(const char *name, const char *text, void *target)
{
    char *end;
    double seconds = strtod(text, &end);
    if (*end || !(seconds > 0 && seconds <= SECONDS_IN_A_YEAR))
        usage_error("--%s is '%s', and must be a number of seconds above 0, up to a year", name, text);
    *(double *)target = seconds;
}

void parse_numbers(const char *name, const char *text, void *target)
{
    kv_numbers *numbers = target;
    uint32_t *values = numbers->values ? (uint32_t *)numbers->values : allocate(MOST_NUMBERS, sizeof *values);
    *numbers = (kv_numbers){values, 0};
    for (const char *rest = text;; rest++) {
        uint64_t number;
        rest += strspn(rest, " ");
        if (numbers->count == MOST_NUMBERS || !read_whole(&rest, UINT32_MAX, &number) ||
            (*rest && *rest != ','))
            usage_error("--%s is '%.100s', and must be a whole number, or up to %d with commas between", name,
                        text, MOST_NUMBERS);
        values[numbers->count++] = (uint32_t)number;
        if (!*rest)
            return;
    }
}
