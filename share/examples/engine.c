/* An engine's loop over a toy model: continuous batching, chunked prefill, and a handoff of each request to a
 * decode pool of another layout. It serves its requests with and without the handoff, and fails unless the
 * tokens are the same. In a cluster, each engine is a process for each rank, and tickets travel as text.
 *
 *     cc engine.c $(pkg-config --cflags --libs libkv) -o engine && ./engine */
#include <kv/kv.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { LAYERS = 2, HEADS = 4, HEAD_DIM = 16, WIDTH = HEADS * HEAD_DIM, VOCABULARY = 100 };
enum { REQUESTS = 6, CHUNK = 16, BATCH_TOKENS = REQUESTS * CHUNK, NEW_TOKENS = 12, MOST_TOKENS = 128 };

struct engine {
    kv_pool *pool;
    kv_server *server;
    kv_step *step;
    kv_rope *rope;
    kv_transceiver *transceiver;
    struct engine *decoder; /* that takes over after the prompt; or NULL, to decode here */
};

struct request {
    char id[16];
    struct engine *engine; /* NULL while none is to step it */
    uint32_t prompt;       /* these three count tokens */
    uint32_t known;
    uint32_t cached;
    uint32_t tokens[MOST_TOKENS];
};

/* The sentence lasts only until the next call, so it is printed before any cleaning up. */
static bool ok(kv_status status)
{
    if (status)
        fprintf(stderr, "engine: %s\n", kv_last_error());
    return !status;
}

/* The model. Its matrices are noise, and only attention carries anything from one layer to the next. */

enum { EMBEDDING, UNEMBEDDING, FIRST_PROJECTION };

static float weight(uint32_t matrix, uint32_t row, uint32_t column)
{
    uint32_t bits = matrix << 16 | row << 8 | column;
    for (int round = 0; round < 3; round++)
        bits = (bits ^ bits >> 15) * 0x9e3779b1U;
    return (float)(bits >> 16) / 65536 - 0.5F;
}

static void multiply(uint32_t matrix, const float *in, float *out, uint32_t rows)
{
    for (uint32_t row = 0; row < rows; row++) {
        out[row] = 0;
        for (uint32_t column = 0; column < WIDTH; column++)
            out[row] += weight(matrix, row, column) * in[column];
    }
}

static uint32_t sample(const float *hidden)
{
    float logits[VOCABULARY];
    multiply(UNEMBEDDING, hidden, logits, VOCABULARY);
    uint32_t best = 0;
    for (uint32_t token = 1; token < VOCABULARY; token++)
        best = logits[token] > logits[best] ? token : best;
    return best;
}

static bool run_layer(struct engine *engine, uint32_t layer, float hidden[][WIDTH], uint32_t tokens)
{
    float qkv[BATCH_TOKENS][3 * WIDTH];
    for (uint32_t token = 0; token < tokens; token++)
        multiply(FIRST_PROJECTION + layer, hidden[token], qkv[token], 3 * WIDTH);

    kv_attention call = {
        .size = sizeof call,
        .queries = {&qkv[0][0], KV_F32, tokens, HEADS, HEAD_DIM, .token_stride = sizeof *qkv},
        .keys = {&qkv[0][WIDTH], KV_F32, tokens, HEADS, HEAD_DIM, .token_stride = sizeof *qkv},
        .values = {&qkv[0][2 * WIDTH], KV_F32, tokens, HEADS, HEAD_DIM, .token_stride = sizeof *qkv},
        .output = {hidden, KV_F32, tokens, HEADS, HEAD_DIM, .token_stride = sizeof *hidden},
        .scale = 2,
        .rope = engine->rope,
    };
    return ok(kv_attend_fused(engine->step, layer, &call, NULL));
}

/* The engine. Its pools are in host memory, so every stream is NULL. */

static bool start(struct engine *engine, const char *role, const char *order, uint32_t block)
{
    char name[64];
    snprintf(name, sizeof name, "%s-%ld", role, (long)getpid());
    kv_layout_options shape = {
        .size = sizeof shape,
        .layers = LAYERS,
        .kv_heads = {&(uint32_t){HEADS}, 1},
        .head_dim = {&(uint32_t){HEAD_DIM}, 1},
        .dtype = KV_F32,
        .order = order,
        .tokens_per_block = block,
    };
    kv_capacity capacity = {sizeof capacity, .tokens = REQUESTS * MOST_TOKENS};
    kv_pool_options pool = {sizeof pool, &capacity, .device = "cpu"};
    kv_server_options server = {sizeof server, .name = name};
    kv_step_options step = {sizeof step, KV_ATTENTION, .requests = REQUESTS, .tokens = BATCH_TOKENS};
    kv_rope_options rope = {sizeof rope, .dim = HEAD_DIM};

    kv_layout *layout = NULL;
    bool has_pool = ok(kv_layout_create(&shape, &layout)) && ok(kv_pool_create(layout, &pool, &engine->pool));
    kv_layout_free(layout);
    return has_pool && ok(kv_server_start(engine->pool, &server, &engine->server)) &&
           ok(kv_step_create(engine->pool, &step, &engine->step)) &&
           ok(kv_rope_create(engine->pool, &rope, &engine->rope)) &&
           ok(kv_transceiver_open(name, NULL, &engine->transceiver));
}

/* This is right after a failure at any point: it takes NULL, cancels transfers and aborts an open pass. */
static void stop(struct engine *engine)
{
    kv_transceiver_close(engine->transceiver);
    kv_rope_destroy(engine->rope);
    kv_step_destroy(engine->step);
    kv_server_free(engine->server);
    kv_pool_destroy(engine->pool);
}

/* The pool has room for all requests. A smaller one would give KV_FULL, and the engine would shed some. */
static bool run_pass(struct engine *engine, const kv_step_plan *plan, float hidden[][WIDTH], uint32_t tokens)
{
    bool good = ok(kv_step_begin(engine->step, plan, NULL));
    for (uint32_t layer = 0; good && layer < LAYERS; layer++)
        good = run_layer(engine, layer, hidden, tokens);
    return good && ok(kv_step_end(engine->step, NULL));
}

static bool add_token(struct engine *engine, struct request *request, uint32_t token)
{
    request->tokens[request->known++] = token;
    if (request->known == request->prompt + NEW_TOKENS) {
        request->engine = NULL;
        return ok(kv_seq_remove(engine->pool, request->id, NULL));
    }
    if (!engine->decoder)
        return true;

    kv_transfer transfer;
    request->engine = NULL;
    return ok(kv_seq_publish(engine->pool, request->id, NULL)) &&
           ok(kv_transceiver_send(engine->transceiver, request->id, NULL, &transfer));
}

/* Each request brings the tokens that are not yet cached: a chunk of its prompt, or the one just sampled. */
static bool run_batch(struct engine *engine, struct request *requests)
{
    struct request *batch[REQUESTS];
    const char *ids[REQUESTS];
    uint32_t lengths[REQUESTS];
    kv_step_plan plan = {sizeof plan, .ids = ids, .lengths = lengths};
    float hidden[BATCH_TOKENS][WIDTH];
    uint32_t tokens = 0;

    for (struct request *request = requests; request < requests + REQUESTS; request++) {
        if (request->engine != engine)
            continue;
        uint32_t length = request->known - request->cached < CHUNK ? request->known - request->cached : CHUNK;
        for (uint32_t i = 0; i < length; i++, tokens++)
            for (uint32_t column = 0; column < WIDTH; column++)
                hidden[tokens][column] = weight(EMBEDDING, request->tokens[request->cached + i], column);
        batch[plan.entries] = request;
        ids[plan.entries] = request->id;
        lengths[plan.entries++] = length;
    }

    size_t entries = plan.entries;
    bool good = entries == 0 || run_pass(engine, &plan, hidden, tokens);
    for (size_t i = 0, end = 0; good && i < entries; i++) {
        end += lengths[i];
        batch[i]->cached += lengths[i];
        if (batch[i]->cached == batch[i]->known)
            good = add_token(engine, batch[i], sample(hidden[end - 1]));
    }
    return good;
}

static bool handle(struct engine *engine, const kv_event *event, struct request *requests)
{
    kv_transfer transfer;
    if (event->status) {
        fprintf(stderr, "engine: the handoff of %s has failed: %s\n", event->id, event->error);
        return false;
    }
    if (event->kind == KV_OFFERED)
        return ok(kv_transceiver_receive(engine->decoder->transceiver, event->descriptor, NULL, &transfer));
    if (event->kind == KV_SENT)
        return ok(kv_seq_remove(engine->pool, event->id, NULL));

    for (struct request *request = requests; request < requests + REQUESTS; request++)
        if (strcmp(request->id, event->id) == 0)
            request->engine = engine;
    return true;
}

static bool take_events(struct engine *engine, struct request *requests)
{
    kv_event event = {.size = sizeof event};
    bool good = true;
    while (good && kv_transceiver_next(engine->transceiver, KV_ANY_EVENT, &event) == KV_OK) {
        good = handle(engine, &event, requests);
        kv_descriptor_free(event.descriptor);
    }
    return good;
}

/* Returns false once no work is left. Every transfer ends in an event, so the wait needs no timeout. */
static bool await_work(struct engine *prefill, struct engine *decode, const struct request *requests)
{
    for (const struct request *request = requests; request < requests + REQUESTS; request++)
        if (request->engine)
            return true;

    size_t to_come = kv_transceiver_pending(prefill->transceiver, KV_ANY_EVENT) +
                     kv_transceiver_pending(decode->transceiver, KV_ANY_EVENT);
    struct pollfd events[] = {{kv_transceiver_fd(prefill->transceiver), POLLIN, 0},
                              {kv_transceiver_fd(decode->transceiver), POLLIN, 0}};
    return poll(events, 2, to_come ? -1 : 0) != 0;
}

static bool admit(struct engine *engine, struct request *request, uint32_t number)
{
    *request = (struct request){.engine = engine, .prompt = 5 + 19 * number};
    snprintf(request->id, sizeof request->id, "req-%u", number);
    for (; request->known < request->prompt; request->known++)
        request->tokens[request->known] = (request->known * 37 + number) % VOCABULARY;
    return ok(kv_seq_create(engine->pool, request->id, 0, NULL));
}

/* One request arrives in each turn, and joins those that are under way. */
static bool serve(struct engine *prefill, struct engine *decode, struct request *requests)
{
    bool good = true;
    for (uint32_t turn = 0; good && (turn < REQUESTS || await_work(prefill, decode, requests)); turn++)
        good = (turn >= REQUESTS || admit(prefill, &requests[turn], turn)) && run_batch(prefill, requests) &&
               take_events(prefill, requests) && take_events(decode, requests) && run_batch(decode, requests);
    return good;
}

static bool report(const struct request *alone, const struct request *handed)
{
    bool same = memcmp(alone->tokens, handed->tokens, sizeof alone->tokens) == 0;
    printf("%s:", handed->id);
    for (uint32_t i = handed->prompt; i < handed->known; i++)
        printf(" %u", handed->tokens[i]);
    printf("\n");
    if (!same)
        fprintf(stderr, "engine: %s has other tokens without the handoff\n", handed->id);
    return same;
}

int main(void)
{
    struct engine prefill = {0};
    struct engine decode = {0};
    struct request alone[REQUESTS] = {0};
    struct request handed[REQUESTS] = {0};

    bool good = start(&prefill, "prefill", "trtllm", 32) && start(&decode, "decode", "vllm", 8) &&
                serve(&prefill, &decode, alone);
    prefill.decoder = &decode;
    good = good && serve(&prefill, &decode, handed);
    for (int i = 0; good && i < REQUESTS; i++)
        good = report(&alone[i], &handed[i]);

    stop(&prefill);
    stop(&decode);
    return good ? 0 : 1;
}
