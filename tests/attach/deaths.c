/* Engines and pools that die or stall, each in a process of its own. */
#include "c/child.h"
#include "c/pair.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#define BLOCK 16

static struct served served;

static kv_pool *attach_to(const char *name, uint32_t rank, double timeout)
{
    kv_pool *pool;
    assert_ok(kv_pool_attach(
        name, &(kv_attach_options){sizeof(kv_attach_options), rank, 1, .timeout = timeout}, &pool));
    return pool;
}

static void begin_step(kv_pool *pool, const char *id, uint32_t tokens, kv_step **step)
{
    assert_ok(
        kv_step_create(pool, &(kv_step_options){sizeof(kv_step_options), .flags = KV_OWN_KERNELS}, step));
    assert_ok(kv_step_begin(*step, &(kv_step_plan){sizeof(kv_step_plan), 1, &id, .lengths = &tokens}, NULL));
}

/* Holds one of each: a sequence of its own, a proposal, a sequence of the pool's, and an open step. */
static void be_engine(bool forks)
{
    kv_step *step;
    kv_pool *pool = attach_to("pool", 0, 0);
    assert_ok(kv_seq_create(pool, "private", BLOCK, NULL));
    assert_ok(kv_seq_create(pool, "half", BLOCK, NULL));
    assert_ok(kv_seq_publish(pool, "half", NULL));
    assert_ok(kv_seq_fork(pool, "s", "child", KV_ALL_TOKENS, 0));
    assert_ok(kv_seq_remove(pool, "s", NULL));
    begin_step(pool, "child", BLOCK, &step);
    if (forks && fork() == 0)
        _exit(read(STDIN_FILENO, &(char){0}, 1) != 0);
    child_wait_for_parent();
}

static void serve_pool(const char *name, uint32_t tp)
{
    served = (struct served){.pool = small_split(tp, BLOCK, NULL)};
    serve(&served, name, 3);
    naive_write(&served.pool, "s");
}

static void be_pool(void)
{
    serve_pool("far", 1);
    child_wait_for_parent();
    stop_serving(&served);
}

static int64_t count_attached(void)
{
    kv_descriptor *described = NULL;
    int64_t count = 0;
    assert_ok(kv_client_describe(served.client, &described));
    kv_descriptor_get_integer(described, "pool.ranks.0.attached", &count);
    kv_descriptor_free(described);
    return count;
}

static void check_death(const char *role)
{
    serve_pool("pool", 2);
    uint64_t before = pages_used_in(&served);
    struct child engine = child_start(role);
    assert_true(pages_used_in(&served) >= before + 4);
    assert_int_equal(count_attached(), 1);

    child_end(&engine, SIGKILL);
    await_pages_used(&served, before);
    assert_int_equal(count_attached(), 0);
    naive_check(&served.pool, "s", false);
    assert_fails(kv_client_describe_seq(served.client, "half", &(kv_descriptor *){0}), KV_NOT_FOUND, "half");
    assert_ok(kv_client_remove(served.client, (const char *[]){"s"}, 1));
    await_pages_used(&served, 0);
    close(engine.socket);
    stop_serving(&served);
}

static void a_killed_engine_leaves_the_pool_as_it_found_it(void **state)
{
    (void)state;
    check_death("engine");
}

static void so_does_one_whose_child_still_has_its_socket(void **state)
{
    (void)state;
    check_death("forker");
}

static void a_stalled_engine_keeps_its_pages_and_holds_nobody_up(void **state)
{
    (void)state;
    serve_pool("pool", 2);
    struct child engine = child_start("engine");
    kill(engine.pid, SIGSTOP);
    assert_ok(kv_client_clear(served.client));
    assert_ok(kv_client_fill(served.client, "new", BLOCK, 1, NULL, NULL));
    assert_true(pages_used_in(&served) >= 2 + 4 + 100 / BLOCK);
    child_end(&engine, SIGKILL);
    await_pages_used(&served, 2);
    close(engine.socket);
    stop_serving(&served);
}

static void an_engine_outlives_its_pool(void **state)
{
    (void)state;
    kv_step *step;
    struct child holder = child_start("pool");
    kv_pool *pool = attach_to("far", 0, 0);
    begin_step(pool, "s", 1, &step);
    char *before = copy_of_memory(pool);
    child_end(&holder, SIGKILL);

    char *after = copy_of_memory(pool);
    assert_memory_equal(before, after, memory_of(pool).bytes);
    assert_ok(kv_step_end(step, NULL));
    assert_fails(kv_seq_publish(pool, "s", NULL), KV_PEER_LOST, "pool far");
    assert_fails(kv_seq_create(pool, "new", 1, NULL), KV_PEER_LOST, "attaching again");
    assert_ok(kv_seq_remove(pool, "s", NULL));
    kv_step_destroy(step);
    kv_pool_destroy(pool);
    free(before);
    free(after);
    close(holder.socket);
}

static void a_stalled_pool_is_given_up_in_time(void **state)
{
    (void)state;
    struct child holder = child_start("pool"); /* which also clears up after the one that was killed */
    kv_pool *pool = attach_to("far", 0, 0.2);
    kill(holder.pid, SIGSTOP);
    waitid(P_PID, (id_t)holder.pid, &(siginfo_t){0}, WSTOPPED);
    assert_fails(kv_seq_create(pool, "new", 1, NULL), KV_PEER_LOST, "timed out");
    kill(holder.pid, SIGCONT);
    assert_fails(kv_seq_create(pool, "new", 1, NULL), KV_PEER_LOST, "attaching again");
    kv_pool_destroy(pool);

    pool = attach_to("far", 0, 0);
    assert_ok(kv_seq_create(pool, "new", 1, NULL));
    kv_pool_destroy(pool);
    assert_int_equal(child_end(&holder, 0), 0);
    close(holder.socket);
}

int main(int count, char **arguments)
{
    if (count > 1) {
        if (strcmp(arguments[1], "pool") == 0)
            be_pool();
        else
            be_engine(strcmp(arguments[1], "forker") == 0);
        return 0;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_killed_engine_leaves_the_pool_as_it_found_it),
        cmocka_unit_test(so_does_one_whose_child_still_has_its_socket),
        cmocka_unit_test(a_stalled_engine_keeps_its_pages_and_holds_nobody_up),
        cmocka_unit_test(an_engine_outlives_its_pool),
        cmocka_unit_test(a_stalled_pool_is_given_up_in_time),
    };
    return cmocka_run_group_tests(tests, enter_scratch_folder, leave_scratch_folder);
}
