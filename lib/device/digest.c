#include "device/digest.h"

#include "base/json_fields.h"
#include "device/rows.h"
#include "plan/planner.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

uint64_t kv_hash_on_host(struct kv_hashed_rows rows)
{
    uint64_t sum = 0;
    const char *row = (const char *)rows.at;
    for (uint64_t i = 0; row && i < rows.count; i++, row += rows.bytes)
        sum += XXH64(row, rows.bytes, rows.seed + i);
    return sum;
}

static struct kv_hashed_rows as_hashed(const struct kv_rows *rows)
{
    return (struct kv_hashed_rows){(uintptr_t)rows->at, rows->address, (uint32_t)rows->count,
                                   kv_row_bytes(rows->row)};
}

static kv_status add_rows(void *sum, const struct kv_rows *rows)
{
    *(uint64_t *)sum += kv_hash_on_host(as_hashed(rows));
    return KV_OK;
}

static kv_status tally_rows(void *context, const struct kv_rows *rows)
{
    struct kv_batch *batch = context;
    return kv_batch_hash(batch, as_hashed(rows), batch->tally);
}

uint64_t kv_sum_segment(const struct kv_segment *segment, void *buffer)
{
    uint64_t sum = 0;
    kv_segment_visit(segment, buffer, add_rows, &sum);
    return sum;
}

uint64_t kv_sum_part(const struct kv_part *part, const kv_layout *model, char *buffer)
{
    struct kv_route whole = kv_whole_route(model, NULL, part->dtype);
    uint64_t sum = 0;
    for (kv_role role = 0; role < KV_ROLES; role++) {
        whole.scope.roles = 1U << role;
        struct kv_segment segment = kv_part_segment(part, &whole);
        sum += kv_sum_segment(&segment, buffer + part->offsets[role]);
    }
    return sum;
}

struct summing {
    const struct kv_view *view;
    _Atomic uint64_t all;
    _Atomic uint64_t unique;
};

static kv_status gather_and_sum(void *context, const struct kv_segment *segment, void *buffer,
                                struct kv_batch *batch)
{
    struct summing *summing = context;
    uint64_t sum;
    KV_TRY(kv_batch_clear(batch, batch->tally, sizeof sum));
    KV_TRY(kv_plan_gather(summing->view, segment, buffer, &batch->sink));
    KV_TRY(kv_segment_visit(segment, buffer, tally_rows, batch));
    KV_TRY(kv_batch_read_word(batch, batch->tally, &sum));

    summing->all += sum;
    if (kv_share_is_first_replica(&segment->route->to, &segment->route->model->layers[segment->layer]))
        summing->unique += sum;
    return KV_OK;
}

kv_status kv_sum_route(struct kv_device *device, const struct kv_route *route, const struct kv_view *view,
                       struct kv_deadline deadline, struct kv_sums *sums)
{
    struct summing summing = {.view = view};
    KV_TRY(kv_for_each_segment(device, route, deadline, gather_and_sum, &summing));
    *sums = (struct kv_sums){summing.all, summing.unique};
    return KV_OK;
}

struct kv_digest_text kv_digest_text(uint64_t sum, uint64_t tokens, kv_dtype dtype)
{
    const uint64_t parts[] = {sum, tokens, dtype};
    struct kv_digest_text digest;
    snprintf(digest.text, sizeof digest.text, "xxh64:%016" PRIx64, (uint64_t)XXH64(parts, sizeof parts, 0));
    return digest;
}

json_t *kv_summed_seq_to_json(const struct kv_shape *shape, const char *id, const uint64_t *sum,
                              kv_dtype dtype)
{
    json_t *seq = kv_shape_to_json(shape, id);
    return sum ? kv_json_with_label(seq, "digest", kv_digest_text(*sum, shape->extent.tokens, dtype).text)
               : seq;
}
