// Strided copies that change the dtype. A row that needs a new scale is read twice, the second time from the
// multiprocessor's own cache: once for its peak, and once to narrow it.
#ifndef KV_KERNELS_CUDA_CONVERT_CUH
#define KV_KERNELS_CUDA_CONVERT_CUH

#include "cuda/packs.cuh"

constexpr uint32_t ROWS = KV_CUDA_ROWS_IN_FLIGHT;

// Threads beyond the job's last row have an empty one, so that whole warps reach the shuffles.
struct row {
    uint64_t at[2];
    uint64_t target_scale_at;
    uint32_t dim;
    float scale[2];
};

static __device__ __forceinline__ float load_scale(const kv_cuda_conversion &job, uint64_t at)
{
    return job.aligned ? __ldg(reinterpret_cast<const float *>(at))
                       : kv_float_of(static_cast<uint32_t>(load_unaligned(at, sizeof(float))));
}

static __device__ __forceinline__ row locate_row(const kv_cuda_conversion &job, const shifts &by,
                                                 uint32_t item)
{
    row found = {{job.rows.at[SOURCE] + by.rows[SOURCE], job.rows.at[TARGET] + by.rows[TARGET]},
                 job.scale_at[TARGET] + by.scales[TARGET],
                 item < job.rows.items ? job.dim : 0U,
                 {1, 1}};
    uint64_t source_scale_at = job.scale_at[SOURCE] + by.scales[SOURCE];
#pragma unroll 1
    for (uint32_t level = 0; level < job.rows.depth; level++) {
        uint64_t index = peel(job.rows, level, item);
        found.at[SOURCE] += index * job.rows.loops[level].stride[SOURCE];
        found.at[TARGET] += index * job.rows.loops[level].stride[TARGET];
        source_scale_at += index * job.scale_stride[level][SOURCE];
        found.target_scale_at += index * job.scale_stride[level][TARGET];
    }
    if (source_scale_at && found.dim)
        found.scale[SOURCE] = load_scale(job, source_scale_at);
    if (job.keeps_scales && found.dim)
        found.scale[TARGET] = load_scale(job, found.target_scale_at);
    return found;
}

// Calls use(i, first value, count, pack) for this thread's packs of each row, loading one of each row
// first.
template <class Use>
static __device__ __forceinline__ void for_each_pack(const kv_cuda_conversion &job, const row (&rows)[ROWS],
                                                     Use use)
{
    uint32_t lanes = 1U << job.lanes_shift;
    uint32_t width = width_of(job.dtype[SOURCE]);
#pragma unroll 1
    for (uint32_t first = (lane() & (lanes - 1)) * PACK; first < job.dim; first += lanes * PACK) {
        uint32_t count = min(PACK, job.dim - first);
        pack loaded[ROWS] = {};
#pragma unroll
        for (uint32_t i = 0; i < ROWS; i++)
            if (rows[i].dim)
                loaded[i] = load_pack(rows[i].at[SOURCE] + first * width, count * width, job.aligned);
#pragma unroll
        for (uint32_t i = 0; i < ROWS; i++)
            if (rows[i].dim)
                use(i, first, count, loaded[i]);
    }
}

static __device__ __forceinline__ void store_scale(const kv_cuda_conversion &job, const row &row)
{
    if (job.aligned)
        *reinterpret_cast<float *>(row.target_scale_at) = row.scale[TARGET];
    else
        store_unaligned(row.target_scale_at, sizeof(float), kv_bits_of(row.scale[TARGET]));
}

static __device__ __forceinline__ void choose_scales(const kv_cuda_conversion &job, row (&rows)[ROWS])
{
    float peak[ROWS] = {};
    for_each_pack(job, rows, [&](uint32_t i, uint32_t, uint32_t, const pack &loaded) {
        floats wide = widen(job.dtype[SOURCE], loaded, rows[i].scale[SOURCE]);
#pragma unroll
        for (float value : wide.value)
            peak[i] = fabsf(value) <= FLT_MAX ? fmaxf(peak[i], fabsf(value)) : peak[i];
    });

    uint32_t lanes = 1U << job.lanes_shift;
#pragma unroll
    for (uint32_t i = 0; i < ROWS; i++) {
        for (uint32_t distance = 1; distance < lanes; distance *= 2)
            peak[i] = fmaxf(peak[i], __shfl_xor_sync(WHOLE_WARP, peak[i], static_cast<int>(distance)));
        rows[i].scale[TARGET] = kv_scale_for(static_cast<kv_dtype>(job.dtype[TARGET]), peak[i]);
        if (rows[i].dim && (lane() & (lanes - 1)) == 0)
            store_scale(job, rows[i]);
    }
}

// A row that has the target's dtype and scale already keeps its bits.
static __device__ __forceinline__ pack convert_pack(const kv_cuda_conversion &job, const row &row,
                                                    const pack &loaded)
{
    if (job.dtype[SOURCE] == job.dtype[TARGET] && row.scale[SOURCE] == row.scale[TARGET])
        return loaded;
    floats wide = widen(job.dtype[SOURCE], loaded, row.scale[SOURCE]);
    if (job.keeps_scales) { // narrowing takes a scale of fp8 for a power of two, as libkv's own are
        float limit = kv_largest_code(static_cast<kv_dtype>(job.dtype[TARGET]));
#pragma unroll
        for (float &value : wide.value)
            value = isnan(value) ? value : kv_saturate(__fdiv_rn(value, row.scale[TARGET]), limit);
    }
    return narrow(job.dtype[TARGET], wide, job.keeps_scales ? 1 : row.scale[TARGET]);
}

static __device__ __forceinline__ void convert_tile(const kv_cuda_conversion &job, uint32_t tile,
                                                    const shifts &by = {})
{
    uint32_t side_by_side = KV_CUDA_WARP >> job.lanes_shift;
    row rows[ROWS];
#pragma unroll
    for (uint32_t i = 0; i < ROWS; i++)
        rows[i] = locate_row(job, by, (tile * ROWS + i) * side_by_side + (lane() >> job.lanes_shift));
    if (job.scale_at[TARGET] && !job.keeps_scales)
        choose_scales(job, rows);

    uint32_t width = width_of(job.dtype[TARGET]);
    for_each_pack(job, rows, [&](uint32_t i, uint32_t first, uint32_t count, const pack &loaded) {
        store_pack(rows[i].at[TARGET] + first * width, count * width, job.aligned,
                   convert_pack(job, rows[i], loaded));
    });
}

#endif
