/* A sequence's pages, as one process tells another of them. */
#ifndef KV_TRANSFER_COPIES_H
#define KV_TRANSFER_COPIES_H

#include "pool/tenant.h"
#include "wire/message.h"

void kv_put_tables(struct kv_message *message, const kv_pool *pool, const struct kv_sequence *snapshot);

/* Between a landlord and a tenant. The result is as that of kv_sequence_from_tables, and has the `ids` in
 * place of its own unless they are NULL. */
void kv_put_copy(struct kv_message *message, const kv_pool *pool, const struct kv_sequence *snapshot);
kv_status kv_get_copy(struct kv_message *message, kv_pool *pool, const char *id, const struct kv_ids *ids,
                      struct kv_sequence **sequence);

/* A list of pages, which stays inside the message. */
const uint32_t *kv_get_pages(struct kv_message *message, size_t *count);

void kv_put_key(struct kv_message *message, struct kv_proposal_key key);
struct kv_proposal_key kv_get_key(struct kv_message *message);

#endif
