/* Transfers that follow an engine, layer by layer. */
#include "pair.h"

#include "pool/pool.h"

#define CASES 30

static struct pair pair;
static kv_transceiver *receiver;
static kv_descriptor *ticket;

static void start(void)
{
    serve(&pair.source, "source", 1);
    serve(&pair.target, "target", 1);
    assert_ok(kv_transceiver_open("target", NULL, &receiver));
    naive_reserve(&pair.source.pool, "s");
    naive_reserve(&pair.target.pool, "s");
}

static int stop(void **state)
{
    (void)state;
    kv_descriptor_free(ticket);
    ticket = NULL;
    kv_transceiver_close(receiver);
    stop_pair(&pair);
    return 0;
}

static int start_small(void **state)
{
    (void)state;
    pair.source.pool = small_split(2, 16, NULL);
    pair.target.pool = small_split(1, 24, NULL);
    start();
    return 0;
}

static kv_transfer begin_streaming(const char *transport, uint64_t first_token, double lease)
{
    kv_offer_options offer = {sizeof offer, lease, KV_STREAM, .first_token = first_token};
    kv_receive_options receive = {sizeof receive, .transport = transport,
                                  .flags = KV_INTO | KV_ALLOW_LOSSY | KV_VERIFY, .first_token = first_token};
    kv_transfer transfer = 0;
    assert_ok(kv_client_offer(pair.source.client, "s", &offer, &ticket));
    assert_ok(kv_transceiver_receive(receiver, ticket, &receive, &transfer));
    return transfer;
}

static kv_status wait_layer(uint32_t layer, uint64_t tokens, double timeout)
{
    kv_status worst = KV_OK;
    for (uint32_t rank = 0; rank < pair.target.pool.rank_count && !worst; rank++) {
        kv_status status = kv_seq_wait_layer(pair.target.pool.ranks[rank], "s", layer, tokens, timeout);
        worst = status == KV_NOT_FOUND ? KV_OK : status;
    }
    return worst;
}

/* Until it is appended, a token's place holds poison, which would stay if it left too early. */
static void prefill_in_chunks(void)
{
    const struct naive_model *model = &pair.model;
    for (uint32_t first = 0, end; first < model->tokens; first = end) {
        end = first + 1 + random_below(model->tokens - first);
        for (uint32_t layer = 0; layer < model->layer_count; layer++) {
            naive_append(&pair.source.pool, "s", layer, first, end);
            if (random_below(2))
                assert_ok(wait_layer(layer, end, 60));
        }
    }
}

static void streams_between_random_layouts_are_exact(void **state)
{
    for (unsigned number = 0; number < cases_for_device(CASES); number++) {
        seed_case(number);
        choose_random_pair(&pair, 6);
        start();
        begin_streaming(number % 2 ? "auto" : "tls", 0, 0);
        prefill_in_chunks();
        kv_event event = next_event(receiver, KV_RECEIVED);
        assert_string_equal(event.error, "");
        assert_int_equal(integer_at(event.descriptor, "transfer.bytes"),
                         naive_check(&pair.target.pool, "s", true));
        naive_check(&pair.source.pool, "s", true);
        kv_descriptor_free(event.descriptor);
        stop(state);
    }
}

static void a_layer_arrives_before_the_next_is_written(void **state)
{
    (void)state;
    kv_pool *own = pair.target.pool.ranks[0];
    begin_streaming(NULL, 0, 0);
    assert_fails(wait_layer(0, 1, 0), KV_TIMEOUT, "layer 0");
    naive_append(&pair.source.pool, "s", 0, 0, 100);
    assert_ok(wait_layer(0, 0, 60));
    assert_fails(wait_layer(1, 1, 0.05), KV_TIMEOUT, "layer 1");
    assert_fails(kv_seq_publish(own, "s", NULL), KV_BUSY, "not finished");

    naive_append(&pair.source.pool, "s", 1, 0, 100);
    assert_event(receiver, KV_RECEIVED, KV_OK, "");
    assert_ok(kv_seq_publish(own, "s", NULL));
    naive_check(&pair.target.pool, "s", true);
}

static void only_the_tokens_from_the_first_one_travel(void **state)
{
    (void)state;
    for (uint32_t layer = 0; layer < 2; layer++) {
        naive_append(&pair.target.pool, "s", layer, 0, 37);
        for (uint32_t rank = 0; rank < 2; rank++)
            assert_ok(kv_seq_mark(pair.source.pool.ranks[rank], "s", layer, 37, NULL));
    }
    begin_streaming(NULL, 37, 0);
    for (uint32_t layer = 0; layer < 2; layer++)
        naive_append(&pair.source.pool, "s", layer, 37, 100);
    kv_event event = next_event(receiver, KV_RECEIVED);
    assert_int_equal(integer_at(event.descriptor, "transfer.bytes"), 63 * 2048);
    naive_check(&pair.target.pool, "s", true);
    kv_descriptor_free(event.descriptor);
}

static void a_plain_receive_can_follow_a_prefill_too(void **state)
{
    (void)state;
    kv_offer_options offer = {sizeof offer, .flags = KV_STREAM};
    assert_ok(kv_seq_remove(pair.target.pool.ranks[0], "s", NULL));
    await_pages_used(&pair.target, 0);
    assert_ok(kv_client_offer(pair.source.client, "s", &offer, &ticket));
    assert_ok(kv_transceiver_receive(receiver, ticket, NULL, &(kv_transfer){0}));
    await_pages_used(&pair.target, 5);
    naive_append(&pair.source.pool, "s", 1, 0, 100);
    naive_append(&pair.source.pool, "s", 0, 0, 100);
    assert_event(receiver, KV_RECEIVED, KV_OK, "");
    naive_check(&pair.target.pool, "s", true);
}

static void assert_fails_after_layer_0(kv_status status, const char *naming)
{
    assert_fails(wait_layer(1, 0, 60), status, naming);
    assert_ok(wait_layer(0, 0, 0));
    assert_event(receiver, KV_RECEIVED, status, naming);
    assert_fails(kv_seq_publish(pair.target.pool.ranks[0], "s", NULL), status, "has failed");
}

static kv_transfer stream_layer_0(double lease)
{
    naive_append(&pair.source.pool, "s", 0, 0, 100);
    kv_transfer transfer = begin_streaming(NULL, 0, lease);
    assert_ok(wait_layer(0, 0, 60));
    return transfer;
}

static void an_abandoned_prefill_ends_the_wait(void **state)
{
    (void)state;
    stream_layer_0(0);
    for (uint32_t rank = 0; rank < 2; rank++)
        assert_ok(kv_seq_remove(pair.source.pool.ranks[rank], "s", NULL));
    assert_fails_after_layer_0(KV_CANCELLED, "engine has removed");
}

static void a_withdrawn_offer_ends_the_wait(void **state)
{
    (void)state;
    stream_layer_0(0);
    assert_ok(kv_client_withdraw(pair.source.client, ticket));
    assert_fails_after_layer_0(KV_EXPIRED, "cancelled");
}

static void a_cancelled_receive_ends_the_wait(void **state)
{
    (void)state;
    assert_ok(kv_transceiver_cancel(receiver, stream_layer_0(0)));
    assert_fails_after_layer_0(KV_CANCELLED, "cancelled");
}

static void a_lease_can_be_renewed_in_flight(void **state)
{
    (void)state;
    stream_layer_0(2);
    assert_ok(kv_client_renew(pair.source.client, ticket, 60));
    assert_fails(wait_layer(1, 0, 2.2), KV_TIMEOUT, "layer 1");
    naive_append(&pair.source.pool, "s", 1, 0, 100);
    assert_event(receiver, KV_RECEIVED, KV_OK, "");
}

static void a_receive_that_never_begins_ends_the_wait(void **state)
{
    (void)state;
    assert_ok(kv_seq_remove(pair.target.pool.ranks[0], "s", NULL));
    assert_ok(kv_seq_create(pair.target.pool.ranks[0], "s", 99, NULL));
    begin_streaming(NULL, 0, 0);
    assert_fails(wait_layer(0, 0, 60), KV_MISMATCH, "100 for the sender's sequence and 99");
    assert_event(receiver, KV_RECEIVED, KV_MISMATCH, "tokens");
}

static void removing_the_sequence_ends_its_receive(void **state)
{
    (void)state;
    stream_layer_0(0);
    assert_ok(kv_seq_remove(pair.target.pool.ranks[0], "s", NULL));
    assert_event(receiver, KV_RECEIVED, KV_CANCELLED, "engine has removed");
    await_pages_used(&pair.target, 0);
}

static void a_receive_goes_only_into_its_own_generation(void **state)
{
    (void)state;
    kv_pool *own = pair.target.pool.ranks[0];
    kv_seq_options second = {sizeof second, .generation = 2};
    kv_receive_options into = {sizeof into, .flags = KV_INTO, .generation = 1};
    assert_ok(kv_seq_remove(own, "s", NULL));
    await_pages_used(&pair.target, 0);
    assert_ok(kv_seq_create(own, "s", 100, &second));
    for (uint32_t layer = 0; layer < 2; layer++)
        naive_append(&pair.source.pool, "s", layer, 0, 100);
    assert_ok(kv_client_offer(pair.source.client, "s",
                              &(kv_offer_options){sizeof(kv_offer_options), .flags = KV_STREAM}, &ticket));
    assert_fails(kv_client_receive(pair.target.client, ticket, &into, NULL), KV_NOT_FOUND, "generation 1");
    assert_fails(wait_layer(0, 0, 0), KV_TIMEOUT, "layer 0");
    into.generation = 2;
    assert_ok(kv_client_receive(pair.target.client, ticket, &into, NULL));
    naive_check(&pair.target.pool, "s", true);
}

static void a_receive_can_await_the_engines_ranks(void **state)
{
    (void)state;
    kv_receive_options early = {sizeof early, "late", .flags = KV_INTO | KV_AWAIT_RANKS, .timeout = 0.05};
    kv_transfer transfer;
    for (uint32_t layer = 0; layer < 2; layer++)
        naive_append(&pair.source.pool, "s", layer, 0, 100);
    assert_ok(kv_client_offer(pair.source.client, "s",
                              &(kv_offer_options){sizeof(kv_offer_options), .flags = KV_STREAM}, &ticket));
    assert_fails(kv_client_receive(pair.target.client, ticket, &early, NULL), KV_TIMEOUT, "");

    early.timeout = 0;
    assert_ok(kv_transceiver_receive(receiver, ticket, &early, &transfer));
    assert_fails(kv_transceiver_wait(receiver, KV_RECEIVED, 1, 0.05), KV_TIMEOUT, "");
    assert_ok(kv_seq_remove(pair.target.pool.ranks[0], "s", NULL));
    await_pages_used(&pair.target, 0);
    naive_reserve(&pair.target.pool, "late");
    assert_event(receiver, KV_RECEIVED, KV_OK, "");

    early.flags = KV_AWAIT_RANKS;
    assert_fails(kv_client_receive(pair.target.client, ticket, &early, NULL), KV_INVALID, "need KV_INTO");
}

static void a_receive_cannot_drop_the_salt(void **state)
{
    (void)state;
    kv_seq_options salted = {sizeof salted, .salt = "tenant"};
    for (uint32_t rank = 0; rank < 2; rank++)
        assert_ok(kv_seq_remove(pair.source.pool.ranks[rank], "s", NULL));
    await_pages_used(&pair.source, 0);
    for (uint32_t rank = 0; rank < 2; rank++)
        assert_ok(kv_seq_create(pair.source.pool.ranks[rank], "s", 100, &salted));
    begin_streaming(NULL, 0, 0);
    assert_event(receiver, KV_RECEIVED, KV_MISMATCH, "salt is 'tenant'");
}

static void bad_calls_are_refused(void **state)
{
    (void)state;
    kv_pool *pool = pair.source.pool.ranks[0];
    const kv_array arrays[2] = {{.base = memory_of(pool).base}, {.base = memory_of(pool).base}};
    kv_layer_rows rows = {sizeof rows, 101, arrays, .count = COUNT(arrays)};
    assert_fails(kv_seq_append(pool, "s", 0, &rows, NULL), KV_INVALID, "101 tokens");
    rows = (kv_layer_rows){sizeof rows, .tokens = 1};
    assert_fails(kv_seq_append(pool, "s", 0, &rows, NULL), KV_INVALID, "array for role 0");
    assert_fails(kv_seq_mark(pool, "s", 2, 1, NULL), KV_NOT_FOUND, "layer 2");
    assert_fails(kv_client_offer(pair.source.client, "s", NULL, &ticket), KV_NOT_FOUND, "'s'");

    kv_offer_options offer = {sizeof offer, .flags = KV_STREAM, .first_token = 101};
    assert_fails(kv_client_offer(pair.source.client, "s", &offer, &ticket), KV_INVALID, "first token");
    offer.first_token = 1;
    assert_ok(kv_client_offer(pair.source.client, "s", &offer, &ticket));
    assert_fails(kv_client_receive(pair.target.client, ticket, NULL, NULL), KV_INVALID, "begins at token 1");
    kv_receive_options into = {sizeof into, .flags = KV_INTO};
    assert_fails(kv_client_receive(pair.target.client, ticket, &into, NULL), KV_INVALID, "has only 0");
    kv_descriptor *second = NULL;
    offer.generation = 7;
    assert_fails(kv_client_offer(pair.source.client, "s", &offer, &second), KV_NOT_FOUND, "generation 7");
}

static void runs_are_the_fewest_that_give_the_slots(void **state)
{
    (void)state;
    kv_pool *pool = pair.target.pool.ranks[0];
    struct kv_sequence *sequence;
    kv_slot_run runs[3];
    size_t count = 0;
    assert_ok(kv_sequence_find_for_engine(pool, "s", &sequence));
    memcpy(sequence->lists[0].pages, (const uint32_t[]){4, 1, 2, 3, 0}, 5 * sizeof(uint32_t));
    kv_sequence_release(pool, sequence);

    assert_ok(kv_seq_get_runs(pool, "s", 1, 20, runs, 3, &count));
    assert_int_equal(count, 3);
    assert_memory_equal(runs, ((const kv_slot_run[]){{116, 4}, {24, 72}, {0, 4}}), sizeof runs);
    assert_ok(kv_seq_get_runs(pool, "s", 1, 30, NULL, 0, &count));
    assert_int_equal(count, 2);
    assert_ok(kv_seq_get_runs(pool, "s", 1, 100, NULL, 0, &count));
    assert_int_equal(count, 0);
}

#define WITH_POOLS(test) cmocka_unit_test_setup_teardown(test, start_small, stop)

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(streams_between_random_layouts_are_exact),
        WITH_POOLS(a_layer_arrives_before_the_next_is_written),
        WITH_POOLS(only_the_tokens_from_the_first_one_travel),
        WITH_POOLS(a_plain_receive_can_follow_a_prefill_too),
        WITH_POOLS(an_abandoned_prefill_ends_the_wait),
        WITH_POOLS(a_withdrawn_offer_ends_the_wait),
        WITH_POOLS(a_cancelled_receive_ends_the_wait),
        WITH_POOLS(a_lease_can_be_renewed_in_flight),
        WITH_POOLS(a_receive_that_never_begins_ends_the_wait),
        WITH_POOLS(removing_the_sequence_ends_its_receive),
        WITH_POOLS(a_receive_goes_only_into_its_own_generation),
        WITH_POOLS(a_receive_can_await_the_engines_ranks),
        WITH_POOLS(a_receive_cannot_drop_the_salt),
        WITH_POOLS(bad_calls_are_refused),
        WITH_POOLS(runs_are_the_fewest_that_give_the_slots),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
