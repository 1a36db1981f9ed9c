/* What rank 0 learns of the ranks as they join. */
#ifndef KV_SERVICE_GATHERING_H
#define KV_SERVICE_GATHERING_H

#include "service/server.h"

struct kv_gathering {
    struct kv_server *server;
    json_t *cache;
    struct kv_endpoint *endpoints;
    uint32_t *pids;
    char (*gpus)[KV_GPU_ID_BYTES];
    json_t *addresses;     /* NULL where they are the endpoints */
    json_t *loras;         /* each rank's; NULL without an adapter cache */
    const uint32_t *hosts; /* NULL if there is only one */
    struct kv_message message;
};

/* The pool's descriptor, once all have joined; NULL when memory runs out. */
json_t *kv_gathering_describe(const struct kv_gathering *gathering, struct kv_nonce instance);

#endif
