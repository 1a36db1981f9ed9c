#include "bench/replay_trace.h"

#include "common/cli.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define WHITE_SPACE " \t\r\n"
#define EXACT_IN_A_DOUBLE 0x1p53
#define MOST_BLOCKS INT32_MAX
#define MOST_LINE_BYTES (4 << 20)

/* Blocks are named by their id and their parent. Numbers here are one higher, so that 0 is none. */
struct name {
    uint64_t id;
    uint32_t parent;
    uint32_t number;
};

struct reader {
    struct trace trace;
    size_t line;
    size_t request_room;
    size_t block_room;
    unsigned name_bits;
    struct name *names; /* a hash table, at most half full */
};

/* Gives false, as all of these do once the trace has been refused. */
__attribute__((format(printf, 2, 3))) static bool refuse(const struct reader *reader, const char *format, ...)
{
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    complain("%s, line %zu: %s", reader->trace.name, reader->line, cause);
    return false;
}

static void *make_room(void *array, size_t *room, size_t count, size_t size)
{
    if (count < *room)
        return array;
    *room = 2 * count + 1024;
    void *larger = allocate(*room, size);
    if (count)
        memcpy(larger, array, count * size);
    free(array);
    return larger;
}

static struct name *place_of(const struct reader *reader, uint32_t parent, uint64_t id)
{
    static const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    size_t last = ((size_t)1 << reader->name_bits) - 1;
    size_t at = ((id * golden_ratio ^ parent) * golden_ratio) >> (64 - reader->name_bits);
    while (reader->names[at].number && (reader->names[at].id != id || reader->names[at].parent != parent))
        at = (at + 1) & last;
    return &reader->names[at];
}

static void grow_names(struct reader *reader)
{
    struct name *old = reader->names;
    size_t old_count = old ? (size_t)1 << reader->name_bits : 0;
    reader->name_bits++;
    reader->names = allocate((size_t)1 << reader->name_bits, sizeof *reader->names);
    for (size_t i = 0; i < old_count; i++)
        if (old[i].number)
            *place_of(reader, old[i].parent, old[i].id) = old[i];
    free(old);
}

/* Returns what the next block has for a parent. */
static uint32_t add_block(struct reader *reader, uint32_t parent, uint64_t id)
{
    struct trace *trace = &reader->trace;
    if ((uint64_t)trace->distinct * 2 >= (uint64_t)1 << reader->name_bits)
        grow_names(reader);

    struct name *name = place_of(reader, parent, id);
    if (!name->number)
        *name = (struct name){id, parent, ++trace->distinct};
    trace->blocks = make_room(trace->blocks, &reader->block_room, trace->count, sizeof *trace->blocks);
    trace->blocks[trace->count++] = (int32_t)(name->number - 1);
    return name->number;
}

/* Data frames write 7 as 7.0. */
static bool read_whole_number(const json_t *value, int64_t *number)
{
    double real = json_real_value(value);
    if (!json_is_number(value) || real <= -EXACT_IN_A_DOUBLE || real >= EXACT_IN_A_DOUBLE)
        return false;
    *number = json_is_integer(value) ? json_integer_value(value) : (int64_t)real;
    return (double)(int64_t)real == real;
}

/* A string counts as its FNV-1a hash, which need only differ among the children of one block. */
static bool read_id(const json_t *value, uint64_t *id)
{
    int64_t number = 0;
    bool is_number = read_whole_number(value, &number);
    *id = is_number ? (uint64_t)number : 0xcbf29ce484222325;
    for (const char *text = json_string_value(value); text && *text; text++)
        *id = (*id ^ (unsigned char)*text) * 0x100000001b3;
    return is_number || json_string_length(value);
}

static bool add_blocks(struct reader *reader, const json_t *ids, size_t full)
{
    if (reader->trace.count + full > MOST_BLOCKS)
        return refuse(reader, "a trace can have at most %d blocks", MOST_BLOCKS);
    uint32_t parent = 0;
    for (size_t i = 0; i < json_array_size(ids); i++) {
        uint64_t id;
        if (!read_id(json_array_get(ids, i), &id))
            return refuse(reader, "hash_ids[%zu] must be a string, or a whole number with all its digits", i);
        if (i < full)
            parent = add_block(reader, parent, id);
    }
    return true;
}

static bool add_request(struct reader *reader, const json_t *request)
{
    struct trace *trace = &reader->trace;
    const json_t *ids = json_object_get(request, "hash_ids");
    int64_t tokens;
    if (!json_is_object(request))
        return refuse(reader, "each line must be one request, an object; `jq -c '.[]'` splits an array");
    if (!read_whole_number(json_object_get(request, "input_length"), &tokens) || tokens < 0)
        return refuse(reader, "input_length must be a number of tokens");
    if (!json_is_array(ids))
        return refuse(reader, "hash_ids must be an array with an id for each block");

    size_t full = (uint64_t)tokens / trace->block_tokens;
    size_t begun = full + ((uint64_t)tokens % trace->block_tokens != 0);
    if (json_array_size(ids) < full || json_array_size(ids) > begun)
        return refuse(reader,
                      "hash_ids has %zu ids, but an input_length of %" PRId64 " makes %zu blocks of %" PRIu32
                      " tokens; --trace-block gives another size",
                      json_array_size(ids), tokens, begun, trace->block_tokens);
    if (!add_blocks(reader, ids, full))
        return false;

    trace->tokens += (uint64_t)tokens;
    trace->ends = make_room(trace->ends, &reader->request_room, trace->requests, sizeof *trace->ends);
    trace->ends[trace->requests++] = (uint32_t)trace->count;
    return true;
}

/* The length of the string, number or other character with which `text` begins. */
static size_t token_length(const char *text)
{
    if (*text != '"')
        return 1 + (*text == '-' || isdigit((unsigned char)*text) ? strspn(text + 1, "0123456789+-.eE") : 0);
    size_t length = 1;
    while (text[length] && text[length] != '"')
        length += text[length] == '\\' && text[length + 1] ? 2 : 1;
    return length + (text[length] == '"');
}

/* Jansson's integers are signed, so half of all 64-bit hashes have to become strings. */
static char *quote_large_integers(const char *line)
{
    char *quoted = allocate(2 * strlen(line) + 1, 1);
    char *out = quoted;
    for (size_t length; *line; line += length) {
        char *end = NULL;
        length = token_length(line);
        errno = 0;
        if (length > 1 && *line != '"')
            (void)strtoll(line, &end, 10);
        bool is_large = errno == ERANGE && end == line + length;
        out = mempcpy(out, "\"", is_large);
        out = mempcpy(out, line, length);
        out = mempcpy(out, "\"", is_large);
    }
    return quoted;
}

static bool read_line(struct reader *reader, const char *line, size_t length)
{
    if (strlen(line) != length)
        return refuse(reader,
                      "this is not UTF-8 text; unpack or convert it, and pipe it to `kv-bench replay -`");
    /* Files that were joined have a mark in the middle too. */
    if (strncmp(line, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        line += strlen(BYTE_ORDER_MARK);
    if (!line[strspn(line, WHITE_SPACE)])
        return true;

    json_error_t error;
    json_t *request = json_loads(line, JSON_REJECT_DUPLICATES, &error);
    if (!request && json_error_code(&error) == json_error_numeric_overflow) {
        char *quoted = quote_large_integers(line);
        request = json_loads(quoted, JSON_REJECT_DUPLICATES, &error);
        free(quoted);
    }
    if (!request && json_error_code(&error) == json_error_premature_end_of_input)
        return refuse(reader,
                      "the request is cut short, or goes on in the next line; `jq -c .` puts each on one");
    if (!request)
        return refuse(reader, "this is not JSON: %s", error.text);
    bool is_added = add_request(reader, request);
    json_decref(request);
    return is_added;
}

static bool refuse_file(const struct trace *trace, const char *cause)
{
    complain("%s: %s", trace->name, cause);
    return false;
}

/* Unlike getline, this stops in a line that never ends. */
static size_t take_line(FILE *file, char line[MOST_LINE_BYTES + 2])
{
    size_t length = 0;
    for (int c = 0; c != '\n' && length <= MOST_LINE_BYTES && (c = getc_unlocked(file)) != EOF;)
        line[length++] = (char)c;
    line[length] = '\0';
    return length;
}

static bool read_lines(struct reader *reader, FILE *file)
{
    static char line[MOST_LINE_BYTES + 2];
    for (size_t length; (length = take_line(file, line));) {
        reader->line++;
        if (length > MOST_LINE_BYTES)
            return refuse(reader, "it is longer than the limit of 4 MiB; each line must be one request");
        if (!read_line(reader, line, length))
            return false;
    }
    if (ferror(file))
        return refuse_file(&reader->trace, strerror(errno));
    return reader->trace.count ||
           refuse_file(&reader->trace, "no request has a full block, so there is nothing to cache");
}

bool trace_read(const char *path, uint32_t block_tokens, struct trace *trace)
{
    bool is_piped = strcmp(path, "-") == 0;
    struct reader reader = {.trace = {is_piped ? "standard input" : path, block_tokens}};
    FILE *file = is_piped ? stdin : fopen(path, "re");
    if (!file)
        return refuse_file(&reader.trace, strerror(errno));

    grow_names(&reader);
    bool is_good = read_lines(&reader, file);
    free(reader.names);
    if (!is_piped)
        fclose(file);
    if (is_good)
        *trace = reader.trace;
    else
        trace_free(&reader.trace);
    return is_good;
}

void trace_free(struct trace *trace)
{
    free(trace->ends);
    free(trace->blocks);
}
