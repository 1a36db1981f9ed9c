/* Turns boxes into the kernels' jobs. */
#include "device/cuda/gpu.h"
#include "device/nest.h"

#define WIDEST_ACCESS 16
#define MOST_ITEMS (1U << 30)

static uint8_t log2_rounded_up(uint64_t number)
{
    return number > 1 ? (uint8_t)(64 - __builtin_clzll(number - 1)) : 0;
}

/* The multiplier is Granlund and Montgomery's, for division by an invariant integer. */
static void add_loop(struct kv_cuda_copy *job, uint64_t count, int64_t source_stride, int64_t target_stride)
{
    uint8_t shift = log2_rounded_up(count);
    uint64_t excess = ((uint64_t)1 << shift) - count;
    uint32_t magic = (uint32_t)(count > 1 ? (excess << 32) / count : 0) + 1;
    job->shift[job->depth] = shift;
    job->loops[job->depth++] = (struct kv_cuda_loop){{source_stride, target_stride}, (uint32_t)count, magic};
}

static kv_status add_nest(struct kv_cuda_copy *job, const struct kv_box *box, const struct kv_nest *nest,
                          uint64_t items_in_a_run, uint32_t items_in_a_tile)
{
    uint64_t items = items_in_a_run;
    for (const struct kv_loop *loop = nest->loops; loop < nest->loops + nest->depth; loop++) {
        items = kv_multiply(items, loop->count);
        if (loop->count > 1)
            add_loop(job, loop->count, loop->stride[KV_SOURCE], loop->stride[KV_TARGET]);
    }
    if (items > MOST_ITEMS)
        return kv_fail(KV_TOO_LARGE, "a page is too large for the GPU's kernels; lower --block");
    job->at[0] = box->end[KV_SOURCE].at;
    job->at[1] = box->end[KV_TARGET].at;
    job->items = (uint32_t)items;
    job->tiles.end = (uint32_t)kv_divide_up(items, items_in_a_tile);
    return KV_OK;
}

/* Every address of one end is a multiple of the lowest bit that is set in this. */
static uint64_t alignment_bits(const struct kv_box *box, const struct kv_nest *nest, enum kv_end_name end)
{
    uint64_t bits = box->end[end].at;
    for (unsigned level = 0; level < nest->depth; level++)
        bits |= (uint64_t)nest->loops[level].stride[end];
    return bits;
}

kv_status kv_cuda_copy_job(const struct kv_box *box, const uint64_t shifts[KV_ENDS], struct kv_cuda_copy *job)
{
    struct kv_nest nest;
    kv_nest_of(box, false, &nest);
    uint64_t run_bytes = nest.run * kv_dtype_bytes(box->from);
    uint64_t bits = WIDEST_ACCESS | run_bytes | shifts[KV_SOURCE] | shifts[KV_TARGET] |
                    alignment_bits(box, &nest, KV_SOURCE) | alignment_bits(box, &nest, KV_TARGET);
    int item_shift = __builtin_ctzll(bits);

    job->depth = 0;
    job->item_bytes = (uint16_t)(1U << item_shift);
    add_loop(job, run_bytes >> item_shift, job->item_bytes, job->item_bytes);
    return add_nest(job, box, &nest, run_bytes >> item_shift, KV_CUDA_WARP * KV_CUDA_COPIES_IN_FLIGHT);
}

static bool is_in_aligned_packs(const struct kv_box *box, const uint64_t shifts[KV_ENDS],
                                const struct kv_nest *nest)
{
    const uint64_t units[KV_ENDS] = {kv_min(WIDEST_ACCESS, KV_CUDA_PACK * kv_dtype_bytes(box->from)),
                                     kv_min(WIDEST_ACCESS, KV_CUDA_PACK * kv_dtype_bytes(box->to)),
                                     sizeof(float), sizeof(float)};
    bool aligned = box->dim % KV_CUDA_PACK == 0;
    for (enum kv_end_name end = 0; end < KV_ENDS; end++)
        aligned = aligned && ((alignment_bits(box, nest, end) | shifts[end]) & (units[end] - 1)) == 0;
    return aligned;
}

kv_status kv_cuda_conversion_job(const struct kv_box *box, const uint64_t shifts[KV_ENDS],
                                 struct kv_cuda_conversion *job)
{
    struct kv_nest nest;
    kv_nest_of(box, true, &nest);
    for (int side = 0; side < 2; side++) {
        job->scale_at[side] = box->end[KV_SOURCE_SCALE + side].at;
        for (unsigned level = 0; level < nest.depth; level++)
            job->scale_stride[level][side] = nest.loops[level].stride[KV_SOURCE_SCALE + side];
    }
    job->dim = (uint16_t)box->dim;
    job->dtype[0] = (uint8_t)box->from;
    job->dtype[1] = (uint8_t)box->to;
    job->lanes_shift = log2_rounded_up(kv_min(KV_CUDA_WARP, kv_divide_up(box->dim, KV_CUDA_PACK)));
    job->keeps_scales = box->keeps_scales;
    job->aligned = is_in_aligned_packs(box, shifts, &nest);
    job->rows.depth = 0;
    return add_nest(&job->rows, box, &nest, 1, (KV_CUDA_WARP >> job->lanes_shift) * KV_CUDA_ROWS_IN_FLIGHT);
}
