/* A server's logger that never enters Python: libkv's threads must not wait for the GIL, nor run a collector
 * that calls libkv. Each line is one packet, after its level. It is dropped if the reader is far behind. */
#ifndef KVTOOLS_LOG_H
#define KVTOOLS_LOG_H

#include <kv/server.h>
#include <string.h>
#include <sys/socket.h>

static void log_to_socket(void *context, kv_log_level level, const char *line)
{
    unsigned char first = (unsigned char)level;
    struct iovec parts[] = {{&first, 1}, {(void *)line, strlen(line)}};
    struct msghdr packet = {.msg_iov = parts, .msg_iovlen = 2};
    (void)sendmsg((int)(intptr_t)context, &packet, MSG_DONTWAIT | MSG_NOSIGNAL);
}

#endif
