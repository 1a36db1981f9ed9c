/* The target for the wire protocol. Few messages mean anything outside a conversation, so an input picks a
 * real one, and then lists edits to its requests and replies. Its first byte is the choice. */
#include "fuzz/conversations.h"
#include "fuzz/tampering.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define HYBRID 0x80

/* NULL edits the joining of the ranks. */
static conversation *const conversations[] = {
    NULL,       transfer_by_shm, transfer_by_sockets, amend_offers,  revise_sequences,
    pass_files, page_adapter,    attach_engines,      stream_layers, form_group,
};

static const char *const caches[] = {
    "{\"kv\": 1, \"cache\": {\"dtype\": \"fp8_e4m3\", \"block_reuse\": true, \"layers\": ["
    "{\"count\": 2, \"kv_heads\": 2, \"head_dim\": 8}]}}",
    "{\"kv\": 1, \"cache\": {\"dtype\": \"f32\", \"layers\": ["
    "{\"kv_heads\": 2, \"head_dim\": 8, \"window\": 6, \"cross\": {\"kv_heads\": 2, \"head_dim\": 4}},"
    "{\"kind\": \"recurrent\", \"states\": [{\"name\": \"ssm\", \"heads\": 2, \"rows\": 3, \"dim\": 4}]},"
    "{\"kv_heads\": 2, \"head_dim\": 8}]}}",
};

static double joining_patience;
static unsigned most_messages[UINT8_MAX + 1]; /* of each choice */

struct job {
    void (*work)(struct side *side, uint32_t rank);
    struct side *side;
};

static void *work_as_second(void *argument)
{
    const struct job *job = argument;
    job->work(job->side, 1);
    return NULL;
}

void on_both_ranks(void (*work)(struct side *side, uint32_t rank), struct side *side)
{
    pthread_t thread;
    struct job job = {work, side};
    REQUIRE(pthread_create(&thread, NULL, work_as_second, &job) == 0);
    work(side, 0);
    pthread_join(thread, NULL);
}

static void start_rank(struct side *side, uint32_t rank)
{
    kv_capacity capacity = {sizeof capacity, .tokens = 128, .staging_bytes = 1032 << 10, .host_tokens = 64};
    kv_pool_options pool = {sizeof pool, &capacity, "cpu", rank, .threads = 1};
    kv_lora_options lora = {sizeof lora, .host.bytes = 1 << 14};
    REQUIRE(kv_pool_create(side->layout, &pool, &side->pools[rank]) == KV_OK);
    REQUIRE(!side->model ||
            !kv_lora_cache_create(side->pools[rank], side->model, &lora, &side->caches[rank]));
    kv_server_options server = {sizeof server, side->name, "127.0.0.1:0", .timeout = joining_patience,
                                .lora = side->caches[rank]};
    succeeds(kv_server_start(side->pools[rank], &server, &side->servers[rank]));
}

static void describe(struct side *side, const char *cache, kv_layout_options split)
{
    kv_descriptor *descriptor;
    kv_layout *base;
    REQUIRE(!kv_descriptor_parse(cache, strlen(cache), &descriptor) &&
            !kv_layout_from_descriptor(descriptor, &base));
    split.size = sizeof split;
    split.base = base;
    REQUIRE(kv_layout_create(&split, &side->layout) == KV_OK);
    kv_layout_free(base);
    kv_descriptor_free(descriptor);
}

static void give_adapters(struct side *side)
{
    kv_module_shape shape = {sizeof shape, KV_ATTN_Q, .in = 8, .out = 8, .split = KV_SPLIT_OUT};
    kv_lora_model_options options = {sizeof options, .shapes = &shape, .shape_count = 1, .max_rank = 8};
    REQUIRE(kv_lora_model_create(side->layout, &options, &side->model) == KV_OK);
}

static void connect_to(struct side *side, double patience)
{
    kv_client_close(side->client);
    side->client = NULL;
    REQUIRE(!kv_client_open(side->name, &(kv_client_options){sizeof(kv_client_options), .timeout = patience},
                            &side->client) ||
            patience <= PATIENCE);
}

static void stop(struct side *side)
{
    kv_client_close(side->client);
    for (uint32_t rank = 0; rank < RANKS; rank++)
        kv_server_free(side->servers[rank]);
    for (uint32_t rank = 0; rank < RANKS; rank++) {
        kv_lora_cache_destroy(side->caches[rank]);
        kv_pool_destroy(side->pools[rank]);
    }
    kv_lora_model_free(side->model);
    kv_layout_free(side->layout);
}

static void converse(conversation *talk, struct side *a, struct side *b, struct input edits)
{
    joining_patience = 60;
    on_both_ranks(start_rank, a);
    on_both_ranks(start_rank, b);
    connect_to(a, 60);
    REQUIRE(fill(a, "s") == KV_OK);

    /* Without edits, the conversation must be one that works. */
    connect_to(a, edits.count ? PATIENCE : 60);
    connect_to(b, edits.count ? PATIENCE : 60);
    tamper(edits);
    if (a->client && b->client)
        talk(a, b);
    REQUIRE(edits.count || !a->failures);
}

void fuzz_wire(struct input input)
{
    if (!input.count)
        return;
    uint8_t choice = (uint8_t)*input.at;
    conversation *talk = conversations[choice % HYBRID % COUNT(conversations)];
    struct input edits = {input.at + 1, input.count - 1};
    struct side a = {.name = "a"};
    struct side b = {.name = "b"};
    describe(&a, caches[choice / HYBRID], (kv_layout_options){.tp = RANKS, .tokens_per_block = 4});
    describe(&b, caches[choice / HYBRID],
             (kv_layout_options){.pp = RANKS, .tokens_per_block = 8, .order = "vllm"});
    if (!talk || talk == page_adapter)
        give_adapters(&a);

    forget_listeners();
    if (talk) {
        converse(talk, &a, &b, edits);
    } else {
        joining_patience = PATIENCE;
        tamper(edits);
        on_both_ranks(start_rank, &a);
    }
    unsigned messages = tamper((struct input){0});
    most_messages[choice] = messages > most_messages[choice] ? messages : most_messages[choice];
    stop(&a);
    stop(&b);
}

/* Keeps some of the edits, and adds one. */
size_t mutate_wire(uint8_t *data, size_t size, size_t most, unsigned seed)
{
    if (!size || !most_messages[*data])
        return 0;
    struct edit edit = random_edit(most_messages[*data], &seed);
    size_t kept = 1 + (size_t)rand_r(&seed) % (1 + (size - 1) / sizeof edit) * sizeof edit;
    if (kept + sizeof edit > most)
        return 0;
    memcpy(data + kept, &edit, sizeof edit);
    return kept + sizeof edit;
}
