/* A pool whose ranks are the benchmark's own children, as an engine's would be, so that it can look into
 * them. */
#ifndef KV_BIN_BENCH_RANKS_H
#define KV_BIN_BENCH_RANKS_H

#include "bench/bench.h"

struct ranks {
    kv_client *client;
    kv_layout *layout;
    bool on_gpu;
    uint32_t count;
    struct worker workers[];
};

enum order_kind {
    ORDER_WRITE,   /* creates and publishes the sequence too */
    ORDER_STORE,   /* the same, but does not publish it */
    ORDER_PREFILL, /* marks its layers at a pace, and publishes it; answers with the time of the last mark */
    ORDER_CHECK,   /* answers with the number of wrong values */
    ORDER_PRIVATE_BYTES, /* answers with the rank's resident memory outside its pool, staging included */
    ORDER_HEAP_BYTES,    /* with what it has allocated and not freed */
    ORDER_DESCRIPTORS,   /* answers with its open files */
    ORDER_PAGES_USED,
    ORDER_CPU_TIME, /* answers with the nanoseconds that libkv's threads have run */
    ORDER_EXIT,

    /* For ranks on GPUs. Plain copies are the driver's own, from one contiguous buffer to another. */
    ORDER_NAME_GPU,
    ORDER_UPLOAD, /* content is written and checked in a mirror of the pool */
    ORDER_DOWNLOAD,
    ORDER_ADD_PLAIN, /* answers with a handle, if the buffer is lent */
    ORDER_RESET_PLAIN,
    ORDER_RUN_PLAIN, /* answers with nanoseconds */
    ORDER_CHECK_PLAIN,
    ORDER_DROP_PLAIN,
};

enum plain_kind { PLAIN_LENT, PLAIN_FROM_PEER, PLAIN_FROM_HOST, PLAIN_TO_HOST };

struct answer {
    uint64_t number;
    char text[64];
};

struct order {
    enum order_kind kind;
    bool convertible;
    char id[32];
    uint64_t tokens;
    uint64_t seed;
    double begin; /* of a prefill */
    double seconds;

    enum plain_kind plain;
    uint64_t bytes;
    struct answer lent;
};

struct answers {
    uint64_t sum;
    uint64_t largest;
};

/* How the ranks serve; on loopback, unless this is changed. */
extern kv_server_options rank_serving;

/* The pool's free pages are shuffled. Takes over the layout. */
struct ranks *ranks_start(const char *name, kv_layout *layout, uint64_t tokens, const char *device);
struct answer ranks_ask(const struct ranks *ranks, uint32_t rank, const struct order *order);
struct answers ranks_order(const struct ranks *ranks, const struct order *order);

/* Its two halves. */
void ranks_tell(const struct ranks *ranks, const struct order *order);
struct answers ranks_hear(const struct ranks *ranks);
/* Does nothing to a host pool. */
void ranks_order_on_gpu(const struct ranks *ranks, enum order_kind kind);
void ranks_stop(struct ranks *ranks);

/* Of the calling process. */
uint64_t private_bytes(void);
uint64_t heap_bytes(void);
uint64_t open_files(void);

#endif
