/* One rank's adapter cache on the suite's device, and short ways to call it. */
#ifndef KV_TESTS_LORA_RIG_H
#define KV_TESTS_LORA_RIG_H

#include "c/pool_memory.h"
#include "c/served.h"
#include "weights.h"

#include <kv/lora.h>

/* The default model has attn_q and attn_v in four layers, and a row of this rank fills a page. */
#define PAGE_RANK 8

#define SHAPES(array) .shapes = (array), .shape_count = COUNT(array)

struct setup {
    uint64_t host_pages;
    uint64_t device_pages;   /* 0 for the default */
    kv_lora_options options; /* sizes here come first */
    kv_lora_batch_options batch;

    const kv_module_shape *shapes; /* each is in all layers */
    size_t shape_count;
    uint32_t layers; /* a multiple of pp */
    uint32_t tp;
    uint32_t pp;
    uint32_t rank;
    kv_dtype dtype;
    uint64_t max_rank;
    uint64_t optimal_rank;
};

extern struct rig {
    struct setup setup;
    kv_lora_model *model;
    kv_lora_geometry geometry;
    kv_pool *pool;
    kv_lora_cache *cache;
    kv_lora_batch *batch;
    void *stream;
} rig;

#define open_rig(...) open_rig_as((struct setup){__VA_ARGS__})
void open_rig_as(struct setup setup);
int close_rig(void **state);
#define WITH_RIG(test) cmocka_unit_test_teardown(test, close_rig)

/* Takes the place of the rig's cache and batch. */
kv_status reopen_cache(kv_lora_options options);
void close_cache(void);

/* The rank's share of the model, worked out without the library. `side` is KV_SPLIT_IN or KV_SPLIT_OUT. */
const kv_module_shape *shape_of(uint32_t module);
uint32_t experts_of(const kv_module_shape *shape);
uint32_t share_length(const kv_module_shape *shape, kv_tp_split side);
uint32_t whole_index(const kv_module_shape *shape, kv_tp_split side, uint32_t index);
bool holds_layer(uint32_t layer);

/* Among a source's flags, this gives the weights as a path. They may be NULL. */
#define FROM_FILES ((uint64_t)1 << 63)

kv_status load(const char *task, struct weights *weights, uint64_t flags);
kv_status add(uint64_t request, const char *task, struct weights *weights, uint64_t flags);
void mark(uint64_t request, kv_request_state state);

/* A batch of one request with one row. Checks its table, if that succeeds. */
kv_status ensure(uint64_t request, const struct weights *expected, uint64_t flags);

/* A request comes, is ensured, and is done. */
void serve_once(const char *task, const struct weights *expected);

/* Returns when the background has nothing left to do. */
void settle(void);

kv_task_info task_info(const char *task);
kv_lora_info cache_info(void);

/* The tasks from "a" to "z" that have all of these states, such as "abd". */
#define assert_tasks(states, wanted) assert_string_equal(tasks_that_are(states).text, (wanted))
struct letters {
    char text[32];
};
struct letters tasks_that_are(uint64_t states);

#endif
