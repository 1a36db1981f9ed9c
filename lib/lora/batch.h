/* The inside of a batch: its tasks, and the plan that tells the kernels which rows are whose. */
#ifndef KV_LORA_BATCH_H
#define KV_LORA_BATCH_H

#include "lora.h"
#include "lora/cache.h"

/* An engine can be this many batches ahead of its stream before it has to wait. */
#define KV_PLANS_AHEAD 16
#define KV_NO_GROUP UINT32_MAX

/* The rows of one task. */
struct kv_lora_group {
    struct kv_content *content; /* to be trusted only while the seat has that tenancy */
    uint64_t tenancy;
    uint32_t seat;
    uint32_t rows;
    uint32_t next_row;
};

struct kv_lora_member {
    struct kv_lora_request *request; /* to be trusted only under the lock that found it */
    uint32_t group;
};

struct kv_lora_batch {
    kv_lora_cache *cache;
    kv_lora_batch_options most;
    struct kv_lora_member *members; /* one for each entry */
    struct kv_lora_group *groups;
    uint32_t group_count;
    uint32_t row_count;
    uint32_t tile_count;
    uint64_t modules; /* these two as a content's, for the tasks that have rows */
    uint64_t with_magnitudes;
    uint64_t captured_plain; /* the modules that a graph applies, and whose magnitudes nobody sees to */

    /* A plan is the count of tiles, the tiles and the rows. On a GPU it passes through the outbox, since the
     * stream may have yet to read the last one. */
    uint64_t rows_at;
    uint64_t plan_bytes;
    struct kv_arena plan;
    struct kv_arena outbox;
    uint64_t read_by[KV_PLANS_AHEAD]; /* moments */
    unsigned turn;
    struct kv_arena scratch;
};

#define KV_TILES_AT sizeof(struct kv_lora_tile)

/* That any batch with so many rows can have. */
uint32_t kv_lora_most_tiles(const kv_lora_batch *batch, uint64_t rows);

/* Makes the groups the plan of the work that follows on the stream. */
kv_status kv_lora_send_plan(kv_lora_batch *batch, const kv_lora_entry *entries, size_t count, void *stream);

#endif
