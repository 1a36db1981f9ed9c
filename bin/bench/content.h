/* Writes and checks a sequence in a rank's own pages. It uses the public strides and block tables, and none
 * of the code that moves the data. */
#ifndef KV_BIN_BENCH_CONTENT_H
#define KV_BIN_BENCH_CONTENT_H

#include <kv/kv.h>

struct content {
    kv_pool *pool;
    const kv_layout *layout;
    uint32_t rank;
    kv_memory_info memory;
    char *mirror; /* for a pool on a GPU, a copy of its memory that stands in for it here */
    const char *id;
    uint64_t seed;
    bool convertible; /* only values that every float dtype holds exactly, instead of any bits */
};

uint64_t scramble(uint64_t bits);
size_t width_of(kv_dtype dtype);

void write_content(const struct content *content);

/* The number of wrong values. */
uint64_t check_content(const struct content *content);

/* Leaves the pool empty, with its free pages in random order. */
void shuffle_pages(kv_pool *pool, const kv_layout *layout, uint64_t seed);

kv_layout *copy_of_layout(const kv_layout *layout);

/* A field of the layout's descriptor. */
int64_t layout_field(const kv_layout *layout, const char *path, int64_t fallback);

#endif
