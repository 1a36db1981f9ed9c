/* The order in which an index gives up its idle blocks. The calls are those of the index. */
#ifndef KV_PREFIX_EVICTION_H
#define KV_PREFIX_EVICTION_H

#include "prefix/index.h"

struct kv_evictor;

kv_status kv_evictor_create(uint32_t slots, enum kv_eviction eviction, struct kv_evictor **evictor);
void kv_evictor_destroy(struct kv_evictor *evictor);

void kv_evictor_add(struct kv_evictor *evictor, uint32_t slot);
void kv_evictor_use(struct kv_evictor *evictor, uint32_t slot);
void kv_evictor_hold(struct kv_evictor *evictor, uint32_t slot);
void kv_evictor_let_go(struct kv_evictor *evictor, uint32_t slot);
void kv_evictor_move(struct kv_evictor *evictor, uint32_t from, uint32_t to);
uint32_t kv_evictor_evict(struct kv_evictor *evictor);

#endif
