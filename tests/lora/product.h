/* The operands of one call of kv_lora_apply, and its result in float64. */
#ifndef KV_TESTS_LORA_PRODUCT_H
#define KV_TESTS_LORA_PRODUCT_H

#include "attention/tensors.h"
#include "rig.h"

struct product {
    uint32_t layer;
    kv_module module;
    uint32_t tokens;
    uint32_t heads; /* of y; default 1 */
    bool shares_x;  /* among them */
    kv_dtype dtype; /* default KV_F32 */
    enum spacing spacing;

    kv_lora_call call;
    struct tensor x;
    struct tensor y;
    struct mirror experts;
    float *inputs;
    float *before;
};

/* Draws random operands for the first fields, and uploads them. */
#define product_create(...) product_from((struct product){__VA_ARGS__})
struct product product_from(struct product product);
void product_free(struct product *product);

/* Any thread may call the rest, for a product of its own. */
void product_restore(const struct product *product);
kv_status product_apply(const struct product *product, kv_lora_batch *batch, void *stream);

/* The work must be done, or on the default stream. `weights` has those of each entry, or NULL. */
size_t count_wrong_outputs(const struct product *product, const kv_lora_entry *entries,
                           const struct weights *const *weights, size_t count);

/* Likewise, where all tokens are of one request. */
void assert_product(const struct product *product, const struct weights *weights);

#endif
