#include "base/text.h"

#include <jansson.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void kv_copy_text(char *buffer, size_t size, const char *text)
{
    size_t length = strnlen(text, size - 1);
    memmove(buffer, text, length);
    buffer[length] = '\0';
}

void kv_append(char *buffer, size_t size, const char *format, ...)
{
    size_t used = strlen(buffer);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(buffer + used, size - used, format, arguments);
    va_end(arguments);
}

bool kv_ends_with(const char *text, const char *ending)
{
    size_t length = strlen(text);
    return length >= strlen(ending) && strcmp(text + length - strlen(ending), ending) == 0;
}

kv_status kv_utf8_check(const char *what, const char *text)
{
    json_t *checked = json_string(text);
    if (!checked)
        return kv_fail(KV_INVALID, "the %s is not UTF-8", what);
    json_decref(checked);
    return KV_OK;
}

kv_status kv_label_check(const char *what, const char *text)
{
    if (!text || !*text)
        return kv_fail(KV_INVALID, "the %s is empty", what);
    if (strlen(text) >= KV_LABEL_BYTES)
        return kv_fail(KV_INVALID, "the %s is %zu bytes long, and the limit is %d", what, strlen(text),
                       KV_LABEL_BYTES - 1);

    if (!text[kv_printable_span(text)])
        return KV_OK;
    KV_TRY(kv_utf8_check(what, text));
    return kv_fail(KV_INVALID, "the %s '%s' has a control character", what, text);
}

kv_status kv_label_set(char label[KV_LABEL_BYTES], const char *what, const char *text)
{
    if (!text || !*text)
        return KV_OK;
    KV_TRY(kv_label_check(what, text));
    kv_copy_text(label, KV_LABEL_BYTES, text);
    return KV_OK;
}

struct kv_size_text kv_size_text(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= 1024; unit++)
        value /= 1024;

    struct kv_size_text size;
    snprintf(size.text, sizeof size.text, "%.4g %s", value, units[unit]);
    return size;
}
