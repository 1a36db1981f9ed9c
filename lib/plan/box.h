/* A box: a strided copy of rows, with a type conversion where the two dtypes differ. */
#ifndef KV_PLAN_BOX_H
#define KV_PLAN_BOX_H

#include "layout/dtype.h"

enum kv_axis {
    KV_AXIS_LAYER,
    KV_AXIS_PAIR, /* keys, then values */
    KV_AXIS_HEAD,
    KV_AXIS_REPEAT, /* runs of tokens that recur with the period of two context-parallel deals */
    KV_AXIS_TOKEN,
    KV_AXES
};

/* The scale ends hold one float32 a row. Each is used only if its side is converted from or to 8 bits, and
 * is all zeros otherwise. The target's scales are written, unless the box keeps them. */
enum kv_end_name { KV_SOURCE, KV_TARGET, KV_SOURCE_SCALE, KV_TARGET_SCALE, KV_ENDS };

/* Addresses are integers because they may belong to a device. Strides count bytes. */
struct kv_end {
    uintptr_t at;
    int64_t stride[KV_AXES];
};

/* The axes are logical. The device picks the order in which to walk them. */
struct kv_box {
    struct kv_end end[KV_ENDS];
    uint32_t count[KV_AXES];
    uint32_t dim;
    kv_dtype from;
    kv_dtype to;
    bool keeps_scales; /* values beyond their range saturate */
};

static inline bool kv_box_converts(const struct kv_box *box)
{
    return box->from != box->to || box->keeps_scales;
}

static inline uint64_t kv_box_bytes(const struct kv_box *box)
{
    uint64_t bytes = (uint64_t)box->dim * kv_dtype_bytes(box->from);
    for (int axis = 0; axis < KV_AXES; axis++)
        bytes *= box->count[axis];
    return bytes;
}

/* A box for one token at the start of page 0, which can be placed at any other. */
struct kv_strand {
    struct kv_box box;
    int64_t page_stride[KV_ENDS];
};

/* Where the planner sends its boxes. */
struct kv_sink {
    kv_status (*take)(struct kv_sink *sink, const struct kv_box *box);
    uint64_t box_bytes; /* the planner keeps boxes to about this size; 0 for that of a host thread's task */
};

#endif
