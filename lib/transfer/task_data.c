/* Takes a rank's share of an adapter from a client, and gives it back. Every piece is a message, which has
 * passed its checksum before it touches a page; and no page is held while the client is waited for. */
#include "layout/dtype.h"
#include "transfer/tasks.h"

#include <string.h>

kv_status kv_node_check_lora(const struct kv_node *node)
{
    return node->lora
               ? KV_OK
               : kv_fail(KV_DISABLED, "it has no adapter cache; start it with --model and --lora-size");
}

void kv_put_manifest(struct kv_message *message, const struct kv_lora_manifest *manifest)
{
    kv_put_text(message, manifest->hash);
    kv_put_bytes(message, manifest->rows, manifest->row_count * sizeof *manifest->rows);
}

kv_status kv_get_manifest(struct kv_message *message, const kv_lora_model *model,
                          struct kv_lora_manifest *manifest)
{
    size_t bytes;
    manifest->hash = kv_get_text(message);
    manifest->rows = kv_get_bytes(message, &bytes);
    manifest->row_count = bytes / sizeof *manifest->rows;
    if (bytes % sizeof *manifest->rows || strlen(manifest->hash) >= KV_HASH_BYTES)
        message->spoiled = true;
    KV_TRY(kv_message_check(message));
    KV_TRY(kv_label_check("adapter's hash", manifest->hash));
    return kv_lora_rows_check(model, manifest->rows, manifest->row_count);
}

uint64_t kv_share_of_row_bytes(const kv_lora_model *model, uint32_t rank, const struct kv_lora_row *row)
{
    struct kv_lora_cut cut;
    if (!kv_site_cut(model, rank, row->layer, row->module, &cut))
        return 0;
    uint64_t magnitudes = row->flags & KV_ROW_HAS_MAGNITUDES ? cut.out.length : 0;
    uint64_t values = (uint64_t)row->rank * ((uint64_t)cut.in.length + cut.out.length) + magnitudes;
    return values * cut.experts * kv_dtype_bytes(model->dtype);
}

static kv_status write_piece(struct kv_task_change *change, uint64_t offset, const char *piece, size_t bytes)
{
    if (offset != change->bytes_written || bytes > change->bytes - offset)
        return kv_fail(KV_INVALID, "a piece of the adapter is out of order, or past its end");
    change->bytes_written += bytes;
    while (bytes > 0) {
        struct kv_awaited_row *row = &change->rows[change->next_row];
        size_t count = kv_min(bytes, row->bytes);
        memcpy(row->next, piece, count);
        row->next += count;
        row->bytes -= count;
        change->next_row += row->bytes == 0;
        piece += count;
        bytes -= count;
    }
    return KV_OK;
}

static struct kv_task_change *find_awaited(struct kv_node *node, struct kv_nonce load)
{
    KV_EACH (entry, &node->awaited_shares) {
        struct kv_task_change *change = KV_CONTAINER(entry, struct kv_task_change, in_node);
        if (kv_nonce_equal(change->load, load))
            return change;
    }
    return NULL;
}

/* The lock keeps the pages from a new owner for as long as this writes. */
kv_status kv_handle_write_share(struct kv_session *session)
{
    struct kv_node *node = session->node;
    size_t bytes;
    struct kv_nonce load = kv_get_nonce(&session->request);
    uint64_t offset = kv_get(&session->request);
    const char *piece = kv_get_bytes(&session->request, &bytes);
    KV_TRY(kv_message_check(&session->request));

    pthread_mutex_lock(&node->shares_lock);
    struct kv_task_change *change = find_awaited(node, load);
    kv_status status = change ? write_piece(change, offset, piece, bytes)
                              : kv_fail(KV_TIMEOUT, "the pool has stopped waiting for this load");
    pthread_mutex_unlock(&node->shares_lock);
    return status;
}

static kv_status hold_requested(struct kv_session *session, struct kv_lora_hold **hold,
                                struct kv_lora_manifest *manifest)
{
    const char *task = kv_get_text(&session->request);
    KV_TRY(kv_message_check(&session->request));
    KV_TRY(kv_node_check_lora(session->node));
    return kv_lora_hold(session->node->lora, task, hold, manifest);
}

kv_status kv_handle_get_manifest(struct kv_session *session)
{
    struct kv_lora_hold *hold;
    struct kv_lora_manifest manifest;
    KV_TRY(hold_requested(session, &hold, &manifest));
    kv_put_manifest(&session->reply, &manifest);
    kv_lora_let_go(hold);
    return KV_OK;
}

static kv_status read_row(struct kv_session *session, struct kv_lora_hold *hold,
                          const struct kv_lora_manifest *manifest)
{
    const struct kv_node *node = session->node;
    const char *hash = kv_get_text(&session->request);
    uint64_t layer = kv_get(&session->request);
    uint64_t module = kv_get(&session->request);
    KV_TRY(kv_message_check(&session->request));
    if (strcmp(hash, manifest->hash) != 0)
        return kv_fail(KV_BUSY, "the task was replaced while it was being read");

    for (size_t i = 0; i < manifest->row_count; i++) {
        const struct kv_lora_row *row = &manifest->rows[i];
        if (row->layer != layer || row->module != module)
            continue;
        uint64_t bytes = kv_share_of_row_bytes(kv_lora_cache_model(node->lora), node->pool->rank, row);
        char *room = kv_put_room(&session->reply, bytes);
        return !room ? kv_fail_memory() : bytes ? kv_lora_read_row(hold, i, room) : KV_OK;
    }
    return kv_fail(KV_MISMATCH, "the task lacks a module that it has on another rank");
}

kv_status kv_handle_read_row(struct kv_session *session)
{
    struct kv_lora_hold *hold;
    struct kv_lora_manifest manifest;
    KV_TRY(hold_requested(session, &hold, &manifest));
    kv_status status = read_row(session, hold, &manifest);
    kv_lora_let_go(hold);
    return status;
}
