/* Ranks agreeing on a prefix. With windows or states, a rank that has a long one may lack a shorter one, so
 * those that are beyond the shortest try again, until all have the same. */
#include "base/numbers.h"
#include "base/options.h"
#include "pool/reuse.h"
#include "service/collectives.h"

#define FAILED UINT64_MAX

struct range_of_claims {
    uint64_t shortest;
    uint64_t longest;
};

static kv_status compare_claims(kv_group *group, uint64_t own, struct range_of_claims *range)
{
    struct kv_message claims = {0};
    kv_put(&claims, own);
    kv_status status = kv_group_pool_messages(group, &claims);
    *range = (struct range_of_claims){own, own};
    for (uint32_t rank = 0; !status && rank < kv_group_size(group); rank++) {
        uint64_t tokens = kv_get(&claims);
        *range = (struct range_of_claims){kv_min(range->shortest, tokens), kv_max(range->longest, tokens)};
    }
    kv_message_free(&claims);
    return status;
}

kv_status kv_prefix_claim_together(kv_group *group, kv_pool *pool, const char *id,
                                   const kv_seq_options *options, uint64_t most_tokens, kv_prefix *found,
                                   void *stream)
{
    KV_REQUIRE(group);
    kv_status own = kv_prefix_claim_uncounted(pool, id, options, most_tokens, found, stream);
    for (struct range_of_claims range;;) {
        kv_status status = compare_claims(group, own ? FAILED : found->tokens, &range);
        if (!status && range.longest == FAILED)
            status = kv_never_ok(kv_group_share_failure(group, own));
        if (status) {
            if (!own)
                kv_seq_remove(pool, id, stream);
            return status;
        }
        if (range.shortest == range.longest) {
            kv_pool_count_claim(pool, id);
            return KV_OK;
        }
        if (found->tokens > range.shortest && !(own = kv_seq_remove(pool, id, stream)))
            own = kv_prefix_claim_uncounted(pool, id, options, range.shortest, found, stream);
    }
}
