#include "job.h"

#include "base/files.h"

#include <netinet/in.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

struct job *job;

/* Adds words of the form NAME=VALUE. */
static void set_variables(const char *words)
{
    char copy[512];
    kv_copy_text(copy, sizeof copy, words);
    for (char *rest = copy, *word; (word = strsep(&rest, " ")) && *word;) {
        const char *name = strsep(&word, "=");
        setenv(name, word, true);
    }
}

void set_launcher(const char *words)
{
    static const char *const signs[] = {"KV_LEADER", "LOCAL_", "MASTER_", "MPI_",  "OMPI_",
                                        "PMI",       "RANK",   "SLURM_",  "TORCH", "WORLD_SIZE"};
    for (size_t sign = 0; sign < COUNT(signs); sign++)
        for (size_t i = 0; environ[i];) {
            char name[128];
            snprintf(name, sizeof name, "%.*s", (int)strcspn(environ[i], "="), environ[i]);
            if (strncmp(name, signs[sign], strlen(signs[sign])) != 0 || unsetenv(name) != 0)
                i++;
        }
    set_variables(words);
}

/* A socket that is bound but does not listen keeps the port from others, and not from the leader. */
bool reserve_port(uint16_t port)
{
    struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    socklen_t size = sizeof address;
    kv_close(&job->reserved_port);
    int fd = job->reserved_port = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(fd, (struct sockaddr *)&address, size) != 0 ||
        getsockname(fd, (struct sockaddr *)&address, &size))
        return false;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    snprintf(job->leader_text, sizeof job->leader_text, "127.0.0.1:%u", ntohs(address.sin_port));
    return kv_endpoint_parse(job->leader_text, &job->leader) == KV_OK;
}

kv_status engine_allgather(void *context, const void *mine, size_t bytes, void *all)
{
    ptrdiff_t index = (struct rank *)context - job->ranks;
    EXPECT(bytes <= LARGEST_SLICE);
    memcpy(job->slices[index], mine, job->sizes[index] = bytes);
    pthread_barrier_wait(&job->barrier);
    bool equal = true;
    for (uint32_t rank = 0; rank < job->count; rank++) {
        equal = equal && job->sizes[rank] == bytes;
        memcpy((char *)all + rank * bytes, job->slices[rank], bytes);
    }
    pthread_barrier_wait(&job->barrier);
    return equal ? KV_OK : KV_SYSTEM;
}

void plan(uint32_t count, unsigned kind, script *to_run)
{
    set_launcher("");
    assert_true(reserve_port(0));
    job->count = count;
    job->finished = 0;
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&job->barrier, &shared, count);
    for (uint32_t i = 0; i < count; i++)
        job->ranks[i] = (struct rank){{sizeof(kv_group_options), i, count, job->leader_text, NULL, PATIENCE,
                                       kind & CALLBACK ? engine_allgather : NULL, &job->ranks[i]},
                                      .script = to_run,
                                      .is_process = kind & PROCESSES};
}

static void *live(void *argument)
{
    struct rank *rank = argument;
    kv_group *group = NULL;
    kv_status status = kv_group_create(&rank->options, &group);
    kv_failure_keep(&rank->outcome, status ? status : rank->script(group, rank));
    kv_group_free(group);
    job->finished++;
    return NULL;
}

void start(uint32_t index)
{
    struct rank *rank = &job->ranks[index];
    if (!rank->is_process) {
        assert_int_equal(pthread_create(&rank->thread, NULL, live, rank), 0);
        return;
    }
    pid_t pid = fork();
    if (pid == 0) {
        set_variables(rank->environment);
        live(rank);
        _exit(0);
    }
    assert_true(pid > 0);
    rank->pid = pid;
}

kv_status outcome_of(uint32_t index)
{
    struct rank *rank = &job->ranks[index];
    int status = 0;
    if (rank->is_process)
        waitpid(rank->pid, &status, 0);
    else
        pthread_join(rank->thread, NULL);
    return status ? kv_fail(KV_CANCELLED, "ended with wait status %d", status)
                  : kv_failure_raise(&rank->outcome);
}

void start_all(void)
{
    for (uint32_t index = job->count; index-- > 0;)
        start(index);
}

void expect_of_all(kv_status status, const char *naming)
{
    for (uint32_t index = 0; index < job->count; index++)
        assert_fails(outcome_of(index), status, naming);
}

void run(kv_status status, const char *naming)
{
    start_all();
    expect_of_all(status, naming);
}

kv_status outlast(unsigned others)
{
    struct kv_deadline deadline = kv_deadline_in(PATIENCE * KV_SECOND / 2, -1);
    while (job->finished < others)
        KV_TRY(kv_pause(KV_MILLISECOND, deadline));
    return KV_OK;
}

kv_status roll_call(kv_group *group, struct rank *rank)
{
    (void)rank;
    uint32_t mine = kv_group_rank(group);
    uint32_t all[MOST_RANKS];
    EXPECT(kv_group_size(group) <= MOST_RANKS);
    KV_TRY(kv_group_allgather(group, &mine, sizeof mine, all));
    for (uint32_t i = 0; i < kv_group_size(group); i++)
        EXPECT(all[i] == i);
    return KV_OK;
}

static char byte_of(uint32_t rank, size_t at)
{
    return (char)scramble((uint64_t)rank << 32 | at);
}

/* The longest takes several of a callback's slices, and more than a socket's buffer. */
kv_status gather_uneven_pieces(kv_group *group, struct rank *rank)
{
    static const size_t lengths[MOST_RANKS] = {5, 0, (3 << 20) + 1, 4099};
    uint32_t self = kv_group_rank(group);
    char *mine = zeroed(lengths[self]);
    for (size_t at = 0; at < lengths[self]; at++)
        mine[at] = byte_of(self, at);
    size_t sizes[MOST_RANKS];
    void *all = NULL;
    kv_status status = kv_group_allgatherv(group, mine, lengths[self], sizes, &all);
    free(mine);
    KV_TRY(status);

    size_t wrong = 0;
    const char *next = all;
    for (uint32_t i = 0; i < kv_group_size(group); i++) {
        wrong += sizes[i] != lengths[i];
        for (size_t at = 0; at < sizes[i]; at++)
            wrong += *next++ != byte_of(i, at);
    }
    free(all);
    EXPECT(wrong == 0);
    KV_TRY(kv_group_allgather(group, NULL, 0, NULL));
    return roll_call(group, rank);
}

bool uses_tls(const kv_group *group)
{
    return group->ranks > 1 && group->channels[group->channel_count - 1].tls;
}
