/* Forward passes. A kv_step is made once, with buffers for the largest batch, and is then begun and ended for
 * each pass. It belongs to one thread at a time; a pool may have several, such as one for each micro-batch.
 * The rules of kv/pool.h hold here too, and kv-step(3) lists the buffers.
 *
 * These calls put their work on `stream` and return. A steady decode step allocates nothing, and waits only
 * if the stream is megabytes of tables behind, or holds the last free pages. kv_step_append, _get_state and
 * _set_state read their sizes from the buffers, so a CUDA graph that has captured them serves any later pass
 * that is no larger; the step then takes that layer as written in every pass. */
#ifndef KV_STEP_H
#define KV_STEP_H

#include <kv/sequence.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kv_step kv_step;

/* Flags. The first five ask for buffers, which take time to keep up. */
#define KV_BLOCK_OFFSETS 1U /* TensorRT-LLM's tables and pool pointers; needs the order blkhn or blknh */
#define KV_BLOCK_TABLE 2U   /* vLLM's */
#define KV_CSR_TABLE 4U     /* FlashInfer's */
#define KV_GLM_POSITIONS 8U /* position_ids has two rows */
#define KV_HOST_OUTPUTS 16U /* on a GPU, logits and the decoder's buffers have host copies too */
#define KV_OWN_KERNELS 32U  /* the engine writes the pages and every state itself */
#define KV_ATTENTION 64U    /* for the calls of kv/attention.h; brings KV_BLOCK_TABLE with it */

typedef struct kv_step_options {
    size_t size;
    uint64_t flags;

    /* The most of each. */
    uint64_t requests; /* default 256 */
    uint64_t beams;    /* of a request; default 1 */
    uint64_t drafts;   /* tokens of a generation entry beyond its first; default 0 */
    uint64_t tokens;   /* of a step; default: 8,192, or what the generation entries can have if more */
    uint64_t window;   /* tokens that a sequence holds during a step; default: the pool's, up to 131,072 */
    uint64_t encoder_tokens; /* likewise */
    uint64_t slots;          /* of the decoder; default: as many as requests */

    uint64_t vocabulary;   /* padded; default 0, for no logits buffers */
    uint64_t logits_dtype; /* a kv_dtype; default KV_F32 */
    uint64_t logits_rows;  /* default: one for each token that the generation entries can have */
    uint64_t kept_steps;   /* of generation logits; default 0, for none */
} kv_step_options;

/* The pool must outlive the step. */
kv_status kv_step_create(kv_pool *pool, const kv_step_options *options, kv_step **step);

/* Aborts an open pass. The caller's streams must have finished with the buffers. */
void kv_step_destroy(kv_step *step);

/* A batch has an entry for each sequence. Each array has a value for each entry, unless it says otherwise,
 * and all but the first two may be NULL. */
typedef struct kv_step_plan {
    size_t size;
    size_t entries;
    const char *const *ids;
    const uint32_t *lengths; /* tokens to append, at least 1 */

    /* For each token, its parent among the sequence's uncommitted nodes, which are numbered from 0 over all
     * passes since the last commit; or -1 for the last committed token. The entries' tokens then await a
     * commit. */
    const int32_t *parents;

    /* Nonzero: an offer with KV_STREAM that is made during the pass includes the entry's tokens, and each
     * layer leaves as it is appended, set or marked. */
    const uint8_t *streams;

    /* The rest only shapes the buffers. */
    size_t contexts;                /* the first entries are chunks of prompts, and the others generate */
    const uint32_t *beams;          /* 0 starts a request; b is the beam after the previous entry's b - 1 */
    const uint32_t *slots;          /* the request's in the decoder; default: its index */
    const uint32_t *prompt_lengths; /* default: the length after the latest context chunk, or on arrival */
    const uint32_t *drafts;         /* how many of a context entry's tokens are drafts */
    const uint8_t *wants_logits;    /* nonzero: a context entry has logits for all of its tokens */
    const uint32_t *mask_positions; /* for GLM; default: that of the prompt's last token but one */

    /* In the pool's kind of memory: position ids for the generation entries' tokens, one after another, in
     * place of libkv's first row. They are read when `stream` gets there. */
    const int32_t *decoder_positions;

    /* Nonzero: the entry starts a generation request that is new to its slot, such as one that was received.
     * The slot is reset, as a context's is. */
    const uint8_t *joins;
} kv_step_plan;

/* Reserves the tokens' places, copies the shared pages that they fall in, and fills the buffers. Until the
 * pass ends, the sequences are to everyone else as they were, though kv_seq_get_pages lists the new pages. */
kv_status kv_step_begin(kv_step *step, const kv_step_plan *plan, void *stream);

/* Stores a layer's rows for all of the pass's tokens, in the order of the entries; under context parallelism,
 * it picks those of the rank. rows->tokens is at least the pass's, and any more are ignored. */
kv_status kv_step_append(kv_step *step, uint32_t layer, const kv_layer_rows *rows, void *stream);

/* These move a state, KV_STATE(layer, index), for each entry; or in a pass with parents, for each token. Each
 * is [heads, rows, dim] for the rank's heads, and they lie `stride` bytes apart, or for 0 one after another.
 * The first gives the state from before the pass, which for a node is that of its last ancestor from then;
 * the second takes the one after the entry, or the node. A state that is not set stays as it was. */
kv_status kv_step_get_state(kv_step *step, uint32_t state, void *values, uint64_t stride, void *stream);
kv_status kv_step_set_state(kv_step *step, uint32_t state, const void *values, uint64_t stride, void *stream);

/* Makes the tokens part of their sequences or trees, and frees what the windows have passed. It comes after
 * all work on the pass has been put on `stream`. KV_INVALID, and the pass stays open, if a layer was not
 * appended. */
kv_status kv_step_end(kv_step *step, void *stream);

/* Leaves every sequence as it was before the pass. */
kv_status kv_step_abort(kv_step *step, void *stream);

/* Between passes: of each sequence's tree, keeps the path to the node in `leaves`, or for -1 nothing. The
 * sequences may be any that have trees, in any order, and as many as a batch can have. */
kv_status kv_step_commit(kv_step *step, const char *const *ids, const int32_t *leaves, size_t count,
                         void *stream);

typedef enum kv_element { KV_INT32 = 101, KV_INT64 = 102 } kv_element;

/* The addresses and strides never change. The shape is that of the latest pass. For a batch that is padded,
 * lengths beyond the shape are 0, places and states' pages are -1, and bounds repeat the last. */
typedef struct kv_buffer {
    size_t size; /* set by the caller */
    const char *name;
    void *host;         /* NULL if there is no host copy */
    void *device;       /* for a host pool, the same */
    uint32_t element;   /* a kv_element or a kv_dtype */
    uint32_t is_output; /* the engine or its decoder writes it */
    uint64_t axes;
    uint64_t shape[4];
    uint64_t strides[4]; /* in elements */
} kv_buffer;

/* The buffers are numbered from 0. KV_NOT_FOUND past the last, or for a name that the step lacks. */
kv_status kv_step_list_buffer(const kv_step *step, size_t index, kv_buffer *buffer);
kv_status kv_step_find_buffer(const kv_step *step, const char *name, kv_buffer *buffer);

/* The rest are about the latest pass, be it open or ended. */

/* Copies the generation requests' slots of decoder_indirection_output to decoder_indirection_input. */
kv_status kv_step_pass_indirection(kv_step *step, void *stream);

/* Adds each request's logits for its next token to its slot of generation_logits. */
kv_status kv_step_gather_logits(kv_step *step, void *stream);

/* Copies an output, or cache_indirection, to its host copy. */
kv_status kv_step_download(kv_step *step, const char *name, void *stream);

#ifdef __cplusplus
}
#endif

#endif
