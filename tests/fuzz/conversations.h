/* Two pools of two ranks each, all in this process, and what clients and engines may ask of them. */
#ifndef KV_TESTS_FUZZ_CONVERSATIONS_H
#define KV_TESTS_FUZZ_CONVERSATIONS_H

#include "fuzz/fuzz.h"

#define RANKS 2
#define TOKENS 21
#define PATIENCE 0.25 /* seconds, for the calls whose messages may be edited */

struct side {
    const char *name;
    kv_layout *layout;
    kv_lora_model *model;
    kv_pool *pools[RANKS];
    kv_lora_cache *caches[RANKS];
    kv_server *servers[RANKS];
    kv_client *client;
    uint64_t failures; /* of the conversation's calls */
};

/* The first pool has a sequence "s" of TOKENS tokens. */
typedef void conversation(struct side *a, struct side *b);
conversation transfer_by_shm, transfer_by_sockets, amend_offers, revise_sequences, pass_files, page_adapter,
    attach_engines, stream_layers, form_group;

kv_status fill(struct side *side, const char *id);

/* Calls `work` for both ranks at once. */
void on_both_ranks(void (*work)(struct side *side, uint32_t rank), struct side *side);

#endif
