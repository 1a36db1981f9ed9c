/* Small bounded strings. */
#ifndef KV_BASE_TEXT_H
#define KV_BASE_TEXT_H

#include "base/error.h"
#include "base/printable.h"

#include <stddef.h>
#include <stdint.h>

/* Room for a sequence id, model id, salt or adapter hash, with its terminator. */
#define KV_LABEL_BYTES 256

/* Both truncate what does not fit. */
void kv_copy_text(char *buffer, size_t size, const char *text);
void kv_append(char *buffer, size_t size, const char *format, ...) KV_PRINTF(3);

bool kv_ends_with(const char *text, const char *ending);

kv_status kv_utf8_check(const char *what, const char *text);

/* A label is 1 to 255 bytes of UTF-8 without control characters. */
kv_status kv_label_check(const char *what, const char *text);

/* Checks and stores an optional label; NULL and "" leave `label` as it is. */
kv_status kv_label_set(char label[KV_LABEL_BYTES], const char *what, const char *text);

struct kv_size_text {
    char text[24];
};

/* Such as "1.50 GiB". */
struct kv_size_text kv_size_text(uint64_t bytes);

#endif
