#include "layout/shape.h"

#include "base/json_fields.h"
#include "base/options.h"
#include "layout/layout_json.h"

#include <inttypes.h>
#include <string.h>

kv_status kv_shape_init(struct kv_shape *shape, const kv_layout *layout, uint64_t tokens,
                        const kv_seq_options *options)
{
    kv_seq_options given;
    KV_READ_OPTIONS(given, options);
    if (given.first_position > KV_MAX_TOKENS)
        return kv_fail(KV_INVALID, "the first position is past the limit of %u", KV_MAX_TOKENS);

    *shape = (struct kv_shape){.identity.first_position = given.first_position};
    KV_TRY(kv_extent_set_window(&shape->extent, layout, given.window, given.sinks, 0));
    KV_TRY(kv_extent_grow(&shape->extent, layout, tokens, given.encoder_tokens));
    KV_TRY(kv_label_set(shape->identity.salt, "salt", given.salt));
    KV_TRY(kv_label_set(shape->identity.adapter, "adapter hash", given.adapter));
    KV_TRY(kv_ids_read(&shape->ids, given.token_ids, 0));
    return kv_shape_settle(shape, layout, given.dp_rank);
}

static kv_status check_known(const char *field, const char *theirs, const char *ours)
{
    if (*theirs && *ours && strcmp(theirs, ours) != 0)
        return kv_fail(KV_MISMATCH, "%s is '%s' for the sequence and '%s' for the pool", field, theirs, ours);
    return KV_OK;
}

kv_status kv_shape_settle(struct kv_shape *shape, const kv_layout *layout, kv_numbers dp_rank)
{
    struct kv_identity *identity = &shape->identity;
    KV_TRY(check_known("model_id", identity->model_id, layout->model_id));
    KV_TRY(check_known("keys", kv_keys_name(identity->keys), kv_keys_name(layout->keys)));
    if (*layout->model_id)
        kv_copy_text(identity->model_id, sizeof identity->model_id, layout->model_id);
    if (layout->keys)
        identity->keys = layout->keys;

    shape->dp_rank = layout->dp_rank;
    KV_TRY(kv_numbers_one(dp_rank, "dp_rank", &shape->dp_rank));
    if (shape->dp_rank >= layout->dp_size)
        return kv_fail(KV_INVALID, "dp_rank is %u, but the pool's dp_size is %u", shape->dp_rank,
                       layout->dp_size);
    return KV_OK;
}

/* The engine's sequence may be sent on, and must not then pass for one without a salt or an adapter. */
static kv_status check_kept(const char *field, const char *theirs, const char *ours)
{
    if (*theirs && strcmp(theirs, ours) != 0)
        return kv_fail(KV_MISMATCH, "%s is '%s' for the sender's sequence and '%s' for the engine's", field,
                       theirs, ours);
    return KV_OK;
}

static kv_status check_same(const char *field, uint64_t theirs, uint64_t ours)
{
    if (theirs != ours)
        return kv_fail(KV_MISMATCH,
                       "%s is %" PRIu64 " for the sender's sequence and %" PRIu64 " for the engine's", field,
                       theirs, ours);
    return KV_OK;
}

static kv_status check_extent(const struct kv_extent *theirs, const struct kv_extent *ours)
{
    KV_TRY(check_same("tokens", theirs->tokens, ours->tokens));
    KV_TRY(check_same("encoder_tokens", theirs->encoder_tokens, ours->encoder_tokens));
    KV_TRY(check_same("window", theirs->window, ours->window));
    KV_TRY(check_same("sinks", theirs->sinks, ours->sinks));
    KV_TRY(check_same("evicted_tokens", theirs->evicted, ours->evicted));
    for (size_t group = 0; group < KV_MAX_GROUPS; group++)
        KV_TRY(check_same("the first token of a windowed layer", theirs->first[group], ours->first[group]));
    return KV_OK;
}

/* Or later sequences would find these values under the engine's ids. */
static kv_status check_ids_agree(const struct kv_ids *theirs, const struct kv_ids *ours)
{
    uint64_t count = kv_min(theirs->count, ours->count);
    for (uint64_t token = 0; token < count; token++)
        if (kv_ids_at(theirs, token) != kv_ids_at(ours, token))
            return kv_fail(KV_MISMATCH,
                           "token %" PRIu64 " is %" PRId64 " for the sender's sequence and %" PRId64
                           " for the engine's",
                           token, kv_ids_at(theirs, token), kv_ids_at(ours, token));
    uint32_t keys = kv_ids_within(*ours, count).key_count;
    if (kv_ids_within(*theirs, count).key_count != keys ||
        (keys && memcmp(theirs->keys, ours->keys, keys * sizeof *ours->keys) != 0))
        return kv_fail(KV_MISMATCH, "the sender's sequence and the engine's have different extra keys");
    return KV_OK;
}

kv_status kv_shape_check_fits(const struct kv_shape *theirs, const struct kv_shape *ours)
{
    KV_TRY(check_extent(&theirs->extent, &ours->extent));
    KV_TRY(check_same("first_position", theirs->identity.first_position, ours->identity.first_position));
    KV_TRY(check_ids_agree(&theirs->ids, &ours->ids));
    KV_TRY(check_kept("adapter", theirs->identity.adapter, ours->identity.adapter));
    return check_kept("salt", theirs->identity.salt, ours->identity.salt);
}

json_t *kv_shape_to_json(const struct kv_shape *shape, const char *id)
{
    const struct kv_identity *identity = &shape->identity;
    json_t *seq = kv_json_with_label(json_object(), "id", id);
    seq = kv_json_with_count(seq, "tokens", shape->extent.tokens);
    seq = kv_json_with_nonzero(seq, "encoder_tokens", shape->extent.encoder_tokens);
    seq = kv_json_with_nonzero(seq, "window", shape->extent.window);
    seq = kv_json_with_nonzero(seq, "sinks", shape->extent.sinks);
    seq = kv_json_with_nonzero(seq, "evicted_tokens", shape->extent.evicted);
    seq = kv_json_with_label(seq, "model_id", identity->model_id);
    seq = kv_json_with_label(seq, "keys", kv_keys_name(identity->keys));
    seq = kv_json_with_label(seq, "adapter", identity->adapter);
    seq = kv_json_with_label(seq, "salt", identity->salt);
    seq = kv_json_with_nonzero(seq, "first_position", identity->first_position);
    seq = kv_json_with_nonzero(seq, "dp_rank", shape->dp_rank);
    struct kv_ids ids = kv_ids_within(shape->ids, shape->extent.tokens);
    return kv_json_with_nonzero(kv_json_with_nonzero(seq, "token_ids", ids.count), "extra_keys",
                                ids.key_count);
}
