/* A pool whose ranks are all this process's children. Rank 0 speaks for them, so they print nothing. */
#include "common/process.h"
#include "serve/serve.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define RANK_EXIT_PATIENCE_MS 5000

/* How a rank's allocation went. Small enough for a pipe to keep it in one piece. */
struct allocation {
    kv_status status;
    char sentence[1024];
};

static noreturn void run_other_rank(uint32_t rank, int report_fd)
{
    let_go_of(STDIN_FILENO);
    let_go_of(STDOUT_FILENO);
    self.pool_options.rank = rank;
    struct allocation allocation = {allocate_rank(), ""};
    snprintf(allocation.sentence, sizeof allocation.sentence, "rank %u: %s", rank, kv_last_error());
    write_fully(report_fd, &allocation, sizeof allocation);
    close(report_fd);

    bool serves = !allocation.status && !start_server();
    if (serves)
        serve_until_told_to_stop();
    release_all();
    exit(serves ? EXIT_SUCCESS : EXIT_CANNOT);
}

static int wait_for_allocations(int report_fd, uint32_t count)
{
    for (struct allocation allocation; count > 0; count--) {
        if (!read_fully(report_fd, &allocation, sizeof allocation))
            allocation = (struct allocation){KV_SYSTEM, "a rank died while it allocated its memory"};
        if (allocation.status) {
            complain("%s", allocation.sentence);
            return EXIT_CANNOT;
        }
    }
    return EXIT_SUCCESS;
}

static int start_rank_0(int report_fd)
{
    int code = report(allocate_rank());
    if (!code)
        code = wait_for_allocations(report_fd, kv_layout_ranks(self.layout) - 1);
    return code ? code : report(start_server());
}

int serve_all_ranks(void)
{
    static pid_t *others;
    uint32_t ranks = kv_layout_ranks(self.layout);
    int reports[2];
    others = allocate(ranks, sizeof *others);
    if (pipe2(reports, O_CLOEXEC) != 0)
        fail_system("pipe");
    for (uint32_t rank = 1; rank < ranks; rank++)
        if (!(others[rank] = fork_bound_child()))
            run_other_rank(rank, reports[1]);

    close(reports[1]);
    int code = start_rank_0(reports[0]);
    int patience = code ? 0 : RANK_EXIT_PATIENCE_MS;
    close(reports[0]);
    if (!code)
        code = announce_pool();
    if (!code)
        serve_in_public();
    code = worse_exit_code(code, report(stop_server()));

    for (uint32_t rank = 1; rank < ranks; rank++)
        reap_child(others[rank], patience);
    release_all();
    return code;
}
