/* Cache geometry from a Hugging Face config.json. */
#ifndef KV_LAYOUT_MODEL_H
#define KV_LAYOUT_MODEL_H

#include "layout/config.h"

/* The decoder's spellings come first, as for all of its sizes. */
#define KV_QUERY_HEAD_KEYS \
    KV_KEYS("decoder_attention_heads", "num_decoder_attention_heads", "decoder_num_attention_heads", \
            "num_attention_heads", "n_head", "num_heads", "n_heads", "attention_heads", "num_query_heads")

/* Sets the layers and the dtype from options->model. A size that the config lacks is an error unless
 * another option will supply it. */
kv_status kv_model_read(const kv_layout_options *options, kv_layout *layout);

/* The steps of that. The last sets the heads and their sizes for the selected layer, whose window it needs.
 */
kv_status kv_model_read_depth(const struct kv_config *config, uint64_t *depth);
kv_status kv_model_read_dtype(const struct kv_config *config, kv_dtype *dtype);
kv_status kv_model_read_attention(const struct kv_config *config, struct kv_layer *layer);

#endif
