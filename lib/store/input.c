#include "store/input.h"

#include "base/json_fields.h"

#include <stdlib.h>
#include <string.h>

#define IN_FILE(input, call) KV_TRY_IN(call, "%s", (input)->title)

/* A zip file is torch.save's, which the other reader explains. The name still tells of an archive whose
 * first header is damaged or cut short. */
static bool is_archive(const struct kv_inflow *inflow)
{
    const char *start = kv_inflow_start(inflow).bytes;
    return (kv_is_archive(inflow) && memcmp(start, "PK", 2) != 0) ||
           memcmp(start, KV_MANIFEST_MEMBER, sizeof KV_MANIFEST_MEMBER) == 0;
}

/* Or a stream of anything else would fill the memory before it is refused. */
static kv_status check_is_exchange(struct kv_block start)
{
    _Static_assert(KV_SNIFFED_BYTES >= KV_TELLING_BYTES, "the start of a stream is too short");
    char cause[160];
    if (!start.count || kv_safetensors_check_start(start.bytes) == KV_OK)
        return KV_OK;
    kv_copy_text(cause, sizeof cause, kv_last_error());
    return kv_fail(KV_INVALID, "not an archive, and %s", cause);
}

static kv_status open_exchange(struct kv_input *input)
{
    uint64_t size;
    KV_TRY(check_is_exchange(kv_inflow_start(input->inflow)));
    KV_TRY(kv_exchange_allocate(&input->exchange));
    if (kv_inflow_can_seek(input->inflow)) {
        size = kv_inflow_size(input->inflow);
        input->exchange->input = input->fd;
        input->fd = -1;
    } else {
        KV_TRY(kv_safetensors_spool(input->inflow, &input->exchange->input, &size));
    }
    return kv_exchange_open(input->exchange, size);
}

static kv_status open_either(struct kv_input *input, const char *path, struct kv_deadline deadline)
{
    KV_TRY(kv_open_input(path, &input->fd));
    KV_TRY(kv_inflow_open(input->fd, KV_ARCHIVE_ALLOWANCE, deadline, &input->inflow));
    if (!is_archive(input->inflow))
        return open_exchange(input);
    KV_TRY(kv_archive_open(&input->archive, input->inflow));
    input->holds_pool = input->archive.holds_pool;
    return KV_OK;
}

kv_status kv_input_open(const char *path, struct kv_deadline deadline, struct kv_input **input)
{
    struct kv_input *made = *input = calloc(1, sizeof *made);
    if (!made)
        return kv_fail_memory();
    made->fd = -1;
    made->title = kv_input_name(path);
    IN_FILE(made, open_either(made, path, deadline));
    return KV_OK;
}

void kv_input_close(struct kv_input *input)
{
    if (!input)
        return;
    kv_exchange_close(input->exchange);
    kv_archive_reader_close(&input->archive);
    kv_inflow_close(input->inflow);
    kv_close(&input->fd);
    free(input);
}

bool kv_input_has_geometry(const struct kv_input *input)
{
    return !input->exchange || kv_exchange_has_geometry(input->exchange);
}

kv_status kv_input_settle(struct kv_input *input, const kv_layout *model)
{
    if (input->exchange)
        IN_FILE(input, kv_exchange_settle(input->exchange, model));
    else if (model)
        IN_FILE(input, kv_layout_check_transfer(input->archive.model, model, KV_ALLOW_LOSSY));
    input->model = input->exchange ? &input->exchange->model : input->archive.model;
    return KV_OK;
}

static bool begin_exchange(struct kv_input *input)
{
    const struct kv_exchange *file = input->exchange;
    if (input->walk.model)
        return false;
    input->walk = (struct kv_part_walk){input->model, &file->shape.extent, .dtype = input->model->dtype};
    input->seq.shape = file->shape;
    kv_copy_text(input->seq.id, sizeof input->seq.id, file->id);
    input->keeps_sum = input->keeps_sum || *file->digest;
    return true;
}

kv_status kv_input_next_sequence(struct kv_input *input, bool *found)
{
    input->sum = 0;
    if (input->exchange) {
        *found = begin_exchange(input);
        return KV_OK;
    }
    IN_FILE(input, kv_archive_next_sequence(&input->archive, found));
    input->seq = input->archive.seq;
    return KV_OK;
}

uint64_t kv_input_room(const struct kv_input *input)
{
    return kv_round_up(input->exchange ? kv_slab_capacity(input->model, input->model->dtype, KV_SLAB_BYTES)
                                       : kv_archive_room(input->model),
                       4 * KV_KIB);
}

static kv_status next_of_exchange(struct kv_input *input, char *buffer, struct kv_part *part)
{
    *part = kv_part_walk_peek(&input->walk, KV_SLAB_BYTES);
    if (!kv_range_length(part->tokens))
        return kv_exchange_check_digest(input->exchange, input->sum);
    kv_part_walk_pass(&input->walk, part);

    struct kv_route whole = kv_exchange_route(input->exchange);
    struct kv_segment segment = kv_part_segment(part, &whole);
    struct kv_planes planes = kv_segment_planes(&segment, buffer);
    for (kv_role role = 0; role < KV_ROLES; role++)
        part->offsets[role] = planes.of[role].base - (uintptr_t)buffer;
    return kv_exchange_read(input->exchange, &segment, buffer);
}

kv_status kv_input_next_part(struct kv_input *input, char *buffer, struct kv_part *part)
{
    IN_FILE(input, input->exchange ? next_of_exchange(input, buffer, part)
                                   : kv_archive_next_part(&input->archive, buffer, part));
    if (input->keeps_sum && kv_range_length(part->tokens))
        input->sum += kv_sum_part(part, input->model, buffer);
    return KV_OK;
}

json_t *kv_input_to_json(const struct kv_input *input)
{
    if (input->exchange)
        return kv_json_with(kv_exchange_to_json(input->exchange), "verified",
                            json_boolean(*input->exchange->digest));
    return kv_json_with(
        kv_archive_to_json(kv_inflow_position(input->inflow), kv_inflow_compression(input->inflow)),
        "verified", json_true());
}
