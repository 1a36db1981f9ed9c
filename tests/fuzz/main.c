/* libFuzzer's entry points. KV_FUZZ_TARGET names the target; tests/fuzz/run sets it. */
#include "base/printable.h"
#include "common/cli.h"
#include "common/output.h"
#include "fuzz/fuzz.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);

static const struct named_target {
    const char *name;
    target *run;
    mutator *mutate;
} targets[] =
    {
        {"archive", fuzz_archive, mutate_json},
        {"config", fuzz_config, mutate_json},
        {"descriptor", fuzz_descriptor, mutate_json},
        {"exchange", fuzz_exchange, mutate_json},
        {"npy", fuzz_npy, NULL},
        {"peft", fuzz_peft, mutate_json},
        {"settings", fuzz_settings, NULL},
        {"trace", fuzz_trace, mutate_json},
        {"trtllm", fuzz_trtllm, mutate_json},
        {"wire", fuzz_wire, mutate_wire},
},
  *chosen;

void report_broken(const char *promise, const char *file, int line)
{
    dprintf(STDERR_FILENO, "%s:%d: not so: %s\nThe latest failure: %s\n", file, line, promise,
            kv_last_error());
    abort();
}

bool succeeds(kv_status status)
{
    const char *sentence = kv_last_error();
    REQUIRE(!status || (*sentence && !sentence[kv_printable_span(sentence)]));
    return !status;
}

void show(kv_status status, kv_descriptor **result)
{
    char *text;
    kv_descriptor *again;
    if (!succeeds(status))
        return;
    print_descriptor(*result);
    REQUIRE(kv_descriptor_format(*result, &text) == KV_OK);
    REQUIRE(kv_descriptor_parse(text, strlen(text), &again) == KV_OK);
    kv_descriptor_free(again);
    kv_descriptor_free(*result);
    free(text);
}

void use_layout(const kv_layout *layout)
{
    kv_descriptor *result;
    show(kv_layout_describe(layout, &(kv_capacity){sizeof(kv_capacity), .tokens = 1000}, &result), &result);
    REQUIRE(kv_layout_check_transfer(layout, layout, KV_ALLOW_LOSSY) == KV_OK);
    if (kv_layout_ranks(layout) <= 16)
        show(kv_plan_describe(layout, layout, 1000, &result), &result);
}

void write_file(const char *path, struct input contents)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    REQUIRE(fd >= 0 && write(fd, contents.at, contents.count) == (ssize_t)contents.count);
    close(fd);
}

void empty_folder(const char *path)
{
    mkdir(path, 0700);
    DIR *folder = opendir(path);
    REQUIRE(folder);
    for (const struct dirent *entry; (entry = readdir(folder));)
        unlinkat(dirfd(folder), entry->d_name, 0);
    closedir(folder);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    static const struct tool tool = {.name = "fuzz"};
    (void)argc;
    const char *name = getenv("KV_FUZZ_TARGET");
    for (size_t i = 0; name && i < COUNT(targets); i++)
        chosen = strcmp(name, targets[i].name) == 0 ? &targets[i] : chosen;
    const char *scratch = getenv("KV_RUNTIME_DIR");
    REQUIRE(chosen && scratch && chdir(scratch) == 0);
    parse_command_line(&tool, 1, (char *[]){**argv, NULL});
    output_format = OUTPUT_TABLE;
    return setenv("NO_COLOR", "1", true);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    FILE *streams[] = {stdout, stderr};
    char *printed;
    size_t length;
    stdout = stderr = open_memstream(&printed, &length);
    chosen->run((struct input){(const char *)data, size});
    fclose(stdout);
    stdout = streams[0];
    stderr = streams[1];

    for (size_t at = 0; (at += kv_printable_span(printed + at)) < length; at++)
        REQUIRE(printed[at] == '\n');
    free(printed);
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed)
{
    size_t mutated = chosen->mutate && seed % 4 ? chosen->mutate(data, size, most, seed / 4) : 0;
    return mutated ? mutated : LLVMFuzzerMutate(data, size, most);
}
