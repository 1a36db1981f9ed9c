/* A pool's own copy of a sequence's token ids, with the hashes of their prefixes. Forks and snapshots share
 * one, and each has its own length within it; what any of them has never changes. */
#ifndef KV_PREFIX_TRANSCRIPT_H
#define KV_PREFIX_TRANSCRIPT_H

#include "layout/shape.h"
#include "prefix/index.h"

struct kv_transcript {
    unsigned references;
    uint32_t grain; /* the tokens from one hash to the next; 0 for no hashes */
    uint32_t capacity;
    uint32_t key_capacity;
    struct kv_ids ids;
    struct kv_block_key chain[]; /* of the sequence's identity, and then up to the end of each whole grain */
};

/* The fewest tokens whose multiples leave every rank with whole blocks. */
uint64_t kv_reuse_grain(const kv_layout *layout);

/* Adds to the shape's ids, which are those of *transcript, or none if that is NULL; it may be replaced. */
kv_status kv_transcript_extend(struct kv_transcript **transcript, struct kv_shape *shape, uint32_t grain,
                               const struct kv_ids *more);

/* These take NULL too. */
struct kv_transcript *kv_transcript_retain(struct kv_transcript *transcript);
void kv_transcript_release(struct kv_transcript *transcript);

#endif
