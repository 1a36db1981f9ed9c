#include "pair.h"

#include "service/server.h"

void choose_random_pair(struct pair *pair, uint32_t most_ranks)
{
    pair->model = naive_random_model();
    pair->source.pool = naive_random_split(&pair->model, pair->model.dtype, most_ranks);
    pair->target.pool =
        naive_random_split(&pair->model, PICK(pair->model.dtype, 1 + random_below(KV_INT8)), most_ranks);
}

void choose_large_pair(struct pair *pair)
{
    pair->model =
        (struct naive_model){2, {{0, 8, 256, 256, 0, 0, 0}, {0, 8, 256, 256, 300, 0, 0}}, 500, 7, KV_F32};
    pair->source.pool =
        (struct naive_pool){&pair->model, KV_F32, 8, "blkhn", 2, 1, 1, 8, 1, 0, .stages = {2}};
    pair->target.pool =
        (struct naive_pool){&pair->model, KV_F32, 24, "lbnhk", 1, 2, 1, 24, 1, 0, .stages = {1, 1}};
}

void start_pair(struct pair *pair, uint32_t copies)
{
    serve(&pair->source, "source", 1);
    serve(&pair->target, "target", copies);
    naive_write(&pair->source.pool, "s");
}

void stop_pair(struct pair *pair)
{
    stop_serving(&pair->source);
    stop_serving(&pair->target);
}

/* The result has the digest that verifying computed, which must be the one that the pool gives. */
static void check_arrival(struct pair *pair, kv_descriptor *result)
{
    kv_descriptor *described = NULL;
    assert_int_equal(integer_at(result, "transfer.bytes"), naive_check(&pair->target.pool, "s", true));
    assert_ok(kv_client_describe_seq(pair->target.client, "s", &described));
    assert_string_equal(string_at(result, "seq.digest"), string_at(described, "seq.digest"));
    kv_descriptor_free(described);
    kv_descriptor_free(result);

    await_pages_used(&pair->source, 0);
    assert_ok(kv_client_clear(pair->target.client));
    assert_int_equal(pages_used_in(&pair->target), 0);
}

void move_by(struct pair *pair, const char *transport)
{
    kv_offer_options offer = {sizeof offer, .flags = KV_MOVE};
    kv_receive_options receive = {sizeof receive, .transport = transport,
                                  .flags = KV_ALLOW_LOSSY | KV_VERIFY};
    kv_descriptor *ticket = NULL;
    kv_descriptor *result = NULL;
    assert_ok(kv_client_offer(pair->source.client, "s", &offer, &ticket));
    assert_ok(kv_client_receive(pair->target.client, ticket, &receive, &result));
    assert_string_equal(string_at(result, "transfer.transport"), transport);
    kv_copy_text(pair->lane, sizeof pair->lane,
                 integer_at(result, "transfer.bytes") ? string_at(result, "transfer.lane") : "");
    check_arrival(pair, result);
    kv_descriptor_free(ticket);
}

void move_by_file(struct pair *pair, const char *path)
{
    kv_export_options export = {sizeof export, .flags = KV_MOVE};
    kv_import_options import = {sizeof import, .dp_rank = {&pair->target.pool.dp_rank, 1},
                                .flags = KV_ALLOW_LOSSY | KV_VERIFY};
    kv_descriptor *result = NULL;
    assert_ok(kv_client_export(pair->source.client, "s", path, &export, NULL));
    assert_ok(kv_client_import(pair->target.client, path, &import, &result));
    check_arrival(pair, result);
}

void use_the_ring_of_rdma(const struct served *served)
{
    for (uint32_t rank = 0; rank < served->pool.rank_count; rank++) {
        struct kv_ucx *ucx = &served->servers[rank]->node.peers.ucx;
        assert_ok(kv_ucx_open(ucx));
        ucx->tcp_only = false;
    }
}

struct naive_pool small_split(uint32_t tp, uint32_t block, const char *device)
{
    static const struct naive_model model = {
        2, {{0, 4, 64, 64, 0, 0, 0}, {0, 4, 64, 64, 0, 0, 0}}, 100, 3, KV_BF16};
    return (struct naive_pool){&model, KV_BF16, block, "blkhn", tp, 1, 1, block, 1, 0, {2}, .device = device};
}
