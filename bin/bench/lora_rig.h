/* What the cases of kv-bench lora stand on: one rank's cache, and numbered adapters whose values are known.
 */
#ifndef KV_BIN_BENCH_LORA_RIG_H
#define KV_BIN_BENCH_LORA_RIG_H

#include "bench/bench.h"

#define LINEAR_MODULES 7
#define LORA_SCALE 2 /* alpha over the rank */

/* A linear layer that every adapter changes. */
struct linear {
    uint32_t layer;
    uint32_t kind; /* below LINEAR_MODULES */
    kv_module module;
    const char *peft_name;
    size_t in;
    size_t out;
};

struct rig {
    kv_lora_model *model;
    kv_pool *pool;
    kv_lora_cache *cache;
    kv_lora_batch *batch;
    int64_t gpu; /* current until the rig is destroyed; -1 for the host */
    void *stream;

    struct linear *linears;
    size_t linear_count;
    uint32_t rank; /* of all adapters; 0 if they differ */
    uint16_t *values;
};

/* For the model of the flags. It keeps at most `layers` layers, unless --layers says how many. */
struct rig *rig_create(const struct bench_settings *settings, uint32_t layers, uint32_t rank);

/* For a very small model, and adapters of several ranks. */
struct rig *rig_create_small(const struct bench_settings *settings);

/* With no device pages, a host pool has one tier, and a GPU as many pages as the host. */
void rig_open_cache(struct rig *rig, uint64_t host_pages, uint64_t device_pages, uint64_t rows);
void rig_destroy(struct rig *rig);

/* Waits for the work on its stream. */
void rig_finish(const struct rig *rig);

static inline float float_of(uint16_t bf16)
{
    union {
        uint32_t bits;
        float value;
    } wide = {(uint32_t)bf16 << 16};
    return wide.value;
}

/* In bf16, and enough for any matrix or row of the rig. Each seed has other values. */
const uint16_t *rig_values(const struct rig *rig, uint64_t seed);

enum matrix { MATRIX_A, MATRIX_B };

#define ADAPTER_RANKS 4 /* adapters whose numbers are this far apart have the same rank */

uint32_t adapter_rank(const struct rig *rig, uint32_t adapter);
const uint16_t *adapter_matrix(const struct rig *rig, uint32_t adapter, const struct linear *linear,
                               enum matrix matrix); /* without the scale */
kv_adapter *adapter_create(const struct rig *rig, uint32_t adapter);
uint64_t adapter_pages(const struct rig *rig, uint32_t adapter);
size_t adapter_bytes(const struct rig *rig, uint32_t adapter); /* of its values in the pages */

/* The number of wrong values that the table leads to. */
uint64_t adapter_check(const struct rig *rig, uint32_t adapter, const kv_lora_table *table);

struct task_id {
    char text[24];
};

struct task_id task_of(uint32_t adapter);

void rig_load(const struct rig *rig, uint32_t adapter);

/* Opens a cache that just holds so many adapters, loads them, and adds the requests from 0 on, which take the
 * adapters in turn. */
void rig_populate(struct rig *rig, uint32_t adapters, uint32_t requests, uint64_t rows);

#endif
