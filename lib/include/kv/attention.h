/* Attention for the queries of an open pass, over the pages as they lie. The step needs the flag
 * KV_ATTENTION, and kv-attention(3) says which keys a query sees.
 *
 * The rules of kv/step.h hold here too. A step's calls share its scratch memory, so they go on one stream, or
 * on streams that the engine orders. They allocate only when that must grow, so a CUDA graph can capture a
 * call that has been made once before; it then serves any pass that its operands have room for. */
#ifndef KV_ATTENTION_H
#define KV_ATTENTION_H

#include <kv/step.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kv_rope kv_rope;

typedef enum kv_rope_scaling {
    KV_ROPE_PLAIN = 0,
    KV_ROPE_LINEAR = 1,
    KV_ROPE_LLAMA3 = 2,
    KV_ROPE_YARN = 3,
    KV_ROPE_LONGROPE = 4,
} kv_rope_scaling;

#define KV_ROPE_INTERLEAVED 1U /* a pair is two adjacent values, and not one from each half */
#define KV_ROPE_UNTRUNCATED 2U /* YaRN's "truncate": false */

/* From `factor` on, these are the fields of a Hugging Face config's rope_parameters, with their defaults. As
 * there, a scaling ignores those that are not its own; but a factor without one is refused. */
typedef struct kv_rope_options {
    size_t size;
    uint64_t flags;
    uint64_t dim;     /* how many values of a head are rotated */
    uint64_t first;   /* where in the head they start */
    double theta;     /* default 10,000 */
    uint64_t scaling; /* a kv_rope_scaling */

    double factor; /* for LongRoPE, max_position_embeddings / original_length */
    uint64_t original_length;
    double attention_factor;
    double low_freq_factor;
    double high_freq_factor;
    double beta_fast;
    double beta_slow;
    double mscale;
    double mscale_all_dim;
    const double *short_factor; /* dim / 2 of each */
    const double *long_factor;  /* for an entry that has a position of original_length or more */
} kv_rope_options;

/* Any number of threads, steps and layers of the pool may share one. It must be destroyed before the pool. */
kv_status kv_rope_create(kv_pool *pool, const kv_rope_options *options, kv_rope **rope);
void kv_rope_destroy(kv_rope *rope);

#define KV_MOST_HEAD_DIM 576

/* [tokens, heads, dim] in the pool's kind of memory. The values of a row are adjacent, and rows do not
 * overlap. */
typedef struct kv_operand {
    void *base;
    uint64_t dtype; /* KV_F32, KV_F16 or KV_BF16 */
    uint64_t tokens;
    uint64_t heads;
    uint64_t dim;
    int64_t token_stride; /* in bytes; default: heads * head_stride */
    int64_t head_stride;  /* default: the bytes of a row */
} kv_operand;

/* A log-sum-exp is ln(sum of e^score), or with this flag log2(sum of e^score). A query that sees no key has
 * -INFINITY, and an output of zeros. */
#define KV_LSE_BASE_2 1U

/* A generation entry takes each committed token from the beam that cache_indirection names. */
#define KV_FOLLOW_INDIRECTION 2U

/* Each operand has at least the pass's tokens, in the order of the entries, and any more are ignored. The
 * heads are the rank's, and query head h uses key head h / (query heads / key heads). */
typedef struct kv_attention {
    size_t size;
    uint64_t flags;
    kv_operand queries;
    kv_operand keys; /* these two only for kv_attend_fused and kv_attend_chunk, and of one dtype */
    kv_operand values;
    kv_operand output; /* where there are no values, as in MLA, they are the first output.dim of each key */
    float *lse;        /* [tokens, query heads], or NULL */

    double scale;             /* a score is scale * q.k; default: 1 / sqrt(queries.dim) */
    double soft_cap;          /* unless 0, a score s becomes soft_cap * tanh(s / soft_cap) */
    const float *sink_logits; /* for each query head, one more score whose value is zeros; or NULL */

    /* Unless NULL, the queries and keys above are not yet rotated. The pages hold rotated keys; but if the
     * layout's keys are KV_KEYS_RAW, they are rotated each time that they are read. */
    const kv_rope *rope;
} kv_attention;

/* Appends the keys and values to the layer, and then does as kv_attend_pages. */
kv_status kv_attend_fused(kv_step *step, uint32_t layer, const kv_attention *attention, void *stream);

/* Over the layer's earlier tokens and those of the pass, which must have been appended. This serves absorbed
 * MLA, and a layer that shares the keys and values of `layer`. */
kv_status kv_attend_pages(kv_step *step, uint32_t layer, const kv_attention *attention, void *stream);

/* The two parts of that: over the earlier tokens alone; and over the pass's alone, which are taken from
 * `keys` and `values`, in any shape, and are not stored. */
kv_status kv_attend_past(kv_step *step, uint32_t layer, const kv_attention *attention, void *stream);
kv_status kv_attend_chunk(kv_step *step, uint32_t layer, const kv_attention *attention, void *stream);

/* Over the encoder tokens of KV_CROSS(layer). It takes no rope. */
kv_status kv_attend_encoder(kv_step *step, uint32_t layer, const kv_attention *attention, void *stream);

/* Turns `output` and `lse` into the result over their own keys and those of `other`, which has the same
 * shape. `flags` is 0 or KV_LSE_BASE_2. It needs no pass. */
kv_status kv_attention_merge(kv_pool *pool, const kv_operand *output, float *lse, const kv_operand *other,
                             const float *other_lse, uint64_t flags, void *stream);

#ifdef __cplusplus
}
#endif

#endif
