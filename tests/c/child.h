/* The test's own program, started anew in a role, since a forked one could not use a GPU. */
#ifndef KV_TESTS_CHILD_H
#define KV_TESTS_CHILD_H

#include "support.h"

#include <sys/types.h>

struct child {
    pid_t pid;
    int socket; /* to its standard input; it outlasts the child, for any that this has forked */
};

/* Its `main` gets the role as its one argument. Returns once it has called child_wait_for_parent. */
struct child child_start(const char *role);

/* Sends it the signal, unless that is 0; lets it go on to its end, and gives its wait status. */
int child_end(const struct child *child, int signal_number);

/* For the child: says that it is ready, and waits for its end. */
void child_wait_for_parent(void);

#endif
