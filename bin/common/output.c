#include "common/output.h"

#include "common/cli.h"
#include "common/progress.h"
#include "common/table.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum output_format output_format;

bool prints_tables(void)
{
    return output_format == OUTPUT_AUTOMATIC ? isatty(STDOUT_FILENO) : output_format == OUTPUT_TABLE;
}

int finish_output(void)
{
    if (fflush(stdout) == 0 && !ferror(stdout))
        return EXIT_SUCCESS;
    /* A reader that has left has its own story to tell. */
    if (errno != EPIPE)
        complain("cannot write to standard output: %s", strerror(errno));
    return EXIT_CANNOT;
}

int print_descriptor(const kv_descriptor *descriptor)
{
    char *text = NULL;
    erase_progress();
    exit_on_failure(kv_descriptor_format(descriptor, &text));
    if (prints_tables())
        print_tables(text);
    else
        puts(text);
    free(text);
    return finish_output();
}

bool is_standard_output(const char *path)
{
    struct stat named;
    struct stat output;
    return strcmp(path, "-") == 0 || (stat(path, &named) == 0 && fstat(STDOUT_FILENO, &output) == 0 &&
                                      named.st_dev == output.st_dev && named.st_ino == output.st_ino);
}

void refuse_terminal(const char *path)
{
    if (is_standard_output(path) && isatty(STDOUT_FILENO))
        usage_error("an archive is not for a terminal; pipe it, or name a file");
}

int print_result(kv_status status, kv_descriptor *const *result)
{
    if (status)
        return report(status);
    int code = print_descriptor(*result);
    kv_descriptor_free(*result);
    return code;
}
