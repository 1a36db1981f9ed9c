/* The steps of the protocol one at a time, with what can go wrong between them. */
#include "served.h"

#include "layout/descriptor.h"
#include "pool/pool.h"
#include "service/client.h"
#include "service/server.h"
#include "transfer/claim.h"
#include "transfer/ticket.h"
#include "transport/stream.h"

#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

static const struct naive_model model = {
    2, {{0, 4, 64, 64, 0, 0, 0}, {0, 4, 64, 64, 0, 0, 0}}, 100, 3, KV_BF16};
static const char *const id = "s";
static struct served source;
static struct served target;
static kv_descriptor *ticket;

static int start_pools(void **state)
{
    (void)state;
    source.pool = target.pool =
        (struct naive_pool){&model, KV_BF16, 16, "blkhn", 2, 1, 1, 16, 1, 0, .stages = {2}};
    serve(&source, "source", 1);
    serve(&target, "target", 1);
    naive_write(&source.pool, id);
    return 0;
}

static int stop_pools(void **state)
{
    (void)state;
    kv_descriptor_free(ticket);
    ticket = NULL;
    stop_serving(&source);
    stop_serving(&target);
    return 0;
}

/* A receiver that the test leads by hand. */
struct receiver {
    kv_client *client;
    struct kv_claim claim;
};

static void offer_and_claim(struct receiver *receiver, double lease, uint64_t flags)
{
    kv_offer_options options = {sizeof options, lease, .flags = flags};
    struct kv_ticket parsed;
    assert_ok(kv_client_offer(source.client, id, &options, &ticket));
    assert_ok(kv_ticket_from_json(ticket->root, &parsed));
    assert_ok(kv_client_open("source", NULL, &receiver->client));
    assert_ok(kv_claim_make(&receiver->claim, receiver->client->link, parsed.offer, parsed.offer,
                            kv_deadline_in(10 * KV_SECOND, -1)));
}

static kv_status confirm(struct receiver *receiver)
{
    return kv_claim_confirm(&receiver->claim, kv_deadline_in(10 * KV_SECOND, -1));
}

/* Goes without a word, as a killed process would. */
static void vanish(struct receiver *receiver)
{
    kv_channel_close(&receiver->client->link->channel);
    kv_claim_free(&receiver->claim);
    kv_client_close(receiver->client);
}

static void a_lease_that_ran_out_is_not_confirmed(void **state)
{
    (void)state;
    struct receiver receiver;
    offer_and_claim(&receiver, 1, 0);
    assert_ok(kv_client_remove(source.client, &id, 1));
    await_pages_used(&source, 0);
    assert_ok(kv_client_fill(source.client, "new owner", 100, 1, NULL, NULL));
    assert_fails(confirm(&receiver), KV_EXPIRED, "expired");
    vanish(&receiver);
}

static void a_cancelled_offer_is_not_confirmed(void **state)
{
    (void)state;
    struct receiver receiver;
    offer_and_claim(&receiver, 0, 0);
    assert_ok(kv_client_cancel(source.client, id));
    assert_fails(confirm(&receiver), KV_EXPIRED, "cancelled");
    vanish(&receiver);
}

static void a_ticket_outlives_a_receiver_that_dies(void **state)
{
    (void)state;
    struct receiver receiver;
    offer_and_claim(&receiver, 0, 0);
    assert_fails(kv_client_receive(target.client, ticket, NULL, NULL), KV_BUSY, "another receiver");
    vanish(&receiver);
    assert_ok(receive_when_free(&target, ticket, NULL));
    naive_check(&target.pool, id, true);
    assert_ok(kv_client_clear(target.client));
    assert_fails(kv_client_receive(target.client, ticket, NULL, NULL), KV_EXPIRED, "used");
}

static void a_move_keeps_its_source_until_the_receiver_has_committed(void **state)
{
    (void)state;
    struct receiver receiver;
    offer_and_claim(&receiver, 0, KV_MOVE);
    assert_ok(confirm(&receiver));
    assert_ok(confirm(&receiver));
    vanish(&receiver);
    assert_fails(receive_when_free(&target, ticket, NULL), KV_EXPIRED, "another receiver");
    naive_check(&source.pool, id, true);
}

static void a_move_spares_a_later_sequence_of_the_same_id(void **state)
{
    (void)state;
    kv_offer_options options = {sizeof options, .flags = KV_MOVE};
    assert_ok(kv_client_offer(source.client, id, &options, &ticket));
    assert_ok(kv_client_remove(source.client, &id, 1));
    assert_ok(kv_client_fill(source.client, id, 0, 0, NULL, NULL));
    assert_ok(kv_client_receive(target.client, ticket, NULL, NULL));
    naive_check(&target.pool, id, true);
    assert_ok(kv_client_remove(source.client, &id, 1));
}

struct laggard {
    struct kv_offers *offers;
    struct kv_reading reading;
    pthread_t thread;
};

/* As a sender's thread that gets no processor for a while after its last byte. */
static void *end_reading_late(void *context)
{
    struct laggard *laggard = context;
    poll(&(struct pollfd){laggard->reading.ended_fd, POLLIN, 0}, 1, 10000);
    usleep(20000);
    kv_reading_end(laggard->offers, &laggard->reading, KV_OK);
    return NULL;
}

static void a_move_returns_with_its_source_pages_free(void **state)
{
    (void)state;
    kv_offer_options options = {sizeof options, .flags = KV_MOVE};
    struct laggard laggard = {.offers = &source.servers[1]->node.offers};
    struct kv_ticket parsed;
    assert_ok(kv_client_offer(source.client, id, &options, &ticket));
    assert_ok(kv_ticket_from_json(ticket->root, &parsed));
    assert_ok(kv_reading_begin(laggard.offers, parsed.offer, &laggard.reading, &KV_NO_DEADLINE));
    assert_int_equal(pthread_create(&laggard.thread, NULL, end_reading_late, &laggard), 0);

    kv_status status = kv_client_receive(target.client, ticket, NULL, NULL);
    uint64_t used = pages_used_in(&source);
    pthread_join(laggard.thread, NULL);
    assert_ok(status);
    assert_int_equal(used, 0);
}

static void a_rank_without_room_undoes_the_others(void **state)
{
    (void)state;
    assert_ok(kv_seq_create(target.pool.ranks[1], "engine's own", 100, NULL));
    uint64_t before = pages_used_in(&target);
    assert_ok(kv_client_offer(source.client, id, NULL, &ticket));
    assert_fails(kv_client_receive(target.client, ticket, NULL, NULL), KV_FULL, "rank 1");
    assert_int_equal(pages_used_in(&target), before);

    assert_ok(kv_seq_remove(target.pool.ranks[1], "engine's own", NULL));
    assert_ok(kv_client_receive(target.client, ticket, NULL, NULL));
    naive_check(&target.pool, id, false);
}

static void an_offer_that_one_rank_cannot_make_pins_nothing(void **state)
{
    (void)state;
    assert_ok(kv_seq_remove(source.pool.ranks[1], id, NULL));
    assert_fails(kv_client_offer(source.client, id, NULL, &ticket), KV_NOT_FOUND, "'s'");
    assert_ok(kv_seq_remove(source.pool.ranks[0], id, NULL));
    assert_int_equal(pages_used_in(&source), 0);
}

static void an_engine_sequence_is_offered_only_when_whole(void **state)
{
    (void)state;
    kv_seq_options next = {sizeof next, .generation = 1};
    for (uint32_t rank = 2; rank-- > 0;) {
        assert_ok(kv_seq_remove(source.pool.ranks[rank], id, NULL));
        assert_ok(kv_seq_create(source.pool.ranks[rank], id, model.tokens, &next));
        assert_fails(kv_client_offer(source.client, id, NULL, &ticket), KV_NOT_FOUND, "'s'");
        assert_ok(kv_seq_publish(source.pool.ranks[rank], id, NULL));
        if (rank)
            assert_fails(kv_client_offer(source.client, id, NULL, &ticket), KV_BUSY, "different sequences");
    }
    assert_ok(kv_client_offer(source.client, id, NULL, &ticket));
}

static void no_lease_holds_once_any_rank_has_stopped(void **state)
{
    (void)state;
    struct receiver receiver;
    offer_and_claim(&receiver, 0, 0);
    assert_ok(kv_server_stop(source.servers[1]));
    assert_fails(confirm(&receiver), KV_PEER_LOST, "closed");
    vanish(&receiver);
}

static void an_abandoned_import_gives_its_pages_back(void **state)
{
    (void)state;
    kv_client *client = NULL;
    struct kv_shape shape;
    assert_ok(kv_client_open("target", NULL, &client));
    assert_ok(kv_shape_init(&shape, target.pool.layout, 100, NULL));
    for (int claims_to_be_done = 1; claims_to_be_done >= 0; claims_to_be_done--) {
        kv_put_text(kv_link_request(client->link), id);
        kv_put_shape(&client->link->message, &shape, target.pool.layout);
        assert_ok(kv_client_call(client, KV_OP_BEGIN_IMPORT, kv_deadline_in(60 * KV_SECOND, -1)));
        assert_int_equal(pages_used_in(&target), 14);

        struct kv_message *message = kv_link_request(client->link);
        kv_put(message, 0);
        kv_put(message, false);
        kv_put_text(message, "");
        kv_put(message, false);
        if (claims_to_be_done)
            assert_fails(kv_client_call(client, KV_OP_SEAL_IMPORT, kv_deadline_in(60 * KV_SECOND, -1)),
                         KV_DAMAGED, "did not write all");
    }
    kv_client_close(client);
    await_pages_used(&target, 0);
}

struct lane_end {
    struct kv_channel channel;
    struct kv_sequence *sequence;
    struct kv_view view;
    struct kv_route route;
    struct kv_depot depot;
    struct kv_lane *lane;
    struct kv_stream stream;
};

static void open_lane_end(struct lane_end *end, kv_pool *pool, int fd)
{
    kv_channel_init(&end->channel, fd);
    assert_ok(kv_sequence_find_for_engine(pool, id, &end->sequence));
    kv_sequence_view(pool, end->sequence, &end->view);
    end->route = kv_sequence_route(pool, end->sequence);
    end->route.scope.tokens.end = 8; /* little enough for a socket's buffer */
    kv_depot_init(&end->depot, &pool->device, 1);
    end->lane = NULL;
    end->stream = (struct kv_stream){&end->lane,
                                     &end->depot,
                                     &end->route,
                                     &end->view,
                                     kv_deadline_in(10 * KV_SECOND, -1),
                                     .peer_on_gpu = tests_run_on_gpu()};
    kv_sequence_release(pool, end->sequence);
}

static struct kv_stream *equipped(struct lane_end *end)
{
    assert_ok(kv_channel_lane_open(&end->channel, &end->lane));
    assert_ok(kv_stream_equip(&end->stream, 1));
    return &end->stream;
}

static void a_flipped_bit_fails_its_chunk(void **state)
{
    (void)state;
    int fds[2];
    struct lane_end ends[2];
    enum { VALUE_BYTES = 8 * 2 * 2 * 2 * 128 };
    char chunk[VALUE_BYTES + KV_CHUNK_HEADER];
    size_t bytes = VALUE_BYTES + (tests_run_on_gpu() ? KV_CHUNK_HEADER : sizeof(uint64_t));
    assert_ok(kv_seq_create(target.pool.ranks[0], id, 100, NULL));
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, fds), 0);
    open_lane_end(&ends[0], source.pool.ranks[0], fds[0]);
    open_lane_end(&ends[1], target.pool.ranks[0], fds[1]);
    assert_ok(kv_stream_send(equipped(&ends[0])));
    assert_int_equal(recv(fds[1], chunk, bytes, MSG_PEEK | MSG_WAITALL), bytes);
    assert_ok(kv_stream_receive(equipped(&ends[1])));

    for (size_t at = 0; at < bytes; at += (bytes - 1) / 7) {
        chunk[at] ^= 4;
        assert_int_equal(write(fds[0], chunk, bytes), bytes);
        assert_fails(kv_stream_receive(equipped(&ends[1])), KV_DAMAGED, "checksum");
        chunk[at] ^= 4;
    }
    for (int i = 0; i < 2; i++) {
        kv_lane_close(&ends[i].lane);
        kv_depot_destroy(&ends[i].depot);
        kv_channel_close(&ends[i].channel);
    }
}

static void malformed_requests_leave_the_pool_working(void **state)
{
    (void)state;
    for (unsigned number = 0; number < 2000; number++) {
        seed_case(number);
        struct kv_deadline deadline;
        assert_ok(kv_client_begin(target.client, 10 * KV_SECOND, &deadline));
        for (uint32_t fields = random_below(30); fields > 0; fields--)
            if (random_below(4))
                kv_put(&target.client->link->message, PICK(0, 1, 1, 2, 100, UINT32_MAX));
            else
                kv_put_text(&target.client->link->message, "x");
        enum kv_op op = random_below(KV_OP_END + 2);
        if (op != KV_OP_STOP && op != KV_OP_WATCH && op != KV_OP_FINISH_QUIETLY &&
            kv_client_call(target.client, op, deadline) == KV_TIMEOUT && kv_deadline_left(deadline) == 0)
            fail_msg("case %u, request %d: %s", number, op, kv_last_error());
    }
    assert_ok(kv_client_clear(target.client));
    assert_ok(kv_client_offer(source.client, id, NULL, &ticket));
    assert_ok(kv_client_receive(target.client, ticket, NULL, NULL));
    naive_check(&target.pool, id, false);
}

static void loading_ucx_takes_no_signal(void **state)
{
    (void)state;
    require_ucx();
    kv_receive_options options = {sizeof options, .transport = "ucx"};
    signal(SIGHUP, SIG_DFL);
    assert_ok(kv_client_offer(source.client, id, NULL, &ticket));
    assert_ok(kv_client_receive(target.client, ticket, &options, NULL));
    assert_true(signal(SIGHUP, SIG_DFL) == SIG_DFL);
}

#define WITH_POOLS(test) cmocka_unit_test_setup_teardown(test, start_pools, stop_pools)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_POOLS(a_lease_that_ran_out_is_not_confirmed),
        WITH_POOLS(a_cancelled_offer_is_not_confirmed),
        WITH_POOLS(a_ticket_outlives_a_receiver_that_dies),
        WITH_POOLS(a_move_keeps_its_source_until_the_receiver_has_committed),
        WITH_POOLS(a_move_spares_a_later_sequence_of_the_same_id),
        WITH_POOLS(a_move_returns_with_its_source_pages_free),
        WITH_POOLS(a_rank_without_room_undoes_the_others),
        WITH_POOLS(an_offer_that_one_rank_cannot_make_pins_nothing),
        WITH_POOLS(an_engine_sequence_is_offered_only_when_whole),
        WITH_POOLS(no_lease_holds_once_any_rank_has_stopped),
        WITH_POOLS(an_abandoned_import_gives_its_pages_back),
        WITH_POOLS(a_flipped_bit_fails_its_chunk),
        WITH_POOLS(malformed_requests_leave_the_pool_working),
        WITH_POOLS(loading_ucx_takes_no_signal),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
