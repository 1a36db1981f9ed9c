#include "layout/ids.h"

#include "base/options.h"
#include "layout/layout.h"

#include <inttypes.h>

_Static_assert(sizeof(kv_extra_key) == 40, "files hold extra keys as they lie in memory");

kv_status kv_ids_check_keys(const struct kv_ids *ids, uint64_t first_token)
{
    uint64_t end = first_token + ids->count;
    for (uint32_t i = 0; i < ids->key_count; i++) {
        uint64_t token = ids->keys[i].token;
        if (token < first_token || token >= end)
            return kv_fail(KV_INVALID,
                           "extra key %u is for token %" PRIu64 ", and the ids are those from %" PRIu64
                           " up to %" PRIu64,
                           i, token, first_token, end);
        if (i > 0 && token < ids->keys[i - 1].token)
            return kv_fail(KV_INVALID,
                           "extra key %u is for token %" PRIu64 ", and follows one for a later token", i,
                           token);
    }
    return KV_OK;
}

kv_status kv_ids_read(struct kv_ids *ids, const kv_token_ids *given, uint64_t first_token)
{
    kv_token_ids ours;
    KV_READ_OPTIONS(ours, given);
    if ((ours.count && !ours.ids) || (ours.key_count && !ours.keys))
        return kv_fail(KV_INVALID, "the token ids or their extra keys have a count, but are NULL");
    if (kv_add(first_token, ours.count) > KV_MAX_TOKENS || ours.key_count > KV_MAX_EXTRA_KEYS)
        return kv_fail(KV_INVALID, "a sequence can have %u token ids and %u extra keys at most",
                       KV_MAX_TOKENS, KV_MAX_EXTRA_KEYS);
    *ids = (struct kv_ids){sizeof *ours.ids, (uint32_t)ours.count, (uint32_t)ours.key_count, ours.ids,
                           ours.keys};
    return kv_ids_check_keys(ids, first_token);
}

struct kv_ids kv_ids_within(struct kv_ids ids, uint64_t tokens)
{
    ids.count = (uint32_t)kv_min(ids.count, tokens);
    while (ids.key_count && ids.keys[ids.key_count - 1].token >= tokens)
        ids.key_count--;
    return ids;
}
