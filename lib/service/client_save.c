/* Writes one sequence, or all of a pool's, to an archive. */
#include "base/options.h"
#include "layout/descriptor.h"
#include "service/drawing.h"
#include "store/archive/writer.h"
#include "store/exchange.h"
#include "store/file_json.h"

#include <string.h>

#define STEP_PATIENCE (10 * KV_SECOND)

struct saving {
    kv_client *client;
    const char *title;
    int64_t started;
    struct kv_deadline deadline;
    struct kv_drawing drawing;
    struct kv_archive_writer writer;
    json_t *sequences;
    uint64_t bytes_done;
    uint64_t bytes; /* only to show the progress */
};

static kv_status begin(struct saving *saving, kv_client *client, const char *path)
{
    saving->client = client;
    saving->title = strcmp(path, "-") == 0 ? "standard output" : path;
    saving->started = kv_now();
    saving->sequences = json_array();
    KV_TRY(kv_client_begin(client, KV_DEFAULT_FILE_TIMEOUT, &saving->deadline));
    return kv_drawing_open(&saving->drawing, client, saving->deadline);
}

static kv_status end(struct saving *saving, kv_status status)
{
    kv_archive_writer_close(&saving->writer);
    json_decref(saving->sequences);
    return kv_drawing_close(&saving->drawing, status);
}

static kv_status create(struct saving *saving, const char *path, bool holds_pool)
{
    KV_TRY_IN(kv_archive_create(&saving->writer, path, kv_client_layout(saving->client), holds_pool,
                                saving->deadline),
              "%s", saving->title);
    return KV_OK;
}

static bool is_paused(const json_t *listed)
{
    return json_is_true(json_object_get(listed, "paused"));
}

/* `listed` is the sequence's entry in its pool's list, or NULL. */
static struct kv_filed_seq filed_seq_of(const struct saving *saving, const json_t *listed)
{
    const struct kv_claim *claim = &saving->drawing.claim;
    const json_t *sharers = json_object_get(listed, "shares_with");
    const char *kin = json_string_value(json_array_get(sharers, json_array_size(sharers) - 1));
    struct kv_filed_seq seq = {.shape = claim->shape,
                               .has_dp_rank = kv_client_layout(saving->client)->dp_size > 1,
                               .is_paused = is_paused(listed)};
    kv_copy_text(seq.id, sizeof seq.id, claim->id);
    kv_copy_text(seq.kin, sizeof seq.kin, kin ? kin : "");
    return seq;
}

static kv_status write_claimed(struct saving *saving, const json_t *listed)
{
    const kv_layout *layout = kv_client_layout(saving->client);
    struct kv_filed_seq seq = filed_seq_of(saving, listed);
    KV_TRY_IN(kv_archive_add_sequence(&saving->writer, &seq), "%s", saving->title);
    if (json_array_append_new(saving->sequences, kv_shape_to_json(&seq.shape, seq.id)) != 0)
        return kv_fail_memory();

    for (;;) {
        struct kv_part part;
        char *buffer;
        KV_TRY(kv_drawing_next(&saving->drawing, &part, &buffer));
        if (!kv_range_length(part.tokens))
            return KV_OK;
        KV_TRY_IN(kv_archive_add_part(&saving->writer, &part, buffer), "%s", saving->title);
        kv_client_show_progress(saving->client, saving->bytes_done += kv_part_bytes(&part, layout),
                                saving->bytes);
    }
}

static json_t *transfer_of(const struct saving *saving)
{
    return kv_transfer_to_json("file", &saving->drawing.outcome, saving->started, false);
}

/* Consumes `transfer`. */
static kv_status describe(const struct saving *saving, bool holds_pool, json_t *transfer,
                          kv_descriptor **result)
{
    const struct kv_packing *packing = saving->writer.packing;
    json_t *file = kv_archive_to_json(kv_pack_bytes(packing), kv_pack_compression(packing));
    json_t *root =
        kv_json_with_file(kv_client_describe_cache(saving->client), file, saving->sequences, holds_pool);
    return kv_descriptor_wrap(kv_json_with(root, "transfer", transfer), result);
}

static kv_status save_one(struct saving *saving, const char *id, const char *path, uint64_t flags,
                          kv_descriptor **result)
{
    const kv_layout *layout = kv_client_layout(saving->client);
    KV_TRY(kv_drawing_begin(&saving->drawing, id, KV_ANY_DP_RANK, flags));
    struct kv_route whole = kv_whole_route(layout, &saving->drawing.claim.shape.extent, layout->dtype);
    saving->bytes = kv_route_bytes(&whole);

    KV_TRY(create(saving, path, false));
    KV_TRY(write_claimed(saving, NULL));
    KV_TRY_IN(kv_archive_finish(&saving->writer, flags & KV_MOVE), "%s", saving->title);
    bool finished = kv_drawing_finish(&saving->drawing) == KV_OK;
    json_t *transfer = transfer_of(saving);
    if (flags & KV_MOVE)
        transfer = kv_json_with(transfer, "source_removed", json_boolean(finished));
    return describe(saving, false, transfer, result);
}

kv_status kv_client_export_archive(kv_client *client, const char *id, const char *path, uint64_t flags,
                                   kv_descriptor **result)
{
    struct saving saving = {0};
    kv_status status = begin(&saving, client, path);
    return end(&saving, status ? status : save_one(&saving, id, path, flags, result));
}

static uint64_t count_in(const json_t *object, const char *key)
{
    return (uint64_t)json_integer_value(json_object_get(object, key));
}

/* An engine's ranks may be at different steps of the sequence, but not for long. */
static kv_status claim_listed(struct saving *saving, const json_t *listed)
{
    const char *id = json_string_value(json_object_get(listed, "id"));
    struct kv_deadline patience = kv_deadline_within(saving->deadline, STEP_PATIENCE);
    for (int64_t began = kv_now();;) {
        kv_status status = kv_drawing_begin(&saving->drawing, id, (uint32_t)count_in(listed, "dp_rank"), 0);
        if (status != KV_BUSY || saving->drawing.claim.link || kv_deadline_left(patience) == 0)
            return status;
        KV_TRY(kv_back_off(began, saving->deadline));
    }
}

static kv_status save_listed(struct saving *saving, const json_t *listed)
{
    kv_status status = claim_listed(saving, listed);
    if (status == KV_NOT_FOUND && !saving->drawing.claim.link)
        return KV_OK;
    KV_TRY(status);
    KV_TRY(write_claimed(saving, listed));
    return kv_drawing_finish(&saving->drawing);
}

static kv_status save_those(struct saving *saving, const json_t *listing, bool paused)
{
    for (size_t i = 0; i < json_array_size(listing); i++)
        if (is_paused(json_array_get(listing, i)) == paused)
            KV_TRY(save_listed(saving, json_array_get(listing, i)));
    return KV_OK;
}

/* A restore takes the paused ones through the pool proper, so they come before the others have filled it. */
static kv_status save_all(struct saving *saving, const json_t *pool, const char *path, kv_descriptor **result)
{
    const json_t *listing = json_object_get(pool, "sequences");
    const char *problem = json_string_value(json_object_get(pool, "problem"));
    if (problem)
        return kv_fail(KV_PEER_LOST, "%s", problem);
    for (size_t i = 0; i < json_array_size(listing); i++)
        saving->bytes += count_in(json_array_get(listing, i), "tokens") *
                         kv_layout_bytes_per_token(kv_client_layout(saving->client));

    KV_TRY(create(saving, path, true));
    KV_TRY(save_those(saving, listing, true));
    KV_TRY(save_those(saving, listing, false));
    KV_TRY_IN(kv_archive_finish(&saving->writer, false), "%s", saving->title);
    return describe(saving, true, transfer_of(saving), result);
}

kv_status kv_client_save(kv_client *client, const char *path, const kv_save_options *options,
                         kv_descriptor **result)
{
    KV_REQUIRE(path);
    kv_save_options given;
    KV_READ_OPTIONS(given, options);
    KV_TRY(kv_flags_check(given.flags, 0));
    if (kv_is_exchange_name(path))
        return kv_fail(KV_INVALID,
                       "%s: an exchange file holds one sequence; end the name in .tar or .tar.zst", path);

    struct saving saving = {0};
    kv_descriptor *pool;
    KV_TRY(kv_client_describe(client, &pool));
    kv_status status = begin(&saving, client, path);
    status =
        end(&saving, status ? status : save_all(&saving, json_object_get(pool->root, "pool"), path, result));
    kv_descriptor_free(pool);
    return status;
}
