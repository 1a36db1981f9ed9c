/* A client drawing sequences out of its pool, one at a time and part by part. The ranks work ahead of it. */
#ifndef KV_SERVICE_DRAWING_H
#define KV_SERVICE_DRAWING_H

#include "service/slabs.h"

/* All zeros is none. */
struct kv_drawing {
    struct kv_slabs slabs;
    struct kv_claim claim; /* has the sequence's shape */
    struct kv_part_walk walk;
    struct kv_part parts[KV_SLABS];
    uint64_t asked; /* turns */
    uint64_t given;
    uint64_t bytes;            /* of this sequence so far */
    struct kv_outcome outcome; /* of all */
};

/* Within a call. The drawing is to be closed even after a failure, which the second passes through. */
kv_status kv_drawing_open(struct kv_drawing *drawing, kv_client *client, struct kv_deadline deadline);
kv_status kv_drawing_close(struct kv_drawing *drawing, kv_status status);

kv_status kv_drawing_begin(struct kv_drawing *drawing, const char *id, uint32_t dp_rank, uint64_t flags);

/* The buffer is good until the next call, and has KV_PART_HEADROOM to spare. Only the empty part at the end
 * confirms that the others were the sequence's. */
kv_status kv_drawing_next(struct kv_drawing *drawing, struct kv_part *part, char **buffer);

/* Unpins the sequence, and removes it if it was begun with KV_MOVE. */
kv_status kv_drawing_finish(struct kv_drawing *drawing);

#endif
