/* A bar on standard error, for a transfer that takes long enough to need one. */
#ifndef KV_BIN_PROGRESS_H
#define KV_BIN_PROGRESS_H

#include <stddef.h>

/* Comes before the pool is opened. */
void show_progress_on_a_terminal(void);

/* The same bar for a number of things. `unit` begins with a space. */
void show_count_on_a_terminal(size_t done, size_t count, const char *unit);

/* Comes before anything else is printed. */
void erase_progress(void);

#endif
