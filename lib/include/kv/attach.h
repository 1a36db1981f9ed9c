/* Attached pools: an engine maps one rank of a running pool, and works in its pages. The result serves the
 * calls that a created pool does, within the limits of kv-attach(3). */
#ifndef KV_ATTACH_H
#define KV_ATTACH_H

#include <kv/pool.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kv_attach_options {
    size_t size;
    uint32_t rank;
    uint32_t threads; /* these two as in kv_pool_options */
    uint64_t multiprocessors;
    double timeout; /* seconds for each request to the pool; default 60 */
} kv_attach_options;

/* The rank must be on this host, and its GPU visible to this process. What the engine has published stays in
 * the pool, and all else that it holds is released by kv_pool_destroy, or when this process ends. */
kv_status kv_pool_attach(const char *name, const kv_attach_options *options, kv_pool **pool);

#ifdef __cplusplus
}
#endif

#endif
