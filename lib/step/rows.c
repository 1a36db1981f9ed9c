/* A pass's copies to, from and within the pages. The planner gives their strands, and the device places
 * those. */
#include "plan/planner.h"
#include "pool/arrays.h"
#include "step/step.h"

#include <inttypes.h>
#include <string.h>

struct copy {
    kv_step *step;
    void *stream;
    struct kv_range layers;
    const struct kv_arrays *arrays[2]; /* NULL for the pool */
    uint32_t tokens;                   /* at each place; 0 for one */
    struct kv_placing placing;
};

static kv_status place_strand(void *context, const struct kv_strand *strand)
{
    struct copy *copy = context;
    copy->placing.strand = *strand;
    copy->placing.strand.box.count[KV_AXIS_TOKEN] = copy->tokens ? copy->tokens : 1;
    return kv_device_place(&copy->step->pool->device, copy->stream, &copy->placing);
}

static kv_status run(struct copy *copy, uint32_t group)
{
    const kv_pool *pool = copy->step->pool;
    struct kv_view pages;
    const struct kv_view *views[2];
    pages.share = pool->share;
    pages.planes = pool->planes;
    pages.tables[group] = (struct kv_table){0};
    for (int side = 0; side < 2; side++) {
        views[side] = copy->arrays[side] ? &copy->arrays[side]->view : &pages;
        copy->placing.block[side] = copy->tokens ? 1 : copy->arrays[side] ? 0 : pool->share.tokens_per_block;
    }
    struct kv_route route = {
        &pool->layout, NULL, pool->share, pool->share, {copy->layers, {0, 1}, KV_ALL_ROLES, 0}};
    return kv_plan_strands(&route, group, views[0], views[1], place_strand, copy);
}

kv_status kv_step_move(kv_step *step, uint32_t group, const struct kv_moves *moves, uint32_t tokens,
                       void *stream)
{
    struct copy copy = {step, stream, step->pool->share.layers, .tokens = tokens,
                        .placing.count = moves->count};
    memcpy(copy.placing.places, moves->on_device, sizeof copy.placing.places);
    return moves->count ? run(&copy, group) : KV_OK;
}

kv_status kv_step_mark(kv_step *step, struct kv_range layers, void *stream)
{
    for (const struct kv_entry *entry = step->entries; step->streamed && entry < step->entries + step->count;
         entry++)
        if (entry->sequence->streamed_tokens)
            KV_TRY(kv_sequence_mark(step->pool, entry->sequence, layers, KV_MAX_TOKENS, stream));
    return KV_OK;
}

/* A graph does the work in later passes too, of which the host hears nothing; and it must then read their
 * sizes. */
static kv_status run_in_pass(struct copy *copy, int count_name, uint64_t most, bool writes)
{
    kv_step *step = copy->step;
    uint64_t layer = copy->layers.first;
    bool is_captured;
    KV_TRY(kv_device_is_capturing(&step->pool->device, copy->stream, &is_captured));
    copy->placing.count = is_captured ? (uint32_t)most : (uint32_t)kv_step_ints(step, KV_COUNTS)[count_name];
    copy->placing.count_at = is_captured ? step->buffers.device[KV_COUNTS] + count_name * sizeof(int32_t) : 0;
    KV_TRY(run(copy, step->pool->layout.group_of[layer]));
    if (writes)
        step->written_in[layer] = is_captured ? KV_EVERY_PASS : kv_max(step->written_in[layer], step->pass);
    return writes && !is_captured ? kv_step_mark(step, copy->layers, copy->stream) : KV_OK;
}

kv_status kv_step_append(kv_step *step, uint32_t layer, const kv_layer_rows *rows, void *stream)
{
    struct kv_arrays arrays;
    KV_TRY(kv_step_check_open(step, true));
    if (layer >= KV_CROSS(0))
        return kv_fail(KV_INVALID,
                       "a pass appends only to self-attention; see kv_step_set_state and kv_seq_extend");
    KV_TRY(kv_pool_find_layer(step->pool, layer, &layer));
    KV_TRY(kv_arrays_init(&arrays, step->pool, layer, 0, rows));
    const struct kv_buffers *buffers = &step->buffers;
    if (arrays.tokens < buffers->now[KV_N_TOKENS])
        return kv_fail(KV_INVALID, "the rows have %" PRIu64 " tokens, and the pass has %" PRIu64,
                       arrays.tokens, buffers->now[KV_N_TOKENS]);

    struct copy copy = {step, stream, {layer, layer + 1}, .arrays = {&arrays, NULL}};
    copy.placing.places[1] =
        buffers->device[KV_SLOT_MAPPING] +
        step->table_of[step->pool->layout.group_of[layer]] * buffers->most[KV_N_TOKENS] * sizeof(int64_t);
    return run_in_pass(&copy, KV_TOKEN_COUNT, kv_min(arrays.tokens, buffers->most[KV_N_TOKENS]), true);
}

static kv_status copy_state(kv_step *step, uint32_t name, const void *values, uint64_t stride, bool sets,
                            void *stream)
{
    struct kv_arrays arrays;
    uint32_t layer;
    KV_TRY(kv_step_check_open(step, true));
    KV_REQUIRE(values);
    KV_TRY(kv_pool_find_state(step->pool, name, &layer));
    uint64_t bytes = kv_arrays_of_state(&arrays, step->pool, layer, values);
    if (stride && (stride < bytes || stride > INT64_MAX / step->buffers.most[KV_N_STATES]))
        return kv_fail(KV_INVALID, "the stride is %" PRIu64 ", and %s has %" PRIu64 " bytes", stride,
                       kv_layer_text(&step->pool->layout, layer).text, bytes);
    arrays.planes.of[KV_KEY].page_stride = (int64_t)(stride ? stride : bytes);

    struct copy copy = {step, stream, {layer, layer + 1}, .tokens = (uint32_t)arrays.tokens};
    copy.arrays[!sets] = &arrays;
    copy.placing.places[sets] = step->buffers.device[sets ? KV_STATE_TARGETS : KV_STATE_SOURCES];
    return run_in_pass(&copy, KV_STATE_COUNT, step->buffers.now[KV_N_STATES], sets);
}

kv_status kv_step_get_state(kv_step *step, uint32_t state, void *values, uint64_t stride, void *stream)
{
    return copy_state(step, state, values, stride, false, stream);
}

kv_status kv_step_set_state(kv_step *step, uint32_t state, const void *values, uint64_t stride, void *stream)
{
    return copy_state(step, state, values, stride, true, stream);
}

static kv_status carry_state(kv_step *step, uint32_t layer, void *stream)
{
    const struct kv_buffers *buffers = &step->buffers;
    struct copy copy = {
        step,
        stream,
        {layer, layer + 1},
        .tokens = step->pool->layout.layers[layer].rows,
        .placing = {.places = {buffers->device[KV_STATE_SOURCES], buffers->device[KV_STATE_TARGETS]},
                    .count = (uint32_t)buffers->now[KV_N_STATES]}};
    return run(&copy, step->pool->layout.group_of[layer]);
}

kv_status kv_step_complete_layers(kv_step *step, void *stream)
{
    const kv_layout *layout = &step->pool->layout;
    struct kv_range held =
        step->buffers.flags & KV_OWN_KERNELS ? (struct kv_range){0, 0} : step->pool->share.layers;
    for (uint32_t layer = (uint32_t)held.first; layer < held.end; layer++)
        if (kv_layer_is_self_attention(&layout->layers[layer]) && step->written_in[layer] < step->pass)
            return kv_fail(
                KV_INVALID,
                "%s has not been appended; an engine that writes the pages itself gives KV_OWN_KERNELS",
                kv_layer_text(layout, layer).text);
    for (uint32_t layer = (uint32_t)held.first; layer < held.end; layer++)
        if (layout->layers[layer].kind == KV_LAYER_STATE && step->written_in[layer] < step->pass)
            KV_TRY(carry_state(step, layer, stream));
    return KV_OK;
}
