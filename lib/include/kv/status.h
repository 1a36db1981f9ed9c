/* How calls report failure. Everything here is thread-safe. */
#ifndef KV_STATUS_H
#define KV_STATUS_H

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum kv_status {
    KV_OK = 0,

    KV_INVALID = 1, /* a bad argument or malformed input */

    KV_NOT_FOUND = 10,   /* no such sequence, pool or file */
    KV_EXISTS = 11,      /* the id or name is taken */
    KV_MISMATCH = 12,    /* the two ends hold caches of different models */
    KV_LOSSY = 13,       /* the dtype would narrow, and the caller did not allow that */
    KV_EXPIRED = 14,     /* a ticket, tokens or a state are no longer there */
    KV_DAMAGED = 15,     /* data is cut short, or fails its checksum or digest */
    KV_UNSUPPORTED = 16, /* this build, machine or peer cannot do it */
    KV_DENIED = 17,      /* a wrong key, or missing permission */
    KV_TOO_LARGE = 18,   /* it would not fit even if nothing else were there */
    KV_NO_MEMORY = 19,
    KV_SYSTEM = 20, /* any other failure of the operating system */
    KV_CANCELLED = 21,
    KV_NOT_CACHED = 22, /* the task's adapter is not in the cache, and no weights came with the request */
    KV_DISABLED = 23,   /* the pool has no adapter cache, or no host tier */

    KV_FULL = 100, /* too few free pages at the moment */
    KV_BUSY = 101, /* something else has the sequence, ticket or task */
    KV_TIMEOUT = 102,
    KV_PEER_LOST = 103,
    KV_DEVICE_LOST = 104, /* a GPU has failed; its pool stops, and only a new process can use it again */
} kv_status;

/* A sentence about the calling thread's latest failure. Valid until that thread's next libkv call. */
const char *kv_last_error(void);

/* The constant's name, such as "KV_FULL". */
const char *kv_status_name(kv_status status);

/* Whether the same call may succeed later. */
bool kv_status_is_temporary(kv_status status);

const char *kv_version(void);

#ifdef __cplusplus
}
#endif

#endif
