/* Edits the messages that this process receives, after their checksums have passed. */
#ifndef KV_TESTS_FUZZ_TAMPERING_H
#define KV_TESTS_FUZZ_TAMPERING_H

#include "fuzz/fuzz.h"

struct edit {
    uint8_t message; /* counted from the start of the tampering */
    uint8_t way;
    uint8_t place[2];
    uint8_t value[8];
};

/* `edits` is a row of those. Gives the number of messages since the call before. */
unsigned tamper(struct input edits);

/* Of one of the first `messages`. */
struct edit random_edit(unsigned messages, unsigned *seed);

/* No edit can make the process call a socket that it has not opened itself, since the latest of these calls.
 */
void forget_listeners(void);

#endif
