#include "attention/job.h"

#include "attention/operands.h"
#include "attention/rope.h"
#include "base/options.h"

#include <inttypes.h>
#include <math.h>

static kv_status find_layer(struct kv_attention_call *call, uint32_t name)
{
    const kv_pool *pool = call->step->pool;
    if (name >= KV_CROSS(0))
        return kv_fail(KV_INVALID, "attention takes a layer's plain number, even over the encoder");
    KV_TRY(kv_pool_find_layer(pool, call->job.over == KV_OVER_ENCODER ? KV_CROSS(name) : name, &call->layer));
    call->job.window = call->job.over == KV_OVER_ENCODER ? 0 : pool->layout.layers[call->layer].window;
    return KV_OK;
}

static kv_status read_chunk(struct kv_attention_call *call)
{
    const kv_attention *given = &call->given;
    uint64_t tokens = call->step->buffers.now[KV_N_TOKENS];
    KV_TRY(kv_operand_read(&given->keys, "keys", tokens, &call->chunk[KV_KEY]));
    call->chunk[KV_VALUE] = call->chunk[KV_KEY];
    if (!given->values.base)
        return KV_OK;
    KV_TRY(kv_operand_read(&given->values, "values", tokens, &call->chunk[KV_VALUE]));
    if (given->values.dtype != given->keys.dtype)
        return kv_fail(KV_INVALID, "the keys are %s and the values %s, and they must be alike",
                       kv_dtype_name((kv_dtype)given->keys.dtype),
                       kv_dtype_name((kv_dtype)given->values.dtype));
    return kv_operand_check_shape(&given->values, "values", given->keys.heads, given->values.dim, "the keys");
}

/* These two leave dims[KV_VALUE] at 0 where there are no values. */
static void take_keys_from_chunk(struct kv_attention_call *call)
{
    struct kv_attention_job *job = &call->job;
    job->dtype = (kv_dtype)call->given.keys.dtype;
    job->key_heads = (uint32_t)call->given.keys.heads;
    job->dims[KV_KEY] = (uint32_t)call->given.keys.dim;
    job->dims[KV_VALUE] = call->given.values.base ? (uint32_t)call->given.values.dim : 0;
    memcpy(job->rows, call->chunk, sizeof job->rows);
}

static struct kv_rows_at rows_of(struct kv_plane plane)
{
    return (struct kv_rows_at){(char *)plane.base, plane.page_stride, plane.head_stride, plane.token_stride};
}

static kv_status take_keys_from_pages(struct kv_attention_call *call)
{
    const kv_pool *pool = call->step->pool;
    const struct kv_layer *layer = &pool->layout.layers[call->layer];
    const struct kv_plane *planes = pool->planes[call->layer - pool->share.layers.first].of;
    struct kv_attention_job *job = &call->job;
    if (kv_max(layer->head_dim, layer->value_dim) > KV_MOST_HEAD_DIM)
        return kv_fail(KV_UNSUPPORTED, "%s has heads of more than %d values",
                       kv_layer_text(&pool->layout, call->layer).text, KV_MOST_HEAD_DIM);
    job->dtype = kv_layer_row(layer, pool->share.dtype, KV_KEY).dtype;
    job->key_heads = (uint32_t)kv_range_length(kv_share_heads(&pool->share, &pool->layout, call->layer));
    job->dims[KV_KEY] = layer->head_dim;
    job->dims[KV_VALUE] = layer->value_dim;
    for (kv_role role = KV_KEY; role <= KV_VALUE; role++) {
        kv_role stored = layer->value_dim ? role : KV_KEY;
        job->rows[role] = rows_of(planes[stored]);
        job->scales[role] = rows_of(planes[stored + KV_DATA_ROLES]);
    }
    return KV_OK;
}

static kv_status check_chunk_fits_layer(const struct kv_attention_call *call)
{
    const struct kv_attention_job *job = &call->job;
    const kv_layout *layout = &call->step->pool->layout;
    if (layout->layers[call->layer].indexer_dim)
        return kv_fail(KV_INVALID, "%s has indexer rows too, so use kv_step_append and then kv_attend_pages",
                       kv_layer_text(layout, call->layer).text);
    if (!call->given.values.base != !job->dims[KV_VALUE])
        return kv_fail(KV_INVALID, job->dims[KV_VALUE] ? "the values are missing"
                                                       : "the layer keeps only keys, and takes no values");
    KV_TRY(kv_operand_check_shape(&call->given.keys, "keys", job->key_heads, job->dims[KV_KEY], "the layer"));
    return job->dims[KV_VALUE] ? kv_operand_check_shape(&call->given.values, "values", job->key_heads,
                                                        job->dims[KV_VALUE], "the layer")
                               : KV_OK;
}

static kv_status take_keys(struct kv_attention_call *call, bool appends)
{
    if (call->job.over == KV_OVER_CHUNK || appends)
        KV_TRY(read_chunk(call));
    else if (call->given.keys.base || call->given.values.base)
        return kv_fail(KV_INVALID, "this call reads the pages, and takes no keys or values");
    if (call->job.over == KV_OVER_CHUNK) {
        take_keys_from_chunk(call);
        return KV_OK;
    }
    KV_TRY(take_keys_from_pages(call));
    return appends ? check_chunk_fits_layer(call) : KV_OK;
}

static kv_status take_queries_and_output(struct kv_attention_call *call)
{
    const kv_attention *given = &call->given;
    struct kv_attention_job *job = &call->job;
    uint64_t tokens = call->step->buffers.now[KV_N_TOKENS];
    KV_TRY(kv_operand_read(&given->queries, "queries", tokens, &job->queries));
    KV_TRY(kv_operand_read(&given->output, "outputs", tokens, &job->output));
    if (!job->key_heads || given->queries.heads % job->key_heads)
        return kv_fail(KV_INVALID,
                       "the queries have %" PRIu64
                       " heads, which is no multiple of the keys' %u on this rank",
                       given->queries.heads, job->key_heads);
    if (kv_multiply(tokens, given->queries.heads) > INT32_MAX)
        return kv_fail(KV_TOO_LARGE, "the queries have more than 2^31 rows");
    if (!job->dims[KV_VALUE])
        job->dims[KV_VALUE] = (uint32_t)kv_min(given->output.dim, job->dims[KV_KEY]);
    job->group = (uint32_t)(given->queries.heads / job->key_heads);
    job->query_dtype = (kv_dtype)given->queries.dtype;
    job->output_dtype = (kv_dtype)given->output.dtype;
    KV_TRY(kv_operand_check_shape(&given->queries, "queries", given->queries.heads, job->dims[KV_KEY],
                                  "the keys"));
    return kv_operand_check_shape(&given->output, "outputs", given->queries.heads, job->dims[KV_VALUE],
                                  "the queries and values");
}

static kv_status take_scoring(struct kv_attention_call *call)
{
    const kv_attention *given = &call->given;
    struct kv_attention_job *job = &call->job;
    if (!(fabs(given->scale) < 1e30))
        return kv_fail(KV_INVALID, "the scale is %g, and must be a finite float", given->scale);
    if (given->soft_cap != 0 && !(given->soft_cap > 1e-30 && given->soft_cap < 1e30))
        return kv_fail(KV_INVALID, "soft_cap is %g, and must be 0 or a positive float", given->soft_cap);
    job->scale = (float)(M_LOG2E * (given->scale != 0 ? given->scale : 1 / sqrt(job->dims[KV_KEY])));
    job->cap = (float)(M_LOG2E * given->soft_cap);
    job->lse = given->lse;
    job->lse_unit = kv_lse_unit(given->flags);
    job->sink_logits = given->sink_logits;
    KV_TRY(kv_floats_check(given->lse, "lse"));
    return kv_floats_check(given->sink_logits, "sink_logits");
}

static kv_status take_rope(struct kv_attention_call *call, const kv_rope *rope)
{
    struct kv_attention_job *job = &call->job;
    const struct kv_rotation *rotation = &rope->rotations[0];
    if (rope->pool != call->step->pool)
        return kv_fail(KV_INVALID, "the rope was made for another pool");
    if (job->over == KV_OVER_ENCODER)
        return kv_fail(KV_INVALID, "attention over the encoder takes no rope");
    if (rotation->first + 2 * rotation->pairs > job->dims[KV_KEY])
        return kv_fail(KV_INVALID, "the rope ends at %u, beyond the keys' dim of %u",
                       rotation->first + 2 * rotation->pairs, job->dims[KV_KEY]);
    if (job->rows[KV_VALUE].base == job->rows[KV_KEY].base && !call->given.values.base &&
        rotation->first < job->dims[KV_VALUE])
        return kv_fail(KV_INVALID,
                       "the rope starts at %u, among the %u values of each key that the output takes",
                       rotation->first, job->dims[KV_VALUE]);
    if (job->over != KV_OVER_CHUNK && rope->pool->layout.keys == KV_KEYS_RAW && call->step->has_own_positions)
        return kv_fail(KV_UNSUPPORTED, "raw keys are rotated by their tokens' numbers, which GLM's positions "
                                       "and decoder_positions do not follow");
    memcpy(job->rotations, rope->rotations, sizeof job->rotations);
    job->long_from = rope->long_from;
    job->rotates_keys = job->over == KV_OVER_CHUNK || rope->pool->layout.keys == KV_KEYS_RAW;
    return KV_OK;
}

static void take_buffers(struct kv_attention_call *call)
{
    const kv_pool *pool = call->step->pool;
    const struct kv_buffers *buffers = &call->step->buffers;
    struct kv_attention_job *job = &call->job;
    enum kv_side side = job->over == KV_OVER_ENCODER ? KV_CROSS_SIDE : KV_SELF_SIDE;
    uint64_t first_row =
        call->step->table_of[pool->layout.group_of[call->layer]] * buffers->most[KV_N_ENTRIES];
    job->deal = pool->share.deal;
    job->block = pool->share.tokens_per_block;
    job->counts = (const uint32_t *)buffers->device[KV_COUNTS];
    job->sights = (const struct kv_sight *)buffers->device[KV_SIGHTS];
    job->table_rows =
        side == KV_SELF_SIDE ? (const struct kv_table_row *)buffers->device[KV_TABLE_ROWS] + first_row : NULL;
    job->table_stride = (uint32_t)buffers->most[KV_N_BLOCKS + side];
    job->table = (const uint32_t *)buffers->device[KV_TABLE + side] + first_row * job->table_stride;
    job->nodes = (const struct kv_sight_node *)buffers->device[KV_SIGHT_NODES];
    job->positions = (const int32_t *)buffers->device[KV_POSITION_IDS];
}

static void bound_by_pass(struct kv_attention_call *call)
{
    const kv_step *step = call->step;
    const struct kv_sight *sights = step->buffers.host[KV_SIGHTS];
    struct kv_attention_job *job = &call->job;
    job->most_entries = step->count;
    job->most_tokens = (uint32_t)step->buffers.now[KV_N_TOKENS];
    job->shortest = UINT32_MAX;
    job->longest = job->most_keys = 0;
    for (const struct kv_sight *sight = sights; sight < sights + step->count; sight++) {
        uint64_t keys = job->over == KV_OVER_ENCODER ? sight->encoder_tokens
                        : job->over == KV_OVER_CHUNK
                            ? sight->length
                            : sight->committed - sight->evicted + kv_max(sight->nodes, sight->length);
        job->shortest = (uint32_t)kv_min(job->shortest, sight->length);
        job->longest = (uint32_t)kv_max(job->longest, sight->length);
        job->most_keys = (uint32_t)kv_max(job->most_keys, keys);
    }
}

static uint32_t room_for_tokens(const struct kv_attention_call *call)
{
    const kv_attention *given = &call->given;
    uint64_t tokens =
        kv_min(kv_min(given->queries.tokens, given->output.tokens), call->step->buffers.most[KV_N_TOKENS]);
    tokens = given->keys.base ? kv_min(tokens, given->keys.tokens) : tokens;
    tokens = given->values.base ? kv_min(tokens, given->values.tokens) : tokens;
    return (uint32_t)kv_min(tokens, INT32_MAX / given->queries.heads);
}

/* A graph is replayed for later passes, which may be any that fit. */
static void bound_by_room(struct kv_attention_call *call)
{
    struct kv_attention_job *job = &call->job;
    uint64_t tokens = call->room;
    job->most_tokens = job->longest = call->room;
    job->most_entries = (uint32_t)kv_min(tokens, call->step->buffers.most[KV_N_ENTRIES]);
    job->shortest = 1;
    job->most_keys = (uint32_t)kv_min(tokens + (uint64_t)job->table_stride * job->block, INT32_MAX);
}

kv_status kv_attention_describe(struct kv_attention_call *call, uint32_t layer, const kv_attention *attention,
                                enum kv_attended over, bool appends)
{
    bool is_captured;
    KV_TRY(kv_step_check_open(call->step, true));
    if (!(call->step->buffers.flags & KV_ATTENTION))
        return kv_fail(KV_INVALID, "the step was made without the flag KV_ATTENTION");
    if (!attention)
        return kv_fail(KV_INVALID, "the kv_attention is NULL");
    KV_READ_OPTIONS(call->given, attention);
    KV_TRY(kv_flags_check(call->given.flags, KV_LSE_BASE_2 | KV_FOLLOW_INDIRECTION));
    call->job = (struct kv_attention_job){.over = over, .long_from = INT64_MAX};
    KV_TRY(find_layer(call, layer));
    KV_TRY(take_keys(call, appends));
    KV_TRY(take_queries_and_output(call));
    KV_TRY(take_scoring(call));
    KV_TRY(call->given.rope ? take_rope(call, call->given.rope) : KV_OK);
    take_buffers(call);
    KV_TRY(call->given.flags & KV_FOLLOW_INDIRECTION ? kv_attention_follow_beams(call) : KV_OK);

    KV_TRY(kv_device_is_capturing(&call->step->pool->device, call->stream, &is_captured));
    call->room = room_for_tokens(call);
    if (is_captured)
        bound_by_room(call);
    else
        bound_by_pass(call);
    return KV_OK;
}
