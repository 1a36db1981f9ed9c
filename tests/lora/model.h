/* The rules of kv-lora(3), written down as plainly as possible. Each call returns the status that is due. */
#ifndef KV_TESTS_LORA_MODEL_H
#define KV_TESTS_LORA_MODEL_H

#include "lora/tier.h"
#include "weights.h"

#define TASKS 9
#define REQUESTS 10
#define NO_TASK (-1)

extern struct model {
    bool has_two_tiers;
    uint64_t clock;
    kv_tier_info tiers[KV_TIERS]; /* pages, loads and evictions */
    struct model_task {
        const struct weights *weights; /* with a row for each page */
        uint64_t used[KV_TIERS];       /* when; 0 if it is not there */
        bool is_pinned;
        bool is_reset;
    } tasks[TASKS];
    struct model_request {
        int task;
        kv_request_state state; /* 0 if the request is unknown */
    } requests[REQUESTS];
} model;

kv_status model_load(int task, const struct weights *weights, uint64_t flags);
kv_status model_add(uint64_t request, int task, const struct weights *weights, uint64_t flags);
kv_status model_mark(uint64_t request, int task, kv_request_state state);
kv_status model_ensure(const kv_lora_entry *entries, size_t count, uint64_t flags);
kv_status model_pin(int task, bool pinned);
kv_status model_evict(int task);
void model_reset(void);

const struct weights *model_weights_of(uint64_t request);
kv_task_info model_task_info(int task);
kv_tier_info model_tier_info(enum kv_tier_name tier); /* without the hits */

#endif
