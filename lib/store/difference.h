/* Where two sequences of one geometry differ. Values are compared as float32, with their scales applied. */
#ifndef KV_STORE_DIFFERENCE_H
#define KV_STORE_DIFFERENCE_H

#include "plan/part.h"

struct kv_spot {
    bool is_set;
    uint32_t layer;
    kv_role role;
    uint64_t head;
    uint64_t token;
    uint64_t dim;
    float values[2];
};

/* It starts as all zeros, but for the model. */
struct kv_difference {
    const kv_layout *model;
    uint64_t compared;
    uint64_t differing;
    uint64_t not_finite; /* of those that differ, in either sequence; they have no error */
    struct kv_spot first;
    struct kv_spot largest;
    double largest_error;

    uint64_t unmatched; /* values that only one of the two retains */
    struct kv_spot first_unmatched;
    unsigned its_side;
};

struct kv_part_in_memory {
    struct kv_part part;
    char *buffer;
};

/* Both parts have these tokens of one layer. */
void kv_difference_compare(struct kv_difference *difference, const struct kv_part_in_memory *a,
                           const struct kv_part_in_memory *b, struct kv_range tokens);

/* Only one side, 0 or 1, has these. */
void kv_difference_skip(struct kv_difference *difference, unsigned side, uint32_t layer,
                        struct kv_range tokens);

/* The `diff` part of a descriptor; NULL when memory runs out. */
json_t *kv_difference_to_json(const struct kv_difference *difference);

/* Its `fields`: what else sets the two apart. Borrows the `seq` parts. */
json_t *kv_differing_fields(json_t *const seqs[2], const struct kv_ids *a, const struct kv_ids *b);

#endif
