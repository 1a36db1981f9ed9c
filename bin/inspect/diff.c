/* --diff. */
#include "inspect/inspect.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static bool is_file(const char *path)
{
    struct stat about;
    return strcmp(path, "-") == 0 || (stat(path, &about) == 0 && !S_ISDIR(about.st_mode));
}

/* A running pool wins over a file of the same name. */
static bool is_pool(const char *name)
{
    kv_client *client;
    bool is_one = open_unless_file(name, &client) != KV_OK || client;
    kv_client_close(client);
    return is_one;
}

static kv_seq_place place_within(const char *name, const char *id)
{
    return is_pool(name) ? (kv_seq_place){sizeof(kv_seq_place), .pool = name, .id = id}
                         : (kv_seq_place){sizeof(kv_seq_place), .path = name, .id = id};
}

static bool is_running(const char *name)
{
    kv_client *client = NULL;
    kv_status status = *name ? kv_client_open(name, &client_options, &client) : KV_INVALID;
    kv_client_close(client);
    return status != KV_NOT_FOUND && status != KV_INVALID;
}

/* Paths and ids both have slashes, so this cuts the word after the first name that is a pool or a file. */
static kv_seq_place place_of(char *word)
{
    for (char *slash = word; !is_file(word) && (slash = strchr(slash, '/')); *slash++ = '/') {
        *slash = '\0';
        if (is_file(word) || (!strchr(word, '/') && is_running(word)))
            return place_within(word, slash + 1);
    }
    if (is_file(word))
        return (kv_seq_place){sizeof(kv_seq_place), .path = word};
    if (!strchr(word, '/') && is_running(word))
        usage_error("'%s' is a pool; name one of its sequences, as in %s/SEQ", word, word);
    complain("'%s' is neither a file, nor POOL/SEQ of a running pool", word);
    exit(EXIT_CANNOT);
}

static void read_places(struct operands operands, kv_seq_place places[2])
{
    char **words = operands.values;
    if (operands.count < 2 || operands.count > 4)
        usage_error("--diff takes two sequences, each FILE, POOL/SEQ or ARCHIVE/SEQ");
    bool first_has_two =
        operands.count == 4 || (operands.count == 3 && !strchr(words[0], '/') && is_running(words[0]));
    places[0] = first_has_two ? place_within(words[0], words[1]) : place_of(words[0]);
    words += 1 + first_has_two;
    places[1] =
        operands.values + operands.count - words == 2 ? place_within(words[0], words[1]) : place_of(words[0]);
}

int describe_difference(struct operands operands)
{
    kv_seq_place places[2];
    kv_descriptor *result;
    bool equal = true;
    read_places(operands, places);
    kv_status status = kv_diff_sequences(&places[0], &places[1], &client_options, &result);
    if (!status)
        kv_descriptor_get_bool(result, "diff.equal", &equal);
    return worse_exit_code(print_result(status, &result), equal ? EXIT_SUCCESS : EXIT_CANNOT);
}
