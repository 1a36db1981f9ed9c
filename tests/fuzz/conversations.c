/* Any of these calls may fail once a message has been edited, and so none relies on the one before. */
#include "fuzz/conversations.h"

#include "fuzz/tampering.h"
#include "wire/socket.h"

#include <stdlib.h>
#include <unistd.h>

#define OPTIONS(type, ...) (&(type){sizeof(type), __VA_ARGS__})

static const int32_t token_values[TOKENS] = {3, 1, 4, 1, 5, 9, 2, 6};
static const kv_extra_key image = {.token = 5};
static const kv_token_ids token_ids = {sizeof token_ids, token_values, TOKENS, &image, 1};
static const kv_seq_options prompt = {sizeof prompt, .salt = "salt", .token_ids = &token_ids};

static bool attempt(struct side *side, kv_status status)
{
    __atomic_add_fetch(&side->failures, status != KV_OK, __ATOMIC_RELAXED);
    return succeeds(status);
}

static void attempt_for(struct side *side, kv_status status, kv_descriptor **result)
{
    if (attempt(side, status))
        kv_descriptor_free(*result);
}

kv_status fill(struct side *side, const char *id)
{
    return kv_client_fill(side->client, id, TOKENS, 1, &prompt, NULL);
}

static void transfer(struct side *a, struct side *b, const char *copies_by, const char *moves_by)
{
    for (uint64_t moves = 0; moves < 2; moves++) {
        kv_descriptor *ticket;
        kv_descriptor *result;
        if (!attempt(a, kv_client_offer(a->client, "s", OPTIONS(kv_offer_options, .flags = moves * KV_MOVE),
                                        &ticket)))
            return;
        kv_receive_options options = {sizeof options, moves ? "u" : "t", moves ? moves_by : copies_by,
                                      .flags = KV_VERIFY};
        attempt_for(a, kv_client_receive(b->client, ticket, &options, &result), &result);
        kv_descriptor_free(ticket);
    }
}

void transfer_by_shm(struct side *a, struct side *b)
{
    transfer(a, b, "shm", "shm");
}

void transfer_by_sockets(struct side *a, struct side *b)
{
    transfer(a, b, "tls", "tcp");
}

void amend_offers(struct side *a, struct side *b)
{
    kv_descriptor *ticket;
    kv_descriptor *result;
    (void)b;
    if (!attempt(a, kv_client_offer(a->client, "s", NULL, &ticket)))
        return;
    attempt(a, kv_client_renew(a->client, ticket, 5));
    attempt_for(a, kv_client_describe(a->client, &result), &result);
    attempt(a, kv_client_withdraw(a->client, ticket));
    attempt(a, kv_client_cancel(a->client, "s"));
    attempt(a, kv_client_forget_prefixes(a->client));
    attempt(a, kv_client_clear(a->client));
    kv_descriptor_free(ticket);
}

void revise_sequences(struct side *a, struct side *b)
{
    kv_descriptor *result;
    (void)b;
    attempt(a, fill(a, "t"));
    attempt_for(a, kv_client_fork(a->client, "s", "u", KV_ALL_TOKENS, &result), &result);
    attempt_for(a, kv_client_pop(a->client, "u", 0, &result), &result);
    attempt_for(a, kv_client_set_window(a->client, "u", 8, 0, &result), &result);
    attempt_for(a, kv_client_pause(a->client, "t", &result), &result);
    attempt_for(a, kv_client_resume(a->client, "t", &result), &result);
    attempt_for(a, kv_client_describe_seq(a->client, "u", &result), &result);
    attempt(a, kv_client_remove(a->client, (const char *[]){"s", "u"}, 2));
}

void pass_files(struct side *a, struct side *b)
{
    kv_descriptor *result;
    kv_import_options options = {sizeof options, "t", .flags = KV_VERIFY};
    if (attempt(a, kv_client_export(a->client, "s", "s.safetensors", NULL, NULL)))
        attempt_for(a, kv_client_import(b->client, "s.safetensors", &options, &result), &result);
    attempt(a, kv_client_fork(a->client, "s", "u", KV_ALL_TOKENS, NULL));
    if (attempt(a, kv_client_save(a->client, "pool.tar", NULL, NULL)))
        attempt_for(a, kv_client_import(b->client, "pool.tar", NULL, &result), &result);
}

void page_adapter(struct side *a, struct side *b)
{
    static const float values[64] = {1, 2, 3};
    kv_adapter_module module = {sizeof module, 0, KV_ATTN_Q, 2, KV_F32, 1, values, values, values};
    kv_lora_source source = {.size = sizeof source};
    kv_lora_model *model;
    kv_descriptor *result;
    (void)b;
    if (attempt(a, kv_client_lora_get_model(a->client, &model)))
        kv_lora_model_free(model);
    REQUIRE(
        !kv_adapter_create(a->model, &module, 1, OPTIONS(kv_adapter_options, .threads = 1), &source.adapter));
    attempt_for(a, kv_client_lora_load(a->client, "task", &source, &result), &result);
    attempt_for(a, kv_client_lora_pin(a->client, "task", true, &result), &result);
    attempt_for(a, kv_client_lora_describe(a->client, &result), &result);
    attempt_for(a, kv_client_lora_export(a->client, "task", "task.safetensors", &result), &result);
    attempt_for(a, kv_client_lora_evict(a->client, "task", &result), &result);
    kv_adapter_free(source.adapter);
}

static void work_attached(struct side *side, kv_pool *pool)
{
    kv_prefix found = {.size = sizeof found};
    attempt(side, kv_seq_create(pool, "t", TOKENS, &prompt));
    attempt(side, kv_seq_publish(pool, "t", NULL));
    attempt(side, kv_seq_fork(pool, "s", "u", KV_ALL_TOKENS, 0));
    attempt(side, kv_prefix_claim(pool, "v", &prompt, KV_ALL_TOKENS, &found, NULL));
    attempt(side, kv_pool_get_info(pool, OPTIONS(kv_pool_info, 0)));
    attempt(side, kv_seq_remove(pool, "s", NULL));
}

void attach_engines(struct side *a, struct side *b)
{
    kv_pool *pools[RANKS] = {0};
    (void)b;
    for (uint32_t rank = 0; rank < RANKS; rank++)
        if (attempt(a, kv_pool_attach(a->name, OPTIONS(kv_attach_options, rank, 1, .timeout = PATIENCE),
                                      &pools[rank])))
            work_attached(a, pools[rank]);
    for (uint32_t rank = 0; rank < RANKS; rank++)
        kv_pool_destroy(pools[rank]);
}

static void receive_behind_prefill(struct side *a, struct side *b, kv_transceiver *sender)
{
    kv_event event = {.size = sizeof event};
    kv_transfer transfer;
    attempt(a, kv_transceiver_send(sender, "t", OPTIONS(kv_offer_options, .flags = KV_STREAM), &transfer));
    attempt(a, kv_transceiver_wait(sender, KV_OFFERED, 1, PATIENCE));
    if (!attempt(a, kv_transceiver_next(sender, KV_OFFERED, &event)) || !event.descriptor)
        return;
    for (uint32_t rank = 0; rank < RANKS; rank++)
        attempt(a, kv_seq_publish(a->pools[rank], "t", NULL));
    attempt(a, kv_client_receive(b->client, event.descriptor, OPTIONS(kv_receive_options, .flags = KV_INTO),
                                 NULL));
    attempt(a, kv_transceiver_wait(sender, KV_SENT, 1, PATIENCE));
    kv_descriptor_free(event.descriptor);
}

void stream_layers(struct side *a, struct side *b)
{
    kv_transceiver *sender;
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        attempt(a, kv_seq_create(a->pools[rank], "t", TOKENS, NULL));
        attempt(a, kv_seq_create(b->pools[rank], "t", TOKENS, NULL));
    }
    if (!attempt(a,
                 kv_transceiver_open(a->name, OPTIONS(kv_transceiver_options, .timeout = PATIENCE), &sender)))
        return;
    receive_behind_prefill(a, b, sender);
    kv_transceiver_close(sender);
}

static char leader[32];

static void take_part(struct side *side, uint32_t rank)
{
    kv_group *group;
    kv_group *part = NULL;
    size_t sizes[RANKS];
    void *all = NULL;
    if (!attempt(side, kv_group_create(OPTIONS(kv_group_options, rank, RANKS, leader, .timeout = PATIENCE),
                                       &group)))
        return;
    if (attempt(side, kv_group_allgatherv(group, "words", 1 + rank, sizes, &all)))
        attempt(side, kv_group_split(group, 0, -(int64_t)rank, &part));
    kv_group_free(part);
    kv_group_free(group);
    free(all);
}

void form_group(struct side *a, struct side *b)
{
    int fd;
    struct kv_endpoint free_port = {.host = "127.0.0.1"};
    (void)b;
    REQUIRE(kv_listen_tcp(&free_port, (char[IF_NAMESIZE]){0}, &fd) == KV_OK);
    close(fd);
    forget_listeners();
    snprintf(leader, sizeof leader, "%s:%u", free_port.host, free_port.port);
    on_both_ranks(take_part, a);
}
