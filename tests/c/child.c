#include "child.h"

#include <signal.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

struct child child_start(const char *role)
{
    int ends[2];
    posix_spawn_file_actions_t actions;
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), 0);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);

    struct child child = {.socket = ends[0]};
    char *arguments[] = {"child", (char *)role, NULL};
    assert_int_equal(posix_spawn(&child.pid, "/proc/self/exe", &actions, NULL, arguments, environ), 0);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    assert_int_equal(read(child.socket, &(char){0}, 1), 1);
    return child;
}

int child_end(const struct child *child, int signal_number)
{
    int status;
    if (signal_number)
        kill(child->pid, signal_number);
    else
        shutdown(child->socket, SHUT_WR);
    assert_int_equal(waitpid(child->pid, &status, 0), child->pid);
    return status;
}

void child_wait_for_parent(void)
{
    assert_int_equal(write(STDIN_FILENO, "", 1), 1);
    assert_int_equal(read(STDIN_FILENO, &(char){0}, 1), 0);
}
