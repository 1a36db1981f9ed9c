#include "lora/sources.h"

#include "common/process.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Of the files that are a whole adapter: archives, and tasks that were written back. */
static const char *const endings[] = {".tar",    ".tar.gz",  ".tgz", ".tar.zst",
                                      ".tar.xz", ".tar.bz2", ".zip", ".safetensors"};

/* A folder with any of these is one adapter, be it a sound one or not. */
static const char *const adapter_files[] = {"adapter_config.json", "adapter_model*.safetensors*",
                                            "adapter_model*.bin*", "adapter_model.pt",
                                            "*lora_config.npy",    "*lora_weights.npy"};

static char *copy_of(const char *text, size_t length)
{
    return memcpy(allocate(length + 1, 1), text, length);
}

static size_t length_without_ending(const char *name)
{
    size_t length = strlen(name);
    for (size_t i = 0; i < COUNT(endings); i++) {
        size_t ending = strlen(endings[i]);
        if (length > ending && strcasecmp(name + length - ending, endings[i]) == 0)
            return length - ending;
    }
    return length;
}

static bool is_adapter_file(const char *name)
{
    for (size_t i = 0; i < COUNT(adapter_files); i++)
        if (fnmatch(adapter_files[i], name, 0) == 0)
            return true;
    return false;
}

static bool is_folder(const char *path)
{
    struct stat about;
    return stat(path, &about) == 0 && S_ISDIR(about.st_mode);
}

/* A file of an adapter is named for its folder. Only "." and ".." are resolved, since a link's own name is
 * the one that its user chose. */
static char *task_from(const char *path)
{
    char *copy = copy_of(path, strlen(path));
    char *name = basename(copy);
    bool is_part = !is_folder(path) && is_adapter_file(name);
    char *whole = is_part ? dirname(copy) : copy;
    name = basename(whole);
    char *resolved = strcmp(name, ".") == 0 || strcmp(name, "..") == 0 ? realpath(whole, NULL) : NULL;
    if (resolved)
        name = basename(resolved);
    char *task = copy_of(name, is_part || is_folder(path) ? strlen(name) : length_without_ending(name));
    free(resolved);
    free(copy);
    return task;
}

bool is_nameless(const char *path)
{
    return strcmp(path, "-") == 0 || strcmp(path, "/dev/stdin") == 0 ||
           fnmatch("/dev/fd/*", path, FNM_PATHNAME) == 0 || fnmatch("/proc/*/fd/*", path, FNM_PATHNAME) == 0;
}

static void add(struct sources *sources, const char *path, const char *task)
{
    sources->all = reallocarray(sources->all, sources->count + 1, sizeof *sources->all);
    if (!sources->all)
        fail_system("listing the adapters");
    char *id = task ? copy_of(task, strlen(task)) : is_nameless(path) ? NULL : task_from(path);
    sources->all[sources->count++] = (struct source){copy_of(path, strlen(path)), id};
}

static int is_no_litter(const struct dirent *entry)
{
    return *entry->d_name != '.' && strcmp(entry->d_name, "__MACOSX") != 0 &&
           strcmp(entry->d_name, "lost+found") != 0;
}

/* A link that leads nowhere is listed too, so that it fails by name. */
static void add_entry(struct sources *sources, const char *folder, const char *name)
{
    char *path;
    struct stat about;
    if (asprintf(&path, folder[strlen(folder) - 1] == '/' ? "%s%s" : "%s/%s", folder, name) < 0)
        fail_system("listing the adapters");
    if (stat(path, &about) != 0 || S_ISDIR(about.st_mode) || length_without_ending(name) < strlen(name))
        add(sources, path, NULL);
    else
        complain("%s is no folder, archive or safetensors file, and is left out", path);
    free(path);
}

static void add_folder(struct sources *sources, const char *folder)
{
    struct dirent **entries;
    int count = scandir(folder, &entries, is_no_litter, versionsort);
    if (count < 0) {
        complain("%s: %s", folder, strerror(errno));
        sources->code = EXIT_CANNOT;
        return;
    }
    bool is_one = false;
    for (int i = 0; i < count; i++)
        is_one = is_one || is_adapter_file(entries[i]->d_name);
    size_t before = sources->count;
    for (int i = 0; i < count; i++) {
        if (!is_one)
            add_entry(sources, folder, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);

    /* The library says best what a folder without any adapter lacks. */
    if (sources->count == before)
        add(sources, folder, NULL);
}

struct sources list_sources(struct operands operands, const char *task)
{
    struct sources sources = {0};
    for (size_t i = 0; i < operands.count; i++) {
        if (!task && strcmp(operands.values[i], "-") != 0 && is_folder(operands.values[i]))
            add_folder(&sources, operands.values[i]);
        else
            add(&sources, operands.values[i], task);
    }
    return sources;
}

void free_sources(struct sources *sources)
{
    for (size_t i = 0; i < sources->count; i++) {
        free(sources->all[i].path);
        free(sources->all[i].task);
    }
    free(sources->all);
}
