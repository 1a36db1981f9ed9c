/* A message is a row of 64-bit little-endian numbers and padded byte strings. Running out of memory while
 * writing one, or of fields while reading one, spoils it; reads then give zeros, and one check at the end
 * is enough. */
#ifndef KV_WIRE_MESSAGE_H
#define KV_WIRE_MESSAGE_H

#include "base/nonce.h"
#include "layout/comm.h"
#include "plan/part.h"

/* All zeros is an empty message. */
struct kv_message {
    char *data;
    size_t size;
    size_t capacity;
    size_t cursor;
    bool spoiled;
};

void kv_message_free(struct kv_message *message);

/* Empties it for reuse. */
struct kv_message *kv_message_reset(struct kv_message *message);

/* Makes it longer; NULL if that spoiled it. */
char *kv_message_extend(struct kv_message *message, size_t bytes);

kv_status kv_message_check(const struct kv_message *message);

void kv_put(struct kv_message *message, uint64_t number);
char *kv_put_room(struct kv_message *message, size_t count); /* for bytes to come; NULL if spoiled */
void kv_put_bytes(struct kv_message *message, const void *bytes, size_t count);
void kv_put_text(struct kv_message *message, const char *text);
void kv_put_json(struct kv_message *message, const json_t *object);
void kv_put_nonce(struct kv_message *message, struct kv_nonce nonce);
void kv_put_endpoint(struct kv_message *message, const struct kv_endpoint *endpoint);
void kv_put_share(struct kv_message *message, const struct kv_share *share);
void kv_put_scope(struct kv_message *message, const struct kv_scope *scope);
void kv_put_part(struct kv_message *message, const struct kv_part *part);
void kv_put_ids(struct kv_message *message, struct kv_ids ids);
void kv_put_shape(struct kv_message *message, const struct kv_shape *shape, const kv_layout *model);

/* Appends the fields of another message. */
void kv_put_all(struct kv_message *message, const struct kv_message *fields);

/* Bytes, text and a shape's token ids stay inside the message. Bytes are aligned to 8. */
uint64_t kv_get(struct kv_message *message);
uint32_t kv_get_at_most(struct kv_message *message, uint32_t most);
const void *kv_get_bytes(struct kv_message *message, size_t *count);
const char *kv_get_text(struct kv_message *message);
kv_status kv_get_json(struct kv_message *message, json_t **object);
struct kv_nonce kv_get_nonce(struct kv_message *message);
void kv_get_endpoint(struct kv_message *message, struct kv_endpoint *endpoint);
struct kv_share kv_get_share(struct kv_message *message, const kv_layout *model);
struct kv_scope kv_get_scope(struct kv_message *message);
struct kv_part kv_get_part(struct kv_message *message, const kv_layout *model, uint64_t buffer_bytes);
struct kv_ids kv_get_ids(struct kv_message *message, uint32_t tokens);
void kv_get_shape(struct kv_message *message, struct kv_shape *shape, const kv_layout *model);

/* The number of items that follow, each of at least one field. */
size_t kv_get_count(struct kv_message *message);

#endif
