/* Jobs for a device's `adapt`, built by hand in its memory, and what they should give. */
#ifndef KV_TESTS_APPLY_JOBS_H
#define KV_TESTS_APPLY_JOBS_H

#include "attention/tensors.h"
#include "device/device.h"
#include "lora.h"

#define MOST_TASKS 8
#define ENTRIES 2

struct module {
    uint32_t in; /* 0 for no module */
    uint32_t out;
    uint32_t ranks[MOST_TASKS];
    uint32_t experts; /* or 0 */
    uint32_t heads;   /* with experts */
    bool x_has_heads;
};

struct plan {
    uint32_t rows[MOST_TASKS]; /* of each task, up to the first 0 */
    struct module modules[ENTRIES];
    kv_dtype dtype;
    kv_dtype x_dtype;
    kv_dtype y_dtype;
    uint32_t base_rows;   /* without an adapter */
    uint32_t cut_rows;    /* the last, which the operands have no room for */
    uint32_t spare_tiles; /* that most_tiles has beyond the count */
    uint32_t spare_rank;  /* that max_rank has beyond the highest */
    bool is_unaligned;    /* and operands have any spacing */
    bool has_nan;         /* in the first value of x */
};

struct matrix {
    struct mirror memory;
    float *values;
};

struct call {
    struct kv_lora_job job;
    struct matrix a[MOST_TASKS];
    struct matrix b[MOST_TASKS];
    struct mirror chosen;
    struct tensor x;
    struct tensor y;

    /* These are [tokens, heads, out]. A value that must stay as it is has no slack. */
    double *wanted;
    double *slack;
};

struct batch {
    kv_pool *pool;
    struct plan plan;
    uint32_t tasks;
    uint32_t rows;
    uint32_t *task_of_row; /* MOST_TASKS for none */
    struct mirror tables;
    struct mirror tiles;
    struct mirror tile_count;
    struct mirror order;
    struct mirror scratch;
    struct call calls[ENTRIES];
};

void batch_create(struct batch *batch, kv_pool *pool, const struct plan *plan);

/* Also checks the bytes after the scratch. */
void batch_free(struct batch *batch);

/* Applies a module to y as it was at first, and checks all of it. Returns y's values, to be freed. */
float *apply_and_check(const struct batch *batch, uint32_t entry, struct kv_device *device);

#endif
