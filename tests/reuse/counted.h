/* Prompts whose ids count up, on the rig of one rank. A token's tag is its id. */
#ifndef KV_TESTS_REUSE_COUNTED_H
#define KV_TESTS_REUSE_COUNTED_H

#include "steps/tags.h"

#define REUSING(layers) "{" SMALL_PAGES ", 'block_reuse': true, 'layers': [" layers "]}"
#define FULL_LAYER "{" HEADS "}"
#define WINDOW_LAYER "{" HEADS ", 'window': 6}"
#define STATE_LAYER "{'kind': 'recurrent', " STATE "}"

/* Of up to 1,024 ids, which stay below that. */
kv_token_ids counting(uint32_t first_id, uint32_t count);
kv_seq_options options_with(const kv_token_ids *ids);

/* Each returns the prefix's tokens. */
uint64_t match_with(kv_seq_options options, uint64_t most_tokens);
uint64_t claim_with(const char *id, kv_seq_options options, uint64_t most_tokens);
uint64_t match(uint32_t first_id, uint32_t count);
uint64_t claim(const char *id, uint32_t first_id, uint32_t count, uint64_t most_tokens);

/* A pass that writes the tags from `first_tag` on in layer 0, and leaves the others as they are. The rig's
 * step has KV_OWN_KERNELS. */
void begin_tagged(const char *id, uint32_t tokens, uint32_t first_tag);
void compute(const char *id, uint32_t tokens, uint32_t first_tag);

/* Computes a whole prompt in one pass, and removes its sequence. */
void cache_prompt(uint32_t first_id, uint32_t count);

void remove_sequence(const char *id);
kv_status add_ids(const char *id, uint64_t first_token, uint32_t first_id, uint32_t count);

/* Once the rig's stream has caught up. */
kv_reuse_info reuse_info(void);

#endif
