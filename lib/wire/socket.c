#include "wire/socket.h"

#include "base/files.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define SOCKET_FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)

kv_status kv_endpoint_parse(const char *text, struct kv_endpoint *endpoint)
{
    const char *colon = strrchr(text, ':');
    size_t length = colon ? (size_t)(colon - text) : 0;
    bool bracketed = length > 2 && text[0] == '[' && text[length - 1] == ']';
    size_t digits = colon ? strspn(colon + 1, "0123456789") : 0;
    unsigned long port = digits ? strtoul(colon + 1, NULL, 10) : 0;
    if (!length || length >= sizeof endpoint->host || !digits || colon[1 + digits] || port > UINT16_MAX)
        return kv_fail(KV_INVALID, "'%.100s' is not HOST:PORT with a port up to 65535", text);

    snprintf(endpoint->host, sizeof endpoint->host, "%.*s", (int)length - 2 * bracketed, text + bracketed);
    endpoint->port = (uint16_t)port;
    return KV_OK;
}

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

/* Keepalive ends idle connections to hosts that have vanished, within a minute. */
static void tune(int fd, bool tcp)
{
    if (!tcp) {
        set_option(fd, SOL_SOCKET, SO_SNDBUF, 1 << 20);
        return;
    }
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 30);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 10);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, 3);
}

void kv_limit_silence(int fd, int seconds)
{
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, seconds / 2);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, seconds / 8 + 1);
    set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 1000 * seconds);
}

/* An address holds only 107 bytes, so a longer path goes by way of its open folder. */
static int use_unix_path(int fd, const char *path, bool binding)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const char *name = strrchr(path, '/');
    int folder = -1;
    kv_copy_text(address.sun_path, sizeof address.sun_path, path);
    if (strlen(path) >= sizeof address.sun_path && name) {
        char folder_path[KV_PATH_BYTES];
        snprintf(folder_path, sizeof folder_path, "%.*s", (int)(name - path), path);
        folder = open(folder_path, O_PATH | O_DIRECTORY | O_CLOEXEC);
        snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d%s", folder, name);
    }

    const struct sockaddr *generic = (const struct sockaddr *)&address;
    int result = binding ? bind(fd, generic, sizeof address) : connect(fd, generic, sizeof address);
    int saved = errno;
    kv_close(&folder);
    errno = saved;
    return result;
}

static kv_status close_on_failure(kv_status status, int *fd)
{
    if (status)
        kv_close(fd);
    return status;
}

kv_status kv_listen_unix(const char *path, int *fd)
{
    /* The file takes its mode from the socket, so it is never open to others, whatever the umask. */
    *fd = socket(AF_UNIX, SOCK_STREAM | SOCKET_FLAGS, 0);
    if (*fd < 0 || fchmod(*fd, 0600) != 0 || use_unix_path(*fd, path, true) != 0 ||
        listen(*fd, SOMAXCONN) != 0)
        return close_on_failure(kv_fail_errno("cannot listen on %s", path), fd);
    return KV_OK;
}

static bool is_trusted(int fd)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
           (peer.uid == geteuid() || peer.uid == 0 || geteuid() == 0);
}

static kv_status connect_unix(int fd, const char *path, struct kv_deadline deadline)
{
    while (use_unix_path(fd, path, false) != 0) {
        if (errno == ENOENT || errno == ECONNREFUSED)
            return kv_fail(KV_PEER_LOST, "nothing listens on %s", path);
        if (errno != EAGAIN)
            return kv_fail_errno("cannot connect to %s", path);
        KV_TRY(kv_pause(5 * KV_MILLISECOND, deadline));
    }
    tune(fd, false);
    return is_trusted(fd) ? KV_OK : kv_fail(KV_DENIED, "%s belongs to another user", path);
}

kv_status kv_connect_unix(const char *path, struct kv_deadline deadline, int *fd)
{
    *fd = socket(AF_UNIX, SOCK_STREAM | SOCKET_FLAGS, 0);
    return *fd < 0 ? kv_fail_errno("socket") : close_on_failure(connect_unix(*fd, path, deadline), fd);
}

static kv_status resolve(const struct kv_endpoint *endpoint, struct addrinfo **addresses)
{
    char port[8];
    snprintf(port, sizeof port, "%u", endpoint->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int error = getaddrinfo(endpoint->host, port, &hints, addresses);
    if (error)
        return kv_fail(error == EAI_AGAIN ? KV_TIMEOUT : KV_NOT_FOUND, "cannot resolve %s: %s",
                       endpoint->host, gai_strerror(error));
    return KV_OK;
}

static kv_status connect_address(const struct addrinfo *address, struct kv_deadline deadline, int *fd)
{
    *fd = socket(address->ai_family, SOCK_STREAM | SOCKET_FLAGS, 0);
    if (*fd < 0 || (connect(*fd, address->ai_addr, address->ai_addrlen) != 0 && errno != EINPROGRESS))
        return kv_fail_errno("cannot connect");
    KV_TRY(kv_wait(*fd, POLLOUT, deadline));

    int error = 0;
    socklen_t size = sizeof error;
    getsockopt(*fd, SOL_SOCKET, SO_ERROR, &error, &size);
    tune(*fd, true);
    errno = error;
    return error ? kv_fail_errno("cannot connect") : KV_OK;
}

kv_status kv_connect_tcp(const struct kv_endpoint *endpoint, struct kv_deadline deadline, int *fd)
{
    struct addrinfo *addresses;
    KV_TRY(resolve(endpoint, &addresses));
    kv_status status = KV_PEER_LOST;
    for (const struct addrinfo *address = addresses; address && status; address = address->ai_next)
        status = close_on_failure(connect_address(address, deadline, fd), fd);
    freeaddrinfo(addresses);
    return status;
}

static bool numeric_host(const struct sockaddr *address, char host[KV_HOST_BYTES])
{
    socklen_t size = address->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
    return getnameinfo(address, size, host, KV_HOST_BYTES, NULL, 0, NI_NUMERICHOST) == 0;
}

/* How well an interface's address stands for the one that a socket is bound to; 0 for not at all. */
static int suitability(const struct ifaddrs *interface, const char *address, const char *bound)
{
    bool loopback = interface->ifa_flags & IFF_LOOPBACK;
    if (strcmp(bound, "0.0.0.0") != 0 && strcmp(bound, "::") != 0)
        return strcmp(address, bound) == 0 || (loopback && strncmp(bound, "127.", 4) == 0);
    bool link_local = strchr(address, '%');
    return link_local || !(interface->ifa_flags & IFF_RUNNING) ? 0 : loopback ? 1 : 2;
}

/* A wildcard is of no use to a peer, so it gives way to the first address that other hosts can reach. */
static kv_status find_interface(int family, struct kv_endpoint *endpoint, char device[IF_NAMESIZE])
{
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) != 0)
        return kv_fail_errno("cannot list the network interfaces");

    struct kv_endpoint bound = *endpoint;
    int best = 0;
    for (const struct ifaddrs *interface = interfaces; interface; interface = interface->ifa_next) {
        char address[KV_HOST_BYTES];
        if (!interface->ifa_addr || interface->ifa_addr->sa_family != family ||
            !numeric_host(interface->ifa_addr, address) ||
            suitability(interface, address, bound.host) <= best)
            continue;
        best = suitability(interface, address, bound.host);
        kv_copy_text(device, IF_NAMESIZE, interface->ifa_name);
        if (strncmp(bound.host, "127.", 4) != 0)
            kv_copy_text(endpoint->host, sizeof endpoint->host, address);
    }
    freeifaddrs(interfaces);
    return best ? KV_OK : kv_fail(KV_INVALID, "no network interface has the address %s", bound.host);
}

static kv_status listen_at(const struct addrinfo *address, struct kv_endpoint *endpoint,
                           char device[IF_NAMESIZE], int *fd)
{
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } bound = {0};
    socklen_t size = sizeof bound;

    *fd = socket(address->ai_family, SOCK_STREAM | SOCKET_FLAGS, 0);
    if (*fd >= 0)
        set_option(*fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (*fd < 0 || bind(*fd, address->ai_addr, address->ai_addrlen) != 0 || listen(*fd, SOMAXCONN) != 0 ||
        getsockname(*fd, &bound.any, &size) != 0 || !numeric_host(&bound.any, endpoint->host))
        return kv_fail_errno("cannot listen on %s:%u", endpoint->host, endpoint->port);
    endpoint->port = ntohs(address->ai_family == AF_INET ? bound.v4.sin_port : bound.v6.sin6_port);
    return find_interface(address->ai_family, endpoint, device);
}

kv_status kv_listen_tcp(struct kv_endpoint *endpoint, char device[IF_NAMESIZE], int *fd)
{
    struct addrinfo *addresses;
    KV_TRY(resolve(endpoint, &addresses));

    /* Of a name's addresses, IPv4 is the one that every peer and every UCX version can reach. */
    const struct addrinfo *chosen = addresses;
    while (chosen->ai_family != AF_INET && chosen->ai_next)
        chosen = chosen->ai_next;
    kv_status status = listen_at(chosen->ai_family == AF_INET ? chosen : addresses, endpoint, device, fd);
    freeaddrinfo(addresses);
    return close_on_failure(status, fd);
}

kv_status kv_accept(int listener, bool tcp, int *fd)
{
    *fd = accept4(listener, NULL, NULL, SOCKET_FLAGS);
    if (*fd < 0 && errno != EAGAIN && errno != ECONNABORTED)
        return kv_fail(KV_SYSTEM, "cannot accept a connection");
    if (*fd < 0 || (!tcp && !is_trusted(*fd)))
        return close_on_failure(kv_fail(KV_BUSY, "no connection to accept"), fd);
    tune(*fd, tcp);
    return KV_OK;
}

kv_status kv_wait_to_repeat(int fd, short events, struct kv_deadline deadline)
{
    if (errno == EPIPE || errno == ECONNRESET)
        return kv_fail(KV_PEER_LOST, "the connection was closed");
    return errno == EAGAIN || errno == EINTR ? kv_wait(fd, events, deadline)
                                             : kv_fail_errno("the connection failed");
}

bool kv_has_hung_up(int fd)
{
    struct pollfd watched = {.fd = fd, .events = POLLRDHUP};
    return poll(&watched, 1, 0) > 0;
}
