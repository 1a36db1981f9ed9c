#include "counted.h"

#include "pool/pool.h"

kv_token_ids counting(uint32_t first_id, uint32_t count)
{
    static int32_t numbers[1024];
    assert_true(first_id + count <= COUNT(numbers));
    for (uint32_t id = first_id; id < first_id + count; id++)
        numbers[id] = (int32_t)id;
    return (kv_token_ids){sizeof(kv_token_ids), numbers + first_id, .count = count};
}

kv_seq_options options_with(const kv_token_ids *ids)
{
    return (kv_seq_options){sizeof(kv_seq_options), .token_ids = ids};
}

uint64_t match_with(kv_seq_options options, uint64_t most_tokens)
{
    kv_prefix found = {.size = sizeof found};
    assert_ok(kv_prefix_match(rig.pool, &options, most_tokens, &found));
    return found.tokens;
}

uint64_t claim_with(const char *id, kv_seq_options options, uint64_t most_tokens)
{
    kv_prefix found = {.size = sizeof found};
    uint64_t matched = match_with(options, most_tokens);
    assert_ok(kv_prefix_claim(rig.pool, id, &options, most_tokens, &found, rig.stream));
    assert_int_equal(found.tokens, matched);
    return found.tokens;
}

uint64_t match(uint32_t first_id, uint32_t count)
{
    kv_token_ids ids = counting(first_id, count);
    return match_with(options_with(&ids), KV_ALL_TOKENS);
}

uint64_t claim(const char *id, uint32_t first_id, uint32_t count, uint64_t most_tokens)
{
    kv_token_ids ids = counting(first_id, count);
    return claim_with(id, options_with(&ids), most_tokens);
}

void begin_tagged(const char *id, uint32_t tokens, uint32_t first_tag)
{
    struct tagged_rows rows;
    make_rows(&rows, 0, tokens);
    tag_rows(&rows, first_tag);
    begin_pass(1, &id, .lengths = &tokens);
    assert_ok(kv_step_append(rig.step, 0, &rows.rows, rig.stream));
    assert_ok(kv_stream_await(rig.pool, rig.stream));
    free_rows(&rows);
}

void compute(const char *id, uint32_t tokens, uint32_t first_tag)
{
    begin_tagged(id, tokens, first_tag);
    end_pass();
}

void cache_prompt(uint32_t first_id, uint32_t count)
{
    claim("cached", first_id, count, 0);
    compute("cached", count, first_id);
    remove_sequence("cached");
}

void remove_sequence(const char *id)
{
    assert_ok(kv_seq_remove(rig.pool, id, rig.stream));
    assert_ok(kv_stream_await(rig.pool, rig.stream));
}

kv_status add_ids(const char *id, uint64_t first_token, uint32_t first_id, uint32_t count)
{
    kv_token_ids ids = counting(first_id, count);
    return kv_seq_add_token_ids(rig.pool, id, first_token, &ids);
}

kv_reuse_info reuse_info(void)
{
    kv_reuse_info info = {.size = sizeof info};
    assert_ok(kv_stream_await(rig.pool, rig.stream));
    assert_ok(kv_pool_get_reuse_info(rig.pool, &info));
    return info;
}
