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

__attribute__((format(printf, 2, 3))) static noreturn void refuse(const struct reader *reader,
                                                                  const char *format, ...)
{
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    complain("%s, line %zu: %s", reader->trace.name, reader->line, cause);
    exit(EXIT_USAGE);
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
    if (trace->count == MOST_BLOCKS)
        refuse(reader, "a trace can have at most %d blocks", MOST_BLOCKS);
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
static uint64_t read_id(const struct reader *reader, const json_t *ids, size_t index)
{
    const json_t *id = json_array_get(ids, index);
    int64_t number;
    if (read_whole_number(id, &number))
        return (uint64_t)number;
    if (!json_string_length(id))
        refuse(reader, "hash_ids[%zu] must be a string, or a whole number with all its digits", index);

    uint64_t hash = 0xcbf29ce484222325;
    for (const char *text = json_string_value(id); *text; text++)
        hash = (hash ^ (unsigned char)*text) * 0x100000001b3;
    return hash;
}

static void add_request(struct reader *reader, const json_t *request)
{
    struct trace *trace = &reader->trace;
    const json_t *ids = json_object_get(request, "hash_ids");
    int64_t tokens;
    if (!json_is_object(request))
        refuse(reader, "each line must be one request, an object; `jq -c '.[]'` splits an array");
    if (!read_whole_number(json_object_get(request, "input_length"), &tokens) || tokens < 0)
        refuse(reader, "input_length must be a number of tokens");
    if (!json_is_array(ids))
        refuse(reader, "hash_ids must be an array with an id for each block");

    size_t full = (uint64_t)tokens / trace->block_tokens;
    size_t begun = full + ((uint64_t)tokens % trace->block_tokens != 0);
    if (json_array_size(ids) < full || json_array_size(ids) > begun)
        refuse(reader,
               "hash_ids has %zu ids, but an input_length of %" PRId64 " makes %zu blocks of %" PRIu32
               " tokens; --trace-block gives another size",
               json_array_size(ids), tokens, begun, trace->block_tokens);

    uint32_t parent = 0;
    for (size_t i = 0; i < json_array_size(ids); i++) {
        uint64_t id = read_id(reader, ids, i);
        if (i < full)
            parent = add_block(reader, parent, id);
    }
    trace->tokens += (uint64_t)tokens;
    trace->ends = make_room(trace->ends, &reader->request_room, trace->requests, sizeof *trace->ends);
    trace->ends[trace->requests++] = (uint32_t)trace->count;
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

static void read_line(struct reader *reader, const char *line, size_t length)
{
    if (strlen(line) != length)
        refuse(reader, "this is not UTF-8 text; unpack or convert it, and pipe it to `kv-bench replay -`");
    /* Files that were joined have a mark in the middle too. */
    if (strncmp(line, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        line += strlen(BYTE_ORDER_MARK);
    if (!line[strspn(line, WHITE_SPACE)])
        return;

    json_error_t error;
    json_t *request = json_loads(line, JSON_REJECT_DUPLICATES, &error);
    if (!request && json_error_code(&error) == json_error_numeric_overflow) {
        char *quoted = quote_large_integers(line);
        request = json_loads(quoted, JSON_REJECT_DUPLICATES, &error);
        free(quoted);
    }
    if (!request && json_error_code(&error) == json_error_premature_end_of_input)
        refuse(reader, "the request is cut short, or goes on in the next line; `jq -c .` puts each on one");
    if (!request)
        refuse(reader, "this is not JSON: %s", error.text);
    add_request(reader, request);
    json_decref(request);
}

static noreturn void refuse_file(const struct trace *trace, const char *cause)
{
    complain("%s: %s", trace->name, cause);
    exit(EXIT_USAGE);
}

struct trace trace_read(const char *path, uint32_t block_tokens)
{
    bool is_piped = strcmp(path, "-") == 0;
    struct reader reader = {.trace = {is_piped ? "standard input" : path, block_tokens}};
    FILE *file = is_piped ? stdin : fopen(path, "re");
    if (!file)
        refuse_file(&reader.trace, strerror(errno));
    grow_names(&reader);

    char *line = NULL;
    size_t room = 0;
    for (ssize_t length; (length = getline(&line, &room, file)) >= 0;) {
        reader.line++;
        read_line(&reader, line, (size_t)length);
    }
    if (!feof(file))
        refuse_file(&reader.trace, strerror(errno));
    if (!reader.trace.count)
        refuse_file(&reader.trace, "no request has a full block, so there is nothing to cache");

    if (!is_piped)
        fclose(file);
    free(line);
    free(reader.names);
    return reader.trace;
}

void trace_free(struct trace *trace)
{
    free(trace->ends);
    free(trace->blocks);
}
