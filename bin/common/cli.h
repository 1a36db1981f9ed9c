/* What all tools share: flags, messages and exit codes. A function that cannot go on exits. */
#ifndef KV_BIN_CLI_H
#define KV_BIN_CLI_H

#include <kv/kv.h>
#include <stdnoreturn.h>

enum { EXIT_CANNOT = 1, EXIT_USAGE = 2, EXIT_TRY_AGAIN = 75 };

/* Stores a flag's text in `target`, or exits with a message about `name`. */
typedef void flag_parser(const char *name, const char *text, void *target);

struct flag {
    const char *name;
    const char *argument; /* its name in the help; NULL for a flag without one */
    const char *help;
    flag_parser *parse;
    void *target;
    char letter;
};

/* Each is named for its target's type. */
flag_parser parse_bool;     /* bool */
flag_parser parse_switch;   /* kv_switch: on, or off for a flag that begins with "no-" */
flag_parser parse_text;     /* const char * */
flag_parser parse_positive; /* uint32_t */
flag_parser parse_number;   /* uint64_t */
flag_parser parse_tokens;   /* uint64_t, at least 1 */
flag_parser parse_bytes;    /* uint64_t, with an optional unit */
flag_parser parse_seconds;  /* double */
flag_parser parse_numbers;  /* kv_numbers */
flag_parser parse_tier;     /* kv_tier_size: bytes, a percentage, or module-layers */

#define MAX_FLAG_TABLES 6

struct tool {
    const char *name;
    const char *usage;
    const struct flag *flags[MAX_FLAG_TABLES]; /* tables, each ended by an entry without a name */
};

struct operands {
    char **values;
    size_t count;
};

/* Also handles the flags that every tool has. */
struct operands parse_command_line(const struct tool *tool, int argc, char **argv);

/* --key and --timeout, and the pool opened with them. */
extern const struct flag client_flags[];
extern kv_client_options client_options;
kv_client *open_pool(const char *pool);

/* A running pool wins over a file of the same name. *client is NULL for a file. */
kv_status open_unless_file(const char *name, kv_client **client);

/* The same, but it exits on a failure. */
kv_client *pool_unless_file(const char *name);

/* Acts on each descriptor as it arrives, also after one has failed, and returns the worst exit code. Input
 * without any is a failure, or a tool before this one could fail unnoticed in a shell without pipefail. */
int for_each_descriptor(int fd, const char *name, const char *expected,
                        int (*act)(const kv_descriptor *descriptor, void *context), void *context);

void complain(const char *format, ...) __attribute__((format(printf, 1, 2)));
noreturn void usage_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

int exit_code_of(kv_status failure);

/* Prints the library's sentence after a failure, and returns the exit code for the status. */
int report(kv_status status);
void exit_on_failure(kv_status status);

/* Of several failures, the exit code tells of the one least likely to go away. */
int worse_exit_code(int a, int b);

void *allocate(size_t count, size_t size);

uint64_t whole_operand(const char *what, const char *text);

#endif
