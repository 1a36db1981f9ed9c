#include "transfer/copies.h"

void kv_put_tables(struct kv_message *message, const kv_pool *pool, const struct kv_sequence *snapshot)
{
    void *pages = kv_put_room(message, kv_tables_copy(pool, snapshot, NULL) * sizeof(uint32_t));
    kv_tables_copy(pool, snapshot, pages);
}

const uint32_t *kv_get_pages(struct kv_message *message, size_t *count)
{
    const uint32_t *pages = kv_get_bytes(message, count);
    *count /= sizeof *pages;
    return pages;
}

void kv_put_copy(struct kv_message *message, const kv_pool *pool, const struct kv_sequence *snapshot)
{
    kv_put_shape(message, &snapshot->shape, &pool->layout);
    kv_put_nonce(message, snapshot->origin);
    kv_put(message, snapshot->revision);
    kv_put(message, snapshot->indexed_tokens != KV_NEVER_INDEXED);
    kv_put_tables(message, pool, snapshot);
}

kv_status kv_get_copy(struct kv_message *message, kv_pool *pool, const char *id, const struct kv_ids *ids,
                      struct kv_sequence **sequence)
{
    struct kv_shape shape;
    size_t count;
    kv_get_shape(message, &shape, &pool->layout);
    shape.ids = ids ? *ids : shape.ids;
    struct kv_nonce origin = kv_get_nonce(message);
    uint64_t revision = kv_get(message);
    bool may_be_indexed = kv_get(message);
    const uint32_t *pages = kv_get_pages(message, &count);
    KV_TRY(kv_message_check(message));
    KV_TRY(kv_sequence_from_tables(pool, id, &shape, pages, count, sequence));
    (*sequence)->origin = origin;
    (*sequence)->revision = revision;
    (*sequence)->indexed_tokens = may_be_indexed ? 0 : KV_NEVER_INDEXED;
    return KV_OK;
}

void kv_put_key(struct kv_message *message, struct kv_proposal_key key)
{
    kv_put_nonce(message, key.origin);
    kv_put(message, key.publication);
    kv_put(message, key.revision);
    kv_put(message, key.tokens);
}

struct kv_proposal_key kv_get_key(struct kv_message *message)
{
    struct kv_proposal_key key = {.origin = kv_get_nonce(message)};
    key.publication = kv_get(message);
    key.revision = kv_get(message);
    key.tokens = kv_get(message);
    return key;
}
