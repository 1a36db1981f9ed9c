/* Keeps text from outside from steering a terminal, or forging a line of a log. The tools use it too. */
#ifndef KV_BASE_PRINTABLE_H
#define KV_BASE_PRINTABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Beside C0 and C1, Unicode has separators of lines and controls that turn the rest of a line round. */
static inline bool kv_is_control(uint32_t code)
{
    return code < ' ' || (code >= 0x7F && code <= 0x9F) || (code >= 0x2028 && code <= 0x202E) ||
           (code >= 0x2066 && code <= 0x2069);
}

/* The bytes of the first character; 0 if that is a control, or is not UTF-8. */
static inline size_t kv_printable_length(const char *text)
{
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    unsigned char lead = (unsigned char)*text;
    size_t length = lead < 0x80   ? 1
                    : lead < 0xC0 ? 0
                    : lead < 0xE0 ? 2
                    : lead < 0xF0 ? 3
                    : lead < 0xF8 ? 4
                                  : 0;
    uint32_t code = length == 1 ? lead : lead & (0x7FU >> length);
    for (size_t i = 1; i < length; i++) {
        if (((unsigned char)text[i] & 0xC0) != 0x80)
            return 0;
        code = code << 6 | ((unsigned char)text[i] & 0x3F);
    }
    bool is_character = code >= least[length] && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
    return is_character && !kv_is_control(code) ? length : 0;
}

/* The bytes before the first that is not printable. */
static inline size_t kv_printable_span(const char *text)
{
    size_t span = 0;
    for (size_t length; (length = kv_printable_length(text + span));)
        span += length;
    return span;
}

static inline void kv_make_printable(char *text)
{
    while (*(text += kv_printable_span(text)))
        *text = '?';
}

#endif
