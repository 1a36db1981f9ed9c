/* The inside of a kv_lora_model: the modules of each layer, and how they lie in each rank's pages. */
#ifndef KV_ADAPTER_MODEL_H
#define KV_ADAPTER_MODEL_H

#include "layout/share.h"

#include <jansson.h>
#include <kv/adapter.h>

#define KV_MODULE_END 42
#define KV_NO_COLUMN UINT8_MAX
#define KV_MAX_LORA_RANK 1024
#define KV_MAX_FEATURES (1U << 20) /* of a module's input or output */
#define KV_MAX_EXPERTS 4096

typedef uint64_t kv_module_set;

#define KV_MODULE_BIT(module) ((kv_module_set)1 << (module))
#define KV_ALL_MODULES (KV_MODULE_BIT(KV_MODULE_END) - 1)

/* Such as "attn_q,attn_v". */
struct kv_modules_text {
    char text[768];
};

struct kv_modules_text kv_modules_text(kv_module_set modules);
kv_status kv_modules_parse(const char *list, kv_module_set *modules);

/* One module of one layer. `in` is 0 where the layer has none such. */
struct kv_site {
    uint32_t in;
    uint32_t out;
    uint32_t experts;
    kv_tp_split split;
    uint32_t groups;
    uint32_t part_count;
    kv_module_part parts[KV_MOST_PARTS];

    /* Few adapters have experts, or both the fused and the separate form of a module. Unless the caller has
     * named them, they do not count toward the room that a page has for the optimal rank. */
    bool is_rare;
};

bool kv_sites_equal(const struct kv_site *a, const struct kv_site *b, size_t count);

/* One allocation without pointers, so memcpy copies one. */
struct kv_lora_model {
    size_t bytes;
    kv_layout layout;
    kv_dtype dtype;
    uint32_t max_rank;
    uint32_t optimal_rank;

    /* What it takes to understand an adapter's tensors, and the allowed sites do not show. */
    bool is_gated;            /* so up_proj is the gate's partner */
    bool interleaves_experts; /* their gate_up_proj has the outputs of gate and up in turns */

    uint32_t columns; /* the modules that any layer has, in ascending order */
    uint32_t module_of[KV_MODULE_END];
    uint8_t column_of[KV_MODULE_END];
    struct kv_site sites[]; /* [layout.depth, columns] */
};

kv_status kv_lora_model_copy(const kv_lora_model *model, kv_lora_model **copy);

/* Of the layouts, only the layers' number and the parallel split count. */
bool kv_lora_model_equal(const kv_lora_model *a, const kv_lora_model *b);

/* The `lora.model` of a descriptor; NULL when memory runs out. */
json_t *kv_lora_model_to_json(const kv_lora_model *model);

/* NULL if the model has none such. */
const struct kv_site *kv_site_find(const kv_lora_model *model, uint32_t layer, uint32_t module);

/* `count` of the whole module's inputs or outputs from `whole` on are the rank's from `local` on. */
struct kv_lora_stretch {
    uint32_t whole;
    uint32_t local;
    uint32_t count;
};

struct kv_lora_side {
    uint32_t length;
    uint32_t stretch_count;
    struct kv_lora_stretch stretches[KV_MOST_PARTS];
};

/* What a rank has of a site, for each expert. */
struct kv_lora_cut {
    struct kv_lora_side in;
    struct kv_lora_side out;
    uint32_t experts;
};

/* The model's layers that a rank holds. */
struct kv_range kv_lora_layers_of(const kv_lora_model *model, uint32_t rank);

/* Whether the layout's ranks can divide the site among them. */
kv_status kv_site_check_division(const struct kv_site *site, const kv_layout *layout, uint32_t module);

/* False if the rank does not hold the layer, or the model has no such site. */
bool kv_site_cut(const kv_lora_model *model, uint32_t rank, uint32_t layer, uint32_t module,
                 struct kv_lora_cut *cut);

struct kv_lora_paging {
    struct kv_range layers; /* the model's */
    uint64_t slot_values;
    uint64_t slots_per_page;
    uint64_t page_bytes;
    uint64_t widest; /* the values at rank 1 of the largest module that is not rare */
};

struct kv_lora_paging kv_lora_paging_of(const kv_lora_model *model, uint32_t rank);

/* An adapter's part in one site, without its values. */
struct kv_lora_row {
    uint32_t layer;
    uint32_t module;
    uint32_t rank;
    uint32_t flags; /* KV_LORA_NORMALISED, and this: */
};

#define KV_ROW_HAS_MAGNITUDES (1U << 31)

/* Whether rows that came from outside are ones that the model can have, each site at most once. */
kv_status kv_lora_rows_check(const kv_lora_model *model, const struct kv_lora_row *rows, size_t count);

/* A rank keeps a row as A, B and any magnitudes, one after another, from the start of a slot. */
struct kv_spot {
    uint32_t page; /* among the task's */
    uint32_t slot;
    uint32_t slots; /* 0 for another stage's row */
    uint64_t a_values;
    uint64_t b_values;
    uint64_t magnitudes;
};

/* Places rows in their order, never across pages, and returns the pages: at least one. `spots` may be NULL.
 */
uint32_t kv_lora_rows_place(const kv_lora_model *model, uint32_t rank, const struct kv_lora_row *rows,
                            size_t count, struct kv_spot *spots);

/* The same, in pages of any geometry in which each row fits. */
uint32_t kv_lora_rows_place_in(const kv_lora_model *model, uint32_t rank, const struct kv_lora_paging *paging,
                               const struct kv_lora_row *rows, size_t count, struct kv_spot *spots);

#endif
