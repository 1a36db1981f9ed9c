/* A step's named arrays, and the way from their host copies to a GPU. */
#ifndef KV_STEP_BUFFERS_H
#define KV_STEP_BUFFERS_H

#include "pool/pool.h"

#include <kv/step.h>
#include <string.h>

/* What an axis counts. Each from KV_N_TABLES on comes twice: for self-attention, and then for
 * cross-attention. */
enum kv_measure {
    KV_NO_AXIS,
    KV_N_TWO,
    KV_N_COUNTS,
    KV_N_ENTRIES,
    KV_N_ENTRY_BOUNDS,
    KV_N_TOKENS,
    KV_N_POSITION_ROWS,
    KV_N_STATES,
    KV_N_LAYERS,
    KV_N_REQUESTS,
    KV_N_CONTEXTS,
    KV_N_GENERATIONS,
    KV_N_GENERATION_ENTRIES,
    KV_N_SLOTS,
    KV_N_BEAMS,
    KV_N_WINDOW,
    KV_N_LOGITS,
    KV_N_VOCABULARY,
    KV_N_KEPT_STEPS,
    KV_N_TABLES,
    KV_N_BLOCKS = KV_N_TABLES + 2,
    KV_N_ALL_BLOCKS = KV_N_BLOCKS + 2,
    KV_MEASURES = KV_N_ALL_BLOCKS + 2
};

/* Likewise each from KV_POOL_POINTERS on. */
enum kv_buffer_id {
    KV_COUNTS,
    KV_REQUEST_TYPES,
    KV_QUERY_INDPTR,
    KV_PAST_LENGTHS,
    KV_PAST_KEY_VALUE_LENGTHS,
    KV_SEQUENCE_LENGTHS,
    KV_CONTEXT_LENGTHS,
    KV_ENCODER_LENGTHS,
    KV_POSITION_IDS,
    KV_LAYER_WINDOWS,
    KV_WINDOWS,
    KV_SINK_LENGTHS,
    KV_SLOT_MAPPING,
    KV_GAP_STARTS,
    KV_GAP_ENDS,
    KV_STATE_SOURCES,
    KV_STATE_TARGETS,
    KV_SLOTS,
    KV_SORTED_SLOTS,
    KV_SLOT_REMAPPING,
    KV_INDIRECTION_SOURCES,
    KV_INDIRECTION_TARGETS,
    KV_INDIRECTION_SIZES,
    KV_CACHE_INDIRECTION,
    KV_DECODER_INPUT,
    KV_DECODER_OUTPUT,
    KV_ZEROS,
    KV_LOGITS_COUNTS,
    KV_LOGITS_TOKENS,
    KV_LOGITS,
    KV_GATHERED_COUNTS,
    KV_GENERATION_LOGITS,
    KV_SIGHTS,
    KV_TABLE_ROWS,
    KV_SIGHT_NODES,
    KV_POOL_POINTERS,
    KV_LAYER_TABLES = KV_POOL_POINTERS + 2,
    KV_OFFSETS = KV_LAYER_TABLES + 2,
    KV_TABLE = KV_OFFSETS + 2,
    KV_PAGE_INDPTR = KV_TABLE + 2,
    KV_PAGE_INDICES = KV_PAGE_INDPTR + 2,
    KV_LAST_PAGE_LENGTHS = KV_PAGE_INDICES + 2,
    KV_LISTED_LENGTHS = KV_LAST_PAGE_LENGTHS + 2,
    KV_BUFFERS = KV_LISTED_LENGTHS + 2
};

/* The elements of KV_COUNTS. */
enum { KV_ENTRY_COUNT, KV_TOKEN_COUNT, KV_STATE_COUNT, KV_REQUEST_COUNT };

/* Beside the public flags, what a buffer may depend on. */
enum {
    KV_WITH_STATES = 1 << 8,
    KV_WITH_BEAMS = 1 << 9,
    KV_WITH_LOGITS = 1 << 10,
    KV_WITH_KEPT_LOGITS = 1 << 11,
    KV_WITH_CROSS = 1 << 12
};

struct kv_arena {
    char *host;
    uintptr_t device;
    uintptr_t host_on_device; /* where the GPU sees the host's copy, if that is pinned */
    uint64_t bytes;
};

#define KV_OUTBOX_PARTS 4

/* Pinned memory in which the GPU finds what a call has left for it. The host's copies cannot serve for that,
 * since they change again while the stream is behind. */
struct kv_outbox {
    struct kv_arena memory;
    uint64_t part_bytes;
    uint64_t used; /* of the current part */
    unsigned part;
    uint64_t read_by[KV_OUTBOX_PARTS]; /* moments */
};

struct kv_buffers {
    kv_pool *pool;
    uint64_t flags;
    kv_dtype logits_dtype;
    uint64_t most[KV_MEASURES];
    uint64_t now[KV_MEASURES];
    uint64_t before[KV_MEASURES]; /* while a pass is being begun, those of the previous one */

    void *host[KV_BUFFERS]; /* NULL, and 0, for one that the step lacks */
    uintptr_t device[KV_BUFFERS];
    struct kv_arena inputs;
    struct kv_arena outputs;
    struct kv_outbox outbox;
    uint64_t *stale; /* on a GPU, a bit for each line of the inputs that the host has changed */
};

/* buffers.c. The caller has set the first five fields, and destroys them even after a failure. */
kv_status kv_buffers_create(struct kv_buffers *buffers);
void kv_buffers_destroy(struct kv_buffers *buffers);

/* Pads the inputs that every pass fills anew, and notes that they have changed. */
void kv_buffers_finish_refilled(struct kv_buffers *buffers);

/* upload.c */

/* Zeroed, on the sides that are asked for; a host pool has one copy for both. */
enum { KV_ON_HOST = 1, KV_PINNED = 2, KV_ON_DEVICE = 4 };
kv_status kv_arena_create(struct kv_arena *arena, struct kv_device *device, unsigned sides);
void kv_arena_destroy(struct kv_arena *arena, struct kv_device *device);

#define KV_LINE_BYTES 256

static inline void kv_buffers_touch(struct kv_buffers *buffers, const void *at, uint64_t bytes)
{
    uint64_t offset = (uint64_t)((const char *)at - buffers->inputs.host);
    for (uint64_t line = offset / KV_LINE_BYTES;
         buffers->stale && bytes && line * KV_LINE_BYTES < offset + bytes; line++)
        buffers->stale[line / 64] |= (uint64_t)1 << line % 64;
}

static inline void kv_buffers_fill_with_minus_one(struct kv_buffers *buffers, void *at, uint64_t bytes)
{
    kv_buffers_touch(buffers, memset(at, 0xFF, bytes), bytes);
}

/* Brings the GPU's copy of the inputs up to date. */
kv_status kv_buffers_upload(struct kv_buffers *buffers, void *stream);

/* A list of copies from one place to another, in the outbox. */
struct kv_moves {
    int64_t *places[2];
    uintptr_t on_device[2];
    uint32_t count;
};

kv_status kv_moves_begin(struct kv_buffers *buffers, uint64_t most, void *stream, struct kv_moves *moves);

static inline void kv_moves_add(struct kv_moves *moves, uint64_t from, uint64_t to)
{
    moves->places[0][moves->count] = (int64_t)from;
    moves->places[1][moves->count++] = (int64_t)to;
}

/* Between two arrays whose places are rows of `dim` values. */
kv_status kv_moves_of_rows(struct kv_buffers *buffers, const struct kv_moves *moves, uintptr_t from,
                           uintptr_t to, uint64_t dim, kv_dtype dtype, void *stream);

/* Adjacent bytes, a multiple of 2. */
kv_status kv_stream_copy(struct kv_device *device, uintptr_t from, uintptr_t to, uint64_t bytes,
                         void *stream);

#endif
