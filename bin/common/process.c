#include "common/process.h"

#include "common/cli.h"

#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static int ready_fd = -1;

void fail_system(const char *what)
{
    complain("%s: %s", what, strerror(errno));
    exit(EXIT_CANNOT);
}

pid_t fork_bound_child(void)
{
    pid_t parent = getpid();
    fflush(stdout);
    pid_t child = fork();
    if (child < 0)
        fail_system("cannot start a process");
    if (child > 0)
        return child;

    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
        _exit(EXIT_CANNOT);
    if (ready_fd >= 0)
        close(ready_fd);
    ready_fd = -1;
    return 0;
}

void reap_child(pid_t child, int patience_ms)
{
    for (int waited = 0; waited < patience_ms; waited++) {
        if (waitpid(child, NULL, WNOHANG) != 0)
            return;
        poll(NULL, 0, 1);
    }
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
}

static noreturn void wait_for_daemon(pid_t daemon, int fd)
{
    char ready;
    int status = 0;
    if (read_fully(fd, &ready, sizeof ready))
        exit(EXIT_SUCCESS);
    waitpid(daemon, &status, 0);
    if (WIFSIGNALED(status))
        complain("the pool was ended by the signal '%s' as it started", strsignal(WTERMSIG(status)));
    exit(WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_CANNOT);
}

void daemon_start(void)
{
    /* A pipe that the caller's shell left open would otherwise stay so for the life of the pool. */
    if (syscall(SYS_close_range, STDERR_FILENO + 1, ~0U, 0) != 0)
        for (int fd = STDERR_FILENO + 1; fd < 1024; fd++)
            close(fd);

    int ends[2];
    pid_t daemon = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (daemon < 0)
        fail_system("cannot start a process");
    close(ends[daemon ? 1 : 0]);
    if (daemon)
        wait_for_daemon(daemon, ends[0]);
    ready_fd = ends[1];
    setsid();
}

void daemon_ready(void)
{
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++)
        let_go_of(stream);
    if (chdir("/") != 0)
        fail_system("cannot leave the working folder");
    if (ready_fd >= 0) {
        write_fully(ready_fd, "", 1);
        close(ready_fd);
    }
}

void let_go_of(int stream)
{
    int null = open("/dev/null", O_RDWR);
    if (null >= 0 && null != stream) {
        dup2(null, stream);
        close(null);
    }
}

bool read_fully(int fd, void *bytes, size_t count)
{
    for (size_t done = 0; done < count;) {
        ssize_t step = read(fd, (char *)bytes + done, count - done);
        if (step == 0 || (step < 0 && errno != EINTR))
            return false;
        done += step > 0 ? (size_t)step : 0;
    }
    return true;
}

void write_fully(int fd, const void *bytes, size_t count)
{
    for (size_t done = 0; done < count;) {
        ssize_t step = write(fd, (const char *)bytes + done, count - done);
        if (step < 0 && errno != EINTR)
            return;
        done += step > 0 ? (size_t)step : 0;
    }
}

void prepare_environment(void)
{
    setenv("UCX_LOG_FILE", "stderr", false);
    setenv("UCX_DEBUG_SIGNO", "0", false);
    setenv("NCCL_DEBUG_FILE", "/dev/stderr", false);

    /* A pool runs even if it was started with a standard stream closed, which O_PATH stands for. */
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++)
        if (fcntl(stream, F_GETFL) & O_PATH)
            let_go_of(stream);

    /* A fixed threshold makes the allocator give staging buffers back to the system when they are freed. */
    mallopt(M_MMAP_THRESHOLD, 256 << 10);

    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

void keep_nccl_on_loopback(void)
{
    setenv("NCCL_SOCKET_IFNAME", "=lo", true);
    setenv("NCCL_IB_DISABLE", "1", true);
}
