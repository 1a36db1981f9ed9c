/* LoRA adapters as users have them, and the base model against which they are read. Neither needs a pool, and
 * neither ever changes, so threads may share them. kv-adapter(5) lists the files and the names. */
#ifndef KV_ADAPTER_H
#define KV_ADAPTER_H

#include <kv/layout.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kv_lora_model kv_lora_model;
typedef struct kv_adapter kv_adapter;

/* A linear layer that an adapter can change. Below 32, the numbers are TensorRT-LLM's. */
typedef enum kv_module {
    KV_ATTN_QKV = 0,
    KV_ATTN_Q = 1,
    KV_ATTN_K = 2,
    KV_ATTN_V = 3,
    KV_ATTN_DENSE = 4,
    KV_MLP_H_TO_4H = 5, /* before the activation: gate_proj */
    KV_MLP_4H_TO_H = 6,
    KV_MLP_GATE = 7, /* up_proj */
    KV_CROSS_ATTN_QKV = 8,
    KV_CROSS_ATTN_Q = 9,
    KV_CROSS_ATTN_K = 10,
    KV_CROSS_ATTN_V = 11,
    KV_CROSS_ATTN_DENSE = 12,
    KV_MOE_H_TO_4H = 13,
    KV_MOE_4H_TO_H = 14,
    KV_MOE_GATE = 15,
    KV_MOE_ROUTER = 16,
    KV_MLP_ROUTER = 17,
    KV_MLP_GATE_UP = 18,
    KV_SHARED_EXPERT_H_TO_4H = 19,
    KV_SHARED_EXPERT_4H_TO_H = 20,
    KV_SHARED_EXPERT_GATE = 21,
    KV_MAMBA_IN_PROJ = 22,
    KV_MAMBA_OUT_PROJ = 23,
    KV_MOE_LATENT_FC1 = 24,
    KV_MOE_LATENT_FC2 = 25,

    KV_ATTN_Q_A = 32, /* these four are MLA's */
    KV_ATTN_Q_B = 33,
    KV_ATTN_KV_A = 34,
    KV_ATTN_KV_B = 35,
    KV_MAMBA_X_PROJ = 36,
    KV_MAMBA_DT_PROJ = 37,
    KV_DELTA_NET_Z = 38, /* in_proj_z, and so on; its other two have Mamba's names */
    KV_DELTA_NET_B = 39,
    KV_DELTA_NET_A = 40,
    KV_DELTA_NET_BA = 41,
} kv_module;

/* "attn_qkv" and so on; NULL for any other value. */
const char *kv_module_name(kv_module module);
kv_status kv_module_parse(const char *name, kv_module *module);

/* What tensor parallelism divides: B's rows, A's columns, or nothing. */
typedef enum kv_tp_split { KV_SPLIT_NONE = 0, KV_SPLIT_OUT = 1, KV_SPLIT_IN = 2 } kv_tp_split;

#define KV_MOST_PARTS 8

/* The divided side is a row of parts, such as Q, K and V, and a rank has its share of each, in order. A
 * part is never cut within a head, and where there are more ranks than heads, several hold each. */
typedef struct kv_module_part {
    uint32_t length;
    uint32_t heads; /* 0: it may be cut anywhere */
} kv_module_part;

/* Of the whole model, and for one expert. */
typedef struct kv_module_shape {
    size_t size;
    uint32_t module; /* a kv_module */
    uint32_t first_layer;
    uint32_t layers; /* default: all from the first on */
    uint32_t in;
    uint32_t out;
    uint32_t experts;                    /* default 1 */
    uint64_t split;                      /* a kv_tp_split */
    kv_module_part parts[KV_MOST_PARTS]; /* default: one */

    /* How often the row of parts comes, as where each K/V head lies beside its queries; default 1. A rank has
     * whole groups, or if there are more ranks than groups, its share of each part of one. */
    uint64_t groups;
} kv_module_shape;

typedef struct kv_lora_model_options {
    size_t size;
    const char *model;             /* a config.json, its folder, or a preset's name */
    const kv_module_shape *shapes; /* in place of that; all have the same `size` */
    size_t shape_count;
    const char *modules; /* the only ones allowed, such as "attn_q,attn_v"; default: all */

    /* Of the pages: KV_F32, KV_F16 or KV_BF16. Default: the layout's; if that has 8 bits, the model's, or
     * else KV_BF16. */
    uint64_t dtype;
    uint64_t max_rank;     /* default 64 */
    uint64_t optimal_rank; /* a page has room for an adapter of this rank; default 8 */
} kv_lora_model_options;

/* The layout gives the layers and the parallel split, and is not kept. */
kv_status kv_lora_model_create(const kv_layout *layout, const kv_lora_model_options *options,
                               kv_lora_model **model);

/* From the descriptor of a pool that has an adapter cache. KV_DISABLED for any other. */
kv_status kv_lora_model_from_descriptor(const kv_descriptor *descriptor, kv_lora_model **model);
void kv_lora_model_free(kv_lora_model *model);

/* What one rank has of a module. A page is `slots_per_page` slots of `slot_values` values. */
typedef struct kv_module_info {
    size_t size; /* set by the caller */
    uint64_t in;
    uint64_t out;
    uint64_t experts;
    uint64_t split; /* a kv_tp_split; after KV_SPLIT_IN, the ranks' outputs are to be added up */
} kv_module_info;

typedef struct kv_lora_geometry {
    size_t size; /* set by the caller */
    uint64_t dtype;
    uint64_t slot_values;
    uint64_t slots_per_page;
    uint64_t page_bytes;
} kv_lora_geometry;

/* KV_NOT_FOUND if the rank does not hold that layer, or the layer has no such module. */
kv_status kv_lora_model_get_module(const kv_lora_model *model, uint32_t rank, uint32_t layer,
                                   kv_module module, kv_module_info *info);
kv_status kv_lora_model_get_geometry(const kv_lora_model *model, uint32_t rank, kv_lora_geometry *geometry);

typedef struct kv_adapter_options {
    size_t size;
    const char *skip; /* leaves out the tensors whose names match one of these shell patterns, "A,B" */
    const char *hash; /* "xxh3-128", the default, or "sha256", which nobody can make collide */
    uint64_t threads; /* default: the usable cores */
    double timeout;   /* seconds, for a pipe; default an hour */
} kv_adapter_options;

/* Reads and checks all of a folder, an archive, or one of the files in a folder; "-" is standard input. The
 * files are not needed afterwards. The model must outlive the adapter, and `model` and a cache's must be
 * alike. KV_MISMATCH or KV_UNSUPPORTED names any tensor that has no place in the model. */
kv_status kv_adapter_open(const kv_lora_model *model, const char *path, const kv_adapter_options *options,
                          kv_adapter **adapter);

/* One module of one layer, whole and in host memory. It adds scale * B * A to the module's weight. */
typedef struct kv_adapter_module {
    size_t size;
    uint32_t layer;
    uint32_t module;        /* a kv_module */
    uint32_t rank;          /* of the two matrices */
    uint32_t dtype;         /* KV_F32, KV_F16 or KV_BF16 */
    double scale;           /* default 1 */
    const void *a;          /* [experts, rank, in] */
    const void *b;          /* [experts, out, rank] */
    const void *magnitudes; /* DoRA's, [experts, out]; or NULL */
} kv_adapter_module;

/* Copies the values. All modules have the same `size`, and go into the pages in this order. */
kv_status kv_adapter_create(const kv_lora_model *model, const kv_adapter_module *modules, size_t count,
                            const kv_adapter_options *options, kv_adapter **adapter);

/* A cache that is still loading it keeps it for as long as that takes. */
void kv_adapter_free(kv_adapter *adapter);

/* Such as "xxh3-128:" and 32 digits, for kv_seq_options. It depends on every value and scale, and not on
 * the files' names or packing, the parallel split or the pages' dtype. Lives as long as the adapter. */
const char *kv_adapter_hash(const kv_adapter *adapter);

/* A descriptor whose `adapter` has the hash, the modules with their ranks, and the pages on each rank. */
kv_status kv_adapter_describe(const kv_adapter *adapter, kv_descriptor **descriptor);

/* The pages that it takes in either tier of a rank's cache. */
kv_status kv_adapter_count_pages(const kv_adapter *adapter, uint32_t rank, uint64_t *pages);

#ifdef __cplusplus
}
#endif

#endif
