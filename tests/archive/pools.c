/* What only a program can set up or see: one id in several DP groups, forks that part, pools that change,
 * signals. */
#include "c/pair.h"

#include "pool/sharing.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#define LONG_TOKENS 4000 /* more than a pipe holds */

static int64_t count_sequences(const struct served *served)
{
    int64_t count = 0;
    for (uint32_t rank = 0; rank < served->pool.rank_count; rank++) {
        kv_pool_info info = {.size = sizeof info};
        assert_ok(kv_pool_get_info(served->pool.ranks[rank], &info));
        count += (int64_t)info.sequences;
    }
    return count;
}

static void serve_groups(struct served *served, const char *name, uint32_t groups)
{
    served->pool = small_split(2, 16, NULL);
    served->pool.dp_size = groups;
    serve(served, name, 2);
}

/* As an engine's ranks of that group would, with values of the group's own. */
static void write_in_group(struct served *served, uint32_t group, struct naive_model *model)
{
    *model = *served->pool.model;
    model->seed = 10 + group;
    served->pool.model = model;
    served->pool.dp_rank = group;
    kv_seq_options options = {sizeof options, .dp_rank = {&group, 1}};
    assert_ok(kv_seq_create(served->pool.ranks[group], "s", model->tokens, &options));
    for (uint32_t layer = 0; layer < model->layer_count; layer++)
        naive_append(&served->pool, "s", layer, 0, model->tokens);
    assert_ok(kv_seq_publish(served->pool.ranks[group], "s", NULL));
}

static void an_id_that_several_dp_groups_use_returns_to_each(void **state)
{
    (void)state;
    struct served source, target, merged;
    struct naive_model models[2];
    serve_groups(&source, "source", 2);
    serve_groups(&target, "target", 2);
    serve_groups(&merged, "merged", 1);
    for (uint32_t group = 0; group < 2; group++)
        write_in_group(&source, group, &models[group]);
    assert_ok(kv_client_save(source.client, "s.tar", NULL, NULL));

    assert_ok(kv_client_import(target.client, "s.tar", NULL, NULL));
    for (uint32_t group = 0; group < 2; group++) {
        target.pool.model = &models[group];
        target.pool.dp_rank = group;
        assert_true(naive_check(&target.pool, "s", false) > 0);
    }
    assert_fails(kv_client_import(merged.client, "s.tar", NULL, NULL), KV_EXISTS, "two sequences named 's'");
    assert_int_equal(pages_used_in(&merged), 0);
    stop_serving(&source);
    stop_serving(&target);
    stop_serving(&merged);
}

#define KIN_TOKENS 39
#define KIN_BLOCK 4

/* Only the last layer has other values, from that token on. */
static struct kv_sequence *write_parting_at(struct served *served, const char *id, uint32_t token)
{
    const struct naive_model *common = served->pool.model;
    struct naive_model own = *common;
    struct kv_sequence *sequence;
    own.seed++;
    naive_reserve(&served->pool, id);
    naive_append(&served->pool, id, 0, 0, KIN_TOKENS);
    naive_append(&served->pool, id, 1, 0, token);
    served->pool.model = &own;
    naive_append(&served->pool, id, 1, token, KIN_TOKENS);
    served->pool.model = common;
    assert_ok(kv_seq_publish(served->pool.ranks[0], id, NULL));
    assert_ok(kv_sequence_find(served->pool.ranks[0], id, &sequence));
    assert_ok(kv_timeline_await(served->pool.ranks[0], sequence->written_at, KV_NO_DEADLINE));
    return sequence;
}

static void pages_are_shared_up_to_the_first_value_that_differs(void **state)
{
    (void)state;
    static const struct naive_model model = {
        2, {{0, 1, 4, 4, 0, 0, 0}, {0, 1, 4, 4, 0, 0, 0}}, KIN_TOKENS, 1, KV_BF16};
    struct served served = {.pool = {&model, KV_BF16, KIN_BLOCK, "blkhn", 1, 1, 1, KIN_BLOCK, 1, 0, {2}}};
    serve(&served, "source", 2);
    kv_pool *pool = served.pool.ranks[0];
    uint64_t blocks = kv_divide_up(KIN_TOKENS, KIN_BLOCK);
    struct kv_sequence *kin = write_parting_at(&served, "kin", KIN_TOKENS);
    for (uint32_t token = 0; token <= KIN_TOKENS; token += 3) {
        struct kv_sequence *sequence = write_parting_at(&served, "s", token);
        assert_ok(kv_sequence_share_prefix(pool, sequence, kin, KV_NO_DEADLINE));
        kv_sequence_release(pool, sequence);
        await_pages_used(&served, token == KIN_TOKENS ? blocks : 2 * blocks - token / KIN_BLOCK);
        assert_ok(kv_client_remove(served.client, (const char *[]){"s"}, 1));
        await_pages_used(&served, blocks);
    }
    kv_sequence_release(pool, kin);
    stop_serving(&served);
}

struct saver {
    pthread_t thread;
    kv_client *client;
    kv_status status;
    kv_descriptor *result;
    int pipe;
};

static void *save_to_pipe(void *argument)
{
    struct saver *saver = argument;
    saver->status = kv_client_save(saver->client, "pipe", NULL, &saver->result);
    return NULL;
}

/* Returns once the first of two sequences is on its way, and the saver is held up by the pipe. */
static void start_saving(struct served *served, struct saver *saver)
{
    static const struct naive_model model = {1, {{0, 4, 64, 64, 0, 0, 0}}, LONG_TOKENS, 3, KV_BF16};
    char start[4096];
    served->pool = (struct naive_pool){&model, KV_BF16, 500, "blkhn", 1, 1, 1, 500, 1, 0, .stages = {1}};
    serve(served, "source", 2);
    assert_ok(kv_client_fill(served->client, "first", LONG_TOKENS, 1, NULL, NULL));
    assert_ok(kv_client_fill(served->client, "second", 1, 2, NULL, NULL));

    *saver = (struct saver){0};
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_ok(kv_client_open("source", NULL, &saver->client));
    assert_int_equal(pthread_create(&saver->thread, NULL, save_to_pipe, saver), 0);
    saver->pipe = open("pipe", O_RDONLY | O_CLOEXEC);
    for (ssize_t done = 0; done < (ssize_t)sizeof start;)
        done += read(saver->pipe, start, sizeof start);
}

static void finish_saving(struct saver *saver, bool drains)
{
    char bytes[65536];
    while (drains && read(saver->pipe, bytes, sizeof bytes) > 0)
        continue;
    close(saver->pipe);
    pthread_join(saver->thread, NULL);
    kv_client_close(saver->client);
    unlink("pipe");
}

static void a_save_keeps_what_it_has_begun_and_skips_what_has_gone(void **state)
{
    (void)state;
    struct served served;
    struct saver saver;
    start_saving(&served, &saver);
    assert_ok(kv_client_remove(served.client, (const char *[]){"first", "second"}, 2));
    finish_saving(&saver, true);
    assert_int_equal(saver.status, KV_OK);
    assert_int_equal(integer_at(saver.result, "transfer.bytes"), LONG_TOKENS * 1024);
    kv_descriptor_free(saver.result);
    await_pages_used(&served, 0);
    stop_serving(&served);
}

static void a_save_that_is_cancelled_does_not_pass_for_complete(void **state)
{
    (void)state;
    struct served served;
    struct saver saver;
    start_saving(&served, &saver);
    assert_ok(kv_client_cancel(served.client, "first"));
    finish_saving(&saver, true);
    assert_int_equal(saver.status, KV_EXPIRED);
    stop_serving(&served);
}

static void a_reader_that_goes_away_raises_no_signal(void **state)
{
    (void)state;
    struct served served;
    struct saver saver;
    signal(SIGPIPE, SIG_DFL);
    start_saving(&served, &saver);
    finish_saving(&saver, false);
    assert_int_equal(saver.status, KV_PEER_LOST);
    assert_int_equal(count_sequences(&served), 2);
    assert_ok(kv_client_remove(served.client, (const char *[]){"first", "second"}, 2));
    await_pages_used(&served, 0);
    stop_serving(&served);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_id_that_several_dp_groups_use_returns_to_each),
        cmocka_unit_test(pages_are_shared_up_to_the_first_value_that_differs),
        cmocka_unit_test(a_save_keeps_what_it_has_begun_and_skips_what_has_gone),
        cmocka_unit_test(a_save_that_is_cancelled_does_not_pass_for_complete),
        cmocka_unit_test(a_reader_that_goes_away_raises_no_signal),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
