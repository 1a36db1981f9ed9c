#include "base/json_reader.h"

#include "base/deadline.h"
#include "base/error.h"
#include "base/numbers.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_OBJECT_BYTES (64 * KV_MIB)
#define MAX_DEPTH 64
#define MOST_VALUES (1U << 22) /* in jansson, "{}," takes 80 times its length */
#define END_OF_INPUT (-1)
#define BYTE_ORDER_MARK 0xFEFF

enum encoding { UNDECIDED, UTF8, UTF16_LITTLE, UTF16_BIG };

struct kv_json_reader {
    int fd; /* -1 once the bytes at `next` are all that is left */
    const unsigned char *next;
    const unsigned char *end;
    int read_error;
    enum encoding encoding;
    int pushed_back; /* a character, or END_OF_INPUT for none */
    bool in_array;
    int line;

    char *text; /* the object so far, as strict JSON */
    size_t length;
    size_t capacity;
    unsigned char buffer[8192];
};

static void refill(struct kv_json_reader *reader)
{
    ssize_t count;
    while ((count = read(reader->fd, reader->buffer, sizeof reader->buffer)) < 0) {
        if (errno == EAGAIN)
            kv_wait(reader->fd, POLLIN, KV_NO_DEADLINE);
        else if (errno != EINTR)
            break;
    }
    reader->read_error = count < 0 ? errno : 0;
    reader->next = reader->buffer;
    reader->end = reader->buffer + (count > 0 ? count : 0);
    if (count <= 0)
        reader->fd = -1;
}

static int peek_byte(struct kv_json_reader *reader)
{
    if (reader->next == reader->end && reader->fd >= 0)
        refill(reader);
    return reader->next == reader->end ? END_OF_INPUT : *reader->next;
}

static int take_byte(struct kv_json_reader *reader)
{
    return peek_byte(reader) == END_OF_INPUT ? END_OF_INPUT : *reader->next++;
}

/* JSON begins with an ASCII character, so a zero byte gives UTF-16 away even without a mark. */
static enum encoding guess_encoding(int first, int second)
{
    if ((first == 0xFF && second == 0xFE) || (first > 0 && second == 0))
        return UTF16_LITTLE;
    if ((first == 0xFE && second == 0xFF) || (first == 0 && second > 0))
        return UTF16_BIG;
    return UTF8;
}

/* A byte of UTF-8 or a unit of UTF-16. */
static int take(struct kv_json_reader *reader)
{
    int c = reader->pushed_back;
    reader->pushed_back = END_OF_INPUT;
    if (c != END_OF_INPUT)
        return c;

    c = take_byte(reader);
    if (reader->encoding == UNDECIDED)
        reader->encoding = guess_encoding(c, peek_byte(reader));
    if (reader->encoding != UTF8 && c != END_OF_INPUT) {
        int second = take_byte(reader);
        if (second == END_OF_INPUT)
            return END_OF_INPUT;
        c = reader->encoding == UTF16_LITTLE ? second << 8 | c : c << 8 | second;
    }
    reader->line += c == '\n';
    return c;
}

static kv_status emit(struct kv_json_reader *reader, const char *text, size_t length)
{
    if (reader->length + length >= reader->capacity) {
        if (reader->capacity >= MAX_OBJECT_BYTES)
            return kv_fail(KV_INVALID, "a JSON object is larger than the limit of 64 MiB");
        size_t capacity = kv_max(2 * reader->capacity, 4096);
        char *grown = realloc(reader->text, capacity);
        if (!grown)
            return kv_fail_memory();
        reader->text = grown;
        reader->capacity = capacity;
    }
    memcpy(reader->text + reader->length, text, length);
    reader->length += length;
    reader->text[reader->length] = '\0';
    return KV_OK;
}

static kv_status emit_character(struct kv_json_reader *reader, int c)
{
    char text[16] = {(char)c};
    if (reader->encoding == UTF8 || c < 0x80)
        return emit(reader, text, 1);
    return emit(reader, text, (size_t)snprintf(text, sizeof text, "\\u%04x", (unsigned)c));
}

static kv_status copy_string(struct kv_json_reader *reader)
{
    bool escaped = false;
    for (int c; (c = take(reader)) != END_OF_INPUT;) {
        KV_TRY(emit_character(reader, c));
        if (c == '"' && !escaped)
            break;
        escaped = c == '\\' && !escaped;
    }
    return KV_OK;
}

static bool is_in_word(int c)
{
    return c > 0 && c < 0x80 && (isalnum(c) || c == '-' || c == '+' || c == '.');
}

/* Copies a number or keyword. What is not finite becomes null, and an integer beyond 64 bits a real. */
static kv_status copy_word(struct kv_json_reader *reader, size_t start)
{
    int c;
    while (is_in_word(c = take(reader)))
        KV_TRY(emit_character(reader, c));
    reader->pushed_back = c;

    const char *word = reader->text + start;
    char *end;
    if (!isfinite(strtod(word, &end)) && !*end) {
        reader->length = start;
        return emit(reader, "null", 4);
    }
    errno = 0;
    (void)strtoll(word, &end, 10);
    return errno == ERANGE && !*end ? emit(reader, ".0", 2) : KV_OK;
}

/* Stops at the closing brace or the end of the input, and leaves complaints about syntax to jansson. */
static kv_status copy_object(struct kv_json_reader *reader)
{
    int depth = 0;
    size_t values = 0;
    for (int c = '{'; c != END_OF_INPUT; c = take(reader)) {
        size_t start = reader->length;
        KV_TRY(emit_character(reader, c));
        if (c == '"')
            KV_TRY(copy_string(reader));
        else if (is_in_word(c))
            KV_TRY(copy_word(reader, start));

        depth += (c == '{' || c == '[') - (c == '}' || c == ']');
        if (depth == 0)
            break;
        if (depth > MAX_DEPTH)
            return kv_fail(KV_INVALID, "line %d: JSON is nested deeper than %d", reader->line, MAX_DEPTH);
        values += c == '{' || c == '[' || c == ',';
        if (values > MOST_VALUES)
            return kv_fail(KV_INVALID, "a JSON object has more than the limit of %u values", MOST_VALUES);
    }
    return KV_OK;
}

/* Marks may stand before any object, since `cat` joins files that each have one. */
static bool skip_between_objects(struct kv_json_reader *reader, int c)
{
    if (c == ' ' || c == '\t' || c == '\r' || c == '\n' || c == BYTE_ORDER_MARK)
        return true;
    if (c == 0xEF && reader->encoding == UTF8 && take(reader) == 0xBB)
        return take(reader) == 0xBF;
    if (c == (reader->in_array ? ']' : '[')) {
        reader->in_array = !reader->in_array;
        return true;
    }
    return c == ',' && reader->in_array;
}

static kv_status check_read(const struct kv_json_reader *reader)
{
    errno = reader->read_error;
    return errno ? kv_fail_errno("cannot read") : KV_OK;
}

kv_status kv_json_reader_next(struct kv_json_reader *reader, json_t **object)
{
    *object = NULL;
    int c;
    do
        c = take(reader);
    while (skip_between_objects(reader, c));
    KV_TRY(check_read(reader));
    if (c == END_OF_INPUT)
        return reader->in_array ? kv_fail(KV_INVALID, "a JSON array is never closed") : KV_OK;
    if (c != '{')
        return kv_fail(KV_INVALID, "line %d: expected a JSON object, found '%c'", reader->line,
                       c < 0x80 && isprint(c) ? c : '?');

    int first_line = reader->line;
    reader->length = 0;
    KV_TRY(copy_object(reader));
    KV_TRY(check_read(reader));

    json_error_t error;
    *object = json_loadb(reader->text, reader->length, 0, &error);
    if (!*object)
        return kv_fail(KV_INVALID, "line %d: bad JSON: %s", first_line + error.line - 1, error.text);
    return KV_OK;
}

kv_status kv_json_reader_open(int fd, struct kv_json_reader **reader)
{
    *reader = calloc(1, sizeof **reader);
    if (!*reader)
        return kv_fail_memory();
    (*reader)->fd = fd;
    (*reader)->pushed_back = END_OF_INPUT;
    (*reader)->line = 1;
    return KV_OK;
}

void kv_json_reader_close(struct kv_json_reader *reader)
{
    if (reader)
        free(reader->text);
    free(reader);
}

static kv_status read_only_object(struct kv_json_reader *reader, json_t **object)
{
    KV_TRY(kv_json_reader_next(reader, object));
    if (!*object)
        return kv_fail(KV_INVALID, "expected a JSON object, found nothing");

    json_t *second;
    kv_status status = kv_json_reader_next(reader, &second);
    if (second)
        status = kv_fail(KV_INVALID, "line %d: expected one JSON object, found several", reader->line);
    json_decref(second);
    if (status) {
        json_decref(*object);
        *object = NULL;
    }
    return status;
}

kv_status kv_json_parse(const char *text, size_t length, json_t **object)
{
    struct kv_json_reader *reader;
    KV_TRY(kv_json_reader_open(-1, &reader));
    reader->next = (const unsigned char *)text;
    reader->end = reader->next + length;
    kv_status status = read_only_object(reader, object);
    kv_json_reader_close(reader);
    return status;
}

kv_status kv_json_load(const char *path, json_t **object)
{
    bool standard_input = strcmp(path, "-") == 0;
    int fd = standard_input ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0) : open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return kv_fail_errno("%s", path);

    struct kv_json_reader *reader;
    kv_status status = kv_json_reader_open(fd, &reader);
    if (!status)
        status = read_only_object(reader, object);
    kv_json_reader_close(reader);
    close(fd);
    return status ? kv_context(status, "%s", standard_input ? "standard input" : path) : KV_OK;
}
