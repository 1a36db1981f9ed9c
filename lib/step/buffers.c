#include "step/buffers.h"

#include "attention.h"
#include "base/options.h"
#include "step/step.h"

#include <stdlib.h>
#include <string.h>

#define AXES 4
#define MOST_BYTES ((uint64_t)1 << 40)
#define SMALLEST_PART KV_MIB

/* An input is refilled by every pass, kept and changed where it must be, or copied from an output. */
enum use { REFILLED, KEPT, COPIED, OUTPUT };

/* What a refilled input holds beyond the pass, so that the padding of a captured batch does no work. */
enum padding { ZEROS, NOWHERE, LAST_BOUND };

struct spec {
    const char *name; /* NULL for one that only libkv uses */
    enum use use;
    uint32_t element; /* 0 for that of the logits */
    unsigned needs;
    uint8_t axes[AXES];
    enum padding padding;
    uint32_t record_bytes; /* where the elements are structs */
};

/* clang-format off */
#define FOR_ENTRIES(name) {name, REFILLED, KV_INT32, 0, {KV_N_ENTRIES}}
#define FOR_ATTENTION(type, ...) {NULL, KEPT, 0, KV_ATTENTION, {__VA_ARGS__}, ZEROS, sizeof(type)}
#define TABLES(side, prefix, needs) \
    [KV_POOL_POINTERS + (side)] = {prefix "pool_pointers", KEPT, KV_INT64, (needs) | KV_BLOCK_OFFSETS, \
                                   {KV_N_TABLES + (side), KV_N_TWO}}, \
    [KV_LAYER_TABLES + (side)] = {prefix "layer_tables", KEPT, KV_INT32, (needs), {KV_N_LAYERS, KV_N_TWO}}, \
    [KV_OFFSETS + (side)] = {prefix "block_offsets", KEPT, KV_INT32, (needs) | KV_BLOCK_OFFSETS, \
                             {KV_N_TABLES + (side), KV_N_ENTRIES, KV_N_TWO, KV_N_BLOCKS + (side)}}, \
    [KV_TABLE + (side)] = {prefix "block_table", KEPT, KV_INT32, (needs) | KV_BLOCK_TABLE, \
                           {KV_N_TABLES + (side), KV_N_ENTRIES, KV_N_BLOCKS + (side)}}, \
    [KV_PAGE_INDPTR + (side)] = {prefix "page_indptr", REFILLED, KV_INT32, (needs) | KV_CSR_TABLE, \
                                 {KV_N_TABLES + (side), KV_N_ENTRY_BOUNDS}, LAST_BOUND}, \
    [KV_PAGE_INDICES + (side)] = {prefix "page_indices", KEPT, KV_INT32, (needs) | KV_CSR_TABLE, \
                                  {KV_N_TABLES + (side), KV_N_ALL_BLOCKS + (side)}}, \
    [KV_LAST_PAGE_LENGTHS + (side)] = {prefix "last_page_lengths", REFILLED, KV_INT32, (needs) | KV_CSR_TABLE, \
                                       {KV_N_TABLES + (side), KV_N_ENTRIES}}, \
    [KV_LISTED_LENGTHS + (side)] = {prefix "listed_lengths", REFILLED, KV_INT32, (needs), \
                                    {KV_N_TABLES + (side), KV_N_ENTRIES}}

static const struct spec specs[KV_BUFFERS] = {
    [KV_COUNTS] = {"counts", REFILLED, KV_INT32, 0, {KV_N_COUNTS}},
    [KV_REQUEST_TYPES] = FOR_ENTRIES("request_types"),
    [KV_QUERY_INDPTR] = {"query_indptr", REFILLED, KV_INT32, 0, {KV_N_ENTRY_BOUNDS}, LAST_BOUND},
    [KV_PAST_LENGTHS] = FOR_ENTRIES("past_lengths"),
    [KV_PAST_KEY_VALUE_LENGTHS] = FOR_ENTRIES("past_key_value_lengths"),
    [KV_SEQUENCE_LENGTHS] = FOR_ENTRIES("sequence_lengths"),
    [KV_CONTEXT_LENGTHS] = FOR_ENTRIES("context_lengths"),
    [KV_ENCODER_LENGTHS] = {"encoder_lengths", REFILLED, KV_INT32, KV_WITH_CROSS, {KV_N_ENTRIES}},
    [KV_POSITION_IDS] = {"position_ids", REFILLED, KV_INT32, 0, {KV_N_POSITION_ROWS, KV_N_TOKENS}},
    [KV_LAYER_WINDOWS] = {"layer_windows", KEPT, KV_INT32, 0, {KV_N_LAYERS}},
    [KV_WINDOWS] = FOR_ENTRIES("windows"),
    [KV_SINK_LENGTHS] = FOR_ENTRIES("sink_lengths"),
    [KV_SLOT_MAPPING] = {"slot_mapping", REFILLED, KV_INT64, 0, {KV_N_TABLES, KV_N_TOKENS}, NOWHERE},
    [KV_GAP_STARTS] = {"gap_starts", REFILLED, KV_INT32, 0, {KV_N_TABLES, KV_N_ENTRIES}},
    [KV_GAP_ENDS] = {"gap_ends", REFILLED, KV_INT32, 0, {KV_N_TABLES, KV_N_ENTRIES}},
    [KV_STATE_SOURCES] = {"state_sources", REFILLED, KV_INT64, KV_WITH_STATES, {KV_N_STATES}, NOWHERE},
    [KV_STATE_TARGETS] = {"state_targets", REFILLED, KV_INT64, KV_WITH_STATES, {KV_N_STATES}, NOWHERE},
    [KV_SLOTS] = {"slots", REFILLED, KV_INT32, 0, {KV_N_REQUESTS}},
    [KV_SORTED_SLOTS] = {"sorted_slots", REFILLED, KV_INT32, 0, {KV_N_REQUESTS}},
    [KV_SLOT_REMAPPING] = {"slot_remapping", REFILLED, KV_INT32, 0, {KV_N_REQUESTS}},
    [KV_INDIRECTION_SOURCES] =
        {"indirection_source_offsets", REFILLED, KV_INT64, KV_WITH_BEAMS, {KV_N_GENERATIONS}},
    [KV_INDIRECTION_TARGETS] =
        {"indirection_target_offsets", REFILLED, KV_INT64, KV_WITH_BEAMS, {KV_N_GENERATIONS}},
    [KV_INDIRECTION_SIZES] = {"indirection_sizes", REFILLED, KV_INT64, KV_WITH_BEAMS, {KV_N_GENERATIONS}},
    [KV_CACHE_INDIRECTION] =
        {"cache_indirection", COPIED, KV_INT32, KV_WITH_BEAMS, {KV_N_GENERATION_ENTRIES, KV_N_WINDOW}},
    [KV_DECODER_INPUT] =
        {"decoder_indirection_input", OUTPUT, KV_INT32, KV_WITH_BEAMS, {KV_N_SLOTS, KV_N_BEAMS, KV_N_WINDOW}},
    [KV_DECODER_OUTPUT] =
        {"decoder_indirection_output", OUTPUT, KV_INT32, KV_WITH_BEAMS, {KV_N_SLOTS, KV_N_BEAMS, KV_N_WINDOW}},
    [KV_ZEROS] = {NULL, OUTPUT, KV_INT32, KV_WITH_BEAMS, {KV_N_BEAMS, KV_N_WINDOW}},
    [KV_LOGITS_COUNTS] = {"logits_counts", REFILLED, KV_INT32, KV_WITH_LOGITS, {KV_N_CONTEXTS}},
    [KV_LOGITS_TOKENS] = {"logits_tokens", REFILLED, KV_INT32, KV_WITH_LOGITS, {KV_N_LOGITS}},
    [KV_LOGITS] = {"logits", OUTPUT, 0, KV_WITH_LOGITS, {KV_N_LOGITS, KV_N_VOCABULARY}},
    [KV_GATHERED_COUNTS] = {"gathered_counts", KEPT, KV_INT32, KV_WITH_KEPT_LOGITS, {KV_N_SLOTS}},
    [KV_GENERATION_LOGITS] = {"generation_logits", OUTPUT, 0, KV_WITH_KEPT_LOGITS,
                              {KV_N_SLOTS, KV_N_BEAMS, KV_N_KEPT_STEPS, KV_N_VOCABULARY}},
    [KV_SIGHTS] = FOR_ATTENTION(struct kv_sight, KV_N_ENTRIES),
    [KV_TABLE_ROWS] = FOR_ATTENTION(struct kv_table_row, KV_N_TABLES, KV_N_ENTRIES),
    [KV_SIGHT_NODES] = FOR_ATTENTION(struct kv_sight_node, KV_N_TOKENS),
    TABLES(0, "", 0),
    TABLES(1, "cross_", KV_WITH_CROSS),
};
/* clang-format on */

static bool exists(const struct kv_buffers *buffers, enum kv_buffer_id id)
{
    return (buffers->flags & specs[id].needs) == specs[id].needs;
}

static uint64_t element_bytes(const struct kv_buffers *buffers, enum kv_buffer_id id)
{
    if (specs[id].record_bytes)
        return specs[id].record_bytes;
    return !specs[id].element ? kv_dtype_bytes(buffers->logits_dtype) : specs[id].element == KV_INT64 ? 8 : 4;
}

static uint64_t bytes_of(const struct kv_buffers *buffers, enum kv_buffer_id id)
{
    uint64_t bytes = element_bytes(buffers, id);
    for (int axis = 0; axis < AXES && specs[id].axes[axis]; axis++)
        bytes = kv_multiply(bytes, buffers->most[specs[id].axes[axis]]);
    return bytes;
}

static struct kv_arena *arena_of(struct kv_buffers *buffers, enum kv_buffer_id id)
{
    return specs[id].use >= COPIED ? &buffers->outputs : &buffers->inputs;
}

static kv_status create_arenas(struct kv_buffers *buffers)
{
    struct kv_device *device = &buffers->pool->device;
    uint64_t most_moves =
        kv_max(buffers->most[KV_N_ENTRIES], buffers->most[KV_N_REQUESTS] * buffers->most[KV_N_BEAMS]);
    buffers->outbox.part_bytes =
        kv_round_up(kv_max(SMALLEST_PART, 2 * most_moves * sizeof(int64_t)), KV_LINE_BYTES);
    buffers->outbox.memory.bytes = KV_OUTBOX_PARTS * buffers->outbox.part_bytes;
    if (kv_add(buffers->inputs.bytes, buffers->outputs.bytes) > MOST_BYTES)
        return kv_fail(KV_TOO_LARGE, "the step's buffers would pass the limit of 1 TiB");
    if (device->gpu &&
        !(buffers->stale = calloc(kv_round_up(buffers->inputs.bytes, 64 * KV_KIB) / KV_LINE_BYTES / 64,
                                  sizeof *buffers->stale)))
        return kv_fail_memory();
    KV_TRY(kv_arena_create(&buffers->outbox.memory, device, KV_ON_HOST | KV_PINNED));
    KV_TRY(kv_arena_create(&buffers->inputs, device, KV_ON_HOST | KV_ON_DEVICE));
    return kv_arena_create(&buffers->outputs, device,
                           KV_ON_DEVICE | (buffers->flags & KV_HOST_OUTPUTS ? KV_ON_HOST | KV_PINNED : 0));
}

kv_status kv_buffers_create(struct kv_buffers *buffers)
{
    uint64_t offsets[KV_BUFFERS];
    for (enum kv_buffer_id id = 0; id < KV_BUFFERS; id++) {
        struct kv_arena *arena = arena_of(buffers, id);
        offsets[id] = arena->bytes;
        if (exists(buffers, id))
            arena->bytes = kv_add(arena->bytes, kv_round_up(kv_max(1, bytes_of(buffers, id)), KV_LINE_BYTES));
    }
    KV_TRY(create_arenas(buffers));
    for (enum kv_buffer_id id = 0; id < KV_BUFFERS; id++) {
        const struct kv_arena *arena = arena_of(buffers, id);
        buffers->host[id] = exists(buffers, id) && arena->host ? arena->host + offsets[id] : NULL;
        buffers->device[id] = exists(buffers, id) ? arena->device + offsets[id] : 0;
        if (buffers->host[id] && specs[id].padding == NOWHERE)
            kv_buffers_fill_with_minus_one(buffers, buffers->host[id], bytes_of(buffers, id));
    }
    return KV_OK;
}

void kv_buffers_destroy(struct kv_buffers *buffers)
{
    struct kv_device *device = &buffers->pool->device;
    kv_arena_destroy(&buffers->inputs, device);
    kv_arena_destroy(&buffers->outputs, device);
    kv_arena_destroy(&buffers->outbox.memory, device);
    free(buffers->stale);
}

/* Each returns where the row's changes end. Beyond the previous pass's count, the padding is there already.
 */
static uint64_t pad_bounds(int32_t *row, uint64_t count, uint64_t before, uint64_t most)
{
    int32_t last = row[count - 1];
    uint64_t end = row[most - 1] == last ? kv_max(count, before) : most;
    for (uint64_t i = count; i < end; i++)
        row[i] = last;
    return end;
}

static uint64_t pad_row(const struct kv_buffers *buffers, enum kv_buffer_id id, enum kv_measure axis,
                        char *row)
{
    uint64_t count = buffers->now[axis];
    uint64_t before = buffers->before[axis];
    uint64_t width = element_bytes(buffers, id);
    if (specs[id].padding == LAST_BOUND)
        return pad_bounds((int32_t *)(void *)row, count, before, buffers->most[axis]);
    if (before > count)
        memset(row + count * width, specs[id].padding == NOWHERE ? 0xFF : 0, (before - count) * width);
    return kv_max(count, before);
}

/* None of them has more than two axes, and only the last changes. */
void kv_buffers_finish_refilled(struct kv_buffers *buffers)
{
    for (enum kv_buffer_id id = 0; id < KV_BUFFERS; id++) {
        if (specs[id].use != REFILLED || !buffers->host[id])
            continue;
        const uint8_t *axes = specs[id].axes;
        enum kv_measure inner = axes[1] ? axes[1] : axes[0];
        uint64_t width = element_bytes(buffers, id);
        char *row = buffers->host[id];
        for (uint64_t rows = axes[1] ? buffers->now[axes[0]] : 1; rows > 0; rows--) {
            kv_buffers_touch(buffers, row, pad_row(buffers, id, inner, row) * width);
            row += buffers->most[inner] * width;
        }
    }
    memcpy(buffers->before, buffers->now, sizeof buffers->before);
}

static kv_status describe(const struct kv_buffers *buffers, enum kv_buffer_id id, kv_buffer *buffer)
{
    KV_REQUIRE(buffer);
    const struct spec *spec = &specs[id];
    kv_buffer found = {.name = spec->name,
                       buffers->host[id],
                       (void *)buffers->device[id],
                       spec->element ? spec->element : buffers->logits_dtype,
                       spec->use == OUTPUT};
    for (; found.axes < AXES && spec->axes[found.axes]; found.axes++)
        found.shape[found.axes] = buffers->now[spec->axes[found.axes]];
    for (uint64_t axis = found.axes, stride = 1; axis-- > 0; stride *= buffers->most[spec->axes[axis]])
        found.strides[axis] = stride;
    return kv_options_write(buffer, &found, sizeof found);
}

kv_status kv_step_list_buffer(const kv_step *step, size_t index, kv_buffer *buffer)
{
    KV_REQUIRE(step);
    for (enum kv_buffer_id id = 0; id < KV_BUFFERS; id++)
        if (exists(&step->buffers, id) && specs[id].name && index-- == 0)
            return describe(&step->buffers, id, buffer);
    return kv_fail(KV_NOT_FOUND, "the step has no more buffers");
}

static kv_status find(const kv_step *step, const char *name, enum kv_buffer_id *id)
{
    KV_REQUIRE(step);
    KV_REQUIRE(name);
    for (*id = 0; *id < KV_BUFFERS; (*id)++)
        if (specs[*id].name && strcmp(specs[*id].name, name) == 0)
            return exists(&step->buffers, *id)
                       ? KV_OK
                       : kv_fail(KV_NOT_FOUND,
                                 "the step's options, or the rank's layers, give it no buffer %s", name);
    return kv_fail(KV_NOT_FOUND, "no step has a buffer named '%.60s'; see kv-sequences(3)", name);
}

kv_status kv_step_find_buffer(const kv_step *step, const char *name, kv_buffer *buffer)
{
    enum kv_buffer_id id;
    KV_TRY(find(step, name, &id));
    return describe(&step->buffers, id, buffer);
}

/* Only an output's first axis changes from pass to pass. */
kv_status kv_step_download(kv_step *step, const char *name, void *stream)
{
    enum kv_buffer_id id;
    KV_TRY(find(step, name, &id));
    struct kv_buffers *buffers = &step->buffers;
    if (specs[id].use < COPIED || !buffers->host[id])
        return kv_fail(KV_INVALID, "%s is no output, or the step was made without KV_HOST_OUTPUTS", name);
    uint64_t bytes =
        bytes_of(buffers, id) / buffers->most[specs[id].axes[0]] * buffers->now[specs[id].axes[0]];
    uintptr_t target = buffers->outputs.host_on_device + (buffers->device[id] - buffers->outputs.device);
    return buffers->pool->device.gpu
               ? kv_stream_copy(&buffers->pool->device, buffers->device[id], target, bytes, stream)
               : KV_OK;
}
