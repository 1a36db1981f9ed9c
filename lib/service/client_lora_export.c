/* Gathers a task from all ranks into a safetensors file, one module of one layer at a time. */
#include "adapter/exported.h"
#include "base/files.h"
#include "base/json_fields.h"
#include "layout/descriptor.h"
#include "layout/dtype.h"
#include "service/client.h"
#include "store/outflow.h"
#include "transfer/tasks.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

struct source {
    struct kv_link *link;
    struct kv_lora_cut cut;
    const char *share; /* of the current row, inside the link's message; NULL if the rank has none */
};

struct gathering {
    kv_client *client;
    const kv_lora_model *model;
    const char *task;
    const char *path;
    struct kv_deadline deadline;
    uint32_t ranks;
    struct source *sources;

    struct kv_message first_reply; /* holds the manifest */
    struct kv_lora_manifest manifest;
    uint64_t pages;

    struct kv_draft draft;
    struct kv_safetensors file;
    char *whole; /* the current row, as in the file */
    struct kv_outcome outcome;
};

static kv_status fetch_manifest(struct gathering *gathering, uint32_t rank, struct kv_lora_manifest *manifest)
{
    struct kv_link **link = &gathering->sources[rank].link;
    struct kv_deadline deadline = kv_deadline_within(gathering->deadline, KV_DEFAULT_TIMEOUT);
    KV_TRY(kv_client_reach(gathering->client, rank, deadline, link));
    kv_copy_text(gathering->outcome.lane, sizeof gathering->outcome.lane, (*link)->tcp ? "tcp" : "unix");
    kv_put_text(kv_link_request(*link), gathering->task);
    KV_TRY(kv_link_call(*link, KV_OP_GET_MANIFEST, deadline));
    return kv_get_manifest(&(*link)->message, gathering->model, manifest);
}

static kv_status compare_manifests(struct gathering *gathering)
{
    const char *pool = gathering->client->pool;
    for (uint32_t rank = 0; rank < gathering->ranks; rank++) {
        struct kv_lora_manifest manifest;
        KV_TRY_IN(fetch_manifest(gathering, rank, &manifest), "rank %u of pool %s", rank, pool);
        gathering->pages +=
            kv_lora_rows_place(gathering->model, rank, manifest.rows, manifest.row_count, NULL);
        if (rank == 0) {
            gathering->manifest = manifest;
            gathering->first_reply = gathering->sources[0].link->message;
            gathering->sources[0].link->message = (struct kv_message){0};
        }
        if (strcmp(manifest.hash, gathering->manifest.hash) != 0)
            return kv_fail(
                KV_MISMATCH,
                "pool %s: task '%s' is %s on rank 0 and %s on rank %u; load it again with --replace", pool,
                gathering->task, gathering->manifest.hash, manifest.hash, rank);
    }
    return KV_OK;
}

static bool goes_to_output(const struct gathering *gathering)
{
    return strcmp(gathering->path, "-") == 0;
}

/* Standard output too gets nothing until the file is complete. */
static kv_status create_file(struct gathering *gathering)
{
    const struct kv_lora_manifest *manifest = &gathering->manifest;
    uint64_t largest = kv_exported_lay_out(&gathering->file, gathering->model, gathering->task,
                                           manifest->hash, manifest->rows, manifest->row_count);
    gathering->whole = calloc(largest + 1, 1);
    if (!gathering->whole)
        return kv_fail_memory();
    if (!goes_to_output(gathering))
        KV_TRY(kv_draft_open(&gathering->draft, gathering->path, 0666));
    else if ((gathering->draft.fd = memfd_create("kv-task", MFD_CLOEXEC)) < 0)
        return kv_fail_errno("memfd_create");
    return kv_safetensors_write_header(gathering->draft.fd, &gathering->file);
}

static kv_status ask_for_row(struct gathering *gathering, uint32_t rank, const struct kv_lora_row *row,
                             struct kv_deadline deadline)
{
    struct source *source = &gathering->sources[rank];
    source->share = NULL;
    if (!kv_site_cut(gathering->model, rank, row->layer, row->module, &source->cut))
        return KV_OK;
    struct kv_message *request = kv_link_request(source->link);
    kv_put_text(request, gathering->task);
    kv_put_text(request, gathering->manifest.hash);
    kv_put(request, row->layer);
    kv_put(request, row->module);
    return kv_channel_ask(&source->link->channel, KV_OP_READ_ROW, request, deadline);
}

static kv_status await_row(struct gathering *gathering, uint32_t rank, const struct kv_lora_row *row,
                           struct kv_deadline deadline)
{
    struct source *source = &gathering->sources[rank];
    struct kv_message *reply = &source->link->message;
    size_t bytes;
    if (!source->link->channel.unanswered)
        return KV_OK;
    KV_TRY(kv_channel_await(&source->link->channel, reply, deadline));
    source->share = kv_get_bytes(reply, &bytes);
    reply->spoiled = reply->spoiled || bytes != kv_share_of_row_bytes(gathering->model, rank, row);
    return kv_message_check(reply);
}

/* Goes through a rank's share and the whole row side by side, to copy or to compare. */
struct walk {
    char *whole;
    const char *share;
    bool compares;
    bool differs;
};

/* A matrix is `lines` of the side's features, each of `unit` bytes. */
static void walk_matrix(struct walk *walk, uint64_t lines, const struct kv_lora_side *side, uint64_t features,
                        uint64_t unit)
{
    for (; lines > 0; lines--, walk->whole += features * unit, walk->share += side->length * unit)
        for (uint32_t i = 0; i < side->stretch_count; i++) {
            const struct kv_lora_stretch *stretch = &side->stretches[i];
            char *whole = walk->whole + stretch->whole * unit;
            const char *share = walk->share + stretch->local * unit;
            if (walk->compares)
                walk->differs = walk->differs || memcmp(whole, share, stretch->count * unit) != 0;
            else
                memcpy(whole, share, stretch->count * unit);
        }
}

static struct walk walk_row(const struct gathering *gathering, const struct source *source,
                            const struct kv_lora_row *row, bool compares)
{
    const struct kv_site *site = kv_site_find(gathering->model, row->layer, row->module);
    uint64_t width = kv_dtype_bytes(gathering->model->dtype);
    struct walk walk = {gathering->whole, source->share, compares, false};
    walk_matrix(&walk, (uint64_t)site->experts * row->rank, &source->cut.in, site->in, width);
    walk_matrix(&walk, site->experts, &source->cut.out, site->out, width * row->rank);
    if (row->flags & KV_ROW_HAS_MAGNITUDES)
        walk_matrix(&walk, site->experts, &source->cut.out, site->out, width);
    return walk;
}

/* Whatever several ranks hold is compared, so that the file is true of every one of them. */
static kv_status gather_row(struct gathering *gathering, const struct kv_lora_row *row, uint64_t *bytes)
{
    const char *pool = gathering->client->pool;
    struct kv_deadline deadline = kv_deadline_within(gathering->deadline, KV_DEFAULT_TIMEOUT);
    for (uint32_t rank = 0; rank < gathering->ranks; rank++)
        KV_TRY_IN(ask_for_row(gathering, rank, row, deadline), "rank %u of pool %s", rank, pool);
    for (uint32_t rank = 0; rank < gathering->ranks; rank++) {
        const struct source *source = &gathering->sources[rank];
        KV_TRY_IN(await_row(gathering, rank, row, deadline), "rank %u of pool %s", rank, pool);
        if (source->share)
            *bytes = (uint64_t)(walk_row(gathering, source, row, false).whole - gathering->whole);
    }
    for (uint32_t rank = 0; rank < gathering->ranks; rank++)
        if (gathering->sources[rank].share &&
            walk_row(gathering, &gathering->sources[rank], row, true).differs)
            return kv_fail(KV_DAMAGED,
                           "pool %s: rank %u and a later one hold different values of layers.%u.%s", pool,
                           rank, row->layer, kv_module_name(row->module));
    return KV_OK;
}

static kv_status write_file(struct gathering *gathering)
{
    const struct kv_safetensors *file = &gathering->file;
    uint64_t *done = &gathering->outcome.bytes;
    const char *name = goes_to_output(gathering) ? "standard output" : gathering->path;
    KV_TRY_IN(create_file(gathering), "%s", name);
    for (size_t i = 0; i < gathering->manifest.row_count; i++) {
        uint64_t bytes = 0;
        KV_TRY(gather_row(gathering, &gathering->manifest.rows[i], &bytes));
        KV_TRY_IN(kv_write_at(gathering->draft.fd, gathering->whole, bytes, file->data_offset + *done), "%s",
                  name);
        kv_client_show_progress(gathering->client, *done += bytes, file->data_bytes);
    }
    KV_TRY_IN(goes_to_output(gathering)
                  ? kv_copy_to_output(gathering->draft.fd, file->data_offset + file->data_bytes,
                                      gathering->deadline)
                  : kv_draft_publish(&gathering->draft, true),
              "%s", name);
    return KV_OK;
}

static kv_status run(struct gathering *gathering, kv_descriptor **result)
{
    int64_t started = kv_now();
    KV_TRY(compare_manifests(gathering));
    KV_TRY(write_file(gathering));

    json_t *task = kv_task_to_json(gathering->task, "exported", gathering->manifest.hash, gathering->pages);
    json_t *file = kv_json_with_label(json_object(), "format", "safetensors");
    file = kv_json_with_count(file, "bytes", gathering->file.data_offset + gathering->file.data_bytes);
    json_t *root = kv_json_with(kv_client_describe_part(gathering->client, "task", task), "file", file);
    return kv_descriptor_wrap(
        kv_json_with(root, "transfer", kv_transfer_to_json("file", &gathering->outcome, started, false)),
        result);
}

kv_status kv_client_lora_export(kv_client *client, const char *task, const char *path, kv_descriptor **result)
{
    KV_REQUIRE(path);
    struct gathering gathering = {.client = client, .task = task, .path = path, .draft.fd = -1};
    KV_TRY(kv_label_check("task id", task));
    KV_TRY(kv_client_begin(client, KV_DEFAULT_FILE_TIMEOUT, &gathering.deadline));
    KV_TRY(kv_client_learn_lora_model(client, gathering.deadline));
    gathering.model = client->lora_model;
    gathering.ranks = kv_layout_ranks(kv_client_layout(client));
    gathering.sources = calloc(gathering.ranks, sizeof *gathering.sources);
    if (!gathering.sources)
        return kv_fail_memory();

    kv_status status = run(&gathering, result);
    for (uint32_t rank = 0; rank < gathering.ranks; rank++)
        kv_link_return(&client->peers, gathering.sources[rank].link);
    kv_draft_close(&gathering.draft);
    kv_message_free(&gathering.first_reply);
    json_decref(gathering.file.header);
    free(gathering.sources);
    free(gathering.whole);
    return status;
}
