/* A job of ranks. They are threads, or processes where they need an environment or a death of their own. */
#ifndef KV_TESTS_GROUP_JOB_H
#define KV_TESTS_GROUP_JOB_H

#include "c/support.h"

#include "group/star.h"
#include "wire/socket.h"

#include <pthread.h>
#include <stdatomic.h>

#define MOST_RANKS 6
#define LARGEST_SLICE (2 << 20)

/* Long enough for any machine, and so a call that ends with another status has not waited for it. */
#define PATIENCE 60
#define SHORT_TIMEOUT (100 * KV_MILLISECOND)

/* cmocka's assertions work only in the test's own thread. */
#define EXPECT(condition) \
    KV_TRY((condition) ? KV_OK : kv_fail(KV_SYSTEM, "line %d: %s", __LINE__, #condition))

struct rank;
typedef kv_status script(kv_group *group, struct rank *rank);

struct rank {
    kv_group_options options;
    char environment[512];
    script *script;
    bool is_process;
    pid_t pid;
    pthread_t thread;
    struct kv_failure outcome;
};

/* Shared with the ranks that are processes. */
extern struct job {
    struct rank ranks[MOST_RANKS];
    uint32_t count;
    uint32_t odd_one;
    atomic_uint finished;
    int reserved_port;
    struct kv_endpoint leader;
    char leader_text[32];
    pthread_barrier_t barrier;
    size_t sizes[MOST_RANKS];
    char slices[MOST_RANKS][LARGEST_SLICE];
} * job;

enum { NATIVE = 0, CALLBACK = 1, PROCESSES = 2 };

/* Replaces the variables of all launchers by words of the form NAME=VALUE. */
void set_launcher(const char *words);
bool reserve_port(uint16_t port);

void plan(uint32_t count, unsigned kind, script *to_run);
void start(uint32_t index);
void start_all(void);

/* These wait for the ranks to end. The last starts them too. */
kv_status outcome_of(uint32_t index);
void expect_of_all(kv_status status, const char *naming);
void run(kv_status status, const char *naming);

/* For the ranks to call. */
kv_status engine_allgather(void *context, const void *mine, size_t bytes, void *all);
kv_status outlast(unsigned others);
bool uses_tls(const kv_group *group);
script roll_call, gather_uneven_pieces;

/* Each returns the number of its tests that failed. */
int test_calls(void);
int test_failures(void);
int test_launchers(void);

#endif
