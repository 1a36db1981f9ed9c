/* Applying adapters on the host. */
#ifndef KV_DEVICE_LORA_HOST_H
#define KV_DEVICE_LORA_HOST_H

#include "cpu/lora/kernels.h"
#include "device/attention/host.h"

#include <stdatomic.h>

KV_HOST_OP(adapt);
KV_HOST_OP(adapt_scratch);

enum kv_lora_phase { KV_SHRINK, KV_EXPAND, KV_LORA_PHASES };

/* A group, and how the threads share it. */
struct kv_lora_share {
    struct kv_lora_group group;
    size_t first_task[KV_LORA_PHASES];
    uint32_t task_length[KV_LORA_PHASES]; /* in ranks, and in outputs */
    atomic_uint unshrunk;                 /* ranks */
};

/* groups.c. Sorts the rows that have weights into groups, in the job's scratch, and returns how many those
 * are. It sets only each share's `group`. */
size_t kv_lora_gather(const struct kv_lora_job *job, struct kv_lora_share **shares);

#endif
