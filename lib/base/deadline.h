/* Time, and waiting with an end. */
#ifndef KV_BASE_DEADLINE_H
#define KV_BASE_DEADLINE_H

#include <kv/status.h>
#include <poll.h>
#include <pthread.h>
#include <stdint.h>

#define KV_MILLISECOND ((int64_t)1000000)
#define KV_SECOND (1000 * KV_MILLISECOND)
#define KV_DEFAULT_TIMEOUT (60 * KV_SECOND)
#define KV_LONGEST_WAIT (KV_SECOND * 3600 * 24 * 365)
#define KV_NEVER INT64_MAX

struct kv_deadline {
    int64_t at;   /* on kv_now's clock */
    int stop_fd;  /* ends every wait once it is readable; -1 for none */
    int asker_fd; /* the connection for whose request this waits; its hang-up ends every wait too */
};

#define KV_NO_DEADLINE ((struct kv_deadline){KV_NEVER, -1, -1})

/* Monotonic nanoseconds. */
int64_t kv_now(void);

static inline double kv_seconds(int64_t nanoseconds)
{
    return (double)nanoseconds / (double)KV_SECOND;
}

/* Checks an option given in seconds, where zero stands for `fallback`. */
kv_status kv_duration(const char *what, double seconds, int64_t fallback, int64_t *nanoseconds);

struct kv_deadline kv_deadline_in(int64_t nanoseconds, int stop_fd);

/* The same deadline, but no later than `nanoseconds` from now. */
struct kv_deadline kv_deadline_within(struct kv_deadline deadline, int64_t nanoseconds);

struct kv_deadline kv_deadline_extended(struct kv_deadline deadline, int64_t nanoseconds);
int64_t kv_deadline_left(struct kv_deadline deadline);
kv_status kv_deadline_check(struct kv_deadline deadline);

/* Also fails if a wait would, for a thread that has too much to do to wait. */
kv_status kv_deadline_poll(struct kv_deadline deadline);

#define KV_MAX_WAITED 3

/* Waits for one of the events. KV_TIMEOUT at the deadline; KV_PEER_LOST when told to stop; KV_CANCELLED when
 * the asker has gone. */
kv_status kv_wait_any(struct pollfd *waited, unsigned count, struct kv_deadline deadline);
kv_status kv_wait(int fd, short events, struct kv_deadline deadline);

/* Sleeps between two attempts, and fails once the deadline has passed. */
kv_status kv_pause(int64_t nanoseconds, struct kv_deadline deadline);

/* Comes between two looks at something that cannot wake a thread, and has been waited for since `began`. At
 * first it hardly waits, and later no more than a small part of the time so far. */
kv_status kv_back_off(int64_t began, struct kv_deadline deadline);

/* Makes an eventfd readable. Safe in a signal handler. */
void kv_signal_event(int fd);

/* A condition variable whose waits end by the clock of kv_now. The wait returns false once `at` has come. */
void kv_cond_init(pthread_cond_t *condition);
bool kv_cond_wait_until(pthread_cond_t *condition, pthread_mutex_t *lock, int64_t at);

#endif
