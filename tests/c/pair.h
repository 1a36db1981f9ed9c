/* Two served pools for one model, and whole transfers between them, judged by the bytes in every rank. */
#ifndef KV_TESTS_PAIR_H
#define KV_TESTS_PAIR_H

#include "served.h"

struct pair {
    struct naive_model model;
    struct served source;
    struct served target;
    char lane[128]; /* of the last move; "" if there was nothing to carry */
};

/* These choose the model and the splits. The second is long enough for many chunks and slabs, in pages large
 * enough to leave without staging. */
void choose_random_pair(struct pair *pair, uint32_t most_ranks);
void choose_large_pair(struct pair *pair);

/* 100 tokens of two layers with four heads in bf16, split over `tp` ranks on `device`, which may be NULL. */
struct naive_pool small_split(uint32_t tp, uint32_t block, const char *device);

/* Serves the pools as "source" and "target", and writes the sequence "s" in the first. */
void start_pair(struct pair *pair, uint32_t copies);
void stop_pair(struct pair *pair);

/* Each moves "s", checks both pools, and clears the target. */
void move_by(struct pair *pair, const char *transport);
void move_by_file(struct pair *pair, const char *path);

/* With an RDMA adapter, a lane keeps several registered slots in flight. That code runs over TCP as well. */
void use_the_ring_of_rdma(const struct served *served);

#endif
