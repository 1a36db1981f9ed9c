#include "base/error.h"

#include "base/text.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char sentence[KV_ERROR_BYTES];

/* Formats into a copy first, because an argument may be the current sentence. */
static void compose(const char *format, va_list arguments, const char *cause)
{
    char text[KV_ERROR_BYTES];
    vsnprintf(text, sizeof text, format, arguments);
    if (cause)
        kv_append(text, sizeof text, ": %s", cause);

    /* Sentences quote untrusted names, and end up on terminals and in logs. */
    kv_make_printable(text);
    kv_copy_text(sentence, sizeof sentence, text);
}

void kv_error_set(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    compose(format, arguments, NULL);
    va_end(arguments);
}

void kv_error_prefix(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    compose(format, arguments, sentence);
    va_end(arguments);
}

static kv_status status_of_errno(int number)
{
    switch (number) {
    case ENOENT:
    case ENOTDIR:
        return KV_NOT_FOUND;
    case EISDIR:
    case ENAMETOOLONG:
        return KV_INVALID;
    case EACCES:
    case EPERM:
        return KV_DENIED;
    case ENOMEM:
        return KV_NO_MEMORY;
    case EMFILE:
    case ENFILE:
        return KV_BUSY;
    case EADDRINUSE:
        return KV_EXISTS;
    case ETIMEDOUT:
        return KV_TIMEOUT;
    case EPIPE:
    case ECONNRESET:
    case ECONNREFUSED:
    case ECONNABORTED:
    case EHOSTUNREACH:
    case ENETUNREACH:
        return KV_PEER_LOST;
    default:
        return KV_SYSTEM;
    }
}

kv_status kv_error_from_errno(const char *format, ...)
{
    int number = errno;
    char buffer[128];
    va_list arguments;
    va_start(arguments, format);
    compose(format, arguments, strerror_r(number, buffer, sizeof buffer));
    va_end(arguments);
    return status_of_errno(number);
}

void kv_failure_keep(struct kv_failure *failure, kv_status status)
{
    if (!status || failure->status)
        return;
    failure->status = status;
    kv_copy_text(failure->sentence, sizeof failure->sentence, sentence);
}

kv_status kv_failure_raise(const struct kv_failure *failure)
{
    if (failure->status)
        kv_copy_text(sentence, sizeof sentence, failure->sentence);
    return failure->status;
}

const char *kv_last_error(void)
{
    return sentence;
}

bool kv_status_is_temporary(kv_status status)
{
    return status >= KV_FULL;
}

const char *kv_status_name(kv_status status)
{
#define NAME(constant) [constant] = #constant
    static const char *const names[] = {
        NAME(KV_OK),          NAME(KV_INVALID),     NAME(KV_NOT_FOUND),  NAME(KV_EXISTS),
        NAME(KV_MISMATCH),    NAME(KV_LOSSY),       NAME(KV_EXPIRED),    NAME(KV_DAMAGED),
        NAME(KV_DENIED),      NAME(KV_UNSUPPORTED), NAME(KV_TOO_LARGE),  NAME(KV_NO_MEMORY),
        NAME(KV_SYSTEM),      NAME(KV_CANCELLED),   NAME(KV_NOT_CACHED), NAME(KV_DISABLED),
        NAME(KV_FULL),        NAME(KV_BUSY),        NAME(KV_TIMEOUT),    NAME(KV_PEER_LOST),
        NAME(KV_DEVICE_LOST),
    };
#undef NAME
    return (size_t)status < sizeof names / sizeof *names && names[status] ? names[status] : "KV_UNKNOWN";
}

const char *kv_version(void)
{
    return PACKAGE_VERSION;
}
