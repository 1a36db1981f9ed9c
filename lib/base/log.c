#include "base/log.h"

#include "base/text.h"

#include <stdarg.h>
#include <stdio.h>

void kv_log(const struct kv_log *log, kv_log_level level, const char *format, ...)
{
    if (!log->write || level > log->level)
        return;
    char line[KV_ERROR_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);

    /* Parts of a line come from peers, and must not be able to forge another. */
    kv_make_printable(line);
    log->write(log->context, level, line);
}
