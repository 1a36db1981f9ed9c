#include "common/cli.h"

#include "base/printable.h"
#include "common/output.h"
#include "common/progress.h"

#include <fcntl.h>
#include <getopt.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_FLAGS 96
#define FIRST_LONG_ONLY 256
#define HELP_COLUMN 30

static const struct tool *current;

kv_client_options client_options = {.size = sizeof client_options};

const struct flag client_flags[] = {
    {"key", "FILE", "the key for a pool given as HOST:PORT", parse_text, &client_options.key_file, 0},
    {"timeout", "SECONDS", "give up after this long (60; for a file, 3600)", parse_seconds,
     &client_options.timeout, 0},
    {0},
};

kv_client *open_pool(const char *pool)
{
    kv_client *client = NULL;
    exit_on_failure(kv_client_open(pool, &client_options, &client));
    return client;
}

kv_status open_unless_file(const char *name, kv_client **client)
{
    *client = NULL;
    bool is_file = strcmp(name, "-") == 0 || access(name, F_OK) == 0;
    if (strchr(name, '/') || (is_file && strchr(name, ':')))
        return KV_OK;
    kv_status status = kv_client_open(name, &client_options, client);
    return is_file && (status == KV_NOT_FOUND || status == KV_INVALID) ? KV_OK : status;
}

kv_client *pool_unless_file(const char *name)
{
    kv_client *client;
    kv_status status = open_unless_file(name, &client);
    if (status == KV_NOT_FOUND && !strchr(name, ':')) {
        complain("'%s' is neither a running pool nor a file", name);
        exit(EXIT_CANNOT);
    }
    exit_on_failure(status);
    return client;
}

int for_each_descriptor(int fd, const char *name, const char *expected,
                        int (*act)(const kv_descriptor *descriptor, void *context), void *context)
{
    kv_reader *reader = NULL;
    exit_on_failure(kv_reader_open(fd, name, &reader));
    int code = EXIT_SUCCESS;
    size_t count = 0;
    kv_status status = KV_OK;
    for (kv_descriptor *descriptor;
         !ferror(stdout) && !(status = kv_reader_next(reader, &descriptor)) && descriptor; count++) {
        code = worse_exit_code(code, act(descriptor, context));
        kv_descriptor_free(descriptor);
    }
    kv_reader_close(reader);
    if (status || count)
        return worse_exit_code(code, report(status));
    complain("no %s came from %s", expected, name);
    return EXIT_CANNOT;
}

/* One write, so that the messages of a pipeline's tools do not mix. */
static void say(const char *format, va_list arguments, bool with_hint)
{
    char text[4096];
    erase_progress();
    vsnprintf(text, sizeof text, format, arguments);
    kv_make_printable(text);
    if (with_hint)
        fprintf(stderr, "%s: %s\nTry '%s --help'.\n", current->name, text, current->name);
    else
        fprintf(stderr, "%s: %s\n", current->name, text);
}

void complain(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments, false);
    va_end(arguments);
}

void usage_error(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say(format, arguments, true);
    va_end(arguments);
    exit(EXIT_USAGE);
}

int exit_code_of(kv_status failure)
{
    return failure == KV_INVALID             ? EXIT_USAGE
           : kv_status_is_temporary(failure) ? EXIT_TRY_AGAIN
                                             : EXIT_CANNOT;
}

int report(kv_status status)
{
    if (!status)
        return EXIT_SUCCESS;
    complain("%s", kv_last_error());
    return exit_code_of(status);
}

void exit_on_failure(kv_status status)
{
    if (status)
        exit(report(status));
}

int worse_exit_code(int a, int b)
{
    return a == EXIT_USAGE || b == EXIT_USAGE ? EXIT_USAGE : a == EXIT_CANNOT || !b ? a : b;
}

void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count ? count : 1, size);
    if (!memory) {
        complain("out of memory");
        exit(EXIT_CANNOT);
    }
    return memory;
}

static flag_parser show_help;

static void show_version(const char *name, const char *text, void *target)
{
    (void)name, (void)text, (void)target;
    printf("%s (kv-tools) %s\n", current->name, kv_version());
    exit(finish_output());
}

static void choose_format(const char *name, const char *text, void *target)
{
    (void)text;
    *(enum output_format *)target = strcmp(name, "json") == 0 ? OUTPUT_JSON : OUTPUT_TABLE;
}

static const struct flag common_flags[] = {
    {"json", NULL, "print JSON Lines (the default in a pipe)", choose_format, &output_format, 0},
    {"table", NULL, "print tables (the default on a terminal)", choose_format, &output_format, 0},
    {"help", NULL, "print this help", show_help, NULL, 'h'},
    {"version", NULL, "print the version", show_version, NULL, 0},
    {0},
};

/* The tool's tables in turn, then the common one; NULL after that. */
static const struct flag *flag_table(size_t index)
{
    size_t count = 0;
    while (count < MAX_FLAG_TABLES && current->flags[count])
        count++;
    return index < count ? current->flags[index] : index == count ? common_flags : NULL;
}

static void show_help(const char *name, const char *text, void *target)
{
    (void)name, (void)text, (void)target;
    printf("%s", current->usage);
    for (size_t table = 0; flag_table(table); table++) {
        putchar('\n');
        for (const struct flag *flag = flag_table(table); flag->name; flag++) {
            int width = flag->letter ? printf("  -%c, ", flag->letter) : printf("  ");
            width += printf("--%s %s", flag->name, flag->argument ? flag->argument : "");
            printf("%*s %s\n", width < HELP_COLUMN ? HELP_COLUMN - width : 0, "", flag->help);
        }
    }
    printf("\nExit status: 0 done, 1 cannot be done, 2 bad usage or input, 75 try again. See %s(1).\n",
           current->name);
    exit(finish_output());
}

struct syntax {
    const struct flag *flags[MAX_FLAGS];
    struct option options[MAX_FLAGS + 1];
    char letters[2 * MAX_FLAGS + 2];
    int count;
};

static void add_flag(struct syntax *syntax, const struct flag *flag)
{
    int code = flag->letter ? flag->letter : FIRST_LONG_ONLY + syntax->count;
    syntax->options[syntax->count] =
        (struct option){flag->name, flag->argument ? required_argument : no_argument, NULL, code};
    syntax->flags[syntax->count++] = flag;
    if (flag->letter)
        sprintf(syntax->letters + strlen(syntax->letters), flag->argument ? "%c:" : "%c", flag->letter);
}

/* getopt accepts abbreviations, but a script that used one would break when a later release added a flag. */
static const struct flag *flag_for(const struct syntax *syntax, int code, const char *word)
{
    for (int i = 0; i < syntax->count; i++) {
        const struct flag *flag = syntax->flags[i];
        bool spelled_out = strncmp(word, "--", 2) != 0 || strcspn(word + 2, "=") == strlen(flag->name);
        if (syntax->options[i].val == code && spelled_out)
            return flag;
    }
    usage_error("%s is not a flag of this tool", word);
}

/* A closed stream's number would go to a pool's socket, which would then be written to or read from. With
 * O_PATH, both still fail as they would have. */
static void reserve_closed_streams(void)
{
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++)
        if (fcntl(stream, F_GETFD) < 0 && open("/dev/null", O_PATH) != stream)
            exit(EXIT_CANNOT);
}

struct operands parse_command_line(const struct tool *tool, int argc, char **argv)
{
    current = tool;
    reserve_closed_streams();
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);

    /* The dash makes getopt report operands in place, so `argv[optind]` is always the word that it reads
     * next. */
    struct syntax syntax = {.letters = "-:"};
    for (size_t table = 0; flag_table(table); table++)
        for (const struct flag *flag = flag_table(table); flag->name; flag++)
            add_flag(&syntax, flag);

    struct operands operands = {argv, 0};
    for (;;) {
        const char *word = argv[optind];
        int code = getopt_long(argc, argv, syntax.letters, syntax.options, NULL);
        if (code == -1)
            break;
        if (code == ':')
            usage_error("%s needs a value", word);
        if (code == 1) {
            operands.values[++operands.count] = optarg;
            continue;
        }
        const struct flag *flag = flag_for(&syntax, code, word);
        flag->parse(flag->name, optarg, flag->target);
    }
    while (optind < argc)
        operands.values[++operands.count] = argv[optind++];
    operands.values++;
    return operands;
}
