#include "adapter/patterns.h"

#include "base/json_fields.h"
#include "base/library.h"

#include <pthread.h>
#include <stdlib.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#define MATCH_LIMIT 100000
#define WORD_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

/* clang-format off */
#define PCRE2_FUNCTIONS(X) \
    X(pcre2_code_free) X(pcre2_compile) X(pcre2_get_error_message) X(pcre2_match) X(pcre2_match_data_create) \
    X(pcre2_match_data_free)
/* clang-format on */

struct pattern {
    const char *text;
    size_t length;
    double number;
    pcre2_code *code; /* NULL for the usual pattern of words and dots, of which there can be thousands */
};

struct kv_patterns {
    pcre2_match_data *match;
    size_t count;
    struct pattern items[];
};

/* Few adapters need it, so it is loaded at first use. */
static struct kv_library library = {.name = "libpcre2-8.so.0"};
static struct {
    PCRE2_FUNCTIONS(KV_LIBRARY_MEMBER)
} api;

static void load(void)
{
    kv_library_open(&library);
#define FIND(name) KV_LIBRARY_FIND(&library, api, name)
    PCRE2_FUNCTIONS(FIND)
#undef FIND
}

static kv_status refuse(const struct pattern *pattern, int error)
{
    PCRE2_UCHAR cause[160] = "";
    api.pcre2_get_error_message(error, cause, sizeof cause);
    return kv_fail(KV_INVALID, "the regular expression \"%.200s\": %s", pattern->text, cause);
}

static kv_status compile(struct kv_patterns *patterns, struct pattern *pattern)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (*library.problem)
        return kv_fail(KV_UNSUPPORTED, "regular expressions need PCRE2: %s", library.problem);
    if (strstr(pattern->text, "{,")) /* PCRE2 would take it literally */
        return kv_fail(KV_UNSUPPORTED, "the regular expression \"%.200s\": write {0,N} for {,N}",
                       pattern->text);

    char *source;
    if (!patterns->match)
        patterns->match = api.pcre2_match_data_create(1, NULL);
    if (!patterns->match ||
        asprintf(&source, "(*LIMIT_MATCH=%d)(.*\\.)?(%s)$", MATCH_LIMIT, pattern->text) < 0)
        return kv_fail_memory();
    int error;
    PCRE2_SIZE offset;
    pattern->code =
        api.pcre2_compile((PCRE2_SPTR)source, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &error, &offset, NULL);
    free(source);
    return pattern->code ? KV_OK : refuse(pattern, error);
}

kv_status kv_patterns_compile(json_t *object, struct kv_patterns **patterns)
{
    struct kv_patterns *made = calloc(1, sizeof *made + json_object_size(object) * sizeof *made->items);
    *patterns = made;
    if (!made)
        return kv_fail_memory();
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at)) {
        const char *text = json_object_iter_key(at);
        const json_t *value = json_object_iter_value(at);
        if (!json_is_number(value))
            return kv_fail(KV_INVALID, "\"%.200s\" has %s, which is no number", text,
                           kv_json_text(value).text);
        struct pattern *pattern = &made->items[made->count++];
        *pattern = (struct pattern){text, strlen(text), json_number_value(value), NULL};
        if (text[strspn(text, WORD_CHARACTERS ".")])
            KV_TRY(compile(made, pattern));
    }
    return KV_OK;
}

void kv_patterns_free(struct kv_patterns *patterns)
{
    if (patterns && patterns->match) {
        for (size_t i = 0; i < patterns->count; i++)
            api.pcre2_code_free(patterns->items[i].code);
        api.pcre2_match_data_free(patterns->match);
    }
    free(patterns);
}

static bool matches_plainly(const struct pattern *pattern, const char *name, size_t length)
{
    if (pattern->length > length || (pattern->length < length && name[length - pattern->length - 1] != '.'))
        return false;
    name += length - pattern->length;
    for (size_t i = pattern->length; i-- > 0;)
        if (pattern->text[i] != name[i] && pattern->text[i] != '.')
            return false;
    return true;
}

kv_status kv_patterns_find(struct kv_patterns *patterns, const char *name, double *number)
{
    size_t length = strlen(name);
    for (const struct pattern *pattern = patterns->items; pattern < patterns->items + patterns->count;
         pattern++) {
        int result = matches_plainly(pattern, name, length) ? 0 : PCRE2_ERROR_NOMATCH;
        if (pattern->code)
            result = api.pcre2_match(pattern->code, (PCRE2_SPTR)name, length, 0, 0, patterns->match, NULL);
        if (result >= 0) {
            *number = pattern->number;
            return KV_OK;
        }
        if (result != PCRE2_ERROR_NOMATCH)
            return refuse(pattern, result);
    }
    return KV_OK;
}
