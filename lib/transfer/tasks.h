/* A pool's adapter caches as one: rank 0 stages a load, a pin or an eviction on every rank and commits it,
 * and in between a client writes each rank's share straight to that rank. */
#ifndef KV_TRANSFER_TASKS_H
#define KV_TRANSFER_TASKS_H

#include "lora/staged.h"
#include "transfer/round.h"

#define KV_LOAD_FLAGS (KV_LORA_PREFETCH | KV_LORA_REPLACE | KV_LORA_PIN)

enum kv_task_verb { KV_PIN_TASK, KV_UNPIN_TASK, KV_EVICT_TASK };

struct kv_awaited_row {
    char *next;
    uint64_t bytes; /* still to come */
};

/* One rank's part in a change. Once it is among the node's awaited shares, their lock guards the rest. */
struct kv_task_change {
    struct kv_node *node;
    struct kv_lora_change *staged;

    struct kv_list in_node;
    struct kv_nonce load;
    uint64_t bytes;
    uint64_t bytes_written;
    size_t next_row;
    struct kv_awaited_row rows[];
};

/* What the ranks had under an id before a change. */
struct kv_standing {
    uint32_t ranks;         /* that had the task */
    uint32_t lacking_rank;  /* one that had not, if there is any */
    uint64_t pages;         /* of all */
    bool has_other_weights; /* than `hash`, on some rank */
    char hash[KV_HASH_BYTES];
};

/* Rank 0's side of a load, from its staging to its end. */
struct kv_task_load {
    struct kv_round round;
    struct kv_nonce nonce;
    char task[KV_LABEL_BYTES];
    uint64_t pages;
    struct kv_standing before;
    json_t *victims; /* these two are sets, as the keys of an object */
    json_t *spared;
    bool is_open;
};

/* task_data.c: what a client asks of any rank. A manifest that was read stays inside the message. */
kv_handler kv_handle_write_share, kv_handle_get_manifest, kv_handle_read_row;
void kv_put_manifest(struct kv_message *message, const struct kv_lora_manifest *manifest);
kv_status kv_get_manifest(struct kv_message *message, const kv_lora_model *model,
                          struct kv_lora_manifest *manifest);
kv_status kv_node_check_lora(const struct kv_node *node);

/* Of a rank's share of the row; 0 for another stage's. */
uint64_t kv_share_of_row_bytes(const kv_lora_model *model, uint32_t rank, const struct kv_lora_row *row);

/* task_member.c: what rank 0 asks of every rank. */
kv_handler kv_handle_stage_load, kv_handle_stage_victims, kv_handle_check_load, kv_handle_stage_task,
    kv_handle_lora_usage;
void kv_task_change_end(struct kv_task_change *change, bool commits); /* accepts NULL */

/* Adds a rank's reply. If there is no hash yet, it takes that rank's. */
void kv_standing_add(struct kv_standing *standing, uint32_t rank, struct kv_message *reply);

/* task_load.c and task_admin.c: what is asked of rank 0. */
kv_handler kv_handle_begin_load, kv_handle_end_load;
kv_handler kv_handle_lora_model, kv_handle_describe_lora, kv_handle_change_task;
kv_status kv_task_load_end(struct kv_session *session, kv_status status);
kv_status kv_lora_ask_ranks(struct kv_round *round, bool with_tasks, json_t **lora);

/* Commits, unless the client has hung up. */
kv_status kv_commit_for(struct kv_session *client, struct kv_round *round);

/* The `task` of a descriptor; NULL when memory runs out. */
json_t *kv_task_to_json(const char *id, const char *outcome, const char *hash, uint64_t pages);

/* task_sum.c: a pool's `lora`, from an array of its ranks'; NULL when memory runs out. */
json_t *kv_lora_sum(const json_t *ranks);

#endif
