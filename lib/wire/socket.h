/* Unix and TCP sockets. All of them are non-blocking and closed on exec. */
#ifndef KV_WIRE_SOCKET_H
#define KV_WIRE_SOCKET_H

#include "base/deadline.h"
#include "layout/comm.h"

#include <net/if.h>

/* "HOST:PORT" or "[IPV6]:PORT". */
kv_status kv_endpoint_parse(const char *text, struct kv_endpoint *endpoint);

/* Only the caller's user can connect. */
kv_status kv_listen_unix(const char *path, int *fd);

/* Replaces the endpoint's host and port by those at which peers can reach the socket, and names the network
 * device that has that address. */
kv_status kv_listen_tcp(struct kv_endpoint *endpoint, char device[IF_NAMESIZE], int *fd);

/* KV_PEER_LOST if nobody listens. */
kv_status kv_connect_unix(const char *path, struct kv_deadline deadline, int *fd);
kv_status kv_connect_tcp(const struct kv_endpoint *endpoint, struct kv_deadline deadline, int *fd);

/* KV_BUSY if there is no one to accept, or the caller is another user. */
kv_status kv_accept(int listener, bool tcp, int *fd);

/* Ends a TCP connection whose other host has been silent for about this long. */
void kv_limit_silence(int fd, int seconds);

/* After a call that has set errno: waits until it is worth repeating, or says why it is not. */
kv_status kv_wait_to_repeat(int fd, short events, struct kv_deadline deadline);

bool kv_has_hung_up(int fd);

#endif
