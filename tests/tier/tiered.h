/* One rank's pool with a host tier, on the suite's device; on a GPU, with an engine's stream. */
#ifndef KV_TESTS_TIER_TIERED_H
#define KV_TESTS_TIER_TIERED_H

#include "tier/tale.h"

#include <stdbool.h>

/* Layers, as layout_of takes them. */
#define FULL_LAYER "{'kv_heads': 2, 'head_dim': 8}"
#define WINDOWED_LAYER "{'kv_heads': 2, 'head_dim': 8, 'value_dim': 4, 'window': 16}"
#define LATENT_LAYER \
    "{'kind': 'mla', 'kv_heads': 1, 'head_dim': 24, 'value_dim': 0, 'indexer_dim': 16, " \
    "'indexer_quant_block': 8}"
#define CROSSING_LAYER "{'kv_heads': 2, 'head_dim': 8, 'cross': {'kv_heads': 2, 'head_dim': 4}}"
#define RECURRENT_LAYER \
    "{'kind': 'recurrent', 'states': [{'name': 'ssm', 'heads': 2, 'rows': 3, 'dim': 8, 'dtype': 'f32'}, " \
    "{'name': 'conv', 'heads': 2, 'rows': 5, 'dim': 4, 'dtype': 'bf16'}]}"
#define EVERY_LAYER WINDOWED_LAYER ", " RECURRENT_LAYER ", " CROSSING_LAYER ", " LATENT_LAYER

struct tiered_options {
    const char *layers;   /* default: FULL_LAYER */
    const char *dtype;    /* default: bf16 */
    const char *order;    /* default: blkhn */
    const char *parallel; /* its fields */
    uint32_t rank;
    uint32_t block;       /* default 4 */
    uint32_t tokens;      /* default 64 */
    uint32_t host_tokens; /* default 256 */
    bool without_tier;
    bool without_reuse;
    const char *eviction;
};

extern struct tiered {
    kv_pool *pool;
    void *stream;
    struct teller teller;
    kv_server *server;
    kv_client *client;
} tiered;

/* A group's set-up and tear-down. */
int start_tier_tests(void **state);
int stop_tier_tests(void **state);

/* Only on a GPU: nothing on the stream runs in between. */
void stall_stream(void);
void free_stream(void);

kv_status create_tiered(struct tiered_options options, kv_pool **pool);
void open_tiered_with(struct tiered_options options);
#define open_tiered(...) open_tiered_with((struct tiered_options){__VA_ARGS__})

/* For a pool of one rank. */
void serve_tiered(void);

/* A test's tear-down. It fails if clearing the pool leaves a page of either tier behind. */
int close_tiered(void **state);
#define WITH_TIERED(test) cmocka_unit_test_teardown(test, close_tiered)

kv_reuse_info tier_info(void);

/* Waits until the mover has nothing left to do, and does nothing to help it. */
void await_mover(void);

/* Takes every cached block out of the pool proper; and if no page is in use, spoils all of its memory. */
void evict_everything(void);

/* Claims a tale, checks what was found, and adds the rest of the tokens. */
kv_prefix tell(struct tale *tale, uint32_t tokens);

/* Likewise, for a tale that is removed again. */
kv_prefix tell_once(uint64_t theme, uint32_t tokens);

void pause_tale(const struct tale *tale);
void remove_tale(const struct tale *tale);

/* Resumes and checks it. */
void assert_comes_back(const struct tale *tale);

#endif
