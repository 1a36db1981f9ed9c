/* The compound fields of messages. Reading one checks it, so that nothing after needs to distrust it. */
#include "wire/message.h"

static void get_text_into(struct kv_message *message, char *buffer, size_t size)
{
    kv_copy_text(buffer, size, kv_get_text(message));
}

static void get_label(struct kv_message *message, char label[KV_LABEL_BYTES])
{
    *label = '\0';
    if (kv_label_set(label, "label", kv_get_text(message)))
        message->spoiled = true;
}

static void put_range(struct kv_message *message, struct kv_range range)
{
    kv_put(message, range.first);
    kv_put(message, range.end);
}

static struct kv_range get_range(struct kv_message *message, uint32_t most)
{
    struct kv_range range;
    range.first = kv_get_at_most(message, most);
    range.end = kv_get_at_most(message, most);
    return range;
}

void kv_put_endpoint(struct kv_message *message, const struct kv_endpoint *endpoint)
{
    kv_put_text(message, endpoint->path);
    kv_put_text(message, endpoint->host);
    kv_put(message, endpoint->port);
}

void kv_get_endpoint(struct kv_message *message, struct kv_endpoint *endpoint)
{
    get_text_into(message, endpoint->path, sizeof endpoint->path);
    get_text_into(message, endpoint->host, sizeof endpoint->host);
    endpoint->port = (uint16_t)kv_get_at_most(message, UINT16_MAX);
}

void kv_put_share(struct kv_message *message, const struct kv_share *share)
{
    put_range(message, share->layers);
    const uint32_t numbers[] = {share->head_split,      share->head_index, share->dp_rank,
                                share->deal.hands,      share->deal.hand,  share->deal.run,
                                share->tokens_per_block};
    for (size_t i = 0; i < KV_COUNT(numbers); i++)
        kv_put(message, numbers[i]);
    kv_put(message, share->dtype);
    kv_put(message, share->has_fixed_scales);
}

struct kv_share kv_get_share(struct kv_message *message, const kv_layout *model)
{
    struct kv_share share = {.layers = get_range(message, KV_MAX_LAYERS)};
    uint32_t *const numbers[] = {&share.head_split,      &share.head_index, &share.dp_rank,
                                 &share.deal.hands,      &share.deal.hand,  &share.deal.run,
                                 &share.tokens_per_block};
    for (size_t i = 0; i < KV_COUNT(numbers); i++)
        *numbers[i] = kv_get_at_most(message, UINT32_MAX);
    share.dtype = kv_get_at_most(message, KV_LAST_DTYPE);
    share.has_fixed_scales = kv_get_at_most(message, 1);
    message->spoiled = message->spoiled || !kv_share_is_valid(&share, model);
    return share;
}

void kv_put_scope(struct kv_message *message, const struct kv_scope *scope)
{
    put_range(message, scope->layers);
    put_range(message, scope->tokens);
    kv_put(message, scope->roles);
    kv_put(message, scope->reused_tokens);
}

struct kv_scope kv_get_scope(struct kv_message *message)
{
    struct kv_scope scope;
    scope.layers = get_range(message, KV_MAX_LAYERS);
    scope.tokens = get_range(message, KV_MAX_TOKENS);
    scope.roles = kv_get_at_most(message, KV_ALL_ROLES);
    scope.reused_tokens = kv_get_at_most(message, KV_MAX_TOKENS);
    return scope;
}

void kv_put_part(struct kv_message *message, const struct kv_part *part)
{
    kv_put(message, part->layer);
    kv_put(message, part->dtype);
    put_range(message, part->tokens);
    for (kv_role role = 0; role < KV_ROLES; role++)
        kv_put(message, part->offsets[role]);
}

struct kv_part kv_get_part(struct kv_message *message, const kv_layout *model, uint64_t buffer_bytes)
{
    struct kv_part part = {.layer = kv_get_at_most(message, model->layer_count - 1)};
    part.dtype = kv_get_at_most(message, KV_LAST_DTYPE);
    part.tokens = get_range(message, KV_MAX_TOKENS);
    bool valid = part.dtype && kv_layer_has_cache(&model->layers[part.layer]);
    for (kv_role role = 0; valid && role < KV_ROLES; role++) {
        part.offsets[role] = kv_get(message);
        valid = kv_add(part.offsets[role], kv_part_role_bytes(&part, model, role)) <= buffer_bytes;
    }
    message->spoiled = message->spoiled || !valid;
    return part;
}

void kv_put_ids(struct kv_message *message, struct kv_ids ids)
{
    kv_put(message, ids.width == sizeof(int64_t));
    kv_put_bytes(message, ids.values, (size_t)ids.count * ids.width);
    kv_put_bytes(message, ids.keys, ids.key_count * sizeof *ids.keys);
}

struct kv_ids kv_get_ids(struct kv_message *message, uint32_t tokens)
{
    size_t bytes;
    size_t key_bytes;
    struct kv_ids ids = {.width = kv_get_at_most(message, 1) ? sizeof(int64_t) : sizeof(int32_t)};
    ids.values = kv_get_bytes(message, &bytes);
    ids.keys = kv_get_bytes(message, &key_bytes);
    ids.count = (uint32_t)kv_min(bytes / ids.width, tokens);
    ids.key_count = (uint32_t)kv_min(key_bytes / sizeof *ids.keys, KV_MAX_EXTRA_KEYS);
    if (bytes != (size_t)ids.count * ids.width || key_bytes != ids.key_count * sizeof *ids.keys ||
        kv_ids_check_keys(&ids, 0))
        message->spoiled = true;
    return message->spoiled ? (struct kv_ids){0} : ids;
}

void kv_put_shape(struct kv_message *message, const struct kv_shape *shape, const kv_layout *model)
{
    kv_put(message, shape->extent.tokens);
    kv_put(message, shape->extent.encoder_tokens);
    kv_put(message, shape->extent.window);
    kv_put(message, shape->extent.sinks);
    kv_put(message, shape->extent.evicted);
    for (uint32_t group = 0; group < model->group_count; group++)
        kv_put(message, shape->extent.first[group]);

    const struct kv_identity *identity = &shape->identity;
    kv_put_text(message, identity->model_id);
    kv_put_text(message, identity->adapter);
    kv_put_text(message, identity->salt);
    kv_put(message, identity->keys);
    kv_put(message, identity->first_position);
    kv_put(message, shape->dp_rank);
    kv_put_ids(message, kv_ids_within(shape->ids, shape->extent.tokens));
}

void kv_get_shape(struct kv_message *message, struct kv_shape *shape, const kv_layout *model)
{
    uint32_t tokens = kv_get_at_most(message, KV_MAX_TOKENS);
    shape->extent = (struct kv_extent){.tokens = tokens};
    shape->extent.encoder_tokens = kv_get(message);
    shape->extent.window = kv_get(message);
    shape->extent.sinks = kv_get(message);
    shape->extent.evicted = kv_get(message);
    for (uint32_t group = 0; group < model->group_count; group++)
        shape->extent.first[group] = kv_get_at_most(message, tokens);
    message->spoiled = message->spoiled || !kv_extent_is_valid(&shape->extent, model);

    struct kv_identity *identity = &shape->identity;
    get_label(message, identity->model_id);
    get_label(message, identity->adapter);
    get_label(message, identity->salt);
    identity->keys = kv_get_at_most(message, KV_KEYS_RAW);
    identity->first_position = kv_get_at_most(message, KV_MAX_TOKENS);
    shape->dp_rank = kv_get_at_most(message, model->dp_size - 1);
    shape->ids = kv_get_ids(message, tokens);
}
