/* Writes a sequence to an exchange file. The client is a receiver like any other, whose layout is the file.
 */
#include "base/json_fields.h"
#include "base/options.h"
#include "layout/descriptor.h"
#include "service/client.h"
#include "store/exchange.h"

#include <stdio.h>

struct writing {
    kv_client *client;
    const char *path;
    kv_export_options options;
    struct kv_deadline deadline;
    struct kv_claim claim;
    struct kv_exchange *file;
    bool has_scales;
    uint64_t file_bytes;
    struct kv_outcome outcome;
};

static kv_status fetch_slab(struct writing *writing, const struct kv_segment *segment, void *buffer,
                            struct kv_outcome *outcome)
{
    struct kv_slab slab;
    kv_slab_init(&slab, segment, buffer);
    struct kv_fetch fetch = {
        .peers = &writing->client->peers,
        .supply = writing->claim.supply,
        .route = *segment->route,
        .target = &slab.view,
        .deadline = kv_deadline_within(writing->deadline, KV_DEFAULT_TIMEOUT),
    };
    fetch.route.scope = slab.scope;
    return kv_fetch(&fetch, outcome);
}

static kv_status look_for_scales(void *context, const struct kv_segment *segment, void *buffer)
{
    struct writing *writing = context;
    struct kv_outcome uncounted = {0};
    if (writing->has_scales)
        return KV_OK;
    KV_TRY(fetch_slab(writing, segment, buffer, &uncounted));
    for (uint64_t i = 0; i < segment->bytes / sizeof(float); i++)
        writing->has_scales = writing->has_scales || ((const float *)buffer)[i] != 1;
    return KV_OK;
}

static kv_status write_slab(void *context, const struct kv_segment *segment, void *buffer)
{
    struct writing *writing = context;
    KV_TRY(fetch_slab(writing, segment, buffer, &writing->outcome));
    writing->outcome.sum += kv_sum_segment(segment, buffer);
    KV_TRY_IN(kv_exchange_write(writing->file, segment, buffer), "%s", writing->path);
    kv_client_show_progress(writing->client, writing->outcome.bytes, writing->file_bytes);
    return KV_OK;
}

static kv_status choose_share(struct writing *writing)
{
    const kv_layout *layout = kv_client_layout(writing->client);
    struct kv_exchange *file = writing->file;
    uint32_t rank = 0;
    KV_TRY(kv_numbers_one(writing->options.rank, "rank", &rank));
    if (rank >= kv_layout_ranks(layout))
        return kv_fail(KV_INVALID, "--rank is %u, but pool %s has %u ranks", rank, writing->client->pool,
                       kv_layout_ranks(layout));

    file->model = *layout;
    file->share = kv_share_whole(layout, layout->dtype);
    if (writing->options.rank.count && kv_layout_ranks(layout) > 1) {
        file->share = kv_share_of(layout, rank);
        snprintf(file->rank, sizeof file->rank, "%u", rank);
    }
    return KV_OK;
}

static kv_status claim_sequence(struct writing *writing, const char *id)
{
    KV_TRY(kv_client_claim(writing->client, id, KV_ANY_DP_RANK, writing->options.flags, writing->deadline,
                           &writing->claim));
    struct kv_exchange *file = writing->file;
    file->shape = writing->claim.shape;
    kv_copy_text(file->id, sizeof file->id, id);
    if (*file->rank && file->share.dp_rank != file->shape.dp_rank)
        file->share.layers.end = file->share.layers.first;
    return KV_OK;
}

/* Scales that are all 1 are left out, so that plain fp8 tensors come back as they went in. */
static kv_status write_file(struct writing *writing)
{
    struct kv_route route = kv_exchange_route(writing->file);
    route.scope.roles = KV_SCALE_ROLES;
    KV_TRY(kv_for_each_slab(&route, look_for_scales, writing));
    unsigned roles = writing->has_scales ? KV_ALL_ROLES : KV_ALL_ROLES & ~KV_SCALE_ROLES;
    KV_TRY_IN(kv_exchange_create(writing->file, writing->path, roles), "%s", writing->path);

    route.scope.roles = KV_ALL_ROLES;
    writing->file_bytes = kv_route_bytes(&route);
    KV_TRY(kv_for_each_slab(&route, write_slab, writing));
    KV_TRY(kv_claim_confirm(&writing->claim, kv_deadline_within(writing->deadline, KV_DEFAULT_TIMEOUT)));
    KV_TRY_IN(kv_exchange_publish(writing->file, writing->outcome.sum), "%s", writing->path);
    return KV_OK;
}

static kv_status run(struct writing *writing, const char *id, kv_descriptor **result)
{
    int64_t started = kv_now();
    KV_TRY(choose_share(writing));
    KV_TRY(claim_sequence(writing, id));
    KV_TRY(write_file(writing));
    bool finished = kv_claim_finish(&writing->claim, writing->outcome.bytes, true,
                                    kv_deadline_in(KV_DEFAULT_TIMEOUT, -1)) == KV_OK;

    const struct kv_exchange *file = writing->file;
    json_t *transfer = kv_transfer_to_json("file", &writing->outcome, started, false);
    if (writing->claim.move)
        transfer = kv_json_with(transfer, "source_removed", json_boolean(finished));
    json_t *root = kv_client_describe_shape(writing->client, id, &file->shape,
                                            *file->rank ? NULL : &writing->outcome.sum);
    root = kv_json_with(root, "file", kv_exchange_to_json(file));
    return kv_descriptor_wrap(kv_json_with(root, "transfer", transfer), result);
}

kv_status kv_client_export(kv_client *client, const char *id, const char *path,
                           const kv_export_options *options, kv_descriptor **result)
{
    KV_REQUIRE(path);
    struct writing writing = {.client = client, .path = path};
    KV_READ_OPTIONS(writing.options, options);
    KV_TRY(kv_flags_check(writing.options.flags, KV_MOVE));
    if (writing.options.flags & KV_MOVE && writing.options.rank.count)
        return kv_fail(KV_INVALID, "--move with --rank would lose what the other ranks hold");
    if (!kv_is_exchange_name(path) && writing.options.rank.count)
        return kv_fail(
            KV_INVALID,
            "--rank needs an exchange file, named *.safetensors; an archive has all ranks' values");
    if (!kv_is_exchange_name(path))
        return kv_client_export_archive(client, id, path, writing.options.flags, result);

    KV_TRY(kv_client_begin(client, KV_DEFAULT_FILE_TIMEOUT, &writing.deadline));
    KV_TRY(kv_exchange_allocate(&writing.file));
    kv_status status = kv_client_let_go(client, &writing.claim, run(&writing, id, result));
    kv_exchange_close(writing.file);
    return status;
}
