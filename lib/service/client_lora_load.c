/* Loads an adapter into a pool: the pool reserves, the client streams each rank its share, the pool commits.
 */
#include "adapter/adapter.h"
#include "base/json_fields.h"
#include "base/options.h"
#include "layout/descriptor.h"
#include "service/client.h"
#include "transfer/tasks.h"

#include <stdlib.h>

/* Rows are cut from the adapter a batch at a time, and leave in pieces that a message keeps its memory for.
 */
#define BATCH_BYTES (2 * KV_MIB)
#define PIECE_BYTES (252 * KV_KIB)
#define PIECES_IN_FLIGHT 32

struct loading {
    kv_client *client;
    const char *task;
    uint64_t flags;
    kv_adapter *adapter;
    struct kv_lora_manifest manifest;
    struct kv_deadline deadline;
    struct kv_nonce nonce;
    uint64_t *awaited; /* bytes, by each rank */
    uint64_t bytes;
    struct kv_outcome outcome;

    struct kv_workers *workers;
    char **targets;
    char *batch;
    uint64_t batch_bytes;
};

/* One rank's stream. */
struct delivery {
    struct kv_link *link;
    struct kv_message reply;
    uint32_t rank;
    size_t next_row;
    uint64_t sent;
};

static uint64_t bytes_of_row(const struct loading *loading, uint32_t rank, size_t row)
{
    return kv_share_of_row_bytes(loading->client->lora_model, rank, &loading->manifest.rows[row]);
}

static kv_status cut_batch(struct loading *loading, struct delivery *delivery, uint64_t *bytes)
{
    size_t first = delivery->next_row;
    for (*bytes = 0; delivery->next_row < loading->manifest.row_count; delivery->next_row++) {
        uint64_t more = bytes_of_row(loading, delivery->rank, delivery->next_row);
        if (*bytes + more > loading->batch_bytes)
            break;
        loading->targets[delivery->next_row] = more ? loading->batch + *bytes : NULL;
        *bytes += more;
    }
    kv_status status = kv_adapter_fill(loading->adapter, loading->workers, delivery->rank, loading->targets);
    while (first < delivery->next_row)
        loading->targets[first++] = NULL;
    return status;
}

static kv_status await_pieces(const struct loading *loading, struct delivery *delivery, unsigned most_left)
{
    struct kv_channel *channel = &delivery->link->channel;
    while (channel->unanswered > most_left)
        KV_TRY(kv_channel_await(channel, &delivery->reply, loading->deadline));
    return KV_OK;
}

static kv_status send_piece(struct loading *loading, struct delivery *delivery, const char *piece,
                            size_t bytes)
{
    KV_TRY(await_pieces(loading, delivery, PIECES_IN_FLIGHT - 1));
    struct kv_message *request = kv_link_request(delivery->link);
    kv_put_nonce(request, loading->nonce);
    kv_put(request, delivery->sent);
    kv_put_bytes(request, piece, bytes);
    KV_TRY(kv_channel_ask(&delivery->link->channel, KV_OP_WRITE_SHARE, request, loading->deadline));
    delivery->sent += bytes;
    kv_client_show_progress(loading->client, loading->outcome.bytes += bytes, loading->bytes);
    return KV_OK;
}

static kv_status deliver(struct loading *loading, struct delivery *delivery)
{
    KV_TRY(kv_client_reach(loading->client, delivery->rank, loading->deadline, &delivery->link));
    kv_copy_text(loading->outcome.lane, sizeof loading->outcome.lane, delivery->link->tcp ? "tcp" : "unix");
    while (delivery->next_row < loading->manifest.row_count) {
        uint64_t bytes;
        KV_TRY(cut_batch(loading, delivery, &bytes));
        for (uint64_t at = 0; at < bytes; at += PIECE_BYTES)
            KV_TRY(send_piece(loading, delivery, loading->batch + at, kv_min(bytes - at, PIECE_BYTES)));
    }
    return await_pieces(loading, delivery, 0);
}

static kv_status equip(struct loading *loading, uint32_t ranks)
{
    loading->batch_bytes = BATCH_BYTES;
    for (uint32_t rank = 0; rank < ranks; rank++)
        for (size_t row = 0; row < loading->manifest.row_count; row++)
            loading->batch_bytes = kv_max(loading->batch_bytes, bytes_of_row(loading, rank, row));
    loading->batch = malloc(loading->batch_bytes);
    loading->targets = calloc(loading->manifest.row_count + 1, sizeof *loading->targets);
    return loading->batch && loading->targets ? kv_workers_create(1, &loading->workers) : kv_fail_memory();
}

static kv_status deliver_all(struct loading *loading)
{
    kv_client *client = loading->client;
    uint32_t ranks = kv_layout_ranks(kv_client_layout(client));
    loading->awaited = calloc(ranks, sizeof *loading->awaited);
    if (!loading->awaited)
        return kv_fail_memory();
    loading->nonce = kv_get_nonce(&client->link->message);
    for (uint32_t rank = 0; rank < ranks; rank++)
        loading->bytes += loading->awaited[rank] = kv_get(&client->link->message);
    KV_TRY(kv_message_check(&client->link->message));
    if (loading->bytes)
        KV_TRY(equip(loading, ranks));

    for (uint32_t rank = 0; loading->bytes && rank < ranks; rank++) {
        struct delivery delivery = {.rank = rank};
        kv_status status = loading->awaited[rank] ? deliver(loading, &delivery) : KV_OK;
        kv_link_return(&client->peers, delivery.link);
        kv_message_free(&delivery.reply);
        KV_TRY_IN(status, "rank %u of pool %s", rank, client->pool);
    }
    return KV_OK;
}

/* Also after a failure, so that the pages are back by the time the caller hears of it. */
static kv_status conclude(struct loading *loading, kv_status status)
{
    struct kv_failure failure = {0};
    kv_failure_keep(&failure, status);
    kv_put(kv_link_request(loading->client->link), !status);
    kv_failure_keep(&failure, kv_client_call(loading->client, KV_OP_END_LOAD,
                                             status ? kv_deadline_in(0, -1) : loading->deadline));
    return kv_failure_raise(&failure);
}

static kv_status describe(struct loading *loading, int64_t started, kv_descriptor **result)
{
    json_t *task;
    kv_descriptor *adapter;
    KV_TRY(kv_get_json(&loading->client->link->message, &task));
    json_t *root = kv_client_describe_part(loading->client, "task", task);
    kv_status status = kv_adapter_describe(loading->adapter, &adapter);
    if (status) {
        json_decref(root);
        return status;
    }
    root = kv_json_with(root, "adapter", json_incref(json_object_get(adapter->root, "adapter")));
    kv_descriptor_free(adapter);
    return kv_descriptor_wrap(
        kv_json_with(root, "transfer", kv_transfer_to_json("file", &loading->outcome, started, false)),
        result);
}

static kv_status load(struct loading *loading, kv_descriptor **result)
{
    kv_client *client = loading->client;
    int64_t started = kv_now();
    KV_TRY(kv_client_begin(client, KV_DEFAULT_TIMEOUT, &loading->deadline));
    KV_TRY(kv_client_learn_lora_model(client, loading->deadline));
    if (!kv_lora_model_equal(kv_adapter_model(loading->adapter), client->lora_model))
        return kv_fail(KV_MISMATCH, "the adapter was read against another model or layout than pool %s's",
                       client->pool);
    loading->manifest.hash = kv_adapter_hash(loading->adapter);
    loading->manifest.rows = kv_adapter_rows(loading->adapter, &loading->manifest.row_count);

    struct kv_message *request = kv_link_request(client->link);
    kv_put_text(request, loading->task);
    kv_put(request, loading->flags);
    kv_put_manifest(request, &loading->manifest);
    KV_TRY(kv_client_call(client, KV_OP_BEGIN_LOAD, loading->deadline));
    KV_TRY(conclude(loading, deliver_all(loading)));
    return result ? describe(loading, started, result) : KV_OK;
}

/* The load's time begins only after this, since a pipe may be slow. */
static kv_status read_adapter(kv_client *client, const kv_lora_source *source, kv_adapter **adapter)
{
    struct kv_deadline deadline;
    KV_TRY(kv_client_begin(client, KV_DEFAULT_TIMEOUT, &deadline));
    KV_TRY(kv_client_learn_lora_model(client, deadline));
    return kv_adapter_open(client->lora_model, source->path, source->options, adapter);
}

kv_status kv_client_lora_load(kv_client *client, const char *task, const kv_lora_source *source,
                              kv_descriptor **result)
{
    kv_lora_source given;
    KV_READ_OPTIONS(given, source);
    KV_TRY(kv_flags_check(given.flags, KV_LOAD_FLAGS));
    KV_TRY(kv_label_check("task id", task));
    if (!given.adapter == !given.path)
        return kv_fail(KV_INVALID, "the source must have either an adapter or a path");

    struct loading loading = {.client = client, .task = task, .flags = given.flags, .adapter = given.adapter};
    if (given.path)
        KV_TRY(read_adapter(client, &given, &loading.adapter));
    kv_status status = load(&loading, result);
    if (given.path)
        kv_adapter_free(loading.adapter);
    kv_workers_destroy(loading.workers);
    free(loading.awaited);
    free(loading.targets);
    free(loading.batch);
    return status;
}
